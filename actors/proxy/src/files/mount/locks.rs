//! File locks, which the lender grants. The lender never blocks on one, so a blocking request gets
//! a thread that retries.

use std::collections::{HashMap, HashSet};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use fuser::{Errno, ReplyEmpty, RequestId};
use purser_wire::payload::fuse::op::{Handle, Lock, LockKind, Op};

use super::remote::Result;
use super::view::{View, locked};

const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

/// How the kernel says "to the end of the file".
const END: u64 = i64::MAX.cast_unsigned();

pub(super) struct Locks {
    view: Arc<View>,
    /// The (file, lock owner) pairs that may hold a range lock. Only their closes need a round trip.
    holders: Mutex<HashSet<(u64, u64)>>,
    /// Dropping a sender ends that wait.
    waiting: Mutex<HashMap<RequestId, mpsc::Sender<()>>>,
}

impl Locks {
    pub(super) fn new(view: Arc<View>) -> Arc<Self> {
        Arc::new(Self { view, holders: Mutex::default(), waiting: Mutex::default() })
    }

    /// `op` is a lock or a flock on the file `id`. With `waiter`, it retries until the lock is free.
    pub(super) fn take(
        self: &Arc<Self>,
        id: u64,
        op: Op,
        waiter: Option<RequestId>,
        reply: ReplyEmpty,
    ) {
        let request = match (self.attempt(id, &op), waiter) {
            (Err(Errno::EAGAIN), Some(request)) => request,
            (result, _) => return super::kernel::acknowledge(reply, result),
        };
        let (wanted, interrupted) = mpsc::channel();
        locked(&self.waiting).insert(request, wanted);
        let locks = self.clone();
        let wait = move || {
            let mut pause = FIRST_PAUSE;
            let result = loop {
                if interrupted.recv_timeout(pause) != Err(RecvTimeoutError::Timeout) {
                    break Err(Errno::EINTR);
                }
                match locks.attempt(id, &op) {
                    Err(Errno::EAGAIN) => pause = (pause * 2).min(LONGEST_PAUSE),
                    result => break result,
                }
            };
            locks.interrupt(request);
            super::kernel::acknowledge(reply, result);
        };
        // A failed spawn drops the reply, which sends the kernel an error.
        if thread::Builder::new().name("lock".into()).spawn(wait).is_err() {
            self.interrupt(request);
        }
    }

    /// Tries `op` once, and then refreshes every open file: the lock's previous holder may have
    /// written to other files than the locked one.
    fn attempt(&self, id: u64, op: &Op) -> Result<()> {
        self.view.remote.call(op.clone())?;
        match *op {
            Op::Lock { lock: Lock { kind: LockKind::Unlocked, .. }, .. } => return Ok(()),
            Op::Lock { owner, .. } => drop(locked(&self.holders).insert((id, owner))),
            _ => {}
        }
        let open = locked(&self.view.nodes).open_files();
        open.into_iter().for_each(|id| self.view.refresh(id));
        Ok(())
    }

    pub(super) fn interrupt(&self, request: RequestId) {
        locked(&self.waiting).remove(&request);
    }

    /// Closing any descriptor of a file gives up all of its owner's ranges.
    pub(super) fn closed(&self, id: u64, handle: Handle, owner: u64) {
        if locked(&self.holders).remove(&(id, owner)) {
            let lock = Lock { kind: LockKind::Unlocked, start: 0, length: 0 };
            self.view.remote.call(Op::Lock { handle, owner, lock }).ok();
        }
    }
}

pub(super) fn kind(kernels: i32) -> LockKind {
    match kernels {
        libc::F_RDLCK => LockKind::Shared,
        libc::F_WRLCK => LockKind::Exclusive,
        _ => LockKind::Unlocked,
    }
}

/// The kernel's range includes its last byte.
pub(super) fn range(start: u64, last: u64, kernels_kind: i32) -> Lock {
    let length = if last >= END { 0 } else { (last + 1).saturating_sub(start) };
    Lock { kind: kind(kernels_kind), start, length }
}

/// The first byte, the last byte and the type of a conflicting lock, as the kernel takes them.
pub(super) fn describe(conflict: Option<Lock>) -> (u64, u64, i32) {
    let Some(Lock { kind, start, length }) = conflict else { return (0, 0, libc::F_UNLCK) };
    let last = length.checked_sub(1).map_or(END, |more| start.saturating_add(more));
    (start, last, if kind == LockKind::Shared { libc::F_RDLCK } else { libc::F_WRLCK })
}
