//! Decides which files beside a secret may hold a copy of it.
//!
//! The proxy sees a new token for the first time in such a file, so at first it can only guess, by
//! the file's name and the form of its contents. Later it searches the file for the known tokens.

use std::collections::{BTreeMap, HashMap, VecDeque};

use purser_wire::payload::fields::{Field, Fields, Role};
use serde::de::IgnoredAny;

/// Words that programs add to the name of a temporary copy or a backup.
const COPY_WORDS: [&str; 11] =
    ["backup", "bak", "copy", "new", "old", "orig", "part", "prev", "swp", "temp", "tmp"];

/// How many present and earlier tokens are remembered.
const MAX_TOKENS: usize = 1024;

/// A shorter token may occur in other text by chance.
const MIN_SOUGHT: usize = 8;

/// What has been seen in the files of the rotating secrets.
#[derive(Default)]
pub(super) struct Known {
    /// The last value of each file, which may since have been deleted.
    values: HashMap<String, String>,
    /// The latest first.
    tokens: VecDeque<String>,
}

impl Known {
    pub(super) fn remember(&mut self, name: &str, value: &[u8]) {
        let value = String::from_utf8_lossy(value.trim_ascii());
        let is_known = self.values.get(name).is_some_and(|known| *known == value);
        if is_known || value.is_empty() || is_unfinished_json(&value) {
            return;
        }
        for token in tokens(&value) {
            self.tokens.retain(|known| *known != token);
            self.tokens.push_front(token);
        }
        self.tokens.truncate(MAX_TOKENS);
        self.values.insert(name.into(), value.into());
    }

    pub(super) fn resembles(&self, contents: &[u8]) -> bool {
        self.values.values().any(|value| resembles(contents, value.as_bytes()))
    }

    pub(super) fn has_token_in(&self, contents: &[u8]) -> bool {
        let text = String::from_utf8_lossy(contents);
        let own = tokens(text.trim());
        let is_in_text = |token: &str| token.len() >= MIN_SOUGHT && text.contains(token);
        self.tokens.iter().any(|token| own.contains(token) || is_in_text(token))
    }

    /// Whether `contents` may be a login's next value, or the start of it.
    pub(super) fn may_be_next(&self, contents: &[u8]) -> bool {
        let text = String::from_utf8_lossy(contents.trim_ascii());
        let names = Fields::of(&text).names;
        let word_count = |text: &str| text.split_whitespace().count();
        self.values.values().any(|value| {
            let own = Fields::of(value).names;
            let shared = Vec::from_iter(own.intersection(&names));
            let has_same_form = match value.starts_with('{') {
                true => is_unfinished_json(&text),
                false => {
                    word_count(&text) == word_count(value) && text.len() * 4 >= value.len() * 3
                }
            };
            has_same_form
                || shared.len() * 2 > own.len()
                || shared.iter().any(|name| Role::of(name, Role::Unnamed).is_token())
        })
    }
}

/// The likeliest tokens in a value. Settings must not count, because another account's file has the
/// same ones.
fn tokens(value: &str) -> Vec<String> {
    let mut fields = Fields::of(value).values;
    let whole = Vec::from_iter((!fields.is_empty()).then(|| value.to_owned()));
    fields
        .retain(|it| it.is_token() && !it.text.contains("://") && it.text.parse::<u32>().is_err());
    let likelihood = |field: &Field| (field.role.is_token(), field.text.len() >= 2 * MIN_SOUGHT);
    let Some(best) = fields.iter().map(likelihood).max() else { return whole };
    fields.into_iter().filter(|field| likelihood(field) == best).map(|field| field.text).collect()
}

fn is_unfinished_json(text: &str) -> bool {
    text.starts_with('{') && serde_json::from_str::<IgnoredAny>(text).is_err_and(|it| it.is_eof())
}

/// A compressed file cannot be searched for a token.
pub(super) fn is_compressed(name: &str) -> bool {
    matches!(words(name).last(), Some("bz2" | "gz" | "tgz" | "xz" | "zip" | "zst"))
}

/// Whether `name` looks like a copy of `login`. For `auth.json`, such names are `auth.json.bak`,
/// `.auth.json.123.tmp` and `auth.old`.
pub(super) fn is_named_after(name: &str, login: &str) -> bool {
    let (name, login) = (name.trim_start_matches('.'), login.trim_start_matches('.'));
    let rest = name.strip_prefix(login).filter(|rest| !rest.starts_with(char::is_alphanumeric));
    // A prefix is not enough for a login with no extension: `token` would also match `token.db`.
    if rest.is_some_and(|rest| login.contains('.') || rest == "~") {
        return true;
    }
    let own = Vec::from_iter(words(login));
    let mut added = words(name).filter(|word| !own.contains(word)).peekable();
    words(name).any(|word| own.first() == Some(&word))
        && added.peek().is_some()
        && added.all(|word| COPY_WORDS.contains(&word) || is_random(word))
}

/// `x.tmp`, `x.tmp.123`, and the names that Rust's and Python's `tempfile` make.
pub(super) fn is_temporary(name: &str) -> bool {
    let last_word = words(name).filter(|word| !is_random(word)).last();
    let stem = name.split('.').next().unwrap_or_default();
    matches!(last_word, Some("tmp" | "temp"))
        || name.starts_with(".tmp")
        || stem.strip_prefix("tmp").is_some_and(|random| random.len() == 8)
}

pub(super) fn ends_in_random(name: &str) -> bool {
    words(name).last().is_some_and(|word| word.len() >= 6 && is_random(word))
}

/// Whether `contents` are the secret's `value`, or a JSON object with the same keys.
fn resembles(contents: &[u8], value: &[u8]) -> bool {
    let keys = |text| {
        let object = serde_json::from_slice::<BTreeMap<String, IgnoredAny>>(text).ok()?;
        Some(Vec::from_iter(object.into_keys())).filter(|keys| !keys.is_empty())
    };
    contents.trim_ascii() == value.trim_ascii()
        || keys(contents).is_some_and(|found| keys(value) == Some(found))
}

fn words(name: &str) -> impl Iterator<Item = &str> {
    name.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty())
}

/// A process id, a time or a random suffix.
fn is_random(word: &str) -> bool {
    let is_plain = word == "sqlite3" || word.chars().all(char::is_lowercase);
    word.chars().all(|c| c.is_ascii_digit()) || (word.len() >= 6 && !is_plain)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kept_in_memory<'a>(login: &str, names: &'a str) -> Vec<&'a str> {
        names.split(' ').filter(|name| is_named_after(name, login) || is_temporary(name)).collect()
    }

    #[test]
    fn temporary_files_and_backups_are_told_by_their_names() {
        for (login, names) in [
            ("auth.json", "auth.json.tmp .auth.json.123.tmp auth.json.abcdef auth.json~ auth.bak"),
            ("auth.json", "auth.tmp.json .tmpAbC123 tmp.x8Kq0LmN2p tmpa_b3c9xy.json 4f9a01c2.tmp"),
            (".credentials.json", ".credentials.json.tmp.41.1700000000 credentials.json.backup"),
            ("token", "token.new token~ .token.4711 token.Xy12ab token-old"),
        ] {
            assert_eq!(kept_in_memory(login, names).join(" "), names);
        }
    }

    #[test]
    fn ordinary_files_with_similar_names_are_not() {
        for (login, names) in [
            ("auth.json", "auth.jsonl oauth.json mcp-auth.json auth.py auth.sqlite3 auth.lock"),
            ("auth.json", "template.md page.tmpl temp.db tmp_notes.txt config.json.bak 2027.json"),
            ("token", "token.db token.db-wal tokens token_usage.json"),
        ] {
            assert_eq!(kept_in_memory(login, names), [""; 0]);
        }
    }

    fn knowing(values: &[&str]) -> Known {
        let mut known = Known::default();
        values.iter().for_each(|value| known.remember("auth.json", value.as_bytes()));
        known
    }

    #[test]
    fn present_and_earlier_tokens_are_found_and_shared_settings_are_not() {
        let login = |token: &str| {
            let settings = r#""key_store":"keychain","model":"large-model-20270102""#;
            format!(r#"{{"refresh_token":"{token}-0123456789abcdef",{settings}}}"#)
        };
        let known = knowing(&[&login("old"), &login("new"), r#"{"refresh_token":"#, "{}"]);
        for text in [&*login("old"), "got new-0123456789abcdef."] {
            assert!(known.has_token_in(text.as_bytes()), "{text}");
        }
        for text in [&*login("other"), "{}", ""] {
            assert!(!known.has_token_in(text.as_bytes()), "{text}");
        }
        assert!(knowing(&["t1"]).has_token_in(b"t1\n") && !knowing(&["t1"]).has_token_in(b"t12"));
    }

    #[test]
    fn a_next_value_is_told_from_other_text_by_its_form() {
        for (value, next) in [
            (r#"{"token":"t1","a":1,"b":2}"#, r#"{"token":"t2","c":3}"#),
            (r#"{"rt":"t1"}"#, r#"{"rt":"t2"}"#),
            (r#"{"rt":"t1"}"#, r#"{"rt":"t"#),
            ("API_KEY=t1", "API_KEY=t2\nREGION=eu"),
            ("first-token", "second-token\n"),
        ] {
            let known = knowing(&[value]);
            assert!(known.may_be_next(next.as_bytes()), "{next}");
            for other in ["", "a,1\nb,2", r#"{"theme": "dark"}"#] {
                assert!(!known.may_be_next(other.as_bytes()), "{value} {other}");
            }
        }
    }

    #[test]
    fn contents_resemble_a_value_that_they_equal_or_whose_keys_they_have() {
        assert!(resembles(b"token-1\n", b"token-1"));
        assert!(resembles(br#"{"b": 3, "a": 4}"#, br#"{"a":1,"b":2}"#));
        assert!(!resembles(br#"{"a":1}"#, br#"{"a":1,"b":2}"#));
        assert!(!resembles(b"notes", b"token"));
    }
}
