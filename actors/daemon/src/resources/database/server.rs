//! The Postgres server that holds the scopes: the private one, or an administrator's.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use secrecy::SecretString;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use super::backend::{Backend, Login, Socket};
use super::binding::Binding;
use super::error::DatabaseError;
use super::handshake::{self, BackendKey, Startup};
use super::private::{self, Private};
use super::tcp;
use crate::base::config::{ChannelBinding, DatabaseConfig, DatabaseUrl, VaultKey};
use crate::resources::vault::Vault;

/// The longest that an administrator's server may take to answer a login or a cancel.
pub(super) const ANSWER_TIME: Duration = Duration::from_secs(30);

/// The longest that a login waits for the private server to be made, or to recover from a crash.
const START_TIME: Duration = Duration::from_secs(5 * 60);
const START_POLL: Duration = Duration::from_millis(25);

pub(super) enum Server {
    Private(Private),
    External { url: DatabaseUrl, password_key: Option<VaultKey>, vault: Vault },
}

impl Server {
    pub(super) fn new(config: &DatabaseConfig, state_dir: &Path, vault: &Vault) -> Self {
        match config.clone() {
            DatabaseConfig::Private { programs } => {
                Self::Private(Private::new(state_dir, programs))
            }
            DatabaseConfig::External { url, password_key } => {
                Self::External { url, password_key, vault: vault.clone() }
            }
        }
    }

    pub(super) async fn administrator(&self) -> Result<Backend, DatabaseError> {
        let (user, database, password) = match self {
            Self::Private(_) => (private::ADMINISTRATOR, "postgres", None),
            Self::External { url, password_key: None, .. } => {
                (&*url.user, &*url.database, url.password.clone())
            }
            Self::External { url, password_key: Some(key), vault } => {
                let stored = vault.get(key.clone(), None, None).await;
                let stored = stored.map_err(|why| DatabaseError::Login(why.to_string()))?;
                (&*url.user, &*url.database, Some(SecretString::from(&*stored.expose_text())))
            }
        };
        let (password, startup) = (password.as_ref(), &Startup::default());
        self.log_in(&Login { user, database, password, startup }).await
    }

    pub(super) async fn log_in(&self, login: &Login<'_>) -> Result<Backend, DatabaseError> {
        let attempt = async || {
            let (socket, binding) = self.connect().await?;
            Backend::log_in(socket, &binding, login).await
        };
        let Self::Private(_) = self else { return within(ANSWER_TIME, attempt()).await };
        let attempts = async {
            loop {
                match attempt().await {
                    Err(error) if error.is_too_early() => tokio::time::sleep(START_POLL).await,
                    outcome => return outcome,
                }
            }
        };
        within(START_TIME, attempts).await
    }

    /// Returns once the server has acted, so that the cancel cannot hit the client's next query.
    pub(super) async fn cancel(&self, key: BackendKey) -> Result<(), DatabaseError> {
        let cancel = async {
            let (mut socket, _) = self.connect().await?;
            socket.write_all(&handshake::cancel_request(key)).await?;
            socket.flush().await?;
            socket.read_u8().await.ok();
            Ok(())
        };
        within(ANSWER_TIME, cancel).await
    }

    async fn connect(&self) -> Result<(Box<dyn Socket>, Binding), DatabaseError> {
        let socket = match self {
            Self::Private(private) => private.connect().await?,
            Self::External { url, .. } if url.host.starts_with('/') => {
                UnixStream::connect(socket_path(url.host.as_ref(), url.port)).await?
            }
            Self::External { url, .. } => return Ok(tcp::connect(url).await?),
        };
        let (reader, writer) = purser_wire::split(socket)?;
        Ok((Box::new(tokio::io::join(reader, writer)), Binding::default()))
    }

    /// The variables that tell libpq where the server is.
    pub(super) fn variables(&self) -> Vec<(&'static str, String)> {
        match self {
            Self::Private(private) => vec![
                ("PGHOST", private.socket_folder().display().to_string()),
                ("PGPORT", private::PORT.to_string()),
            ],
            Self::External { url, .. } => {
                let (host, port, mode) = (url.host.clone(), url.port, url.ssl_mode.name());
                let roots = url.root_certificates.as_ref().map(|file| file.display().to_string());
                let binding = Some(url.channel_binding).filter(|it| *it != ChannelBinding::Disable);
                [("PGHOST", host), ("PGPORT", port.to_string()), ("PGSSLMODE", mode.into())]
                    .into_iter()
                    .chain(binding.map(|mode| ("PGCHANNELBINDING", mode.name().into())))
                    .chain(roots.map(|file| ("PGSSLROOTCERT", file)))
                    .collect()
            }
        }
    }
}

pub(super) fn socket_path(folder: &Path, port: u16) -> PathBuf {
    folder.join(format!(".s.PGSQL.{port}"))
}

pub(super) async fn within<T>(
    limit: Duration,
    work: impl Future<Output = Result<T, DatabaseError>>,
) -> Result<T, DatabaseError> {
    tokio::time::timeout(limit, work).await.map_err(io::Error::from)?
}
