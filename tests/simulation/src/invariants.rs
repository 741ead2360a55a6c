//! What must hold in every history. The checks see frames, programs, the issuer and the disk, and
//! of the machines only what `purser ps` and `purser vault ls` show.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use purser_daemon::rules::run::{Action, Event, WorkId};
use purser_daemon::rules::tool::Route;
use purser_daemon::rules::{End, State, StopReason, agent};
use purser_wire::payload::begin::BeginResponse;
use purser_wire::payload::secret::{Values, decode_values};
use purser_wire::payload::{Kind, outcome};

use crate::agenda::Place;
use crate::daemon::{Agent, Call, CallId, LISTING, RunId, Tool};
use crate::world::{Role, SECOND, Stage, Token, World};

macro_rules! require {
    ($holds:expr, $($evidence:tt)+) => {
        assert!($holds, "invariant: {}", format_args!($($evidence)+))
    };
}

#[derive(Default)]
pub struct Observed {
    /// The runs whose link is lost.
    pub cut_off: BTreeSet<RunId>,
    /// The runs between a feed and the next Inactive.
    pub fed: BTreeSet<RunId>,
    /// The tokens that have reached this daemon, and may not be on disk yet.
    pub unstored: Vec<Token>,
    /// When each run's program last finished a call or a loop.
    pub last_work: BTreeMap<RunId, Instant>,
    /// When a client last subscribed to each run, for 3 s.
    pub subscribed: BTreeMap<RunId, Instant>,
    /// How many runs had been launched when the provider was last told to shut down.
    pub runs_at_last_shutdown: usize,
    /// The proxies and the runs that are between an Active and an Inactive.
    active: BTreeSet<Place>,
    /// The logins that the vault has handed out spent, with a flag.
    flagged: BTreeSet<usize>,
    has_run: BTreeSet<WorkId>,
    /// The calls that each run has sent to its container, and not finished.
    in_flight: BTreeSet<(RunId, WorkId)>,
    overlapping: BTreeSet<WorkId>,
}

/// Logins.
impl World {
    pub fn check_feed(&mut self, run: RunId) {
        let logins = |run| tokens(&self.rotating_values(run)).map(|it| it.login).collect();
        let own: BTreeSet<_> = logins(run);
        for &other in self.observed.fed.iter().filter(|other| **other != run) {
            require!(own.is_disjoint(&logins(other)), "runs {run} and {other} hold one login");
        }
        self.observed.fed.insert(run);
    }

    pub fn check_grant(&mut self, values: &Values) {
        tokens(values).for_each(|token| self.check_token(token));
    }

    /// The vault hands this token out, or would.
    fn check_token(&mut self, token: Token) {
        if !self.issuer.is_spent(token) {
            return;
        }
        require!(self.config.has_faults, "{token:?} is spent, though nothing went wrong");
        let is_later = |it: &&Token| it.login == token.login && it.generation > token.generation;
        let later = self.observed.unstored.iter().find(is_later);
        require!(later.is_none(), "the vault has {token:?}, though {later:?} came back");

        let listing = self.daemon.vault.ledger.list();
        let flags = listing.iter().flat_map(|it| it.slots.iter().map(move |slot| (&it.key, slot)));
        let mut flags = flags.filter(|(_, slot)| slot.unheard.is_some());
        let is_flagged =
            flags.any(|(key, it)| self.disk.current().any(|value| value == (key, it.slot, token)));
        let is_replaced = self.disk.current().all(|(.., value)| value != token);
        require!(is_flagged || is_replaced, "{token:?} is spent, and is not flagged");
        self.observed.flagged.insert(token.login);
    }

    /// The daemon has just started, or is at rest.
    pub fn check_vault(&mut self) {
        let listing = self.daemon.vault.ledger.list();
        require!(
            listing.iter().all(|key| key.waiting.is_empty()),
            "claims still wait: {listing:?}"
        );
        let listed = listing.iter().flat_map(|it| it.slots.iter().map(|at| (&it.key, at.slot)));
        require!(
            listed.eq(self.disk.current().map(|it| (it.0, it.1))),
            "the disk has other values"
        );
        let is_held = listing.iter().flat_map(|key| &key.slots).any(|it| it.holder.is_some());
        let may_be_out = is_held || !self.daemon.is_up;
        require!(may_be_out || !self.disk.has_value_out(), "a value stays marked as out");
        let unstored = self.observed.unstored.iter().find(|token| !self.disk.has(**token));
        require!(unstored.is_none(), "{unstored:?} came back, and is not on disk");
        require!(!self.disk.has_repeats(), "a token is stored twice, and pushes an older one out");
        let current: Vec<_> = self.disk.current().map(|(.., token)| token).collect();
        current.into_iter().for_each(|token| self.check_token(token));
    }

    /// The proxy has let a request of the program through, or refused it.
    pub fn check_request(&self, run: RunId, is_sent: bool) {
        require!(is_sent || self.stage != Stage::LastCalls, "run {run} is cut off in its work");
    }

    /// The token reaches the issuer.
    pub fn check_refresh(&self, run: RunId, token: Token) {
        let is_flagged = self.observed.flagged.contains(&token.login);
        require!(is_flagged || !self.issuer.is_spent(token), "{token:?} is reused, with no flag");
        require!(self.observed.fed.contains(&run), "run {run} spends {token:?} out of its turn");
        let is_stock = self.entry(run).is_stock;
        require!(!is_stock || self.disk.has(token), "{token:?} is spent before it is on disk");
    }
}

/// Frames.
impl World {
    pub fn check_announcement(&mut self, run: RunId, response: &BeginResponse) {
        match response {
            BeginResponse::Active => self.check_activity(Place::Proxy(run), true),
            BeginResponse::Inactive(_) => {
                self.check_activity(Place::Proxy(run), false);
                self.observed.fed.remove(&run);
            }
            _ => {}
        }
    }

    /// The frame reaches the daemon.
    pub fn check_frame(&mut self, run: RunId, frame: &Event) {
        let is_answer = matches!(frame, Event::Answered(_, it) if outcome::decode(it).is_ok());
        require!(!(is_answer && self.runs[run].is_asleep), "run {run} works, and shows as asleep");
        if let Event::Active | Event::Inactive(_) = frame {
            self.check_activity(Place::Run(run), matches!(frame, Event::Active));
        }
        if let Event::Inactive(it) | Event::Checkpoint(it) | Event::LastCheckpoint(Some(it)) = frame
        {
            self.observed.unstored.extend(tokens(&decode_values(it).unwrap()));
        }
    }

    fn check_activity(&mut self, place: Place, is_active: bool) {
        let active = &mut self.observed.active;
        let is_change = if is_active { active.insert(place) } else { active.remove(&place) };
        require!(is_change, "Active and Inactive do not alternate at {place:?}");
    }
}

/// Calls.
impl World {
    pub fn check_delivery(&mut self, run: RunId, item: WorkId) {
        require!(item >= LISTING || self.observed.has_run.insert(item), "{item:?} runs twice");
        let secrets = &self.entry(run).secrets;
        let is_fed = secrets.is_empty() || self.observed.fed.contains(&run);
        require!(is_fed, "run {run} gets {item:?} before its secrets");
        for secret in secrets.iter().filter(|_| self.stage == Stage::LastCalls) {
            let token = Token::of(&self.programs[run].values[&secret.name]);
            let mut bound = self.disk.current().filter(|(key, ..)| **key == secret.key);
            require!(bound.any(|(.., it)| it.login == token.login), "run {run} has an old login");
        }
    }

    pub fn note_answer(&mut self, run: RunId, item: WorkId) {
        self.observed.last_work.extend((item < LISTING).then_some((run, self.now)));
    }

    pub fn check_run_action(&mut self, run: RunId, action: &Action) {
        let Observed { in_flight, overlapping, .. } = &mut self.observed;
        match *action {
            Action::Send(item) if item < LISTING => {
                let others = in_flight.iter().filter(|(other, _)| *other == run);
                overlapping.extend(others.flat_map(|(_, other)| [item, *other]));
                in_flight.insert((run, item));
            }
            Action::Finish(item, _) => drop(in_flight.remove(&(run, item))),
            Action::Sleep => self.check_unused(run),
            _ => {}
        }
    }

    pub fn check_answered(&self, call: CallId) {
        require!(self.calls[call].result.is_some(), "call {call} gets no answer");
    }

    pub fn check_last_call(&self, call: CallId) {
        require!(self.calls[call].result == Some(true), "call {call} fails for no reason");
    }

    /// The caller is shown the outcome.
    pub fn check_answer(&self, call: CallId) {
        let Call { run: Some(run), result: Some(true), .. } = self.calls[call] else { return };
        let role = self.runs[run].role;
        let is_native_tool = role.kind() == Kind::Tool && !self.config.entry(role).is_stock;
        if !(is_native_tool && self.observed.overlapping.contains(&WorkId(call as u64))) {
            let unstored = self.calls[call].rotated.iter().find(|it| !self.disk.has(**it));
            require!(unstored.is_none(), "call {call} is answered before {unstored:?} is on disk");
        }
    }
}

/// Containers.
impl World {
    pub fn check_start(&self, run: RunId) {
        let is_reachable = |run: &RunId| !self.observed.cut_off.contains(run);
        let role = self.runs[run].role;
        let mut others = self.live_containers().filter(is_reachable);
        let is_alone = !is_reachable(&run) || others.all(|other| self.runs[other].role != role);
        require!(is_alone, "run {run} is a second container of {role:?}");
    }

    /// A tool or an agent reports how its run has ended.
    pub fn check_end(&self, run: Option<RunId>, end: End) {
        let may_crash = self.config.has_faults || run < Some(self.observed.runs_at_last_shutdown);
        require!(end != End::Crashed || may_crash, "run {run:?} ends, though nothing went wrong");
    }

    pub fn check_tool(&self, Tool { life, run, .. }: &Tool) {
        let is_sent = life.route(&mut life.waiter()) == Route::Send;
        require!(!is_sent || run.is_some(), "a call would be sent to a run that is gone");
        require!(
            life.state(false) != State::Backoff || life.fault().is_some(),
            "a back-off has no cause"
        );
    }

    pub fn check_agent_action(&self, agent: usize, action: &agent::Action) {
        let Agent { run, last_use, .. } = self.daemon.agents[agent];
        match (action, run) {
            (agent::Action::Stop(StopReason::Idle, _), Some(run)) => self.check_unused(run),
            (agent::Action::Ended(_, why), None) if *why == StopReason::Idle.into() => {}
            (agent::Action::Ended(end, _), _) => return self.check_end(run, *end),
            _ => return,
        }
        let idle = self.config.agents[agent].entry.idle;
        require!(idle.is_some_and(|it| self.now >= last_use + it), "agent {agent} idles too early");
    }

    /// The run is put to sleep, or stopped as idle.
    fn check_unused(&self, run: RunId) {
        let idle = self.entry(run).idle;
        let unused = self.observed.last_work.get(&run).map(|last| self.now - *last);
        let is_due = idle.is_some_and(|idle| unused.is_none_or(|unused| unused >= idle));
        let has_work = self.observed.active.contains(&Place::Run(run));
        // The news of a subscription takes a moment to reach the run.
        let since = self.observed.subscribed.get(&run).map(|at| self.now - *at);
        let is_subscribed = since.is_some_and(|it| (SECOND / 10..3 * SECOND).contains(&it));
        require!(is_due && !has_work && !is_subscribed, "run {run} counts as unused too early");
    }

    pub fn check_rest(&mut self, is_at_rest: bool) {
        (0..self.calls.len()).for_each(|call| self.check_answered(call));
        require!(is_at_rest, "the machines never come to rest");
        self.check_vault();
        if self.stage == Stage::Shutdown {
            return require!(
                self.live_containers().count() == 0,
                "a container outlasts a shutdown"
            );
        }
        let mut expected: BTreeSet<_> = self.config.attachments().iter().map(|it| it.1).collect();
        for (agent, config) in self.config.agents.iter().enumerate() {
            let state = self.daemon.agents[agent].life.state();
            if state != State::Stopped {
                let may_run = state == State::Running && config.entry.idle.is_none();
                require!(may_run, "agent {agent} is still {state}");
                expected.extend(self.config.tools_of(agent));
                expected.extend((!config.is_outside).then_some(Role::Agent(agent)));
            }
        }
        // A tool that may sleep has no container until it is first needed.
        expected.retain(|role| {
            let life = self.find_tool(*role).map(|tool| &self.daemon.tools[tool].life);
            !life.is_some_and(|it| {
                it.state(false) == State::Sleeping && self.config.entry(*role).idle.is_some()
            })
        });
        let alive: BTreeSet<_> = self.live_containers().map(|run| self.runs[run].role).collect();
        require!(alive == expected, "{alive:?} have containers, and {expected:?} should");
        for run in self.live_containers().filter(|run| self.runs[*run].role.kind() == Kind::Tool) {
            let role = self.runs[run].role;
            let tool = self.find_tool(role).map(|tool| &self.daemon.tools[tool]);
            require!(tool.is_some_and(|it| it.life.is_running()), "{role:?} is not running");
            let sleeps = [self.runs[run].is_asleep, !self.programs[run].is_running()];
            require!(
                sleeps == [self.config.entry(role).idle.is_some(); 2],
                "{role:?} sleeps wrongly"
            );
        }
    }
}

fn tokens(values: &Values) -> impl Iterator<Item = Token> + use<> {
    values.values().map(Token::of).collect::<Vec<_>>().into_iter()
}
