//! The port on which the provider reaches the proxy, once.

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

/// A caller beyond these puts out the one who has waited longest.
const MAX_CALLERS: usize = 64;

/// How long to wait for a descriptor to come free.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

pub(super) async fn await_provider(token_hash: [u8; 32]) -> Result<Link> {
    let tls = acceptor().context("cannot load the pod's certificate")?;
    // The first takes both families, where the node has IPv6.
    let everywhere = [IpAddr::from(Ipv6Addr::UNSPECIFIED), Ipv4Addr::UNSPECIFIED.into()];
    let listener =
        TcpListener::bind(&everywhere.map(|ip| SocketAddr::new(ip, LINK_PORT))[..]).await?;
    let link = timeout(REACH_TIME, first_admitted(&listener, tls, token_hash)).await;
    let link = link.map_err(|_| anyhow!("no provider reached it within {REACH_TIME:?}"))?;
    // The pod's firewall lets this port through, so the program must never get it.
    actix::spawn(async move {
        loop {
            drop(next_caller(&listener).await);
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

async fn first_admitted(listener: &TcpListener, tls: TlsAcceptor, token_hash: [u8; 32]) -> Link {
    let (mut callers, mut arrivals) = (JoinSet::new(), VecDeque::new());
    loop {
        tokio::select! {
            stream = next_caller(listener) => {
                arrivals.push_back(callers.spawn_local(admit(stream, tls.clone(), token_hash)));
                if arrivals.len() > MAX_CALLERS && let Some(oldest) = arrivals.pop_front() {
                    oldest.abort();
                }
            }
            Some(admitted) = callers.join_next() => if let Ok(Some(link)) = admitted {
                return link;
            },
        }
    }
}

async fn next_caller(listener: &TcpListener) -> TcpStream {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => return stream,
            Err(_) => sleep(ACCEPT_PAUSE).await,
        }
    }
}

async fn admit(stream: TcpStream, tls: TlsAcceptor, token_hash: [u8; 32]) -> Option<Link> {
    stream.set_nodelay(true).ok()?;
    let admitted = Link::accept_remote(tls.accept(stream).await.ok()?, |token| {
        (Sha256::digest(token.expose_secret())[..] == token_hash).then_some(())
    });
    admitted.await.ok().map(|(link, ())| link)
}
