//! Open folders. Each is listed when it is opened, and again when it is read from its start any later.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use fuser::Errno;

use super::cache::Stamp;
use super::convert::MOMENT;
use super::remote::Result;
use super::view::{Listing, View, hold};

#[derive(Default)]
pub(super) struct Listings {
    open: Mutex<HashMap<u64, OpenFolder>>,
    opened: AtomicU64,
}

#[derive(Clone)]
struct OpenFolder {
    listing: Arc<Listing>,
    /// When it was made, until its start is read.
    unread: Option<Stamp>,
}

impl Listings {
    /// Returns the folder's handle.
    pub(super) fn open(&self, view: &View, id: u64) -> Result<u64> {
        let (unread, listing) = (Some(Stamp::now()), view.list(id)?.into());
        let handle = self.opened.fetch_add(1, Ordering::Relaxed);
        hold(&self.open).insert(handle, OpenFolder { listing, unread });
        Ok(handle)
    }

    pub(super) fn read(
        &self,
        view: &View,
        id: u64,
        handle: u64,
        offset: u64,
    ) -> Result<Arc<Listing>> {
        let mut open = hold(&self.open).get(&handle).cloned().ok_or(Errno::EBADF)?;
        if offset == 0 {
            if !open.unread.take().is_some_and(|made| made.holds_for(MOMENT, Stamp::now())) {
                open.listing = view.list(id)?.into();
            }
            hold(&self.open).insert(handle, open.clone());
        }
        Ok(open.listing)
    }

    pub(super) fn close(&self, handle: u64) {
        hold(&self.open).remove(&handle);
    }
}
