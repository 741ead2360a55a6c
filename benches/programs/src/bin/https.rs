//! An HTTPS server that wants a key, and a client that times it.
//!
//! ```text
//! https serve PORT                          with cert.pem and key.pem in the working folder
//! https requests PORT COUNT IN_FLIGHT       prints the median time in milliseconds, and the rate
//! https events PORT STREAMS                 prints the median delay of the streams' events
//! https download PORT MIB                   reads a stream that the server sends at full speed
//! ```
//!
//! Both take the key from `KEY`. The client trusts `SSL_CERT_FILE`.

use std::convert::Infallible;
use std::env;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use futures_util::future::try_join_all;
use futures_util::{StreamExt, stream};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Empty, Full, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper::header::{AUTHORIZATION, HOST};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use serde_json::json;
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::{TlsAcceptor, TlsConnector};

const ANSWER: &[u8] = &[b'.'; 1024];
const PIECE: &[u8] = &[b'.'; 16 << 10];
const EVENTS: usize = 200;
const EVENT_GAP: Duration = Duration::from_millis(5);

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let bearer = format!("Bearer {}", env::var("KEY").context("KEY")?);
    let words: Vec<_> = env::args().skip(1).collect();
    match words.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["serve", port] => serve(port.parse()?, bearer.leak()).await,
        ["requests", port, count, in_flight] => {
            requests(port.parse()?, &bearer, count.parse()?, in_flight.parse()?).await
        }
        ["events", port, streams] => events(port.parse()?, &bearer, streams.parse()?).await,
        ["download", port, size] => download(port.parse()?, &bearer, size.parse()?).await,
        _ => bail!("see the top of benches/programs/src/bin/https.rs"),
    }
}

#[expect(deprecated, reason = "it is the provider that Purser uses")]
fn crypto() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

async fn serve(port: u16, bearer: &'static str) -> Result<()> {
    let (certificate, key) =
        (CertificateDer::from_pem_file("cert.pem")?, PrivateKeyDer::from_pem_file("key.pem")?);
    let config = ServerConfig::builder_with_provider(crypto())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(vec![certificate], key)?;
    let acceptor = TlsAcceptor::from(Arc::new(config));
    let listener = TcpListener::bind(("127.0.0.1", port)).await?;
    loop {
        let (socket, _) = listener.accept().await?;
        socket.set_nodelay(true)?;
        let accept = acceptor.accept(socket);
        tokio::spawn(async move {
            let service = service_fn(|request| async move { answer(&request, bearer) });
            let io = TokioIo::new(accept.await?);
            anyhow::Ok(http1::Builder::new().serve_connection(io, service).await?)
        });
    }
}

fn answer(
    request: &Request<Incoming>,
    bearer: &str,
) -> hyper::http::Result<Response<UnsyncBoxBody<Bytes, Infallible>>> {
    let has_key = request.headers().get(AUTHORIZATION).is_some_and(|given| given == bearer);
    let event = |_| async {
        tokio::time::sleep(EVENT_GAP).await;
        Ok(Frame::data(format!("data: {}\n\n", now().as_nanos()).into()))
    };
    let piece = |_| Ok(Frame::data(Bytes::from_static(PIECE)));
    let body = match (request.uri().path(), request.uri().query().map(str::parse::<usize>)) {
        ("/events", _) => StreamBody::new(stream::iter(0..EVENTS).then(event)).boxed_unsync(),
        (_, Some(Ok(count))) => StreamBody::new(stream::iter(0..count).map(piece)).boxed_unsync(),
        _ => Full::from(ANSWER).boxed_unsync(),
    };
    Response::builder().status(if has_key { 200 } else { 401 }).body(body)
}

fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

async fn requests(port: u16, bearer: &str, count: usize, in_flight: usize) -> Result<()> {
    let mut clients = try_join_all((0..in_flight).map(|_| Client::open(port, bearer))).await?;
    let each = count / in_flight;
    try_join_all(clients.iter_mut().map(|client| client.time(each.div_ceil(10)))).await?;
    let start = Instant::now();
    let times = try_join_all(clients.iter_mut().map(|client| client.time(each))).await?.concat();
    let rate = times.len() as f64 / start.elapsed().as_secs_f64();
    println!("{}", json!({ "p50": median(times), "rate": rate }));
    Ok(())
}

async fn events(port: u16, bearer: &str, streams: usize) -> Result<()> {
    let mut clients = try_join_all((0..streams).map(|_| Client::open(port, bearer))).await?;
    let delays = try_join_all(clients.iter_mut().map(Client::delays)).await?.concat();
    println!("{}", json!({ "p50": median(delays) }));
    Ok(())
}

async fn download(port: u16, bearer: &str, mebibytes: usize) -> Result<()> {
    let (mut client, size) = (Client::open(port, bearer).await?, mebibytes << 20);
    let (mut body, mut read) = (client.get(&format!("/?{}", size / PIECE.len())).await?, 0);
    while let Some(frame) = body.frame().await {
        read += frame?.data_ref().map_or(0, Bytes::len);
    }
    ensure!(read == size, "{read} of {size} bytes came");
    Ok(())
}

fn median(mut times: Vec<Duration>) -> f64 {
    times.sort();
    times[times.len() / 2].as_secs_f64() * 1e3
}

struct Client {
    sender: SendRequest<Empty<Bytes>>,
    host: String,
    bearer: String,
}

impl Client {
    async fn open(port: u16, bearer: &str) -> Result<Self> {
        let mut roots = RootCertStore::empty();
        let file = env::var("SSL_CERT_FILE").context("SSL_CERT_FILE")?;
        roots.add_parsable_certificates(CertificateDer::pem_file_iter(file)?.flatten());
        let config = ClientConfig::builder_with_provider(crypto())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots)
            .with_no_client_auth();
        let socket = TcpStream::connect(("127.0.0.1", port)).await?;
        socket.set_nodelay(true)?;
        let connect = TlsConnector::from(Arc::new(config)).connect("localhost".try_into()?, socket);
        let (sender, connection) = handshake(TokioIo::new(connect.await?)).await?;
        tokio::spawn(connection);
        Ok(Self { sender, host: format!("localhost:{port}"), bearer: bearer.to_owned() })
    }

    async fn get(&mut self, path: &str) -> Result<Incoming> {
        let request =
            Request::get(path).header(HOST, &self.host).header(AUTHORIZATION, &self.bearer);
        self.sender.ready().await?;
        let response = self.sender.send_request(request.body(Empty::new())?).await?;
        ensure!(response.status() == StatusCode::OK, "the answer is {}", response.status());
        Ok(response.into_body())
    }

    async fn delays(&mut self) -> Result<Vec<Duration>> {
        let (mut body, mut delays) = (self.get("/events").await?, Vec::new());
        while let Some(frame) = body.frame().await {
            let (arrived, data) = (now(), frame?.into_data().unwrap_or_default());
            for sent in str::from_utf8(&data)?.lines().filter_map(|it| it.strip_prefix("data: ")) {
                delays.push(arrived.saturating_sub(Duration::from_nanos(sent.parse()?)));
            }
        }
        ensure!(delays.len() == EVENTS, "{} of {EVENTS} events came", delays.len());
        Ok(delays)
    }

    async fn time(&mut self, count: usize) -> Result<Vec<Duration>> {
        let mut times = Vec::new();
        for _ in 0..count {
            let start = Instant::now();
            let answer = self.get("/").await?.collect().await?.to_bytes();
            times.push(start.elapsed());
            ensure!(answer == ANSWER, "a wrong answer");
        }
        Ok(times)
    }
}
