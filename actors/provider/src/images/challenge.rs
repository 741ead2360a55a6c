//! Answers a registry's `WWW-Authenticate` challenge.

use reqwest::header::WWW_AUTHENTICATE;
use reqwest::{Client, RequestBuilder, Response, StatusCode, Url};
use secrecy::ExposeSecret;

use super::docker::Login;
use super::registry::is_loopback;

pub(super) enum Challenge {
    /// Send the password with each request.
    Basic,
    /// Get a token from this server.
    Bearer { realm: Url, service: Option<String> },
}

impl Challenge {
    pub(super) fn of(response: &Response) -> Option<Self> {
        let headers = response.headers().get_all(WWW_AUTHENTICATE).iter();
        let challenges: Vec<_> = headers
            .filter(|_| response.status() == StatusCode::UNAUTHORIZED)
            .filter_map(|header| http_auth::parse_challenges(header.to_str().ok()?).ok())
            .flatten()
            .collect();
        let find = |scheme| challenges.iter().find(|it| it.scheme.eq_ignore_ascii_case(scheme));
        let Some(bearer) = find("bearer") else { return find("basic").map(|_| Self::Basic) };
        let parameter = |name: &str| {
            let found = bearer.params.iter().find(|(key, _)| key.eq_ignore_ascii_case(name));
            found.map(|(_, value)| value.to_unescaped())
        };
        Some(Self::Bearer {
            realm: parameter("realm")?.parse().ok()?,
            service: parameter("service"),
        })
    }
}

/// Asks for a token that pulls from `repository`. A login never crosses a network in the clear.
pub(super) fn token_request(
    client: &Client,
    realm: Url,
    service: Option<&str>,
    repository: &str,
    login: Option<&Login>,
) -> RequestBuilder {
    let scope = format!("repository:{repository}:pull");
    let mut fields = vec![("scope", scope.as_str())];
    fields.extend(service.map(|service| ("service", service)));
    let is_private = realm.scheme() == "https" || realm.host_str().is_some_and(is_loopback);
    match login.filter(|_| is_private) {
        None => client.get(realm).query(&fields),
        Some(Login::Password { user, password }) => {
            client.get(realm).query(&fields).basic_auth(user, Some(password.expose_secret()))
        }
        Some(Login::Identity(token)) => {
            fields.extend([
                ("grant_type", "refresh_token"),
                ("refresh_token", token.expose_secret()),
                ("client_id", "purser"),
            ]);
            client.post(realm).form(&fields)
        }
    }
}

#[cfg(test)]
mod tests {
    use reqwest::Request;
    use reqwest::header::AUTHORIZATION;

    use super::*;
    use crate::images::registry::http_client;

    fn request(realm: &str, login: &Login) -> Request {
        let client = http_client().tls_certs_only([]).build().unwrap();
        token_request(&client, realm.parse().unwrap(), Some("s"), "a/b", Some(login))
            .build()
            .unwrap()
    }

    #[test]
    fn a_token_server_gets_the_password_only_over_tls_or_loopback() {
        let login = Login::Password { user: "me".into(), password: "pw".into() };
        let realms = ["https://auth.example/t", "http://127.0.0.1:1/t", "http://auth.example/t"];
        let has_it = realms.map(|it| request(it, &login).headers().contains_key(AUTHORIZATION));
        assert_eq!(has_it, [true, true, false]);
    }

    #[test]
    fn an_identity_token_is_posted_as_a_refresh_token() {
        let request = request("https://auth.example/t", &Login::Identity("x&y".into()));
        let form = "scope=repository%3Aa%2Fb%3Apull&service=s&grant_type=refresh_token\
            &refresh_token=x%26y&client_id=purser";
        assert_eq!(request.body().unwrap().as_bytes().unwrap(), form.as_bytes());
        assert_eq!((request.method().as_str(), request.url().query()), ("POST", None));
    }
}
