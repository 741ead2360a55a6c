//! Limits each scope's database, including its temporary files, to its `size`.
//!
//! PostgreSQL has no quota, and a role can undo any setting or revocation in a database that it owns.
//! So a database is measured while it is in use, and its sessions are ended if it grows too far.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytesize::ByteSize;
use futures_util::FutureExt;
use parking_lot::Mutex;
use postgres_protocol::escape::escape_literal;
use purser_wire::storage::{Growth, Space};
use tokio::sync::Notify;
use tokio_util::sync::{CancellationToken, DropGuard};
use tracing::warn;

use super::Databases;
use super::backend::Backend;
use super::error::DatabaseError;
use super::server::{ANSWER_TIME, Server, within};

/// How often a database is measured while it has traffic or a running query.
const INTERVAL: Duration = Duration::from_millis(250);

/// The pause after a measurement has failed.
const RETRY_PAUSE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Gauges {
    /// By the name of the scope, each with the guard of the task that measures it.
    gauges: Mutex<HashMap<String, (Arc<Gauge>, DropGuard)>>,
    /// This connection stays open, so that measuring still works when the scopes have used up the
    /// server's connections.
    administrator: tokio::sync::Mutex<Option<Backend>>,
}

/// What is known of the size of one scope's database. Each of its sessions holds it.
#[derive(Default)]
pub(super) struct Gauge {
    scope: String,
    /// The name of the database and of its role, as an SQL literal.
    name: String,
    growth: Mutex<Growth>,
    used: Notify,
    /// Set while the database is past a bound. The text says which bound, and the remedy.
    complaint: Mutex<Option<String>>,
}

impl Gauge {
    pub(super) fn complaint(&self) -> Option<String> {
        self.complaint.lock().clone()
    }

    /// A session has carried bytes, in either direction, or a query is running.
    pub(super) fn note_use(&self) {
        self.used.notify_one();
    }
}

impl Gauges {
    pub(super) fn forget(&self, scope: &str) {
        self.gauges.lock().remove(scope);
    }
}

impl Databases {
    /// Lets a container open a session, unless the scope's sessions have been ended too often for
    /// growing the database.
    pub(super) async fn admit(
        self: &Arc<Self>,
        scope: &str,
        name: &str,
    ) -> Result<Arc<Gauge>, DatabaseError> {
        let start = || {
            let (scope, name) = (scope.into(), escape_literal(name));
            let gauge = Arc::new(Gauge { scope, name, ..Gauge::default() });
            let (checks, forgotten) =
                (self.clone().check_after_use(gauge.clone()), CancellationToken::new());
            actix::spawn(forgotten.clone().run_until_cancelled_owned(checks));
            (gauge, forgotten.drop_guard())
        };
        let gauge = self.gauges.gauges.lock().entry(scope.into()).or_insert_with(start).0.clone();
        if !gauge.growth.lock().is_measured() || gauge.complaint().is_some() {
            self.check(&gauge).await?;
        }
        match gauge.complaint().filter(|_| gauge.growth.lock().is_barred()) {
            Some(complaint) => Err(DatabaseError::Overfull(complaint)),
            None => Ok(gauge),
        }
    }

    async fn check_after_use(self: Arc<Self>, gauge: Arc<Gauge>) {
        loop {
            gauge.used.notified().await;
            tokio::time::sleep(INTERVAL).await;
            // This check also covers any use during the pause.
            gauge.used.notified().now_or_never();
            // The map and this loop hold one reference each, so any others are open sessions.
            if let Err(error) = self.check(&gauge).await
                && Arc::strong_count(&gauge) > 2
            {
                warn!(actor = "database", "cannot measure {}: {error}", gauge.scope);
                gauge.note_use();
                tokio::time::sleep(RETRY_PAUSE).await;
            }
        }
    }

    async fn check(&self, gauge: &Gauge) -> Result<(), DatabaseError> {
        let mut kept = self.gauges.administrator.lock().await;
        let check = async |mut admin: Backend| {
            within(ANSWER_TIME, self.enforce(&mut admin, gauge)).await.map(|()| admin)
        };
        // The server may have been restarted since the last check.
        if let Some(admin) = kept.take() {
            *kept = check(admin).await.ok();
        }
        if kept.is_none() {
            *kept = Some(check(self.server.administrator().await?).await?);
        }
        Ok(())
    }

    async fn enforce(&self, admin: &mut Backend, gauge: &Gauge) -> Result<(), DatabaseError> {
        let bytes = measure(admin, gauge).await?;
        let (scope, limit) = (&gauge.scope, self.ceilings.lock().size);
        let passed = if bytes > limit {
            Some(format!("which is more than `[database] size` of {}; raise that", ByteSize(limit)))
        } else if self.is_in_reserve().await? {
            Some("and the disk of `state_dir` is down to the vault's reserve; make room".into())
        } else {
            None
        };
        let complaint = passed.map(|passed| {
            format!(
                "the database of {scope} holds {}, {passed}, or delete data and run VACUUM, as in \
                 `purser db shell {scope}`",
                ByteSize(bytes)
            )
        });
        let with_shared = bytes.saturating_add(self.shared_bytes(admin).await?);
        let must_stop = gauge.growth.lock().must_stop(with_shared, complaint.is_some());
        *gauge.complaint.lock() = complaint;
        if let Some(complaint) = gauge.complaint().filter(|_| must_stop) {
            let sessions = format!("FROM pg_stat_activity WHERE usename = {}", gauge.name);
            let end = format!("SELECT pg_terminate_backend(pid) {sessions}");
            let ended = admin.query(&end).await;
            warn!(actor = "database", "its sessions are ended, since {complaint}");
            // The next measurement becomes the new baseline, so wait until no session can still write.
            let mut left = ended?.len();
            while left > 0 {
                tokio::time::sleep(INTERVAL / 10).await;
                left = admin.query(&end).await?.len();
            }
        }
        Ok(())
    }

    /// The bytes that any scope can write outside its database, as with `COMMENT ON DATABASE` or
    /// `NOTIFY`. Their writer is not known, so they count against no `size`, but their growth counts as
    /// growth of every scope.
    async fn shared_bytes(&self, admin: &mut Backend) -> Result<u64, DatabaseError> {
        let Server::Private(_) = &self.server else { return Ok(0) };
        let sql = "SELECT pg_tablespace_size('pg_global')
            + coalesce(sum((pg_stat_file('pg_notify/' || name, true)).size), 0)
            FROM pg_ls_dir('pg_notify') name";
        Ok(admin.query(sql).await?.concat().concat().parse().unwrap_or(0))
    }

    async fn is_in_reserve(&self) -> io::Result<bool> {
        let Server::Private(private) = &self.server else { return Ok(false) };
        let folder = private.socket_folder();
        Ok(tokio::task::spawn_blocking(move || Space::of(&folder)).await??.spare().is_none())
    }
}

/// The bytes that the scope takes. A running query keeps it in use, even if its client has left.
async fn measure(admin: &mut Backend, gauge: &Gauge) -> Result<u64, DatabaseError> {
    let name = &gauge.name;
    let sessions = format!("FROM pg_stat_activity WHERE usename = {name}");
    let sql = format!(
        "SELECT EXISTS (SELECT {sessions} AND (state LIKE 'idle%') IS NOT TRUE),
            current_setting('is_superuser'),
            CASE WHEN has_database_privilege(oid, 'CONNECT') THEN pg_database_size(oid) END
         FROM pg_database WHERE datname = {name}"
    );
    let row = admin.query(&sql).await?.pop().unwrap_or_default();
    let [is_running, is_superuser, bytes] = &row[..] else { return Ok(0) };
    // An owner can hide the size from an administrator who is no superuser.
    let bytes = bytes.parse().unwrap_or(u64::MAX);
    if is_running == "t" {
        gauge.note_use();
    }
    if is_superuser != "on" {
        return Ok(bytes);
    }
    // A temporary file's name has the pid of its process. A parallel query's files are in a folder,
    // `….fileset`.
    let temporary = format!(
        "WITH own AS (
            SELECT 'base/pgsql_tmp/' || name AS path FROM pg_ls_dir('base/pgsql_tmp', true, false) name
            WHERE substring(name FROM '[0-9]+') IN (SELECT pid::text {sessions}))
         SELECT sum((pg_stat_file(path, true)).size) FROM (TABLE own UNION ALL
            SELECT path || '/' || pg_ls_dir(path, true, false) FROM own WHERE path LIKE '%set') files"
    );
    let temporary = admin.query(&temporary).await?.concat().concat();
    Ok(bytes.saturating_add(temporary.parse().unwrap_or(0)))
}
