//! `purser demo`: runs the daemon on a built-in config, and drives it through its control socket.

mod site;
mod tour;

use std::{fs, io};

use anyhow::{Context, Result, anyhow};
use purser_daemon::journal::Reader;

use self::tour::Tour;
use super::daemon::Address;
use super::output;
use crate::config::{self, FILE_NAME, Search};
use crate::logging::{Format, Style};
use crate::orchestrator::Orchestrator;

const CONFIG: &str = include_str!("purser.toml");

#[derive(clap::Args)]
pub(super) struct Args {
    /// Keep the daemon up after the tour, until Ctrl-C
    #[arg(long)]
    stay: bool,
}

pub(super) async fn run(Args { stay }: Args) -> Result<()> {
    let folder = tempfile::Builder::new()
        .prefix("purser-demo-")
        .tempdir()
        .context("cannot make a temporary folder")?;
    let config = folder.path().join(FILE_NAME);
    let (api, thief) = (site::start().await?, site::start().await?);
    fs::write(&config, CONFIG.replace("$API", &api).replace("$THIEF", &thief))?;
    let address = Address::of(Some(&config), Search::Everywhere)?;

    let mut orchestrator = Orchestrator::start(config::load(&config)?, false).await?;
    let mut toured = tokio::select! {
        toured = async { Tour { daemon: address.connect().await?, config: &config, api, thief }.run().await } => toured,
        () = orchestrator.until_signalled() => Err(anyhow!("the demo was interrupted")),
    };
    if stay && toured.is_ok() {
        toured = output::line(format_args!(
            "\nThe daemon stays up until Ctrl-C. In another terminal:\n\n  export PURSER_CONFIG={}\n  \
             purser ps\n  purser send clerk tools\n  purser vault history bank/login\n  purser logs -f",
            config.display()
        ));
        orchestrator.until_signalled().await;
    }
    orchestrator.shut_down().await?;

    output::line("\nThe daemon's log:\n")?;
    let style = Style::new(Format::Text, &io::stdout());
    Reader::new(&address.paths.state_dir)
        .read(|_| true)?
        .iter()
        .try_for_each(|record| output::line(style.line(record)))?;
    toured?;
    output::line(
        "\nEvery step succeeded, and no container is left. `purser init` writes a config of your own.",
    )
}
