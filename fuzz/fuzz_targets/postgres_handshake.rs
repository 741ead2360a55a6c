//! Whatever a program sends first, the server is asked for one user and one database: the scope's.
#![no_main]

#[path = "../../actors/daemon/src/resources/database/handshake.rs"]
#[expect(dead_code, reason = "only its parser is fuzzed")]
mod handshake;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Ok(Some((opening, length))) = handshake::parse(input) else { return };
    assert_eq!(handshake::parse(&input[..length - 1]), Ok(None));
    let handshake::Opening::Startup(startup) = opening else { return };
    let packet = startup.packet("role", "scope");
    let words: Vec<_> = packet[8..].split(|&byte| byte == 0).collect();
    let is_identity = |pair: &&[&[u8]]| matches!(pair[0], b"user" | b"database" | b"replication");
    let identity: Vec<_> = words.chunks(2).filter(is_identity).flatten().copied().collect();
    assert_eq!(identity, ["user", "role", "database", "scope"].map(str::as_bytes));
});
