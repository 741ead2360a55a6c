use super::*;

const IDLE: Duration = Duration::from_secs(60);
const SETTINGS: Settings = Settings { is_outside: false, idle: Some(IDLE) };

fn actions(agent: &mut Lifecycle, now: Instant) -> Vec<Action> {
    std::iter::from_fn(|| agent.poll(now)).collect()
}

/// An agent that is launching for one use.
fn launching() -> (Lifecycle, Instant) {
    let now = Instant::now();
    let mut agent = Lifecycle::new(now, SETTINGS);
    agent.handle_use();
    assert_eq!(actions(&mut agent, now), [Action::Launch]);
    (agent, now)
}

/// An agent that is running with one use.
fn running() -> (Lifecycle, Instant) {
    let (mut agent, now) = launching();
    agent.handle_launched(now);
    assert!(agent.handle_opened(now));
    assert_eq!(actions(&mut agent, now), [Action::AnswerUses(Ok(()))]);
    (agent, now)
}

#[test]
fn idle_time_counts_from_the_end_of_a_message_whose_sender_has_left() {
    let (mut agent, start) = running();
    agent.handle_busy(start, true);
    agent.handle_use_ended(start);
    assert_eq!(agent.deadline(), None);
    let end = start + IDLE * 3 / 2;
    agent.handle_busy(end, false);
    agent.handle_busy(end + IDLE / 2, false);
    assert_eq!(agent.deadline(), Some(end + IDLE));
    assert_eq!(actions(&mut agent, end + IDLE), [Action::Stop(StopReason::Idle, None)]);
}

#[test]
fn the_time_that_a_start_takes_is_not_idle_time() {
    let (mut agent, start) = launching();
    agent.handle_use_ended(start);
    agent.handle_launched(start + IDLE * 2);
    assert_eq!(agent.deadline(), Some(start + IDLE * 3));
    agent.handle_opened(start + IDLE * 5 / 2);
    assert_eq!(agent.deadline(), Some(start + IDLE * 7 / 2));
}

#[test]
fn a_use_that_arrives_during_a_stop_gets_the_next_run_unless_the_agent_was_removed() {
    let refused = Action::AnswerUses(Err(StopReason::Removed.into()));
    for (reason, expected) in [
        (StopReason::Asked, [Action::ConfirmStop, Action::Launch]),
        (StopReason::Removed, [refused, Action::ConfirmStop]),
    ] {
        let (mut agent, now) = running();
        agent.handle_stop(reason, Duration::ZERO);
        agent.handle_ended(reason.into());
        assert_eq!(actions(&mut agent, now).last(), Some(&Action::StopTools));
        agent.handle_use();
        agent.handle_tools_stopped();
        assert_eq!(actions(&mut agent, now), expected);
    }
}

#[test]
fn new_bindings_reach_a_running_agent_and_restart_a_starting_one() {
    let (mut agent, now) = running();
    agent.handle_reload(Change::Bindings, SETTINGS);
    assert_eq!(actions(&mut agent, now), [Action::Rebind]);

    let (mut agent, now) = launching();
    agent.handle_reload(Change::Bindings, SETTINGS);
    agent.handle_tools_stopped();
    assert_eq!(actions(&mut agent, now)[1..], [Action::StopTools, Action::Launch]);
}
