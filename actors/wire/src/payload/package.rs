//! A package from npm or PyPI, which is used in place of an image.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// Where a container finds its package.
pub const FOLDER: &str = "/opt/package";

/// The variable that lists, separated by spaces, the variables whose `${NAME}` is replaced in a
/// package's arguments. The program's interpreter replaces them, so no value appears in a process
/// list.
pub const ARGUMENT_SECRETS: &str = "PURSER_ARGUMENT_SECRETS";

/// The Node option that makes it honour [`ARGUMENT_SECRETS`]. Python needs none.
pub const NODE_OPTION: &str = "--require /opt/package/arguments.cjs";

/// Where packages come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Ecosystem {
    /// Node's.
    Npm,
    /// Python's.
    Pypi,
}

/// `npm:NAME[@VERSION]` or `pypi:NAME[==VERSION]`. It is validated so that an installer cannot
/// mistake it for an option, a path or a URL.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Package {
    ecosystem: Ecosystem,
    /// The name, including an npm scope or PyPI extras.
    name: String,
    version: Option<String>,
}

/// A string that is not a valid [`Package`].
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "this is not the name of a package in a registry; write \"npm:NAME\", \"npm:NAME@VERSION\", \
     \"pypi:NAME\" or \"pypi:NAME==VERSION\""
)]
pub struct InvalidPackage;

impl Package {
    /// Where it comes from.
    pub fn ecosystem(&self) -> Ecosystem {
        self.ecosystem
    }

    /// Its name in the registry.
    pub fn name(&self) -> &str {
        self.name.split('[').next().unwrap_or_default()
    }

    /// The same package at this version.
    pub fn at(&self, version: &str) -> Result<Self, InvalidPackage> {
        Self { version: Some(version.to_owned()), ..self.clone() }.to_string().parse()
    }

    /// What its installer is asked for.
    pub fn requirement(&self) -> String {
        match (&self.version, self.ecosystem) {
            (None, _) => self.name.clone(),
            (Some(version), Ecosystem::Npm) => format!("{}@{version}", self.name),
            (Some(version), Ecosystem::Pypi) => format!("{}=={version}", self.name),
        }
    }
}

impl FromStr for Package {
    type Err = InvalidPackage;

    fn from_str(text: &str) -> Result<Self, InvalidPackage> {
        let (ecosystem, rest) = match text.split_once(':') {
            Some(("npm", rest)) => (Ecosystem::Npm, rest.trim()),
            Some(("pypi", rest)) => (Ecosystem::Pypi, rest.trim()),
            _ => return Err(InvalidPackage),
        };
        // uv writes a version as npm does.
        let split = rest.split_once("==").filter(|_| ecosystem == Ecosystem::Pypi);
        let split = split.or_else(|| rest.rsplit_once('@').filter(|(name, _)| !name.is_empty()));
        let (name, version) = split.map_or((rest, None), |(n, v)| (n.trim(), Some(v.trim())));
        let is_name = match ecosystem {
            Ecosystem::Npm => match name.strip_prefix('@').and_then(|name| name.split_once('/')) {
                Some((scope, name)) => is_word(scope) && is_word(name),
                None => is_word(name),
            },
            Ecosystem::Pypi => match name.strip_suffix(']').and_then(|name| name.split_once('[')) {
                Some((name, extras)) => is_word(name) && extras.split(',').all(is_word),
                None => is_word(name),
            },
        };
        let is_version = |version: &str| {
            version.starts_with(|c| c != '.')
                && !is_archive(version)
                && version.chars().all(|c| c.is_ascii_alphanumeric() || ".+-_!*^~<>=".contains(c))
        };
        if !is_name || !version.is_none_or(is_version) {
            return Err(InvalidPackage);
        }
        let version = version.filter(|version| *version != "latest").map(String::from);
        Ok(Self { ecosystem, name: name.to_owned(), version })
    }
}

fn is_word(word: &str) -> bool {
    word.starts_with(|c: char| c.is_ascii_alphanumeric())
        && word.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
        && !is_archive(word)
}

/// Whether an installer would treat this name as a file.
fn is_archive(word: &str) -> bool {
    [".tgz", ".tar", ".tar.gz", ".whl", ".zip"]
        .iter()
        .any(|end| word.to_ascii_lowercase().ends_with(end))
}

impl fmt::Display for Package {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let prefix = if self.ecosystem == Ecosystem::Npm { "npm" } else { "pypi" };
        write!(f, "{prefix}:{}", self.requirement())
    }
}

impl TryFrom<String> for Package {
    type Error = InvalidPackage;

    fn try_from(text: String) -> Result<Self, InvalidPackage> {
        text.parse()
    }
}

impl From<Package> for String {
    fn from(package: Package) -> Self {
        package.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_one_package_read_the_same() {
        for (written, read) in [
            ("npm:@acme/notes", "npm:@acme/notes"),
            ("npm:@acme/notes@latest", "npm:@acme/notes"),
            ("npm:notes@^1.2", "npm:notes@^1.2"),
            ("pypi:notes[cli,web] == 1.0", "pypi:notes[cli,web]==1.0"),
            ("pypi:notes@1.0", "pypi:notes==1.0"),
        ] {
            assert_eq!(written.parse::<Package>().unwrap().to_string(), read);
        }
    }

    #[test]
    fn an_option_a_path_or_a_url_is_no_package() {
        let npm = [
            "", "-g", "./a", "a/b", "a.tgz", "a@b.TAR", "a@", "a@..", "a@file:b", "a@npm:b", "a b",
        ];
        let pypi = ["-r", "a>=1", "a @ https://b", "a;b", "git+https://a", "a[", "@a/b"];
        let written = npm.map(|it| format!("npm:{it}")).into_iter();
        for text in written.chain(pypi.map(|it| format!("pypi:{it}"))).chain(["notes".into()]) {
            assert_eq!(text.parse::<Package>(), Err(InvalidPackage), "{text}");
        }
    }
}
