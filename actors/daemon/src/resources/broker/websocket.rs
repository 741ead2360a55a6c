//! A WebSocket through the broker. The value goes into the handshake. After that the bytes are
//! relayed, and the server's are masked.

use futures_util::TryStreamExt;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::header::{CONNECTION, HeaderMap, HeaderValue, SEC_WEBSOCKET_EXTENSIONS, UPGRADE};
use hyper::http::request::Parts;
use hyper::upgrade::OnUpgrade;
use hyper::{Response, upgrade};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncWriteExt, copy, split};
use tokio_util::io::{ReaderStream, StreamReader};

use super::body::{self, Body, BoxError};
use super::echoes::{Echoes, Masked};

/// A program's request for a WebSocket. No other upgrade is passed on.
pub(super) struct Upgrade(OnUpgrade);

impl Upgrade {
    pub(super) fn take(head: &mut Parts) -> Option<Self> {
        let program = head.extensions.remove::<OnUpgrade>()?;
        let is_asked = head.headers.get(UPGRADE)?.as_bytes().eq_ignore_ascii_case(b"websocket");
        // Compressed messages could not be masked.
        head.headers.remove(SEC_WEBSOCKET_EXTENSIONS);
        is_asked.then_some(Self(program))
    }

    /// Starts the relay, and returns the program's copy of the server's 101.
    pub(super) fn accept(self, mut response: Response<Incoming>, echoes: Echoes) -> Response<Body> {
        actix::spawn(relay(self.0, upgrade::on(&mut response), echoes));
        announce(response.headers_mut());
        response.map(|_| body::full(""))
    }
}

pub(super) fn announce(headers: &mut HeaderMap) {
    headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
    headers.insert(UPGRADE, HeaderValue::from_static("websocket"));
}

/// WebSocket has no half-close, so the end of either direction ends both.
async fn relay(program: OnUpgrade, server: OnUpgrade, echoes: Echoes) -> Result<(), BoxError> {
    let (mut from_program, mut to_program) = split(TokioIo::new(program.await?));
    let (from_server, mut to_server) = split(TokioIo::new(server.await?));
    let from_server = StreamBody::new(ReaderStream::new(from_server).map_ok(Frame::data));
    let mut from_server = StreamReader::new(Masked::new(from_server, echoes).into_data_stream());
    tokio::select! {
        _ = copy(&mut from_program, &mut to_server) => Ok(to_server.shutdown().await?),
        _ = copy(&mut from_server, &mut to_program) => Ok(to_program.shutdown().await?),
    }
}
