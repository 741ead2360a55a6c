//! `purser import`.

use std::collections::BTreeMap;
use std::env;
use std::fmt::Display;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use clap::ValueEnum;
use indexmap::IndexSet;
use purser_daemon::api::Control;
use purser_daemon::api::methods::{VaultGet, VaultList};
use purser_daemon::config::{AgentName, VaultKey};
use purser_wire::payload::secret::Secret;
use serde_json::Value;

use super::config_file::ConfigFile;
use super::report::{Row, Status};
use super::{UsageError, output};
use crate::clients::{self, Client, Served};
use crate::config::{self, Search};
use crate::import::{self, Host, Merge, Outcome, Server, Unfit};
use crate::logging::printable;
use crate::rewrite::TextFile;

const DEFAULT_AGENT: &str = "editor";

#[derive(clap::Args)]
pub(super) struct Args {
    /// A client's file, or claude-code, claude-desktop, codex, cursor, gemini, opencode, vscode,
    /// windsurf or zed for its usual one. With none, show what each would add, and change nothing
    file: Option<PathBuf>,
    /// The agent that gets the tools [default: editor, or for a project's file an agent of that project]
    #[arg(long)]
    agent: Option<AgentName>,
    /// Print what became of each server as JSON
    #[arg(long)]
    json: bool,
}

pub(super) async fn run(Args { file, agent, json }: Args, config: Option<&Path>) -> Result<()> {
    let Some(file) = file else { return preview(agent.as_ref(), config, json) };
    let client = Client::from_str(&file.to_string_lossy(), true).ok().filter(|_| !file.is_file());
    let source = client.map_or(Ok(file), Client::file)?;
    let mut servers = read(&source)?;
    let agent = agent_for(&source, agent.as_ref())?;

    let file = ConfigFile::open_or_new(config)?;
    let merged = file.merge(|merge| {
        Ok((add(merge, &agent, &mut servers, Vault::Read)?, !merge.deposits.is_empty()))
    });
    let (Added { report, rows, carried, agents }, has_stored) = merged.await?;

    if json { output::json(&rows) } else { output::untrusted(&report) }?;
    if carried == 0 {
        bail!("no server of {} was carried over", source.display());
    }
    if has_stored {
        output::note(format_args!(
            "note: {} still holds its secrets. A login that rotates works in only one place: once it is used here, that copy stops working",
            source.display()
        ));
    }
    if client.is_some() {
        note_project_files()?;
    }
    if json {
        return Ok(());
    }
    let flag = if config.is_some() { ", with the same `-c`" } else { "" };
    let arguments = match client {
        Some(client) => format!("{} {agent}", name_of(client)),
        None => format!("CLIENT {agent} --file {}", quoted(&source)?),
    };
    output::line(format_args!(
        "\n{carried} of {} servers are tools of {} in {}.\n\
         Of this machine, each reaches only its `project`, its `volumes` and the ports in its `network`. Its home folder starts empty.\n\
         Next: `purser connect {arguments} --replace`{flag}.",
        servers.len(),
        Vec::from_iter(agents).join(", "),
        file.path.display()
    ))
}

/// Names each project's own file that has a server which does not run through Purser.
fn note_project_files() -> Result<()> {
    for (file, _) in client_files().into_iter().filter(|(_, client)| client.is_none()) {
        let content = parse(&file).unwrap_or_default();
        let servers = import::list(&content).unwrap_or_default();
        if servers.iter().any(|server| Served::by(server.entry).is_none()) {
            output::note(format_args!(
                "note: a project has servers of its own, which stay outside; to move them in, run `purser import {}`",
                quoted(&file)?
            ));
        }
    }
    Ok(())
}

/// The agent for the servers of `file`. Unless the user has `named` one, a project's servers get an
/// agent of their own, since a merged entry gives all of an agent's tools to every project.
fn agent_for(file: &Path, named: Option<&AgentName>) -> Result<AgentName> {
    match (named, import::project_of(file)) {
        (Some(agent), _) => Ok(agent.clone()),
        (None, Some(project)) => import::project_agent(DEFAULT_AGENT, &project),
        (None, None) => Ok(DEFAULT_AGENT.parse()?),
    }
}

/// A path as one word of a command for the user to run.
fn quoted(path: &Path) -> Result<String> {
    Ok(printable(&shlex::try_quote(&path.to_string_lossy())?).to_string())
}

/// Shows what importing each client's and each project's file would do, one after the other.
fn preview(named: Option<&AgentName>, config: Option<&Path>, json: bool) -> Result<()> {
    let (path, text) = match config::locate(config, Search::Everywhere) {
        Ok(path) => (path.clone(), TextFile::open(&path)?.text()),
        Err(_) => (config::FILE_NAME.into(), String::new()),
    };
    let mut merge = Merge::new(&path, &text, BTreeMap::new())?;
    let (mut report, mut all_rows) = (String::new(), Vec::new());
    for (file, client) in client_files() {
        let agent = agent_for(&file, named)?;
        let mut arguments = client.map_or_else(|| quoted(&file), |it| Ok(name_of(it)))?;
        if let Some(named) = named {
            arguments += &format!(" --agent {named}");
        }
        let servers = parse(&file).and_then(|content| {
            match import::servers(&content, &Host::around(&file)) {
                Err(Unfit::Empty) => Ok(Vec::new()),
                servers => Ok(servers?),
            }
        });
        report += &match servers {
            Ok(servers) if servers.is_empty() => continue,
            Ok(mut servers) => {
                let Added { report, rows, .. } =
                    add(&mut merge, &agent, &mut servers, Vault::Unread)?;
                let file = file.to_string_lossy();
                all_rows.extend(rows.into_iter().map(|row| row.in_file(&file)));
                let file = printable(&file);
                format!("{file}\n{report}To do this: purser import {arguments}\n\n")
            }
            Err(error) if json => {
                output::note(format_args!("warning: {error:#}"));
                continue;
            }
            Err(error) => format!("{}\n\n", printable(&format!("{error:#}"))),
        };
    }
    if json {
        output::json(&all_rows)?;
    }
    if report.is_empty() {
        bail!("no client or project here lists an MCP server; name a file: `purser import FILE`");
    }
    if json { Ok(()) } else { output::untrusted(&format!("{report}Nothing was changed.\n")) }
}

/// Each client's own file, and then those of the project here and of Claude Code's projects.
pub(super) fn client_files() -> Vec<(PathBuf, Option<Client>)> {
    let own = Client::value_variants().iter().filter_map(|it| Some((it.file().ok()?, Some(*it))));
    let claude = Client::ClaudeCode.file().and_then(|file| parse(&file)).unwrap_or_default();
    let known = claude["projects"].as_object().into_iter().flat_map(|it| it.keys()).map(Path::new);
    let (here, home) =
        (env::current_dir().unwrap_or_default(), env::home_dir().unwrap_or_default());
    let projects = here.ancestors().chain(known).filter(|folder| !home.starts_with(folder));
    let projects: IndexSet<_> = projects.collect();
    let of_projects =
        projects.iter().flat_map(|it| clients::PROJECT_FILES.map(|file| it.join(file)));
    let of_projects = of_projects.filter(|file| clients::project_of(file).is_some());
    own.chain(of_projects.map(|file| (file, None))).filter(|(file, _)| file.is_file()).collect()
}

fn name_of(client: Client) -> String {
    client.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

/// Whether a [`Merge`] knows the vault's values. A preview does not open the vault.
#[derive(PartialEq)]
enum Vault {
    Read,
    Unread,
}

#[derive(Default)]
struct Added {
    report: String,
    rows: Vec<Row>,
    carried: usize,
    /// The agents that have the carried servers.
    agents: IndexSet<String>,
}

/// Gives each server to `agent`, or to the agent of its project.
fn add(
    merge: &mut Merge,
    agent: &AgentName,
    servers: &mut [Server],
    vault: Vault,
) -> Result<Added> {
    let (mut added, mut needs_agent) = (Added::default(), false);
    for group in servers.chunk_by_mut(|a, b| a.project == b.project) {
        let mut owner = agent.clone();
        if let Some(project) = &group[0].project {
            owner = import::project_agent(agent, project)?;
            added.report += &format!("For {}:\n", printable(&project.to_string_lossy()));
        }
        for Server { name, tool, renamed, project, served } in group {
            let row = |status| Row::new(name, project.as_deref(), status);
            if let Some(Served { agent, tool: Some(tool), .. }) = served
                && merge.has(agent, tool)
            {
                added.carried += 1;
                added.agents.insert(agent.clone());
                added.report += &format!("present  {}\n", printable(name));
                added.rows.push(row(Status::Present));
                continue;
            }
            if let Some(renamed) =
                renamed.take_if(|_| tool.as_ref().is_ok_and(|it| merge.has_other(it)))
            {
                *tool = Ok(renamed);
            }
            let outcome = tool.as_mut().map_err(|reason| reason.to_string()).and_then(|tool| {
                let outcome = merge.add(&owner, tool).map_err(|reason| reason.to_string())?;
                if outcome == Outcome::AlreadyThere && vault == Vault::Unread {
                    tool.notes.clear();
                }
                Ok((outcome, tool))
            });
            if outcome.is_ok() {
                added.carried += 1;
                added.agents.insert(owner.to_string());
                needs_agent = true;
            }
            added.rows.push(match &outcome {
                Err(reason) => row(Status::Skipped).because(reason),
                Ok((outcome, tool)) => {
                    let row = row(if *outcome == Outcome::Added {
                        Status::Added
                    } else {
                        Status::Present
                    });
                    if tool.notes.is_empty() { row } else { row.because(tool.notes.join(". ")) }
                }
            });
            added.report += &describe(name, outcome);
        }
    }
    if needs_agent {
        // `connect` needs this agent even if every server belongs to a project.
        merge.agent_table(agent);
    }
    Ok(added)
}

fn read(path: &Path) -> Result<Vec<Server>> {
    let servers = import::servers(&parse(path)?, &Host::around(path));
    Ok(servers.map_err(|error| refused(path, error))?)
}

pub(super) fn parse(path: &Path) -> Result<Value> {
    let file = TextFile::open(path)?;
    if !file.exists() {
        bail!(refused(path, "there is no such file; name your client's list of MCP servers"));
    }
    Ok(clients::parse(path, &file.text()).map_err(|error| refused(path, error))?)
}

fn refused(path: &Path, cause: impl Display) -> UsageError {
    UsageError(format!("{}: {cause}", path.display()))
}

/// The first value of each key in the vault.
pub(super) async fn contents(vault: &Control) -> Result<BTreeMap<VaultKey, Option<Secret>>> {
    let mut contents = BTreeMap::new();
    for listing in vault.all(VaultList {}).await? {
        let Some(first) = listing.slots.first() else { continue };
        let get = VaultGet { key: listing.key.clone(), slot: Some(first.slot), version: None };
        contents.insert(listing.key, Some(vault.one(get).await?));
    }
    Ok(contents)
}

pub(super) fn describe(
    name: &str,
    outcome: Result<(Outcome, &mut import::Tool), String>,
) -> String {
    let name = printable(name);
    let (outcome, tool) = match outcome {
        Ok(carried) => carried,
        Err(reason) => return format!("skipped  {name}: {}\n", printable(&reason)),
    };
    let verb = if outcome == Outcome::Added { "added" } else { "present" };
    let renamed = if name == tool.name { String::new() } else { format!(" as {}", tool.name) };
    let notes = tool.notes.iter().map(|note| format!("{:9}- {}\n", "", printable(note)));
    format!("{verb:9}{name}{renamed}\n{}", notes.collect::<String>())
}
