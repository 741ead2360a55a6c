//! A provider between two scripted peers. Tags are written out here, not taken from the wire crate.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use purser_provider::runtime::{ContainerSpec, Handle, Runtime, Started};
use purser_provider::{Identity, Provider};
use purser_wire::FrameType::{self, *};
use purser_wire::payload::Failure;
use purser_wire::payload::run::Exit;
use purser_wire::{Frame, Link};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

pub(crate) const STOP: u8 = 0;
pub(crate) const ERROR: u8 = 6;
pub(crate) const CANCEL: u8 = 128;
pub(crate) const CREDIT: u8 = 129;
pub(crate) const OUTPUT: u8 = 130;
pub(crate) const STATUS: u8 = 131;
pub(crate) const CHECKPOINT: u8 = 132;

pub(crate) const SECRETS: &str = r#"{"secrets":{"KEY":"fixed"}}"#;

/// The tags of one kind of container. A pair is the tag on the run and the tag on the begin.
#[derive(Clone, Copy)]
pub(crate) struct Kind {
    pub(crate) endpoint: u8,
    pub(crate) registration: u8,
    pub(crate) feed: (u8, u8),
    /// An enqueue, or a tool call.
    pub(crate) work: (u8, u8),
    pub(crate) active: (u8, u8),
    pub(crate) inactive: (u8, u8),
}

pub(crate) const AGENT: Kind = Kind {
    endpoint: 0,
    registration: 3,
    feed: (10, 4),
    work: (7, 2),
    active: (8, 3),
    inactive: (9, 4),
};
pub(crate) const TOOL: Kind = Kind {
    endpoint: 1,
    registration: 15,
    feed: (14, 8),
    work: (10, 5),
    active: (7, 2),
    inactive: (8, 3),
};

pub(crate) fn tagged(tag: u8, body: impl AsRef<[u8]>) -> Bytes {
    [&[tag], body.as_ref()].concat().into()
}

/// One end of a link, speaking on one scope.
pub(crate) struct Peer {
    link: Link,
    pub(crate) scope: u32,
    last_channel: u32,
}

impl Peer {
    pub(crate) async fn send(
        &mut self,
        frame_type: FrameType,
        channel: u32,
        payload: impl Into<Bytes>,
    ) {
        self.link.send(Frame::new(frame_type, self.scope, channel, payload)).await.unwrap();
    }

    pub(crate) async fn respond(&mut self, tag: u8, body: &str) {
        self.send(Response, 0, tagged(tag, body)).await;
    }

    pub(crate) async fn open(&mut self, tag: u8, body: impl AsRef<[u8]>) -> u32 {
        self.last_channel += 1;
        self.send(ChannelRequest, self.last_channel, tagged(tag, body)).await;
        self.last_channel
    }

    pub(crate) async fn finish(&mut self, channel: u32) {
        self.send(ChannelResponseFinish, channel, "").await;
    }

    pub(crate) async fn answer(&mut self, channel: u32, tag: u8, body: &str) {
        self.send(ChannelResponse, channel, tagged(tag, body)).await;
        self.finish(channel).await;
    }

    /// The next frame, on whichever scope.
    pub(crate) async fn receive(&mut self) -> Frame {
        self.link.receive().await.expect("the link is open")
    }

    pub(crate) async fn next(&mut self, frame_type: FrameType) -> Frame {
        let frame = self.receive().await;
        assert_eq!(
            (frame.frame_type, frame.scope),
            (frame_type, self.scope),
            "{:?}",
            frame.payload
        );
        frame
    }

    /// The next frame must be exactly this. Returns its channel.
    pub(crate) async fn expect(
        &mut self,
        frame_type: FrameType,
        tag: u8,
        body: impl AsRef<[u8]>,
    ) -> u32 {
        let frame = self.next(frame_type).await;
        assert_eq!(frame.payload, tagged(tag, body));
        frame.channel
    }

    /// The next frame must have this tag. Returns its channel and its body.
    pub(crate) async fn json(&mut self, frame_type: FrameType, tag: u8) -> (u32, Value) {
        let Frame { channel, payload, .. } = self.next(frame_type).await;
        assert_eq!(payload[0], tag, "{payload:?}");
        (channel, serde_json::from_slice(&payload[1..]).unwrap())
    }

    pub(crate) async fn expect_finish(&mut self, channel: u32) {
        assert_eq!(self.next(ChannelResponseFinish).await.channel, channel);
    }

    /// The text of the run's error.
    pub(crate) async fn error(&mut self) -> String {
        self.json(Response, ERROR).await.1["error"].as_str().unwrap().to_owned()
    }

    /// Shows that the Container actor has handled all that this peer sent, and has sent it nothing:
    /// the bare finish of an unknown channel is the next frame.
    pub(crate) async fn expect_nothing(&mut self) {
        let probe = self.open(99, "").await;
        self.expect_finish(probe).await;
    }
}

/// A call of [`Runtime::start`] that waits for the test.
pub(crate) struct Starting {
    pub(crate) spec: ContainerSpec,
    pub(crate) outcome: oneshot::Sender<Result<Started, Failure>>,
}

struct ScriptedRuntime(mpsc::UnboundedSender<Starting>);

impl Runtime for ScriptedRuntime {
    fn start(&self, spec: ContainerSpec) -> LocalBoxFuture<'static, Result<Started, Failure>> {
        let (outcome, started) = oneshot::channel();
        self.0.send(Starting { spec, outcome }).ok();
        started.map(Result::unwrap).boxed_local()
    }
}

struct ScriptedHandle {
    killed: CancellationToken,
    exit: Option<oneshot::Receiver<Exit>>,
}

impl Handle for ScriptedHandle {
    fn ended(&mut self) -> LocalBoxFuture<'static, Exit> {
        self.exit.take().unwrap().map(|exit| exit.unwrap_or(Exit::Signal(9))).boxed_local()
    }

    fn kill(&mut self) {
        self.killed.cancel();
    }
}

/// A container's processes. They end when the test says so, not when they are killed.
pub(crate) struct Processes {
    pub(crate) killed: CancellationToken,
    exit: oneshot::Sender<Exit>,
}

impl Processes {
    pub(crate) fn exit(self, exit: Exit) {
        self.exit.send(exit).unwrap();
    }
}

pub(crate) struct Host {
    pub(crate) provider: Provider,
    pub(crate) starts: mpsc::UnboundedReceiver<Starting>,
    _state: TempDir,
}

impl Host {
    pub(crate) fn new() -> Self {
        let (sender, starts) = mpsc::unbounded_channel();
        let state = TempDir::new().unwrap();
        let provider = Provider::new(state.path(), Arc::new(ScriptedRuntime(sender))).unwrap();
        Self { provider, starts, _state: state }
    }

    pub(crate) async fn request_as(&self, identity: Identity, payload: Bytes) -> Peer {
        let (link, served) = Link::pair();
        self.provider.serve(served, identity);
        let mut client = Peer { link, scope: 7, last_channel: 0 };
        client.send(Request, 0, payload).await;
        client
    }

    pub(crate) async fn request(&self, payload: Bytes) -> Peer {
        self.request_as(Identity::embedded(), payload).await
    }

    /// Lets the next container start, and reads its begin.
    pub(crate) async fn start(&mut self) -> (Peer, Processes, Bytes) {
        let (mut link, provider_end) = Link::pair();
        let (killed, (exit, exited)) = (CancellationToken::new(), oneshot::channel());
        let handle = Box::new(ScriptedHandle { killed: killed.clone(), exit: Some(exited) });
        let started = Started { link: provider_end, pid: Some(42), unenforced: vec![], handle };
        assert!(self.starts.recv().await.unwrap().outcome.send(Ok(started)).is_ok());
        let begin = link.receive().await.unwrap();
        assert_eq!(begin.frame_type, Request);
        (
            Peer { link, scope: begin.scope, last_channel: 0 },
            Processes { killed, exit },
            begin.payload,
        )
    }
}

/// A run request with these members in place of the usual ones.
pub(crate) fn run_request(kind: Kind, members: Value) -> Bytes {
    let mut request = json!({
        "image": { "digest": "sha256:00" }, "template": "9c", "memory": 1000, "disk": 2000,
        "arguments": {}, "sandbox": { "image": "host" },
    });
    request.as_object_mut().unwrap().extend(members.as_object().unwrap().clone());
    tagged(kind.endpoint, request.to_string())
}

/// One run, which the constructors bring to each of its phases.
pub(crate) struct Run {
    pub(crate) host: Host,
    pub(crate) client: Peer,
    pub(crate) proxy: Peer,
    pub(crate) processes: Processes,
}

impl Run {
    pub(crate) async fn beginning(kind: Kind) -> Self {
        let mut host = Host::new();
        let client = host.request(run_request(kind, json!({}))).await;
        let (proxy, processes, _) = host.start().await;
        Self { host, client, proxy, processes }
    }

    /// Also returns the registration's channel and its request.
    pub(crate) async fn registering(kind: Kind, begun: &str) -> (Self, u32, Value) {
        let mut run = Self::beginning(kind).await;
        run.proxy.respond(0, begun).await;
        let (channel, request) = run.client.json(ChannelRequest, kind.registration).await;
        (run, channel, request)
    }

    /// Also returns the feed's channel.
    pub(crate) async fn feeding(kind: Kind) -> (Self, u32) {
        let (mut run, registration, _) = Self::registering(kind, SECRETS).await;
        run.client.answer(registration, 0, r#"{"KEY":"k"}"#).await;
        let feed = run.proxy.expect(ChannelRequest, kind.feed.1, r#"{"KEY":"k"}"#).await;
        (run, feed)
    }

    pub(crate) async fn running(kind: Kind) -> Self {
        let mut run = Self::beginning(kind).await;
        run.proxy.respond(0, "{}").await;
        run.client.json(Response, 0).await;
        run
    }

    /// Neither peer has a frame waiting.
    pub(crate) async fn expect_nothing(&mut self) {
        self.client.expect_nothing().await;
        self.proxy.expect_nothing().await;
        self.client.expect_nothing().await;
    }

    /// The container is killed at once, and the client's next frame is the scope's finish.
    pub(crate) async fn expect_kill_and_finish(mut self) {
        self.expect_nothing().await;
        assert!(self.processes.killed.is_cancelled());
        drop(self.proxy);
        self.processes.exit(Exit::Signal(9));
        self.client.next(ResponseFinish).await;
        self.host.provider.drained().await;
    }
}
