//! Everything around the machines, and the course of one history.

mod config;
mod disk;
mod faults;
mod issuer;
mod operator;
mod program;

use std::fmt;
use std::time::{Duration, Instant};

use fastrand::Rng;

pub use self::config::{Config, Entry, Role};
pub use self::disk::Disk;
pub use self::issuer::{Issuer, Token};
pub use self::program::Program;
use crate::agenda::{Agenda, Place};
use crate::daemon::{Call, CallId, Daemon, Run, RunId};
use crate::invariants::Observed;
use crate::provider::Container;
use crate::proxy::Proxy;

pub const SECOND: Duration = Duration::from_secs(1);

/// Far more than the longest back-off, grace and idle time together.
const TIME_TO_REST: Duration = Duration::from_secs(600);

pub struct World {
    pub rng: Rng,
    pub now: Instant,
    pub agenda: Agenda,
    pub config: Config,
    pub stage: Stage,
    pub disk: Disk,
    pub issuer: Issuer,
    pub daemon: Daemon,
    pub calls: Vec<Call>,
    // Each of these has one entry for every run, also after its end.
    pub runs: Vec<Run>,
    pub containers: Vec<Container>,
    pub proxies: Vec<Proxy>,
    pub programs: Vec<Program>,
    pub observed: Observed,
    pub provider_back_at: Instant,
    faults_left: u8,
    /// The call that competes with a crowd.
    late_call: Option<CallId>,
    began: Instant,
    watcher: Option<Box<dyn Fn(String)>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    /// Clients and the operator act at random, and faults happen.
    Busy,
    /// Nothing more goes wrong, and no call has a timeout that could hide a hang.
    Recovery,
    /// All has come to rest once, so a call must succeed.
    LastCalls,
    /// The daemon stops everything, with work in flight.
    Shutdown,
}

impl World {
    pub fn new(seed: u64) -> Self {
        // The machines use only differences between instants, so any start will do.
        let (mut rng, mut issuer, now) = (Rng::with_seed(seed), Issuer::default(), Instant::now());
        let config = Config::draw(&mut rng);
        let disk = Disk::stocked(&config, &mut issuer, now);
        Self {
            faults_left: if config.has_faults { rng.u8(1..5) } else { 0 },
            daemon: Daemon::new(&config, &disk, now),
            rng,
            now,
            agenda: Agenda::default(),
            config,
            stage: Stage::Busy,
            disk,
            issuer,
            calls: Vec::new(),
            runs: Vec::new(),
            containers: Vec::new(),
            proxies: Vec::new(),
            programs: Vec::new(),
            observed: Observed::default(),
            provider_back_at: now,
            late_call: None,
            began: now,
            watcher: None,
        }
    }

    pub fn watched_by(self, watcher: impl Fn(String) + 'static) -> Self {
        Self { watcher: Some(Box::new(watcher)), ..self }
    }

    /// Panics if an invariant is broken.
    pub fn play(mut self) {
        self.start_daemon();
        let length = SECOND * self.pick(&[2, 6, 20, 40]);
        for _ in 0..self.rng.u8(2..20) {
            self.within(Place::Operator, length, |w| {
                w.when(Place::Operator, |w| w.daemon.is_up, Self::act_at_random);
            });
        }
        self.run_until(self.now + length);

        self.stage = Stage::Recovery;
        let recovered = self.disk.full_until.saturating_duration_since(self.now) + 5 * SECOND;
        self.after(Place::Operator, recovered, Self::refill_vault);
        if self.one_in(8) {
            self.after(Place::Operator, recovered + SECOND, Self::crowd_a_tool);
        }
        self.come_to_rest();

        self.stage = Stage::LastCalls;
        for last_call in [Self::call_any_tool, Self::message_any_agent] {
            let call = last_call(&mut self);
            self.come_to_rest();
            call.into_iter().for_each(|call| self.check_last_call(call));
        }

        self.stage = Stage::Shutdown;
        _ = (self.call_any_tool(), self.message_any_agent());
        self.within(Place::Operator, 2 * SECOND, Self::shut_down);
        self.come_to_rest();
    }

    fn come_to_rest(&mut self) {
        let is_at_rest = self.run_until(self.now + TIME_TO_REST);
        self.check_rest(is_at_rest);
    }

    pub fn log(&self, place: Place, what: impl fmt::Debug) {
        if let Some(watcher) = &self.watcher {
            watcher(format!("{:10.6} {place:?}: {what:?}", (self.now - self.began).as_secs_f64()));
        }
    }

    pub fn entry(&self, run: RunId) -> &Entry {
        self.config.entry(self.runs[run].role)
    }

    pub fn one_in(&mut self, odds: u32) -> bool {
        self.rng.u32(..odds) == 0
    }

    /// Whether something fails now.
    pub fn fails(&mut self, odds: u32) -> bool {
        self.config.has_faults && self.stage == Stage::Busy && self.one_in(odds)
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())]
    }

    pub fn up_to(&mut self, longest: Duration) -> Duration {
        longest.mul_f64(self.rng.f64())
    }

    /// How long a message or a small work item takes.
    pub fn lag(&mut self) -> Duration {
        let usual = if self.one_in(8) { 200 } else { 3 };
        let longest = if self.fails(64) { 3000 } else { usual };
        self.up_to(Duration::from_millis(longest))
    }
}
