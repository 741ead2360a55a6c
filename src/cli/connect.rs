//! `purser connect`.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use super::{UsageError, output};
use crate::clients::{self, Change, Client, Launch, Malformed};
use crate::config::{self, Search};
use crate::import::{self, Listed};
use crate::rewrite::TextFile;

/// Some clients start servers with few variables. Purser needs these to find its state and systemd.
const VARIABLES: [&str; 3] = ["XDG_CONFIG_HOME", "XDG_STATE_HOME", "XDG_RUNTIME_DIR"];

#[derive(clap::Args)]
pub(super) struct Args {
    client: Client,
    /// The agent whose tools it gets
    agent: String,
    /// Change this file, such as a project's, and not the user's
    #[arg(long)]
    file: Option<PathBuf>,
    /// What the client calls the server
    #[arg(long, default_value = "purser")]
    name: String,
    /// Remove the client's own servers that are now the agent's tools
    #[arg(long)]
    replace: bool,
}

pub(super) fn run(args: Args, config: Option<&Path>) -> Result<()> {
    let Args { client, agent, file, name, replace } = args;
    let loaded = config::load(&config::locate(config, Search::Everywhere)?)?;
    let agents = &loaded.daemon.agents;
    if !agents.contains_key(agent.as_str()) {
        bail!(unknown(&agent, &loaded));
    }
    let path = file.map_or_else(|| client.file(), Ok)?;
    let (file, shown) = (TextFile::open(&path)?, path.display());
    let malformed = |error: Malformed| UsageError(format!("{shown}: {error}"));
    let (mut text, mut doubles) = (file.text(), Vec::new());
    // Codex's file is TOML whatever its name is.
    let format = Path::new(if client == Client::Codex { ".toml" } else { "" });
    let content = clients::parse(format, &text).map_err(malformed)?;
    let servers = import::list(&content)?;

    // Each of Claude Code's projects that `import` gave an agent gets an entry of its own.
    let mut lists = vec![(None, name.clone(), agent.clone())];
    for project in content["projects"].as_object().into_iter().flat_map(|it| it.keys()) {
        if let Ok(own) = import::project_agent(&agent, Path::new(project)) {
            lists.push((Some(Path::new(project)), format!("{name}-project"), own.to_string()));
        }
    }
    for (project, name, agent) in lists {
        let Some(tools) = agents.get(agent.as_str()).map(|agent| &agent.tools) else { continue };
        let is_tool = |server: &&Listed| tools.iter().any(|tool| **tool == server.tool);
        let carried: Vec<_> = servers.iter().filter(is_tool).collect();
        let change = Change {
            project,
            name: &name,
            launch: launch(&loaded.path, &agent)?,
            is_double: &|name| carried.iter().any(|it| it.project == project && it.name == name),
            remove_doubles: replace,
        };
        let connected = client.connect(&text, &change).map_err(malformed)?;
        text = connected.text;
        doubles.extend(connected.doubles);
    }
    doubles.sort();
    doubles.dedup();

    if text == file.text() {
        output::line(format_args!("{shown} is already connected to {agent}."))?;
    } else {
        let backup = file.exists().then(|| file.back_up()).transpose()?;
        file.save(&text)?;
        output::line(format_args!("Connected {shown} to {agent}. Restart the client."))?;
        if let Some(backup) = backup {
            output::line(format_args!("The old file, with any secrets, is {}.", backup.display()))?;
        }
    }
    match (doubles.join(", ").as_str(), replace) {
        ("", _) => {}
        (names, true) => output::untrusted(&format!("Removed its own {names}.\n"))?,
        (names, false) => output::note(format_args!(
            "note: the client still runs its own {names}, outside any container; `--replace` removes them"
        )),
    }
    Ok(())
}

fn unknown(agent: &str, loaded: &config::Loaded) -> UsageError {
    let names: Vec<_> = loaded.daemon.agents.keys().map(|name| &**name).collect();
    let remedy = match names.as_slice() {
        [] => "add one with `purser import FILE`".to_owned(),
        names => format!("it has {}", names.join(", ")),
    };
    UsageError(format!("{} has no agent {agent:?}; {remedy}", loaded.path.display()))
}

/// The paths are absolute, since a desktop program has neither the shell's PATH nor its folder.
fn launch(config: &Path, agent: &str) -> Result<Launch> {
    let text = |path: &Path| {
        let text = path.to_str().map(String::from);
        text.with_context(|| format!("{} is not UTF-8; move it", path.display()))
    };
    let set = VARIABLES.iter().filter_map(|name| Some((name.to_string(), env::var(name).ok()?)));
    Ok(Launch {
        command: text(&env::current_exe()?)?,
        args: vec!["-c".into(), text(config)?, "mcp".into(), agent.into()],
        env: set.collect(),
    })
}
