//! `purser vault`, which works the same whether or not a daemon is up, and what the vault keeps.

use serde_json::json;

use crate::harness::{Purser, Running, Signal, assert_says};

fn with_the_daemon_down_and_up(test: impl Fn(&Purser)) {
    test(&Purser::new(""));
    test(&Purser::start("", &[]));
}

/// What `vault get` prints, to the byte.
fn exactly(purser: &Purser, key: &str) -> String {
    let mut get = purser.run(&["vault", "get", key]);
    assert!(get.wait().success(), "{}", get.stderr());
    get.stdout()
}

#[test]
fn a_value_comes_from_standard_input_less_one_newline_or_from_a_file_exactly() {
    with_the_daemon_down_and_up(|purser| {
        purser.vault_set("piped", " two\nlines\n\n");
        assert_eq!(exactly(purser, "piped"), " two\nlines\n");
        purser.write("login.json", "{ }\r\n");
        purser.run(&["vault", "set", "file", "--file", "login.json"]).ok();
        assert_eq!(exactly(purser, "file"), "{ }\r\n");
    });
}

#[test]
fn a_value_that_is_empty_or_in_the_arguments_is_refused_and_the_old_one_stays() {
    with_the_daemon_down_and_up(|purser| {
        purser.vault_set("key", "old");
        let error = purser.run(&["vault", "set", "key", "hunter2"]).fails(2, &["standard input"]);
        assert!(!error.contains("hunter2"), "{error}");
        purser.run(&["vault", "set", "key"]).input("\n").fails(1, &["empty"]);
        assert_eq!(purser.vault_get("key"), "old");
    });
}

#[test]
fn add_gives_a_key_another_value_and_set_leaves_it_one() {
    with_the_daemon_down_and_up(|purser| {
        let slots = || purser.run(&["vault", "ls", "--json"]).json()[0]["slots"].clone();
        purser.vault_set("key", "first");
        purser.run(&["vault", "add", "key"]).input("second").ok();
        purser.run(&["vault", "get", "key"]).fails(1, &["--slot"]);
        let second = slots()[1]["slot"].to_string();
        assert_eq!(purser.run(&["vault", "get", "key", "--slot", &second]).ok(), "second");
        purser.vault_set("key", "only");
        assert_eq!((slots()[1].clone(), purser.vault_get("key")), (json!(null), "only".into()));
    });
}

#[test]
fn the_last_ten_versions_are_kept_and_restore_undoes_a_set_or_a_removal() {
    with_the_daemon_down_and_up(|purser| {
        (1..=12).for_each(|n| purser.vault_set("key", &format!("value-{n}")));
        let history = purser.run(&["vault", "history", "key", "--json"]).json();
        assert_eq!(history.as_array().unwrap().len(), 10);
        purser.run(&["vault", "restore", "key", &history[9]["version"].to_string()]).ok();
        assert_eq!(purser.vault_get("key"), "value-3");

        purser.run(&["vault", "rm", "key"]).ok();
        purser.run(&["vault", "get", "key"]).fails(1, &["purser vault set key"]);
        purser.run(&["vault", "restore", "key"]).ok();
        assert_eq!(purser.vault_get("key"), "value-3");
    });
}

#[test]
fn commands_at_the_same_time_lose_nothing() {
    with_the_daemon_down_and_up(|purser| {
        let keys: Vec<_> = (0..8).map(|n| format!("key-{n}")).collect();
        purser.write("value", "the-value");
        let set = |key: &String| purser.run(&["vault", "set", key, "--file", "value"]);
        let sets: Vec<_> = keys.iter().map(set).collect();
        sets.into_iter().map(Running::ok).for_each(drop);
        let keys: Vec<_> = keys.iter().map(String::as_str).collect();
        assert_says(&purser.run(&["vault", "ls"]).ok(), &keys);
    });
}

#[test]
fn a_set_that_was_acknowledged_survives_a_killed_daemon() {
    let mut purser = Purser::start("", &[]);
    purser.vault_set("key", "kept");
    purser.down(Signal::KILL);
    assert_eq!(purser.vault_get("key"), "kept");
}

const LOGIN: &str = r#"{"oauth":{"accessToken":"a1","refreshToken":"r1","scopes":["read"]}}"#;

#[test]
fn a_login_that_a_program_gives_up_is_kept_flagged_and_fed_again_until_it_rotates() {
    let stock = "$TOOL\nsecrets.LOGIN = { mode = 'rotating', file = '/login/token' }";
    let native =
        "$NATIVE_TOOL\nsecrets.LOGIN.mode = 'rotating'\narguments.secrets.LOGIN = 'rotating'";
    for (tool, name) in [(stock, "/login/token"), (native, "LOGIN")] {
        let config =
            format!("[tools.box]\n{tool}\n[agents.a]\ntools = ['box']\nbind.LOGIN = 'login'");
        let mut purser = Purser::start(&config, &[("login", LOGIN)]);
        let save = |purser: &Purser, value: &str| {
            purser.call("a", "box_rotate", json!({ "name": name, "value": value })).ok()
        };
        let is_given_up = |purser: &Purser| {
            purser.run(&["vault", "ls", "--json"]).json()[0]["slots"][0]["given_up"] == true
        };
        let blanked = LOGIN.replace("a1", "").replace("r1", "");
        for value in [&blanked, "{}"] {
            save(&purser, value);
            assert_eq!((purser.vault_get("login"), is_given_up(&purser)), (LOGIN.into(), true));
            assert_eq!(purser.call("a", "box_secret", json!({ "name": name })).ok(), LOGIN);
        }
        purser.logged("key `login` was given up by tool box");
        purser.down(Signal::TERM);
        assert_says(&purser.run(&["vault", "ls"]).ok(), &["given up"]);
        assert_eq!(purser.run(&["vault", "get", "login", "--version", "2"]).ok(), blanked);

        purser.up();
        let rotated = r#"{"oauth":{"accessToken":null,"refreshToken":"r2"}}"#;
        save(&purser, rotated);
        assert_eq!((purser.vault_get("login"), is_given_up(&purser)), (rotated.into(), false));
    }
}
