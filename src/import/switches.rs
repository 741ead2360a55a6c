//! The settings outside a server's entry that switch it off, or some of its tools.

use std::fs;
use std::path::Path;

use purser_daemon::config::NameFilter;
use serde_json::Value;

use super::{Host, Listed, Skip, skip};
use crate::clients;

/// Which of this server's tools the client offers. The server is skipped if the client offers none.
pub(super) fn filter(file: &Value, server: &Listed, host: &Host) -> Result<NameFilter, Skip> {
    let Listed { name, entry, .. } = *server;
    let is_off = entry["disabled"] == true
        || entry["enabled"] == false
        || is_off_in_gemini(file, name, host)
        || is_refused_by_claude_code(name, host);
    if is_off {
        return skip("it is switched off");
    }
    let projects = file["projects"].as_object().into_iter().flatten();
    let mut disabling = projects.filter(|(folder, part)| {
        server.project.is_none_or(|own| own == Path::new(folder))
            && names(&part["disabledMcpServers"], name)
    });
    match (disabling.next(), server.project) {
        (None, _) => opencode_filter(file, name),
        (Some(_), Some(_)) => skip("it is switched off"),
        (Some((folder, _)), None) => skip(format!(
            "it is switched off in {folder}, and every project would get it; switch it on there, \
             or list it in the projects that use it"
        )),
    }
}

fn names(list: &Value, name: &str) -> bool {
    list.as_array().is_some_and(|names| names.iter().any(|it| it == name))
}

/// Another file of the client's settings, or null.
fn settings(path: &Path) -> Value {
    let text = fs::read_to_string(path).unwrap_or_default();
    clients::parse(path, text.trim_start_matches('\u{feff}')).unwrap_or_default()
}

fn is_off_in_gemini(file: &Value, name: &str, host: &Host) -> bool {
    let allowed = [&file["mcp"]["allowed"], &file["allowMCPServers"]];
    let excluded = [&file["mcp"]["excluded"], &file["excludeMCPServers"]];
    let switches = settings(&host.file.with_file_name("mcp-server-enablement.json"));
    allowed.iter().any(|list| list.get(0).is_some() && !names(list, name))
        || excluded.iter().any(|list| names(list, name))
        || switches[name.to_lowercase()]["enabled"] == false
}

/// Claude Code records elsewhere which servers of a project's `.mcp.json` the user has refused.
fn is_refused_by_claude_code(name: &str, host: &Host) -> bool {
    let Some(project) = host.file.parent().filter(|_| host.file.ends_with(".mcp.json")) else {
        return false;
    };
    let refuses = |settings: &Value| {
        ["disabledMcpjsonServers", "disabledMcpServers"]
            .iter()
            .any(|key| names(&settings[key], name))
    };
    let files = [".claude/settings.json", ".claude/settings.local.json"];
    let folders = host.home.as_deref().into_iter().chain([project]);
    let state = host.variable("CLAUDE_CONFIG_DIR").map(Path::new).or(host.home.as_deref());
    let state = state.map(|folder| settings(&folder.join(".claude.json"))).unwrap_or_default();
    folders.flat_map(|it| files.map(|file| it.join(file))).any(|file| refuses(&settings(&file)))
        || refuses(&state["projects"][&*project.to_string_lossy()])
}

/// opencode's `tools` and `permission` have patterns for the names `SERVER_TOOL`. The longest
/// pattern that covers the whole server decides for the tools that no other pattern names.
fn opencode_filter(file: &Value, name: &str) -> Result<NameFilter, Skip> {
    let prefix = name.replace(|c: char| !c.is_ascii_alphanumeric() && c != '-', "_") + "_";
    let rules = ["tools", "permission"].into_iter().filter_map(|key| file[key].as_object());
    let (mut covering, mut allow, mut deny) = (Vec::new(), Vec::new(), Vec::new());
    for (pattern, rule) in rules.flatten() {
        let is_off = rule == false || rule == "deny";
        let of_tools =
            pattern.strip_prefix(&prefix).or(pattern.starts_with('*').then_some(pattern));
        if pattern.strip_suffix('*').is_some_and(|start| prefix.starts_with(start)) {
            covering.push((pattern.len(), is_off));
        } else if let Some(tools) = of_tools {
            if is_off { &mut deny } else { &mut allow }.push(tools.replace('?', "*"));
        }
    }
    let is_off = covering.into_iter().max().is_some_and(|(_, is_off)| is_off);
    if is_off && allow.is_empty() {
        return skip("it is switched off");
    }
    Ok(NameFilter { allow: is_off.then_some(allow), deny })
}
