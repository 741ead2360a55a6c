//! The virtual clock, and the steps that are still to come.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use crate::daemon::{CallId, RunId, ToolId};
use crate::world::{Role, World};

/// Where a step happens. The steps of a place are dropped when it dies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Place {
    Operator,
    /// The daemon's link to the provider for one run.
    Downlink(RunId),
    /// That link's other direction.
    Uplink(RunId),
    Provider(RunId),
    Proxy(RunId),
    /// The proxy's wait for a program to settle.
    Settling(RunId),
    Program(RunId),
    // The rest are in the daemon.
    Disk,
    Vault,
    Supervisor,
    Agent(usize),
    Tool(ToolId),
    Launch(Role),
    Run(RunId),
    Call(CallId),
}

/// Something that happens at one instant.
pub trait Step: FnOnce(&mut World) + 'static {}
impl<F: FnOnce(&mut World) + 'static> Step for F {}

/// A step that needs the result of an earlier one.
pub trait Then<T>: FnOnce(&mut World, T) + 'static {}
impl<T, F: FnOnce(&mut World, T) + 'static> Then<T> for F {}

/// When a step is due, and a serial number that orders the steps of one instant.
type Due = (Instant, u64);
type Condition = Box<dyn Fn(&World) -> bool>;

#[derive(Default)]
pub struct Agenda {
    timed: BTreeMap<Due, (Place, Box<dyn Step>)>,
    waiting: Vec<(Place, Condition, Box<dyn Step>)>,
    serial: u64,
    /// When the latest message to each place arrives.
    arrivals: BTreeMap<Place, Instant>,
    deadlines: BTreeMap<Place, Due>,
    dead: BTreeSet<Place>,
}

impl Agenda {
    fn add(&mut self, place: Place, at: Instant, step: impl Step) -> Due {
        self.serial += 1;
        if !self.dead.contains(&place) {
            self.timed.insert((at, self.serial), (place, Box::new(step)));
        }
        (at, self.serial)
    }

    /// Replaces the deadline of the machine at `place`.
    pub fn set_deadline(&mut self, place: Place, at: Option<Instant>, step: impl Step) {
        self.deadlines.remove(&place).map(|due| self.timed.remove(&due));
        if let Some(at) = at {
            let due = self.add(place, at, step);
            self.deadlines.insert(place, due);
        }
    }

    pub fn cancel(&mut self, chooses: impl Fn(Place) -> bool) {
        self.timed.retain(|_, (place, _)| !chooses(*place));
        self.waiting.retain(|(place, ..)| !chooses(*place));
    }

    /// Drops the steps of these places, now and from now on. `false` if they were dead already.
    pub fn kill(&mut self, places: &[Place]) -> bool {
        let was_alive = places.iter().any(|place| !self.dead.contains(place));
        self.dead.extend(places);
        self.cancel(|place| places.contains(&place));
        was_alive
    }
}

impl World {
    pub fn after(&mut self, place: Place, delay: Duration, step: impl Step) {
        self.agenda.add(place, self.now + delay, step);
    }

    pub fn within(&mut self, place: Place, longest: Duration, step: impl Step) {
        let delay = self.up_to(longest);
        self.after(place, delay, step);
    }

    /// Takes the step after a lag, and after those that were sent to that place before it.
    pub fn send(&mut self, place: Place, step: impl Step) {
        let is_mailbox = place > Place::Disk;
        let at = self.now + if is_mailbox { self.lag() / 100 } else { self.lag() };
        let arrival = self.agenda.arrivals.entry(place).or_insert(at);
        *arrival = at.max(*arrival);
        let arrival = *arrival;
        self.agenda.add(place, arrival, step);
    }

    /// Takes the step as soon as the condition holds, and never inside the present step.
    pub fn when(
        &mut self,
        place: Place,
        condition: impl Fn(&World) -> bool + 'static,
        step: impl Step,
    ) {
        if !self.agenda.dead.contains(&place) {
            self.agenda.waiting.push((place, Box::new(condition), Box::new(step)));
        }
    }

    /// The same, for a condition that yields what the step needs.
    pub fn when_some<T>(
        &mut self,
        place: Place,
        find: impl Fn(&World) -> Option<T> + Clone + 'static,
        step: impl Then<T>,
    ) {
        let (again, is_found) = (find.clone(), move |w: &World| find(w).is_some());
        self.when(place, is_found, move |w| {
            let found = again(w).unwrap();
            step(w, found);
        });
    }

    /// Takes every step that is due by `end`. Returns whether none is left for later.
    pub fn run_until(&mut self, end: Instant) -> bool {
        loop {
            if let Some(index) = self.agenda.waiting.iter().position(|(_, holds, _)| holds(self)) {
                self.agenda.waiting.remove(index).2(self);
            } else if let Some(next) =
                self.agenda.timed.first_entry().filter(|it| it.key().0 <= end)
            {
                self.now = self.now.max(next.key().0);
                next.remove().1(self);
                self.maybe_fault();
            } else {
                return self.agenda.timed.is_empty();
            }
        }
    }
}
