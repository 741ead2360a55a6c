//! Rotating secrets: one holder at a time, and no rotation lost.

use std::collections::HashSet;
use std::fs;
use std::process::Command;
use std::time::{Duration, UNIX_EPOCH};

use serde_json::json;

use crate::harness::{Issuer, Purser, Running, Signal, assert_says, wait_until};

const ROTATING: &str = "secrets.LOGIN = { mode = 'rotating', file = '/login/token' }";
const NATIVE: &str = "secrets.LOGIN.mode = 'rotating'\narguments.secrets.LOGIN = 'rotating'";

/// A stock tool with a rotating file, for the agents `a` to `d`, which all bind it to `login`.
fn shared_login() -> String {
    format!(
        "[tools.box]
        $TOOL
        {ROTATING}
        [templates.user]
        tools = ['box']
        bind = {{ LOGIN = 'login' }}
        [agents]
        a.template = 'user'
        b.template = 'user'
        c.template = 'user'
        d.template = 'user'"
    )
}

fn one_user(tool: &str) -> String {
    format!("[tools.box]\n{tool}\n[agents.a]\ntools = ['box']\nbind = {{ LOGIN = 'login' }}")
}

fn with_stock_tool(token: &str) -> Purser {
    Purser::start(&one_user(&format!("$TOOL\n{ROTATING}")), &[("login", token)])
}

/// A script that runs `first`, says so in `shared/in`, and runs `then` once `shared/go` exists.
fn pausing(first: &str, then: &str) -> String {
    format!("{first}; touch /shared/in; until [ -e /shared/go ]; do sleep 0.02; done; {then}")
}

/// The witness. It spends the token and notes which, and who did, in a ledger on the host. Calls in
/// one container take turns by a lock of their own; only Purser keeps containers apart.
const SPEND: &str = r#"
    exec 9>/tmp/turn; flock 9
    mkdir /shared/holder || echo "overlap $1" >>/shared/ledger
    token=$(cat /login/token)
    echo "$token $1" >>/shared/ledger
    printf token-$((${token#token-} + 1)) >/login/next; mv /login/next /login/token
    rmdir /shared/holder; echo "$token""#;

#[test]
fn four_agents_tools_rotate_one_single_use_token_through_200_parallel_calls() {
    let purser = Purser::start(&shared_login(), &[("login", "token-0")]);
    purser.write("shared/spend", SPEND);
    let agents = ["a", "b", "c", "d"].into_iter().cycle().take(200);
    let calls: Vec<_> =
        agents.map(|agent| purser.sh(agent, "box", &format!("sh /shared/spend {agent}"))).collect();
    let answers: HashSet<_> = calls.into_iter().map(Running::ok).collect();

    let ledger = purser.read("shared/ledger");
    let (spent, spenders): (Vec<_>, HashSet<_>) =
        ledger.lines().map(|line| line.split_once(' ').unwrap()).unzip();
    assert_eq!(spent, (0..200).map(|n| format!("token-{n}")).collect::<Vec<_>>());
    assert_eq!((answers.len(), spenders.len()), (200, 4));
    purser.wait_for_value("login", "token-200");
    assert!(purser.tools("box").iter().all(|tool| tool.restarts == 0));
}

#[test]
fn a_rotating_value_is_locked_to_its_container_until_the_activity_ends() {
    let purser = Purser::start(&shared_login(), &[("login", "token-0")]);
    wait_until("all to run", || purser.tools("box").iter().all(|tool| tool.state == "running"));
    let holder = purser.sh("a", "box", &pausing("true", "printf token-1 >/login/token"));
    purser.wait_for_file("shared/in");
    let waiter = purser.sh("b", "box", "cat /login/token");
    let listing = || purser.run(&["vault", "ls", "--json"]).json()[0].clone();
    wait_until("the second to queue", || listing()["waiting"] != json!([]));
    assert_says(&listing()["slots"][0]["holder"].to_string(), &["box", "a"]);

    purser.write("shared/go", "");
    assert_eq!((holder.ok(), waiter.ok()), ("".into(), "token-1".into()));
    wait_until("the value to be free", || listing()["slots"][0]["holder"].is_null());
}

#[test]
fn a_key_with_two_values_has_two_holders_at_once() {
    let purser = Purser::start(&shared_login(), &[("login", "first")]);
    purser.run(&["vault", "add", "login"]).input("second").ok();
    let holder = purser.sh("a", "box", &pausing("cat /login/token", "true"));
    purser.wait_for_file("shared/in");
    let other = purser.sh("b", "box", "cat /login/token").ok();
    purser.write("shared/go", "");
    assert_eq!(HashSet::from([&*holder.ok(), &*other]), HashSet::from(["first", "second"]));
}

#[test]
fn a_program_is_replaced_when_its_feed_differs_from_what_it_last_held_and_only_then() {
    let purser = Purser::start(&shared_login(), &[("login", "token-0")]);
    let rotate = |agent| purser.call(agent, "box_rotate", json!({ "name": "/login/token" })).ok();
    let instance = || purser.call("a", "box_instance", json!({})).ok();
    let first = instance();
    assert_eq!(rotate("a"), "token-0");
    assert_eq!(instance(), first);
    assert_eq!(rotate("b"), "token-1");
    assert_ne!(instance(), first);
}

#[test]
fn a_native_tool_and_a_native_agent_hand_their_rotations_back() {
    let config = one_user(&format!("$NATIVE_TOOL\n{NATIVE}"))
        + &format!("\n[agents.coder]\n$NATIVE_AGENT\n{NATIVE}\nbind.LOGIN = 'login'");
    let purser = Purser::start(&config, &[("login", "token-0")]);
    for turn in [0, 2] {
        let spent = purser.call("a", "box_rotate", json!({ "name": "LOGIN" })).ok();
        assert_eq!(spent, format!("token-{turn}"));
        let spent = purser.send("coder", r#"do rotate {"name": "LOGIN"}"#).ok();
        assert_eq!(spent, format!("token-{}", turn + 1));
    }
    purser.wait_for_value("login", "token-4");
}

/// It also prints how long that takes, which is not asserted since it depends on the machine's load.
#[test]
fn each_token_is_stored_in_the_middle_of_the_call_that_writes_it() {
    const TOKENS: usize = 20;
    let purser = with_stock_tool("token-0");
    let script = format!(
        "for n in $(seq {TOKENS}); do
            date +%s.%N >/shared/written-$n; printf token-$n >/login/token
            until [ -e /shared/stored-$n ]; do sleep 0.02; done
        done"
    );
    let call = purser.sh("a", "box", &script);
    let delay = |n| {
        let record = purser.logged(&format!(": version {}", n + 1));
        assert_eq!(purser.vault_get("login"), format!("token-{n}"));
        let stored = humantime::parse_rfc3339(record["time"].as_str().unwrap()).unwrap();
        let written = purser.read(&format!("shared/written-{n}")).trim().parse().unwrap();
        purser.write(&format!("shared/stored-{n}"), "");
        stored.duration_since(UNIX_EPOCH + Duration::from_secs_f64(written)).unwrap_or_default()
    };
    let mut delays: Vec<_> = (1..=TOKENS).map(delay).collect();
    call.ok();
    delays.sort();
    println!(
        "on disk after {:.1?} (median), {:.1?} (most)",
        delays[TOKENS / 2],
        delays[TOKENS - 1]
    );
}

/// Lets `work`, which is [`pausing`], save a token while the store is locked. It must not get to
/// spend the last one until the store is free.
fn assert_held_back(purser: &Purser, work: Running, has_spent: impl Fn() -> bool) {
    purser.wait_for_file("shared/in");
    let mut writer = Command::new("python3");
    let hold = "import sqlite3, sys; store = sqlite3.connect(sys.argv[1], 60)
store.execute('BEGIN IMMEDIATE'); print('locked', flush=True); sys.stdin.read()";
    writer.args(["-c", hold]).arg(purser.path(".purser/purser.db"));
    let writer = Running::spawn(writer);
    wait_until("the store to be locked", || !writer.stdout().is_empty());
    purser.write("shared/go", "");
    purser.logged("is not on disk yet");
    assert!(!has_spent());

    writer.ok();
    work.ok();
    assert_eq!((has_spent(), purser.vault_get("login")), (true, "token-1".into()));
}

#[test]
fn what_a_program_sends_after_saving_a_token_waits_until_that_is_on_disk() {
    let issuer = Issuer::start();
    let tool = format!("$TOOL\n{ROTATING}\n{}", issuer.network());
    let purser = Purser::start(&one_user(&tool), &[("login", "token-0")]);
    let spend = format!(
        "bash -c 'exec 3<>/dev/tcp/localhost/{}; {}; echo token-0 >&3; read <&3'",
        issuer.port,
        pausing("true", "printf token-1 >/login/token"),
    );
    assert_held_back(&purser, purser.sh("a", "box", &spend), || issuer.spent() > 0);
}

#[test]
fn an_agents_call_after_saving_a_token_waits_until_that_is_on_disk() {
    let config = format!(
        "[tools.box]\n$TOOL\n[agents.coder]\n$AGENT\n{ROTATING}\ntools = ['box']\nbind.LOGIN = 'login'"
    );
    let purser = Purser::start(&config, &[("login", "token-0")]);
    let spend = r#"printf token-1 >/login/token; ask box_sh '{"command": "touch /shared/spent"}'"#;
    let message = purser.send("coder", &pausing("true", spend));
    assert_held_back(&purser, message, || purser.path("shared/spent").exists());
}

#[test]
fn a_rotation_survives_a_killed_program() {
    let purser = with_stock_tool("token-0");
    let call = purser.sh("a", "box", "printf token-1 >/login/token; kill -9 $PPID");
    call.fails(1, &["signal 9"]);
    assert_eq!(purser.sh("a", "box", "cat /login/token").ok(), "token-1");
}

#[test]
fn a_rotation_survives_a_daemon_that_is_killed_before_the_call_ends() {
    let mut purser = with_stock_tool("token-0");
    let call = purser.sh("a", "box", "printf token-1 >/login/token; sleep 600");
    purser.logged("rotated by");
    purser.down(Signal::KILL);
    call.fails(1, &[]);
    assert_eq!(purser.vault_get("login"), "token-1");
    purser.up();
    assert_eq!(purser.sh("a", "box", "cat /login/token").ok(), "token-1");
}

#[test]
fn a_native_program_that_dies_between_its_result_and_the_collect_fails_the_call() {
    let tool = format!("$NATIVE_TOOL\n{NATIVE}\narguments.collect_after = '/shared/go'");
    let mut purser = Purser::new(&one_user(&tool));
    purser.vault_set("login", "token-0");
    purser.write("shared/go", "");
    purser.up();
    purser.call("a", "box_echo", json!({})).ok();
    let program = purser.running("box").process().descendants()[0];
    for file in ["shared/go", "shared/collecting"] {
        fs::remove_file(purser.path(file)).unwrap();
    }

    let call = purser.call("a", "box_rotate", json!({ "name": "LOGIN" }));
    purser.wait_for_file("shared/collecting");
    program.kill();
    purser.write("shared/go", "");
    call.fails(1, &["may have run"]);
    assert_says(&unheard(&purser).unwrap(), &["box"]);
    assert_eq!(purser.vault_get("login"), "token-0");
}

/// A rotation that a native tool has answered in the middle of its first listing, which ends once
/// `shared/go` exists.
fn answered_during_a_listing() -> (Purser, Running) {
    let tool = format!("$NATIVE_TOOL\n{NATIVE}\narguments.list_after = '/shared/go'");
    let purser = Purser::start(&one_user(&tool), &[("login", "token-0")]);
    let call = purser.call("a", "box_rotate", json!({ "name": "LOGIN" }));
    purser.wait_for_file("shared/answered");
    (purser, call)
}

#[test]
fn a_native_result_that_overlaps_only_a_listing_waits_for_its_rotation() {
    let (purser, call) = answered_during_a_listing();
    purser.write("shared/go", "");
    assert_eq!((call.ok(), purser.vault_get("login")), ("token-0".into(), "token-1".into()));

    for kills_the_container in [true, false] {
        let (purser, call) = answered_during_a_listing();
        let container = purser.tools("box")[0].process();
        if kills_the_container { container } else { container.descendants()[0] }.kill();
        call.fails(1, &["may have run"]);
    }
}

#[test]
fn a_result_that_waits_for_a_listing_does_not_wait_for_a_later_call() {
    let (purser, call) = answered_during_a_listing();
    let later = purser.sh("a", "box", &pausing("true", "true"));
    assert_eq!(call.ok(), "token-0");
    purser.write("shared/go", "");
    later.ok();
}

#[test]
fn a_result_that_waits_for_a_listing_is_shown_once_a_stop_has_saved_its_rotation() {
    let (purser, call) = answered_during_a_listing();
    let restart = purser.run(&["restart", "box"]);
    assert_eq!((call.ok(), purser.vault_get("login")), ("token-0".into(), "token-1".into()));
    purser.write("shared/go", "");
    restart.ok();
}

#[test]
fn a_native_program_that_lives_and_gives_no_value_back_has_its_result_shown() {
    let config = one_user(&format!("$NATIVE_TOOL\n{NATIVE}"));
    let purser = Purser::start(&config, &[("login", "token-0")]);
    purser.call("a", "box_forget", json!({ "name": "LOGIN" })).ok();
    purser.logged("cannot be collected");
    assert_eq!(purser.call("a", "box_secret", json!({ "name": "LOGIN" })).ok(), "token-0");
}

#[test]
fn a_rotation_survives_an_agent_that_fails() {
    let config = format!("[agents.coder]\n$AGENT\n{ROTATING}\nbind.LOGIN = 'login'");
    let purser = Purser::start(&config, &[("login", "token-0")]);
    let script = "rm /login/token; printf token-1 >/login/token; exit 1";
    purser.send("coder", script).fails(1, &["status 1"]);
    assert_eq!(purser.send("coder", "cat /login/token").ok(), "token-1");
}

#[test]
fn a_missing_empty_or_half_written_file_leaves_the_vault_alone() {
    let login = r#"{"refresh": "token-0"}"#;
    for (damage, reason) in [
        ("rm /login/token", "cannot be collected"),
        (": >/login/token", "is empty"),
        (r#"printf '{"refresh": "tok' >/login/token"#, "was JSON"),
    ] {
        let purser = with_stock_tool(login);
        purser.sh("a", "box", damage).ok();
        purser.logged(reason);
        assert_eq!(purser.sh("a", "box", "cat /login/token").ok(), login);
        let history = purser.run(&["vault", "history", "login", "--json"]).json();
        assert_eq!(history.as_array().unwrap().len(), 1, "{history}");
    }
}

#[test]
fn a_set_during_a_hold_wins_and_the_late_write_back_goes_to_the_history() {
    let purser = with_stock_tool("token-0");
    let holder = purser.sh("a", "box", &pausing("true", "printf token-1 >/login/token"));
    purser.wait_for_file("shared/in");
    purser.vault_set("login", "fresh-login");
    purser.write("shared/go", "");
    holder.ok();

    assert_eq!(purser.sh("a", "box", "cat /login/token").ok(), "fresh-login");
    let history = purser.run(&["vault", "history", "login", "--json"]).json();
    let late = history[0]["version"].to_string();
    assert_eq!(purser.run(&["vault", "get", "login", "--version", &late]).ok(), "token-1");
    assert_eq!(purser.vault_get("login"), "fresh-login");
}

#[test]
fn a_waiting_message_shows_whom_it_waits_for_and_gets_the_rotated_value() {
    let config = format!(
        "[templates.user]
        $AGENT
        {ROTATING}
        bind.LOGIN = 'login'
        [agents]
        first.template = 'user'
        second.template = 'user'"
    );
    let purser = Purser::start(&config, &[("login", "token-0")]);
    let first = purser.send("first", &pausing("true", "printf token-1 >/login/token"));
    purser.wait_for_file("shared/in");
    let second = purser.send("second", "cat /login/token");
    wait_until("a word on the wait", || second.stderr().contains("`login`, held by agent first"));
    assert_says(&purser.run(&["ps"]).ok(), &["held by agent first"]);

    purser.write("shared/go", "");
    first.ok();
    assert_eq!(second.ok(), "token-1");
}

#[test]
fn a_cycle_of_waits_fails_at_once_and_names_the_key_and_the_holder() {
    let config = format!(
        "[tools.box]
        $TOOL
        {ROTATING}
        timeout = '1h'
        [agents.coder]
        $AGENT
        {ROTATING}
        tools = ['box']
        bind.LOGIN = 'login'"
    );
    let purser = Purser::start(&config, &[("login", "first")]);
    let parts = ["`login`", "agent coder", "purser vault add login"];
    purser.send("coder", "ask box_instance").fails(1, &parts);
    purser.run(&["vault", "add", "login"]).input("second").ok();
    purser.send("coder", "ask box_instance").ok();
}

#[test]
fn a_call_waits_for_a_key_no_longer_than_its_timeout() {
    let config = one_user(&format!("$TOOL\n{ROTATING}\ntimeout = '2s'"))
        + &format!("\n[agents.coder]\n$AGENT\n{ROTATING}\nbind.LOGIN = 'login'");
    let purser = Purser::start(&config, &[("login", "token-0")]);
    purser.running("box");
    let holder = purser.send("coder", &pausing("true", "true"));
    purser.wait_for_file("shared/in");
    purser.sh("a", "box", "touch /shared/ran").fails(1, &["2s", "held by agent coder"]);
    purser.write("shared/go", "");
    holder.ok();
    purser.run(&["restart", "box"]).ok();
    assert!(!purser.path("shared/ran").exists());
}

#[test]
fn a_shutdown_in_the_middle_of_a_native_tools_activity_keeps_its_rotation() {
    let mut purser =
        Purser::start(&one_user(&format!("$NATIVE_TOOL\n{NATIVE}")), &[("login", "token-0")]);
    let endless = purser.sh("a", "box", &pausing("true", "true"));
    purser.wait_for_file("shared/in");
    purser.call("a", "box_rotate", json!({ "name": "LOGIN" })).ok();
    purser.down(Signal::TERM);
    endless.fails(1, &[]);
    assert_eq!(purser.vault_get("login"), "token-1");
}

/// The holder that `vault ls` says died with `login`, once nobody holds it.
fn unheard(purser: &Purser) -> Option<String> {
    purser.free_value("login")["unheard"].as_str().map(str::to_owned)
}

#[test]
fn a_value_whose_container_was_killed_is_flagged_until_it_changes() {
    let mut purser = with_stock_tool("token-0");
    let container = purser.running("box").process();
    let call = purser.sh("a", "box", &pausing("true", "true"));
    purser.wait_for_file("shared/in");
    container.kill();
    call.fails(1, &["may have run"]);
    assert_says(&unheard(&purser).unwrap(), &["box"]);

    assert_eq!(purser.sh("a", "box", "cat /login/token").ok(), "token-0");
    purser.down(Signal::TERM);
    assert_says(&purser.run(&["vault", "ls"]).ok(), &["may be spent", "box"]);
    purser.up();
    purser.call("a", "box_rotate", json!({ "name": "/login/token" })).ok();
    assert_eq!(unheard(&purser), None);
}

#[test]
fn a_value_that_was_out_when_the_daemon_was_killed_is_flagged_until_it_is_set() {
    let mut purser = with_stock_tool("token-0");
    let call = purser.sh("a", "box", "printf token-1 >/login/token; sleep 600");
    purser.logged("rotated by");
    purser.down(Signal::KILL);
    call.fails(1, &[]);
    assert_says(&unheard(&purser).unwrap(), &["box"]);
    purser.up();
    purser.running("box");
    assert_says(&unheard(&purser).unwrap(), &["box"]);
    purser.vault_set("login", "fresh-login");
    assert_eq!(unheard(&purser), None);
}

#[test]
fn a_value_that_came_back_at_a_stop_or_from_a_dead_program_is_not_flagged() {
    let mut purser = with_stock_tool("token-0");
    purser.sh("a", "box", "kill -9 $PPID").fails(1, &["signal 9"]);
    // A value that is fed to the container as it ends would be flagged.
    purser.logged("starting it again");
    let endless = purser.sh("a", "box", &pausing("true", "true"));
    purser.wait_for_file("shared/in");
    purser.down(Signal::TERM);
    endless.fails(1, &[]);
    assert_eq!(unheard(&purser), None);
}

#[test]
fn a_refresh_timer_does_not_run_while_another_container_holds_the_token() {
    let purser = Purser::start(&shared_login(), &[("login", "token-0")]);
    let timer = "while sleep 0.01; do printf x >>/shared/ticks; done >/dev/null 2>&1 &";
    purser.sh("a", "box", &format!("{timer} until [ -e /shared/ticks ]; do sleep 0.02; done")).ok();
    let ticks_in_a_turn = "before=$(wc -c </shared/ticks); sleep 0.3
        echo $(($(wc -c </shared/ticks) - before))";
    assert_eq!(purser.sh("b", "box", ticks_in_a_turn).ok().trim(), "0");
    let ticks = purser.read("shared/ticks").len();
    let more = format!("until [ $(wc -c </shared/ticks) -gt {ticks} ]; do sleep 0.02; done");
    purser.sh("a", "box", &more).ok();
}

#[test]
fn a_program_that_moves_its_secrets_folder_away_is_replaced_and_its_value_is_flagged() {
    let config = "[tools.box]
        $TOOL
        secrets.LOGIN = { mode = 'rotating', file = '/config/app/token' }
        [agents.a]
        tools = ['box']
        bind.LOGIN = 'login'";
    let purser = Purser::start(config, &[("login", "t1")]);
    let script = "mv /config /old && mkdir -p /config/app && printf t2 >/config/app/token";
    purser.sh("a", "box", script).wait();
    purser.logged("moved a folder above it");
    wait_until("the flag", || purser.run(&["vault", "ls"]).ok().contains("may be spent"));
    assert_eq!(purser.sh("a", "box", "cat /config/app/token").ok(), "t1");
}
