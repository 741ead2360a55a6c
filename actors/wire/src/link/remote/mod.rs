//! A WebSocket link to another machine, which may be untrusted or may disappear without closing it.
//!
//! Each side sends pings even while it is not reading, and closes the link when a read has waited
//! [`LOST_LINK_SILENCE`] without getting a byte. So neither a slow message nor a peer that has
//! stopped reading counts as a lost link. A side that has stopped reading notices a loss when it
//! reads again.

mod pings;
mod watched;

use std::io;
use std::time::Duration;

use futures_util::StreamExt;
use secrecy::SecretString;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::handshake::server::{
    Callback, ErrorResponse, Request, Response,
};
use tokio_tungstenite::tungstenite::http::{StatusCode, header};
use tokio_tungstenite::tungstenite::protocol::Role;

use self::pings::Pinging;
use self::watched::Watched;
use super::Link;
use super::authorization::{AuthorizationError, identity_of};
use super::websocket::{frames, websocket_config};

/// How long a remote peer may send nothing, not even a ping, before its link counts as lost.
pub const LOST_LINK_SILENCE: Duration = Duration::from_secs(6);

/// The longest credential that is read from an unauthenticated peer.
pub const MAX_CREDENTIAL: usize = 4096;

/// Strips the whitespace and byte-order mark that an editor may leave around a credential in a
/// file.
pub fn trim_credential(text: &str) -> &str {
    text.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}')
}

impl Link {
    /// Makes the opening handshake for `url` on a connection that the caller dialed, and presents
    /// `credential`.
    pub async fn dial_remote<S>(url: &str, stream: S, credential: &SecretString) -> io::Result<Self>
    where
        S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    {
        let (stream, config) = (Watched::new(stream), Some(websocket_config()));
        let handshake = tokio_tungstenite::client_async_with_config(url, stream, config);
        Self::pinging(handshake.await.map_err(io::Error::other)?.0).authorize(credential).await
    }

    /// Answers the opening handshake on an accepted connection, and passes the peer's credential to
    /// `identify`. Until then the buffers are limited to a few KiB. The caller must apply a
    /// timeout.
    pub async fn accept_remote<S, Identity>(
        stream: S,
        identify: impl FnOnce(&SecretString) -> Option<Identity>,
    ) -> Result<(Self, Identity), AuthorizationError>
    where
        S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    {
        let limit = 2 * MAX_CREDENTIAL;
        let small = (websocket_config().max_message_size(Some(limit)).max_frame_size(Some(limit)))
            .write_buffer_size(0)
            .max_write_buffer_size(limit);
        let stream = Watched::new(stream);
        let handshake =
            tokio_tungstenite::accept_hdr_async_with_config(stream, NoBrowsers, Some(small));
        let mut socket =
            handshake.await.map_err(|why| AuthorizationError::Handshake(why.to_string()))?;

        // A WebSocket's limits cannot be raised, so a second one takes over the stream. Read byte
        // by byte, so that this one buffers nothing beyond the credential.
        socket.get_mut().reads_bytewise = true;
        let first = frames(&mut socket).next().await;
        let identity = identity_of(first, identify)?;
        let mut stream = socket.into_inner();
        stream.reads_bytewise = false;
        let socket =
            WebSocketStream::from_raw_socket(stream, Role::Server, Some(websocket_config()));
        Ok((Self::pinging(socket.await), identity))
    }

    fn pinging<S>(socket: WebSocketStream<Watched<S>>) -> Self
    where
        S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    {
        let (writer, reader) = socket.split();
        Self::of_messages(Pinging::start(writer), reader)
    }
}

/// Rejects browsers, because any web page can make one connect to an address behind a firewall.
/// Only browsers send `Origin`.
struct NoBrowsers;

impl Callback for NoBrowsers {
    fn on_request(self, request: &Request, response: Response) -> Result<Response, ErrorResponse> {
        if !request.headers().contains_key(header::ORIGIN) {
            return Ok(response);
        }
        let mut refusal = ErrorResponse::new(None);
        *refusal.status_mut() = StatusCode::FORBIDDEN;
        Err(refusal)
    }
}

#[cfg(test)]
mod tests;
