//! Keeps connections that have shown no token from using up a listener's file descriptors.

use std::collections::VecDeque;
use std::future::pending;
use std::time::{Duration, Instant};

use rustix::process::{Resource, getrlimit};
use tokio::sync::watch;

/// Unauthenticated connections may use an eighth of the process's descriptors, and at most this many.
const MAX_CONNECTIONS: u64 = 1024;
const LOG_INTERVAL: Duration = Duration::from_secs(60);

/// The connections of one listener that have shown no token yet, oldest first.
pub struct Unauthenticated {
    time_limit: Duration,
    connections: VecDeque<watch::Sender<State>>,
    last_logged: Option<Instant>,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Waiting,
    Authenticated,
    Evicted,
}

impl Unauthenticated {
    /// Each connection has `time_limit` to show a token.
    pub fn new(time_limit: Duration) -> Self {
        Self { time_limit, connections: VecDeque::new(), last_logged: None }
    }

    /// Adds a connection. If there are too many, the oldest expires, so that idle ones cannot keep
    /// a real client out. The future resolves when this connection expires, and the caller must
    /// then close the connection.
    pub async fn admit(&mut self) -> (Admission, impl Future<Output = ()> + use<>) {
        // Earlier connections get to read their token, or to close, before the next is accepted.
        tokio::task::yield_now().await;
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let limit = (descriptors / 8).min(MAX_CONNECTIONS) as usize;
        self.connections.retain(|it| !it.is_closed() && *it.borrow() == State::Waiting);
        if self.connections.len() >= limit {
            self.evict_oldest(limit);
        }

        let (sender, mut state) = watch::channel(State::Waiting);
        self.connections.push_back(sender.clone());
        let time_limit = self.time_limit;
        let expired = async move {
            tokio::time::timeout(time_limit, state.changed()).await.ok();
            if *state.borrow() == State::Authenticated {
                pending().await
            }
        };
        (Admission(sender), expired)
    }

    fn evict_oldest(&mut self, limit: usize) {
        if self.last_logged.is_none_or(|last| last.elapsed() >= LOG_INTERVAL) {
            self.last_logged = Some(Instant::now());
            tracing::warn!(
                actor = "connection",
                "{limit} connections have shown no token, so each new one closes the oldest; this is logged once a minute"
            );
        }
        self.connections.pop_front().map(|oldest| oldest.send_replace(State::Evicted));
    }
}

/// One connection's entry in [`Unauthenticated`].
#[derive(Clone)]
pub struct Admission(watch::Sender<State>);

impl Admission {
    /// Records that the connection has shown a valid token. It then never expires.
    pub fn authenticate(&self) {
        self.0.send_replace(State::Authenticated);
    }

    pub fn is_authenticated(&self) -> bool {
        *self.0.borrow() == State::Authenticated
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::timeout;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_connection_expires_at_the_time_limit_unless_it_has_shown_a_token() {
        let limit = Duration::from_secs(5);
        let mut all = Unauthenticated::new(limit);
        let ((_idle, idle_expired), (real, real_expired)) = (all.admit().await, all.admit().await);
        real.authenticate();
        assert!(timeout(2 * limit, idle_expired).await.is_ok());
        assert!(timeout(2 * limit, real_expired).await.is_err());
    }
}
