//! The variables and folders with which a client fills in the values of its file.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{env, fs};

use super::project::VARIABLE;
use super::secrecy::is_secret_name;
use super::{Skip, skip};
use crate::clients;

pub(super) type Variables = BTreeMap<String, Text>;

/// The environment in which a client reads its file.
#[derive(Clone, Default)]
pub(crate) struct Host {
    pub(super) variables: Variables,
    pub(super) home: Option<PathBuf>,
    /// The client's file.
    pub(super) file: PathBuf,
    /// The server's working folder, which is usually the project that the client has open. It is
    /// never the home folder, or a folder above that.
    pub(super) folder: Option<PathBuf>,
    /// Whether the server is listed for one project only.
    pub(super) is_of_project: bool,
}

/// A value of a client's file, with its variables filled in.
#[derive(Clone, Default)]
pub(super) struct Text {
    /// A variable with no value stays in it as `${NAME}`.
    pub(super) value: String,
    /// The first such variable.
    pub(super) gap: Option<String>,
    /// The first variable that had no value and an empty default.
    pub(super) blank: Option<String>,
    /// The parts that came from a file, or from a variable that is named like a secret.
    pub(super) secrets: Vec<String>,
    /// Someone other than the user wrote some of it, so it must not give access to this machine.
    pub(super) is_foreign: bool,
    /// The part that came from `${workspaceFolder}` or the like. With no project, it is [`VARIABLE`].
    pub(super) project: Option<String>,
}

pub(super) const NEEDS_PROJECT: &str =
    "it needs ${workspaceFolder}; import from the project's folder";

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

    /// A piece of a URL. Its `gap` and `secrets` have only what occurs in that piece.
    pub(super) fn piece(&self, piece: &str) -> Self {
        let gap = piece.find("${").and_then(|start| piece[start..].split_inclusive('}').next());
        let secrets = self.secrets.iter().flat_map(|it| it.split(['/', '?', '&', '=', '@']));
        Self {
            value: piece.to_owned(),
            gap: gap.map(String::from),
            is_foreign: self.is_foreign,
            project: self.project.clone(),
            blank: self.blank.clone().filter(|_| piece.is_empty()),
            secrets: Vec::from_iter(
                secrets.filter(|it| !it.is_empty() && piece.contains(it)).map(String::from),
            ),
        }
    }

    /// The value, for a place in the config that cannot refer to the vault.
    pub(super) fn known(&self) -> Result<&str, Skip> {
        match &self.gap {
            Some(gap) => skip(format!("it needs {gap}; write the value there, and import again")),
            None if self.project.as_deref() == Some(VARIABLE) => skip(NEEDS_PROJECT),
            None if self.secrets.is_empty() => Ok(&self.value),
            None => skip("it has a secret in a place that cannot be filled from the vault"),
        }
    }

    pub(super) fn push(&mut self, other: Self) {
        self.is_foreign |= other.is_foreign;
        self.value += &other.value;
        self.gap = self.gap.take().or(other.gap);
        self.blank = self.blank.take().or(other.blank);
        self.project = self.project.take().or(other.project);
        self.secrets.extend(other.secrets);
    }
}

impl Host {
    /// The servers of a project's file run in that project, and others in the working folder.
    pub(crate) fn around(file: &Path) -> Self {
        let variables = env::vars_os()
            .filter_map(|(name, value)| Some((name.into_string().ok()?, value.to_str()?.into())));
        let host = Self {
            variables: variables.collect(),
            home: env::home_dir(),
            file: std::path::absolute(file).unwrap_or_default(),
            ..Self::default()
        };
        match clients::project_of(&host.file).filter(|folder| !host.holds_home(folder)) {
            Some(project) => host.of_project(project),
            None => host.in_folder(&env::current_dir().unwrap_or_else(|_| "/".into())),
        }
    }

    /// The project's folder, if the client's file belongs to one project.
    pub(crate) fn project(&self) -> Option<&Path> {
        self.folder.as_deref().filter(|_| self.is_of_project)
    }

    pub(super) fn of_project(&self, project: &Path) -> Self {
        Self { is_of_project: true, ..self.in_folder(project) }
    }

    pub(super) fn in_folder(&self, folder: &Path) -> Self {
        Self { folder: Some(folder.to_owned()).filter(|it| !self.holds_home(it)), ..self.clone() }
    }

    pub(super) fn holds_home(&self, folder: &Path) -> bool {
        let real = |path: &Path| path.canonicalize().unwrap_or_else(|_| path.to_owned());
        real(self.home.as_deref().unwrap_or(Path::new("/"))).starts_with(real(folder))
    }

    /// `path` and the folders above it, up to but without the home folder.
    pub(super) fn upwards<'a>(&self, path: &'a Path) -> impl Iterator<Item = &'a Path> {
        path.ancestors().take_while(|folder| !self.holds_home(folder))
    }

    /// The nearest folder that has `file`, from the working folder upwards.
    pub(super) fn folder_with(&self, file: &str) -> Option<PathBuf> {
        self.upwards(self.folder.as_ref()?).find(|it| it.join(file).exists()).map(PathBuf::from)
    }

    pub(super) fn variable(&self, name: &str) -> Option<&str> {
        self.variables.get(name).map(|text| text.value.as_str()).filter(|value| !value.is_empty())
    }

    /// The absolute form of `text`, if it starts with `/`, `~`, `.` or `..`.
    pub(super) fn path(&self, text: &str) -> Option<PathBuf> {
        let path = Path::new(text);
        let absolute = match path.iter().next()?.to_str()? {
            "/" => path.to_owned(),
            "~" => self.home.as_ref()?.join(path.strip_prefix("~").ok()?),
            "." | ".." => self.folder.as_ref()?.join(path),
            _ => return None,
        };
        let has_parent = absolute.iter().any(|part| part == "..");
        let resolved = has_parent.then(|| absolute.canonicalize().ok()).flatten();
        Some(resolved.unwrap_or_else(|| absolute.components().collect()))
    }

    /// The absolute form of `text`, which is known to be a path.
    pub(super) fn resolve(&self, text: &str) -> Option<PathBuf> {
        self.path(text).or_else(|| self.path(&format!("./{text}")))
    }

    /// Fills in `${NAME}`, `${env:NAME}`, `${NAME:-default}`, `{env:NAME}`, `$NAME` and `{file:PATH}`.
    pub(super) fn expand(&self, written: &str) -> Result<Text, Skip> {
        let (mut text, mut rest) = (Text::default(), written);
        while let Some(first) = rest.chars().next() {
            let braced = |start| rest.strip_prefix(start)?.split_once('}');
            let variable = ["${env:", "{env:", "${"].into_iter().find_map(braced);
            let (piece, after) = if let Some((path, after)) = braced("{file:") {
                (self.file_text(path)?, after)
            } else if let Some((name, after)) = variable.or_else(|| self.bare(&text.value, rest)) {
                (self.substitute(name)?, after)
            } else {
                let (literal, after) = rest.split_at(first.len_utf8());
                (literal.into(), after)
            };
            text.push(piece);
            rest = after;
        }
        Ok(text)
    }

    /// Splits a `$NAME` off `rest`. Within a word it counts only if it is set, since a password may
    /// have a dollar sign.
    fn bare<'a>(&self, before: &str, rest: &'a str) -> Option<(&'a str, &'a str)> {
        let rest = rest.strip_prefix('$')?;
        let end = rest.find(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        let (name, after) = rest.split_at(end.unwrap_or(rest.len()));
        let is_name = name.starts_with(|c: char| c.is_ascii_uppercase())
            && !name.contains(|c: char| c.is_ascii_lowercase());
        let starts_word = before.is_empty() || before.ends_with([' ', '=', ':', '/']);
        (is_name && (starts_word || self.variable(name).is_some())).then_some((name, after))
    }

    /// The value of `NAME` or `NAME:-default`.
    fn substitute(&self, inside: &str) -> Result<Text, Skip> {
        let (name, default) = inside.split_once(":-").map_or((inside, None), |(a, b)| (a, Some(b)));
        let written = format!("${{{name}}}");
        let mut text = match (self.lookup(name), default) {
            (Some(text), _) => text,
            (None, Some("")) => Text { blank: Some(written), ..Text::default() },
            (None, Some(default)) => default.into(),
            (None, None) => Text { gap: Some(written.clone()), value: written, ..Text::default() },
        };
        if name != "PWD" && is_secret_name(name) {
            text.secrets.push(text.value.clone());
        }
        Ok(text)
    }

    fn lookup(&self, name: &str) -> Option<Text> {
        let shown = |path: &PathBuf| Text::from(&*path.to_string_lossy());
        match name {
            "workspaceFolder" | "workspaceRoot" | "PWD" | "CLAUDE_PROJECT_DIR" => {
                let text = self.folder.as_ref().map_or(VARIABLE.into(), shown);
                Some(Text { project: Some(text.value.clone()), ..text })
            }
            "userHome" | "HOME" => self.home.as_ref().map(shown),
            "pathSeparator" | "/" => Some("/".into()),
            _ => self.variables.get(name).filter(|text| !text.value.is_empty()).cloned(),
        }
    }

    /// A relative path starts at the folder of the client's file.
    fn file_text(&self, name: &str) -> Result<Text, Skip> {
        let in_home = self.path(name).filter(|_| name.starts_with('~'));
        let text = fs::read_to_string(in_home.unwrap_or_else(|| self.file.with_file_name(name)))
            .map_err(|error| Skip(format!("its file {name} cannot be read: {error}")))?;
        let value = text.trim_start_matches('\u{feff}').trim();
        Ok(Text { secrets: vec![value.to_owned()], ..value.into() })
    }
}
