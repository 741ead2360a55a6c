//! The sessions of old clients on HTTP.
//!
//! Any id is accepted until its client ends it, and the id itself holds the client's capabilities,
//! so a restart of the server strands nobody. Only a log level and subscriptions are stored under it.

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::rc::Rc;
use std::time::{Duration, Instant};

use hyper::header::HeaderValue;
use hyper::http::request::Parts;
use uuid::Uuid;

use super::session::Session;
use crate::{Abilities, headers};

/// Clients often leave without a word. One that has no stream open is forgotten after this.
const IDLE: Duration = Duration::from_secs(60 * 60);
const MAX_SESSIONS: usize = 1024;
const MAX_CLOSED: usize = 128;

thread_local! {
    static KEY: RandomState = RandomState::new();
    static SESSIONS: RefCell<HashMap<u64, (Rc<Session>, Instant)>> = RefCell::default();
    /// The latest that were ended.
    static CLOSED: RefCell<VecDeque<u64>> = RefCell::default();
}

pub(super) fn new_id(Abilities(bits): Abilities) -> HeaderValue {
    headers::encode(&format!("{}.{bits}", Uuid::new_v4()))
}

pub(super) fn abilities(id: &HeaderValue) -> Abilities {
    let bits = id.to_str().ok().and_then(|id| id.rsplit_once('.')?.1.parse().ok());
    Abilities(bits.unwrap_or(0))
}

/// Names a session on one path. Callers authorize by path, so knowing a session's id is not enough
/// to act in it. With no session, all who may use the path are one client.
pub(super) fn client(head: &Parts) -> u64 {
    KEY.with(|key| key.hash_one((head.uri.path(), head.headers.get(headers::SESSION))))
}

pub(super) fn find(client: u64) -> Option<Rc<Session>> {
    SESSIONS.with_borrow_mut(|sessions| {
        let (session, used) = sessions.get_mut(&client)?;
        *used = Instant::now();
        Some(session.clone())
    })
}

pub(super) fn open(client: u64) -> Rc<Session> {
    find(client).unwrap_or_else(|| {
        SESSIONS.with_borrow_mut(|sessions| {
            let has_stream = |session| Rc::strong_count(session) > 1;
            let oldest = sessions.iter().min_by_key(|(_, (it, used))| (has_stream(it), *used));
            let surplus =
                oldest.map(|(client, _)| *client).filter(|_| sessions.len() >= MAX_SESSIONS);
            sessions.retain(|client, (session, used)| {
                Some(*client) != surplus && (Rc::strong_count(session) > 1 || used.elapsed() < IDLE)
            });
            sessions.entry(client).or_insert((Session::new(), Instant::now())).0.clone()
        })
    })
}

pub(super) fn close(head: &Parts) {
    let client = client(head);
    SESSIONS.with_borrow_mut(|sessions| sessions.remove(&client));
    CLOSED.with_borrow_mut(|closed| {
        closed.truncate(MAX_CLOSED - 1);
        closed.push_front(client);
    });
}

pub(super) fn was_closed(head: &Parts) -> bool {
    head.headers.contains_key(headers::SESSION)
        && CLOSED.with_borrow(|closed| closed.contains(&client(head)))
}
