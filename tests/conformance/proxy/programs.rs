//! How programs are started, and how they end.

use std::path::Path;

use purser_wire::payload::Kind;
use purser_wire::payload::boot::Boot;
use purser_wire::payload::mcp::McpError;
use serde_json::{Value, json};

use crate::container::*;

fn refusal(arguments: Value) -> Value {
    let mut tool = Container::start(Kind::Tool, boot());
    let Error(error) = tool.begin(arguments) else { panic!("it began") };
    tool.expect([Finish]);
    assert_eq!((&error["kind"], tool.states()), (&json!("program"), String::new()));
    error
}

fn native(command: Value, members: Value) -> Value {
    entry(json!({ "native": { "arguments": { "a": 1 } } }), command, members)
}

#[test]
fn a_stock_tools_process_starts_at_the_first_exchange_and_serves_the_next() {
    let mut tool = Container::stdio(boot(), json!({}));
    tool.expect_nothing();
    assert_eq!(tool.states(), "");
    assert_eq!(tool.activity("instance", json!({})), tool.activity("instance", json!({})));
}

#[test]
fn a_stock_http_tool_is_served_on_any_port() {
    for port in [3000, 80] {
        let program = json!({ "http": { "port": port, "path": "/mcp" } });
        let members = json!({ "env": { "PORT": port.to_string() } });
        let arguments = entry(program, python("http_server"), members);
        let mut tool = Container::start(Kind::Tool, boot()).begun(arguments);
        assert_eq!(tool.activity("echo", json!({ "text": "hi" })).0, "hi");
    }
}

#[test]
fn an_entrys_environment_is_laid_over_the_images_and_its_workdir_is_made() {
    let mut boot = boot_as(1000);
    boot.env.extend(["A=image".into(), "B=a=b".into()]);
    let members = json!({ "env": { "A": "entry" }, "workdir": ["new", "folder"] });
    let seen = Container::stdio(boot, members).sh("touch mine && echo $A $B $PWD $PURSER_BOOT");
    assert_eq!(seen, "entry a=b /new/folder\n");
}

#[test]
fn a_native_entry_gets_exactly_its_arguments_on_its_port() {
    let arguments = native(python("native_tool"), json!({ "env": { "PORT": "9000" } }));
    let mut tool = Container::start(Kind::Tool, boot()).begun(arguments);
    tool.await_output(r#"{"arguments": {"a": 1}, "template": "t1"}"#);
}

#[test]
fn a_command_that_cannot_be_run_refuses_the_begin_and_says_why() {
    for (command, why) in [
        (json!(["no-such"]), "\"no-such\" is not in the container"),
        (json!(["/etc/passwd"]), "is not an executable file"),
        (Value::Null, "the image has no command"),
    ] {
        let error = refusal(entry("stdio".into(), command, json!({})));
        assert!(error["error"].as_str().unwrap().contains(why), "{error}");
    }
}

#[test]
fn a_secrets_file_that_a_volume_would_keep_refuses_the_begin() {
    let secrets = json!({ "KEY": { "mode": "fixed", "file": ["programs", "key"] } });
    let arguments = entry("stdio".into(), json!(["cat"]), json!({ "secrets": secrets }));
    let mut tool = Container::start(Kind::Tool, boot());
    let Error(error) = tool.begin(arguments) else { panic!("it began") };
    assert!(error.to_string().contains("leads into a volume"), "{error}");
}

#[test]
fn an_entry_that_is_malformed_or_for_the_other_kind_refuses_the_begin() {
    assert!(refusal(json!({ "purser": 1 })).to_string().contains("reserved"));
    let command = entry("command".into(), json!(["cat"]), json!({}));
    assert!(refusal(command).to_string().contains("no tool can be"));
}

#[test]
fn a_native_program_that_exits_before_it_registers_is_refused_with_its_last_output() {
    let error = refusal(native(json!(["sh", "-c", "echo one; printf two >&2; exit 7"]), json!({})));
    assert!(error.to_string().contains("exited with status 7"), "{error}");
    assert_eq!(error["output"], json!(["one", "two"]));
}

#[test]
fn a_native_program_that_never_answers_is_refused_after_the_start_timeout() {
    let command = json!(["sh", "-c", "echo waiting; sleep 999"]);
    let error = refusal(native(command, json!({ "start_timeout_ms": 1500 })));
    assert!(error.to_string().contains("did not answer /register"), "{error}");
    assert_eq!(error["output"], json!(["waiting"]));
}

#[test]
fn a_stock_tool_that_exits_at_start_fails_the_call_with_its_status_and_last_output() {
    let command = json!(["sh", "-c", "echo usage: >&2; exit 2"]);
    let arguments = entry("stdio".into(), command, json!({}));
    let mut tool = Container::start(Kind::Tool, boot()).begun(arguments);
    let call = tool.call("echo", json!({}));
    tool.expect([Active]);
    let error = tool.answer(call).1;
    assert!(error.to_string().contains("exited with status 2"), "{error}");
    assert_eq!(error["code"], McpError::UNDELIVERED);
    assert_eq!(error["data"]["output"], json!(["usage:"]));
    tool.expect([Inactive(json!({})), Finish]);
    assert_eq!(tool.status(), 2);
}

#[test]
fn a_killed_program_fails_its_call_though_a_child_holds_its_pipes() {
    let command = json!(["sh", "-c", "sleep 999 & exec python3 -BS /programs/stdio_server.py"]);
    let arguments = entry("stdio".into(), command, json!({}));
    let mut tool = Container::start(Kind::Tool, boot()).begun(arguments);
    let call = tool.call("sh", json!({ "command": "kill -9 $PPID" }));
    tool.expect([Active]);
    assert_eq!(tool.answer(call).1["code"], McpError::INTERNAL);
    tool.expect([Inactive(json!({})), Finish]);
    assert_eq!(tool.status(), 137);
}

#[test]
fn a_program_that_closes_its_pipes_and_lives_on_ends_the_container() {
    let arguments = entry("stdio".into(), json!(["sh", "-c", "exec sleep 999 >&-"]), json!({}));
    let mut tool = Container::start(Kind::Tool, boot()).begun(arguments);
    let call = tool.call("echo", json!({}));
    tool.expect([Active]);
    assert_eq!(tool.answer(call).0, 1);
    tool.expect([Inactive(json!({})), Finish]);
    assert_eq!(tool.status(), 137);
}

#[test]
fn when_the_link_closes_no_process_is_left() {
    let mut tool = Container::stdio(boot(), json!({}));
    tool.sh("trap '' TERM HUP; setsid sleep 999 >/dev/null &");
    let processes = tool.processes();
    assert_eq!(processes.len(), 3);
    tool.close();
    assert_eq!(tool.status(), 0);
    assert!(processes.iter().all(|pid| !Path::new(&format!("/proc/{pid}")).exists()));
}

#[test]
fn the_proxy_exits_when_the_link_closes_during_a_begin() {
    let cmd = vec!["sleep".into(), "999".into()];
    let mut tool = Container::start(Kind::Tool, Boot { cmd, ..boot() });
    tool.request_begin(SCOPE, json!({}));
    let early = tool.call("echo", json!({}));
    tool.expect([Done(early)]);
    tool.close();
    assert_eq!(tool.status(), 0);
}

#[test]
fn orphans_are_reaped() {
    let command = "pid=$(sh -c 'true & echo $!'); while [ -e /proc/$pid ]; do :; done; echo gone";
    assert_eq!(Container::stdio(boot(), json!({})).sh(command), "gone\n");
}

#[test]
fn a_large_call_passes_whole() {
    let text = "x".repeat(8 << 20);
    let echoed = Container::stdio(boot(), json!({})).activity("echo", json!({ "text": text })).0;
    assert!(echoed == text);
}
