//! `containers::tools::list` and `connect`: a tool container's MCP channels, for any connection of
//! the identity that runs it.
//!
//! A connect's channels go to the same begin scope as the run's. So the proxy treats both in the
//! same way, and it is the run's client that receives the Active and feeds the secrets.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use purser_wire::payload::inventory::{Connect, ListedTool};
use purser_wire::payload::mcp::{McpError, encode_answer};
use purser_wire::payload::{Failure, Kind, outcome, tagged_json};
use purser_wire::tags::{Channel, Tags};
use purser_wire::{Event, Events, Incoming, MAX_CHANNELS, Responder, Scope};
use tokio::sync::{Semaphore, watch};

use crate::{Identity, Provider};

/// How many of a container's channels its connects may hold in total. The run needs some for feeds.
const MAX_CONNECTED: usize = MAX_CHANNELS / 4;

/// A tool container whose id has been sent.
#[derive(Clone)]
pub(crate) struct Connectable {
    listing: ListedTool,
    begin: Scope,
    room: Arc<Semaphore>,
    /// Closes when the container is gone.
    alive: watch::Receiver<()>,
}

impl Connectable {
    pub(crate) fn new(listing: ListedTool, begin: Scope, alive: watch::Receiver<()>) -> Self {
        Self { listing, begin, room: Semaphore::new(MAX_CONNECTED).into(), alive }
    }

    async fn serve(self, scope: Scope, mut events: Events) {
        let (mut relays, mut alive) = (FuturesUnordered::new(), self.alive.clone());
        let _stop = loop {
            let event = tokio::select! {
                biased;
                Some(()) = relays.next() => continue,
                _ = alive.changed() => break None,
                event = events.next() => event,
            };
            match event {
                Some(Event::Opened(Incoming { request, responder })) => {
                    match Tags::connect().split(&request) {
                        Some((Channel::Stop, _)) => break Some(responder),
                        Some((channel, body)) => relays.push(self.relay(channel, body, responder)),
                        None => {}
                    }
                }
                Some(_) => {}
                None => break None,
            }
        };
        // Finish the scope before the responders are dropped, because dropping a responder tells
        // the client "not served".
        scope.finish();
    }

    async fn relay(&self, channel: Channel, body: Bytes, responder: Responder) {
        let Ok(_room) = self.room.try_acquire() else {
            let error = McpError::internal("too many requests to this tool are in flight");
            return responder.answer(encode_answer(&Err(error)));
        };
        let mut answers = self.begin.open(Tags::begin_provider(Kind::Tool).request(channel, &body));
        drop(body);
        let relay = async {
            while let Some(answer) = answers.next().await {
                responder.send(answer);
            }
            if !answers.finished() {
                std::future::pending().await
            }
        };
        tokio::select! {
            () = relay => {}
            () = responder.cancelled() => {}
        }
    }
}

pub(crate) fn list(provider: &Provider, client: &Identity, scope: &Scope) {
    for tool in provider.running.connectable(client) {
        scope.respond(tagged_json(0, &tool.listing));
    }
}

pub(crate) fn connect(
    provider: &Provider,
    client: &Identity,
    request: &[u8],
    scope: Scope,
    events: Events,
) {
    let Ok(Connect { id }) = serde_json::from_slice(request) else { return };
    match provider.running.connectable(client).into_iter().find(|tool| tool.listing.id == id) {
        Some(tool) => {
            scope.respond(outcome::ok(&[]));
            actix::spawn(tool.serve(scope, events));
        }
        None => scope.respond(outcome::error(&Failure::missing())),
    }
}
