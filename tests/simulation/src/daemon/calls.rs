//! Calls and messages, from the asking to the one answer. None has a timeout to hide a hang.

use purser_daemon::rules::{JobId, ToolPhase};

use super::Daemon;
use super::run::Work;
use crate::cast::Role;
use crate::frames::{Answer, CallId, Down, RunId};
use crate::plants::Plant;
use crate::stage::{Event, Stage};

const MAX_RUNS_TRIED: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Caller {
    Outside,
    /// It calls again and again for as long as anyone else waits for an answer.
    Hog,
    Agent(usize, RunId),
}

pub(super) struct Call {
    target: Role,
    pub(super) caller: Caller,
    submitted: Option<(RunId, JobId)>,
    tried: Vec<RunId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Outcome {
    Answered(Answer),
    Lost,
    Refused,
}

/// What became of one job.
#[derive(Debug)]
pub(crate) struct Report {
    pub(super) role: Role,
    pub(super) run: RunId,
    pub(super) work: Work,
    pub(super) outcome: Outcome,
}

impl Daemon {
    pub(crate) fn call(&mut self, stage: &mut Stage, target: Role, caller: Caller) {
        let id = stage.next_id();
        stage.judge.called(id);
        self.calls.insert(id, Call { target, caller, submitted: None, tried: Vec::new() });
    }

    /// Some caller runs out of patience.
    pub(crate) fn time_out(&mut self, stage: &mut Stage) {
        if let Some(&id) = stage.rng.choice(self.calls.keys()) {
            self.give_up(stage, id);
        }
    }

    pub(super) fn give_up(&mut self, stage: &mut Stage, id: CallId) {
        if let Some((run, job)) = self.calls[&id].submitted
            && let Some(run) = self.runs.get_mut(&run)
        {
            run.abandon(stage, job);
        }
        self.answer(stage, id);
    }

    /// Hands every call that has no run to the one that is there for it now, if any.
    pub(crate) fn place_calls(&mut self, stage: &mut Stage) {
        let unplaced = self.calls.iter().filter(|(_, call)| call.submitted.is_none());
        for (id, target) in unplaced.map(|(id, call)| (*id, call.target)).collect::<Vec<_>>() {
            let run = match (target, self.tools.get(&target)) {
                (Role::Agent(_), _) => {
                    self.run_of(target).or_else(|| Some(self.start_run(stage, target)))
                }
                (_, Some(tool)) if tool.restarts.phase() != ToolPhase::Stopped => tool.run,
                _ => {
                    self.answer(stage, id);
                    continue;
                }
            };
            let call = self.calls.get_mut(&id).expect("only its own turn answers a call");
            let Some(run) = run.filter(|run| !call.tried.contains(run)) else { continue };
            let agent = if let Caller::Agent(agent, _) = call.caller { Some(agent) } else { None };
            let job =
                self.runs.get_mut(&run).and_then(|run| run.submit(stage, Work::Call(id, agent)));
            call.submitted = job.map(|job| (run, job));
            call.tried.push(run);
        }
    }

    pub(super) fn call_ended(&mut self, stage: &mut Stage, id: CallId, outcome: Outcome) {
        let Some(call) = self.calls.get_mut(&id) else { return };
        let never_ran = outcome == Outcome::Answered(Answer::Undelivered)
            || (outcome == Outcome::Lost && stage.has(Plant::LostCallIsReplayed));
        if never_ran && call.tried.len() < MAX_RUNS_TRIED {
            call.submitted = None;
            return;
        }
        let (target, caller) = (call.target, call.caller);
        self.answer(stage, id);
        if let Outcome::Answered(Answer::Done(rotated)) = outcome {
            rotated.into_iter().for_each(|token| stage.judge.acknowledged(token, &stage.disk));
            if caller == Caller::Hog && self.calls.values().any(|call| call.caller != Caller::Hog) {
                self.call(stage, target, caller);
            }
        }
    }

    fn answer(&mut self, stage: &mut Stage, id: CallId) {
        stage.judge.answered(id);
        if let Some(Call { caller: Caller::Agent(_, run), .. }) = self.calls.remove(&id) {
            stage.send(Event::FromDaemon(run, Down::ToolAnswered));
        }
    }
}
