use proptest::prelude::*;

use super::Action::*;
use super::*;

fn actions(machine: &mut Machine<u32>) -> Vec<Action<u32>> {
    std::iter::from_fn(|| machine.poll()).collect()
}

/// Reports an event to the machine, and checks the actions that it returns.
macro_rules! expect {
    ($machine:ident . $event:ident $arguments:tt => $actions:expr) => {
        $machine.$event $arguments;
        assert_eq!(actions(&mut $machine), $actions);
    };
}

fn fed(work: Work, takes: Takes) -> Machine<u32> {
    let mut machine = Machine::new(work, takes);
    expect!(machine.feed_arrived(0) => [Feed(0)]);
    expect!(machine.fed(true) => []);
    machine
}

#[test]
fn a_feed_and_a_call_during_a_collect_belong_to_the_next_activity() {
    let mut tool = fed(Work::Exchanges, Takes::Rotating);
    expect!(tool.arrived(1) => [Active, Deliver(1)]);
    expect!(tool.answered(1) => [Collect]);
    expect!(tool.feed_arrived(2) => []);
    expect!(tool.arrived(3) => []);
    expect!(tool.collected(true) => [Active, Feed(2)]);
    expect!(tool.fed(true) => [Deliver(3)]);
}

#[test]
fn a_call_that_arrives_while_a_stock_program_settles_joins_its_activity() {
    let mut tool = fed(Work::Exchanges, Takes::RotatingFiles);
    expect!(tool.arrived(1) => [Active, Deliver(1)]);
    expect!(tool.answered(1) => [Settle]);
    expect!(tool.arrived(2) => [Resume, Deliver(2)]);
    assert!(!tool.settled());
    expect!(tool.answered(2) => [Settle]);
    expect!(tool.settled() => [Collect]);
}

#[test]
fn a_last_checkpoint_takes_over_from_the_wait_to_settle_and_no_collect_follows() {
    let mut tool = fed(Work::Exchanges, Takes::RotatingFiles);
    expect!(tool.arrived(1) => [Active, Deliver(1)]);
    expect!(tool.answered(1) => [Settle]);
    expect!(tool.checkpoint_arrived(2) => [Resume, Checkpoint(2)]);
    expect!(tool.program_ended() => []);
    expect!(tool.checkpointed() => []);
    expect!(tool.checkpoint_arrived(3) => [Checkpoint(3)]);
}

#[test]
fn a_collect_waits_for_the_feed_that_is_under_way() {
    let mut tool = Machine::new(Work::Exchanges, Takes::Rotating);
    expect!(tool.feed_arrived(1) => [Feed(1)]);
    expect!(tool.arrived(2) => [Active]);
    expect!(tool.withdraw(2) => []);
    expect!(tool.fed(true) => [Collect]);
}

#[test]
fn a_program_sleeps_only_with_no_work_and_no_rotating_value_and_what_comes_meanwhile_waits() {
    let mut tool = fed(Work::Exchanges, Takes::Rotating);
    assert!(!tool.begin_sleep());
    expect!(tool.arrived(1) => [Active, Deliver(1)]);
    assert!(!tool.begin_sleep());
    expect!(tool.answered(1) => [Collect]);
    expect!(tool.collected(true) => []);
    assert!(tool.begin_sleep());
    expect!(tool.feed_arrived(2) => []);
    expect!(tool.arrived(3) => [Active]);
    expect!(tool.slept() => [Feed(2)]);
    expect!(tool.fed(true) => [Deliver(3)]);
}

#[test]
fn a_refused_feed_opens_nothing() {
    let mut tool = Machine::new(Work::Exchanges, Takes::OnlyFixed);
    expect!(tool.arrived(1) => [Active]);
    expect!(tool.feed_arrived(2) => [Feed(2)]);
    expect!(tool.fed(false) => []);
}

#[test]
fn a_last_checkpoint_waits_for_the_feed_before_it() {
    let mut tool = Machine::new(Work::Exchanges, Takes::Rotating);
    expect!(tool.feed_arrived(1) => [Feed(1)]);
    expect!(tool.checkpoint_arrived(2) => []);
    expect!(tool.fed(true) => [Checkpoint(2)]);
}

#[test]
fn a_program_that_ends_in_an_activity_is_collected_from_before_the_finish() {
    let mut tool = fed(Work::Exchanges, Takes::Rotating);
    expect!(tool.arrived(1) => [Active, Deliver(1)]);
    expect!(tool.program_ended() => []);
    expect!(tool.feed_arrived(2) => []);
    expect!(tool.arrived(3) => [Reject(3)]);
    expect!(tool.answered(1) => [Collect]);
    expect!(tool.collected(true) => [Finish]);
}

#[test]
fn a_missed_message_goes_first_in_the_next_loop_and_ends_the_offers() {
    let mut agent = Machine::new(Work::Messages, Takes::NoSecrets);
    expect!(agent.arrived(1) => [Run(vec![1])]);
    expect!(agent.arrived(2) => []);
    expect!(agent.arrived(3) => []);
    expect!(agent.loop_started() => [Active]);
    expect!(agent.answered(1) => [Offer(2)]);
    expect!(agent.missed(2) => []);
    expect!(agent.loop_ended() => [Inactive, Run(vec![2, 3])]);
}

#[test]
fn inactive_waits_for_the_fate_of_an_offer() {
    let mut agent = Machine::new(Work::Messages, Takes::NoSecrets);
    expect!(agent.arrived(1) => [Run(vec![1])]);
    expect!(agent.loop_started() => [Active]);
    expect!(agent.answered(1) => []);
    expect!(agent.arrived(2) => [Offer(2)]);
    expect!(agent.loop_ended() => []);
    expect!(agent.answered(2) => [Inactive]);
}

#[test]
fn a_refused_loop_is_no_activity_and_leaves_the_gate_open() {
    let mut agent = fed(Work::SingleMessages, Takes::Rotating);
    expect!(agent.arrived(1) => [Run(vec![1])]);
    expect!(agent.arrived(2) => []);
    expect!(agent.answered(1) => [Run(vec![2])]);
}

/// A model of the provider and the program. It checks each of the machine's actions as they would
/// see it.
struct World {
    machine: Machine<u32>,
    last_id: u32,
    /// The work that has not been answered or given to the program.
    waiting: Vec<u32>,
    /// The actions that have begun and have not been reported as done.
    under_way: Vec<Action<u32>>,
    loop_runs: bool,
    active: bool,
    fed: bool,
    ended: bool,
    stopping: bool,
    finished: bool,
}

#[derive(Clone, Debug)]
enum Step {
    Arrive,
    Feed,
    Checkpoint,
    Withdraw(usize),
    Complete(usize, bool),
    EndLoop,
    EndProgram,
}

impl World {
    fn apply(&mut self, step: Step) {
        self.last_id += 1;
        match step {
            Step::Arrive => {
                self.waiting.push(self.last_id);
                self.machine.arrived(self.last_id);
            }
            Step::Feed => self.machine.feed_arrived(self.last_id),
            Step::Checkpoint => self.machine.checkpoint_arrived(self.last_id),
            Step::Withdraw(n) if !self.waiting.is_empty() => {
                assert!(self.machine.withdraw(self.waiting.remove(n % self.waiting.len())));
            }
            Step::Complete(n, well) if !self.under_way.is_empty() => {
                let action = self.under_way.remove(n % self.under_way.len());
                self.complete(action, well);
            }
            Step::EndLoop if self.loop_runs => {
                self.loop_runs = false;
                self.machine.loop_ended();
            }
            Step::EndProgram => {
                self.ended = true;
                self.machine.program_ended();
            }
            _ => {}
        }
        while let Some(action) = self.machine.poll() {
            self.check(action);
        }
    }

    fn complete(&mut self, action: Action<u32>, well: bool) {
        match action {
            Feed(_) => {
                self.fed |= well;
                self.machine.fed(well);
            }
            Checkpoint(_) => self.machine.checkpointed(),
            Settle => assert!(self.machine.settled()),
            Collect => {
                (self.active, self.fed) = (false, false);
                self.ended |= !well;
                self.machine.collected(well);
            }
            Run(ids) => {
                if well {
                    self.loop_runs = true;
                    self.machine.loop_started();
                }
                ids.into_iter().for_each(|id| self.machine.answered(id));
            }
            Offer(id) if !well => {
                self.waiting.insert(0, id);
                self.machine.missed(id);
            }
            Offer(id) | Deliver(id) => self.machine.answered(id),
            _ => unreachable!(),
        }
    }

    fn check(&mut self, action: Action<u32>) {
        let is_turn = |action: &Action<u32>| matches!(action, Feed(_) | Checkpoint(_) | Collect);
        let turn_is_free = !self.under_way.iter().any(is_turn);
        let is_quiet = self.under_way.is_empty() && !self.loop_runs;
        assert!(!self.finished || matches!(action, Reject(_)));
        match &action {
            Active => assert!(!std::mem::replace(&mut self.active, true), "two Actives in a row"),
            Inactive | Collect => {
                assert!(self.active && is_quiet);
                assert_eq!(action == Collect, self.machine.takes.rotates());
                if action == Inactive {
                    (self.active, self.fed) = (false, false);
                }
            }
            Settle => assert!(self.active && self.fed && is_quiet),
            Resume => self.under_way.retain(|action| *action != Settle),
            Feed(_) => assert!(turn_is_free && (self.stopping || !self.ended)),
            Checkpoint(_) => {
                assert!(turn_is_free);
                self.stopping = true;
            }
            Deliver(_) | Offer(_) | Run(_) => {
                assert!(self.fed || self.machine.takes == Takes::NoSecrets, "the gate is shut");
                assert!(turn_is_free && !self.ended && !self.stopping);
                assert_eq!(self.active, !matches!(action, Run(_)));
                let ids = match &action {
                    Deliver(id) | Offer(id) => vec![*id],
                    Run(ids) => ids.clone(),
                    _ => unreachable!(),
                };
                assert!(self.waiting.drain(..ids.len()).eq(ids), "out of order");
            }
            Reject(id) => assert!(self.ended && self.waiting.remove(0) == *id),
            Finish => {
                assert!(self.ended && !self.active && is_quiet && self.waiting.is_empty());
                self.finished = true;
            }
        }
        if is_turn(&action) || matches!(action, Settle | Deliver(_) | Offer(_) | Run(_)) {
            self.under_way.push(action);
        }
    }
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        30 => Just(Step::Arrive),
        20 => Just(Step::Feed),
        1 => Just(Step::Checkpoint),
        10 => any::<usize>().prop_map(Step::Withdraw),
        90 => (any::<usize>(), prop::bool::weighted(0.9)).prop_map(|(n, ok)| Step::Complete(n, ok)),
        20 => Just(Step::EndLoop),
        1 => Just(Step::EndProgram),
    ]
}

proptest! {
    #[test]
    fn any_history_keeps_the_rules_and_leaves_nothing_unanswered(
        work in prop::sample::select(&[Work::Exchanges, Work::SingleMessages, Work::Messages][..]),
        takes in prop::sample::select(&[Takes::NoSecrets, Takes::OnlyFixed, Takes::Rotating, Takes::RotatingFiles][..]),
        steps in prop::collection::vec(step(), 0..150),
    ) {
        let mut world = World {
            machine: Machine::new(work, takes),
            last_id: 0,
            waiting: Vec::new(),
            under_way: Vec::new(),
            loop_runs: false,
            active: false,
            fed: false,
            ended: false,
            stopping: false,
            finished: false,
        };
        steps.into_iter().for_each(|step| world.apply(step));
        for _ in 0..1000 {
            if world.under_way.is_empty() && !world.waiting.is_empty() {
                world.apply(Step::Feed);
            }
            world.apply(Step::Complete(0, true));
            world.apply(Step::EndLoop);
        }
        prop_assert!(world.under_way.is_empty());
        if !world.stopping {
            prop_assert!(world.waiting.is_empty() && !world.active);
            prop_assert_eq!(world.finished, world.ended);
        }
    }
}
