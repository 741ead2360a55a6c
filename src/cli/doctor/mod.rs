//! `purser doctor`: checks the host and the setup, and says how to fix each problem.

mod apparmor;
#[cfg(feature = "kubernetes")]
mod cluster;
mod host;
mod setup;

use std::fmt::Display;
use std::path::Path;

use anyhow::{Result, ensure};
use serde::Serialize;

use super::output;

#[derive(clap::Args)]
pub(super) struct Args {
    /// Print an array of `{"check","verdict","detail"}`
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Verdict {
    Ok,
    /// Purser can run, but something is missing or limited.
    Warn,
    /// Purser, or something in the config, cannot run.
    Fail,
}

#[derive(Serialize)]
struct Finding {
    check: &'static str,
    verdict: Verdict,
    detail: String,
}

#[derive(Default)]
struct Report(Vec<Finding>);

impl Report {
    fn add(&mut self, check: &'static str, verdict: Verdict, detail: impl Display) {
        self.0.push(Finding { check, verdict, detail: format!("{detail:#}") });
    }

    fn print(&self) -> Result<()> {
        self.0.iter().try_for_each(|Finding { check, verdict, detail }| {
            let verdict = match verdict {
                Verdict::Ok => "ok",
                Verdict::Warn => "warn",
                Verdict::Fail => "FAIL",
            };
            let detail = detail.trim_end().replace('\n', &format!("\n{:18}", ""));
            output::untrusted(&format!("{verdict:6}{check:12}{detail}\n"))
        })
    }
}

pub(super) async fn run(Args { json }: Args, config: Option<&Path>) -> Result<()> {
    let mut report = Report::default();
    let loaded = setup::config(&mut report, config);
    host::check(&mut report, loaded.as_ref()).await;
    if let Some(loaded) = &loaded {
        #[cfg(feature = "kubernetes")]
        if let crate::config::RuntimeConfig::Kubernetes(settings) = &loaded.runtime {
            cluster::check(&mut report, settings).await;
        }
        setup::check(&mut report, loaded).await;
    }
    if json { output::json(&report.0) } else { report.print() }?;
    let failures = report.0.iter().filter(|finding| finding.verdict == Verdict::Fail).count();
    ensure!(failures == 0, "{failures} of the checks failed");
    Ok(())
}
