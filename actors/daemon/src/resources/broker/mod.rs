//! The broker keeps secrets out of containers. A program gets a placeholder. Its connections to the
//! secret's hosts end here, where the value is put into requests and taken out of responses.
//!
//! ```text
//! program ──TLS──► connection ──► route ──► upstream ──TLS──► the real server
//!                  authority      credential, swap, aws
//!         ◄───────────────────────── echoes ◄──────────────────
//! ```
//!
//! Nothing that the provider or the container says is trusted: each request is checked against the
//! hosts of its own run's secrets, and is sent only to a server with a certificate for that host.

mod authority;
mod aws;
mod body;
mod connection;
mod credential;
mod echoes;
mod key;
pub(crate) mod oauth;
mod placeholder;
mod refusal;
mod route;
mod session;
mod sign_in;
mod swap;
mod unmaskable;
mod upstream;
mod watch;
mod websocket;

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use self::authority::Authority;
use self::credential::Credential;
use self::key::Key;
use self::oauth::{AllPlaceholders, OAuthLogin};
pub(crate) use self::session::Session;
use self::sign_in::ServerLogin;
pub use self::sign_in::send_for_sign_in;
use self::watch::Watched;
use crate::base::config::{Brokered, BrokeredKind, SignedIn};
use crate::resources::logins::Logins;
use crate::resources::vault::{Holder, Vault};
use parking_lot::Mutex;

/// What all runs share.
pub(crate) struct Broker {
    vault: Vault,
    logins: Logins,
    placeholders: AllPlaceholders,
    authority: Authority,
    /// How many requests got a value, by the secret's name and the entry of its `hosts`.
    uses: Mutex<BTreeMap<(String, String), u64>>,
}

impl Broker {
    pub(crate) fn new(vault: Vault, logins: Logins) -> Arc<Self> {
        Arc::new(Self {
            vault,
            logins,
            placeholders: AllPlaceholders::default(),
            authority: Authority::new(),
            uses: Mutex::default(),
        })
    }

    /// The certificate that a container must trust, as PEM.
    pub(crate) fn certificate(&self) -> String {
        self.authority.pem()
    }

    pub(crate) fn uses(&self) -> BTreeMap<(String, String), u64> {
        self.uses.lock().clone()
    }

    fn count_use(&self, secret: &str, host: String) {
        *self.uses.lock().entry((secret.to_owned(), host)).or_default() += 1;
    }

    fn credential(&self, name: &str, secret: &Brokered, holder: &Holder) -> Rc<dyn Credential> {
        match &secret.kind {
            BrokeredKind::Key | BrokeredKind::SigningKey => {
                Rc::new(Key::new(name, self.vault.clone()))
            }
            BrokeredKind::Watched => Rc::new(Watched::default()),
            BrokeredKind::SignedIn(login) => Rc::new(ServerLogin {
                login: SignedIn::clone(login),
                logins: self.logins.clone(),
                vault: self.vault.clone(),
            }),
            BrokeredKind::OAuth(config) => {
                let (logins, placeholders) = (self.logins.clone(), self.placeholders.clone());
                Rc::new(OAuthLogin::new(name, config, holder, logins, placeholders))
            }
        }
    }
}
