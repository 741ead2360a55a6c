//! An npm or Python package, which a tool can have in place of an image.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// Where a container finds its package.
pub const FOLDER: &str = "/opt/package";

/// This variable holds a space-separated list of variable names. In a package's arguments,
/// `${NAME}` is replaced for each of those names. The program's interpreter does the replacing, so
/// no value appears in a process list.
pub const ARGUMENT_SECRETS: &str = "PURSER_ARGUMENT_SECRETS";

/// The option that makes Node honour [`ARGUMENT_SECRETS`]. Python needs none.
pub const NODE_OPTION: &str = "--require /opt/package/arguments.cjs";

/// Comes before each further part in a package's text, as in `pypi:notes --python 3.12`.
const OPTION: &str = " --";
const SUBDIRECTORY: &str = "#subdirectory=";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Ecosystem {
    Npm,
    Pypi,
}

/// `npm:NAME[@VERSION]`, `pypi:NAME[==VERSION]`, or either prefix and a git URL, together with what
/// else its install needs. No part of it can be read by an installer as an option or a path.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Package {
    ecosystem: Ecosystem,
    source: Source,
    /// For a repository: a branch, a tag or a commit.
    version: Option<String>,
    with: Vec<String>,
    python: Option<Python>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Source {
    /// The registry's package of this name, which includes its scope or its extras.
    Registry(String),
    Git {
        /// An HTTP or HTTPS URL with no login.
        url: String,
        /// The package's folder in the repository.
        folder: Option<String>,
    },
}

/// The versions of Python that a package may run on, such as `3.12` or `>=3.11,<3.14`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Python(String);

/// Text that is not a [`Package`], or not a part of one.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum InvalidPackage {
    /// The package itself.
    #[error(
        "this is not the name of a package in a registry; write \"npm:NAME\", \"npm:NAME@VERSION\", \
         \"pypi:NAME\" or \"pypi:NAME==VERSION\", or either prefix and \"git+https://HOST/PATH\" with no login"
    )]
    Name,
    /// A package to install beside it.
    #[error("this is not a package in a registry; write its name, and its versions if they matter")]
    Requirement,
    /// Its Python.
    #[error(
        "this is not a Python version of a `pypi:` package; write one such as \"3.12\" or \">=3.11\""
    )]
    Python,
}

impl Package {
    pub fn ecosystem(&self) -> Ecosystem {
        self.ecosystem
    }

    pub fn source(&self) -> &Source {
        &self.source
    }

    /// Its name in the registry, or the name of its folder or repository.
    pub fn name(&self) -> &str {
        match &self.source {
            Source::Registry(name) => name.split('[').next(),
            Source::Git { url, folder } => {
                folder.as_ref().unwrap_or(url).trim_end_matches(".git").rsplit('/').next()
            }
        }
        .unwrap_or_default()
    }

    /// The version, branch, tag or commit that is asked for.
    pub fn version(&self) -> Option<&str> {
        self.version.as_deref()
    }

    /// Whether it asks for one version or commit, and not for a range, a tag or a branch.
    pub fn is_exact(&self) -> bool {
        let is_number = |part: &str| part.starts_with(|c: char| c.is_ascii_digit());
        self.version().is_some_and(|it| match (&self.source, self.ecosystem) {
            (Source::Git { .. }, _) => it.len() >= 7 && it.chars().all(|c| c.is_ascii_hexdigit()),
            (_, Ecosystem::Npm) => it.splitn(3, '.').filter(|part| is_number(part)).count() == 3,
            (_, Ecosystem::Pypi) => !it.contains('*'),
        })
    }

    pub fn at_any_version(&self) -> Self {
        Self { version: None, ..self.clone() }
    }

    /// The requirements that are installed beside it.
    pub fn others(&self) -> &[String] {
        &self.with
    }

    pub fn python(&self) -> Option<&Python> {
        self.python.as_ref()
    }

    pub fn at(&self, version: &str) -> Result<Self, InvalidPackage> {
        Self { version: Some(version.to_owned()), ..self.clone() }.to_string().try_into()
    }

    /// Adds a requirement, in its installer's syntax, to install from the registry.
    pub fn with(mut self, requirement: &str) -> Result<Self, InvalidPackage> {
        let requirement = requirement.trim();
        let is_valid = match self.ecosystem {
            Ecosystem::Npm => in_registry(Ecosystem::Npm, requirement).is_some(),
            Ecosystem::Pypi => {
                let is_allowed =
                    |c: char| c.is_ascii_alphanumeric() || " ._-[](),;<>=!~*+'\"".contains(c);
                is_word(python_name(requirement))
                    && requirement.chars().all(is_allowed)
                    && !requirement.split([' ', ';', '[']).any(is_archive)
            }
        };
        if !is_valid || requirement.contains(OPTION) {
            return Err(InvalidPackage::Requirement);
        }
        self.with.push(requirement.to_owned());
        Ok(self)
    }

    /// Limits the versions of Python that it may run on.
    pub fn on_python(self, versions: &str) -> Result<Self, InvalidPackage> {
        let python = Python(versions.replace(' ', ""));
        if self.ecosystem != Ecosystem::Pypi || python.check([3, 0]).is_none() {
            return Err(InvalidPackage::Python);
        }
        Ok(Self { python: Some(python), ..self })
    }

    /// Its source and version, in its installer's syntax.
    pub fn requirement(&self) -> String {
        let (start, separator, folder) = match (&self.source, self.ecosystem) {
            (Source::Registry(name), Ecosystem::Npm) => (name.clone(), "@", &None),
            (Source::Registry(name), Ecosystem::Pypi) => (name.clone(), "==", &None),
            (Source::Git { url, folder }, Ecosystem::Npm) => (format!("git+{url}"), "#", folder),
            (Source::Git { url, folder }, Ecosystem::Pypi) => (format!("git+{url}"), "@", folder),
        };
        let version = self.version.iter().map(|version| format!("{separator}{version}"));
        let folder = folder.iter().map(|folder| format!("{SUBDIRECTORY}{folder}"));
        [start].into_iter().chain(version).chain(folder).collect()
    }
}

impl Python {
    /// Whether any release of this major and minor version is allowed.
    pub fn allows(&self, version: [u32; 2]) -> bool {
        self.check(version) == Some(true)
    }

    /// `None` if the text is malformed.
    fn check(&self, version: [u32; 2]) -> Option<bool> {
        self.0.split(',').try_fold(true, |allowed, clause| {
            let (operator, numbers) = clause.split_at(clause.find(|c: char| c.is_ascii_digit())?);
            let numbers = numbers.trim_end_matches(".*").split('.').map(|it| it.parse().ok());
            let numbers: Vec<u32> = numbers.collect::<Option<_>>()?;
            let (bound, patch) = numbers.split_at(numbers.len().min(2));
            let own = &version[..bound.len()];
            let holds = match operator {
                "" | "==" => own == bound,
                "~=" if !patch.is_empty() => own == bound,
                ">" | ">=" | "~=" => own >= bound,
                "<" if patch.iter().all(|it| *it == 0) => own < bound,
                "<" | "<=" => own <= bound,
                "!=" => own != bound || !patch.is_empty(),
                _ => return None,
            };
            Some(allowed && holds)
        })
    }
}

impl fmt::Display for Python {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// The name at the start of a Python requirement.
pub fn python_name(requirement: &str) -> &str {
    requirement.split(|c| !is_name_character(c)).next().unwrap_or_default()
}

/// Reads a source and a version. The other parts are added by methods.
impl FromStr for Package {
    type Err = InvalidPackage;

    fn from_str(text: &str) -> Result<Self, InvalidPackage> {
        let (ecosystem, rest) = match text.split_once(':') {
            Some(("npm", rest)) => (Ecosystem::Npm, rest.trim()),
            Some(("pypi", rest)) => (Ecosystem::Pypi, rest.trim()),
            _ => return Err(InvalidPackage::Name),
        };
        let parts = match rest.strip_prefix("git+") {
            Some(url) => in_git(ecosystem, url),
            None => in_registry(ecosystem, rest),
        };
        let (source, version) = parts.ok_or(InvalidPackage::Name)?;
        let version = version.map(String::from);
        Ok(Self { ecosystem, source, version, with: Vec::new(), python: None })
    }
}

fn in_registry(ecosystem: Ecosystem, text: &str) -> Option<(Source, Option<&str>)> {
    // uv also takes npm's way to write a version.
    let split = text.split_once("==").filter(|_| ecosystem == Ecosystem::Pypi);
    let split = split.or_else(|| text.rsplit_once('@').filter(|(name, _)| !name.is_empty()));
    let (name, version) = split.map_or((text, None), |(n, v)| (n.trim(), Some(v.trim())));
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
    (is_name && version.is_none_or(is_version))
        .then(|| (Source::Registry(name.to_owned()), version.filter(|it| *it != "latest")))
}

/// npm writes `URL#REFERENCE`, and pip writes `URL@REFERENCE#subdirectory=FOLDER`.
fn in_git(ecosystem: Ecosystem, text: &str) -> Option<(Source, Option<&str>)> {
    fn split<'a>(text: &'a str, separator: &str) -> (&'a str, Option<&'a str>) {
        text.split_once(separator).map_or((text, None), |(start, end)| (start, Some(end)))
    }
    let ((url, reference), folder) = match ecosystem {
        Ecosystem::Npm => (split(text, "#"), None),
        Ecosystem::Pypi => {
            let (rest, folder) = split(text, SUBDIRECTORY);
            (split(rest, "@"), folder.map(|folder| folder.trim_end_matches('/')))
        }
    };
    let url = url.trim_end_matches('/');
    let address = url.strip_prefix("https://").or(url.strip_prefix("http://"))?;
    let (host, path) = address.split_once('/')?;
    let (host, port) = split(host, ":");
    let is_path =
        |path: &str| path.split('/').all(|it| is_word(it.trim_start_matches(['~', '_', '.'])));
    let is_valid = is_word(host)
        && port.is_none_or(|port| port.parse::<u16>().is_ok())
        && [Some(path), reference, folder].into_iter().flatten().all(is_path);
    let source = Source::Git { url: url.to_owned(), folder: folder.map(String::from) };
    is_valid.then_some((source, reference))
}

fn is_name_character(c: char) -> bool {
    c.is_ascii_alphanumeric() || "._-".contains(c)
}

fn is_word(word: &str) -> bool {
    word.starts_with(|c: char| c.is_ascii_alphanumeric())
        && word.chars().all(is_name_character)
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
        write!(f, "{prefix}:{}", self.requirement())?;
        self.with.iter().try_for_each(|other| write!(f, "{OPTION}with {other}"))?;
        self.python.iter().try_for_each(|python| write!(f, "{OPTION}python {python}"))
    }
}

/// Reads all that `Display` writes.
impl TryFrom<String> for Package {
    type Error = InvalidPackage;

    fn try_from(text: String) -> Result<Self, InvalidPackage> {
        let mut parts = text.split(OPTION);
        let package: Self = parts.next().unwrap_or_default().parse()?;
        parts.try_fold(package, |package, part| match part.split_once(' ') {
            Some(("with", requirement)) => package.with(requirement),
            Some(("python", versions)) => package.on_python(versions),
            _ => Err(InvalidPackage::Name),
        })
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
    fn a_range_a_tag_or_a_branch_is_no_exact_version() {
        let is_exact = |text: &str| text.parse::<Package>().unwrap().is_exact();
        let exact =
            ["npm:a@1.2.3", "npm:a@1.2.3-rc.1", "pypi:a==1.2", "npm:git+http://a/b#0abc123"];
        assert!(exact.into_iter().all(is_exact));
        let open = ["npm:a", "npm:a@1.2", "npm:a@1.2.x", "npm:a@^1.2.3", "npm:a@next"];
        assert!(!open.into_iter().chain(["pypi:a==1.*", "npm:git+http://a/b#main"]).any(is_exact));
    }

    #[test]
    fn a_repository_keeps_its_other_parts_when_it_is_pinned_to_a_commit() {
        let package: Package =
            "pypi:git+https://a.test/b.git@v/1#subdirectory=c/d".parse().unwrap();
        let package = package.with("e[f] >=1; os_name == 'posix'").unwrap().on_python(">= 3.11");
        let pinned = package.unwrap().at("0abc").unwrap();
        let text = "pypi:git+https://a.test/b.git@0abc#subdirectory=c/d \
                    --with e[f] >=1; os_name == 'posix' --python >=3.11";
        assert_eq!((pinned.name(), &*pinned.to_string()), ("d", text));
    }

    #[test]
    fn a_repository_is_an_http_url_with_no_login_and_a_requirement_is_in_the_registry() {
        for url in [
            "https://me:pw@a.test/b",
            "https://token@a.test/b",
            "ssh://a.test/b",
            "file:///b",
            "https://a.test/b?token=c",
            "https://a.test/b@-c",
            "https://a.test/b#-c",
            "https://a.test/b#subdirectory=../c",
        ] {
            for prefix in ["npm", "pypi"] {
                assert!(format!("{prefix}:git+{url}").parse::<Package>().is_err(), "{url}");
            }
        }
        for other in ["", "-r a", "a @ https://b", "./a", "a.whl", "a --python 3", "a\nb"] {
            for package in ["npm:a", "pypi:a"] {
                assert!(package.parse::<Package>().unwrap().with(other).is_err(), "{other}");
            }
        }
    }

    #[test]
    fn python_versions_are_compared_by_their_minor_number() {
        for (versions, minors) in [
            ("3.12", &[12][..]),
            ("==3.12.*", &[12]),
            ("~=3.11.2", &[11]),
            ("~=3.12", &[12, 13]),
            (">=3.11.4,<3.13", &[11, 12]),
            (">3.10,!=3.11.*,<4", &[10, 12, 13]),
        ] {
            let allowed = (9..14).filter(|minor| Python(versions.into()).allows([3, *minor]));
            assert_eq!(allowed.collect::<Vec<_>>(), minors, "{versions}");
        }
        for (package, versions) in [("npm:a", "3.12"), ("pypi:a", "pypy3"), ("pypi:a", "3.x")] {
            assert!(package.parse::<Package>().unwrap().on_python(versions).is_err());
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
            assert_eq!(text.parse::<Package>(), Err(InvalidPackage::Name), "{text}");
        }
    }
}
