//! What a token endpoint's reply means.

use std::time::{Duration, SystemTime};

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use bytes::Bytes;
use serde_json::Value;

use super::file::{Kind, Login};
use super::message::Encoding;
use super::times::{self, Meaning};
use crate::base::config::TokenFields;

/// Ten years. A longer lifetime is taken as this one, so that adding it to a date cannot overflow.
const LONGEST_LIFETIME: f64 = 10.0 * 365.0 * 86_400.0;

/// How a request to a token endpoint ended.
pub enum Reply {
    Answered {
        status: u16,
        body: Bytes,
    },
    /// The request was not sent, for this reason.
    NotSent(String),
    /// The request was sent, and no complete answer came, for this reason.
    Unanswered(String),
}

/// An answer that has new tokens.
#[derive(Clone, Debug)]
pub struct Answer {
    pub tokens: Login,
    /// The lifetime of the access token.
    pub lifetime: Option<Duration>,
    pub encoding: Encoding,
}

/// Why a reply has no tokens.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Failure {
    /// The issuer declined the request, so the refresh token is not spent.
    #[error("the issuer answered {status} {code}")]
    Declined { status: u16, code: String },
    #[error("the issuer cannot be reached: {0}")]
    NotSent(String),
    /// The issuer may have replaced the tokens.
    #[error("{0}")]
    Unknown(String),
}

impl Failure {
    /// Whether only a new login can help.
    pub fn is_refusal(&self) -> bool {
        let codes = ["invalid_grant", "invalid_client", "unauthorized_client", "invalid_token"];
        matches!(self, Self::Declined { status, code }
            if *status == 401 || codes.contains(&&**code) || code.contains("refresh_token"))
    }
}

impl Reply {
    /// `sent` is when the request left.
    pub fn read(self, fields: &TokenFields, sent: SystemTime) -> Result<Answer, Failure> {
        let (status, body) = match self {
            Self::Answered { status, body } => (status, body),
            Self::NotSent(why) => return Err(Failure::NotSent(why)),
            Self::Unanswered(why) => {
                return Err(Failure::Unknown(format!("the issuer did not answer: {why}")));
            }
        };
        let (members, encoding) = Encoding::read(&body);
        let (json, is_success) = (Value::Object(members), (200..300).contains(&status));
        let code = error_code(&json);
        match Login::of_answer(json, fields) {
            Ok(tokens) if is_success => {
                Ok(Answer { lifetime: lifetime(&tokens, sent), tokens, encoding })
            }
            // Some issuers report an error with 200.
            _ if is_success && code.is_none() => Err(Failure::Unknown(format!(
                "the issuer answered {status} with no token that Purser can find"
            ))),
            // The issuer may have done its work before it failed, or before a gateway gave up on it.
            _ if status >= 500 && status != 503 => {
                Err(Failure::Unknown(format!("the issuer answered {status}")))
            }
            _ => Err(Failure::Declined { status, code: code.unwrap_or("server_error".into()) }),
        }
    }
}

impl Answer {
    /// The answer's tokens for someone who gets them `age` after they were issued.
    pub fn aged(&self, age: Duration) -> Login {
        // To many programs, 0 means that the token never expires.
        let left = self.lifetime.map(|it| it.saturating_sub(age).as_secs_f64().max(1.0));
        let mut tokens = self.tokens.clone();
        tokens.set_times(|meaning| left.filter(|_| meaning == Meaning::Lifetime));
        tokens
    }
}

/// The part of a JWT before its signature, with the last dot. `None` for any other token.
pub(crate) fn unsigned_part(token: &str) -> Option<&str> {
    let is_jwt = token.starts_with("eyJ") && token.split('.').count() == 3;
    let (unsigned, signature) = token.split_at(token.rfind('.')? + 1);
    (is_jwt && !signature.is_empty()).then_some(unsigned)
}

fn lifetime(tokens: &Login, sent: SystemTime) -> Option<Duration> {
    let claimed = || {
        let claims = unsigned_part(tokens.token(Kind::Access)?)?.split('.').nth(1)?;
        let claims = BASE64_URL_SAFE_NO_PAD.decode(claims.trim_end_matches('=')).ok()?;
        serde_json::from_slice::<Value>(&claims).ok()?["exp"].as_f64()
    };
    let until = |date| times::date_in_seconds(date) - times::seconds(sent);
    let seconds = tokens.time(Meaning::Lifetime).filter(|seconds| *seconds > 0.0);
    let seconds = seconds.or_else(|| tokens.time(Meaning::Expiry).or_else(claimed).map(until))?;
    Some(Duration::from_secs_f64(seconds.clamp(0.0, LONGEST_LIFETIME)))
}

/// The code of an error. The rest of an error is not used, since it may quote the refresh token.
fn error_code(json: &Value) -> Option<String> {
    let is_code = |code: &&str| {
        (1..=48).contains(&code.len())
            && code.bytes().all(|it| it.is_ascii_lowercase() || it == b'_')
    };
    let places = ["/error", "/error/code", "/error/type", "/code"];
    places.iter().find_map(|at| json.pointer(at)?.as_str().filter(is_code)).map(str::to_owned)
}
