//! The sessions of old clients on HTTP.
//!
//! Any id is accepted until its client ends it, and the id itself holds the client's capabilities,
//! so sessions survive a restart. Only a log level and subscriptions are stored under it.

use std::cell::{OnceCell, RefCell};
use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::rc::{Rc, Weak};
use std::time::Duration;

use futures_util::FutureExt;
use hyper::header::HeaderValue;
use hyper::http::request::Parts;
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::{Instant, sleep};
use uuid::Uuid;

use super::session::Session;
use crate::{Capabilities, headers};

/// Clients often leave without ending their session. One with no request and no open stream for
/// this long is removed.
const IDLE: Duration = Duration::from_secs(60 * 60);
const EXPIRY_INTERVAL: Duration = Duration::from_secs(60);
const MAX_SESSIONS: usize = 1024;
const MAX_CLOSED: usize = 128;

pub(super) fn new_id(Capabilities(bits): Capabilities) -> HeaderValue {
    headers::encode(&format!("{}.{bits}", Uuid::new_v4()))
}

pub(super) fn capabilities(id: &HeaderValue) -> Capabilities {
    let bits = id.to_str().ok().and_then(|id| id.rsplit_once('.')?.1.parse().ok());
    Capabilities(bits.unwrap_or(0))
}

type Table = RefCell<HashMap<u64, Entry>>;

struct Entry {
    session: Rc<Session>,
    last_used: Instant,
}

impl Entry {
    fn has_stream(&self) -> bool {
        Rc::strong_count(&self.session) > 1
    }
}

#[derive(Default)]
pub(super) struct Sessions {
    hasher: RandomState,
    open: Rc<Table>,
    /// Those that were ended most recently.
    closed: RefCell<VecDeque<u64>>,
    /// Started with the first session.
    expiry: OnceCell<JoinHandle<()>>,
}

impl Sessions {
    /// Identifies a session on one path. Callers authorize by path, so knowing a session's id is not
    /// enough to use it. Requests with no session all count as one client.
    pub(super) fn client(&self, head: &Parts) -> u64 {
        self.hasher.hash_one((head.uri.path(), head.headers.get(headers::SESSION)))
    }

    pub(super) fn find(&self, client: u64) -> Option<Rc<Session>> {
        self.open.borrow_mut().get_mut(&client).map(|entry| {
            entry.last_used = Instant::now();
            entry.session.clone()
        })
    }

    pub(super) fn find_or_open(&self, client: u64) -> Rc<Session> {
        self.find(client).unwrap_or_else(|| {
            self.expiry.get_or_init(|| spawn_local(expire(Rc::downgrade(&self.open))));
            let (mut open, session) = (self.open.borrow_mut(), Session::new());
            if open.len() >= MAX_SESSIONS {
                let oldest = open.iter().min_by_key(|(_, it)| (it.has_stream(), it.last_used));
                oldest.map(|(client, _)| *client).map(|client| open.remove(&client));
            }
            open.insert(client, Entry { session: session.clone(), last_used: Instant::now() });
            session
        })
    }

    pub(super) fn close(&self, client: u64) {
        self.open.borrow_mut().remove(&client);
        let mut closed = self.closed.borrow_mut();
        closed.truncate(MAX_CLOSED - 1);
        closed.push_front(client);
    }

    pub(super) fn was_closed(&self, head: &Parts) -> bool {
        head.headers.contains_key(headers::SESSION)
            && self.closed.borrow().contains(&self.client(head))
    }
}

/// Removes idle sessions, which ends their subscriptions, until the table is dropped.
async fn expire(table: Weak<Table>) {
    while let Some(table) = sleep(EXPIRY_INTERVAL).map(|()| table.upgrade()).await {
        table.borrow_mut().retain(|_, entry| {
            if entry.has_stream() {
                entry.last_used = Instant::now();
            }
            entry.last_used.elapsed() < IDLE
        });
    }
}
