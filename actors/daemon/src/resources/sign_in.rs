//! What `purser login` keeps in the vault: the tokens, and all that a refresh or a revocation needs.

use std::collections::BTreeSet;

use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::Request;
use hyper::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE};
use purser_wire::payload::secret::Secret;
use serde::{Deserialize, Serialize};
use url::form_urlencoded;

use crate::base::config::GrantType;

#[derive(Debug, Serialize, Deserialize)]
pub struct StoredLogin {
    /// The [name](crate::config::SignIn::server_name) of the only server that may get its tokens.
    pub server: String,
    pub issuer: String,
    pub token_url: String,
    pub revocation_url: Option<String>,
    pub client: OAuthClient,
    pub grant: GrantType,
    /// The resource indicator, as the server wrote it.
    pub resource: String,
    pub requested_scopes: BTreeSet<String>,
    pub access_token: Secret,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub refresh_token: Option<Secret>,
    /// In Unix seconds.
    pub expires_at: Option<u64>,
}

/// Purser's registration as a client of an issuer.
#[derive(Debug, Serialize, Deserialize)]
pub struct OAuthClient {
    pub id: String,
    pub secret: Option<Secret>,
    /// The issuer takes the secret only in the form, and not in a header.
    pub posts_secret: bool,
}

impl StoredLogin {
    /// `None` if `purser login` did not write this value.
    pub fn read(value: &Secret) -> Option<Self> {
        serde_json::from_str(&value.expose_text()).ok()
    }

    pub fn can_refresh(&self) -> bool {
        self.refresh_token.is_some() || self.grant == GrantType::ClientCredentials
    }

    /// The request for a new access token. `None` if only a new sign-in can get one.
    pub(crate) fn refresh_request(&self) -> Option<Request<Vec<u8>>> {
        let token = self.refresh_token.as_ref().map(Secret::expose_text);
        let scope = Vec::from_iter(self.requested_scopes.iter().map(String::as_str)).join(" ");
        let mut form = vec![("resource", &*self.resource)];
        match self.grant {
            GrantType::AuthorizationCode => {
                form.extend([("grant_type", "refresh_token"), ("refresh_token", token.as_ref()?)]);
            }
            GrantType::ClientCredentials => {
                form.push(("grant_type", "client_credentials"));
                form.extend((!scope.is_empty()).then_some(("scope", &*scope)));
            }
        }
        self.client.post(&self.token_url, &form)
    }

    /// One request for each token, or none if the issuer offers no revocation.
    pub fn revocation_requests(&self) -> Vec<Request<Vec<u8>>> {
        let tokens = [
            ("refresh_token", self.refresh_token.as_ref()),
            ("access_token", Some(&self.access_token)),
        ];
        let request = |(kind, token): (&str, Option<&Secret>)| {
            let form = [("token", &*token?.expose_text()), ("token_type_hint", kind)];
            self.client.post(self.revocation_url.as_ref()?, &form)
        };
        tokens.into_iter().filter_map(request).collect()
    }
}

impl OAuthClient {
    /// A form that is sent in this client's name (RFC 6749, section 2.3.1).
    fn post(&self, url: &str, fields: &[(&str, &str)]) -> Option<Request<Vec<u8>>> {
        let mut request = Request::post(url)
            .header(ACCEPT, "application/json")
            .header(CONTENT_TYPE, "application/x-www-form-urlencoded");
        let mut form = form_urlencoded::Serializer::new(String::new());
        form.extend_pairs(fields);
        match self.secret.as_ref().map(Secret::expose_text) {
            Some(secret) if !self.posts_secret => {
                let encode = |text: &str| {
                    String::from_iter(form_urlencoded::byte_serialize(text.as_bytes()))
                };
                let pair =
                    BASE64_STANDARD.encode(format!("{}:{}", encode(&self.id), encode(&secret)));
                request = request.header(AUTHORIZATION, format!("Basic {pair}"));
            }
            secret => {
                form.append_pair("client_id", &self.id);
                form.extend_pairs(secret.map(|secret| ("client_secret", secret)));
            }
        }
        request.body(form.finish().into()).ok()
    }
}
