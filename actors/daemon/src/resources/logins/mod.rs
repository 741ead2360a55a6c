//! OAuth logins that the daemon refreshes, once for all who use them.
//!
//! [`file`] finds the tokens in a login, [`answer`] reads an issuer's reply, [`machine`] decides
//! when to refresh, and a [`keeper`] for each vault key gives the machine its I/O. Whoever asks for
//! a refresh supplies the request, so nothing here speaks HTTP.

pub(crate) mod answer;
mod capture;
pub(crate) mod file;
mod keeper;
pub(crate) mod machine;
pub(crate) mod message;
mod times;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_util::future::{BoxFuture, join_all};
use parking_lot::Mutex;
use purser_wire::payload::secret::Secret;
use secrecy::{ExposeSecret, SecretString};
use tracing::info;

pub(crate) use self::answer::{Answer, Failure, Reply};
pub(crate) use self::capture::Unsaved;
use self::capture::Window;
pub(crate) use self::file::{Kind, Login};
use self::keeper::Keeper;
pub(crate) use self::keeper::in_time;
use self::machine::{Machine, PAUSE_AFTER_UNKNOWN, Renewed, Unrenewed, expires_soon};
use crate::base::config::{TokenFields, VaultKey};
use crate::resources::vault::{EditError, Vault};

/// How long a request waits for a refresh that is under way. Many issuers revoke the old access
/// token at once, but a slow one must not hold up requests whose token is still good.
const REFRESH_WAIT: Duration = Duration::from_secs(5);

pub(crate) type SendRequest = Box<dyn FnOnce(&Login) -> BoxFuture<'static, Reply> + Send>;

/// How to refresh a login, if that is due.
pub(crate) struct Renewal {
    pub(crate) fields: TokenFields,
    /// See [`machine::Ask::client`].
    pub(crate) client: u64,
    /// What the operator must do to get a new login, as in "sign in with `purser login x`".
    pub(crate) remedy: String,
    /// Sends the request for the vault's present value.
    pub(crate) send: SendRequest,
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("the login in vault key `{key}` {}", self.explain())]
pub(crate) struct RefreshError {
    key: VaultKey,
    remedy: String,
    /// `None` if the key has several values.
    cause: Option<Unrenewed>,
}

impl RefreshError {
    /// Whether only a new login can help.
    pub(crate) fn needs_login(&self) -> bool {
        match &self.cause {
            Some(Unrenewed::Failed(failure)) => failure.is_refusal(),
            Some(Unrenewed::Stopping) => false,
            Some(Unrenewed::Invalid(_) | Unrenewed::Empty) | None => true,
        }
    }

    /// What went wrong at the issuer, if it was asked.
    pub(crate) fn failure(&self) -> Option<&Failure> {
        if let Some(Unrenewed::Failed(failure)) = &self.cause { Some(failure) } else { None }
    }

    fn explain(&self) -> String {
        let Self { key, remedy, cause } = self;
        match cause {
            None => format!(
                "has several values, and one serves any number of holders; remove the others with `purser vault rm {key} --slot N`"
            ),
            Some(Unrenewed::Empty) => format!("is missing; {remedy}"),
            Some(Unrenewed::Invalid(why)) => why.to_string(),
            Some(Unrenewed::Stopping) => "is not refreshed, since the daemon is stopping".into(),
            Some(Unrenewed::Failed(why @ Failure::Unknown(_))) => format!(
                "may be spent, since {why}; it is tried again after {PAUSE_AFTER_UNKNOWN:?}"
            ),
            Some(Unrenewed::Failed(why)) if why.is_refusal() => {
                format!("is refused: {why}; {remedy}")
            }
            Some(Unrenewed::Failed(why)) => format!("was not refreshed, since {why}; try again"),
        }
    }
}

pub(crate) struct AccessToken(SecretString);

impl AccessToken {
    pub(crate) fn expose(&self) -> &str {
        self.0.expose_secret()
    }
}

/// A login's newest tokens.
pub(crate) struct Current {
    pub(crate) login: Arc<Login>,
    value: Secret,
    answer: Option<Arc<Answer>>,
}

impl Current {
    pub(crate) fn token(&self, kind: Kind) -> Option<&str> {
        self.answer.as_ref().and_then(|it| it.tokens.token(kind)).or(self.login.token(kind))
    }
}

/// A value, the fields by which it was read, and the login that was found in it.
type Parsed = (Secret, TokenFields, Arc<Login>);

#[derive(Clone)]
pub(crate) struct Logins(Arc<Shared>);

struct Shared {
    vault: Vault,
    keepers: Mutex<HashMap<VaultKey, Arc<Keeper>>>,
    /// Each key's last value, so that it is not parsed again for every request.
    parsed: Mutex<HashMap<VaultKey, Parsed>>,
    captures: Mutex<HashMap<VaultKey, Window>>,
}

impl Logins {
    pub(crate) fn new(vault: Vault) -> Self {
        let (keepers, parsed, captures) = Default::default();
        Self(Arc::new(Shared { vault, keepers, parsed, captures }))
    }

    /// The tokens as they are after any refresh that is under way.
    pub(crate) async fn current(
        &self,
        key: &VaultKey,
        fields: &TokenFields,
        remedy: &str,
    ) -> Result<Current, RefreshError> {
        let keeper = self.keeper(key);
        tokio::time::timeout(REFRESH_WAIT, keeper.wait_while(Machine::is_refreshing)).await.ok();
        let value = self.value(key, remedy).await?;
        let answer = keeper.machine().answer_behind(&value);
        let mut parsed = self.0.parsed.lock();
        let login = match parsed.get(key) {
            Some((known, with, login)) if *known == value && with == fields => login.clone(),
            _ => {
                let login = Login::parse(&value, fields).map_err(Unrenewed::Invalid);
                let login = Arc::new(login.map_err(|why| error(key, remedy, Some(why)))?);
                parsed.insert(key.clone(), (value.clone(), fields.clone(), login.clone()));
                login
            }
        };
        Ok(Current { login, value, answer })
    }

    /// New tokens for a holder that asks for them. `had` is the serial that it got last.
    pub(crate) async fn renew(
        &self,
        key: &VaultKey,
        renewal: Renewal,
        had: Option<u64>,
    ) -> Result<Renewed, RefreshError> {
        let remedy = renewal.remedy.clone();
        let value = self.value(key, &remedy).await?;
        let renewed = self.keeper(key).ask(value, renewal, had).await;
        renewed.map_err(|why| error(key, &remedy, Some(why)))
    }

    /// The access token, after a refresh if it expires soon or was rejected.
    pub(crate) async fn access_token(
        &self,
        key: &VaultKey,
        renewal: Renewal,
    ) -> Result<AccessToken, RefreshError> {
        let (keeper, remedy) = (self.keeper(key), renewal.remedy.clone());
        let current = self.current(key, &renewal.fields, &remedy).await?;
        let token = |text: &str| AccessToken(text.into());
        let stored = current.token(Kind::Access);
        let stored = stored.filter(|it| !keeper.machine().is_rejected(it)).map(token);
        let now = SystemTime::now();
        // If this daemon refreshed the login, ask the machine, which knows when the next refresh is
        // due.
        let is_due = current.answer.is_some() || expires_soon(&current.login, now);
        let stored = match stored {
            Some(stored) if !is_due => return Ok(stored),
            stored => stored.filter(|_| current.login.expiry().is_none_or(|expiry| now < expiry)),
        };
        let renewed = keeper.ask(current.value, renewal, None).await.and_then(|renewed| {
            let missing = || Unrenewed::Invalid(file::InvalidLogin::NoTokens);
            renewed.answer.tokens.token(Kind::Access).map(token).ok_or_else(missing)
        });
        renewed.or_else(|why| stored.ok_or_else(|| error(key, &remedy, Some(why))))
    }

    /// A server has answered 401 to this token, so the next ask is a real refresh.
    pub(crate) fn report_rejected(&self, key: &VaultKey, token: &AccessToken) {
        self.keeper(key).tell(|machine, _| machine.handle_rejected(token.expose()));
    }

    /// A number that stays the same while only refreshes change the key's value.
    pub(crate) fn lineage_of(&self, key: &VaultKey, value: &Secret) -> u64 {
        self.keeper(key).machine().lineage_of(value)
    }

    /// Begins no more refreshes, and resolves when the vault has been given the results of all.
    pub(crate) async fn stop(&self) {
        let keepers: Vec<_> = self.0.keepers.lock().values().cloned().collect();
        keepers.iter().for_each(|keeper| keeper.tell(|machine, _| machine.handle_stop()));
        if keepers.iter().any(|keeper| keeper.machine().is_sending()) {
            info!(actor = "daemon", "waiting for an issuer to answer the refresh of a login");
        }
        join_all(keepers.iter().map(|keeper| keeper.wait_while(Machine::is_sending))).await;
    }

    async fn value(&self, key: &VaultKey, remedy: &str) -> Result<Secret, RefreshError> {
        self.0.vault.get(key.clone(), None, None).await.map_err(|why| {
            error(
                key,
                remedy,
                (!matches!(why, EditError::Ambiguous(_))).then_some(Unrenewed::Empty),
            )
        })
    }

    fn keeper(&self, key: &VaultKey) -> Arc<Keeper> {
        let new = || Keeper::new(key.clone(), self.0.vault.clone());
        self.0.keepers.lock().entry(key.clone()).or_insert_with(new).clone()
    }
}

impl From<&str> for AccessToken {
    fn from(token: &str) -> Self {
        Self(token.into())
    }
}

fn error(key: &VaultKey, remedy: &str, cause: Option<Unrenewed>) -> RefreshError {
    RefreshError { key: key.clone(), remedy: remedy.to_owned(), cause }
}
