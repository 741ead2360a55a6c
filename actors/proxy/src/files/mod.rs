//! Live files. With [`serve`] this container is the *lender* of one of its folders. With [`mount`] it
//! is the *borrower*, and sees another's folder through FUSE. A [`split`] folder uses both at once.
//!
//! Each runs on its own threads. The proxy's main thread only relays frames.

mod mount;
mod serve;

use std::cell::RefCell;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use anyhow::Context;
use bytes::Bytes;
use purser_wire::payload::ContainerPath;
use purser_wire::payload::boot::Boot;
use purser_wire::{Events, Scope};

use self::mount::Mounter;
pub(crate) use self::mount::forget_all;
pub(crate) use self::serve::split::SecretName;
use self::serve::{Secrets, split};
use crate::process::Owner;

/// Answers the two endpoints. A request that does not decode, or a serve before a begin has said
/// where the secrets are, is finished with no answer.
pub(crate) struct Files {
    boot: Boot,
    mounter: Option<Arc<Mounter>>,
    secrets: RefCell<Option<Secrets>>,
    split_folders: RefCell<Vec<Arc<OwnedFd>>>,
}

impl Files {
    /// Call it once.
    pub(crate) fn new(boot: &Boot) -> Self {
        let (secrets, split_folders) = Default::default();
        Self { boot: boot.clone(), mounter: Mounter::inherit(boot), secrets, split_folders }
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
        let (volume, memory) = split::mount(path, secrets, mounter, &self.boot)?;
        self.split_folders.borrow_mut().push(volume.into());
        Ok(memory)
    }

    /// `files` hold the program's secrets.
    pub(crate) fn begun(&self, files: Vec<ContainerPath>) {
        self.secrets.replace(Some(Secrets { files, split_folders: self.split_folders.take() }));
    }

    pub(crate) fn mount(&self, request: &Bytes, scope: Scope, events: Events) {
        if let Ok(request) = serde_json::from_slice(request) {
            let (mounter, owner) = (self.mounter.clone(), Owner::of(&self.boot));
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
