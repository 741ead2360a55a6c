//! The bearer tokens of the HTTP endpoints, as the store has them.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};

use secrecy::{ExposeSecret, SecretString};
use subtle::ConstantTimeEq;
use tokio_util::sync::{CancellationToken, DropGuard};
use tracing::error;

use crate::base::store::{RETRY_AFTER, Store, StoreError};

struct Token {
    secret: SecretString,
    /// Cancelled when the token is dropped, which ends the requests that it let in.
    revoked: DropGuard,
}

impl Token {
    fn new(secret: SecretString) -> Self {
        Self { secret, revoked: CancellationToken::new().drop_guard() }
    }
}

/// An owner is an agent, or the scraper of the metrics.
pub(crate) struct Tokens {
    store: Store,
    /// Everyone who may have a token, and their token if one has been issued.
    by_owner: RefCell<HashMap<String, Option<Token>>>,
}

impl Tokens {
    pub(crate) fn new(store: Store, stored: HashMap<String, SecretString>) -> Self {
        let tokens = stored.into_iter().map(|(owner, secret)| (owner, Some(Token::new(secret))));
        Self { store, by_owner: RefCell::new(tokens.collect()) }
    }

    /// If this is the owner's token, returns a signal that fires when it is revoked or renewed.
    pub(crate) fn check(&self, owner: &str, shown: &str) -> Option<CancellationToken> {
        let tokens = self.by_owner.borrow();
        let Token { secret, revoked } = tokens.get(owner)?.as_ref()?;
        let is_right = secret.expose_secret().as_bytes().ct_eq(shown.as_bytes());
        bool::from(is_right).then(|| revoked.token().clone())
    }

    /// The owner's token, which is made if it has none or if `renew` is set.
    pub(crate) async fn issue(&self, owner: &str, renew: bool) -> Result<SecretString, StoreError> {
        let name = owner.to_owned();
        let secret = self.store.run(move |tables| tables.issue_token(&name, renew)).await?;
        if self.check(owner, secret.expose_secret()).is_none()
            && let Some(token) = self.by_owner.borrow_mut().get_mut(owner)
        {
            *token = Some(Token::new(secret.clone()));
        }
        Ok(secret)
    }

    /// Revokes the token of everyone else at once. The future resolves when that is on disk, or when
    /// the disk has refused it and it is being retried.
    pub(crate) fn set_owners(&self, owners: HashSet<String>) -> impl Future<Output = ()> + use<> {
        let mut before = self.by_owner.take();
        let with_token = |owner: String| {
            let token = before.remove(&owner).flatten();
            (owner, token)
        };
        self.by_owner.replace(owners.into_iter().map(with_token).collect());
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
