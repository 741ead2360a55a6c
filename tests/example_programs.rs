//! The example agent calling the example tool, joined by the MCP relay and no container.
#![cfg(test)]

use std::fs;
use std::path::Path;
use std::process::Stdio;
use std::rc::Rc;

use bytes::Bytes;
use futures_util::future::{LocalBoxFuture, join_all};
use futures_util::stream::LocalBoxStream;
use purser_mcp::Server;
use purser_mcp::client::Client;
use purser_mcp::front::{HttpFront, listen};
use purser_wire::payload::mcp::Answer;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpListener;
use tokio::net::unix::pipe;
use tokio::process::{Child, Command};

fn example(program: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_purser"));
    command
        .args(["example", program])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .kill_on_drop(true);
    command
}

/// Takes `example_` off a call's name, as the daemon's merged endpoint does.
struct Merged(Client);

impl Server for Merged {
    fn request(&self, request: purser_mcp::Request) -> LocalBoxFuture<'static, Answer> {
        let params = String::from_utf8_lossy(&request.params).replace("example_", "");
        self.0.exchange(request.exchange, params.into())
    }

    fn notifications(&self) -> LocalBoxStream<'static, Bytes> {
        self.0.notifications()
    }
}

struct Tool {
    url: String,
    _process: Child,
}

impl Tool {
    async fn start(token_file: &Path) -> Self {
        let mut process = example("tool").env("TOKEN_FILE", token_file).spawn().unwrap();
        let stdin = process.stdin.take().unwrap().into_owned_fd().unwrap();
        let stdin = pipe::Sender::from_owned_fd(stdin).unwrap();
        let tool = Rc::new(Merged(Client::stdio(process.stdout.take().unwrap(), stdin, |_| {})));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}/mcp", listener.local_addr().unwrap());
        let front = Rc::new(HttpFront::default());
        actix_rt::spawn(listen(listener, move |request| {
            let (front, tool) = (front.clone(), tool.clone());
            async move { front.serve(request, &*tool).await }
        }));
        Self { url, _process: process }
    }

    /// The agent's reply, or its error.
    async fn send(&self, message: &str) -> Result<String, String> {
        let mut agent = example("agent")
            .env("PURSER_MCP_URL", &self.url)
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        agent.stdin.take().unwrap().write_all(message.as_bytes()).await.unwrap();
        let output = agent.wait_with_output().await.unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
    }
}

#[actix_rt::test]
async fn the_agent_lists_and_calls_tools_and_fails_when_a_call_does() {
    let folder = tempfile::tempdir().unwrap();
    let tool = Tool::start(&folder.path().join("missing")).await;
    let message = "tools\nexample_add {\"a\": 2, \"b\": 3}\r\n\nexample_echo {\"text\": \"hé\"}";
    assert_eq!(tool.send(message).await.unwrap(), "add\necho\nspend\n5\nhé\n");
    assert!(tool.send("hello there").await.unwrap().contains("lists my tools"));
    for failing in ["example_spend", "example_nothing", "example_add {\"a\":", "example_add"] {
        assert!(tool.send(failing).await.unwrap_err().starts_with("error: "), "{failing}");
    }
}

#[actix_rt::test]
async fn parallel_calls_spend_each_token_once_and_never_show_it() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("token");
    fs::write(&file, "top-secret-1\n").unwrap();
    let tool = Tool::start(&file).await;
    let replies = join_all((0..8).map(|_| tool.send("example_spend"))).await;
    let mut replies: Vec<_> = replies.into_iter().map(Result::unwrap).collect();
    replies.sort();
    assert_eq!(
        replies,
        (1..=8).map(|n| format!("spent {n}, issued {}\n", n + 1)).collect::<Vec<_>>()
    );
    assert_eq!(fs::read_to_string(&file).unwrap(), "top-secret-9");
}
