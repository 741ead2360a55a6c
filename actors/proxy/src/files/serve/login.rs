//! Tells which files beside a secret may hold a copy of it.
//!
//! The proxy sees a new token for the first time in such a file, so it cannot search for the token.
//! It goes by the file's name, and by whether its contents have the form of the current value.

use std::collections::BTreeMap;

use serde::de::IgnoredAny;

/// Words that programs add to the name of a temporary copy or a backup.
const COPY_WORDS: [&str; 11] =
    ["backup", "bak", "copy", "new", "old", "orig", "part", "prev", "swp", "temp", "tmp"];

/// For the login `auth.json`: `auth.json.bak`, `.auth.json.123.tmp`, `auth.old` and the like.
pub(super) fn is_named_after(name: &str, login: &str) -> bool {
    let (name, login) = (name.trim_start_matches('.'), login.trim_start_matches('.'));
    let rest = name.strip_prefix(login).filter(|rest| !rest.starts_with(char::is_alphanumeric));
    // Without an extension, `token` would also claim `token.db`.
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
pub(super) fn resembles(contents: &[u8], value: &[u8]) -> bool {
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

    #[test]
    fn contents_resemble_a_value_that_they_equal_or_whose_keys_they_have() {
        assert!(resembles(b"token-1\n", b"token-1"));
        assert!(resembles(br#"{"b": 3, "a": 4}"#, br#"{"a":1,"b":2}"#));
        assert!(!resembles(br#"{"a":1}"#, br#"{"a":1,"b":2}"#));
        assert!(!resembles(b"notes", b"token"));
    }
}
