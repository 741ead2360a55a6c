//! A secret with `mode = "oauth"`. The program gets a copy of its login file with placeholders, and
//! the broker answers its requests to the token endpoint.

mod capture;
mod endpoints;
mod grant;
mod placeholders;

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use hyper::http::request::Parts;
use hyper::{Request, Response, StatusCode};
use parking_lot::Mutex;
use purser_wire::payload::secret::Secret;
use serde_json::json;
use tracing::{info, warn};

use self::endpoints::Endpoint;
use self::grant::Grant;
pub(crate) use self::grant::exchange;
use self::placeholders::Placeholders;
use super::body::Body;
use super::credential::Credential;
use super::refusal::Refusal;
use super::route::{Destination, Route};
use super::swap::Swap;
use crate::base::config::{OAuth, VaultKey};
use crate::resources::logins::message::Encoding;
use crate::resources::logins::{
    Current, Failure, Kind, Login, Logins, RefreshError, Renewal, Reply,
};
use crate::resources::vault::Holder;

/// The tokens that a program may send to the secret's hosts.
const SENT: [Kind; 2] = [Kind::Access, Kind::Id];

/// The placeholders of every login, which all runs share.
#[derive(Clone, Default)]
pub(super) struct AllPlaceholders(Arc<Mutex<HashMap<VaultKey, Arc<Placeholders>>>>);

pub(super) struct OAuthLogin {
    name: String,
    holder: String,
    config: Arc<OAuth>,
    logins: Logins,
    all_placeholders: AllPlaceholders,
    bound: RefCell<Option<Bound>>,
    copy: RefCell<Option<Fed>>,
    /// The serial of the last refresh that the program was told of.
    had: Cell<Option<u64>>,
    /// The program has logged in, and the daemon is waiting for it to save its file.
    is_saving: Cell<bool>,
}

#[derive(Clone)]
struct Bound {
    key: VaultKey,
    placeholders: Arc<Placeholders>,
}

/// What the container was fed last.
struct Fed {
    of: (VaultKey, u64),
    value: Secret,
    shown: Vec<Shown>,
}

#[derive(Clone)]
struct Shown {
    kind: Kind,
    placeholder: String,
    secret: Secret,
}

impl Bound {
    fn conceal(&self, login: &Login) -> (Login, Vec<Shown>) {
        let mut shown = Vec::new();
        let copy = login.map_secrets(|kind, secret| {
            let placeholder = self.placeholders.make(kind, secret);
            shown.push(Shown {
                kind,
                placeholder: placeholder.clone(),
                secret: Secret::from_text(secret),
            });
            placeholder
        });
        (copy, shown)
    }
}

impl OAuthLogin {
    pub(super) fn new(
        name: &str,
        config: &OAuth,
        holder: &Holder,
        logins: Logins,
        all_placeholders: AllPlaceholders,
    ) -> Self {
        Self {
            name: name.to_owned(),
            holder: holder.to_string(),
            config: Arc::new(config.clone()),
            logins,
            all_placeholders,
            bound: RefCell::default(),
            copy: RefCell::default(),
            had: Cell::default(),
            is_saving: Cell::default(),
        }
    }

    fn bound(&self) -> Result<Bound, String> {
        let unbound = || format!("secret {} is not bound; add it to `bind`", self.name);
        self.bound.borrow().clone().ok_or_else(unbound)
    }

    async fn current(&self, key: &VaultKey) -> Result<Current, RefreshError> {
        self.logins.current(key, &self.config.fields, &remedy(key)).await
    }

    async fn refresh(&self, bound: Bound, route: Route, grant: Grant) -> Response<Body> {
        let key = &bound.key;
        if grant.refresh_field().is_none() {
            let why =
                format!("the refresh token is not the one in the file of secret {}", self.name);
            warn!(parent: route.span(), "{why}");
            return grant::error(400, "invalid_grant", &why);
        }
        let (config, client) = (self.config.clone(), grant.client());
        let send = Box::new(move |login: &Login| match grant.into_refresh(login) {
            Some(grant) => grant.send(&config, Some(login)).boxed(),
            None => async { Reply::NotSent("the login has no refresh token".into()) }.boxed(),
        });
        let renewal =
            Renewal { fields: self.config.fields.clone(), client, remedy: remedy(key), send };
        match self.logins.renew(key, renewal, self.had.get()).await {
            Ok(renewed) => {
                self.had.set(Some(renewed.serial));
                let (tokens, _) = bound.conceal(&renewed.answer.aged(renewed.age));
                grant::response(StatusCode::OK, renewed.answer.encoding, tokens.json())
            }
            Err(why) => {
                warn!(parent: route.span(), "{why}");
                // Some programs erase their login at `invalid_grant`, so that code is passed on only if
                // the issuer sent it.
                let (status, code) = match why.failure() {
                    Some(Failure::Declined { status, code }) => (*status, code.as_str()),
                    _ => (503, "temporarily_unavailable"),
                };
                grant::error(status, code, &why.to_string())
            }
        }
    }

    /// Sends a request with the access token, and notes if the server rejects that.
    async fn call(
        &self,
        key: &VaultKey,
        route: Route,
        request: Request<Body>,
    ) -> Result<Response<Body>, Refusal> {
        let current = self.current(key).await.ok();
        let response = route.forward(request).await?;
        if response.status() == StatusCode::UNAUTHORIZED
            && let Some(token) = current.as_ref().and_then(|it| it.token(Kind::Access))
        {
            self.logins.report_rejected(key, &token.into());
        }
        Ok(response)
    }

    fn is_api(&self, to: &Destination) -> bool {
        self.config.apis.iter().any(|host| host.covers(&to.host, to.port))
    }
}

impl Credential for OAuthLogin {
    fn bind(&self, key: Option<VaultKey>) {
        self.bound.replace(key.map(|key| {
            let placeholders =
                self.all_placeholders.0.lock().entry(key.clone()).or_default().clone();
            Bound { key, placeholders }
        }));
    }

    /// A refresh does not change the copy, since its placeholders stand for the newest tokens. So it
    /// restarts no program.
    fn conceal(&self, value: &Secret) -> Result<Secret, String> {
        let bound = self.bound()?;
        let of = (bound.key.clone(), self.logins.lineage_of(&bound.key, value));
        if let Some(copy) =
            self.copy.borrow().as_ref().filter(|it| it.of == of || self.is_saving.get())
        {
            return Ok(copy.value.clone());
        }
        let (value, shown) = match Login::parse(value, &self.config.fields) {
            Ok(login) => {
                let (copy, shown) = bound.conceal(&login);
                (copy.to_secret(), shown)
            }
            Err(_) if self.logins.is_capturing(&bound.key) => (Secret::from_text(""), Vec::new()),
            Err(why) => {
                return Err(format!(
                    "the login of secret {}, in vault key `{}`, {why}",
                    self.name, bound.key
                ));
            }
        };
        self.copy.replace(Some(Fed { of, value: value.clone(), shown }));
        Ok(value)
    }

    fn swaps<'a>(
        &'a self,
        to: &'a Destination,
        head: &'a Parts,
    ) -> LocalBoxFuture<'a, Result<Vec<Swap>, Refusal>> {
        Box::pin(async move {
            let Ok(Bound { key, placeholders }) = self.bound() else { return Ok(Vec::new()) };
            let carried = |kind| {
                (SENT.contains(&kind) && self.is_api(to)).then(|| placeholders.find(kind, head))?
            };
            let current = match self.current(&key).await {
                Ok(current) => current,
                Err(why) if SENT.into_iter().any(|kind| carried(kind).is_some()) => {
                    return Err(Refusal::new(StatusCode::UNAUTHORIZED, why));
                }
                Err(_) => return Ok(Vec::new()),
            };
            let swaps = Kind::TOKENS.into_iter().filter_map(|kind| {
                let token = current.token(kind)?;
                Some(match carried(kind) {
                    Some(placeholder) => Swap::new(placeholder, token.into()),
                    None => Swap::mask_only(placeholders.make(kind, token), token.into()),
                })
            });
            let mut swaps: Vec<_> = swaps.collect();
            // Two tokens may have the same text, and the first swap decides its mask. So put the swaps
            // that are sent first.
            swaps.sort_by_key(|swap| !swap.is_sent);
            Ok(swaps)
        })
    }

    fn takes(&self, to: &Destination, head: &Parts) -> bool {
        let has_access = |it: Bound| it.placeholders.find(Kind::Access, head).is_some();
        Endpoint::of(&self.config, to, head).is_some()
            || (self.is_api(to) && self.bound().is_ok_and(has_access))
    }

    fn answer(
        self: Rc<Self>,
        route: Route,
        request: Request<Body>,
    ) -> LocalBoxFuture<'static, Result<Response<Body>, Refusal>> {
        Box::pin(async move {
            let bound = self.bound().map_err(|why| Refusal::new(StatusCode::FORBIDDEN, why))?;
            let (head, content) = request.into_parts();
            let endpoint = Endpoint::of(&self.config, &route.to, &head);
            let request = Request::from_parts(head, content);
            match endpoint {
                None => self.call(&bound.key, route, request).await,
                Some(Endpoint::Revoke) => {
                    info!(parent: route.span(), "it logged out; the login in vault key `{}` stays valid for its other holders", bound.key);
                    Ok(grant::response(StatusCode::OK, Encoding::Json, &json!({ "ok": true })))
                }
                Some(Endpoint::Token) => {
                    let grant = Grant::read(request, bound.placeholders.clone()).await?;
                    if grant.is_refresh() {
                        return Ok(self.refresh(bound, route, grant).await);
                    }
                    // A login that the issuer has made is stored even if the program has died.
                    let captured = actix::spawn(self.capture(bound, route, grant)).await;
                    captured.map_err(|why| Refusal::new(StatusCode::SERVICE_UNAVAILABLE, why))
                }
            }
        })
    }
}

fn remedy(key: &VaultKey) -> String {
    format!(
        "log in again and store the file with `purser vault set {key} --file FILE`, or run `purser vault capture {key}` and log in inside a container"
    )
}
