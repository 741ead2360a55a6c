//! `filesystem::fuse_serve`: one folder, lent with the rights of the container's own user.
//!
//! One thread performs the asks in order. Open files and locks end with the scope.

mod asks;
mod folder;
mod locks;
mod login;
mod ops;
mod refusal;
pub(super) mod split;
mod wal;

use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::{Arc, mpsc};
use std::{fs, io, thread};

use bytes::Bytes;
use futures_util::StreamExt;
use purser_wire::payload::boot::Boot;
use purser_wire::payload::fuse::ask::Ask;
use purser_wire::payload::fuse::op::{Op, encode_outcome};
use purser_wire::payload::fuse::{EXTENDED, STOP, Serve};
use purser_wire::payload::{ContainerPath, Failure, outcome, untag};
use purser_wire::{Event, Events, Incoming, Scope};
use rustix::fs::{Gid, Mode, OFlags, ResolveFlags, openat2};
use rustix::process::{DumpableBehavior, set_dumpable_behavior, umask};
use rustix::thread::{
    CapabilitySet, UnshareFlags, capabilities, set_capabilities, set_thread_groups,
    set_thread_res_gid, set_thread_res_uid, unshare_unsafe,
};
use tokio::sync::oneshot;

use self::folder::{Folder, path_of};
use self::ops::Lender;
use self::refusal::Refusal;
use crate::process::Owner;

/// The capabilities that let root work on any file. Without `CAP_FSETID`, a write clears a
/// set-user-id bit.
const ROOT_CAPABILITIES: CapabilitySet =
    CapabilitySet::CHOWN.union(CapabilitySet::DAC_OVERRIDE).union(CapabilitySet::FOWNER);

/// Where the program's secrets are.
#[derive(Clone)]
pub(super) struct Secrets {
    pub(super) files: Vec<ContainerPath>,
    /// Each split folder, opened before the proxy mounted over it.
    pub(super) split_folders: Vec<Arc<OwnedFd>>,
}

impl Secrets {
    /// The volume's own folder, if `folder` is in a split folder. This avoids the proxy's own
    /// mount: a proxy that is killed while it has a file open there deadlocks.
    fn under_mounts(&self, folder: OwnedFd) -> rustix::io::Result<OwnedFd> {
        let place = |it: &OwnedFd| fs::read_link(path_of(it)).map_err(|_| rustix::io::Errno::IO);
        for volume in &self.split_folders {
            if let Ok(rest) = place(&folder)?.strip_prefix(place(volume)?) {
                let (path, flags) = (Path::new(".").join(rest), OFlags::PATH | OFlags::CLOEXEC);
                return openat2(volume, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS);
            }
        }
        Ok(folder)
    }
}

/// Serves the scope until it is stopped.
pub(super) async fn serve(
    request: Serve,
    boot: Boot,
    secrets: Secrets,
    scope: Scope,
    mut events: Events,
) {
    // The scope's limit on open channels bounds this queue.
    let (asks, queue) = mpsc::channel();
    let (working, done) = oneshot::channel::<()>();
    let answers = scope.clone();
    let work = move || {
        let _working = working;
        let folder = Folder::open(&request, &secrets).and_then(|folder| {
            act_as_user(&boot).map_err(Refusal::Thread)?;
            Ok(folder)
        });
        match folder {
            Ok(folder) => {
                answers.respond(outcome::ok(&[]));
                let mut lender = Lender::new(folder);
                for Incoming { request, responder } in queue {
                    answer(&mut lender, &request).into_iter().for_each(|it| responder.send(it));
                }
            }
            Err(refusal) => answers.respond(refused(refusal)),
        }
    };
    if let Err(error) = thread::Builder::new().name("serve".into()).spawn(work) {
        return scope.respond(refused(Refusal::Thread(error)));
    }

    let forward = async move {
        while let Some(event) = events.next().await {
            match event {
                Event::Opened(stop) if stop.request.first() == Some(&STOP) => return Some(stop),
                Event::Opened(ask) => asks.send(ask).ok()?,
                _ => {}
            }
        }
        None
    };
    tokio::pin!(done);
    tokio::select! {
        _unanswered_stop = forward => {
            done.await.ok();
            scope.finish();
        }
        _ = &mut done => {}
    }
}

fn refused(refusal: Refusal) -> Bytes {
    outcome::error(&Failure::new("files", refusal))
}

fn answer(lender: &mut Lender, request: &Bytes) -> Option<Bytes> {
    Some(match untag(request)? {
        (EXTENDED, body) => {
            encode_outcome(&lender.perform(Op::decode(&body)?).map_err(|e| e.raw_os_error()))
        }
        (tag, body) => {
            let ask = Ask::decode(tag, body)?;
            ask.encode_answer(asks::answer(lender.folder(), &ask))
        }
    })
}

/// Gives only this thread the rights of the program's user. Its real ids stay root's, which keeps
/// the program from signalling it.
#[expect(unsafe_code)]
fn act_as_user(boot: &Boot) -> io::Result<()> {
    // SAFETY: only unsharing the table of descriptors is unsound, and this does not.
    unsafe { unshare_unsafe(UnshareFlags::FS) }?;
    // The borrower's own umask is already applied to the modes that it asks for.
    umask(Mode::empty());
    if !boot.user_is_mapped_to_root {
        let Owner { uid, gid } = Owner::of(boot);
        set_thread_groups(&Vec::from_iter(boot.user.groups.iter().copied().map(Gid::from_raw)))?;
        set_thread_res_gid(None, gid, None)?;
        set_thread_res_uid(None, uid, None)?;
        // A change of ids resets this to the host's default.
        set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    }
    let mut sets = capabilities(None)?;
    sets.effective &= if boot.user.uid == 0 { ROOT_CAPABILITIES } else { CapabilitySet::empty() };
    Ok(set_capabilities(None, sets)?)
}
