use proptest::prelude::*;

use super::*;
use crate::resources::logins::answer::Reply;

const CODEX: &str = r#"{"auth_mode":"chatgpt","OPENAI_API_KEY":"sk-0123456789abcdef0123",
    "tokens":{"id_token":"id-1","access_token":"access-1","refresh_token":"refresh-1","account_id":"7"},
    "last_refresh":"2026-12-01T10:00:00.123456Z"}"#;
const CLAUDE: &str = r#"{"claudeAiOauth":{"accessToken":"access-1","refreshToken":"refresh-1",
    "expiresAt":1700000000000,"scopes":["user:inference","user:profile"],"subscriptionType":"max"},
    "mcpOAuth":{"notes|1":{"accessToken":"notes-access-0123456789","refreshToken":"notes-refresh-0123456789","expiresAt":5}}}"#;
const GOOGLE: &str = r#"{"token":"access-1","refresh_token":"refresh-1","client_id":"me",
    "client_secret":"hush","token_uri":"https://oauth2.example.com/token","expiry":"2026-12-01T10:00:00Z"}"#;

const ANSWER: &str = r#"{"access_token":"access-2","refresh_token":"refresh-2","id_token":"id-2","expires_in":3600}"#;

/// 2027-01-15T08:00:00Z.
fn now() -> SystemTime {
    UNIX_EPOCH + Duration::from_secs(1_800_000_000)
}

fn parse(text: &str) -> Result<Login, InvalidLogin> {
    Login::parse(&Secret::from_text(text), &TokenFields::default())
}

fn refreshed(login: &Login, answer: &str) -> Value {
    let reply = Reply::Answered { status: 200, body: answer.to_owned().into() };
    login.refreshed(&reply.read(&TokenFields::default(), now()).unwrap(), now()).json
}

#[test]
fn the_tokens_are_found_by_their_usual_names_at_any_depth() {
    for text in [
        CODEX,
        CLAUDE,
        GOOGLE,
        r#"{"anthropic":{"type":"oauth","access":"access-1","refresh":"refresh-1"}}"#,
        r#"[{"a/b":{"OAUTH_ACCESS_TOKEN":"access-1","oauth-refresh-token":"refresh-1"}}]"#,
        r#"{"access":{"token":"access-1"},"refresh":{"token":"refresh-1"}}"#,
        "\u{feff}{\"accessToken\":\"access-1\",\"refreshToken\":\"refresh-1\"}\r\n",
    ] {
        let login = parse(text).unwrap();
        let tokens = (login.token(Kind::Access), login.refresh_token());
        assert_eq!(tokens, (Some("access-1"), Some("refresh-1")), "{text}");
    }
}

#[test]
fn what_is_no_login_is_refused() {
    let two = r#"{"a":{"refresh":"1","access":"2"},"b":{"refresh":"3","access":"4"}}"#;
    for (text, why) in [
        ("refresh_token = 'r'", InvalidLogin::NotJson),
        ("\"token\"", InvalidLogin::NotJson),
        (r#"{"rt":"r","token_type":"Bearer"}"#, InvalidLogin::NoTokens),
        (r#"{"accessToken":"","refreshToken":null}"#, InvalidLogin::NoTokens),
        (two, InvalidLogin::Several("refresh_token")),
        (&format!("[{}0]", "0,".repeat(MAX_VALUES)), InvalidLogin::TooLarge),
    ] {
        assert_eq!(parse(text).unwrap_err(), why, "{text}");
    }
}

#[test]
fn fields_names_unusual_tokens_and_chooses_between_logins() {
    let text =
        r#"{"a.com":{"rt":"r1","at":"a1","until":1700000000},"b.com":{"rt":"r2","at":"a2"}}"#;
    let named = |refresh: &str| TokenFields {
        access_token: Some("at".into()),
        refresh_token: Some(refresh.into()),
        expires_at: Some("until".into()),
        id_token: None,
    };
    let login = Login::parse(&Secret::from_text(text), &named("a.com.rt")).unwrap();
    assert_eq!(
        refreshed(&login, ANSWER),
        json!({"a.com":{"rt":"refresh-2","at":"access-2","until":1_800_003_600},"b.com":{"rt":"r2","at":"a2"}})
    );
    let misspelt = Login::parse(&Secret::from_text(text), &named("tr"));
    assert_eq!(misspelt.unwrap_err(), InvalidLogin::NoField("tr".into()));
    let blank = Login::blank(&named("a.com.rt")).unwrap();
    assert_eq!(refreshed(&blank, ANSWER)["a"]["com"]["rt"], "refresh-2");
}

#[test]
fn a_copy_has_no_secret_of_this_login_or_of_any_other() {
    let repeated = r#"{"refresh_token":"refresh-1-is-long","header":"Bearer refresh-1-is-long"}"#;
    let unnamed = r#"{"access_token":"access-1","rt":"hush-0123456789abcdef"}"#;
    for text in [CODEX, CLAUDE, GOOGLE, repeated, unnamed] {
        let copy = parse(text).unwrap().map_secrets(|_, _| "hidden".into()).json.to_string();
        for secret in ["access-", "refresh-", "id-1", "sk-", "hush"] {
            assert!(!copy.contains(secret), "{copy}");
        }
    }
    let copy = parse(CODEX).unwrap().map_secrets(|kind, _| kind.name().into()).json;
    assert_eq!(
        copy["tokens"],
        json!({"id_token":"id_token","access_token":"access_token","refresh_token":"refresh_token","account_id":"7"})
    );
}

#[test]
fn a_refresh_rewrites_the_tokens_and_the_times_as_the_program_would() {
    let codex = refreshed(&parse(CODEX).unwrap(), ANSWER);
    assert_eq!(codex["tokens"]["id_token"], "id-2");
    assert_eq!(codex["last_refresh"], "2027-01-15T08:00:00Z");

    let claude = refreshed(&parse(CLAUDE).unwrap(), &ANSWER.replace('{', r#"{"scope":"a b","#));
    assert_eq!(
        claude["claudeAiOauth"],
        json!({"accessToken":"access-2","refreshToken":"refresh-2","expiresAt":1_800_003_600_000_u64,
            "scopes":["a","b"],"subscriptionType":"max"})
    );
    assert_eq!(claude["mcpOAuth"], parse(CLAUDE).unwrap().json["mcpOAuth"]);

    for (name, old, new) in [
        ("expiry", json!("2026-12-01T10:00:00Z"), json!("2027-01-15T09:00:00Z")),
        ("expiry", json!("2026-12-01T10:00:00.5+01:00"), json!("2027-01-15T09:00:00+00:00")),
        ("token_expiry", json!("2026-12-01 10:00:00"), json!("2027-01-15 09:00:00")),
        ("expires_at", json!(1_700_000_000.25), json!(1_800_003_600)),
        ("expires_at", json!(null), json!(1_800_003_600)),
        ("expiresAt", json!(0), json!(1_800_003_600_000_u64)),
        ("expiresAt", json!(1_700_000_000), json!(1_800_003_600)),
        ("expiry_date", json!(1_700_000_000_000_u64), json!(1_800_003_600_000_u64)),
        ("expires_on", json!("1700000000"), json!("1800003600")),
        ("expires_in", json!(-5), json!(3600)),
        ("refresh_token_expires_at", json!(1_900_000_000), json!(1_900_000_000)),
        ("subscription_expires_at", json!(1_700_000_000), json!(1_700_000_000)),
    ] {
        let login = parse(&json!({"refresh_token": "r", name: old}).to_string()).unwrap();
        assert_eq!(refreshed(&login, ANSWER), json!({"refresh_token": "refresh-2", name: new}));
    }
}

#[test]
fn an_answer_with_no_refresh_token_keeps_the_old_one_and_may_be_a_form() {
    let login = refreshed(&parse(GOOGLE).unwrap(), "access_token=access%2F2&expires_in=60");
    assert_eq!([&login["token"], &login["refresh_token"]], ["access/2", "refresh-1"]);
    assert_eq!(login["expiry"], "2027-01-15T08:01:00Z");
}

#[test]
fn a_value_keeps_its_form() {
    let json = Secret::from_json(br#"{"refresh_token":"r"}"#).unwrap();
    for value in [Secret::from_text(&json.expose_text()), json] {
        assert_eq!(Login::parse(&value, &TokenFields::default()).unwrap().to_secret(), value);
    }
}

fn any_json() -> impl Strategy<Value = Value> {
    let name = "access_token|refreshToken|token|refresh|expires_in|expiry|scope|a/~1|0|";
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<f64>().prop_map(Value::from),
        "[a-z0-9é:T+-]{0,24}".prop_map(Value::from),
    ];
    leaf.prop_recursive(3, 24, 5, move |inner| {
        prop::collection::btree_map(name, inner, 0..5).prop_map(Value::from_iter)
    })
}

proptest! {
    #[test]
    fn any_login_takes_the_refresh_token_of_any_answer(login in any_json(), answer in any_json()) {
        let reply = Reply::Answered { status: 200, body: answer.to_string().into() };
        if let (Ok(login), Ok(answer)) = (parse(&login.to_string()), reply.read(&TokenFields::default(), now())) {
            let expected = answer.tokens.refresh_token().or(login.refresh_token());
            let expected = expected.filter(|_| login.has_place_for(Kind::Refresh));
            let refreshed = login.refreshed(&answer, now());
            prop_assert_eq!(refreshed.refresh_token(), expected);
        }
    }
}
