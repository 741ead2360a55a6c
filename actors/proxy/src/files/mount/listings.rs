//! Open folders. Each is listed when it is opened, and again on any later read from its start.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use fuser::Errno;

use super::cache::Stamp;
use super::convert::KERNEL_TTL;
use super::remote::Result;
use super::view::{Listing, View, locked};

#[derive(Default)]
pub(super) struct Listings {
    open: Mutex<HashMap<u64, OpenFolder>>,
    opened: AtomicU64,
}

#[derive(Clone)]
struct OpenFolder {
    listing: Arc<Listing>,
    /// When the listing was fetched. `None` once it has been read.
    unread: Option<Stamp>,
}

impl Listings {
    /// Returns the folder's handle.
    pub(super) fn open(&self, view: &View, id: u64) -> Result<u64> {
        let (unread, listing) = (Some(Stamp::now()), view.names(id)?.into());
        let handle = self.opened.fetch_add(1, Ordering::Relaxed);
        locked(&self.open).insert(handle, OpenFolder { listing, unread });
        Ok(handle)
    }

    pub(super) fn read(
        &self,
        view: &View,
        id: u64,
        handle: u64,
        offset: u64,
    ) -> Result<Arc<Listing>> {
        let mut open = locked(&self.open).get(&handle).cloned().ok_or(Errno::EBADF)?;
        if offset == 0 {
            if !open.unread.take().is_some_and(|made| made.is_fresh_for(KERNEL_TTL, Stamp::now())) {
                open.listing = view.names(id)?.into();
            }
            locked(&self.open).insert(handle, open.clone());
        }
        Ok(open.listing)
    }

    pub(super) fn close(&self, handle: u64) {
        locked(&self.open).remove(&handle);
    }
}
