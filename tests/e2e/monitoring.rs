//! The call log, `ps --watch`, metrics and health.

use std::fs;

use serde_json::{Value, json};

use crate::harness::{
    Client, Generation, Purser, Signal, assert_says, cluster, wait_for, wait_until,
};

const EDITOR: &str = "[tools.box]\n$TOOL\n[agents.editor]\ntools = ['box']";

#[test]
fn each_call_is_logged_and_counted_once_with_its_outcome_and_none_of_its_text() {
    let purser = Purser::start(EDITOR, &[]);
    let call = |name, arguments| purser.call("editor", name, arguments);
    call("box_echo", json!({ "text": "s3cr3t" })).ok();
    call("box_fail", json!({ "text": "s3cr3t", "in_result": true })).fails(1, &[]);
    call("box_fail", json!({ "text": "s3cr3t" })).fails(1, &["s3cr3t"]);
    call("no_such", json!({})).fails(1, &["no tool"]);
    let access = purser.access("editor");
    let own_url = access.url.replace("/editor/", "/editor/tools/box/");
    Client::http(Generation::Stateless, &own_url, &access.token).call("instance", json!({}));
    let blocked = call("box_block", json!({}));
    purser.logged("blocked");
    blocked.process().kill();

    let lines = wait_for("the last call's line", || {
        Some(purser.run(&["logs", "call", "--json"]).ok()).filter(|it| it.contains("cancelled"))
    });
    let told = lines.lines().map(|line| {
        let it: Value = serde_json::from_str(line).unwrap();
        assert!(it["agent"] == "editor" && it["ms"].is_f64(), "{it}");
        json!([it["tool"], it["name"], it["outcome"], it["code"]])
    });
    let expected = json!([
        ["box", "echo", "ok", null],
        ["box", "fail", "tool_error", null],
        ["box", "fail", "error", -32000],
        [null, "no_such", "error", -32602],
        ["box", "instance", "ok", null],
        ["box", "block", "cancelled", null],
    ]);
    assert_eq!(told.collect::<Value>(), expected);
    assert!(!purser.run(&["logs"]).ok().contains("s3cr3t"));

    let (monitor, labels) = (purser.monitor(), r#"agent="editor",tool="box""#);
    let counts = ["ok", "tool_error", "error", "cancelled"]
        .map(|it| monitor.metric(&format!(r#"purser_calls_total{{{labels},outcome="{it}"}}"#)));
    assert_eq!(counts, [2.0, 1.0, 1.0, 1.0].map(Some));
    let timed = monitor.metric(&format!("purser_call_duration_seconds_count{{{labels}}}"));
    assert_eq!(timed, Some(5.0));

    let watch = purser.run(&["ps", "--watch"]);
    let row = wait_for("the tool's row", || {
        watch.stdout().lines().find(|line| line.contains("─ box")).map(String::from)
    });
    let cells: Vec<_> = row.split_whitespace().skip_while(|cell| *cell != "running").collect();
    assert!(matches!(cells[..], [_, "5", "3", .., "0"]), "{row}");
    let is_measured = !cluster::is_in_use();
    assert_eq!(matches!(cells[..], [.., "KiB" | "MiB", _]), is_measured, "{row}");

    let watch = purser.run(&["ps", "--watch", "--json"]);
    let frame: Value =
        wait_for("a frame", || serde_json::from_str(watch.stdout().lines().next()?).ok());
    let calls = json!({ "agent": "editor", "tool": "box", "calls": 5, "failed": 3 });
    assert_eq!((&frame["calls"][1], &frame["locks"]), (&calls, &json!([])));
    let memory = &frame["memory"][purser.running("box").run.unwrap()];
    assert_eq!(memory.is_u64(), is_measured, "{frame}");
}

#[test]
fn metrics_are_shown_only_for_their_own_token_which_opens_nothing_else() {
    let mut purser = Purser::start(EDITOR, &[("key", "s3cr3t")]);
    let (before, agents) = (purser.monitor(), purser.access("editor").token);
    for token in [None, Some(""), Some("guess"), Some(agents.as_str())] {
        let (status, body) = before.get("/metrics", token);
        assert!(status == 401 && !body.contains("box"), "{status} {body}");
    }
    for agent in ["editor", "@metrics"] {
        assert_eq!(before.get(&format!("/agents/{agent}/mcp"), Some(&before.token)).0, 401);
    }
    let (_, page) = before.get("/metrics", Some(&before.token));
    assert!(page.contains("purser_vault_values{key=\"key\"} 1\n") && !page.contains("s3cr3t"));

    purser.down(Signal::TERM);
    purser.up();
    assert_eq!(purser.monitor().token, before.token);
    purser.run(&["url", "--metrics", "--renew"]).ok();
    assert_eq!(purser.monitor().get("/metrics", Some(&before.token)).0, 401);
}

#[test]
fn metrics_follow_a_tools_state_restarts_and_memory() {
    let purser = Purser::start(EDITOR, &[]);
    let monitor = purser.monitor();
    let metric = |name: &str, more: &str| {
        monitor.metric(&format!(r#"purser_{name}{{agent="editor",tool="box"{more}}}"#)).unwrap()
    };
    purser.running("box");
    purser.run(&["restart", "box"]).ok();
    assert_eq!(metric("restarts_total", ""), 1.0);
    assert_eq!(
        [r#",state="running""#, r#",state="backoff""#].map(|it| metric("state", it)),
        [1.0, 0.0]
    );

    let before = metric("memory_bytes", "");
    let hog = "python3 -c 'import time; x = b\"x\" * 64_000_000; time.sleep(600)' >/dev/null &";
    purser.sh("editor", "box", hog).ok();
    wait_until("the memory to show", || metric("memory_bytes", "") > before + 60e6);
}

#[test]
fn the_daemon_is_ready_from_its_services_first_starts_until_its_shutdown() {
    let late =
        "until [ -e /shared/go ]; do sleep 0.01; done; exec python3 -S /programs/stdio_server.py";
    let config = format!(
        "[tools.box]\n$HOST\ncommand = ['sh', '-c', '{late}']\nstart_timeout = '2m'
        [tools.broken]\n$HOST\ncommand = ['false']
        [agents.editor]\ntools = ['box', 'broken']"
    );
    let purser = Purser::start(&config, &[]);
    let monitor = purser.monitor();
    assert_eq!(monitor.get("/healthz", None), (200, "ok\n".into()));
    assert_eq!(monitor.get("/readyz", None), (503, "starting\n".into()));
    purser.write("shared/go", "");
    wait_until("readiness", || monitor.get("/readyz", None) == (200, "ready\n".into()));

    let call = purser.call("editor", "box_block", json!({ "until": "/shared/end" }));
    purser.logged("blocked");
    let daemon = purser.daemon().process();
    daemon.signal(Signal::TERM);
    wait_until("the shutdown", || monitor.get("/readyz", None) == (503, "stopping\n".into()));
    assert_eq!(monitor.get("/healthz", None).0, 200);
    purser.write("shared/end", "");
    assert_eq!(call.ok(), "released");
    purser.wait_for_exit();
}

#[test]
fn agents_take_turns_with_a_rotating_login_and_ps_watch_shows_who_has_it() {
    let agents = ["api", "web", "docs"].map(|it| format!("[agents.{it}]\ntemplate = 'coder'\n"));
    let config = "[templates.coder]\n$AGENT\nenv.CODEX_HOME = '/login'\nbind.LOGIN = 'codex/login'
        secrets.LOGIN = { mode = 'rotating', file = '/login/auth.json' }\n";
    let purser = Purser::start(&(config.to_owned() + &agents.concat()), &[("codex/login", "0")]);

    let refresh =
        "read n <$CODEX_HOME/auth.json; echo $n; printf $((n + 1)) >$CODEX_HOME/auth.json";
    let hold =
        format!("touch /shared/held; until [ -e /shared/go ]; do sleep 0.01; done; {refresh}");
    let first = purser.send("api", &hold);
    purser.wait_for_file("shared/held");
    let others = ["web", "docs"].map(|agent| purser.send(agent, refresh));
    let monitor = purser.monitor();
    let waiting = || monitor.metric(r#"purser_vault_waiting{key="codex/login"}"#);
    wait_until("both to wait", || waiting() == Some(2.0));
    assert_eq!(monitor.metric(r#"purser_vault_locked{key="codex/login"}"#), Some(1.0));

    let watch = purser.run(&["ps", "--watch"]);
    let lock = wait_for("the lock to show", || {
        watch.stdout().lines().find(|line| line.starts_with("codex/login")).map(String::from)
    });
    assert!(lock.starts_with("codex/login  agent api  "), "{lock}");
    assert_says(&lock, &["agent web", "agent docs"]);

    fs::write(purser.path("shared/go"), "").unwrap();
    let mut spent: Vec<_> = [first].into_iter().chain(others).map(|send| send.ok()).collect();
    spent.sort();
    assert_eq!(spent, ["0", "1", "2"]);
    purser.wait_for_value("codex/login", "3");
}
