//! Named volumes and providers, as the command line and the API show them.

use crate::harness::{Purser, assert_says, token};

const AGENT: &str = "[agents.a]\n$SHELL";

#[test]
fn a_workspace_is_deleted_only_once_its_agent_has_stopped_and_then_starts_empty() {
    let purser = Purser::start(AGENT, &[]);
    purser.send("a", "touch /workspace/old").ok();
    assert_says(&purser.run(&["volume", "ls"]).ok(), &["workspace@a", "embedded", "yes"]);
    purser.run(&["volume", "rm", "workspace@a"]).fails(1, &["in use", "stop the agent"]);
    purser.run(&["stop", "a"]).ok();
    purser.run(&["volume", "rm", "workspace@a"]).ok();
    assert!(!purser.run(&["volume", "ls"]).ok().contains("workspace"));
    assert_eq!(purser.send("a", "touch /workspace/new; ls /workspace").ok(), "new");
}

#[test]
fn a_provider_that_cannot_be_asked_fails_the_list_after_the_others_volumes() {
    let mut provider = Purser::provider("listen = '127.0.0.1:0'");
    let url = provider.provide();
    let purser = Purser::start(&(provider.table(&url) + AGENT), &[("far", &token("one"))]);
    purser.send("a", "true").ok();
    provider.write(".purser/provider.crt", "");
    let mut list = purser.run(&["volume", "ls"]);
    list.wait();
    assert_says(&list.stdout(), &["workspace@a"]);
    list.fails(1, &["far"]);
    purser.run(&["volume", "ls", "--provider", "embedded"]).ok();
}
