//! `package`, and interpreters under the home folder.

use std::fs;
use std::process::Command;

use serde_json::json;

use crate::harness::{
    Detached, Internet, Purser, REGISTRY_TOKEN, Running, Signal, assert_says, install_script,
    wait_for,
};

const PROGRAMS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs");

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
        touch /opt/package/x && echo writable
        grep -rl {REGISTRY_TOKEN} /opt/package; true"
    );
    assert_eq!(purser.sh("editor", "notes", &script).ok().trim(), "filled\nwritable");
    purser.run(&["restart", "notes"]).ok();
    assert_eq!(purser.sh("editor", "notes", "test -e /opt/package/x || echo gone").ok(), "gone");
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
fn any_user_writes_beside_a_packages_code_and_no_other_container_sees_it() {
    let config = "[tools.notes]\npackage = 'npm:notes'\nuser = '1234'\nstart_timeout = '2m'
        [agents.a]\ntools = ['notes']\n[agents.b]\ntools = ['notes']";
    let mut purser = Purser::new(config);
    let _registry = purser.package_registry();
    purser.up();
    let run = |agent, script| {
        let look = "ls -d cache 2>/dev/null; grep planted server.js; true";
        purser
            .sh(agent, "notes", &format!("cd /opt/package/node_modules/notes; {script}; {look}"))
            .ok()
    };
    assert_eq!(run("a", "mkdir cache; echo planted >>server.js"), "cache\nplanted");
    assert_eq!(run("b", "true"), "");
}

#[test]
fn an_optional_dependency_that_does_not_build_is_left_out() {
    let mut purser =
        Purser::new("[tools.notes]\npackage = 'npm:notes'\n[agents.a]\ntools = ['notes']");
    purser.write("later-version", "4.0.0 6.0.0");
    let _registry = purser.package_registry();
    purser.up();
    purser.running("notes");
    purser.logged("no compiler");
    assert_eq!(purser.sh("a", "notes", "ls /opt/package/node_modules").ok().trim(), "notes");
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
fn an_install_is_refused_what_its_entry_is_and_names_the_line_that_allows_it() {
    let _internet = Internet::enter();
    let config = |line| {
        format!("[tools.notes]\npackage = 'npm:notes'\n{line}\n[agents.a]\ntools = ['notes']")
    };
    let mut purser = Purser::new(&config("network = 'none'"));
    purser.write("later-version", "9.0.0");
    let _registry = purser.package_registry();
    purser.up();
    let line = r#"network = ["public.test"]"#;
    let refusal = format!("the install was refused public.test; to allow that, set {line}");
    purser.logged(&format!("cannot install npm:notes: {refusal}"));
    purser.reload(&config(line));
    let downloaded = purser.sh("a", "notes", "cat /opt/package/node_modules/notes/downloaded");
    assert_eq!(downloaded.ok(), "11.0.0.2");
}

#[test]
fn entries_share_an_install_only_if_their_networks_make_no_difference_to_it() {
    let _internet = Internet::enter();
    let mut purser = Purser::new(
        "[tools.open]\npackage = 'npm:notes'\n[tools.shut]\npackage = 'npm:notes'\nnetwork = 'none'
        [tools.some]\npackage = 'npm:notes'\nnetwork = ['public.test']
        [agents.a]\ntools = ['open', 'shut', 'some']",
    );
    purser.write("later-version", "8.0.0");
    let registry = purser.package_registry();
    purser.up();
    let downloads = |purser: &Purser| {
        let script = "cat /opt/package/node_modules/notes/downloaded";
        ["open", "shut"].map(|tool| purser.sh("a", tool, script).ok())
    };
    assert_eq!(downloads(&purser), ["11.0.0.2", ""]);
    purser.running("some");

    drop(registry);
    purser.run(&["image", "prune"]).ok();
    let proposals = purser.run(&["tighten", "open", "--json"]).json();
    assert_eq!(proposals[0]["network"], json!(["public:public.test:80"]));
    purser.run(&["tighten", "open", "--yes"]).ok();
    purser.down(Signal::TERM);
    purser.up();
    assert_eq!(downloads(&purser), ["11.0.0.2", ""]);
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
    // Purser only asks it for its path and its version.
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

/// Commits what `script` writes, tags it `v1`, empties the branch, and serves the repository.
fn repository(purser: &Purser, script: &str) -> (Running, String) {
    let script = format!(
        "git init -q work; cd work; {script}
        commit() {{ git add -A; git -c user.name=a -c user.email=a@a.test commit -qm a; }}
        commit; git tag v1; git rm -qr .; commit
        git update-server-info; exec /usr/bin/python3 -u -m http.server -b 127.0.0.1 -d .git 0"
    );
    let mut shell = Command::new("sh");
    shell.args(["-euc", &script, PROGRAMS]).current_dir(purser.path(""));
    shell.env("GIT_CONFIG_GLOBAL", "/dev/null");
    let mut server = Running::spawn(shell);
    let url = wait_for("the git server", || {
        assert!(server.is_running(), "{}", server.stderr());
        Some(server.stdout().split_once('(')?.1.split_once(')')?.0.to_owned())
    });
    // The server's root is the repository, and a package's URL needs a path.
    std::os::unix::fs::symlink(".", purser.path("work/.git/repository")).unwrap();
    (server, format!("git+{url}repository"))
}

fn import_and_start(purser: &mut Purser, command: &[&str]) {
    purser.write("mcp.json", &json!({ "notes": { "command": command } }).to_string());
    purser.run(&["import", "mcp.json"]).ok();
    purser.up();
}

#[test]
fn an_npm_package_from_git_is_prepared_with_its_dependencies_and_sees_no_credential() {
    let mut purser = Purser::new("");
    let _registry = purser.package_registry();
    let prepare = "cp node_modules/notes/server.js built.js; (env; cat /dev/shm/*) >seen; true";
    let manifest = json!({
        "name": "@acme/own", "version": "1.0.0", "bin": { "own": "built.js" },
        "scripts": { "prepare": prepare }, "devDependencies": { "notes": "1" },
    });
    let (_git, url) = repository(&purser, &format!("echo '{manifest}' >package.json"));
    import_and_start(&mut purser, &["npx", "-y", &format!("{url}#v1")]);
    purser.running("notes");
    let script =
        format!("cat /opt/package/source/seen; grep -r {REGISTRY_TOKEN} /opt/package; true");
    let seen = purser.sh("editor", "notes", &script).ok();
    assert_says(&seen, &["npm_lifecycle_event=prepare"]);
    assert!(!seen.contains(REGISTRY_TOKEN), "{seen}");
}

#[test]
fn a_python_package_is_built_from_a_folder_of_a_repository_unless_a_credential_is_at_risk() {
    let mut purser = Purser::new("");
    let script = r#"mkdir server; cd server; cp "$0"/package_registry.py "$0"/stdio_server.py "$0"/toolbox.py .
        printf '[build-system]\nrequires = []\nbuild-backend = "package_registry"\nbackend-path = ["."]' >pyproject.toml
        cd .."#;
    let (_git, url) = repository(&purser, script);
    import_and_start(&mut purser, &["uvx", &format!("{url}@v1#subdirectory=server"), "hello"]);
    purser.running("notes");
    assert_eq!(purser.sh("editor", "notes", "printf $ARGUMENTS").ok(), "hello");

    let _registry = purser.package_registry();
    purser.run(&["image", "pull"]).fails(1, &["from git would show its code the credential"]);
}

#[test]
fn a_python_package_gets_its_further_packages_and_the_python_that_it_asks_for() {
    let mut purser = Purser::new("[tools.future]\npackage = 'pypi:notes'\npython = '3.99'");
    let _registry = purser.package_registry();
    let print_version = "import sys; print('%d.%d' % sys.version_info[:2])";
    let mut system = Command::new("/usr/bin/python3");
    system.args(["-c", print_version]);
    let version = Running::spawn(system).ok();
    import_and_start(&mut purser, &["uvx", "--with", "extra>=1", "--python", &version, "notes"]);
    purser.running("notes");
    let script = format!("python -c \"import extra; {print_version}\"");
    assert_eq!(purser.sh("editor", "notes", &script).ok().trim(), version);
    purser.run(&["image", "pull", "future"]).fails(1, &["no Python 3.99 was found"]);
}
