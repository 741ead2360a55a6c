//! The supervisor's `Attachments`, and each service's [`Restarts`].

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use purser_daemon::rules::{Restarts, ScopeKey, ToolAction, ToolPhase};

use super::run::Work;
use super::{Daemon, Event};
use crate::cast::{Role, wish};
use crate::frames::RunId;
use crate::plants::Plant;
use crate::stage::{self, Stage};

pub(super) const DRAIN: Duration = Duration::from_secs(5);

pub(super) struct Tool {
    key: ScopeKey,
    pub(super) restarts: Restarts,
    /// The attempt that is getting its image and its link, under the id that its run will have.
    preparing: Option<RunId>,
    pub(super) run: Option<RunId>,
    is_stop_awaited: bool,
    timer: Option<Instant>,
}

impl Daemon {
    /// Applies the config, as a start and a reload do.
    pub(crate) fn settle(&mut self, stage: &mut Stage) {
        let (services, wishes): (Vec<_>, Vec<_>) = stage
            .cast
            .attachments()
            .map(|(agent, service)| (service, wish(agent, service)))
            .unzip();
        let fates = self.attachments.settle(|_| true, &wishes, stage.now());
        assert!(fates.iter().all(Result::is_ok), "all agents bring the same terms");
        for (service, wish) in services.into_iter().zip(wishes) {
            self.tools.entry(service).or_insert_with(|| Tool {
                key: wish.key,
                restarts: Restarts::default(),
                preparing: None,
                run: None,
                is_stop_awaited: false,
                timer: None,
            });
            self.drive(stage, service, Restarts::handle_wanted);
        }
        self.retire(stage);
    }

    pub(super) fn retire(&mut self, stage: &mut Stage) {
        let mut due = self.attachments.retire(stage.now());
        if stage.has(Plant::RetirementIgnored) {
            due.clear();
        }
        let due = self.tools.iter_mut().filter(|(_, tool)| due.contains(&tool.key));
        let due = due.map(|(service, tool)| {
            tool.is_stop_awaited = true;
            *service
        });
        for service in due.collect::<Vec<_>>() {
            self.drive(stage, service, Restarts::handle_unwanted);
        }
        stage.wake(&mut self.retirement, self.attachments.deadline(), Event::RetirementDue);
    }

    pub(super) fn stopped(&mut self, service: Role) {
        if let Some(tool) = self.tools.get(&service)
            && tool.restarts.phase() == ToolPhase::Stopped
            && self.attachments.forget(&tool.key)
        {
            self.tools.remove(&service);
        }
    }

    /// Gives the service's machine an event, and does what it says.
    pub(super) fn drive(
        &mut self,
        stage: &mut Stage,
        service: Role,
        event: impl FnOnce(&mut Restarts) -> Option<ToolAction>,
    ) {
        let Some(tool) = self.tools.get_mut(&service) else { return };
        let mut has_ended = false;
        match (event(&mut tool.restarts), tool.run) {
            (Some(ToolAction::Start), _) => {
                let attempt = *tool.preparing.insert(stage.next_id());
                stage.soon(stage::Event::Daemon(Event::Prepared(service, attempt)));
            }
            (Some(ToolAction::Stop), Some(run)) => {
                self.runs.entry(run).and_modify(|run| run.stop(stage, Some(DRAIN)));
                has_ended = stage.has(Plant::StopCountsAsEnd);
            }
            (Some(ToolAction::Stop), None) => has_ended = tool.preparing.take().is_some(),
            (None, _) => {}
        }
        if !matches!(tool.restarts.phase(), ToolPhase::Stopping { .. })
            && std::mem::take(&mut tool.is_stop_awaited)
        {
            stage.soon(stage::Event::Daemon(Event::Stopped(service)));
        }
        if !stage.has(Plant::BackoffNeverEnds) {
            stage.wake(&mut tool.timer, tool.restarts.deadline(), Event::BackoffOver(service));
        }
        if has_ended {
            self.attempt_ended(stage, service);
        }
    }

    pub(super) fn launch(&mut self, stage: &mut Stage, service: Role, id: RunId) {
        if let Some(tool) = self.tools.get_mut(&service)
            && tool.preparing.take_if(|attempt| *attempt == id).is_some()
        {
            tool.run = Some(id);
            self.open_run(stage, id, service).submit(stage, Work::FirstListing);
        }
    }

    pub(super) fn listed(&mut self, stage: &mut Stage, service: Role, run: RunId, is_ok: bool) {
        match self.tools.get_mut(&service).filter(|tool| tool.run == Some(run)) {
            Some(tool) if is_ok => tool.restarts.handle_deployed(stage.now()),
            _ => drop(self.runs.entry(run).and_modify(|run| run.stop(stage, Some(Duration::ZERO)))),
        }
    }

    pub(super) fn attempt_ended(&mut self, stage: &mut Stage, service: Role) {
        self.tools.entry(service).and_modify(|tool| tool.run = None);
        let (now, jitter) = (stage.now(), stage.rng.f64());
        self.drive(stage, service, |restarts| restarts.handle_ended(now, jitter));
    }

    pub(crate) fn running_services(&self) -> BTreeSet<Role> {
        let is_running = |tool: &Tool| matches!(tool.restarts.phase(), ToolPhase::Running { .. });
        self.tools.iter().filter(|(_, tool)| is_running(tool)).map(|(role, _)| *role).collect()
    }
}
