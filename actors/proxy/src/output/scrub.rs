//! Keeps secrets' values out of text that leaves the container as a log line or an error.

use std::cell::OnceCell;
use std::collections::{BTreeSet, HashMap, VecDeque};
use std::ops::Range;

use aho_corasick::BuildError;
use aho_corasick::automaton::Automaton;
use aho_corasick::nfa::contiguous::NFA;
use purser_wire::payload::secret::{MASK, Secret};
use serde_json::Value;

use super::escapes::{self, Decoded};

/// The shortest value or line that is masked, and the shortest part of one. Masking anything
/// shorter would garble ordinary text.
const MIN_VALUE: usize = 4;
const MIN_PART: usize = 8;
/// A shorter word with no digit is more likely a setting's name than its value.
const MIN_PLAIN_WORD: usize = 16;

/// Long values are searched for in pieces of this size, so that a truncated value is masked too.
const PIECE: usize = 64;

/// How many of one secret's earlier values are kept, and how many bytes of them.
const EARLIER_VALUES: usize = 64;
const EARLIER_BYTES: usize = 64 << 10;

#[derive(Default)]
pub(super) struct Scrubber {
    /// Each secret's values, the latest first.
    values: HashMap<String, VecDeque<Secret>>,
    /// Built when there is text to scrub, so that a rotation with no output does not rebuild it.
    finder: OnceCell<Result<NFA, BuildError>>,
}

impl Scrubber {
    /// Returns whether it is time to [`forget`](Self::forget).
    pub(super) fn remember(&mut self, name: &str, value: &Secret) -> bool {
        let values = self.values.entry(name.to_owned()).or_default();
        if values.front() == Some(value) {
            return false;
        }
        match values.iter().position(|known| known == value) {
            Some(place) => drop(values.remove(place)),
            None => drop(self.finder.take()),
        }
        values.push_front(value.clone());
        values.len() > 2 * worth_keeping(values)
    }

    /// Whether there is nothing to mask.
    pub(super) fn is_idle(&self) -> bool {
        self.values.is_empty()
    }

    /// Drops the oldest values.
    pub(super) fn forget(&mut self) {
        self.values.values_mut().for_each(|values| values.truncate(worth_keeping(values)));
        self.finder.take();
    }

    /// `cut` means that the text was truncated, so that it may end inside a value.
    pub(super) fn text(&self, text: &[u8], cut: bool) -> String {
        let Some(found) = self.find(text) else { return MASK.to_owned() };
        let end = if cut { text.len().saturating_sub(PIECE * escapes::WIDEST) } else { text.len() };
        let mut clean = Vec::with_capacity(end);
        let mut copied = 0;
        for range in found.into_iter().take_while(|range| range.start < end) {
            clean.extend([&text[copied..range.start], MASK.as_bytes()].concat());
            copied = range.end;
        }
        clean.extend(text.get(copied..end).unwrap_or_default());
        String::from_utf8_lossy(&clean).into_owned() + if cut { "…" } else { "" }
    }

    pub(super) fn json(&self, value: Value) -> Value {
        let text = |text: &str| self.text(text.as_bytes(), false);
        match value {
            Value::String(string) => text(&string).into(),
            Value::Number(number) if text(&number.to_string()).contains(MASK) => MASK.into(),
            Value::Array(items) => items.into_iter().map(|item| self.json(item)).collect(),
            Value::Object(members) => {
                members.into_iter().map(|(name, item)| (text(&name), self.json(item))).collect()
            }
            other => other,
        }
    }

    /// What to mask, in order and merged. `None` if the search could not be built.
    pub(super) fn find(&self, text: &[u8]) -> Option<Vec<Range<usize>>> {
        let mut ranges: Vec<Range<usize>> = Vec::new();
        if self.values.is_empty() {
            return Some(ranges);
        }
        // A value that is mistaken for a host's name comes back in lower case.
        let build = || NFA::builder().ascii_case_insensitive(true).build(self.patterns());
        let finder = self.finder.get_or_init(build).as_ref().ok()?;
        let matches = |text: &[u8]| {
            let found = finder.try_find_overlapping_iter(text.into()).ok()?;
            Some(found.map(|found| found.range()).collect::<Vec<_>>())
        };
        let mut found = matches(text)?;
        for Decoded { bytes, origins } in escapes::decodings(text) {
            found.extend(matches(&bytes)?.into_iter().map(|it| origins[it.start]..origins[it.end]));
        }
        found.sort_unstable_by_key(|range| range.end);
        for mut range in found {
            while let Some(last) = ranges.pop_if(|last| last.end >= range.start) {
                range.start = range.start.min(last.start);
            }
            ranges.push(range);
        }
        Some(ranges)
    }

    fn patterns(&self) -> BTreeSet<Vec<u8>> {
        let mut patterns = BTreeSet::new();
        for value in self.values.values().flatten() {
            let text = value.expose_text();
            let mut parts = Vec::new();
            add_parts(&text, MIN_VALUE, &mut parts);
            parts.extend(Some(text.trim().to_owned()).filter(|whole| whole.len() >= MIN_VALUE));
            // In form data `+` means a space. Elsewhere in a URL it is a plus sign.
            for spelling in parts.into_iter().flat_map(|part| [part.replace(' ', "+"), part]) {
                let bytes = spelling.as_bytes();
                let pieces = bytes.chunks_exact(PIECE).chain(bytes.rchunks(PIECE).next());
                patterns.extend(pieces.map(<[u8]>::to_vec));
            }
        }
        patterns
    }
}

fn worth_keeping(values: &VecDeque<Secret>) -> usize {
    let mut bytes = 0;
    let earlier = values.iter().skip(2).take(EARLIER_VALUES).take_while(|value| {
        bytes += value.expose_json().len();
        bytes <= EARLIER_BYTES
    });
    2 + earlier.count()
}

/// Adds the parts of `text` to mask: its lines and, for JSON, the parts of each string. For other
/// text it also adds the words that may be tokens, as in a header, a URL or a settings file.
fn add_parts(text: &str, shortest_line: usize, parts: &mut Vec<String>) {
    let mut pending = Vec::from_iter(serde_json::from_str(text).ok());
    let is_json = matches!(pending[..], [Value::Array(_) | Value::Object(_) | Value::String(_)]);
    let shortest = if is_json { MIN_PART } else { shortest_line };
    let lines = text.lines().map(str::trim).filter(|line| line.len() >= shortest);
    let words = text.split(|c: char| c.is_whitespace() || "\"'=;,@&<>".contains(c));
    let words = words.filter(|word| !is_time(word)).flat_map(|word| word.split(':'));
    parts.extend(lines.chain(words.filter(|word| !is_json && may_be_token(word))).map(Into::into));
    while let Some(value) = pending.pop() {
        match value {
            Value::String(leaf) if is_time(&leaf) => {}
            Value::String(leaf) => add_parts(&leaf, MIN_PART, parts),
            Value::Array(items) => pending.extend(items),
            Value::Object(members) => pending.extend(members.into_values()),
            _ => {}
        }
    }
}

/// A login file says when it was refreshed or expires. Masking a part of that, such as
/// `2027-01-02T08`, would garble the times in a program's log.
fn is_time(text: &str) -> bool {
    let digits_as_zero = text.bytes().map(|byte| if byte.is_ascii_digit() { b'0' } else { byte });
    let shape: Vec<_> = digits_as_zero.take(64).collect();
    shape.len() < 64
        && shape.starts_with(b"0000-00-00")
        && shape.iter().all(|it| b"0-:.+TZ ".contains(it))
}

fn may_be_token(word: &str) -> bool {
    word.len()
        >= if word.contains(|c: char| c.is_ascii_digit()) { MIN_PART } else { MIN_PLAIN_WORD }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    fn holding(values: &[&str]) -> Scrubber {
        let mut scrubber = Scrubber::default();
        for value in values {
            scrubber.remember("TOKEN", &Secret::from_text(value));
        }
        scrubber
    }

    fn scrubbed(value: &str, text: &str) -> String {
        holding(&[value]).text(text.as_bytes(), false)
    }

    #[test]
    fn a_value_is_masked_however_json_escapes_it() {
        for text in [r#"a"é/b"#, r#"a\"é/b"#, r#"a\"\u00e9/b"#, r#"a\"\u00e9\/b"#] {
            assert_eq!(scrubbed(r#"a"é/b"#, &format!("<{text}>")), "<[secret]>");
        }
    }

    #[test]
    fn a_value_is_masked_whichever_of_its_characters_an_encoder_escapes() {
        for text in [
            "a%2Bb+%27c%27%26%F0%9F%94%91",
            "a%2bb%20'c'%26%f0%9f%94%91",
            "a+b%20'c'&%F0%9F%94%91",
            r"a\u002Bb 'c'\u0026\ud83d\udd11",
            r"a+b \'c\'&\xf0\x9f\x94\x91",
        ] {
            assert_eq!(scrubbed("a+b 'c'&🔑", &format!("%<{text}>\\")), "%<[secret]>\\");
        }
    }

    #[test]
    fn each_line_of_a_value_and_each_string_of_a_json_value_is_masked() {
        assert_eq!(scrubbed("first-line\r\nsecond-line\n", "a second-line"), "a [secret]");
        let login = r#"{"type":"oauth","tokens":[{"refresh":"r-12345678"}]}"#;
        assert_eq!(scrubbed(login, "oauth: r-12345678"), "oauth: [secret]");
    }

    #[test]
    fn a_token_is_masked_apart_from_the_settings_the_url_or_the_header_around_it() {
        for value in ["password = \"t0ken-abc\"", "db://me:t0ken-abc@host", "Bearer t0ken-abc"] {
            assert_eq!(scrubbed(value, "password t0ken-abc"), "password [secret]");
        }
        assert_eq!(scrubbed("a+b/c d", "?a%2Bb%2Fc%20d&a%2Bb/c%20d"), "?[secret]&[secret]");
    }

    #[test]
    fn the_times_in_a_login_file_are_not_masked() {
        let log = "2027-01-02T08:15:09.123456Z refreshed t0ken-abc";
        for login in [
            r#"{"token": "t0ken-abc", "last_refresh": "2027-01-02T08:15:09.123456Z"}"#,
            "token = t0ken-abc\nexpiry = 2027-01-02T08:15:09.123456Z",
        ] {
            assert_eq!(scrubbed(login, log), log.replace("t0ken-abc", "[secret]"));
        }
    }

    #[test]
    fn values_that_overlap_leave_no_part_of_either() {
        assert_eq!(holding(&["abcdef", "defghi", "cdef"]).text(b"abcdefghi!", false), "[secret]!");
    }

    #[test]
    fn names_strings_and_numbers_of_an_error_are_masked() {
        let error = json!({ "123456": ["pin 123456", 123456, 7] });
        let clean = json!({ "[secret]": ["pin [secret]", "[secret]", 7] });
        assert_eq!(holding(&["123456"]).json(error), clean);
    }

    #[test]
    fn endless_rotation_keeps_a_bounded_history_and_every_other_secret() {
        let mut scrubber = Scrubber::default();
        scrubber.remember("FIXED", &Secret::from_text("fixed-value"));
        for turn in 0..1000 {
            if scrubber.remember("TOKEN", &Secret::from_text(&format!("token-{turn:04}"))) {
                scrubber.forget();
            }
        }
        let clean = scrubber.text(b"fixed-value token-0000 token-0950", false);
        assert_eq!(clean, "[secret] token-0000 [secret]");
    }

    proptest! {
        #[test]
        fn nothing_of_a_value_survives_wherever_its_line_is_cut(
            value in "[A-Z]{4,300}", before in "[a-z]{0,499}", keep in 0..2500usize, is_escaped: bool,
        ) {
            let escaped: String = value.bytes().map(|byte| format!("\\u{byte:04X}")).collect();
            let line = format!("{before}{}tail", if is_escaped { &escaped } else { &value });
            let kept = &line.as_bytes()[..keep.min(line.len())];
            let clean = holding(&[&value]).text(kept, kept.len() < line.len());
            prop_assert!(!clean.contains(|c: char| c.is_uppercase() || c == '\\'), "{clean}");
        }
    }
}
