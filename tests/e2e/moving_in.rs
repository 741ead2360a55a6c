//! `import`, `connect`, a daemon that `purser mcp` starts, completions and the schema.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use crate::harness::{
    Detached, Purser, Registry, Running, Signal, as_windows_saves, assert_says, fixture, wait_until,
};

const TOOLBOX: &str = "[tools.box]\n$TOOL\n[agents.editor]\ntools = ['box']";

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

    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs/stdio_server.py");
    fs::copy(script, purser.path("shared/server.py")).unwrap();
    fs::copy(script.replace("stdio_server", "toolbox"), purser.path("shared/toolbox.py")).unwrap();
    purser.write("shared/pyproject.toml", "");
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
            "{{\n\t// Mine\n\t\"n\": 1.10,\n\t\"{key}\": {{\n\t\t\"box\": {{}}, // Old\n\t}},\n}}\n"
        )
    };
    let toml = "# Mine\nmodel = 'a' # Old\n\n[mcp_servers.box]\ncommand = 'a'\n".to_owned();
    let purser = Purser::new(TOOLBOX);
    for (client, file, old) in [
        ("claude-code", ".claude.json", json("mcpServers")),
        ("claude-desktop", ".config/Claude/claude_desktop_config.json", json("mcpServers")),
        ("codex", ".codex/config.toml", toml),
        ("cursor", ".cursor/mcp.json", json("mcpServers")),
        ("vscode", ".config/Code/User/mcp.json", json("servers")),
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
        assert_eq!(real.metadata().unwrap().permissions().mode() & 0o777, 0o640);

        purser.run(&["connect", client, "editor", "--replace"]).ok();
        assert!(!purser.read(file).contains("box"));
        assert_eq!(purser.read(&format!("shared/{client}.before-purser")), old);
        assert_eq!(purser.read(&format!("shared/{client}.before-purser-2")), new);
    }
}

#[test]
fn the_servers_of_claude_codes_projects_are_each_carried_over_and_then_replaced() {
    let purser = Purser::new("");
    let project = json!({ "mcpServers": {
        "files": { "command": "npx", "args": ["files", "."] },
        "same": { "command": "npx", "args": ["same"] },
        "old": { "command": "bash" },
    }});
    let folders = ["shared/a", "shared/b"].map(|it| purser.path(it).display().to_string());
    folders.iter().for_each(|folder| fs::create_dir(folder).unwrap());
    let file = json!({ "projects": { &folders[0]: project, &folders[1]: project } });
    purser.write(".claude.json", &file.to_string());

    assert_says(&purser.run(&["import", "claude-code"]).ok(), &["files as files-2", "3 of 4"]);
    assert_says(&purser.read("purser.toml"), &[&folders[0], &folders[1]]);
    let report = purser.run(&["connect", "claude-code", "editor", "--replace"]).ok();
    assert_says(&report, &["Removed its own files, same."]);
    let file: Value = serde_json::from_str(&purser.read(".claude.json")).unwrap();
    for folder in &folders {
        assert_eq!(file["projects"][folder]["mcpServers"], json!({ "old": { "command": "bash" } }));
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
    // Nothing tells that a start was not made, and the refusal takes 30 s.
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
