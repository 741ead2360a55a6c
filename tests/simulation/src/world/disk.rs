//! The store: all that outlasts the daemon.

use std::collections::BTreeMap;
use std::time::Instant;

use purser_daemon::config::VaultKey;
use purser_daemon::rules::vault::{Ledger, Mark, Origin, SecretWrite, StoredValue};

use super::{Config, Issuer, Token};

pub struct Disk {
    /// It refuses every write until then.
    pub full_until: Instant,
    /// It reports success for rotations that it has not written.
    pub drops_writes: bool,
    current: BTreeMap<(VaultKey, u32), StoredValue>,
    marks: BTreeMap<(VaultKey, u32), Mark>,
    history: Vec<Token>,
}

impl Disk {
    pub fn stocked(config: &Config, issuer: &mut Issuer, now: Instant) -> Self {
        let (current, marks, history) = Default::default();
        let mut disk = Self { full_until: now, drops_writes: false, current, marks, history };
        for (key, values) in &config.keys {
            for slot in 1..=*values {
                let insert = Some((slot, issuer.log_in(), Origin::Set));
                disk.write(&SecretWrite { key: key.clone(), vacate: vec![], insert, purge: false });
            }
        }
        disk
    }

    /// Returns the new version.
    pub fn write(&mut self, SecretWrite { key, vacate, insert, .. }: &SecretWrite) -> i64 {
        let version = self.history.len() as i64;
        self.current.retain(|(other, slot), _| other != key || !vacate.contains(slot));
        let is_kept = |origin| !self.drops_writes || origin != Origin::Rotated;
        if let Some((slot, secret, origin)) = insert.clone().filter(|it| is_kept(it.2)) {
            self.history.push(Token::of(&secret));
            if origin != Origin::Superseded {
                self.current.insert((key.clone(), slot), StoredValue { slot, version, secret });
            }
        }
        version
    }

    pub fn write_marks(&mut self, marks: &[Mark]) {
        self.marks.extend(marks.iter().map(|mark| ((mark.key.clone(), mark.slot), mark.clone())));
    }

    pub fn read(&self) -> Ledger {
        let values = self.current.iter().map(|((key, _), value)| (key.clone(), value.clone()));
        Ledger::new(values.collect()).with_marks(self.marks.values().cloned().collect())
    }

    /// Each current value, with its key and slot.
    pub fn current(&self) -> impl Iterator<Item = (&VaultKey, u32, Token)> {
        self.current.iter().map(|((key, slot), value)| (key, *slot, Token::of(&value.secret)))
    }

    pub fn has_value_out(&self) -> bool {
        self.marks.values().any(|mark| mark.is_out)
    }

    pub fn has_repeats(&self) -> bool {
        (0..self.history.len()).any(|at| self.history[..at].contains(&self.history[at]))
    }

    /// Whether it has this token or a later one of its login, current or in the history.
    pub fn has(&self, token: Token) -> bool {
        self.history.iter().any(|it| it.login == token.login && it.generation >= token.generation)
    }
}
