use super::*;
use crate::run::fault::Cause;

fn actions(tool: &mut Lifecycle, now: Instant) -> Vec<Action> {
    std::iter::from_fn(|| tool.poll(now)).collect()
}

fn launching() -> (Lifecycle, Instant) {
    let now = Instant::now();
    let mut tool = Lifecycle::new(now);
    tool.handle_assigned(now, Change::Other, Some(STABLE_AFTER));
    assert_eq!(actions(&mut tool, now), [Action::Launch]);
    (tool, now)
}

fn running() -> (Lifecycle, Instant) {
    let (mut tool, now) = launching();
    tool.handle_launched();
    assert!(tool.handle_listed(now));
    assert_eq!(actions(&mut tool, now), [Action::AllowSleep(Some(STABLE_AFTER))]);
    (tool, now)
}

/// Ends the run at `now`, and returns how long it is until the next is launched.
fn crash(tool: &mut Lifecycle, now: Instant, jitter: f64) -> Duration {
    tool.handle_ended(now, Cause::LinkLost.into(), jitter);
    let launch_at = tool.deadline().unwrap_or(now);
    if launch_at > now {
        assert!(!actions(tool, launch_at - Duration::from_nanos(1)).contains(&Action::Launch));
    }
    assert_eq!(actions(tool, launch_at).last(), Some(&Action::Launch));
    launch_at - now
}

#[test]
fn the_first_restart_is_immediate_and_later_ones_back_off_up_to_a_cap_for_ever() {
    let (mut tool, now) = launching();
    let delays: Vec<_> = (0..100).map(|_| crash(&mut tool, now, 0.0).as_millis()).collect();
    assert_eq!(delays[..10], [0, 250, 500, 1000, 2000, 4000, 8000, 16_000, 30_000, 30_000]);
    assert_eq!(delays[99], 30_000);
    assert_eq!(crash(&mut tool, now, 1.0).as_millis(), 22_500);
}

fn no_login() -> Fault {
    Cause::NeedsLogin { why: "401".into(), command: "purser login t".into() }.into()
}

#[test]
fn a_start_that_lacks_a_login_fails_calls_and_is_repeated_only_when_the_vault_changes() {
    let (mut tool, now) = launching();
    tool.handle_ended(now, no_login(), 0.0);
    assert!(!actions(&mut tool, now + LONGEST_BACKOFF).contains(&Action::Launch));
    assert_eq!((tool.state(false), tool.deadline()), (State::NeedsLogin, None));
    assert_eq!(tool.route(&mut tool.waiter()), Route::Fail);
    tool.handle_secrets_changed(now);
    assert_eq!(actions(&mut tool, now), [Action::Launch]);
    assert_eq!(tool.route(&mut tool.waiter()), Route::Wait);
}

#[test]
fn a_tool_whose_call_lacked_a_login_takes_other_calls_and_is_replaced_at_the_login() {
    let (mut tool, now) = running();
    tool.handle_unauthorized(no_login());
    assert_eq!(tool.state(false), State::NeedsLogin);
    assert_eq!(tool.route(&mut tool.waiter()), Route::Send);
    tool.handle_login_changed(now);
    assert_eq!(actions(&mut tool, now), [Action::Stop(StopReason::LoginChanged, DRAIN)]);
    assert_eq!(tool.state(false), State::Starting);
}

#[test]
fn a_failed_install_waits_minutes_whatever_the_vault_does_and_a_restart_ends_the_wait() {
    let (mut tool, mut now) = launching();
    let failure = purser_wire::payload::Failure::new("image", "404").with("install", true);
    let failed = Fault::from(crate::resources::provider::ProviderError::Refused(failure));
    for minutes in [2, 4, 8, 16, 32, 60, 60] {
        now = tool.deadline().unwrap_or(now);
        actions(&mut tool, now);
        tool.handle_secrets_changed(now);
        tool.handle_ended(now, failed.clone(), 0.0);
        tool.handle_secrets_changed(now);
        assert!(!actions(&mut tool, now).contains(&Action::Launch));
        assert_eq!(tool.deadline(), Some(now + Duration::from_secs(minutes * 60)));
    }
    tool.handle_restart(now, StopReason::Restart);
    assert_eq!(actions(&mut tool, now), [Action::Launch]);
}

#[test]
fn a_stable_period_resets_the_back_off_and_a_short_one_does_not() {
    let (mut tool, now) = launching();
    crash(&mut tool, now, 0.0);
    tool.handle_listed(now);
    assert_eq!(crash(&mut tool, now + STABLE_AFTER / 2, 0.0), FIRST_BACKOFF);
    tool.handle_listed(now);
    assert_eq!(crash(&mut tool, now + STABLE_AFTER, 0.0), Duration::ZERO);
}

#[test]
fn a_start_that_began_before_the_bindings_changed_gets_them_and_its_failure_does_not_count() {
    let (mut tool, now) = launching();
    crash(&mut tool, now, 0.0);
    tool.handle_assigned(now, Change::Bindings, None);
    tool.handle_launched();
    assert_eq!(actions(&mut tool, now), [Action::Rebind]);
    assert_eq!((crash(&mut tool, now, 0.0), tool.fault()), (Duration::ZERO, None));
}

#[test]
fn a_tool_that_is_assigned_while_it_stops_starts_only_after_the_old_container_is_gone() {
    let (mut tool, now) = running();
    tool.handle_stop(StopReason::Idle, DRAIN);
    tool.handle_assigned(now, Change::Other, None);
    assert!(!actions(&mut tool, now).contains(&Action::Launch));
    tool.handle_ended(now, StopReason::Idle.into(), 0.0);
    assert_eq!(actions(&mut tool, now)[1..], [Action::ConfirmStop, Action::Launch]);
}

#[test]
fn a_stopped_tool_stays_stopped_and_its_calls_fail() {
    let (mut tool, now) = running();
    tool.handle_restart(now, StopReason::Restart);
    tool.handle_stop(StopReason::Idle, DRAIN);
    tool.handle_ended(now, StopReason::Idle.into(), 0.0);
    tool.handle_secrets_changed(now);
    tool.handle_restart(now, StopReason::Restart);
    assert!(!actions(&mut tool, now).contains(&Action::Launch));
    assert_eq!((tool.state(false), tool.route(&mut tool.waiter())), (State::Stopped, Route::Fail));
}

#[test]
fn a_call_waits_through_a_failed_start_only_if_the_tool_has_worked() {
    for ((mut tool, now), route) in [(launching(), Route::Fail), (running(), Route::Wait)] {
        let mut call = tool.waiter();
        crash(&mut tool, now, 0.0);
        crash(&mut tool, now, 0.0);
        assert_eq!(tool.route(&mut call), route);
    }
}

#[test]
fn only_an_undelivered_call_goes_to_the_next_container_and_not_for_ever() {
    let (mut tool, now) = running();
    let mut call = tool.waiter();
    assert!(!call.should_retry(&Outcome::Lost));
    for sends in 1..=MAX_SENDS {
        assert_eq!(tool.route(&mut call), Route::Send);
        assert!(call.should_retry(&Outcome::Undelivered));
        assert_eq!(tool.route(&mut call) == Route::Wait, sends < MAX_SENDS);
        crash(&mut tool, now, 0.0);
        tool.handle_launched();
    }
    assert_eq!(tool.route(&mut call), Route::Fail);
}

#[test]
fn a_tool_stays_awake_until_its_last_subscriber_leaves() {
    let (mut tool, now) = running();
    tool.handle_subscribed("r".into());
    tool.handle_subscribed("r".into());
    tool.handle_unsubscribed("r".into());
    assert_eq!(actions(&mut tool, now).last(), Some(&Action::AllowSleep(None)));
    tool.handle_unsubscribed("r".into());
    let expected = [Action::AllowSleep(Some(STABLE_AFTER)), Action::Unsubscribe("r".into())];
    assert_eq!(actions(&mut tool, now), expected);
}

#[test]
fn a_tool_with_stored_lists_starts_at_its_first_call_and_that_call_learns_of_a_failure() {
    let (mut tool, now) = launching();
    assert!(!tool.handle_prepared(true));
    tool.handle_secrets_changed(now);
    assert_eq!((actions(&mut tool, now), tool.state(false)), (vec![], State::Sleeping));
    assert_eq!(tool.start_result(&tool.waiter()), Some(Ok(())));

    let mut call = tool.waiter();
    tool.handle_wanted(now);
    assert_eq!(actions(&mut tool, now), [Action::Launch]);
    assert!(tool.handle_prepared(true));
    crash(&mut tool, now, 0.0);
    assert_eq!(tool.route(&mut call), Route::Fail);
}

#[test]
fn a_call_that_comes_before_the_stored_lists_are_found_starts_the_tool() {
    let (mut tool, now) = launching();
    tool.handle_wanted(now);
    assert!(tool.handle_prepared(true));
}

#[test]
fn a_tool_stays_awake_until_its_last_hold_ends() {
    let (mut tool, now) = running();
    tool.handle_held();
    tool.handle_held();
    tool.handle_released();
    assert_eq!(actions(&mut tool, now).last(), Some(&Action::AllowSleep(None)));
    tool.handle_released();
    assert_eq!(actions(&mut tool, now), [Action::AllowSleep(Some(STABLE_AFTER))]);
}

#[test]
fn a_subscription_that_ends_before_the_first_listing_is_ended_at_the_server_too() {
    let (mut tool, now) = launching();
    tool.handle_launched();
    tool.handle_subscribed("r".into());
    tool.handle_unsubscribed("r".into());
    assert_eq!(actions(&mut tool, now), [Action::Unsubscribe("r".into())]);
}

#[test]
fn a_sleeping_tool_gives_up_its_container_only_if_nothing_has_needed_it() {
    let (mut tool, now) = running();
    assert!(tool.handle_slept());
    tool.handle_ended(now, StopReason::Idle.into(), 0.0);
    assert!(!tool.handle_prepared(true));
    assert_eq!((tool.state(false), tool.restarts()), (State::Sleeping, 0));

    let (mut tool, now) = running();
    tool.handle_wanted(now);
    assert!(!tool.handle_slept());
}
