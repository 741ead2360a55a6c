//! Telling secrets from settings. A setting in the vault does no harm, so doubt means secret.

use super::host::Text;
use super::words;

/// How a word of a secret's name ends, as in `PGPASSWORD` and `apiKey`.
const ENDINGS: &str = "auth authorization cookie cookies credential credentials creds key keys \
                       pass passphrase passwd password pw pwd secret secrets token webhook";
const WORDS: &str = "bearer dsn jwt pat pin salt seed session sig signature mnemonic";
/// The last word of a name that is only about a secret, as in `AUTH_TYPE`.
const ABOUT: &str = "dir enabled file host limit method mode path port timeout type url username";

pub(super) fn is_secret_name(name: &str) -> bool {
    let name = name.to_lowercase();
    let is_in = |list: &str, word: &str| list.split(' ').any(|it| it == word);
    let is_telling =
        |word| is_in(WORDS, word) || ENDINGS.split(' ').any(|ending| word.ends_with(ending));
    words(&name).any(is_telling) && !words(&name).next_back().is_some_and(|it| is_in(ABOUT, it))
}

/// `name` is that of the variable, header or option that holds it.
pub(super) fn is_secret(name: &str, text: &Text) -> bool {
    let is_trivial = ["", "true", "false", "0", "1"].contains(&&*text.value.to_lowercase());
    text.gap.is_some()
        || !is_trivial && (text.has_secret || is_secret_name(name) || looks_secret(&text.value))
}

fn looks_secret(value: &str) -> bool {
    // As in a query, a connection string or JSON.
    let mut names = value.split_inclusive([':', '=']).filter(|piece| piece.ends_with([':', '=']));
    let rest = match value.split_once("://") {
        Some((_, rest)) if rest.contains('@') && !rest.contains("/@") => return true,
        // A host's name is often a jumble, and no secret.
        Some((_, rest)) => rest.find(['/', '?']).map_or("", |end| &rest[end..]),
        None if value.starts_with('/') || value.starts_with("~/") => "",
        None if value.contains(['!', '#', '$', '%', '^']) => return true,
        None => value,
    };
    names.any(|piece| words(piece).next_back().is_some_and(is_secret_name))
        || value.contains("Bearer ")
        || words(rest).any(is_jumble)
}

fn is_jumble(word: &str) -> bool {
    let digits = word.bytes().filter(u8::is_ascii_digit).count();
    word.len() >= 20 || digits >= 9 || (word.len() >= 6 && (1..word.len()).contains(&digits))
}
