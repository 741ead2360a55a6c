//! An ask or an answer that decodes means the same when it is encoded and decoded again.
#![no_main]

use bytes::Bytes;
use purser_wire::payload::fuse::ask::{Ask, Stat, decode_entries, encode_entries};
use purser_wire::payload::fuse::op::{Op, decode_outcome, encode_outcome};
use purser_wire::payload::fuse::{off_run, on_run};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [tag, body @ ..] = input else { return };
    let (tag, body) = (*tag, Bytes::copy_from_slice(body));
    if let Some(ask) = Ask::decode(tag, body.clone()) {
        assert_eq!(Ask::decode(tag, ask.encode().unwrap().slice(1..)).as_ref(), Some(&ask));
        let answer = ask.decode_answer(&body);
        assert_eq!(ask.decode_answer(&ask.encode_answer(answer.clone())).ok(), answer.ok());
    }
    if let Some((mount, ask)) = off_run(body.clone()) {
        assert_eq!(on_run(tag, &mount, &ask).unwrap(), input);
    }
    if let Some(stat) = Stat::decode(body.clone()) {
        assert_eq!(Stat::decode(stat.encode()), Some(stat));
    }
    if let Some(entries) = decode_entries(body.clone()) {
        assert_eq!(decode_entries(encode_entries(&entries).unwrap()), Some(entries));
    }
    if let Some(op) = Op::decode(&body) {
        assert_eq!(Op::decode(&op.encode().slice(1..)), Some(op));
    }
    if let Some(outcome) = decode_outcome(&body) {
        assert_eq!(decode_outcome(&encode_outcome(&outcome)), Some(outcome));
    }
});
