use purser_wire::payload::Failure;

use super::Action::*;
use super::*;

const MINUTE: Duration = Duration::from_secs(60);
const PROBE: WorkId = WorkId::PROBE;
const A: WorkId = WorkId(1);
const B: WorkId = WorkId(2);
const C: WorkId = WorkId(3);
const RESULT: Bytes = Bytes::from_static(b"\0{}");
const ROTATED: Bytes = Bytes::from_static(br#"{"LOGIN":"new"}"#);
const FINISHED: Event = Event::Ended { is_finished: true, exit: None };

fn values(token: &str) -> Values {
    [("LOGIN".into(), Secret::from_text(token))].into()
}

fn granted() -> Event {
    Event::Vault(LeaseEvent::Granted(values("old")))
}

fn feed() -> Action {
    Feed(values("old"))
}

fn store(write: u64) -> Action {
    Store(WriteId(write), values("new"))
}

fn shown(item: WorkId) -> Action {
    Finish(item, Outcome::Answered(RESULT))
}

struct World {
    run: Machine,
    now: Instant,
}

impl World {
    fn starting(kind: Kind, is_stock: bool) -> Self {
        let (start_timeout, timeout, now) = (MINUTE, MINUTE, Instant::now());
        Self { run: Machine::new(Settings { kind, is_stock, start_timeout, timeout }, now), now }
    }

    fn without_secrets(kind: Kind) -> Self {
        let mut world = Self::starting(kind, true);
        assert_eq!(world.after([Event::Running]), [Deploy]);
        assert_eq!(world.after([Event::Deployed]), [Opened]);
        world
    }

    /// Its registration has been answered with a rotating value.
    fn registered(kind: Kind, is_stock: bool) -> Self {
        let mut world = Self::starting(kind, is_stock);
        let declared = [("LOGIN".into(), Mode::Rotating)].into();
        assert_eq!(world.after([Event::Registered(declared), Event::Deployed]), [Deploy, Claim]);
        assert_eq!(world.after([granted()]), [AnswerRegistration(Ok(values("old")))]);
        world
    }

    /// A tool with a rotating secret and call A delivered.
    fn busy(is_stock: bool) -> Self {
        let mut world = Self::registered(Kind::Tool, is_stock);
        assert_eq!(world.submit(A, WorkKind::Call), []);
        assert_eq!(world.after([Event::Running, Event::Active]), [Opened, Send(A)]);
        world
    }

    /// A stock tool that has handed its rotating secret back.
    fn idle() -> Self {
        let mut world = Self::busy(true);
        world.after([Event::Answered(A, RESULT), Event::Inactive(ROTATED)]);
        world.after([Event::Stored(WriteId(0))]);
        world
    }

    fn after(&mut self, events: impl IntoIterator<Item = Event>) -> Vec<Action> {
        let mut actions = Vec::new();
        for event in events {
            self.run.handle(event, self.now);
            actions.extend(std::iter::from_fn(|| self.run.poll(self.now)));
        }
        actions
    }

    fn submit(&mut self, id: WorkId, kind: WorkKind) -> Vec<Action> {
        self.after([Event::Submitted(id, WorkItem { kind, caller: None })])
    }

    fn call(&mut self, id: WorkId) -> Vec<Action> {
        self.submit(id, WorkKind::Call)
    }

    fn answer(&mut self, id: WorkId) -> Vec<Action> {
        self.after([Event::Answered(id, RESULT)])
    }

    fn after_waiting(&mut self, time: Duration) -> Vec<Action> {
        self.now += time;
        assert_eq!(self.run.deadline(), Some(self.now));
        std::iter::from_fn(|| self.run.poll(self.now)).collect()
    }

    fn stop(&mut self, drain: Duration) -> Vec<Action> {
        self.after([Event::Stop { why: StopReason::Asked.into(), drain: Some(drain) }])
    }

    /// Ends the run, and returns what its callers and the vault are told.
    fn end(&mut self) -> Vec<Action> {
        let mut actions = self.after([FINISHED]);
        actions.retain(|action| matches!(action, Finish(..) | FlagUnreturned));
        actions
    }
}

#[test]
fn work_for_a_program_without_secrets_goes_out_at_once_up_to_the_limit() {
    let mut world = World::without_secrets(Kind::Tool);
    let sent: usize = (0..300).map(|item| world.call(WorkId(item)).len()).sum();
    assert_eq!(sent, MAX_IN_FLIGHT);
    assert_eq!(world.answer(A), [shown(A), Send(WorkId(MAX_IN_FLIGHT as u64))]);
}

#[test]
fn a_container_that_never_registers_is_stopped_after_its_start_timeout() {
    let mut world = World::starting(Kind::Tool, true);
    world.after([Event::ContainerStarted]);
    assert_eq!(world.after_waiting(MINUTE + START_SLACK), [Stop]);
    assert_eq!(world.after([FINISHED]), [Ended(Cause::StartTimeout(MINUTE).into())]);
}

#[test]
fn a_rotation_of_the_first_values_counts_though_the_id_never_comes() {
    let mut world = World::registered(Kind::Tool, true);
    assert_eq!(world.after([Event::Checkpoint(ROTATED)]), [store(0)]);
}

#[test]
fn a_stock_programs_answer_waits_for_its_checkpoint_and_not_for_the_inactive() {
    let mut world = World::busy(true);
    assert_eq!(world.after([Event::Checkpoint(ROTATED), Event::Answered(A, RESULT)]), [store(0)]);
    assert_eq!(world.after([Event::Stored(WriteId(0))]), [ConfirmCheckpoint, shown(A)]);
}

#[test]
fn a_native_programs_last_answer_waits_until_its_inactive_is_on_disk() {
    let mut world = World::busy(false);
    assert_eq!(world.answer(A), []);
    assert_eq!(world.after([Event::Inactive(ROTATED)]), [store(0), Release]);
    assert_eq!(world.after([Event::Stored(WriteId(0))]), [shown(A)]);
}

#[test]
fn a_native_programs_answer_waits_for_listings_but_not_for_other_calls() {
    let mut world = World::busy(false);
    world.submit(B, WorkKind::Listing);
    assert_eq!(world.answer(A), []);
    assert_eq!(world.call(C), [shown(A), Send(C)]);

    let mut world = World::busy(false);
    world.submit(B, WorkKind::Listing);
    assert_eq!((world.answer(A), world.answer(B)), (vec![], vec![]));
    assert_eq!(world.call(C), [Send(C)]);
}

#[test]
fn an_inactive_that_crosses_new_work_is_followed_by_a_feed() {
    let mut world = World::busy(true);
    world.answer(A);
    assert_eq!(world.call(B), [Send(B)]);
    assert_eq!(world.after([Event::Inactive(ROTATED)]), [store(0), Release, Claim]);
    world.after([Event::Active, Event::Stored(WriteId(0))]);
    assert_eq!(world.end(), [Finish(B, Outcome::Undelivered)]);
}

#[test]
fn an_inactive_that_precedes_fed_does_not_free_the_values_on_their_way_in() {
    let mut world = World::idle();
    assert_eq!(world.after([Event::Active, granted()]), [Claim, feed()]);
    assert_eq!(world.after([Event::Inactive(ROTATED)]), []);
    assert_eq!(world.after([Event::Fed]), [Send(PROBE)]);
}

#[test]
fn a_recalled_holder_takes_no_new_work_until_it_has_handed_back() {
    let mut world = World::idle();
    assert_eq!((world.call(A), world.after([granted()])), (vec![Claim], vec![feed(), Send(A)]));
    world.after([Event::Fed, Event::Active, Event::Vault(LeaseEvent::Recalled)]);
    assert_eq!((world.call(B), world.answer(A)), (vec![], vec![shown(A)]));
    assert_eq!(world.after([Event::Inactive(ROTATED)]), [store(1), Release, Claim]);
    assert_eq!(world.after([granted()]), [feed(), Send(B)]);
}

#[test]
fn a_claim_that_no_work_needs_any_more_is_withdrawn() {
    let mut world = World::idle();
    world.call(B);
    assert_eq!(world.after([Event::Abandoned(B)]), [Finish(B, Outcome::Undelivered), Release]);
}

#[test]
fn an_abandoned_call_runs_on_for_a_while_if_it_holds_a_rotating_value() {
    let mut world = World::busy(true);
    assert_eq!(world.after([Event::Abandoned(A)]), []);
    assert_eq!(world.after_waiting(ABANDONED_TIME), [Cancel(A)]);
}

#[test]
fn after_a_refusal_only_new_work_asks_again() {
    let mut world = World::idle();
    let refused = Event::ClaimFailed(Cause::KeptSecrets.into());
    assert_eq!(world.after([Event::Active, refused]), [Claim, Release]);
    assert_eq!(world.call(B), [Claim]);
}

#[test]
fn an_idle_tool_with_locks_is_probed_once_and_then_stopped() {
    let mut world = World::registered(Kind::Tool, true);
    assert_eq!(world.after([Event::Running]), [Opened, Send(PROBE)]);
    assert_eq!(world.answer(PROBE), [shown(PROBE), LastCheckpoint]);
}

#[test]
fn a_tool_that_never_sends_its_inactive_is_stopped() {
    let mut world = World::busy(true);
    assert_eq!(world.run.deadline(), None);
    world.answer(A);
    assert_eq!(world.after_waiting(MINUTE + SETTLE_TIME), [LastCheckpoint]);
}

#[test]
fn an_unsettled_program_is_flagged_during_its_turn_and_given_another_after_it() {
    assert_eq!(World::busy(true).after([Event::Unsettled]), [FlagUnsettled]);
    assert_eq!(World::idle().after([Event::Unsettled, granted()]), [Claim, feed(), Send(PROBE)]);
}

#[test]
fn an_idle_agent_keeps_its_first_values_until_another_waits() {
    let mut world = World::registered(Kind::Agent, true);
    assert_eq!(world.after([Event::Running]), [Opened]);
    assert_eq!(world.after([Event::Vault(LeaseEvent::Recalled)]), [LastCheckpoint]);
}

#[test]
fn a_stock_agent_gets_its_next_message_after_the_loop() {
    let mut world = World::without_secrets(Kind::Agent);
    let sent = [A, B].map(|id| world.submit(id, WorkKind::Message));
    assert_eq!(sent, [vec![Send(A)], vec![]]);
    let delivered = Fate::Delivered.encode();
    assert_eq!(world.after([Event::Active, Event::Answered(A, delivered.clone())]), []);
    let finished = Finish(A, Outcome::Answered(delivered));
    assert_eq!(world.after([Event::Inactive("{}".into())]), [finished, Send(B)]);
}

#[test]
fn a_stop_lets_work_finish_and_takes_no_more() {
    let mut world = World::busy(true);
    assert_eq!(
        (world.stop(MINUTE), world.call(B)),
        (vec![], vec![Finish(B, Outcome::Undelivered)])
    );
    assert_eq!(world.answer(A), [shown(A)]);
    assert_eq!(world.after([Event::Inactive(ROTATED)]), [store(0), Release, LastCheckpoint]);
    assert_eq!(world.after_waiting(LAST_CHECKPOINT_TIME), [Stop]);
}

#[test]
fn even_an_immediate_stop_gives_the_holder_of_a_rotating_value_time() {
    let mut world = World::busy(true);
    assert_eq!(world.stop(Duration::ZERO), []);
    assert_eq!(world.after_waiting(DRAIN), [LastCheckpoint]);

    let mut world = World::without_secrets(Kind::Tool);
    world.call(A);
    assert_eq!(world.stop(Duration::ZERO), [LastCheckpoint]);
}

#[test]
fn a_call_may_have_run_only_once_an_active_was_seen() {
    for (events, outcome) in [(vec![], Outcome::Undelivered), (vec![Event::Active], Outcome::Lost)]
    {
        let mut world = World::without_secrets(Kind::Tool);
        world.call(A);
        world.after(events);
        assert_eq!(world.end(), [Finish(A, outcome)]);
    }
}

#[test]
fn a_result_is_lost_with_a_program_that_dies_before_the_collect_unless_it_had_no_value() {
    let no_value = Event::Failed(Failure::new(CollectFailure::NoValue.name(), "it is gone"));
    for (events, outcome) in [(vec![], Finish(A, Outcome::Lost)), (vec![no_value], shown(A))] {
        let mut world = World::busy(false);
        world.answer(A);
        world.after(events);
        assert_eq!(world.end(), [outcome, FlagUnreturned]);
    }
}

#[test]
fn the_last_checkpoint_vouches_only_for_results_that_came_before_it_was_asked_for() {
    for (is_early, outcome) in [(true, shown(A)), (false, Finish(A, Outcome::Lost))] {
        let mut world = World::busy(false);
        world.after(is_early.then_some(Event::Answered(A, RESULT)));
        world.stop(DRAIN);
        assert_eq!(world.after_waiting(DRAIN), [LastCheckpoint]);
        world.answer(A);
        assert_eq!(world.after([Event::LastCheckpoint(Some(ROTATED))]), [store(0), Stop]);
        assert!(world.end().is_empty() && !world.run.is_over());
        assert_eq!(world.after([Event::Stored(WriteId(0))]), [outcome]);
        assert!(world.run.is_over());
    }
}

#[test]
fn locks_outlast_a_lost_link() {
    let mut world = World::busy(true);
    assert!(!world.after([Event::Ended { is_finished: false, exit: None }]).contains(&Release));
    assert_eq!(world.after_waiting(LOST_LINK_GRACE), [Release]);
}
