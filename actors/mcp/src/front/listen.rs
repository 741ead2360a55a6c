//! The accept loop of an HTTP front.

use std::convert::Infallible;
use std::io;
use std::net::IpAddr;
use std::rc::Rc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{OptionFuture, pending, select};
use hyper::body::Incoming;
use hyper::header::{CONNECTION, HOST, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response, StatusCode, Uri};
use hyper_util::rt::{TokioIo, TokioTimer};
use purser_wire::{Admission, Unauthenticated};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tracing::debug;

use super::{Body, refusal};

/// How long a client may take to send its headers, and how long a connection may idle between
/// requests. Common clients close an idle connection sooner. That matters because a request that is
/// sent just as the server closes is lost.
const HEADER_TIMEOUT: Duration = Duration::from_secs(120);
/// How long a new connection has to show a token, where one is needed.
const TOKEN_TIMEOUT: Duration = Duration::from_secs(10);
/// Limits a request's headers, and what a connection buffers in each direction.
const MAX_BUFFER: usize = 128 << 10;
/// The pause after a failed `accept`. It fails when descriptors or memory run out, and an immediate
/// retry would fail too.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Serves HTTP/1.1 with `handle` until it is dropped, which closes its connections.
///
/// On a loopback address it refuses any other `Host`, which stops DNS rebinding by web pages.
pub async fn listen<F: Future<Output = Response<Body>> + 'static>(
    listener: TcpListener,
    handle: impl Fn(Request<Incoming>) -> F + 'static,
) {
    accept(listener, None, async move |connection: Connection| connection.serve(&handle).await)
        .await;
}

/// Gives each connection to `serve`, until it is dropped. A connection is short-lived until
/// [`mark_authenticated`] is called, and only a few may be open in that state.
pub async fn accept_with_tokens(listener: TcpListener, serve: impl AsyncFn(Connection) + 'static) {
    accept(listener, Some(Unauthenticated::new(TOKEN_TIMEOUT)), serve).await;
}

/// Records that a request has a valid token, so that its connection may stay open.
pub fn mark_authenticated(request: &Request<Incoming>) {
    request.extensions().get().map(Admission::authenticate);
}

async fn accept(
    listener: TcpListener,
    mut unauthenticated: Option<Unauthenticated>,
    serve: impl AsyncFn(Connection) + 'static,
) {
    let public = listener.local_addr().is_ok_and(|address| !is_loopback(address.ip()));
    let serve = Rc::new(serve);
    let mut connections = JoinSet::new();
    loop {
        let accepted = tokio::select! {
            Some(_) = connections.join_next() => continue,
            accepted = listener.accept() => accepted,
        };
        let accepted = accepted.inspect_err(|error| debug!(%error, "cannot accept a connection"));
        let Ok((stream, _)) = accepted else {
            tokio::time::sleep(ACCEPT_PAUSE).await;
            continue;
        };
        let admitted = OptionFuture::from(unauthenticated.as_mut().map(|all| all.admit())).await;
        let (admission, expired) = admitted.unzip();
        let expired = expired.map_or(pending().boxed_local(), FutureExt::boxed_local);
        let (serve, connection) = (serve.clone(), Connection { stream, public, admission });
        let served = async move { serve(connection).await }.boxed_local();
        connections.spawn_local(select(served, expired).map(drop));
    }
}

/// A connection that has been accepted, and not read.
pub struct Connection {
    stream: TcpStream,
    public: bool,
    admission: Option<Admission>,
}

impl Connection {
    /// Waits for its first bytes, and returns at most `length` of them. They stay unread.
    pub async fn peek(&self, length: usize) -> io::Result<Vec<u8>> {
        let mut head = vec![0; length];
        let length = self.stream.peek(&mut head).await?;
        head.truncate(length);
        Ok(head)
    }

    /// As [`mark_authenticated`].
    pub fn mark_authenticated(&self) {
        self.admission.iter().for_each(Admission::authenticate);
    }

    /// Serves it on this thread, which need not be the one that accepted it.
    pub async fn serve<F: Future<Output = Response<Body>>>(
        self,
        handle: impl Fn(Request<Incoming>) -> F,
    ) {
        let Self { stream, public, admission } = self;
        let Ok(stream) = stream.into_std().and_then(TcpStream::from_std) else { return };
        stream.set_nodelay(true).ok();
        let lacks_token = || admission.as_ref().filter(|it| !it.is_authenticated());
        let service = service_fn(|mut request: Request<Incoming>| {
            lacks_token().map(|admission| request.extensions_mut().insert(admission.clone()));
            let is_allowed = public || request.headers().get(HOST).is_some_and(names_loopback);
            let response = is_allowed.then(|| handle(request));
            async {
                let mut response = match response {
                    Some(response) => response.await,
                    None => {
                        refusal(StatusCode::FORBIDDEN, "call this server as localhost or 127.0.0.1")
                    }
                };
                if lacks_token().is_some() {
                    // Otherwise a health check could send its next request just as the connection expires.
                    response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
                }
                Ok::<_, Infallible>(response)
            }
        });
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .max_buf_size(MAX_BUFFER)
            .header_read_timeout(HEADER_TIMEOUT)
            .serve_connection(TokioIo::new(stream), service)
            .with_upgrades();
        if let Err(error) = connection.await {
            debug!(%error, "an HTTP connection ended");
        }
    }
}

/// Whether a `Host` or an `Origin` is this machine.
pub fn names_loopback(header: &HeaderValue) -> bool {
    let Ok(uri) = Uri::try_from(header.as_bytes()) else { return false };
    uri.host().is_some_and(|host| {
        host.eq_ignore_ascii_case("localhost")
            || host.trim_matches(['[', ']']).parse().is_ok_and(is_loopback)
    })
}

fn is_loopback(address: IpAddr) -> bool {
    address.to_canonical().is_loopback()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_loopback_names_are_this_machine() {
        let names = |text| names_loopback(&HeaderValue::from_static(text));
        for ours in ["localhost", "LOCALHOST:80", "127.0.0.2:1", "[::1]:1", "http://localhost:3"] {
            assert!(names(ours), "{ours}");
        }
        for foreign in ["", "null", "localhost.test", "127.0.0.1.test", "http://localhost@a.test"] {
            assert!(!names(foreign), "{foreign}");
        }
    }
}
