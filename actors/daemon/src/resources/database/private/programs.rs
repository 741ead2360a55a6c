//! Finding the machine's PostgreSQL.

use std::path::{Path, PathBuf};
use std::{env, fs};

use tokio::process::Command;

use super::folder::{DATA, Folder};
use crate::resources::database::error::StartError;

pub(in crate::resources::database) const OLDEST_VERSION: u32 = 14;

/// Where distributions install each version outside the PATH: a folder, and the prefix of its
/// subfolders.
const VERSIONED: [(&str, &str); 2] = [("/usr/lib/postgresql", ""), ("/usr", "pgsql-")];

/// The folder of the version that made the data, or with no data yet that of the newest.
pub(super) async fn find(chosen: Option<&Path>, folder: &Folder) -> Result<PathBuf, StartError> {
    let candidates = match chosen {
        Some(programs) => vec![programs.to_owned()],
        None => super::blocking(|| Ok(usual_places())).await?,
    };
    let mut found = Vec::new();
    for programs in candidates {
        found.extend(version_in(&programs).await.map(|version| (version, programs)));
    }
    let fits = |version| folder.version.map_or(version >= OLDEST_VERSION, |made| version == made);
    found.retain(|(version, _)| fits(*version));
    match (found.into_iter().max(), folder.version) {
        (Some((_, programs)), _) => Ok(programs),
        (None, None) => Err(StartError::NotInstalled),
        (None, Some(version)) => {
            Err(StartError::OtherVersion { data: folder.path.join(DATA), version })
        }
    }
}

fn usual_places() -> Vec<PathBuf> {
    let versioned = VERSIONED.into_iter().flat_map(|(parent, prefix)| {
        let entries = fs::read_dir(parent).into_iter().flatten().flatten();
        let named = entries.filter(move |it| it.file_name().to_string_lossy().starts_with(prefix));
        named.map(|entry| entry.path().join("bin"))
    });
    let path = env::var_os("PATH").unwrap_or_default();
    let places = env::split_paths(&path).filter(|folder| folder.is_absolute()).chain(versioned);
    // Often only some of the programs are linked into the PATH.
    let home = |folder: PathBuf| Some(folder.join("initdb").canonicalize().ok()?.parent()?.into());
    places.filter_map(home).collect()
}

async fn version_in(programs: &Path) -> Option<u32> {
    let printed = Command::new(programs.join("postgres")).arg("--version").output().await.ok()?;
    major_version(str::from_utf8(&printed.stdout).ok()?)
}

/// The first number in `text`.
pub(super) fn major_version(text: &str) -> Option<u32> {
    text.split(|c: char| !c.is_ascii_digit()).find_map(|digits| digits.parse().ok())
}
