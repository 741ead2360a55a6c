//! The program's access to the network: a DNS resolver, and the port to which its connections are
//! redirected. Both forward each request to the provider, which decides whether it is allowed.
//!
//! The proxy listens on that port only if it must see the traffic, or if the provider cannot.

mod dns;
mod refusals;

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::AsRawFd;
use std::rc::Rc;
use std::sync::Arc;

use futures_util::StreamExt;
use purser_wire::payload::egress::{Dial, Lookup, REDIRECT_PORT, RESOLVER, RecordLookup};
use purser_wire::payload::{tagged, tagged_json, untag};
use purser_wire::ports::{accept, listen, original_destination};
use purser_wire::tags::egress::{DIAL, LISTEN, LOOKUP, RECORDS, UPLOAD};
use purser_wire::{
    Duplex, Event, Events, Incoming, Inflow, Replies, Responder, Scope, connection_id,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket, TcpStream, UdpSocket};
use tokio::sync::{Semaphore, oneshot};

use self::dns::{Answer, MAX_DATAGRAM, Query};
pub(crate) use self::refusals::Resets;
use crate::begin::{Barrier, Connection};
use crate::loopback::Loopback;
use crate::output::Output;

/// How many queries are answered at once. Further queries wait in the socket's buffer.
const MAX_QUERIES: usize = 256;

pub(crate) struct Egress {
    scope: Scope,
    barrier: Barrier,
    output: Rc<OnceCell<Rc<Output>>>,
    program_port: Rc<Cell<Option<u16>>>,
    is_listening: Cell<bool>,
    /// The connections that wait for the provider's half, by their ids.
    dialing: RefCell<HashMap<u32, oneshot::Sender<Responder>>>,
}

/// Binds the resolver's port before returning, so that a program that starts later cannot take it.
pub(crate) fn serve(
    scope: Scope,
    events: Events,
    loopback: &Loopback,
    resets: Vec<Resets>,
) -> io::Result<Rc<Egress>> {
    let egress = Rc::new(Egress {
        scope,
        barrier: loopback.barrier.clone(),
        output: loopback.output.clone(),
        program_port: loopback.program_port.clone(),
        is_listening: Cell::new(false),
        dialing: RefCell::default(),
    });
    let resolver = std::net::UdpSocket::bind((RESOLVER, 53))?;
    resolver.set_nonblocking(true)?;
    loopback.barrier.watch(&resolver)?;
    actix::spawn(egress.clone().resolve(UdpSocket::from_std(resolver)?.into()));
    actix::spawn(
        egress.clone().accept(egress.listen(RESOLVER.into(), 53)?, Egress::resolve_stream),
    );
    for resets in resets {
        actix::spawn(resets.report(egress.clone()));
    }
    actix::spawn(egress.clone().join_halves(events));
    Ok(egress)
}

impl Egress {
    /// Opens the port to which connections are redirected. Call it before the program starts. If
    /// the program `may_rotate` a secret, its traffic must pass the [`Barrier`].
    pub(crate) async fn open(self: &Rc<Self>, may_rotate: bool) -> io::Result<()> {
        if self.is_listening.get() || (!may_rotate && self.lend(REDIRECT_PORT).await.is_some()) {
            return Ok(());
        }
        let redirected = |ip| self.listen(ip, REDIRECT_PORT);
        actix::spawn(self.clone().accept(redirected(Ipv4Addr::LOCALHOST.into())?, Self::carry));
        if let Ok(listener) = redirected(Ipv6Addr::LOCALHOST.into()) {
            actix::spawn(self.clone().accept(listener, Self::carry));
        }
        self.is_listening.set(true);
        Ok(())
    }

    /// Has the provider listen on `port`, and returns the channel on which it announces
    /// connections. `None` if the provider cannot listen.
    pub(crate) async fn lend(&self, port: u16) -> Option<Replies> {
        let mut answers = self.scope.open(tagged(LISTEN, &port.to_be_bytes()));
        answers.next().await.map(|_| answers)
    }

    fn listen(&self, ip: IpAddr, port: u16) -> io::Result<TcpListener> {
        let socket = if ip.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        let listener = listen(socket, (ip, port).into())?;
        self.barrier.watch(&listener)?;
        Ok(listener)
    }

    async fn resolve(self: Rc<Self>, socket: Rc<UdpSocket>) {
        let (queries, mut message) = (Arc::new(Semaphore::new(MAX_QUERIES)), [0; MAX_DATAGRAM]);
        while let Ok(permit) = queries.clone().acquire_owned().await {
            let Ok((length, client)) = socket.recv_from(&mut message).await else { continue };
            let Some(query) = Query::parse(&message[..length]) else { continue };
            let (egress, socket) = (self.clone(), socket.clone());
            actix::spawn(async move {
                let answer = egress.answer(&query).await;
                socket.send_to(&query.respond(answer, MAX_DATAGRAM), client).await.ok();
                drop(permit);
            });
        }
    }

    /// Serves DNS over TCP, which a resolver uses if an answer is too long for a datagram.
    async fn resolve_stream(self: Rc<Self>, mut stream: TcpStream) -> Option<()> {
        let mut buffer = [0; MAX_DATAGRAM];
        loop {
            let message = buffer.get_mut(..stream.read_u16().await.ok()?.into())?;
            stream.read_exact(message).await.ok()?;
            let query = Query::parse(message)?;
            let answer = self.answer(&query).await;
            let response = query.respond(answer, u16::MAX.into());
            let length = (response.len() as u16).to_be_bytes();
            stream.write_all(&[&length[..], &response].concat()).await.ok()?;
        }
    }

    /// A name resolves to one IPv4 address. When the program connects to that address, the provider
    /// tries the name's real addresses.
    async fn answer(&self, query: &Query) -> Answer {
        let kind = query.record_kind();
        if !query.wants_address() && kind.is_none() {
            return Answer::NoRecord;
        }
        let Some(_lookup) = self.barrier.open().await else { return Answer::NoRecord };
        let name = String::from_utf8_lossy(&query.name).into_owned();
        let secret = self.output.get().and_then(|output| output.secret_part(&name));
        let lookup = Lookup { name, secret };
        if let Some(kind) = kind {
            let answer = self.scope.open(tagged_json(RECORDS, &RecordLookup { lookup, kind }));
            return answer.one().await.map_or(Answer::NoName, Answer::Records);
        }
        let answer = self.scope.open(tagged_json(LOOKUP, &lookup)).one().await.unwrap_or_default();
        <[u8; 4]>::try_from(&*answer).map_or(Answer::NoName, |ip| Answer::Address(ip.into()))
    }

    async fn accept<F: Future + 'static>(
        self: Rc<Self>,
        listener: TcpListener,
        serve: fn(Rc<Self>, TcpStream) -> F,
    ) {
        loop {
            actix::spawn(serve(self.clone(), accept(&listener).await));
        }
    }

    async fn carry(self: Rc<Self>, mut stream: TcpStream) {
        let Some((connection, duplex)) = self.dial(&stream).await else {
            // The program's `connect` has already succeeded, so report the refusal with a TCP
            // reset.
            stream.set_zero_linger().ok();
            return;
        };
        let (reader, writer) = stream.split();
        duplex.pump_through(reader, writer, &connection).await;
    }

    async fn dial(&self, stream: &TcpStream) -> Option<(Connection, Duplex)> {
        let address = original_destination(stream)?;
        let connection = self.barrier.open().await?;
        self.barrier.watch(stream).ok()?;
        // The descriptor serves as the id, since no other open connection has it.
        let id = stream.as_raw_fd().cast_unsigned();
        let (joined, half) = oneshot::channel();
        self.dialing.borrow_mut().insert(id, joined);
        let mut inflow = Inflow::new(self.scope.open(tagged_json(DIAL, &Dial { id, address })));
        if inflow.next().await.is_none() {
            self.dialing.borrow_mut().remove(&id);
        }
        let outflow = half.await.ok()?;
        connection.connected();
        Some((connection, Duplex { inflow, outflow }))
    }

    async fn join_halves(self: Rc<Self>, mut events: Events) {
        while let Some(event) = events.next().await {
            if let Event::Opened(Incoming { request, responder }) = event
                && let Some((UPLOAD, body)) = untag(&request)
                && let Some(id) = connection_id(&body)
                && let Some(joined) = self.dialing.borrow_mut().remove(&id)
            {
                joined.send(responder).ok();
            }
        }
    }
}
