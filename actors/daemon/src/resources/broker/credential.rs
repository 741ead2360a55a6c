//! The trait that each kind of brokered secret implements.

use std::rc::Rc;

use futures_util::future::LocalBoxFuture;
use hyper::http::request::Parts;
use hyper::{Request, Response};
use purser_wire::payload::secret::Secret;
use secrecy::SecretString;

use super::body::Body;
use super::refusal::Refusal;
use super::route::{Destination, Route};
use super::swap::Swap;
use crate::base::config::VaultKey;

/// One brokered secret of one run.
pub(super) trait Credential {
    /// Sets the secret's vault key. Called at the run's start, and whenever the key may have changed.
    fn bind(&self, _key: Option<VaultKey>) {}

    /// What the container is fed in place of the vault's `value`. A stock program is started again
    /// whenever this changes. The error reads "cause; remedy".
    fn conceal(&self, value: &Secret) -> Result<Secret, String>;

    /// The placeholders and their current values. Called for every request to the secret's hosts, since
    /// a response may contain a value even if its request had no placeholder.
    fn swaps<'a>(
        &'a self,
        to: &'a Destination,
        head: &'a Parts,
    ) -> LocalBoxFuture<'a, Result<Vec<Swap>, Refusal>>;

    /// The value that the program has, if the secret is only watched.
    fn watched(&self) -> Option<SecretString> {
        None
    }

    /// Whether this request goes to [`Self::answer`].
    fn takes(&self, _to: &Destination, _head: &Parts) -> bool {
        false
    }

    /// Answers a request for which [`Self::takes`] is true. The future is dropped if the program stops
    /// waiting.
    fn answer(
        self: Rc<Self>,
        route: Route,
        request: Request<Body>,
    ) -> LocalBoxFuture<'static, Result<Response<Body>, Refusal>> {
        Box::pin(async move { route.forward(request).await })
    }
}
