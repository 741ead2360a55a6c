//! Turns an MCP client's list of servers into tools of the config.
//!
//! Nothing here writes. A server is carried over whole or, with a reason, not at all; what a tool
//! will do differently is in its notes. No reason and no note quotes a value that may be a secret.

mod docker;
mod draft;
mod entry;
mod host;
mod local;
mod merge;
mod package;
mod remote;
mod secrecy;
#[cfg(test)]
mod tests;

use std::path::Path;

use purser_wire::payload::secret::Secret;
use serde_json::{Map, Value};

pub(crate) use self::host::Host;
pub(crate) use self::merge::{Merge, Outcome};

const LONGEST_NAME: usize = 24;
const MOST_SERVERS: usize = 1000;

/// Where clients keep their servers.
const LISTS: [&str; 7] = [
    "/mcpServers",
    "/servers",
    "/context_servers",
    "/mcp_servers",
    "/mcp.servers",
    "/mcp/servers",
    "/mcp",
];

/// Why nothing is read of a file.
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
    pub(crate) tool: Result<Tool, Skip>,
}

/// Why a server is not carried over, and what to do instead.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Skip(String);

fn skip<T>(reason: impl Into<String>) -> Result<T, Skip> {
    Err(Skip(reason.into()))
}

/// A `[tools.NAME]` table, and what goes with it.
pub(crate) struct Tool {
    pub(crate) name: String,
    table: toml_edit::Table,
    secrets: Vec<Credential>,
    pub(crate) notes: Vec<String>,
}

/// A secret that a tool takes.
struct Credential {
    name: String,
    /// The variable or header that it was found in.
    place: String,
    /// Or the `${…}` that the client would have filled in.
    value: Result<Secret, String>,
}

/// The servers of a client's file. Each list is in the order of its names.
pub(crate) fn servers(file: &Value, host: &Host) -> Result<Vec<Server>, Unfit> {
    // Claude Code keeps each project's servers apart.
    let projects = file["projects"].as_object().into_iter().flatten();
    let projects = projects.map(|(folder, part)| (part, host.in_project(Path::new(folder))));
    let (mut servers, mut seen) = (Vec::<Server>::new(), Vec::new());
    for (part, host) in [(file, host.clone())].into_iter().chain(projects) {
        for (name, entry) in lists(part).flatten() {
            // One entry can mean another folder in each project.
            let meaning = entry::read(tool_name(name), entry, &host).ok();
            let this = (name, entry, meaning.map(|tool| tool.table.to_string()));
            if seen.contains(&this) {
                continue;
            }
            if seen.len() == MOST_SERVERS {
                return Err(Unfit::TooMany);
            }
            seen.push(this);
            let is_taken = |name: &str| {
                servers.iter().any(|it| it.tool.as_ref().is_ok_and(|tool| tool.name == name))
            };
            let tool = entry::read(unique(&tool_name(name), '-', is_taken), entry, &host);
            servers.push(Server { name: name.clone(), tool });
        }
    }
    if servers.is_empty() { Err(Unfit::Empty) } else { Ok(servers) }
}

fn lists(file: &Value) -> impl Iterator<Item = &Map<String, Value>> {
    // To VS Code `mcp` holds the list, and to others it is the list.
    let is_list = |place: &&&str| **place != "/mcp" || file.pointer("/mcp/servers").is_none();
    LISTS.iter().filter(is_list).filter_map(|place| file.pointer(place)?.as_object())
}

/// The nearest name that a tool may have.
pub(crate) fn tool_name(server: &str) -> String {
    let slug = |text: &str| words(text).collect::<Vec<_>>().join("-").to_lowercase();
    // The end of `io.github.acme/notes` says the most.
    let own_part = server.rsplit('/').next().filter(|_| server.len() > LONGEST_NAME);
    let mut name = slug(own_part.unwrap_or(server));
    name.truncate(LONGEST_NAME);
    if name.is_empty() { "tool".to_owned() } else { name.trim_end_matches('-').to_owned() }
}

fn words(text: &str) -> impl DoubleEndedIterator<Item = &str> {
    text.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty())
}

/// `name`, or else with a number after it, and then no longer than a tool's name may be.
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
