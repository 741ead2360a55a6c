//! A container's access to the network. The proxy sends lookups and connection requests on the
//! egress scope. The provider checks each against the container's policy, since the proxy is not
//! trusted, and then resolves or connects.

mod broker;
mod names;
mod records;
mod warnings;

use std::cell::RefCell;
use std::net::{Ipv4Addr, SocketAddr};
use std::rc::Rc;
use std::time::Instant;

use bytes::Bytes;
use futures_util::StreamExt;
use purser_net::{Destination, LOOPBACK, LocateError, Policy, Target};
use purser_wire::payload::egress::{Dial, Lookup, is_name};
use purser_wire::payload::{tagged, untag};
use purser_wire::tags::{egress, proxy};
use purser_wire::{Client, Duplex, Event, Incoming, Inflow, Responder, Scope};
use rustix::process::{Resource, getrlimit};
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::task::JoinSet;
use tracing::{Span, warn};

pub(crate) use self::broker::Broker;
use self::names::{MAX_ADDRESSES, Names};
use self::warnings::Warnings;

/// How many connections a container may have open. Chromium opens up to 256, and so does `bun install`.
const MAX_CONNECTIONS: usize = 1024;

/// How many lookups a container may have at once. Each blocks a thread until the host's resolver
/// answers.
const MAX_LOOKUPS: usize = 8;

/// No channel of the scope needs a longer request.
const MAX_REQUEST: usize = 512;

/// The buffer between a program and the code that forwards its plain HTTP to the company's proxy.
const FORWARDING_BUFFER: usize = 64 << 10;

struct Egress {
    policy: Policy,
    broker: Rc<Broker>,
    scope: Scope,
    span: Span,
    names: RefCell<Names>,
    warnings: RefCell<Warnings>,
    lookups: Semaphore,
    connections: Semaphore,
    max_connections: usize,
}

/// Opens the scope, and returns the future that serves it. Dropping that future closes every
/// connection.
pub(crate) fn serve(
    proxy: &Client,
    policy: Policy,
    broker: Rc<Broker>,
    span: Span,
) -> impl Future<Output = ()> + use<> {
    let (scope, mut events) = proxy.open(tagged(proxy::EGRESS, &[]));
    // Each connection takes a descriptor of this process, and other containers need some too.
    let descriptors = getrlimit(Resource::Nofile).current.and_then(|it| usize::try_from(it).ok());
    let max_connections = descriptors.map_or(MAX_CONNECTIONS, |it| MAX_CONNECTIONS.min(it / 3));
    let egress = Rc::new(Egress {
        policy,
        broker,
        scope,
        span,
        names: RefCell::new(Names::new(purser_net::has_http_proxy())),
        warnings: RefCell::default(),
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
                    self.dial(dial, responder).await;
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
        let _permit = self.lookups.acquire().await;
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

    async fn dial(&self, mut dial: Dial, outflow: Responder) {
        let (shown, port) = (dial.address.ip().to_canonical(), dial.address.port());
        let brokered = self.broker.behind(shown);
        let host = brokered.as_ref().map_or_else(|| shown.to_string(), |it| it.name.clone());
        if self.broker.takes(&host, port) {
            if let Some(_permit) = self.admit("a secret's host")
                && let Some(daemon) = self.broker.connect(host, port).await
            {
                self.accept(dial.id, outflow).splice(daemon).await;
            }
            return;
        }
        // The name's other ports are not brokered.
        if let Some(lookup) = brokered {
            let Some(real) = self.resolve(lookup).await else { return };
            dial.address.set_ip(real.into());
        }
        self.carry(dial, outflow).await;
    }

    /// A place among the container's connections.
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

    /// Tells the proxy that its connection is made.
    fn accept(&self, id: u32, outflow: Responder) -> Duplex {
        let inflow = Inflow::new(self.scope.open(tagged(egress::UPLOAD, &id.to_be_bytes())));
        outflow.send(Bytes::new());
        Duplex { inflow, outflow }
    }

    async fn carry(&self, Dial { id, address }: Dial, outflow: Responder) {
        let host = self.label(address);
        let Some(destination) = self.destination(address) else {
            return self.refuse(&host, "");
        };
        let Some(_permit) = self.admit(&host) else { return };
        let connected = tokio::select! {
            () = outflow.cancelled() => return,
            connected = destination.connect() => connected,
        };
        let stream = match connected {
            Ok(stream) => Some(stream),
            Err(error) if destination.needs_forwarding(&error) => None,
            Err(error) => return self.log_warning(format!("cannot connect to {host}: {error}")),
        };
        let duplex = self.accept(id, outflow);
        if let Some(mut stream) = stream {
            let (reader, writer) = stream.split();
            duplex.pump(reader, writer).await;
        } else {
            let (near, far) = tokio::io::duplex(FORWARDING_BUFFER);
            let (reader, writer) = tokio::io::split(near);
            let forward = async {
                destination.forward_http(far).await;
                // The pump still has to deliver the last response.
                std::future::pending().await
            };
            tokio::select! {
                _ = duplex.pump(reader, writer) => {}
                () = forward => {}
            }
        }
    }

    /// The host behind `address`, as it would be written in a `network` list.
    fn label(&self, address: SocketAddr) -> String {
        let (shown, port) = (address.ip().to_canonical(), address.port());
        match self.names.borrow().label(shown) {
            Some(label) => format!("{label}:{port}"),
            None => SocketAddr::new(shown, port).to_string(),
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
        self.log_warning(format!("refused {host}{why}; to allow it, set {line}"));
    }

    fn log_refused_port(&self, port: u16) {
        let host = format!("localhost:{port}");
        let line = self.policy.line_allowing(&host);
        self.log_warning(format!(
            "refused {host}: nothing in the container listens there; to reach the host's port, set {line}"
        ));
    }

    fn log_warning(&self, line: String) {
        if let Some(line) = self.warnings.borrow_mut().admit(line, Instant::now()) {
            warn!(parent: &self.span, "{line}");
        }
    }
}
