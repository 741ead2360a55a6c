//! Logins that the daemon refreshes: `mode = "oauth"`.

use std::time::{SystemTime, UNIX_EPOCH};

use serde_json::{Value, json};

use crate::harness::{LoginIssuer, Purser, Running, Signal, assert_says, fixture, wait_until};

const FILE: &str = "/login/auth.json";

/// The agents `a` and `b`, which share the login `me`.
fn two_agents() -> (LoginIssuer, Purser) {
    let issuer = LoginIssuer::start();
    let [a, b] = ["a", "b"].map(|name| issuer.agent(name, FILE));
    let purser = Purser::start(&format!("{a}\n$HOST\n{b}\n$HOST"), &[]);
    issuer.log_in(&purser, "me");
    (issuer, purser)
}

/// The status and the body of the last answer that a program printed.
fn answer(message: Running) -> (u16, Value) {
    let output = message.ok();
    assert!(!output.contains(LoginIssuer::SECRET), "{output}");
    let (status, body) = output.lines().last().unwrap().split_once(' ').unwrap();
    (status.parse().unwrap(), serde_json::from_str(body).unwrap())
}

fn uses(purser: &Purser, agent: &str) -> Value {
    answer(purser.send(agent, "use")).1["login"].clone()
}

#[test]
fn sixty_four_agents_work_at_once_on_one_login_with_one_refresh_for_each_expiry() {
    let mut issuer = LoginIssuer::start();
    let names: Vec<_> = (0..64).map(|number| format!("a{number}")).collect();
    let config: String = names.iter().map(|it| issuer.agent(it, FILE) + "\n$HOST\n").collect();
    let purser = Purser::start(&config, &[]);
    issuer.log_in(&purser, "me");
    assert_eq!(uses(&purser, "a0"), "me.0");
    for expiry in 1..=2 {
        issuer.command("expire");
        issuer.command("hold");
        // Each prints its file and then needs the refresh, so all are at work before any is done.
        let all: Vec<_> = names.iter().map(|name| purser.send(name, "show\nuse")).collect();
        wait_until("all to work", || all.iter().all(|it| it.stdout().contains("accessToken")));
        issuer.command("release");
        all.into_iter().for_each(|it| assert_eq!(answer(it).1["login"], format!("me.{expiry}")));
        assert_eq!(issuer.events("issued").len(), expiry);
    }
    assert!(issuer.events("refused").is_empty() && issuer.accepts_stored(&purser));
}

#[test]
fn a_later_holder_gets_the_stored_result_and_a_copy_with_the_new_expiry() {
    let (issuer, purser) = two_agents();
    answer(purser.send("a", "show\nrefresh"));
    let copy: Value = serde_json::from_str(&purser.send("b", "show").ok()).unwrap();
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_millis() as u64;
    assert!((now..now + 3_600_000).contains(&copy["oauth"]["expiresAt"].as_u64().unwrap()));

    let (status, tokens) = answer(purser.send("b", "refresh"));
    assert!(status == 200 && (1..3600).contains(&tokens["expires_in"].as_u64().unwrap()));
    assert_eq!((uses(&purser, "b"), issuer.events("issued").len()), ("me.1".into(), 1));
    // The program's own file is not replaced after a refresh.
    assert_says(&purser.send("a", "show").ok(), &["plan"]);
}

#[test]
fn no_holder_can_narrow_replace_or_revoke_the_login() {
    let (issuer, purser) = two_agents();
    let own = "refresh.intruder.0.S3CRET";
    for fields in [
        json!({ "refresh_token": own }),
        json!({ "refresh_token": own, "refreshToken": "REFRESH" }),
        json!({ "Grant_Type": "refresh_token", "grant_type": "authorization_code", "code": "x" }),
        json!({ "client_id": "wrong" }),
    ] {
        assert!(answer(purser.send("a", &format!("refresh {fields}"))).0 >= 400, "{fields}");
    }
    let (status, refusal) = answer(purser.send("a", "login intruder"));
    assert_eq!(status, 403);
    assert_says(&refusal.to_string(), &["purser vault capture login"]);
    assert!(issuer.events("issued").is_empty());

    assert_eq!(answer(purser.send("a", "refresh {\"scope\": \"read\"}\nlogout")).0, 200);
    assert_eq!(issuer.events("issued"), ["me.1 scope=read write"]);
    assert_eq!(uses(&purser, "b"), "me.1");
    assert!(purser.free_value("login")["refused"].is_null());
}

#[test]
fn a_login_that_the_issuer_refuses_shows_everywhere_until_it_is_mended() {
    let (mut issuer, mut purser) = two_agents();
    assert_eq!(uses(&purser, "a"), "me.0");
    issuer.command("revoke");
    for agent in ["a", "b"] {
        assert_eq!(answer(purser.send(agent, "use")).1["error"], "invalid_grant");
    }
    assert_eq!(issuer.events("refused"), ["me.0"]);
    purser.down(Signal::TERM);
    let says = ["refused", "invalid_grant", "purser vault set login", "purser vault capture login"];
    assert_says(&purser.run(&["vault", "ls"]).ok(), &says);
    purser.up();
    assert_says(&purser.run(&["ps"]).ok(), &says);
    let mut doctor = purser.run(&["doctor"]);
    assert!(!doctor.wait().success());
    assert_says(&doctor.stdout(), &says);
    let monitor = purser.monitor();
    assert_says(
        &monitor.get("/metrics", Some(&monitor.token)).1,
        &["purser_vault_refused{key=\"login\"} 1"],
    );

    issuer.log_in(&purser, "again");
    assert_eq!(uses(&purser, "a"), "again.0");
    assert!(!purser.run(&["ps"]).ok().contains("refused"));
}

#[test]
fn a_refresh_with_no_answer_is_flagged_and_not_sent_again_at_once() {
    let (mut issuer, purser) = two_agents();
    assert_eq!(uses(&purser, "a"), "me.0");
    let work = issuer.begin_refresh(&purser, "a", "refresh");
    issuer.command("drop");
    assert_eq!(answer(work).0, 503);
    assert!(issuer.events("refused").is_empty());
    assert_says(&purser.run(&["vault", "ls"]).ok(), &["may be spent"]);
}

#[test]
fn a_stop_of_the_daemon_waits_for_a_refresh() {
    let (mut issuer, mut purser) = two_agents();
    assert_eq!(uses(&purser, "a"), "me.0");
    let _work = issuer.begin_refresh(&purser, "a", "");
    purser.agent("a").process().kill();
    purser.down_while(Signal::TERM, |daemon| {
        wait_until("it to wait", || daemon.stderr().contains("waiting for an issuer"));
        issuer.command("release");
    });
    assert!(issuer.accepts_stored(&purser) && purser.free_value("login")["unheard"].is_null());
}

#[test]
fn a_login_made_in_a_container_is_captured_while_the_operator_asks() {
    let issuer = LoginIssuer::start();
    let [a, b] = ["a", "b"].map(|name| issuer.agent(name, FILE));
    let purser = Purser::start(&format!("{a}\n$HOST\n{b}\n$HOST"), &[]);
    purser.run(&["vault", "capture", "other"]).fails(1, &["no secret with mode = \"oauth\""]);
    purser
        .run(&["vault", "capture", "login", "--timeout", "0s"])
        .fails(1, &["no program logged in"]);
    purser.send("a", "login early").fails(1, &["is empty"]);

    for name in ["first", "second"] {
        let capture = purser.run(&["vault", "capture", "login"]);
        wait_until("the capture", || capture.stderr().contains("may replace its login"));
        assert_eq!(answer(purser.send("a", &format!("login {name}\nuse"))).0, 200);
        assert_says(&capture.ok(), &["the login of agent a"]);
        let stored: Value = serde_json::from_str(&purser.vault_get("login")).unwrap();
        assert!(stored["plan"] == "max" && issuer.accepts_stored(&purser), "{stored}");
        assert_eq!(uses(&purser, "b"), format!("{name}.0"));
        assert_eq!(answer(purser.send("b", "login late")).0, 403);
    }
}

#[test]
fn agents_share_one_copy_on_a_volume_and_a_real_login_there_is_not_overwritten() {
    let mut issuer = LoginIssuer::start();
    let [a, b] = ["a", "b"].map(|name| issuer.agent(name, "/shared/.cli/auth.json"));
    let purser = Purser::start(&format!("{a}\n$HOST\n{b}\n$HOST"), &[]);
    issuer.log_in(&purser, "me");
    let real = r#"{"refresh_token": "the-users-own"}"#;
    purser.write("shared/.cli/auth.json", real);
    purser.send("a", "use").fails(1, &["a volume has a real login there"]);
    assert_eq!(purser.read("shared/.cli/auth.json"), real);

    purser.write("shared/.cli/auth.json", "{}");
    assert_eq!([uses(&purser, "a"), uses(&purser, "b")], ["me.0", "me.0"]);
    issuer.command("expire");
    assert_eq!([uses(&purser, "a"), uses(&purser, "b")], ["me.1", "me.1"]);
    let copy = purser.read("shared/.cli/auth.json");
    assert!(copy.contains("plan") && !copy.contains(LoginIssuer::SECRET), "{copy}");
}

#[test]
fn a_value_that_is_no_login_is_refused_when_it_is_stored_or_else_when_it_is_used() {
    let (_issuer, mut purser) = two_agents();
    let set = purser.run(&["vault", "set", "login"]).input("token = 'S3CRET'");
    assert!(!set.fails(1, &["nothing was stored", "rotating"]).contains(LoginIssuer::SECRET));
    assert_eq!(uses(&purser, "a"), "me.0");

    purser.down(Signal::TERM);
    purser.vault_set("login", r#"{"rt": "S3CRET"}"#);
    purser.up();
    let error = purser.send("a", "show").fails(1, &["vault key `login`", "fields = "]);
    assert!(!error.contains(LoginIssuer::SECRET));
}

#[test]
fn a_tool_that_is_not_root_is_restarted_for_a_new_login_and_not_for_a_refresh() {
    let issuer = LoginIssuer::start();
    let config = format!(
        "[tools.box]\n$TOOL\nuser = 1000\n{}\n{}\n$HOST\ntools = ['box']",
        issuer.secret("/opt-cli/login/auth.json"),
        issuer.agent("a", FILE),
    );
    let mut purser = Purser::new(&config);
    issuer.log_in(&purser, "me");
    purser.up();
    let save = "cd /opt-cli/login && cp auth.json new && mv new auth.json && echo $PPID";
    let program = || purser.sh("a", "box", save).ok();
    let first = program();
    assert_eq!(answer(purser.send("a", "refresh")).0, 200);
    assert_eq!(program(), first);
    issuer.log_in(&purser, "again");
    assert_ne!(program(), first);
}

#[test]
fn googles_library_refreshes_its_own_login_file() {
    let mut issuer = LoginIssuer::start();
    let (venv, host) = (fixture("venv"), issuer.host.clone());
    let program = format!(
        "import glob, sys
sys.path += glob.glob('/venv/lib/*/site-packages')
from google.auth.transport.requests import AuthorizedSession
from google.oauth2.credentials import Credentials
login = Credentials.from_authorized_user_file('{FILE}').with_token_uri('http://{host}/oauth/token')
answer = AuthorizedSession(login).get('http://{host}/api')
print(open('{FILE}').read())
print(answer.status_code, answer.text)"
    );
    let config = format!(
        "[agents.a]\nimage = 'host'\nvolumes = ['{}:/venv:ro']\ncommand = ['python3', '-c', {}]\n{}\nbind.LOGIN = 'login'",
        venv.display(),
        json!(program),
        issuer.secret(FILE),
    );
    // As `gcloud auth application-default login` writes it, with no access token.
    let login = json!({ "type": "authorized_user", "client_id": "client", "client_secret": "S3CRET", "refresh_token": "refresh.me.0.S3CRET" });
    let purser = Purser::start(&config, &[("login", &login.to_string())]);
    assert_eq!([uses(&purser, "a"), uses(&purser, "a")], ["me.1", "me.1"]);
    issuer.command("expire");
    assert_eq!(uses(&purser, "a"), "me.2");
    assert_eq!(purser.vault_get("login"), login.to_string().replace("me.0", "me.2"));
}
