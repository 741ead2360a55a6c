//! A container's access to the network. The proxy sends lookups and connection requests on the
//! egress scope. The provider checks each against the container's policy, since the proxy is not
//! trusted, and then resolves or connects. A proxy that need not see the connections lets the
//! provider accept them, on its [`ports`].

mod broker;
mod database;
mod meter;
mod names;
mod ports;
mod records;
mod reports;
mod splice;
mod warnings;

use std::cell::RefCell;
use std::net::{Ipv4Addr, SocketAddr};
use std::rc::Rc;

use bytes::Bytes;
use futures_util::StreamExt;
use purser_net::{Destination, LOOPBACK, LocateError, Policy, Target};
use purser_wire::payload::egress::{Dial, Lookup, is_name};
use purser_wire::payload::{tagged, untag};
use purser_wire::tags::{egress, proxy};
use purser_wire::{Client, Duplex, Event, Incoming, Inflow, Responder, Scope};
use rustix::process::{Resource, getrlimit};
use tokio::net::TcpStream;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::task::JoinSet;

pub(crate) use self::broker::Broker;
pub(crate) use self::database::Database;
pub(crate) use self::meter::Meter;
use self::names::{MAX_ADDRESSES, Names};
pub(crate) use self::reports::Reports;
use self::splice::Splicer;
use crate::runtime::Sockets;

/// How many connections a container may have open. Chromium opens up to 256, and so does `bun install`.
const MAX_CONNECTIONS: usize = 1024;

/// How many lookups a container may have at once. Each blocks a thread until the host's resolver
/// answers.
const MAX_LOOKUPS: usize = 8;

/// No channel of the scope needs a longer request.
const MAX_REQUEST: usize = 512;

/// The buffer between a program and the code that forwards its plain HTTP to the company's proxy.
const FORWARDING_BUFFER: usize = 64 << 10;

/// Where a container's connections may go, and what they are charged to.
pub(crate) struct Routes {
    pub(crate) policy: Policy,
    pub(crate) broker: Rc<Broker>,
    pub(crate) database: Rc<Database>,
    pub(crate) meter: Meter,
}

/// The far end of a connection that is allowed.
enum Far {
    Host(TcpStream),
    Broker(Duplex),
    /// The company's proxy, which takes plain HTTP requests for this host and gives no tunnel.
    HttpProxy(Destination),
}

struct Egress {
    policy: Policy,
    broker: Rc<Broker>,
    database: Rc<Database>,
    meter: Meter,
    sockets: RefCell<Sockets>,
    splicer: Splicer,
    scope: Scope,
    reports: Reports,
    names: RefCell<Names>,
    lookups: Semaphore,
    connections: Semaphore,
    max_connections: usize,
}

/// Opens the scope, and returns the future that serves it. Dropping that future closes every
/// connection.
pub(crate) fn serve(
    proxy: &Client,
    Routes { policy, broker, database, meter }: Routes,
    sockets: Sockets,
    reports: Reports,
) -> impl Future<Output = ()> + use<> {
    let (scope, mut events) = proxy.open(tagged(proxy::EGRESS, &[]));
    // Each connection takes up to two descriptors of this process, and other containers need some too.
    let descriptors = getrlimit(Resource::Nofile).current.and_then(|it| usize::try_from(it).ok());
    let max_connections = descriptors.map_or(MAX_CONNECTIONS, |it| MAX_CONNECTIONS.min(it / 6));
    let egress = Rc::new(Egress {
        policy,
        broker,
        database,
        sockets: sockets.into(),
        splicer: Splicer::new(meter.spin.clone()),
        meter,
        scope,
        reports,
        names: RefCell::new(Names::new(purser_net::has_http_proxy())),
        lookups: Semaphore::new(MAX_LOOKUPS),
        connections: Semaphore::new(max_connections),
        max_connections,
    });
    async move {
        let mut tasks = JoinSet::new();
        while let Some(event) = events.next().await {
            while tasks.try_join_next().is_some() {}
            if let Event::Opened(incoming) = event {
                tasks.spawn_local(egress.clone().answer(incoming));
            }
        }
    }
}

impl Egress {
    async fn answer(self: Rc<Self>, Incoming { request, responder }: Incoming) {
        match untag(&request).filter(|(_, body)| body.len() <= MAX_REQUEST) {
            Some((egress::LOOKUP, lookup)) => {
                if let Ok(lookup) = serde_json::from_slice(&lookup)
                    && let Some(shown) = self.look_up(lookup).await
                {
                    responder.answer(Bytes::copy_from_slice(&shown.octets()));
                }
            }
            Some((egress::RECORDS, lookup)) => {
                if let Ok(lookup) = serde_json::from_slice(&lookup)
                    && let Some(records) = self.records(lookup).await
                {
                    responder.answer(records.into());
                }
            }
            Some((egress::REFUSED, port)) => {
                if let Ok(port) = port[..].try_into() {
                    self.log_refused_port(u16::from_be_bytes(port));
                }
            }
            Some((egress::DIAL, dial)) => {
                if let Ok(dial) = serde_json::from_slice(&dial) {
                    self.carry_halves(dial, responder).await;
                }
            }
            Some((egress::LISTEN, port)) => {
                if let Ok(port) = port[..].try_into() {
                    self.listen(u16::from_be_bytes(port), responder).await;
                }
            }
            _ => {}
        }
    }

    async fn look_up(&self, mut lookup: Lookup) -> Option<Ipv4Addr> {
        lookup.name.make_ascii_lowercase();
        match self.broker.look_up(&lookup) {
            None => self.resolve(lookup).await,
            brokered => brokered,
        }
    }

    async fn resolve(&self, lookup: Lookup) -> Option<Ipv4Addr> {
        let (name, label) = (Some(&*lookup.name).filter(|name| is_name(name))?, &lookup.label());
        let earlier = self.names.borrow().count();
        let _permit = self.lookups.acquire().await;
        // An installer opens dozens of connections at once, and looks the same name up for each.
        if let Some(shown) = self.names.borrow().answered_since(earlier, &lookup) {
            return Some(shown);
        }
        let located = self.policy.locate(name, None).await.inspect_err(|error| match error {
            LocateError::NotListed => self.refuse(label, ""),
            LocateError::NotPublic(ip) => {
                self.refuse(label, &format!(", whose address {ip} is not public"));
            }
            LocateError::Unresolved(error) => self.log_warning(format!("{label}: {error}")),
        });
        let addresses = located.ok()?;
        Some(self.names.borrow_mut().record(lookup, addresses))
    }

    /// Checks and makes a connection to `address`. Every connection of the container comes here.
    async fn connect(&self, mut address: SocketAddr) -> Option<(Far, SemaphorePermit<'_>)> {
        let (shown, port) = (address.ip().to_canonical(), address.port());
        let brokered = self.broker.behind(shown);
        let host = brokered.as_ref().map_or_else(|| shown.to_string(), |it| it.name.clone());
        if self.broker.takes(&host, port) {
            let permit = self.admit("a secret's host")?;
            let daemon = self.broker.connect(host, port).await?;
            let named = brokered.map(|it| format!("{}:{port}", it.label()));
            self.reports.used(named.unwrap_or_else(|| self.label(address)));
            return Some((Far::Broker(daemon), permit));
        }
        let permit = self.admit(&self.label(address))?;
        // The name's other ports are not brokered.
        if let Some(lookup) = brokered {
            address.set_ip(self.resolve(lookup).await?.into());
        }
        let host = self.label(address);
        let Some(destination) = self.destination(address) else {
            self.refuse(&host, "");
            return None;
        };
        let far = match destination.connect().await {
            Ok(stream) => Far::Host(stream),
            Err(error) if destination.needs_forwarding(&error) => Far::HttpProxy(destination),
            Err(error) => {
                self.log_warning(format!("cannot connect to {host}: {error}"));
                return None;
            }
        };
        self.note_use(address);
        Some((far, permit))
    }

    /// Takes a permit for one connection. At the container's limit, logs a warning and returns `None`.
    fn admit(&self, host: &str) -> Option<SemaphorePermit<'_>> {
        let permit = self.connections.try_acquire().ok();
        if permit.is_none() {
            let limit = self.max_connections;
            self.log_warning(format!(
                "refused {host}: the container has {limit} connections open, which is the limit; \
                 the program must close those that it has finished with"
            ));
        }
        permit
    }

    /// Serves a connection that the proxy has accepted, as two channels.
    async fn carry_halves(&self, Dial { id, address }: Dial, outflow: Responder) {
        let connected = tokio::select! {
            () = outflow.cancelled() => return,
            connected = self.connect(address) => connected,
        };
        let Some((far, _permit)) = connected else { return };
        let inflow = Inflow::new(self.scope.open(tagged(egress::UPLOAD, &id.to_be_bytes())));
        outflow.send(Bytes::new());
        let program = Duplex { inflow, outflow };
        match far {
            Far::Host(mut host) => {
                let (reader, writer) = host.split();
                program.pump(reader, writer).await;
            }
            Far::Broker(daemon) => program.splice(daemon).await,
            Far::HttpProxy(destination) => {
                let (near, far) = tokio::io::duplex(FORWARDING_BUFFER);
                let (reader, writer) = tokio::io::split(near);
                let forward = async {
                    destination.forward_http(far).await;
                    // The pump still has to deliver the last response.
                    std::future::pending().await
                };
                tokio::select! {
                    () = program.pump(reader, writer) => {}
                    () = forward => {}
                }
            }
        }
    }

    /// The host behind `address`, as it would be written in a `network` list.
    fn label(&self, address: SocketAddr) -> String {
        let (shown, port) = (address.ip().to_canonical(), address.port());
        match self.names.borrow().labels(shown).next() {
            Some(label) => format!("{label}:{port}"),
            None => SocketAddr::new(shown, port).to_string(),
        }
    }

    /// Reports every name that has this address as used, since the program may have meant any of them.
    fn note_use(&self, address: SocketAddr) {
        self.reports.used(self.label(address));
        for label in self.names.borrow().labels(address.ip().to_canonical()).skip(1) {
            self.reports.used(format!("{label}:{}", address.port()));
        }
    }

    /// Where a connection to `address` really goes, if the policy allows it.
    fn destination(&self, address: SocketAddr) -> Option<Destination> {
        let (shown, port) = (address.ip().to_canonical(), address.port());
        let names = self.names.borrow();
        if let Some(name) = names.unresolved(shown) {
            let is_permitted = self.policy.permits_unresolved(name, Some(port));
            return is_permitted.then(|| Destination {
                host: name.into(),
                addresses: vec![],
                port,
            });
        }
        let loopback = LOOPBACK.into_iter().filter(|_| shown.is_loopback());
        let unnamed = [shown].into_iter().chain(loopback).map(|ip| (None, ip));
        let named = names.behind(shown).map(|(name, ip)| (Some(name), ip));
        let (mut host, mut addresses) = (None, Vec::new());
        for (name, ip) in unnamed.chain(named) {
            let is_new = !addresses.contains(&ip);
            if (is_new || host.is_none())
                && self.policy.permits(Target { name, ip, port: Some(port) })
            {
                host = host.or(name);
                addresses.extend(is_new.then_some(ip));
            }
            if addresses.len() == MAX_ADDRESSES {
                break;
            }
        }
        let host = host.map_or_else(|| shown.to_string(), str::to_owned);
        (!addresses.is_empty()).then_some(Destination { host, addresses, port })
    }

    fn refuse(&self, host: &str, why: &str) {
        let line = self.policy.line_allowing(host);
        self.reports.warn(format!("refused {host}{why}; to allow it, set {line}"), Some(host));
    }

    fn log_refused_port(&self, port: u16) {
        let host = format!("localhost:{port}");
        let line = self.policy.line_allowing(&host);
        let text = format!(
            "refused {host}: nothing in the container listens there; to reach the host's port, set {line}"
        );
        self.reports.warn(text, Some(&host));
    }

    fn log_warning(&self, line: String) {
        self.reports.warn(line, None);
    }
}
