//! `purser image`.

use std::path::Path;

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use purser_daemon::api::methods::{ImagesList, ImagesPrune, ImagesPull};
use purser_daemon::api::{Control, ImageRow, PrunedRow, Pull};

use super::{daemon, output};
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

async fn pull(daemon: &Control, names: Vec<String>) -> Result<()> {
    let (mut responses, mut bar, mut failures) = (daemon.call(ImagesPull { names }), None, 0);
    while let Some(response) = responses.next().await? {
        if !matches!(response, Pull::Progress { .. }) {
            bar.take().inspect(indicatif::ProgressBar::finish_and_clear);
        }
        match response {
            Pull::Progress { image, done, total } => {
                let bar = bar.get_or_insert_with(|| pulls::bar(&image, total));
                bar.set_length(total);
                bar.set_position(done);
            }
            Pull::Done { image, earlier, digest, used_by } => {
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
    let heading = ["IMAGE", "PROVIDER", "DIGEST", "SIZE", "RUNNING", "USED BY"];
    let rows = rows.into_iter().map(|ImageRow { provider, image }| {
        let (size, running) = (ByteSize(image.bytes), if image.running { "yes" } else { "no" });
        let users = image.used_by.join(", ");
        [image.name, provider, short(&image.digest), size.to_string(), running.to_owned(), users]
    });
    output::table(heading, rows)
}

fn short(digest: &str) -> String {
    digest.trim_start_matches("sha256:").chars().take(12).collect()
}
