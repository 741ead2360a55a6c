//! One run in the provider: its [`Lifecycle`], and the relay around that.

use std::time::Duration;

use bytes::Bytes;
use purser_provider::rules::{Action, Input, Lifecycle, Question};
use purser_wire::payload::begin::BeginResponse;
use purser_wire::payload::run::{Exit, RunResponse};
use purser_wire::payload::{Failure, outcome};
use purser_wire::tags::{Channel, Exchange};

use crate::cast::Role;
use crate::container::{self, DYING};
use crate::frames::{Asker, Down, RunId, Up, decode, encode};
use crate::plants::Plant;
use crate::stage::{self, Stage};

const GRACE: Duration = Duration::from_secs(1);
const DRAIN: Duration = Duration::from_secs(5);
const CHECKPOINT_TIME: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub(crate) enum Event {
    Started,
    GraceOver,
    Exited,
    Closing,
    Drained,
    CheckpointOverdue,
}

pub(crate) struct Relay {
    run: RunId,
    role: Role,
    lifecycle: Lifecycle,
    held: Vec<Down>,
    /// The next Fed answers the provider's own feed.
    is_feeding: bool,
    pub(crate) is_finished: bool,
}

impl Relay {
    pub(crate) fn open(stage: &mut Stage, run: RunId, role: Role) -> Self {
        stage.soon(stage::Event::Provider(run, Event::Started));
        let lifecycle = Lifecycle::new(role.kind(), run.to_string());
        Self { run, role, lifecycle, held: Vec::new(), is_feeding: false, is_finished: false }
    }

    pub(crate) fn handle(&mut self, stage: &mut Stage, event: Event) {
        let input = match event {
            Event::Started if stage.mishap(24) => Input::StartFailed(Failure::missing()),
            Event::Started => {
                let spawn = container::Event::Spawn(self.role);
                stage.after(Duration::ZERO, stage::Event::Container(self.run, spawn));
                Input::Started
            }
            Event::GraceOver => Input::GraceOver,
            Event::Exited => Input::Exited(Exit::Signal(9)),
            Event::Closing => Input::Closing,
            Event::Drained => {
                stage.after(CHECKPOINT_TIME, self.event(Event::CheckpointOverdue));
                return self.tell_proxy(stage, Down::Checkpoint(Asker::Provider));
            }
            Event::CheckpointOverdue => Input::Stop,
        };
        self.advance(stage, input);
    }

    pub(crate) fn hear_daemon(&mut self, stage: &mut Stage, frame: Down) {
        match frame {
            Down::Registered(tokens) => {
                let refusal = || outcome::error(&Failure::denied());
                let answer = tokens.map_or_else(refusal, |tokens| outcome::ok(&encode(&tokens)));
                self.answer(stage, Question::Registration, answer);
            }
            Down::Stop => self.advance(stage, Input::Stop),
            Down::Closed => self.advance(stage, Input::ClientLeft),
            Down::Cancel(job) => {
                let is_it = |held: &mut Down| matches!(held, Down::Job(id, _) if *id == job);
                if self.held.extract_if(.., is_it).count() == 0 {
                    self.tell_proxy(stage, frame);
                } else {
                    self.tell_daemon(stage, Up::Answer(job, crate::frames::Answer::Failed));
                }
            }
            Down::ToolAnswered => self.tell_proxy(stage, frame),
            _ if self.admits(&frame) => self.tell_proxy(stage, frame),
            _ => self.held.push(frame),
        }
    }

    pub(crate) fn hear_proxy(&mut self, stage: &mut Stage, frame: Up) {
        let response = match frame {
            Up::Begun if stage.cast.entry(self.role).wants.is_empty() => {
                BeginResponse::Begun("{}".into())
            }
            Up::Begun => BeginResponse::Begun(r#"{"secrets":{"0":"rotating"}}"#.into()),
            Up::Active => BeginResponse::Active,
            Up::Inactive(tokens) => BeginResponse::Inactive(encode(&tokens)),
            Up::Error => BeginResponse::Error("{}".into()),
            Up::Closed => return self.advance(stage, Input::ProxyDone),
            Up::Fed if std::mem::take(&mut self.is_feeding) => {
                return self.answer(stage, Question::Feed, outcome::ok(&[]));
            }
            Up::LastValues(Asker::Provider, tokens) => {
                self.tell_daemon(stage, Up::Rotated(tokens));
                return self.advance(stage, Input::Stop);
            }
            _ => return self.tell_daemon(stage, frame),
        };
        self.advance(stage, Input::Proxy(response));
    }

    fn admits(&self, frame: &Down) -> bool {
        self.lifecycle.admits(match frame {
            Down::Checkpoint(_) => Channel::Checkpoint,
            Down::Feed(_) => Channel::Secrets,
            _ => Channel::Exchange(Exchange::CallTool),
        })
    }

    fn answer(&mut self, stage: &mut Stage, question: Question, answer: Bytes) {
        self.advance(stage, Input::Answer(question, answer));
        self.advance(stage, Input::AnswerFinished(question));
    }

    fn advance(&mut self, stage: &mut Stage, input: Input) {
        for action in self.lifecycle.handle(input) {
            match action {
                Action::Respond(response) => self.respond(stage, response),
                Action::Ask(Question::Registration, _) => self.tell_daemon(stage, Up::Registration),
                Action::Ask(Question::Feed, values) => {
                    self.is_feeding = true;
                    self.tell_proxy(stage, Down::Feed(decode(&values)));
                }
                Action::Release => {
                    for frame in std::mem::take(&mut self.held) {
                        self.hear_daemon(stage, frame);
                    }
                }
                Action::StartGrace => stage.after(GRACE, self.event(Event::GraceOver)),
                Action::Drain => stage.after(DRAIN, self.event(Event::Drained)),
                Action::Kill => {
                    stage.within(DYING, stage::Event::Container(self.run, container::Event::Exit));
                }
                Action::Finish(_) => {
                    self.is_finished = true;
                    self.tell_daemon(stage, Up::Finish);
                }
                Action::Mount => unreachable!("no simulated run has mounts"),
                Action::Publish => {}
            }
        }
    }

    fn respond(&self, stage: &mut Stage, response: RunResponse) {
        let frame = match response {
            RunResponse::Running(_) => Up::Running,
            RunResponse::Error(_) => Up::Error,
            RunResponse::Active if stage.has(Plant::ProviderDropsActive) => return,
            RunResponse::Active => Up::Active,
            RunResponse::Inactive(values) => Up::Inactive(decode(&values)),
            RunResponse::Chunk(_) => unreachable!("no simulated program sends one"),
        };
        self.tell_daemon(stage, frame);
    }

    fn tell_daemon(&self, stage: &mut Stage, frame: Up) {
        stage.send(stage::Event::ToDaemon(self.run, frame));
    }

    fn tell_proxy(&self, stage: &mut Stage, frame: Down) {
        stage.send(stage::Event::ToProxy(self.run, frame));
    }

    fn event(&self, event: Event) -> stage::Event {
        stage::Event::Provider(self.run, event)
    }
}
