//! `import`, `connect`, `disconnect`, a daemon that `purser mcp` starts, completions and the schema.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use crate::harness::{
    Detached, Purser, Registry, Running, Signal, as_windows_saves, assert_says, fixture,
    install_script, wait_for, wait_until,
};

const TOOLBOX: &str = "[tools.box]\n$TOOL\n[agents.editor]\ntools = ['box']";

const PROGRAMS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs");

const CLIENT_FILE: &str = r#"{
  // Copied from three READMEs.
  "mcpServers": {
    "Node Notes": {
      "command": "npx",
      "args": ["-y", "notes@latest", "--api-key", "secret-one", "~/shared"],
    },
    "python_notes": { "command": "uvx", "args": ["notes"], "env": { "NOTES_TOKEN": "secret-two" } },
    /* It needs Docker running. */
    "everything": {
      "command": "docker",
      "args": ["run", "-i", "--rm", "-m", "512m", "-e", "API_KEY", "REGISTRY/everything"],
      "env": { "API_KEY": "secret-three" },
    },
    "old": { "command": "bash", "args": ["-c", "serve"] },
  },
}
"#;

/// A session that has asked for the list of tools.
fn session(command: Command) -> Running {
    let client = json!({ "name": "test", "version": "1" });
    let hello =
        json!({ "protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": client });
    let messages = [
        json!({ "jsonrpc": "2.0", "id": 1, "method": "initialize", "params": hello }),
        json!({ "jsonrpc": "2.0", "method": "notifications/initialized" }),
        json!({ "jsonrpc": "2.0", "id": 2, "method": "tools/list" }),
    ];
    Running::spawn(command).input(&messages.map(|message| format!("{message}\n")).concat())
}

/// Makes `folder` a project whose `server.py` has the toolbox's tools.
fn python_project(purser: &Purser, folder: &str) {
    purser.write(&format!("{folder}/pyproject.toml"), "[project]");
    for (from, to) in [("stdio_server.py", "server.py"), ("toolbox.py", "toolbox.py")] {
        fs::copy(Path::new(PROGRAMS).join(from), purser.path(folder).join(to)).unwrap();
    }
}

#[test]
fn npx_uvx_and_docker_entries_answer_after_import_and_up_with_no_edits() {
    let mut purser = Purser::new("");
    let (_packages, images) = (purser.package_registry(), Registry::start());
    images.push("everything");
    purser.write("mcp.json", &as_windows_saves(&CLIENT_FILE.replace("REGISTRY", &images.address)));
    purser.write("shared/note", "kept");

    let report = purser.run(&["import", "mcp.json"]).ok();
    assert_says(&report, &["Node Notes as node-notes", "skipped  old", "3 of 4 servers"]);
    assert!(!format!("{report}{}", purser.read("purser.toml")).contains("secret-"));
    purser.up();
    for tool in ["node-notes", "python-notes", "everything"] {
        purser.running(tool);
    }
    let script = "set -- $ARGUMENTS; test $2 = secret-one && cat $3/note";
    assert_eq!(purser.sh("editor", "node-notes", script).ok(), "kept");
    let script = "test $NOTES_TOKEN = secret-two && printf yes";
    assert_eq!(purser.sh("editor", "python-notes", script).ok(), "yes");
    assert_says(&purser.call("editor", "everything_get-env", json!({})).ok(), &["API_KEY"]);
    assert_eq!(purser.vault_get("everything/API_KEY"), "secret-three");
}

#[test]
fn a_client_file_reads_the_same_however_it_was_saved_and_a_second_import_changes_nothing() {
    let saved = CLIENT_FILE.replace("REGISTRY", "127.0.0.1:1");
    let clean: Value = jsonc_parser::parse_to_serde_value(&saved, &Default::default()).unwrap();
    let files = [
        ("clean.json", clean.to_string()),
        ("saved.json", as_windows_saves(&saved)),
        ("config.TOML", as_windows_saves(&toml::to_string(&clean).unwrap())),
    ];
    let configs = files.map(|(name, text)| {
        let purser = Purser::empty();
        purser.write(name, &text);
        purser.run(&["import", name]).ok();
        let config = purser.read(".config/purser/purser.toml");
        assert_says(&purser.run(&["import", name]).ok(), &["present  everything"]);
        assert_eq!(purser.read(".config/purser/purser.toml"), config);
        let history = purser.run(&["vault", "history", "python-notes/NOTES_TOKEN", "--json"]);
        assert_eq!(history.json().as_array().unwrap().len(), 1);
        assert_says(&purser.run(&["check"]).ok(), &["1 agent, 3 tools"]);
        config.replace(purser.path("").to_str().unwrap(), "~/")
    });
    assert_eq!([&configs[0]; 2], [&configs[1], &configs[2]]);
}

#[test]
fn a_config_as_people_save_it_runs_as_a_clean_one_and_an_import_reaches_its_daemon() {
    let config = |keys| TOOLBOX.replace("$TOOL", &format!("# Mine\n$TOOL\n{keys}"));
    let mut purser = Purser::new(&config("memory = '512MiB'\ndisk = '512MiB'\ntimeout = '5400s'"));
    purser.up();
    let before = purser.running("box");
    purser.configure(&config("memory = '512m'\ndisk = '512 MB'\ntimeout = '1h30m'"));
    purser.write("purser.toml", &as_windows_saves(&purser.read("purser.toml")));

    python_project(&purser, "shared");
    let entry = json!({ "command": "python", "args": ["~/shared/server.py"] });
    purser.write("mcp.json", &json!({ "servers": { "mine": entry } }).to_string());
    purser.run(&["import", "mcp.json"]).ok();

    purser.running("mine");
    assert_eq!(purser.call("editor", "mine_echo", json!({ "text": "hi" })).ok(), "hi");
    assert_eq!(purser.running("box"), before, "a reload replaces a tool that has changed");
    let after = purser.read("purser.toml");
    assert!(after.contains("# Mine") && after == as_windows_saves(&after[3..].replace('\r', "")));
}

#[test]
fn each_of_many_servers_gets_its_secret_and_is_restored_as_it_was_written() {
    let purser = Purser::empty();
    let file = |entry: &dyn Fn(u32) -> String| {
        let entries = Vec::from_iter((0..70).map(|it| format!("  \"s{it}\": {{ {} }}", entry(it))));
        format!("{{ \"mcpServers\": {{\n{}\n}} }}", entries.join(",\n"))
    };
    let original =
        file(&|it| format!(r#"/* {it} */ "command": "cat", "env": {{ "API_KEY": "key-{it}" }}"#));
    purser.write("mcp.json", &original);
    purser.run(&["import", "mcp.json"]).ok();
    assert_eq!(purser.run(&["vault", "ls", "--json"]).json().as_array().unwrap().len(), 70);
    assert_eq!(purser.vault_get("s69/API_KEY"), "key-69");

    purser.write("mcp.json.before-purser", &original);
    let connected =
        |it| format!(r#""command": "/bin/purser", "args": ["mcp", "editor", "--tool", "s{it}"]"#);
    purser.write("mcp.json", &file(&connected));
    purser.run(&["disconnect", "cursor", "--file", "mcp.json"]).ok();
    assert_eq!(purser.read("mcp.json"), original);
}

#[test]
fn a_broken_client_file_is_refused_by_its_line_and_left_alone() {
    let purser = Purser::new(TOOLBOX);
    let broken = "{\n\"mcpServers\": { \"a\": { \"env\": { \"KEY\": swordfish } } } }";
    purser.write("mcp.json", broken);
    for command in [&["import"][..], &["connect", "cursor", "editor", "--file"]] {
        let error = purser.run(&[command, &["mcp.json"]].concat()).fails(2, &["line 2", "JSON"]);
        assert!(!error.contains("swordfish"));
    }
    assert_eq!(purser.read("mcp.json"), broken);
    for (pasted, remedy) in [("```json\n{}\n```", "lines of ```"), ("{“a”: 1}", "curly quotes")]
    {
        purser.write("pasted", pasted);
        purser.run(&["import", "pasted"]).fails(2, &["line 1", remedy]);
        purser.run(&["-c", "pasted", "check"]).fails(2, &["pasted:1", remedy]);
    }
    purser.run(&["import", "cursor"]).fails(2, &[".cursor/mcp.json", "no such file"]);
    purser.run(&["connect", "cursor", "nobody"]).fails(2, &["no agent", "editor"]);
}

#[test]
fn connect_only_adds_to_each_clients_file_and_keeps_the_old_one() {
    let json = |key| {
        format!(
            "{{\n\t// Mine\n\t\"n\": 1.10,\n\t\"{key}\": {{\n\t\t\"box\": {{ \"command\": \"a\" }}, // Old\n\t}},\n}}\n"
        )
    };
    let toml = "# Mine\nmodel = 'a' # Old\n\n[mcp_servers.box]\ncommand = 'a'\n".to_owned();
    let purser = Purser::new(TOOLBOX);
    for (client, file, old) in [
        ("claude-code", ".claude.json", json("mcpServers")),
        ("claude-desktop", ".config/Claude/claude_desktop_config.json", json("mcpServers")),
        ("codex", ".codex/config.toml", toml),
        ("cursor", ".cursor/mcp.json", json("mcpServers")),
        ("gemini", ".gemini/settings.json", json("mcpServers")),
        ("opencode", ".config/opencode/opencode.json", json("mcp")),
        ("vscode", ".config/Code/User/mcp.json", json("servers")),
        ("windsurf", ".codeium/windsurf/mcp_config.json", json("mcpServers")),
        ("zed", ".config/zed/settings.json", json("context_servers")),
    ] {
        purser.run(&["connect", client, "editor"]).ok();
        let (old, real) = (as_windows_saves(&old), purser.path(&format!("shared/{client}")));
        fs::write(&real, &old).unwrap();
        fs::set_permissions(&real, fs::Permissions::from_mode(0o640)).unwrap();
        fs::remove_file(purser.path(file)).unwrap();
        symlink(&real, purser.path(file)).unwrap();

        purser.run(&["connect", client, "editor"]).ok();
        assert_says(&purser.run(&["connect", client, "editor"]).ok(), &["already"]);
        let new = fs::read_to_string(&real).unwrap();
        let mut lines = new.split_inclusive('\n');
        assert!(old.split_inclusive('\n').all(|old| lines.any(|new| new == old)), "{new}");
        assert_says(&new, &["\"mcp\", \"editor\"]"]);
        let again = purser.run(&["import", client]).fails(1, &["no server"]);
        assert_says(&again, &[file]);
        assert_eq!(real.metadata().unwrap().permissions().mode() & 0o777, 0o640);

        purser.run(&["disconnect", client]).ok();
        assert_eq!(purser.read(file), old);
        assert_eq!(purser.read(&format!("shared/{client}.before-purser")), old);
        assert_eq!(purser.read(&format!("shared/{client}.before-purser-2")), new);
    }
}

#[test]
fn connect_writes_opencodes_own_format_and_joins_geminis_allowed_servers() {
    let purser = Purser::new(TOOLBOX);
    let connected = |client, old: Value| -> Value {
        purser.write(client, &old.to_string());
        purser.run(&["connect", client, "editor", "--file", client]).ok();
        serde_json::from_str(&purser.read(client)).unwrap()
    };
    let entry = &connected("opencode", json!({}))["mcp"]["purser"];
    assert_eq!((&entry["type"], &entry["command"][3]), (&json!("local"), &json!("mcp")));
    assert_eq!(entry["timeout"], 3_600_000);
    assert!(entry.get("args").is_none() && entry.get("env").is_none(), "{entry}");
    let file = connected("gemini", json!({ "mcp": { "allowed": ["a"] } }));
    assert_eq!(file["mcp"]["allowed"], json!(["a", "purser"]));
}

#[test]
fn each_of_claude_codes_projects_is_connected_to_its_own_servers_only() {
    let mut purser = Purser::new("");
    let _registry = purser.package_registry();
    let folders = ["shared/a/app", "shared/b/app"].map(|it| purser.path(it).display().to_string());
    let project = |token: &str| {
        let db = json!({ "command": "npx", "args": ["notes"], "env": { "TOKEN": token } });
        json!({ "mcpServers": { "db": db, "old": { "command": "bash" } } })
    };
    let projects = json!({ &folders[0]: project(&folders[0]), &folders[1]: project(&folders[1]) });
    purser.write(".claude.json", &json!({ "projects": projects }).to_string());

    assert_says(&purser.run(&["import", "claude-code"]).ok(), &["db as db-app\n", "2 of 4"]);
    purser.up();
    // A project that sorts first would now get the name `db-app`.
    let other = purser.path("shared/0/app").display().to_string();
    let mut projects = projects;
    projects[&other] = project(&other);
    purser.write(".claude.json", &json!({ "projects": projects }).to_string());
    purser.run(&["connect", "claude-code", "editor"]).ok();
    assert_eq!(purser.read(".claude.json").matches("purser-project").count(), 2);
    purser.run(&["connect", "claude-code", "editor", "--replace"]).ok();
    assert!(!purser.run(&["tools", "editor"]).ok().contains("db"));
    let file: Value = serde_json::from_str(&purser.read(".claude.json")).unwrap();
    assert_eq!(file["projects"][&other], projects[&other]);
    for (folder, tool) in folders.iter().zip(["db-app", "db-app-2"]) {
        let servers = file["projects"][folder]["mcpServers"].as_object().unwrap();
        assert_eq!(Vec::from_iter(servers.keys()), ["db", "old"]);
        assert_eq!(servers["db"]["args"][5], tool);
        let agent = servers["db"]["args"][3].as_str().unwrap();
        purser.running(tool);
        let script = format!("test $TOKEN = {folder} && printf own");
        assert_eq!(purser.sh(agent, tool, &script).ok(), "own");
        assert_eq!(purser.run(&["tools", agent]).ok().matches("_sh").count(), 1);
    }
}

/// Each server's status, and the reasons, in the report of a command that succeeds.
fn statuses(purser: &Purser, line: &str) -> (Value, String) {
    let rows = purser.run(&Vec::from_iter(line.split(' ').chain(["--json"]))).json();
    let rows = rows.as_array().unwrap();
    let statuses = rows.iter().map(|it| (it["server"].as_str().unwrap(), it["status"].clone()));
    (statuses.collect(), rows.iter().filter_map(|it| it["reason"].as_str()).collect())
}

#[test]
fn replace_changes_only_entries_whose_own_tool_answers_and_disconnect_undoes_it() {
    let purser = Purser::new("");
    let _daemon = Detached(&purser);
    python_project(&purser, "app");
    purser.write("app/broken.py", "raise SystemExit('log in first')");
    let file = ".codex/config.toml";
    let imported = "model = 'a'

# Mine
[mcp_servers.My_Box]
command = 'python3' # Old
args = ['~/app/server.py']
startup_timeout_sec = 60
disabled_tools = ['sh']

[mcp_servers.My_Box.env]
# From the dashboard
TOKEN = 'swordfish'

[mcp_servers.broken]
command = 'python3 ~/app/broken.py'

[mcp_servers.other]
command = 'python3 ~/app/server.py'
env = { TOKEN = 'first' }
";
    purser.write(file, imported);
    let each = |a, b| json!({ "My_Box": a, "broken": b, "other": b });
    assert_eq!(statuses(&purser, "import codex").0, each("added", "added"));
    assert_says(&purser.read("purser.toml"), &["sleep_after = \"5m\"\nkeep_session = true"]);
    let (config, old) = (purser.read("purser.toml"), imported.replace("first", "second"));
    purser.write(file, &old);

    let (rows, reasons) = statuses(&purser, "connect codex editor --replace");
    assert_eq!(rows, each("replaced", "kept"));
    assert_says(&reasons, &["log in first", "the value of TOKEN"]);
    let new = purser.read(file);
    assert!(
        !new.contains("swordfish") && new.ends_with(&old[old.find("\n[mcp_servers.b").unwrap()..])
    );
    assert_says(&new, &["disabled_tools = ['sh']", "startup_timeout_sec = 120", "grace_ms"]);
    let backup = purser.path(&format!("{file}.before-purser"));
    assert_eq!(backup.metadata().unwrap().permissions().mode() & 0o777, 0o600);

    let entry = &toml::from_str::<Value>(&new).unwrap()["mcp_servers"]["My_Box"];
    let arguments =
        Vec::from_iter(entry["args"].as_array().unwrap().iter().flat_map(Value::as_str));
    let editor = session(purser.command(&arguments));
    wait_until("a list", || editor.stdout().contains("\"tools\":["));
    assert!(editor.stdout().contains("\"echo\"") && !editor.stdout().contains("_echo"));
    purser.run(&["-c", "purser.toml", "mcp", "editor", "--tool", "nothing"]).fails(2, &["no tool"]);

    assert_eq!(statuses(&purser, "connect codex editor --replace").0, each("present", "kept"));
    assert_eq!(statuses(&purser, "import codex").0, each("present", "present"));
    assert_eq!((purser.read("purser.toml"), purser.read(file)), (config, new.clone()));

    assert_eq!(statuses(&purser, "disconnect codex").0, json!({ "My_Box": "restored" }));
    assert_eq!(statuses(&purser, "disconnect codex").0, json!({}));
    assert_eq!(purser.read(file), old);

    let edit = |text: &str| text.replace("['sh']", "[\"echo\"]").replace("# Mine", "# Still mine");
    purser.write(file, &edit(&new));
    purser.run(&["disconnect", "codex"]).ok();
    assert_eq!(purser.read(file), edit(&old));
}

#[test]
fn replace_raises_claude_codes_time_limit_and_does_not_trust_a_stored_list() {
    let mut purser = Purser::new("");
    python_project(&purser, "app");
    let server =
        json!({ "command": "python3", "args": [purser.path("app/server.py")], "timeout": 5000 });
    let old = json!({ "mcpServers": { "box": server } }).to_string();
    purser.write(".claude.json", &old);
    purser.run(&["import", "claude-code"]).ok();
    purser.up();
    purser.run(&["connect", "claude-code", "editor", "--replace"]).ok();
    let new: Value = serde_json::from_str(&purser.read(".claude.json")).unwrap();
    assert_eq!(new["mcpServers"]["box"]["timeout"], 3_600_000);
    purser.run(&["disconnect", "claude-code"]).ok();
    assert_eq!(purser.read(".claude.json"), old);

    purser.down(Signal::TERM);
    purser.write("app/server.py", "raise SystemExit('log in first')");
    purser.up();
    assert_says(&purser.run(&["tools", "editor"]).ok(), &["box_echo"]);
    purser.run(&["connect", "claude-code", "editor", "--replace"]).fails(1, &["no entry"]);
}

#[test]
fn disconnect_takes_the_newest_original_and_keeps_later_edits() {
    let purser = Purser::empty();
    let file = |name: &str, entry: &str| format!("{{ \"mcpServers\": {{ \"{name}\": {entry} }} }}");
    let line = r#""command": "/bin/purser", "args": ["mcp", "editor", "--tool", "a"]"#;
    let original = r#"{ /* Mine */ "command": "new", "env": { "Z": "1", "KEY": "swordfish" } }"#;
    let disconnect = |present: String| {
        purser.write("mcp.json", &present);
        purser.run(&["disconnect", "cursor", "--file", "mcp.json"])
    };
    let connected = file("a", &format!("{{ {line} }}"));
    disconnect(connected.clone()).fails(1, &["still run Purser"]);
    assert_eq!(purser.read("mcp.json"), connected);

    purser.write("mcp.json.before-purser-9", &file("a", r#"{ "command": "old" }"#));
    purser.write("mcp.json.before-purser-10", &file("a", original));
    for name in ["a", "renamed"] {
        disconnect(file(name, &format!("{{ {line} }}"))).ok();
        assert_eq!(purser.read("mcp.json"), file(name, original));
    }
    let edited = format!(r#"{{ {line}, /* Later */ "disabled": true, "env": {{ "B": "2" }} }}"#);
    disconnect(file("a", &edited)).ok();
    let text = purser.read("mcp.json");
    let found: Value = jsonc_parser::parse_to_serde_value(&text, &Default::default()).unwrap();
    let env = json!({ "B": "2", "KEY": "swordfish", "Z": "1" });
    assert_eq!(found["mcpServers"]["a"], json!({ "command": "new", "disabled": true, "env": env }));
    assert_says(&text, &["/* Later */"]);
}

#[test]
fn servers_that_live_in_a_project_start_there() {
    let mut purser = Purser::new("");
    let _registry = purser.package_registry();
    python_project(&purser, "app");
    // This is pyenv's Python on a machine that has pyenv.
    let mut venv = Command::new("python3");
    venv.args(["-m", "venv", "--without-pip"]).arg(purser.path("app/.venv"));
    Running::spawn(venv).ok();
    let server = purser.read("app/server.py");
    let metadata = "# /// script\n# dependencies = ['extra']\n# ///\nimport extra";
    purser.write("app/alone.py", &format!("{metadata}\n{server}"));
    fs::create_dir_all(purser.path("app/node_modules/.bin")).unwrap();
    install_script(&purser.path("app/node_modules/.bin/own"), "exec python3 server.py");
    let lines = [
        ("in-venv", "uv run server.py"),
        ("inline", "uv run alone.py"),
        ("own", "npx own"),
        ("runner", "npx notes server.py"),
        ("shell", "bash -c 'cd ~/app && exec .venv/bin/python server.py'"),
    ];
    let entries = lines.map(|(name, line)| (name, json!({ "command": line })));
    purser.write("app/.mcp.json", &json!({ "mcpServers": Value::from_iter(entries) }).to_string());

    assert_says(&purser.run(&["import", "app/.mcp.json", "--agent", "editor"]).ok(), &["5 of 5"]);
    purser.up();
    for (tool, _) in lines {
        let script = "cat pyproject.toml; touch new 2>/dev/null || echo ' is read-only'";
        assert_eq!(purser.sh("editor", tool, script).ok().trim(), "[project] is read-only");
    }
}

#[test]
fn a_key_in_a_url_reaches_its_server_from_the_vault_and_a_named_port_is_open() {
    let (mut purser, path) = (Purser::new(""), "/s/Zk81xQ0pLm/mcp?team=a&api_key=swordfish");
    let script = format!(
        "from http_server import *
setattr(Handler, 'post' + '{path}'.replace('/', '_'), Handler.post_mcp)
server = ThreadingHTTPServer(('127.0.0.1', 0), Handler)
print(server.server_port, flush=True)
server.serve_forever()"
    );
    let mut python = Command::new("/usr/bin/python3");
    python.args(["-Bc", &script]).current_dir(PROGRAMS);
    let server = Running::spawn(python);
    let port = wait_for("its port", || Some(server.stdout().strip_suffix('\n')?.to_owned()));
    let origin = format!("http://127.0.0.1:{port}");
    python_project(&purser, "app");
    let file = json!({
        "far": { "url": format!("{origin}{path}") },
        "near": { "command": "python3 ~/app/server.py", "env": { "API": origin } },
    });
    purser.write("mcp.json", &file.to_string());

    let report = purser.run(&["import", "mcp.json"]).ok();
    purser.up();
    let processes = purser.running("far").process().descendants();
    assert_eq!(purser.call("editor", "far_echo", json!({ "text": "hi" })).ok(), "hi");
    let lines: String = processes.iter().map(|process| process.file("cmdline")).collect();
    let seen = format!("{report}{lines}{}{:?}", purser.read("purser.toml"), purser.journal());
    assert!(!seen.contains("swordfish") && !seen.contains("Zk81"), "{seen}");
    purser.running("near");
    assert_eq!(purser.sh("editor", "near", "curl -so /tmp/a -w '%{http_code}' $API").ok(), "405");
}

#[test]
fn a_server_that_would_list_its_tools_and_fail_its_calls_or_lose_its_data_is_not_added_so() {
    let purser = Purser::new("");
    purser.write(".aws/credentials", "");
    purser.write(".kube/config", "");
    let file = json!({
        "aws": { "command": "uvx notes", "env": { "AWS_PROFILE": "default" } },
        "azure": { "command": "npx @azure/mcp" },
        "docs": { "command": "uvx awslabs.aws-documentation-mcp-server" },
        "given": { "command": "npx mcp-server-kubernetes", "env": { "KUBECONFIG": "~/.kube/config" } },
        "kube": { "command": "npx mcp-server-kubernetes" },
        "window": { "command": "npx @modelcontextprotocol/server-puppeteer" },
        "sqlite": { "command": "uvx mcp-server-sqlite --db-path new.db" },
    });
    purser.write("mcp.json", &file.to_string());
    let report = purser.run(&["import", "mcp.json"]).ok();
    assert_says(&report, &["skipped  aws", "skipped  kube", "skipped  window", "4 of 7"]);
    assert_says(&report, &["added    sqlite\n         - it runs once for each project"]);
}

#[test]
fn a_bare_import_shows_every_clients_and_projects_servers_and_writes_nothing() {
    let purser = Purser::empty();
    purser.run(&["import"]).fails(1, &["purser import FILE"]);
    let list = |name: &str| json!({ name: { "command": "npx a", "env": { "KEY": "swordfish" } } });
    let projects = json!({ purser.path("far").to_str().unwrap(): {} });
    for (file, content) in [
        (".claude.json", json!({ "projects": projects })),
        (".config/zed/settings.json", json!({ "context_servers": list("of-zed") })),
        ("far/.mcp.json", json!({ "mcpServers": list("of-far") })),
        ("here/opencode.json", json!({ "mcp": list("of-here") })),
    ] {
        purser.write(file, &content.to_string());
    }
    purser.write(".cursor/mcp.json", "{");
    let mut import = purser.command(&["import"]);
    import.current_dir(purser.path("here"));
    let report = Running::spawn(import).ok();
    assert_says(&report, &["of-zed", "import zed\n", "of-far", "far/.mcp.json\n", "of-here"]);
    assert_says(&report, &[".cursor/mcp.json: line 1", "Nothing was changed"]);
    assert!(!report.contains("swordfish"));
    for made in [".config/purser", ".local", "here/.purser", "here/purser.toml"] {
        assert!(!purser.path(made).exists(), "{made}");
    }
}

#[test]
fn editors_that_open_together_share_one_daemon_which_outlives_them_until_down() {
    let purser = Purser::new(TOOLBOX);
    let _daemon = Detached(&purser);
    purser.run(&["connect", "cursor", "editor"]).ok();
    let file: Value = serde_json::from_str(&purser.read(".cursor/mcp.json")).unwrap();
    let entry = &file["mcpServers"]["purser"];
    let editors = [(); 5].map(|()| {
        let mut command = Command::new(entry["command"].as_str().unwrap());
        command.args(entry["args"].as_array().unwrap().iter().flat_map(Value::as_str));
        command.env_clear().current_dir("/");
        session(command)
    });
    for editor in editors {
        let has_answered = || editor.stdout().contains("\"tools\":[");
        wait_until("a list", || has_answered() || !editor.stderr().is_empty());
        assert_eq!((editor.stderr(), editor.process().descendants()), (String::new(), vec![]));
        editor.ok();
    }
    let container = purser.running("box").process();
    purser.logged("listening on");
    let is_start = |record: &&Value| record["message"].to_string().contains("listening on");
    assert_eq!(purser.journal().iter().filter(is_start).count(), 1);
    purser.run(&["up"]).fails(1, &["purser down"]);

    assert_eq!(purser.run(&["down"]).ok(), "the daemon has stopped");
    assert!(!container.is_alive());
    assert_eq!(purser.run(&["down"]).ok(), "no daemon is up");
}

#[test]
fn a_request_replaces_a_daemon_that_died_but_not_one_that_was_stopped() {
    let mut purser = Purser::start(TOOLBOX, &[]);
    let mut editor = session(purser.command(&["-c", "purser.toml", "mcp", "editor"]));
    wait_until("a list", || editor.stdout().contains("\"tools\":["));
    let call = |id, command| {
        let params = json!({ "name": "box_sh", "arguments": { "command": command } });
        format!(
            "{}\n",
            json!({ "jsonrpc": "2.0", "id": id, "method": "tools/call", "params": params })
        )
    };

    // Its error shows that the session has seen the daemon die. Until then any request is lost.
    editor.write(&call(3, "touch /shared/begun; sleep 600"));
    purser.wait_for_file("shared/begun");
    purser.down(Signal::KILL);
    let _daemon = Detached(&purser);
    wait_until("the lost call to fail", || editor.stdout().contains("\"error\":"));
    editor.write(&(call(4, "echo back") + &call(5, "echo back")));
    wait_until("both answers", || editor.stdout().matches("back").count() == 2);

    purser.run(&["down"]).ok();
    editor.write(&call(6, "echo back"));
    // No event shows that the daemon was not started, and the call fails only after 30 s.
    std::thread::sleep(std::time::Duration::from_secs(5));
    assert_eq!(purser.run(&["down"]).ok(), "no daemon is up");
}

#[test]
fn purser_mcp_says_why_its_daemon_cannot_start() {
    let (purser, taken) = (Purser::empty(), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    purser.write("a.toml", &format!("listen = '{}'\n[agents.a]", taken.local_addr().unwrap()));
    purser.run(&["-c", "a.toml", "mcp", "a"]).fails(1, &["cannot listen", "another `listen`"]);
}

#[test]
fn bash_completes_a_command_and_a_client() {
    let purser = Purser::empty();
    purser.write("script", &purser.run(&["completions", "bash"]).ok());
    let complete = r#". "$0"; COMP_WORDS=(purser "$@"); COMP_CWORD=$#
        _purser purser "${@: -1}" "${COMP_WORDS[-2]}"; echo "${COMPREPLY[@]}""#;
    for (words, expected) in [(&["impo"][..], "import"), (&["connect", "cur"], "cursor")] {
        let mut bash = Command::new("bash");
        bash.args(["-c", complete]).arg(purser.path("script")).args(words);
        assert_eq!(Running::spawn(bash).ok(), expected);
    }
}

#[test]
fn the_schema_has_just_the_keys_and_choices_that_the_config_takes() {
    let (purser, root) = (Purser::empty(), Path::new(env!("CARGO_MANIFEST_DIR")));
    let examples = fs::read_dir(root.join("config")).unwrap().map(|file| file.unwrap().path());
    let mut check = Command::new(fixture("venv").join("bin/python"));
    check.arg(root.join("tests/programs/schema_check.py")).arg(env!("CARGO_BIN_EXE_purser"));
    check.arg(root.join("tests/e2e/every_key.toml")).args(examples.filter(|it| it.is_file()));
    check.current_dir(purser.path(""));
    Running::spawn(check).ok();
}
