//! A program that implements the HTTP contract itself.

mod agent;
mod http;
mod secrets;

use std::io::ErrorKind;
use std::net::Ipv4Addr;
use std::num::NonZeroU16;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use hyper::Response;
use purser_mcp::client::Client;
use purser_mcp::raw::Object;
use purser_wire::payload::begin::{BeginRequest, Begun};
use purser_wire::payload::secret::Declaration;
use purser_wire::payload::{Failure, Kind, json};
use serde::de::IgnoredAny;
use tokio::time::{sleep, timeout};

pub(crate) use self::agent::Agent;
use self::http::Port;
use self::secrets::Secrets;
use super::tool::Tool;
use super::{Program, Role};
use crate::output::Mark;
use crate::process::{ExitWatch, Launch, REAP_DELAY};

const DEFAULT_PORT: u16 = 8080;

/// Starts the program and registers it.
pub(super) async fn start(
    launch: Launch,
    kind: Kind,
    request: BeginRequest,
    start_timeout: Option<Duration>,
) -> Result<(Program, Begun), Failure> {
    let number = port(&launch);
    if number == crate::loopback::PORT {
        return Err(Failure::new("program", "port 80 is the proxy's; set `env.PORT` to another"));
    }
    let port = Rc::new(Port::new((Ipv4Addr::LOCALHOST, number).into()));
    let process = launch.start(&[]).map_err(|error| Failure::new("program", error))?;
    let Launch { init, output, .. } = launch.clone();

    let start_timeout = start_timeout.unwrap_or(Duration::MAX);
    let answer = timeout(start_timeout, register(&port, &process, json(&request))).await;
    let answer = answer.unwrap_or_else(|_| {
        Err(format!(
            "the program did not answer /register on port {number} within {start_timeout:?}; \
             check `env.PORT`, or `program` if it is not a native one, or raise `start_timeout`"
        ))
    });
    let (begun, declaration) = match answer {
        Ok(answer) if !answer.status().is_success() => return Err(http::refusal(&answer)),
        Ok(answer) => read_registration(kind, answer.body())
            .map_err(|problem| format!("the program's answer to /register {problem}")),
        Err(cause) => Err(cause),
    }
    .map_err(|cause| output.failure(cause, Mark::default()))?;

    let client = (kind == Kind::Tool).then(|| Client::http(port.address, "/mcp"));
    let role = match client.clone() {
        Some(client) => {
            Role::Tool(Rc::new(Tool { client, process: process.clone(), output: output.clone() }))
        }
        None => {
            Role::Agent(super::Agent::Native(Rc::new(Agent::new(port.clone(), output.clone()))))
        }
    };
    let exit_watch = ExitWatch::default();
    let program = Program {
        is_stock: false,
        launch,
        holder: Rc::new(Secrets::new(port, output.clone(), &declaration)),
        declaration,
        role,
        exit_watch: exit_watch.clone(),
        init: init.clone(),
        output,
    };
    actix::spawn(async move {
        let exit = process.ended().await;
        client.iter().for_each(Client::close);
        exit_watch.end(exit);
        init.kill_all().await;
    });
    Ok((program, begun))
}

/// Where the program serves the HTTP contract.
pub(super) fn port(launch: &Launch) -> u16 {
    let number = launch.env.get("PORT").and_then(|port| port.parse::<NonZeroU16>().ok());
    number.map_or(DEFAULT_PORT, NonZeroU16::get)
}

/// Posts `/register`, and retries until the program listens or exits.
async fn register(
    port: &Port,
    process: &ExitWatch,
    body: Bytes,
) -> Result<Response<Bytes>, String> {
    let call = async {
        let mut pause = Duration::from_millis(1);
        loop {
            match port.call("/register", body.clone()).await {
                Ok(answer) => return Ok(answer),
                Err(error) if error.kind() == ErrorKind::ConnectionRefused => sleep(pause).await,
                Err(error) => {
                    sleep(REAP_DELAY).await;
                    return Err(format!("the program did not answer /register in HTTP: {error}"));
                }
            }
            pause = Duration::from_millis(25).min(pause + pause / 4);
        }
    };
    tokio::select! {
        biased;
        answer = call => answer,
        exit = process.ended() => Err(format!(
            "the program {exit} before it answered /register; see its output, \
             and check `program` if it is not a native one"
        )),
    }
}

/// Keeps the declarations exactly as the program wrote them, and omits empty ones.
fn read_registration(kind: Kind, answer: &[u8]) -> Result<(Begun, Declaration), &'static str> {
    let answer = Object::parse(answer).ok_or("is not a JSON object")?;
    let member = |name| answer.raw(name).filter(|raw| raw.get() != "null");
    let mut begun = Begun::default();
    let mut declaration = Declaration::new();
    if let Some(secrets) = member("secrets") {
        declaration = serde_json::from_str(secrets.get())
            .map_err(|_| "has `secrets` that do not map names to \"fixed\" or \"rotating\"")?;
        begun.secrets = (!declaration.is_empty()).then(|| secrets.to_owned());
    }
    if let Some(dependencies) = member("dependencies").filter(|_| kind == Kind::Agent) {
        let list: Vec<IgnoredAny> = serde_json::from_str(dependencies.get())
            .map_err(|_| "has `dependencies` that are not a list")?;
        begun.dependencies = (!list.is_empty()).then(|| dependencies.to_owned());
    }
    Ok((begun, declaration))
}
