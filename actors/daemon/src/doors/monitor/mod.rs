//! Monitoring: the log of calls, metrics and health checks.

mod call;
pub(crate) mod http;
mod metrics;

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::future::join_all;

pub(crate) use self::call::Call;
use crate::doors::rows::{CallsRow, Usage};
use crate::fleet::Fleet;
use crate::fleet::tally::CallOutcome;

/// A provider that takes longer to say how much memory its containers use is left out.
const PROVIDER_WAIT: Duration = Duration::from_secs(2);

pub(crate) async fn usage(fleet: &Fleet) -> Usage {
    let calls = fleet.agents().into_iter().flat_map(|agent| {
        let tools = agent.toolbox.get().calls.by_tool();
        tools.into_iter().map(move |(tool, counts)| CallsRow {
            agent: agent.name.clone(),
            tool,
            calls: counts.total(),
            failed: counts.total() - counts.of(CallOutcome::Ok),
        })
    });
    Usage { calls: calls.collect(), memory: memory(fleet).await }
}

/// Bytes, by the id of the run.
async fn memory(fleet: &Fleet) -> BTreeMap<String, u64> {
    let (providers, places) = (fleet.providers(), fleet.providers().all());
    let asked = places.iter().map(|it| tokio::time::timeout(PROVIDER_WAIT, providers.memory(it)));
    join_all(asked).await.into_iter().flatten().flatten().flatten().collect()
}
