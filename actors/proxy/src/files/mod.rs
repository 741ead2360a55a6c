//! Live files. With [`serve`] this container is the *lender* of one of its folders. With [`mount`] it
//! is the *borrower*, and sees another's folder through FUSE. A [`split`] folder uses both at once.
//!
//! Each runs on its own threads. The proxy's main thread only relays frames.

mod mount;
mod serve;

use std::cell::RefCell;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::{Arc, mpsc};

use anyhow::Context;
use bytes::Bytes;
use purser_wire::payload::ContainerPath;
use purser_wire::payload::boot::Boot;
use purser_wire::{Events, Scope};
use tokio::sync::oneshot;

pub(crate) use self::mount::forget_all;
use self::mount::{Job, Mounter};
pub(crate) use self::serve::split::SecretName;
use self::serve::{Secrets, split};
use crate::process::Owner;

/// Answers mount and serve requests. A request is finished with no answer if it does not decode, or
/// if it is a serve that comes before a begin has said where the secrets are.
pub(crate) struct Files {
    boot: Boot,
    mounter: Option<Arc<Mounter>>,
    secrets: RefCell<Option<Secrets>>,
    split_folders: RefCell<Vec<Arc<OwnedFd>>>,
    saver: RefCell<Saver>,
}

/// Writes the files that the split folders have in memory to their volumes, unless they hold a token.
#[derive(Default)]
pub(crate) struct Saver(Vec<mpsc::Sender<Job>>);

/// How the program's work ended before a save.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Ending {
    Finished,
    /// The program may have been between writing a new token and renaming the file.
    CutOff,
}

impl Saver {
    /// Returns a line for each file that stays in memory.
    pub(crate) async fn save(&self, ending: Ending) -> Vec<String> {
        let mut lines = Vec::new();
        for jobs in &self.0 {
            let (reply, saved) = oneshot::channel();
            jobs.send(Job::Save(ending, reply)).ok();
            lines.extend(saved.await.unwrap_or_default());
        }
        lines
    }
}

impl Files {
    /// Takes ownership of the inherited mount socket, so call it only once.
    pub(crate) fn new(boot: &Boot) -> Self {
        let (secrets, split_folders, saver) = Default::default();
        Self { boot: boot.clone(), mounter: Mounter::inherit(boot), secrets, split_folders, saver }
    }

    pub(crate) fn split_folders(&self) -> &[ContainerPath] {
        &self.boot.split_folders
    }

    /// Mounts over one of the [`split_folders`](Self::split_folders), and returns the folder in
    /// memory that holds its `secrets`. From then on the main thread can open nothing below `path`.
    pub(crate) fn split(
        &self,
        path: &ContainerPath,
        secrets: Vec<SecretName>,
    ) -> anyhow::Result<File> {
        let mounter = self.mounter.as_ref().context("the runtime makes no FUSE mounts")?;
        let (volume, memory, jobs) = split::mount(path, secrets, mounter, &self.boot)?;
        self.split_folders.borrow_mut().push(volume.into());
        self.saver.borrow_mut().0.push(jobs);
        Ok(memory)
    }

    /// Call it after the last [`split`](Self::split).
    pub(crate) fn take_saver(&self) -> Saver {
        self.saver.take()
    }

    /// Allows serve requests from now on. `files` are the paths of the program's secrets.
    pub(crate) fn begun(&self, files: Vec<ContainerPath>) {
        self.secrets.replace(Some(Secrets { files, split_folders: self.split_folders.take() }));
    }

    pub(crate) fn mount(&self, request: &Bytes, scope: Scope, events: Events) {
        if let Ok(request) = serde_json::from_slice(request) {
            let (mounter, owner) = (self.mounter.clone(), Owner::in_mounts(&self.boot));
            actix::spawn(mount::mount(request, mounter, owner, scope, events));
        }
    }

    pub(crate) fn serve(&self, request: &Bytes, scope: Scope, events: Events) {
        if let (Ok(request), Some(secrets)) =
            (serde_json::from_slice(request), &*self.secrets.borrow())
        {
            actix::spawn(serve::serve(request, self.boot.clone(), secrets.clone(), scope, events));
        }
    }
}
