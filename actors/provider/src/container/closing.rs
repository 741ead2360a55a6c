//! The end of a container whose provider shuts down.

use purser_wire::Scope;
use purser_wire::payload::secret::LAST_CHECKPOINT_TIME;
use purser_wire::payload::{Kind, outcome};
use purser_wire::tags::{Channel, Tags};
use tokio::time::timeout;

/// Asks the proxy to end the program, and passes the program's last values on to the client.
pub(super) async fn last_checkpoint(kind: Kind, begin: Scope, run: Scope) {
    let answer = begin.open(Tags::begin_provider(kind).request(Channel::Checkpoint, &[])).one();
    if let Ok(Ok(answer)) = timeout(LAST_CHECKPOINT_TIME, answer).await
        && let Ok(values) = outcome::decode(&answer)
        && values != "{}"
    {
        run.open_in_order(Tags::run_provider(kind).request(Channel::Checkpoint, &values));
    }
}
