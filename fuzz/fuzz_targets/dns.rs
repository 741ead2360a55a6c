//! A query gets a response with its id, which fits a datagram and is not itself a query.
#![no_main]

#[path = "../../actors/proxy/src/egress/dns.rs"]
#[expect(dead_code, reason = "only its parser is fuzzed")]
mod dns;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some(query) = dns::Query::parse(input) else { return };
    assert!(query.name.len() <= 253);
    let response = query.respond(dns::Answer::Address([192, 0, 2, 1].into()), dns::MAX_DATAGRAM);
    assert_eq!(response[..2], input[..2]);
    assert!(response.len() <= 512 && dns::Query::parse(&response).is_none());
});
