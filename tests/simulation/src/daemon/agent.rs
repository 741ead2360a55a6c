//! Connects an agent's machine to its runs and its transient tools.

use std::time::{Duration, Instant};

use purser_daemon::rules::agent::{Action, Lifecycle, Settings};
use purser_daemon::rules::run::Event;
use purser_daemon::rules::{Change, Fault, StopReason};

use super::{CallId, RunId, ToolId};
use crate::agenda::Place;
use crate::world::{Config, Role, World};

pub struct Agent {
    pub life: Lifecycle,
    pub run: Option<RunId>,
    pub last_use: Instant,
    /// `None` until its run has started them.
    pub transients: Option<Vec<ToolId>>,
    pub awaiting_run: Vec<CallId>,
}

impl Agent {
    pub fn new(config: &Config, agent: usize, now: Instant) -> Self {
        let life = Lifecycle::new(now, settings(config, agent));
        Self { life, run: None, last_use: now, transients: None, awaiting_run: Vec::new() }
    }
}

fn settings(config: &Config, agent: usize) -> Settings {
    Settings { is_outside: config.agents[agent].is_outside, idle: config.agents[agent].entry.idle }
}

impl World {
    pub fn stop_agent(&mut self, agent: usize, reason: StopReason, drain: Duration) {
        self.tell_agent(agent, move |it, _| it.life.handle_stop(reason, drain));
    }

    pub fn reload_agent(&mut self, agent: usize, change: Change) {
        let settings = settings(&self.config, agent);
        self.tell_agent(agent, move |it, _| it.life.handle_reload(change, settings));
    }

    pub fn tell_agent(&mut self, agent: usize, event: impl FnOnce(&mut Agent, Instant) + 'static) {
        self.send(Place::Agent(agent), move |w| w.agent(agent, event));
    }

    /// The machine is given its run's status before every event.
    fn agent(&mut self, agent: usize, event: impl FnOnce(&mut Agent, Instant)) {
        let (this, now) = (&mut self.daemon.agents[agent], self.now);
        if let Some(run) = this.run.map(|run| &self.runs[run]) {
            _ = run.is_open && this.life.handle_opened(now);
            this.life.handle_busy(now, run.machine.is_busy());
            run.ending.iter().for_each(|fault| this.life.handle_ended(fault.clone()));
        }
        event(this, now);
        self.advance_agent(agent);
    }

    fn advance_agent(&mut self, agent: usize) {
        let role = Role::Agent(agent);
        while let Some(action) = self.daemon.agents[agent].life.poll(self.now) {
            self.log(Place::Agent(agent), &action);
            self.check_agent_action(agent, &action);
            let this = &mut self.daemon.agents[agent];
            match (action, this.run) {
                (Action::Launch, _) => self.launch(role, move |w, launched| {
                    w.agent(agent, |it, now| match launched {
                        Ok(run) => {
                            it.run = Some(run);
                            it.life.handle_launched(now);
                        }
                        Err(fault) => it.life.handle_ended(fault),
                    });
                }),
                (Action::StartTools, _) => self.start_transients(agent),
                (Action::AnswerUses(answer), run) => {
                    for call in this.awaiting_run.drain(..) {
                        self.calls[call].agent_run = Some(answer.clone().map(|()| run));
                    }
                }
                (Action::Rebind, run) => {
                    let transients = this.transients.clone().unwrap_or_default();
                    transients.into_iter().for_each(|tool| self.assign(tool, Change::Bindings));
                    run.into_iter().for_each(|run| self.rebind(run));
                }
                (Action::Stop(reason, drain), Some(run)) => {
                    self.tell_run(run, Event::Stop { why: reason.into(), drain });
                }
                (Action::Ended(..), _) => self.agenda.cancel(|place| place == Place::Launch(role)),
                (Action::StopTools, _) => self.stop_transients(agent),
                (Action::ConfirmStop | Action::Stop(..), _) => {}
            }
        }
        let deadline = self.daemon.agents[agent].life.deadline();
        self.agenda.set_deadline(Place::Agent(agent), deadline, move |w| w.agent(agent, |_, _| ()));
    }

    fn start_transients(&mut self, agent: usize) {
        let mut roles = self.config.tools_of(agent);
        roles.retain(|role| self.config.is_transient(*role));
        let tools = roles.into_iter().map(|role| self.start_tool(role)).collect();
        self.daemon.agents[agent].transients = Some(tools);
    }

    fn stop_transients(&mut self, agent: usize) {
        let tools = self.daemon.agents[agent].transients.clone().unwrap_or_default();
        let stop = |tool| self.stop_tool(tool, StopReason::RunEnded);
        let stops: Vec<_> = tools.into_iter().map(stop).collect();
        let are_done = move |w: &Self| stops.iter().all(|is_done| is_done(w));
        self.when(Place::Agent(agent), are_done, move |w| {
            w.tell_agent(agent, |it, _| {
                it.life.handle_tools_stopped();
                (it.run, it.transients) = (None, None);
            });
        });
    }

    /// Tells the run when all its tools have started, or one has failed to.
    pub fn deploy(&mut self, agent: usize, run: RunId) {
        self.start_transients(agent);
        let roles = self.config.tools_of(agent).into_iter();
        let mut waits = Vec::new();
        for tool in roles.filter_map(|role| self.find_tool(role)).collect::<Vec<_>>() {
            self.daemon.tools[tool].life.handle_needed(self.now);
            waits.push((tool, self.daemon.tools[tool].life.waiter()));
            self.advance_tool(tool);
        }
        let results = move |w: &Self| -> Option<Result<(), Fault>> {
            let results =
                waits.iter().map(|(it, wait)| w.daemon.tools[*it].life.start_result(wait));
            results.clone().flatten().find(Result::is_err).or_else(|| results.collect())
        };
        self.when_some(Place::Run(run), results, move |w, result| {
            w.run(run, result.map_or_else(Event::StartFailed, |()| Event::Deployed));
        });
    }
}
