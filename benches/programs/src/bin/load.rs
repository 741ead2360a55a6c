//! Calls an MCP tool many times, and prints how long the calls took. Its one argument is a [`Job`].
//!
//! It reads each answer to its end and looks for a text in it, but parses none.

use std::cell::Cell;
use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use futures_util::future::try_join_all;
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper::{HeaderMap, Request, Uri};
use hyper_util::rt::TokioIo;
use serde::Deserialize;
use serde_json::json;
use tokio::net::TcpStream;

const VERSION: &str = "2025-06-18";
const SESSION: &str = "mcp-session-id";

#[derive(Deserialize)]
struct Job {
    server: Server,
    tool: String,
    text: String,
    /// Every answer must hold this, and have at least `length` bytes.
    expect: String,
    length: usize,
    /// How many calls to time. A tenth as many are made first, as a warm-up.
    calls: usize,
    in_flight: usize,
    /// How long to wait before each call over HTTP.
    pause_ms: u64,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Server {
    Http { url: String, token: String },
    Pipe { command: Vec<String> },
}

impl Job {
    fn warm_up(&self) -> usize {
        self.calls.div_ceil(10)
    }

    fn call(&self, id: usize) -> String {
        let params = json!({ "name": self.tool, "arguments": { "text": self.text } });
        json!({ "jsonrpc": "2.0", "id": id + 1, "method": "tools/call", "params": params })
            .to_string()
    }

    fn check(&self, answer: &[u8]) -> Result<()> {
        let is_right = memchr::memmem::find(answer, self.expect.as_bytes()).is_some();
        let start = || String::from_utf8_lossy(&answer[..answer.len().min(500)]);
        ensure!(is_right && answer.len() >= self.length, "a wrong answer: {}", start());
        Ok(())
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let job: Job = serde_json::from_str(&std::env::args().nth(1).context("name a job")?)?;
    let (mut times, total) = match &job.server {
        Server::Http { url, token } => over_http(&job, url.parse()?, token).await?,
        Server::Pipe { command } => over_pipe(&job, command)?,
    };
    times.sort();
    let percentile = |percent: usize| times[(times.len() - 1) * percent / 100].as_secs_f64() * 1e3;
    let rate = times.len() as f64 / total.as_secs_f64();
    println!("{}", json!({ "p50": percentile(50), "p99": percentile(99), "rate": rate }));
    Ok(())
}

fn handshake_messages() -> [String; 2] {
    let client = json!({ "name": "load", "version": "1" });
    let params = json!({ "protocolVersion": VERSION, "capabilities": {}, "clientInfo": client });
    [
        json!({ "jsonrpc": "2.0", "id": 0, "method": "initialize", "params": params }),
        json!({ "jsonrpc": "2.0", "method": "notifications/initialized", "params": {} }),
    ]
    .map(|message| message.to_string())
}

fn over_pipe(job: &Job, command: &[String]) -> Result<(Vec<Duration>, Duration)> {
    let (program, arguments) = command.split_first().context("an empty command")?;
    let mut child = Command::new(program)
        .args(arguments)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()?;
    let (mut input, output) = child.stdin.take().zip(child.stdout.take()).context("no pipes")?;
    let mut output = BufReader::with_capacity(1 << 20, output);
    let (mut times, mut answer) = (Vec::new(), Vec::new());
    let [initialize, initialized] = handshake_messages();
    writeln!(input, "{initialize}")?;
    output.read_until(b'\n', &mut answer)?;
    writeln!(input, "{initialized}")?;
    for id in 0..job.warm_up() + job.calls {
        let (call, start) = (job.call(id) + "\n", Instant::now());
        input.write_all(call.as_bytes())?;
        answer.clear();
        output.read_until(b'\n', &mut answer)?;
        times.push(start.elapsed());
        job.check(&answer)?;
    }
    drop(input);
    child.wait()?;
    let times = times.split_off(job.warm_up());
    let total = times.iter().sum();
    Ok((times, total))
}

async fn over_http(job: &Job, url: Uri, token: &str) -> Result<(Vec<Duration>, Duration)> {
    let mut first = Connection::open(&url, headers(&url, token)?).await?;
    first.initialize().await?;
    let mut connections = Vec::new();
    for _ in 0..job.in_flight {
        connections.push(Connection::open(&url, first.headers.clone()).await?);
    }
    let next = &Cell::new(0);
    let mut calls_until = async |end| {
        let each = connections.iter_mut().map(|connection| connection.calls(job, next, end));
        try_join_all(each).await.map(|times| times.concat())
    };
    calls_until(job.warm_up()).await?;
    let start = Instant::now();
    let times = calls_until(job.warm_up() + job.calls).await?;
    Ok((times, start.elapsed()))
}

fn headers(url: &Uri, token: &str) -> Result<HeaderMap> {
    Ok(HeaderMap::from_iter([
        (hyper::header::HOST, url.authority().context("no host")?.as_str().parse()?),
        (hyper::header::AUTHORIZATION, format!("Bearer {token}").parse()?),
        (hyper::header::CONTENT_TYPE, "application/json".parse()?),
        (hyper::header::ACCEPT, "application/json, text/event-stream".parse()?),
    ]))
}

struct Connection {
    sender: SendRequest<Full<Bytes>>,
    path: Uri,
    headers: HeaderMap,
    answer: Vec<u8>,
}

impl Connection {
    async fn open(url: &Uri, headers: HeaderMap) -> Result<Self> {
        let socket = TcpStream::connect(url.authority().context("no host")?.as_str()).await?;
        socket.set_nodelay(true)?;
        let (sender, connection) = handshake(TokioIo::new(socket)).await?;
        tokio::spawn(connection);
        Ok(Self { sender, path: url.path().parse()?, headers, answer: Vec::new() })
    }

    async fn initialize(&mut self) -> Result<()> {
        let [initialize, initialized] = handshake_messages();
        if let Some(session) = self.post(initialize).await?.remove(SESSION) {
            self.headers.insert(SESSION, session);
        }
        self.headers.insert("mcp-protocol-version", VERSION.parse()?);
        self.post(initialized).await.map(drop)
    }

    async fn calls(&mut self, job: &Job, next: &Cell<usize>, end: usize) -> Result<Vec<Duration>> {
        let mut times = Vec::new();
        while next.get() < end {
            std::thread::sleep(Duration::from_millis(job.pause_ms));
            let (call, start) = (job.call(next.replace(next.get() + 1)), Instant::now());
            self.post(call).await?;
            times.push(start.elapsed());
            job.check(&self.answer)?;
        }
        Ok(times)
    }

    async fn post(&mut self, body: String) -> Result<HeaderMap> {
        let mut request = Request::post(self.path.clone()).body(body.into())?;
        *request.headers_mut() = self.headers.clone();
        self.sender.ready().await?;
        let (head, mut body) = self.sender.send_request(request).await?.into_parts();
        self.answer.clear();
        while let Some(frame) = body.frame().await {
            self.answer.extend_from_slice(&frame?.into_data().unwrap_or_default());
        }
        ensure!(
            head.status.is_success(),
            "{}: {}",
            head.status,
            String::from_utf8_lossy(&self.answer)
        );
        Ok(head.headers)
    }
}
