//! Turns `tracing` events into records, for standard error and for the journal.

mod filter;
mod format;
mod layer;
mod queue;
#[cfg(test)]
mod tests;

use std::backtrace::{Backtrace, BacktraceStatus};
use std::io::{self, Write};
use std::path::Path;
use std::sync::LazyLock;
use std::{env, panic, process};

use anyhow::{Context, Result};
use indicatif::MultiProgress;
use purser_daemon::journal::{self, Line, Record};
use rustix::process::{DumpableBehavior, set_dumpable_behavior};
use tracing::Level;
use tracing_subscriber::layer::SubscriberExt;

use self::filter::Filter;
pub(crate) use self::format::{Format, Style, printable};
use self::layer::{Outlets, RecordLayer};
use self::queue::Queue;

/// Progress bars share standard error with the log, which is written above them.
pub(crate) static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// The `[log]` table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct LogConfig {
    pub(crate) format: Format,
    pub(crate) level: Level,
}

impl Default for LogConfig {
    fn default() -> Self {
        Self { format: Format::Text, level: Level::INFO }
    }
}

/// Writes out what is still queued when it is dropped.
#[must_use]
pub(crate) struct Guard(Outlets);

impl Drop for Guard {
    fn drop(&mut self) {
        self.0.flush();
    }
}

/// Starts logging for this process, to the journal and, with `console`, to standard error.
/// From here on a panic is logged and then aborts the process.
pub(crate) fn start(config: &LogConfig, state_dir: &Path, console: bool) -> Result<Guard> {
    let filter = Filter::new(config.level, &env::var("RUST_LOG").unwrap_or_default())
        .context("RUST_LOG is not a level or a list such as `info,purser_daemon=debug`")?;
    let mut writer = journal::Writer::open(state_dir).with_context(|| {
        format!(
            "cannot keep logs in {}; set `state_dir` to a folder that you can write",
            state_dir.display()
        )
    })?;
    // Each output has its own thread, so that a stalled terminal does not delay the journal.
    let outlets = Outlets {
        journal: Queue::spawn("journal", Record::to_json, move |lines| writer.write(lines))?,
        console: console.then(|| console_queue(config.format)).transpose()?,
    };
    let layer = RecordLayer::new(filter, outlets.clone());
    tracing::subscriber::set_global_default(tracing_subscriber::registry().with(layer))?;
    log_panics(outlets.clone());
    Ok(Guard(outlets))
}

fn console_queue(format: Format) -> io::Result<Queue> {
    let style = Style::new(format, &io::stderr());
    let write = |lines: &[Line]| {
        let text: String = lines.iter().flat_map(|line| [&*line.text, "\n"]).collect();
        BARS.suspend(|| io::stderr().write_all(text.as_bytes()))
    };
    Queue::spawn("console", move |record| style.line(record), write)
}

fn log_panics(outlets: Outlets) {
    let print = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        // Build the record directly, because the panic may have come from inside `tracing`.
        let mut record = Record::new(journal::Level::Error, "daemon", panic.to_string());
        let backtrace = Backtrace::capture();
        if backtrace.status() == BacktraceStatus::Captured {
            record.fields.insert("backtrace".into(), backtrace.to_string().into());
        }
        outlets.send(&record, true);
        outlets.flush();
        if outlets.console.is_none() {
            print(panic);
        }
        // A core file would hold the vault's key and values.
        set_dumpable_behavior(DumpableBehavior::NotDumpable).ok();
        // Abort in debug builds too, so that the daemon never runs on with a dead actor.
        process::abort();
    }));
}
