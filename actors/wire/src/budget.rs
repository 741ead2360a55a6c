//! Limits the memory that messages in flight take in one process.
//!
//! A process has one [`Budget`], and each agent and each container has a [`Share`] of it. A message
//! is charged to a share until its last byte is dropped, however far it has been passed on.
//!
//! | All shares together would hold | A share may hold |
//! |---|---|
//! | up to 512 MiB | 128 MiB |
//! | up to 768 MiB | 64 MiB, so those that hold the most are stopped first |
//! | more | nothing more, except that a container's link keeps its 64 MiB |
//!
//! Apart from that, each share has a reserve for small messages, so that large ones never delay them.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::Notify;

use crate::MAX_PAYLOAD;

const SHARE: usize = 2 * LARGEST;
const HALVE_SHARES_AT: usize = 512 << 20;
const TOTAL: usize = 768 << 20;

const SMALL: usize = 256 << 10;
const RESERVE: usize = 4 << 20;

/// What a message costs besides its bytes, so that empty ones count too.
const OVERHEAD: usize = 256;
const LARGEST: usize = MAX_PAYLOAD + OVERHEAD;

/// How long [`Share::reserve`] waits. It is short because a waiting answer still counts against its
/// tool's link, which may also carry other agents' answers and rotated secrets.
const MAX_WAIT: Duration = Duration::from_secs(3);

/// The memory for all messages in flight. Clones are the same budget.
#[derive(Clone, Default)]
pub struct Budget(Arc<Total>);

#[derive(Default)]
struct Total {
    used: AtomicUsize,
    released: Notify,
    /// How many tasks wait for `released`. It is notified only if there are any, because notifying
    /// takes a lock that all threads share.
    waiting: AtomicUsize,
}

impl Budget {
    /// A new share. `contents` names it in the log, as in "agent editor's unread answers".
    pub fn share(&self, contents: impl Into<String>) -> Share {
        let (budget, contents) = (self.0.clone(), contents.into());
        Share(Some(Arc::new(Usage { budget, contents, ..Usage::default() })))
    }
}

/// One party's part of a [`Budget`]. Clones are the same share. The default has no limit.
#[derive(Clone, Default)]
pub struct Share(Option<Arc<Usage>>);

#[derive(Default)]
struct Usage {
    budget: Arc<Total>,
    contents: String,
    used: AtomicUsize,
    reserve_used: AtomicUsize,
    /// A message timed out waiting for room. Until a large one is freed, later ones fail without
    /// waiting.
    is_stalled: AtomicBool,
    is_lifted: AtomicBool,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum NoRoom {
    #[error("{0} have reached their limit of memory, which is at most {max} MiB", max = SHARE >> 20)]
    Share(String),
    #[error("the daemon's messages in flight have reached their limit of {} MiB", TOTAL >> 20)]
    Budget,
}

impl Share {
    /// Whether it belongs to a budget.
    pub fn is_limited(&self) -> bool {
        self.0.is_some()
    }

    /// Room for a message of `size` bytes, if there is some now.
    pub fn try_reserve(&self, size: usize) -> Result<Charge, NoRoom> {
        self.charge(size, TOTAL)
    }

    /// Room for a message of `size` bytes, if there is some within a few seconds.
    pub async fn reserve(&self, size: usize) -> Result<Charge, NoRoom> {
        let (charge, Some(usage)) = (self.try_reserve(size), &self.0) else {
            return Ok(Charge::default());
        };
        if charge.is_ok() || usage.is_stalled.load(SeqCst) {
            return charge;
        }
        // Boxed, so that the future of every small call need not have space for a timer.
        let wait = Box::pin(tokio::time::timeout(MAX_WAIT, self.wait_for_room(size, TOTAL)));
        wait.await.or_else(|_| self.try_reserve(size)).inspect_err(|why| {
            if !usage.is_stalled.swap(true, SeqCst) {
                tracing::warn!(actor = "daemon", "refusing large messages: {why}");
            }
        })
    }

    /// Room for a message that cannot be refused, such as a frame of a link, however long that takes.
    /// It ignores the limit on all shares together, because the message may carry a rotation.
    pub async fn wait_for(&self, size: usize) -> Charge {
        self.wait_for_room(size, usize::MAX).await
    }

    /// Charges a message that exists already, even if that takes the share past its limit.
    pub fn count(&self, message: Bytes) -> Bytes {
        let past_limit = |_| Charge { share: self.clone(), cost: 0, is_from_reserve: false };
        self.try_reserve(message.len()).unwrap_or_else(past_limit).attach(message)
    }

    /// Removes the limit, so that the link of a peer that has died can be read to its end.
    pub fn lift(&self) {
        if let Some(usage) = &self.0 {
            usage.is_lifted.store(true, SeqCst);
            usage.budget.released.notify_waiters();
        }
    }

    async fn wait_for_room(&self, size: usize, max_total: usize) -> Charge {
        let Some(usage) = &self.0 else { return Charge::default() };
        if let Ok(charge) = self.charge(size, max_total) {
            return charge;
        }
        usage.budget.waiting.fetch_add(1, SeqCst);
        let _waiting = scopeguard::guard((), |()| _ = usage.budget.waiting.fetch_sub(1, SeqCst));
        loop {
            let released = usage.budget.released.notified();
            match self.charge(size, max_total) {
                Ok(charge) => return charge,
                Err(_) => released.await,
            }
        }
    }

    /// Checking and adding are two steps, so threads that race may each overshoot by one message.
    fn charge(&self, size: usize, max_total: usize) -> Result<Charge, NoRoom> {
        let Some(usage) = &self.0 else { return Ok(Charge::default()) };
        let cost = size.min(MAX_PAYLOAD) + OVERHEAD;
        let is_from_reserve = size <= SMALL && usage.reserve_used.load(SeqCst) + cost <= RESERVE;
        if !is_from_reserve && !usage.is_lifted.load(SeqCst) {
            let total = usage.budget.used.load(SeqCst) + cost;
            let limit = if total <= HALVE_SHARES_AT { SHARE } else { SHARE / 2 };
            if usage.used.load(SeqCst) + cost > limit {
                return Err(NoRoom::Share(usage.contents.clone()));
            } else if total > max_total {
                return Err(NoRoom::Budget);
            }
        }
        let mut charge = Charge { share: self.clone(), cost: 0, is_from_reserve };
        charge.set_cost(cost);
        Ok(charge)
    }
}

/// Room in a [`Share`], which is given back when this is dropped.
#[derive(Default)]
pub struct Charge {
    share: Share,
    cost: usize,
    is_from_reserve: bool,
}

impl Charge {
    /// Adjusts the charge to the size of `message`, and keeps it until the last clone or slice of
    /// the result is dropped.
    pub fn attach(mut self, message: Bytes) -> Bytes {
        if !self.share.is_limited() {
            return message;
        }
        self.set_cost(message.len() + OVERHEAD);
        holding(message, self)
    }

    fn set_cost(&mut self, cost: usize) {
        let Some(usage) = &self.share.0 else { return };
        let old = std::mem::replace(&mut self.cost, cost);
        // Atomic addition wraps, so this also subtracts.
        let change = cost.wrapping_sub(old);
        if self.is_from_reserve {
            usage.reserve_used.fetch_add(change, SeqCst);
        } else {
            usage.used.fetch_add(change, SeqCst);
            usage.budget.used.fetch_add(change, SeqCst);
            usage.is_stalled.fetch_and(cost + SMALL >= old, SeqCst);
        }
        if cost < old && usage.budget.waiting.load(SeqCst) > 0 {
            usage.budget.released.notify_waiters();
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.set_cost(0);
    }
}

/// Keeps `held` until the last clone or slice of the result is dropped. With a charged original as
/// `held`, a copy of it stays charged.
pub fn holding(message: Bytes, held: impl Send + 'static) -> Bytes {
    struct Holding<T> {
        message: Bytes,
        _held: T,
    }
    impl<T> AsRef<[u8]> for Holding<T> {
        fn as_ref(&self) -> &[u8] {
            &self.message
        }
    }
    Bytes::from_owner(Holding { message, _held: held })
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    fn fill(share: &Share, size: usize) -> Vec<Charge> {
        std::iter::from_fn(|| share.try_reserve(size).ok()).collect()
    }

    #[test]
    fn a_full_share_still_takes_small_messages_and_leaves_room_for_other_shares() {
        let budget = Budget::default();
        let full = budget.share("a");
        let held = fill(&full, MAX_PAYLOAD);
        assert_eq!(held.len(), 2);
        assert_eq!(full.try_reserve(SMALL + 1).err(), Some(NoRoom::Share("a".into())));
        assert_eq!(fill(&full, 0).len(), RESERVE / OVERHEAD);
        assert!(budget.share("b").try_reserve(MAX_PAYLOAD).is_ok());
    }

    #[test]
    fn shares_shrink_as_the_budget_fills_and_only_links_and_small_messages_pass_its_end() {
        let budget = Budget::default();
        let held: Vec<_> = (0..10).map(|_| fill(&budget.share(""), 30 << 20)).collect();
        assert_eq!(Vec::from_iter(held.iter().map(Vec::len)), [4, 4, 4, 4, 2, 2, 2, 2, 1, 0]);
        let late = budget.share("");
        assert_eq!(late.try_reserve(30 << 20).err(), Some(NoRoom::Budget));
        assert!(late.try_reserve(SMALL).is_ok());
        assert!(late.wait_for(MAX_PAYLOAD).now_or_never().is_some());
        drop(held);
        assert_eq!(budget.0.used.load(SeqCst), 0);
    }

    #[tokio::test(start_paused = true)]
    async fn a_message_waits_for_room_unless_the_last_one_waited_in_vain() {
        let share = Budget::default().share("");
        let mut held = fill(&share, MAX_PAYLOAD);
        assert!(share.reserve(MAX_PAYLOAD).await.is_err());
        assert!(matches!(share.reserve(MAX_PAYLOAD).now_or_never(), Some(Err(_))));

        held.pop();
        let _refilled = fill(&share, MAX_PAYLOAD);
        let free = async {
            tokio::time::sleep(MAX_WAIT / 2).await;
            held.pop();
        };
        assert!(tokio::join!(share.reserve(MAX_PAYLOAD), free).0.is_ok());
    }
}
