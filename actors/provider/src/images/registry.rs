//! Anonymous pulls from one repository of a registry, none of whose answers is read without a limit.

use std::cell::RefCell;
use std::error::Error;
use std::net::IpAddr;
use std::time::Duration;

use bytes::Bytes;
use oci_spec::distribution::Reference;
use reqwest::header::{ACCEPT, WWW_AUTHENTICATE};
use reqwest::{Client, RequestBuilder, Response, StatusCode};
use serde::Deserialize;

use super::ImageError;
use super::digest::Digest;
use super::documents;
use super::limits::{MAX_DOCUMENT, READ_TIMEOUT};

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

pub(super) struct Repository {
    client: Client,
    reference: Reference,
    /// The repository's URL, with no final slash.
    base: String,
    token: RefCell<Option<String>>,
}

/// A token server may use either name, or both.
#[derive(Deserialize)]
struct Grant {
    token: Option<String>,
    access_token: Option<String>,
}

impl Repository {
    pub(super) fn new(reference: &Reference) -> Result<Self, ImageError> {
        // It fails only if a provider is installed already.
        #[expect(deprecated, reason = "anonymous pulls need no post-quantum key exchange")]
        rustls::crypto::ring::default_provider().install_default().ok();
        let client = Client::builder()
            .connect_timeout(CONNECT_TIMEOUT)
            .read_timeout(READ_TIMEOUT)
            .user_agent(concat!("purser/", env!("CARGO_PKG_VERSION")));
        let registry = reference.resolve_registry();
        let (scheme, client) = match is_loopback(registry) {
            true => ("http", client.no_proxy()),
            false => ("https", client.https_only(true)),
        };
        Ok(Self {
            client: client.build().map_err(|error| unreachable(reference, &error))?,
            reference: reference.clone(),
            base: format!("{scheme}://{registry}/v2/{}", reference.repository()),
            token: RefCell::default(),
        })
    }

    /// The manifest or index with this digest, or else the one that the reference's tag names.
    pub(super) async fn manifest(&self, digest: Option<Digest>) -> Result<Bytes, ImageError> {
        let tag = || self.reference.tag().unwrap_or("latest").to_owned();
        let name = digest.map_or_else(tag, |digest| digest.to_string());
        let response = self.get(&format!("manifests/{name}"), MANIFEST_TYPES).await?;
        let content = self.start_of(response, MAX_DOCUMENT + 1).await?;
        documents::check_size(content.len() as u64)?;
        Ok(content.into())
    }

    /// Other addresses that a descriptor lists are not visited.
    pub(super) async fn blob(&self, digest: Digest) -> Result<Response, ImageError> {
        self.get(&format!("blobs/{digest}"), "*/*").await
    }

    pub(super) async fn next_piece(
        &self,
        body: &mut Response,
    ) -> Result<Option<Bytes>, ImageError> {
        body.chunk().await.map_err(|error| unreachable(&self.reference, &error))
    }

    /// Gets a token when the registry asks for one, as it does again when that has expired.
    async fn get(&self, path: &str, accept: &str) -> Result<Response, ImageError> {
        let request = || {
            let request = self.client.get(format!("{}/{path}", self.base)).header(ACCEPT, accept);
            self.token.borrow().iter().fold(request, RequestBuilder::bearer_auth)
        };
        let mut response = self.send(request()).await?;
        if let Some(ask) = self.token_request(&response) {
            let grant = self.successful(self.send(ask).await?).await?;
            let grant = self.start_of(grant, MAX_TOKEN_ANSWER).await?;
            let grant = serde_json::from_slice(&grant).ok();
            let token = grant.and_then(|it: Grant| it.token.or(it.access_token));
            let token =
                token.ok_or_else(|| self.failed("its token server gave no token".into()))?;
            self.token.replace(Some(token));
            response = self.send(request()).await?;
        }
        self.successful(response).await
    }

    /// What a 401 with a bearer challenge says to ask for.
    fn token_request(&self, response: &Response) -> Option<RequestBuilder> {
        let headers = response.headers().get_all(WWW_AUTHENTICATE).iter();
        let bearer = headers
            .filter(|_| response.status() == StatusCode::UNAUTHORIZED)
            .filter_map(|header| http_auth::parse_challenges(header.to_str().ok()?).ok())
            .flatten()
            .find(|challenge| challenge.scheme.eq_ignore_ascii_case("bearer"))?;
        let parameter = |name: &str| {
            let found = bearer.params.iter().find(|(key, _)| key.eq_ignore_ascii_case(name));
            found.map(|(_, value)| value.to_unescaped())
        };
        let scope = format!("repository:{}:pull", self.reference.repository());
        let query = [("scope", Some(scope)), ("service", parameter("service"))];
        Some(self.client.get(parameter("realm")?).query(&query))
    }

    async fn send(&self, request: RequestBuilder) -> Result<Response, ImageError> {
        request.send().await.map_err(|error| unreachable(&self.reference, &error))
    }

    async fn successful(&self, response: Response) -> Result<Response, ImageError> {
        let registry = self.reference.registry().to_owned();
        match response.status() {
            status if status.is_success() => Ok(response),
            StatusCode::NOT_FOUND => Err(ImageError::NotFound(registry)),
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
                Err(ImageError::Unauthorized(registry))
            }
            status => {
                let text = self.start_of(response, MAX_ERROR_TEXT).await.unwrap_or_default();
                Err(self.failed(format!("{status} {}", String::from_utf8_lossy(&text))))
            }
        }
    }

    /// At most `limit` bytes of a body, which must not take long to come.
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

fn is_loopback(registry: &str) -> bool {
    let host = registry.split_once(':').map_or(registry, |(host, _port)| host);
    host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
}

/// Only the innermost error says what happened, such as "connection refused".
fn unreachable(reference: &Reference, error: &(dyn Error + 'static)) -> ImageError {
    let cause = std::iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error);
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
