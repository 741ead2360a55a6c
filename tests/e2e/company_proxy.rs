//! A host behind Squid, whose own resolver knows few names.

use serde_json::json;

use crate::harness::{
    Internet, Purser, REGISTRY_TOKEN, Running, Signal, Squid, Website, assert_says, wait_for,
    wait_until,
};
use crate::network::get;

const REMOTE_SERVER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs/remote_server.py");

fn start(config: &str, variables: &[(&str, &str)]) -> Purser {
    let mut purser = Purser::new(config);
    purser.up_with(variables);
    purser
}

#[test]
fn containers_go_out_through_the_hosts_proxy_and_never_see_its_password() {
    let internet = Internet::enter();
    let (squid, website) = (Squid::start(&internet), Website::start(&internet));
    let authority = website.authority("company");
    let purser = start(
        "[agents.coder]\n$AGENT\nnetwork = ['public', 'private.test']",
        &[
            ("https_proxy", Squid::URL),
            ("NO_PROXY", "*.listed.test"),
            ("SSL_CERT_FILE", authority.to_str().unwrap()),
        ],
    );
    let direct = get(&purser, "www.listed.test:81 private.test:81");
    assert_eq!(direct, "11.0.0.2 10.0.0.2");
    let proxied = "https://far.test/page https://public.test/page far.test '[2003::2]:81'";
    assert_eq!(get(&purser, proxied), "hello hello 11.0.0.2 2003::2");
    for request in
        ["CONNECT far.test:443", "CONNECT public.test:443", "GET http://far.test/", "[2003::2]:81"]
    {
        wait_until(request, || squid.log().contains(request));
    }
    assert!(!squid.log().contains("listed") && !squid.log().contains("private"));

    // The server of port 19 speaks first, and Squid makes no tunnel to port 7.
    let script = "bash -c 'head -c 5 </dev/tcp/far.test/19 | wc -c
        exec 3<>/dev/tcp/public.test/7; echo direct >&3; head -n 1 <&3'";
    assert_eq!(purser.send("coder", script).ok(), "5\ndirect");

    let script =
        "env; curl -si nowhere.test; curl -si -X TRACE -H 'Max-Forwards: 0' far.test; true";
    let seen = purser.send("coder", script).ok();
    assert_says(&seen, &["squid/"]);
    assert!(!seen.contains("p%40ss") && !seen.contains("bWU6cEBzcw"), "{seen}");
}

#[test]
fn the_network_rules_hold_behind_a_proxy() {
    let internet = Internet::enter();
    let squid = Squid::start(&internet);
    let config = |network| format!("[agents.coder]\n$AGENT\nnetwork = {network}");
    let mut purser = start(&config("['far.test:80']"), &[("HTTPS_PROXY", Squid::URL)]);
    assert_eq!(get(&purser, "far.test:81 other.test 11.0.0.2 10.0.0.2:3128"), "- - - -");
    purser.logged(r#"network = ["far.test:80", "far.test:81"]"#);
    let script = "curl -s -H 'Host: other.test' --request-target http://other.test/last far.test";
    assert_eq!(purser.send("coder", script).ok(), "11.0.0.2");

    purser.reload(&config("'public'"));
    purser.run(&["stop", "coder"]).ok();
    assert_eq!(
        get(&purser, "wiki.corp private.test own.test 10.0.0.2 far.test/end"),
        "- - - - 11.0.0.2"
    );
    wait_until("Squid to log the last request", || squid.log().contains("http://far.test/end"));
    let log = squid.log();
    assert!(
        log.contains("far.test/last") && log.lines().all(|it| it.contains("far.test")),
        "{log}"
    );

    purser.down(Signal::TERM);
    purser.up_with(&[("HTTPS_PROXY", "http://me:hunter2@10.0.0.2:3128")]);
    assert_eq!(get(&purser, "far.test:81"), "-");
    purser.logged("cannot connect to far.test:81: the proxy http://10.0.0.2:3128/ answered 407");
    assert!(!purser.run(&["logs"]).ok().contains("hunter2"));
}

#[test]
fn the_broker_reaches_its_host_through_the_proxy() {
    let internet = Internet::enter();
    let (_squid, website) = (Squid::start(&internet), Website::start(&internet));
    let mut purser = Purser::new(
        "[agents.coder]\n$AGENT\nsecrets.KEY = { env = 'KEY', hosts = ['far.test'] }\nbind.KEY = 'key'",
    );
    purser.vault_set("key", REGISTRY_TOKEN);
    let authority = website.authority("company");
    purser.up_with(&[("HTTPS_PROXY", Squid::URL), ("SSL_CERT_FILE", authority.to_str().unwrap())]);
    let script =
        r#"echo $KEY; curl -fsS -H "Authorization: Bearer $KEY" https://far.test/npm/notes"#;
    let seen = purser.send("coder", script).ok();
    assert!(seen.contains("dist-tags") && !seen.contains(REGISTRY_TOKEN), "{seen}");
}

#[test]
fn a_url_tool_reaches_a_server_that_only_the_proxy_can_find() {
    let internet = Internet::enter();
    let _squid = Squid::start(&internet);
    let server = Running::spawn(internet.command(&["/usr/bin/python3", "-S", REMOTE_SERVER]));
    let port = wait_for("the server", || Some(server.stdout().split_once('\n')?.0.to_owned()));
    let config = format!(
        "[tools.far]\nurl = 'http://mcp.test:{port}/sse'\nstart_timeout = '2m'
        [agents.editor]\ntools = ['far']"
    );
    let purser = start(&config, &[("HTTPS_PROXY", Squid::URL)]);
    assert_says(&purser.call("editor", "far_any", json!({})).ok(), &["call 1"]);
}

#[test]
fn no_proxy_takes_an_install_script_beyond_its_entrys_network() {
    let internet = Internet::enter();
    let _squid = Squid::start(&internet);
    let mut purser = Purser::new("[tools.notes]\npackage = 'npm:notes'\nnetwork = 'none'");
    purser.write("later-version", "9.0.0");
    let _registry = purser.package_registry();
    let settings = format!("proxy={}\nnoproxy=127.0.0.1\n", Squid::URL);
    purser.write(".npmrc", &(purser.read(".npmrc") + &settings));
    purser.up_with(&[("http_proxy", Squid::URL)]);
    purser.run(&["image", "pull"]).fails(1, &["was refused public.test", "it was fetched"]);
}

#[test]
fn packages_install_through_a_proxy_from_a_registry_under_the_companys_authority() {
    let internet = Internet::enter();
    let (squid, website) = (Squid::start(&internet), Website::start(&internet));
    let mut purser = Purser::new(
        "[tools.node]\npackage = 'npm:notes'\nstart_timeout = '2m'
        [tools.python]\npackage = 'pypi:notes'\nstart_timeout = '2m'
        [agents.editor]\ntools = ['node', 'python']",
    );
    let npm =
        format!("registry=https://far.test/npm/\n//far.test/npm/:_authToken={REGISTRY_TOKEN}\n");
    purser.write(".npmrc", &npm);
    let index = format!("index-url = https://me:{REGISTRY_TOKEN}@far.test/pypi");
    let pip = format!("[global]\n{index}\nextra-{index}\n[install]\n{index}\nextra-{index}\n");
    purser.write(".config/pip/pip.conf", &pip);
    // Only Node reads this variable, but pip must trust the authority too.
    let authority = website.authority("company");
    purser.up_with(&[
        ("HTTPS_PROXY", Squid::URL),
        ("NODE_EXTRA_CA_CERTS", authority.to_str().unwrap()),
    ]);
    purser.running("node");
    purser.running("python");
    assert_says(&squid.log(), &["CONNECT far.test:443"]);
}
