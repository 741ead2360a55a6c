//! What a program gets of the user's own settings: the git name and e-mail, the locale and the
//! time zone.

use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Mutex;
use std::time::Duration;
use std::{env, fs};

use purser_wire::payload::image::ImageSource;
use purser_wire::payload::sandbox::{Sandbox, VolumeSource};
use tokio::process::Command;
use tokio::task::spawn_blocking;

use crate::base::config::Placement;

const GIT_TIME: Duration = Duration::from_secs(5);

/// Not every `LC_*`, since people use such names to pass other values through SSH.
const LOCALE: &str = "LANG LANGUAGE LC_ALL LC_ADDRESS LC_COLLATE LC_CTYPE LC_IDENTIFICATION \
    LC_MEASUREMENT LC_MESSAGES LC_MONETARY LC_NAME LC_NUMERIC LC_PAPER LC_TELEPHONE LC_TIME";

pub(super) async fn add(sandbox: &mut Sandbox, placement: &Placement) {
    sandbox.env.extend(time_zone().map(|zone| ("TZ".to_owned(), zone)));
    // Other images lack this host's locales, and some programs stop at a locale that is missing.
    let is_host = matches!(sandbox.image, Some(ImageSource::Host | ImageSource::Package(_)));
    if is_host && *placement == Placement::Embedded {
        let variable = |name: &str| Some((name.to_owned(), env::var(name).ok()?));
        sandbox.env.extend(LOCALE.split(' ').filter_map(variable));
    }
    let folder = sandbox.volumes.iter().rev().find_map(|volume| match &volume.source {
        VolumeSource::Host(path) if !volume.read_only => Some(path.as_path()),
        _ => None,
    });
    sandbox.git_config = git_config(folder).await;
}

/// `None` for UTC, which is every image's default.
fn time_zone() -> Option<String> {
    let zone = env::var("TZ").unwrap_or_else(|_| "/etc/localtime".into());
    let mut zone = zone.trim_start_matches(':').to_owned();
    if zone.starts_with('/') {
        let file = fs::read_link(&zone).unwrap_or_else(|_| zone.clone().into());
        zone = file.to_str()?.split_once("zoneinfo/")?.1.to_owned();
    }
    Some(zone).filter(|zone| !matches!(zone.as_str(), "" | "UTC" | "Etc/UTC"))
}

/// A git config with only the name and e-mail that the user's global config gives a repository in
/// `folder`.
///
/// Running git takes a tenth of a container's start time, so its answer is cached until the config
/// files change.
async fn git_config(folder: Option<&Path>) -> Option<String> {
    static LAST: Mutex<([Vec<u8>; 2], Option<String>)> = Mutex::new(([vec![], vec![]], None));
    let read =
        || global_git_files().map(|it| it.and_then(|it| fs::read(it).ok()).unwrap_or_default());
    let files = spawn_blocking(read).await.ok()?;
    if let Some(last) = LAST.lock().ok().filter(|last| last.0 == files) {
        return last.1.clone();
    }
    let config = ask_git(folder).await?;
    let config = (!config.is_empty()).then(|| format!("\n[user]\n{config}"));
    let includes = |file: &Vec<u8>| file.windows(8).any(|it| it.eq_ignore_ascii_case(b"[include"));
    if !files.iter().any(includes) {
        *LAST.lock().ok()? = (files, config.clone());
    }
    config
}

/// The files that `git config --global` may read.
fn global_git_files() -> [Option<PathBuf>; 2] {
    let variable = |name| env::var_os(name).filter(|it| !it.is_empty()).map(PathBuf::from);
    let at_home = |name| Some(variable("HOME")?.join(name));
    let folder = variable("XDG_CONFIG_HOME").or_else(|| at_home(".config"));
    let main = variable("GIT_CONFIG_GLOBAL").or_else(|| at_home(".gitconfig"));
    [main, folder.map(|folder| folder.join("git/config"))]
}

/// The lines of the `[user]` section. `None` if git does not answer.
async fn ask_git(folder: Option<&Path>) -> Option<String> {
    let mut git = Command::new("git");
    git.args([
        "config",
        "--global",
        "--includes",
        "--null",
        "--get-regexp",
        r"^user\.(name|email)$",
    ]);
    // `GIT_DIR` decides which `includeIf` sections apply.
    git.envs(folder.map(|folder| ("GIT_DIR", folder.join(".git")))).current_dir("/");
    let output = git.stdin(Stdio::null()).kill_on_drop(true).output();
    let output = tokio::time::timeout(GIT_TIME, output).await.ok()?.ok()?;
    let lines = str::from_utf8(&output.stdout).ok()?.split('\0').filter_map(|setting| {
        let (key, value) = setting.strip_prefix("user.")?.split_once('\n')?;
        let value = value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
        Some(format!("\t{key} = \"{value}\"\n"))
    });
    Some(lines.collect())
}
