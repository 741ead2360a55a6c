//! The state file: all that outlasts the daemon.

use std::collections::BTreeMap;

use purser_daemon::config::VaultKey;
use purser_daemon::rules::{Ledger, Mark, Origin, SecretWrite, StoredValue};

use crate::cast::{Cast, fixed_key};
use crate::frames::Token;
use crate::judge::Judge;

#[derive(Default)]
pub(crate) struct Disk {
    current: BTreeMap<(VaultKey, u32), StoredValue>,
    marks: BTreeMap<(VaultKey, u32), Mark>,
    /// Each login's newest generation, current or in the history.
    newest: BTreeMap<u8, u16>,
    versions: i64,
}

impl Disk {
    pub(crate) fn stocked(cast: &Cast, judge: &mut Judge) -> Self {
        let mut disk = Self::default();
        for (key, values) in cast.keys.iter().cloned().chain([(fixed_key(), 1)]) {
            for slot in 1..=values {
                let insert = Some((slot, judge.log_in().secret(), Origin::Set));
                disk.write(&SecretWrite { key: key.clone(), vacate: vec![], insert, purge: false });
            }
        }
        disk
    }

    pub(crate) fn write(&mut self, write: &SecretWrite) -> i64 {
        self.versions += 1;
        self.current.retain(|(key, slot), _| *key != write.key || !write.vacate.contains(slot));
        if let Some((slot, secret, origin)) = write.insert.clone() {
            let Token { login, generation } = Token::of(&secret);
            self.newest.insert(login, generation);
            if origin != Origin::Superseded {
                let value = StoredValue { slot, version: self.versions, secret };
                self.current.insert((write.key.clone(), slot), value);
            }
        }
        self.versions
    }

    pub(crate) fn mark(&mut self, marks: Vec<Mark>) {
        self.marks.extend(marks.into_iter().map(|mark| ((mark.key.clone(), mark.slot), mark)));
    }

    pub(crate) fn read(&self) -> Ledger {
        let values = self.current.iter().map(|((key, _), value)| (key.clone(), value.clone()));
        Ledger::new(values.collect()).with_marks(self.marks.values().cloned().collect())
    }

    pub(crate) fn newest(&self, login: u8) -> u16 {
        self.newest.get(&login).copied().unwrap_or(0)
    }
}
