//! Replaces unpaired UTF-16 surrogates in JSON. A server writes one when it cuts a text inside an
//! emoji, and many parsers then refuse the whole message.

use bytes::Bytes;
use memchr::memmem;

const REPLACEMENT: &[u8] = br"\ufffd";
const ESCAPE: usize = REPLACEMENT.len();

#[derive(PartialEq)]
enum Half {
    High,
    Low,
}

/// Replaces each unpaired half with U+FFFD. If there is none, nothing is parsed or copied.
pub fn mend(json: &Bytes) -> Bytes {
    let mut mended = None;
    for place in memmem::find_iter(json, br"\u") {
        let is_paired = match half(json, place) {
            Some(Half::High) => half(json, place + ESCAPE) == Some(Half::Low),
            Some(Half::Low) => place >= ESCAPE && half(json, place - ESCAPE) == Some(Half::High),
            None => continue,
        };
        if !is_paired {
            let copy = mended.get_or_insert_with(|| json.to_vec());
            copy[place..place + ESCAPE].copy_from_slice(REPLACEMENT);
        }
    }
    mended.map_or_else(|| json.clone(), Bytes::from)
}

/// The half whose escape starts at `place`.
fn half(json: &[u8], place: usize) -> Option<Half> {
    let [b'\\', b'u', b'd' | b'D', digits @ ..] = json.get(place..place + ESCAPE)? else {
        return None;
    };
    let backslashes = json[..place].iter().rev().take_while(|byte| **byte == b'\\').count();
    if backslashes % 2 == 1 || !digits.iter().all(u8::is_ascii_hexdigit) {
        return None;
    }
    match digits[0].to_ascii_lowercase() {
        b'8'..=b'b' => Some(Half::High),
        b'c'..=b'f' => Some(Half::Low),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_unpaired_half_is_replaced() {
        for (json, text) in [
            (r#""a\ud83d""#, "a\u{fffd}"),
            (r#""\uDE00\uD83D""#, "\u{fffd}\u{fffd}"),
            (r#""\ud83d\ud83d\uDE00\ude00""#, "\u{fffd}😀\u{fffd}"),
            (r#""\\ud83d\ude00""#, "\\ud83d\u{fffd}"),
            (r#""\\\ud83d\\ude00""#, "\\\u{fffd}\\ude00"),
        ] {
            assert_eq!(serde_json::from_slice::<String>(&mend(&json.into())).unwrap(), text);
        }
    }

    #[test]
    fn any_other_text_is_not_copied() {
        for json in [r#""\ud83d\uDE00 \ud7ff""#, r#""C:\\ud83d""#, r#""\ud8"}]"#, r"\ud8"] {
            assert_eq!(mend(&json.into()).as_ptr(), json.as_ptr(), "{json}");
        }
    }
}
