//! Turns an MCP client's list of servers into tools of the config.
//!
//! Nothing here writes to disk. A server is either carried over or skipped with a reason, and a
//! tool's notes say what it will do differently. No reason or note quotes a possible secret.

mod browser;
mod command;
mod docker;
mod draft;
mod entry;
mod host;
mod listing;
mod local;
mod logins;
mod merge;
mod origin;
mod package;
mod ports;
mod project;
mod published;
mod remote;
mod secrecy;
mod services;
mod sign_in;
mod switches;
#[cfg(test)]
mod tests;
mod uv;

use std::path::{Path, PathBuf};

use purser_daemon::config::AgentName;
use purser_wire::payload::secret::Secret;
use serde_json::Value;
use sha2::{Digest, Sha256};

pub(crate) use self::host::Host;
pub(crate) use self::listing::{Listed, list};
pub(crate) use self::merge::{Merge, Outcome};
pub(crate) use self::origin::Imported;
pub(crate) use self::published::{Choices, published, published_name};
use crate::clients::Served;

const LONGEST_NAME: usize = 24;
const MOST_SERVERS: usize = 1000;

/// Why a file cannot be imported at all.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Unfit {
    #[error(
        "it lists no servers under `mcpServers`, `servers`, `context_servers`, `mcp` or `mcp_servers`"
    )]
    Empty,
    #[error("it lists more than {MOST_SERVERS} servers; split it")]
    TooMany,
}

/// One entry of a client's file.
pub(crate) struct Server {
    pub(crate) name: String,
    /// The one project that the file lists it for.
    pub(crate) project: Option<PathBuf>,
    pub(crate) tool: Result<Tool, Skip>,
    /// For a project's own file: the same tool, with the project's name added to its name. It is
    /// used if another project has taken the plain name.
    pub(crate) renamed: Option<Tool>,
    /// What it serves, if it runs Purser.
    pub(crate) served: Option<Served>,
}

/// Why a server is not carried over, and what to do instead.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Skip(String);

fn skip<T>(reason: impl Into<String>) -> Result<T, Skip> {
    Err(Skip(reason.into()))
}

/// A `[tools.NAME]` table, with its secrets and the notes for the user.
pub(crate) struct Tool {
    pub(crate) name: String,
    table: toml_edit::Table,
    secrets: Vec<Credential>,
    /// The values in `table` that the user did not write.
    foreign: Vec<String>,
    /// The secret of its OAuth client. Its `name` is its vault key, since no agent binds it.
    client_secret: Option<Credential>,
    pub(crate) notes: Vec<String>,
}

impl Tool {
    pub(crate) fn url(&self) -> Option<&str> {
        self.table.get("url")?.as_str()
    }

    /// Pins a remote server's tool, because such a server can change its definitions without an
    /// upgrade.
    pub(crate) fn pin_if_remote(&mut self) {
        if self.url().is_some() {
            self.table["pin"] = toml_edit::value(true);
        }
    }

    /// Calls `ask` with the place of each secret that has no value, or only a README's example.
    pub(crate) fn ask_for_secrets(&mut self, ask: impl Fn(&str) -> Option<String>) {
        for Credential { place, value, .. } in &mut self.secrets {
            if value.as_ref().is_ok_and(|value| !secrecy::is_example(&value.expose_text())) {
                continue;
            }
            match ask(place) {
                Some(answer) => *value = Ok(Secret::from_text(&answer)),
                None if value.is_ok() => self.notes.push(format!(
                    "its {place} looks like an example; `purser vault set` stores the real one"
                )),
                None => {}
            }
        }
    }
}

/// A secret that a tool takes.
struct Credential {
    name: String,
    /// The variable or header that it was found in.
    place: String,
    /// The error describes a value that the user still has to supply.
    value: Result<Secret, String>,
}

/// The servers of a client's file. Each list is in the order of its names.
pub(crate) fn servers(file: &Value, host: &Host) -> Result<Vec<Server>, Unfit> {
    let listed = list(file)?;
    if listed.is_empty() {
        return Err(Unfit::Empty);
    }
    let tool = |server: &Listed| {
        let mut tool = read(file, server, &server.tool, host)?;
        let is_general = |other: &Listed| other.project.is_none() && other.name == server.name;
        if server.project.is_some() && listed.iter().any(is_general) {
            tool.notes.push(
                "with merged entries, the project also gets the user-wide server of this name"
                    .into(),
            );
        }
        Ok(tool)
    };
    let servers = listed.iter().map(|server| Server {
        name: server.name.to_owned(),
        project: server.project.map(PathBuf::from),
        tool: tool(server),
        renamed: host.project().and_then(|project| {
            read(file, server, &listing::wanted_name(server.name, Some(project)), host).ok()
        }),
        served: Served::by(server.entry),
    });
    Ok(servers.collect())
}

/// The tool that an entry of `file` becomes under this name.
fn read(file: &Value, server: &Listed, name: &str, host: &Host) -> Result<Tool, Skip> {
    let host = server.project.map_or_else(|| host.clone(), |it| host.of_project(it));
    let filter = switches::filter(file, server, &host)?;
    entry::read(name.to_owned(), server.entry, filter, &host)
}

/// The agent for the servers of one project. The hash tells folders of the same name apart.
pub(crate) fn project_agent(agent: &str, project: &Path) -> anyhow::Result<AgentName> {
    let hash = hex::encode(&Sha256::digest(project.as_os_str().as_encoded_bytes())[..3]);
    let folder = tool_name(&project.file_name().unwrap_or_default().to_string_lossy());
    Ok(format!("{agent}-{folder}-{hash}").parse()?)
}

/// The project that `file` belongs to. The path is canonical, so that [`project_agent`] always
/// gives one project the same name.
pub(crate) fn project_of(file: &Path) -> Option<PathBuf> {
    Host::around(file).project()?.canonicalize().ok()
}

/// The valid tool name that is closest to a server's name.
pub(crate) fn tool_name(server: &str) -> String {
    let slug = |text: &str| words(text).collect::<Vec<_>>().join("-").to_lowercase();
    // Of a long name such as `io.github.acme/notes`, only the last part is kept.
    let own_part = server.rsplit('/').next().filter(|_| server.len() > LONGEST_NAME);
    let mut name = slug(own_part.unwrap_or(server));
    name.truncate(LONGEST_NAME);
    if name.is_empty() { "tool".to_owned() } else { name.trim_end_matches('-').to_owned() }
}

fn words(text: &str) -> impl DoubleEndedIterator<Item = &str> {
    text.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty())
}

/// Whether `word` is one of the space-separated words in `list`.
fn is_in(list: &str, word: &str) -> bool {
    list.split(' ').any(|it| it == word)
}

/// `name` if it is free. Otherwise `name` and a number, shortened to fit a tool's name.
fn unique(name: &str, separator: char, is_taken: impl Fn(&str) -> bool) -> String {
    let mut candidate = name.to_owned();
    for number in 2.. {
        if !is_taken(&candidate) {
            break;
        }
        let end = format!("{separator}{number}");
        candidate = name.chars().take(LONGEST_NAME - end.len()).chain(end.chars()).collect();
    }
    candidate
}
