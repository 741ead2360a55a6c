//! Undoes the escapes of URLs and of string literals. Encoders escape different characters, so the
//! text is decoded instead of searched for every encoding of a value.

/// The most bytes that an escape takes for one byte of text.
pub(super) const WIDEST: usize = r"\u0000".len();

/// What the escape at the start of a text stands for, and its length.
type Escape = fn(&[u8]) -> Option<(Vec<u8>, usize)>;

/// A text with one kind of escape undone.
pub(super) struct Decoded {
    pub(super) bytes: Vec<u8>,
    /// The offset in the original text of each byte, and of the end.
    pub(super) origins: Vec<usize>,
}

/// `text` decoded once for each kind of escape that it may have.
pub(super) fn decodings(text: &[u8]) -> impl Iterator<Item = Decoded> {
    let kinds = [(b'%', percent as Escape), (b'\\', backslash)].into_iter();
    kinds.filter(|(mark, _)| text.contains(mark)).map(|(_, escape)| read(text, escape))
}

fn read(text: &[u8], escape: Escape) -> Decoded {
    let (mut bytes, mut origins, mut at) = (Vec::new(), Vec::new(), 0);
    while at < text.len() {
        let escaped = escape(&text[at..]);
        let (meaning, length) = match &escaped {
            Some((meaning, length)) => (&meaning[..], *length),
            None => (&text[at..=at], 1),
        };
        bytes.extend(meaning);
        origins.resize(bytes.len(), at);
        at += length;
    }
    origins.push(at);
    Decoded { bytes, origins }
}

fn percent(text: &[u8]) -> Option<(Vec<u8>, usize)> {
    Some((vec![hex_byte(text.strip_prefix(b"%")?)?], 3))
}

fn backslash(text: &[u8]) -> Option<(Vec<u8>, usize)> {
    let in_json = |length| {
        let quoted = [b"\"", text.get(..length)?, b"\""].concat();
        Some((serde_json::from_slice::<String>(&quoted).ok()?.into_bytes(), length))
    };
    match text.strip_prefix(b"\\")? {
        [b'x', digits @ ..] => Some((vec![hex_byte(digits)?], 4)),
        [b'\'', ..] => Some((vec![b'\''], 2)),
        // A character above U+FFFF is a surrogate pair of two escapes.
        [b'u', ..] => in_json(WIDEST).or_else(|| in_json(2 * WIDEST)),
        _ => in_json(2),
    }
}

fn hex_byte(digits: &[u8]) -> Option<u8> {
    u8::from_str_radix(str::from_utf8(digits.get(..2)?).ok()?, 16).ok()
}
