//! Blocking calls to a mount's lender. All its answers are untrusted.

use std::sync::{OnceLock, mpsc};
use std::time::Duration;

use bytes::Bytes;
use fuser::Errno;
use purser_wire::payload::fuse::ask::Ask;
use purser_wire::payload::fuse::op::{Attributes, Done, Op, decode_outcome};
use purser_wire::{Replies, Scope, Unanswered};
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::plain::Plain;
use crate::files::Ending;

pub(super) type Result<T> = std::result::Result<T, Errno>;

/// An ask that takes longer fails, so that a lender that hangs does not hang its borrowers.
const ASK_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub(super) struct Channels {
    scope: Scope,
    runtime: Handle,
}

impl Channels {
    fn wait(&self, replies: Replies) -> std::result::Result<Bytes, Unanswered> {
        let answer = self.runtime.block_on(async { timeout(ASK_TIMEOUT, replies.one()).await });
        answer.unwrap_or(Err(Unanswered::Ended))
    }

    /// Sends one of the protocol's nine asks, and waits for the answer.
    pub(super) fn ask(&self, ask: &Ask) -> Result<Bytes> {
        let request = ask.encode().ok_or(Errno::ENAMETOOLONG)?;
        self.wait(self.scope.open(request)).map_err(|_| Errno::EIO)
    }
}

/// Work for the thread of a split folder, and where to send its result.
pub(in crate::files) enum Job {
    Perform(Op, mpsc::SyncSender<rustix::io::Result<Done>>),
    Save(Ending, oneshot::Sender<Vec<String>>),
}

pub(super) enum Remote {
    Peer(Box<Peer>),
    Local(mpsc::Sender<Job>),
}

impl Remote {
    pub(super) fn new(scope: Scope, runtime: Handle) -> Self {
        Self::Peer(Box::new(Peer { channels: Channels { scope, runtime }, plain: OnceLock::new() }))
    }

    pub(super) fn call(&self, op: Op) -> Result<Done> {
        match self {
            Self::Peer(peer) => match peer.plain()? {
                Some(plain) => plain.perform(op),
                None => peer.finish(peer.start(&op)),
            },
            Self::Local(jobs) => {
                let (reply, result) = mpsc::sync_channel(1);
                jobs.send(Job::Perform(op, reply)).map_err(|_| Errno::EIO)?;
                result.recv().map_err(|_| Errno::EIO)?.map_err(|it| errno(it.raw_os_error()))
            }
        }
    }

    pub(super) fn attributes(&self, op: Op) -> Result<Attributes> {
        match self.call(op)? {
            Done::Attributes(attributes) => Ok(attributes),
            _ => Err(Errno::EIO),
        }
    }

    /// The peer, if it takes ops and not only the protocol's nine asks.
    pub(super) fn extended_peer(&self) -> Option<&Peer> {
        let Self::Peer(peer) = self else { return None };
        matches!(peer.plain(), Ok(None)).then_some(&**peer)
    }

    pub(super) fn is_extended(&self) -> bool {
        matches!(self, Self::Local(_)) || self.extended_peer().is_some()
    }
}

/// A lender at the other end of a scope.
pub(super) struct Peer {
    channels: Channels,
    /// Set at the first answer. It holds a translator if the peer takes only the nine asks.
    plain: OnceLock<Option<Plain>>,
}

impl Peer {
    /// Sends an op without waiting for its result.
    pub(super) fn start(&self, op: &Op) -> Replies {
        self.channels.scope.open(op.encode())
    }

    pub(super) fn finish(&self, started: Replies) -> Result<Done> {
        let outcome = self.channels.wait(started).ok().as_ref().and_then(decode_outcome);
        outcome.ok_or(Errno::EIO)?.map_err(errno)
    }

    /// A lender that takes no ops and one that is gone both finish an op with no answer. A stat
    /// ask tells them apart.
    fn plain(&self) -> Result<Option<&Plain>> {
        if let Some(known) = self.plain.get() {
            return Ok(known.as_ref());
        }
        let plain = match self.channels.wait(self.start(&Op::Space)) {
            Ok(_) => None,
            Err(Unanswered::NotServed) => {
                self.channels.ask(&Ask::Stat { path: String::new() })?;
                Some(Plain::new(self.channels.clone()))
            }
            Err(Unanswered::Ended) => return Err(Errno::EIO),
        };
        Ok(self.plain.get_or_init(|| plain).as_ref())
    }
}

fn errno(number: i32) -> Errno {
    match number {
        // After ENOSYS the kernel never sends that request again. It also drops a reply whose error
        // is not a valid errno.
        libc::ENOSYS => Errno::EOPNOTSUPP,
        1..=libc::EHWPOISON => Errno::from_i32(number),
        _ => Errno::EIO,
    }
}

pub(super) fn data(done: Done) -> Result<Bytes> {
    match done {
        Done::Data { data } => Ok(data),
        _ => Err(Errno::EIO),
    }
}
