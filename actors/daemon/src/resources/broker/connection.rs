//! Serves a connection that a provider has handed over: TLS, and then HTTP/1.1 or HTTP/2.

use std::convert::Infallible;
use std::rc::Rc;

use futures_util::StreamExt;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use hyper_util::server::conn::auto;
use purser_wire::Duplex;
use purser_wire::payload::broker::Handover;
use tokio::io::{AsyncRead, AsyncWrite};
use tracing::{Span, debug, warn};

use super::route::{Destination, Route};
use super::session::{MAX_CONNECTIONS, Session};

/// The first byte of a TLS handshake. No HTTP request starts with it.
const TLS_HANDSHAKE: u8 = 0x16;

const MAX_HEAD: usize = 128 << 10;
const MAX_STREAMS: u32 = 100;

impl Session {
    pub(crate) async fn serve(self: Rc<Self>, to: Handover, mut connection: Duplex, span: Span) {
        let Handover { host, port, .. } = to;
        if !self.lists(&host, port) {
            return warn!(parent: &span, "its provider handed over a connection to a host that is in no secret's `hosts`");
        }
        let Ok(_permit) = self.connections.try_acquire() else {
            return warn!(parent: &span, "refused {host}:{port}: the container has {MAX_CONNECTIONS} connections open to its secrets' hosts, which is the limit; the program must close those that it has finished with");
        };
        let Some(first) = connection.inflow.next().await else { return };
        let to = Destination { host, port, is_tls: first.first() == Some(&TLS_HANDSHAKE) };
        connection.inflow.put_back(first);
        let route = Route::new(self.clone(), to, span);
        if !route.to.is_tls {
            return serve_http(route, connection.into_io()).await;
        }
        let accepted = async {
            let acceptor = self.broker.authority.acceptor(&route.to.host)?;
            Ok::<_, super::body::BoxError>(acceptor.accept(connection.into_io()).await?)
        };
        match accepted.await {
            Ok(stream) => serve_http(route, stream).await,
            Err(error) => {
                warn!(parent: route.span(), "the program broke off TLS with the broker, which answers for {}: {error}; if it does not trust the broker's authority, make it read the certificates in $SSL_CERT_FILE, or remove `hosts` or `watch` from the secret", route.to);
            }
        }
    }
}

async fn serve_http(route: Route, stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) {
    let mut server = auto::Builder::new(OnThisThread);
    server.http1().preserve_header_case(true).auto_date_header(false).max_buf_size(MAX_HEAD);
    server.http2().max_concurrent_streams(MAX_STREAMS).max_header_list_size(MAX_HEAD as u32);
    let service = service_fn(|request| {
        let route = route.clone();
        async move { Ok::<_, Infallible>(route.respond(request).await) }
    });
    if let Err(error) = server.serve_connection_with_upgrades(TokioIo::new(stream), service).await {
        debug!(parent: route.span(), "a connection to {} ended: {error}", route.to);
    }
}

#[derive(Clone)]
struct OnThisThread;

impl<F: Future + 'static> hyper::rt::Executor<F> for OnThisThread {
    fn execute(&self, task: F) {
        actix::spawn(task);
    }
}
