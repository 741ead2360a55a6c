//! `purser.lock`, against registries that gain newer versions.

use std::fs;

use serde_json::{Value, json};

use crate::harness::{Purser, REGISTRY_TOKEN, Running, Signal, assert_says, wait_until};

/// Prints the version of `part`, in either kind of package.
const PART: &str = "cd /opt/package; { cat node_modules/part/package.json; ls -d lib/*/*/part-*; } \
    2>/dev/null | grep -o '1\\.[0-9]\\.0'";

/// A machine with a registry of its own, which has these later versions.
fn machine(package: &str, published: &str) -> (Purser, Running) {
    let purser = Purser::new(&format!(
        "[tools.notes]\npackage = '{package}'\nnetwork = 'none'\nstart_timeout = '2m'
        volumes = ['.:/folder']\n[agents.editor]\ntools = ['notes']"
    ));
    purser.write("later-version", published);
    let registry = purser.package_registry();
    (purser, registry)
}

fn part(purser: &Purser) -> String {
    purser.running("notes");
    purser.sh("editor", "notes", PART).ok().trim().to_owned()
}

fn the_lock_decides_what_another_machine_runs(package: &str, mismatch: &str) {
    let (mut first, _registry) = machine(package, "7.0.0");
    first.up();
    assert_eq!(part(&first), "1.0.0");
    let lock = first.read("purser.lock");
    assert!(!lock.contains(REGISTRY_TOKEN) && !lock.contains("127.0.0.1"), "{lock}");
    let write = "for file in /folder/purser.lock /folder/purser.lock.new; do
        touch $file 2>/dev/null || echo kept; done";
    assert_eq!(first.sh("editor", "notes", write).ok().trim(), "kept\nkept");

    let (mut second, _mirror) = machine(package, "7.0.0 part=1.1.0 swapped");
    second.write("purser.lock", &lock);
    second.up();
    assert_says(&second.logged("cannot install").to_string(), &[mismatch, "purser upgrade"]);
    second.write("later-version", "7.0.0 part=1.1.0");
    second.run(&["restart", "notes"]).ok();
    assert_eq!((part(&second), second.read("purser.lock")), ("1.0.0".into(), lock));

    assert_says(&second.run(&["upgrade"]).ok(), &["7.0.0 has the newest dependencies now"]);
    assert_eq!(part(&second), "1.1.0");
    assert_ne!(second.read("purser.lock"), first.read("purser.lock"));
}

#[test]
fn another_machine_installs_an_npm_packages_locked_tree_until_an_upgrade() {
    the_lock_decides_what_another_machine_runs("npm:notes", "EINTEGRITY");
}

#[test]
fn another_machine_installs_a_python_packages_locked_tree_until_an_upgrade() {
    the_lock_decides_what_another_machine_runs("pypi:notes", "Expected sha256");
}

#[test]
fn the_lock_moves_with_an_upgrade_that_works_and_the_install_follows_the_lock() {
    let (mut purser, _registry) = machine("npm:notes", "7.0.0");
    purser.up();
    let (run, lock) = (purser.running("notes").run, purser.read("purser.lock"));
    assert_says(&purser.run(&["upgrade"]).ok(), &["up to date"]);
    assert_eq!(purser.running("notes").run, run);

    purser.write("later-version", "7.0.0 3.0.0 part=1.1.0");
    purser.run(&["upgrade"]).fails(1, &["broken release"]);
    assert_eq!((part(&purser), purser.read("purser.lock")), ("1.0.0".into(), lock.clone()));

    purser.write("later-version", "7.0.0 part=1.1.0");
    assert_says(&purser.run(&["upgrade"]).ok(), &["Changed tool", "Of 7.0.0 and 1.1.0"]);
    assert_eq!(part(&purser), "1.1.0");
    purser.write("purser.lock", "<<<<<<< HEAD");
    purser.run(&["restart", "notes"]).ok();
    purser.run(&["image", "pull"]).fails(1, &["purser.lock", "repair it"]);
    let mut check = purser.run(&["check"]);
    assert_eq!(check.wait().code(), Some(2));
    assert_says(&check.stderr(), &["purser.lock", "repair it"]);
    purser.write("purser.lock", &lock);
    purser.run(&["restart", "notes"]).ok();
    assert_eq!(part(&purser), "1.0.0");

    purser.run(&["remove", "notes"]).ok();
    assert_eq!(purser.read("purser.lock"), lock);
    purser.write("purser.lock", "<<<<<<< HEAD");
    wait_until("its container to end", || purser.tools("notes").is_empty());
    purser.run(&["image", "prune"]).fails(1, &["freed", "purser.lock", "repair it"]);
    assert!(!purser.run(&["image", "ls"]).ok().contains("notes"));
    purser.write("purser.lock", &lock);
    purser.run(&["image", "prune"]).ok();
    assert!(!purser.read("purser.lock").contains("notes"));
}

#[test]
fn a_failed_upgrade_restores_the_lock_even_if_another_upgrade_ran_meanwhile() {
    let (mut purser, _registry) = machine("npm:notes", "7.0.0");
    fs::create_dir(purser.path("signals")).unwrap();
    let fail_when_told = "grep -q 3.0.0 /opt/package/node_modules/notes/package.json || exec notes; \
        touch /folder/signals/starting; until [ -e /folder/signals/fail ]; do sleep 0.02; done; exit 1";
    let command = format!("command = ['sh', '-c', '{fail_when_told}']\nnetwork =");
    purser.write("purser.toml", &purser.read("purser.toml").replace("network =", &command));
    purser.up();
    purser.running("notes");
    let lock = purser.read("purser.lock");

    purser.write("later-version", "7.0.0 3.0.0");
    let first = purser.run(&["upgrade"]);
    wait_until("the new version to start", || purser.path("signals/starting").exists());
    purser.run(&["upgrade"]).ok();
    purser.write("signals/fail", "");
    first.fails(1, &["notes stays at 7.0.0"]);
    assert_eq!(purser.read("purser.lock"), lock);
}

#[test]
fn a_tool_that_runs_an_earlier_version_than_the_lock_is_outdated_until_an_upgrade() {
    let (mut other, _mirror) = machine("npm:notes", "8.0.0");
    other.up();
    other.running("notes");
    let (mut purser, _registry) = machine("npm:notes", "7.0.0");
    let twin = "[tools.twin]\npackage = 'npm:notes'\nnetwork = 'none'\nstart_timeout = '2m'
        [agents.second]\ntools = ['twin']";
    purser.write("purser.toml", &format!("{}\n{twin}", purser.read("purser.toml")));
    purser.up();
    purser.running("twin");
    purser.running("notes");

    purser.write("later-version", "8.0.0");
    purser.write("purser.lock", &other.read("purser.lock"));
    let row = &purser.run(&["outdated", "--json"]).json()[0];
    assert_eq!([&row["installed"], &row["newest"]], ["7.0.0", "8.0.0"]);
    purser.run(&["restart", "twin"]).ok();
    assert_says(&purser.run(&["upgrade", "notes"]).ok(), &["restarted on 8.0.0"]);
    let manifest = purser.sh("editor", "notes", "cat /opt/package/node_modules/notes/package.json");
    assert_says(&manifest.ok(), &["8.0.0"]);
    assert_says(&purser.run(&["upgrade", "notes"]).ok(), &["up to date"]);
}

#[test]
fn an_upgrade_replaces_a_version_that_was_never_published() {
    let (mut purser, _registry) = machine("npm:notes@9.9.9", "7.0.0");
    purser.up();
    purser.logged("cannot install");
    assert_says(&purser.run(&["outdated"]).ok(), &["7.0.0", "not installed yet"]);
    assert_says(&purser.run(&["upgrade", "notes"]).ok(), &["installed 7.0.0, and it answers"]);
    assert_says(&purser.read("purser.toml"), &["npm:notes@7.0.0"]);
}

#[test]
fn an_agents_package_is_shown_as_outdated_and_upgraded() {
    let agent = |name: &str, package: &str| {
        format!("[agents.{name}]\npackage = '{package}'\ncommand = ['cat']\nstart_timeout = '2m'\n")
    };
    let mut purser = Purser::new(&(agent("a", "npm:notes") + &agent("b", "npm:notes@1.0.0")));
    let _registry = purser.package_registry();
    purser.up();
    purser.run(&["image", "pull"]).ok();
    purser.write("later-version", "7.0.0");
    let rows = purser.run(&["outdated", "--json"]).json();
    assert_eq!(
        [&rows[0]["name"], &rows[0]["installed"], &rows[0]["newest"]],
        ["a", "1.0.0", "7.0.0"]
    );

    assert_says(&purser.run(&["upgrade", "b"]).ok(), &["change its `package`"]);
    assert_says(&purser.run(&["upgrade", "a"]).ok(), &["from 1.0.0 to 7.0.0", "purser restart a"]);
    assert_says(&purser.run(&["upgrade"]).ok(), &["a: up to date", "b: pinned"]);
}

#[test]
fn an_install_from_before_there_were_locks_is_locked_offline_as_it_is() {
    let (mut purser, registry) = machine("npm:notes", "7.0.0");
    purser.up();
    purser.running("notes");
    let lock = purser.read("purser.lock");
    purser.down(Signal::TERM);
    drop(registry);
    fs::remove_file(purser.path("purser.lock")).unwrap();
    for (folder, older) in [("blobs", json!({ "tree": null })), ("pins", json!({ "stamp": "" }))] {
        let mut files = fs::read_dir(purser.path(".purser/images").join(folder)).unwrap();
        let file = files.next().unwrap().unwrap().path();
        let mut content: Value = serde_json::from_slice(&fs::read(&file).unwrap()).unwrap();
        content.as_object_mut().unwrap().extend(older.as_object().unwrap().clone());
        fs::write(file, content.to_string()).unwrap();
    }
    purser.up();
    assert_eq!(part(&purser), "1.0.0");
    assert!(!purser.read("purser.lock").contains("integrity"));

    purser.down(Signal::TERM);
    fs::remove_dir_all(purser.path(".purser/images")).unwrap();
    purser.write("later-version", "7.0.0 2.0.0 part=1.1.0");
    let _registry = purser.package_registry();
    purser.up();
    assert_eq!((part(&purser), purser.read("purser.lock")), ("1.0.0".into(), lock));
}
