//! The image's program. A native program implements the HTTP contract itself. For a stock program,
//! the adapter in [`stock`] implements it.

mod agent;
mod entry_files;
mod native;
mod stock;
mod tool;

use std::rc::Rc;
use std::time::Duration;

use futures_util::future::LocalBoxFuture;
use purser_mcp::Server;
use purser_mcp::raw::Object;
use purser_wire::payload::adapter::{self, Entry, RESERVED_MEMBER};
use purser_wire::payload::begin::{BeginRequest, Begun};
use purser_wire::payload::boot::Boot;
use purser_wire::payload::egress::REDIRECT_PORT;
use purser_wire::payload::secret::{Declaration, Mode, Values};
use purser_wire::payload::{ContainerPath, Failure, Kind};
use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};

pub(crate) use self::agent::{Agent, Chunks};
use crate::egress::Egress;
use crate::files::Files;
use crate::loopback::{self, Loopback, postgres};
use crate::output::Output;
use crate::process::{ExitWatch, Init, Launch, Owner};
use crate::trust::Trust;

/// A program that has accepted its arguments.
pub(crate) struct Program {
    pub(crate) is_stock: bool,
    pub(crate) declaration: Declaration,
    pub(crate) holder: Rc<dyn Holder>,
    pub(crate) role: Role,
    /// Set when the program has exited. Every other process is then killed.
    pub(crate) exit_watch: ExitWatch,
    pub(crate) init: Rc<Init>,
    pub(crate) output: Rc<Output>,
    /// How it is started. An operator's command is started in the same way.
    pub(crate) launch: Launch,
}

pub(crate) enum Role {
    Tool(Rc<dyn Server>),
    Agent(Agent),
}

/// How a program's secrets are given to it and taken back. Only one of these futures runs at a
/// time. Their errors quote nothing that the program said, since that may hold a value.
pub(crate) trait Holder {
    /// Hands over a value for each declared name.
    fn feed(self: Rc<Self>, values: Values) -> LocalBoxFuture<'static, Result<(), Failure>>;

    /// Takes back every rotating value.
    fn collect(self: Rc<Self>) -> LocalBoxFuture<'static, Result<Values, Failure>>;

    /// Takes back as many rotating values as possible before a stop.
    fn last_values(self: Rc<Self>) -> LocalBoxFuture<'static, Values>;

    /// The secrets that a stock program has in its environment.
    fn variables(&self) -> Vec<(String, String)> {
        Vec::new()
    }

    /// The rotating values that can be read without asking the program.
    fn readable(&self) -> Values {
        Values::new()
    }

    /// The current text of the login copy for the secret `name`, which the program may have changed.
    fn read_copy(&self, _name: &[u8]) -> Option<String> {
        None
    }

    /// Writes the files beside a login that are only in memory to their volume. Call it after ending
    /// the program. A collect and a sleep do this themselves.
    fn save_files(self: Rc<Self>) -> LocalBoxFuture<'static, ()> {
        Box::pin(std::future::ready(()))
    }

    /// Stops a stock program's processes until [`thaw`](Self::thaw).
    fn freeze(self: Rc<Self>) -> LocalBoxFuture<'static, ()> {
        Box::pin(std::future::ready(()))
    }

    fn thaw(&self) {}

    /// Ends the processes, if the next work can start them again. Says whether it did.
    fn sleep(self: Rc<Self>) -> LocalBoxFuture<'static, bool> {
        Box::pin(std::future::ready(false))
    }

    /// The rotating values that are known to have changed since they were fed or last returned.
    fn rotated(&self) -> Values {
        Values::new()
    }

    /// Resolves when [`rotated`](Self::rotated) may have a new value. Unlike the other futures,
    /// this one may run at any time.
    fn written(self: Rc<Self>) -> LocalBoxFuture<'static, ()> {
        Box::pin(std::future::pending())
    }

    /// Whether a file was written since the last call. [`written`](Self::written) then does not
    /// resolve for that write.
    fn take_written(&self) -> bool {
        false
    }
}

impl Program {
    /// On an error, the caller must refuse the begin and kill any processes that are left.
    pub(crate) async fn start(
        init: Rc<Init>,
        boot: &Boot,
        loopback: &Loopback,
        egress: Option<&Rc<Egress>>,
        files: &Files,
        kind: Kind,
        mut request: BeginRequest,
    ) -> Result<(Self, Begun), Failure> {
        let entry = read_entry(&request.arguments)?;
        entry.iter().try_for_each(|entry| entry_files::write_all(&entry.files, Owner::of(boot)))?;
        let mut launch = Launch::prepare(init, Rc::default(), boot, entry.as_ref())
            .map_err(|error| Failure::new("program", error))?;
        launch.trust = Rc::new(Trust::new(request.trust.take()));
        if kind == Kind::Agent {
            launch.env.insert("PURSER_MCP_URL".into(), loopback::MCP_URL.into());
        }
        // If a stock tool listens on one of the proxy's ports, it gets the port. Many images serve
        // on 80.
        let own_port = match entry.as_ref().map(|entry| &entry.program) {
            Some(adapter::Program::Http { port, .. }) => Some(*port),
            _ => None,
        };
        let is_native =
            entry.as_ref().is_none_or(|it| matches!(it.program, adapter::Program::Native { .. }));
        loopback.program_port.set(own_port.or(is_native.then(|| native::port(&launch))));
        let taken =
            |port, error| Failure::new("proxy", format!("cannot listen on port {port}: {error}"));
        if own_port != Some(loopback::PORT) {
            loopback.open(kind).await.map_err(|error| taken(loopback::PORT, error))?;
        }
        // A native program may open connections before it says which secrets it takes.
        let mut secrets = entry.iter().flat_map(|entry| &entry.secrets);
        let may_rotate = is_native || secrets.any(|(_, spec)| spec.mode == Mode::Rotating);
        let network = async {
            let Some(egress) = egress else { return Ok(()) };
            egress.open(may_rotate).await.map_err(|error| taken(REDIRECT_PORT, error))
        };
        let database = async {
            if own_port == Some(postgres::PORT) {
                return Ok(());
            }
            if !is_native {
                postgres::set_database_url(&mut launch.env);
            }
            let lend = async { egress?.lend(postgres::PORT).await };
            let opened = loopback.postgres.open(&loopback.halves, lend).await;
            opened.map_err(|error| taken(postgres::PORT, error))
        };
        tokio::try_join!(network, database)?;
        match entry {
            None => native::start(launch, kind, request, None).await,
            Some(Entry {
                program: adapter::Program::Native { arguments },
                start_timeout_ms,
                ..
            }) => {
                request.arguments = raw(&arguments);
                let start_timeout = start_timeout_ms.map(Duration::from_millis);
                native::start(launch, kind, request, start_timeout).await
            }
            Some(entry) => stock::start(launch, files, kind, entry),
        }
    }
}

/// Where the adapter puts secrets, for a begin with these arguments.
pub(crate) fn secret_files(arguments: &RawValue) -> Vec<ContainerPath> {
    let specs = read_entry(arguments).into_iter().flatten().flat_map(|entry| entry.secrets);
    specs.filter_map(|(_, spec)| spec.file.filter(|_| !spec.is_copy)).collect()
}

fn read_entry(arguments: &RawValue) -> Result<Option<Entry>, Failure> {
    let arguments = Object::parse(arguments.get().as_bytes()).unwrap_or_default();
    let entry = arguments.raw(RESERVED_MEMBER).map(|entry| serde_json::from_str(entry.get()));
    entry.transpose().map_err(|error| {
        Failure::new("program", format!("the argument {RESERVED_MEMBER:?} is reserved: {error}"))
    })
}

fn raw(value: &impl Serialize) -> Box<RawValue> {
    to_raw_value(value).expect("payload types serialize")
}

/// An error about a secret, which names it and holds nothing of its value.
fn secret_failure(name: &str, problem: impl std::fmt::Display) -> Failure {
    Failure::new("secrets", format!("secret {name:?} {problem}"))
}

/// The declared secrets' values, and no others.
pub(crate) fn declared(declaration: &Declaration, mut values: Values) -> Result<Values, Failure> {
    let take = |name: &String| {
        values.swap_remove_entry(name).ok_or_else(|| secret_failure(name, "is not in the feed"))
    };
    declaration.keys().map(take).collect()
}
