//! `purser image`.

use std::path::Path;

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use purser_daemon::api::methods::{ImagesList, ImagesPrune, ImagesPull};
use purser_daemon::api::{Control, ImageRow, PrunedRow, Pull, Responses};

use super::{daemon, output};
use crate::logging::printable;
use crate::orchestrator::pulls;

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// List the images that providers hold
    Ls {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Pull the current image for each tag in the config. Containers keep their image until they
    /// restart
    Pull {
        /// A tool, an agent, or an image as the config writes it [default: all]
        names: Vec<String>,
    },
    /// Delete the images that neither the config nor a container needs
    Prune,
}

pub(super) async fn run(command: Command, config: Option<&Path>) -> Result<()> {
    let daemon = daemon::connect(config).await?;
    match command {
        Command::Ls { json } => {
            let (mut rows, listed) = daemon.call(ImagesList {}).gather().await;
            rows.sort_by(|a, b| (&a.provider, &a.image.name).cmp(&(&b.provider, &b.image.name)));
            if json { output::json(&rows) } else { table(rows) }?;
            Ok(listed?)
        }
        Command::Pull { names } => pull(&daemon, names).await,
        Command::Prune => {
            let (rows, pruned) = daemon.call(ImagesPrune {}).gather().await;
            for PrunedRow { provider, pruned } in rows {
                for image in pruned.images {
                    output::untrusted(&format!("deleted {image}\n"))?;
                }
                output::line(format_args!("freed {} on {provider}", ByteSize(pruned.bytes)))?;
            }
            Ok(pruned?)
        }
    }
}

/// A pull, whose progress is drawn.
pub(super) struct Pulls(Responses<Pull>);

impl Pulls {
    pub(super) fn start(daemon: &Control, request: ImagesPull) -> Self {
        Self(daemon.call(request))
    }

    /// The next image's `Done` or `Failed`.
    pub(super) async fn next(&mut self) -> Result<Option<Pull>> {
        let mut bar = None;
        loop {
            match self.0.next().await? {
                Some(Pull::Progress { image, done, total }) => {
                    let bar = bar.get_or_insert_with(|| pulls::bar(&image, total));
                    bar.set_length(total);
                    bar.set_position(done);
                }
                Some(Pull::Installing { image, line }) => {
                    let text = printable(&format!("Installing {image}: {line}")).into_owned();
                    bar.get_or_insert_with(|| pulls::bar(&image, 0)).set_message(text);
                }
                end => return Ok(end),
            }
        }
    }
}

async fn pull(daemon: &Control, names: Vec<String>) -> Result<()> {
    let (mut pulls, mut failures) = (Pulls::start(daemon, ImagesPull { names, restart: false }), 0);
    while let Some(response) = pulls.next().await? {
        match response {
            Pull::Progress { .. } | Pull::Installing { .. } => {}
            Pull::Done { image, earlier, digest, used_by, .. } => {
                let change = match earlier {
                    None => format!("is {}", short(&digest)),
                    Some(earlier) if earlier == digest => "is up to date".to_owned(),
                    Some(earlier) => format!(
                        "was {} and is now {}; to use it, `purser restart` {}",
                        short(&earlier),
                        short(&digest),
                        used_by.join(", ")
                    ),
                };
                output::untrusted(&format!("{image} {change}\n"))?;
            }
            Pull::Failed(why) => {
                output::note(why);
                failures += 1;
            }
        }
    }
    ensure!(failures == 0, "{failures} of the images could not be pulled, and stay as they were");
    Ok(())
}

fn table(rows: Vec<ImageRow>) -> Result<()> {
    let heading = ["IMAGE", "VERSION", "PROVIDER", "DIGEST", "SIZE", "RUNNING", "USED BY"];
    let rows = rows.into_iter().map(|ImageRow { provider, image }| {
        let (size, running) = (ByteSize(image.bytes), if image.running { "yes" } else { "no" });
        let users = image.used_by.join(", ");
        let (version, digest) =
            (image.version.as_deref().map_or("-".into(), short), short(&image.digest));
        [image.name, version, provider, digest, size.to_string(), running.to_owned(), users]
    });
    output::table(heading, rows)
}

/// The start of a digest or a commit, or the whole of a version.
pub(super) fn short(text: &str) -> String {
    let text = text.trim_start_matches("sha256:");
    let is_hash = text.chars().all(|c| c.is_ascii_hexdigit());
    text.chars().take(if is_hash { 12 } else { usize::MAX }).collect()
}
