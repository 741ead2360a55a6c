//! Distinguishes a login that a program has *given up*, by removing its tokens, from a rotated one.
//!
//! A program whose refresh is refused often empties its tokens and keeps the rest of its file.
//! Mistaking a rotation for that would lose a login. So a value counts as given up only if nothing
//! in it could be a new token.

use std::collections::HashSet;

use purser_wire::payload::fields::{Field, Fields, Role, looks_random};
use purser_wire::payload::secret::Secret;

/// Whether `new` is `old` with its tokens taken out.
pub(super) fn is_given_up(old: &Secret, new: &Secret) -> bool {
    let (old, new) = (Fields::of(&old.expose_text()), Fields::of(&new.expose_text()));
    let mut new_names = new.names.difference(&old.names);
    if new.values.is_empty() && new_names.clone().next().is_none() {
        return !old.values.is_empty();
    }
    let (had, has, has_failed) = (texts(&old), texts(&new), reports_failure(&old, &new));
    // An error comes with links, request ids and other text that looks random. So after an error, a
    // field counts as a possible token only by its name.
    let is_place_of_token = |field: &Field| {
        field.role.is_token()
            || field.role == Role::Unnamed
            || old.values.iter().any(|was| was.path == field.path && was.is_token())
    };
    let could_be_new_token = |field: &Field| {
        !had.contains(&*field.text)
            && could_be_token(field)
            && (!has_failed || is_place_of_token(field))
    };
    if new_names.any(|name| looks_random(name)) || new.values.iter().any(could_be_new_token) {
        return false;
    }
    let are_all_gone = |is_one: fn(&&Field) -> bool| {
        let mut tokens = old.values.iter().filter(is_one).peekable();
        tokens.peek().is_some() && tokens.all(|token| !has.contains(&*token.text))
    };
    are_all_gone(|field| field.role == Role::RefreshToken) || are_all_gone(|field| field.is_token())
}

fn texts(fields: &Fields) -> HashSet<&str> {
    fields.values.iter().map(|field| &*field.text).collect()
}

/// Whether `new` has gained an error, or has a blank where the refresh token was.
fn reports_failure(old: &Fields, new: &Fields) -> bool {
    let has_error = |it: &Fields| it.values.iter().any(|field| field.path.contains("error"));
    let can_refresh = |it: &Fields| it.values.iter().any(|field| field.role == Role::RefreshToken);
    let is_refresh = |name: &String| Role::of(name, Role::Unnamed) == Role::RefreshToken;
    (has_error(new) && !has_error(old))
        || (can_refresh(old) && !can_refresh(new) && new.names.iter().any(is_refresh))
}

fn could_be_token(field: &Field) -> bool {
    looks_random(&field.text)
        || match field.role {
            Role::RefreshToken | Role::Token | Role::Unnamed => true,
            Role::Other => field.text.parse::<f64>().is_err(),
            Role::Metadata => false,
        }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NESTED: &str = r#"{"oauth": {"accessToken": "a1", "refreshToken": "r1",
        "expiresAt": 1800000000000, "scopes": ["user:read"], "subscriptionType": "max"}}"#;
    const WITH_ID: &str = r#"{"auth_mode": "chat", "last_refresh": "2027-01-01T00:00:00Z", "tokens":
        {"id_token": "i1", "access_token": "a1", "refresh_token": "r1", "account_id": "7"}}"#;
    const LINES: &str = "[default]\nuser = me\naccess_token = \"a1\"\nrefresh_token = \"r1\"\n";
    const YAML: &str = "example.com:\n  user: me\n  oauth_token: t1\n  editor: vi\n";

    fn judge(old: &str, new: &str) -> bool {
        is_given_up(&Secret::from_text(old), &Secret::from_text(new))
    }

    #[test]
    fn a_login_whose_tokens_are_blank_or_gone_is_given_up() {
        let without_tokens = |old: &str, blank| {
            old.replace(r#""a1""#, blank).replace(r#""r1""#, blank).replace("1800000000000", "0")
        };
        for old in [NESTED, WITH_ID, LINES] {
            for blank in [r#""""#, "null"] {
                assert!(judge(old, &without_tokens(old, blank)), "{old} {blank}");
            }
            assert!(judge(old, &old.replace("r1", "")), "{old}");
            assert!(judge(old, "{}") && judge(old, " \n") && judge(old, "null"), "{old}");
        }
        for (old, new) in [
            (NESTED, r#"{"oauth": null}"#),
            (NESTED, r#"{"oauth": {"scopes": ["user:read"], "expiresAt": 1800000000001}}"#),
            (NESTED, r#"{"error": "invalid_grant", "loggedOut": true, "failures": 1}"#),
            (WITH_ID, r#"{"last_refresh": "2027-01-02T00:00:00Z", "tokens": {"account_id": "7"}}"#),
            (LINES, "# saved at 2027-01-02T00:00:00Z\n[default]\nuser = me\n"),
            (YAML, "example.com:\n  user: me\n  oauth_token:\n  editor: vi\n"),
            ("export API_TOKEN=t1\nREGION=eu", "export API_TOKEN=\nREGION=eu"),
            (r#"{"rt": "9f8e7d6c5b4a39281706", "theme": "dark"}"#, r#"{"theme": "dark"}"#),
            (r#"{"a": "{\"token\":\"t1\",\"b\":\"c\"}"}"#, r#"{"a": "{\"b\":\"c\"}"}"#),
            ("token-1", "{}"),
        ] {
            assert!(judge(old, new), "{old} to {new}");
        }
    }

    #[test]
    fn a_value_that_has_a_new_token_or_keeps_its_refresh_token_is_a_rotation() {
        for old in [NESTED, WITH_ID, LINES] {
            for (access, refresh) in [("a2", "r2"), ("", "r2"), ("", "r1"), ("a2", "")] {
                let new = old.replace("a1", access).replace("r1", refresh).replace("i1", "");
                assert!(!judge(old, &new), "{new}");
            }
        }
        for (old, new) in [
            (WITH_ID, r#"{"tokens": {"refresh_token": "r2"}}"#),
            (WITH_ID, r#"{"moved": {"grant": "r1"}}"#),
            (WITH_ID, r#"{"renamed": "r2"}"#),
            (WITH_ID, r#"{"state": "9f8e7d6c5b4a39281706"}"#),
            (WITH_ID, r#"{"9f8e7d6c5b4a39281706": true}"#),
            (WITH_ID, "r2"),
            (r#"{"access": "a1", "refresh": {"value": "r1"}}"#, r#"{"refresh": {"value": "r1"}}"#),
            (r#"{"refresh": "r1", "next_refresh": "r2"}"#, r#"{"refresh": "r2"}"#),
            (r#"{"tokens": ["t1", "t2"]}"#, r#"{"tokens": ["t2"]}"#),
            (r#"{"refresh": 7}"#, r#"{"refresh": 8}"#),
            (r#"{"refresh": "r1", "expires_at": 1}"#, r#"{"refresh": "r1", "expires_at": 2}"#),
            ("{}", r#"{"refresh": "r1"}"#),
            ("refresh_token:\n  r1", "refresh_token:\n  r2"),
            (YAML, &YAML.replace("t1", "t2")),
            ("token-1", "token-2"),
            ("1", "0"),
            ("YWJjZA==", "ZWZnaA=="),
            ("YWJj", "ZWZnaGk="),
            ("me:first", "me:second"),
        ] {
            assert!(!judge(old, new), "{old} to {new}");
        }
    }

    #[test]
    fn an_error_or_a_blank_refresh_token_is_given_up_whatever_text_comes_with_it() {
        for new in [
            r#"{"refresh_token":null,"error":"invalid_grant","error_uri":"https://example.com/docs/oauth2/errors"}"#,
            r#"{"error":"temporarily_unavailable","error_description":"try again","request_id":"req_011CPa8Xy7Zb3"}"#,
            r#"{"refresh_token":"","expires":"Thu, 01 Jan 1970","needsLogin":"yes"}"#,
            r#"{"errors": [{"detail": "revoked"}], "trace": "9f8e7d6c5b4a39281706"}"#,
            "refresh_token=\nhint=log in again\nsession_expired=yes",
        ] {
            for old in [NESTED, WITH_ID, LINES] {
                assert!(judge(old, new), "{old} to {new}");
            }
        }
    }

    #[test]
    fn a_new_token_beside_an_error_or_a_blank_is_a_rotation() {
        for (old, new) in [
            (WITH_ID, r#"{"error": "slow_down", "refresh_token": "r2"}"#),
            (WITH_ID, r#"{"error": "slow_down", "refresh_token": "r1"}"#),
            (WITH_ID, r#"{"refresh_token": null, "api_key": "k2"}"#),
            (WITH_ID, r#"{"error": null, "renamed": "r2"}"#),
            (
                r#"{"rt": "9f8e7d6c5b4a39281706"}"#,
                r#"{"rt": "0a1b2c3d4e5f60718293", "error": "x"}"#,
            ),
            (r#"{"token": "t1", "refresh": ""}"#, r#"{"renamed": "t2", "refresh": ""}"#),
        ] {
            assert!(!judge(old, new), "{old} to {new}");
        }
    }

    #[test]
    fn a_native_programs_json_value_is_judged_as_a_file_is() {
        let json = |text: &str| Secret::from_json(text.as_bytes()).unwrap();
        assert!(is_given_up(&json(NESTED), &json("{}")));
        assert!(!is_given_up(&json(NESTED), &json(&NESTED.replace("r1", "r2"))));
    }
}
