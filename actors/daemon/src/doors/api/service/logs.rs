//! Sends the last lines of the journal as responses.

use std::io;
use std::rc::Rc;

use purser_wire::payload::{Failure, tagged_json};
use purser_wire::{Budget, Share};
use tokio::sync::Mutex;

use super::Call;
use crate::base::journal::{Reader, Record};
use crate::fleet::Fleet;

const DEFAULT_LINES: usize = 100;
const MAX_LINES: usize = 1000;

/// Limits the time and the memory that one account's requests for logs take.
#[derive(Clone)]
pub(super) struct LogReads {
    /// A read may scan the whole journal, so only one runs at a time.
    turn: Rc<Mutex<()>>,
    unsent: Share,
}

impl LogReads {
    pub(super) fn new(budget: &Budget) -> Self {
        Self { turn: Rc::default(), unsent: budget.share("the logs that a tool has not read") }
    }

    pub(super) fn with_own_share(&self, budget: &Budget) -> Self {
        Self { turn: self.turn.clone(), ..Self::new(budget) }
    }
}

pub(super) async fn send_last(
    fleet: &Fleet,
    call: Call<'_>,
    lines: Option<usize>,
    is_wanted: impl Fn(&Record) -> bool + Send + 'static,
) -> Result<(), Failure> {
    let count = lines.unwrap_or(DEFAULT_LINES).min(MAX_LINES);
    let (mut reader, turn) = (Reader::new(fleet.state_dir()), call.log_reads.turn.lock().await);
    let read = tokio::task::spawn_blocking(move || {
        reader.read_last(count, |record| is_wanted(&record).then(|| tagged_json(0, &record)))
    });
    let responses = (read.await.unwrap_or_else(|error| Err(io::Error::other(error))))
        .map_err(|error| Failure::new("logs", format_args!("cannot read the logs: {error}")))?;
    let _charge = (call.log_reads.unsent.reserve(responses.iter().map(|it| it.len()).sum()).await)
        .map_err(|why| Failure::new("busy", format_args!("{why}; read the earlier responses")))?;
    drop(turn);
    for response in responses {
        call.scope.respond(response);
        call.scope.flushed().await;
    }
    Ok(())
}
