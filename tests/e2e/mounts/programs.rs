//! Real programs on a mount.

use serde_json::json;

use super::{WORKSPACE, lending};
use crate::harness::{Purser, assert_says, fixture, wait_until};

#[test]
fn stock_servers_edit_and_commit_in_a_repository_that_exists_only_in_the_agent() {
    let config = format!(
        "[tools.files]
        image = 'host'
        type = 'transient'
        user = '1234'
        command = ['node', '/npm/node_modules/@modelcontextprotocol/server-filesystem/dist/index.js', '/data']
        volumes = ['{}:/npm:ro']
        start_timeout = '2m'
        {WORKSPACE}
        [tools.git]
        image = 'host'
        type = 'transient'
        user = '4321'
        command = ['/venv/bin/python', '-m', 'mcp_server_git']
        volumes = ['{}:/venv:ro']
        start_timeout = '2m'
        mounts = [{{ agent = '/workspace', tool = '/repo' }}]
        [agents.coder]
        $AGENT
        user = '1000'
        tools = ['files', 'git']",
        fixture("npm").display(),
        fixture("venv").display()
    );
    let purser = Purser::start(&config, &[]);
    purser.in_agent(
        "git init -q; git config user.name A; git config user.email a@example.org
        echo 'old words' >notes; git add notes; git commit -qm first; git gc -q",
    );

    let edits = json!([{ "oldText": "old", "newText": "new" }]);
    purser.call("coder", "files_edit_file", json!({ "path": "/data/notes", "edits": edits })).ok();
    let added = json!({ "path": "/data/added", "content": "more\n" });
    purser.call("coder", "files_write_file", added).ok();
    let git = |tool: &str, mut arguments: serde_json::Value| {
        arguments["repo_path"] = "/repo".into();
        purser.call("coder", &format!("git_git_{tool}"), arguments).ok()
    };
    assert_says(&git("status", json!({})), &["modified:   notes", "added"]);
    git("add", json!({ "files": ["notes", "added"] }));
    git("commit", json!({ "message": "second" }));

    let checked = purser.in_agent(
        "git fsck --strict --no-dangling; git status --porcelain; git log --format=%s
        git show HEAD:notes HEAD:added; find . ! -user 1000",
    );
    assert_eq!(checked, "second\nfirst\nnew words\nmore");
}

#[test]
fn sqlite_keeps_every_row_when_both_sides_write_at_once() {
    let purser = lending("", "");
    assert_eq!(purser.in_tool("sqlite3 db 'create table t(side, n)'"), "");
    let insert = |side| {
        format!(
            "touch ready-{side}; until [ -e ready-agent -a -e ready-tool ]; do sleep 0.01; done
            for n in $(seq 50); do echo \"insert into t values('{side}', $n);\"; done |
                sqlite3 -cmd '.timeout 100000' db"
        )
    };
    let agent = purser.send("coder", &insert("agent"));
    assert_eq!(purser.in_tool(&insert("tool")), "");
    agent.ok();
    let check = "sqlite3 db 'pragma integrity_check; select side, count(*) from t group by 1'";
    assert_eq!(purser.in_agent(check), "ok\nagent|50\ntool|50");

    let logged = "sqlite3 db 'pragma journal_mode = wal; delete from t where n > 1; vacuum'";
    assert_eq!(purser.in_tool(logged), "wal");
    assert_eq!(purser.in_agent(check), "ok\nagent|1\ntool|1");
}

#[test]
fn a_database_in_wal_mode_is_one_containers_at_a_time_and_loses_no_row() {
    let purser = lending("", "");
    purser.in_agent("sqlite3 db 'pragma journal_mode = wal; create table t(n)'");
    let insert = "sqlite3 -cmd '.timeout 100000' db 'insert into t values(1)'";
    // Two connections of one container at once, of which the first then stays open.
    let hold = |name| {
        let wait =
            format!("touch /shared/{name}; until [ -e /shared/{name}-done ]; do sleep 0.01; done");
        purser.write(&format!("shared/{name}.sh"), &format!("{insert}; {wait}"));
        format!("{insert} '.system sh /shared/{name}.sh'")
    };
    // What SQLite tries for ten seconds before it gives up.
    let can_join = r#"python3 -c '
import fcntl
try: fcntl.lockf(open("db-shm"), fcntl.LOCK_SH | fcntl.LOCK_NB, 1, 128)
except BlockingIOError: print("busy")'"#;

    let agent = purser.send("coder", &hold("agent"));
    purser.wait_for_file("shared/agent");
    assert_eq!(purser.in_tool(can_join), "busy");
    let mut tool = purser.sh("coder", "box", &hold("tool"));
    purser.write("shared/agent-done", "");
    agent.ok();

    wait_until("the tool's turn", || purser.path("shared/tool").exists() || !tool.is_running());
    assert_eq!(purser.in_agent(can_join), "busy");
    purser.write("shared/tool-done", "");
    tool.ok();
    assert_eq!(
        purser.in_agent("sqlite3 db 'pragma integrity_check; select count(*) from t'"),
        "ok\n4"
    );
}

#[test]
fn tar_unpacks_links_modes_and_times_onto_the_mount() {
    let purser = lending("", "");
    let survey =
        "find . -mindepth 1 -printf '%p %y %m %T@ %l\\n' | sort; stat -c %h d/f; cksum d/f";
    let packed = purser.in_agent(&format!(
        "mkdir -p /tmp/t/d/empty; cd /tmp/t; seq 900000 >d/f; ln d/f hard; ln -s ../nowhere d/soft
        mkfifo pipe; chmod 400 d/f; chmod 750 d; find . -exec touch -hd @1000000000 {{}} +
        tar czf /workspace/t.tgz --owner=77 .; {survey}"
    ));
    assert_eq!(purser.in_tool("mkdir out && tar xzf t.tgz -C out"), "");
    assert_eq!(purser.in_tool(&format!("cd out; {survey}")), packed);
    assert_eq!(purser.in_agent(&format!("cd out; {survey}")), packed);
}

#[test]
fn npm_installs_a_local_package_whose_program_then_runs_on_both_sides() {
    let purser = lending("", "");
    purser.in_agent(
        r#"mkdir greet app; echo '{}' >app/package.json
        echo '{"name":"greet","version":"1.0.0","bin":"greet.js"}' >greet/package.json
        printf '#!/usr/bin/env node\nconsole.log("hello")' >greet/greet.js"#,
    );
    let installed = purser.in_tool(
        "export npm_config_cache=/data/cache npm_config_offline=true npm_config_loglevel=error
        cd app; npm pack ../greet >/dev/null && npm install --no-audit ./greet-1.0.0.tgz >/dev/null &&
            node_modules/.bin/greet",
    );
    assert_eq!(installed, "hello");
    assert_eq!(purser.in_agent("app/node_modules/.bin/greet"), "hello");
}
