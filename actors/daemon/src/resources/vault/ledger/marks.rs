//! Which values may be spent, because their holder died without handing them back.
//!
//! The daemon itself may crash. So before a value is granted, a *mark* on disk records that it is
//! held, and by whom. The next daemon flags every value that is still marked. A mark is kept
//! briefly after the value is returned, so that a series of calls waits for the disk only once.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::{Claim, KeySlot, Ledger};
use crate::base::store::Mark;
use crate::resources::vault::{Holder, Ticket, Verdict};

const ORPHANS: Ticket = Ticket(u64::MAX);

/// How long a value stays marked as held after it is returned.
const MARK_KEPT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Marks {
    /// The values that may be spent, each with the holder that died.
    pub(super) unreturned: BTreeMap<KeySlot, String>,
    /// The values that their issuer refuses, each with the cause and the remedy.
    pub(super) refused: BTreeMap<KeySlot, String>,
    /// The values that were held when the last daemon died.
    orphaned: Vec<KeySlot>,
    /// The values that are known to be marked on disk as held, each with the holder in its mark.
    out_on_disk: BTreeMap<KeySlot, String>,
    /// The marked values that have been returned, each with the time to clear its mark once that is
    /// set.
    returned: BTreeMap<KeySlot, Option<Instant>>,
    /// The marks that may have to be written.
    changed: BTreeSet<KeySlot>,
}

impl Marks {
    pub(super) fn handle_locked(&mut self, at: &KeySlot) {
        self.returned.remove(at);
        self.changed.insert(at.clone());
    }

    /// Clears the slot's flags. Only a new value does that: a holder that returns the value unchanged
    /// may not have used it.
    pub(super) fn handle_replaced(&mut self, at: KeySlot) {
        self.unreturned.remove(&at);
        self.refused.remove(&at);
        self.returned.remove(&at);
        self.changed.insert(at);
    }

    pub(super) fn handle_unlocked(&mut self, claim: &Claim) {
        for value in claim.locked() {
            if claim.is_unreturned && !value.is_superseded {
                self.unreturned.insert(value.at.clone(), claim.holder.to_string());
            } else if !value.is_superseded
                && self.out_on_disk.contains_key(&value.at)
                // Refreshes are rare, so keeping this mark would only cause false alarms.
                && claim.holder != Holder::Refresh
            {
                self.returned.insert(value.at.clone(), None);
                continue;
            }
            self.changed.insert(value.at.clone());
        }
    }

    /// Whether the claim's grant must wait for a mark to reach the disk.
    pub(super) fn delay(&self, claim: &Claim) -> bool {
        let mut current = claim.locked().filter(|value| !value.is_superseded);
        !claim.is_released && current.any(|value| !self.out_on_disk.contains_key(&value.at))
    }
}

impl Ledger {
    /// Loads the marks that are on disk.
    pub fn with_marks(mut self, marks: Vec<Mark>) -> Self {
        for Mark { key, slot, unheard, is_out, refused } in marks {
            self.marks.refused.extend(refused.map(|why| ((key.clone(), slot), why)));
            self.marks.unreturned.extend(unheard.map(|holder| ((key.clone(), slot), holder)));
            self.marks.orphaned.extend(is_out.then_some((key, slot)));
        }
        self
    }

    /// The claim's container ended without returning its values. They are flagged when its locks
    /// are freed.
    pub fn report_unreturned(&mut self, ticket: Ticket) {
        self.claims.entry(ticket).and_modify(|claim| claim.is_unreturned = true);
    }

    /// Records the issuer's verdict on the claim's values. It is written to disk when they are
    /// unlocked.
    pub fn report(&mut self, ticket: Ticket, verdict: Verdict) {
        let Some(claim) = self.claims.get_mut(&ticket) else { return };
        claim.is_unreturned |= verdict == Verdict::MayBeSpent;
        for value in claim.locked().filter(|value| !value.is_superseded) {
            match &verdict {
                Verdict::Accepted => self.marks.handle_replaced(value.at.clone()),
                Verdict::Refused(why) => {
                    drop(self.marks.refused.insert(value.at.clone(), why.clone()))
                }
                Verdict::MayBeSpent => {}
            }
        }
    }

    /// Locks what the last daemon's containers held, since one on another host may still be alive.
    pub fn lock_orphans(&mut self) {
        for (key, slot) in &self.marks.orphaned {
            self.locks.lock_for(ORPHANS, Holder::Orphan, key.clone(), *slot);
        }
    }

    /// The last daemon's containers are gone.
    pub fn free_orphans(&mut self) {
        self.marks.changed.extend(self.marks.orphaned.drain(..));
        self.locks.release(ORPHANS);
        self.serve_queue();
    }

    /// Makes the marks of all returned values due to be cleared now, for the daemon's exit.
    pub fn expire_marks(&mut self) {
        self.marks.changed.extend(std::mem::take(&mut self.marks.returned).into_keys());
    }

    /// When [`Self::take_marks`] will next have a mark to clear.
    pub fn marks_deadline(&self) -> Option<Instant> {
        self.marks.returned.values().flatten().min().copied()
    }

    /// The marks to write. If there are any, call `marks_written` or `marks_failed` before this again.
    pub fn take_marks(&mut self, now: Instant) -> Vec<Mark> {
        let Marks { returned, changed, .. } = &mut self.marks;
        let expired = returned.extract_if(.., |_, due| *due.get_or_insert(now + MARK_KEPT) <= now);
        changed.extend(expired.map(|(at, _)| at));

        let mut marks = Vec::new();
        for at in std::mem::take(changed) {
            if self.marks.returned.contains_key(&at) {
                continue;
            }
            let mark = self.mark(at.clone());
            match mark.holder() {
                Some(holder) if self.marks.out_on_disk.get(&at) == Some(holder) => continue,
                Some(_) => {}
                // From now on the disk may lack the mark, so the next grant must wait.
                None => drop(self.marks.out_on_disk.remove(&at)),
            }
            marks.push(mark);
        }
        self.stalls.of_marks.take_if(|_| marks.is_empty());
        marks
    }

    pub fn marks_written(&mut self, marks: &[Mark]) {
        let out = |mark: &Mark| Some(((mark.key.clone(), mark.slot), mark.holder()?.clone()));
        self.marks.out_on_disk.extend(marks.iter().filter_map(out));
        self.stalls.of_marks = None;
        self.report_stalls();
    }

    /// The write failed, so `take_marks` will return these again. `disk` describes the error.
    pub fn marks_failed(&mut self, marks: Vec<Mark>, disk: String) {
        self.marks.changed.extend(marks.into_iter().map(|mark| (mark.key, mark.slot)));
        self.stalls.of_marks = Some(disk);
        self.report_stalls();
    }

    fn mark(&self, at: KeySlot) -> Mark {
        let ticket = self.locks.ticket(&at.0, at.1);
        let claim = ticket.and_then(|ticket| self.claims.get(&ticket));
        let claim =
            claim.filter(|it| it.locked().any(|value| value.at == at && !value.is_superseded));
        let holder = claim.map(|claim| claim.holder.to_string());
        let unheard = holder.or_else(|| self.marks.unreturned.get(&at).cloned());
        let refused = self.marks.refused.get(&at).cloned();
        Mark { key: at.0, slot: at.1, unheard, is_out: ticket.is_some(), refused }
    }
}

impl Mark {
    /// Who has the value, if this mark says that it is held.
    fn holder(&self) -> Option<&String> {
        self.unheard.as_ref().filter(|_| self.is_out)
    }
}
