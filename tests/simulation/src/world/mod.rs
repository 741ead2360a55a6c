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

pub(crate) use self::config::{Config, Role};
pub(crate) use self::disk::Disk;
pub(crate) use self::issuer::{Issuer, Token};
pub(crate) use self::program::Program;
use crate::agenda::{Agenda, Place};
use crate::daemon::{Call, CallId, Daemon, Run};
use crate::invariants::Observed;
use crate::provider::Container;
use crate::proxy::Proxy;

pub(crate) const SECOND: Duration = Duration::from_secs(1);

/// Far more than the longest back-off, grace and idle time together.
const TIME_TO_REST: Duration = Duration::from_secs(600);

pub(crate) struct World {
    pub(crate) rng: Rng,
    pub(crate) now: Instant,
    pub(crate) agenda: Agenda,
    pub(crate) config: Config,
    pub(crate) stage: Stage,
    pub(crate) disk: Disk,
    pub(crate) issuer: Issuer,
    pub(crate) daemon: Daemon,
    pub(crate) calls: Vec<Call>,
    // Each of these has one entry for every run, also after its end.
    pub(crate) runs: Vec<Run>,
    pub(crate) containers: Vec<Container>,
    pub(crate) proxies: Vec<Proxy>,
    pub(crate) programs: Vec<Program>,
    pub(crate) observed: Observed,
    pub(crate) provider_back_at: Instant,
    faults_left: u8,
    /// The call that competes with a crowd.
    late_call: Option<CallId>,
    began: Instant,
    watcher: Option<Box<dyn Fn(String)>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stage {
    /// Clients and the operator act at random, and faults happen.
    Busy,
    /// Nothing more goes wrong, and no call has a timeout that could hide a hang.
    Recovery,
    /// All has come to rest once, so a call must succeed.
    LastCalls,
}

impl World {
    pub(crate) fn new(seed: u64) -> Self {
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

    pub(crate) fn watched_by(self, watcher: impl Fn(String) + 'static) -> Self {
        Self { watcher: Some(Box::new(watcher)), ..self }
    }

    /// Panics if an invariant is broken.
    pub(crate) fn play(mut self) {
        self.start_daemon();
        let length = SECOND * self.pick(&[2, 6, 20, 40]);
        for _ in 0..self.rng.u8(2..20) {
            self.within(Place::Operator, length, |w| {
                w.when(Place::Operator, |w| w.daemon.is_up, Self::act_at_random);
            });
        }
        self.run_until(self.now + length);

        (self.stage, self.disk.full_until) = (Stage::Recovery, self.now);
        self.after(Place::Operator, 5 * SECOND, Self::refill_vault);
        if self.one_in(8) {
            self.after(Place::Operator, 6 * SECOND, Self::crowd_a_tool);
        }
        self.come_to_rest();

        self.stage = Stage::LastCalls;
        for last_call in [Self::call_any_tool, Self::message_any_agent] {
            let call = last_call(&mut self);
            self.come_to_rest();
            call.into_iter().for_each(|call| self.check_last_call(call));
        }
    }

    fn come_to_rest(&mut self) {
        let is_at_rest = self.run_until(self.now + TIME_TO_REST);
        self.check_rest(is_at_rest);
    }

    pub(crate) fn log(&self, place: Place, what: impl fmt::Debug) {
        if let Some(watcher) = &self.watcher {
            watcher(format!("{:10.6} {place:?}: {what:?}", (self.now - self.began).as_secs_f64()));
        }
    }

    pub(crate) fn one_in(&mut self, odds: u32) -> bool {
        self.rng.u32(..odds) == 0
    }

    /// Whether something fails now.
    pub(crate) fn fails(&mut self, odds: u32) -> bool {
        self.config.has_faults && self.stage == Stage::Busy && self.one_in(odds)
    }

    pub(crate) fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())]
    }

    pub(crate) fn up_to(&mut self, longest: Duration) -> Duration {
        longest.mul_f64(self.rng.f64())
    }

    /// How long a message or a small job takes.
    pub(crate) fn lag(&mut self) -> Duration {
        let usual = if self.one_in(8) { 200 } else { 3 };
        let longest = if self.fails(64) { 3000 } else { usual };
        self.up_to(Duration::from_millis(longest))
    }
}
