//! The kinds of fault that people report against gateways. The others are tested where they belong:
//!
//! | Fault | Test |
//! |---|---|
//! | A rotated token is lost | `rotation::a_rotation_survives_*` |
//! | Credentials are blanked or half-written | `rotation::a_missing_empty_or_half_written_*` |
//! | A tool starts with an empty key | `errors::an_empty_key_refuses_the_start_*` |
//! | Secrets show in logs or `ps` | `secrets::no_value_shows_in_a_log_*` |
//! | Noise on standard output | `endpoints::a_large_message_passes_whole_and_noise_*` |
//! | Two servers offer one name | `endpoints::stdio_http_and_native_tools_with_the_same_names_*` |
//! | A restart strands clients | `endpoints::a_session_of_purser_mcp_*`, `services::after_sigkill_*` |
//! | Any Host or Origin is accepted | `endpoints::http_needs_that_agents_token_*` |

use std::collections::HashSet;

use serde_json::json;

use super::session::{PROGRESS, Session, elicitation, progress};
use super::{QUIRKY, quirky};
use crate::harness::{Purser, Running, assert_says, wait_until};

const TOOLBOX: &str = "[tools.box]\n$TOOL\n[agents.a]\ntools = ['box']";

fn times_logged(purser: &Purser, line: &str) -> usize {
    purser.journal().iter().filter(|record| record["message"] == line).count()
}

/// Trades the login for the next. Shown a spent one, the issuer revokes it for good.
const REFRESH: &str = "
    exec 9>/shared/lock; flock 9
    cmp -s /login/token /shared/valid || { echo revoked >/shared/valid; exit 1; }
    printf x >>/shared/valid; cp /shared/valid /login/token";

#[test]
fn ten_agents_on_one_single_use_login_all_finish() {
    let names: Vec<_> = (0..10).map(|number| format!("coder-{number}")).collect();
    let agents: Vec<_> = names.iter().map(|name| format!("{name}.template = 'coder'")).collect();
    let config = format!(
        "[templates.coder]
        $AGENT
        secrets.LOGIN = {{ mode = 'rotating', file = '/login/token' }}
        bind.LOGIN = 'login'
        [agents]
        {}",
        agents.join("\n")
    );
    let purser = Purser::start(&config, &[("login", "token-")]);
    purser.write("shared/valid", "token-");
    let runs: Vec<_> = names.iter().map(|name| purser.send(name, REFRESH)).collect();
    runs.into_iter().for_each(|run| drop(run.ok()));
    assert_eq!(purser.read("shared/valid"), "token-xxxxxxxxxx");
    purser.wait_for_value("login", "token-xxxxxxxxxx");
}

#[test]
fn copying_a_login_warns_that_it_spends_the_hosts_copy() {
    let purser = Purser::new(TOOLBOX);
    purser.write("auth.json", r#"{"refresh_token":"r-1"}"#);
    let mut set = purser.run(&["vault", "set", "login", "--file", "auth.json"]);
    assert!(set.wait().success());
    assert_says(&set.stderr(), &["spends the copy in auth.json"]);
}

#[test]
fn secrets_need_no_desktop_session_keyring_or_terminal() {
    let purser = Purser::new(TOOLBOX);
    let headless = |arguments| {
        let mut command = purser.command(arguments);
        command.env_clear();
        Running::spawn(command)
    };
    headless(&["vault", "set", "key"]).input("value").ok();
    assert_eq!(headless(&["vault", "get", "key"]).ok(), "value");
}

#[test]
fn two_hundred_calls_at_once_half_of_them_cancelled_leave_one_container_and_no_zombie() {
    let purser = Purser::start(TOOLBOX, &[]);
    let (container, mut session) = (purser.running("box"), Session::open(&purser, "a"));
    // A pod is not below its daemon.
    let roots = [purser.daemon().process(), container.process()];
    let family = || roots.map(|root| root.descendants()).concat();
    let processes = family();
    // Each leaves an orphan, which only the container's PID 1 can reap.
    let calls: Vec<_> =
        (0..200).map(|_| session.start_call("box_sh", json!({ "command": "true &" }))).collect();
    calls.iter().step_by(2).for_each(|&id| session.cancel(id));
    calls.iter().skip(1).step_by(2).for_each(|&id| drop(session.text(id)));

    wait_until("the calls' processes to be reaped", || {
        family().iter().all(|it| processes.contains(it))
    });
    assert_eq!(purser.tools("box"), [container]);
}

#[test]
fn a_dead_pipe_fails_pending_calls_shows_in_ps_and_restarts_the_tool() {
    let purser = Purser::start(&quirky("scope = 'global'"), &[]);
    let mut session = Session::open(&purser, "a");
    let pending = session.start_call("q_tell", json!({ "notifications": [], "until": "/never" }));
    purser.logged("waiting for /never");
    let cause = session.start_call("q_hang_up", json!({}));
    for id in [pending, cause] {
        assert!(session.response(id)["error"].is_object());
    }
    wait_until("ps to count a restart", || purser.tools("q")[0].restarts == 1);
    assert_eq!(session.call("q_subscriptions", json!({})), "");
}

#[test]
fn an_answer_past_the_limit_is_an_error_that_states_it_and_the_next_call_works() {
    let purser = Purser::start(&quirky("scope = 'global'"), &[]);
    let flood = |bytes: usize| purser.call("a", "q_flood", json!({ "bytes": bytes }));
    flood(purser_wire::MAX_MESSAGE).fails(1, &["limit of", "MiB"]);
    assert_eq!(flood(1 << 20).ok().trim_end().len(), 1 << 20);
    assert_eq!(purser.running("q").restarts, 0);
}

#[test]
fn awkward_names_fit_stay_apart_and_do_not_change_when_a_server_is_added_or_restarted() {
    let config = |tools| format!("[tools.q]\n{QUIRKY}\n[tools.p]\n{QUIRKY}\n[agents.a]\n{tools}");
    let purser = Purser::start(&config("tools = ['q']"), &[]);
    let mut session = Session::open(&purser, "a");
    let names = session.names("tools");
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "_-".contains(c);
    assert!(names.iter().all(|name| name.len() <= 48 && name.chars().all(is_plain)), "{names:?}");
    let reached: Vec<_> = names[6..].iter().map(|name| session.call(name, json!({}))).collect();
    assert_eq!(
        reached,
        ["files/read all", "files.read all", &format!("très_{}", "long_".repeat(20))]
    );

    purser.reload(&config("tools = ['p', 'q']"));
    purser.run(&["restart", "q"]).ok();
    assert!(session.names("tools").ends_with(&names));
}

#[test]
fn callers_with_the_same_ids_and_progress_tokens_each_get_only_their_own() {
    let purser = Purser::start(&quirky("scope = 'global'"), &[]);
    let calls = [("a", "one"), ("a", "two"), ("b", "three")].map(|(agent, word)| {
        let mut session = Session::open(&purser, agent);
        let arguments =
            json!({ "notifications": [progress(word)], "until": format!("/shared/{word}") });
        let id = session.start_call("q_tell", arguments);
        session.hear(PROGRESS);
        (session, id, word)
    });
    assert_eq!(calls.iter().map(|(_, id, _)| id).collect::<HashSet<_>>().len(), 1);
    for (session, id, word) in calls.into_iter().rev() {
        purser.write(&format!("shared/{word}"), "");
        assert_eq!(session.text(id), format!("/shared/{word}"));
        assert_eq!(session.heard(PROGRESS, "message"), [word]);
        assert_eq!(session.heard(PROGRESS, "progressToken"), ["same"]);
    }
}

#[test]
fn a_cancel_reaches_the_server_during_its_call_under_the_id_that_the_server_knows() {
    let purser = Purser::start(TOOLBOX, &[]);
    let mut session = Session::open(&purser, "a");
    let [cancelled, kept] =
        ["/never", "/shared/go"].map(|it| session.start_call("box_block", json!({ "until": it })));
    wait_until("both to block", || times_logged(&purser, "blocked") == 2);
    session.cancel(cancelled);
    purser.logged("cancelled");
    purser.write("shared/go", "");
    assert_eq!(session.text(kept), "released");
    assert_eq!(times_logged(&purser, "cancelled"), 1);
    assert!(session.messages().iter().all(|message| message["id"] != cancelled));
}

#[test]
fn all_pages_are_served_as_one_and_a_cursor_that_loops_ends() {
    let purser = Purser::start(&quirky("scope = 'global'"), &[]);
    assert_eq!(Session::open(&purser, "a").names("tools").len(), 9);
}

#[test]
fn a_hanging_or_missing_server_holds_up_neither_handshake_nor_list_and_is_announced_when_it_comes()
{
    let config = format!(
        "[tools.late]\n{QUIRKY}\nenv.START_AFTER = '/shared/go'
        [tools.missing]\n$HOST\ncommand = ['no-such-server']
        [tools.box]\n$TOOL
        [agents.a]\ntools = ['late', 'missing', 'box']"
    );
    let purser = Purser::start(&config, &[]);
    let mut session = Session::offering(&purser, "a", json!({}));
    purser.running("box");
    let names = session.names("tools");
    assert!(!names.is_empty() && names.iter().all(|name| name.starts_with("box_")), "{names:?}");

    let changes = |it: &Session| it.heard("notifications/tools/list_changed", "").len();
    let before = changes(&session);
    purser.write("shared/go", "");
    wait_until("the announcement", || changes(&session) > before);
    assert_eq!(session.names("tools")[0], "late_tell");
}

#[test]
fn a_question_goes_to_its_caller_while_that_is_certain_and_is_otherwise_refused_at_once() {
    let purser = Purser::start(&quirky("scope = 'global'"), &[]);
    let [mut first, mut second] = ["a", "b"].map(|agent| Session::open(&purser, agent));
    let call = first.start_call("q_ask", elicitation("Who are you?"));
    let question = first.hear("elicitation/create");

    let refusal = second.call("q_ask", elicitation("And you?"));
    assert_says(&refusal, &["error", "several calls are in flight"]);
    first.send(json!({ "id": question["id"], "result": { "action": "decline" } }));
    assert_says(&first.text(call), &["result", "decline"]);
    assert_eq!(first.heard("elicitation/create", "message"), ["Who are you?"]);
    assert!(second.heard("elicitation/create", "message").is_empty());
}
