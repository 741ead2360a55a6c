//! Accepts one connection from the provider, which becomes the proxy's link.

use std::collections::VecDeque;
use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use purser_wire::Link;
use purser_wire::payload::pod::{CERTIFICATE, KEY, LINK_PORT, REACH_TIME};
use rustls::ServerConfig;
use rustls::pki_types::PrivatePkcs8KeyDer;
use secrecy::ExposeSecret;
use sha2::{Digest, Sha256};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;

/// How many connections may be authenticating at once. Another one closes the oldest.
const MAX_HANDSHAKES: usize = 64;

/// How long to wait after `accept` fails, which usually means that no descriptor is free.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

pub(super) async fn await_provider(token_hash: [u8; 32]) -> Result<Link> {
    let tls = acceptor().context("cannot load the pod's certificate")?;
    // `::` accepts both IPv6 and IPv4. `0.0.0.0` is the fallback for a node without IPv6.
    let everywhere = [IpAddr::from(Ipv6Addr::UNSPECIFIED), Ipv4Addr::UNSPECIFIED.into()];
    let listener =
        TcpListener::bind(&everywhere.map(|ip| SocketAddr::new(ip, LINK_PORT))[..]).await?;
    let link = timeout(REACH_TIME, first_authenticated(&listener, tls, token_hash)).await;
    let link = link.map_err(|_| anyhow!("no provider reached it within {REACH_TIME:?}"))?;
    // The pod's firewall allows traffic on this port. Keep listening, so that the program cannot
    // bind it.
    actix::spawn(async move {
        loop {
            drop(next_connection(&listener).await);
        }
    });
    Ok(link)
}

fn acceptor() -> Result<TlsAcceptor> {
    let (certificate, key) = (fs::read(CERTIFICATE)?, PrivatePkcs8KeyDer::from(fs::read(KEY)?));
    fs::remove_file(KEY)?;
    #[expect(deprecated, reason = "ring lacks post-quantum key exchange, but is small")]
    let crypto = Arc::new(rustls::crypto::ring::default_provider());
    let config = ServerConfig::builder_with_provider(crypto)
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_no_client_auth()
        .with_single_cert(vec![certificate.into()], key.into())?;
    Ok(Arc::new(config).into())
}

async fn first_authenticated(
    listener: &TcpListener,
    tls: TlsAcceptor,
    token_hash: [u8; 32],
) -> Link {
    let (mut handshakes, mut arrivals) = (JoinSet::new(), VecDeque::new());
    loop {
        tokio::select! {
            stream = next_connection(listener) => {
                arrivals.push_back(handshakes.spawn_local(authenticate(stream, tls.clone(), token_hash)));
                if arrivals.len() > MAX_HANDSHAKES && let Some(oldest) = arrivals.pop_front() {
                    oldest.abort();
                }
            }
            Some(authenticated) = handshakes.join_next() => if let Ok(Some(link)) = authenticated {
                return link;
            },
        }
    }
}

async fn next_connection(listener: &TcpListener) -> TcpStream {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => return stream,
            Err(_) => sleep(ACCEPT_PAUSE).await,
        }
    }
}

async fn authenticate(stream: TcpStream, tls: TlsAcceptor, token_hash: [u8; 32]) -> Option<Link> {
    stream.set_nodelay(true).ok()?;
    let authenticated = Link::accept_remote(tls.accept(stream).await.ok()?, |token| {
        (Sha256::digest(token.expose_secret())[..] == token_hash).then_some(())
    });
    authenticated.await.ok().map(|(link, ())| link)
}
