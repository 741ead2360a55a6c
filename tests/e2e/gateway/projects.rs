//! Tools with `project`, and the roots of those without.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::process::Command;

use serde_json::{Value, json};

use super::session::Session;
use crate::harness::{
    Client, Detached, Generation, Purser, Running, Signal, assert_says, fixture, wait_for,
    wait_until,
};

const BOX: &str = "[tools.box]\n$TOOL\nproject = 'rw'\n[agents.a]\ntools = ['box']";
const ROOTS_CHANGED: &str = "notifications/roots/list_changed";

/// Makes a folder, and returns its path.
fn folder(purser: &Purser, name: &str) -> String {
    fs::create_dir_all(purser.path(name)).unwrap();
    purser.path(name).canonicalize().unwrap().display().to_string()
}

fn command_in(purser: &Purser, folder: &str, arguments: &[&str]) -> Command {
    let mut command = purser.command(&["-c", purser.path("purser.toml").to_str().unwrap()]);
    command.args(arguments).current_dir(purser.path(folder));
    command
}

/// An editor's window on `folder`.
fn window(purser: &Purser, folder: &str, capabilities: Value) -> Session {
    Session::of(command_in(purser, folder, &["mcp", "a"]), capabilities)
}

fn call_in(purser: &Purser, folder: &str, tool: &str, arguments: Value) -> Running {
    Running::spawn(command_in(purser, folder, &["call", "a", tool, &arguments.to_string()]))
}

fn sh(command: &str) -> Value {
    json!({ "command": command })
}

/// Answers the `nth` request for the session's roots.
fn list_roots(session: &mut Session, nth: usize, uri: &str) {
    let asked = wait_for("a request for roots", || {
        session.messages().into_iter().filter(|it| it["method"] == "roots/list").nth(nth)
    });
    session.send(json!({ "id": asked["id"], "result": { "roots": [{ "uri": uri }] } }));
}

#[test]
fn the_git_and_filesystem_servers_work_in_an_ordinary_users_repository() {
    let (venv, npm) = (fixture("venv"), fixture("npm"));
    let (venv, npm) = (venv.display(), npm.display());
    let purser = Purser::start(
        &format!(
            "[tools.git]
            image = 'host'
            command = ['/venv/bin/python', '-m', 'mcp_server_git', '--repository', '.']
            volumes = ['{venv}:/venv:ro']
            project = 'rw'
            start_timeout = '2m'
            [tools.files]
            image = 'host'
            command = ['node', '/npm/node_modules/@modelcontextprotocol/server-filesystem/dist/index.js']
            volumes = ['{npm}:/npm:ro']
            project = 'rw'
            sleep_after = '1s'
            start_timeout = '2m'
            [agents.a]
            tools = ['git', 'files']"
        ),
        &[],
    );
    let shop = folder(&purser, "my shop");
    let host = |script: &str| {
        let mut sh = Command::new("sh");
        sh.args(["-ec", script]).current_dir(&shop);
        Running::spawn(sh).ok()
    };
    host("git init -q; git config user.name Me; git config user.email me@a.test");
    host("test $(id -u) != 0 || chown -R 1234:1234 .");

    let call = |tool, arguments| call_in(&purser, &shop, tool, arguments).ok();
    // It has no folder in its arguments, so each of its processes must be given its root.
    for name in ["first", "after-a-sleep"] {
        call("files_write_file", json!({ "path": format!("{shop}/{name}"), "content": name }));
        wait_until("a sleep", || purser.tools("files")[0].state == "sleeping");
    }
    call("git_git_add", json!({ "repo_path": shop, "files": ["first"] }));
    call("git_git_commit", json!({ "repo_path": shop, "message": "From a container" }));
    assert_says(&call("git_git_status", json!({ "repo_path": shop })), &["after-a-sleep"]);

    assert_eq!(host("git -c safe.directory='*' log --format=%s"), "From a container");
    let owner = fs::metadata(&shop).unwrap();
    assert_eq!(
        host("find . -printf '%U:%G\\n' | sort -u"),
        format!("{}:{}", owner.uid(), owner.gid())
    );
}

#[test]
fn each_project_has_its_own_container_until_its_last_client_has_left() {
    let purser = Purser::start(&format!("[supervisor]\nservice_idle = '0s'\n{BOX}"), &[]);
    let folders: Vec<_> = (0..10).map(|number| folder(&purser, &format!("p/{number}"))).collect();
    let processes = purser.processes();
    assert_eq!(purser.tools("box"), []);

    let mut windows = [0, 0, 1].map(|number| window(&purser, &folders[number], json!({})));
    let instances = windows.each_mut().map(|it| it.call("box_instance", json!({})));
    assert!(instances[0] == instances[1] && instances[0] != instances[2]);
    let [first, mut second, mut other] = windows;
    assert_eq!(
        other.call("box_sh", sh("printf '%s ' $PWD; ls ..")).trim(),
        format!("{} 1", folders[1])
    );
    assert_says(&purser.run(&["ps"]).ok(), &[&format!("box in {}", folders[0])]);
    let exec = command_in(&purser, &folders[1], &["exec", "a/box", "--", "pwd"]);
    assert_eq!(Running::spawn(exec).ok(), folders[1]);
    assert_eq!(purser.logged("called")["project"], folders[0]);
    assert_eq!(purser.run(&["restart", "a/box"]).ok().lines().count(), 2);

    let instance = second.call("box_instance", json!({}));
    drop((first, other));
    wait_until("one container", || purser.tools("box").len() == 1);
    assert_eq!(second.call("box_instance", json!({})), instance);
    assert_eq!(call_in(&purser, &folders[0], "box_instance", json!({})).ok(), instance);
    drop(second);
    for folder in &folders[2..] {
        assert_eq!(&call_in(&purser, folder, "box_sh", sh("pwd")).ok(), folder);
    }
    wait_until("nothing to be left", || {
        purser.tools("box").is_empty() && purser.processes() == processes
    });
}

#[test]
fn a_project_can_be_read_only_or_at_another_path_and_is_mounted_anew_when_it_is_replaced() {
    let keys = "project = 'ro'\nproject_path = '/work'\nenv.AT = '${project}/a'";
    let purser = Purser::start(&BOX.replace("project = 'rw'", keys), &[]);
    for text in ["old", "new"] {
        purser.write("shop/a", text);
        let script = sh("cat $AT; touch /work/b 2>/dev/null || echo ' is read-only'");
        assert_eq!(call_in(&purser, "shop", "box_sh", script).ok(), format!("{text} is read-only"));
        fs::remove_dir_all(purser.path("shop")).unwrap();
    }
    assert_eq!(purser.tools("box").len(), 1);
}

#[test]
fn the_first_root_is_the_project_if_the_working_folder_is_none_and_it_may_change() {
    let mut purser = Purser::start(BOX, &[]);
    let [shop, blog] = ["my shop", "blog"].map(|name| folder(&purser, name));
    symlink(purser.path(""), purser.path("blog/home")).unwrap();
    let mut editor = window(&purser, "", json!({ "roots": {} }));
    let call = editor.start_call("box_sh", sh("printf %s \"$PWD\""));
    list_roots(&mut editor, 0, &format!("file://{}", shop.replace(' ', "%20")));
    assert_eq!(editor.text(call), shop);
    wait_until("only the project's container", || purser.tools("box").len() == 1);

    for (nth, root, expected) in [(1, format!("{blog}/home"), "/"), (2, blog.clone(), &*blog)] {
        editor.send(json!({ "method": ROOTS_CHANGED }));
        list_roots(&mut editor, nth, &format!("file://{root}"));
        assert_eq!(editor.call("box_sh", sh("printf %s $PWD")), expected);
    }
    purser.down(Signal::TERM);
    purser.up();
    wait_until("the project", || {
        purser.tools("box").iter().any(|it| it.project.as_ref() == Some(&blog))
    });
    assert_eq!(editor.call("box_sh", sh("printf %s $PWD")), blog);
}

#[test]
fn clients_on_http_agents_programs_and_commands_outside_a_project_get_no_folder() {
    let purser = Purser::start(&format!("{BOX}\n[agents.coder]\n$AGENT\ntools = ['box']"), &[]);
    let shop = folder(&purser, "shop");
    let look = sh(&format!("test -e {shop} || printf absent"));
    let mut editor = window(&purser, &shop, json!({}));
    assert_eq!(editor.call("box_sh", sh("printf %s $PWD")), shop);

    let access = purser.access("a");
    let mut client = Client::http(Generation::Handshake, &access.url, &access.token);
    assert_eq!(client.call("box_sh", look.clone()), "absent");
    assert_eq!(purser.send("coder", &format!("ask box_sh '{look}'")).ok(), "absent");
    for (place, why) in [("", "home folder"), ("/", "whole system"), (".purser", "state")] {
        let mut call = call_in(&purser, place, "box_sh", look.clone());
        call.wait();
        assert_says(&call.stderr(), &["no folder", why]);
        assert_eq!(call.ok(), "absent");
    }
}

#[test]
fn a_server_that_asks_at_its_start_gets_the_roots_of_each_client_that_calls_it() {
    let tool = |name| {
        format!(
            "[tools.{name}]\n$HOST\ncommand = ['python3', '/programs/roots_server.py', '{name}']\n"
        )
    };
    let tools = ["once", "follow", "wait"].map(tool).concat();
    let purser =
        Purser::start(&format!("{tools}[agents.a]\ntools = ['once', 'follow', 'wait']"), &[]);
    let (mut first, mut second) = (Session::open(&purser, "a"), Session::open(&purser, "a"));
    let answering = |session: &mut Session, tool: &str, nth, uri: &str| {
        let call = session.start_call(tool, json!({}));
        list_roots(session, nth, uri);
        session.text(call)
    };
    assert_eq!(purser.call("a", "wait_roots", json!({})).ok(), "[] 0");
    assert_eq!(purser.call("a", "once_roots", json!({})).ok(), "[none] 0");
    assert_eq!(answering(&mut first, "once_roots", 0, "file:///a"), "[file:///a] 1");

    assert_eq!(answering(&mut first, "follow_roots", 1, "file:///a"), "[file:///a] 1");
    assert_eq!(first.call("follow_roots", json!({})), "[file:///a] 1");
    first.send(json!({ "method": ROOTS_CHANGED }));
    assert_eq!(answering(&mut first, "follow_roots", 2, "file:///b"), "[file:///b] 2");
    assert_eq!(answering(&mut second, "follow_roots", 0, "file:///c"), "[file:///c] 3");
}

#[test]
fn imported_servers_follow_the_project_and_each_projects_own_file_keeps_its_servers() {
    let purser = Purser::new("");
    let (_daemon, _registry) = (Detached(&purser), purser.package_registry());
    let file = |name: &str, argument: &str| json!({ "mcpServers": { name: { "command": "npx", "args": ["notes", argument] } } });
    let files = [
        (".claude.json", file("all", "${CLAUDE_PROJECT_DIR}"), "all"),
        ("blog/.mcp.json", file("db", "."), "db"),
        ("shop/.mcp.json", file("db", "./shop.db"), "db-shop"),
    ];
    for (name, content, tool) in &files {
        purser.write(name, &content.to_string());
        assert_says(&purser.run(&["import", name, "--agent", "a"]).ok(), &["for each project"]);
        purser.run(&["connect", "claude-code", "a", "--replace", "--file", name]).ok();
        assert_says(&purser.read(name), &[&format!("\"{tool}\"]")]);
    }
    let shop = folder(&purser, "shop");
    let mut editor =
        Session::of(command_in(&purser, &shop, &["mcp", "a", "--tool", "all"]), json!({}));
    assert_eq!(editor.call("sh", sh("printf '%s ' $ARGUMENTS $PWD")), format!("{shop} {shop} "));
    assert!(purser.tools("db").iter().all(|row| row.project.as_ref() != Some(&shop)));
    for (name, content, _) in &files {
        purser.run(&["disconnect", "claude-code", "--file", name]).ok();
        assert_eq!(&serde_json::from_str::<Value>(&purser.read(name)).unwrap(), content);
    }
}

#[test]
fn the_servers_of_a_projects_file_stay_out_of_other_projects_with_their_secrets() {
    let purser = Purser::new("");
    let (_daemon, _registry) = (Detached(&purser), purser.package_registry());
    let file = |name: &str, key: &str| {
        let entry = json!({ "command": "npx notes", "env": { "API_KEY": key } });
        json!({ "mcpServers": { name: entry } }).to_string()
    };
    purser.write(".claude.json", &file("all", "mine"));
    purser.write("shop/.mcp.json", &file("db", "shop"));
    let mut import = Running::spawn(command_in(&purser, "shop", &["import", "claude-code"]));
    import.wait();
    assert_says(&import.stderr(), &["stay outside", "shop/.mcp.json"]);
    for project in ["blog", "shop"] {
        let name = format!("{project}/.mcp.json");
        purser.write(&name, &file("db", project));
        let report = purser.run(&["import", &format!("blog/../{name}")]).ok();
        assert_says(&report, &[&format!("editor-{project}-"), "--file blog/"]);
        purser.run(&["connect", "claude-code", "editor", "--replace", "--file", &name]).ok();

        let entry: Value = serde_json::from_str(&purser.read(&name)).unwrap();
        let agent = entry["mcpServers"]["db"]["args"][3].as_str().unwrap();
        let script = format!("test $API_KEY = {project} && echo its own");
        assert_eq!(purser.sh(agent, "db", &script).ok().trim(), "its own");
    }
    let merged = purser.run(&["tools", "editor"]).ok();
    assert!(merged.contains("all_sh") && !merged.contains("db_"), "{merged}");
}

#[test]
fn a_project_where_there_can_be_none_is_refused() {
    for (keys, why) in [
        ("$TOOL\nproject = 'yes'", "rw"),
        ("$TOOL\nproject = 'rw'\ntype = 'transient'", "no project"),
        ("$TOOL\nproject_path = '/a'", "add project"),
        ("$TOOL\nproject = 'ro'\nproject_path = '/'", "cannot be at /"),
        ("url = 'https://a.test'\nproject = 'rw'", "project"),
    ] {
        Purser::new(&format!("[tools.t]\n{keys}")).run(&["check"]).fails(2, &[why]);
    }
}

#[test]
fn a_new_project_gets_another_projects_tools_at_once_and_not_its_resources() {
    let config = super::quirky("project = 'ro'\nenv.START_AFTER = 'go'\nenv.SCHEME = '${project}'");
    let purser = Purser::start(&config, &[]);
    let [shop, blog] = ["shop", "blog"].map(|name| folder(&purser, name));
    purser.write("shop/go", "");
    window(&purser, &shop, json!({})).call("q_subscriptions", json!({}));
    purser.logged("running");

    let mut session = window(&purser, &blog, json!({}));
    assert!(session.names("tools").contains(&"q_grow".into()));
    let resources = session.start("resources/list", json!({}));
    purser.write("blog/go", "");
    assert!(!session.response(resources).to_string().contains("shop"));
}
