//! Calls to a native program's port.

use std::cell::Cell;
use std::io;
use std::net::SocketAddr;

use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper::client::conn::http1::{self, SendRequest};
use hyper::header::{CONTENT_TYPE, HOST};
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use purser_wire::MAX_MESSAGE;
use purser_wire::payload::Failure;
use tokio::net::TcpStream;

type Connection = SendRequest<Full<Bytes>>;

pub(super) struct Port {
    pub(super) address: SocketAddr,
    kept: Cell<Option<Connection>>,
}

impl Port {
    pub(super) fn new(address: SocketAddr) -> Self {
        Self { address, kept: Cell::new(None) }
    }

    /// Posts on a new connection, and returns as soon as the response's headers arrive.
    pub(super) async fn post(&self, path: &str, body: Bytes) -> io::Result<Response<Incoming>> {
        self.send(&mut self.connect().await?, path, body).await
    }

    pub(super) async fn call(&self, path: &str, body: Bytes) -> io::Result<Response<Bytes>> {
        read(self.post(path, body).await?).await
    }

    /// Like [`call`](Self::call), but reuses a connection. The program may have closed that
    /// connection, so a call that fails on it is repeated on a new one.
    pub(super) async fn call_idempotent(
        &self,
        path: &str,
        body: Bytes,
    ) -> io::Result<Response<Bytes>> {
        let call = async |mut connection| {
            let answer = read(self.send(&mut connection, path, body.clone()).await?).await?;
            self.kept.set(Some(connection));
            Ok(answer)
        };
        if let Some(connection) = self.kept.take()
            && let Ok(answer) = call(connection).await
        {
            return Ok(answer);
        }
        call(self.connect().await?).await
    }

    async fn connect(&self) -> io::Result<Connection> {
        let stream = TcpStream::connect(self.address).await?;
        stream.set_nodelay(true)?;
        let (connection, driver) =
            http1::handshake(TokioIo::new(stream)).await.map_err(io::Error::other)?;
        actix::spawn(driver);
        Ok(connection)
    }

    async fn send(
        &self,
        connection: &mut Connection,
        path: &str,
        body: Bytes,
    ) -> io::Result<Response<Incoming>> {
        let request = Request::post(path)
            .header(HOST, self.address.to_string())
            .header(CONTENT_TYPE, "application/json")
            .body(Full::new(body))
            .map_err(io::Error::other)?;
        connection.ready().await.map_err(io::Error::other)?;
        connection.send_request(request).await.map_err(io::Error::other)
    }
}

pub(super) async fn read(response: Response<Incoming>) -> io::Result<Response<Bytes>> {
    let (head, body) = response.into_parts();
    let body = Limited::new(body, MAX_MESSAGE).collect().await.map_err(io::Error::other)?;
    Ok(Response::from_parts(head, body.to_bytes()))
}

/// Turns an error response into a [`Failure`] that holds the program's message.
pub(super) fn refusal(answer: &Response<Bytes>) -> Failure {
    serde_json::from_slice(answer.body()).unwrap_or_else(|_| {
        Failure::new("program", String::from_utf8_lossy(answer.body()))
            .with("status", answer.status().as_u16())
    })
}
