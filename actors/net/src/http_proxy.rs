//! The HTTP proxy that the environment names, as behind a company's firewall.

use std::sync::LazyLock;
use std::{env, io};

use http_body_util::{Either, Empty};
use hyper::body::{Bytes, Incoming};
use hyper::client::conn::http1;
use hyper::header::{CONTENT_LENGTH, HOST, HeaderValue, PROXY_AUTHORIZATION};
use hyper::{Method, Request, Response, StatusCode, Uri};
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tracing::warn;

use crate::destination::{ConnectError, HTTP_PORT, connect_directly};
use crate::resolve;

/// The size limit of the proxy's answer to `CONNECT`.
const MAX_HEAD: usize = 16 << 10;

static HOST_SETTINGS: LazyLock<Settings> =
    LazyLock::new(|| Settings::read(|name| env::var(name).ok()));
static MATCHER: LazyLock<Matcher> = LazyLock::new(|| HOST_SETTINGS.matcher());

/// Does not implement `Debug`, because a URL may hold a password. An unset variable is empty.
struct Settings {
    http: String,
    https: String,
    exceptions: String,
}

impl Settings {
    fn read(variable: impl Fn(&str) -> Option<String>) -> Self {
        let first = |names: &[&str]| {
            let names = names.iter().flat_map(|name| [name.to_uppercase(), name.to_lowercase()]);
            names.filter_map(|name| variable(&name)).find(|it| !it.is_empty()).unwrap_or_default()
        };
        // The matcher knows `.example.com`, but not `*.example.com`, which means the same.
        let exceptions = first(&["NO_PROXY"]).replace("*.", ".");
        Self {
            http: first(&["HTTP_PROXY", "ALL_PROXY", "HTTPS_PROXY"]),
            https: first(&["HTTPS_PROXY", "ALL_PROXY"]),
            exceptions: format!("localhost,127.0.0.0/8,::1,{exceptions}"),
        }
    }

    fn matcher(&self) -> Matcher {
        let [http, https] = [&self.http, &self.https].map(|url| {
            let is_http = url.split_once("://").is_none_or(|(scheme, _)| scheme == "http");
            let is_usable = is_http && Matcher::builder().all(&**url).build_strict().is_ok();
            if is_usable { &**url } else { "" }
        });
        if http != self.http || https != self.https {
            warn!(
                "a proxy in HTTPS_PROXY, HTTP_PROXY or ALL_PROXY is not used for containers; \
                 write it as http://HOST:PORT, or http://USER:PASSWORD@HOST:PORT with any of \
                 `@/?#%` in the login percent-encoded"
            );
        }
        Matcher::builder().http(http).https(https).no(&*self.exceptions).build_lossy()
    }
}

/// Whether the environment names a proxy.
pub fn has_http_proxy() -> bool {
    !HOST_SETTINGS.http.is_empty()
}

pub(crate) fn for_reqwest() -> impl Iterator<Item = reqwest::Proxy> {
    let Settings { http, https, exceptions } = &*HOST_SETTINGS;
    let proxies = [reqwest::Proxy::http(http), reqwest::Proxy::https(https)].into_iter().flatten();
    proxies.map(|proxy| proxy.no_proxy(reqwest::NoProxy::from_string(exceptions)))
}

/// The proxy for one server.
pub(crate) struct HttpProxy {
    proxy: Intercept,
    /// As `HOST:PORT`.
    server: String,
}

impl HttpProxy {
    /// `host` is a name or an address.
    pub(crate) fn to(host: &str, port: u16) -> Option<Self> {
        has_http_proxy().then(|| Self::matching(&MATCHER, host, port))?
    }

    fn matching(matcher: &Matcher, host: &str, port: u16) -> Option<Self> {
        let server =
            if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") };
        let scheme = if port == HTTP_PORT { "http" } else { "https" };
        let proxy = matcher.intercept(&format!("{scheme}://{server}").parse().ok()?)?;
        // A program may be set up to use the proxy itself. Its connections to the proxy go directly.
        Some(Self { proxy, server }).filter(|it| it.address() != (host, port))
    }

    fn address(&self) -> (&str, u16) {
        let uri = self.proxy.uri();
        let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
        (host, uri.port_u16().unwrap_or(HTTP_PORT))
    }

    async fn connect(&self) -> io::Result<TcpStream> {
        let (host, port) = self.address();
        connect_directly(&resolve(host).await?, port).await
    }

    /// Opens a tunnel to the server. The tunnel of hyper-util would hide the proxy's status, and
    /// lose the greeting of a server that speaks first.
    pub(crate) async fn tunnel(&self) -> Result<TcpStream, ConnectError> {
        let proxy = self.proxy.uri().clone();
        match self.ask_for_tunnel().await {
            Ok((status, stream)) if status.is_success() => Ok(stream),
            Ok((status, _)) => Err(ConnectError::ProxyRefused { proxy, status }),
            Err(error) => Err(ConnectError::ProxyFailed { proxy, error }),
        }
    }

    async fn ask_for_tunnel(&self) -> io::Result<(StatusCode, TcpStream)> {
        let mut stream = self.connect().await?;
        let login = self.proxy.basic_auth().and_then(|login| login.to_str().ok());
        let login = login.map(|it| format!("Proxy-Authorization: {it}\r\n")).unwrap_or_default();
        let request = format!("CONNECT {0} HTTP/1.1\r\nHost: {0}\r\n{login}\r\n", self.server);
        stream.write_all(request.as_bytes()).await?;

        let not_http = || io::Error::other("it does not answer in HTTP");
        let mut head = Vec::new();
        // Byte by byte, because what follows the head belongs to the caller.
        while !head.ends_with(b"\n\r\n") && !head.ends_with(b"\n\n") {
            if head.len() == MAX_HEAD {
                return Err(not_http());
            }
            head.push(stream.read_u8().await?);
        }
        let status = head.strip_prefix(b"HTTP/1.").and_then(|rest| rest.get(2..5));
        Ok((status.and_then(|it| StatusCode::from_bytes(it).ok()).ok_or_else(not_http)?, stream))
    }

    /// Sends one plain HTTP request to the server, whichever host the request itself names.
    pub(crate) async fn forward(
        &self,
        mut request: Request<Incoming>,
    ) -> io::Result<Response<Either<Incoming, Empty<Bytes>>>> {
        // The answer to TRACE would show the proxy's password.
        if [Method::CONNECT, Method::TRACE].contains(request.method()) {
            return Err(io::ErrorKind::Unsupported.into());
        }
        let host = self.server.strip_suffix(":80").unwrap_or(&self.server);
        let path = request.uri().path_and_query().map_or("/", |path| path.as_str());
        let uri = Uri::builder().scheme("http").authority(host).path_and_query(path).build();
        *request.uri_mut() =
            uri.ok().filter(|it| it.path().starts_with('/')).ok_or(io::ErrorKind::InvalidInput)?;
        let headers = request.headers_mut();
        headers.insert(HOST, HeaderValue::from_str(host).map_err(io::Error::other)?);
        let login = self.proxy.basic_auth();
        headers.extend(login.map(|login| (PROXY_AUTHORIZATION, login.clone())));

        let stream = TokioIo::new(self.connect().await?);
        let (mut sender, connection) = http1::handshake(stream).await.map_err(io::Error::other)?;
        tokio::spawn(connection);
        let mut response = sender.send_request(request).await.map_err(io::Error::other)?;
        // A proxy's error page may quote the request, including the proxy's password.
        if login.is_some() && response.status() >= StatusCode::BAD_REQUEST {
            response.headers_mut().remove(CONTENT_LENGTH);
            return Ok(response.map(|_| Either::Right(Empty::new())));
        }
        Ok(response.map(Either::Left))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The host of the proxy that `variables` choose, or `-`.
    fn chosen(variables: &str, host: &str, port: u16) -> String {
        let variable = |name: &str| {
            let mut pairs = variables.split(' ').filter_map(|pair| pair.split_once('='));
            pairs.find(|(it, _)| *it == name).map(|(_, value)| value.to_owned())
        };
        let proxy = HttpProxy::matching(&Settings::read(variable).matcher(), host, port);
        proxy.map_or("-".into(), |proxy| proxy.address().0.to_owned())
    }

    #[test]
    fn the_port_chooses_among_the_variables_in_either_case() {
        let all = "HTTPS_PROXY= https_proxy=http://me:pw@s:1 HTTP_PROXY=p:1 ALL_PROXY=a:1";
        assert_eq!([80, 443, 22].map(|port| chosen(all, "a.test", port)), ["p", "s", "s"]);
        assert_eq!(chosen("all_proxy=a:1", "2003::1", 443), "a");
        assert_eq!(chosen("HTTPS_PROXY=s:1", "a.test", 80), "s");
        assert_eq!(chosen("HTTP_PROXY=p:1", "a.test", 443), "-");
        assert_eq!(chosen("ALL_PROXY=socks5://a:1", "a.test", 443), "-");
    }

    #[test]
    fn loopback_the_proxy_itself_and_the_hosts_of_no_proxy_are_reached_directly() {
        let variables = "HTTPS_PROXY=s:1 no_proxy=*.a.test,b.test,11.0.0.0/8";
        for host in ["localhost", "::1", "s", "x.a.test", "b.test", "x.b.test", "11.1.1.1"] {
            assert_eq!(chosen(variables, host, 1), "-", "{host}");
        }
        assert_eq!(chosen(variables, "xb.test", 1), "s");
    }
}
