//! Takes a call to its tool, or a message to its agent, and brings the outcome back.

use purser_daemon::config::AgentName;
use purser_daemon::rules::Fault;
use purser_daemon::rules::agent::Redelivery;
use purser_daemon::rules::run::{Event, Outcome, WorkId, WorkItem, WorkKind};
use purser_daemon::rules::tool::{Route, Waiter};
use purser_wire::payload::agent::Fate;
use purser_wire::payload::outcome;

use super::{RunId, ToolId};
use crate::agenda::{Place, Then};
use crate::world::{Role, Token, World};

pub type CallId = usize;

/// A call to a tool, or a message.
#[derive(Default)]
pub struct Call {
    /// The tokens that the program saved while it worked on it.
    pub rotated: Vec<Token>,
    /// The run that it was last submitted to.
    pub run: Option<RunId>,
    /// The agent's answer to its use.
    pub agent_run: Option<Result<Option<RunId>, Fault>>,
    used_agent: Option<usize>,
    /// Whether it has succeeded, once it is over.
    pub result: Option<bool>,
}

impl World {
    pub fn open_calls(&self) -> impl Iterator<Item = CallId> {
        (0..self.calls.len()).filter(|call| self.calls[*call].result.is_none())
    }

    fn open_call(&mut self, to: Role) -> CallId {
        self.log(Place::Call(self.calls.len()), to);
        self.calls.push(Call::default());
        self.calls.len() - 1
    }

    fn close_call(&mut self, call: CallId, has_succeeded: bool) {
        self.log(Place::Call(call), if has_succeeded { "succeeds" } else { "fails" });
        self.calls[call].result = Some(has_succeeded);
        self.check_answer(call);
        self.agenda.kill(&[Place::Call(call)]);
        self.end_use(call);
    }

    pub fn time_out(&mut self, call: CallId) {
        if let Some(run) = self.calls[call].run {
            self.tell_run(run, Event::Abandoned(WorkId(call as u64)));
            if let Role::Tool(..) = self.runs[run].role {
                self.tell_run(run, Event::Probe);
            }
        }
        self.close_call(call, false);
    }

    /// A transient tool exists only during a run of its agent, so the call starts one.
    pub fn call_from_outside(&mut self, (agent, tool): (usize, Role)) -> CallId {
        let call = self.open_call(tool);
        if !self.config.is_transient(tool) {
            self.call_tool(call, tool, None);
            return call;
        }
        self.use_agent(call, agent, move |w, run| {
            let is_ready = move |w: &Self| {
                let is_starting = run.is_some_and(|run| w.runs[run].ending.is_none());
                !is_starting || w.daemon.agents[agent].transients.is_some()
            };
            w.when(Place::Call(call), is_ready, move |w| w.call_tool(call, tool, None));
        });
        call
    }

    pub fn call_from_agent(&mut self, agent: usize, tool: Role) -> CallId {
        let call = self.open_call(tool);
        self.call_tool(call, tool, Some(self.config.agents[agent].name.clone()));
        call
    }

    fn call_tool(&mut self, call: CallId, tool: Role, caller: Option<AgentName>) {
        let Some(tool) = self.find_tool(tool) else { return self.close_call(call, false) };
        let waiter = self.daemon.tools[tool].life.waiter();
        if self.daemon.tools[tool].life.is_unused() {
            self.tell_tool(tool, |life, now| life.handle_wanted(now));
        }
        let is_known = move |w: &Self| !w.daemon.tools[tool].life.is_unused();
        self.when(Place::Call(call), is_known, move |w| {
            w.route(call, tool, waiter, WorkItem { kind: WorkKind::Call, caller });
        });
    }

    fn route(&mut self, call: CallId, tool: ToolId, waiter: Waiter, item: WorkItem) {
        let routed = move |w: &Self| {
            let mut waiter = waiter.clone();
            match w.daemon.tools[tool].life.route(&mut waiter) {
                Route::Wait => None,
                Route::Send => Some((w.daemon.tools[tool].run, waiter)),
                Route::Fail => Some((None, waiter)),
            }
        };
        self.when_some(Place::Call(call), routed, move |w, (run, mut waiter)| {
            let Some(run) = run else { return w.close_call(call, false) };
            w.submit_call(call, run, item.clone(), move |w, outcome| match outcome {
                _ if waiter.should_retry(&outcome) => w.route(call, tool, waiter, item),
                Outcome::Answered(answer) => w.close_call(call, outcome::decode(&answer).is_ok()),
                _ => w.close_call(call, false),
            });
        });
    }

    pub fn message(&mut self, agent: usize) -> CallId {
        let call = self.open_call(Role::Agent(agent));
        self.deliver(call, agent, 1);
        call
    }

    fn deliver(&mut self, call: CallId, agent: usize, runs_tried: usize) {
        self.use_agent(call, agent, move |w, run| {
            let (run, item) = (run.unwrap(), WorkItem { kind: WorkKind::Message, caller: None });
            w.submit_call(call, run, item, move |w, outcome| match outcome {
                Outcome::Answered(it) => w.close_call(call, it == Fate::Delivered.encode()),
                Outcome::Refused(_) | Outcome::Lost => w.close_call(call, false),
                Outcome::Undelivered => {
                    let ending = move |w: &Self| w.runs[run].ending.clone();
                    w.when_some(Place::Call(call), ending, move |w, why| {
                        match Redelivery::after(&why, w.runs[run].is_open, runs_tried) {
                            Redelivery::Retry => w.deliver(call, agent, runs_tried + 1),
                            Redelivery::NotStarted | Redelivery::GiveUp => {
                                w.close_call(call, false)
                            }
                        }
                    });
                }
            });
        });
    }

    fn submit_call(&mut self, call: CallId, run: RunId, item: WorkItem, then: impl Then<Outcome>) {
        self.calls[call].run = Some(run);
        self.submit(Place::Call(call), (run, WorkId(call as u64), item), then);
    }

    /// Asks the agent for its run, and keeps it in use. An outside agent's run has no id.
    fn use_agent(&mut self, call: CallId, agent: usize, then: impl Then<Option<RunId>>) {
        self.end_use(call);
        (self.calls[call].used_agent, self.calls[call].agent_run) = (Some(agent), None);
        self.tell_agent(agent, move |it, _| {
            it.awaiting_run.push(call);
            it.life.handle_use();
        });
        let answer = move |w: &Self| w.calls[call].agent_run.clone();
        self.when_some(Place::Call(call), answer, move |w, answer| match answer {
            Ok(run) => then(w, run),
            Err(_) => w.close_call(call, false),
        });
    }

    fn end_use(&mut self, call: CallId) {
        if let Some(agent) = self.calls[call].used_agent.take() {
            self.tell_agent(agent, |it, now| {
                it.last_use = now;
                it.life.handle_use_ended(now);
            });
        }
    }
}
