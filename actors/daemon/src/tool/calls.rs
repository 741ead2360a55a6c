//! Asking a tool something. A call waits through restarts, up to its timeout. It goes on to the next
//! container only if the last one provably never saw it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use humantime::format_duration;
use purser_mcp::Request;
use purser_mcp::raw::Object;
use purser_wire::payload::mcp::{Answer, McpError, decode_answer};
use purser_wire::payload::secret::Mode;
use purser_wire::tags::Exchange;
use tokio::time::timeout;

use super::catalog::Kept;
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

/// How new a list must be.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Freshness {
    /// It reflects every change that the tool has announced.
    Announced,
    /// A tool that announces no changes of its resources is also asked, if that costs no key.
    Latest,
}

impl Tool {
    /// `caller` is the agent whose own program asks.
    pub(crate) async fn request(&self, mut request: Request, caller: Option<&AgentName>) -> Answer {
        let (limit, is_filtered) = {
            let definition = &self.status().assignment.definition;
            if let Some(caller) = &mut request.caller {
                caller.wishes.shared = definition.is_shared();
            }
            (definition.timeout(), definition.filter().is_some())
        };
        let answer = async {
            if is_filtered && request.exchange == Exchange::CallTool {
                Box::pin(self.admit(&request.params, caller)).await?;
            }
            self.deliver(request, caller).await
        };
        timeout(limit, answer).await.unwrap_or_else(|_| Err(self.timed_out(limit)))
    }

    /// Lets a call through only if it names, once, a tool that is listed and allowed. A server may
    /// take other spellings of a name, or of `name` itself, than the filter knows.
    async fn admit(&self, call: &Bytes, caller: Option<&AgentName>) -> Result<(), McpError> {
        let call = Object::parse(call).unwrap_or_default();
        let name: String = call.get("name").unwrap_or_default();
        let refusal = |why: &str| {
            let message = format_args!("tool {} does not offer {name:?}: {why}", self.name());
            Err(McpError::new(McpError::INVALID_PARAMS, message))
        };
        if call.members().filter(|(member, _)| member.eq_ignore_ascii_case("name")).count() != 1 {
            return refusal("a call has exactly one `name`");
        }
        if self.status().assignment.definition.filter().is_some_and(|it| !it.admits(&name)) {
            return refusal("its `allow` or `deny` list in the config excludes it");
        }
        if self.status().catalog.is_empty() {
            // Unlike a list, a call waits for the start.
            let failed_before = self.status().failed_starts;
            self.wait(|status| {
                let has_failed = status.fault.is_some() && status.is_broken;
                let is_over =
                    status.state == State::Stopped || status.failed_starts > failed_before;
                (!status.catalog.is_empty() || has_failed || is_over).then_some(())
            })
            .await;
        }
        let listing =
            self.list_unfiltered(Exchange::ListTools, Freshness::Announced, caller).await?;
        if listing.iter().any(|item| item.name == name) {
            Ok(())
        } else {
            refusal("it is not listed")
        }
    }

    pub(crate) fn instructions(&self) -> Option<Arc<str>> {
        self.status().catalog.offer().instructions.clone()
    }

    /// One of its lists, promptly.
    pub(crate) async fn list(
        &self,
        exchange: Exchange,
        freshness: Freshness,
        caller: Option<&AgentName>,
    ) -> Result<Listing, McpError> {
        let listing = Box::pin(self.list_unfiltered(exchange, freshness, caller)).await?;
        Ok(match self.status().assignment.definition.filter() {
            Some(filter) if exchange == Exchange::ListTools => {
                listing.iter().filter(|item| filter.admits(&item.name)).cloned().collect()
            }
            _ => listing,
        })
    }

    async fn list_unfiltered(
        &self,
        exchange: Exchange,
        freshness: Freshness,
        caller: Option<&AgentName>,
    ) -> Result<Listing, McpError> {
        let patience = self.status().awaited_until.saturating_duration_since(Instant::now());
        let has_settled = |status: &ToolStatus| {
            (!status.catalog.is_empty() || status.fault.is_some()).then_some(())
        };
        timeout(patience, self.wait(has_settled)).await.ok();

        let Kept { listing: kept, is_fresh, changes } = self.status().catalog.get(exchange);
        if self.status().is_asleep() {
            return kept.ok_or_else(|| self.error("is asleep, and had not given this list"));
        }
        let may_have_changed = freshness == Freshness::Latest
            && exchange == Exchange::ListResources
            && self.status().catalog.offer().has_silent_resources
            && !self.rotates();
        if self.status().state != State::Running || (is_fresh && !may_have_changed) {
            return kept.ok_or_else(|| self.unavailable());
        }
        let ask = async |params| self.deliver(Request::plain(exchange, params), caller).await;
        let fetch = async {
            let _turn = self.0.fetches.acquire().await;
            listing::fetch(exchange, ask).await
        };
        let fetched = timeout(LIST_WAIT, fetch)
            .await
            .unwrap_or_else(|_| Err(self.error("did not answer in time")));
        if let Ok(listing) = &fetched {
            self.0.status.send_modify(|it| it.catalog.put(exchange, listing.clone(), changes));
        }
        fetched.or_else(|error| kept.ok_or(error))
    }

    fn rotates(&self) -> bool {
        let rotates = |run: &Run| run.status().declared.values().any(|it| *it == Mode::Rotating);
        self.status().run.as_ref().is_some_and(rotates)
    }

    async fn deliver(&self, mut request: Request, caller: Option<&AgentName>) -> Answer {
        let failed_before = self.status().failed_starts;
        let mut tried = None;
        for _ in 0..MAX_CONTAINERS_TRIED {
            let run = self.next_run(tried.as_ref(), failed_before).await?;
            let work = Work::Exchange { request: request.clone(), caller: caller.cloned() };
            match run.submit(work).outcome().await {
                Outcome::Answered(answer) if answer.is_empty() => {
                    request = request.fall_back()?;
                    continue;
                }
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
