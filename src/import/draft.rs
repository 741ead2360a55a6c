//! A tool that is being built from a server's entry.

use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use purser_wire::payload::package::Package;
use purser_wire::payload::secret::Secret;
use toml_edit::{InlineTable, Table, Value};

use super::host::{Host, NEEDS_PROJECT, Text, Variables};
use super::ports::Ports;
use super::project::{Access, ProjectUse, VARIABLE};
use super::secrecy::{is_secret, is_secret_name};
use super::{Credential, Skip, Tool, is_in, logins, skip, unique, words};

/// Folders that are never mounted. A container has its own, and the host's would let a program escape.
const SYSTEM_FOLDERS: [&str; 6] = ["/dev", "/proc", "/run", "/sys", "/var/run", "/opt/package"];
/// Variables that are left out. They describe the host, and would mislead a program in a container.
const HOST_VARIABLES: [&str; 6] = ["PATH", "HOME", "NODE_PATH", "NVM_DIR", "SHELL", "TMPDIR"];
const PROJECT_FILES: [&str; 2] = ["package.json", "pyproject.toml"];
const SCRIPTS: &str = "js mjs cjs ts mts tsx py";
/// The endings of files in which a server keeps its data.
const DATA_FILES: &str = "db duckdb jsonl sqlite sqlite3";

/// What a tool runs on, which decides what becomes of its arguments and variables.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Base {
    /// A package. Paths refer to the host, and the interpreter fills secrets into the arguments.
    Package,
    /// A program of the host. Paths refer to the host.
    Host,
    /// An image. Paths refer to the image's own files.
    Image,
}

pub(super) struct Draft {
    pub(super) host: Host,
    pub(super) ports: Ports,
    pub(super) project: ProjectUse,
    /// Whether the server needs its working folder, which is then mounted.
    pub(super) needs_folder: bool,
    /// The argument that is the server's own code, which it must not be able to change.
    script: Option<PathBuf>,
    tool: Tool,
    volumes: Vec<Volume>,
    denied: Vec<String>,
    tables: [(&'static str, Table); 4],
}

struct Volume {
    source: String,
    inside: String,
    read_only: bool,
}

impl Draft {
    pub(super) fn new(name: String, host: Host) -> Self {
        Self {
            project: ProjectUse::new(&host),
            host,
            ports: Ports::new(),
            needs_folder: false,
            script: None,
            tool: Tool {
                name,
                table: Table::new(),
                secrets: Vec::new(),
                foreign: Vec::new(),
                client_secret: None,
                notes: Vec::new(),
            },
            volumes: Vec::new(),
            denied: Vec::new(),
            tables: ["env", "headers", "secrets", "oauth"].map(|key| (key, Table::new())),
        }
    }

    pub(super) fn finish(mut self) -> Result<Tool, Skip> {
        self.set_project();
        let volumes = self.volumes.iter().map(|Volume { source, inside, read_only }| {
            format!("{source}:{inside}{}", if *read_only { ":ro" } else { "" })
        });
        self.set_list("volumes", volumes.collect());
        self.set_list("deny", self.denied.clone());
        self.set_network();
        for (key, mut table) in self.tables.into_iter().filter(|(_, table)| !table.is_empty()) {
            table.set_dotted(true);
            self.tool.table.insert(key, table.into());
        }
        // The daemon fills in the project's variable only for a tool with a project, and never in a
        // secret.
        let mut secrets = self.tool.secrets.iter().flat_map(|secret| &secret.value);
        if self.project.access.is_none() && self.tool.table.to_string().contains(VARIABLE)
            || secrets.any(|value| value.expose_text().contains(VARIABLE))
        {
            return skip(NEEDS_PROJECT);
        }
        Ok(self.tool)
    }

    fn set_project(&mut self) {
        let (value, verb) = match self.project.access {
            None => return,
            Some(Access::Read) => ("ro", "read"),
            Some(Access::Write) => ("rw", "read and change"),
        };
        self.set("project", value);
        if let Some(path) = self.project.path.take() {
            self.set("project_path", path);
        }
        self.note(format!(
            "it runs once for each project that uses it, and can {verb} that folder"
        ));
    }

    /// The names of its package, its program and its Python module.
    fn names(&self, arguments: &[Text]) -> Vec<String> {
        let table = &self.tool.table;
        let package = table.get("package").and_then(|it| it.as_str()?.parse::<Package>().ok());
        let program = table.get("command").and_then(|it| it.get(0)?.as_str()?.rsplit('/').next());
        let module = arguments.windows(2).find(|pair| pair[0].value == "-m" && !pair[1].is_foreign);
        let names = [package.as_ref().map(Package::name), program, module.map(|it| &*it[1].value)];
        names.into_iter().flatten().map(|name| name.replace('_', "-")).collect()
    }

    pub(super) fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.tool.table.insert(key, toml_edit::value(value));
    }

    /// Sets `key` unless the list is empty.
    pub(super) fn set_list(&mut self, key: &str, items: Vec<String>) {
        if !items.is_empty() {
            self.set(key, Value::from_iter(items));
        }
    }

    pub(super) fn deny(&mut self, tool: String) {
        self.denied.push(tool);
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
    /// table, so the secret's name starts with the tool's name.
    pub(super) fn secret(&mut self, place: &str, goes_to: InlineTable, text: &Text) {
        let start = format!("{}_", self.tool.name.to_uppercase());
        let place = words(place).collect::<Vec<_>>().join("_").to_uppercase();
        let mut name = format!("{start}{}", place.strip_prefix(&start).unwrap_or(&place));
        while self.tool.secrets.iter().any(|secret| secret.name == name) {
            name.push('_');
        }
        self.set_in("secrets", &name, goes_to);
        self.tool.secrets.push(Credential { name, place, value: secret_value(text) });
    }

    /// Sets the secret of the tool's OAuth client, and returns its vault key.
    pub(super) fn client_secret(&mut self, text: &Text) -> String {
        let (key, place) =
            (format!("{}/oauth-client-secret", self.tool.name), "client secret".into());
        self.tool.client_secret =
            Some(Credential { name: key.clone(), place, value: secret_value(text) });
        key
    }

    pub(super) fn has_secrets(&self) -> bool {
        !self.tool.secrets.is_empty()
    }

    pub(super) fn name(&self) -> &str {
        &self.tool.name
    }

    /// Adds a secret that the config refers to as `${NAME}`, and returns that text. `key` is the key
    /// of the secret's table that holds NAME, and NAME starts with `kind`.
    pub(super) fn secret_reference(
        &mut self,
        key: &str,
        kind: &str,
        label: &str,
        text: &Text,
    ) -> String {
        let name = [kind].into_iter().chain(words(label)).collect::<Vec<_>>().join("_");
        let is_taken = |name: &str| self.tool.secrets.iter().any(|secret| secret.place == name);
        let name = unique(&name.to_uppercase(), '_', is_taken);
        self.secret(&name, InlineTable::from_iter([(key, &name)]), text);
        format!("${{{name}}}")
    }

    /// Makes `folder` the server's working folder.
    pub(super) fn change_folder(&mut self, folder: &Text) -> Result<(), Skip> {
        if self.project.is_whole(folder, &folder.value) {
            self.project.starts_there = true;
            return Ok(());
        }
        let name = folder.known()?;
        let Some(folder) = self.host.resolve(name).filter(|folder| folder.is_dir()) else {
            return skip(format!("its working folder {name} was not found; give its full path"));
        };
        self.host = self.host.in_folder(&folder);
        (self.needs_folder, self.project.starts_elsewhere) = (true, true);
        Ok(())
    }

    /// Sets the variables, the arguments and the working folder of a package or a host program.
    pub(super) fn launch(
        &mut self,
        base: Base,
        arguments: &[Text],
        variables: &Variables,
    ) -> Result<(), Skip> {
        let mut arguments = arguments.to_vec();
        self.find_script(&mut arguments)?;
        variables.iter().for_each(|(name, text)| self.variable(base, name, text));
        self.arguments(base, &arguments)?;
        let names = self.names(&arguments);
        if self.tool.secrets.is_empty() && self.volumes.is_empty() {
            logins::check(&names, variables, &self.host)?;
        }
        if let Some(user) = self.project.look_up(&names) {
            self.set("user", user);
        }
        // A server whose own code is in the project must not be able to change that code.
        if self.needs_folder && !self.project.starts_elsewhere && self.host.folder.is_some() {
            self.project.need(Access::Read);
        } else if self.project.starts_there && self.project.access.is_none() {
            self.project.need(Access::Write);
        }
        match self.host.folder.clone() {
            Some(folder) if self.needs_folder => {
                self.mirror(&folder, true);
                self.set("workdir", folder.display().to_string());
            }
            Some(_) if self.project.access.is_some() => {}
            Some(folder) if self.host.is_of_project && !self.has_mounted(&folder) => {
                let folder = folder.display();
                self.note(format!("it cannot see {folder}; if it must, set `project`"));
            }
            None if self.needs_folder => {
                self.note("its working folder holds your home folder, so it is not mounted")
            }
            _ => {}
        }
        Ok(())
    }

    /// Mounts the project of the first argument that is a script, and makes its path absolute.
    fn find_script(&mut self, arguments: &mut [Text]) -> Result<(), Skip> {
        let mut follows_option = false;
        for argument in arguments.iter_mut().filter(|argument| !argument.is_foreign) {
            let word = argument.value.as_str();
            let is_script = word.rsplit_once('.').is_some_and(|(_, end)| is_in(SCRIPTS, end))
                && !word.starts_with('-')
                && !word.contains("://");
            match self.host.resolve(word).filter(|path| path.is_file()) {
                Some(path) if is_script => {
                    self.needs_folder |= !word.starts_with(['/', '~']);
                    if argument.project.take().is_some() {
                        self.project.need(Access::Read);
                    }
                    self.mount_code(&path);
                    argument.value = path.display().to_string();
                    self.script = Some(path);
                    break;
                }
                // The value in `--framework next.js` is not a script.
                None if is_script && (!follows_option || word.contains(['/', '\\'])) => {
                    return skip(
                        "its script was not found; give its full path, or import from its project",
                    );
                }
                _ => follows_option = word.starts_with("--"),
            }
        }
        Ok(())
    }

    /// Mounts, read-only, the project that has `file`'s dependencies, or else the file alone.
    pub(super) fn mount_code(&mut self, file: &Path) {
        let is_project = |folder: &&Path| PROJECT_FILES.iter().any(|it| folder.join(it).exists());
        let project = self.host.upwards(file).find(is_project);
        // In a workspace, the dependencies are installed further up.
        let installed = |project| {
            self.host.upwards(project).find(|it| is_project(it) && it.join("node_modules").is_dir())
        };
        let folder = project.and_then(installed).or(project).unwrap_or(file);
        self.mirror(folder, true);
    }

    pub(super) fn variable(&mut self, base: Base, name: &str, text: &Text) {
        if base != Base::Image && HOST_VARIABLES.contains(&name) {
            return self.note(format!("its {name} is left out, since the container has its own"));
        }
        match self.setting(base, name, text) {
            Some(value) => self.set_in("env", name, value),
            None => self.secret(name, InlineTable::from_iter([("env", name)]), text),
        }
    }

    /// Sets `args`.
    pub(super) fn arguments(&mut self, base: Base, arguments: &[Text]) -> Result<(), Skip> {
        let (mut carried, mut option) = (Vec::new(), "");
        for argument in arguments {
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
                None if base == Base::Package => {
                    (self.secret_reference("env", "ARG", name, &text), false)
                }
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
        self.set_list("args", carried);
        Ok(())
    }

    /// The value for the config, or `None` for a secret. A path of the host is mounted.
    fn setting(&mut self, base: Base, name: &str, text: &Text) -> Option<String> {
        if text.is_foreign {
            self.tool.foreign.push(text.value.clone());
            return (text.gap.is_none() && text.secrets.is_empty()).then(|| text.value.clone());
        }
        self.ports.study(name, &text.value);
        if let Some(value) = self.in_project(base, name, text) {
            return Some(value);
        }
        // A word such as `data/notes.db` is a path only if that exists.
        let relative = self.host.resolve(&text.value).filter(|path| {
            text.value.contains(['/', '.']) && text.secrets.is_empty() && path.exists()
        });
        let path = self.host.path(&text.value).or(relative).filter(|_| base != Base::Image);
        if let Some(path) = path.as_ref().filter(|path| path.exists()) {
            if self.script.as_ref() != Some(path) {
                self.mirror(path, is_secret_name(name) && path.is_file());
            }
            if path.is_dir() {
                self.project.named_folder.get_or_insert_with(|| path.clone());
            }
            return Some(path.display().to_string());
        }
        if is_secret(name, text) {
            return None;
        }
        // A server creates a new data file in its working folder. The file is kept only if that
        // folder is a project.
        let is_new_data =
            text.value.rsplit_once('.').is_some_and(|(_, end)| is_in(DATA_FILES, end))
                && !text.value.contains(':')
                && words(&name.to_lowercase()).all(|word| !is_in("host hostname server", word));
        if base != Base::Image && path.is_none() && is_new_data && !self.project.starts_elsewhere {
            self.project.need(Access::Write);
        }
        if base != Base::Image && (path.is_some() || text.value.starts_with('.')) {
            self.note(format!(
                "{} was not found, so it is not mounted, and what is written there is not kept; add it to `volumes`",
                text.value
            ));
        }
        Some(text.value.clone())
    }

    /// Whether `text` names a place in whichever project is open. That is not so if the server
    /// belongs to one project and names an existing path inside it: it then gets only that path.
    pub(super) fn follows_project(&self, text: &Text) -> bool {
        let is_fixed = (self.host.is_of_project || self.needs_folder)
            && !self.project.is_whole(text, &text.value)
            && self.host.resolve(&text.value).is_some_and(|path| path.exists());
        !is_fixed && !text.is_foreign && self.project.portable(text, &text.value).is_some()
    }

    /// The value for the config, if `text` follows the project.
    fn in_project(&mut self, base: Base, name: &str, text: &Text) -> Option<String> {
        let portable = self.project.portable(text, &text.value)?;
        if is_secret(name, &Text { value: portable.replace(VARIABLE, "."), ..text.clone() }) {
            return None;
        }
        if base == Base::Image {
            let is_at_own_path = self.project.access.is_some() && self.project.path.is_none();
            return is_at_own_path.then_some(portable);
        }
        self.follows_project(text).then(|| {
            self.project.need(Access::Write);
            portable
        })
    }

    /// Mounts a path of the host at the same path, unless the container has it already.
    pub(super) fn mirror(&mut self, path: &Path, read_only: bool) {
        // Do not mount a file again if a writable mount has it. A file with its own mount cannot be
        // replaced.
        let holds_file = |it: &Volume| {
            !it.read_only
                && it.source == it.inside
                && path.starts_with(&it.inside)
                && path.is_file()
        };
        let is_there = is_in_host_image(path)
            || read_only && self.has_mounted(path)
            || self.volumes.iter().any(holds_file);
        if !is_there {
            self.mount(path, &path.display().to_string(), read_only || path.starts_with("/etc"));
        }
    }

    fn has_mounted(&self, path: &Path) -> bool {
        self.volumes.iter().any(|it| it.source == it.inside && path.starts_with(&it.inside))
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
        let readable = format!("it can read {shown}");
        self.tool.notes.retain(|note| *note != readable);
        self.note(match (real.exists(), read_only) {
            (false, _) => format!("{shown} does not exist; create it, or the tool will not start"),
            (true, true) => readable,
            (true, false) if real.is_file() => format!(
                "it can read and change {shown}, but not replace it or keep a file beside it, such as a \
                 database's journal; for that, put its folder in `volumes`"
            ),
            (true, false) => format!("it can read and change {shown}"),
        });
        self.volume(&shown.to_string(), inside, read_only);
    }

    pub(super) fn volume(&mut self, source: &str, inside: &str, read_only: bool) {
        match self.volumes.iter_mut().find(|volume| volume.inside == inside) {
            Some(volume) => volume.read_only &= read_only,
            None => self.volumes.push(Volume {
                source: source.into(),
                inside: inside.into(),
                read_only,
            }),
        }
    }

    /// Sets `variable` to a file in a volume of the tool's own.
    pub(super) fn save_in_volume(&mut self, variable: &str, file: &str) {
        let volume = format!("{}-data", self.tool.name);
        self.volume(&volume, "/data", false);
        self.set_in("env", variable, format!("/data/{file}"));
        self.note(format!("it saves {file} in the volume {volume}, which starts empty"));
    }

    fn set_network(&mut self) {
        if self.tool.table.contains_key("network") {
            return;
        }
        let (addresses, hosts) = self.ports.finish();
        for host in hosts {
            self.note(format!("it names {host} but no port; add {host}:PORT to `network`"));
        }
        addresses.iter().for_each(|address| self.note(format!("it can connect to {address}")));
        if !addresses.is_empty() {
            self.set_list("network", ["public".to_owned()].into_iter().chain(addresses).collect());
        }
    }
}

fn secret_value(text: &Text) -> Result<Secret, String> {
    match text.gap.as_ref().or(text.blank.as_ref()) {
        None => Ok(Secret::from_text(&text.value)),
        Some(gap) if *gap == text.value || text.value.is_empty() => Err(gap.clone()),
        Some(gap) => Err(format!("the whole text that has {gap} in it")),
    }
}

pub(super) fn is_in_host_image(path: &Path) -> bool {
    ["/usr", "/bin", "/lib"].iter().any(|folder| path.starts_with(folder))
}
