//! A program's request to the token endpoint, and the request that the issuer gets in its place.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use bytes::Bytes;
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::http::request::Parts;
use hyper::{Method, Request, Response, StatusCode};
use purser_wire::payload::sandbox::Network;
use serde_json::{Value, json};

use super::super::body::{self, Body};
use super::super::echoes::Echoes;
use super::super::refusal::Refusal;
use super::super::route;
use super::super::swap::Swap;
use super::super::upstream::Upstream;
use super::placeholders::Placeholders;
use crate::base::config::{Brokered, OAuth};
use crate::resources::logins::file::plain;
use crate::resources::logins::message::{Encoding, Members};
use crate::resources::logins::{Kind, Login, Reply};

const MAX_REQUEST: usize = 16 << 10;
/// Much larger than `MAX_REQUEST`, so that a request's field that the issuer repeats cannot push the
/// answer over the limit and lose its tokens.
const MAX_ANSWER: usize = 128 << 10;

/// The fields that are removed from a holder's refresh. With them, one holder could get tokens that are
/// of no use to the others, or an answer that cannot be read.
const NOT_THE_HOLDERS: [&str; 9] =
    ["scope", "scopes", "expiresin", "dpopjkt", "reqcnf", "format", "alt", "callback", "fields"];

pub(super) struct Grant {
    placeholders: Arc<Placeholders>,
    head: Parts,
    members: Members,
    encoding: Encoding,
}

impl Grant {
    pub(super) async fn read(
        request: Request<Body>,
        placeholders: Arc<Placeholders>,
    ) -> Result<Self, Refusal> {
        let (head, content) = request.into_parts();
        let (mut members, encoding) = Encoding::read(&body::read(content, MAX_REQUEST).await?);
        // Some servers treat certain non-ASCII letters in a name as ASCII ones.
        members.retain(|name, _| name.is_ascii());
        Ok(Self { placeholders, head, members, encoding })
    }

    pub(super) fn is_refresh(&self) -> bool {
        match self.named(&["granttype"]).collect::<Vec<_>>()[..] {
            [] => self.refresh_field().is_some(),
            [(_, grant_type)] => grant_type == "refresh_token",
            _ => false,
        }
    }

    /// The field with the refresh token's placeholder. The token goes nowhere else, since an issuer
    /// may store or repeat any other field.
    pub(super) fn refresh_field(&self) -> Option<&String> {
        self.only_field(Kind::Refresh, &["refreshtoken", "refresh"])
    }

    /// The field with one of `names`, if it holds the placeholder of `kind`. `None` if there are
    /// several, since the issuer might read a second one with another login's token, and that login
    /// would then replace this one.
    fn only_field(&self, kind: Kind, names: &[&str]) -> Option<&String> {
        let [(name, Value::String(text))] = self.named(names).collect::<Vec<_>>()[..] else {
            return None;
        };
        self.placeholders.is(kind, text).then_some(name)
    }

    /// The fields with one of `names`, in any spelling, since servers differ in which they accept.
    fn named(&self, names: &[&str]) -> impl Iterator<Item = (&String, &Value)> {
        self.members.iter().filter(|(name, _)| names.contains(&&*plain(name)))
    }

    /// A hash that is equal for two requests that an issuer would treat the same.
    pub(super) fn client(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        let hidden = [self.refresh_field(), self.secret_field()];
        let members = self.members.iter().filter(|(name, _)| !hidden.contains(&Some(name)));
        members.for_each(|member| member.hash(&mut hasher));
        for header in &self.head.headers {
            header.hash(&mut hasher);
        }
        hasher.finish()
    }

    fn secret_field(&self) -> Option<&String> {
        self.only_field(Kind::ClientSecret, &["clientsecret"])
    }

    /// The request that refreshes `login` for all its holders.
    pub(super) fn into_refresh(mut self, login: &Login) -> Option<Self> {
        self.members.insert(self.refresh_field()?.clone(), login.refresh_token()?.into());
        // With no scope, a refresh keeps the one that was granted. Some issuers still want it.
        let scope = login.scope().filter(|_| self.members.contains_key("scope"));
        self.members.retain(|name, _| !NOT_THE_HOLDERS.contains(&&*plain(name)));
        self.members.extend(scope.map(|scope| ("scope".to_owned(), scope.into())));
        self.head.headers.remove("dpop");
        Some(self)
    }

    /// Sends the request to the issuer. A placeholder for the client's secret is replaced from `login`.
    pub(super) fn send(
        mut self,
        config: &OAuth,
        login: Option<&Login>,
    ) -> impl Future<Output = Reply> + use<> {
        if let Some(secret) = login.and_then(|login| login.token(Kind::ClientSecret)) {
            if let Some(field) = self.secret_field().cloned() {
                self.members.insert(field, secret.into());
            }
            if let Some(placeholder) = self.placeholders.find(Kind::ClientSecret, &self.head) {
                let swap = Swap::new(placeholder, secret.into());
                swap.put_in(&mut self.head, &Brokered::default(), &mut Echoes::default()).ok();
            }
        }
        let content = self.encoding.write(&Value::Object(self.members));
        let request = Request::builder().method(Method::POST).uri(config.token_url.as_str());
        let request = request.body(content).map(|mut request| {
            *request.headers_mut() = for_issuer(self.head.headers, self.encoding);
            request
        });
        // Use a new connection. The server could have closed a reused one meanwhile, which would leave
        // the outcome unknown.
        let upstream = Upstream::new(&Network::Hosts(vec![config.issuer.to_string()]), &[]);
        async {
            match request {
                Ok(request) => exchange(upstream, request).await,
                Err(error) => Reply::NotSent(error.to_string()),
            }
        }
    }
}

fn for_issuer(mut headers: HeaderMap, encoding: Encoding) -> HeaderMap {
    route::prepare(&mut headers);
    for name in [header::CONTENT_LENGTH, header::CONTENT_ENCODING, header::EXPECT, header::TE] {
        headers.remove(name);
    }
    headers.insert(header::CONTENT_TYPE, HeaderValue::from_static(encoding.content_type()));
    // An answer in any other form, or a part of one, could not be read, and its tokens would be lost.
    headers.remove(header::RANGE);
    headers.remove("prefer");
    if headers.get(header::ACCEPT).is_some_and(|it| it != "*/*") {
        headers.insert(header::ACCEPT, HeaderValue::from_static(Encoding::Json.content_type()));
    }
    headers
}

/// Sends a request to a token endpoint, and reads the whole answer.
pub(crate) async fn exchange(upstream: Upstream, request: Request<Bytes>) -> Reply {
    match upstream.send(request.map(body::full)).await {
        Ok(response) => {
            let status = response.status().as_u16();
            match body::read(response.into_body(), MAX_ANSWER).await {
                Ok(body) => Reply::Answered { status, body },
                Err(why) => Reply::Unanswered(why.to_string()),
            }
        }
        Err(error) if error.was_sent() => Reply::Unanswered(error.to_string()),
        Err(error) => Reply::NotSent(error.to_string()),
    }
}

pub(super) fn response(status: StatusCode, encoding: Encoding, json: &Value) -> Response<Body> {
    let mut response = Response::new(body::full(encoding.write(json)));
    *response.status_mut() = status;
    let headers = response.headers_mut();
    headers.insert(header::CONTENT_TYPE, HeaderValue::from_static(encoding.content_type()));
    headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
}

/// An error response in OAuth's format, which programs know how to show.
pub(super) fn error(status: u16, code: &str, description: &str) -> Response<Body> {
    let json = json!({ "error": code, "error_description": format!("purser: {description}") });
    // A program could not use a status such as a redirect, so that becomes 502.
    let status =
        StatusCode::from_u16(status).ok().filter(|it| it.as_u16() == 200 || it.as_u16() >= 400);
    response(status.unwrap_or(StatusCode::BAD_GATEWAY), Encoding::Json, &json)
}
