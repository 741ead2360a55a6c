//! Interrupts programs in the middle of an OAuth refresh, whose issuer makes the next token.

use std::collections::BTreeMap;
use std::{iter, thread};

use fastrand::Rng;
use serde_json::json;

use self::Interruption::*;
use self::Program::*;
use super::{count_from, seeded};
use crate::harness::{OAuthIssuer, Process, Purser, Running, Signal, wait_until};

/// Each has a daemon and an issuer of its own. Most of an interruption is spent waiting.
const LANES: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Program {
    /// A tool that refreshes in a call.
    InCall,
    /// A tool whose refresh timer falls due while it is frozen, and fires at its next call.
    OnTimer,
    /// An agent's command.
    Agent,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Interruption {
    /// Nothing happens after the call.
    Pause,
    Stop,
    Restart,
    Reload,
    Down,
    Sleep,
    AgentIdle,
    Timeout,
    HandOver,
    KillProgram,
    KillProxy,
    KillDaemon,
}

const ORDINARY: [(Interruption, Program); 18] = [
    (Pause, OnTimer),
    (Stop, Agent),
    (Stop, OnTimer),
    (Stop, InCall),
    (Restart, Agent),
    (Restart, OnTimer),
    (Restart, InCall),
    (Reload, OnTimer),
    (Reload, InCall),
    (Down, Agent),
    (Down, OnTimer),
    (Down, InCall),
    (Sleep, OnTimer),
    (AgentIdle, OnTimer),
    (Timeout, InCall),
    (HandOver, Agent),
    (HandOver, OnTimer),
    (HandOver, InCall),
];

#[test]
fn no_ordinary_interruption_of_a_refresh_loses_the_login() {
    let count = count_from("PURSER_INTERRUPTIONS", ORDINARY.len());
    inflict_all(&ORDINARY, count, |is_lost, is_flagged| !is_lost && !is_flagged);
}

#[test]
fn a_kill_that_loses_the_login_is_flagged() {
    let kills = [KillProgram, KillProxy, KillDaemon];
    let cases = kills.map(|kill| [InCall, OnTimer, Agent].map(|program| (kill, program)));
    let count = count_from("PURSER_KILLS", cases.as_flattened().len());
    let lost =
        inflict_all(cases.as_flattened(), count, |is_lost, is_flagged| is_flagged || !is_lost);
    assert!(lost > 0, "no kill came in time to lose a login");
}

/// Returns how many logins were lost.
fn inflict_all(
    cases: &[(Interruption, Program)],
    count: usize,
    is_right: fn(bool, bool) -> bool,
) -> usize {
    let mut rng = seeded();
    let decks = iter::repeat_with(|| {
        let mut deck = cases.to_vec();
        rng.shuffle(&mut deck);
        deck
    });
    let dealt: Vec<_> = decks.flatten().take(count).collect();
    let run_lane = |cases: &[(Interruption, Program)]| {
        let mut lane = Lane::start();
        let outcomes = cases.iter().map(|&(interruption, program)| {
            let (is_lost, is_flagged) = lane.inflict(interruption, program);
            assert!(
                is_right(is_lost, is_flagged),
                "{interruption:?} of {program:?}: lost: {is_lost}, flagged: {is_flagged}"
            );
            (interruption, is_lost)
        });
        outcomes.collect::<Vec<_>>()
    };
    let outcomes: Vec<_> = thread::scope(|scope| {
        let lanes = dealt.chunks(count.div_ceil(LANES)).map(|it| scope.spawn(move || run_lane(it)));
        lanes.collect::<Vec<_>>().into_iter().flat_map(|lane| lane.join().unwrap()).collect()
    });
    let mut tally = BTreeMap::<_, usize>::new();
    outcomes.iter().for_each(|(interruption, _)| *tally.entry(interruption).or_default() += 1);
    let lost = outcomes.iter().filter(|(_, is_lost)| *is_lost).count();
    println!("{count} interruptions: {tally:?}\n{lost} logins lost");
    lost
}

struct Lane {
    purser: Purser,
    issuer: OAuthIssuer,
    rounds: usize,
    rng: Rng,
}

impl Lane {
    fn start() -> Self {
        let mut lane = Self {
            purser: Purser::new(""),
            issuer: OAuthIssuer::start(),
            rounds: 0,
            rng: Rng::new(),
        };
        lane.issuer.log_in(&lane.purser, "first");
        lane.purser.up();
        lane
    }

    /// The agent `user` has the tool `oauth`, or is the program itself. `other` shares its login.
    fn config(&self, interruption: Interruption, program: Program) -> String {
        let idle = if interruption == AgentIdle { "supervisor.agent_idle = '600ms'" } else { "" };
        let keys = match interruption {
            Sleep => "sleep_after = '600ms'",
            Stop | AgentIdle => "type = 'transient'",
            Timeout => "timeout = '200ms'",
            _ => "",
        };
        let user = match program {
            Agent => self.issuer.client("once"),
            InCall | OnTimer => "tools = ['oauth']".into(),
        };
        format!(
            "{idle}\nsupervisor.service_idle = '0s'
            [tools.oauth]\n{}\n{keys}\nenv.ROUND = '{}'
            [agents.user]\n{user}\nbind.LOGIN = 'login'
            [agents.other]\n{}\nbind.LOGIN = 'login'",
            self.issuer.client(if program == OnTimer { "400" } else { "" }),
            self.rounds,
            self.issuer.client("once"),
        )
    }

    /// Returns whether the login is lost, and whether it is flagged.
    fn inflict(&mut self, interruption: Interruption, program: Program) -> (bool, bool) {
        self.rounds += 1;
        self.purser.reload(&self.config(interruption, program));
        let mut work = self.begin_refresh(program);
        // So that interruptions land all over the issuer's delay and the program's save.
        thread::sleep(std::time::Duration::from_millis(self.rng.u64(..350) * self.rng.u64(..2)));
        self.interrupt(interruption, program);
        work.wait();

        let is_flagged = self.purser.free_value("login")["unheard"].is_string();
        // A timer may start another refresh whenever its program runs, so end every program first.
        self.purser.reload("supervisor.service_idle = '0s'");
        wait_until("every tool to retire", || self.purser.ps().tools.is_empty());
        self.purser.free_value("login");
        let is_lost = !self.issuer.accepts_stored(&self.purser);
        if is_lost || is_flagged {
            self.issuer.log_in(&self.purser, &format!("round{}", self.rounds));
        }
        (is_lost, is_flagged)
    }

    /// Returns once the issuer has revoked the old token.
    fn begin_refresh(&self, program: Program) -> Running {
        let Self { purser, issuer, .. } = self;
        let begin = || match program {
            InCall => purser.call("user", "oauth_refresh", json!({})),
            OnTimer => purser.call("user", "oauth_ping", json!({})),
            Agent => purser.send("user", "refresh"),
        };
        let (before, mut work) = (issuer.requests(), begin());
        wait_until("a refresh to begin", || {
            let has_ended = !work.is_running();
            let has_begun = issuer.requests() > before;
            if has_ended && !has_begun {
                work = begin();
            }
            has_begun
        });
        work
    }

    fn interrupt(&mut self, interruption: Interruption, program: Program) {
        let purser = &self.purser;
        let proxy = || match program {
            Agent => purser.agent("user").process(),
            InCall | OnTimer => purser.tools("oauth")[0].process(),
        };
        match interruption {
            Pause | Timeout => {}
            Stop => drop(purser.run(&["stop", "user"]).ok()),
            Restart => {
                purser.run(&["restart", if program == Agent { "user" } else { "oauth" }]).ok();
                // A restarted agent keeps its first values until somebody wants them.
                purser.run(&["stop", "user"]).ok();
            }
            Reload => {
                self.rounds += 1;
                self.purser.reload(&self.config(interruption, program));
            }
            Down | KillDaemon => {
                self.purser.down(if interruption == Down { Signal::TERM } else { Signal::KILL });
                self.purser.up();
            }
            Sleep => wait_until("it to sleep", || purser.tools("oauth")[0].state == "sleeping"),
            AgentIdle => wait_until("it to end", || purser.tools("oauth").is_empty()),
            HandOver => drop(purser.send("other", "refresh").ok()),
            KillProgram => drop(proxy().descendants().first().copied().map(Process::try_kill)),
            KillProxy => proxy().kill(),
        }
    }
}
