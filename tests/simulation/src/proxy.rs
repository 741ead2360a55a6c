//! Connects the proxy's `Machine` and `Traffic` to the provider, the program and the network.

use std::collections::{BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use bytes::Bytes;
use purser_daemon::rules::run::{Event, WorkId};
use purser_provider::rules::Input;
use purser_proxy::rules::traffic::{ConnectionId, Piece, Traffic, Verdict};
use purser_proxy::rules::{Action, Machine, Takes, Work};
use purser_wire::payload::begin::BeginResponse;
use purser_wire::payload::mcp::{McpError, encode_answer};
use purser_wire::payload::secret::{CollectFailure, SETTLE_TIME, SETTLE_TIME_AT_STOP, Values};
use purser_wire::payload::{Failure, Kind, json};

use crate::agenda::{Place, Then};
use crate::daemon::RunId;
use crate::world::{Config, Role, SECOND, World};

/// Feeds and last checkpoints take their turns in order, so they can share one id.
const TURN: WorkId = WorkId(0);

/// The provider's step when a feed or a last checkpoint is answered.
pub type Reply = fn(&mut World, RunId, Values);

pub struct Proxy {
    pub machine: Machine<WorkId>,
    pub traffic: Traffic,
    turns: VecDeque<(Values, Reply)>,
    open_items: BTreeSet<WorkId>,
    /// What a stock program's files held when they were last written or read.
    files: Values,
    unconfirmed_checkpoints: usize,
}

impl Proxy {
    pub fn new(config: &Config, role: Role) -> Self {
        let entry = config.entry(role);
        let takes = Takes::of(&entry.declaration(), entry.is_stock);
        Self {
            machine: Machine::new(Work::of(role.kind(), entry.is_stock), takes),
            traffic: Traffic::default(),
            turns: VecDeque::new(),
            open_items: BTreeSet::new(),
            files: Values::new(),
            unconfirmed_checkpoints: 0,
        }
    }
}

/// From the provider.
impl World {
    pub fn open_feed(&mut self, run: RunId, values: Values, reply: Reply) {
        self.proxies[run].turns.push_back((values, reply));
        self.proxy(run, |proxy| proxy.feed_arrived(TURN));
    }

    pub fn open_last_checkpoint(&mut self, run: RunId, reply: Reply) {
        self.proxies[run].turns.push_back((Values::new(), reply));
        self.proxy(run, |proxy| proxy.checkpoint_arrived(TURN));
    }

    pub fn open_item(&mut self, run: RunId, item: WorkId) {
        self.proxies[run].open_items.insert(item);
        self.proxy(run, |proxy| proxy.arrived(item));
    }

    /// A program cannot be made to drop a message that it has been given.
    pub fn cancel_item(&mut self, run: RunId, item: WorkId) {
        if self.proxies[run].machine.withdraw(item) || self.runs[run].role.kind() == Kind::Tool {
            self.answer(run, item, Bytes::new());
        }
    }

    pub fn confirm_checkpoint(&mut self, run: RunId) {
        let unconfirmed = &mut self.proxies[run].unconfirmed_checkpoints;
        *unconfirmed = unconfirmed.saturating_sub(1);
    }

    pub fn sleep(&mut self, run: RunId) {
        if !self.proxies[run].machine.begin_sleep() {
            return self.relay(run, Event::Slept(false));
        }
        self.terminate(run, move |w| {
            w.programs[run].values.clear();
            w.relay(run, Event::Slept(true));
            w.proxy(run, Machine::slept);
        });
    }
}

/// The machine's actions.
impl World {
    pub fn proxy(&mut self, run: RunId, event: impl FnOnce(&mut Machine<WorkId>)) {
        event(&mut self.proxies[run].machine);
        self.advance_proxy(run);
    }

    fn advance_proxy(&mut self, run: RunId) {
        while let Some(action) = self.proxies[run].machine.poll() {
            self.log(Place::Proxy(run), &action);
            match action {
                Action::Active => self.announce(run, BeginResponse::Active),
                Action::Inactive => self.announce(run, BeginResponse::Inactive("{}".into())),
                Action::Settle => {
                    self.settle(run, (self.now, SETTLE_TIME), |w, run, is_settled| {
                        if w.proxies[run].machine.settled() {
                            w.close_gate(run, is_settled);
                        }
                        w.advance_proxy(run);
                    })
                }
                Action::Resume => self.resume(run),
                Action::Collect => self.send(Place::Proxy(run), move |w| w.collect(run)),
                Action::Feed(_) => self.send(Place::Proxy(run), move |w| w.feed(run)),
                Action::Checkpoint(_) => self.last_checkpoint(run),
                Action::Deliver(item) => self.serve(run, item),
                Action::Run(items) => self.start_loop(run, items),
                Action::Offer(item) => self.offer(run, item),
                Action::Reject(item) => {
                    let error = McpError::new(McpError::UNDELIVERED, "the program has ended");
                    self.answer(run, item, encode_answer(&Err(error)));
                }
                Action::Finish => {
                    self.checkpoint(run);
                    self.kill_container(run);
                }
            }
        }
    }

    pub fn announce(&mut self, run: RunId, response: BeginResponse) {
        self.check_announcement(run, &response);
        self.send(Place::Provider(run), move |w| w.provider(run, Input::Proxy(response)));
    }

    /// Sends a frame that the provider passes on unread.
    fn relay(&mut self, run: RunId, event: Event) {
        self.send(Place::Provider(run), move |w| w.send_to_daemon(run, event));
    }

    pub fn answer(&mut self, run: RunId, item: WorkId, answer: Bytes) {
        self.forget(run, item);
        if self.proxies[run].open_items.remove(&item) {
            self.checkpoint(run);
            self.note_answer(run, item);
            self.relay(run, Event::Answered(item, answer));
            self.proxy(run, |proxy| proxy.answered(item));
        }
    }

    fn feed(&mut self, run: RunId) {
        let (values, reply) = self.proxies[run].turns.pop_front().unwrap();
        self.give_values(run, values);
        self.check_feed(run);
        self.proxies[run].files = self.rotating_values(run);
        self.resume(run);
        self.send(Place::Provider(run), move |w| reply(w, run, Values::new()));
        self.proxy(run, |proxy| proxy.fed(true));
    }

    fn resume(&mut self, run: RunId) {
        self.agenda.cancel(|place| place == Place::Settling(run));
        self.proxies[run].traffic.open_gate();
        self.programs[run].is_frozen = false;
    }

    /// Asks `Traffic` until it has a verdict, and then freezes a stock program.
    fn settle(&mut self, run: RunId, wait: (Instant, Duration), then: fn(&mut World, RunId, bool)) {
        let pause = (self.now - wait.0).clamp(SECOND / 200, SECOND / 4);
        self.within(Place::Settling(run), pause, move |w| {
            let verdict = match w.programs[run].is_running() {
                true => w.proxies[run].traffic.judge(wait, w.now, || false),
                false => Verdict::Settled,
            };
            if verdict == Verdict::Wait {
                return w.settle(run, wait, then);
            }
            w.programs[run].is_frozen = w.entry(run).is_stock;
            then(w, run, verdict == Verdict::Settled);
        });
    }

    fn close_gate(&mut self, run: RunId, is_settled: bool) {
        self.checkpoint(run);
        if self.proxies[run].traffic.may_lose_token(is_settled, self.programs[run].is_dead) {
            self.relay(run, Event::Unsettled);
        }
        self.proxies[run].traffic.close_gate();
    }

    /// A stock program's files outlast it. A native program must answer.
    fn read_values(&mut self, run: RunId) -> Option<Values> {
        let is_stock = self.entry(run).is_stock;
        let is_readable = is_stock || !(self.programs[run].is_dead || self.fails(64));
        is_readable.then(|| self.rotating_values(run))
    }

    /// By its contract, a native program finishes a refresh before it answers a collect.
    fn collect(&mut self, run: RunId) {
        let is_ready =
            move |w: &Self| w.programs[run].is_frozen || !w.programs[run].is_refreshing();
        self.when(Place::Proxy(run), is_ready, move |w| {
            let values = w.read_values(run);
            let failure = json(&Failure::new(CollectFailure::NoAnswer.name(), "no answer"));
            let inactive = values.as_ref().map(|values| BeginResponse::Inactive(json(values)));
            w.announce(run, inactive.unwrap_or(BeginResponse::Error(failure)));
            w.proxy(run, |proxy| proxy.collected(values.is_some()));
        });
    }

    fn last_checkpoint(&mut self, run: RunId) {
        if !self.proxies[run].machine.holds_rotating_values() {
            return self.end_program(run, Values::new());
        }
        self.settle(run, (self.now, SETTLE_TIME_AT_STOP), |w, run, is_settled| {
            w.close_gate(run, is_settled);
            let values = w.read_values(run).unwrap_or_default();
            w.end_program(run, values);
        });
    }

    fn end_program(&mut self, run: RunId, values: Values) {
        self.terminate(run, move |w| {
            let (_, reply) = w.proxies[run].turns.pop_front().unwrap();
            w.checkpoint(run);
            let values = values.into_iter().chain(w.read_files(run)).collect();
            w.send(Place::Provider(run), move |w| reply(w, run, values));
            w.proxy(run, Machine::checkpointed);
        });
    }

    fn read_files(&self, run: RunId) -> Values {
        let is_stock = self.entry(run).is_stock;
        let is_read = is_stock && self.proxies[run].machine.holds_rotating_values();
        if is_read { self.rotating_values(run) } else { Values::new() }
    }

    /// Reports what a stock program has saved.
    pub fn checkpoint(&mut self, run: RunId) {
        let (files, proxy) = (self.read_files(run), &mut self.proxies[run]);
        if !files.is_empty() && files != proxy.files {
            proxy.traffic.handle_saved(files.len());
            proxy.unconfirmed_checkpoints += 1;
            let report = Event::Checkpoint(json(&files));
            proxy.files = files;
            self.relay(run, report);
        }
    }
}

/// The program's traffic.
impl World {
    /// Carries a request over TLS, once all that the program has saved is stored. `then` is told
    /// whether the request was let through.
    pub fn request(&mut self, run: RunId, id: ConnectionId, is_new: bool, then: impl Then<bool>) {
        const REQUEST: Piece = Piece::Data(500);
        self.checkpoint(run);
        let traffic = &mut self.proxies[run].traffic;
        if !if is_new { traffic.handle_opened(id) } else { traffic.handle_sent(id, REQUEST) } {
            return then(self, false);
        }
        let is_stored = move |w: &Self| w.proxies[run].unconfirmed_checkpoints == 0;
        self.when(Place::Program(run), is_stored, move |w| {
            let traffic = &mut w.proxies[run].traffic;
            let mut is_sent = !traffic.is_cut_off(id);
            if is_new {
                // The dial's success, the handshake, and the tickets that follow it.
                traffic.handle_received(id, Piece::Data(0), w.now);
                for (sent, received) in
                    [(Piece::Handshake, Piece::Handshake), (REQUEST, Piece::Data(300))]
                {
                    is_sent &= traffic.handle_sent(id, sent);
                    traffic.handle_received(id, received, w.now);
                }
            }
            then(w, is_sent);
        });
    }

    pub fn respond(&mut self, run: RunId, id: ConnectionId, has_reply: bool, closes: bool) {
        let traffic = &mut self.proxies[run].traffic;
        if has_reply {
            traffic.handle_received(id, Piece::Data(900), self.now);
        }
        if closes {
            traffic.handle_closed(id, self.now);
        }
    }
}
