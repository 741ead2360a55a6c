//! Faults to plant in the simulated shells, which show that each invariant can fail.

use crate::history::History;
use crate::judge::Invariant::{self, *};

/// A plant that takes more histories than this to show is too well hidden for CI to find.
const PATIENCE: u64 = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Plant {
    NoGraceForALostLink,
    NoGraceForOrphans,
    FailedWriteCounts,
    AnswerOutrunsTheDisk,
    ResultOutlivesItsRotation,
    UnheardGoesUnreported,
    GateStaysOpen,
    ProviderDropsActive,
    StopCountsAsEnd,
    BackoffNeverEnds,
    RetirementIgnored,
    EndForgetsJobs,
    LostCallIsReplayed,
    RecallsDropped,
}

#[track_caller]
fn assert_breaks(plant: Plant, invariant: Invariant) {
    let shows = |seed: &u64| {
        let violation = History::new(*seed, Some(plant)).play(|_, _| ());
        violation.is_some_and(|violation| violation.invariant == invariant)
    };
    let seed = (0..PATIENCE).find(shows).expect("some history shows the fault");
    assert_eq!(History::new(seed, None).play(|_, _| ()), None, "seed {seed} fails unplanted too");
}

#[test]
fn freeing_a_lock_as_soon_as_its_link_is_lost_makes_two_holders() {
    assert_breaks(Plant::NoGraceForALostLink, OneHolderPerValue);
}

#[test]
fn granting_what_the_last_daemons_remote_container_holds_makes_two_holders() {
    assert_breaks(Plant::NoGraceForOrphans, OneHolderPerValue);
}

#[test]
fn taking_a_failed_write_for_done_loses_a_rotation() {
    assert_breaks(Plant::FailedWriteCounts, NoRotationLost);
}

#[test]
fn answering_before_the_write_acknowledges_a_rotation_that_can_be_lost() {
    assert_breaks(Plant::AnswerOutrunsTheDisk, NoRotationLost);
}

#[test]
fn showing_the_result_of_a_native_program_that_died_uncollected_acknowledges_a_lost_rotation() {
    assert_breaks(Plant::ResultOutlivesItsRotation, NoRotationLost);
}

#[test]
fn not_flagging_a_dead_holders_value_loses_a_rotation_in_silence() {
    assert_breaks(Plant::UnheardGoesUnreported, NoRotationLost);
}

#[test]
fn a_gate_that_stays_open_after_inactive_delivers_before_fed() {
    assert_breaks(Plant::GateStaysOpen, NothingBeforeFed);
}

#[test]
fn a_dropped_active_puts_the_words_out_of_turn() {
    assert_breaks(Plant::ProviderDropsActive, WordsAlternate);
}

#[test]
fn starting_again_without_waiting_for_the_end_makes_two_containers() {
    assert_breaks(Plant::StopCountsAsEnd, OneContainerPerKey);
}

#[test]
fn a_back_off_without_end_keeps_an_attached_service_down() {
    assert_breaks(Plant::BackoffNeverEnds, ServicesFollowAttachments);
}

#[test]
fn an_ignored_retirement_keeps_a_detached_service_up() {
    assert_breaks(Plant::RetirementIgnored, ServicesFollowAttachments);
}

#[test]
fn a_run_that_forgets_its_jobs_leaves_a_call_unanswered() {
    assert_breaks(Plant::EndForgetsJobs, OneAnswerPerCall);
}

#[test]
fn replaying_a_lost_call_runs_it_twice() {
    assert_breaks(Plant::LostCallIsReplayed, OneAnswerPerCall);
}

#[test]
fn dropping_recalls_starves_a_waiter() {
    assert_breaks(Plant::RecallsDropped, NoWaiterStarves);
}
