//! Asking a tool something. A call waits through restarts, up to its timeout. It goes on to the next
//! container only if the last one provably never saw it.

use std::time::{Duration, Instant};

use bytes::Bytes;
use humantime::format_duration;
use purser_wire::payload::mcp::{Answer, McpError, decode_answer};
use purser_wire::tags::Exchange;
use tokio::time::timeout;

use super::listing::{self, Listing};
use super::{Tool, ToolStatus};
use crate::api::State;
use crate::config::AgentName;
use crate::fault::Quoted;
use crate::run::{Outcome, Run, Work};

/// The longest that one tool may hold up the list of all.
pub(super) const LIST_WAIT: Duration = Duration::from_secs(10);

/// A request that is itself what kills each container must not be passed on for ever.
const MAX_CONTAINERS_TRIED: usize = 8;

impl Tool {
    /// `caller` is the agent whose own program asks.
    pub(crate) async fn exchange(
        &self,
        exchange: Exchange,
        params: Bytes,
        caller: Option<&AgentName>,
    ) -> Answer {
        let limit = self.status().assignment.definition.timeout();
        timeout(limit, self.deliver(exchange, params, caller))
            .await
            .unwrap_or_else(|_| Err(self.timed_out(limit)))
    }

    /// Its tools or its resources, promptly.
    pub(crate) async fn list(
        &self,
        exchange: Exchange,
        caller: Option<&AgentName>,
    ) -> Result<Listing, McpError> {
        let patience = self.status().awaited_until.saturating_duration_since(Instant::now());
        let has_settled = |status: &ToolStatus| {
            (status.listing.is_some() || status.fault.is_some()).then_some(())
        };
        timeout(patience, self.wait(has_settled)).await.ok();

        let (kept, changes, is_fresh, is_running) = {
            let status = self.status();
            let kept = status.listing.clone().filter(|_| exchange == Exchange::ListTools);
            (
                kept,
                status.list_changes,
                status.list_changes == status.list_changes_seen,
                status.state == State::Running,
            )
        };
        if !is_running || (kept.is_some() && is_fresh) {
            return kept.ok_or_else(|| self.unavailable());
        }
        let fetch =
            listing::fetch(exchange, async |params| self.deliver(exchange, params, caller).await);
        let fetched = timeout(LIST_WAIT, fetch)
            .await
            .unwrap_or_else(|_| Err(self.error("did not answer in time")));
        if let (Ok(listing), Exchange::ListTools) = (&fetched, exchange) {
            self.0.status.send_modify(|status| {
                (status.listing, status.list_changes_seen) = (Some(listing.clone()), changes)
            });
        }
        fetched.or_else(|error| kept.ok_or(error))
    }

    async fn deliver(
        &self,
        exchange: Exchange,
        params: Bytes,
        caller: Option<&AgentName>,
    ) -> Answer {
        let failed_before = self.status().failed_starts;
        let mut tried = None;
        for _ in 0..MAX_CONTAINERS_TRIED {
            let run = self.next_run(tried.as_ref(), failed_before).await?;
            let work = Work::Exchange { exchange, params: params.clone(), caller: caller.cloned() };
            match run.submit(work).outcome().await {
                Outcome::Answered(answer) => match decode_answer(&answer) {
                    Err(error) if error.code == McpError::UNDELIVERED => {}
                    answer => return answer,
                },
                Outcome::Undelivered => {}
                Outcome::Refused(why) => {
                    return Err(self.error(format_args!("cannot be called: {why}")));
                }
                Outcome::Lost => {
                    let why = run.ended().await;
                    return Err(self
                        .error(format_args!("ended during the call, which may have run: {why}")));
                }
            }
            tried = Some(run);
        }
        Err(self.unavailable())
    }

    async fn next_run(&self, tried: Option<&Run>, failed_before: u64) -> Result<Run, McpError> {
        let run = self.wait(|status| {
            let has_failed = status.state == State::Backoff || status.failed_starts > failed_before;
            if status.state == State::Stopped || (status.is_broken && has_failed) {
                return Some(None);
            }
            status.run.clone().filter(|run| Some(run) != tried).map(Some)
        });
        run.await.ok_or_else(|| self.unavailable())
    }

    fn timed_out(&self, limit: Duration) -> McpError {
        let limit = format_duration(limit);
        if let Some(waiting) = self.waiting() {
            return self
                .error(format_args!("did not answer within {limit}: it is waiting for {waiting}"));
        }
        let status = self.status();
        let Some(run) = &status.run else {
            return self
                .error(format_args!("did not come back within {limit}: {}", status.why_down()));
        };
        let advice = if status.state == State::Running {
            run.probe();
            "the call was cancelled; if it needs longer, raise the tool's `timeout`"
        } else {
            "it has not finished starting; check that it speaks what its `program` says, or raise its `timeout`"
        };
        let output = Vec::from(run.status().output.clone());
        self.error(format_args!("did not answer within {limit}: {advice}{}", Quoted(&output)))
    }

    fn unavailable(&self) -> McpError {
        let waiting = self.waiting();
        match (&self.status().fault, waiting) {
            (Some(why), _) => self.error(format_args!("is not running: {why}")),
            (None, Some(waiting)) => {
                self.error(format_args!("is still starting: it is waiting for {waiting}"))
            }
            (None, None) => self.error("is still starting"),
        }
    }

    fn error(&self, what: impl std::fmt::Display) -> McpError {
        McpError::internal(format_args!("tool {} {what}", self.name()))
    }
}
