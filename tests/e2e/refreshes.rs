//! A program that refreshes its login outside any call. `faults/logins.rs` interrupts such programs.

use serde_json::json;

use crate::harness::{Issuer, OAuthIssuer, Purser, Signal, assert_says, wait_until};

const ROTATING: &str = "secrets.LOGIN = { mode = 'rotating', file = '/login/token' }";

fn start(purser: &mut Purser, issuer: &OAuthIssuer, tool: &str) {
    purser.configure(&format!(
        "[tools.oauth]\n{tool}\n[agents.a]\ntools = ['oauth']\nbind.LOGIN = 'login'"
    ));
    issuer.log_in(purser, "first");
    purser.up();
}

#[test]
fn a_refresh_over_tls_is_waited_for_though_the_server_sends_tickets_and_settings_first() {
    for protocol in ["", "env.HTTP2 = 'yes'"] {
        let mut purser = Purser::empty();
        let issuer = OAuthIssuer::with_tls(&purser);
        start(&mut purser, &issuer, &format!("{}\n{protocol}", issuer.client("400")));
        // The second one reuses the connection.
        for refreshes in [1, 2] {
            wait_until("the timer to fire", || {
                purser.call("a", "oauth_ping", json!({})).ok();
                issuer.requests() >= refreshes
            });
            assert!(purser.free_value("login")["unheard"].is_null());
            assert!(issuer.accepts_stored(&purser));
        }
    }
}

#[test]
fn an_answer_whose_body_comes_long_after_its_head_is_saved() {
    for has_tls in [false, true] {
        let mut purser = Purser::empty();
        let issuer = if has_tls { OAuthIssuer::with_tls(&purser) } else { OAuthIssuer::start() };
        let tool = format!("{}\nenv.TOKEN_PATH = '/slow-body'", issuer.client("400"));
        start(&mut purser, &issuer, &tool);
        wait_until("the timer to fire", || {
            purser.call("a", "oauth_ping", json!({})).ok();
            issuer.requests() > 0
        });
        // Under TLS the head looks like a whole answer, so the program is woken for the body.
        if !has_tls {
            purser.free_value("login");
            assert!(issuer.accepts_stored(&purser));
        }
        purser.logged("rotated by");
    }
}

#[test]
fn a_silent_stream_does_not_keep_the_value_and_a_request_with_no_answer_is_flagged() {
    let (mut purser, issuer) = (Purser::empty(), OAuthIssuer::start());
    start(&mut purser, &issuer, &issuer.client(""));
    purser.call("a", "oauth_refresh", json!({})).ok();
    purser.call("a", "oauth_open", json!({ "path": "/stream" })).ok();
    assert!(purser.free_value("login")["unheard"].is_null());

    purser.call("a", "oauth_open", json!({ "path": "/never" })).ok();
    assert_eq!(purser.call("a", "oauth_ping", json!({})).ok(), "first.1");
    assert_says(purser.free_value("login")["unheard"].as_str().unwrap(), &["oauth"]);
    purser.logged("may have been refreshing its login");
}

#[test]
fn a_program_that_refreshes_without_pause_still_hands_its_login_over() {
    let (mut purser, issuer) = (Purser::empty(), OAuthIssuer::start());
    start(&mut purser, &issuer, &issuer.client("0"));
    wait_until("some refreshes", || {
        purser.call("a", "oauth_ping", json!({})).ok();
        issuer.requests() > 1
    });
    assert!(purser.free_value("login")["unheard"].is_null());
    assert!(issuer.accepts_stored(&purser));
}

#[test]
fn what_an_agents_command_sends_just_before_it_exits_arrives() {
    let server = Issuer::start();
    let config =
        format!("[agents.coder]\n$AGENT\n{ROTATING}\nbind.LOGIN = 'login'\n{}", server.network());
    let purser = Purser::start(&config, &[("login", "token")]);
    for count in 1..=10 {
        let send = format!("exec bash -c 'echo {count} >/dev/tcp/127.0.0.1/{}'", server.port);
        purser.send("coder", &send).ok();
        wait_until("the line to arrive", || server.spent() == count);
    }
}

#[test]
fn every_stop_sends_sigterm_first_and_keeps_what_a_holder_saves_then() {
    let config = format!(
        "[tools.plain]\n$TOOL\n[tools.frozen]\n$TOOL\n{ROTATING}
        [agents.a]\ntools = ['plain', 'frozen']\nbind.LOGIN = 'other'
        [agents.coder]\n$AGENT\n{ROTATING}\nbind.LOGIN = 'login'"
    );
    let mut purser = Purser::start(&config, &[("login", "token-0"), ("other", "token")]);
    let on_sigterm = |name: &str, action: &str| {
        format!("trap '{action}; exit' TERM; : >/shared/{name}.set; sleep 600 & wait")
    };
    for tool in ["plain", "frozen"] {
        // It is still at work when the server that started it has exited.
        let waiter = on_sigterm(tool, &format!("sleep 0.3; : >/shared/{tool}.ended"));
        let until_set = format!("until [ -e /shared/{tool}.set ]; do sleep 0.02; done");
        purser.sh("a", tool, &format!("({waiter}) >/dev/null 2>&1 & {until_set}")).ok();
    }
    let message = purser.send("coder", &on_sigterm("coder", "printf token-1 >/login/token"));
    purser.wait_for_file("shared/coder.set");
    purser.run(&["stop", "coder"]).ok();
    message.fails(1, &["told to stop"]);
    assert_eq!(purser.vault_get("login"), "token-1");

    purser.down(Signal::TERM);
    assert!(
        purser.path("shared/plain.ended").exists() && purser.path("shared/frozen.ended").exists()
    );
}
