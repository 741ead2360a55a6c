//! The MCP clients that Purser knows, and their files.

mod document;
mod entry;

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::ValueEnum;
use etcetera::BaseStrategy;
use etcetera::base_strategy::Xdg;
use jsonc_parser::ParseOptions;
use jsonc_parser::errors::ParseError;
use serde_json::Value;

pub(crate) use self::document::{Document, headless_table};
pub(crate) use self::entry::{Served, logins};
use crate::pasted;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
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

/// The files in which clients list a project's servers, relative to the project's folder.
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
    // A variable such as `CODEX_HOME` can put a user-wide file in any folder.
    let is_usual = |client: &Client| client.file().is_ok_and(|usual| usual == file);
    let folder = file.parent().filter(|_| !Client::value_variants().iter().any(is_usual))?;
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

    /// The key of its list of servers.
    pub(crate) fn list_key(self) -> &'static str {
        match self {
            Self::Codex => "mcp_servers",
            Self::Opencode => "mcp",
            Self::Vscode => "servers",
            Self::Zed => "context_servers",
            Self::ClaudeCode
            | Self::ClaudeDesktop
            | Self::Cursor
            | Self::Gemini
            | Self::Windsurf => "mcpServers",
        }
    }
}
