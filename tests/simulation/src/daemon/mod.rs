//! One life of the daemon. Its parts talk through mailboxes, as its actors do.

mod calls;
mod run;
mod services;
pub(crate) mod vault;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use purser_daemon::rules::{Attachments, Restarts};

pub(crate) use self::calls::Caller;
use self::calls::{Call, Outcome, Report};
use self::run::{Run, Work};
use self::services::{DRAIN, Tool};
use self::vault::Vault;
use crate::cast::Role;
use crate::frames::{Answer, CallId, RunId, Up};
use crate::stage::{self, Stage};

#[derive(Debug)]
pub(crate) enum Event {
    Vault(vault::Command),
    VaultEdited,
    Run(RunId, run::Event),
    Report(Report),
    Ended(Role, RunId),
    Prepared(Role, RunId),
    BackoffOver(Role),
    RetirementDue,
    Stopped(Role),
}

fn tell(stage: &mut Stage, event: Event) {
    stage.send(stage::Event::Daemon(event));
}

pub(crate) struct Daemon {
    vault: Vault,
    attachments: Attachments,
    retirement: Option<Instant>,
    tools: BTreeMap<Role, Tool>,
    runs: BTreeMap<RunId, Run>,
    calls: BTreeMap<CallId, Call>,
}

impl Daemon {
    pub(crate) fn start(stage: &mut Stage) -> Self {
        let mut daemon = Self {
            vault: Vault::start(stage),
            attachments: Attachments::default(),
            retirement: None,
            tools: BTreeMap::new(),
            runs: BTreeMap::new(),
            calls: BTreeMap::new(),
        };
        daemon.attachments.idle = stage.cast.service_idle;
        daemon.settle(stage);
        daemon
    }

    pub(crate) fn die(self, stage: &mut Stage) {
        self.vault.die(stage);
        stage.forget_the_daemons_events();
        stage.judge.daemon_died(&stage.disk);
    }

    pub(crate) fn runs(&self) -> Vec<RunId> {
        self.runs.keys().copied().collect()
    }

    pub(crate) fn waiting(&self) -> Vec<String> {
        self.vault.ledger.list().into_iter().flat_map(|key| key.waiting).collect()
    }

    /// Replaces a service's container, or stops an agent's run.
    pub(crate) fn restart(&mut self, stage: &mut Stage, role: Role) {
        self.drive(stage, role, Restarts::handle_replace);
        if let (Role::Agent(_), Some(run)) = (role, self.run_of(role)) {
            let drain = [Some(Duration::ZERO), Some(DRAIN), None][stage.rng.usize(..3)];
            self.runs.entry(run).and_modify(|run| run.stop(stage, drain));
        }
    }

    pub(crate) fn hear(&mut self, stage: &mut Stage, id: RunId, frame: Up) {
        let Some(run) = self.runs.get_mut(&id) else { return };
        stage.judge.daemon_hears(id, &frame);
        if let (Up::ToolCall(tool), Role::Agent(agent)) = (&frame, run.role) {
            let service = stage.cast.service(agent, *tool);
            return self.call(stage, service, Caller::Agent(agent, id));
        }
        run.hear(stage, frame);
        if run.has_ended {
            self.runs.remove(&id);
        }
    }

    pub(crate) fn handle(&mut self, stage: &mut Stage, event: Event) {
        match event {
            Event::Vault(command) => self.vault.handle(stage, command),
            Event::VaultEdited => {
                for service in self.tools.keys().copied().collect::<Vec<_>>() {
                    self.drive(stage, service, Restarts::handle_wake);
                }
            }
            Event::Run(id, event) => {
                self.runs.entry(id).and_modify(|run| run.handle(stage, event));
            }
            Event::Report(Report { work: Work::Call(call, _), outcome, .. }) => {
                self.call_ended(stage, call, outcome);
            }
            Event::Report(Report { role, run, outcome, .. }) => {
                self.listed(
                    stage,
                    role,
                    run,
                    matches!(outcome, Outcome::Answered(Answer::Done(_))),
                );
            }
            Event::Ended(Role::Agent(agent), run) => {
                let own =
                    self.calls.iter().filter(|(_, call)| call.caller == Caller::Agent(agent, run));
                for call in own.map(|(id, _)| *id).collect::<Vec<_>>() {
                    self.give_up(stage, call);
                }
            }
            Event::Ended(service, run) => {
                if self.tools.get(&service).is_some_and(|tool| tool.run == Some(run)) {
                    self.attempt_ended(stage, service);
                }
            }
            Event::Prepared(service, attempt) => self.launch(stage, service, attempt),
            Event::BackoffOver(service) => {
                let now = stage.now();
                self.drive(stage, service, |restarts| restarts.handle_time(now));
            }
            Event::RetirementDue => self.retire(stage),
            Event::Stopped(service) => self.stopped(service),
        }
    }

    fn run_of(&self, role: Role) -> Option<RunId> {
        self.runs.iter().find(|(_, run)| run.role == role).map(|(id, _)| *id)
    }

    fn start_run(&mut self, stage: &mut Stage, role: Role) -> RunId {
        let id = stage.next_id();
        self.open_run(stage, id, role);
        id
    }

    fn open_run(&mut self, stage: &mut Stage, id: RunId, role: Role) -> &mut Run {
        self.runs.entry(id).or_insert(Run::start(stage, id, role))
    }
}
