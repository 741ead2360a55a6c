//! Tools that have a `url`, against the official Python SDK's server on loopback.

use std::process::Command;

use serde_json::json;

use crate::harness::{
    Client, Generation, Purser, Running, as_windows_saves, assert_says, fixture, wait_for,
    wait_until,
};

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/sdk_server.py");

const CERTIFY: &str = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test
    -addext subjectAltName=DNS:localhost,IP:127.0.0.1 -addext basicConstraints=CA:FALSE
    -keyout key.pem -out cert.pem";

/// Writes `cert.pem` and `key.pem` for loopback.
pub(crate) fn certify(purser: &Purser) {
    let mut openssl = Command::new("openssl");
    openssl.args(CERTIFY.split_whitespace()).current_dir(purser.path(""));
    Running::spawn(openssl).ok();
}

pub(crate) fn first_line(server: &mut Running) -> String {
    wait_for("the first line", || {
        assert!(server.is_running(), "{}", server.stderr());
        Some(server.stdout().split_once('\n')?.0.to_owned())
    })
}

/// The server, and a daemon with one tool and one agent for each name, path and extra keys.
fn start(tools: &[(&str, &str, &str)]) -> (Running, Purser) {
    let mut purser = Purser::empty();
    certify(&purser);
    let mut server = Command::new(fixture("venv").join("bin/python"));
    server.args([SCRIPT, "cert.pem", "key.pem"]).current_dir(purser.path(""));
    let mut server = Running::spawn(server);
    let port = first_line(&mut server);

    purser.write("ca.pem", &as_windows_saves(&purser.read("cert.pem")));
    let entries = tools.iter().map(|(name, path, keys)| {
        let key = if name.starts_with("wrong") { "wrong" } else { "right" };
        let ca_file = if *name == "untrusted" { "" } else { "ca_file = 'ca.pem'" };
        format!(
            "[tools.{name}]
            url = 'https://localhost:{port}{path}?private-query'
            headers.X-Team = 'blue'
            secrets.TOKEN = {{ header = 'Authorization', prefix = 'Bearer ' }}
            start_timeout = '2m'
            {ca_file}
            {keys}
            [agents.{name}]
            tools = ['{name}']
            bind.TOKEN = '{key}'\n"
        )
    });
    purser.configure(&entries.collect::<String>());
    purser.vault_set("right", "right-token");
    purser.vault_set("wrong", "wrong-token");
    purser.up();
    (server, purser)
}

#[test]
fn a_remote_server_of_each_generation_and_transport_gets_its_headers_and_answers() {
    let sse = "transport = 'sse'";
    let tools = [
        ("old", "/mcp", ""),
        ("new", "/new", ""),
        ("moved", "/moved", ""),
        ("sse", "/sse", sse),
        ("found", "/sse", ""),
    ];
    let (_server, purser) = start(&tools);
    for (name, ..) in tools {
        let about = purser.call(name, &format!("{name}_about"), json!({})).ok();
        assert!(
            about.starts_with(if name == "new" { "blue 2026" } else { "blue 2025" }),
            "{about}"
        );
        let text = json!({ "text": "é".repeat(50_000) });
        assert_eq!(purser.call(name, &format!("{name}_size"), text).ok(), "50000");
    }
    let access = purser.access("old");
    let mut client = Client::http(Generation::Stateless, &access.url, &access.token);
    assert_says(&client.call("old_about", json!({})), &["blue"]);

    purser.vault_set("right", "revoked-token");
    purser.call("old", "old_about", json!({})).fails(1, &["401"]);
}

#[test]
fn a_secret_goes_to_no_other_origin_and_into_no_error() {
    let sse = "transport = 'sse'\ntype = 'transient'";
    let http = "type = 'transient'";
    let tools = [
        (("away", "/away", http), "followed only within the origin"),
        (("sse-away", "/sse-away", sse), "another origin"),
        (("wrong", "/mcp", http), "401 Unauthorized; check the tool's `secrets`"),
        (("wrong-sse", "/sse", sse), "401 Unauthorized; check the tool's `secrets`"),
        (("untrusted", "/mcp", http), "certificate"),
    ];
    let (server, purser) = start(&tools.map(|(tool, _)| tool));
    let mut said = String::new();
    for ((name, ..), reason) in tools {
        said += &purser.call(name, &format!("{name}_about"), json!({})).fails(1, &[reason]);
    }
    said += &json!(purser.journal()).to_string();
    for private in ["right-token", "wrong-token", "private-query"] {
        assert!(!said.contains(private), "{said}");
    }
    let paths = server.stdout();
    assert!(paths.contains("/away") && !paths.contains("/elsewhere"), "{paths}");
}

#[test]
fn the_transport_is_found_and_a_session_is_resumed_reopened_and_ended() {
    let mut server = Command::new("python3");
    server.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs/remote_server.py"));
    let mut server = Running::spawn(server);
    let port = first_line(&mut server);
    let config = format!(
        "[tools]
        far = {{ url = 'http://localhost:{port}/sse', start_timeout = '2m' }}
        old = {{ url = 'http://localhost:{port}/mcp', start_timeout = '2m' }}
        [agents.a]
        tools = ['far', 'old']"
    );
    let purser = Purser::start(&config, &[]);
    let call = |tool: &str| purser.call("a", tool, json!({}));
    assert_eq!(call("far_hang_up").ok(), "s1 call 1");
    call("far_refuse").fails(1, &["400"]);
    assert_eq!(call("far_forget").ok(), "s1 call 2");
    assert_eq!(call("far_work").ok(), "s2 call 3");
    assert_eq!(call("old_work").ok(), "old call 4");
    assert!(purser.ps().tools.iter().all(|tool| tool.restarts == 0));

    drop(purser);
    wait_until("the session to be ended", || server.stdout().contains("ended s2"));
}

#[test]
fn a_ca_file_without_a_certificate_is_a_config_error() {
    let purser = Purser::new("[tools.far]\nurl = 'https://localhost/mcp'\nca_file = 'cert.pem'");
    purser.run(&["check"]).fails(2, &["cert.pem", "No such file", "name a PEM file"]);
    purser.write("cert.pem", "not one");
    purser.run(&["check"]).fails(2, &["cert.pem", "holds no certificate"]);
}
