//! The WebSocket on which a tool's program calls the daemon's API.

use std::future::ready;
use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::{SinkExt, StreamExt};
use hyper::body::Incoming;
use hyper::header::ORIGIN;
use hyper::upgrade::Upgraded;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use purser_mcp::front::{Body, names_loopback, refusal};
use purser_wire::payload::Kind;
use purser_wire::tags::Channel;
use purser_wire::{Frame, FrameType, MAX_PAYLOAD, websocket_config, websocket_fragments};
use tokio::sync::Semaphore;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::handshake::server::create_response_with_body;
use tokio_tungstenite::tungstenite::protocol::Role;
use tokio_tungstenite::tungstenite::{Error, Message};

use super::Halves;

const MAX_CONNECTIONS: usize = 16;

pub(super) struct Endpoint {
    kind: Kind,
    halves: Rc<Halves>,
    permits: Arc<Semaphore>,
}

impl Endpoint {
    pub(super) fn new(kind: Kind, halves: Rc<Halves>) -> Self {
        Self { kind, halves, permits: Arc::new(Semaphore::new(MAX_CONNECTIONS)) }
    }

    pub(super) fn upgrade(&self, request: Request<Incoming>) -> Response<Body> {
        if self.kind == Kind::Agent {
            return refusal(StatusCode::FORBIDDEN, "only a tool has a daemon connection");
        }
        // A tool may be a browser, and the pages that it shows must not use the tool's permissions.
        if !request.headers().get_all(ORIGIN).iter().all(names_loopback) {
            return refusal(StatusCode::FORBIDDEN, "web pages of other hosts may not connect");
        }
        let response = match create_response_with_body(&request, Body::default) {
            Ok(response) => response,
            Err(error) => return refusal(StatusCode::BAD_REQUEST, &error.to_string()),
        };
        let Ok(permit) = self.permits.clone().try_acquire_owned() else {
            let why = format!("a tool may have {MAX_CONNECTIONS} daemon connections; close one");
            return refusal(StatusCode::TOO_MANY_REQUESTS, &why);
        };
        let halves = self.halves.clone();
        actix::spawn(async move {
            if let Ok(socket) = hyper::upgrade::on(request).await {
                serve(socket, &halves).await;
            }
            drop(permit);
        });
        response
    }
}

async fn serve(socket: Upgraded, halves: &Halves) {
    // Each message, header and all, becomes the payload of a frame.
    let config = websocket_config().max_message_size(Some(MAX_PAYLOAD));
    let mut socket =
        WebSocketStream::from_raw_socket(TokioIo::new(socket), Role::Server, Some(config)).await;
    if let Some(duplex) = halves.connect(Channel::Daemon).await {
        let (writer, reader) = (&mut socket).split();
        let frames = reader.scan((), |(), message| ready(filter_frame(message))).filter_map(ready);
        duplex.relay(frames, writer.with_flat_map(websocket_fragments)).await;
    }
    socket.close(None).await.ok();
}

/// `None` ends the connection, and `Some(None)` drops the message.
fn filter_frame(message: Result<Message, Error>) -> Option<Option<Bytes>> {
    let Message::Binary(message) = message.ok()? else { return Some(None) };
    match Frame::decode(message.clone())?.frame_type {
        FrameType::Authorization => None,
        FrameType::Response | FrameType::ResponseFinish => Some(None),
        _ => Some(Some(message)),
    }
}
