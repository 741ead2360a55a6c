//! Which of an issuer's endpoints a request is for.

use hyper::Method;
use hyper::http::request::Parts;
use percent_encoding::percent_decode_str;
use url::Url;

use super::super::route::Destination;
use crate::base::config::OAuth;

const REVOKING_WORDS: [&str; 6] =
    ["revoke", "revocation", "logout", "signout", "deauthorize", "invalidate"];

/// A path revokes the caller's own login if its other words are all among these, or in the token
/// endpoint's path. Any other path, such as `/keys/7/revoke`, is an ordinary API call.
const LOGIN_WORDS: &str = "access account api auth connect current login me o oauth oidc openid \
    protocol refresh self services session token tokens user users v";

#[derive(Debug, PartialEq)]
pub(super) enum Endpoint {
    Token,
    Revoke,
}

impl Endpoint {
    pub(super) fn of(config: &OAuth, to: &Destination, head: &Parts) -> Option<Self> {
        let is_at_issuer = config.issuer.covers(&to.host, to.port);
        // Parsing removes `..` from the path, as a server would.
        let url = Url::parse(&format!("http://host{}", head.uri.path())).ok()?;
        let (path, token_path) = (url.path(), config.token_url.path());
        if is_at_issuer && path.trim_end_matches('/') == token_path.trim_end_matches('/') {
            return Some(if head.method == Method::DELETE { Self::Revoke } else { Self::Token });
        }
        revokes(path, token_path).then_some(Self::Revoke)
    }
}

fn revokes(path: &str, token_path: &str) -> bool {
    let words = |path: &str| -> Vec<String> {
        let path = percent_decode_str(path).decode_utf8_lossy().to_ascii_lowercase();
        let words = path.split(|c: char| !c.is_ascii_alphanumeric()).filter(|it| !it.is_empty());
        words.map(str::to_owned).collect()
    };
    let (words, of_issuer) = (words(path), words(token_path));
    let is_revoking = |word: &String| REVOKING_WORDS.contains(&&**word);
    let is_of_login = |(place, word): (usize, &String)| {
        // A number is a version if it ends a word (`oauth2`) or starts the path (`/2/auth`).
        let letters = word.trim_end_matches(|c: char| c.is_ascii_digit());
        is_revoking(word)
            || of_issuer.contains(word)
            || LOGIN_WORDS.split(' ').any(|it| it == letters)
            || (letters.is_empty() && place == 0)
    };
    words.iter().any(is_revoking) && words.iter().enumerate().all(is_of_login)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_path_about_the_login_itself_revokes_it() {
        let token_path = "/realms/shop/protocol/openid-connect/token";
        for path in [
            "/revoke",
            "/oauth/revoke/",
            "/OAuth2/%52evoke",
            "/api/auth.revoke",
            "/2/auth/token/revoke",
            "/v1/oauth/revoke_token",
            "/realms/shop/protocol/openid-connect/logout",
        ] {
            assert!(revokes(path, token_path), "{path}");
        }
        for path in ["/v1/keys/7/revoke", "/api/v4/users/7/logout", "/repos/me/revoke", "/oauth"] {
            assert!(!revokes(path, token_path), "{path}");
        }
    }
}
