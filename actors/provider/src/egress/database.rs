//! A container's database connections, when the provider listens on their port.
//!
//! The provider announces each connection to the proxy, which opens a channel for it on the begin
//! scope as the protocol says. The two halves towards the proxy then stay empty, and those towards
//! the client carry the bytes.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use bytes::Bytes;
use purser_wire::payload::egress::MAX_DATABASE_CONNECTIONS;
use purser_wire::ports::accept;
use purser_wire::tags::{Channel, Tags};
use purser_wire::{Dialer, Incoming, Responder, Scope};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::oneshot;
use tokio::task::JoinSet;

use super::Meter;

/// The first half, which the proxy opened, and what opens the second.
type ProxysHalves = (Incoming, Scope, Tags);

pub(crate) struct Database {
    run: Scope,
    tags: Tags,
    dialer: Dialer,
    is_listening: Cell<bool>,
    /// The last connection that was announced, until the proxy opens a channel for it.
    announced: RefCell<Option<oneshot::Sender<ProxysHalves>>>,
}

impl Database {
    pub(crate) fn new(run: Scope, tags: Tags) -> Self {
        let (dialer, is_listening, announced) = Default::default();
        Self { run, tags, dialer, is_listening, announced }
    }

    /// Whether the provider listens on the database port, and so handles the database channels here.
    pub(crate) fn is_listening(&self) -> bool {
        self.is_listening.get()
    }

    /// The proxy opened a first half on `begin`. If no connection is waiting, the half is finished
    /// with no answer.
    pub(crate) fn offer(&self, half: Incoming, begin: Scope, tags: Tags) {
        if let Some(announced) = self.announced.take() {
            announced.send((half, begin, tags)).ok();
        }
    }

    /// The client opened a second half.
    pub(crate) fn join(&self, half: Incoming) {
        self.dialer.join(&half.request[1..], half.responder);
    }

    /// Announces each connection with an empty answer on `proxy`.
    pub(super) async fn serve(
        self: &Rc<Self>,
        listener: TcpListener,
        proxy: Responder,
        meter: &Meter,
    ) {
        self.is_listening.set(true);
        let mut connections = JoinSet::new();
        loop {
            if connections.len() == MAX_DATABASE_CONNECTIONS {
                connections.join_next().await;
            }
            let program = accept(&listener).await;
            while connections.try_join_next().is_some() {}
            let (announced, offered) = oneshot::channel();
            self.announced.replace(Some(announced));
            proxy.send(Bytes::new());
            let Ok(halves) = offered.await else { return };
            connections.spawn_local(self.clone().carry(program, halves, meter.clone()));
        }
    }

    async fn carry(self: Rc<Self>, mut program: TcpStream, halves: ProxysHalves, meter: Meter) {
        let (first, begin, tags) = halves;
        let request = |id: u32| self.tags.request(Channel::Postgres, &id.to_be_bytes());
        let Some(client) = self.dialer.connect(&self.run, request).await else { return };
        // Open the second half, and drop its handle so that unwanted answers do not pile up.
        drop(begin.open(tags.request(Channel::Postgres, &first.request[1..])));
        let (reader, writer) = program.split();
        client.pump_through(reader, writer, &meter).await;
        drop(first);
    }
}
