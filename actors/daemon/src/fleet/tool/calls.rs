//! Sending a tool a request. The caller reads the tool's status and goes straight to its run, so a
//! call does not pass through the tool's actor.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use humantime::format_duration;
use purser_mcp::Request;
use purser_mcp::raw::Object;
use purser_wire::payload::mcp::{Answer, McpError, decode_answer};
use purser_wire::payload::secret::Mode;
use purser_wire::tags::Exchange;
use tokio::time::{timeout, timeout_at};

use super::Tool;
use super::actor::Event;
use super::catalog::{Cached, Fetched};
use super::lifecycle::{LIST_WAIT, Lifecycle, Route, Waiter};
use super::listing::{self, Item, Listing};
use super::mounted_file;
use super::pins::{self, DefinitionKind, Record};
use crate::base::config::AgentName;
use crate::fleet::lifecycle::State;
use crate::run::fault::{Quoted, StopReason};
use crate::run::{Outcome, Run, Work};

/// How up to date a list must be.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Freshness {
    /// The list reflects every change that the tool has announced.
    Announced,
    /// A tool that announces no changes of its resources is asked again, unless that would lock a
    /// rotating secret.
    Latest,
    /// As `Announced`, but a sleeping program is woken and asked.
    Awake,
}

impl Tool {
    /// `caller` is set if an agent's own program asks, and not an outside client.
    pub(crate) async fn request(&self, mut request: Request, caller: Option<&AgentName>) -> Answer {
        let (limit, is_checked) = {
            let definition = &self.status().assignment.definition;
            if let Some(caller) = &mut request.caller {
                caller.options.shared = definition.is_shared();
            }
            let is_checked = match request.exchange {
                Exchange::CallTool => definition.is_pinned() || definition.filter().is_some(),
                Exchange::GetPrompt => definition.is_pinned(),
                _ => false,
            };
            (definition.timeout(), is_checked)
        };
        let answer = async {
            if is_checked {
                Box::pin(self.admit(&request, caller)).await?;
            }
            self.deliver(request, caller).await
        };
        let answer = timeout(limit, answer).await.unwrap_or_else(|_| Err(self.timed_out(limit)));
        mounted_file::explain(answer, &self.status().assignment.definition)
    }

    /// Lets a request through only if it has one `name`, of a tool or a prompt that is listed,
    /// allowed and not withheld. A server might accept another spelling of a refused name, or read
    /// a second `name` member.
    async fn admit(&self, request: &Request, caller: Option<&AgentName>) -> Result<(), McpError> {
        let (kind, list) = match request.exchange {
            Exchange::GetPrompt => (DefinitionKind::Prompt, Exchange::ListPrompts),
            _ => (DefinitionKind::Tool, Exchange::ListTools),
        };
        let (tool, call) = (self.name(), Object::parse(&request.params).unwrap_or_default());
        let name: String = call.get("name").unwrap_or_default();
        let refusal = |why: &str| {
            let message = format_args!("tool {tool} does not offer {name:?}: {why}");
            Err(McpError::new(McpError::INVALID_PARAMS, message))
        };
        if call.members().filter(|(member, _)| member.eq_ignore_ascii_case("name")).count() != 1 {
            return refusal("a call has exactly one `name`");
        }
        if !self.status().assignment.definition.allows(kind, &name) {
            return refusal("its `allow` or `deny` list in the config excludes it");
        }
        let (waiter, is_pinned) = (self.begin_call().await, self.is_pinned());
        // A pinned tool's next process may define the name differently from its last.
        let is_ready = |life: &Lifecycle| match is_pinned {
            true => life.is_running() || life.route(&mut waiter.clone()) == Route::Fail,
            false => !life.call_awaits_list(&waiter),
        };
        self.wait(|status| is_ready(&status.life).then_some(())).await;
        let freshness = if is_pinned { Freshness::Awake } else { Freshness::Announced };
        let listing = self.list_unfiltered(list, freshness, caller).await?;
        let record = self.pinned_record();
        let is_withheld = |item: &Item| record.as_ref().is_some_and(|it| !it.has(kind, item));
        match listing.named(&name) {
            Some(item) if !is_withheld(item) => Ok(()),
            None if !listing.iter().any(is_withheld) => refusal("it is not listed"),
            // The name may be the shortened name of a withheld item, which the gateway cannot map back.
            _ => refusal(&format!(
                "a new or changed {kind} is withheld until the user has read `purser diff {tool}` and run `purser approve {tool}`"
            )),
        }
    }

    /// The record of the definitions that clients may get. `None` if the tool is not pinned, so they
    /// may get any.
    fn pinned_record(&self) -> Option<Arc<Record>> {
        self.is_pinned().then(|| self.0.pins.record(self.name()).unwrap_or_default())
    }

    fn is_pinned(&self) -> bool {
        self.status().assignment.definition.is_pinned()
    }

    pub(crate) fn instructions(&self) -> Option<Arc<str>> {
        let text = self.status().catalog.offer().instructions.clone()?;
        let is_in =
            |it: Arc<Record>| it.has(DefinitionKind::Instructions, &pins::instructions(&text));
        self.pinned_record().is_none_or(is_in).then_some(text)
    }

    /// Brings its cached definitions up to date with the changes that it has announced.
    pub(super) async fn refresh(&self) {
        let lists = DefinitionKind::ALL.into_iter().filter_map(DefinitionKind::list);
        join_all(lists.map(|list| self.list_unfiltered(list, Freshness::Announced, None))).await;
        self.flush().await;
    }

    /// Why the tool's calls fail, if it has never started and clients have only its stored lists.
    pub(crate) fn start_error(&self) -> Option<McpError> {
        let has_failed = self.status().life.has_never_started();
        has_failed.then(|| self.unavailable())
    }

    /// One of its lists as it was last fetched.
    pub(crate) fn cached(&self, exchange: Exchange) -> Option<Listing> {
        self.status().catalog.get(exchange).listing
    }

    /// One of its lists, from the cache if that is fresh enough or the tool cannot answer.
    pub(crate) async fn list(
        &self,
        exchange: Exchange,
        freshness: Freshness,
        caller: Option<&AgentName>,
    ) -> Result<Listing, McpError> {
        let listing = Box::pin(self.list_unfiltered(exchange, freshness, caller)).await?;
        let Some(kind) = DefinitionKind::listed_by(exchange) else { return Ok(listing) };
        let record = self.pinned_record().filter(|it| !it.has_list(kind, &listing));
        let definition = &self.status().assignment.definition;
        if record.is_none() && definition.filter().is_none() {
            return Ok(listing);
        }
        let is_offered = |item: &&Item| {
            definition.allows(kind, &item.name)
                && record.as_ref().is_none_or(|it| it.has(kind, item))
        };
        Ok(listing.iter().filter(is_offered).cloned().collect())
    }

    async fn list_unfiltered(
        &self,
        exchange: Exchange,
        freshness: Freshness,
        caller: Option<&AgentName>,
    ) -> Result<Listing, McpError> {
        let deadline = self.status().life.list_deadline();
        if let Some(deadline) = deadline {
            let settled = self.wait(|status| {
                let is_stored = status.catalog.get(exchange).listing.is_some();
                (is_stored || status.life.list_deadline().is_none()).then_some(())
            });
            timeout_at(deadline.into(), settled).await.ok();
        }
        let status = self.status();
        let Cached { listing: cached, is_fresh, changes } = status.catalog.get(exchange);
        let state = status.state();
        let must_wake = state == State::Sleeping && freshness == Freshness::Awake;
        if state == State::Sleeping
            && !must_wake
            && (cached.is_some() || !status.catalog.was_dropped)
        {
            return cached.ok_or_else(|| self.error("is asleep, and had not given this list"));
        }
        let may_have_changed = freshness == Freshness::Latest
            && exchange == Exchange::ListResources
            && status.catalog.offer().has_silent_resources
            && !self.has_rotating_secret();
        if !matches!(state, State::Running | State::Sleeping)
            || (is_fresh && !may_have_changed && !must_wake)
        {
            return cached.ok_or_else(|| self.unavailable());
        }
        let ask = async |params| self.deliver(Request::plain(exchange, params), caller).await;
        // A list's problems are logged only once, and again when the list changes.
        let span = status.run.as_ref().filter(|_| !is_fresh).map(|run| run.span().clone());
        drop(status);
        let fetch = async {
            let _turn = self.0.fetches.acquire().await;
            listing::fetch(exchange, cached.clone(), span, ask).await
        };
        let fetched = timeout(LIST_WAIT, fetch)
            .await
            .unwrap_or_else(|_| Err(self.error("did not answer in time")));
        if let Ok(listing) = &fetched {
            let listing = listing.clone();
            self.0.actor.do_send(Event::Fetched(Fetched { exchange, listing, changes }));
        }
        fetched.or_else(|error| cached.ok_or(error))
    }

    fn has_rotating_secret(&self) -> bool {
        let rotates = |run: &Run| run.status().declared.values().any(|it| *it == Mode::Rotating);
        self.status().run.as_ref().is_some_and(rotates)
    }

    /// Waits until the actor knows of the call, so that it does not stop the container as unused.
    async fn begin_call(&self) -> Waiter {
        let waiter = self.status().life.waiter();
        if self.status().life.is_unused() {
            self.0.actor.do_send(Event::Wanted);
            self.wait(|status| (!status.life.is_unused()).then_some(())).await;
        }
        waiter
    }

    async fn deliver(&self, mut request: Request, caller: Option<&AgentName>) -> Answer {
        let mut call = match request.exchange.is_listing() {
            true => self.status().life.waiter(),
            false => self.begin_call().await,
        };
        loop {
            let run = self.next_run(&mut call).await.ok_or_else(|| self.unavailable())?;
            let work = Work::Exchange { request: request.clone(), caller: caller.cloned() };
            match run.submit(work).outcome().await {
                outcome if call.should_retry(&outcome) => {}
                // An empty answer means that the proxy does not support dialogues.
                Outcome::Answered(answer) if answer.is_empty() => request = request.fall_back()?,
                Outcome::Answered(answer) => {
                    return self.check_login(request.exchange, decode_answer(&answer));
                }
                Outcome::Refused(why) => {
                    return Err(self.error(format_args!("cannot be called: {why}")));
                }
                Outcome::Lost | Outcome::Undelivered => {
                    let why = run.ended().await;
                    let why = self.status().blame_login(why);
                    return Err(self
                        .error(format_args!("ended during the call, which may have run: {why}")));
                }
            }
        }
    }

    /// The run that a call would go to now.
    pub(crate) async fn current_run(&self) -> Result<Run, McpError> {
        let mut call = self.begin_call().await;
        self.next_run(&mut call).await.ok_or_else(|| self.unavailable())
    }

    async fn next_run(&self, call: &mut Waiter) -> Option<Run> {
        self.wait(|status| match status.life.route(call) {
            Route::Wait => None,
            Route::Send => Some(status.run.clone()),
            Route::Fail => Some(None),
        })
        .await
    }

    fn timed_out(&self, limit: Duration) -> McpError {
        let (limit, status) = (format_duration(limit), self.status());
        if let Some(waiting) = status.waiting() {
            return self
                .error(format_args!("did not answer within {limit}: it is waiting for {waiting}"));
        }
        let Some(run) = &status.run else {
            let why = status.life.fault().cloned().unwrap_or_else(|| StopReason::Removed.into());
            return self.error(format_args!("did not come back within {limit}: {why}"));
        };
        let advice = if status.life.is_running() {
            run.probe();
            "the call was cancelled; if it needs longer, raise the tool's `timeout`"
        } else {
            "it has not finished starting; check that it speaks what its `program` says, or raise its `timeout`"
        };
        let output = Vec::from(run.status().output.clone());
        self.error(format_args!("did not answer within {limit}: {advice}{}", Quoted(&output)))
    }

    fn unavailable(&self) -> McpError {
        let status = self.status();
        match (status.life.fault(), status.waiting()) {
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
