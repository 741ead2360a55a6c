//! The end of a container that is still active when its provider shuts down.

use std::time::Duration;

use purser_wire::Scope;
use purser_wire::payload::{Kind, outcome};
use purser_wire::tags::{Channel, Tags};
use tokio::time::{sleep, timeout};

/// How long its work may go on.
const DRAIN: Duration = Duration::from_secs(5);
const CHECKPOINT_TIME: Duration = Duration::from_secs(2);

/// Waits for the drain's end, then makes the last checkpoint that a client makes before its own stop.
pub(super) async fn drain(kind: Kind, begin: Scope, run: Scope) {
    sleep(DRAIN).await;
    let answer = begin.open(Tags::begin_provider(kind).request(Channel::Checkpoint, &[])).one();
    if let Ok(Ok(answer)) = timeout(CHECKPOINT_TIME, answer).await
        && let Ok(values) = outcome::decode(&answer)
    {
        run.open_in_order(Tags::run_provider(kind).request(Channel::Checkpoint, &values));
    }
}
