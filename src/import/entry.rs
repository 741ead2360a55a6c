//! One server's entry, in any client's format.

use purser_daemon::config::NameFilter;
use serde_json::Value;

use super::draft::Draft;
use super::host::{Host, Variables};
use super::{Skip, Tool, command, remote, skip};

/// Keys that change nothing about the server.
const LABELS: [&str; 6] = ["description", "gallery", "name", "source", "version", "enabled"];

/// The keys that have not been read yet.
pub(super) struct Entry(serde_json::Map<String, Value>);

impl Entry {
    /// Removes the first of `keys` that is present, and returns its value.
    pub(super) fn take(&mut self, keys: &[&str]) -> Option<Value> {
        keys.iter().find_map(|key| self.0.remove(*key).filter(|value| !value.is_null()))
    }

    pub(super) fn text(&mut self, keys: &[&str]) -> Result<Option<String>, Skip> {
        self.take(keys).map(|value| scalar(keys[0], &value)).transpose()
    }

    fn list(&mut self, keys: &[&str]) -> Result<Option<Vec<String>>, Skip> {
        let read = |value| match value {
            Value::Array(items) => items.iter().map(|item| scalar(keys[0], item)).collect(),
            _ => skip(format!("its `{}` is not a list; correct it", keys[0])),
        };
        self.take(keys).map(read).transpose()
    }

    pub(super) fn table(&mut self, keys: &[&str], host: &Host) -> Result<Variables, Skip> {
        match self.take(keys) {
            None => Ok(Variables::new()),
            Some(Value::Object(table)) => (table.into_iter().filter(|(_, value)| !value.is_null()))
                .map(|(name, value)| Ok((name, host.expand(&scalar(keys[0], &value)?)?)))
                .collect(),
            Some(_) => skip(format!("its `{}` is not a table; correct it", keys[0])),
        }
    }
}

fn scalar(key: &str, value: &Value) -> Result<String, Skip> {
    match value {
        Value::String(text) => Ok(text.clone()),
        Value::Number(_) | Value::Bool(_) => Ok(value.to_string()),
        _ => skip(format!("its `{key}` holds something that is not text; correct it")),
    }
}

pub(super) fn read(
    name: String,
    entry: &Value,
    filter: NameFilter,
    host: &Host,
) -> Result<Tool, Skip> {
    let Some(keys) = entry.as_object() else { return skip("it is not a server's entry") };
    let mut entry = Entry(keys.clone());
    // Zed nests `path`, `args` and `env` in `command`. Others nest `type` and `url` in `transport`.
    for key in ["command", "transport"] {
        if let Some(Value::Object(nested)) = keys.get(key) {
            entry.0.remove(key);
            entry.0.extend(nested.clone());
        }
    }
    let mut draft = Draft::new(name, host.clone());
    let kind = entry.text(&["type", "transport", "transportType"])?.unwrap_or_default();
    match entry.text(&["httpUrl", "url", "serverUrl", "uri"])? {
        Some(url) => remote::read(&mut draft, &host.expand(&url)?, &kind, &mut entry)?,
        None => program(&mut draft, &mut entry, host)?,
    }
    limits(&mut draft, &mut entry, filter)?;
    entry.0.retain(|key, value| !LABELS.contains(&key.as_str()) && says_something(value));
    entry.0.keys().for_each(|key| draft.note(format!("its `{key}` is left out")));
    draft.finish()
}

fn says_something(value: &Value) -> bool {
    match value {
        Value::Array(items) => !items.is_empty(),
        Value::Object(table) => !table.is_empty(),
        other => !other.is_null() && *other != false,
    }
}

fn program(draft: &mut Draft, entry: &mut Entry, host: &Host) -> Result<(), Skip> {
    if let Some(folder) = entry.text(&["cwd"])? {
        draft.change_folder(&host.expand(&folder)?)?;
    }
    let mut variables = match entry.text(&["envFile"])? {
        Some(file) => command::variables_in(&host.expand(&file)?, host, true)?,
        None => Variables::new(),
    };
    for name in inherited(entry)? {
        variables.insert(name.clone(), host.expand(&format!("${{{name}}}"))?);
    }
    variables.extend(entry.table(&["env", "environment"], host)?);
    command::read(draft, &command_line(entry, host)?, variables, host)
}

/// The variables that Codex passes on. Each is a name, or a table with a `name` and a `source`.
fn inherited(entry: &mut Entry) -> Result<Vec<String>, Skip> {
    let name = |item: &Value| match item["source"].as_str() {
        None | Some("local") => scalar("env_vars", item.get("name").unwrap_or(item)),
        Some(_) => skip("it takes a variable from another machine; set that in its `env`"),
    };
    match entry.take(&["env_vars"]) {
        None => Ok(Vec::new()),
        Some(Value::Array(items)) => items.iter().map(name).collect(),
        Some(_) => skip("its `env_vars` is not a list; correct it"),
    }
}

fn command_line(entry: &mut Entry, host: &Host) -> Result<Vec<String>, Skip> {
    let arguments = entry.list(&["args"])?.unwrap_or_default();
    let exists = |line: &str| {
        host.expand(line).ok().and_then(|it| host.resolve(&it.value)).is_some_and(|it| it.exists())
    };
    let command = if entry.0.get("command").is_some_and(Value::is_array) {
        entry.list(&["command"])?.unwrap_or_default()
    } else {
        match entry.text(&["command", "path"])? {
            // Some clients take a whole command line here.
            Some(line) if !line.contains('\\') && !exists(&line) => {
                shlex::split(&line).ok_or(Skip("its command has an open quote; close it".into()))?
            }
            program => program.into_iter().collect(),
        }
    };
    Ok(if command.is_empty() { command } else { [command, arguments].concat() })
}

fn limits(draft: &mut Draft, entry: &mut Entry, filter: NameFilter) -> Result<(), Skip> {
    for (key, theirs) in [("start_timeout", "startup_timeout_sec"), ("timeout", "tool_timeout_sec")]
    {
        if let Some(seconds) = entry.text(&[theirs])? {
            draft.set(key, format!("{}s", seconds.trim_end_matches(".0")));
        }
    }
    if let Some(names) = entry.list(&["enabled_tools", "includeTools"])?.or(filter.allow) {
        draft.set("allow", toml_edit::Value::from_iter(names));
    }
    let denied = entry.list(&["disabled_tools", "excludeTools", "disabledTools"])?;
    denied.into_iter().flatten().chain(filter.deny).for_each(|name| draft.deny(name));
    Ok(())
}
