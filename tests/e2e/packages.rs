//! `package`, and interpreters under the home folder.

use std::fs;

use crate::harness::{
    Detached, Purser, REGISTRY_TOKEN, Running, Signal, assert_says, install_script,
};

fn config(package: &str) -> String {
    format!(
        "[tools.notes]
        package = '{package}'
        args = ['--key=${{KEY}}', '${{OTHER}}']
        secrets.KEY = {{ env = 'KEY' }}
        network = 'none'
        start_timeout = '2m'
        [agents.editor]
        tools = ['notes']
        bind.KEY = 'key'"
    )
}

/// Returns with the daemon up, and the registry gone.
fn installs_once_and_then_starts_offline(package: &str) -> Purser {
    let mut purser = Purser::new(&config(package));
    purser.vault_set("key", "swordfish");
    let registry = purser.package_registry();
    purser.up();
    let processes = purser.running("notes").process().descendants();
    assert!(!processes.is_empty());
    assert!(processes.iter().all(|process| !process.file("cmdline").contains("swordfish")));

    drop(registry);
    purser.down(Signal::TERM);
    purser.up();
    purser.running("notes");
    let script = format!(
        "test \"$ARGUMENTS\" = '--key=swordfish ${{OTHER}}' && echo filled
        touch /opt/package/x 2>/dev/null || echo read-only
        grep -rl {REGISTRY_TOKEN} /opt/package; true"
    );
    assert_eq!(purser.sh("editor", "notes", &script).ok().trim(), "filled\nread-only");
    purser
}

/// `tests/run --guest --test e2e packages::an_npm` runs it on the other kinds of host.
#[test]
fn an_npm_package_installs_once_and_its_script_sees_no_credential() {
    let purser = installs_once_and_then_starts_offline("npm:notes");
    let seen = purser.sh("editor", "notes", "cat /opt/package/node_modules/notes/seen*").ok();
    assert_says(&seen, &["npm_lifecycle_event=install"]);
    assert!(!seen.contains(REGISTRY_TOKEN) && !seen.contains("swordfish"), "{seen}");
}

#[test]
fn a_pypi_package_installs_once_and_then_starts_offline() {
    let purser = installs_once_and_then_starts_offline("pypi:notes==1.0.0");
    purser.run(&["image", "prune"]).ok();
    purser.run(&["restart", "notes"]).ok();
    assert_says(&purser.run(&["image", "ls"]).ok(), &["pypi:notes==1.0.0"]);
    purser.run(&["image", "pull"]).fails(1, &["cannot install"]);
    purser.run(&["restart", "notes"]).ok();
}

#[test]
fn a_package_that_the_registry_lacks_fails_with_the_installers_words() {
    let mut purser = Purser::new(&config("npm:nowhere"));
    purser.vault_set("key", "swordfish");
    let _registry = purser.package_registry();
    purser.up();
    let record = purser.logged("cannot install npm:nowhere").to_string();
    assert_says(&record, &["check its name and version", "404"]);
    assert!(!record.contains(REGISTRY_TOKEN));
}

#[test]
fn a_node_under_the_home_folder_is_mounted_read_only_and_by_itself() {
    let purser = Purser::new("[tools.box]\n$TOOL\n[agents.editor]\ntools = ['box']");
    let own = purser.path(".nvm/versions/node/v22.0.0");
    fs::create_dir_all(own.join("etc")).unwrap();
    // Purser asks of it only where it is, and its version.
    let node = own.join("bin/node");
    install_script(&node, &format!("echo {}; echo 22.0.0", node.display()));
    for secret in [own.join("etc/npmrc"), purser.path(".nvm/other"), purser.path(".npmrc")] {
        fs::write(secret, "").unwrap();
    }
    let _daemon = Detached(&purser);
    let mut up = purser.command(&["up", "--detach"]);
    up.env("PATH", format!("{}/bin:/usr/bin:/usr/sbin", own.display()));
    Running::spawn(up).ok();

    let home = purser.path("");
    let script =
        format!("which node; find {} -type f; test -w {node:?} || echo ro", home.display());
    let seen = purser.sh("editor", "box", &script).ok();
    assert_eq!(seen.trim(), format!("{0}\n{0}\nro", node.display()));
}
