//! Makes the random text that a program gets in place of a value. It has the value's shape, since
//! many programs check a key's prefix, length or parts before they use it.

/// With fewer random characters, a placeholder could be guessed, or occur in a header by chance.
const FEWEST_RANDOM: usize = 16;

/// The most of a value that counts as its prefix.
const LONGEST_PREFIX: usize = 16;

/// Prefixes that are not words in lower case.
const KNOWN_PREFIXES: [&str; 7] = ["AKIA", "ASIA", "AIza", "ATATT", "eyJ", "SG.", "Bearer "];

/// Each part of a value is replaced with random characters from the first alphabet that has all of the
/// part's characters, or else from the last alphabet.
const ALPHABETS: [&str; 4] = [
    "0123456789",
    "0123456789abcdef",
    "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ",
    "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz",
];

pub(super) fn like(value: &str) -> String {
    let (prefix, rest) = value.split_at(prefix_length(value));
    let is_uuid = rest.len() == 36 && rest.chars().all(|c| c.is_ascii_hexdigit() || c == '-');
    let is_separator = |c: char| ":.".contains(c) || (is_uuid && c == '-');
    let mut placeholder = prefix.to_owned();
    for part in rest.split_inclusive(is_separator) {
        let text = part.trim_end_matches(is_separator);
        let fits = |alphabet: &&str| text.chars().all(|c| alphabet.contains(c));
        placeholder.extend(random(ALPHABETS.into_iter().find(fits), text.len()));
        placeholder += &part[text.len()..];
    }
    let made = rest.len() - rest.matches(is_separator).count();
    placeholder.extend(random(None, FEWEST_RANDOM.saturating_sub(made)));
    placeholder
}

/// A prefix, such as `sk-ant-api03-`, names a kind of key and is no secret. It is kept only if
/// what follows is long and looks random, so a passphrase does not show its first words.
fn prefix_length(value: &str) -> usize {
    let is_word = |word: &&str| {
        word.strip_suffix(['-', '_']).is_some_and(|word| {
            let letters = word.trim_end_matches(|c: char| c.is_ascii_digit());
            letters.chars().all(|c| c.is_ascii_lowercase())
                && !letters.chars().all(|c| c.is_ascii_hexdigit())
                && word.len() <= 8.min(letters.len() + 2)
        })
    };
    let word_ends = value.split_inclusive(['-', '_']).take_while(is_word).scan(0, |end, word| {
        *end += word.len();
        Some(*end)
    });
    let known = KNOWN_PREFIXES.iter().filter(|it| value.starts_with(**it)).map(|it| it.len());
    let leaves_enough = |end: &usize| {
        let rest = &value[*end..];
        *end <= LONGEST_PREFIX
            && rest.len() >= FEWEST_RANDOM
            && rest.contains(|c: char| c.is_ascii_digit() || c.is_ascii_uppercase())
    };
    word_ends.chain(known).filter(leaves_enough).max().unwrap_or(0)
}

fn random(alphabet: Option<&'static str>, length: usize) -> impl Iterator<Item = char> {
    let alphabet = alphabet.unwrap_or(ALPHABETS[3]).as_bytes();
    let mut bytes = vec![0; length];
    getrandom::fill(&mut bytes).expect("the kernel gives random bytes");
    bytes.into_iter().map(|byte| alphabet[usize::from(byte) % alphabet.len()].into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_placeholder_has_the_prefix_and_the_length_of_its_value_and_nothing_more() {
        let random = "R4nd0mR4nd0m+R4nd0m/R4nd0m";
        for prefix in ["", "ghp_", "github_pat_", "sk-ant-api03-", "xoxb-", "AIza"] {
            let value = format!("{prefix}{random}");
            let made = like(&value);
            let rest = made.strip_prefix(prefix).unwrap();
            assert_eq!(made.len(), value.len());
            assert!(rest.chars().all(|c| c.is_ascii_alphanumeric()) && !rest.contains("R4nd0m"));
            assert_ne!(made, like(&value));
        }
    }

    #[test]
    fn the_parts_of_a_value_keep_their_alphabets() {
        let uuid = "abcdef12-e29b-41d4-a716-446655440000";
        assert!(like(uuid).parse::<uuid::Uuid>().is_ok() && !like(uuid).starts_with("abcdef12"));
        let bot = like("123456789:AAE_abcdefghijklmnop-QRS");
        assert!(bot.split_once(':').unwrap().0.parse::<u64>().is_ok(), "{bot}");
    }

    #[test]
    fn a_password_shows_none_of_its_words_and_gets_a_placeholder_that_cannot_be_guessed() {
        assert!(!like("correct-horse-battery-staple-again").contains("correct"));
        for short in ["my_pin1", "é", "::"] {
            let made = like(short);
            assert!(made.len() >= FEWEST_RANDOM && !made.starts_with("my_"), "{made}");
        }
    }
}
