//! Sends requests to real servers, and reuses its connections. It follows no redirect.

use std::error::Error;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::BoxFuture;
use hyper::body::Incoming;
use hyper::header::UPGRADE;
use hyper::http::uri::{Scheme, Uri};
use hyper::{Request, Response, StatusCode, Version};
use hyper_util::client::legacy::connect::{Connected, Connection};
use hyper_util::client::legacy::{self, Client};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use purser_net::{Authorities, Policy};
use purser_wire::payload::sandbox::Network;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::{OnceCell, OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_util::either::Either;

use super::body::{Body, BoxError};
use super::refusal::Refusal;
use super::session::MAX_CONNECTIONS;
use crate::resources::provider::tls::crypto;

/// Many servers close an idle connection after 5 s, and a request sent at that moment is lost.
const IDLE_TIME: Duration = Duration::from_secs(4);

const HANDSHAKE_TIME: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub(crate) struct Upstream {
    /// Uses HTTP/2 if the server offers it in the TLS handshake.
    any: Client<Connector, Body>,
    /// For an upgrade, which HTTP/2 lacks.
    http1: Client<Connector, Body>,
    /// For a program that speaks HTTP/2 without TLS, since it knows that the server does.
    http2: Client<Connector, Body>,
}

#[derive(Debug, thiserror::Error)]
#[error("{text}")]
pub(crate) struct SendError {
    text: String,
    was_sent: bool,
}

impl SendError {
    /// `false` if no connection was made, so that the server cannot have seen the request.
    pub(crate) fn was_sent(&self) -> bool {
        self.was_sent
    }

    fn new(host: &str, error: &legacy::Error) -> Self {
        let causes = std::iter::successors(Some(error as &dyn Error), |it| (*it).source());
        let cause = causes.last().map(ToString::to_string).unwrap_or_default();
        let text = match error.is_connect() {
            true => format!("cannot reach {host}: {cause}"),
            false => format!("{host} did not answer: {cause}"),
        };
        Self { text, was_sent: !error.is_connect() }
    }
}

impl From<SendError> for Refusal {
    fn from(error: SendError) -> Self {
        Self::new(StatusCode::BAD_GATEWAY, error)
    }
}

impl Upstream {
    /// A client that may reach what `network` allows. It trusts only `authorities` if there are any,
    /// and otherwise the host's certificate authorities.
    pub(crate) fn new(network: &Network, authorities: &[CertificateDer<'static>]) -> Self {
        let dialer = Arc::new(Dialer {
            policy: Policy::new(network, true).ok(),
            authorities: authorities.to_vec(),
            tls: OnceCell::new(),
            connections: Arc::new(Semaphore::new(MAX_CONNECTIONS)),
        });
        let connector = |protocols| Connector { dialer: dialer.clone(), protocols };
        let mut client = Client::builder(TokioExecutor::new());
        client.pool_timer(TokioTimer::new()).pool_idle_timeout(IDLE_TIME);
        client.http1_preserve_header_case(true);
        Self {
            any: client.build(connector(&["h2", "http/1.1"])),
            http1: client.build(connector(&["http/1.1"])),
            http2: client.http2_only(true).build(connector(&["h2"])),
        }
    }

    /// The request's URI must be absolute.
    pub(crate) async fn send(
        &self,
        mut request: Request<Body>,
    ) -> Result<Response<Incoming>, SendError> {
        let version = std::mem::replace(request.version_mut(), Version::HTTP_11);
        let client = if request.headers().contains_key(UPGRADE) {
            &self.http1
        } else if version == Version::HTTP_2 && request.uri().scheme() == Some(&Scheme::HTTP) {
            &self.http2
        } else {
            &self.any
        };
        let host = request.uri().authority().cloned();
        let failed = |error| SendError::new(host.as_ref().map_or("", |it| it.as_str()), &error);
        client.request(request).await.map_err(failed)
    }
}

struct Dialer {
    /// `None` if the network has an invalid entry.
    policy: Option<Policy>,
    authorities: Vec<CertificateDer<'static>>,
    tls: OnceCell<ClientConfig>,
    connections: Arc<Semaphore>,
}

impl Dialer {
    async fn dial(&self, uri: &Uri, protocols: &[&str]) -> Result<Stream, BoxError> {
        let _permit = self.connections.clone().try_acquire_owned().map_err(|_| {
            format!("the broker has {MAX_CONNECTIONS} connections open for this container, which is the limit")
        })?;
        let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
        let is_tls = uri.scheme() != Some(&Scheme::HTTP);
        let port = uri.port_u16().unwrap_or(if is_tls { 443 } else { 80 });
        let policy =
            self.policy.as_ref().ok_or("its `network` lists something that is not a host")?;
        let socket = purser_net::connect(policy, host, port).await?;
        if !is_tls {
            return Ok(Stream { io: Either::Left(socket), _permit });
        }
        let mut config = self.tls.get_or_try_init(|| self.tls_config()).await?.clone();
        config.alpn_protocols = protocols.iter().map(|&it| it.into()).collect();
        let name = ServerName::try_from(host.to_owned())?;
        let handshake = TlsConnector::from(Arc::new(config)).connect(name, socket);
        let stream = timeout(HANDSHAKE_TIME, handshake).await?.map_err(with_remedy)?;
        Ok(Stream { io: Either::Right(stream), _permit })
    }

    async fn tls_config(&self) -> Result<ClientConfig, BoxError> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(match self.authorities.is_empty() {
            true => tokio::task::spawn_blocking(authorities_of_host).await?,
            false => self.authorities.clone(),
        });
        let config =
            ClientConfig::builder_with_provider(crypto()).with_safe_default_protocol_versions()?;
        Ok(config.with_root_certificates(roots).with_no_client_auth())
    }
}

/// The system's certificate authorities, and those in `SSL_CERT_FILE`. It blocks to read them.
fn authorities_of_host() -> Vec<CertificateDer<'static>> {
    let Authorities { private, bundle, .. } = Authorities::of_host();
    CertificateDer::pem_slice_iter(bundle.as_bytes()).flatten().chain(private.clone()).collect()
}

fn with_remedy(error: io::Error) -> BoxError {
    match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(rustls::Error::InvalidCertificate(_)) => format!(
            "{error}; if a private authority signed it, add that to the host's certificates or to \
             the daemon's SSL_CERT_FILE"
        )
        .into(),
        _ => error.into(),
    }
}

#[derive(Clone)]
struct Connector {
    dialer: Arc<Dialer>,
    /// What the TLS handshake offers.
    protocols: &'static [&'static str],
}

impl tower_service::Service<Uri> for Connector {
    type Response = TokioIo<Stream>;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<Self::Response, BoxError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, uri: Uri) -> Self::Future {
        let Self { dialer, protocols } = self.clone();
        Box::pin(async move { dialer.dial(&uri, protocols).await.map(TokioIo::new) })
    }
}

/// A connection to a server, which counts against the limit while it lives.
struct Stream {
    io: Either<TcpStream, TlsStream<TcpStream>>,
    _permit: OwnedSemaphorePermit,
}

impl Connection for Stream {
    fn connected(&self) -> Connected {
        match &self.io {
            Either::Right(tls) if tls.get_ref().1.alpn_protocol() == Some(b"h2") => {
                Connected::new().negotiated_h2()
            }
            _ => Connected::new(),
        }
    }
}

type Polled<T> = Poll<io::Result<T>>;

impl AsyncRead for Stream {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, to: &mut ReadBuf) -> Polled<()> {
        match Pin::new(&mut self.io).poll_read(cx, to) {
            // Many servers end a response by closing the socket with no TLS alert, and clients
            // accept that. A body of a stated length is still checked.
            Poll::Ready(Err(error)) if error.kind() == io::ErrorKind::UnexpectedEof => {
                Poll::Ready(Ok(()))
            }
            read => read,
        }
    }
}

impl AsyncWrite for Stream {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Polled<usize> {
        Pin::new(&mut self.io).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled<()> {
        Pin::new(&mut self.io).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled<()> {
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}
