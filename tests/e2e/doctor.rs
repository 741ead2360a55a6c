//! `purser doctor`.

use std::fs;
use std::net::TcpListener;

use crate::harness::{Purser, assert_says, cluster, wait_until};

/// What it prints, once it has failed.
#[track_caller]
pub(crate) fn complaints(purser: &Purser) -> String {
    let mut doctor = purser.run(&["doctor"]);
    doctor.wait();
    let report = doctor.stdout();
    doctor.fails(1, &["of the checks failed"]);
    report
}

#[test]
fn doctor_runs_a_container_without_a_config_and_leaves_nothing() {
    let purser = Purser::empty();
    let report = purser.run(&["doctor"]).ok();
    assert_says(&report, &["warn  config", "purser init", "ok    containers  a tool ran in one"]);
    assert_eq!(fs::read_dir(purser.path("")).unwrap().count(), 1);
}

#[test]
fn doctor_names_each_thing_that_would_stop_the_config_with_its_remedy() {
    let (purser, taken) = (Purser::empty(), TcpListener::bind("127.0.0.1:0").unwrap());
    let agent =
        "[agents.a]\nimage = 'oci-archive:gone.tar'\nsecrets.KEY.env = 'KEY'\nbind.KEY = 'my/key'";
    purser.write("purser.toml", &format!("listen = '{}'\n{agent}", taken.local_addr().unwrap()));
    fs::create_dir(purser.path("docker")).unwrap();
    purser.write("docker/config.json", r#"{"credsStore":"absent"}"#);
    assert_says(
        &complaints(&purser),
        &[
            "FAIL  config",
            "gone.tar",
            "warn  logins      Docker's config names docker-credential-absent",
            "`purser vault set my/key`",
            "set another `listen`",
        ],
    );
    assert!(!purser.path(".purser").exists());

    purser.write("purser.toml", "state_dir = './purser.toml/state'");
    assert_says(&complaints(&purser), &["FAIL  state", "set `state_dir`"]);
    purser.write("purser.toml", "lisen = 1");
    assert_says(&complaints(&purser), &["FAIL  config", "lisen", "ok    containers"]);
}

#[test]
fn doctor_reports_a_running_daemons_broken_tool_and_disturbs_no_other() {
    let config = |tools| {
        format!(
            "[tools.good]\n$TOOL\nsecrets.KEY.env = 'KEY'\n[tools.bad]\n$HOST\ncommand = ['false']
            [agents.editor]\ntools = {tools}\nbind.KEY = 'key'
            [supervisor]\nservice_idle = '1ms'"
        )
    };
    let purser = Purser::start(&config("['good', 'bad']"), &[("key", "value")]);
    let good = purser.running("good");
    purser.logged("did not start");
    assert_says(&complaints(&purser), &["FAIL  tools       bad: ", "`purser logs bad`"]);

    purser.reload(&config("['good']"));
    wait_until("the broken tool to retire", || purser.tools("bad").is_empty());
    let report = purser.run(&["doctor", "--json"]).json();
    let has = |check| {
        report.as_array().unwrap().iter().any(|it| it["check"] == check && it["verdict"] == "ok")
    };
    let runtime = if cluster::is_in_use() { "pods" } else { "containers" };
    assert!(["config", runtime, "secrets", "daemon"].into_iter().all(has), "{report}");
    assert_eq!(purser.running("good"), good);
}
