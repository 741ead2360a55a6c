//! `purser tighten`, in a network of the test's own.

use serde_json::json;

use crate::harness::{Internet, Purser, Signal, Website, assert_says, portable_tool, token};
use crate::network::get;

#[test]
fn the_hosts_that_were_used_outlast_a_restart_and_on_a_yes_become_all_that_is_allowed() {
    let internet = Internet::enter();
    let config = "[tools.idle]\n$TOOL\n[templates.base]\n$AGENT\nnetwork = 'public' # Wide
        [agents.coder] # Mine\ntemplate = 'base'\ntools = ['idle']\n[agents.other]\ntemplate = 'base'";
    let mut purser = Purser::start(config, &[]);
    purser.call("coder", "idle_fail", json!({ "text": "no", "in_result": true })).fails(1, &[]);
    assert_eq!(get(&purser, "public.test '[2003::2]:81' private.test"), "11.0.0.2 2003::2 -");
    purser.down(Signal::TERM);

    let before = purser.read("purser.toml");
    let line = r#"network = ["[2003::2]:81", "public:public.test:80"]"#;
    let shown = purser.run(&["tighten"]).input("n\n").ok();
    assert_says(&shown, &["used public.test:80", line, "Use it first", "Nothing was written"]);
    assert_eq!(purser.read("purser.toml"), before);
    purser.run(&["tighten", "codr"]).fails(2, &["the nearest is \"coder\""]);
    purser.run(&["tighten"]).input("y\n").ok();
    assert_eq!(
        purser.read("purser.toml"),
        before.replace("['idle']", &format!("['idle']\n{line}"))
    );
    assert_says(&purser.run(&["tighten"]).ok(), &["nothing to change"]);

    purser.up();
    assert_eq!(get(&purser, "public.test six.test"), "11.0.0.2 -");
    purser.logged(r#"set network = ["[2003::2]:81", "public:public.test:80", "six.test"]"#);
    internet.cover("/etc/hosts", "10.0.0.2 public.test\n");
    assert_eq!(get(&purser, "public.test"), "-");
    purser.logged("refused public.test, whose address 10.0.0.2 is not public");
}

#[test]
fn a_watched_secret_gets_the_hosts_that_it_went_to_unless_it_went_in_a_body() {
    let internet = Internet::enter();
    let website = Website::start(&internet);
    let mut purser = Purser::new(
        "[agents.coder]\n$AGENT\nsecrets.HEAD = { env = 'HEAD' } # Mine\nsecrets.BODY.env = 'BODY'
        secrets.IDLE.env = 'IDLE'\nbind = { HEAD = 'head', BODY = 'body', IDLE = 'idle' }",
    );
    for key in ["head", "body", "idle"] {
        purser.vault_set(key, &format!("{key}0123456789"));
    }
    purser.up_with(&[("SSL_CERT_FILE", website.authority("company").to_str().unwrap())]);
    let script = r#"curl -sSm 60 -H "Authorization: $HEAD" -H "Key: $BODY" https://public.test/page
        curl -sSm 60 -o /dev/null -d "key=$BODY" public.test"#;
    assert_eq!(purser.send("coder", script).ok(), "hello");
    let unwatched = &purser.run(&["tighten", "--json"]).json()[0];
    assert_eq!((&unwatched["used"][0]["secrets"], &unwatched["secrets"]), (&json!([]), &json!({})));

    purser.run(&["tighten", "--watch", "--yes"]).ok();
    assert_eq!(purser.send("coder", script).ok(), "hello");
    assert_says(&purser.run(&["ps"]).ok(), &["can read BODY, HEAD, IDLE"]);
    let shown = purser.run(&["tighten", "--yes"]).ok();
    assert_says(
        &shown,
        &["got BODY, HEAD", "BODY. It was sent in a body", "IDLE. It was not seen"],
    );
    let secrets = "secrets.HEAD = { env = 'HEAD', hosts = [\"public.test\"] } # Mine
secrets.BODY.env = 'BODY'\nsecrets.IDLE.env = 'IDLE'\nsecrets.IDLE.watch";
    assert_says(&purser.read("purser.toml"), &[secrets]);

    let script = format!("{script}; test $HEAD != head0123456789 -a $BODY = body0123456789");
    assert_eq!(purser.send("coder", &script).ok(), "hello");
    purser.logged("secret HEAD used: GET public.test");
    internet.cover("/etc/hosts", "10.0.0.2 public.test\n");
    assert_says(&purser.send("coder", "curl -sSm 60 public.test").ok(), &["not public"]);
}

#[test]
fn an_entry_that_uses_endless_hosts_fills_only_its_own_record_and_stays_as_it_is() {
    let internet = Internet::enter();
    let names: String = (0..600).map(|it| format!("11.0.0.2 n{it}.test\n")).collect();
    internet.cover("/etc/hosts", &names);
    let purser = Purser::start("[agents.coder]\n$AGENT\n[agents.quiet]\n$AGENT", &[]);
    purser.send("coder", "curl -s 'n[0-599].test' >/dev/null").ok();
    purser.send("quiet", "true").ok();
    let proposals = purser.run(&["tighten", "--json", "--yes"]).json();
    assert_eq!(proposals[0]["used"].as_array().unwrap().len(), 512);
    assert_eq!([&proposals[0]["network"], &proposals[1]["network"]], [&json!(null), &json!([])]);
    assert!(purser.read("purser.toml").ends_with("network = \"none\"\n"));
}

#[test]
fn a_remote_providers_hosts_and_refusals_reach_the_daemon() {
    let _internet = Internet::enter();
    let mut provider = Purser::provider("listen = '127.0.0.1:0'");
    let url = provider.provide();
    let (table, tool) = (provider.table(&url), portable_tool());
    let config =
        format!("{table}[tools.box]\n{tool}\nprovider = 'far'\n[agents.a]\ntools = ['box']");
    let purser = Purser::start(&config, &[("far", &token("one"))]);
    let dial = |host| {
        let code = format!("import socket; peer = socket.create_connection(('{host}', 7))");
        format!("python3 -Sc \"{code}; peer.send(b'x'); print(peer.recv(1))\" 2>&1; true")
    };
    assert_says(&purser.sh("a", "box", &dial("public.test")).ok(), &["b'x'"]);
    let run = purser.running("box").run;
    assert_says(&purser.run(&["tighten", "box", "-y"]).ok(), &[r#"["public:public.test:7"]"#]);
    crate::harness::wait_until("a new container", || purser.running("box").run != run);
    assert_says(&purser.sh("a", "box", &dial("six.test")).ok(), &["gaierror"]);
    assert_eq!(purser.logged("refused six.test; to allow it")["tool"], "box");
}
