//! Database scopes: one Postgres database and one role for each, made at its first connection.
//!
//! The role and the database share a random name, which the store keeps. Each daemon generates a
//! new password for the role, and keeps it only in memory.

mod backend;
mod binding;
mod ceiling;
mod error;
mod handshake;
mod private;
mod scope;
mod server;
mod session;
mod tcp;

use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use postgres_protocol::escape::{escape_identifier, escape_literal};
use postgres_protocol::password::scram_sha_256;
use purser_wire::payload::secret::Secret;
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Serialize};
use tracing::info;

use self::backend::{Backend, Login};
use self::ceiling::{Gauge, Gauges};
use self::error::{DatabaseError, Refusal};
use self::handshake::Startup;
pub use self::private::PrivateData;
pub(crate) use self::scope::DatabaseScope;
use self::server::{Server, within};
pub(crate) use self::session::Sessions;
use crate::base::config::{Config, DatabaseCeilings};
use crate::base::store::{Store, random};
use crate::resources::vault::Vault;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DatabaseRow {
    /// The scope's name, which says which agent or tool owns the database.
    pub scope: String,
    /// The name of its database and its role on the server.
    pub database: String,
    /// Its size on the server's disk.
    pub bytes: u64,
    /// The most that it may hold.
    #[serde(default)]
    pub limit: u64,
    /// How many sessions it has.
    pub connections: u64,
}

/// The longest that making or dropping a scope may take.
const CHANGE_TIME: Duration = Duration::from_secs(2 * 60);

pub(crate) struct Databases {
    server: Server,
    store: Store,
    /// By the name of the scope.
    roles: Mutex<HashMap<String, Arc<RoleLock>>>,
    pub(crate) ceilings: Mutex<DatabaseCeilings>,
    gauges: Gauges,
}

/// A scope's role, locked while the scope is created or dropped. Each scope has its own lock,
/// because one of its open transactions can block either operation.
type RoleLock = tokio::sync::Mutex<Option<Arc<Role>>>;

/// A role that has been set up. Its database has the same name.
struct Role {
    name: String,
    password: SecretString,
    connections: u32,
}

impl Databases {
    pub(crate) fn new(config: &Config, vault: &Vault, store: Store) -> Arc<Self> {
        let server = Server::new(&config.database, &config.state_dir, vault);
        let ceilings = Mutex::new(config.database_ceilings);
        Arc::new(Self {
            server,
            store,
            roles: Mutex::default(),
            ceilings,
            gauges: Gauges::default(),
        })
    }

    /// Logs in for a container. The inner error is the server's refusal of this one session, such
    /// as for a bad setting or too many connections.
    async fn open(
        self: &Arc<Self>,
        scope: &DatabaseScope,
        startup: &Startup,
    ) -> Result<Result<(Backend, Arc<Gauge>), Refusal>, DatabaseError> {
        let log_in = async |Role { name, password, .. }: &Role| {
            let login = Login { user: name, database: name, password: Some(password), startup };
            self.server.log_in(&login).await
        };
        let connections = self.ceilings.lock().connections;
        let role = self.role(scope.as_str(), |known| known.connections == connections).await?;
        let gauge = self.admit(scope.as_str(), &role.name).await?;
        let mut outcome = log_in(&role).await;
        // A role may change its own password, and an administrator may drop anything.
        if outcome.as_ref().is_err_and(DatabaseError::is_stale_login) {
            let repaired = self.role(scope.as_str(), |known| !Arc::ptr_eq(known, &role)).await?;
            outcome = log_in(&repaired).await;
        }
        match outcome {
            Err(error) if error.is_stale_login() => Err(error),
            Err(DatabaseError::Refused(refusal)) if refusal.is_past_connections_of(&role.name) => {
                Err(DatabaseError::TooManySessions(connections))
            }
            Err(DatabaseError::Refused(refusal)) => Ok(Err(refusal)),
            outcome => outcome.map(|backend| Ok((backend, gauge))),
        }
    }

    fn role_lock(&self, scope: &str) -> Arc<RoleLock> {
        self.roles.lock().entry(scope.to_owned()).or_default().clone()
    }

    /// Returns the scope's cached role if it `is_good`, and otherwise sets the role up again.
    async fn role(
        &self,
        scope: &str,
        is_good: impl Fn(&Arc<Role>) -> bool,
    ) -> Result<Arc<Role>, DatabaseError> {
        let role_lock = self.role_lock(scope);
        let mut known = role_lock.lock().await;
        let password = match &*known {
            Some(role) if is_good(role) => return Ok(role.clone()),
            // Keep the password, because a concurrent login may be using it.
            Some(role) => role.password.clone(),
            None => hex::encode(random::<32>()).into(),
        };
        let administrator = self.server.administrator().await?;
        let role = within(CHANGE_TIME, self.prepare(administrator, scope, password)).await?;
        Ok(known.insert(Arc::new(role)).clone())
    }

    /// Creates the role and the database if they are missing, so it also completes an interrupted
    /// setup.
    async fn prepare(
        &self,
        mut admin: Backend,
        scope: &str,
        password: SecretString,
    ) -> Result<Role, DatabaseError> {
        let key = scope.to_owned();
        let name = self.store.run(move |tables| tables.name_database(&key)).await?;
        // The server may log the statement, so send the SCRAM verifier instead of the password.
        let secret = password.clone();
        let derive = move || escape_literal(&scram_sha_256(secret.expose_secret().as_bytes()));
        let verifier = tokio::task::spawn_blocking(derive).await.map_err(std::io::Error::from)?;

        let (it, text) = (escape_identifier(&name), escape_literal(&name));
        if admin.query(&format!("SELECT FROM pg_roles WHERE rolname = {text}")).await?.is_empty() {
            // An administrator who is not a superuser must be a member of a role to give it a
            // database.
            admin.query(&format!("CREATE ROLE {it}; GRANT {it} TO CURRENT_USER")).await?;
        }
        if admin.query(&format!("SELECT FROM pg_database WHERE datname = {text}")).await?.is_empty()
        {
            // template1 may hold anything, such as an extension that reaches other databases.
            let options = "TEMPLATE template0 ALLOW_CONNECTIONS false";
            admin.query(&format!("CREATE DATABASE {it} OWNER {it} {options}")).await?;
            info!(actor = "database", "made the database of {scope}");
        }
        let connections = self.ceilings.lock().connections;
        let open = format!(
            "REVOKE ALL ON DATABASE {it} FROM PUBLIC;
             ALTER DATABASE {it} ALLOW_CONNECTIONS true CONNECTION LIMIT -1;
             ALTER ROLE {it} LOGIN CONNECTION LIMIT {connections} PASSWORD {verifier}"
        );
        admin.query(&open).await?;
        Ok(Role { name, password, connections })
    }

    /// The scopes that have a database on the server. If none was ever made, no server is started.
    pub(crate) async fn list(&self) -> Result<Vec<DatabaseRow>, DatabaseError> {
        let names = self.store.run(|tables| tables.database_names()).await?;
        if names.is_empty() {
            return Ok(Vec::new());
        }
        let listed: Vec<_> = names.iter().map(|(_, name)| escape_literal(name)).collect();
        let sql = format!(
            "SELECT datname, pg_database_size(oid), pg_stat_get_db_numbackends(oid)
             FROM pg_database WHERE datname IN ({})",
            listed.join(", ")
        );
        let found = within(CHANGE_TIME, self.server.administrator().await?.query(&sql)).await?;
        let row = |(scope, database): (String, String)| {
            let found = found.iter().find(|row| row.first() == Some(&database))?;
            let number = |column: usize| found.get(column)?.parse().ok();
            let (bytes, limit) = (number(1)?, self.ceilings.lock().size);
            Some(DatabaseRow { bytes, limit, connections: number(2)?, scope, database })
        };
        Ok(names.into_iter().filter_map(row).collect())
    }

    pub(crate) async fn get(&self, scope: &str) -> Result<DatabaseRow, DatabaseError> {
        let row = self.list().await?.into_iter().find(|row| row.scope == scope);
        row.ok_or_else(|| DatabaseError::Missing(scope.to_owned()))
    }

    /// The variables with which libpq logs in as the scope's role. Logging in as the administrator
    /// would run the tool's functions and triggers with the administrator's rights.
    pub(crate) async fn login(
        &self,
        scope: &str,
    ) -> Result<BTreeMap<String, Secret>, DatabaseError> {
        self.get(scope).await?;
        let Role { name, password, .. } = &*self.role(scope, |_| false).await?;
        let own =
            [("PGUSER", &**name), ("PGDATABASE", name), ("PGPASSWORD", password.expose_secret())];
        let server = self.server.variables();
        let all = server.iter().map(|(name, value)| (*name, &**value)).chain(own);
        Ok(all.map(|(name, value)| (name.to_owned(), Secret::from_text(value))).collect())
    }

    /// Ends the scope's sessions, and erases its database and its role.
    pub(crate) async fn delete(&self, scope: &str) -> Result<(), DatabaseError> {
        let name = self.get(scope).await?.database;
        let role_lock = self.role_lock(scope);
        let mut known = role_lock.lock().await;
        *known = None;
        let (it, text) = (escape_identifier(&name), escape_literal(&name));
        let mut admin = self.server.administrator().await?;
        let erase = async {
            // End the sessions first. FORCE would wait for a lock that one of them may hold.
            let sessions = format!("pg_stat_activity WHERE usename = {text}");
            admin.query(&format!("SELECT pg_terminate_backend(pid) FROM {sessions}")).await?;
            // The owner may have marked the database as a template, which cannot be dropped.
            let sql = format!("SELECT FROM pg_database WHERE datname = {text} AND datistemplate");
            if !admin.query(&sql).await?.is_empty() {
                admin.query(&format!("ALTER DATABASE {it} IS_TEMPLATE false")).await?;
            }
            admin.query(&format!("DROP DATABASE {it} WITH (FORCE)")).await?;
            admin.query(&format!("DROP ROLE {it}")).await
        };
        within(CHANGE_TIME, erase).await?;
        self.gauges.forget(scope);
        info!(actor = "database", "dropped the database of {scope}");
        Ok(())
    }

    /// Writes a consistent copy of the private server's data to [`PrivateData::PATH`] in `folder`.
    pub(crate) async fn snapshot(&self, folder: &Path) -> Result<(), DatabaseError> {
        match &self.server {
            Server::Private(private) if private.has_data() => {
                // This starts the server, and waits out its recovery.
                self.server.administrator().await?;
                private.copy_to(&folder.join(PrivateData::PATH)).await
            }
            _ => Ok(()),
        }
    }

    pub(crate) async fn shut_down(&self) {
        if let Server::Private(private) = &self.server {
            private.shut_down().await;
        }
    }
}
