//! Connects to a host that a policy has allowed.

use std::io;
use std::net::IpAddr;
use std::time::Duration;

use futures_util::future::select_ok;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{StatusCode, Uri};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use crate::http_proxy::HttpProxy;
use crate::{LocateError, Policy, is_public};

pub(crate) const HTTP_PORT: u16 = 80;
const HTTPS_PORT: u16 = 443;

/// How many addresses of one host are tried, and the delay between starting two attempts.
const MAX_ATTEMPTS: u32 = 8;
const ATTEMPT_DELAY: Duration = Duration::from_millis(250);

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Destination {
    /// The name, or else the address. An HTTP proxy is asked for this.
    pub host: String,
    /// The addresses that the policy allows. It is empty if only the HTTP proxy can resolve `host`.
    pub addresses: Vec<IpAddr>,
    pub port: u16,
}

/// No message names the destination, since a name may hold a secret.
#[derive(Debug, thiserror::Error)]
pub enum ConnectError {
    #[error(transparent)]
    Direct(#[from] io::Error),
    #[error("the proxy {proxy} failed: {error}; check HTTPS_PROXY, or add the host to NO_PROXY")]
    ProxyFailed { proxy: Uri, error: io::Error },
    #[error("the proxy {proxy} answered {status}; {}", remedy(*.status))]
    ProxyRefused { proxy: Uri, status: StatusCode },
}

fn remedy(status: StatusCode) -> &'static str {
    match status {
        StatusCode::PROXY_AUTHENTICATION_REQUIRED | StatusCode::UNAUTHORIZED => {
            "give its login as HTTPS_PROXY=http://USER:PASSWORD@HOST:PORT"
        }
        _ => "check the host's name, or add it to NO_PROXY if it needs no proxy",
    }
}

/// Resolves `host`, which is a name or an address, checks it, and connects. If the policy does not
/// allow it, the error's kind is `PermissionDenied`.
pub async fn connect(policy: &Policy, host: &str, port: u16) -> io::Result<TcpStream> {
    let host = host.trim_matches(['[', ']']).to_ascii_lowercase();
    let addresses = policy.locate(&host, Some(port)).await.map_err(|error| match error {
        LocateError::Unresolved(error) => error,
        refusal => {
            let line = policy.line_allowing(&format!("{host}:{port}"));
            let text = format!("{refusal}; to allow it, set {line}");
            io::Error::new(io::ErrorKind::PermissionDenied, text)
        }
    })?;
    Destination { host, addresses, port }.connect().await.map_err(|error| match error {
        ConnectError::Direct(error) => error,
        error => io::Error::other(error),
    })
}

impl Destination {
    pub async fn connect(&self) -> Result<TcpStream, ConnectError> {
        let connect = async {
            if let Some(proxy) = self.proxy() {
                // Many proxies carry only the web's ports. Programs that use other ports, such as
                // database clients, ignore the proxy on the host too.
                let is_web = [HTTP_PORT, HTTPS_PORT].contains(&self.port);
                let tunnel = proxy.tunnel().await;
                if tunnel.is_ok() || is_web || self.addresses.is_empty() {
                    return tunnel;
                }
            }
            Ok(connect_directly(&self.addresses, self.port).await?)
        };
        timeout(CONNECT_TIMEOUT, connect).await.map_err(io::Error::from)?
    }

    /// Whether [`Self::forward_http`] may work after this error. By default, Squid refuses a
    /// tunnel to port 80, and takes plain HTTP requests in its place.
    pub fn needs_forwarding(&self, error: &ConnectError) -> bool {
        let refusals = [StatusCode::FORBIDDEN, StatusCode::METHOD_NOT_ALLOWED];
        self.port == HTTP_PORT
            && matches!(error, ConnectError::ProxyRefused { status, .. } if refusals.contains(status))
    }

    /// Hands each HTTP request of `client` to the proxy, until either side ends the connection.
    pub async fn forward_http(&self, client: impl AsyncRead + AsyncWrite + Unpin) {
        let Some(proxy) = &self.proxy() else { return };
        let service = service_fn(|request| proxy.forward(request));
        let mut server = http1::Builder::new();
        server.half_close(true).serve_connection(TokioIo::new(client), service).await.ok();
    }

    /// A company's proxy leads to the internet, so a private address is reached directly.
    fn proxy(&self) -> Option<HttpProxy> {
        let proxy = HttpProxy::to(&self.host, self.port)?;
        self.addresses.iter().copied().all(is_public).then_some(proxy)
    }
}

/// Connects to whichever of `addresses` answers first.
pub(crate) async fn connect_directly(addresses: &[IpAddr], port: u16) -> io::Result<TcpStream> {
    if addresses.is_empty() {
        return Err(io::Error::other("its name has no address"));
    }
    let mut attempts = Vec::new();
    for (place, &ip) in (0..MAX_ATTEMPTS).zip(addresses) {
        attempts.push(Box::pin(async move {
            if place > 0 {
                sleep(ATTEMPT_DELAY * place).await;
            }
            TcpStream::connect((ip, port)).await
        }));
    }
    let (stream, _) = select_ok(attempts).await?;
    stream.set_nodelay(true)?;
    // The keepalives that a program sets reach only its socket in the container, not this one.
    rustix::net::sockopt::set_socket_keepalive(&stream, true)?;
    Ok(stream)
}
