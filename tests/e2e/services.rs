//! When a tool's container starts, who shares it, and when it goes.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use serde_json::json;

use crate::harness::{Client, Generation, Purser, Signal, wait_until};

const ONE_SERVICE: &str = "
    [tools.box]
    $TOOL
    [agents.editor]
    tools = ['box']";

#[test]
fn after_sigkill_of_a_service_the_same_clients_next_call_succeeds() {
    for kills_the_container in [true, false] {
        let purser = Purser::start(ONE_SERVICE, &[]);
        let access = purser.access("editor");
        let mut client = Client::http(Generation::Handshake, &access.url, &access.token);
        let before = client.call("box_instance", json!({}));
        let container = purser.running("box").process();
        if kills_the_container { container } else { container.descendants()[0] }.kill();

        assert_ne!(client.call("box_instance", json!({})), before);
        assert_eq!(purser.running("box").restarts, 1);
    }
}

#[test]
fn a_call_that_may_have_run_fails_and_is_never_replayed() {
    let purser = Purser::start(ONE_SERVICE, &[]);
    let call = purser.sh("editor", "box", "echo ran >>/shared/ledger; touch /shared/in; sleep 600");
    purser.wait_for_file("shared/in");
    purser.running("box").process().kill();
    call.fails(1, &["box", "may have run"]);
    assert_eq!(purser.sh("editor", "box", "cat /shared/ledger").ok(), "ran");
}

#[test]
fn a_service_that_keeps_failing_backs_off_and_returns_when_it_can() {
    let purser = Purser::start(
        "[tools.box]
        $HOST
        command = ['sh', '-c', 'test -e /shared/mended && exec purser example tool']
        [agents.editor]
        tools = ['box']",
        &[],
    );
    wait_until("a back-off", || purser.tools("box")[0].state == "backoff");
    purser.write("shared/mended", "");
    assert!(purser.running("box").restarts >= 2);
    assert_eq!(purser.call("editor", "box_add", json!({ "a": 1, "b": 2 })).ok(), "3");
}

#[test]
fn after_a_daemon_restart_attached_services_run_before_any_agent_does() {
    let mut purser = Purser::start(
        "[tools.box]
        $TOOL
        [agents.coder]
        $AGENT
        tools = ['box']",
        &[],
    );
    for signal in [Signal::TERM, Signal::KILL] {
        let before = purser.send("coder", "ask box_instance").ok();
        purser.down(signal);
        purser.up();
        assert_eq!(purser.running("box").attached, ["coder"]);
        assert_eq!(purser.agent("coder").state, "stopped");
        assert_ne!(purser.send("coder", "ask box_instance").ok(), before);
    }
}

fn with_idle(idle: &str, tools: &str) -> String {
    format!(
        "[supervisor]
        service_idle = '{idle}'
        [tools.box]
        $TOOL
        [tools.clock]
        $TOOL
        [agents.editor]
        tools = {tools}"
    )
}

#[test]
fn a_detached_service_retires_after_its_idle_time_and_not_before() {
    let purser = Purser::start(&with_idle("2s", "['box']"), &[]);
    let container = purser.running("box").process();
    let before_the_detach = Instant::now();
    purser.reload(&with_idle("2s", "[]"));
    purser.call("editor", "box_echo", json!({})).fails(1, &["no tool \"box\""]);

    wait_until("the container to end", || !container.is_alive());
    assert!(before_the_detach.elapsed() >= Duration::from_secs(2));
    wait_until("its row to go", || purser.tools("box").is_empty());
}

#[test]
fn attaching_again_cancels_a_retirement() {
    let purser = Purser::start(&with_idle("1h", "['box', 'clock']"), &[]);
    let (before, _) = (purser.running("box"), purser.running("clock"));
    purser.reload(&with_idle("1h", "['clock']"));
    let detached = purser.running("box");
    assert!(detached.attached.is_empty() && detached.run == before.run);

    // `clock` is detached later than `box` was, so when it retires the time of both has passed.
    purser.reload(&with_idle("1h", "['box']"));
    purser.reload(&with_idle("1s", "['box']"));
    wait_until("the other service to retire", || purser.tools("clock").is_empty());
    assert_eq!(purser.running("box"), before);
}

#[test]
fn agents_get_one_container_if_global_one_per_template_if_template_and_one_each_if_instance() {
    let purser = Purser::start(
        "[tools.global]
        $TOOL
        scope = 'global'
        [tools.template]
        $TOOL
        scope = 'template'
        [tools.instance]
        $TOOL
        [templates.twin]
        tools = ['global', 'template', 'instance']
        [agents.a]
        template = 'twin'
        [agents.b]
        template = 'twin'
        [agents.c]
        tools = ['global', 'template', 'instance']",
        &[],
    );
    for (scope, groups) in
        [("global", &["abc"][..]), ("template", &["ab", "c"]), ("instance", &["a", "b", "c"])]
    {
        let reached = |agent: char| {
            purser.call(&agent.to_string(), &format!("{scope}_instance"), json!({})).ok()
        };
        let by_group: Vec<HashSet<_>> =
            groups.iter().map(|group| group.chars().map(reached).collect()).collect();
        assert!(by_group.iter().all(|processes| processes.len() == 1), "{scope}");
        assert_eq!(by_group.iter().flatten().collect::<HashSet<_>>().len(), groups.len());

        let rows = purser.tools(scope);
        let mut attached: Vec<_> = rows.iter().map(|row| row.attached.concat()).collect();
        attached.sort();
        assert_eq!(attached, groups);
        assert!(rows.iter().all(|row| row.scope.as_deref() == Some(scope)));
    }
}

#[test]
fn a_transient_tool_is_deployed_for_one_run_and_stopped_with_it_and_a_service_is_kept() {
    let purser = Purser::start(
        "[tools.brief]
        $TOOL
        type = 'transient'
        [tools.kept]
        $TOOL
        [agents.coder]
        $AGENT
        tools = ['brief', 'kept']",
        &[],
    );
    let service = purser.running("kept");
    assert!(purser.tools("brief").is_empty());

    let mut seen = HashSet::new();
    for is_killed in [false, true] {
        let instance = purser.send("coder", "ask brief_instance").ok();
        assert_eq!(purser.send("coder", "ask brief_instance").ok(), instance);
        assert!(seen.insert(instance));
        let transient = purser.running("brief");
        assert_eq!((&*transient.kind, &*service.kind), ("transient", "service"));
        let container = transient.process();
        if is_killed {
            purser.agent("coder").process().kill();
            wait_until("the run to end", || purser.agent("coder").state == "stopped");
        } else {
            purser.run(&["stop", "coder"]).ok();
        }
        assert!(!container.is_alive() && purser.tools("brief").is_empty());
        assert_eq!(purser.running("kept"), service);
    }
}

#[test]
fn an_unused_agent_stops_after_its_idle_time_and_keeps_its_workspace() {
    let purser = Purser::start(
        "[supervisor]
        agent_idle = '200ms'
        [agents.coder]
        $AGENT",
        &[],
    );
    assert_eq!(purser.send("coder", "echo kept >note; touch /tmp/lost; pwd").ok(), "/workspace");
    wait_until("the run to stop", || purser.agent("coder").state == "stopped");
    assert_eq!(purser.send("coder", "cat note; ls /tmp").ok(), "kept");
}

#[test]
fn idle_time_counts_from_the_end_of_a_message_whose_sender_has_left() {
    let purser = Purser::start(
        "[supervisor]
        agent_idle = '2s'
        [agents.coder]
        $AGENT",
        &[],
    );
    let sender = purser.send("coder", "touch /shared/begun; sleep 1.5; touch /shared/ended");
    purser.wait_for_file("shared/begun");
    sender.process().kill();
    let stopped = purser.logged("unused for its idle time");
    let stopped = humantime::parse_rfc3339(stopped["time"].as_str().unwrap()).unwrap();
    let ended = purser.path("shared/ended").metadata().unwrap().modified().unwrap();
    let idle = stopped.duration_since(ended).unwrap();
    assert!(idle >= Duration::from_secs(2), "it was stopped after {idle:?}");
}

#[test]
fn a_shared_service_never_mixes_credentials() {
    let purser = Purser::start(
        "[tools.box]
        $TOOL
        scope = 'global'
        secrets.API = { env = 'API' }
        [agents.ann]
        tools = ['box']
        bind = { API = 'ann' }
        [agents.bob]
        tools = ['box']
        bind = { API = 'bob' }",
        &[("ann", "value-of-ann"), ("bob", "value-of-bob")],
    );
    assert_eq!(purser.sh("ann", "box", "echo $API").ok(), "value-of-ann");
    purser.sh("bob", "box", "echo $API").fails(1, &["ann and bob", "scope = \"instance\""]);
}

#[test]
fn dependencies_deploy_in_parallel_and_all_before_the_first_message() {
    // Neither comes up until the other has begun to.
    let meeting = |own: &str, other: &str| {
        let meet =
            format!("touch /shared/{own}; until [ -e /shared/{other} ]; do sleep 0.02; done");
        format!(
            "[tools.{own}]
            $HOST
            type = 'transient'
            start_timeout = '2m'
            command = ['sh', '-c', '{meet}; exec purser example tool']\n"
        )
    };
    let agent = "[agents.coder]\n$AGENT\ntools = ['left', 'right']";
    let purser =
        Purser::start(&(meeting("left", "right") + &meeting("right", "left") + agent), &[]);
    assert_eq!(purser.send("coder", "ls /shared").ok(), "left\nright");
    assert!(purser.ps().tools.iter().all(|tool| tool.state == "running" && tool.restarts == 0));
}
