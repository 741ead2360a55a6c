//! `purser add`.

use std::io::{self, IsTerminal, Write};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use purser_daemon::config::AgentName;
use serde_json::{Map, Value, json};

use super::config_file::ConfigFile;
use super::{UsageError, output, trial};
use crate::config;
use crate::import::{self, Choices, Host, Skip, Tool};
use crate::logging::printable;
use crate::registry::{Input, Registry, Status};

const FORMS: &str = "write `purser add NAME -- COMMAND…`, `purser add NAME URL`, or `purser add \
                     OWNER/SERVER` for a name from `purser search`";

#[derive(clap::Args)]
pub(super) struct Args {
    /// The tool's name, or a name in the MCP registry, such as io.github.acme/notes
    name: String,
    /// The server's URL, or its name in the MCP registry
    source: Option<String>,
    /// A variable, or a value that the registry's entry asks for. KEY alone takes this shell's
    #[arg(short, long, value_name = "KEY[=VALUE]")]
    env: Vec<String>,
    /// A header for a remote server
    #[arg(short = 'H', long, value_name = "NAME: VALUE")]
    header: Vec<String>,
    /// How the server is reached [default: whichever works]
    #[arg(short, long, value_parser = ["stdio", "http", "sse"])]
    transport: Option<String>,
    /// The agent that gets the tool
    #[arg(long, default_value = "editor")]
    agent: AgentName,
    /// The command line from the server's README
    #[arg(last = true, conflicts_with = "source")]
    command: Vec<String>,
}

pub(super) async fn run(args: Args, config: Option<&Path>) -> Result<()> {
    // Ask the user's questions first, so that a prompt does not hold the state folder's lock.
    let mut tool = args.tool(&ConfigFile::open_or_new(config)?).await?;
    tool.pin_if_remote();
    let (agent, name, file) = (&args.agent, tool.name.clone(), ConfigFile::open_or_new(config)?);
    let added = file.merge(|merge| {
        let outcome = merge.add(agent, &mut tool).map_err(|why| refused(&name, why))?;
        Ok((outcome, merge.lacks_secret(agent, &tool)))
    });
    let (outcome, lacks_secret) = added.await?;
    output::untrusted(&super::import::describe(&args.name, Ok((outcome, &mut tool))))?;

    let file = ConfigFile::open(Some(&file.path))?;
    let place = format!("{name} is a tool of {agent} in {}", file.path.display());
    if !file.tool(&name)?.is_enabled {
        return output::line(format_args!("{place}, and is disabled; run `purser enable {name}`."));
    } else if lacks_secret {
        return output::line(format_args!("{place}. It was not tried, since a secret is missing."));
    }
    output::note(format_args!("Trying {name}. `purser logs {name}` has its output."));
    let tried = async {
        let daemon = trial::daemon(&file.loaded).await?;
        let trial = async || trial::watched(&daemon, agent, &name).await;
        super::login::try_tool(&file.loaded, &daemon, (&**agent, &*name), false, trial).await?;
        // The store may still have the recorded definitions of an earlier tool of this name.
        super::diff::report(&daemon, &file, &name).await
    };
    if let Err(why) = tried.await {
        bail!(
            "{why:#}\n{place}, but does not work yet. Mend it there and run `purser reload`, or run \
             `purser remove {name}`."
        );
    }
    output::line(format_args!(
        "{place}, and it answers. `purser tools {agent}` lists what it offers.\n\
         A client gets it through `purser connect CLIENT {agent}`, or an entry that runs `purser mcp {agent} --tool {name}`."
    ))
}

impl Args {
    async fn tool(&self, config: &ConfigFile) -> Result<Tool> {
        let variable = |text: &String| match text.split_once('=') {
            Some((name, value)) => (name.to_owned(), value.to_owned()),
            None => (text.clone(), format!("${{{text}}}")),
        };
        let values: Vec<_> = self.env.iter().map(variable).collect();
        let headers = self.header.iter().map(|text| {
            let (name, value) = text.split_once(':')?;
            Some((name.trim().to_owned(), value.trim().to_owned()))
        });
        let no_colon = || UsageError("write a header as `--header 'NAME: VALUE'`".into());
        let headers: Vec<_> = headers.collect::<Option<_>>().ok_or_else(no_colon)?;
        let host = Host::around(Path::new(config::FILE_NAME));

        let mut entry = match (&self.source, &self.command[..]) {
            // A whole line in quotes is split into words.
            (_, [line]) => json!({ "command": line }),
            (_, words @ [_, ..]) => json!({ "command": words }),
            (Some(url), _) if url.contains("://") => json!({ "url": url, "type": self.transport }),
            (source, _) => {
                let published = source.as_ref().unwrap_or(&self.name);
                let is_name =
                    published.matches('/').count() == 1 && !published.starts_with(['.', '/']);
                ensure!(is_name, UsageError(FORMS.into()));
                let name = source
                    .as_ref()
                    .map_or(import::published_name(published), |_| self.name.clone());
                let transport = self.transport.as_deref();
                let choices = Choices { transport, values: &values, headers: &headers, ask: &ask };
                return from_registry(&name, published, &choices, &host).await;
            }
        };
        let table = |pairs: Vec<(String, String)>| {
            Value::Object(Map::from_iter(pairs.into_iter().map(|(name, it)| (name, it.into()))))
        };
        (entry["env"], entry["headers"]) = (table(values), table(headers));
        let server = import::servers(&json!({ "mcpServers": { &self.name: entry } }), &host)?.pop();
        let mut tool = server.context(FORMS)?.tool.map_err(|why| refused(&self.name, why))?;
        if config.tool(&tool.name).is_err() {
            tool.ask_for_secrets(|name| ask(name, &Input { is_secret: true, ..Input::default() }));
        }
        Ok(tool)
    }
}

async fn from_registry(
    name: &str,
    published: &str,
    choices: &Choices<'_>,
    host: &Host,
) -> Result<Tool> {
    let registry = Registry::new()?;
    let entry = registry.latest(published).await?;
    output::note(printable(&format!("{} {}: {}", entry.name, entry.version, entry.description)));
    if entry.status == Status::Deprecated {
        output::note("warning: its publisher has deprecated it");
    }
    let mut tool =
        import::published(name, &entry, choices, host).map_err(|it| refused(name, it))?;
    if let Some(url) = tool.url() {
        let is_safe = url.starts_with("https://") || registry.is_plain_http();
        ensure!(is_safe, "its URL is not HTTPS; if you trust it, run `purser add NAME URL`");
        tool.notes.insert(0, format!("it is the remote server {url}"));
    }
    Ok(tool)
}

fn refused(name: &str, why: Skip) -> UsageError {
    let why = why.to_string().replace("import again", "add it again");
    UsageError(printable(&format!("{name} was not added: {why}")).into())
}

/// Asks the user for a value. `None` if there is no terminal, or the answer is empty.
fn ask(name: &str, input: &Input) -> Option<String> {
    if !io::stdin().is_terminal() {
        return None;
    }
    if !input.description.is_empty() {
        output::note(printable(&input.description));
    }
    let prompt = format!("Value of {} (Enter skips it): ", printable(name));
    let answer = if input.is_secret {
        rpassword::prompt_password(prompt).ok()?
    } else {
        write!(io::stderr(), "{prompt}").ok()?;
        io::stdin().lines().next()?.ok()?
    };
    Some(answer.trim().to_owned()).filter(|answer| !answer.is_empty())
}
