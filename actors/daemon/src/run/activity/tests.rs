use super::Action::*;
use super::*;

const MINUTE: Duration = Duration::from_secs(60);
const LISTING: JobId = JobId(0);
const A: JobId = JobId(1);
const B: JobId = JobId(2);
const C: JobId = JobId(3);

struct World {
    run: Activity,
    now: Instant,
}

impl World {
    /// A run just after its id, so that any first values are fed.
    fn open(kind: Kind, locks: Option<bool>) -> Self {
        let temperament =
            Temperament { kind, one_at_a_time: kind == Kind::Agent, hand_back_within: MINUTE };
        let mut world = Self { run: Activity::new(temperament), now: Instant::now() };
        if let Some(locks) = locks {
            assert_eq!(world.after(|run| run.handle_declared(locks)), [Claim]);
            assert_eq!(world.after(Activity::handle_granted), []);
            world.run.handle_fed();
        }
        world.run.handle_open();
        world
    }

    /// A tool with a rotating secret and call A delivered.
    fn busy_tool() -> Self {
        let mut world = Self::open(Kind::Tool, Some(true));
        assert_eq!(world.submit(A), [Send(A)]);
        assert_eq!(world.after(Activity::handle_active), []);
        world
    }

    fn after<T>(&mut self, event: impl FnOnce(&mut Activity) -> T) -> Vec<Action> {
        event(&mut self.run);
        let mut actions = Vec::new();
        while let Some(action) = self.run.poll(self.now) {
            if action == Nudge {
                self.run.submit(LISTING);
            }
            actions.push(action);
        }
        actions
    }

    fn submit(&mut self, job: JobId) -> Vec<Action> {
        self.after(|run| assert!(run.submit(job)))
    }

    fn at_deadline(&mut self) -> Vec<Action> {
        self.now = self.run.deadline().expect("a deadline is set");
        self.after(|_| ())
    }

    fn stop(&mut self, drain: Duration) -> Vec<Action> {
        let now = self.now;
        self.after(|run| run.handle_stop(now, Some(now + drain)))
    }
}

#[test]
fn work_for_a_program_without_secrets_goes_out_at_once_up_to_the_limit() {
    let mut world = World::open(Kind::Tool, None);
    let sent: usize = (0..300).map(|job| world.submit(JobId(job)).len()).sum();
    assert_eq!(sent, MAX_IN_FLIGHT);
    assert_eq!(world.after(|run| run.handle_done(A)), [Send(JobId(MAX_IN_FLIGHT as u64))]);
}

#[test]
fn a_rotation_of_the_first_values_counts_though_the_id_never_comes() {
    let mut run = Activity::new(World::busy_tool().run.temperament);
    run.handle_declared(true);
    assert_eq!(run.poll(Instant::now()), Some(Claim));
    assert!(!run.takes_write_backs());
    run.handle_granted();
    assert!(run.takes_write_backs());
}

#[test]
fn the_feed_and_the_work_go_out_together() {
    let mut world = World::busy_tool();
    world.after(|run| run.handle_done(A));
    assert_eq!(world.after(|run| assert!(run.handle_inactive())), []);
    assert_eq!((world.submit(B), world.submit(C)), (vec![Claim], vec![]));
    assert_eq!(world.after(Activity::handle_granted), [Send(B), Send(C)]);
}

#[test]
fn an_inactive_that_crosses_new_work_is_followed_by_a_feed() {
    let mut world = World::busy_tool();
    world.after(|run| run.handle_done(A));
    assert_eq!(world.submit(B), [Send(B)]);
    assert_eq!(world.after(Activity::handle_inactive), [Claim]);
    world.after(Activity::handle_active);
    assert!(!world.run.may_have_run(B, true));
}

#[test]
fn an_active_that_finds_nothing_fed_is_fed() {
    let mut world = World::busy_tool();
    world.after(|run| (run.handle_done(A), run.handle_inactive()));
    assert_eq!(world.after(Activity::handle_active), [Claim]);
}

#[test]
fn an_inactive_that_precedes_fed_does_not_free_the_values_on_their_way_in() {
    let mut world = World::busy_tool();
    world.after(|run| (run.handle_done(A), run.handle_inactive()));
    world.after(Activity::handle_active);
    world.after(Activity::handle_granted);
    assert_eq!(world.after(|run| assert!(!run.handle_inactive())), []);
    assert_eq!(world.after(Activity::handle_fed), [Nudge, Send(LISTING)]);
}

#[test]
fn a_recalled_holder_takes_no_new_work_until_it_has_handed_back() {
    let mut world = World::busy_tool();
    world.after(Activity::handle_recalled);
    assert_eq!(world.submit(B), []);
    assert_eq!(world.after(|run| run.handle_done(A)), []);
    assert_eq!(world.after(Activity::handle_inactive), [Claim]);
    assert_eq!(world.after(|run| (run.handle_granted(), run.handle_recalled())), [Send(B)]);
    assert_eq!(world.submit(C), []);
}

#[test]
fn a_claim_that_no_work_needs_any_more_is_withdrawn() {
    let mut world = World::busy_tool();
    world.after(|run| (run.handle_done(A), run.handle_inactive()));
    world.submit(B);
    assert_eq!(world.after(|run| run.handle_done(B)), [Withdraw]);
}

#[test]
fn after_a_refusal_only_new_work_asks_again() {
    let mut world = World::busy_tool();
    world.after(|run| (run.handle_done(A), run.handle_inactive()));
    world.after(Activity::handle_active);
    assert_eq!(world.after(Activity::handle_refused), []);
    assert_eq!(world.submit(B), [Claim]);
}

#[test]
fn an_idle_tool_with_locks_is_nudged_once_and_then_evicted() {
    let mut world = World::open(Kind::Tool, Some(true));
    assert_eq!(world.after(|_| ()), [Nudge, Send(LISTING)]);
    assert_eq!(world.after(|run| run.handle_done(LISTING)), [Evict, Checkpoint]);
}

#[test]
fn a_tool_that_never_sends_its_inactive_is_evicted() {
    let mut world = World::busy_tool();
    assert_eq!(world.run.deadline(), None);
    world.after(|run| run.handle_done(A));
    assert_eq!(world.at_deadline(), [Evict, Checkpoint]);
}

#[test]
fn an_idle_agent_keeps_its_first_values_until_another_waits() {
    let mut world = World::open(Kind::Agent, Some(true));
    assert_eq!(world.after(|_| ()), []);
    assert_eq!(world.after(Activity::handle_recalled), [Evict, Checkpoint]);
}

#[test]
fn a_stock_agent_gets_its_next_message_after_the_loop() {
    let mut world = World::open(Kind::Agent, None);
    assert_eq!((world.submit(A), world.submit(B)), (vec![Send(A)], vec![]));
    assert_eq!(world.after(|run| (run.handle_active(), run.handle_done(A))), []);
    assert_eq!(world.after(Activity::handle_inactive), [Send(B)]);
}

#[test]
fn a_stop_lets_work_finish_and_takes_no_more() {
    let mut world = World::busy_tool();
    assert_eq!(world.stop(MINUTE), []);
    assert!(!world.run.submit(B));
    assert_eq!(world.after(|run| (run.handle_done(A), run.handle_inactive())), [Checkpoint]);
    assert_eq!(world.at_deadline(), [Stop]);
}

#[test]
fn a_stop_with_values_out_makes_a_last_checkpoint_of_limited_time() {
    let mut world = World::busy_tool();
    world.stop(MINUTE);
    assert_eq!(world.at_deadline(), [Checkpoint]);
    assert_eq!(world.at_deadline(), [Stop]);
}

#[test]
fn a_last_checkpoint_waits_longer_for_a_reply_that_is_still_arriving_but_not_for_ever() {
    let mut world = World::open(Kind::Agent, Some(true));
    assert_eq!(world.stop(MINUTE), [Checkpoint]);
    let asked = world.now;
    let mut chunks = (1..60).map(|second| asked + Duration::from_secs(second));
    let stopped = chunks.find(|&now| {
        world.now = now;
        world.after(|run| run.handle_chunk(now)) == [Stop]
    });
    assert_eq!(stopped, Some(asked + CHECKPOINT_TIME + BACKLOG_TIME));
}

#[test]
fn a_call_may_have_run_only_once_an_active_was_seen() {
    let mut world = World::open(Kind::Tool, None);
    world.submit(A);
    assert!(!world.run.may_have_run(A, true));
    world.after(Activity::handle_active);
    assert!(world.run.may_have_run(A, true));
}

#[test]
fn a_holder_ends_unheard_unless_its_values_came_back_or_its_last_checkpoint_brought_them() {
    let mut world = World::busy_tool();
    let heard = Parting { is_unheard: false, voids_results: false, grace: Duration::ZERO };
    assert_eq!(world.run.parting(true), Parting { is_unheard: true, voids_results: true, ..heard });
    world.run.handle_spoiled();
    assert_eq!(world.run.parting(true), Parting { is_unheard: true, ..heard });
    world.run.handle_last_values();
    assert_eq!(world.run.parting(false), Parting { grace: LOST_LINK_GRACE, ..heard });

    let mut world = World::busy_tool();
    world.after(|run| (run.handle_done(A), run.handle_inactive()));
    assert_eq!(world.run.parting(false), heard);
}

#[test]
fn a_result_that_comes_after_the_last_checkpoint_was_asked_for_is_void() {
    let (mut world, now) = (World::busy_tool(), Instant::now());
    world.run.handle_stop(now, Some(now));
    assert_eq!(world.run.poll(now), Some(Action::Checkpoint));
    world.run.handle_done(A);
    world.run.handle_last_values();
    assert!(world.run.parting(true).voids_results);
}
