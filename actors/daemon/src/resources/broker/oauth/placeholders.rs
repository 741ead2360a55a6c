//! What the holders of a login get in place of its secrets.
//!
//! A placeholder ends with a *marker*, which names the login and the kind of secret, and so always
//! stands for the newest one. All holders of a login have the same markers, since they may share
//! one file on a volume.

use hyper::http::request::Parts;
use memchr::memmem;
use purser_wire::payload::secret::PLACEHOLDER_TAG;

use super::super::{placeholder, swap};
use crate::resources::logins::Kind;
use crate::resources::logins::answer::unsigned_part;

/// Long enough to keep a short token's prefix, and to differ from every earlier placeholder.
const FEWEST_BEFORE_MARKER: usize = 24;

pub(in crate::resources::broker) struct Placeholders {
    random: String,
}

impl Default for Placeholders {
    fn default() -> Self {
        Self { random: placeholder::like(&"x".repeat(17)) }
    }
}

impl Placeholders {
    /// A marker has 28 characters, so that it is valid Base64, as a JWT's signature must be.
    fn marker(&self, kind: Kind) -> String {
        format!("{PLACEHOLDER_TAG}{}{}", self.random, kind as u8)
    }

    /// A JWT keeps its real claims, since programs read their account and the expiry from them.
    pub(super) fn make(&self, kind: Kind, secret: &str) -> String {
        let marker = self.marker(kind);
        if let Some(unsigned) = unsigned_part(secret).filter(|it| it.bytes().all(is_in_token)) {
            return unsigned.to_owned() + &marker;
        }
        let length = secret.len().saturating_sub(marker.len()).max(FEWEST_BEFORE_MARKER);
        let like = placeholder::like(secret).into_bytes().into_iter().take(length);
        like.map(|byte| if is_in_token(byte) { byte.into() } else { '_' })
            .chain(marker.chars())
            .collect()
    }

    pub(super) fn is(&self, kind: Kind, text: &str) -> bool {
        text.ends_with(&self.marker(kind))
    }

    /// The placeholder of this kind that a request has.
    pub(super) fn find(&self, kind: Kind, head: &Parts) -> Option<String> {
        let marker = self.marker(kind);
        swap::texts(head).find_map(|text| {
            let before = &text[..memmem::find(&text, marker.as_bytes())?];
            let start = before.iter().rposition(|byte| !is_in_token(*byte)).map_or(0, |at| at + 1);
            Some(String::from_utf8_lossy(&before[start..]).into_owned() + &marker)
        })
    }
}

/// Whether a placeholder may contain this byte. These need no escaping in a URL, a form or JSON.
fn is_in_token(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"-_.".contains(&byte)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_placeholder_is_found_in_a_header_and_shows_only_a_prefix_or_the_claims() {
        let placeholders = Placeholders::default();
        for (shown, hidden) in [
            ("eyJhbGciOiJSUzI1NiJ9.eyJleHAiOjF9.", "S1gnatureS1gnature"),
            ("sk-ant-oat01-", "R4nd0mR4nd0mR4nd0m:R4nd0m/R4nd0mR4nd0mR4nd0m=="),
            ("", "eyJhbGciOiJub25lIn0.eyJleHAiOjF9."),
            ("", "sh0rt"),
        ] {
            let made = placeholders.make(Kind::Access, &format!("{shown}{hidden}"));
            assert!(
                made.starts_with(shown) && !made.contains(&hidden[hidden.len() - 5..]),
                "{made}"
            );
            let request = hyper::Request::builder().header("cookie", format!("a=b; t={made}; c=d"));
            let (head, ()) = request.body(()).unwrap().into_parts();
            assert_eq!(placeholders.find(Kind::Access, &head), Some(made));
            assert_eq!(placeholders.find(Kind::Id, &head), None);
            assert_eq!(Placeholders::default().find(Kind::Access, &head), None);
        }
    }
}
