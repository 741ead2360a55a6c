//! A frame, and a channel request on every kind of scope, is written back as it was read.
#![no_main]

use bytes::Bytes;
use purser_wire::Frame;
use purser_wire::payload::Kind;
use purser_wire::tags::Tags;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some(frame) = Frame::decode(Bytes::copy_from_slice(input)) else { return };
    assert_eq!(frame.encode(), input);
    for tags in [Tags::run_client, Tags::run_provider, Tags::begin_provider, Tags::begin_proxy] {
        for tags in [Kind::Agent, Kind::Tool].map(tags) {
            if let Some((channel, body)) = tags.split(&frame.payload) {
                assert_eq!(tags.request(channel, &body), frame.payload);
            }
        }
    }
});
