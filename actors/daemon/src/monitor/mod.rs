//! What the daemon shows of itself: its calls, metrics, and health.

mod call;
pub(crate) mod http;
mod metrics;

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::future::join_all;

pub(crate) use self::call::Call;
use crate::api::{CallsRow, Usage};
use crate::daemon::Daemon;
use crate::tally::CallOutcome;

/// The name under which the token of `/metrics` is stored. No agent can have it.
pub(crate) const SCRAPER: &str = "@metrics";

/// A provider that takes longer to say how much memory its containers use is left out.
const PROVIDER_WAIT: Duration = Duration::from_secs(2);

pub(crate) async fn usage(daemon: &Daemon) -> Usage {
    let calls = daemon.agents().into_iter().flat_map(|agent| {
        let tools = agent.toolbox.borrow().calls.by_tool();
        tools.into_iter().map(move |(tool, counts)| CallsRow {
            agent: agent.name.clone(),
            tool,
            calls: counts.total(),
            failed: counts.total() - counts.of(CallOutcome::Ok),
        })
    });
    Usage { calls: calls.collect(), memory: memory(daemon).await }
}

/// Bytes, by the id of the run.
async fn memory(daemon: &Daemon) -> BTreeMap<String, u64> {
    let (providers, places) = (daemon.providers(), daemon.providers().all());
    let asked = places.iter().map(|it| tokio::time::timeout(PROVIDER_WAIT, providers.memory(it)));
    join_all(asked).await.into_iter().flatten().flatten().flatten().collect()
}
