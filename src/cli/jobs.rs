//! `purser jobs`.

use std::path::Path;

use anyhow::{Result, ensure};
use jiff::Timestamp;
use jiff::tz::TimeZone;
use purser_daemon::api::methods::{JobsCancel, JobsList, JobsWait};
use purser_daemon::api::{JobRow, JobState};

use super::daemon::{self, Address};
use super::output;
use super::reply::Reply;
use crate::config::Search;

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub(super) struct Args {
    #[command(subcommand)]
    command: Option<Command>,
    /// List only this agent's jobs
    agent: Option<String>,
    /// How many of the newest jobs to list
    #[arg(long, short = 'n', value_name = "N", default_value_t = 200)]
    last: u32,
    /// List every job that is kept
    #[arg(long, conflicts_with = "last")]
    all: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Print a job's reply from its start, and exit as `send` would
    Wait {
        /// The job
        id: String,
        /// Print every chunk of the reply as a line of JSON
        #[arg(long)]
        json: bool,
    },
    /// End a job. Its agent goes on with the next
    Cancel {
        /// The job
        id: String,
    },
}

pub(super) async fn run(args: Args, config: Option<&Path>) -> Result<()> {
    let Args { command, agent, last, all, json } = args;
    let reader = async || Address::of(config, Search::Everywhere)?.connect_or_open().await;
    match command {
        Some(Command::Wait { id, json }) => {
            let daemon = reader().await?;
            Reply::new(daemon.call(JobsWait { id: id.clone() }), Some(id)).print(json).await
        }
        Some(Command::Cancel { id }) => {
            let daemon = daemon::connect(config).await?;
            let JobRow { id, state, .. } = daemon.one(JobsCancel { id }).await?;
            ensure!(state == JobState::Cancelled, "job {id} had already ended: it is {state}");
            output::line(format_args!("cancelled job {id}"))
        }
        None => {
            // Ask for one extra job, to find out whether there are older ones.
            let limit = if all { u32::MAX } else { last.saturating_add(1) };
            let mut jobs = reader().await?.all(JobsList { agent, limit }).await?.concat();
            if jobs.len() == limit as usize {
                jobs.remove(0);
                output::note("Older jobs are not shown; `--all` lists them.");
            }
            if json { output::json(&jobs) } else { table(jobs) }
        }
    }
}

fn table(jobs: Vec<JobRow>) -> Result<()> {
    let zone = TimeZone::system();
    let local =
        |time: Timestamp| time.to_zoned_datetime(zone.clone()).strftime("%F %T").to_string();
    let rows = jobs.into_iter().map(|job| {
        let JobRow { id, agent, state, exit, queued_at, ended_at, sender } = job;
        let exit = exit.map_or("-".to_owned(), |status| status.to_string());
        let ended = ended_at.map_or("-".to_owned(), local);
        [id, agent, state.to_string(), exit, local(queued_at), ended, sender]
    });
    output::table(["JOB", "AGENT", "STATE", "EXIT", "QUEUED", "ENDED", "SENDER"], rows)
}
