//! When the vault writes to its disk, and when it tries again. It does no I/O.
//!
//! ```text
//!             an edit or a rotation             a rotation fails
//!   Idle ────────────────────────────► Writing ─────────────────► Stalled ──┐ every second
//!    ▲                                    │                        │   ▲────┘
//!    └───────────── written ──────────────┴────────────────────────┘
//! ```
//!
//! One value is written at a time. Marks are written independently, one batch at a time.
//!
//! After each change to the machine or its ledger, and at [`Machine::deadline`], call
//! [`Machine::poll`] until it returns `None`.

use std::collections::{BTreeSet, VecDeque};
use std::time::Instant;

use super::ledger::{Ledger, Rotation};
use super::{Edit, EditError, LeaseEvent, Ticket};
use crate::base::config::VaultKey;
use crate::base::store::{Mark, RETRY_AFTER, SecretWrite};

#[derive(Debug)]
pub enum Action {
    Notify(Ticket, LeaseEvent),
    /// The answer to [`Machine::await_save`].
    Saved(Option<Ticket>),
    /// Refuse the oldest edit.
    RefuseEdit(EditError),
    /// Write the oldest edit, and report that with `handle_edit_written`.
    WriteEdit(SecretWrite),
    /// Report it with `handle_rotation_written`.
    WriteRotation(Rotation),
    /// Report it with `handle_marks_written`.
    WriteMarks(Vec<Mark>),
}

enum Values {
    Idle,
    Writing,
    /// A rotation's write has failed. The rotation is kept here until its retry is due, and its lock
    /// stays held.
    Stalled(Option<(Instant, Rotation)>),
}

#[derive(Clone, Copy, PartialEq)]
enum Marks {
    Idle,
    Writing,
    RetryAt(Instant),
}

pub struct Machine {
    pub ledger: Ledger,
    values: Values,
    marks: Marks,
    edits: VecDeque<(VaultKey, Edit)>,
    awaited: BTreeSet<Option<Ticket>>,
    orphans_locked_until: Option<Instant>,
}

impl Machine {
    pub fn new(ledger: Ledger) -> Self {
        Self {
            ledger,
            values: Values::Idle,
            marks: Marks::Idle,
            edits: VecDeque::new(),
            awaited: BTreeSet::new(),
            orphans_locked_until: None,
        }
    }

    /// Locks the values that were held when the last daemon died.
    pub fn lock_orphans(&mut self, until: Instant) {
        self.ledger.lock_orphans();
        self.orphans_locked_until = Some(until);
    }

    /// Asks to be told when this claim's write-backs are on disk. `None` is for the daemon's exit:
    /// it waits for every claim's write-backs, and clears the marks of the values that have been
    /// returned.
    pub fn await_save(&mut self, ticket: Option<Ticket>) {
        self.awaited.insert(ticket);
    }

    pub fn handle_edit(&mut self, key: VaultKey, edit: Edit) {
        self.edits.push_back((key, edit));
    }

    /// `version` is `None` if the write failed. An edit is not retried.
    pub fn handle_edit_written(&mut self, write: SecretWrite, version: Option<i64>) {
        self.values = Values::Idle;
        if let Some(version) = version {
            self.ledger.edited(write, version);
        }
    }

    /// The error describes the disk, and is passed on to the claims that are waiting.
    pub fn handle_rotation_written(
        &mut self,
        rotation: Rotation,
        version: Result<i64, String>,
        now: Instant,
    ) {
        match version {
            Ok(version) => {
                self.values = Values::Idle;
                self.ledger.rotated(rotation, version);
            }
            Err(disk) => {
                self.values = Values::Stalled(Some((now + RETRY_AFTER, rotation)));
                self.ledger.rotation_failed(disk);
            }
        }
    }

    /// The error describes the disk, and is passed on to the claims that are waiting.
    pub fn handle_marks_written(
        &mut self,
        marks: Vec<Mark>,
        result: Result<(), String>,
        now: Instant,
    ) {
        match result {
            Ok(()) => {
                self.marks = Marks::Idle;
                self.ledger.marks_written(&marks);
            }
            Err(disk) => {
                self.marks = Marks::RetryAt(now + RETRY_AFTER);
                self.ledger.marks_failed(marks, disk);
            }
        }
    }

    pub(super) fn is_stalled(&self) -> bool {
        matches!(self.values, Values::Stalled(_))
    }

    pub fn poll(&mut self, now: Instant) -> Option<Action> {
        if self.orphans_locked_until.take_if(|until| *until <= now).is_some() {
            self.ledger.free_orphans();
        }
        self.poll_marks(now)
            .or_else(|| self.ledger.poll_event().map(|(ticket, it)| Action::Notify(ticket, it)))
            .or_else(|| self.poll_saved())
            .or_else(|| self.poll_values(now))
    }

    pub fn deadline(&self) -> Option<Instant> {
        let of_marks = match self.marks {
            Marks::Idle => self.ledger.marks_deadline(),
            Marks::Writing => None,
            Marks::RetryAt(at) => Some(at),
        };
        let of_values =
            if let Values::Stalled(Some((at, _))) = self.values { Some(at) } else { None };
        [of_marks, of_values, self.orphans_locked_until].into_iter().flatten().min()
    }

    fn poll_marks(&mut self, now: Instant) -> Option<Action> {
        match self.marks {
            Marks::Writing => return None,
            Marks::RetryAt(at) if now < at => return None,
            Marks::Idle | Marks::RetryAt(_) => {}
        }
        if self.awaited.contains(&None) {
            self.ledger.expire_marks();
        }
        let marks = self.ledger.take_marks(now);
        self.marks = if marks.is_empty() { Marks::Idle } else { Marks::Writing };
        (!marks.is_empty()).then_some(Action::WriteMarks(marks))
    }

    fn poll_saved(&mut self) -> Option<Action> {
        // An exit does not wait for marks that cannot be cleared, since no value is lost.
        let are_marks_done = self.marks == Marks::Idle || self.ledger.are_marks_stalled();
        let is_saved =
            |it: &Option<Ticket>| self.ledger.is_saved(*it) && (it.is_some() || are_marks_done);
        self.awaited.extract_if(.., is_saved).next().map(Action::Saved)
    }

    fn poll_values(&mut self, now: Instant) -> Option<Action> {
        let write = match &mut self.values {
            Values::Writing => return None,
            Values::Stalled(retry) => {
                let refusal =
                    self.edits.pop_front().map(|_| Action::RefuseEdit(EditError::Stalled));
                let due = || Some(Action::WriteRotation(retry.take_if(|(at, _)| *at <= now)?.1));
                return refusal.or_else(due);
            }
            // Edits go first, or a stream of rotations could keep the operator waiting.
            Values::Idle => match self.edits.pop_front() {
                Some((key, edit)) => match self.ledger.plan(key, edit) {
                    Ok(write) => Action::WriteEdit(write),
                    Err(error) => return Some(Action::RefuseEdit(error)),
                },
                None => Action::WriteRotation(self.ledger.next_rotation()?),
            },
        };
        self.values = Values::Writing;
        Some(write)
    }
}
