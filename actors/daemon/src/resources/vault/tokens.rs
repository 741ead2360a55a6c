//! The bearer tokens of the HTTP endpoints, as the store has them.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use parking_lot::Mutex;
use secrecy::{ExposeSecret, SecretString};
use subtle::ConstantTimeEq;
use tokio_util::sync::{CancellationToken, DropGuard};
use tracing::error;

use crate::base::store::{RETRY_AFTER, Store, StoreError};

/// One owner's token, which any thread can check. Clones share the token.
#[derive(Clone, Default)]
pub(crate) struct Token(Arc<Mutex<Option<Issued>>>);

struct Issued {
    secret: SecretString,
    /// Cancelled when this is dropped, which ends the requests that this token authorized.
    revoked: DropGuard,
}

impl Token {
    /// If `shown` is this token, returns a signal that fires when it is revoked or renewed.
    pub(crate) fn check(&self, shown: &str) -> Option<CancellationToken> {
        let issued = self.0.lock();
        let Issued { secret, revoked } = issued.as_ref()?;
        let is_right = secret.expose_secret().as_bytes().ct_eq(shown.as_bytes());
        bool::from(is_right).then(|| revoked.token().clone())
    }

    fn set(&self, secret: Option<SecretString>) {
        let issue = |secret| Issued { secret, revoked: CancellationToken::new().drop_guard() };
        *self.0.lock() = secret.map(issue);
    }
}

/// An owner is an agent, or the scraper of the metrics.
pub(crate) struct Tokens {
    store: Store,
    /// Everyone who may have a token.
    by_owner: RefCell<HashMap<String, Token>>,
}

impl Tokens {
    pub(crate) fn new(store: Store, stored: HashMap<String, SecretString>) -> Self {
        let mut by_owner = HashMap::<_, Token>::new();
        for (owner, secret) in stored {
            by_owner.entry(owner).or_default().set(Some(secret));
        }
        Self { store, by_owner: by_owner.into() }
    }

    /// The owner's token. For an unknown owner, a token that matches nothing.
    pub(crate) fn of(&self, owner: &str) -> Token {
        self.by_owner.borrow().get(owner).cloned().unwrap_or_default()
    }

    /// The owner's token, which is made if it has none or if `renew` is set.
    pub(crate) async fn issue(&self, owner: &str, renew: bool) -> Result<SecretString, StoreError> {
        let name = owner.to_owned();
        let secret = self.store.run(move |tables| tables.issue_token(&name, renew)).await?;
        let token = self.of(owner);
        if token.check(secret.expose_secret()).is_none() {
            token.set(Some(secret.clone()));
        }
        Ok(secret)
    }

    /// Revokes at once the tokens of all who are not in `owners`. The future resolves when that is on
    /// disk, or when the disk has refused it and it is being retried.
    pub(crate) fn set_owners(&self, owners: HashSet<String>) -> impl Future<Output = ()> + use<> {
        let mut before = self.by_owner.take();
        let with_token = |owner: String| {
            let token = before.remove(&owner).unwrap_or_default();
            (owner, token)
        };
        self.by_owner.replace(owners.into_iter().map(with_token).collect());
        before.values().for_each(|token| token.set(None));
        let (store, removed): (_, Vec<_>) = (self.store.clone(), before.into_keys().collect());
        let deleted =
            (!removed.is_empty()).then(|| store.run(|tables| tables.revoke_tokens(removed)));
        async move {
            let Some(deleted) = deleted else { return };
            let Err(cause) = deleted.await else { return };
            error!(actor = "vault", "a removed agent's token is still on disk; retrying: {cause}");
            actix::spawn(async move {
                while store.run(|tables| tables.delete_revoked_tokens()).await.is_err() {
                    tokio::time::sleep(RETRY_AFTER).await;
                }
            });
        }
    }
}
