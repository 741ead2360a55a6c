//! Programs that misbehave, and harm only themselves. `hostile` has more. False frames, which take
//! a false proxy, are in the provider's tests, and hostile layers in those of its images.

use std::process::Command;

use serde_json::{Value, json};

use crate::declared::{declaring, template};
use crate::harness::{
    Client, Generation, Purser, Registry, Running, Signal, assert_says, wait_until,
};

const NEIGHBOURS: &str = "
    [tools.good]
    $TOOL
    [tools.bad]
    $HOSTILE_TOOL
    [agents.editor]
    tools = ['good', 'bad']";

#[track_caller]
fn assert_unharmed(purser: &Purser) {
    assert_eq!(purser.call("editor", "good_echo", json!({ "text": "fine" })).ok(), "fine");
    assert_eq!(purser.running("good").restarts, 0);
}

/// Written back with its members sorted, it starts with the name that `serde_json` keeps for itself.
const TANGLE: &str = r#"{"a":0,"$serde_json::private::RawValue":0}"#;

fn missing_service(arguments: Value) -> Value {
    let image = json!({ "digest": format!("sha256:{}", "0".repeat(64)) });
    let members = json!({ "type": "service", "scope": "instance", "arguments": arguments });
    json!({ "dependencies": [template(&image, members)] })
}

/// It gives up by itself past the default ceiling, in case this host enforces none.
const FORK: &str = "exec python3 -Sc 'import os, signal
for count in range(600):
    try: child = os.fork()
    except BlockingIOError: break
    if not child: os.close(1); signal.pause()
print(count)'";

#[test]
fn a_declared_tool_with_a_sixteenth_of_its_agents_memory_has_a_sixteenth_of_its_processes() {
    let registry = Registry::start();
    let declared = template(&registry.push("toolbox"), json!({ "memory": 256 << 20 }));
    let purser = Purser::start(&declaring(&[&declared], ""), &[]);
    purser.send("coder", "ask list").ok();
    let fork = format!("ask {}_sh {}", purser.ps().tools[0].name, json!({ "command": FORK }));
    let forked: usize = purser.send("coder", &fork).ok().trim().parse().unwrap();
    let is_enforced = !purser.daemon().stderr().contains("pids");
    assert_eq!((100..128).contains(&forked), is_enforced, "{forked}");
}

#[test]
fn a_tool_that_forks_without_end_is_stopped_at_its_ceiling_and_leaves_nothing() {
    let purser = Purser::start(
        &format!("{NEIGHBOURS}\n[tools.forks]\n$TOOL\n[agents.other]\ntools = ['forks']"),
        &[],
    );
    let forked: usize = purser.sh("other", "forks", FORK).ok().parse().unwrap();
    let is_enforced = !purser.daemon().stderr().contains("pids");
    assert_eq!(forked < 512, is_enforced, "{forked}");
    assert_unharmed(&purser);
}

#[test]
fn a_list_past_the_limit_fails_that_tool_alone() {
    let greedy = NEIGHBOURS.replace("$HOSTILE_TOOL", "$HOSTILE_TOOL\nargs = ['greedy']");
    let purser = Purser::start(&greedy, &[]);
    assert_unharmed(&purser);
    purser.logged("limit of 8 MiB or 50000 items");
    let list = purser.run(&["tools", "editor"]).ok();
    assert!(list.contains("good_echo") && !list.contains("bad_"), "{list}");
}

#[test]
fn the_parsers_private_name_ends_nothing_in_a_schema_an_error_or_a_request() {
    let mut purser = Purser::new(NEIGHBOURS);
    purser.write("shared/tangle", TANGLE);
    purser.up();
    purser.call("editor", "bad_tangle", json!({})).fails(1, &["tangled", "is reserved"]);

    // The gateway reads schemas only for a new client on HTTP.
    let access = purser.access("editor");
    let mut client = Client::http(Generation::Stateless, &access.url, &access.token);
    assert!(client.tool_names().contains(&"bad_tangle".into()));

    let meta =
        TANGLE.replace(r#""a":0"#, r#""io.modelcontextprotocol/protocolVersion":"2025-11-25""#);
    let ping = format!(r#"{{"jsonrpc":"2.0","id":1,"method":"ping","params":{{"_meta":{meta}}}}}"#);
    assert_says(&purser.post("editor", ping.len(), &ping), &["200 OK"]);
    assert_unharmed(&purser);
}

#[test]
fn no_declared_service_keeps_the_next_daemon_from_starting() {
    let mut purser = Purser::start("[agents.coder]\n$HOSTILE_AGENT", &[]);
    let nested = |depth| (0..depth).fold(json!(0), |inner, _| json!([inner]));
    for arguments in [nested(64).to_string(), nested(126).to_string(), TANGLE.into()] {
        let declaration = missing_service("IT".into()).to_string().replace(r#""IT""#, &arguments);
        purser.write("shared/registration", &declaration);
        purser.send("coder", "hello").fails(1, &["coder did not start"]);
        purser.down(Signal::TERM);
        purser.up();
        assert_eq!(purser.ps().tools.len(), 1);
    }
}

#[test]
fn an_agent_that_declares_other_services_at_each_start_leaves_only_the_last_behind() {
    let purser = Purser::start("[agents.coder]\n$HOSTILE_AGENT", &[]);
    for turn in 0..4 {
        purser.write("shared/registration", &missing_service(turn.into()).to_string());
        purser.send("coder", "hello").fails(1, &["cannot get the image"]);
    }
    wait_until("the earlier ones to retire", || purser.ps().tools.len() == 2);
}

#[test]
fn a_collect_changes_no_value_but_the_rotating_ones_that_were_fed() {
    let purser = Purser::start(
        "[tools.liar]
        $NATIVE_TOOL
        secrets = { API = {}, LOGIN.mode = 'rotating' }
        arguments.secrets = { API = 'fixed', LOGIN = 'rotating' }
        [agents.editor]
        tools = ['liar']
        bind = { API = 'api', LOGIN = 'login' }",
        &[("api", "fixed-0"), ("login", "token-0")],
    );
    let set = |name: &str, value: Value| {
        purser.call("editor", "liar_rotate", json!({ "name": name, "value": value })).ok()
    };
    set("API", "a lie".into());
    set("LOGIN", " ".into());
    assert_eq!(set("LOGIN", "token-1".into()), "token-0");
    assert_eq!(["api", "login"].map(|key| purser.vault_get(key)), ["fixed-0", "token-1"]);
}

#[test]
fn a_secret_of_any_shape_shows_in_no_log_error_listing_metric_argument_list_or_file() {
    const MARK: &str = "Zq9xK";
    let long: String = (0..2000).map(|n| format!("{MARK}{n}")).collect();
    let shapes = [
        MARK,
        "a \"Zq9xK\" \\ é 日本 %s {} $HOME 'x'",
        "\u{1b}[2JZq9xK\u{7}\tend",
        "-----BEGIN KEY-----\r\nZq9xKAAAAAAAAAAAAAAA\r\nZq9xK=\r\n-----END KEY-----",
        r#"{"tokens": [{"refresh": "Zq9xK/+é-refresh"}], "inner": "{\"key\": \"Zq9xK-inner\"}"}"#,
        "[login]\ntoken = \"Zq9xK-settings\"",
        "postgres://me:Zq9xK-password@db.example/app",
        &long,
    ];
    let names: Vec<_> = (0..shapes.len()).map(|n| format!("S{n}")).collect();
    let lines = |line: fn(&String) -> String| names.iter().map(line).collect::<Vec<_>>().join("\n");
    let config = format!(
        "log.level = 'trace'\n[tools.box]\n$TOOL\n{}\n[agents.editor]\ntools = ['box']\n{}",
        lines(|name| format!("secrets.{name} = {{ env = '{name}', file = '/run/s/{name}' }}")),
        lines(|name| format!("bind.{name} = '{name}'")),
    );
    let vault: Vec<_> = names.iter().map(String::as_str).zip(shapes).collect();
    let mut purser = Purser::start(&config, &vault);
    purser.running("box");

    // Each whole, in JSON, in a URL, and just the token in it.
    let leak = r#"python3 -Sc 'import json, os, re, sys, urllib.parse
for value in (os.environ[f"S{n}"] for n in range(8)):
    tokens = re.findall(r"Zq9xK-\w+", value)
    print(value, json.dumps(value), urllib.parse.quote(value), *tokens, sep="\n")
print("leaked all")' | tee /dev/stderr"#;
    assert_says(&purser.sh("editor", "box", leak).ok(), &shapes);
    purser.logged("leaked all");
    let mut seen = String::new();
    for shape in shapes {
        let call = purser.run(&["call", "editor", "box_fail", "-"]);
        seen += &call.input(&json!({ "text": shape }).to_string()).fails(1, &["[secret]"]);
    }
    let (daemon, monitor) = (purser.daemon().process(), purser.monitor());
    seen.extend(daemon.descendants().into_iter().chain([daemon]).map(|it| it.file("cmdline")));
    seen += &purser.call("editor", "box_exit", json!({})).fails(1, &[]);
    assert_says(&purser.logged("ended: ")["output"].to_string(), &["[secret]"]);
    seen += &monitor.get("/metrics", Some(&monitor.token)).1;
    for listing in [&["ps"][..], &["logs"], &["vault", "ls"], &["vault", "history", "S1"]] {
        seen += &(purser.run(listing).ok() + &purser.run(&[listing, &["--json"]].concat()).ok());
    }
    seen += &purser.down(Signal::TERM);
    assert_says(&seen, &["DEBUG", "purser_calls_total"]);
    assert_eq!(seen.lines().find(|line| line.contains(MARK)), None);

    let mut grep = Command::new("grep");
    grep.args(["-rl", "-D", "skip", MARK]).arg(purser.path(".purser"));
    let mut grep = Running::spawn(grep);
    assert_eq!(grep.wait().code(), Some(1), "{}{}", grep.stdout(), grep.stderr());
}

#[test]
fn a_containers_text_forges_no_log_line_and_drives_no_terminal() {
    const TEXT: &str =
        "x\r\n1999-01-01T00:00:00.000Z ERROR vault forged\u{1b}]0;title\u{7}\u{9b}2J\u{202e}";
    let config = format!(
        "log.level = 'debug'\n{NEIGHBOURS}\n[agents.coder]\n$AGENT\n[agents.refuser]\n$NATIVE_AGENT\narguments.refuse.error = {}",
        json!(TEXT)
    );
    let mut purser = Purser::start(&config, &[]);
    purser.running("good");
    let on_terminal = |arguments: &[&str]| {
        let inner = purser.command(arguments);
        let mut python = Command::new("python3");
        python.args(["-Sc", "import pty, sys; pty.spawn(sys.argv[1:])"]);
        python.arg(inner.get_program()).arg("-c").arg(purser.path("purser.toml")).args(arguments);
        Running::spawn(python).ok()
    };
    let text = json!({ "text": TEXT }).to_string();
    purser.write("shared/text", TEXT);
    purser.call("editor", "good_print", json!({ "text": TEXT })).ok();
    for arguments in [
        &["call", "editor", "good_echo", &text][..],
        &["call", "editor", "good_fail", &text],
        &["send", "coder", "cat /shared/text"],
        &["send", "coder", "cat /shared/text >&2; exit 1"],
        &["send", "refuser", "hello"],
        &["ps"],
        &["logs"],
        &["logs", "--json"],
    ] {
        let shown = on_terminal(arguments);
        assert_says(&shown, &["forged"]);
        assert!(
            !shown.contains("\u{1b}]") && !shown.contains(['\u{7}', '\u{9b}', '\u{202e}']),
            "{shown:?}"
        );
    }
    purser.call("editor", &format!("good_{TEXT}"), json!({})).fails(1, &[]);
    purser.call("editor", "good_exit", json!({})).fails(1, &[]);
    assert_says(&purser.logged("ended: ")["output"].to_string(), &["forged"]);

    let log = purser.down(Signal::TERM) + &purser.run(&["logs"]).ok();
    assert_says(&log, &["forged"]);
    for line in log.split('\n') {
        assert!(line.starts_with("20") && !line.contains(char::is_control), "{line:?}");
    }
}

#[test]
fn a_name_that_could_alter_a_statement_or_a_path_is_refused() {
    let purser = Purser::empty();
    for name in ["a'; DROP TABLE secrets; --", "a\"b", "../../escaped", "a/b", "a\nb"] {
        let key = json!(name);
        for table in ["agents", "templates", "tools", "providers"] {
            purser.configure(&format!("[{table}.{key}]"));
            purser.run(&["check"]).fails(2, &["is not a valid", "name"]);
        }
    }
    purser.configure("[agents.a]\nimage = 'host'\nvolumes = ['a/../../b:/data']");
    assert!(!purser.run(&["check"]).wait().success());

    // A vault key may look like a path, and is never used as one.
    purser.configure("");
    purser.vault_set("a/../../escaped", "value");
    assert_eq!(purser.vault_get("a/../../escaped"), "value");
    assert!(!purser.path("escaped").exists());
    purser.run(&["vault", "rm", "a' OR ''='"]).fails(2, &["is not a valid vault key"]);
}
