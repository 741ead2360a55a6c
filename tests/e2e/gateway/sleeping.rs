//! `sleep_after`.

use serde_json::json;

use super::session::Session;
use super::{QUIRKY, quirky};
use crate::harness::{Purser, wait_until};

const SOON: &str = "sleep_after = '100ms'";

fn sleepy(program: &str) -> String {
    format!("[tools.box]\n{program}\n{SOON}\n[agents.a]\ntools = ['box']")
}

#[track_caller]
pub(super) fn wait_for_sleep(purser: &Purser, name: &str) {
    wait_until("the tool to sleep", || purser.tools(name).iter().any(|it| it.state == "sleeping"));
}

#[test]
fn an_unused_program_ends_stays_listed_and_is_woken_by_a_call_in_the_same_container() {
    for program in ["$TOOL", "$HTTP_TOOL"] {
        let purser = Purser::start(&sleepy(program), &[]);
        wait_for_sleep(&purser, "box");
        let asleep = purser.tools("box");
        let mut session = Session::open(&purser, "a");
        assert!(session.names("tools").contains(&"box_echo".to_owned()));
        assert_eq!(session.result("resources/list", json!({}))["resources"][0]["name"], "greeting");
        assert!(purser.journal().iter().all(|record| record["message"] != "waking"));
        assert!(asleep[0].process().descendants().is_empty());

        let first = session.call("box_instance", json!({}));
        session.call("box_sh", json!({ "command": "printf kept >/tmp/note" }));
        purser.logged("waking");
        wait_for_sleep(&purser, "box");
        assert_ne!(session.call("box_instance", json!({})), first);
        assert_eq!(session.call("box_sh", json!({ "command": "cat /tmp/note" })), "kept");
        wait_for_sleep(&purser, "box");
        assert_eq!(purser.tools("box"), asleep);
    }
}

#[test]
fn a_process_may_save_its_work_and_a_call_meanwhile_goes_to_the_next_program() {
    let purser = Purser::start(&sleepy("$TOOL"), &[]);
    // It outlives SIGTERM, so the tool takes a while to fall asleep. Its trap must run within that
    // while, so it starts no process, and `wait` gives way to it at once.
    let command = "(trap ': >/shared/saved' TERM; : >/tmp/ready; while :; do sleep 1 & wait; done) \
        >/dev/null & until [ -e /tmp/ready ]; do sleep 0.01; done";
    let mut session = Session::open(&purser, "a");
    session.call("box_sh", json!({ "command": command }));
    purser.wait_for_file("shared/saved");
    assert_eq!(session.call("box_echo", json!({ "text": "up" })), "up");
    assert_eq!(purser.tools("box")[0].restarts, 0);
}

#[test]
fn a_sleeper_keeps_its_rotation_and_wakes_to_the_vaults_latest_value() {
    let config = sleepy("$TOOL\nsecrets.LOGIN = { mode = 'rotating', file = '/login/token' }");
    let purser = Purser::start(&format!("{config}\nbind.LOGIN = 'login'"), &[("login", "t-1")]);
    let rotate = || {
        wait_for_sleep(&purser, "box");
        purser.call("a", "box_rotate", json!({ "name": "/login/token" })).ok()
    };
    assert_eq!([rotate().trim(), rotate().trim()], ["t-1", "t-2"]);
    wait_for_sleep(&purser, "box");
    purser.vault_set("login", "t-7");
    assert_eq!(rotate().trim(), "t-7");
    purser.wait_for_value("login", "t-8");
    assert_eq!(purser.tools("box")[0].restarts, 0);
}

#[test]
fn a_call_in_flight_or_a_subscription_keeps_a_tool_awake() {
    let tools = ["busy", "watched", "clock"].map(|name| {
        let after = if name == "clock" { "sleep_after = '500ms'" } else { SOON };
        format!("[tools.{name}]\n{QUIRKY}\nenv.SCHEME = '{name}'\n{after}\n")
    });
    let config = format!("{}[agents.a]\ntools = ['busy', 'watched', 'clock']", tools.concat());
    let purser = Purser::start(&config, &[]);
    wait_for_sleep(&purser, "watched");
    let mut session = Session::open(&purser, "a");
    let resource = json!({ "uri": "watched://a" });
    session.result("resources/subscribe", resource.clone());
    let call =
        session.start_call("busy_tell", json!({ "notifications": [], "until": "/shared/go" }));
    purser.logged("waiting for /shared/go");

    // By the time that this one sleeps, the others would have.
    session.call("clock_subscriptions", json!({}));
    wait_for_sleep(&purser, "clock");
    assert_eq!(["busy", "watched"].map(|it| purser.tools(it).remove(0).state), ["running"; 2]);

    purser.write("shared/go", "");
    assert_eq!(session.text(call), "/shared/go");
    session.result("resources/unsubscribe", resource);
    wait_for_sleep(&purser, "busy");
    wait_for_sleep(&purser, "watched");
}

#[test]
fn a_reload_lets_a_tool_sleep_and_a_change_of_its_list_ends_with_its_process() {
    let purser = Purser::start(&quirky("scope = 'global'"), &[]);
    let mut session = Session::open(&purser, "a");
    session.call("q_grow", json!({}));
    wait_until("the list to grow", || session.names("prompts").len() == 2);
    purser.reload(&quirky(&format!("scope = 'global'\n{SOON}")));
    wait_for_sleep(&purser, "q");
    assert_eq!(session.names("prompts"), ["q_greet", "q_grown"]);

    // It is to stay awake from here on.
    purser.reload(&quirky("scope = 'global'"));
    let mut listener = Session::open(&purser, "b");
    listener.names("prompts");
    let changes = |it: &Session| it.heard("notifications/prompts/list_changed", "").len();
    let before = changes(&listener);
    session.call("q_subscriptions", json!({}));
    wait_until("the announcement", || changes(&listener) > before);
    wait_until("the list to shrink", || listener.names("prompts") == ["q_greet"]);
    assert_eq!(purser.running("q").restarts, 0);
}

#[test]
fn keep_session_keeps_a_programs_memory_until_the_client_that_called_it_leaves() {
    let config = format!(
        "[tools.box]\n$TOOL\n{SOON}\nkeep_session = true
        [tools.clock]\n$TOOL\nsleep_after = '500ms'\n[agents.a]\ntools = ['box', 'clock']"
    );
    let purser = Purser::start(&config, &[]);
    let [mut caller, mut lister] = [(); 2].map(|()| Session::open(&purser, "a"));
    lister.names("tools");
    wait_until("its unused container to be stopped", || {
        purser.tools("box").iter().any(|it| it.state == "sleeping" && it.run.is_none())
    });
    assert!(lister.names("tools").contains(&"box_instance".into()));
    let first = caller.call("box_instance", json!({}));
    // By the time that this one sleeps, the other would have.
    caller.call("clock_instance", json!({}));
    wait_for_sleep(&purser, "clock");
    assert_eq!(caller.call("box_instance", json!({})), first);
    drop(caller);
    wait_for_sleep(&purser, "box");
    assert!(purser.tools("box")[0].run.is_some());
}

#[test]
fn clients_hear_when_a_woken_program_lists_other_tools() {
    let server = r#"EXTRA=$(cat /shared/extra) exec python3 -S /programs/quirky_server.py"#;
    let mut purser = Purser::new(&sleepy(&format!("$HOST\ncommand = ['sh', '-c', '{server}']")));
    purser.write("shared/extra", "{}");
    purser.up();
    wait_for_sleep(&purser, "box");
    let mut session = Session::open(&purser, "a");
    assert_eq!(session.names("prompts"), ["box_greet"]);
    purser.write("shared/extra", r#"{"prompts":[{"name":"more"}]}"#);
    session.call("box_subscriptions", json!({}));
    session.hear("notifications/prompts/list_changed");
    assert_eq!(session.names("prompts"), ["box_greet", "box_more"]);
}

#[test]
fn a_native_program_is_refused_sleep_after() {
    Purser::new(&sleepy("$NATIVE_TOOL")).run(&["check"]).fails(2, &["cannot sleep", "remove"]);
}
