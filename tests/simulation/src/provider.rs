//! Connects the provider's `Lifecycle` of one run to the daemon, the proxy and the container.

use bytes::Bytes;
use purser_daemon::rules::run::Event;
use purser_provider::rules::{Action, DRAIN, GRACE, Input, Lifecycle, Question};
use purser_wire::payload::begin::BeginResponse;
use purser_wire::payload::run::{Exit, RunResponse};
use purser_wire::payload::secret::{LAST_CHECKPOINT_TIME, Values, decode_values};
use purser_wire::payload::{Failure, json, outcome};
use purser_wire::tags::Channel;

use crate::agenda::{Place, Step};
use crate::daemon::RunId;
use crate::world::{Role, SECOND, World};

pub struct Container {
    lifecycle: Lifecycle,
    is_alive: bool,
}

impl Container {
    pub fn new(role: Role) -> Self {
        Self { lifecycle: Lifecycle::new(role.kind(), String::new()), is_alive: false }
    }
}

/// The runtime.
impl World {
    pub fn live_containers(&self) -> impl Iterator<Item = RunId> {
        (0..self.containers.len()).filter(|run| self.containers[*run].is_alive)
    }

    pub fn start_container(&mut self, run: RunId) {
        self.send(Place::Provider(run), move |w| {
            if w.fails(24) {
                return w.provider(run, Input::StartFailed(Failure::missing()));
            }
            w.check_start(run);
            w.containers[run].is_alive = true;
            w.send_to_daemon(run, Event::ContainerStarted);
            w.provider(run, Input::Started);
            // A native agent registers even with no secrets, to declare its tools.
            let entry = w.entry(run);
            let tools = (!entry.is_stock).then_some(["tool"]);
            let begun =
                serde_json::json!({ "secrets": entry.declaration(), "dependencies": tools });
            w.send(Place::Proxy(run), move |w| w.announce(run, BeginResponse::Begun(json(&begun))));
        });
    }

    pub fn kill_container(&mut self, run: RunId) {
        let longest = self.pick(&[SECOND / 50, SECOND]);
        self.within(Place::Proxy(run), longest, move |w| w.exit(run));
    }

    pub fn exit(&mut self, run: RunId) {
        if std::mem::take(&mut self.containers[run].is_alive) {
            self.log(Place::Proxy(run), "the container is gone");
            self.agenda.kill(&[Place::Proxy(run), Place::Settling(run), Place::Program(run)]);
            self.observed.fed.remove(&run);
            self.send(Place::Provider(run), move |w| w.provider(run, Input::ProxyDone));
            let lag = self.lag();
            self.input_after(run, lag, Input::Exited(Exit::Signal(9)));
        }
    }
}

/// The relay.
impl World {
    pub fn send_to_daemon(&mut self, run: RunId, event: Event) {
        self.send(Place::Uplink(run), move |w| {
            w.check_frame(run, &event);
            w.run(run, event);
        });
    }

    /// Carries a frame from the daemon, which the proxy handles with `step`.
    pub fn send_to_proxy(&mut self, run: RunId, channel: Channel, step: impl Step) {
        let is_admitted = move |w: &Self| w.containers[run].lifecycle.admits(channel);
        self.send(Place::Downlink(run), move |w| {
            w.when(Place::Provider(run), is_admitted, move |w| w.send(Place::Proxy(run), step));
        });
    }

    pub fn answer_provider(&mut self, run: RunId, question: Question, answer: Bytes) {
        self.provider(run, Input::Answer(question, answer));
        self.provider(run, Input::AnswerFinished(question));
    }

    fn input_after(&mut self, run: RunId, delay: std::time::Duration, input: Input) {
        self.after(Place::Provider(run), delay, move |w| w.provider(run, input));
    }

    pub fn provider(&mut self, run: RunId, input: Input) {
        for action in self.containers[run].lifecycle.handle(input) {
            match action {
                Action::Respond(response) => self.send_to_daemon(run, event_of(response)),
                Action::Ask(Question::Registration, _) => {
                    let declaration = self.entry(run).declaration();
                    self.send_to_daemon(run, Event::Registered(declaration));
                }
                Action::Ask(Question::Feed, values) => self.send(Place::Proxy(run), move |w| {
                    w.open_feed(run, decode_values(&values).unwrap(), |w, run, _| {
                        w.answer_provider(run, Question::Feed, outcome::ok(&[]));
                    });
                }),
                Action::StartGrace => self.input_after(run, GRACE, Input::GraceOver),
                Action::Drain => self.input_after(run, DRAIN, Input::DrainOver),
                Action::AwaitStop => self.input_after(run, LAST_CHECKPOINT_TIME, Input::Stop),
                Action::LastCheckpoint => {
                    self.input_after(run, LAST_CHECKPOINT_TIME, Input::Stop);
                    self.send(Place::Proxy(run), move |w| w.open_last_checkpoint(run, pass_on));
                }
                Action::Kill => self.kill_container(run),
                Action::Finish(exit) => {
                    self.agenda.kill(&[Place::Provider(run), Place::Downlink(run)]);
                    self.send_to_daemon(run, Event::Ended { is_finished: true, exit });
                }
                // A held frame waits for `admits` by itself. No run has mounts or is connected to.
                Action::Release | Action::Mount | Action::Publish => {}
            }
        }
    }
}

/// Gives the daemon the values of the provider's own last checkpoint.
fn pass_on(world: &mut World, run: RunId, values: Values) {
    world.send_to_daemon(run, Event::Checkpoint(json(&values)));
    world.provider(run, Input::Stop);
}

fn event_of(response: RunResponse) -> Event {
    match response {
        RunResponse::Running(_) => Event::Running,
        RunResponse::Error(error) => Event::Failed(Failure::decode(&error)),
        RunResponse::Active => Event::Active,
        RunResponse::Inactive(values) => Event::Inactive(values),
        RunResponse::Chunk(_) => unreachable!("no program sends chunks"),
    }
}
