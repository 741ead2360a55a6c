//! `purser df`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use bytesize::ByteSize;
use futures_util::future::join3;
use purser_daemon::api::methods::{DatabasesList, ImagesList, VolumesList};
use purser_daemon::api::{DatabaseRow, ImageRow, VolumeRow};
use purser_daemon::config::Placement;
use purser_provider::disk::usage;
use purser_wire::storage::Space;
use serde::Serialize;

use super::daemon::{self, Address};
use super::output;
use crate::config::Search;

#[derive(clap::Args)]
pub(super) struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report {
    state_dir: PathBuf,
    disk: Space,
    /// The bytes of each part of the state folder.
    totals: Totals,
    volumes: Vec<VolumeRow>,
    databases: Vec<DatabaseRow>,
    images: Vec<ImageRow>,
}

#[derive(Default, Serialize)]
struct Totals {
    volumes: u64,
    databases: u64,
    images: u64,
    logs: u64,
    vault: u64,
    other: u64,
}

pub(super) async fn run(Args { json }: Args, config: Option<&Path>) -> Result<()> {
    let daemon = daemon::connect(config).await?;
    let state_dir = Address::of(config, Search::Everywhere)?.paths.state_dir;
    // What can be listed is shown, even if a provider or the database server is down.
    let ((volumes, of_volumes), (databases, of_databases), (images, of_images)) = join3(
        daemon.call(VolumesList { provider: None }).gather(),
        daemon.call(DatabasesList {}).gather(),
        daemon.call(ImagesList {}).gather(),
    )
    .await;
    let cannot_read = || format!("cannot read {}", state_dir.display());
    let disk = Space::of(&state_dir).with_context(cannot_read)?;
    let totals = Totals::of(&state_dir, &volumes).with_context(cannot_read)?;
    let report = Report { state_dir, disk, totals, volumes, databases, images };
    if json { output::json(&report) } else { report.print() }?;
    Ok(of_volumes.and(of_databases).and(of_images)?)
}

impl Totals {
    fn of(state_dir: &Path, volumes: &[VolumeRow]) -> Result<Self> {
        let own = volumes.iter().filter(|row| row.provider == Placement::EMBEDDED);
        let mut totals = Self { volumes: own.map(|row| row.volume.bytes).sum(), ..Self::default() };
        for entry in state_dir.read_dir()? {
            let entry = entry?;
            let total = match &*entry.file_name().to_string_lossy() {
                "volumes" => continue,
                "postgres" => &mut totals.databases,
                "images" => &mut totals.images,
                "logs" => &mut totals.logs,
                name if name.starts_with("purser.db") => &mut totals.vault,
                _ => &mut totals.other,
            };
            *total += usage(&entry.path());
        }
        Ok(totals)
    }
}

impl Report {
    fn print(self) -> Result<()> {
        let Self { state_dir, disk, totals, volumes, databases, images } = self;
        let abandoned = volumes.iter().filter(|row| row.abandoned).map(|row| row.volume.bytes);
        let abandoned = abandoned.reduce(u64::saturating_add);

        let volumes =
            volumes.into_iter().map(|VolumeRow { provider, volume, limit, abandoned }| {
                let note = if abandoned { "abandoned" } else { "" };
                (volume.bytes, "volume", volume.name, provider, limit, note)
            });
        let databases = databases
            .into_iter()
            .map(|row| (row.bytes, "database", row.scope, "-".into(), Some(row.limit), ""));
        let images = images.into_iter().map(|ImageRow { provider, image }| {
            let note = if image.used_by.is_empty() && !image.running { "unused" } else { "" };
            (image.bytes, "image", image.name, provider, None, note)
        });
        let mut rows = Vec::from_iter(volumes.chain(databases).chain(images));
        rows.sort_by(|one, other| other.cmp(one));
        let rows = rows.into_iter().map(|(bytes, kind, name, provider, limit, note)| {
            let note =
                if limit.is_some_and(|limit| bytes > limit) { "over its limit" } else { note };
            let limit = limit.map_or("-".into(), size);
            [kind.into(), name, provider, size(bytes), limit, note.into()]
        });
        output::table(["KIND", "NAME", "PROVIDER", "SIZE", "LIMIT", "NOTE"], rows)?;

        output::line(format_args!("\nIn {}:", state_dir.display()))?;
        let Totals { volumes, databases, images, logs, vault, other } = totals;
        let parts = [
            ("volumes", volumes),
            ("databases", databases),
            ("images and packages", images),
            ("logs", logs),
            ("the vault and jobs", vault),
            ("other", other),
        ];
        output::columns(parts.map(|(part, bytes)| [format!("  {part}"), size(bytes)]))?;
        let [free, total, reserve] = [disk.free, disk.total, disk.reserve].map(size);
        output::line(format_args!(
            "Its disk has {free} free of {total}. The last {reserve} are reserved for the vault."
        ))?;
        if let Some(bytes) = abandoned.map(size) {
            output::note(format_args!(
                "note: {bytes} are in homes whose entry or project is gone; `purser volume prune` deletes them"
            ));
        }
        Ok(())
    }
}

fn size(bytes: u64) -> String {
    ByteSize(bytes).to_string()
}
