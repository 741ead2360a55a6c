//! The MCP clients that Purser knows: where their files are, and how a server is added to one.

use std::collections::{BTreeMap, BTreeSet};
use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use etcetera::BaseStrategy;
use etcetera::base_strategy::Xdg;
use jsonc_parser::ParseOptions;
use jsonc_parser::cst::{CstInputValue, CstNode, CstObject, CstRootNode};
use jsonc_parser::errors::ParseError;
use serde_json::{Value, json};
use toml_edit::{DocumentMut, InlineTable, Item, Table};

use crate::pasted;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Client {
    ClaudeCode,
    ClaudeDesktop,
    Codex,
    Cursor,
    #[value(alias = "gemini-cli")]
    Gemini,
    Opencode,
    #[value(alias = "vs-code", alias = "code")]
    Vscode,
    Windsurf,
    Zed,
}

/// The files in which clients list a project's servers, from the project's folder.
pub(crate) const PROJECT_FILES: [&str; 11] = [
    ".mcp.json",
    ".codex/config.toml",
    ".cursor/mcp.json",
    ".gemini/settings.json",
    ".opencode/opencode.json",
    ".opencode/opencode.jsonc",
    "opencode.json",
    "opencode.jsonc",
    ".roo/mcp.json",
    ".vscode/mcp.json",
    ".zed/settings.json",
];

/// The project that `file` belongs to, if it is at one of the usual places in a project.
pub(crate) fn project_of(file: &Path) -> Option<&Path> {
    let folder = file.parent()?;
    let is_settings =
        |place: &str| place.split_once('/').is_some_and(|(it, _)| folder.ends_with(it));
    if PROJECT_FILES.into_iter().any(is_settings) {
        return folder.parent();
    }
    // opencode's user-wide file has the same name as a project's.
    let is_users = Client::Opencode.file().is_ok_and(|users| users.parent() == Some(folder));
    (PROJECT_FILES.iter().any(|place| file.ends_with(place)) && !is_users).then_some(folder)
}

/// Why a client's file cannot be read. It quotes nothing, since the file holds secrets.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Malformed {
    #[error("line {line} is not valid {format} ({cause}); {remedy}")]
    Syntax { format: &'static str, line: usize, cause: String, remedy: &'static str },
    #[error("{0} is not a table of names and values; correct it")]
    Shape(String),
}

impl Malformed {
    fn json(text: &str, error: &ParseError) -> Self {
        Self::syntax("JSON", text, error.line_display(), error.kind().to_string().to_lowercase())
    }

    fn toml(text: &str, span: Option<std::ops::Range<usize>>, cause: &str) -> Self {
        let before = text.bytes().take(span.map_or(0, |span| span.start));
        let line = before.filter(|byte| *byte == b'\n').count() + 1;
        Self::syntax("TOML", text, line, cause.to_owned())
    }

    fn syntax(format: &'static str, text: &str, line: usize, cause: String) -> Self {
        let remedy = text.lines().nth(line.saturating_sub(1)).and_then(pasted::remedy);
        Self::Syntax { format, line, cause, remedy: remedy.unwrap_or("correct it") }
    }
}

/// Reads TOML, or JSON as editors do: with comments and trailing commas.
pub(crate) fn parse(path: &Path, text: &str) -> Result<Value, Malformed> {
    if path.file_name().unwrap_or_default().to_string_lossy().to_lowercase().contains(".toml") {
        toml::from_str(text).map_err(|error| Malformed::toml(text, error.span(), error.message()))
    } else {
        jsonc_parser::parse_to_serde_value(text, &ParseOptions::default())
            .map_err(|error| Malformed::json(text, &error))
    }
}

/// How a client is to start a server.
pub(crate) struct Launch {
    pub(crate) command: String,
    pub(crate) args: Vec<String>,
    pub(crate) env: BTreeMap<String, String>,
}

/// A client's file with a server added.
pub(crate) struct Connected {
    pub(crate) text: String,
    /// The client's own servers that are now tools, whether or not they were removed.
    pub(crate) doubles: Vec<String>,
}

/// What to do to a client's list of servers.
pub(crate) struct Change<'a> {
    /// The project in Claude Code's file whose list this is. `None` is the user-wide list.
    pub(crate) project: Option<&'a Path>,
    pub(crate) name: &'a str,
    pub(crate) launch: Launch,
    pub(crate) is_double: &'a dyn Fn(&str) -> bool,
    pub(crate) remove_doubles: bool,
}

impl Client {
    /// The file that holds the user's servers for all projects.
    pub(crate) fn file(self) -> Result<PathBuf> {
        let xdg = Xdg::new().context("there is no home folder; name the client's file")?;
        let chosen = |name| env::var_os(name).filter(|it| !it.is_empty()).map(PathBuf::from);
        let home = xdg.home_dir().to_owned();
        Ok(match self {
            Self::ClaudeCode => chosen("CLAUDE_CONFIG_DIR").unwrap_or(home).join(".claude.json"),
            Self::ClaudeDesktop => xdg.config_dir().join("Claude/claude_desktop_config.json"),
            Self::Codex => chosen("CODEX_HOME").unwrap_or(home.join(".codex")).join("config.toml"),
            Self::Cursor => home.join(".cursor/mcp.json"),
            Self::Gemini => chosen("GEMINI_CLI_HOME").unwrap_or(home).join(".gemini/settings.json"),
            Self::Opencode => {
                let file = xdg.config_dir().join("opencode/opencode.json");
                Some(file.with_extension("jsonc")).filter(|it| it.exists()).unwrap_or(file)
            }
            Self::Vscode => xdg.config_dir().join("Code/User/mcp.json"),
            Self::Windsurf => home.join(".codeium/windsurf/mcp_config.json"),
            Self::Zed => xdg.config_dir().join("zed/settings.json"),
        })
    }

    /// Everything else in the file is kept, including the other keys of an entry of that name.
    pub(crate) fn connect(self, text: &str, change: &Change) -> Result<Connected, Malformed> {
        let Launch { command, args, .. } = &change.launch;
        let plain = vec![("command", json!(command)), ("args", json!(args))];
        let typed = [vec![("type", json!("stdio"))], plain.clone()].concat();
        let (list, keys, env) = match self {
            Self::Codex => return connect_toml(text, change),
            Self::ClaudeCode | Self::Cursor => ("mcpServers", typed, "env"),
            Self::ClaudeDesktop | Self::Gemini | Self::Windsurf => ("mcpServers", plain, "env"),
            Self::Opencode => {
                let line: Vec<_> = [command].into_iter().chain(args).collect();
                ("mcp", vec![("type", json!("local")), ("command", json!(line))], "environment")
            }
            Self::Vscode => ("servers", typed, "env"),
            Self::Zed => ("context_servers", plain, "env"),
        };
        connect_json(text, &JsonEntry { list, keys, env }, change)
    }
}

/// An entry in one client's format.
struct JsonEntry {
    /// The key of the list of servers.
    list: &'static str,
    keys: Vec<(&'static str, Value)>,
    /// The key of the entry's variables.
    env: &'static str,
}

impl Change<'_> {
    fn doubles(&self, names: impl Iterator<Item = String>) -> Vec<String> {
        let doubles = names.filter(|name| name != self.name && (self.is_double)(name));
        Vec::from_iter(doubles.collect::<BTreeSet<_>>())
    }
}

fn connect_json(text: &str, new: &JsonEntry, change: &Change) -> Result<Connected, Malformed> {
    let shape = |what: &str| Malformed::Shape(what.to_owned());
    let root = CstRootNode::parse(text, &ParseOptions::default())
        .map_err(|error| Malformed::json(text, &error))?;
    let mut part = root.object_value_or_create().ok_or_else(|| shape("the file"))?;
    if let Some(project) = change.project.map(Path::to_string_lossy) {
        let own = part.object_value("projects").and_then(|all| all.object_value(&project));
        part = own.ok_or_else(|| shape(&project))?;
    }
    let servers = part.object_value_or_create(new.list).ok_or_else(|| shape(new.list))?;
    let entry = servers.object_value_or_create(change.name).ok_or_else(|| shape(change.name))?;
    new.keys.iter().for_each(|(key, value)| set_json(&entry, key, value));
    for (name, value) in &change.launch.env {
        set_json(&entry.object_value_or_set(new.env), name, &json!(value));
    }
    // If Gemini CLI has this list, it starts no server that is missing from it.
    if let Some(allowed) = part.object_value("mcp").and_then(|it| it.array_value("allowed")) {
        let names: Vec<_> = allowed.elements().iter().map(json_value).collect();
        if !names.is_empty() && !names.contains(&Some(json!(change.name))) {
            allowed.append(change.name.into());
        }
    }
    let doubles = change.doubles(servers.properties().iter().filter_map(|it| it.decoded_name()));
    if change.remove_doubles {
        doubles.iter().filter_map(|name| servers.get(name)).for_each(|it| it.remove());
    }
    Ok(Connected { text: root.to_string(), doubles })
}

/// Sets a text or a list of texts. An equal value keeps its layout and its comments.
fn set_json(object: &CstObject, key: &str, value: &Value) {
    let text = |value: &Value| CstInputValue::from(value.as_str().unwrap_or_default());
    let input = match value.as_array() {
        Some(items) => CstInputValue::Array(items.iter().map(text).collect()),
        None => text(value),
    };
    let Some(old) = object.get(key) else { return drop(object.append(key, input)) };
    if old.value().as_ref().and_then(json_value).as_ref() != Some(value) {
        old.set_value(input);
    }
}

fn json_value(node: &CstNode) -> Option<Value> {
    parse(Path::new(""), &node.to_string()).ok()
}

fn connect_toml(text: &str, change: &Change) -> Result<Connected, Malformed> {
    let shape = |what: &str| Malformed::Shape(what.to_owned());
    let mut document = text
        .parse::<DocumentMut>()
        .map_err(|error| Malformed::toml(text, error.span(), error.message()))?;
    let servers = document.entry("mcp_servers").or_insert_with(headless_table);
    let is_inline = servers.is_inline_table();
    let servers = servers.as_table_like_mut().ok_or_else(|| shape("mcp_servers"))?;
    let new = if is_inline { InlineTable::new().into() } else { toml_edit::table() };
    let entry = servers.entry(change.name).or_insert(new);
    if !entry.is_table_like() || entry.get("env").is_some_and(|env| !env.is_table_like()) {
        return Err(shape(change.name));
    }
    let Launch { command, args, env } = &change.launch;
    set(&mut entry["command"], command.into());
    set(&mut entry["args"], args.iter().collect());
    env.iter().for_each(|(name, value)| set(&mut entry["env"][name], value.into()));
    let doubles = change.doubles(servers.iter().map(|(name, _)| name.to_owned()));
    if change.remove_doubles {
        doubles.iter().for_each(|name| drop(servers.remove(name)));
    }
    Ok(Connected { text: document.to_string(), doubles })
}

/// A table that has no `[header]` of its own while it holds only tables.
pub(crate) fn headless_table() -> Item {
    let mut table = Table::new();
    table.set_implicit(true);
    table.into()
}

/// Keeps the comment after the old value.
fn set(item: &mut Item, mut value: toml_edit::Value) {
    if let Some(old) = item.as_value() {
        *value.decor_mut() = old.decor().clone();
    }
    *item = value.into();
}
