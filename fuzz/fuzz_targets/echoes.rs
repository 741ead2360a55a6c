//! However a stream is cut, it is masked as it would be in one piece, and keeps its length.
#![no_main]

#[path = "../../actors/daemon/src/resources/broker/echoes.rs"]
#[expect(dead_code, reason = "only the masking of pieces is fuzzed")]
mod echoes;

use bytes::Bytes;

/// Stands in no value, so a mask cannot help to form one.
const MASK: u8 = 0xff;
const CUT: u8 = 0;

fn masked<'a>(values: &[&[u8]], pieces: impl Iterator<Item = &'a [u8]>) -> Vec<u8> {
    let mut echoes = echoes::Echoes::default();
    values.iter().for_each(|value| echoes.add(value, &vec![MASK; value.len()]));
    let mut passed: Vec<_> = pieces.map(|it| echoes.push(Bytes::copy_from_slice(it))).collect();
    passed.push(echoes.release());
    passed.concat()
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut parts = input.splitn(3, |&byte| byte == MASK);
    let (Some(value), Some(other), Some(stream)) = (parts.next(), parts.next(), parts.next())
    else {
        return;
    };
    let pieces = stream.split(|&byte| byte == CUT);
    let whole = pieces.clone().collect::<Vec<_>>().concat();
    assert_eq!(masked(&[value], pieces.clone()), masked(&[value], [&*whole].into_iter()));

    // Where two values overlap, either may be the one that is masked.
    let passed = masked(&[value, other], pieces);
    assert_eq!(passed.len(), whole.len());
    for value in [value, other].into_iter().filter(|value| value.len() >= 8) {
        assert!(memchr::memmem::find(&passed, value).is_none());
    }
});
