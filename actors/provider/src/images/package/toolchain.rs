//! Finds the host's Node and Python, and the fewest host files that they need.

use std::cmp::Reverse;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use purser_wire::payload::package::{Ecosystem, Package};
use serde::{Deserialize, Serialize};
use tokio::process::Command;

use super::error::PackageError;
use super::host_volume;
use super::user::User;
use crate::runtime::Additions;

const PROBE_TIME: Duration = Duration::from_secs(20);

/// The subfolders to mount from an interpreter's own folder. Not `etc`, which can hold credentials.
const PARTS: [&str; 5] = ["bin", "include", "lib", "lib64", "ssl"];

struct Language {
    program: &'static str,
    /// Prints the real executable, then its version. The program may be a version manager's shim.
    probe: &'static [&'static str],
    /// The lowest version that the official MCP SDK supports.
    oldest: [u32; 2],
    /// Where version managers keep versions: a variable, its default, and the folder below it.
    managers: &'static [(&'static str, &'static str, &'static str)],
    /// The paths to mount from a shared folder such as `~/.local`. `{}` is the version.
    own_files: &'static [&'static str],
}

const NODE: Language = Language {
    program: "node",
    probe: &["-p", r"process.execPath + '\n' + process.versions.node"],
    oldest: [18, 0],
    managers: &[("NVM_DIR", ".nvm", "versions/node")],
    own_files: &["include/node", "lib/node_modules/npm"],
};

const PYTHON: Language = Language {
    program: "python3",
    probe: &[
        "-I",
        "-c",
        "import sys; print(getattr(sys, '_base_executable', sys.executable)); print(sys.version)",
    ],
    oldest: [3, 10],
    managers: &[
        ("UV_PYTHON_INSTALL_DIR", ".local/share/uv/python", ""),
        ("PYENV_ROOT", ".pyenv", "versions"),
    ],
    own_files: &["include/python{}", "lib/libpython{}.so.1.0", "lib/python{}"],
};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Toolchain {
    /// A canonical path.
    pub(super) executable: PathBuf,
    pub(super) version: [u32; 2],
    /// Its files and folders that the `host` image lacks.
    parts: Vec<PathBuf>,
}

impl Toolchain {
    /// The first interpreter of a version that the package asks for. If it asks for none, the first
    /// that is new enough, or else the first of all.
    pub(super) async fn for_package(package: &Package, user: &User) -> Result<Self, PackageError> {
        if let Some(versions) = package.python() {
            let mut allowed = Self::pythons(package, user).await;
            allowed.sort_by_key(|found| found.version < PYTHON.oldest);
            let missing = || PackageError::NoSuchPython(versions.clone());
            return allowed.into_iter().next().ok_or_else(missing);
        }
        let ecosystem = package.ecosystem();
        let language = if ecosystem == Ecosystem::Npm { &NODE } else { &PYTHON };
        let mut candidates = language.candidates(user);
        // Nix's and Homebrew's interpreters need libraries from many folders, so they come last.
        candidates.sort_by_key(|program| !is_system(program) && !is_at_home(program, user));
        let mut too_old = None;
        for program in candidates {
            match Self::probe(language, &program, user).await {
                Some(found) if found.version >= language.oldest => return Ok(found),
                found => too_old = too_old.or(found),
            }
        }
        too_old.ok_or(PackageError::NoToolchain(ecosystem))
    }

    /// What to try when the package refuses the version `tried`: newer ones first, nearest first.
    pub(super) async fn other_pythons(
        package: &Package,
        tried: [u32; 2],
        user: &User,
    ) -> Vec<Self> {
        let mut others = Self::pythons(package, user).await;
        others.retain(|other| other.version != tried && other.version >= PYTHON.oldest);
        others.sort_by_key(|other| (other.version < tried, other.version[1].abs_diff(tried[1])));
        others
    }

    /// One Python of each version that the package allows, the usual one first.
    async fn pythons(package: &Package, user: &User) -> Vec<Self> {
        // Distributions install further versions under names such as `python3.12`.
        let names: Vec<_> = (8..30).rev().map(|minor| format!("python3.{minor}")).collect();
        let mut programs = PYTHON.candidates(user);
        programs.extend(names.iter().flat_map(|name| user.programs(name)));
        let mut found = Vec::<Self>::new();
        for program in programs {
            let python = Self::probe(&PYTHON, &program, user).await.filter(|python| {
                package.python().is_none_or(|versions| versions.allows(python.version))
                    && found.iter().all(|other| other.version != python.version)
            });
            found.extend(python);
        }
        found
    }

    /// The user's usual Node and Python, if they are installed under the home folder.
    pub(super) async fn at_home(user: &User) -> Vec<Self> {
        let mut found = Vec::new();
        for language in [&NODE, &PYTHON] {
            let usual = language.candidates(user).into_iter().next();
            if let Some(program) = usual.filter(|program| is_at_home(program, user)) {
                found.extend(Self::probe(language, &program, user).await);
            }
        }
        found.retain(|toolchain| is_at_home(&toolchain.executable, user));
        found
    }

    async fn probe(language: &Language, program: &Path, user: &User) -> Option<Self> {
        let mut command = Command::new(program);
        // Shims choose a version by files in the working folder.
        command.args(language.probe).current_dir("/").env_remove("NODE_OPTIONS");
        let output = command.stdin(Stdio::null()).kill_on_drop(true).output();
        let output = tokio::time::timeout(PROBE_TIME, output).await.ok()?.ok()?;
        let (executable, version) = str::from_utf8(&output.stdout).ok()?.split_once('\n')?;
        let executable = Path::new(executable).canonicalize().ok()?;
        let version = *numbers(version).first_chunk()?;
        Some(Self { parts: language.parts(&executable, version, user), executable, version })
    }

    /// The folder that holds its `bin`.
    pub(super) fn prefix(&self) -> &Path {
        prefix(&self.executable)
    }

    /// The key of a tree in the lock file. Machines with the same key install the same files. npm
    /// has one key, because its trees cover every platform.
    pub(super) fn platform(&self, ecosystem: Ecosystem) -> String {
        let [major, minor] = self.version;
        match ecosystem {
            Ecosystem::Npm => "node".to_owned(),
            Ecosystem::Pypi => format!("python{major}.{minor}-{}", std::env::consts::ARCH),
        }
    }

    pub(super) fn exists(&self) -> bool {
        self.parts.iter().chain([&self.executable]).all(|path| path.exists())
    }

    pub(super) fn additions(&self) -> Additions {
        Additions {
            volumes: self.parts.iter().filter_map(|part| host_volume(part)).collect(),
            path: self.executable.parent().map(Path::to_owned).into_iter().collect(),
            package: None,
        }
    }
}

impl Language {
    /// Editors start Purser with a bare PATH, so the version managers' folders are searched too.
    fn candidates(&self, user: &User) -> Vec<PathBuf> {
        let managers = self.managers.iter().filter_map(|(variable, default, below)| {
            user.path(variable, default)?.join(below).read_dir().ok()
        });
        let mut managed: Vec<_> = managers.flatten().flatten().collect();
        managed.sort_by_key(|folder| Reverse(numbers(&folder.file_name().to_string_lossy())));
        let managed = managed.iter().map(|folder| folder.path().join("bin").join(self.program));
        user.programs(self.program).chain(managed.filter(|file| file.is_file())).collect()
    }

    fn parts(&self, executable: &Path, [major, minor]: [u32; 2], user: &User) -> Vec<PathBuf> {
        if is_system(executable) {
            return Vec::new();
        }
        let prefix = prefix(executable);
        let in_home = user.home.as_ref().and_then(|home| prefix.strip_prefix(home).ok());
        let name = in_home.unwrap_or(prefix).to_string_lossy();
        // Unlike `~` or `~/.local`, a folder for one interpreter is named for it or its version.
        let is_its_own = executable.starts_with(prefix.join("bin"))
            && (name.contains(|c: char| c.is_ascii_digit())
                || ["node", "python", "conda"].iter().any(|word| name.contains(word)));
        let mut parts: Vec<_> = if is_its_own {
            PARTS.iter().map(|part| prefix.join(part)).collect()
        } else {
            let version = format!("{major}.{minor}");
            let own = self.own_files.iter().map(|file| prefix.join(file.replace("{}", &version)));
            own.chain([executable.to_owned()]).collect()
        };
        parts.retain(|part| part.exists());
        parts
    }
}

fn prefix(executable: &Path) -> &Path {
    executable.ancestors().nth(2).unwrap_or(executable)
}

pub(super) fn is_system(path: &Path) -> bool {
    path.starts_with("/usr") || path.starts_with("/bin")
}

fn is_at_home(program: &Path, user: &User) -> bool {
    let is_in = |home| program.canonicalize().is_ok_and(|real| real.starts_with(home));
    user.home.as_ref().is_some_and(is_in)
}

fn numbers(text: &str) -> Vec<u32> {
    text.split(|c: char| !c.is_ascii_digit()).filter_map(|digits| digits.parse().ok()).collect()
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn home_with(files: &[&str]) -> (tempfile::TempDir, User) {
        let home = tempfile::tempdir().unwrap();
        for file in files.iter().map(|file| home.path().join(file)) {
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, "").unwrap();
        }
        let user = User { variables: Default::default(), home: Some(home.path().to_owned()) };
        (home, user)
    }

    #[test]
    fn of_a_shared_folder_only_the_interpreters_own_files_are_shown() {
        let files = [".local/lib/python3.12/os.py", ".local/bin/python3.12", ".local/bin/deploy"];
        let (home, user) = home_with(&files);
        let executable = home.path().join(files[1]);
        let parts = PYTHON.parts(&executable, [3, 12], &user);
        assert_eq!(parts, [home.path().join(".local/lib/python3.12"), executable]);
    }

    #[test]
    fn with_none_on_the_path_a_version_managers_newest_comes_first() {
        let [old, new] = ["9.1.0", "22.0.0"].map(|it| format!(".nvm/versions/node/v{it}/bin/node"));
        let (home, user) = home_with(&[&old, &new]);
        assert_eq!(NODE.candidates(&user), [new, old].map(|file| home.path().join(file)));
    }
}
