//! Jobs, while the daemon and the agents' containers are killed and stopped.

use std::collections::{BTreeMap, HashSet};
use std::time::Instant;

use super::load::Client;
use super::{count_from, seeded};
use crate::harness::{Process, Purser, Signal, wait_until};

const AGENTS: [&str; 2] = ["a", "b"];

#[test]
fn every_acknowledged_job_ends_in_one_state_and_none_runs_twice() {
    let config = AGENTS.map(|agent| format!("[agents.{agent}]\n$AGENT\n")).concat();
    let mut purser = Purser::start(&config, &[]);
    // The adapter tells a command its job's id.
    let message = "echo $PURSER_JOB >>/shared/ran; echo $PURSER_JOB";
    let config = purser.path("purser.toml");
    let clients = AGENTS.map(|agent| Client::start(&config, &["send", agent, message, "--detach"]));
    let mut rng = seeded();
    for _ in 0..count_from("PURSER_FAULTS", 12) {
        let (since, ran) = (Instant::now(), runs(&purser).len());
        wait_until("jobs to be stored and run", || {
            clients.iter().all(|it| it.has_succeeded_since(since)) && runs(&purser).len() > ran
        });
        let agent = AGENTS[rng.usize(..AGENTS.len())];
        match rng.u8(..6) {
            fault @ 0..3 => {
                purser.down(if fault == 0 { Signal::TERM } else { Signal::KILL });
                purser.up();
            }
            3 => drop(purser.agent(agent).pid.and_then(Process::of).map(Process::try_kill)),
            4 => drop(purser.run(&["restart", agent]).wait()),
            _ => drop(purser.run(&["stop", agent]).wait()),
        }
    }
    let acknowledged: Vec<_> = clients.into_iter().flat_map(Client::stop).collect();
    wait_until("every job to end", || purser.jobs().iter().all(|job| !job["ended_at"].is_null()));

    let (jobs, ran) = (purser.jobs(), runs(&purser));
    let distinct: HashSet<_> = ran.iter().map(String::as_str).collect();
    assert_eq!(distinct.len(), ran.len(), "a job ran twice");
    let (mut ids, mut tally) = (HashSet::new(), BTreeMap::<_, usize>::new());
    for job in &jobs {
        let [id, state] = ["id", "state"].map(|member| job[member].as_str().unwrap());
        assert!(state != "done" || distinct.contains(id), "{job} did not run");
        assert!(ids.insert(id));
        *tally.entry(state).or_default() += 1;
    }
    assert!(acknowledged.iter().all(|it| ids.contains(&*it.answer)), "a job is gone");
    purser.down(Signal::KILL);
    purser.up();
    assert!(purser.jobs() == jobs, "an ended job has changed");
    println!("{} acknowledged jobs; all stored ones: {tally:?}", acknowledged.len());
}

fn runs(purser: &Purser) -> Vec<String> {
    let ran = std::fs::read_to_string(purser.path("shared/ran")).unwrap_or_default();
    ran.lines().map(String::from).collect()
}
