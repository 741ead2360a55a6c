//! The MCP clients that Purser knows: where their files are, and how a server is added to one.

use std::collections::{BTreeMap, BTreeSet};
use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use etcetera::BaseStrategy;
use etcetera::base_strategy::Xdg;
use jsonc_parser::ParseOptions;
use jsonc_parser::cst::{CstInputValue, CstRootNode};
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
    #[value(alias = "vs-code", alias = "code")]
    Vscode,
}

/// Why a client's file is not understood. It quotes nothing, since the file holds secrets.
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
    /// The servers that Purser has taken over, whether or not they were removed.
    pub(crate) doubles: Vec<String>,
}

/// What to do to a client's list of servers.
pub(crate) struct Change<'a> {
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
            Self::Vscode => xdg.config_dir().join("Code/User/mcp.json"),
        })
    }

    /// Whatever else the file and an earlier entry of that name hold is kept.
    pub(crate) fn connect(self, text: &str, change: &Change) -> Result<Connected, Malformed> {
        match self {
            Self::Codex => connect_toml(text, change),
            Self::Vscode => connect_json(text, "servers", true, change),
            Self::ClaudeCode | Self::Cursor => connect_json(text, "mcpServers", true, change),
            Self::ClaudeDesktop => connect_json(text, "mcpServers", false, change),
        }
    }
}

impl Change<'_> {
    fn doubles(&self, names: impl Iterator<Item = String>) -> Vec<String> {
        let doubles = names.filter(|name| name != self.name && (self.is_double)(name));
        Vec::from_iter(doubles.collect::<BTreeSet<_>>())
    }
}

fn connect_json(
    text: &str,
    key: &str,
    is_typed: bool,
    change: &Change,
) -> Result<Connected, Malformed> {
    let shape = |what: &str| Malformed::Shape(what.to_owned());
    let root = CstRootNode::parse(text, &ParseOptions::default())
        .map_err(|error| Malformed::json(text, &error))?;
    let top = root.object_value_or_create().ok_or_else(|| shape("the file"))?;
    let servers = top.object_value_or_create(key).ok_or_else(|| shape(key))?;
    let entry = servers.object_value_or_create(change.name).ok_or_else(|| shape(change.name))?;
    let Launch { command, args, env } = &change.launch;
    let set = |object: &jsonc_parser::cst::CstObject, key: &str, value: Value| {
        let input = match value.as_array() {
            Some(_) => CstInputValue::Array(args.iter().map(|it| it.as_str().into()).collect()),
            None => value.as_str().unwrap_or_default().into(),
        };
        let Some(old) = object.get(key) else { return drop(object.append(key, input)) };
        let written = old.value().map(|value| value.to_string()).unwrap_or_default();
        if parse(Path::new(""), &written).ok() != Some(value) {
            old.set_value(input);
        }
    };
    if is_typed {
        set(&entry, "type", json!("stdio"));
    }
    set(&entry, "command", json!(command));
    set(&entry, "args", json!(args));
    for (name, value) in env {
        set(&entry.object_value_or_set("env"), name, json!(value));
    }
    // Claude Code keeps each project's servers apart.
    let projects = top.object_value("projects").map(|it| it.properties()).unwrap_or_default();
    let of_projects = projects.iter().filter_map(|it| it.object_value()?.object_value(key));
    let all: Vec<_> =
        [servers].into_iter().chain(of_projects).flat_map(|it| it.properties()).collect();
    let doubles = change.doubles(all.iter().filter_map(|it| it.decoded_name()));
    if change.remove_doubles {
        let is_double = |name: String| doubles.contains(&name);
        all.into_iter()
            .filter(|it| it.decoded_name().is_some_and(is_double))
            .for_each(|it| it.remove());
    }
    Ok(Connected { text: root.to_string(), doubles })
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
