//! Requests to the remote server. No request goes to another origin, and errors show only the
//! origin of the server's URL.

use std::time::Duration;
use std::{env, fmt};

use anyhow::{Context, Result, anyhow};
use bytes::Bytes;
use purser_daemon::config::SignIn;
use purser_wire::payload::broker::ERROR_HEADER;
use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderName, HeaderValue};
use reqwest::{Certificate, Client, Method, Response, StatusCode, Url, redirect};

use super::challenge::Challenged;
use super::{AUTHORITY, Remote, SecretPlace, secret_variable};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);

pub(super) struct Upstream {
    pub(super) url: Url,
    client: Client,
    signs_in: bool,
}

impl Upstream {
    pub(super) fn new(remote: &Remote) -> Result<Self> {
        #[expect(deprecated, reason = "it is the provider that the rest of Purser uses")]
        rustls::crypto::ring::default_provider().install_default().ok();
        let url = url(remote)?;
        let origin = url.origin();
        // The other redirects would turn a POST into a GET.
        let redirects = redirect::Policy::custom(move |attempt| {
            let keeps_method = matches!(attempt.status().as_u16(), 307 | 308);
            match keeps_method && attempt.url().origin() == origin {
                true => redirect::Policy::default().redirect(attempt),
                false => attempt.stop(),
            }
        });
        let mut client = Client::builder()
            .user_agent(concat!("purser/", env!("CARGO_PKG_VERSION")))
            .default_headers(headers(remote)?)
            .redirect(redirects)
            .referer(false)
            .connect_timeout(CONNECT_TIMEOUT)
            // A request that is sent just as the server closes an idle connection is lost.
            .pool_idle_timeout(Duration::from_secs(4));
        let authorities = env::vars().filter(|(name, _)| name.starts_with(AUTHORITY));
        let authorities =
            authorities.map(|(_, der)| Ok(Certificate::from_der(&hex::decode(der)?)?));
        let authorities: Vec<_> = authorities.collect::<Result<_>>()?;
        // With a login, the bridge connects to the broker, and the broker connects to the server.
        if !authorities.is_empty() && env::var_os(SignIn::VARIABLE).is_none() {
            client = client.tls_certs_only(authorities);
        }
        let client = client.build().context("cannot set up TLS")?;
        Ok(Self { url, client, signs_in: remote.signs_in })
    }

    /// `url` must be of the server's origin, since the request carries its secrets.
    pub(super) async fn send(
        &self,
        method: Method,
        url: &Url,
        headers: HeaderMap,
        body: Bytes,
    ) -> Result<Response> {
        let request = self.client.request(method, url.clone()).headers(headers).body(body);
        let response = request.send().await.map_err(|error| self.broken(error))?;
        let why = response.headers().get(ERROR_HEADER);
        let why = why.map(|why| String::from_utf8_lossy(why.as_bytes()).into_owned());
        match (Challenged::of(&response, why.as_deref()).filter(|_| self.signs_in), why) {
            (Some(challenged), _) => Err(challenged.into()),
            (None, Some(why)) => Err(anyhow!(why)),
            (None, None) => Ok(response),
        }
    }

    /// The error for a failed connection. It shows only the root cause, which says what happened.
    pub(super) fn broken(&self, error: reqwest::Error) -> anyhow::Error {
        anyhow!("cannot reach {self}: {}", anyhow!(error.without_url()).root_cause())
    }

    /// The error for a failing HTTP status. It leaves out the body, which may quote the request.
    pub(super) fn refused(&self, status: StatusCode) -> anyhow::Error {
        let remedy = match status.as_u16() {
            300..400 => {
                "a redirect is followed only within the origin, and only a 307 or a 308; set `url` to where it leads"
            }
            403 if self.signs_in => "check what the account that signed in may do",
            401 | 403 => "check the tool's `secrets` and their values in the vault",
            200..300 | 400 | 404 | 405 => "check the tool's `url` and `transport`",
            _ => "try again later",
        };
        anyhow!("{self} answered HTTP {status}; {remedy}")
    }
}

impl fmt::Display for Upstream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.url.origin().ascii_serialization())
    }
}

fn url(remote: &Remote) -> Result<Url> {
    let mut url = remote.url.clone();
    for (name, secret) in &remote.secrets {
        let SecretPlace::Url { pattern } = secret else { continue };
        let value = env::var(secret_variable(name)).ok();
        let value =
            value.with_context(|| format!("secret {name} is not text; set its key again"))?;
        url = url.replace(pattern, &value.trim().replace('#', "%23").replace('&', "%26"));
    }
    Ok(url.parse()?)
}

fn headers(remote: &Remote) -> Result<HeaderMap> {
    let mut headers = HeaderMap::new();
    for (name, value) in &remote.headers {
        headers.insert(HeaderName::try_from(name)?, value.try_into()?);
    }
    for (name, secret) in &remote.secrets {
        let SecretPlace::Header { header, prefix } = secret else { continue };
        let value = env::var(secret_variable(name)).ok();
        let value = value.map(|value| format!("{prefix}{}", value.trim()));
        let mut value = value.and_then(|it| HeaderValue::try_from(it).ok()).with_context(|| {
            format!("secret {name} cannot go in a header; set its key to one line of text")
        })?;
        value.set_sensitive(true);
        headers.insert(HeaderName::try_from(header)?, value);
    }
    if let Ok(placeholder) = env::var(SignIn::VARIABLE) {
        headers.insert(AUTHORIZATION, format!("Bearer {placeholder}").try_into()?);
    }
    Ok(headers)
}
