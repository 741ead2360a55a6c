//! Turns a client's entry into one that runs `purser mcp`, and back.
//!
//! Only the keys that say how a server is reached change. The others, such as lists of disabled
//! tools, stay in force.

use std::env;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::{Map, Value, json};

use super::Client;

/// The keys with which any client starts or reaches a server, besides [`LOGIN_KEYS`].
const LAUNCH_KEYS: &str = "type transport transportType command path args cwd env environment \
    envFile env_vars url httpUrl serverUrl uri headers http_headers env_http_headers \
    bearer_token_env_var scopes oauth_resource targetAudience targetServiceAccount";
/// The keys with which a client logs in to a server. `import` carries over only OAuth settings.
const LOGIN_KEYS: &str =
    "auth authProviderType bearer_token headersHelper http_headers_helper oauth";

/// Some clients start servers with few variables. Purser needs these to find its state and systemd.
const VARIABLES: [&str; 3] = ["XDG_CONFIG_HOME", "XDG_STATE_HOME", "XDG_RUNTIME_DIR"];

/// What an entry that runs `purser mcp` serves.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Served {
    pub(crate) config: Option<String>,
    pub(crate) agent: String,
    /// `None` for all the agent's tools, merged.
    pub(crate) tool: Option<String>,
}

impl Served {
    pub(crate) fn new(config: &Path, agent: &str, tool: Option<&str>) -> Result<Self> {
        Ok(Self { config: Some(text(config)?), agent: agent.into(), tool: tool.map(String::from) })
    }

    /// `None` if the entry runs something else.
    pub(crate) fn by(entry: &Value) -> Option<Self> {
        let parts = [&entry["command"], &entry["args"]].into_iter().filter(|it| !it.is_null());
        let words = parts.flat_map(|it| it.as_array().map_or(std::slice::from_ref(it), |it| it));
        let words: Vec<_> = words.map(Value::as_str).collect::<Option<_>>()?;
        let (program, config, rest) = match &words[..] {
            [program, "-c" | "--config", config, rest @ ..] => (program, Some(*config), rest),
            [program, rest @ ..] => (program, None, rest),
            [] => return None,
        };
        let (agent, tool) = match rest {
            ["mcp", agent] => (*agent, None),
            ["mcp", agent, "--tool", tool] => (*agent, Some(*tool)),
            _ => return None,
        };
        let program = Path::new(program);
        let is_purser =
            program.ends_with("purser") || env::current_exe().is_ok_and(|own| own == program);
        is_purser.then(|| Self {
            config: config.map(String::from),
            agent: agent.into(),
            tool: tool.map(String::from),
        })
    }

    /// The paths are absolute, since a desktop program has neither the shell's PATH nor its working
    /// folder.
    fn command_line(&self) -> Result<Vec<String>> {
        let mut line = vec![text(&env::current_exe()?)?];
        line.extend(self.config.iter().flat_map(|config| ["-c".into(), config.clone()]));
        line.extend(["mcp".into(), self.agent.clone()]);
        line.extend(self.tool.iter().flat_map(|tool| ["--tool".into(), tool.clone()]));
        Ok(line)
    }
}

fn text(path: &Path) -> Result<String> {
    let text = path.to_str().map(String::from);
    text.with_context(|| format!("{} is not UTF-8; move it", path.display()))
}

/// Whether the client signs in to this server with OAuth, and any other key with which it logs in.
pub(crate) fn logins(entry: &Value) -> (bool, Option<&'static str>) {
    let is_on = |value: &Value| !value.is_null() && *value != false && value["enabled"] != false;
    let mut keys = LOGIN_KEYS.split(' ').filter(|key| is_on(&entry[key]));
    let is_oauth = |key: &&str| ["auth", "oauth"].contains(key) && entry[key].is_object();
    (keys.clone().any(|key| is_oauth(&key)), keys.find(|key| !is_oauth(key)))
}

fn is_launch_key(key: &str) -> bool {
    LAUNCH_KEYS.split(' ').chain(LOGIN_KEYS.split(' ')).any(|it| it == key)
}

impl Client {
    /// The entry that takes the place of `old`.
    pub(crate) fn connected(self, old: Option<&Value>, served: &Served) -> Result<Value> {
        let mut entry = old.and_then(Value::as_object).cloned().unwrap_or_default();
        let was_connected = old.and_then(Served::by).is_some();
        entry.retain(|key, _| was_connected || !is_launch_key(key));
        let line = served.command_line()?;
        if self == Self::Opencode {
            entry.insert("command".into(), json!(line));
        } else {
            entry.insert("command".into(), json!(line[0]));
            entry.insert("args".into(), json!(line[1..]));
        }
        entry.extend(self.entry_type().map(|kind| ("type".into(), json!(kind))));
        let set =
            VARIABLES.iter().filter_map(|it| Some((it.to_string(), json!(env::var(it).ok()?))));
        self.add_variables(&mut entry, set.collect());
        for &(key, limit) in self.entry_limits() {
            // A limit that the user has lowered since the last `connect` stays.
            let old = entry.get(key).and_then(Value::as_f64);
            if old.is_none_or(|old| old < f64::from(limit) && !was_connected) {
                entry.insert(key.into(), json!(limit));
            }
        }
        Ok(entry.into())
    }

    /// The `original` entry, with the changes that the user has made to `present` since `connect`
    /// wrote it.
    pub(crate) fn restored(self, present: &Value, original: &Value) -> Value {
        let Some(original) = original.as_object() else { return original.clone() };
        let mut entry = present.as_object().cloned().unwrap_or_default();
        let mut added = match entry.remove(self.variables_key()) {
            Some(Value::Object(variables)) => variables,
            _ => Map::new(),
        };
        added.retain(|name, _| !VARIABLES.contains(&name.as_str()));
        // Codex refuses an entry that has both a URL and a program's keys, such as `cwd`.
        let is_program = original.contains_key("command");
        entry.retain(|key, _| match key.as_str() {
            "type" | "command" | "args" => false,
            key => is_program || !is_launch_key(key),
        });
        let mut limits = self.entry_limits().to_vec();
        limits.retain(|(key, limit)| present[key] == *limit && entry.remove(*key).is_some());
        for (key, value) in original {
            if is_launch_key(key) || limits.iter().any(|(limit, _)| limit == key) {
                entry.entry(key).or_insert(value.clone());
            }
        }
        if is_program {
            self.add_variables(&mut entry, added);
        }
        entry.into()
    }

    fn add_variables(self, entry: &mut Map<String, Value>, mut new: Map<String, Value>) {
        if new.is_empty() {
            return;
        }
        match entry.entry(self.variables_key()).or_insert(Value::Null) {
            Value::Object(variables) => variables.append(&mut new),
            other => *other = new.into(),
        }
    }

    fn variables_key(self) -> &'static str {
        if self == Self::Opencode { "environment" } else { "env" }
    }

    fn entry_type(self) -> Option<&'static str> {
        match self {
            Self::ClaudeCode | Self::Cursor | Self::Vscode => Some("stdio"),
            Self::Opencode => Some("local"),
            Self::ClaudeDesktop | Self::Codex | Self::Gemini | Self::Windsurf | Self::Zed => None,
        }
    }

    /// An entry's time limits. They leave room for the daemon to start, and let a tool's own
    /// `timeout` decide when a call ends.
    fn entry_limits(self) -> &'static [(&'static str, u32)] {
        match self {
            Self::Codex => &[("startup_timeout_sec", 120), ("tool_timeout_sec", 3600)],
            Self::ClaudeCode | Self::Gemini | Self::Opencode => &[("timeout", 3_600_000)],
            // In seconds. This is the most that Zed accepts.
            Self::Zed => &[("timeout", 600)],
            Self::ClaudeDesktop | Self::Cursor | Self::Vscode | Self::Windsurf => &[],
        }
    }

    /// A time limit at the top of the file. Without it, Codex starts a turn after 1 s, with only
    /// the servers that are ready by then.
    pub(crate) fn file_limit(self) -> Option<(&'static str, Value)> {
        (self == Self::Codex).then(|| ("mcp_optional_startup_grace_ms", json!(30_000)))
    }
}
