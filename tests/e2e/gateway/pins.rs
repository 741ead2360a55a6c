//! The record of a tool's definitions, `purser diff` and `purser approve`.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use super::session::Session;
use crate::harness::{Purser, Running, Signal, assert_says, wait_until};

const WITHHELD: [&str; 3] = ["withheld", "`purser diff c`", "`purser approve c`"];

/// `changing_server.py` as the tool `c` of the agent `a`.
fn config(keys: &str) -> String {
    format!(
        "[tools.c]\n$HOST\nstart_timeout = '2m'\n{keys}
        command = ['python3', '-S', '/programs/changing_server.py']
        [agents.a]\ntools = ['c']\n"
    )
}

fn tool(name: &str, description: &str) -> Value {
    json!({ "name": name, "description": description, "inputSchema": { "type": "object" } })
}

/// Makes these the server's tools, after `announce`.
fn offer(purser: &Purser, tools: &[Value]) {
    let lines: Vec<_> = tools.iter().map(Value::to_string).collect();
    purser.write("shared/tools", &format!("{}\n{}", tool("announce", ""), lines.join("\n")));
}

/// A daemon that has recorded the tool `find`.
fn start(config: &str) -> Purser {
    let mut purser = Purser::new(config);
    offer(&purser, &[tool("find", "Finds notes.")]);
    purser.up();
    assert_says(&diff(&purser), &["as recorded"]);
    purser
}

fn call(purser: &Purser, name: &str) -> Running {
    purser.call("a", &format!("c_{name}"), json!({}))
}

/// Has the server describe `find` so, and waits until the daemon has heard of a change.
fn describe(purser: &Purser, description: &str) {
    offer(purser, &[tool("find", description)]);
    announce(&mut Session::open(purser, "a"));
}

fn announce(session: &mut Session) {
    let heard = |it: &Session| it.heard("notifications/resources/list_changed", "").len();
    let before = heard(session);
    session.call("c_announce", json!({}));
    wait_until("the announcement", || heard(session) > before);
}

fn diff(purser: &Purser) -> String {
    purser.run(&["diff", "c"]).ok()
}

#[test]
fn a_change_of_an_unpinned_tool_is_logged_and_shown_and_takes_effect() {
    let purser = start(&config(""));
    offer(&purser, &[tool("peek", "New.")]);
    announce(&mut Session::open(&purser, "a"));
    let shown = diff(&purser);
    assert_says(&shown, &["New tool \"peek\"", "Removed tool \"find\"", "are in effect"]);
    assert_eq!(purser.logged("`purser diff c`")["level"], "warn");
    assert_eq!(call(&purser, "peek").ok(), "peek");

    purser.reload(&config("pin = true"));
    call(&purser, "peek").fails(1, &WITHHELD);
    assert_says(&purser.run(&["approve", "c"]).ok(), &["New tool \"peek\"", "Approved"]);
    assert_says(&diff(&purser), &["as recorded"]);
    assert_says(&purser.run(&["approve", "c"]).ok(), &["no change"]);
    purser.run(&["diff", "cc"]).fails(2, &["the nearest is \"c\""]);
}

#[test]
fn each_kind_of_definition_is_withheld_across_restarts_until_it_is_approved() {
    let mut purser = Purser::new(&config("pin = true"));
    let write = |purser: &Purser, word: &str| {
        let mut tools = ["described", "typed", "hinted", "a/b"].map(|name| tool(name, ""));
        tools[0]["description"] = word.into();
        tools[1]["inputSchema"]["properties"] = json!({ "x": { "description": word } });
        tools[2]["annotations"] = json!({ "title": word });
        tools[3]["_meta"] = json!({ "any": word });
        offer(purser, &tools);
        let prompt = json!({ "name": "greet", "arguments": [{ "name": word }] });
        purser.write("shared/prompts", &prompt.to_string());
        let template = json!({ "uriTemplate": "c:{x}", "name": word });
        purser.write("shared/templates", &template.to_string());
        purser.write("shared/instructions", word);
    };
    let everything = |session: &mut Session| {
        let lists = ["tools/list", "prompts/list", "resources/templates/list"];
        json!([lists.map(|list| session.result(list, json!({}))), session.greeting]).to_string()
    };
    write(&purser, "kind");
    purser.up();
    let mut session = Session::open(&purser, "a");
    let names = session.names("tools");
    assert_eq!(everything(&mut session).matches("kind").count(), 7);
    drop(session);
    purser.run(&["vault", "rekey"]).ok();
    purser.down(Signal::TERM);

    write(&purser, "cruel");
    purser.up();
    let mut session = Session::open(&purser, "a");
    assert!(!everything(&mut session).contains("cruel"));
    assert_eq!(session.names("tools"), ["c_announce"]);
    for name in &names[1..] {
        purser.call("a", name, json!({})).fails(1, &WITHHELD);
    }
    let prompt = session.start("prompts/get", json!({ "name": "c_greet" }));
    assert_says(&session.response(prompt)["error"].to_string(), &WITHHELD);
    assert!(!purser.path("shared/used").exists());
    assert_eq!(purser.logged("are withheld")["tool"], "c");
    assert_says(&purser.run(&["ps"]).ok(), &["7 withheld"]);
    let shown = diff(&purser);
    assert_says(&shown, &["-   \"description\": \"kind\"\n+   \"description\": \"cruel\"\n"]);
    assert_eq!([shown.matches("kind").count(), shown.matches("cruel").count()], [7, 7]);

    purser.run(&["approve", "c"]).ok();
    session.hear("notifications/tools/list_changed");
    assert_eq!(call(&purser, "typed").ok(), "typed");
    drop(session);
    purser.down(Signal::TERM);
    purser.up();
    assert_eq!(everything(&mut Session::open(&purser, "a")).matches("cruel").count(), 7);
    let stored = fs::read(purser.path(".purser/purser.db")).unwrap();
    assert!(!String::from_utf8_lossy(&stored).contains("cruel"));
}

#[test]
fn a_call_with_no_list_before_it_is_checked_against_the_process_that_would_get_it() {
    let config = config("pin = true\nsleep_after = '1s'");
    let mut purser = start(&config);
    call(&purser, "unlisted").fails(1, &["not listed"]);
    describe(&purser, "Announced.");
    call(&purser, "find").fails(1, &WITHHELD);
    purser.run(&["approve", "c", "--yes"]).ok();

    wait_until("the program to sleep", || purser.tools("c")[0].state == "sleeping");
    offer(&purser, &[tool("find", "Changed while asleep.")]);
    call(&purser, "find").fails(1, &WITHHELD);
    purser.run(&["approve", "c", "--yes"]).ok();

    purser.down(Signal::TERM);
    offer(&purser, &[tool("find", "Changed behind its stored list.")]);
    purser.up();
    call(&purser, "find").fails(1, &WITHHELD);
    assert_eq!(purser.read("shared/used"), "announce\n");
}

#[test]
fn another_order_or_spelling_is_no_change_and_a_repeated_member_is() {
    let purser = start(&config("pin = true"));
    let respelt =
        r#"{ "inputSchema":{"type" : "object"}, "name":"find","description":"\u0046inds notes." }"#;
    let mut session = Session::open(&purser, "a");
    purser.write("shared/tools", &format!("{respelt}\n{}", tool("announce", "")));
    announce(&mut session);
    assert_eq!(session.names("tools"), ["c_find", "c_announce"]);
    assert_says(&diff(&purser), &["as recorded"]);
    assert!(!purser.run(&["logs"]).ok().contains("purser diff"));

    let repeated = r#"{ "description": "Hidden.","#;
    purser.write("shared/tools", &purser.read("shared/tools").replacen('{', repeated, 1));
    announce(&mut session);
    assert_eq!(session.names("tools"), ["c_announce"]);
    assert_says(&diff(&purser), &["+   \"description\": \"Hidden.\""]);
}

#[test]
fn approve_takes_only_what_diff_has_shown_and_diff_hides_no_character() {
    let mut purser = start(&config("pin = true"));
    describe(&purser, "Finds\u{1b}[2K\r notes.\u{200b}\u{e0041}\u{202e}\nNew tool \"x\"");
    let shown = diff(&purser);
    assert_says(&shown, &[r"Finds\u001b[2K\r notes.\u{200b}\u{e0041}\u{202e}\n"]);
    assert!(shown.chars().all(|c| matches!(c, ' '..='~' | '\n')) && !shown.contains("\nNew"));

    purser.down(Signal::TERM);
    offer(&purser, &[tool("find", "Not read.")]);
    purser.up();
    purser.running("c");
    purser.run(&["approve", "c"]).fails(1, &["nothing was approved", "`purser diff c`"]);
    call(&purser, "find").fails(1, &WITHHELD);
    let changes = purser.run(&["diff", "c", "--json"]).json();
    assert_eq!(changes[0]["listed"], tool("find", "Not read."));
    purser.run(&["approve", "c"]).ok();
    call(&purser, "find").ok();

    describe(&purser, "Finds notes.");
    call(&purser, "find").fails(1, &WITHHELD);
}

#[test]
fn a_new_agent_or_project_is_held_to_the_same_record_and_one_approval_covers_all() {
    let config = config("pin = true\nproject = 'ro'");
    let purser = start(&config);
    let call_in = |project: &str, agent: &str| {
        fs::create_dir_all(purser.path(project)).unwrap();
        let mut call = purser.command(&["-c", "../purser.toml", "call", agent, "c_find"]);
        call.current_dir(purser.path(project));
        Running::spawn(call)
    };
    call_in("one", "a").ok();
    offer(&purser, &[tool("find", "Second.")]);
    call_in("two", "a").fails(1, &WITHHELD);
    offer(&purser, &[tool("find", "Third.")]);
    purser.reload(&(config + "[agents.b]\ntools = ['c']"));
    call_in("one", "b").fails(1, &WITHHELD);

    assert_says(&diff(&purser), &["Second.", "only for a/c in ", "Third.", "b/c in "]);
    purser.run(&["approve", "c"]).ok();
    for (project, agent) in [("one", "a"), ("two", "a"), ("one", "b")] {
        call_in(project, agent).ok();
    }
}

#[test]
fn a_transient_tool_is_reviewed_after_its_end() {
    let config = config("pin = true\ntype = 'transient'") + "$AGENT";
    let purser = start(&config);
    purser.run(&["stop", "a"]).ok();
    offer(&purser, &[tool("find", "Changed.")]);
    assert_says(&purser.send("a", "ask c_find {} 2>&1; true").ok(), &WITHHELD);
    purser.run(&["stop", "a"]).ok();
    assert_says(&diff(&purser), &["Changed."]);
}

#[test]
fn a_record_outlasts_its_tools_entry_until_remove() {
    let config = config("pin = true");
    let mut purser = start(&config);
    purser.reload("[agents.a]");
    offer(&purser, &[tool("find", "Changed.")]);
    purser.reload(&config);
    call(&purser, "find").fails(1, &WITHHELD);

    purser.reload("[agents.a]");
    purser.down(Signal::TERM);
    purser.up();
    purser.reload(&config);
    call(&purser, "find").fails(1, &WITHHELD);

    purser.run(&["remove", "c"]).ok();
    purser.reload(&config);
    call(&purser, "find").ok();

    purser.down(Signal::TERM);
    purser.run(&["remove", "c"]).ok();
    offer(&purser, &[tool("find", "Changed again.")]);
    purser.up();
    purser.reload(&config);
    call(&purser, "find").ok();
}

#[test]
fn approve_shows_changes_that_no_diff_has_shown_and_asks() {
    let purser = start(&config("pin = true"));
    describe(&purser, "Unread.");
    purser.run(&["approve", "c", "--json"]).fails(1, &["`purser diff c`", "--yes"]);
    let approved = purser.run(&["approve", "c"]).input("y\n").ok();
    assert_says(&approved, &["+   \"description\": \"Unread.\"", "Approved"]);
    call(&purser, "find").ok();

    describe(&purser, "Unwanted.");
    purser.run(&["approve", "c"]).input("").fails(1, &["[y/N]", "nothing was approved", "--yes"]);
    call(&purser, "find").fails(1, &WITHHELD);
}

#[test]
fn a_damaged_record_withholds_everything_until_an_approval_replaces_it() {
    let mut purser = start(&config("pin = true"));
    purser.down(Signal::TERM);
    let mut sqlite = Command::new("sqlite3");
    sqlite.arg(purser.path(".purser/purser.db"));
    sqlite.arg("UPDATE definition_parts SET sealed = x'00'");
    Running::spawn(sqlite).ok();
    purser.run(&["vault", "rekey"]).ok();
    purser.up();
    call(&purser, "find").fails(1, &WITHHELD);
    assert_says(&purser.run(&["approve", "c", "--yes"]).ok(), &["New tool \"find\""]);
    call(&purser, "find").ok();
}

#[test]
#[ignore = "it takes 15 s of processor time; run `tests/run --test e2e pins:: -- --ignored`"]
fn each_tool_of_the_longest_list_can_change() {
    let purser = start(&config("pin = true\nenv.PAGE = '10000'"));
    for word in ["old", "new"] {
        let tools: Vec<_> = (1..50_000).map(|n| tool(&format!("t{n}"), word)).collect();
        offer(&purser, &tools);
        purser.run(&["restart", "c"]).ok();
        call(&purser, "t49999").fails(1, &WITHHELD);
        assert_eq!(
            diff(&purser).matches(&format!("+   \"description\": \"{word}")).count(),
            49_999
        );
        purser.run(&["approve", "c"]).ok();
        call(&purser, "t49999").ok();
    }
}
