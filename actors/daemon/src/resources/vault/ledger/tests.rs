use std::time::{Duration, Instant};

use proptest::prelude::*;

use super::*;
use crate::resources::vault::Contention;

/// A ledger with a disk that answers when the test says so.
#[derive(Default)]
struct World {
    ledger: Ledger,
    versions: i64,
}

impl World {
    fn with(values: &[(&str, &str)]) -> Self {
        let mut world = Self::default();
        values
            .iter()
            .for_each(|(key, text)| world.edit(key, Edit::Add(Secret::from_text(text))).unwrap());
        world
    }

    fn edit(&mut self, key: &str, edit: Edit) -> Result<(), EditError> {
        let write = self.ledger.plan(key.parse().unwrap(), edit)?;
        self.versions += 1;
        self.ledger.edited(write, self.versions);
        Ok(())
    }

    fn set(&mut self, key: &str, text: &str) {
        self.edit(key, Edit::Set { slot: None, secret: Secret::from_text(text) }).unwrap();
    }

    /// Each key is taken under its own name.
    fn claim(&mut self, holder: Holder, mode: Mode, keys: &[&str]) -> Ticket {
        let wants = keys.iter().map(|key| SecretRequest {
            name: key.to_string(),
            key: key.parse().unwrap(),
            mode,
        });
        let ticket = Ticket::next();
        self.ledger.claim(ticket, holder, wants.collect());
        ticket
    }

    fn lock(&mut self, holder: Holder, keys: &[&str]) -> Ticket {
        self.claim(holder, Mode::Rotating, keys)
    }

    fn hand_back(&mut self, ticket: Ticket, key: &str, text: &str) {
        self.ledger.write_back(ticket, values(key, text));
        self.ledger.release(ticket);
    }

    fn write_next(&mut self) -> Option<Origin> {
        let rotation = self.ledger.next_rotation()?;
        let origin = rotation.write.insert.as_ref().map(|(.., origin)| *origin);
        self.versions += 1;
        self.ledger.rotated(rotation, self.versions);
        origin
    }

    fn events(&mut self) -> Vec<(Ticket, LeaseEvent)> {
        let marks = self.ledger.take_marks(Instant::now());
        self.ledger.marks_written(&marks);
        self.events_with_no_write()
    }

    fn events_with_no_write(&mut self) -> Vec<(Ticket, LeaseEvent)> {
        std::iter::from_fn(|| self.ledger.poll_event()).collect()
    }

    fn granted(&mut self) -> Vec<Ticket> {
        self.events()
            .into_iter()
            .filter(|(_, event)| matches!(event, LeaseEvent::Granted(_)))
            .map(|(t, _)| t)
            .collect()
    }

    fn cycles(&mut self) -> Vec<(Ticket, String)> {
        let cycle = |(ticket, event)| {
            if let LeaseEvent::Cycle(why) = event { Some((ticket, why.to_string())) } else { None }
        };
        self.events().into_iter().filter_map(cycle).collect()
    }

    fn value(&self, key: &str) -> Secret {
        self.ledger.get(key.parse().unwrap(), None).unwrap()
    }
}

fn values(name: &str, text: &str) -> Values {
    Values::from([(name.to_owned(), Secret::from_text(text))])
}

fn agent(name: &str) -> Holder {
    Holder::Agent(name.parse().unwrap())
}

fn tool() -> Holder {
    Holder::Tool("t".into())
}

#[test]
fn a_fixed_name_reads_the_same_value_for_everyone_and_takes_nothing_back() {
    let mut world = World::with(&[("k", "one"), ("k", "two")]);
    let tickets =
        [world.claim(tool(), Mode::Fixed, &["k"]), world.claim(tool(), Mode::Fixed, &["k"])];
    assert_eq!(
        world.events(),
        tickets.map(|ticket| (ticket, LeaseEvent::Granted(values("k", "one"))))
    );
    world.hand_back(tickets[0], "k", "forged");
    assert_eq!(world.write_next(), None);
}

#[test]
fn a_waiter_learns_who_holds_the_key_and_the_holder_is_recalled() {
    let mut world = World::with(&[("k", "one")]);
    let holder = world.lock(agent("a"), &["k"]);
    world.events();
    let waiter = world.lock(tool(), &["k"]);
    let why = Contention { key: "k".parse().unwrap(), holders: vec![agent("a")] };
    assert_eq!(
        world.events(),
        [(waiter, LeaseEvent::Waiting(why)), (holder, LeaseEvent::Recalled)]
    );
}

#[test]
fn a_changed_value_is_on_disk_before_the_next_holder_gets_it() {
    let mut world = World::with(&[("k", "one")]);
    let [first, second] = [(); 2].map(|()| world.lock(tool(), &["k"]));
    world.events();
    world.hand_back(first, "k", "two");
    assert_eq!(world.events(), []);
    assert_eq!(world.write_next(), Some(Origin::Rotated));
    assert_eq!(world.events(), [(second, LeaseEvent::Granted(values("k", "two")))]);
}

#[test]
fn an_unchanged_value_costs_no_write() {
    let mut world = World::with(&[("k", "one")]);
    let [first, second] = [(); 2].map(|()| world.lock(tool(), &["k"]));
    world.hand_back(first, "k", "one");
    assert_eq!((world.write_next(), world.granted()), (None, vec![first, second]));
}

#[test]
fn a_value_that_is_given_up_is_kept_and_flagged_and_enters_the_history_once() {
    for blank in ["{}", " \n", "token="] {
        let mut world = World::with(&[("k", "token=t1")]);
        for written in [Some(Origin::Superseded), None] {
            let holder = world.lock(tool(), &["k"]);
            assert_eq!(world.events(), [(holder, LeaseEvent::Granted(values("k", "token=t1")))]);
            world.hand_back(holder, "k", blank);
            assert_eq!(world.write_next(), written);
            assert!(world.ledger.list()[0].slots[0].given_up);
        }
        world.set("k", "token=t2");
        assert!(!world.ledger.list()[0].slots[0].given_up);
    }
}

#[test]
fn a_rotation_is_stored_whether_the_program_blanks_its_tokens_before_it_or_after() {
    for (writes, is_given_up) in [(["token=t2", "token="], true), (["token=", "token=t2"], false)] {
        let mut world = World::with(&[("k", "token=t1")]);
        let holder = world.lock(tool(), &["k"]);
        world.ledger.write_back(holder, values("k", writes[0]));
        world.hand_back(holder, "k", writes[1]);
        while world.write_next().is_some() {}
        assert_eq!(world.value("k"), Secret::from_text("token=t2"));
        assert_eq!(world.ledger.list()[0].slots[0].given_up, is_given_up);
    }
}

#[test]
fn a_grant_waits_for_its_mark_only_after_a_quiet_time() {
    let (mut world, now) = (World::with(&[("k", "one")]), Instant::now());
    let first = world.lock(tool(), &["k"]);
    assert_eq!(world.events_with_no_write(), []);
    assert_eq!(world.granted(), [first]);
    world.ledger.release(first);
    assert_eq!(world.ledger.take_marks(now), []);

    let second = world.lock(tool(), &["k"]);
    assert_eq!(world.events_with_no_write(), [(second, LeaseEvent::Granted(values("k", "one")))]);
    assert_eq!(world.ledger.take_marks(now + Duration::from_secs(60)), []);
    world.ledger.release(second);
    assert_eq!(world.ledger.take_marks(now), []);
    let cleared = world.ledger.take_marks(world.ledger.marks_deadline().unwrap());
    assert!(!cleared[0].is_out && cleared[0].unheard.is_none());

    let third = world.lock(tool(), &["k"]);
    world.ledger.marks_written(&cleared);
    assert_eq!(world.events_with_no_write(), []);
    assert_eq!(world.granted(), [third]);
}

#[test]
fn a_mark_that_the_disk_refuses_stalls_the_grant_until_it_is_written() {
    let mut world = World::with(&[("k", "one")]);
    let claim = world.lock(tool(), &["k"]);
    let marks = world.ledger.take_marks(Instant::now());
    world.ledger.marks_failed(marks, "the disk".into());
    let stalled = LeaseEvent::Stalled(Some("the disk".into()));
    assert_eq!(world.events_with_no_write(), [(claim, stalled)]);
    let granted = LeaseEvent::Granted(values("k", "one"));
    assert_eq!(world.events(), [(claim, granted), (claim, LeaseEvent::Stalled(None))]);
}

#[test]
fn a_stalled_write_back_is_reported_to_its_holder_and_to_those_who_wait_for_its_key() {
    let mut world = World::with(&[("j", "j1"), ("k", "k1")]);
    let [holder, ..] = [["k"], ["j"], ["j"]].map(|keys| world.lock(tool(), &keys));
    world.hand_back(holder, "k", "k2");
    let rotation = world.ledger.next_rotation().unwrap();
    world.ledger.rotation_failed("the disk".into());
    world.events();

    let waiter = world.lock(tool(), &["k"]);
    let events = world.events();
    let stalled = [holder, waiter].map(|it| (it, LeaseEvent::Stalled(Some("the disk".into()))));
    assert!(stalled.iter().all(|event| events.contains(event)), "{events:?}");
    assert!(events.iter().all(|it| stalled.contains(it) || it.1 == LeaseEvent::Recalled));
    world.ledger.rotated(rotation, 9);
    let events = world.events();
    assert!([holder, waiter].iter().all(|it| events.contains(&(*it, LeaseEvent::Stalled(None)))));
}

#[test]
fn a_claim_takes_all_its_keys_or_none_and_is_not_overtaken() {
    let mut world = World::with(&[("j", "j1"), ("k", "k1")]);
    let [holder, both, later] =
        [&["k"][..], &["j", "k"], &["j"]].map(|keys| world.lock(tool(), keys));
    assert_eq!(world.granted(), [holder]);
    world.ledger.release(holder);
    assert_eq!(world.granted(), [both]);
    world.ledger.release(both);
    assert_eq!(world.granted(), [later]);
}

#[test]
fn a_claim_that_a_holder_waits_for_goes_first() {
    let mut world = World::with(&[("j", "j1"), ("k", "k1")]);
    world.lock(agent("a"), &["k"]);
    world.lock(agent("b"), &["j", "k"]);
    let called = world.lock(tool(), &["j"]);
    world.events();
    world.ledger.blocks(called, vec!["a".parse().unwrap()]);
    assert_eq!(world.granted(), [called]);
}

#[test]
fn a_free_value_is_not_kept_for_a_claim_that_waits_for_its_taker() {
    let mut world = World::with(&[("j", "j1"), ("k", "k1"), ("k", "k2")]);
    let [a, _] = ["a", "b"].map(|name| world.lock(agent(name), &["k"]));
    let of_b = world.lock(tool(), &["j", "k"]);
    world.ledger.blocks(of_b, vec!["b".parse().unwrap()]);
    let of_a = world.lock(tool(), &["j"]);
    world.events();
    world.ledger.blocks(of_a, vec!["a".parse().unwrap()]);
    assert_eq!(world.granted(), [of_a]);
    [of_a, a].into_iter().for_each(|ticket| world.ledger.release(ticket));
    assert_eq!(world.granted(), [of_b]);
}

#[test]
fn a_cycle_fails_once_every_holder_waits_for_its_own_tool() {
    let mut world = World::with(&[("k", "one"), ("k", "two")]);
    let [_, _, of_a, of_b] =
        [agent("a"), agent("b"), tool(), tool()].map(|holder| world.lock(holder, &["k"]));
    world.ledger.blocks(of_a, vec!["a".parse().unwrap()]);
    assert_eq!(world.cycles(), []);
    world.ledger.blocks(of_b, vec!["b".parse().unwrap()]);
    assert_eq!(world.cycles(), [(of_b, "vault key `k`, held by agent a and agent b".into())]);
}

#[test]
fn a_cycle_across_two_keys_is_found() {
    let mut world = World::with(&[("j", "j1"), ("k", "k1")]);
    world.lock(agent("a"), &["j"]);
    world.lock(agent("b"), &["k"]);
    let [of_a, of_b] = [["k"], ["j"]].map(|keys| world.lock(tool(), &keys));
    world.ledger.blocks(of_b, vec!["b".parse().unwrap()]);
    world.ledger.blocks(of_a, vec!["a".parse().unwrap()]);
    assert_eq!(world.cycles(), [(of_a, "vault key `k`, held by agent b".into())]);
}

#[test]
fn a_write_back_older_than_the_operators_set_goes_only_to_the_history() {
    let mut world = World::with(&[("k", "one")]);
    let holder = world.lock(tool(), &["k"]);
    world.events();
    world.set("k", "fresh");
    assert_eq!(world.events(), [(holder, LeaseEvent::Recalled)]);
    world.hand_back(holder, "k", "two");
    assert_eq!(
        (world.write_next(), world.value("k")),
        (Some(Origin::Superseded), Secret::from_text("fresh"))
    );
}

#[test]
fn emptying_a_key_refuses_its_waiters_with_the_command_that_fixes_it() {
    let mut world = World::with(&[("k", "one")]);
    let [_, waiter] = [(); 2].map(|()| world.lock(tool(), &["k"]));
    world.edit("k", Edit::Remove { slot: None, purge: false }).unwrap();
    let Some((ticket, LeaseEvent::Refused(refusal))) = world.events().pop() else {
        panic!("expected a refusal")
    };
    assert_eq!(ticket, waiter);
    assert!(refusal.to_string().ends_with("`purser vault set k`"));
}

#[test]
fn adding_a_value_serves_a_waiter_and_a_copy_of_one_is_refused() {
    let mut world = World::with(&[("k", "one")]);
    let [_, waiter] = [(); 2].map(|()| world.lock(tool(), &["k"]));
    world.events();
    assert!(matches!(
        world.edit("k", Edit::Add(Secret::from_text("one"))),
        Err(EditError::Duplicate { .. })
    ));
    world.edit("k", Edit::Add(Secret::from_text("two"))).unwrap();
    assert_eq!(world.events(), [(waiter, LeaseEvent::Granted(values("k", "two")))]);
}

#[test]
fn a_value_that_was_out_when_the_last_daemon_died_is_flagged_and_stays_locked_at_first() {
    let mut world = World::with(&[("k", "v0")]);
    world.lock(agent("a"), &["k"]);
    let marks = world.ledger.take_marks(Instant::now());

    let mut world = World::with(&[("k", "v0")]);
    world.ledger = world.ledger.with_marks(marks);
    world.ledger.lock_orphans();
    let next = world.lock(tool(), &["k"]);
    assert_eq!(world.granted(), []);
    world.ledger.free_orphans();
    assert_eq!(world.granted(), [next]);
    assert_eq!(world.ledger.list()[0].slots[0].unheard.as_deref(), Some("agent a"));
}

#[test]
fn a_checkpoint_that_is_stored_after_its_holder_died_does_not_clear_the_flag() {
    let mut world = World::with(&[("k", "v0")]);
    let holder = world.lock(agent("a"), &["k"]);
    world.ledger.report_unreturned(holder);
    world.hand_back(holder, "k", "v1");
    world.write_next();
    assert!(world.ledger.list()[0].slots[0].unheard.is_some());
}

proptest! {
    /// Every holder spends its tokens and hands back the next ones, in any order against the disk.
    #[test]
    fn no_token_is_granted_twice_and_every_claim_is_served(steps in prop::collection::vec((0..3u8, 0..3usize), 0..80)) {
        let mut world = World::with(&[("j", "j"), ("k", "k"), ("k", "kk")]);
        let (mut spent, mut out, mut unserved) = (Vec::new(), Vec::new(), 0);
        let wind_down = [(1, 0), (2, 0), (2, 0)].repeat(steps.len() + 1);
        for (step, choice) in steps.into_iter().chain(wind_down) {
            match step {
                0 => {
                    world.lock(tool(), [&["j"][..], &["k"], &["k", "j"]][choice]);
                    unserved += 1;
                }
                1 if !out.is_empty() => {
                    let (ticket, next) = out.swap_remove(choice % out.len());
                    world.ledger.write_back(ticket, next);
                    world.ledger.release(ticket);
                }
                _ => drop(world.write_next()),
            }
            for (ticket, event) in world.events() {
                let LeaseEvent::Granted(mut granted) = event else { continue };
                for token in granted.values_mut() {
                    prop_assert!(!spent.contains(token));
                    spent.push(std::mem::replace(token, Secret::from_text(&spent.len().to_string())));
                }
                out.push((ticket, granted));
                unserved -= 1;
            }
        }
        prop_assert_eq!(unserved, 0);
    }
}
