//! The rules of registration that bind the client, in the frames between a daemon and a provider.
//!
//! Tags are spelled out as numbers, so that a mistake in `purser_wire::tags` shows here.

mod agents;
mod tap;
mod tools;

use purser_wire::FrameType::{ChannelRequest, Response};
use serde_json::{Value, json};

use self::tap::Sender::Server;
use self::tap::{Scope, Seen, Tap};
use crate::harness::{Purser, Registry, token};

const AGENTS_RUN: u8 = 0;
const TOOLS_RUN: u8 = 1;
const FUSE_SERVE: u8 = 2;
const AGENT_REGISTRATION: u8 = 3;
const TOOL_REGISTRATION: u8 = 15;
const STOP: u8 = 0;

const VAULT: [(&str, &str); 3] = [("api", "fixed-value"), ("login", "token-0"), ("own", "own-0")];

/// What lets an agent and its tools take `API` and `LOGIN`.
const BINDINGS: &str = "secrets.API = {}
    secrets.LOGIN.mode = 'rotating'
    bind = { API = 'api', LOGIN = 'login' }";

/// The daemon comes first, since it must stop first.
struct Rig {
    daemon: Purser,
    tap: Tap,
    _provider: Purser,
    registry: Registry,
    image: Value,
    table: String,
}

impl Rig {
    fn start() -> Self {
        let registry = Registry::start();
        let image = registry.push("toolbox");
        let mut provider =
            Purser::provider("listen = '127.0.0.1:0'\ntls = false\nallow_private_network = true");
        let tap = Tap::before(&provider.provide());
        let table = provider.table(&tap.url);
        let token = token("one");
        let daemon = Purser::start(&table, &[&VAULT[..], &[("far", token.as_str())]].concat());
        Self { daemon, tap, _provider: provider, registry, image, table }
    }

    fn template(&self, members: Value) -> Value {
        let mut template = json!({
            "type": "transient",
            "image": self.image,
            "memory": 200 << 20,
            "disk": 16 << 20,
            "arguments": {},
        });
        template.as_object_mut().unwrap().extend(members.as_object().unwrap().clone());
        template
    }

    /// The keys of a native agent whose program answers its registration with `declared`.
    fn program(&self, declared: Value) -> String {
        format!(
            "provider = 'far'
            image = '{}/toolbox'
            program = 'native'
            command = ['python3', '-S', '/programs/native_agent.py']
            start_timeout = '2m'
            arguments = {}",
            self.registry.address,
            toml::Value::try_from(declared).unwrap()
        )
    }

    fn configure(&self, entries: &str) {
        self.daemon
            .reload(&format!("[supervisor]\nservice_idle = '100ms'\n{}{entries}", self.table));
    }

    /// Starts the agent `coder`. Returns its latest run.
    #[track_caller]
    fn run(&self, declared: Value, keys: &str) -> Scope {
        self.configure(&format!("[agents.coder]\n{}\n{keys}", self.program(declared)));
        self.daemon.send("coder", "hello").ok();
        self.tap.scopes(AGENTS_RUN).pop().unwrap()
    }

    /// Has `coder` call a tool of the container that `run` started.
    #[track_caller]
    fn ask(&self, run: &Scope, tool: &str, arguments: Value) -> String {
        let template = run.request.json()["template"].as_str().unwrap().to_owned();
        self.daemon.send("coder", &format!("ask {template}_{tool} {arguments}")).ok()
    }

    fn holders(&self) -> String {
        self.daemon.run(&["vault", "ls"]).ok()
    }
}

/// The one response that the client gave to a run's registration.
#[track_caller]
fn answer(run: &Scope, registration: u8) -> Seen {
    let mut answers = run.answers(&run.first(Server, ChannelRequest, registration));
    assert_eq!(answers.len(), 1);
    answers.remove(0)
}

#[track_caller]
fn id(run: &Scope) -> Seen {
    run.first(Server, Response, 0)
}
