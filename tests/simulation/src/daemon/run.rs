//! One run in the daemon: its [`Activity`], between a link and the vault.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use purser_daemon::config::AgentName;
use purser_daemon::rules::{
    Activity, Contention, JobId, Parting, RunAction, Save, Temperament, Ticket,
};

use super::calls::{Outcome, Report};
use super::vault::{self, Command};
use super::{Event as DaemonEvent, tell};
use crate::cast::{Role, agent_name};
use crate::frames::{Answer, Asker, CallId, Down, RunId, Tokens, Up};
use crate::plants::Plant;
use crate::stage::{self, Stage};

const HAND_BACK_WITHIN: Duration = Duration::from_secs(60);
const ROTATION_GRACE: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub(crate) enum Event {
    Notice(Ticket, Notice),
    DependenciesDeployed,
    Cancel(JobId),
    Deadline,
}

/// A `LeaseEvent`, with values that a trace can show.
#[derive(Debug)]
pub(crate) enum Notice {
    Granted(Tokens),
    Refused,
    Waiting,
    Cycle(Contention),
    Recalled,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Work {
    FirstListing,
    Nudge,
    /// With the agent whose own program asks.
    Call(CallId, Option<usize>),
}

struct Job {
    work: Work,
    is_awaited: bool,
}

pub(super) struct Run {
    id: RunId,
    pub(super) role: Role,
    pub(super) has_ended: bool,
    activity: Activity,
    jobs: BTreeMap<JobId, Job>,
    in_loop: Vec<Job>,
    is_registering: bool,
    lease: Option<Ticket>,
    is_waiting: bool,
    blocked: Vec<AgentName>,
    awaiting_inactive: Vec<Report>,
    timer: Option<Instant>,
}

impl Run {
    pub(super) fn start(stage: &mut Stage, id: RunId, role: Role) -> Self {
        stage.send(stage::Event::FromDaemon(id, Down::Open(role)));
        let one_at_a_time = matches!(role, Role::Agent(_)) && stage.cast.entry(role).is_stock;
        let hand_back_within = HAND_BACK_WITHIN;
        Self {
            id,
            role,
            has_ended: false,
            activity: Activity::new(Temperament {
                kind: role.kind(),
                one_at_a_time,
                hand_back_within,
            }),
            jobs: BTreeMap::new(),
            in_loop: Vec::new(),
            is_registering: false,
            lease: None,
            is_waiting: false,
            blocked: Vec::new(),
            awaiting_inactive: Vec::new(),
            timer: None,
        }
    }

    /// `None` if the run takes no more work.
    pub(super) fn submit(&mut self, stage: &mut Stage, work: Work) -> Option<JobId> {
        let id = Some(JobId(stage.next_id() as u64)).filter(|id| self.activity.submit(*id))?;
        self.jobs.insert(id, Job { work, is_awaited: work != Work::Nudge });
        self.advance(stage);
        Some(id)
    }

    pub(super) fn abandon(&mut self, stage: &mut Stage, id: JobId) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        job.is_awaited = false;
        if self.activity.was_sent(id) && self.activity.holds_locks() {
            stage.after(ROTATION_GRACE, self.event(Event::Cancel(id)));
        } else {
            self.cancel(stage, id);
        }
        self.advance(stage);
    }

    pub(super) fn stop(&mut self, stage: &mut Stage, drain: Option<Duration>) {
        self.activity.handle_stop(stage.now(), drain.map(|drain| stage.now() + drain));
        self.advance(stage);
    }

    pub(super) fn hear(&mut self, stage: &mut Stage, frame: Up) {
        match frame {
            Up::Registration if self.activity.is_closing() => {
                self.say(stage, Down::Registered(None))
            }
            Up::Registration => stage.soon(self.event(Event::DependenciesDeployed)),
            Up::Running => {
                self.activity.handle_fed();
                self.activity.handle_open();
            }
            Up::Fed => self.activity.handle_fed(),
            Up::Active => self.activity.handle_active(),
            Up::Inactive(tokens) => {
                self.write_back(stage, tokens);
                for job in std::mem::take(&mut self.in_loop) {
                    self.report(stage, job, Outcome::Answered(Answer::Taken));
                }
                if self.activity.handle_inactive() {
                    self.release(stage);
                }
            }
            Up::Rotated(tokens) => self.write_back(stage, tokens),
            Up::LastValues(_, tokens) => {
                if tokens.len() == stage.cast.entry(self.role).rotating() {
                    self.activity.handle_last_values();
                }
                self.write_back(stage, tokens);
                self.activity.handle_checkpointed(stage.now());
            }
            Up::Answer(id, mut answer) => {
                self.activity.handle_done(id);
                let is_alone = !self.jobs.keys().any(|other| self.activity.was_sent(*other));
                if let Answer::Done(rotated) = &mut answer {
                    // Only the last answer of an activity vouches for a native program's rotation.
                    rotated.take_if(|_| !is_alone && !stage.cast.entry(self.role).is_stock);
                }
                match self.jobs.remove(&id) {
                    Some(job) if answer == Answer::Taken => self.in_loop.push(job),
                    Some(job) => self.report(stage, job, Outcome::Answered(answer)),
                    None => {}
                }
            }
            Up::Finish => return self.end(stage, true),
            Up::Closed => return self.end(stage, false),
            Up::Error if stage.cast.entry(self.role).is_stock => self.activity.handle_spoiled(),
            Up::Begun | Up::Error | Up::ToolCall(_) => {}
        }
        self.advance(stage);
    }

    pub(super) fn handle(&mut self, stage: &mut Stage, event: Event) {
        match event {
            Event::Notice(ticket, notice) if self.lease == Some(ticket) => self.heed(stage, notice),
            Event::DependenciesDeployed => {
                self.is_registering = true;
                self.activity.handle_declared(stage.cast.entry(self.role).rotating() > 0);
            }
            Event::Cancel(id) => self.cancel(stage, id),
            Event::Notice(..) | Event::Deadline => {}
        }
        self.advance(stage);
    }

    fn heed(&mut self, stage: &mut Stage, notice: Notice) {
        match notice {
            Notice::Granted(_) if !self.activity.handle_granted() => self.release(stage),
            Notice::Granted(tokens) => {
                self.is_waiting = false;
                match std::mem::take(&mut self.is_registering) {
                    true => self.say(stage, Down::Registered(Some(tokens))),
                    false => self.say(stage, Down::Feed(tokens)),
                }
            }
            Notice::Refused => {
                self.release(stage);
                self.activity.handle_refused();
                if std::mem::take(&mut self.is_registering) {
                    self.say(stage, Down::Registered(None));
                    self.stop(stage, Some(Duration::ZERO));
                } else {
                    self.refuse(stage, |_| true);
                }
            }
            Notice::Waiting => self.is_waiting = true,
            Notice::Cycle(contention) => {
                let culprits = contention.culprits(std::mem::take(&mut self.blocked));
                self.refuse(stage, |work| {
                    caller(work).is_some_and(|name| culprits.contains(&name))
                });
            }
            Notice::Recalled => self.activity.handle_recalled(),
        }
    }

    fn advance(&mut self, stage: &mut Stage) {
        while let Some(action) = self.activity.poll(stage.now()) {
            match action {
                RunAction::Claim => {
                    self.release(stage);
                    let ticket = *self.lease.insert(Ticket(stage.next_id() as u64));
                    stage.send(vault::event(Command::Claim(ticket, self.id, self.role)));
                }
                RunAction::Withdraw => self.release(stage),
                RunAction::Send(id) => {
                    let call = if let Work::Call(call, _) = self.jobs[&id].work {
                        Some(call)
                    } else {
                        None
                    };
                    self.say(stage, Down::Job(id, call));
                }
                RunAction::Nudge => drop(self.submit(stage, Work::Nudge)),
                RunAction::Evict => {}
                RunAction::Checkpoint => self.say(stage, Down::Checkpoint(Asker::Daemon)),
                RunAction::Stop => self.say(stage, Down::Stop),
            }
        }
        if let Some(ticket) = self.lease.filter(|_| self.is_waiting) {
            let awaited = self.jobs.values().filter(|job| job.is_awaited);
            let mut blocked: Vec<_> = awaited.filter_map(|job| caller(job.work)).collect();
            blocked.sort();
            blocked.dedup();
            if blocked != self.blocked {
                self.blocked = blocked.clone();
                stage.send(vault::event(Command::Blocks(ticket, blocked)));
            }
        }
        let deadline = DaemonEvent::Run(self.id, Event::Deadline);
        stage.wake(&mut self.timer, self.activity.deadline(), deadline);
    }

    fn end(&mut self, stage: &mut Stage, is_finished: bool) {
        if stage.has(Plant::EndForgetsJobs) {
            self.jobs.clear();
        }
        for (id, job) in std::mem::take(&mut self.jobs) {
            let outcome = match self.activity.may_have_run(id, is_finished) {
                true => Outcome::Lost,
                false => Outcome::Answered(Answer::Undelivered),
            };
            self.report(stage, job, outcome);
        }
        for job in std::mem::take(&mut self.in_loop) {
            self.report(stage, job, Outcome::Lost);
        }
        let Parting { is_unheard, voids_results, grace } = self.activity.parting(is_finished);
        if voids_results && !stage.has(Plant::ResultOutlivesItsRotation) {
            for mut report in self.awaiting_inactive.drain(..) {
                if let Outcome::Answered(Answer::Done(_)) = report.outcome {
                    report.outcome = Outcome::Lost;
                }
                tell(stage, DaemonEvent::Report(report));
            }
        }
        if let Some(ticket) = self.lease.filter(|_| is_unheard) {
            stage.send(vault::event(Command::Unheard(ticket)));
        }
        if grace.is_zero() || stage.has(Plant::NoGraceForALostLink) {
            self.release(stage);
        } else if let Some(ticket) = self.part_with_lease(stage) {
            stage.after(grace, vault::event(Command::Release(ticket)));
        }
        self.has_ended = true;
        tell(stage, DaemonEvent::Ended(self.role, self.id));
    }

    fn write_back(&self, stage: &mut Stage, tokens: Tokens) {
        if let Some(ticket) = self.lease.filter(|_| self.activity.takes_write_backs()) {
            stage.send(vault::event(Command::WriteBack(ticket, tokens)));
        }
    }

    fn release(&mut self, stage: &mut Stage) {
        if let Some(ticket) = self.part_with_lease(stage) {
            stage.send(vault::event(Command::Release(ticket)));
        }
    }

    fn part_with_lease(&mut self, stage: &mut Stage) -> Option<Ticket> {
        let ticket = self.lease.take()?;
        for report in self.awaiting_inactive.drain(..) {
            stage.send(vault::event(Command::WhenSaved(ticket, report)));
        }
        (self.is_waiting, self.blocked) = (false, Vec::new());
        Some(ticket)
    }

    fn report(&mut self, stage: &mut Stage, job: Job, outcome: Outcome) {
        let report = Report { role: self.role, run: self.id, work: job.work, outcome };
        let save = self.activity.save_before_answer();
        match self.lease.zip(save).filter(|_| !stage.has(Plant::AnswerOutrunsTheDisk)) {
            _ if !job.is_awaited => {}
            None => tell(stage, DaemonEvent::Report(report)),
            Some((_, Save::ThroughInactive)) => self.awaiting_inactive.push(report),
            Some((ticket, Save::SoFar)) => {
                stage.send(vault::event(Command::WhenSaved(ticket, report)))
            }
        }
    }

    fn refuse(&mut self, stage: &mut Stage, selects: impl Fn(Work) -> bool) {
        let refused = self.jobs.iter_mut().filter(|(_, job)| selects(job.work));
        let refused: Vec<_> = refused
            .map(|(id, job)| {
                (*id, Job { work: job.work, is_awaited: std::mem::take(&mut job.is_awaited) })
            })
            .collect();
        for (id, job) in refused {
            self.report(stage, job, Outcome::Refused);
            self.cancel(stage, id);
        }
    }

    fn cancel(&mut self, stage: &mut Stage, id: JobId) {
        if self.activity.was_sent(id) {
            self.say(stage, Down::Cancel(id));
        } else {
            self.jobs.remove(&id);
            self.activity.handle_done(id);
        }
    }

    fn say(&self, stage: &mut Stage, frame: Down) {
        stage.send(stage::Event::FromDaemon(self.id, frame));
    }

    fn event(&self, event: Event) -> stage::Event {
        stage::Event::Daemon(DaemonEvent::Run(self.id, event))
    }
}

fn caller(work: Work) -> Option<AgentName> {
    if let Work::Call(_, agent) = work { agent.map(agent_name) } else { None }
}
