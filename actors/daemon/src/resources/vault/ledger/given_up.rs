//! Distinguishes a login that a program has *given up*, by removing its tokens, from a rotated one.
//!
//! A program whose refresh is refused often empties its tokens and keeps the rest of its file.
//! Mistaking a rotation for that would lose a login. So a value counts as given up only if nothing
//! in it could be a new token.

use std::collections::HashSet;

use purser_wire::payload::secret::Secret;
use serde_json::Value;

/// A field whose name contains one of these holds a token.
const TOKEN_NAMES: &[&str] =
    &["token", "access", "secret", "key", "pass", "cookie", "session", "jwt", "bearer", "cred"];

/// A field whose name ends with one of these words is metadata, and not a token.
const METADATA_WORDS: &str = "account at code date description email endpoint error exp expires \
    expiry expiration id in interval issuer message method mode name plan reason region scope \
    scopes state status tier time timestamp ttl type uri url user username uuid version";

/// These look like tokens, but a program that has only them cannot log in.
const METADATA_NAMES: [&str; 2] = ["id token", "client secret"];

const BLANKS: [&str; 7] = ["", "null", "none", "nil", "~", "{}", "[]"];

/// Whether `new` is `old` with its tokens taken out.
pub(super) fn is_given_up(old: &Secret, new: &Secret) -> bool {
    let (old, new) = (Fields::of(old), Fields::of(new));
    let mut new_names = new.names.difference(&old.names);
    if new.values.is_empty() && new_names.clone().next().is_none() {
        return !old.values.is_empty();
    }
    let (had, has) = (old.texts(), new.texts());
    let could_be_new_token = |field: &Field| !had.contains(&*field.text) && field.could_be_token();
    if new_names.any(|name| looks_random(name)) || new.values.iter().any(could_be_new_token) {
        return false;
    }
    let are_all_gone = |is_one: fn(&&Field) -> bool| {
        let mut tokens = old.values.iter().filter(is_one).peekable();
        tokens.peek().is_some() && tokens.all(|token| !has.contains(&*token.text))
    };
    are_all_gone(|field| field.role == Role::RefreshToken) || are_all_gone(|field| field.is_token())
}

/// What a field's name says about its value.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    RefreshToken,
    Token,
    Metadata,
    Other,
    Unnamed,
}

impl Role {
    fn of(name: &str, parent: Self) -> Self {
        let name = words(name);
        let last = name.rsplit(' ').next().unwrap_or_default();
        if METADATA_WORDS.split(' ').any(|word| word == last)
            || METADATA_NAMES.contains(&&*name)
            || name.starts_with("last ")
        {
            Self::Metadata
        } else if name.contains("refresh") || parent == Self::RefreshToken {
            Self::RefreshToken
        } else if TOKEN_NAMES.iter().any(|part| name.contains(part)) {
            Self::Token
        } else {
            Self::Other
        }
    }
}

struct Field {
    role: Role,
    text: String,
}

impl Field {
    fn is_token(&self) -> bool {
        match self.role {
            Role::RefreshToken | Role::Token => true,
            Role::Other => looks_random(&self.text),
            Role::Metadata | Role::Unnamed => false,
        }
    }

    fn could_be_token(&self) -> bool {
        looks_random(&self.text)
            || match self.role {
                Role::RefreshToken | Role::Token | Role::Unnamed => true,
                Role::Other => self.text.parse::<f64>().is_err(),
                Role::Metadata => false,
            }
    }
}

/// The names and values in JSON at any depth, or in lines of `NAME=value` or `name: value`.
#[derive(Default)]
struct Fields {
    names: HashSet<String>,
    /// Blanks, booleans and dates are left out.
    values: Vec<Field>,
}

impl Fields {
    fn of(secret: &Secret) -> Self {
        let (text, mut fields) = (secret.expose_text(), Self::default());
        let text = text.trim_start_matches('\u{feff}').trim();
        match serde_json::from_str(text) {
            Ok(json @ (Value::Object(_) | Value::Array(_))) => fields.add_json(Role::Unnamed, json),
            _ => text.lines().for_each(|line| fields.add_line(line.trim())),
        }
        fields
    }

    fn texts(&self) -> HashSet<&str> {
        self.values.iter().map(|field| &*field.text).collect()
    }

    fn add_json(&mut self, role: Role, json: Value) {
        match json {
            Value::Object(members) => {
                for (name, member) in members {
                    self.add_json(Role::of(&name, role), member);
                    self.names.insert(name);
                }
            }
            Value::Array(items) => items.into_iter().for_each(|item| self.add_json(role, item)),
            Value::String(text) => match serde_json::from_str(&text) {
                Ok(nested @ Value::Object(_)) => self.add_json(role, nested),
                _ => self.add_value(role, &text),
            },
            scalar => self.add_value(role, &scalar.to_string()),
        }
    }

    fn add_line(&mut self, line: &str) {
        let is_name = |name: &str| name.chars().all(|c| c.is_alphanumeric() || "_-./ ".contains(c));
        let pair = line.split_once(['=', ':']).map(|(name, value)| (unquoted(name), value));
        match pair {
            _ if line.starts_with(['#', ';']) => self.add_value(Role::Metadata, line),
            // A line that ends in `==` is padded base64, and not a name and a value.
            Some((name, value)) if is_name(name) && value != "=" => {
                self.add_value(Role::of(name, Role::Unnamed), unquoted(value));
                self.names.insert(name.to_owned());
            }
            _ => self.add_value(Role::Unnamed, line),
        }
    }

    fn add_value(&mut self, role: Role, text: &str) {
        let is = |word: &&str| word.eq_ignore_ascii_case(text.trim());
        if !BLANKS.iter().chain(&["true", "false"]).any(is) && !is_date(text) {
            self.values.push(Field { role, text: text.to_owned() });
        }
    }
}

fn unquoted(text: &str) -> &str {
    text.trim().trim_matches(['"', '\''])
}

/// `expiresAt` and `EXPIRES_AT` both become `expires at`.
fn words(name: &str) -> String {
    let (mut words, mut last) = (String::new(), ' ');
    for c in name.chars() {
        if c.is_uppercase() && last.is_lowercase() {
            words.push(' ');
        }
        words.push(if c.is_alphanumeric() { c.to_ascii_lowercase() } else { ' ' });
        last = c;
    }
    words
}

fn looks_random(text: &str) -> bool {
    let has_digit = |word: &str| word.contains(|c: char| c.is_ascii_digit());
    let mut words = text.split_whitespace().filter(|word| !is_date(word));
    words.any(|word| word.len() >= if has_digit(word) { 16 } else { 32 })
}

/// As in `2027-01-02T03:04:05Z`.
fn is_date(text: &str) -> bool {
    matches!(text.as_bytes(), [_, _, _, _, b'-', _, _, b'-', _, _, ..])
        && text.chars().all(|c| c.is_ascii_digit() || "-:.+TZ ".contains(c))
}

#[cfg(test)]
mod tests {
    use super::*;

    const NESTED: &str = r#"{"oauth": {"accessToken": "a1", "refreshToken": "r1",
        "expiresAt": 1800000000000, "scopes": ["user:read"], "subscriptionType": "max"}}"#;
    const WITH_ID: &str = r#"{"auth_mode": "chat", "last_refresh": "2027-01-01T00:00:00Z", "tokens":
        {"id_token": "i1", "access_token": "a1", "refresh_token": "r1", "account_id": "7"}}"#;
    const LINES: &str = "[default]\nuser = me\naccess_token = \"a1\"\nrefresh_token = \"r1\"\n";
    const YAML: &str = "example.com:\n  user: me\n  oauth_token: t1\n  editor: vi\n";

    fn judge(old: &str, new: &str) -> bool {
        is_given_up(&Secret::from_text(old), &Secret::from_text(new))
    }

    #[test]
    fn a_login_whose_tokens_are_blank_or_gone_is_given_up() {
        let without_tokens = |old: &str, blank| {
            old.replace(r#""a1""#, blank).replace(r#""r1""#, blank).replace("1800000000000", "0")
        };
        for old in [NESTED, WITH_ID, LINES] {
            for blank in [r#""""#, "null"] {
                assert!(judge(old, &without_tokens(old, blank)), "{old} {blank}");
            }
            assert!(judge(old, &old.replace("r1", "")), "{old}");
            assert!(judge(old, "{}") && judge(old, " \n") && judge(old, "null"), "{old}");
        }
        for (old, new) in [
            (NESTED, r#"{"oauth": null}"#),
            (NESTED, r#"{"oauth": {"scopes": ["user:read"], "expiresAt": 1800000000001}}"#),
            (NESTED, r#"{"error": "invalid_grant", "loggedOut": true, "failures": 1}"#),
            (WITH_ID, r#"{"last_refresh": "2027-01-02T00:00:00Z", "tokens": {"account_id": "7"}}"#),
            (LINES, "# saved at 2027-01-02T00:00:00Z\n[default]\nuser = me\n"),
            (YAML, "example.com:\n  user: me\n  oauth_token:\n  editor: vi\n"),
            ("export API_TOKEN=t1\nREGION=eu", "export API_TOKEN=\nREGION=eu"),
            (r#"{"rt": "9f8e7d6c5b4a39281706", "theme": "dark"}"#, r#"{"theme": "dark"}"#),
            (r#"{"a": "{\"token\":\"t1\",\"b\":\"c\"}"}"#, r#"{"a": "{\"b\":\"c\"}"}"#),
            ("token-1", "{}"),
        ] {
            assert!(judge(old, new), "{old} to {new}");
        }
    }

    #[test]
    fn a_value_that_has_a_new_token_or_keeps_its_refresh_token_is_a_rotation() {
        for old in [NESTED, WITH_ID, LINES] {
            for (access, refresh) in [("a2", "r2"), ("", "r2"), ("", "r1"), ("a2", "")] {
                let new = old.replace("a1", access).replace("r1", refresh).replace("i1", "");
                assert!(!judge(old, &new), "{new}");
            }
        }
        for (old, new) in [
            (WITH_ID, r#"{"tokens": {"refresh_token": "r2"}}"#),
            (WITH_ID, r#"{"moved": {"grant": "r1"}}"#),
            (WITH_ID, r#"{"renamed": "r2"}"#),
            (WITH_ID, r#"{"state": "9f8e7d6c5b4a39281706"}"#),
            (WITH_ID, r#"{"9f8e7d6c5b4a39281706": true}"#),
            (WITH_ID, "r2"),
            (r#"{"access": "a1", "refresh": {"value": "r1"}}"#, r#"{"refresh": {"value": "r1"}}"#),
            (r#"{"refresh": "r1", "next_refresh": "r2"}"#, r#"{"refresh": "r2"}"#),
            (r#"{"tokens": ["t1", "t2"]}"#, r#"{"tokens": ["t2"]}"#),
            (r#"{"refresh": 7}"#, r#"{"refresh": 8}"#),
            (r#"{"refresh": "r1", "expires_at": 1}"#, r#"{"refresh": "r1", "expires_at": 2}"#),
            ("{}", r#"{"refresh": "r1"}"#),
            ("refresh_token:\n  r1", "refresh_token:\n  r2"),
            (YAML, &YAML.replace("t1", "t2")),
            ("token-1", "token-2"),
            ("1", "0"),
            ("YWJjZA==", "ZWZnaA=="),
            ("YWJj", "ZWZnaGk="),
            ("me:first", "me:second"),
        ] {
            assert!(!judge(old, new), "{old} to {new}");
        }
    }

    #[test]
    fn a_native_programs_json_value_is_judged_as_a_file_is() {
        let json = |text: &str| Secret::from_json(text.as_bytes()).unwrap();
        assert!(is_given_up(&json(NESTED), &json("{}")));
        assert!(!is_given_up(&json(NESTED), &json(&NESTED.replace("r1", "r2"))));
    }
}
