//! Whatever a login file and an issuer's answer hold, a refresh keeps the new refresh token, and a
//! copy does not show it. The input is the file, a NUL, and the answer.
#![no_main]

#[path = "../../actors/daemon/src/base/config"]
mod base {
    #[path = "token_fields.rs"]
    pub mod config;
}

#[path = "../../actors/daemon/src/resources/logins"]
#[expect(dead_code, reason = "only its parsers are fuzzed")]
mod logins {
    pub mod answer;
    pub mod file;
    pub mod message;
    mod times;
}

use std::time::{Duration, UNIX_EPOCH};

use base::config::TokenFields;
use logins::answer::Reply;
use logins::file::Login;
use logins::message::Encoding;
use purser_wire::payload::secret::Secret;

const USUAL: &str = r#"{"a":{"access_token":"a","refresh_token":"r","expiry":"","scope":[]}}"#;

libfuzzer_sys::fuzz_target!(|input: &str| {
    let (file, answer) = input.split_once('\0').unwrap_or((USUAL, input));
    let (fields, now) = (TokenFields::default(), UNIX_EPOCH + Duration::from_secs(1_800_000_000));
    let (members, encoding) = Encoding::read(answer.as_bytes());
    encoding.write(&members.into());

    let Ok(login) = Login::parse(&Secret::from_text(file), &fields) else { return };
    let copy = login.map_secrets(|_, _| "hidden".into());
    assert_eq!(copy.refresh_token(), login.refresh_token().and(Some("hidden")));

    let reply = Reply::Answered { status: 200, body: answer.to_owned().into() };
    let Ok(answer) = reply.read(&fields, now) else { return };
    answer.aged(Duration::from_secs(1));
    let refreshed = login.refreshed(&answer, now);
    if let Some(old) = login.refresh_token() {
        assert_eq!(refreshed.refresh_token(), answer.tokens.refresh_token().or(Some(old)));
    }
});
