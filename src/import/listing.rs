//! Finds the entries in a client's file, and gives each a tool name.

use std::path::Path;

use serde_json::Value;

use super::{LONGEST_NAME, MOST_SERVERS, Unfit, tool_name, unique};

/// Where clients keep their servers.
const LISTS: [&str; 6] =
    ["/mcpServers", "/servers", "/context_servers", "/mcp_servers", "/mcp.servers", "/mcp/servers"];
/// A table with one of these keys counts as a server's entry.
const ENTRY_KEYS: [&str; 5] = ["command", "url", "serverUrl", "httpUrl", "transport"];

/// An entry that has not been read yet.
pub(crate) struct Listed<'a> {
    pub(crate) name: &'a str,
    /// The one project that the file lists it for.
    pub(crate) project: Option<&'a Path>,
    /// The name of its tool, which no other entry of the file has.
    pub(crate) tool: String,
    /// The keys that lead to it from the top of the file.
    pub(crate) place: Vec<&'a str>,
    pub(crate) entry: &'a Value,
}

impl Listed<'_> {
    /// Returns a test for whether an earlier import may have given this entry a certain tool name.
    /// The name depends on the other entries that the file had at the time.
    pub(crate) fn may_have_been(&self, files_project: Option<&Path>) -> impl Fn(&str) -> bool {
        let names = [None, self.project, files_project].map(|it| wanted_name(self.name, it));
        move |tool| {
            let number = tool.rsplit_once('-').filter(|(_, end)| end.parse::<u16>().is_ok());
            names.iter().any(|wanted| {
                let is_cut = |start| tool.len() == LONGEST_NAME && wanted.starts_with(start);
                tool == wanted || number.is_some_and(|(start, _)| start == wanted || is_cut(start))
            })
        }
    }
}

/// The tool name of a server, with its project's name in it if that is given.
pub(super) fn wanted_name(server: &str, project: Option<&Path>) -> String {
    match project.and_then(Path::file_name) {
        Some(folder) => tool_name(&format!("{server}-{}", folder.display())),
        None => tool_name(server),
    }
}

/// The user-wide entries, and then those that Claude Code keeps for each project.
pub(crate) fn list(file: &Value) -> Result<Vec<Listed<'_>>, Unfit> {
    let projects = file["projects"].as_object().into_iter().flatten();
    let parts = projects.map(|(folder, part)| (Some(folder.as_str()), part));
    let mut found = Vec::new();
    for (folder, part) in [(None, file)].into_iter().chain(parts) {
        for (list, name, entry) in entries(part) {
            let start = folder.into_iter().flat_map(|folder| ["projects", folder]);
            let place: Vec<_> = start.chain(list.split('/').skip(1)).chain([name]).collect();
            found.push((folder.map(Path::new), name, entry, place));
        }
    }
    if found.len() > MOST_SERVERS {
        return Err(Unfit::TooMany);
    }
    let mut listed = Vec::<Listed>::new();
    for &(project, name, entry, ref place) in &found {
        let is_shared = found.iter().any(|other| other.1 == name && other.0 != project);
        let wanted = wanted_name(name, project.filter(|_| is_shared));
        let tool = unique(&wanted, '-', |name| listed.iter().any(|it| it.tool == name));
        listed.push(Listed { name, project, tool, place: place.clone(), entry });
    }
    Ok(listed)
}

/// Each entry, as the JSON pointer to its list, its name and its value.
fn entries(part: &Value) -> Vec<(&'static str, &str, &Value)> {
    let table = |list: &'static str| {
        let members = part.pointer(list)?.as_object()?.iter();
        Some(members.map(move |(name, entry)| (list, name.as_str(), entry)))
    };
    let lists: Vec<_> = LISTS.into_iter().filter_map(table).collect();
    if !lists.is_empty() {
        return lists.into_iter().flatten().collect();
    }
    // `mcp` is opencode's list, but holds settings in the files of Gemini CLI and VS Code. Some
    // READMEs show entries with no list around them.
    let is_entry = |entry: &Value| ENTRY_KEYS.iter().any(|key| entry.get(key).is_some());
    let candidates = table("/mcp").or(table("")).into_iter().flatten();
    candidates.filter(|(_, _, entry)| is_entry(entry)).collect()
}
