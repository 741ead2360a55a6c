//! Where the database scopes are kept.

use std::path::PathBuf;
use std::str::FromStr;

use percent_encoding::percent_decode_str;
use secrecy::{ExposeSecret, SecretString};
use url::Url;

use super::VaultKey;

/// The `[database]` table.
#[derive(Clone, Debug, PartialEq)]
pub enum DatabaseConfig {
    /// On a server that Purser runs.
    Private {
        /// The folder of `initdb` and `postgres`; by default the usual places are searched.
        programs: Option<PathBuf>,
    },
    /// On an administrator's server.
    External {
        /// The server, and a user who may create roles and databases.
        url: DatabaseUrl,
        password_key: Option<VaultKey>,
    },
}

/// The keys of `[database]` that limit each scope. A reload may change them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DatabaseCeilings {
    /// In bytes.
    pub size: u64,
    /// The server enforces this, so a query that continues after its client has left counts too.
    pub connections: u32,
}

impl DatabaseCeilings {
    pub const DEFAULT: Self = Self { size: 10 << 30, connections: 100 };
}

/// A libpq connection URL with one host.
#[derive(Clone, Debug)]
pub struct DatabaseUrl {
    /// A name, an address, or the folder of a Unix socket.
    pub(crate) host: String,
    pub(crate) port: u16,
    pub(crate) user: String,
    /// As written in the URL.
    pub password: Option<SecretString>,
    pub(crate) database: String,
    pub(crate) ssl_mode: SslMode,
    pub(crate) channel_binding: ChannelBinding,
    /// The file that `sslrootcert` names.
    pub root_certificates: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SslMode {
    Disable,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

impl SslMode {
    const ALL: [Self; 5] =
        [Self::Disable, Self::Prefer, Self::Require, Self::VerifyCa, Self::VerifyFull];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Disable => "disable",
            Self::Prefer => "prefer",
            Self::Require => "require",
            Self::VerifyCa => "verify-ca",
            Self::VerifyFull => "verify-full",
        }
    }
}

/// Whether a login must prove that the TLS session ends at the server that knows the password.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum ChannelBinding {
    #[default]
    Disable,
    Prefer,
    Require,
}

impl ChannelBinding {
    const ALL: [Self; 3] = [Self::Disable, Self::Prefer, Self::Require];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Disable => "disable",
            Self::Prefer => "prefer",
            Self::Require => "require",
        }
    }
}

/// Why a database URL is invalid. No message quotes the URL, which may hold a password.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum InvalidDatabaseUrl {
    #[error(
        "this is no Postgres URL with a user and one host; write postgres://USER@HOST:5432/DATABASE, with any of `@/?#%` in a part percent-encoded"
    )]
    Form,
    /// An unknown parameter. Ignoring it could drop a protection that the user asked for.
    #[error(
        "the URL has a parameter that Purser lacks; keep only host, port, user, password, dbname, sslmode, sslrootcert and channel_binding"
    )]
    Parameter,
    #[error("unknown `sslmode`; use disable, prefer, require, verify-ca or verify-full")]
    SslMode,
    #[error("unknown `channel_binding`; use disable, prefer or require")]
    ChannelBinding,
    #[error(
        "`channel_binding=require` needs TLS; name a host, and use sslmode=require or stronger"
    )]
    NothingToBind,
    /// `verify-ca` without `sslrootcert`. That would accept any certificate from a public issuer.
    #[error("`verify-ca` needs an issuer; add sslrootcert=FILE, or use verify-full")]
    NoIssuer,
}

impl FromStr for DatabaseUrl {
    type Err = InvalidDatabaseUrl;

    fn from_str(text: &str) -> Result<Self, InvalidDatabaseUrl> {
        use InvalidDatabaseUrl::{Form, NoIssuer, Parameter};
        let decode = |part: &str| match percent_decode_str(part).decode_utf8() {
            Ok(text) if !text.contains('\0') => Ok(text.into_owned()),
            _ => Err(Form),
        };
        // libpq, unlike other readers of URLs, allows a user with no host.
        let url = Url::parse(&text.replacen("@/", "@localhost/", 1)).map_err(|_| Form)?;
        let mut parsed = Self {
            host: decode(url.host_str().unwrap_or_default().trim_matches(['[', ']']))?,
            port: url.port().unwrap_or(5432),
            user: decode(url.username())?,
            password: url.password().map(decode).transpose()?.map(Into::into),
            database: decode(url.path().trim_start_matches('/'))?,
            ssl_mode: SslMode::Prefer,
            channel_binding: ChannelBinding::Disable,
            root_certificates: None,
        };
        let mut wants_system_roots = false;
        for pair in url.query().unwrap_or_default().split('&').filter(|pair| !pair.is_empty()) {
            let (name, value) = pair.split_once('=').ok_or(Form)?;
            let value = decode(value)?;
            match name {
                "host" => parsed.host = value,
                "port" => parsed.port = value.parse().map_err(|_| Form)?,
                "user" => parsed.user = value,
                "password" => parsed.password = Some(value.into()),
                "dbname" => parsed.database = value,
                "sslmode" => {
                    let mode = SslMode::ALL.into_iter().find(|mode| mode.name() == value);
                    parsed.ssl_mode = mode.ok_or(InvalidDatabaseUrl::SslMode)?;
                }
                "channel_binding" => {
                    let mode = ChannelBinding::ALL.into_iter().find(|mode| mode.name() == value);
                    parsed.channel_binding = mode.ok_or(InvalidDatabaseUrl::ChannelBinding)?;
                }
                "sslrootcert" if value == "system" => wants_system_roots = true,
                "sslrootcert" => parsed.root_certificates = Some(value.into()),
                _ => return Err(Parameter),
            }
        }
        if wants_system_roots {
            parsed.ssl_mode = SslMode::VerifyFull;
        }
        if parsed.database.is_empty() {
            parsed.database = "postgres".into();
        }
        let is_postgres = matches!(url.scheme(), "postgres" | "postgresql");
        let has_one_host = !parsed.host.is_empty() && !parsed.host.contains(',');
        if !is_postgres || !has_one_host || parsed.user.is_empty() || url.fragment().is_some() {
            return Err(Form);
        }
        if parsed.ssl_mode == SslMode::VerifyCa && parsed.root_certificates.is_none() {
            return Err(NoIssuer);
        }
        let has_no_tls = parsed.ssl_mode == SslMode::Disable || parsed.host.starts_with('/');
        if parsed.channel_binding == ChannelBinding::Require && has_no_tls {
            return Err(InvalidDatabaseUrl::NothingToBind);
        }
        Ok(parsed)
    }
}

impl PartialEq for DatabaseUrl {
    fn eq(&self, other: &Self) -> bool {
        let [one, other] = [self, other].map(|url| {
            let Self {
                host,
                port,
                user,
                password,
                database,
                ssl_mode,
                channel_binding,
                root_certificates,
            } = url;
            let password = password.as_ref().map(ExposeSecret::expose_secret);
            (host, port, user, password, database, ssl_mode, channel_binding, root_certificates)
        });
        one == other
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn url(text: &str) -> DatabaseUrl {
        text.parse().unwrap()
    }

    #[test]
    fn the_forms_that_libpq_takes_mean_the_same_here() {
        let socket = url("postgresql://me:a+b%40@%2Frun%2Fpg:7/postgres");
        assert_eq!(socket.password.as_ref().unwrap().expose_secret(), "a+b@");
        assert_eq!(socket, url("postgres://me:a+b%40@/?host=/run/pg&port=7"));
        assert_eq!(socket, url("postgres://?host=/run/pg&port=7&user=me&password=a+b@"));
        assert_eq!(url("postgres://me@[::1]/db").host, "::1");
        assert_eq!(url("postgres://me@db?sslrootcert=system").ssl_mode, SslMode::VerifyFull);
    }

    #[test]
    fn a_url_that_cannot_be_honoured_is_refused() {
        let refusal = |text: &str| text.parse::<DatabaseUrl>().unwrap_err();
        for text in ["mysql://me@db", "postgres://db", "postgres://me@a,b", "postgres://m%00e@db"] {
            assert_eq!(refusal(text), InvalidDatabaseUrl::Form, "{text}");
        }
        assert_eq!(refusal("postgres://me@db?sslcert=x"), InvalidDatabaseUrl::Parameter);
        assert_eq!(refusal("postgres://me@db?sslmode=on"), InvalidDatabaseUrl::SslMode);
        assert_eq!(refusal("postgres://me@db?sslmode=verify-ca"), InvalidDatabaseUrl::NoIssuer);
        let bound = |rest| refusal(&format!("postgres://me@db?channel_binding={rest}"));
        assert_eq!(bound("yes"), InvalidDatabaseUrl::ChannelBinding);
        assert_eq!(bound("require&sslmode=disable"), InvalidDatabaseUrl::NothingToBind);
    }
}
