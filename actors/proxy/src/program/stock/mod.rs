//! The adapter, which implements the program's contract for an unmodified MCP server or command.

mod command;
mod copy;
mod files;
mod secrets;
mod server;

use std::net::Ipv4Addr;
use std::rc::Rc;

use purser_wire::payload::adapter::{self, Entry};
use purser_wire::payload::begin::Begun;
use purser_wire::payload::secret::Declaration;
use purser_wire::payload::{Failure, Kind};

pub(crate) use self::command::Command;
pub(super) use self::command::Prompt;
use self::secrets::Secrets;
use self::server::{StockServer, Transport};
use super::{Agent, Program, Role, raw};
use crate::files::Files;
use crate::process::{ExitWatch, Launch};

/// Prepares the program. Its process starts only when work arrives and the secrets are in place.
pub(super) fn start(
    launch: Launch,
    files: &Files,
    kind: Kind,
    entry: Entry,
) -> Result<(Program, Begun), Failure> {
    let (init, output, exit_watch) =
        (launch.init.clone(), launch.output.clone(), ExitWatch::default());
    let declaration: Declaration =
        entry.secrets.iter().map(|(name, spec)| (name.clone(), spec.mode)).collect();
    let secrets = Secrets::new(&launch, files, &entry.secrets)?;

    let copy = launch.clone();
    let role = match (kind, entry.program) {
        (Kind::Agent, adapter::Program::Command) => {
            Role::Agent(Agent::Stock(Rc::new(Command { launch, secrets: secrets.clone() })))
        }
        (Kind::Tool, adapter::Program::Stdio) => Role::Tool(StockServer::create(
            launch,
            Transport::Stdio,
            entry.root,
            secrets.clone(),
            exit_watch.clone(),
        )),
        (Kind::Tool, adapter::Program::Http { port, path }) => {
            let transport = Transport::Http((Ipv4Addr::LOCALHOST, port).into(), path);
            Role::Tool(StockServer::create(
                launch,
                transport,
                entry.root,
                secrets.clone(),
                exit_watch.clone(),
            ))
        }
        _ => {
            return Err(Failure::new(
                "program",
                format!("no {kind} can be this kind of `program`"),
            ));
        }
    };
    let begun = Begun {
        dependencies: (kind == Kind::Agent && !entry.dependencies.is_empty())
            .then(|| raw(&entry.dependencies)),
        secrets: (!declaration.is_empty()).then(|| raw(&declaration)),
    };
    Ok((
        Program {
            is_stock: true,
            declaration,
            holder: secrets,
            role,
            exit_watch,
            init,
            output,
            launch: copy,
        },
        begun,
    ))
}
