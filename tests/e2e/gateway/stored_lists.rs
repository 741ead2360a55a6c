//! Lists that outlast the daemon.

use std::process::Command;

use serde_json::json;

use super::session::Session;
use super::{QUIRKY, quirky};
use crate::harness::{Purser, Running, Signal, assert_says, wait_until};

const SLEEPY: &str = "sleep_after = '1h'";

/// Stops the daemon once `q` has listed its tools, and starts it with `config`.
fn restart(purser: &mut Purser, config: &str) {
    Session::open(purser, "a").call("q_subscriptions", json!({}));
    purser.down(Signal::TERM);
    purser.configure(config);
    purser.up();
}

/// A client that waits for no start.
fn client(purser: &Purser, agent: &str) -> Session {
    Session::offering(purser, agent, json!({}))
}

fn has_container(purser: &Purser) -> bool {
    wait_until("the tools", || purser.ps().tools.iter().all(|it| it.state != "starting"));
    purser.tools("q").iter().any(|it| it.run.is_some())
}

#[test]
fn a_tool_that_is_slow_to_start_is_listed_with_its_instructions_meanwhile() {
    let config = quirky("scope = 'global'\nenv.START_AFTER = '/shared/go'");
    let mut purser = Purser::new(&config);
    purser.write("shared/go", "");
    purser.up();
    purser.running("q");
    std::fs::remove_file(purser.path("shared/go")).unwrap();
    restart(&mut purser, &config);

    wait_until("the stored lists", || {
        purser.run(&["ps", "--json"]).json()["tools"][0]["listed"] == true
    });
    let mut session = client(&purser, "a");
    assert_says(session.greeting["instructions"].as_str().unwrap(), &["Mind the quirks."]);
    assert!(session.names("tools").contains(&"q_grow".into()));
    assert_eq!(session.names("prompts"), ["q_greet"]);
    assert_eq!(purser.tools("q")[0].state, "starting");
    let call = session.start_call("q_files/none", json!({}));
    purser.write("shared/go", "");
    assert_eq!(session.text(call), "files/none");
}

#[test]
fn a_tool_that_may_sleep_starts_at_its_first_call_and_clients_hear_if_its_list_differs() {
    let config = quirky(&format!("scope = 'global'\n{SLEEPY}"));
    let mut purser = Purser::start(&config, &[]);
    let mut session = Session::open(&purser, "a");
    session.call("q_grow", json!({}));
    wait_until("the list to grow", || session.names("prompts").len() == 2);
    drop(session);
    restart(&mut purser, &config);

    let mut session = Session::open(&purser, "a");
    assert_eq!(session.names("prompts"), ["q_greet", "q_grown"]);
    assert_eq!(session.result("resources/list", json!({}))["resources"][0]["uri"], "quirk://a");
    assert!(!has_container(&purser) && purser.tools("q")[0].state == "sleeping");

    session.call("q_subscriptions", json!({}));
    session.hear("notifications/prompts/list_changed");
    assert_eq!(session.names("prompts"), ["q_greet"]);
    assert_eq!(purser.running("q").restarts, 0);
}

#[test]
fn a_list_is_not_used_for_another_entry_scope_binding_or_value() {
    let config = |keys: &str, agent: &str, key: &str| {
        format!(
            "[tools.q]\n{QUIRKY}\n{SLEEPY}\nsecrets.WHO = {{ env = 'SCHEME' }}\n{keys}
            [agents.a]\ntools = ['q']\nbind.WHO = '{key}'\n{agent}"
        )
    };
    let uri = |purser: &Purser| {
        Session::open(purser, "a").result("resources/list", json!({}))["resources"][0]["uri"]
            .clone()
    };
    let mut purser =
        Purser::start(&config("", "", "one"), &[("one", "canary-1"), ("two", "canary-2")]);
    let template = "template = 't'\n[templates.t]";
    for changed in [
        config("env.A = 'b'", "", "one"),
        config("env.A = 'b'", "", "two"),
        config("env.A = 'b'\nscope = 'template'", template, "two"),
    ] {
        restart(&mut purser, &changed);
        assert!(has_container(&purser), "{changed}");
    }
    let same = config("env.A = 'b'\nscope = 'template'\ntimeout = '4m'", template, "two");
    restart(&mut purser, &same);
    purser.vault_set("one", "canary-3");
    assert_eq!((uri(&purser), has_container(&purser)), (json!("canary-2://a"), false));
    let stored = std::fs::read(purser.path(".purser/purser.db")).unwrap();
    assert!(!String::from_utf8_lossy(&stored).contains("canary"));

    // First while it has no container, and then while it runs.
    for value in ["canary-4", "canary-5"] {
        purser.vault_set("two", value);
        wait_until("the new list", || uri(&purser) == format!("{value}://a"));
    }
}

#[test]
fn a_removed_tools_lists_are_deleted() {
    let mut purser = Purser::start(&quirky(""), &[]);
    let scopes = |purser: &Purser| {
        let mut sqlite = Command::new("sqlite3");
        sqlite.args(["-cmd", ".timeout 60000"]).arg(purser.path(".purser/purser.db"));
        sqlite.arg("SELECT scope FROM lists ORDER BY scope");
        Running::spawn(sqlite).ok()
    };
    wait_until("both agents' lists", || scopes(&purser) == "a/q\nb/q");
    purser.reload(&quirky("").replace("b.tools = ['q']", "b.tools = []"));
    wait_until("one agent's lists", || scopes(&purser) == "a/q");
    restart(&mut purser, "[agents.a]");
    wait_until("no lists", || scopes(&purser).is_empty());
}

#[test]
fn tools_estimates_what_each_list_costs() {
    let long = json!({ "name": "long", "description": "word ".repeat(800) });
    let extra = json!({ "tools": [long] });
    let config = format!(
        "[tools.short]\n{QUIRKY}\n[tools.wordy]\n{QUIRKY}\nenv.EXTRA = '{extra}'
        [agents.a]\ntools = ['short', 'wordy']"
    );
    let purser = Purser::start(&config, &[]);
    let [_, _] = ["short", "wordy"].map(|name| purser.running(name));
    let list = purser.run(&["tools", "a", "--json"]).json();
    let [short, wordy] =
        ["short", "wordy"].map(|it| list["_meta"]["purser/estimatedTokens"][it].as_u64().unwrap());
    assert!((1000..1020).contains(&(wordy - short)), "{short} {wordy}");
    let mut table = purser.run(&["tools", "a"]);
    assert!(table.wait().success());
    assert_says(&table.stdout(), &[&format!("~{} tokens", wordy - short)]);
    assert_says(&table.stderr(), &["Estimated tokens", &format!("short {short}, wordy {wordy}")]);
}
