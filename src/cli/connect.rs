//! `purser connect`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures_util::future::join_all;
use purser_daemon::api::Control;
use purser_daemon::config::AgentConfig;
use serde_json::Value;

use super::client_file::{ClientFile, with_entries};
use super::report::{self, Row, Status};
use super::{UsageError, login, output, trial};
use crate::clients::{self, Client, Served};
use crate::config::{self, Loaded, Search};
use crate::import::{self, Host, Imported, Listed};
use crate::rewrite::TextFile;

#[derive(clap::Args)]
pub(super) struct Args {
    client: Client,
    /// The agent whose tools it gets
    agent: String,
    /// Change this file, such as a project's, and not the user's
    #[arg(long)]
    file: Option<PathBuf>,
    /// What the client calls the merged entry
    #[arg(long, default_value = "purser")]
    name: String,
    /// Add no merged entry. Try each imported server's tool, and make the server's own entry run it
    #[arg(long)]
    replace: bool,
    /// Print what became of each server as JSON
    #[arg(long)]
    json: bool,
}

pub(super) async fn run(args: Args, config: Option<&Path>) -> Result<()> {
    let Args { client, agent, file, name, replace, json } = args;
    let loaded = config::load(&config::locate(config, Search::Everywhere)?)?;
    let path = file.map_or_else(|| client.file(), Ok)?;
    let mut file = ClientFile::open(client, &path)?;
    let content = file.document.content.clone();
    let servers = import::list(&content)?;
    let agent = agent_of_project(&loaded, &agent, &path, &servers).unwrap_or(agent);
    if !loaded.daemon.agents.contains_key(agent.as_str()) {
        bail!(unknown(&agent, &loaded));
    }
    let agents = Agents { loaded: &loaded, main: &agent };
    let rows = if replace {
        let trials = try_tools(&agents, &content, &servers, &path).await?;
        // A trial can take minutes, and a running client writes its file often, so read it again.
        file = ClientFile::open(client, &path)?;
        replace_entries(&mut file, &agents, &servers, trials)?
    } else {
        add_merged_entries(&mut file, &agents, &servers, &name)?
    };

    let is_connected = rows.iter().any(|row| row.status != Status::Kept);
    if let Some((key, limit)) = client.file_limit()
        && is_connected
        && file.document.get(&[key]).is_none()
    {
        file.set(&[key], Some(&limit))?;
    }
    let shown = path.display();
    let summary = match file.save()? {
        Some(backup) => format!(
            "Connected {shown} to {agent}. Restart the client.{backup}\n\
             `purser disconnect` undoes this, and needs any `.before-purser` copies."
        ),
        None if is_connected => format!("{shown} is already connected to {agent}."),
        None => format!("{shown} was not changed."),
    };
    report::print(&rows, &summary, json)?;
    ensure!(
        is_connected,
        "no entry was replaced; without `--replace`, the client gets one entry with all the agent's tools"
    );
    Ok(())
}

/// The agent that `import` made in place of `named`, if it has imported this project's `file`.
fn agent_of_project(
    loaded: &Loaded,
    named: &str,
    file: &Path,
    servers: &[Listed],
) -> Option<String> {
    let project = import::project_of(file)?;
    let own = import::project_agent(named, &project).ok()?;
    let tools = &loaded.daemon.agents.get(&own)?.tools;
    let mut tests = servers.iter().map(|it| it.may_have_been(Some(&project)));
    tests.any(|may_have_been| tools.iter().any(|tool| may_have_been(tool))).then(|| own.to_string())
}

/// The agent that the user named, and those that `import` made for Claude Code's projects.
struct Agents<'a> {
    loaded: &'a Loaded,
    main: &'a str,
}

impl Agents<'_> {
    /// The agent for the servers of `project`, or for the user-wide ones.
    fn of(&self, project: Option<&Path>) -> Option<(&str, &AgentConfig)> {
        let own = project.map(|it| import::project_agent(self.main, it)).transpose().ok()?;
        let (name, agent) =
            self.loaded.daemon.agents.get_key_value(own.as_deref().unwrap_or(self.main))?;
        Some((name, agent))
    }

    /// What `server` serves, if it runs `purser mcp` with this config and its project's agent.
    fn served_by(&self, server: &Listed) -> Option<Served> {
        let served = Served::by(server.entry)?;
        let is_ours = served.config.as_deref().map(Path::new) == Some(&self.loaded.path)
            && served.agent == self.of(server.project)?.0;
        is_ours.then_some(served)
    }
}

fn add_merged_entries(
    file: &mut ClientFile,
    agents: &Agents,
    servers: &[Listed],
    name: &str,
) -> Result<Vec<Row>> {
    let list = file.client.list_key();
    let projects = file.document.content["projects"].as_object().into_iter().flatten();
    let projects: Vec<_> = projects.map(|(folder, _)| folder.clone()).collect();
    let in_project = format!("{name}-project");
    let of_projects = projects.iter().map(|folder| {
        (Some(Path::new(folder)), &*in_project, vec!["projects", folder, list, &in_project])
    });
    let mut rows = Vec::new();
    for (project, name, place) in [(None, name, vec![list, name])].into_iter().chain(of_projects) {
        let Some((agent, config)) = agents.of(project) else { continue };
        let served = Served::new(&agents.loaded.path, agent, None)?;
        let is_present = file.document.get(&place).and_then(Served::by).as_ref() == Some(&served);
        file.connect(&place, &served)?;
        rows.push(Row::new(
            name,
            project,
            if is_present { Status::Present } else { Status::Added },
        ));
        let doubles = servers.iter().filter(|server| {
            (server.project == project && server.place != place)
                && config.tools.iter().any(|tool| **tool == server.tool)
                && Served::by(server.entry).is_none()
        });
        rows.extend(doubles.map(|server| {
            Row::new(server.name, project, Status::Kept)
                .because("it also runs outside any container; `--replace` changes that")
        }));
    }
    file.allow(name);
    Ok(rows)
}

/// The result of trying one of the client's entries: the tool that was imported from it, if any,
/// and either what the entry should run or why it stays unchanged.
struct Trial {
    tool: Option<String>,
    result: Result<Served>,
}

/// Tries each server's tool. This starts the daemon, unless every entry runs Purser already.
async fn try_tools(
    agents: &Agents<'_>,
    content: &Value,
    servers: &[Listed<'_>],
    path: &Path,
) -> Result<Vec<Trial>> {
    let mut prepared = None;
    if servers.iter().any(|server| Served::by(server.entry).is_none()) {
        output::note("Trying each tool. One that must be downloaded first can take minutes.");
        prepared = Some(prepare(agents.loaded).await?);
    }
    let host = Host::around(path);
    let try_one = async |server: &Listed<'_>, tool: &mut Option<String>| {
        let (Some((daemon, imported)), None) = (&prepared, Served::by(server.entry)) else {
            let served = agents.served_by(server).context("it runs another agent or config")?;
            tool.clone_from(&served.tool);
            return Ok(served);
        };
        let (agent, config) =
            agents.of(server.project).context("its project has no agent; run `purser import`")?;
        let tool = tool.insert(imported.tool_of(content, server, &host, config)?).as_str();
        // A server that needs a login may list its tools to anyone, and refuse only the calls.
        let (signs_in, other_login) = clients::logins(server.entry);
        if let Some(key) = other_login {
            bail!("the client logs in to it with `{key}`, which is not carried over");
        }
        let trial =
            async || trial::run(daemon, agent, tool, server.project.or(host.project())).await;
        login::try_tool(agents.loaded, daemon, (agent, tool), signs_in, trial).await?;
        Served::new(&agents.loaded.path, agent, Some(tool))
    };
    let trials = servers.iter().map(async |server| {
        let mut tool = None;
        let result = try_one(server, &mut tool).await;
        Trial { tool, result }
    });
    Ok(join_all(trials).await)
}

/// A daemon that runs the config as it is now, and what has been imported.
async fn prepare(loaded: &Loaded) -> Result<(Control, Imported)> {
    let daemon = trial::daemon(loaded).await?;
    let config = TextFile::open(&loaded.path)?.text().parse()?;
    let vault = super::import::contents(&daemon).await?;
    Ok((daemon, Imported::new(config, vault)))
}

fn replace_entries(
    file: &mut ClientFile,
    agents: &Agents,
    servers: &[Listed],
    trials: Vec<Trial>,
) -> Result<Vec<Row>> {
    let (mut rows, mut merged, mut listed, mut connected) = (vec![], vec![], vec![], vec![]);
    for (server, Trial { tool, mut result }) in servers.iter().zip(trials) {
        let row = |status| Row::new(server.name, server.project, status);
        if file.document.get(&server.place) != Some(server.entry) {
            result = Err(anyhow!("it changed meanwhile; run this again"));
        }
        listed.extend(tool.map(|tool| (server.project, tool)));
        match result {
            Err(why) => rows.push(row(Status::Kept).because(format_args!("{why:#}"))),
            Ok(served) if served.tool.is_none() => merged.push((server, served)),
            Ok(served) => {
                file.connect(&server.place, &served)?;
                connected.push(server.project);
                let is_new = Served::by(server.entry).is_none();
                rows.push(row(if is_new { Status::Replaced } else { Status::Present }));
            }
        }
    }
    // A merged entry offers each tool again, under a name that the client's rules do not match.
    for (server, served) in merged {
        let tools = agents.of(server.project).into_iter().flat_map(|(_, agent)| &agent.tools);
        let mut unlisted: Vec<_> = tools.map(ToString::to_string).collect();
        unlisted.retain(|tool| !listed.contains(&(server.project, tool.clone())));
        let present = Row::new(server.name, server.project, Status::Present);
        rows.push(if !connected.contains(&server.project) {
            present
        } else if unlisted.is_empty() {
            file.disconnect(server, &served, &with_entries(&file.backups()?))?
        } else {
            present.because(format_args!(
                "only this merged entry serves {}. It also serves the other tools, under names \
                 that your rules do not match; remove it if you can",
                unlisted.join(", ")
            ))
        });
    }
    Ok(rows)
}

fn unknown(agent: &str, loaded: &Loaded) -> UsageError {
    let names: Vec<_> = loaded.daemon.agents.keys().map(|name| &**name).collect();
    let remedy = match names.as_slice() {
        [] => "add one with `purser import FILE`".to_owned(),
        names => format!("it has {}", names.join(", ")),
    };
    UsageError(format!("{} has no agent {agent:?}; {remedy}", loaded.path.display()))
}
