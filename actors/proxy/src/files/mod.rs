//! Live files: [`serve`] lends a folder of this container, and [`mount`] shows one that is lent.
//!
//! Each has threads of its own, from its request on. The proxy's own thread only moves frames.

mod mount;
mod serve;

use std::cell::RefCell;
use std::sync::Arc;

use bytes::Bytes;
use purser_wire::payload::ContainerPath;
use purser_wire::payload::boot::Boot;
use purser_wire::{Events, Scope};

use self::mount::Mounter;
pub(crate) use self::mount::forget_all;
use crate::process::Owner;

/// Answers the two endpoints. A request that does not decode, or a serve before a begin has said
/// where the secrets are, gets a bare finish.
pub(crate) struct Files {
    boot: Boot,
    mounter: Option<Arc<Mounter>>,
    secrets: RefCell<Option<Vec<ContainerPath>>>,
}

impl Files {
    /// Call it once.
    pub(crate) fn new(boot: &Boot) -> Self {
        Self { boot: boot.clone(), mounter: Mounter::inherit(boot), secrets: RefCell::default() }
    }

    /// `secrets` are the files that hold the program's secrets.
    pub(crate) fn begun(&self, secrets: Vec<ContainerPath>) {
        self.secrets.replace(Some(secrets));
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
