//! One login that the daemon refreshes for many holders: its machine and the vault's, with a disk,
//! an issuer and an operator. Containers hold nothing here, so a holder is only an ask that may be
//! withdrawn, and the steps that are due happen in any order.

use std::collections::BTreeSet;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};
use std::{mem, panic};

use fastrand::Rng;
use purser_daemon::config::{TokenFields, VaultKey};
use purser_daemon::rules::logins::{
    Action, Ask, AskId, Kind, Login, Machine, PAUSE_AFTER_UNKNOWN, Reply,
};
use purser_daemon::rules::vault::{
    self, Edit, LeaseEvent, Ledger, Mark, Origin, SecretWrite, StoredValue, Ticket,
};
use purser_daemon::rules::{Holder, SecretRequest};
use purser_wire::payload::secret::{Mode, Secret, Values};
use serde_json::json;

use crate::world::{Issuer, SECOND, Token};
use crate::{HISTORIES, setting};

const LIFETIME: Duration = Duration::from_secs(3600);

/// How early the machine may replace a token.
const MARGIN: Duration = Duration::from_secs(60);

type Step = Box<dyn FnOnce(&mut World)>;

struct Disk {
    current: StoredValue,
    mark: Option<Mark>,
    history: Vec<Token>,
    /// It reports success for marks that it has not written.
    drops_marks: bool,
}

/// All that ends with the daemon.
struct Daemon {
    vault: vault::Machine,
    login: Machine,
    steps: Vec<Step>,
    /// The disk takes its writes in order.
    writes: Vec<Step>,
    ticket: Ticket,
    waiting: BTreeSet<AskId>,
    /// The tokens of the last refresh while nothing speaks against them, and when it was sent.
    good: Option<(Token, Duration)>,
    /// The last token whose refresh got no answer, and when that was given up.
    unanswered: Option<(Token, Duration)>,
}

struct World {
    rng: Rng,
    has_faults: bool,
    began: Instant,
    elapsed: Duration,
    disk: Disk,
    issuer: Issuer,
    daemon: Daemon,
    /// How many daemons there were before this one.
    lives: u32,
    /// The requests on their way to the issuer, which outlast a daemon.
    network: Vec<Step>,
    asks: u64,
}

fn key() -> VaultKey {
    "login".parse().unwrap()
}

fn file(token: Token) -> Secret {
    let text = token.secret().expose_text().into_owned();
    Secret::from_text(&json!({ "access_token": text, "refresh_token": text }).to_string())
}

fn token_in(login: &Login) -> Token {
    Token::of(&Secret::from_text(login.token(Kind::Refresh).unwrap()))
}

fn token_of(file: &Secret) -> Token {
    token_in(&Login::parse(file, &TokenFields::default()).unwrap())
}

impl Disk {
    fn write(&mut self, write: &SecretWrite) -> i64 {
        let (slot, secret, origin) = write.insert.clone().unwrap();
        self.history.push(token_of(&secret));
        let version = self.history.len() as i64;
        if origin != Origin::Superseded {
            self.current = StoredValue { slot, version, secret };
        }
        version
    }

    fn is_flagged(&self) -> bool {
        self.mark.as_ref().is_some_and(|mark| mark.unheard.is_some() || mark.refused.is_some())
    }
}

impl Daemon {
    fn start(disk: &Disk, now: Instant) -> Self {
        let ledger = Ledger::new(vec![(key(), disk.current.clone())]);
        let mut vault = vault::Machine::new(ledger.with_marks(Vec::from_iter(disk.mark.clone())));
        vault.lock_orphans(now);
        let (login, steps, writes, waiting, good, unanswered) = Default::default();
        Self { vault, login, steps, writes, ticket: Ticket(0), waiting, good, unanswered }
    }
}

impl World {
    fn new(seed: u64) -> Self {
        let (mut rng, mut issuer, began) =
            (Rng::with_seed(seed), Issuer::default(), Instant::now());
        let first = Token::of(&issuer.log_in());
        let current = StoredValue { slot: 1, version: 1, secret: file(first) };
        let disk = Disk { current, mark: None, history: vec![first], drops_marks: false };
        Self {
            has_faults: rng.bool(),
            rng,
            began,
            elapsed: Duration::ZERO,
            daemon: Daemon::start(&disk, began),
            disk,
            issuer,
            lives: 0,
            network: Vec::new(),
            asks: 0,
        }
    }

    fn play(mut self) {
        for _ in 0..self.rng.usize(20..300) {
            if self.rng.u8(..3) == 0 || !self.take_step() {
                self.act_at_random();
            }
            self.advance();
        }
        let had_faults = mem::take(&mut self.has_faults);
        self.daemon.login.handle_stop();
        for _ in 0..3 {
            self.elapsed += SECOND;
            self.advance();
            while self.take_step() {
                self.advance();
            }
        }
        assert!(self.daemon.waiting.is_empty(), "invariant: every ask is answered");
        let is_whole = !self.issuer.is_spent(token_of(&self.disk.current.secret));
        assert!(
            had_faults || (is_whole && !self.disk.is_flagged()),
            "invariant: only a fault of the daemon, its disk or the issuer loses or flags a login"
        );
    }

    fn now(&self) -> Instant {
        self.began + self.elapsed
    }

    fn wall(&self) -> SystemTime {
        UNIX_EPOCH + 1_800_000_000 * SECOND + self.elapsed
    }

    fn fails(&mut self, odds: u32) -> bool {
        self.has_faults && self.rng.u32(..odds) == 0
    }

    fn later(&mut self, step: impl FnOnce(&mut Self) + 'static) {
        self.daemon.steps.push(Box::new(step));
    }

    /// `false` if there is none.
    fn take_step(&mut self) -> bool {
        let Daemon { steps, writes, .. } = &mut self.daemon;
        let queues = [(steps, false), (&mut self.network, false), (writes, true)];
        let mut queues: Vec<_> = queues.into_iter().filter(|(it, _)| !it.is_empty()).collect();
        self.rng.shuffle(&mut queues);
        let Some((queue, is_ordered)) = queues.pop() else { return false };
        let step = queue.remove(if is_ordered { 0 } else { self.rng.usize(..queue.len()) });
        step(self);
        true
    }

    fn act_at_random(&mut self) {
        let value = self.daemon.vault.ledger.get(key(), None).unwrap();
        match self.rng.u8(..20) {
            0 => {
                let secret = file(Token::of(&self.issuer.log_in()));
                self.daemon.vault.handle_edit(key(), Edit::Set { slot: None, secret });
            }
            1 if self.has_faults => {
                self.lives += 1;
                self.daemon = Daemon::start(&self.disk, self.now());
            }
            2 | 3 => {
                self.daemon.good = None;
                self.daemon.login.handle_rejected(&token_of(&value).secret().expose_text());
            }
            4 | 5 => {
                if let Some(id) = self.daemon.waiting.pop_first() {
                    self.daemon.login.handle_withdrawn(id);
                }
            }
            6..=9 => self.elapsed += self.rng.choice([1, 1, 10, 40, 3000]).unwrap() * SECOND,
            _ => {
                // Client 0 has a wrong client id.
                let client = self.rng.u64(u64::from(!self.has_faults)..4);
                let ask = Ask { value, fields: TokenFields::default(), client, had: None };
                self.later(move |w| {
                    w.asks += 1;
                    let id = AskId(w.asks * 4 + client);
                    w.daemon.waiting.insert(id);
                    w.daemon.login.handle_ask(id, ask);
                });
            }
        }
    }

    fn advance(&mut self) {
        let (now, wall) = (self.now(), self.wall());
        while let Some(action) = self.daemon.login.poll(wall) {
            self.perform(action);
        }
        while let Some(action) = self.daemon.vault.poll(now) {
            self.perform_for_vault(action);
        }
        let is_spent = self.issuer.is_spent(token_of(&self.disk.current.secret));
        assert!(!is_spent || self.disk.is_flagged(), "invariant: a spent token on disk has a flag");
    }

    fn perform(&mut self, action: Action) {
        let Daemon { vault, ticket, waiting, .. } = &mut self.daemon;
        match action {
            Action::Claim => {
                ticket.0 += 1;
                let request = SecretRequest { name: "it".into(), key: key(), mode: Mode::Rotating };
                vault.ledger.claim(*ticket, Holder::Refresh, vec![request]);
            }
            Action::Send(id, login) => self.send(token_in(&login), id.0 % 4 == 0),
            Action::HandBack { value, verdict } => {
                vault
                    .ledger
                    .write_back(*ticket, Values::from_iter(value.map(|it| ("it".into(), it))));
                verdict.into_iter().for_each(|verdict| vault.ledger.report(*ticket, verdict));
                vault.await_save(Some(*ticket));
                vault.ledger.release(*ticket);
            }
            Action::Answer(id, told) => {
                assert!(waiting.remove(&id), "invariant: an ask is answered once");
                let is_stored = |login| self.disk.history.contains(&token_in(login));
                assert!(
                    told.as_ref().ok().is_none_or(|it| is_stored(&it.answer.tokens)),
                    "invariant: nobody is answered before the tokens are on disk"
                );
            }
        }
    }

    fn send(&mut self, token: Token, has_wrong_client: bool) {
        let (sent, life) = (self.elapsed, self.lives);
        let is_within = |known: Option<(Token, Duration)>, time| {
            known.is_some_and(|(it, since)| it == token && sent - since < time)
        };
        assert!(
            !is_within(self.daemon.good, LIFETIME - MARGIN),
            "invariant: one refresh for each expiry"
        );
        assert!(
            !is_within(self.daemon.unanswered, PAUSE_AFTER_UNKNOWN),
            "invariant: a token that may be spent is not sent again at once"
        );
        self.network.push(Box::new(move |w| {
            let is_busy = w.fails(12);
            let next = (!is_busy && !has_wrong_client).then(|| w.issuer.refresh(token)).flatten();
            let is_lost = w.fails(8);
            let body = match next {
                Some(next) => file(next).expose_text().replace('{', r#"{"expires_in":3600,"#),
                None if is_busy => String::new(),
                None => r#"{"error":"invalid_grant"}"#.into(),
            };
            let status = if is_busy { 503 } else { next.map_or(400, |_| 200) };
            if w.lives == life {
                w.later(move |w| {
                    let reply = if is_lost {
                        w.daemon.unanswered = Some((token, w.elapsed));
                        Reply::Unanswered("lost".into())
                    } else {
                        w.daemon.good = next.map(|next| (next, sent));
                        Reply::Answered { status, body: body.into() }
                    };
                    w.daemon.login.handle_reply(reply, w.wall());
                });
            }
        }));
    }

    fn perform_for_vault(&mut self, action: vault::Action) {
        match action {
            vault::Action::Notify(_, LeaseEvent::Granted(values)) => self.later(|w| {
                w.daemon.login.handle_claimed(values.into_values().next(), w.wall());
            }),
            vault::Action::Saved(_) => self.later(|w| w.daemon.login.handle_stored(w.wall())),
            vault::Action::Notify(..) | vault::Action::RefuseEdit(_) => {}
            vault::Action::WriteMarks(marks) => self.write(|w, written| {
                if written.is_ok() && !w.disk.drops_marks {
                    w.disk.mark = marks.last().cloned();
                }
                w.later(|w| w.daemon.vault.handle_marks_written(marks, written, w.now()));
            }),
            vault::Action::WriteRotation(rotation) => self.write(|w, written| {
                let version = written.map(|()| w.disk.write(&rotation.write));
                w.later(|w| w.daemon.vault.handle_rotation_written(rotation, version, w.now()));
            }),
            vault::Action::WriteEdit(edit) => self.write(|w, written| {
                let version = written.ok().map(|()| w.disk.write(&edit));
                w.later(move |w| w.daemon.vault.handle_edit_written(edit, version));
            }),
        }
    }

    fn write(&mut self, write: impl FnOnce(&mut Self, Result<(), String>) + 'static) {
        let result = if self.fails(10) { Err("a disk".into()) } else { Ok(()) };
        self.daemon.writes.push(Box::new(|w| write(w, result)));
    }
}

#[test]
fn every_history_of_a_brokered_login_keeps_the_invariants() {
    let all = 0..setting("PURSER_HISTORIES").unwrap_or(HISTORIES);
    for seed in setting("PURSER_SEED").map_or(all, |seed| seed..seed + 1) {
        let is_kept = panic::catch_unwind(|| World::new(seed).play()).is_ok();
        assert!(is_kept, "to see that history, run this test with PURSER_SEED={seed}");
    }
}

#[test]
#[should_panic(expected = "invariant: a spent token on disk has a flag")]
fn a_disk_that_drops_the_intent_to_refresh_breaks_an_invariant() {
    for seed in 0..HISTORIES {
        let mut world = World::new(seed);
        world.disk.drops_marks = true;
        world.play();
    }
}
