//! Applying a changed config to a daemon that is up.

use serde_json::json;

use crate::harness::{Purser, Signal, wait_until};

fn config(word: &str) -> String {
    format!(
        "[tools.changed]
        $TOOL
        env.WORD = '{word}'
        [tools.same]
        $TOOL
        [agents.editor]
        tools = ['changed', 'same']
        [agents.{word}]
        $AGENT"
    )
}

#[test]
fn reload_and_sighup_replace_what_changed_and_leave_the_rest_running() {
    let purser = Purser::start(&config("one"), &[]);
    let same = purser.running("same");
    purser.send("one", "true").ok();
    let removed = purser.agent("one").process();

    purser.reload(&config("two"));
    assert_eq!(purser.sh("editor", "changed", "echo $WORD").ok(), "two");
    assert!(!removed.is_alive());
    purser.send("one", "true").fails(2, &["no agent \"one\""]);
    purser.send("two", "true").ok();

    purser.configure(&config("three"));
    purser.daemon().process().signal(Signal::HUP);
    wait_until("the change", || purser.sh("editor", "changed", "echo $WORD").ok() == "three");
    assert_eq!(purser.running("same"), same);
}

#[test]
fn a_call_in_flight_finishes_in_the_container_that_a_reload_replaces() {
    let purser = Purser::start(&config("one"), &[]);
    purser.running("changed");
    let call = purser.call("editor", "changed_block", json!({ "until": "/shared/go" }));
    purser.logged("blocked");
    purser.reload(&config("two"));
    purser.write("shared/go", "");
    assert_eq!(call.ok(), "released");
    assert_eq!(purser.sh("editor", "changed", "echo $WORD").ok(), "two");
}

#[test]
fn a_call_finishes_even_in_a_container_that_is_replaced_before_it_has_listed_its_tools() {
    let unlisting = r#"$HOST
        start_timeout = '2m'
        command = ['sh', '-c', '''while read -r line; do
            case $line in *tools/list*) ;; *) printf '%s\n' "$line" ;; esac
        done | python3 -S /programs/stdio_server.py''']"#;
    let config = |word| config(word).replacen("$TOOL", unlisting, 1);
    let purser = Purser::start(&config("one"), &[]);
    let call = purser.call("editor", "changed_block", json!({ "until": "/shared/go" }));
    purser.logged("blocked");
    let before = purser.tools("changed");
    assert_eq!(before[0].state, "starting");
    purser.reload(&config("two"));
    assert_eq!(purser.tools("changed"), before);
    purser.write("shared/go", "");
    assert_eq!(call.ok(), "released");
}

#[test]
fn a_bad_or_empty_file_is_refused_and_the_old_config_stays_in_force() {
    let purser = Purser::start(&config("one"), &[]);
    let before = purser.running("changed");
    purser.configure(&(config("two") + "\ntols = []"));
    purser.run(&["reload"]).fails(2, &["tols", "tools"]);
    purser.write("purser.toml", "");
    purser.run(&["reload"]).fails(2, &["is empty"]);
    purser.write("purser.toml", "[tools");
    purser.daemon().process().signal(Signal::HUP);
    wait_until("three refusals", || purser.daemon().stderr().matches("not reloaded").count() == 3);

    purser.configure(&config("one"));
    assert_eq!(purser.running("changed"), before);
}
