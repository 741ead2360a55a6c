//! A container around the proxy, and the provider's end of its link.

use std::fs;
use std::io::{ErrorKind, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use bytes::Bytes;
use purser_wire::payload::begin::BeginResponse;
use purser_wire::payload::boot::{BOOT_VARIABLE, Boot, User};
use purser_wire::payload::{Kind, json, tagged_json};
use purser_wire::tags::{Channel, Exchange, Tags};
use purser_wire::{Frame, FrameType};
use serde_json::{Value, json};
use tempfile::TempDir;

pub(crate) use self::Seen::*;

const CANCEL: u8 = 128;
pub(crate) const SCOPE: u32 = 1;
pub(crate) const CALL: Channel = Channel::Exchange(Exchange::CallTool);

/// Only turns a hang into a failure.
const PATIENCE: Duration = Duration::from_secs(60);

/// A frame from the proxy.
#[derive(Debug, PartialEq)]
pub(crate) enum Seen {
    Begun(Value),
    Error(Value),
    Chunk(Value),
    Active,
    Inactive(Value),
    Finish,
    /// On a channel of ours: its number, the first byte, and the rest.
    Reply(u32, u8, Value),
    Done(u32),
    /// A channel of the proxy's.
    Opened(u32, Channel, Value),
    Checkpoint(Value),
    Closed,
}

pub(crate) struct Container {
    pub(crate) kind: Kind,
    link: UnixStream,
    unshare: Child,
    folder: TempDir,
    last_channel: u32,
    output_channel: Option<u32>,
    pub(crate) output: Vec<String>,
    /// What arrived while a line of output was awaited.
    unread: Vec<Seen>,
}

pub(crate) fn python(program: &str) -> Value {
    json!(["python3", "-BS", format!("/programs/{program}.py")])
}

/// The arguments of a config entry: `program` with `command`, and any other members.
pub(crate) fn entry(program: Value, command: Value, mut members: Value) -> Value {
    members["name"] = "test".into();
    members["program"] = program;
    members["command"] = command;
    json!({ "purser": members })
}

pub(crate) fn boot() -> Boot {
    Boot {
        env: vec!["PATH=/usr/bin:/bin".into()],
        user_is_mapped_to_root: !rustix::process::geteuid().is_root(),
        ..Boot::default()
    }
}

pub(crate) fn boot_as(uid: u32) -> Boot {
    Boot { user: User { uid, gid: uid + 1, groups: Vec::new() }, ..boot() }
}

#[track_caller]
pub(crate) fn wait_until(what: &str, holds: impl Fn() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

fn value(body: &[u8]) -> Value {
    if body.is_empty() { Value::Null } else { serde_json::from_slice(body).unwrap() }
}

impl Container {
    pub(crate) fn start(kind: Kind, boot: Boot) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let shared = folder.path().join("shared");
        fs::create_dir(&shared).unwrap();
        fs::set_permissions(shared, fs::Permissions::from_mode(0o777)).unwrap();
        let (link, theirs) = UnixStream::pair().unwrap();
        link.set_read_timeout(Some(PATIENCE)).unwrap();
        let unshare = Command::new("unshare")
            .args(boot.user_is_mapped_to_root.then_some("--map-root-user"))
            .args(["--pid", "--mount", "--net", "--kill-child", "sh"])
            .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/conformance/proxy/enter.sh"))
            .arg(folder.path())
            .arg(env!("CARGO_BIN_EXE_purser-proxy"))
            .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/programs"))
            .env("PATH", "/usr/bin:/usr/sbin:/bin:/sbin")
            .env(BOOT_VARIABLE, serde_json::to_string(&boot).unwrap())
            .stdin(OwnedFd::from(theirs))
            .spawn()
            .unwrap();
        let (output, unread) = (Vec::new(), Vec::new());
        Self { kind, link, unshare, folder, last_channel: 0, output_channel: None, output, unread }
    }

    /// A container whose image's own command is the native program of its kind.
    pub(crate) fn native(kind: Kind) -> Self {
        let cmd = serde_json::from_value(python(&format!("native_{kind}"))).unwrap();
        Self::start(kind, Boot { cmd, ..boot() })
    }

    pub(crate) fn stdio(boot: Boot, members: Value) -> Self {
        Self::start(Kind::Tool, boot).begun(entry("stdio".into(), python("stdio_server"), members))
    }

    pub(crate) fn begin(&mut self, arguments: Value) -> Seen {
        self.request_begin(SCOPE, arguments);
        self.next()
    }

    pub(crate) fn request_begin(&mut self, scope: u32, arguments: Value) {
        let request = json!({ "arguments": arguments, "template": "t1" });
        let payload = tagged_json(u8::from(self.kind == Kind::Tool), &request);
        self.send(Frame::new(FrameType::Request, scope, 0, payload));
    }

    pub(crate) fn begun(mut self, arguments: Value) -> Self {
        let seen = self.begin(arguments);
        assert!(matches!(seen, Begun(_)), "{seen:?}");
        self
    }

    pub(crate) fn send(&mut self, frame: Frame) {
        let frame = frame.encode();
        self.link.write_all(&[&(frame.len() as u32).to_be_bytes()[..], &frame].concat()).unwrap();
    }

    pub(crate) fn receive(&mut self) -> Option<Frame> {
        let mut length = [0; 4];
        match self.link.read_exact(&mut length) {
            Ok(()) => {}
            Err(error) if error.kind() != ErrorKind::WouldBlock => return None,
            Err(_) => panic!("the proxy is silent; output: {:?}", self.output),
        }
        let mut frame = vec![0; u32::from_be_bytes(length) as usize];
        self.link.read_exact(&mut frame).unwrap();
        Some(Frame::decode(frame.into()).unwrap())
    }

    /// `None` for a frame of the output channel.
    fn see(&mut self) -> Option<Seen> {
        let Some(Frame { frame_type, channel, payload, .. }) = self.receive() else {
            return Some(Closed);
        };
        let is_output = self.output_channel == Some(channel);
        Some(match frame_type {
            FrameType::Response => match BeginResponse::decode(self.kind, &payload).unwrap() {
                BeginResponse::Begun(body) => Begun(value(&body)),
                BeginResponse::Error(body) => Error(value(&body)),
                BeginResponse::Chunk(body) => Chunk(value(&body)),
                BeginResponse::Active => Active,
                BeginResponse::Inactive(body) => Inactive(value(&body)),
            },
            FrameType::ResponseFinish => Finish,
            FrameType::ChannelResponse if is_output => {
                self.output.push(String::from_utf8(payload[1..].into()).unwrap());
                return None;
            }
            FrameType::ChannelResponseFinish if is_output => return None,
            FrameType::ChannelResponse => Reply(channel, payload[0], value(&payload[1..])),
            FrameType::ChannelResponseFinish => Done(channel),
            // Checkpoints are never finished here, so each is cancelled by the next.
            _ if payload[0] == CANCEL => return None,
            _ => match Tags::begin_proxy(self.kind).split(&payload).unwrap() {
                (Channel::Checkpoint, body) => Checkpoint(value(&body)),
                (what, body) => Opened(channel, what, value(&body)),
            },
        })
    }

    pub(crate) fn next(&mut self) -> Seen {
        while self.unread.is_empty() {
            let seen = self.see();
            self.unread.extend(seen);
        }
        self.unread.remove(0)
    }

    #[track_caller]
    pub(crate) fn expect(&mut self, frames: impl IntoIterator<Item = Seen>) {
        for frame in frames {
            assert_eq!(self.next(), frame, "output: {:?}", self.output);
        }
    }

    /// Checks that the proxy has had nothing to say, by asking it something else.
    #[track_caller]
    pub(crate) fn expect_nothing(&mut self) {
        let info = self.open(Channel::Info, Value::Null);
        self.answer(info);
    }

    /// The channel's one answer and its finish, which must come next.
    #[track_caller]
    pub(crate) fn answer(&mut self, channel: u32) -> (u8, Value) {
        match (self.next(), self.next()) {
            (Reply(a, byte, body), Done(b)) if a == channel && b == channel => (byte, body),
            other => panic!("{other:?} is not the answer on {channel}; output: {:?}", self.output),
        }
    }

    #[track_caller]
    pub(crate) fn text(&mut self, call: u32) -> String {
        let (byte, result) = self.answer(call);
        assert_eq!(byte, 0, "{result}");
        result["content"][0]["text"].as_str().unwrap().into()
    }

    #[track_caller]
    pub(crate) fn error(&mut self) -> String {
        let Error(error) = self.next() else { panic!("no error") };
        self.expect([Finish]);
        error.to_string()
    }

    pub(crate) fn open_raw(&mut self, request: Bytes) -> u32 {
        self.last_channel += 1;
        self.send(Frame::new(FrameType::ChannelRequest, SCOPE, self.last_channel, request));
        self.last_channel
    }

    pub(crate) fn open(&mut self, channel: Channel, body: Value) -> u32 {
        self.open_raw(Tags::begin_provider(self.kind).request(channel, &json(&body)))
    }

    pub(crate) fn cancel(&mut self, channel: u32) {
        let signal = self.open_raw([&[128][..], &channel.to_be_bytes()].concat().into());
        self.expect([Done(signal), Done(channel)]);
    }

    #[track_caller]
    pub(crate) fn feed(&mut self, values: Value) {
        let feed = self.open(Channel::Secrets, values);
        assert_eq!(self.answer(feed), (0, Value::Null));
    }

    pub(crate) fn call(&mut self, tool: &str, arguments: Value) -> u32 {
        self.open(CALL, json!({ "name": tool, "arguments": arguments }))
    }

    /// A call that is a whole activity: its text, and what Inactive carried. Checkpoints are skipped.
    #[track_caller]
    pub(crate) fn activity(&mut self, tool: &str, arguments: Value) -> (String, Value) {
        let call = self.call(tool, arguments);
        self.expect([Active]);
        self.skip_checkpoints();
        let text = self.text(call);
        self.skip_checkpoints();
        let Inactive(values) = self.next() else { panic!("no Inactive") };
        (text, values)
    }

    pub(crate) fn skip_checkpoints(&mut self) {
        let other = std::iter::repeat_with(|| self.next()).find(|s| !matches!(s, Checkpoint(_)));
        self.unread.splice(..0, other);
    }

    #[track_caller]
    pub(crate) fn sh(&mut self, command: &str) -> String {
        self.activity("sh", json!({ "command": command })).0
    }

    pub(crate) fn await_output(&mut self, part: &str) {
        if self.output_channel.is_none() {
            self.output_channel = Some(self.open(Channel::Output, Value::Null));
        }
        let mut checked = 0;
        while !self.output[checked..].iter().any(|line| line.contains(part)) {
            checked = self.output.len();
            let seen = self.see();
            assert_ne!(seen, Some(Closed), "no {part:?} in {:?}", self.output);
            self.unread.extend(seen);
        }
    }

    /// The path here of the container's `/shared/NAME`.
    pub(crate) fn shared(&self, name: &str) -> PathBuf {
        self.folder.path().join("shared").join(name)
    }

    pub(crate) fn touch(&self, name: &str) {
        fs::write(self.shared(name), "").unwrap();
    }

    #[track_caller]
    pub(crate) fn await_file(&self, name: &str) {
        wait_until(name, || self.shared(name).exists());
    }

    /// Whether the proxy has no timer set: it is in `epoll_wait`, whose fourth argument is then -1.
    pub(crate) fn waits_without_limit(&self) -> bool {
        let call = fs::read_to_string(format!("/proc/{}/syscall", self.processes()[0])).unwrap();
        call.split(' ').nth(4).is_some_and(|timeout| timeout.ends_with("ffffffff"))
    }

    /// The host's ids of the container's processes, the proxy's first.
    pub(crate) fn processes(&self) -> Vec<u32> {
        let mut found = vec![self.unshare.id()];
        let mut visited = 0;
        while let Some(pid) = found.get(visited) {
            for thread in fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten()
            {
                let children = fs::read_to_string(thread.path().join("children"));
                found.extend(children.unwrap_or_default().split(' ').flat_map(str::parse::<u32>));
            }
            visited += 1;
        }
        found.split_off(1)
    }

    /// The state of each process but the proxy, as its letter in `ps`.
    pub(crate) fn states(&self) -> String {
        let stat = |pid| fs::read_to_string(format!("/proc/{pid}/stat")).ok();
        let state = |stat: String| stat.rsplit_once(") ")?.1.chars().next();
        self.processes().into_iter().skip(1).filter_map(stat).filter_map(state).collect()
    }

    pub(crate) fn close(&self) {
        self.link.shutdown(std::net::Shutdown::Both).ok();
    }

    pub(crate) fn status(&mut self) -> i32 {
        self.expect([Closed]);
        self.unshare.wait().unwrap().code().unwrap()
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        self.unshare.kill().ok();
        self.unshare.wait().ok();
    }
}
