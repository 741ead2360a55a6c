//! Delivers a browser's redirect to a program that waits for it on the container's loopback.

use std::error::Error;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::Full;
use hyper::Request;
use hyper::client::conn::http1;
use hyper::header::HOST;
use hyper_util::rt::TokioIo;
use purser_wire::Responder;
use purser_wire::payload::redirect::Redirect;
use purser_wire::payload::{Failure, outcome, tagged_json};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

/// Some programs ask their issuer for the tokens before they answer.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(60);

/// Some programs print their sign-in URL before they listen.
const CONNECT_ATTEMPTS: u32 = 50;
const CONNECT_PAUSE: Duration = Duration::from_millis(100);

const LOOPBACK: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];

pub(super) async fn deliver(request: Bytes, responder: Responder) {
    let Ok(redirect) = serde_json::from_slice(&request) else { return };
    let status = timeout(ANSWER_TIMEOUT, get(redirect)).await.unwrap_or_else(|it| Err(it.into()));
    responder.answer(match status {
        Ok(status) => tagged_json(0, &status),
        Err(error) => outcome::error(&Failure::new("program", error)),
    });
}

async fn get(Redirect { port, host, target }: Redirect) -> Result<u16, Box<dyn Error>> {
    let request = Request::get(target).header(HOST, host).body(Full::<Bytes>::default())?;
    let (mut connection, driver) = http1::handshake(TokioIo::new(connect(port).await?)).await?;
    actix::spawn(driver);
    Ok(connection.send_request(request).await?.status().as_u16())
}

async fn connect(port: u16) -> Result<TcpStream, String> {
    let addresses = LOOPBACK.map(|ip| SocketAddr::new(ip, port));
    for _ in 0..CONNECT_ATTEMPTS {
        match TcpStream::connect(&addresses[..]).await {
            Ok(stream) => return Ok(stream),
            Err(_) => sleep(CONNECT_PAUSE).await,
        }
    }
    Err(format!("nothing listens on its port {port}"))
}
