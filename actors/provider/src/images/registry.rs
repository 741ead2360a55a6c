//! Anonymous pulls from one repository of a registry.

use std::error::Error;
use std::net::IpAddr;
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use oci_client::client::{ClientConfig, ClientProtocol};
use oci_client::errors::{OciDistributionError, OciErrorCode};
use oci_client::manifest::{
    IMAGE_MANIFEST_LIST_MEDIA_TYPE, IMAGE_MANIFEST_MEDIA_TYPE, OCI_IMAGE_INDEX_MEDIA_TYPE,
    OCI_IMAGE_MEDIA_TYPE,
};
use oci_client::secrets::RegistryAuth;
use oci_client::{Client, Reference, RegistryOperation};

use super::ImageError;
use super::digest::Digest;
use super::documents::{self, Descriptor};
use super::job::Job;
use super::store::Blob;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const READ_TIMEOUT: Duration = Duration::from_secs(30);

const MANIFEST_TYPES: [&str; 4] = [
    OCI_IMAGE_INDEX_MEDIA_TYPE,
    OCI_IMAGE_MEDIA_TYPE,
    IMAGE_MANIFEST_LIST_MEDIA_TYPE,
    IMAGE_MANIFEST_MEDIA_TYPE,
];

/// Reads a reference by Docker's rules: `alpine` is `docker.io/library/alpine:latest`.
pub(super) fn parse_reference(text: &str) -> Result<Reference, ImageError> {
    text.parse().map_err(|_| ImageError::Reference(text.to_owned()))
}

pub(super) struct Repository {
    client: Client,
    reference: Reference,
}

impl Repository {
    pub(super) async fn connect(reference: &Reference) -> Result<Self, ImageError> {
        // It fails only if a provider is installed already.
        #[expect(deprecated, reason = "anonymous pulls need no post-quantum key exchange")]
        rustls::crypto::ring::default_provider().install_default().ok();
        let mut config = ClientConfig {
            connect_timeout: Some(CONNECT_TIMEOUT),
            read_timeout: Some(READ_TIMEOUT),
            user_agent: concat!("purser/", env!("CARGO_PKG_VERSION")),
            ..ClientConfig::default()
        };
        let registry = reference.resolve_registry();
        if let Some(host) = loopback_host(registry) {
            config.protocol = ClientProtocol::HttpsExcept(vec![registry.to_owned()]);
            // Naming a proxy, and exempting the host from it, is the one way to overrule `HTTP_PROXY`.
            config.http_proxy = Some(format!("http://{registry}"));
            config.no_proxy = Some(host.to_owned());
        }
        let client = Client::try_from(config).map_err(|error| explain(reference, error))?;
        let token = client.auth(reference, &RegistryAuth::Anonymous, RegistryOperation::Pull);
        answer(reference, token).await?;
        Ok(Self { client, reference: reference.clone() })
    }

    /// The manifest or index with this digest, or else the one that the reference names.
    pub(super) async fn manifest(&self, digest: Option<Digest>) -> Result<Bytes, ImageError> {
        let exact = digest.map(|digest| self.reference.clone_with_digest(digest.to_string()));
        let reference = exact.as_ref().unwrap_or(&self.reference);
        let pull =
            self.client.pull_manifest_raw(reference, &RegistryAuth::Anonymous, &MANIFEST_TYPES);
        let (content, _) = answer(reference, pull).await?;
        documents::check_size(content.len() as u64)?;
        digest.map_or(Ok(()), |digest| digest.verify(Digest::of(&content)))?;
        Ok(content)
    }

    /// Other addresses that a descriptor lists are not visited.
    pub(super) async fn blob(&self, wanted: &Descriptor, job: &Job) -> Result<Blob, ImageError> {
        let digest = wanted.digest.to_string();
        let pull = self.client.pull_blob_stream(&self.reference, digest.as_str());
        let mut pieces = answer(&self.reference, pull).await?;
        let mut blob = job.store.new_blob()?;
        while let Some(piece) = pieces.next().await {
            match piece {
                Ok(piece) if blob.size() + piece.len() as u64 <= wanted.size => {
                    job.progress.pass(piece.len() as u64);
                    blob.write(&piece)?;
                }
                Err(error) if blob.size() < wanted.size => {
                    return Err(unreachable(&self.reference, &error));
                }
                _ => return Err(ImageError::Mismatch(digest)),
            }
        }
        let blob = blob.finish();
        wanted.digest.verify(blob.digest)?;
        Ok(blob)
    }
}

fn loopback_host(registry: &str) -> Option<&str> {
    let host = registry.split_once(':').map_or(registry, |(host, _port)| host);
    let is_loopback = host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
    is_loopback.then_some(host)
}

/// `oci-client` reads tokens, manifests and error pages whole, so one without an end is cut off.
async fn answer<T>(
    reference: &Reference,
    request: impl Future<Output = Result<T, OciDistributionError>>,
) -> Result<T, ImageError> {
    match tokio::time::timeout(READ_TIMEOUT, request).await {
        Ok(answer) => answer.map_err(|error| explain(reference, error)),
        Err(_) => Err(ImageError::Unreachable {
            registry: reference.registry().to_owned(),
            cause: format!("no whole answer came in {} s", READ_TIMEOUT.as_secs()),
        }),
    }
}

fn explain(reference: &Reference, error: OciDistributionError) -> ImageError {
    use OciDistributionError::*;
    use OciErrorCode::{Denied, ManifestUnknown, NameUnknown, NotFound, Unauthorized};

    let registry = reference.registry().to_owned();
    let code = match &error {
        RegistryError { envelope, .. } => envelope.errors.first().map(|error| &error.code),
        _ => None,
    };
    match (&error, code) {
        (RequestError(error), _) => unreachable(reference, error),
        (DigestError(_), _) => ImageError::Mismatch(reference.whole()),
        (ServerError { code: 404, .. }, _)
        | (_, Some(ManifestUnknown | NameUnknown | NotFound)) => ImageError::NotFound(registry),
        (
            UnauthorizedError { .. } | AuthenticationFailure(_) | ServerError { code: 403, .. },
            _,
        )
        | (_, Some(Unauthorized | Denied)) => ImageError::Unauthorized(registry),
        _ => {
            ImageError::Registry { registry, answer: error.to_string().chars().take(300).collect() }
        }
    }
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
            assert!(loopback_host(registry).is_some(), "{registry}");
        }
        for registry in ["localhost.example.com", "127.0.0.1.example.com:80", "10.0.0.1:5000"] {
            assert_eq!(loopback_host(registry), None);
        }
    }
}
