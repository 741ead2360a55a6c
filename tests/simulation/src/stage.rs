//! What the parties share: the dice, the clock, the links between them and the events to come.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use fastrand::Rng;

use crate::cast::Cast;
use crate::disk::Disk;
use crate::frames::{Down, RunId, Up};
use crate::history::Stir;
use crate::judge::Judge;
use crate::plants::Plant;
use crate::{container, daemon, provider};

#[derive(Debug)]
pub(crate) enum Event {
    FromDaemon(RunId, Down),
    ToProxy(RunId, Down),
    FromProxy(RunId, Up),
    ToDaemon(RunId, Up),
    /// It dies with the daemon.
    Daemon(daemon::Event),
    Provider(RunId, provider::Event),
    Container(RunId, container::Event),
    Stir(Stir),
}

/// Events in one lane keep their order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Lane {
    FromDaemon(RunId),
    ToProxy(RunId),
    FromProxy(RunId),
    ToDaemon(RunId),
    ToVault,
    OtherMailboxes,
}

pub(crate) struct Stage {
    pub(crate) rng: Rng,
    pub(crate) cast: Cast,
    pub(crate) judge: Judge,
    pub(crate) disk: Disk,
    /// Things still go wrong. Afterwards, all that is owed must be delivered.
    pub(crate) is_stormy: bool,
    /// The runs whose link between daemon and provider carries nothing more.
    pub(crate) cut: BTreeSet<RunId>,
    pub(crate) elapsed: Duration,
    plant: Option<Plant>,
    epoch: Instant,
    agenda: BTreeMap<(Duration, usize), Event>,
    lanes: BTreeMap<Lane, Duration>,
    ids: usize,
}

impl Stage {
    pub(crate) fn new(seed: u64, plant: Option<Plant>) -> Self {
        let mut rng = Rng::with_seed(seed);
        let (cast, mut judge) = (Cast::draw(&mut rng), Judge::default());
        Self {
            disk: Disk::stocked(&cast, &mut judge),
            rng,
            cast,
            judge,
            is_stormy: true,
            cut: BTreeSet::new(),
            elapsed: Duration::ZERO,
            plant,
            // The machines take an `Instant`, and use only differences.
            epoch: Instant::now(),
            agenda: BTreeMap::new(),
            lanes: BTreeMap::new(),
            ids: 0,
        }
    }

    pub(crate) fn now(&self) -> Instant {
        self.epoch + self.elapsed
    }

    /// Greater than every one before.
    pub(crate) fn next_id(&mut self) -> usize {
        self.ids += 1;
        self.ids
    }

    pub(crate) fn has(&self, plant: Plant) -> bool {
        self.plant == Some(plant)
    }

    pub(crate) fn one_in(&mut self, odds: u32) -> bool {
        self.rng.u32(..odds) == 0
    }

    /// Bad luck, which strikes only in the storm.
    pub(crate) fn mishap(&mut self, odds: u32) -> bool {
        self.is_stormy && self.one_in(odds)
    }

    pub(crate) fn up_to(&mut self, longest: Duration) -> Duration {
        longest.mul_f64(self.rng.f64())
    }

    /// How long one step takes: mostly no time, and now and then longer than a party will wait.
    pub(crate) fn lag(&mut self) -> Duration {
        let longest = match self.rng.u8(..64) {
            0 if self.is_stormy => 3_000_000,
            0..8 => 200_000,
            _ => 3_000,
        };
        Duration::from_micros(self.rng.u64(..longest))
    }

    pub(crate) fn after(&mut self, delay: Duration, event: Event) {
        let order = self.next_id();
        self.agenda.insert((self.elapsed + delay, order), event);
    }

    pub(crate) fn soon(&mut self, event: Event) {
        let lag = self.lag();
        self.after(lag, event);
    }

    pub(crate) fn within(&mut self, longest: Duration, event: Event) {
        let delay = self.up_to(longest);
        self.after(delay, event);
    }

    /// Sends a frame, or a message between the daemon's actors, behind those sent before it.
    pub(crate) fn send(&mut self, event: Event) {
        let lag = self.lag();
        let (lane, lag) = match &event {
            Event::FromDaemon(run, _) => (Lane::FromDaemon(*run), lag),
            Event::ToProxy(run, _) => (Lane::ToProxy(*run), lag),
            Event::FromProxy(run, _) => (Lane::FromProxy(*run), lag),
            Event::ToDaemon(run, _) => (Lane::ToDaemon(*run), lag),
            Event::Daemon(daemon::Event::Vault(_)) => (Lane::ToVault, lag / 100),
            _ => (Lane::OtherMailboxes, lag / 100),
        };
        let last = self.lanes.entry(lane).or_default();
        *last = (self.elapsed + lag).max(*last);
        let delay = *last - self.elapsed;
        self.after(delay, event);
    }

    /// Makes `event` happen at `deadline`, unless `timer` shows that it is set to already.
    pub(crate) fn wake(
        &mut self,
        timer: &mut Option<Instant>,
        deadline: Option<Instant>,
        event: daemon::Event,
    ) {
        if std::mem::replace(timer, deadline) != deadline
            && let Some(deadline) = deadline
        {
            self.after(deadline.saturating_duration_since(self.now()), Event::Daemon(event));
        }
    }

    pub(crate) fn forget_the_daemons_events(&mut self) {
        self.agenda.retain(|_, event| !matches!(event, Event::Daemon(_)));
    }

    /// Moves the clock on to the next event that is not lost with its link.
    pub(crate) fn next_event(&mut self) -> Option<Event> {
        loop {
            let ((at, _), event) = self.agenda.pop_first()?;
            self.elapsed = at;
            match event {
                Event::FromDaemon(_, Down::Closed) | Event::ToDaemon(_, Up::Closed) => {}
                Event::FromDaemon(run, _) | Event::ToDaemon(run, _) if self.cut.contains(&run) => {
                    continue;
                }
                _ => {}
            }
            return Some(event);
        }
    }
}
