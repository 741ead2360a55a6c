//! Finds the entries in a client's file, and gives each a tool name.

use std::path::Path;

use serde_json::Value;

use super::{MOST_SERVERS, Unfit, tool_name, unique};

/// Where clients keep their servers.
const LISTS: [&str; 6] =
    ["/mcpServers", "/servers", "/context_servers", "/mcp_servers", "/mcp.servers", "/mcp/servers"];
/// A table with one of these keys is taken for a server's entry.
const ENTRY_KEYS: [&str; 5] = ["command", "url", "serverUrl", "httpUrl", "transport"];

/// An entry that has not been read yet.
pub(crate) struct Listed<'a> {
    pub(crate) name: &'a str,
    /// The one project that the file lists it for.
    pub(crate) project: Option<&'a Path>,
    /// The name of its tool, which no other entry of the file has.
    pub(crate) tool: String,
    pub(super) entry: &'a Value,
}

/// The user-wide entries, and then those that Claude Code keeps for each project.
pub(crate) fn list(file: &Value) -> Result<Vec<Listed<'_>>, Unfit> {
    let projects = file["projects"].as_object().into_iter().flatten();
    let parts = projects.map(|(folder, part)| (Some(Path::new(folder)), part));
    let mut found = Vec::new();
    for (project, part) in [(None, file)].into_iter().chain(parts) {
        found.extend(entries(part).into_iter().map(|(name, entry)| (project, name, entry)));
    }
    if found.len() > MOST_SERVERS {
        return Err(Unfit::TooMany);
    }
    let mut listed = Vec::<Listed>::new();
    for &(project, name, entry) in &found {
        let is_shared = found.iter().any(|other| other.1 == name && other.0 != project);
        let wanted = match project.and_then(Path::file_name).filter(|_| is_shared) {
            Some(folder) => tool_name(&format!("{name}-{}", folder.display())),
            None => tool_name(name),
        };
        let tool = unique(&wanted, '-', |name| listed.iter().any(|it| it.tool == name));
        listed.push(Listed { name, project, tool, entry });
    }
    Ok(listed)
}

fn entries(part: &Value) -> Vec<(&String, &Value)> {
    let table = |place: &str| part.pointer(place).and_then(Value::as_object);
    let lists: Vec<_> = LISTS.into_iter().filter_map(table).collect();
    if !lists.is_empty() {
        return lists.into_iter().flatten().collect();
    }
    // `mcp` is opencode's list, but holds settings in the files of Gemini CLI and VS Code. Some
    // READMEs show entries with no list around them.
    let is_entry = |entry: &Value| ENTRY_KEYS.iter().any(|key| entry.get(key).is_some());
    let candidates = table("/mcp").or(part.as_object()).into_iter().flatten();
    candidates.filter(|(_, entry)| is_entry(entry)).collect()
}
