//! Each mistake gets one error, with its cause and its remedy.

use std::net::TcpListener;

use serde_json::json;

use crate::harness::{Purser, Registry, assert_says, wait_until};

/// A daemon with the tool `bad`, which the outside agent `editor` and the agent `coder` both have.
fn with_tool(keys: &str) -> Purser {
    let config = format!(
        "[tools.bad]
        {keys}
        [tools.good]
        $TOOL
        [agents.editor]
        tools = ['bad', 'good']
        [agents.coder]
        $AGENT
        tools = ['bad', 'good']"
    );
    Purser::start(&config, &[])
}

/// The call fails and so does the agent's run, while the outside agent's other tool works.
#[track_caller]
fn assert_refused(purser: &Purser, parts: &[&str]) {
    let parts = [parts, &["tool bad"]].concat();
    purser.call("editor", "bad_echo", json!({})).fails(1, &parts);
    purser.send("coder", "touch /shared/ran").fails(1, &parts);
    assert!(!purser.path("shared/ran").exists());
    wait_until("the run to be over", || purser.agent("coder").state == "stopped");
    assert_eq!(purser.call("editor", "good_echo", json!({ "text": "fine" })).ok(), "fine");
}

#[test]
fn a_bad_config_names_the_line_and_the_nearest_key_and_starts_nothing() {
    let purser = Purser::new("[tools.box]\nimage = 'host'\ncomand = ['true']");
    for command in ["up", "check"] {
        purser.run(&[command]).fails(2, &["purser.toml:4", "comand", "command"]);
    }
    assert!(!purser.path(".purser").exists());
}

#[test]
fn an_image_that_the_registry_lacks_or_a_registry_that_is_down_is_named() {
    let registry = Registry::start();
    let image = format!("{}/absent:1", registry.address);
    let purser = with_tool(&format!("image = '{image}'"));
    assert_refused(&purser, &[&image, "check the name and the tag"]);
    drop(registry);
    purser.run(&["restart", "editor/bad"]).fails(1, &["cannot reach", "check the registry"]);
}

#[test]
fn a_missing_image_file_is_named() {
    let purser = with_tool("image = 'oci-archive:./absent.tar'");
    assert_refused(&purser, &["absent.tar", "check the path"]);
}

#[test]
fn a_missing_command_is_named() {
    let purser = with_tool("$HOST\ncommand = ['no-such-program']");
    assert_refused(&purser, &["no-such-program", "check `command`"]);
}

#[test]
fn an_unbound_secret_is_named_with_the_line_that_binds_it() {
    let purser = with_tool("$TOOL\nsecrets.API.env = 'API'");
    assert_refused(&purser, &["secret API is not bound", "bind.API"]);
}

#[test]
fn an_empty_key_refuses_the_start_until_the_command_that_the_error_names_is_run() {
    let purser = Purser::start(
        "[tools.box]
        $TOOL
        secrets.API.env = 'API'
        [agents.coder]
        $AGENT
        secrets.OWN.env = 'OWN'
        tools = ['box']
        bind = { API = 'for/tool', OWN = 'for/agent' }",
        &[],
    );
    let send = || purser.send("coder", r#"echo $OWN; ask box_secret '{"name": "API"}'"#);
    send().fails(1, &["secret API", "purser vault set for/tool"]);
    purser.vault_set("for/tool", "tool's");
    send().fails(1, &["secret OWN", "purser vault set for/agent"]);
    purser.vault_set("for/agent", "agent's");
    assert_eq!(send().ok(), "agent's\ntool's");
}

#[test]
fn a_tool_that_exits_at_start_is_reported_with_its_status_and_last_output() {
    for program in ["program = 'stdio'", "program = 'http'\nport = 8080", "program = 'native'"] {
        let exits = "command = ['sh', '-c', 'echo no licence found >&2; exit 3']";
        let purser = with_tool(&format!("$HOST\n{program}\n{exits}"));
        assert_refused(&purser, &["status 3", "no licence found", "check"]);
    }
}

#[test]
fn a_tool_that_never_answers_is_reported_with_its_last_output() {
    let purser = with_tool(&silent("stdio"));
    assert_refused(&purser, &["start_timeout", "Enter a password"]);
}

#[test]
fn a_native_agent_that_never_answers_is_reported_with_its_last_output() {
    let purser = Purser::start(&format!("[agents.coder]\n{}", silent("native")), &[]);
    purser.send("coder", "hello").fails(1, &["coder", "start_timeout", "Enter a password"]);
}

fn silent(program: &str) -> String {
    format!(
        "$HOST
        program = '{program}'
        command = ['sh', '-c', 'echo Enter a password >&2; exec sleep 600']
        start_timeout = '3s'"
    )
}

#[test]
fn a_call_that_never_ends_times_out_and_is_cancelled() {
    let purser = with_tool("$TOOL\ntimeout = '2s'");
    wait_until("all to run", || purser.ps().tools.iter().all(|tool| tool.state == "running"));
    purser.call("editor", "bad_block", json!({})).fails(1, &["2s", "`timeout`"]);
    assert_eq!(purser.logged("cancelled")["origin"], "output");
}

#[test]
fn an_agent_that_fails_keeps_its_reply_and_takes_the_next_message() {
    let purser = Purser::start("[agents.coder]\n$AGENT", &[]);
    let mut send = purser.send("coder", "echo so far; echo out of credit >&2; exit 7");
    send.wait();
    assert_eq!(send.stdout(), "so far\n");
    send.fails(1, &["coder", "status 7", "out of credit"]);
    assert_eq!(purser.send("coder", "echo again").ok(), "again");
}

#[test]
fn a_second_daemon_on_one_state_folder_is_refused_and_harms_nothing() {
    let purser = with_tool("$TOOL");
    let before = purser.call("editor", "good_instance", json!({})).ok();
    purser.run(&["up"]).fails(1, &["another purser", "state_dir"]);
    assert_eq!(purser.call("editor", "good_instance", json!({})).ok(), before);
}

#[test]
fn a_port_that_is_taken_is_named() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap().to_string();
    let purser = Purser::empty();
    purser.write("purser.toml", &format!("listen = '{address}'"));
    assert_says(&purser.run(&["up"]).fails(1, &["`listen`"]), &[&address]);
}
