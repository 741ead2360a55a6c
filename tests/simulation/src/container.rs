//! A container: the proxy's [`Machine`], and a well-behaved program that rotates its tokens.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use purser_daemon::rules::JobId;
use purser_proxy::rules::{Action, Machine, Takes, Work};

use crate::cast::Role;
use crate::frames::{Answer, Asker, CallId, Down, RunId, Token, Tokens, Up};
use crate::plants::Plant;
use crate::stage::{self, Stage};

/// The longest that a call, or a step of a loop, keeps the program busy, unless it drags on.
const WORK: Duration = Duration::from_secs(1);
const DRAGGING: Duration = Duration::from_secs(8);

/// The longest that a killed container takes to go.
pub(crate) const DYING: Duration = Duration::from_secs(1);

/// Feeds and checkpoints take turns in order, so they need no ids.
const TURN: JobId = JobId(0);

#[derive(Debug)]
pub(crate) enum Event {
    Spawn(Role),
    Begin,
    FeedTaken,
    Collected,
    Salvaged { holds_values: bool },
    RefreshTimer,
    FileWritten,
    CallDone(JobId),
    LoopAnswered(Vec<JobId>),
    LoopStep,
    OfferAnswered(JobId),
    ProgramDies,
    ProgramReaped,
    Exit,
}

pub(crate) struct Container {
    run: RunId,
    role: Role,
    is_stock: bool,
    machine: Machine<JobId>,
    jobs: BTreeMap<JobId, Option<CallId>>,
    feeds: VecDeque<Tokens>,
    askers: VecDeque<Asker>,
    tokens: Tokens,
    reported: Tokens,
    /// From a feed until the collect. Outside that a stock program is frozen, and a native one idle.
    may_spend: bool,
    has_said_its_last: bool,
    is_dead: bool,
    steps_left: u8,
    awaits_tool: bool,
}

impl Container {
    pub(crate) fn spawn(stage: &mut Stage, run: RunId, role: Role) -> Self {
        let entry = stage.cast.entry(role);
        let (is_stock, is_gated) = (entry.is_stock, !entry.wants.is_empty());
        let takes = match entry.rotating() {
            0 if is_gated => Takes::OnlyFixed,
            0 => Takes::NoSecrets,
            _ => Takes::Rotating,
        };
        let work = match role {
            Role::Service(..) => Work::Exchanges,
            Role::Agent(_) if is_stock => Work::SingleMessages,
            Role::Agent(_) => Work::Messages,
        };
        stage.judge.started(run, role, is_gated, |run| stage.cut.contains(&run));
        stage.soon(stage::Event::Container(run, Event::Begin));
        Self {
            run,
            role,
            is_stock,
            machine: Machine::new(work, takes),
            jobs: BTreeMap::new(),
            feeds: VecDeque::new(),
            askers: VecDeque::new(),
            tokens: Tokens::new(),
            reported: Tokens::new(),
            may_spend: false,
            has_said_its_last: false,
            is_dead: false,
            steps_left: 0,
            awaits_tool: false,
        }
    }

    pub(crate) fn hear(&mut self, stage: &mut Stage, frame: Down) {
        match frame {
            Down::Feed(tokens) => {
                self.feeds.push_back(tokens);
                self.machine.feed_arrived(TURN);
            }
            Down::Checkpoint(asker) => {
                self.askers.push_back(asker);
                self.machine.checkpoint_arrived(TURN);
            }
            Down::Job(job, call) => {
                self.jobs.insert(job, call);
                self.machine.arrived(job);
            }
            Down::Cancel(job) => {
                if self.machine.withdraw(job) || matches!(self.role, Role::Service(..)) {
                    self.answer(stage, job, Answer::Failed);
                }
            }
            Down::ToolAnswered => self.resume(stage),
            Down::Closed => stage.within(DYING, self.event(Event::Exit)),
            Down::Open(_) | Down::Registered(_) | Down::Stop => unreachable!("it is not relayed"),
        }
        self.act(stage);
    }

    pub(crate) fn handle(&mut self, stage: &mut Stage, event: Event) {
        match event {
            Event::Begin => self.say(stage, Up::Begun),
            Event::FeedTaken => self.take_feed(stage),
            Event::Collected => self.collect(stage),
            Event::Salvaged { holds_values } => self.salvage(stage, holds_values),
            Event::RefreshTimer => drop(self.rotate(stage)),
            Event::FileWritten => self.checkpoint(stage),
            Event::CallDone(_) | Event::LoopStep if self.is_frozen_for_good() => {}
            Event::CallDone(job) if self.is_dead => self.answer(stage, job, Answer::Failed),
            Event::CallDone(job) => {
                let rotated = if stage.rng.bool() { self.rotate(stage) } else { None };
                self.answer(stage, job, Answer::Done(rotated));
            }
            Event::LoopAnswered(jobs) => self.start_loop(stage, jobs),
            Event::LoopStep => self.step(stage),
            Event::OfferAnswered(job) if self.machine.loop_runs() && stage.rng.bool() => {
                stage.judge.delivered(self.run, self.jobs[&job]);
                self.answer(stage, job, Answer::Taken);
            }
            Event::OfferAnswered(job) => self.machine.missed(job),
            Event::ProgramDies => {
                self.is_dead = true;
                self.resume(stage);
                stage.soon(self.event(Event::ProgramReaped));
            }
            Event::ProgramReaped => self.machine.program_ended(),
            Event::Spawn(_) | Event::Exit => unreachable!("the history makes and ends containers"),
        }
        self.act(stage);
    }

    fn act(&mut self, stage: &mut Stage) {
        while let Some(action) = self.machine.poll() {
            match action {
                Action::Active => self.say(stage, Up::Active),
                Action::Inactive => self.say(stage, Up::Inactive(Tokens::new())),
                Action::Collect => stage.soon(self.event(Event::Collected)),
                Action::Feed(_) => stage.soon(self.event(Event::FeedTaken)),
                Action::Checkpoint(_) => {
                    let holds_values = self.machine.holds_rotating_values();
                    stage.soon(self.event(Event::Salvaged { holds_values }));
                }
                Action::Deliver(job) => {
                    stage.judge.delivered(self.run, self.jobs[&job]);
                    match self.jobs[&job] {
                        Some(_) => self.work(stage, Event::CallDone(job)),
                        None => stage.soon(self.event(Event::CallDone(job))),
                    }
                }
                Action::Run(jobs) => {
                    jobs.iter().for_each(|job| stage.judge.delivered(self.run, self.jobs[job]));
                    stage.soon(self.event(Event::LoopAnswered(jobs)));
                }
                Action::Offer(job) => {
                    stage.judge.delivered(self.run, None);
                    stage.soon(self.event(Event::OfferAnswered(job)));
                }
                Action::Reject(job) => self.answer(stage, job, Answer::Undelivered),
                Action::Finish => {
                    self.checkpoint(stage);
                    stage.soon(self.event(Event::Exit));
                }
            }
        }
    }

    fn take_feed(&mut self, stage: &mut Stage) {
        self.tokens = self.feeds.pop_front().expect("each turn has its feed");
        (self.reported, self.may_spend) = (self.tokens.clone(), true);
        stage.judge.holds(self.run, &self.tokens);
        self.machine.fed(true);
        self.say(stage, Up::Fed);
        if stage.one_in(3) {
            let delay = stage.lag() * 10;
            stage.after(delay, self.event(Event::RefreshTimer));
        }
    }

    /// A stock program's files outlast it, though it may have left them broken.
    fn collect(&mut self, stage: &mut Stage) {
        let is_complete = (self.is_stock || !self.is_dead) && !stage.mishap(64);
        if is_complete {
            self.may_spend = false;
            stage.judge.lets_go(self.run);
            self.say(stage, Up::Inactive(self.tokens.clone()));
        } else {
            self.checkpoint(stage);
            self.say(stage, Up::Error);
        }
        self.machine.collected(is_complete);
        if stage.has(Plant::GateStaysOpen) {
            self.machine.fed(true);
        }
    }

    fn salvage(&mut self, stage: &mut Stage, holds_values: bool) {
        let asker = self.askers.pop_front().expect("each turn has its checkpoint");
        let is_readable = holds_values && (self.is_stock || !self.is_dead);
        self.has_said_its_last |= holds_values;
        let tokens = if is_readable { self.tokens.clone() } else { Tokens::new() };
        self.say(stage, Up::LastValues(asker, tokens));
        self.machine.checkpointed();
    }

    fn is_frozen_for_good(&self) -> bool {
        self.is_stock && self.has_said_its_last
    }

    fn rotate(&mut self, stage: &mut Stage) -> Option<Token> {
        let is_awake = !(self.is_dead || self.is_frozen_for_good());
        let token = stage.rng.choice(&mut self.tokens).filter(|_| self.may_spend && is_awake)?;
        *token = stage.judge.spend(*token, self.has_said_its_last);
        let token = *token;
        stage.soon(self.event(Event::FileWritten));
        Some(token)
    }

    fn checkpoint(&mut self, stage: &mut Stage) {
        if self.is_stock && self.machine.holds_rotating_values() && self.reported != self.tokens {
            self.reported = self.tokens.clone();
            self.say(stage, Up::Rotated(self.tokens.clone()));
        }
    }

    fn start_loop(&mut self, stage: &mut Stage, jobs: Vec<JobId>) {
        let has_started = !self.is_dead && !stage.mishap(16);
        if has_started {
            self.machine.loop_started();
            self.act(stage);
            self.steps_left = stage.rng.u8(..4);
            self.work(stage, Event::LoopStep);
        }
        let fate = if has_started { Answer::Taken } else { Answer::Failed };
        jobs.into_iter().for_each(|job| self.answer(stage, job, fate));
    }

    fn step(&mut self, stage: &mut Stage) {
        if self.is_dead || self.steps_left == 0 {
            self.checkpoint(stage);
            return self.machine.loop_ended();
        }
        self.steps_left -= 1;
        if let Some(&tool) = stage.rng.choice(&stage.cast.entry(self.role).tools)
            && !stage.one_in(4)
        {
            self.awaits_tool = true;
            self.say(stage, Up::ToolCall(tool));
        } else {
            self.rotate(stage);
            self.work(stage, Event::LoopStep);
        }
    }

    fn resume(&mut self, stage: &mut Stage) {
        if std::mem::take(&mut self.awaits_tool) {
            stage.soon(self.event(Event::LoopStep));
        }
    }

    fn answer(&mut self, stage: &mut Stage, job: JobId, answer: Answer) {
        if self.jobs.remove(&job).is_some() {
            self.checkpoint(stage);
            self.say(stage, Up::Answer(job, answer));
            self.machine.settled(job);
        }
    }

    fn work(&self, stage: &mut Stage, then: Event) {
        let longest = if stage.mishap(12) { DRAGGING } else { WORK };
        stage.within(longest, self.event(then));
    }

    fn say(&self, stage: &mut Stage, frame: Up) {
        stage.judge.proxy_says(self.run, &frame);
        stage.send(stage::Event::FromProxy(self.run, frame));
    }

    fn event(&self, event: Event) -> stage::Event {
        stage::Event::Container(self.run, event)
    }
}
