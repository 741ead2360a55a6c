//! Gets a login for a server's URL: chooses the OAuth client and the scopes, and runs the grant.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Context, Result, anyhow, bail, ensure};
use purser_daemon::config::GrantType;
use purser_daemon::{OAuthClient, StoredLogin};
use purser_wire::payload::secret::Secret;
use reqwest::Url;
use rmcp::transport::auth::{
    AuthorizationCallback, AuthorizationManager, AuthorizationMetadata, ClientCredentialsConfig,
    OAuthClientConfig, OAuthTokenResponse, WWWAuthenticateParams,
};
use serde::Deserialize;

use super::callback::{Callback, callback_url, parameter};
use super::discovery::{Discovered, discover};
use super::{Browser, Http};
use crate::cli::output;

/// The scope that asks an OpenID Connect issuer for a refresh token.
const OFFLINE: &str = "offline_access";

/// What the vault and the daemon know before a sign-in.
pub(crate) struct Known {
    /// The login that this one replaces.
    pub(crate) login: Option<StoredLogin>,
    /// The `WWW-Authenticate` of the requests that the server has refused.
    pub(crate) challenges: Vec<String>,
    pub(crate) client_secret: Option<Secret>,
}

#[derive(Deserialize)]
struct Tokens {
    access_token: Secret,
    refresh_token: Option<Secret>,
    expires_in: Option<u64>,
}

struct Flow {
    http: Arc<Http>,
    manager: AuthorizationManager,
    metadata: AuthorizationMetadata,
    issuer: String,
    scopes: BTreeSet<String>,
}

pub(crate) async fn sign_in(http: Http, known: Known, browser: Browser) -> Result<StoredLogin> {
    let http = Arc::new(http);
    let Discovered { manager, metadata, scopes } =
        discover(&http, known.challenges.last().map(String::as_str)).await?;
    let issuer = metadata.issuer.clone().unwrap_or_default();
    let mut flow = Flow { http, manager, metadata, issuer, scopes: BTreeSet::new() };
    flow.check_issuer(&known)?;
    flow.choose_scopes(scopes, &known);
    match flow.http.config.oauth.grant {
        GrantType::AuthorizationCode => flow.ask_user(known, browser).await,
        GrantType::ClientCredentials => flow.ask_as_client(known).await,
    }
}

impl Flow {
    /// A client's id and secret belong to one issuer, and the server could name another at any time.
    fn check_issuer(&self, known: &Known) -> Result<()> {
        let oauth = &self.http.config.oauth;
        let has_same_client = |it: &&StoredLogin| oauth.client_id.as_ref() == Some(&it.client.id);
        let Some(earlier) = known.login.as_ref().filter(has_same_client) else { return Ok(()) };
        ensure!(
            earlier.issuer == self.issuer || oauth.issuer.is_some(),
            "`oauth.client_id` was last used at {}, but the server now names the issuer {}; set \
             `oauth.issuer` to the one at which the client is registered",
            earlier.issuer,
            self.issuer
        );
        Ok(())
    }

    fn choose_scopes(&mut self, usual: Vec<String>, known: &Known) {
        let config = &self.http.config;
        let demanded = known
            .challenges
            .iter()
            .filter_map(|challenge| WWWAuthenticateParams::parse(challenge, &config.server).scope);
        let demanded = Vec::from_iter(demanded).join(" ");
        let demanded = demanded.split_whitespace().map(String::from);
        if let Some(chosen) = &config.oauth.scopes {
            self.scopes.extend(chosen.iter().cloned());
            for scope in demanded.filter(|scope| !self.scopes.contains(scope)) {
                output::note(format_args!(
                    "The server asked for {scope}, which `oauth.scopes` lacks."
                ));
            }
        } else {
            let is_for_the_same =
                |it: &&StoredLogin| it.issuer == self.issuer && it.server == config.server_name();
            let earlier = known.login.iter().filter(is_for_the_same);
            let earlier = earlier.flat_map(|login| login.requested_scopes.clone());
            self.scopes = earlier.chain(usual).chain(demanded).collect();
        }
        // Add `OFFLINE` only beside other scopes. Alone, it would replace the issuer's default scopes.
        let is_offered = self.metadata.scopes_supported.iter().flatten().any(|it| it == OFFLINE);
        if is_offered
            && !self.scopes.is_empty()
            && config.oauth.grant == GrantType::AuthorizationCode
        {
            self.scopes.insert(OFFLINE.into());
        }
    }

    async fn ask_user(mut self, known: Known, browser: Browser) -> Result<StoredLogin> {
        let (http, issuer) = (self.http.clone(), self.issuer.clone());
        let methods = &self.metadata.code_challenge_methods_supported;
        ensure!(
            methods.iter().flatten().any(|method| method == "S256"),
            "{issuer} does not offer PKCE with S256, without which MCP allows no sign-in; ask the \
             server's owner, or use an API key"
        );
        for endpoint in [&self.metadata.authorization_endpoint, &self.metadata.token_endpoint] {
            http.config
                .network_for(&Url::parse(endpoint).context("the issuer's metadata is broken")?)?;
        }
        let url = http.config.oauth.callback.clone().unwrap_or_else(|| callback_url(0));
        let mut callback = Callback::listen(url).await?;
        let client = self.client(callback.url().as_str(), known.client_secret).await?;
        let mut link = self.link().await?;
        let parameters = &http.config.oauth.parameters;
        link.query_pairs_mut().extend_pairs(parameters);
        // OpenID Connect ignores `offline_access` without `prompt=consent`.
        if self.scopes.contains(OFFLINE) && !parameters.contains_key("prompt") {
            link.query_pairs_mut().append_pair("prompt", "consent");
        }
        browser.show(&link)?;

        let redirect = callback.wait(parameter(&link, "state")).await?;
        let tokens = self.redeem(&redirect.url).await;
        redirect.report(tokens.is_ok()).await;
        self.finish(client, &link, &tokens?)
    }

    async fn redeem(&self, redirect: &Url) -> Result<OAuthTokenResponse> {
        let is_from_issuer = parameter(redirect, "iss").is_none_or(|it| it == self.issuer);
        ensure!(is_from_issuer, "the browser's answer is not from {}; try again", self.issuer);
        if let Some(error) = parameter(redirect, "error") {
            let details = parameter(redirect, "error_description").unwrap_or_default();
            bail!("{} refused the sign-in: {error} {details}", self.issuer);
        }
        let AuthorizationCallback { code, csrf_token, issuer, .. } =
            AuthorizationCallback::from_redirect_url(redirect.as_str())?;
        let tokens =
            self.manager.exchange_code_for_token_with_issuer(&code, &csrf_token, issuer.as_deref());
        tokens.await.map_err(|error| anyhow!(self.http.explain(error)))
    }

    async fn ask_as_client(mut self, known: Known) -> Result<StoredLogin> {
        // No link is opened, but only a link shows the resource indicator that `rmcp` has found.
        let mut metadata = self.metadata.clone();
        (metadata.response_types_supported, metadata.code_challenge_methods_supported) =
            (None, None);
        self.manager.set_metadata(metadata);
        let client = self.client(callback_url(0).as_str(), known.client_secret).await?;
        let link = self.link().await?;
        let grant = ClientCredentialsConfig::ClientSecret {
            client_id: client.client_id.clone(),
            client_secret: client.client_secret.clone().unwrap_or_default(),
            scopes: self.scopes.iter().cloned().collect(),
            resource: parameter(&link, "resource"),
        };
        let tokens = self.manager.exchange_client_credentials(&grant).await;
        let tokens = tokens.map_err(|error| anyhow!(self.http.explain(error)))?;
        self.finish(client, &link, &tokens)
    }

    /// A pre-registered client, or else a metadata document, or else a new registration.
    async fn client(
        &mut self,
        callback: &str,
        secret: Option<Secret>,
    ) -> Result<OAuthClientConfig> {
        let oauth = &self.http.config.oauth;
        let takes_documents = self.extra("client_id_metadata_document_supported") == true;
        let document = oauth.client_metadata_url.as_ref().filter(|_| takes_documents);
        if let Some(id) = oauth.client_id.as_ref().or(document) {
            let mut client = OAuthClientConfig::new(id, callback);
            client.client_secret = secret.map(|secret| secret.expose_text().trim().to_owned());
            self.manager.configure_client(client.clone())?;
            return Ok(client);
        }
        let remedy = "register one there with the redirect URL http://localhost:PORT/callback, and \
                      set the tool's `oauth.client_id` and `oauth.callback_port`";
        ensure!(
            self.metadata.registration_endpoint.is_some(),
            "{} takes only clients that it knows; {remedy}",
            self.issuer
        );
        let scopes = Vec::from_iter(self.scopes.iter().map(String::as_str));
        let client = self.manager.register_client("Purser", callback, &scopes).await;
        client.map_err(|error| {
            anyhow!("{} took no new client ({}); {remedy}", self.issuer, self.http.explain(error))
        })
    }

    async fn link(&self) -> Result<Url> {
        let scopes = Vec::from_iter(self.scopes.iter().map(String::as_str));
        Ok(self.manager.get_authorization_url(&scopes).await?.parse()?)
    }

    /// A member of the issuer's metadata that `rmcp` has no field for.
    fn extra(&self, name: &str) -> serde_json::Value {
        self.metadata.additional_fields.get(name).cloned().unwrap_or_default()
    }

    fn finish(
        self,
        client: OAuthClientConfig,
        link: &Url,
        tokens: &OAuthTokenResponse,
    ) -> Result<StoredLogin> {
        let Tokens { access_token, refresh_token, expires_in } =
            serde_json::from_str(&serde_json::to_string(tokens)?)?;
        let now = SystemTime::UNIX_EPOCH.elapsed()?;
        let methods = self.extra("token_endpoint_auth_methods_supported");
        let takes = |method: &str| methods.as_array().into_iter().flatten().any(|it| it == method);
        Ok(StoredLogin {
            server: self.http.config.server_name(),
            revocation_url: self.extra("revocation_endpoint").as_str().map(String::from),
            token_url: self.metadata.token_endpoint,
            issuer: self.issuer,
            client: OAuthClient {
                id: client.client_id,
                secret: client.client_secret.as_deref().map(Secret::from_text),
                posts_secret: takes("client_secret_post") && !takes("client_secret_basic"),
            },
            grant: self.http.config.oauth.grant,
            resource: parameter(link, "resource").unwrap_or_default(),
            requested_scopes: self.scopes,
            access_token,
            refresh_token,
            expires_at: expires_in.map(|seconds| now.as_secs().saturating_add(seconds)),
        })
    }
}
