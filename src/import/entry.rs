//! One server's entry, in any client's spelling.

use std::collections::BTreeMap;
use std::fs;

use serde_json::Value;

use super::draft::Draft;
use super::host::{Host, Text};
use super::{Skip, Tool, docker, local, package, remote, skip};

/// Keys that change nothing about the server.
const LABELS: [&str; 6] = ["description", "gallery", "name", "source", "version", "enabled"];

pub(super) type Variables = BTreeMap<String, Text>;

/// The keys that have not been read yet.
pub(super) struct Entry(serde_json::Map<String, Value>);

impl Entry {
    /// The first of `keys` that is there.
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

pub(super) fn read(name: String, entry: &Value, host: &Host) -> Result<Tool, Skip> {
    if entry["disabled"] == true || entry["enabled"] == false {
        return skip("it is switched off");
    }
    let Some(keys) = entry.as_object() else { return skip("it is not a server's entry") };
    let mut entry = Entry(keys.clone());
    // Zed nests `path`, `args` and `env` in the command.
    if let Some(Value::Object(nested)) = keys.get("command") {
        entry.0.remove("command");
        entry.0.extend(nested.clone());
    }
    let folder = entry.text(&["cwd"])?.map(|cwd| host.expand(&cwd)).transpose()?;
    let folder = folder.and_then(|folder| host.path(&folder.value));
    let host = &folder.as_ref().map_or_else(|| host.clone(), |folder| host.in_project(folder));

    let mut draft = Draft::new(name, host);
    let kind = entry.text(&["type", "transport", "transportType"])?.unwrap_or_default();
    match entry.text(&["url", "serverUrl", "httpUrl", "uri"])? {
        Some(url) => remote::read(&mut draft, &host.expand(&url)?, &kind, &mut entry)?,
        None => program(&mut draft, &mut entry)?,
    }
    if let Some(folder) = folder {
        let folder = folder.display();
        draft.note(format!("it ran in {folder}; if it needs that, set `volumes` and `workdir`"));
    }
    limits(&mut draft, &mut entry)?;
    entry.0.retain(|key, value| !LABELS.contains(&key.as_str()) && says_something(value));
    entry.0.keys().for_each(|key| draft.note(format!("its `{key}` is left out")));
    Ok(draft.finish())
}

fn says_something(value: &Value) -> bool {
    match value {
        Value::Array(items) => !items.is_empty(),
        Value::Object(table) => !table.is_empty(),
        other => !other.is_null() && *other != false,
    }
}

fn program(draft: &mut Draft, entry: &mut Entry) -> Result<(), Skip> {
    let host = draft.host;
    let mut variables = match entry.text(&["envFile"])? {
        Some(file) => variables_in(&host.expand(&file)?, host, true)?,
        None => Variables::new(),
    };
    for name in entry.list(&["env_vars"])?.unwrap_or_default() {
        variables.insert(name.clone(), host.expand(&format!("${{{name}}}"))?);
    }
    variables.extend(entry.table(&["env", "environment"], host)?);

    let words = command_line(entry)?.into_iter().map(|word| host.expand(&word));
    let words = words.collect::<Result<Vec<_>, _>>()?;
    let mut words = words.as_slice();
    loop {
        let [program, arguments @ ..] = words else {
            return skip("it has neither a command nor a URL");
        };
        let name = program.known()?.rsplit(['/', '\\']).next().unwrap_or_default();
        let name = name.trim_end_matches(".exe").trim_end_matches(".cmd");
        words = match (name, program.split_once('='), arguments) {
            (_, Some((name, value)), _) => {
                variables.insert(name.to_owned(), value);
                arguments
            }
            ("env", ..) => arguments,
            ("cmd", _, [switch, rest @ ..]) if switch.value.eq_ignore_ascii_case("/c") => rest,
            ("purser", ..) if arguments.iter().any(|word| word.value == "mcp") => {
                return skip("it is Purser itself");
            }
            ("docker" | "podman" | "nerdctl", ..) => {
                return docker::read(draft, arguments, &variables);
            }
            _ => {
                return match package::runner(name, arguments) {
                    Some((ecosystem, rest)) => package::read(draft, ecosystem, rest, &variables),
                    None => local::read(draft, &program.value, arguments, &variables),
                };
            }
        };
    }
}

fn command_line(entry: &mut Entry) -> Result<Vec<String>, Skip> {
    let arguments = entry.list(&["args"])?.unwrap_or_default();
    let command = if entry.0.get("command").is_some_and(Value::is_array) {
        entry.list(&["command"])?.unwrap_or_default()
    } else {
        match entry.text(&["command", "path"])? {
            // Some clients take a whole command line here.
            Some(line) if !line.contains('\\') && !fs::exists(&line).unwrap_or(false) => {
                shlex::split(&line).ok_or(Skip("its command has an open quote; close it".into()))?
            }
            program => program.into_iter().collect(),
        }
    };
    Ok(if command.is_empty() { command } else { [command, arguments].concat() })
}

/// The `NAME=value` lines of a file. To Docker, quotes are part of a value.
pub(super) fn variables_in(file: &Text, host: &Host, unquote: bool) -> Result<Variables, Skip> {
    let name = file.known()?;
    let path = host.path(name).or_else(|| host.path(&format!("./{name}")));
    let text = fs::read_to_string(path.unwrap_or_default())
        .map_err(|error| Skip(format!("its variables in {name} cannot be read: {error}")))?;
    let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim_start);
    let pairs = lines.filter(|line| !line.starts_with('#')).filter_map(|it| it.split_once('='));
    let pairs = pairs.map(|(name, value)| {
        let value = if unquote { unquoted(value.trim()) } else { value };
        (name.trim_start_matches("export ").trim().to_owned(), value.into())
    });
    Ok(pairs.collect())
}

fn unquoted(value: &str) -> &str {
    let inside = |quote| Some(value.strip_prefix(quote)?.split_once(quote)?.0);
    let bare = || value.split(" #").next().unwrap_or_default().trim_end();
    inside('"').or_else(|| inside('\'')).unwrap_or_else(bare)
}

fn limits(draft: &mut Draft, entry: &mut Entry) -> Result<(), Skip> {
    for (key, theirs) in [("start_timeout", "startup_timeout_sec"), ("timeout", "tool_timeout_sec")]
    {
        if let Some(seconds) = entry.text(&[theirs])? {
            draft.set(key, format!("{}s", seconds.trim_end_matches(".0")));
        }
    }
    if let Some(names) = entry.list(&["enabled_tools", "includeTools"])? {
        draft.set("allow", toml_edit::Value::from_iter(names));
    }
    let denied = entry.list(&["disabled_tools", "excludeTools", "disabledTools"])?;
    if let Some(names) = denied.filter(|names| !names.is_empty()) {
        draft.set("deny", toml_edit::Value::from_iter(names));
    }
    Ok(())
}

/// Takes the next option off `words`, with its value unless `is_switch`. `None` at the first word
/// that is no option.
pub(super) fn option<'a>(
    words: &mut &'a [Text],
    is_switch: impl Fn(&str) -> bool,
) -> Option<(&'a str, Text)> {
    let word = words.first().filter(|word| word.value.starts_with('-'))?;
    words.split_off_first();
    match word.value.as_str() {
        "--" => None,
        name if is_switch(name) => Some((name, Text::default())),
        // As in `-eNAME=value`.
        name if name.len() > 2 && name.as_bytes()[1].is_ascii_alphabetic() => {
            let value = name[2..].trim_start_matches('=').to_owned();
            Some((&name[..2], Text { value, ..word.clone() }))
        }
        name => word.split_once('=').or_else(|| Some((name, words.split_off_first()?.clone()))),
    }
}
