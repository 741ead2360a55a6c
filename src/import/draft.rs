//! A tool that is being put together.

use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use purser_wire::payload::secret::Secret;
use toml_edit::{InlineTable, Table, Value};

use super::host::{Host, Text};
use super::secrecy::{is_secret, is_secret_name};
use super::{Credential, Skip, Tool, skip, unique, words};

/// A container has its own, and the host's would open a way out of it.
const SYSTEM_FOLDERS: [&str; 6] = ["/dev", "/proc", "/run", "/sys", "/var/run", "/opt/package"];
/// They describe the host, and would mislead a program in a container.
const HOST_VARIABLES: [&str; 6] = ["PATH", "HOME", "NODE_PATH", "NVM_DIR", "SHELL", "TMPDIR"];
const LOOPBACK: [&str; 3] = ["localhost", "127.0.0.1", "host.docker.internal"];

/// What a tool runs on, which decides what becomes of its arguments and variables.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Base {
    /// Its paths are the host's, and its interpreter fills secrets into its arguments.
    Package,
    /// Its paths are the host's.
    Host,
    /// Its paths are its own.
    Image,
}

pub(super) struct Draft<'a> {
    pub(super) host: &'a Host,
    /// An argument that is mounted already, and that the tool must not be able to change.
    pub(super) script: Option<PathBuf>,
    tool: Tool,
    volumes: Vec<(String, String)>,
    tables: [(&'static str, Table); 3],
}

impl<'a> Draft<'a> {
    pub(super) fn new(name: String, host: &'a Host) -> Self {
        let tool = Tool { name, table: Table::new(), secrets: Vec::new(), notes: Vec::new() };
        let tables = ["env", "headers", "secrets"].map(|key| (key, Table::new()));
        Self { host, script: None, tool, volumes: Vec::new(), tables }
    }

    pub(super) fn finish(mut self) -> Tool {
        if !self.volumes.is_empty() {
            self.set("volumes", Value::from_iter(self.volumes.iter().map(|(_, volume)| volume)));
        }
        for (key, mut table) in self.tables.into_iter().filter(|(_, table)| !table.is_empty()) {
            table.set_dotted(true);
            self.tool.table.insert(key, table.into());
        }
        self.tool
    }

    pub(super) fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.tool.table.insert(key, toml_edit::value(value));
    }

    /// Sets `table.key`.
    pub(super) fn set_in(&mut self, table: &str, key: &str, value: impl Into<Value>) {
        if let Some((_, table)) = self.tables.iter_mut().find(|(name, _)| *name == table) {
            table.insert(key, toml_edit::value(value));
        }
    }

    pub(super) fn note(&mut self, note: impl Into<String>) {
        let note = note.into();
        if !self.tool.notes.contains(&note) {
            self.tool.notes.push(note);
        }
    }

    /// Adds a secret that was found in `place`. An agent binds the secrets of all its tools in one
    /// table, so its name starts with the tool's.
    pub(super) fn secret(&mut self, place: &str, goes_to: InlineTable, text: &Text) {
        let start = format!("{}_", self.tool.name.to_uppercase());
        let place = words(place).collect::<Vec<_>>().join("_").to_uppercase();
        let mut name = format!("{start}{}", place.strip_prefix(&start).unwrap_or(&place));
        while self.tool.secrets.iter().any(|secret| secret.name == name) {
            name.push('_');
        }
        let value = match &text.gap {
            None => Ok(Secret::from_text(&text.value)),
            Some(gap) if *gap == text.value => Err(gap.clone()),
            Some(gap) => Err(format!("the whole text that has {gap} in it")),
        };
        self.set_in("secrets", &name, goes_to);
        self.tool.secrets.push(Credential { name, place, value });
    }

    pub(super) fn variable(&mut self, base: Base, name: &str, text: &Text) {
        if base != Base::Image && HOST_VARIABLES.contains(&name) {
            return self.note(format!("its {name} is left out, since the container has its own"));
        }
        self.notice_loopback(text);
        match self.setting(base, name, text) {
            Some(value) => self.set_in("env", name, value),
            None => self.secret(name, InlineTable::from_iter([("env", name)]), text),
        }
    }

    /// Sets `args`.
    pub(super) fn arguments(&mut self, base: Base, arguments: &[Text]) -> Result<(), Skip> {
        let (mut carried, mut option) = (Vec::new(), "");
        for argument in arguments {
            self.notice_loopback(argument);
            let is_name =
                |name: &str| name.chars().all(|c| c.is_alphanumeric() || "-_.".contains(c));
            let is_option = argument.value.starts_with('-');
            // Base64 ends in `=`, so a word after an option is never split.
            let pair = argument.split_once('=').filter(|(name, _)| is_name(name) && is_option);
            let (name, start, text) = match pair {
                Some((name, value)) => (name, format!("{name}="), value),
                None if argument.value.starts_with("--") => ("", String::new(), argument.clone()),
                None => (option, String::new(), argument.clone()),
            };
            let (value, is_setting) = match self.setting(base, name, &text) {
                Some(value) => (value, true),
                None if base == Base::Package => (self.secret_argument(name, &text), false),
                None => {
                    return skip(format!(
                        "its argument {} looks like a secret, which every process list would show; \
                         pass that in a variable, or use the server's npm or PyPI package",
                        carried.len() + 1
                    ));
                }
            };
            option = if is_option && is_setting && start.is_empty() { &argument.value } else { "" };
            carried.push(start + &value);
        }
        if !carried.is_empty() {
            self.set("args", Value::from_iter(carried));
        }
        Ok(())
    }

    fn secret_argument(&mut self, option: &str, text: &Text) -> String {
        let name = ["ARG"].into_iter().chain(words(option)).collect::<Vec<_>>().join("_");
        let is_taken = |name: &str| self.tool.secrets.iter().any(|secret| secret.place == name);
        let name = unique(&name.to_uppercase(), '_', is_taken);
        self.secret(&name, InlineTable::from_iter([("env", &name)]), text);
        format!("${{{name}}}")
    }

    /// The value as the config may hold it, unless it is a secret. A path of the host is mounted.
    fn setting(&mut self, base: Base, name: &str, text: &Text) -> Option<String> {
        let path = self.host.path(&text.value).filter(|_| base != Base::Image);
        if let Some(path) = path.as_ref().filter(|path| path.exists()) {
            if self.script.as_ref() != Some(path) {
                self.mirror(path, is_secret_name(name) && path.is_file());
            }
            return Some(path.display().to_string());
        }
        if is_secret(name, text) {
            return None;
        }
        if base != Base::Image && (path.is_some() || text.value.starts_with('.')) {
            self.note(format!(
                "{} was not found, so it is not mounted, and what is written there is not kept; add it to `volumes`",
                text.value
            ));
        }
        Some(text.value.clone())
    }

    /// Mounts a path of the host under the same name.
    pub(super) fn mirror(&mut self, path: &Path, read_only: bool) {
        if !["/usr", "/bin", "/lib"].iter().any(|folder| path.starts_with(folder)) {
            self.mount(path, &path.display().to_string(), read_only || path.starts_with("/etc"));
        }
    }

    pub(super) fn mount(&mut self, path: &Path, inside: &str, read_only: bool) {
        let (real, shown) = (path.canonicalize().unwrap_or(path.to_owned()), path.display());
        let is_system = real.parent().is_none()
            || SYSTEM_FOLDERS
                .iter()
                .any(|it| real.starts_with(it) && !real.starts_with("/run/media"))
            || real.metadata().is_ok_and(|file| file.file_type().is_socket());
        if is_system {
            return self
                .note(format!("{shown} is not mounted, since it leads out of the container"));
        }
        self.note(match (real.exists(), read_only) {
            (false, _) => format!("{shown} does not exist; create it, or the tool will not start"),
            (true, true) => format!("it can read {shown}"),
            (true, false) if real.is_file() => format!(
                "it can read and change {shown}, but not replace it or keep a file beside it, as a \
                 database's journal; for that, put its folder in `volumes`"
            ),
            (true, false) => format!("it can read and change {shown}"),
        });
        self.volume(&shown.to_string(), inside, read_only);
    }

    pub(super) fn volume(&mut self, source: &str, inside: &str, read_only: bool) {
        if !self.volumes.iter().any(|(other, _)| other == inside) {
            let mode = if read_only { ":ro" } else { "" };
            self.volumes.push((inside.to_owned(), format!("{source}:{inside}{mode}")));
        }
    }

    /// Sets `variable` to a file in a volume of the tool's own.
    pub(super) fn save_in_volume(&mut self, variable: &str, file: &str) {
        let volume = format!("{}-data", self.tool.name);
        self.volume(&volume, "/data", false);
        self.set_in("env", variable, format!("/data/{file}"));
        self.note(format!("it saves {file} in the volume {volume}, which starts empty"));
    }

    fn notice_loopback(&mut self, text: &Text) {
        if let Some(host) = LOOPBACK.iter().find(|host| text.value.contains(**host)) {
            self.note(format!("it names {host}; list what it may reach there in `network`"));
        }
    }
}
