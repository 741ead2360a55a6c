//! The other end of a mount, for threads that may wait. All that it says is untrusted.

use std::sync::OnceLock;
use std::time::Duration;

use bytes::Bytes;
use fuser::Errno;
use purser_wire::payload::fuse::ask::Ask;
use purser_wire::payload::fuse::op::{Attributes, Done, Op, decode_outcome};
use purser_wire::{Replies, Scope, Unanswered};
use tokio::runtime::Handle;
use tokio::time::timeout;

use super::plain::Plain;

pub(super) type Result<T> = std::result::Result<T, Errno>;

/// An ask that takes longer fails, so that a lender that hangs does not hang its borrowers.
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub(super) struct Channels {
    scope: Scope,
    runtime: Handle,
}

impl Channels {
    fn wait(&self, replies: Replies) -> std::result::Result<Bytes, Unanswered> {
        let answer = self.runtime.block_on(async { timeout(PATIENCE, replies.one()).await });
        answer.unwrap_or(Err(Unanswered::Ended))
    }

    /// The answer to one of the nine.
    pub(super) fn ask(&self, ask: &Ask) -> Result<Bytes> {
        let request = ask.encode().ok_or(Errno::ENAMETOOLONG)?;
        self.wait(self.scope.open(request)).map_err(|_| Errno::EIO)
    }
}

pub(super) struct Remote {
    channels: Channels,
    /// Known from the first answer on. It holds a stand-in if the peer lacks the extension.
    plain: OnceLock<Option<Plain>>,
}

impl Remote {
    pub(super) fn new(scope: Scope, runtime: Handle) -> Self {
        Self { channels: Channels { scope, runtime }, plain: OnceLock::new() }
    }

    pub(super) fn call(&self, op: Op) -> Result<Done> {
        match self.plain()? {
            Some(plain) => plain.perform(op),
            None => self.finish(self.channels.scope.open(op.encode())),
        }
    }

    pub(super) fn attributes(&self, op: Op) -> Result<Attributes> {
        match self.call(op)? {
            Done::Attributes(attributes) => Ok(attributes),
            _ => Err(Errno::EIO),
        }
    }

    /// Sends an op without waiting for it, if the peer has the extension.
    pub(super) fn start(&self, op: &Op) -> Option<Replies> {
        self.is_extended().then(|| self.channels.scope.open(op.encode()))
    }

    pub(super) fn finish(&self, started: Replies) -> Result<Done> {
        let outcome = self.channels.wait(started).ok().as_ref().and_then(decode_outcome);
        outcome.ok_or(Errno::EIO)?.map_err(|number| match number {
            // The kernel would take this for "never ask again", and drops a reply with no errno.
            libc::ENOSYS => Errno::EOPNOTSUPP,
            1..=libc::EHWPOISON => Errno::from_i32(number),
            _ => Errno::EIO,
        })
    }

    pub(super) fn is_extended(&self) -> bool {
        matches!(self.plain(), Ok(None))
    }

    /// A lender that is gone also gives a bare finish, but gives it to the nine as well.
    fn plain(&self) -> Result<Option<&Plain>> {
        if let Some(known) = self.plain.get() {
            return Ok(known.as_ref());
        }
        let plain = match self.channels.wait(self.channels.scope.open(Op::Space.encode())) {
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

pub(super) fn data(done: Done) -> Result<Bytes> {
    match done {
        Done::Data { data } => Ok(data),
        _ => Err(Errno::EIO),
    }
}
