//! What servers send besides answers, who gets it, and which of their tools an agent has.

use serde_json::{Value, json};

use super::session::{LOG, PROGRESS, Session, elicitation, log, progress};
use super::{QUIRKY, quirky};
use crate::harness::{Purser, Signal, assert_says, wait_for, wait_until};

const UPDATED: &str = "notifications/resources/updated";

fn update(uri: &str) -> Value {
    json!({ "notifications": [{ "method": UPDATED, "params": { "uri": uri } }] })
}

#[test]
fn a_resource_is_read_from_the_tool_that_lists_it_or_its_template() {
    let config = format!(
        "[tools.one]\n{QUIRKY}\nenv.SCHEME = 'one'
        [tools.two]\n{QUIRKY}\nenv.SCHEME = 'two'
        [agents.a]\ntools = ['one', 'two']"
    );
    let purser = Purser::start(&config, &[]);
    let mut session = Session::open(&purser, "a");
    for (uri, owner) in [("one://a", "one"), ("two://a", "two"), ("two://files/x", "two")] {
        let read = session.result("resources/read", json!({ "uri": uri }));
        assert_eq!(read["contents"][0]["text"], owner);
    }
    let unknown = session.start("resources/read", json!({ "uri": "three://a" }));
    assert_eq!(session.response(unknown)["error"]["code"], -32002);

    // A handshake goes without them if the daemon takes a second to answer.
    let instructions = wait_for("a handshake with instructions", || {
        Session::open(&purser, "a").greeting["instructions"].as_str().map(str::to_owned)
    });
    assert_says(&instructions, &["# one", "# two", "Mind the quirks."]);
}

#[test]
fn a_changed_list_is_announced_and_then_served() {
    let purser = Purser::start(&quirky(""), &[]);
    let mut session = Session::open(&purser, "a");
    assert_eq!(session.names("prompts"), ["q_greet"]);
    let announced = |session: &Session| session.heard("notifications/prompts/list_changed", "");
    session.call("q_subscriptions", json!({}));
    let before = announced(&session).len();

    session.call("q_grow", json!({}));
    wait_until("the announcement", || announced(&session).len() > before);
    assert_eq!(session.names("prompts"), ["q_greet", "q_grown"]);
    assert_eq!(session.names("tools").pop().unwrap(), "q_grown");
}

#[test]
fn updates_reach_subscribers_only_and_a_subscription_outlasts_restarts_but_not_its_last_client() {
    let mut purser = Purser::start(&quirky("scope = 'global'"), &[]);
    let [mut first, mut second, mut other] = ["a", "b", "b"].map(|it| Session::open(&purser, it));
    let resource = json!({ "uri": "quirk://a" });
    first.result("resources/subscribe", resource.clone());
    second.result("resources/subscribe", resource.clone());
    other.call("q_tell", update("quirk://ab"));
    other.call("q_tell", update("quirk://a"));
    for subscriber in [&first, &second] {
        assert_eq!(subscriber.hear(UPDATED)["params"], resource);
    }

    second.result("resources/unsubscribe", resource);
    let is_subscribed = |it: &mut Session| it.call("q_subscriptions", json!({})) == "quirk://a";
    purser.run(&["restart", "q"]).ok();
    wait_until("the new container to be subscribed", || is_subscribed(&mut other));
    purser.down(Signal::TERM);
    purser.up();
    wait_until("the new daemon to be subscribed", || is_subscribed(&mut other));
    assert_eq!((second.heard(UPDATED, "uri").len(), other.heard(UPDATED, "uri").len()), (1, 0));

    drop(first);
    wait_until("the subscription to end", || !is_subscribed(&mut other));
}

#[test]
fn a_subscription_outlasts_a_new_daemon_whose_tool_is_late() {
    let config = "[tools.q]
        $HOST
        start_timeout = '2m'
        command = ['sh', '-ec', '[ ! -e /shared/late ]; exec python3 -S /programs/quirky_server.py']
        [agents.a]
        tools = ['q']";
    let mut purser = Purser::start(config, &[]);
    let mut session = Session::open(&purser, "a");
    session.result("resources/subscribe", json!({ "uri": "quirk://a" }));
    purser.down(Signal::TERM);
    purser.write("shared/late", "");
    purser.up();
    let mut is_up = || session.result("resources/list", json!({})).get("_meta").is_none();
    wait_until("the start to fail", || !is_up());

    std::fs::remove_file(purser.path("shared/late")).unwrap();
    wait_until("the tool", is_up);
    wait_until("the renewal", || session.call("q_subscriptions", json!({})) == "quirk://a");
}

#[test]
fn log_messages_are_held_to_the_clients_level_and_a_shared_tool_shows_none_to_another_agent() {
    let logs = json!({ "notifications": [log("debug", "detail"), log("error", "trouble")] });
    let purser = Purser::start(&quirky(""), &[]);
    let mut session = Session::open(&purser, "a");
    session.result("logging/setLevel", json!({ "level": "warning" }));
    session.call("q_tell", logs.clone());
    assert_eq!(session.heard(LOG, "data"), ["trouble"]);

    purser.reload(&quirky("scope = 'global'"));
    let mut other = Session::open(&purser, "b");
    other.names("tools");
    let changes = |it: &Session| it.heard("notifications/tools/list_changed", "").len();
    session.call("q_tell", logs);
    // This comes by the same way as a log message would, and after it.
    let before = changes(&other);
    session.call("q_grow", json!({}));
    wait_until("the announcement", || changes(&other) > before);
    assert!(other.heard(LOG, "data").is_empty());
}

#[test]
fn a_client_of_one_tool_is_not_told_when_its_agent_gets_another() {
    let config =
        |tools| format!("[tools.q]\n{QUIRKY}\n[tools.r]\n{QUIRKY}\n[agents.a]\ntools = {tools}");
    let purser = Purser::start(&config("['q']"), &[]);
    let mut of_all = Session::open(&purser, "a");
    let mut of_one =
        Session::of(purser.command(&["-c", "purser.toml", "mcp", "a", "--tool", "q"]), json!({}));
    let names = of_one.names("tools");
    of_all.names("tools");

    purser.reload(&config("['q', 'r']"));
    of_all.hear("notifications/tools/list_changed");
    assert_eq!(of_one.names("tools"), names);
    assert!(of_one.heard("notifications/tools/list_changed", "").is_empty());
}

#[test]
fn a_held_value_is_masked_in_progress_logs_and_questions() {
    let config = format!(
        "[tools.q]\n{QUIRKY}\nsecrets.KEY.env = 'KEY'
        [agents.a]\ntools = ['q']\nbind.KEY = 'key'"
    );
    let purser = Purser::start(&config, &[("key", "hunter2-hunter2")]);
    let mut session = Session::open(&purser, "a");
    let leaks = json!({ "notifications": [progress("at $KEY"), log("error", "bad $KEY")] });
    // With no level set, a log message goes to all of the agent's clients, by another way.
    session.call("q_tell", leaks.clone());
    session.hear(LOG);
    session.result("logging/setLevel", json!({ "level": "debug" }));
    session.call("q_tell", leaks);
    session.start_call("q_ask", elicitation("is it $KEY?"));

    assert_eq!(session.hear("elicitation/create")["params"]["message"], "is it [secret]?");
    assert_eq!(session.heard(PROGRESS, "message"), ["at [secret]"; 2]);
    assert_eq!(session.heard(LOG, "data"), ["bad [secret]"; 2]);
}

#[test]
fn a_question_that_the_caller_cannot_answer_or_that_would_share_its_roots_is_refused() {
    let purser = Purser::start(&quirky("scope = 'global'"), &[]);
    let refusal = Session::offering(&purser, "a", json!({})).call("q_ask", elicitation("Who?"));
    assert_says(&refusal, &["error", "does not offer `elicitation/create`"]);
    let roots = json!({ "method": "roots/list", "params": {} });
    assert_says(
        &Session::open(&purser, "a").call("q_ask", roots),
        &["several agents share this server"],
    );
}

#[test]
fn allow_and_deny_hide_and_refuse_names_and_change_without_a_restart() {
    let config = |lists| format!("[tools.box]\n$TOOL\n{lists}\n[agents.a]\ntools = ['box']");
    let purser = Purser::start(&config("allow = ['e*', 'instance']\ndeny = ['exit', 'rm']"), &[]);
    let mut session = Session::open(&purser, "a");
    let instance = session.call("box_instance", json!({}));
    assert_eq!(session.names("tools"), ["box_echo", "box_instance"]);
    for name in ["box_exit", "box_sh"] {
        purser.call("a", name, json!({})).fails(1, &["`allow` or `deny`"]);
    }
    purser.call("a", "box_eXit", json!({})).fails(1, &["not listed"]);
    purser.logged("\"rm\" in `allow` or `deny` matches none");

    purser.reload(&config("deny = ['echo']"));
    purser.call("a", "box_echo", json!({})).fails(1, &["`allow` or `deny`"]);
    assert_eq!(session.names("tools")[..2], ["box_instance", "box_sh"]);
    assert_eq!(session.call("box_instance", json!({})), instance);
}

#[test]
fn an_agent_in_a_container_gets_prompts_and_progress_at_its_own_url() {
    let config = format!("[tools.q]\n{QUIRKY}\n[agents.a]\n$AGENT\ntools = ['q']");
    let purser = Purser::start(&config, &[]);
    let arguments = json!({ "notifications": [progress("halfway")] });
    let call = json!({ "name": "q_tell", "arguments": arguments, "_meta": { "progressToken": 7 } });
    let post = "import os, sys, urllib.request as web
print(web.urlopen(os.environ['PURSER_MCP_URL'], sys.stdin.buffer.read()).read().decode())";
    purser.write("shared/post.py", post);
    let reply = |method, params| {
        let request = json!({ "jsonrpc": "2.0", "id": 1, "method": method, "params": params });
        purser.send("a", &format!("echo '{request}' | python3 -S /shared/post.py")).ok()
    };
    assert_says(&reply("prompts/list", json!({})), &["q_greet"]);
    assert_says(&reply("tools/call", call), &["halfway", r#""progressToken":7"#, "content"]);
}
