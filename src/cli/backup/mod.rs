//! `purser backup` and `purser restore`.

mod archive;

use std::fs::{self, File};
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result, bail, ensure};
use purser_daemon::api::methods::StateSnapshot;
use purser_daemon::{FolderLock, PrivateData, Snapshot, StoreError};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tempfile::{NamedTempFile, TempDir};

use self::archive::Writer;
use super::daemon::Address;
use super::{UsageError, output};
use crate::config::{Search, StatePaths};

/// The parts of the state folder that are not in a snapshot and cannot be rebuilt.
const COPIED: [&str; 2] = ["volumes", "exposed"];

/// Volumes that are being made or erased.
const UNFINISHED: &str = "volumes/.unfinished";

#[derive(clap::Args)]
pub(super) struct Backup {
    /// The archive to write, which must not exist yet, or - for standard output
    file: PathBuf,
}

#[derive(clap::Args)]
pub(super) struct Restore {
    /// An archive that `purser backup` wrote, or - for standard input
    file: PathBuf,
    /// The vault's key file at the time of the backup [default: the current one]
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
    /// Restore even if secrets have rotated since the backup
    #[arg(long)]
    force: bool,
}

pub(super) async fn backup(Backup { file }: Backup, config: Option<&Path>) -> Result<()> {
    let address = Address::of(config, Search::Everywhere)?;
    let StatePaths { state_dir, vault_key_file } = &address.paths;
    let is_piped = file == Path::new("-");
    let advice =
        "the archive would go to a terminal; redirect it, as in `purser backup - >purser.tar`";
    ensure!(!is_piped || !io::stdout().is_terminal(), UsageError(advice.into()));
    ensure!(
        is_piped || !file.exists(),
        "{} exists; name a new file for the backup",
        file.display()
    );
    ensure!(state_dir.exists(), "there is nothing to back up in {}", state_dir.display());
    let cannot_write = || format!("cannot write {}", file.display());
    let beside = |file: PathBuf| NamedTempFile::new_in(file.parent().unwrap_or(&file));
    let unfinished = (!is_piped).then(|| std::path::absolute(&file).and_then(beside));
    let unfinished = unfinished.transpose().with_context(cannot_write)?;
    let stdout = io::stdout();
    let archive = unfinished.as_ref().map_or(stdout.as_fd(), AsFd::as_fd);
    let archive = File::from(archive.try_clone_to_owned()?);

    let state = address.connect_or_open().await?;
    let staging = staging_folder(state_dir)?;
    let had_databases = state_dir.join(PrivateData::PATH).exists();
    state.all(StateSnapshot { folder: staging.path().to_owned() }).await?;
    // If the snapshot has no databases, their server is not running, so their files can be copied
    // directly.
    let is_at_rest = had_databases && !staging.path().join(PrivateData::PATH).exists();
    let at_rest = is_at_rest.then(|| PrivateData::hold(state_dir)).transpose()?;

    let copied = COPIED.into_iter().chain(at_rest.as_ref().map(|_| PrivateData::PATH));
    let snapshot = names_in(staging.path())?.into_iter().map(|name| (staging.path(), name));
    // Each level of a volume's folders takes a descriptor, and a container chooses how many there are.
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).ok();
    let mut writer = Writer::new(&archive);
    for (folder, name) in snapshot.chain(copied.map(|name| (&**state_dir, name.into()))) {
        writer.add(folder, name.as_ref(), UNFINISHED).with_context(cannot_write)?;
    }
    if let Some(first) = writer.changed.first() {
        output::note(format_args!(
            "note: a volume was in use, as {first:?} changed; for a consistent copy, stop the daemon first"
        ));
    }
    if let count @ 1.. = writer.too_deep {
        output::note(format_args!(
            "warning: {count} files of volumes are left out, since their paths are too long to restore"
        ));
    }
    writer.finish().with_context(cannot_write)?;
    output::note(format_args!(
        "note: restoring this backup needs the key in {}, which it does not hold; keep a copy of that file elsewhere",
        vault_key_file.display()
    ));
    let Some(unfinished) = unfinished else { return Ok(()) };
    archive.sync_all().with_context(cannot_write)?;
    unfinished.persist_noclobber(&file).with_context(cannot_write)?;
    output::line(format_args!("wrote {}", file.display()))
}

pub(super) fn restore(Restore { file, key, force }: Restore, config: Option<&Path>) -> Result<()> {
    let StatePaths { state_dir, vault_key_file } = Address::of(config, Search::Everywhere)?.paths;
    let archive = match file == Path::new("-") {
        true => io::stdin().as_fd().try_clone_to_owned().map(File::from),
        false => File::open(&file),
    };
    let archive = archive.with_context(|| format!("cannot read {}", file.display()))?;
    let _lock = FolderLock::take(&state_dir)?;
    let refused = || format!("{} was not restored, and nothing has changed", file.display());

    let staging = staging_folder(&state_dir)?;
    archive::extract(archive, staging.path()).with_context(refused)?;

    let snapshot = match Snapshot::open(staging.path(), key.as_ref().unwrap_or(&vault_key_file)) {
        Err(StoreError::WrongKey { path, problem }) => bail!(
            "{}: {} {problem}; pass the key file from the time of the backup with `--key`",
            refused(),
            path.display(),
        ),
        opened => opened.with_context(refused)?,
    };
    // Ignore a current store that cannot be opened, since that is the usual reason to restore.
    let rotated = snapshot.rotated_since(&state_dir, &vault_key_file).unwrap_or_default();
    ensure!(
        force || rotated.is_empty(),
        "{}: {} rotated since, so the backup's values are spent. Save the present ones with `purser vault get`, restore with `--force`, and set them again",
        refused(),
        rotated.join(", "),
    );
    snapshot.seal_under(&vault_key_file).with_context(refused)?;

    if let Some(replaced) = swap(&state_dir, staging.path())? {
        output::note(format_args!("note: what it replaced is in {}", replaced.display()));
    }
    output::line(format_args!("restored {}", file.display()))
}

/// Moves the restored parts into the state folder. Returns where the former ones went, if any.
fn swap(state_dir: &Path, staging: &Path) -> Result<Option<PathBuf>> {
    // `exposed` lists the host folders that containers could write to. Merge it instead of
    // replacing it, because those folders must stay untrusted.
    for name in names_in(&staging.join("exposed")).unwrap_or_default() {
        fs::create_dir_all(state_dir.join("exposed"))?;
        fs::rename(staging.join("exposed").join(&name), state_dir.join("exposed").join(name))?;
    }
    let time = humantime::format_rfc3339_millis(SystemTime::now()).to_string().replace(':', "");
    let replaced = state_dir.join(format!("replaced-{time}"));
    fs::create_dir(&replaced)?;
    let parts = ["volumes", PrivateData::FOLDER].into_iter().chain(Snapshot::FILES);
    for (from, to) in [(state_dir, &*replaced), (staging, state_dir)] {
        for name in parts.clone().filter(|name| from.join(name).exists()) {
            fs::rename(from.join(name), to.join(name))
                .with_context(|| format!("cannot move {name} to {}", to.display()))?;
        }
    }
    rustix::fs::syncfs(File::open(state_dir)?)?;
    Ok(fs::remove_dir(&replaced).is_err().then_some(replaced))
}

/// Makes a temporary folder in the state folder. No container can see it there, and its files can
/// be moved into place with a rename.
fn staging_folder(state_dir: &Path) -> Result<TempDir> {
    TempDir::with_prefix_in("backup-", state_dir)
        .with_context(|| format!("cannot write in {}", state_dir.display()))
}

fn names_in(folder: &Path) -> Result<Vec<std::ffi::OsString>> {
    fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name())).collect()
}
