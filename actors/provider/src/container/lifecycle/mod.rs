//! The rules of one run: its start order, its main stream and its end.
//!
//! ```text
//! Starting ─► Beginning ─► Registering ─► Feeding ─► Running
//!                 └──────── nothing declared ───────────▲
//! ```
//!
//! FUSE mounts are made in parallel, from Begun on. `Mounting` delays the id until they exist.
//!
//! An error, or a stop before the id, leads to `Over`, where the main stream takes nothing more.
//! In every phase the scope finishes only when the container's processes are gone *and* the proxy's
//! last frame has been read. Clients free locks on that finish, and retry calls that saw no Active.

use std::time::Duration;

use bytes::Bytes;
use purser_wire::payload::begin::{BeginResponse, Begun};
use purser_wire::payload::run::{Exit, Registration, RunResponse, Running};
use purser_wire::payload::secret::{Declaration, Mode};
use purser_wire::payload::{Failure, Kind, json, untag};
use purser_wire::tags::Channel;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;

/// How long a proxy may take to exit after its last frame, before it is killed.
pub const GRACE: Duration = Duration::from_secs(1);

/// How long work may go on once the provider is shutting down.
pub const DRAIN: Duration = Duration::from_secs(5);

/// A channel that the provider opens for itself, and that must get exactly one answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Question {
    /// To the client.
    Registration,
    /// To the proxy.
    Feed,
}

pub enum Input {
    /// The container exists, and the begin is sent.
    Started,
    StartFailed(Failure),
    /// An item of the begin's main stream.
    Proxy(BeginResponse),
    Answer(Question, Bytes),
    AnswerFinished(Question),
    /// Every FUSE mount is made, or one has failed.
    Mounted(Result<(), Failure>),
    /// The begin scope or its link ended. Nothing more comes from the proxy.
    ProxyDone,
    GraceOver,
    /// Every process is gone.
    Exited(Exit),
    Stop,
    ClientLeft,
    /// The provider is shutting down, or the runtime is about to end the container.
    Closing,
    DrainOver,
    /// The container has filled a volume past its bound, and may still be writing.
    Overfull,
}

#[derive(PartialEq, Eq)]
pub enum Action {
    Ask(Question, Bytes),
    Respond(RunResponse),
    /// Relay the held channels that [`Lifecycle::admits`] now.
    Release,
    /// Make the FUSE mounts, then say [`Input::Mounted`].
    Mount,
    /// Give the proxy a moment to exit by itself, then say [`Input::GraceOver`].
    StartGrace,
    /// Let this tool be listed and connected to.
    Publish,
    /// Give the work in flight time to finish, then say [`Input::DrainOver`].
    Drain,
    /// Give the client time to take a last checkpoint, then say [`Input::Stop`].
    AwaitStop,
    /// Take a last checkpoint, which ends the program with SIGTERM, then say [`Input::Stop`].
    LastCheckpoint,
    Kill,
    /// Report how the container ended, if there was one, and finish the scope.
    Finish(Option<Exit>),
}

enum Phase {
    Starting,
    Beginning,
    Asking { question: Question, answer: Option<Bytes> },
    Mounting,
    Running { active: bool },
    Over,
}

pub struct Lifecycle {
    kind: Kind,
    id: String,
    phase: Phase,
    begun: bool,
    has_rotating_secret: bool,
    lacks_mounts: bool,
    /// The container is ending, so nothing more is sent to it.
    ending: bool,
    /// Frames that the client should get may still come from the proxy.
    draining: bool,
    /// The container is stopped at its next Inactive.
    closing: bool,
    exit: Option<Exit>,
}

impl Lifecycle {
    pub fn new(kind: Kind, id: String) -> Self {
        let phase = Phase::Starting;
        Self {
            kind,
            id,
            phase,
            begun: false,
            has_rotating_secret: false,
            lacks_mounts: false,
            ending: false,
            draining: true,
            closing: false,
            exit: None,
        }
    }

    /// Sets whether the run has FUSE mounts.
    pub(super) fn mounting(self, lacks_mounts: bool) -> Self {
        Self { lacks_mounts, ..self }
    }

    /// Whether the proxy may open channels.
    pub fn has_begun(&self) -> bool {
        self.begun
    }

    /// Whether a client's channel goes to the proxy now. One that does not is held.
    pub fn admits(&self, channel: Channel) -> bool {
        match channel {
            _ if self.ending => false,
            Channel::Output | Channel::Checkpoint => self.begun,
            _ => matches!(self.phase, Phase::Running { .. }),
        }
    }

    pub fn handle(&mut self, input: Input) -> Vec<Action> {
        let mut actions = match input {
            Input::Started => {
                self.phase = Phase::Beginning;
                vec![]
            }
            Input::StartFailed(failure) => vec![error(json(&failure)), Action::Finish(None)],
            Input::Proxy(response) => self.handle_proxy(response),
            Input::Answer(question, payload) => self.handle_answer(question, payload),
            Input::AnswerFinished(question) => self.handle_answer_finished(question),
            Input::Mounted(made) => self.handle_mounted(made),
            Input::ProxyDone => {
                (self.ending, self.draining) = (true, false);
                vec![Action::StartGrace]
            }
            Input::GraceOver => vec![Action::Kill],
            Input::Exited(exit) => {
                (self.ending, self.exit) = (true, Some(exit));
                vec![]
            }
            Input::Closing if matches!(self.phase, Phase::Running { active: true }) => {
                self.closing = true;
                vec![Action::Drain]
            }
            Input::Closing | Input::DrainOver if matches!(self.phase, Phase::Running { .. }) => {
                self.last_checkpoint()
            }
            Input::Overfull
                if self.has_rotating_secret && matches!(self.phase, Phase::Running { .. }) =>
            {
                vec![Action::AwaitStop]
            }
            Input::Stop | Input::Closing | Input::DrainOver | Input::Overfull => self.stop(),
            Input::ClientLeft => {
                self.draining = false;
                self.stop()
            }
        };
        if let Some(exit) = self.exit.filter(|_| !self.draining) {
            actions.extend(self.unexplained(exit));
            actions.push(Action::Finish(Some(exit)));
        }
        actions
    }

    /// Drops any item that the protocol does not allow in this phase.
    fn handle_proxy(&mut self, response: BeginResponse) -> Vec<Action> {
        let relayed = match (&mut self.phase, response) {
            (Phase::Over, _) => return vec![],
            (_, BeginResponse::Error(body)) => {
                (self.phase, self.ending) = (Phase::Over, true);
                return vec![error(body), Action::StartGrace];
            }
            (Phase::Beginning, BeginResponse::Begun(body)) => return self.handle_begun(&body),
            (Phase::Running { active: active @ false }, BeginResponse::Active) => {
                *active = true;
                RunResponse::Active
            }
            (Phase::Running { active: true }, BeginResponse::Chunk(body)) => {
                RunResponse::Chunk(body)
            }
            (Phase::Running { active: active @ true }, BeginResponse::Inactive(values)) => {
                *active = false;
                RunResponse::Inactive(values)
            }
            _ => return vec![],
        };
        let is_last = self.closing && matches!(relayed, RunResponse::Inactive(_));
        let mut actions = vec![Action::Respond(relayed)];
        actions.extend(if is_last { self.last_checkpoint() } else { vec![] });
        actions
    }

    fn handle_begun(&mut self, body: &[u8]) -> Vec<Action> {
        let Ok(Begun { dependencies, secrets }) = serde_json::from_slice(body) else {
            return self.violation("the container's proxy sent a Begun that does not decode");
        };
        self.begun = true;
        let dependencies = dependencies.filter(|list| self.kind == Kind::Agent && !is_empty(list));
        let secrets = secrets.filter(|declaration| !is_empty(declaration));
        let declared = secrets.as_ref().and_then(|it| serde_json::from_str(it.get()).ok());
        self.has_rotating_secret =
            declared.is_some_and(|it: Declaration| it.values().any(|it| *it == Mode::Rotating));
        let mut actions = if dependencies.is_none() && secrets.is_none() {
            self.send_id()
        } else {
            let request = json(&Registration { id: self.id.clone(), dependencies, secrets });
            vec![Action::Release, self.ask(Question::Registration, request)]
        };
        actions.extend(self.lacks_mounts.then_some(Action::Mount));
        actions
    }

    /// If the container is ending, the client gets the reason for that, and not the mount's error.
    fn handle_mounted(&mut self, made: Result<(), Failure>) -> Vec<Action> {
        self.lacks_mounts = made.is_err();
        match (made, &self.phase) {
            _ if self.ending => vec![],
            (Err(failure), _) => self.fail(json(&failure)),
            (Ok(()), Phase::Mounting) => self.send_id(),
            (Ok(()), _) => vec![],
        }
    }

    fn ask(&mut self, question: Question, body: Bytes) -> Action {
        self.phase = Phase::Asking { question, answer: None };
        Action::Ask(question, body)
    }

    fn handle_answer(&mut self, answered: Question, payload: Bytes) -> Vec<Action> {
        match &mut self.phase {
            Phase::Asking { question, answer } if *question == answered => {
                match answer.replace(payload) {
                    Some(_) => self.violation(format!("{answered} was answered more than once")),
                    None => vec![],
                }
            }
            _ => vec![],
        }
    }

    fn handle_answer_finished(&mut self, answered: Question) -> Vec<Action> {
        let answer = match &mut self.phase {
            Phase::Asking { question, answer } if *question == answered => answer.take(),
            _ => return vec![],
        };
        match (answered, answer.as_ref().map(untag)) {
            (Question::Registration, Some(Some((0, values)))) => {
                vec![self.ask(Question::Feed, values)]
            }
            (Question::Feed, Some(Some((0, _)))) => self.send_id(),
            (_, Some(Some((1, failure)))) => self.fail(failure),
            (_, Some(_)) => self.violation(format!("the answer to {answered} does not decode")),
            (_, None) => self.violation(format!("{answered} was finished without an answer")),
        }
    }

    fn send_id(&mut self) -> Vec<Action> {
        if self.lacks_mounts {
            self.phase = Phase::Mounting;
            return vec![Action::Release];
        }
        self.phase = Phase::Running { active: false };
        let id = json(&Running { id: self.id.clone() });
        let mut actions = vec![Action::Respond(RunResponse::Running(id)), Action::Release];
        actions.extend((self.kind == Kind::Tool).then_some(Action::Publish));
        actions
    }

    fn violation(&mut self, text: impl std::fmt::Display) -> Vec<Action> {
        self.fail(json(&Failure::new("protocol", text)))
    }

    fn fail(&mut self, failure: Bytes) -> Vec<Action> {
        (self.phase, self.ending) = (Phase::Over, true);
        vec![error(failure), Action::Kill]
    }

    fn last_checkpoint(&mut self) -> Vec<Action> {
        if std::mem::replace(&mut self.ending, true) {
            vec![]
        } else {
            vec![Action::LastCheckpoint]
        }
    }

    fn stop(&mut self) -> Vec<Action> {
        self.ending = true;
        match self.phase {
            Phase::Starting => return vec![Action::Finish(None)],
            // An Inactive that is already on its way holds values that must not be lost.
            Phase::Running { .. } => {}
            _ => self.phase = Phase::Over,
        }
        vec![Action::Kill]
    }

    /// The run's error for a container that ended before its id without saying why.
    fn unexplained(&self, exit: Exit) -> Option<Action> {
        let moment = match self.phase {
            Phase::Starting | Phase::Beginning => "before it began",
            Phase::Asking { .. } => "while it was being registered",
            Phase::Mounting => "while its mounts were being made",
            Phase::Running { .. } | Phase::Over => return None,
        };
        let remedy = exit.remedy().map(|remedy| format!("; {remedy}")).unwrap_or_default();
        let text = format!("the container {exit} {moment}{remedy}");
        Some(error(json(&Failure::new("container", text))))
    }
}

impl std::fmt::Display for Question {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Registration => "the registration",
            Self::Feed => "the feed of the secrets",
        })
    }
}

/// Responds with the run's error. `body` is sent unchanged if it is one JSON value, as the protocol
/// requires.
fn error(body: Bytes) -> Action {
    let is_json = serde_json::from_slice::<IgnoredAny>(&body).is_ok();
    Action::Respond(RunResponse::Error(if is_json { body } else { json(&Failure::decode(&body)) }))
}

/// Whether this is `[]` or `{}`, however it is spaced.
fn is_empty(value: &RawValue) -> bool {
    let inside = value.get().strip_prefix(['[', '{']);
    inside.is_some_and(|inside| inside.trim_start().starts_with([']', '}']))
}

#[cfg(test)]
mod tests;
