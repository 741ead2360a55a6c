//! The settings of a secret with `mode = "oauth"`.

use url::Url;

use super::{Brokered, BrokeredHost, BrokeredKind, TokenFields};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OAuth {
    pub(crate) token_url: Url,
    /// The host of `token_url`.
    pub(crate) issuer: BrokeredHost,
    /// The hosts that get the access token.
    pub(crate) apis: Vec<BrokeredHost>,
    pub(crate) fields: TokenFields,
}

impl Brokered {
    /// Makes this secret a login. `None` if `token_url` is not the URL of one endpoint.
    pub fn into_login(mut self, token_url: &str, fields: TokenFields) -> Option<Self> {
        let issuer = BrokeredHost::of_url(token_url)?;
        let is_plain = |url: &Url| {
            url.username().is_empty() && url.password().is_none() && url.fragment().is_none()
        };
        let token_url =
            Url::parse(token_url).ok().filter(is_plain).filter(|_| !token_url.contains('*'))?;
        let apis = self.hosts.clone();
        self.hosts.push(issuer.clone());
        Some(Self {
            kind: BrokeredKind::OAuth(Box::new(OAuth { token_url, issuer, apis, fields })),
            ..self
        })
    }

    /// Whether both are logins with the same token endpoint.
    pub fn has_issuer_of(&self, other: &Self) -> bool {
        matches!((&self.kind, &other.kind), (BrokeredKind::OAuth(a), BrokeredKind::OAuth(b))
            if a.token_url == b.token_url)
    }
}
