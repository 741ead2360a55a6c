//! A brokered secret whose value is sent as the vault has it, such as an API key.

use std::cell::{OnceCell, RefCell};

use futures_util::future::LocalBoxFuture;
use hyper::StatusCode;
use hyper::http::request::Parts;
use purser_wire::payload::secret::Secret;
use secrecy::{ExposeSecret, SecretString};

use super::credential::Credential;
use super::placeholder;
use super::refusal::Refusal;
use super::route::Destination;
use super::swap::{Swap, carries};
use crate::base::config::VaultKey;
use crate::resources::vault::Vault;

pub(super) struct Key {
    name: String,
    vault: Vault,
    key: RefCell<Option<VaultKey>>,
    /// It has the shape of the run's first value, and never changes, so a new value needs no restart.
    placeholder: OnceCell<String>,
}

impl Key {
    pub(super) fn new(name: &str, vault: Vault) -> Self {
        Self { name: name.to_owned(), vault, key: RefCell::default(), placeholder: OnceCell::new() }
    }

    async fn value(&self) -> Result<SecretString, String> {
        let name = &self.name;
        let key = self.key.borrow().clone();
        let key = key.ok_or_else(|| format!("secret {name} is not bound; add it to `bind`"))?;
        let value = self.vault.current(key.clone()).await.ok_or_else(|| {
            format!("secret {name} has no value; store it with `purser vault set {key}`")
        })?;
        self.one_line(&value)
    }

    fn one_line(&self, value: &Secret) -> Result<SecretString, String> {
        let text = value.expose_text();
        let text = text.trim();
        if !is_one_key(text) {
            return Err(format!(
                "secret {} has `hosts`, so its value must be one key on one line, and not a whole \
                 file; store the key alone with `purser vault set`, or remove `hosts`",
                self.name
            ));
        }
        Ok(text.into())
    }
}

pub(super) fn is_one_key(text: &str) -> bool {
    !text.is_empty() && !text.contains(char::is_control) && !text.starts_with("{\"")
}

impl Credential for Key {
    fn bind(&self, key: Option<VaultKey>) {
        self.key.replace(key);
    }

    fn conceal(&self, value: &Secret) -> Result<Secret, String> {
        let value = self.one_line(value)?;
        let placeholder = self.placeholder.get_or_init(|| placeholder::like(value.expose_secret()));
        Ok(Secret::from_text(placeholder))
    }

    fn swaps<'a>(
        &'a self,
        _: &'a Destination,
        head: &'a Parts,
    ) -> LocalBoxFuture<'a, Result<Vec<Swap>, Refusal>> {
        Box::pin(async move {
            let Some(placeholder) = self.placeholder.get() else { return Ok(Vec::new()) };
            match self.value().await {
                Ok(value) => Ok(vec![Swap::new(placeholder.clone(), value)]),
                Err(why) if carries(head, placeholder) => {
                    Err(Refusal::new(StatusCode::FORBIDDEN, why))
                }
                Err(_) => Ok(Vec::new()),
            }
        })
    }
}
