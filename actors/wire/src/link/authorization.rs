//! The authorization frame, which the connecting side sends first. There is no reply: the other
//! side either serves the link or closes it.

use std::io;

use secrecy::{ExposeSecret, SecretString};

use super::Link;
use crate::payload::tagged;
use crate::{Frame, FrameType};

const DIRECT: u8 = 0;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum AuthorizationError {
    /// The WebSocket handshake failed, or came from a browser.
    #[error("the handshake failed: {0}")]
    Handshake(String),
    #[error("the peer left before it sent a credential")]
    Closed,
    /// The first frame was of another type or mode, or its credential was not UTF-8.
    #[error("the peer's first frame is not a direct authorization")]
    Malformed,
    #[error("the peer's credential is not known")]
    Unknown,
}

impl Link {
    /// Presents the dialer's credential.
    pub async fn authorize(mut self, credential: &SecretString) -> io::Result<Self> {
        let payload = tagged(DIRECT, credential.expose_secret().as_bytes());
        self.send(Frame::new(FrameType::Authorization, 0, 0, payload)).await?;
        Ok(self)
    }
}

/// Reads the dialer's credential from its first frame, and asks `identify` whose it is.
pub(super) fn identity_of<Identity>(
    first: Option<Frame>,
    identify: impl FnOnce(&SecretString) -> Option<Identity>,
) -> Result<Identity, AuthorizationError> {
    let first = first.ok_or(AuthorizationError::Closed)?;
    let (FrameType::Authorization, [DIRECT, credential @ ..]) =
        (first.frame_type, &first.payload[..])
    else {
        return Err(AuthorizationError::Malformed);
    };
    let credential = str::from_utf8(credential).map_err(|_| AuthorizationError::Malformed)?;
    identify(&credential.into()).ok_or(AuthorizationError::Unknown)
}
