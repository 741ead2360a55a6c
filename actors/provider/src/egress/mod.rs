//! A container's access to the network. The proxy sends lookups and connection requests on the
//! egress scope. The provider checks each against the container's policy, since the proxy is not
//! trusted, and then resolves or connects.

mod address;
mod names;
mod policy;
mod warnings;

use std::cell::RefCell;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::rc::Rc;
use std::time::{Duration, Instant};
use std::{io, thread};

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::future::select_ok;
use purser_wire::payload::egress::{Dial, Lookup, is_name};
use purser_wire::payload::{tagged, untag};
use purser_wire::tags::{egress, proxy};
use purser_wire::{Client, Duplex, Event, Incoming, Inflow, Responder, Scope};
use rustix::process::{Resource, getrlimit};
use tokio::net::TcpStream;
use tokio::sync::{Semaphore, oneshot};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tracing::{Span, warn};

use self::names::Names;
pub(crate) use self::policy::{InvalidEntry, Policy, Target};
use self::warnings::Warnings;

/// How many connections a container may have open. Chromium opens up to 256, and so does `bun install`.
const MAX_CONNECTIONS: usize = 1024;

/// How many lookups a container may have at once. Each blocks a thread until the host's resolver
/// answers.
const MAX_LOOKUPS: usize = 8;

/// No channel of the scope needs a longer request.
const MAX_REQUEST: usize = 512;

/// How many addresses of one host are tried, and the delay between starting two attempts.
const MAX_ATTEMPTS: usize = 8;
const ATTEMPT_DELAY: Duration = Duration::from_millis(250);

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

/// The name by which images that were made for Docker call their host.
const DOCKERS_HOST: &str = "host.docker.internal";

const LOOPBACK: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];

struct Egress {
    policy: Policy,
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
    span: Span,
) -> impl Future<Output = ()> + use<> {
    let (scope, mut events) = proxy.open(tagged(proxy::EGRESS, &[]));
    // Each connection takes a descriptor of this process, and other containers need some too.
    let descriptors = getrlimit(Resource::Nofile).current.and_then(|it| usize::try_from(it).ok());
    let max_connections = descriptors.map_or(MAX_CONNECTIONS, |it| MAX_CONNECTIONS.min(it / 3));
    let egress = Rc::new(Egress {
        policy,
        scope,
        span,
        names: RefCell::default(),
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
            Some((egress::DIAL, dial)) => {
                if let Ok(dial) = serde_json::from_slice(&dial) {
                    self.carry(dial, responder).await;
                }
            }
            _ => {}
        }
    }

    async fn look_up(&self, mut lookup: Lookup) -> Option<Ipv4Addr> {
        lookup.name.make_ascii_lowercase();
        let (name, label) = (Some(&*lookup.name).filter(|name| is_name(name))?, &lookup.label());
        if !self.policy.may_resolve(name) {
            self.refuse(label, "");
            return None;
        }
        let _permit = self.lookups.acquire().await;
        let found =
            resolve(name).await.inspect_err(|error| self.log_warning(format!("{label}: {error}")));
        let mut addresses = found.ok()?;
        let first = *addresses.first()?;
        addresses.retain(|&ip| self.policy.permits(Target { name: Some(name), ip, port: None }));
        if addresses.is_empty() {
            self.refuse(label, &format!(", whose address {first} is not public"));
            return None;
        }
        Some(self.names.borrow_mut().record(lookup, addresses))
    }

    async fn carry(&self, Dial { id, address }: Dial, outflow: Responder) {
        let (host, permitted) = self.destinations(address);
        if permitted.is_empty() {
            return self.refuse(&host, "");
        }
        let Ok(_permit) = self.connections.try_acquire() else {
            let limit = self.max_connections;
            return self.log_warning(format!(
                "refused {host}: the container has {limit} connections open, which is the limit; \
                 the program must close those that it has finished with"
            ));
        };
        let connected = tokio::select! {
            () = outflow.cancelled() => return,
            connected = connect(permitted) => connected,
        };
        let mut stream = match connected {
            Ok(stream) => stream,
            Err(error) => return self.log_warning(format!("cannot connect to {host}: {error}")),
        };
        let inflow = Inflow::new(self.scope.open(tagged(egress::UPLOAD, &id.to_be_bytes())));
        outflow.send(Bytes::new());
        let (reader, writer) = stream.split();
        Duplex { inflow, outflow }.pump(reader, writer).await;
    }

    /// Returns the host behind `address`, as it would be written in a `network` list, and the real
    /// addresses that the policy allows for it.
    fn destinations(&self, address: SocketAddr) -> (String, Vec<SocketAddr>) {
        let (shown, port) = (address.ip().to_canonical(), address.port());
        let names = self.names.borrow();
        let loopback = LOOPBACK.into_iter().filter(|_| shown.is_loopback());
        let unnamed = [shown].into_iter().chain(loopback).map(|ip| (None, ip));
        let named = names.behind(shown).map(|(name, ip)| (Some(name), ip));
        let mut permitted = Vec::new();
        for (name, ip) in unnamed.chain(named) {
            let address = SocketAddr::new(ip, port);
            if permitted.len() < MAX_ATTEMPTS
                && !permitted.contains(&address)
                && self.policy.permits(Target { name, ip, port: Some(port) })
            {
                permitted.push(address);
            }
        }
        let host = match names.label(shown) {
            Some(label) => format!("{label}:{port}"),
            None => SocketAddr::new(shown, port).to_string(),
        };
        (host, permitted)
    }

    fn refuse(&self, host: &str, why: &str) {
        let line = self.policy.line_allowing(host);
        self.log_warning(format!("refused {host}{why}; to allow it, set {line}"));
    }

    fn log_warning(&self, line: String) {
        if let Some(line) = self.warnings.borrow_mut().admit(line, Instant::now()) {
            warn!(parent: &self.span, "{line}");
        }
    }
}

/// Asks the host's resolver.
pub(crate) async fn resolve(name: &str) -> io::Result<Vec<IpAddr>> {
    if name == DOCKERS_HOST {
        return Ok(LOOPBACK.into());
    }
    // Use a new thread, because stalled lookups could fill the blocking pool that all containers
    // share.
    let (name, (reply, found)) = (name.to_owned(), oneshot::channel());
    thread::Builder::new().spawn(move || reply.send((name, 0).to_socket_addrs()).ok())?;
    let addresses = found.await.map_err(io::Error::other)??;
    Ok(addresses.map(|address| address.ip().to_canonical()).collect())
}

/// Connects to whichever of `addresses` answers first. The list must not be empty.
async fn connect(addresses: Vec<SocketAddr>) -> io::Result<TcpStream> {
    let attempts = (0..).zip(addresses).map(|(place, address)| {
        Box::pin(async move {
            if place > 0 {
                sleep(ATTEMPT_DELAY * place).await;
            }
            TcpStream::connect(address).await
        })
    });
    let (stream, _) = timeout(CONNECT_TIMEOUT, select_ok(attempts)).await??;
    stream.set_nodelay(true)?;
    // The program's own keepalives end at its proxy.
    rustix::net::sockopt::set_socket_keepalive(&stream, true)?;
    Ok(stream)
}
