//! The operator's edits of a key.

use purser_wire::payload::secret::Secret;
use serde::{Deserialize, Serialize};

use crate::base::config::VaultKey;
use crate::base::store::{Origin, SecretWrite, StoreError};

/// The most bytes that one value may have, as text.
pub const MAX_VALUE: usize = 1 << 20;

#[derive(Debug)]
pub enum Edit {
    /// Replaces one slot's value; with no slot, leaves the key with this one value.
    Set {
        slot: Option<u32>,
        secret: Secret,
    },
    Add(Secret),
    /// Leaves the key with this one value. Unlike other edits, it does not recall the containers that
    /// have the key as a fixed secret, since that could stop the one that is logging in.
    Capture(Secret),
    /// Gives an empty key its first value.
    Create(Secret),
    Restore {
        slot: u32,
        secret: Secret,
    },
    /// Empties one slot, or all. The history stays unless it is purged.
    Remove {
        slot: Option<u32>,
        purge: bool,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Edited {
    /// The slot that got a value, and that value's version.
    pub stored: Option<(u32, i64)>,
    pub emptied: Vec<u32>,
}

#[derive(Debug, thiserror::Error)]
pub enum EditError {
    #[error(
        "vault key `{0}` is empty; `purser vault ls` lists the keys, and `purser vault set {0}` stores a value"
    )]
    Empty(VaultKey),
    #[error("vault key `{key}` has no value in slot {slot}; `purser vault ls` lists its slots")]
    NoSlot { key: VaultKey, slot: u32 },
    #[error("vault key `{0}` has several values; choose one with `--slot`")]
    Ambiguous(VaultKey),
    #[error("vault key `{key}` has no version {version}; `purser vault history {key}` lists them")]
    NoVersion { key: VaultKey, version: i64 },
    #[error("vault key `{0}` already has a value")]
    Exists(VaultKey),
    #[error("vault key `{0}` has no earlier version")]
    NothingEarlier(VaultKey),
    #[error(
        "the value is empty, so nothing was stored; give it on standard input or with `--file`"
    )]
    Blank,
    #[error("the value is larger than {} MiB, so nothing was stored", MAX_VALUE >> 20)]
    TooLarge,
    #[error(
        "slot {slot} of vault key `{key}` already holds this value, and two holders must never share one"
    )]
    Duplicate { key: VaultKey, slot: u32 },
    #[error(
        "a rotated value is still waiting for the state folder's disk; free some space on it, and try again"
    )]
    Stalled,
    #[error(transparent)]
    Store(#[from] StoreError),
}

impl Edit {
    /// The write that makes this edit to a key whose slots hold `current`. `unused_slot` has no
    /// value and no lock.
    pub(super) fn plan(
        self,
        key: VaultKey,
        current: &[(u32, &Secret)],
        unused_slot: u32,
    ) -> Result<SecretWrite, EditError> {
        let slots = || current.iter().map(|(slot, _)| *slot);
        let existing =
            |slot| slots().find(|s| *s == slot).ok_or(EditError::NoSlot { key: key.clone(), slot });
        let (vacate, insert, purge) = match self {
            Self::Set { slot: Some(slot), secret } => {
                (vec![], Some((existing(slot)?, secret, Origin::Set)), false)
            }
            Self::Set { slot: None, secret } => {
                // A value that is set again keeps its slot, and with it any lock on it.
                let same =
                    current.iter().find(|(_, value)| **value == secret).map(|(slot, _)| *slot);
                let slot = same.or(slots().next()).unwrap_or(1);
                (
                    slots().filter(|other| *other != slot).collect(),
                    Some((slot, secret, Origin::Set)),
                    false,
                )
            }
            Self::Capture(secret) => {
                let slot = slots().next().unwrap_or(1);
                (slots().skip(1).collect(), Some((slot, secret, Origin::Captured)), false)
            }
            Self::Create(_) if !current.is_empty() => return Err(EditError::Exists(key)),
            Self::Add(secret) | Self::Create(secret) => {
                (vec![], Some((unused_slot, secret, Origin::Set)), false)
            }
            Self::Restore { slot, secret } => {
                (vec![], Some((slot, secret, Origin::Restored)), false)
            }
            Self::Remove { slot: Some(slot), purge } => (vec![existing(slot)?], None, purge),
            Self::Remove { slot: None, purge: false } if current.is_empty() => {
                return Err(EditError::Empty(key));
            }
            Self::Remove { slot: None, purge } => (slots().collect(), None, purge),
        };
        if let Some((slot, secret, _)) = &insert {
            check_size(secret)?;
            let stays = |other: &u32| other != slot && !vacate.contains(other);
            if let Some((slot, _)) =
                current.iter().find(|(other, value)| stays(other) && *value == secret)
            {
                return Err(EditError::Duplicate { key, slot: *slot });
            }
        }
        Ok(SecretWrite { key, vacate, insert, purge })
    }
}

pub(super) fn check_size(secret: &Secret) -> Result<(), EditError> {
    match secret.expose_text() {
        text if text.trim().is_empty() || secret.expose_json() == "null" => Err(EditError::Blank),
        text if text.len() > MAX_VALUE => Err(EditError::TooLarge),
        _ => Ok(()),
    }
}
