//! Tells secrets from settings. A setting in the vault does no harm, so an unclear value is a secret.

use super::host::Text;
use super::{is_in, words};

/// A name is a secret's if one of its words has one of these endings, as in `PGPASSWORD` and `apiKey`.
const ENDINGS: &str = "auth authorization cookie cookies credential credentials creds key keys \
                       pass passphrase passwd password pw pwd secret secrets token webhook";
const WORDS: &str = "bearer dsn jwt pat pin salt seed session sig signature mnemonic";
/// The last word of a name that describes a secret without holding it, as in `AUTH_TYPE`.
const ABOUT: &str = "dir enabled file host limit method mode path port timeout type url username";
/// The last word of a query parameter that selects something, as in `project_ref`.
const SELECTORS: &str =
    "features org project ref region repo team tools toolsets version workspace";

pub(super) fn is_secret_name(name: &str) -> bool {
    let name = name.to_lowercase();
    let is_telling =
        |word| is_in(WORDS, word) || ENDINGS.split(' ').any(|ending| word.ends_with(ending));
    words(&name).any(is_telling) && !words(&name).next_back().is_some_and(|it| is_in(ABOUT, it))
}

/// `name` is that of the variable, header or option that holds it.
pub(super) fn is_secret(name: &str, text: &Text) -> bool {
    let is_trivial = ["", "true", "false", "0", "1"].contains(&&*text.value.to_lowercase());
    let is_marked = !text.secrets.is_empty() || is_secret_name(name);
    text.gap.is_some()
        || is_marked && (text.blank.is_some() || !is_trivial)
        || looks_secret(&text.value)
}

/// For a segment of a URL's path, which follows the segment `name`, or for a query parameter.
pub(super) fn is_secret_in_url(name: &str, piece: &Text) -> bool {
    if piece.gap.is_some() || !piece.secrets.is_empty() {
        return true;
    }
    if is_secret_name(name) {
        return is_secret(name, piece) && !is_in("mcp sse", &piece.value);
    }
    // Ordinary words can have digits too, as `context7` and `v1beta1` do.
    let is_ordinary = |word: &str| {
        let letters = word.trim_end_matches(|c: char| c.is_ascii_digit());
        let is_numbered = word.len() - letters.len() == 1
            && word.len() <= 10
            && letters.bytes().all(|c| c.is_ascii_lowercase());
        is_numbered || word.starts_with('v') && (word.contains("alpha") || word.contains("beta"))
    };
    let is_mixed = |word: &str| word.len() >= 12 && word.matches(char::is_uppercase).count() > 3;
    let is_selector = words(name).next_back().is_some_and(|word| is_in(SELECTORS, word));
    !is_selector
        && words(&piece.value)
            .any(|word| is_mixed(word) || looks_random(word) && !is_ordinary(word))
}

/// Whether the value is an example that a README shows in place of a secret, such as `<TOKEN>` or
/// `your-api-key`.
pub(super) fn is_example(value: &str) -> bool {
    let value = value.to_lowercase();
    value.starts_with('<') && value.ends_with('>')
        || ["...", "…", "xxxx"].iter().any(|end| value.ends_with(end))
        || words(&value).any(|word| word == "your")
}

fn looks_secret(value: &str) -> bool {
    // The value may hold names and values of its own, as a query, a connection string or JSON does.
    let mut names = value.split_inclusive([':', '=']).filter(|piece| piece.ends_with([':', '=']));
    let rest = match value.split_once("://") {
        Some((_, rest)) if rest.contains('@') && !rest.contains("/@") => return true,
        // A host name often looks random, and is not a secret.
        Some((_, rest)) => rest.find(['/', '?']).map_or("", |end| &rest[end..]),
        None if value.starts_with('/') || value.starts_with("~/") => "",
        None if value.contains(['!', '#', '$', '%', '^']) => return true,
        None => value,
    };
    names.any(|piece| words(piece).next_back().is_some_and(is_secret_name))
        || value.contains("Bearer ")
        || words(rest).any(looks_random)
}

fn looks_random(word: &str) -> bool {
    let digits = word.bytes().filter(u8::is_ascii_digit).count();
    word.len() >= 20 || digits >= 9 || (word.len() >= 6 && (1..word.len()).contains(&digits))
}
