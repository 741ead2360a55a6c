//! Connects a tool's machine to its runs.

use std::time::Instant;

use purser_daemon::rules::run::{DRAIN, Event, Outcome, WorkId, WorkItem, WorkKind};
use purser_daemon::rules::tool::{Action, Lifecycle};
use purser_daemon::rules::{Change, Fault, StopReason};
use purser_wire::payload::outcome;

use super::RunId;
use crate::agenda::Place;
use crate::world::{Role, World};

pub type ToolId = usize;

/// A run's first listing. Each work item with a lower id is the call of that number.
pub const LISTING: WorkId = WorkId(WorkId::PROBE.0 - 1);

pub struct Tool {
    pub role: Role,
    pub life: Lifecycle,
    pub run: Option<RunId>,
    stops_asked: usize,
    stops_taken: usize,
    stops_confirmed: usize,
}

impl World {
    pub fn start_tool(&mut self, role: Role) -> ToolId {
        let (tool, mut life) = (self.daemon.tools.len(), Lifecycle::new(self.now));
        life.handle_assigned(self.now, Change::Other, self.config.entry(role).idle);
        let (run, stops_asked, stops_taken, stops_confirmed) = Default::default();
        self.daemon.tools.push(Tool { role, life, run, stops_asked, stops_taken, stops_confirmed });
        self.advance_tool(tool);
        tool
    }

    pub fn assign(&mut self, tool: ToolId, change: Change) {
        let sleep_after = self.config.entry(self.daemon.tools[tool].role).idle;
        self.tell_tool(tool, move |life, now| life.handle_assigned(now, change, sleep_after));
    }

    /// Returns a condition that holds once the tool has confirmed the stop.
    pub fn stop_tool(
        &mut self,
        tool: ToolId,
        reason: StopReason,
    ) -> impl Fn(&World) -> bool + use<> {
        let this = &mut self.daemon.tools[tool];
        this.stops_asked += 1;
        let stop = this.stops_asked;
        self.send(Place::Tool(tool), move |w| {
            w.daemon.tools[tool].stops_taken = stop;
            w.daemon.tools[tool].life.handle_stop(reason, DRAIN);
            w.advance_tool(tool);
        });
        move |w| w.daemon.tools[tool].stops_confirmed >= stop
    }

    pub fn tell_tool(
        &mut self,
        tool: ToolId,
        event: impl FnOnce(&mut Lifecycle, Instant) + 'static,
    ) {
        self.send(Place::Tool(tool), move |w| {
            event(&mut w.daemon.tools[tool].life, w.now);
            w.advance_tool(tool);
        });
    }

    pub fn advance_tool(&mut self, tool: ToolId) {
        while let Some(action) = self.daemon.tools[tool].life.poll(self.now) {
            self.log(Place::Tool(tool), &action);
            let this = &mut self.daemon.tools[tool];
            let role = this.role;
            match (action, this.run) {
                (Action::Launch, _) => {
                    let has_stored_lists = self.rng.u8(..4) == 0;
                    if this.life.handle_prepared(has_stored_lists) {
                        self.launch(role, move |w, run| w.tool_launched(tool, run));
                    }
                }
                (Action::Ended(end, ..), run) => {
                    this.run = None;
                    self.check_end(run, end);
                    self.agenda.cancel(|place| place == Place::Launch(role));
                }
                (Action::ConfirmStop, _) => this.stops_confirmed = this.stops_taken,
                (Action::Rebind, Some(run)) => self.rebind(run),
                (Action::AllowSleep(after), Some(run)) => {
                    self.tell_run(run, Event::AllowSleep(after))
                }
                (Action::Stop(reason, drain), Some(run)) => {
                    self.tell_run(run, Event::Stop { why: reason.into(), drain: Some(drain) });
                }
                (Action::Unsubscribe(_), _) | (_, None) => {}
            }
        }
        self.check_tool(&self.daemon.tools[tool]);
        let deadline = self.daemon.tools[tool].life.deadline();
        self.agenda.set_deadline(Place::Tool(tool), deadline, move |w| w.advance_tool(tool));
    }

    fn tool_launched(&mut self, tool: ToolId, launched: Result<RunId, Fault>) {
        let (this, jitter) = (&mut self.daemon.tools[tool], self.rng.f64());
        match launched {
            Err(fault) => this.life.handle_ended(self.now, fault, jitter),
            Ok(run) => {
                this.run = Some(run);
                this.life.handle_launched();
                self.follow(tool, run, jitter);
            }
        }
        self.advance_tool(tool);
    }

    /// Reports the run's first listing, and then its end.
    fn follow(&mut self, tool: ToolId, run: RunId, jitter: f64) {
        let place = Place::Tool(tool);
        let item = WorkItem { kind: WorkKind::Listing, caller: None };
        let keeps_session = self.rng.bool();
        if keeps_session {
            let is_asleep =
                move |w: &Self| w.runs[run].is_asleep && w.daemon.tools[tool].run == Some(run);
            self.when(place, is_asleep, move |w| {
                w.daemon.tools[tool].life.handle_slept();
                w.advance_tool(tool);
            });
        }
        self.submit(place, (run, LISTING, item), move |w, listing| {
            if matches!(listing, Outcome::Answered(answer) if outcome::decode(&answer).is_ok()) {
                w.tell_tool(tool, |life, now| _ = life.handle_listed(now));
            }
            let ending = move |w: &Self| w.runs[run].ending.clone();
            w.when_some(place, ending, move |w, fault| {
                w.tell_tool(tool, move |life, now| life.handle_ended(now, fault, jitter));
            });
        });
    }
}
