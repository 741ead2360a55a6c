//! What a client would have put in place of `${…}`.

use std::collections::BTreeMap;
use std::env;
use std::path::{Path, PathBuf};

use super::{Skip, secrecy, skip};

/// The folders in which clients keep a project's settings.
const SETTINGS_FOLDERS: [&str; 6] = [".vscode", ".cursor", ".codex", ".gemini", ".zed", ".roo"];

/// The surroundings of a client's file.
#[derive(Clone, Default)]
pub(crate) struct Host {
    pub(super) variables: BTreeMap<String, String>,
    pub(super) home: Option<PathBuf>,
    /// The folder that the client has open.
    pub(super) project: Option<PathBuf>,
}

/// A value of a client's file, filled in.
#[derive(Clone, Default)]
pub(super) struct Text {
    /// What could not be filled in is still there as it was written.
    pub(super) value: String,
    /// The first such part.
    pub(super) gap: Option<String>,
    /// Whether a part came from a variable that is named like a secret.
    pub(super) has_secret: bool,
}

impl From<&str> for Text {
    fn from(value: &str) -> Self {
        Self { value: value.to_owned(), ..Self::default() }
    }
}

impl Text {
    /// What comes before the first `separator`, and the rest.
    pub(super) fn split_once(&self, separator: char) -> Option<(&str, Self)> {
        let (name, rest) = self.value.split_once(separator).filter(|it| !it.0.contains('{'))?;
        Some((name, Self { value: rest.to_owned(), ..self.clone() }))
    }

    /// For a place that can hold no secret.
    pub(super) fn known(&self) -> Result<&str, Skip> {
        match &self.gap {
            Some(gap) => skip(format!("it needs {gap}; write the value there, and import again")),
            None if self.has_secret => skip("a secret stands where it cannot be kept in the vault"),
            None => Ok(&self.value),
        }
    }
}

impl Host {
    /// A project's file stands for that project, and any other for the working folder.
    pub(crate) fn around(file: &Path) -> Self {
        let variables = env::vars_os()
            .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
        let host = Self { variables: variables.collect(), home: env::home_dir(), project: None };
        let file = std::path::absolute(file).unwrap_or_default();
        let own = match file.parent() {
            Some(folder) if SETTINGS_FOLDERS.iter().any(|it| folder.ends_with(it)) => {
                folder.parent()
            }
            folder => folder.filter(|_| file.ends_with(".mcp.json")),
        };
        let mut folders = own.map(PathBuf::from).into_iter().chain(env::current_dir());
        let project = folders.find(|folder| !host.holds_home(folder));
        Self { project, ..host }
    }

    pub(super) fn in_project(&self, folder: &Path) -> Self {
        Self { project: Some(folder.to_owned()).filter(|it| !self.holds_home(it)), ..self.clone() }
    }

    pub(super) fn holds_home(&self, folder: &Path) -> bool {
        let real = |path: &Path| path.canonicalize().unwrap_or_else(|_| path.to_owned());
        real(self.home.as_deref().unwrap_or(Path::new("/"))).starts_with(real(folder))
    }

    /// The absolute form of `text`, if it is written as a path.
    pub(super) fn path(&self, text: &str) -> Option<PathBuf> {
        let path = Path::new(text);
        let absolute = match path.iter().next()?.to_str()? {
            "/" => path.to_owned(),
            "~" => self.home.as_ref()?.join(path.strip_prefix("~").ok()?),
            "." | ".." => self.project.as_ref()?.join(path),
            _ => return None,
        };
        let has_parent = absolute.iter().any(|part| part == "..");
        let resolved = has_parent.then(|| absolute.canonicalize().ok()).flatten();
        Some(resolved.unwrap_or_else(|| absolute.components().collect()))
    }

    /// Fills in `${NAME}`, `${env:NAME}`, `${NAME:-default}`, `{env:NAME}`, and `$NAME` by itself.
    pub(super) fn expand(&self, written: &str) -> Result<Text, Skip> {
        let is_name = |name: &&str| {
            name.starts_with(|c: char| c.is_ascii_uppercase())
                && name.chars().all(|c| matches!(c, 'A'..='Z' | '0'..='9' | '_'))
        };
        let written = match written.strip_prefix('$').filter(is_name) {
            Some(name) => format!("${{{name}}}"),
            None => written.replace("${env:", "{env:").replace("{env:", "${"),
        };
        let (mut text, mut rest) = (Text::default(), written.as_str());
        while let Some((before, after)) = rest.split_once("${")
            && let Some((inside, after)) = after.split_once('}')
        {
            let (name, default) =
                inside.split_once(":-").map_or((inside, None), |(name, it)| (name, Some(it)));
            let value = self.lookup(name)?.or(default.map(String::from));
            text.has_secret |= name != "PWD" && secrecy::is_secret_name(name);
            text.value += before;
            text.value += &value.unwrap_or_else(|| {
                text.gap.get_or_insert(format!("${{{name}}}"));
                format!("${{{name}}}")
            });
            rest = after;
        }
        text.value += rest;
        Ok(text)
    }

    fn lookup(&self, name: &str) -> Result<Option<String>, Skip> {
        let shown = |path: &PathBuf| path.display().to_string();
        Ok(match name {
            "workspaceFolder" | "workspaceRoot" | "PWD" | "CLAUDE_PROJECT_DIR" => {
                let reason = format!("it needs ${{{name}}}; import from the project's folder");
                Some(self.project.as_ref().map(shown).ok_or(Skip(reason))?)
            }
            "userHome" | "HOME" => self.home.as_ref().map(shown),
            "pathSeparator" | "/" => Some("/".to_owned()),
            _ => self.variables.get(name).filter(|value| !value.is_empty()).cloned(),
        })
    }
}
