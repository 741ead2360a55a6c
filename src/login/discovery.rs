//! Finds a server's issuer, and the scopes to ask it for.

use std::sync::Arc;

use anyhow::{Result, anyhow, bail};
use hyper::header::{ACCEPT, CONTENT_TYPE};
use hyper::{Request, StatusCode};
use reqwest::Url;
use rmcp::transport::auth::{AuthError, AuthorizationManager, AuthorizationMetadata};

use super::Http;

/// The request that provokes a challenge. It lists tools, because some servers allow the handshake
/// without a login.
const PROBE: &str = r#"{"jsonrpc":"2.0","id":1,"method":"tools/list"}"#;

pub(super) struct Discovered {
    /// It has the metadata and the resource indicator.
    pub(super) manager: AuthorizationManager,
    pub(super) metadata: AuthorizationMetadata,
    /// Those of the server's challenge, or else all that it lists.
    pub(super) scopes: Vec<String>,
}

/// `earlier` is a challenge that the server gave to a call. It is used if the probe gets no challenge.
pub(super) async fn discover(http: &Arc<Http>, earlier: Option<&str>) -> Result<Discovered> {
    let config = &http.config;
    let challenge = probe(http).await?;
    let mut manager = manager_for(&config.server, http).await?;
    let found = manager.resolve_metadata_from_challenge(challenge.as_deref().or(earlier)).await;
    let metadata = match (found, &config.oauth.issuer) {
        (Err(error @ AuthError::ProtectedResourceMetadataInvalid { .. }), _) => {
            bail!("{error}; check the tool's `url`")
        }
        // The metadata comes from the named issuer itself, so that a server cannot claim that name
        // for endpoints of its own.
        (_, Some(issuer)) => {
            let mut manager = manager_for(&Url::parse(issuer)?, http).await?;
            manager.set_expected_issuer(issuer)?;
            let found = manager.resolve_metadata().await;
            found.map_err(|it| anyhow!("{}; check `oauth.issuer`", http.explain(it)))?.metadata
        }
        (Ok(found), None) if found.source.is_discovered() => found.metadata,
        (Ok(_), None) => bail!(
            "{} publishes no OAuth metadata; if it takes an API key, put that in the tool's \
             `secrets`, and otherwise name its issuer in `oauth.issuer`",
            config.server.origin().ascii_serialization()
        ),
        (Err(error), None) => {
            bail!("{}; if you know the issuer, name it in `oauth.issuer`", http.explain(error))
        }
    };
    let scopes = manager.select_initial_scopes(&[]).await;
    if let Some(resource) = &config.oauth.resource {
        manager = manager_for(resource, http).await?;
    }
    manager.set_metadata(metadata.clone());
    // The specification requires `iss` only of an issuer that advertises it.
    manager.set_allow_missing_response_issuer(true);
    Ok(Discovered { manager, metadata, scopes })
}

async fn manager_for(url: &Url, http: &Arc<Http>) -> Result<AuthorizationManager> {
    let mut url = url.clone();
    url.set_fragment(None);
    Ok(AuthorizationManager::new_with_oauth_http_client(url, http.clone()).await?)
}

/// The server's challenge to a request that has no token.
async fn probe(http: &Http) -> Result<Option<String>> {
    let request = Request::post(http.config.server.as_str())
        .header(ACCEPT, "application/json, text/event-stream")
        .header(CONTENT_TYPE, "application/json");
    let answer = http.send(request.body(PROBE.into())?).await?;
    let challenge = crate::bridge::challenge(answer.headers());
    Ok(Some(challenge).filter(|it| answer.status() == StatusCode::UNAUTHORIZED && !it.is_empty()))
}
