//! What the stdio and HTTP transports have in common.

use std::cell::OnceCell;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use hyper::header::HeaderValue;
use purser_wire::payload::mcp::McpError;

use super::http::Http;
use super::inbox::Inbox;
use super::stdio::Stdio;
use crate::Caller;
use crate::generation::{self, Generation};
use crate::raw::Object;

/// A dying program's pipes and sockets close one after another. This is the longest wait for the
/// next one to close, and it runs out only if the program is still alive.
pub(super) const CLOSE_GRACE: Duration = Duration::from_millis(250);

/// Why a request has no result.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Failure {
    /// It was answered with an error.
    Refused(McpError),
    /// The program cannot have read it.
    Undelivered(String),
    /// The program may have read it.
    Lost(String),
    /// The program does not know the session, and so did not act on it.
    Expired,
}

impl Failure {
    pub(super) fn undelivered() -> Self {
        Self::Undelivered("the program ended before it read the request".into())
    }

    pub(super) fn ended() -> Self {
        Self::Lost("the program ended before it answered".into())
    }
}

impl From<McpError> for Failure {
    fn from(error: McpError) -> Self {
        Self::Refused(error)
    }
}

impl From<Failure> for McpError {
    fn from(failure: Failure) -> Self {
        match failure {
            // `UNDELIVERED` makes the daemon send the call again, so a program must not be able to
            // return it.
            Failure::Refused(error) if error.code == Self::UNDELIVERED => {
                Self { code: Self::INTERNAL, ..error }
            }
            Failure::Refused(error) => error,
            Failure::Undelivered(why) => Self::new(Self::UNDELIVERED, why),
            Failure::Lost(why) => Self::internal(why),
            Failure::Expired => Self::internal(
                "the program does not know a session that it had just opened; check that it keeps its sessions",
            ),
        }
    }
}

/// What the handshake has settled.
#[derive(Clone)]
pub(super) struct Protocol {
    pub(super) generation: Generation,
    /// Unknown until the handshake is answered.
    pub(super) version: Option<String>,
    /// Given with the answer to `initialize`, if at all.
    pub(super) session_id: OnceCell<HeaderValue>,
}

#[derive(Clone)]
pub(super) enum Transport {
    Stdio(Rc<Stdio>),
    Http(Rc<Http>),
}

impl Transport {
    fn inbox(&self) -> &Inbox {
        match self {
            Self::Stdio(stdio) => &stdio.inbox,
            Self::Http(http) => &http.inbox,
        }
    }

    /// Dropping the future cancels the request.
    pub(super) async fn request(
        &self,
        protocol: &Protocol,
        method: &str,
        mut params: Object<'_>,
        caller: Option<&Caller>,
    ) -> Result<Bytes, Failure> {
        if protocol.generation == Generation::New {
            let mut options = caller.map(|it| it.options).unwrap_or_default();
            if self.inbox().roots().fixed().is_some() {
                options.capabilities = options.capabilities.with_roots();
            }
            generation::add_client_meta(&mut params, options);
        }
        match self {
            Self::Stdio(stdio) => stdio.request(method, &params).await,
            // Boxed so that each exchange on stdio has a smaller future.
            Self::Http(http) => Box::pin(http.request(protocol, method, &params, caller)).await,
        }
    }

    /// Sends a notification ahead of any later request.
    pub(super) async fn notify(&self, protocol: &Protocol, line: Bytes) {
        match self {
            Self::Stdio(stdio) => stdio.notify(line),
            Self::Http(http) => http.notify(protocol, line).await,
        }
    }
}
