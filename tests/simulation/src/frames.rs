//! What the parties say to each other, with the wire's encoding left out.

use bytes::Bytes;
use purser_daemon::rules::JobId;
use purser_wire::payload::secret::Secret;

use crate::cast::Role;

pub(crate) type RunId = usize;
pub(crate) type CallId = usize;

/// A single-use token. Spending it gets the login's next generation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Token {
    pub(crate) login: u8,
    pub(crate) generation: u16,
}

/// A program's rotating values, in declared order.
pub(crate) type Tokens = Vec<Token>;

impl Token {
    pub(crate) fn secret(self) -> Secret {
        Secret::from_text(&format!("{}-{}", self.login, self.generation))
    }

    pub(crate) fn of(secret: &Secret) -> Self {
        let (login, generation) = secret.expose_json().trim_matches('"').split_once('-').unzip();
        let token =
            || Some(Self { login: login?.parse().ok()?, generation: generation?.parse().ok()? });
        token().expect("the vault holds only tokens")
    }
}

/// A body for the provider, which relays it unread.
pub(crate) fn encode(tokens: &[Token]) -> Bytes {
    let bytes = tokens.iter().flat_map(|token| {
        let [high, low] = token.generation.to_be_bytes();
        [token.login, high, low]
    });
    bytes.collect()
}

pub(crate) fn decode(body: &[u8]) -> Tokens {
    let token = |&[login, high, low]: &[u8; 3]| Token {
        login,
        generation: u16::from_be_bytes([high, low]),
    };
    body.as_chunks().0.iter().map(token).collect()
}

/// Who asks for a last checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Asker {
    Daemon,
    Provider,
}

/// Towards the program.
#[derive(Debug, PartialEq)]
pub(crate) enum Down {
    Open(Role),
    /// The registration's answer: the first values, or a refusal.
    Registered(Option<Tokens>),
    Feed(Tokens),
    /// An exchange or a message. A listing belongs to no call.
    Job(JobId, Option<CallId>),
    Cancel(JobId),
    ToolAnswered,
    Checkpoint(Asker),
    Stop,
    /// The link has ended.
    Closed,
}

/// Towards the daemon.
#[derive(Debug, PartialEq)]
pub(crate) enum Up {
    Begun,
    Registration,
    Running,
    Fed,
    Active,
    Inactive(Tokens),
    Error,
    Answer(JobId, Answer),
    Rotated(Tokens),
    LastValues(Asker, Tokens),
    /// An agent's program calls this tool.
    ToolCall(usize),
    Finish,
    /// The link has ended.
    Closed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Answer {
    /// With the token that a stock tool wrote in this call.
    Done(Option<Token>),
    /// A loop has taken the message.
    Taken,
    Failed,
    Undelivered,
}
