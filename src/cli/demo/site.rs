//! A web server on loopback that says which key it was sent.

use std::convert::Infallible;
use std::io;

use bytes::Bytes;
use http_body_util::Full;
use hyper::header::AUTHORIZATION;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;

pub(super) const KEY: &str = "ghp_TheRealKey0123456789TheRealKey012345";
pub(super) const GOT_KEY: &str = "the server got the real key";
pub(super) const GOT_PLACEHOLDER: &str = "the server got only the placeholder";

/// Starts the server, and returns its host and port. It runs until the demo ends.
pub(super) async fn start() -> io::Result<String> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let host = format!("localhost:{}", listener.local_addr()?.port());
    actix::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            let service = service_fn(async |request| Ok::<_, Infallible>(answer(&request)));
            actix::spawn(http1::Builder::new().serve_connection(TokioIo::new(socket), service));
        }
    });
    Ok(host)
}

fn answer(request: &Request<hyper::body::Incoming>) -> Response<Full<Bytes>> {
    let header = request.headers().get(AUTHORIZATION).and_then(|it| it.to_str().ok());
    Response::new(match header.and_then(|it| it.strip_prefix("Bearer ")) {
        Some(KEY) => GOT_KEY.into(),
        Some(other) => format!("{GOT_PLACEHOLDER} {other}").into(),
        None => "the server got no key".into(),
    })
}
