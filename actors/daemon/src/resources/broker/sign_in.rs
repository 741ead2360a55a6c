//! The login of a tool that has a `url`. Its bridge sends a placeholder and knows nothing of tokens,
//! so the refreshes start here: before a token expires, and when the server rejects one.

use std::rc::Rc;

use bytes::Bytes;
use futures_util::future::{BoxFuture, LocalBoxFuture};
use hyper::header::{CONTENT_TYPE, HeaderName, HeaderValue, USER_AGENT};
use hyper::http::request::Parts;
use hyper::{Request, Response, StatusCode};
use purser_wire::MAX_PAYLOAD;
use purser_wire::payload::secret::Secret;
use url::Url;

use super::body::{self, Body, BoxError};
use super::credential::Credential;
use super::oauth::exchange;
use super::refusal::Refusal;
use super::route::{Destination, Route};
use super::swap::Swap;
use super::upstream::Upstream;
use crate::base::config::{SignIn, SignedIn};
use crate::resources::logins::{AccessToken, Login, Logins, Renewal, Reply};
use crate::resources::sign_in::StoredLogin;
use crate::resources::vault::Vault;

/// The size limit of an answer from an issuer.
const MAX_ANSWER: usize = 1 << 20;

pub(super) struct ServerLogin {
    pub(super) login: SignedIn,
    pub(super) logins: Logins,
    pub(super) vault: Vault,
}

impl ServerLogin {
    /// Reads the stored login. The vault's value can be replaced at any time, so each request checks
    /// that the login is for this server.
    async fn stored(&self) -> Result<StoredLogin, Refusal> {
        let value = self.vault.current(self.login.key.clone()).await;
        let stored = value.as_ref().and_then(StoredLogin::read);
        let stored = stored.filter(|it| it.server == self.login.config.server_name());
        stored
            .ok_or_else(|| Refusal::new(StatusCode::UNAUTHORIZED, "it has no login for its `url`"))
    }

    /// Refreshes the login if that is due.
    async fn access_token(&self) -> Result<AccessToken, Refusal> {
        let SignedIn { config, key, command } = &self.login;
        let config = config.clone();
        let renewal = Renewal {
            fields: Default::default(),
            client: 0,
            remedy: format!("run `{command}`"),
            send: Box::new(move |login: &Login| refresh(&config, login)),
        };
        self.logins.access_token(key, renewal).await.map_err(|error| match error.failure() {
            _ if !error.needs_login() => Refusal::new(StatusCode::BAD_GATEWAY, error),
            Some(why) => Refusal::new(StatusCode::UNAUTHORIZED, format!("at its refresh, {why}")),
            None => Refusal::new(StatusCode::UNAUTHORIZED, error),
        })
    }
}

impl Credential for ServerLogin {
    fn conceal(&self, _: &Secret) -> Result<Secret, String> {
        Ok(Secret::from_text(SignIn::PLACEHOLDER))
    }

    fn swaps<'a>(
        &'a self,
        _: &'a Destination,
        _: &'a Parts,
    ) -> LocalBoxFuture<'a, Result<Vec<Swap>, Refusal>> {
        Box::pin(async move {
            let token = self.stored().await?.access_token;
            Ok(vec![Swap::new(SignIn::PLACEHOLDER.into(), (*token.expose_text()).into())])
        })
    }

    fn takes(&self, _: &Destination, _: &Parts) -> bool {
        true
    }

    /// A server has not acted on a request that it answered with 401, so that can be sent again.
    fn answer(
        self: Rc<Self>,
        route: Route,
        request: Request<Body>,
    ) -> LocalBoxFuture<'static, Result<Response<Body>, Refusal>> {
        Box::pin(async move {
            let (head, message) = request.into_parts();
            let message = body::read(message, MAX_PAYLOAD).await?;
            let send =
                || route.forward(Request::from_parts(head.clone(), body::full(message.clone())));
            if !self.stored().await?.can_refresh() {
                return send().await;
            }
            let token = self.access_token().await?;
            let response = send().await?;
            if response.status() != StatusCode::UNAUTHORIZED {
                return Ok(response);
            }
            self.logins.report_rejected(&self.login.key, &token);
            self.access_token().await?;
            send().await
        })
    }
}

fn refresh(config: &SignIn, login: &Login) -> BoxFuture<'static, Reply> {
    let stored = serde_json::from_str::<StoredLogin>(&login.json().to_string()).ok();
    let request = stored.and_then(|stored| stored.refresh_request());
    let prepared =
        request.ok_or("the login cannot be refreshed".into()).and_then(|it| prepare(config, it));
    Box::pin(async {
        match prepared {
            Ok((upstream, request)) => exchange(upstream, request).await,
            Err(why) => Reply::NotSent(why.to_string()),
        }
    })
}

/// Sends one request of a sign-in or a revocation, with the checks that a refresh has. It follows no
/// redirect.
pub fn send_for_sign_in(
    config: &SignIn,
    request: Request<Vec<u8>>,
) -> BoxFuture<'_, Result<Response<Vec<u8>>, BoxError>> {
    Box::pin(async move {
        let (upstream, request) = prepare(config, request)?;
        let (head, answer) = upstream.send(request.map(body::full)).await?.into_parts();
        // A server that lets anyone in may answer a probe with a stream that never ends.
        let is_stream = |kind: &HeaderValue| kind.as_bytes().starts_with(b"text/event-stream");
        let answer = match head.headers.get(CONTENT_TYPE).is_some_and(is_stream) {
            true => Bytes::new(),
            false => body::read(answer, MAX_ANSWER).await?,
        };
        Ok(Response::from_parts(head, answer.into()))
    })
}

/// The tool's `headers` go only to its server's origin, and its `ca_file` applies only to that host.
fn prepare(
    config: &SignIn,
    mut request: Request<Vec<u8>>,
) -> Result<(Upstream, Request<Bytes>), BoxError> {
    let url = Url::parse(&request.uri().to_string())?;
    let headers = request.headers_mut();
    headers.insert(
        USER_AGENT,
        HeaderValue::from_static(concat!("purser/", env!("CARGO_PKG_VERSION"))),
    );
    for (name, value) in config.headers.iter().filter(|_| url.origin() == config.server.origin()) {
        headers.entry(HeaderName::try_from(name)?).or_insert(value.try_into()?);
    }
    let authorities =
        if url.host() == config.server.host() { &config.authorities[..] } else { &[] };
    Ok((Upstream::new(&config.network_for(&url)?, authorities), request.map(Bytes::from)))
}
