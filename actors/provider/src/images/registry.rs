//! Pulls from one repository of a registry. Every answer is read with a size limit.

use std::cell::RefCell;
use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use oci_spec::distribution::Reference;
use purser_wire::payload::broker;
use reqwest::header::{ACCEPT, CONTENT_RANGE, RANGE};
use reqwest::{Client, ClientBuilder, RequestBuilder, Response, StatusCode, Url};
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;
use tokio::sync::OnceCell;

use super::ImageError;
use super::challenge::{Challenge, token_request};
use super::digest::Digest;
use super::docker::{DockerError, Login};
use super::documents;
use super::host_filter::{Blocked, HostFilter};
use super::limits::{MAX_DOCUMENT, READ_TIMEOUT};
use super::rate_limit::{self, RateLimits};
use crate::cause::innermost;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_TOKEN_ANSWER: u64 = 64 << 10;
const MAX_ERROR_TEXT: u64 = 300;

const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json";

/// Reads a reference by Docker's rules: `alpine` is `docker.io/library/alpine:latest`.
pub(super) fn parse_reference(text: &str) -> Result<Reference, ImageError> {
    text.parse().map_err(|_| ImageError::Reference(text.to_owned()))
}

/// Which registries may be asked, and with which login.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Access {
    /// Anonymous, and only at public addresses.
    Public,
    Anonymous,
    /// With the login in Docker's or Podman's config. Only for an image that the operator chose.
    Operator,
}

pub(super) struct Repository {
    client: Client,
    filter: Option<HostFilter>,
    reference: Reference,
    /// The repository's URL, with no final slash.
    pub(super) base: String,
    rate_limits: Arc<RateLimits>,
    access: Access,
    /// Looked up when the registry first asks.
    login: OnceCell<Result<Option<Login>, DockerError>>,
    credential: RefCell<Credential>,
}

/// The credential that is sent with each request.
enum Credential {
    None,
    Password(String, SecretString),
    Token(SecretString),
}

/// A token server may use either name, or both.
#[derive(Deserialize)]
struct TokenResponse {
    token: Option<String>,
    access_token: Option<String>,
}

impl Repository {
    pub(super) fn new(
        reference: &Reference,
        access: Access,
        filter: Option<HostFilter>,
        rate_limits: &Arc<RateLimits>,
    ) -> Result<Self, ImageError> {
        let client = http_client();
        let registry = reference.resolve_registry();
        let (scheme, client) = match is_loopback(registry) {
            true => ("http", client.no_proxy()),
            false => ("https", client.https_only(true)),
        };
        let client = filter.iter().fold(client, |client, filter| filter.around(client));
        Ok(Self {
            filter,
            client: client.build().map_err(|error| unreachable(reference, &error))?,
            reference: reference.clone(),
            base: format!("{scheme}://{registry}/v2/{}", reference.repository()),
            rate_limits: rate_limits.clone(),
            access,
            login: OnceCell::new(),
            credential: RefCell::new(Credential::None),
        })
    }

    /// The manifest or index with this digest, or else the one that the reference's tag names.
    pub(super) async fn manifest(&self, digest: Option<Digest>) -> Result<Bytes, ImageError> {
        let tag = || self.reference.tag().unwrap_or("latest").to_owned();
        let name = digest.map_or_else(tag, |digest| digest.to_string());
        let response = self.get(&format!("manifests/{name}"), MANIFEST_TYPES, 0).await?;
        let content = self.start_of(response, MAX_DOCUMENT + 1).await?;
        documents::check_size(content.len() as u64)?;
        Ok(content.into())
    }

    /// A blob from the byte `start` on. Also returns whether the registry sends all of it instead.
    /// Other addresses that a descriptor lists are not visited.
    pub(super) async fn blob(
        &self,
        digest: Digest,
        start: u64,
    ) -> Result<(Response, bool), ImageError> {
        let response = self.get(&format!("blobs/{digest}"), "*/*", start).await?;
        if response.status() != StatusCode::PARTIAL_CONTENT {
            return Ok((response, true));
        }
        let range = response.headers().get(CONTENT_RANGE).map(|range| range.as_bytes());
        match range.is_some_and(|range| range.starts_with(format!("bytes {start}-").as_bytes())) {
            true => Ok((response, false)),
            false => Err(self.failed("it sent another part of a layer than was asked for".into())),
        }
    }

    pub(super) async fn next_piece(
        &self,
        body: &mut Response,
    ) -> Result<Option<Bytes>, ImageError> {
        body.chunk().await.map_err(|error| unreachable(&self.reference, &error))
    }

    /// Authenticates when the registry asks, which it does again when a token has expired.
    async fn get(&self, path: &str, accept: &str, start: u64) -> Result<Response, ImageError> {
        let request = || {
            let request = self.client.get(format!("{}/{path}", self.base)).header(ACCEPT, accept);
            let request =
                if start > 0 { request.header(RANGE, format!("bytes={start}-")) } else { request };
            match &*self.credential.borrow() {
                Credential::None => request,
                Credential::Password(user, it) => {
                    request.basic_auth(user, Some(it.expose_secret()))
                }
                Credential::Token(token) => request.bearer_auth(token.expose_secret()),
            }
        };
        let mut response = self.send(request).await?;
        // A server that the registry redirects to must not choose where the login is sent.
        let is_own = Url::parse(&self.base).is_ok_and(|it| it.origin() == response.url().origin());
        if let Some(challenge) = Challenge::of(&response).filter(|_| is_own) {
            self.credential.replace(self.authenticate(challenge).await?);
            response = self.send(request).await?;
        }
        self.successful(response).await
    }

    async fn authenticate(&self, challenge: Challenge) -> Result<Credential, ImageError> {
        match (challenge, self.login().await) {
            (Challenge::Basic, Some(Login::Password { user, password })) => {
                Ok(Credential::Password(user.clone(), password.clone()))
            }
            (Challenge::Basic, _) => Err(self.refused()),
            (Challenge::Bearer { realm, service }, login) => {
                let repository = self.reference.repository();
                let ask = || {
                    token_request(
                        &self.client,
                        realm.clone(),
                        service.as_deref(),
                        repository,
                        login,
                    )
                };
                let grant = self.successful(self.send(ask).await?).await?;
                let grant = self.start_of(grant, MAX_TOKEN_ANSWER).await?;
                let grant = serde_json::from_slice(&grant).ok();
                let token = grant.and_then(|it: TokenResponse| it.token.or(it.access_token));
                let token = token.map(|token| Credential::Token(token.into()));
                token.ok_or_else(|| self.failed("its token server gave no token".into()))
            }
        }
    }

    /// An unreadable login is not an error yet, since the image may be public.
    async fn login(&self) -> Option<&Login> {
        if self.access != Access::Operator {
            return None;
        }
        let (registry, repository) = (self.reference.registry(), self.reference.repository());
        let login = self.login.get_or_init(|| Login::of_user(registry, repository)).await;
        login.as_ref().ok()?.as_ref()
    }

    fn refused(&self) -> ImageError {
        let registry = self.reference.registry().to_owned();
        match (self.access, self.login.get()) {
            (Access::Public | Access::Anonymous, _) => ImageError::Unauthorized(registry),
            (_, None | Some(Ok(None))) => ImageError::NoLogin(registry),
            (_, Some(Ok(Some(_)))) => ImageError::LoginRefused(registry),
            (_, Some(Err(why))) => ImageError::UnusableLogin(registry, why.to_string()),
        }
    }

    /// Waits, and asks again, if the registry says to.
    async fn send(&self, request: impl Fn() -> RequestBuilder) -> Result<Response, ImageError> {
        let registry = self.reference.registry();
        let mut patience = rate_limit::PATIENCE;
        loop {
            self.rate_limits.wait(registry, &mut patience).await?;
            let response = self.send_once(request()).await?;
            if !self.rate_limits.note(registry, &response) {
                return Ok(response);
            }
        }
    }

    async fn send_once(&self, request: RequestBuilder) -> Result<Response, ImageError> {
        let failed = |error: reqwest::Error| unreachable(&self.reference, &error);
        let request = request.build().map_err(failed)?;
        if let Some(filter) = &self.filter {
            filter
                .check(request.url())
                .map_err(|outside| unreachable(&self.reference, &outside))?;
        }
        self.client.execute(request).await.map_err(failed)
    }

    async fn successful(&self, response: Response) -> Result<Response, ImageError> {
        let registry = self.reference.registry().to_owned();
        match response.status() {
            status if status.is_success() => Ok(response),
            StatusCode::NOT_FOUND => Err(ImageError::NotFound(registry)),
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => Err(self.refused()),
            status => {
                let text = self.start_of(response, MAX_ERROR_TEXT).await.unwrap_or_default();
                Err(self.failed(format!("{status} {}", String::from_utf8_lossy(&text))))
            }
        }
    }

    /// Reads at most `limit` bytes of a body, with a timeout.
    async fn start_of(&self, mut body: Response, limit: u64) -> Result<Vec<u8>, ImageError> {
        let (mut start, limit) = (Vec::new(), limit as usize);
        let read = async {
            while start.len() < limit
                && let Some(piece) = self.next_piece(&mut body).await?
            {
                start.extend_from_slice(&piece[..piece.len().min(limit - start.len())]);
            }
            Ok(start)
        };
        let read = tokio::time::timeout(READ_TIMEOUT, read).await;
        read.map_err(|late| unreachable(&self.reference, &late))?
    }

    fn failed(&self, answer: String) -> ImageError {
        ImageError::Registry { registry: self.reference.registry().to_owned(), answer }
    }
}

pub(super) fn http_client() -> ClientBuilder {
    purser_net::http_client().connect_timeout(CONNECT_TIMEOUT).read_timeout(READ_TIMEOUT)
}

pub(super) fn is_loopback(registry: &str) -> bool {
    broker::is_loopback(registry.split_once(':').map_or(registry, |(host, _port)| host))
}

fn unreachable(reference: &Reference, error: &(dyn Error + 'static)) -> ImageError {
    let cause = innermost(error);
    if cause.is::<Blocked>() {
        return ImageError::Blocked(cause.to_string());
    }
    ImageError::Unreachable { registry: reference.registry().to_owned(), cause: cause.to_string() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_names_follow_dockers_rules() {
        for (short, whole) in [
            ("alpine", "docker.io/library/alpine:latest"),
            ("mcp/time:1", "docker.io/mcp/time:1"),
            ("localhost/time", "localhost/time:latest"),
            ("ghcr.io/a/b", "ghcr.io/a/b:latest"),
        ] {
            assert_eq!(parse_reference(short).unwrap().whole(), whole);
        }
    }

    #[test]
    fn only_a_loopback_registry_is_spoken_to_in_plain_http() {
        for registry in ["localhost", "localhost:5000", "127.0.0.1:5000", "127.8.0.1"] {
            assert!(is_loopback(registry), "{registry}");
        }
        for registry in ["localhost.example.com", "127.0.0.1.example.com:80", "10.0.0.1:5000"] {
            assert!(!is_loopback(registry), "{registry}");
        }
    }
}
