//! The end of the journal, as responses.

use purser_wire::payload::{Failure, tagged_json};
use tokio::sync::Semaphore;

use super::Call;
use crate::daemon::Daemon;
use crate::journal::{Reader, Record};

const DEFAULT_LINES: usize = 100;
const MAX_LINES: usize = 1000;

/// Each read goes through the whole journal, so tools that keep asking get one thread between them.
static READER: Semaphore = Semaphore::const_new(1);

pub(super) async fn send_last(
    daemon: &Daemon,
    call: Call<'_>,
    lines: Option<usize>,
    is_wanted: impl Fn(&Record) -> bool + Send + 'static,
) -> Result<(), Failure> {
    let (mut reader, turn) = (Reader::new(daemon.state_dir()), READER.acquire().await);
    let read = tokio::task::spawn_blocking(move || {
        let mut records = reader.read(is_wanted)?;
        drop(turn);
        Ok(records
            .split_off(records.len().saturating_sub(lines.unwrap_or(DEFAULT_LINES).min(MAX_LINES))))
    });
    let records = read.await.unwrap_or_else(|error| Err(std::io::Error::other(error)));
    for record in records
        .map_err(|error| Failure::new("logs", format_args!("cannot read the logs: {error}")))?
    {
        call.scope.respond(tagged_json(0, &record));
        call.scope.flushed().await;
    }
    Ok(())
}
