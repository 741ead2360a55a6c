use std::collections::BTreeMap;
use std::fs;

use serde_json::json;
use tempfile::TempDir;

use super::*;

/// A home folder, with a project in it.
struct Home(TempDir);

impl Home {
    fn new() -> Self {
        let home = Self(TempDir::new().unwrap());
        fs::create_dir_all(home.0.path().join("project/build")).unwrap();
        for file in ["key.json", "project/package.json", "project/build/index.js"] {
            fs::write(home.0.path().join(file), "").unwrap();
        }
        fs::write(home.0.path().join("project/.env"), "# a\r\nexport TOKEN=\"a b\" # c\r\n")
            .unwrap();
        home
    }

    fn servers(&self, file: &Value) -> Vec<Server> {
        let variables = [("MY_TOKEN".to_owned(), "plain".to_owned())].into();
        let (home, project) = (self.0.path().to_owned(), self.0.path().join("project"));
        servers(file, &Host { variables, home: Some(home), project: Some(project) }).unwrap()
    }

    /// The tool's table, its secrets and its notes, a line each; or why it is skipped.
    fn read(&self, entry: Value) -> String {
        let text = match self.servers(&json!({ "mcpServers": { "t": entry } })).remove(0).tool {
            Err(reason) => format!("skipped: {reason}"),
            Ok(Tool { table, secrets, notes, .. }) => {
                let secrets = secrets.iter().map(|Credential { name, value, .. }| match value {
                    Ok(value) => format!("{name} is {}\n", value.expose_text()),
                    Err(gap) => format!("{name} needs {gap}\n"),
                });
                let notes = notes.iter().map(|note| format!("- {note}\n"));
                [table.to_string()].into_iter().chain(secrets).chain(notes).collect()
            }
        };
        text.replace(self.0.path().to_str().unwrap(), "/H")
    }

    #[track_caller]
    fn expect(&self, entry: Value, lines: &[&str]) {
        assert_eq!(self.read(entry).lines().collect::<Vec<_>>(), lines);
    }

    /// The new config, and what the vault is given.
    fn merge(&self, config: &str, vault: &[(&str, &str)], entry: &Value) -> (String, Vec<String>) {
        let (path, agent) = (self.0.path().join("purser.toml"), "editor".parse().unwrap());
        let held = |(key, it): &(&str, &str)| (key.parse().unwrap(), Some(Secret::from_text(it)));
        let vault: BTreeMap<_, _> = vault.iter().map(held).collect();
        let mut merge = Merge::new(&path, config, &agent, vault).unwrap();
        for server in self.servers(&json!({ "mcpServers": { "t": entry } })) {
            merge.add(&mut server.tool.unwrap()).ok();
        }
        crate::config::load_text(&path, &merge.text()).unwrap();
        let deposits = merge.deposits.iter().map(|(key, it)| format!("{key}={}", it.expose_text()));
        (merge.text(), deposits.collect())
    }
}

fn run(line: &str) -> Value {
    let words = shlex::split(line).unwrap();
    json!({ "command": words[0], "args": words[1..] })
}

#[test]
fn every_clients_spelling_of_one_server_reads_the_same() {
    let entry = json!({ "command": "npx", "args": ["-y", "notes"], "env": { "A": 1 } });
    let nested = json!({ "command": { "path": "npx", "args": ["notes"], "env": { "A": "1" } } });
    let listed =
        json!({ "type": "local", "command": ["npx", "notes"], "environment": { "A": "1" } });
    let home = Home::new();
    for file in [
        json!({ "mcpServers": { "t": entry } }),
        json!({ "inputs": [], "servers": { "t": entry } }),
        json!({ "mcp": { "inputs": [], "servers": { "t": entry } } }),
        json!({ "mcp_servers": { "t": entry } }),
        json!({ "mcpServers": { "t": entry }, "projects": { "/a": { "mcpServers": { "t": entry } } } }),
        json!({ "context_servers": { "t": nested } }),
        json!({ "mcp": { "t": listed } }),
        json!({ "mcpServers": { "T": { "command": "env A=1 /opt/node/bin/npx --yes notes@latest" } } }),
        json!({ "mcpServers": { "t": run("cmd /c A=1 pnpm dlx notes") } }),
    ] {
        let [Server { tool: Ok(tool), .. }] = &home.servers(&file)[..] else { panic!("{file}") };
        assert_eq!(tool.table.to_string(), "package = \"npm:notes\"\nenv.A = \"1\"\n", "{file}");
        assert_eq!((&*tool.name, &tool.notes), ("t", &vec![]));
    }
}

#[test]
fn names_are_made_valid_and_kept_apart() {
    let names = ["My Notes", "my_notes", "io.github.upstash/context7", "笔记"];
    let list: Map<_, _> = names.iter().map(|it| (it.to_string(), run("npx notes"))).collect();
    let servers = Home::new().servers(&json!({ "servers": list }));
    let names: Vec<_> = servers.into_iter().map(|it| it.tool.unwrap().name).collect();
    assert_eq!(names, ["my-notes", "context7", "my-notes-2", "tool"]);
}

#[test]
fn a_packages_secrets_leave_its_arguments_and_its_paths_are_mounted() {
    let line = "uvx -q --from notes[cli]==1.0 serve --api-key swordfish --token=x --max-tokens 9 \
                postgres://me:pw@db/a ${workspaceFolder} --key ~/key.json";
    Home::new().expect(run(line), &[
        r#"package = "pypi:notes[cli]==1.0""#,
        r#"command = ["serve"]"#,
        r#"args = ["--api-key", "${ARG_API_KEY}", "--token=${ARG_TOKEN}", "--max-tokens", "9", "${ARG}", "/H/project", "--key", "/H/key.json"]"#,
        r#"volumes = ["/H/project:/H/project", "/H/key.json:/H/key.json:ro"]"#,
        r#"secrets.T_ARG_API_KEY = { env = "ARG_API_KEY" }"#,
        r#"secrets.T_ARG_TOKEN = { env = "ARG_TOKEN" }"#,
        r#"secrets.T_ARG = { env = "ARG" }"#,
        "T_ARG_API_KEY is swordfish",
        "T_ARG_TOKEN is x",
        "T_ARG is postgres://me:pw@db/a",
        "- it can read and change /H/project",
        "- it can read /H/key.json",
    ]);
}

#[test]
fn secrets_are_told_from_settings_by_their_name_or_their_shape() {
    let is_secret = |pair: &str| {
        let (name, value) = pair.split_once('=').unwrap();
        secrecy::is_secret(name, &value.into())
    };
    for pair in [
        "PGPASSWORD=cat",
        "apiKey=cat",
        "GITHUB_PAT=cat",
        "A=ghp_16C7e42F292c6912E7710c8",
        "A=redis://:cat@cache",
        "A=https://a.test/?api_key=cat",
        "A=https://a.test/hooks/T0AB12CD3/x",
        "A=Server=db;Password=cat",
        r#"A={"Authorization": "cat"}"#,
    ] {
        assert!(is_secret(pair), "{pair}");
    }
    for pair in
        ["AUTH_TYPE=basic", "USE_AUTH=true", "REGION=us-east-1", "A=https://acme2024.test/api/v4"]
    {
        assert!(!is_secret(pair), "{pair}");
    }
}

#[test]
fn docker_run_becomes_an_image_with_only_the_variables_that_it_passes_on() {
    let line = "docker run -it --rm -e TOKEN -e MY_TOKEN -eLEVEL=info -e UNSET --memory=512m \
                -v ${PWD}:/data:ro,z --mount type=volume,src=cache,dst=/cache -v /run/a.sock:/a \
                --cap-add NET_ADMIN --entrypoint serve acme/notes:1 --root /data";
    let mut entry = run(line);
    entry["env"] = json!({ "TOKEN": "${input:token}", "DOCKER_HOST": "elsewhere" });
    entry["autoApprove"] = json!(["read"]);
    Home::new().expect(
        entry,
        &[
            r#"image = "acme/notes:1""#,
            r#"memory = "512m""#,
            r#"command = ["serve"]"#,
            r#"args = ["--root", "/data"]"#,
            r#"volumes = ["/H/project:/data:ro", "cache:/cache"]"#,
            r#"env.LEVEL = "info""#,
            r#"secrets.T_MY_TOKEN = { env = "MY_TOKEN" }"#,
            r#"secrets.T_TOKEN = { env = "TOKEN" }"#,
            "T_MY_TOKEN is plain",
            "T_TOKEN needs ${input:token}",
            "- its UNSET has no value here, and is left out",
            "- it can read /H/project",
            "- its volume cache starts empty; Docker's keeps its files",
            "- /run/a.sock is not mounted, since it leads out of the container",
            "- its option --cap-add is left out",
            "- its `autoApprove` is left out",
        ],
    );
}

#[test]
fn a_remote_server_reads_the_same_directly_and_through_a_bridge() {
    let (url, home) = ("https://a.test/sse", Home::new());
    let mut bridge = run(
        "npx mcp-remote https://a.test/sse --header Authorization:${AUTH} --header 'X-Team: a'",
    );
    bridge["env"] = json!({ "AUTH": "Bearer plain" });
    for entry in [
        json!({ "serverUrl": url, "headers": { "Authorization": "Bearer plain", "X-Team": "a" } }),
        json!({ "url": url, "bearer_token_env_var": "MY_TOKEN", "http_headers": { "X-Team": "a" } }),
        bridge,
    ] {
        home.expect(
            entry,
            &[
                r#"url = "https://a.test/sse""#,
                r#"transport = "sse""#,
                r#"headers.X-Team = "a""#,
                r#"secrets.T_AUTHORIZATION = { header = "Authorization", prefix = "Bearer " }"#,
                "T_AUTHORIZATION is plain",
            ],
        );
    }
}

#[test]
fn a_script_of_this_machine_gets_its_project_read_only() {
    let mut entry = run("node build/index.js");
    entry["envFile"] = json!("${workspaceFolder}/.env");
    let read = Home::new().read(entry);
    for part in ["[\"/H/project/build/index.js\"]", "[\"/H/project:/H/project:ro\"]", "is a b\n"] {
        assert!(read.contains(part), "{read}");
    }
}

#[test]
fn what_cannot_be_carried_over_says_why_and_quotes_no_secret() {
    let home = Home::new();
    for (entry, why) in [
        (run("docker run acme/db postgres://me:hunter2@db"), "process list"),
        (run("docker exec -i db serve"), "only `docker run`"),
        (run("uvx --from git+https://hunter2@a.test/b b"), "no plain name"),
        (run("uvx --index-url=https://hunter2@a.test b"), "--index-url"),
        (run("NPM_CONFIG_REGISTRY=https://hunter2@a.test npx b"), "registry settings"),
        (run("bash -c 'TOKEN=hunter2 serve'"), "through bash"),
        (run("/usr/bin/purser mcp editor"), "Purser itself"),
        (json!({ "url": "https://a.test/mcp?key=hunter2" }), "URL"),
        (json!({ "command": "npx", "args": "hunter2" }), "not a list"),
        (json!({ "command": "", "args": ["hunter2"] }), "neither a command nor a URL"),
        (json!({ "command": "npx b", "disabled": true }), "switched off"),
    ] {
        let read = home.read(entry);
        assert!(read.starts_with("skipped") && read.contains(why), "{read}");
        assert!(!read.contains("hunter2"), "{read}");
    }
}

#[test]
fn a_merge_keeps_comments_and_other_values_and_a_second_changes_nothing() {
    let config = "# Mine\n[tools.old] # first\nimage = 'a/b'\n\n# Who\n[agents.editor]\n\
                  tools = ['old'] # mine\n# End\n";
    let (home, entry) = (Home::new(), run("TOKEN=new npx notes"));
    let (merged, deposits) = home.merge(config, &[("t/TOKEN", "other")], &entry);
    let expected = "# Mine\n[tools.old] # first\nimage = 'a/b'\n\n[tools.t]\npackage = \"npm:notes\"\n\
                    secrets.T_TOKEN = { env = \"TOKEN\" }\n\n# Who\n[agents.editor]\n\
                    tools = ['old', \"t\"] # mine\nbind.T_TOKEN = \"t/TOKEN-2\"\n# End\n";
    assert_eq!((&*merged, deposits), (expected, vec!["t/TOKEN-2=new".to_owned()]));
    assert_eq!(home.merge(&merged, &[("t/TOKEN-2", "rotated")], &entry), (merged.clone(), vec![]));
    assert_eq!(home.merge(&merged, &[], &run("TOKEN=new npx other")), (merged, vec![]));
}

#[test]
fn an_agent_keeps_its_templates_tools_however_its_table_is_written() {
    for agent in ["agents = { editor = { template = 'a' } }", "agents.editor.template = 'a'"] {
        let config =
            format!("{agent}\ntools = {{ old.image = 'a/b' }}\n[templates.a]\ntools = ['old']");
        let (merged, _) = Home::new().merge(&config, &[], &run("TOKEN=new npx notes"));
        let editor = &merged.parse::<toml::Table>().unwrap()["agents"]["editor"];
        assert_eq!(editor["tools"], vec!["old", "t"].into());
        assert_eq!(editor["bind"]["T_TOKEN"], "t/TOKEN".into());
    }
}

#[test]
fn the_config_takes_a_remote_server_with_its_header_and_its_lists_of_tools() {
    let entry = json!({
        "url": "https://a.test/mcp", "bearer_token_env_var": "MY_TOKEN",
        "enabled_tools": ["read"], "disabled_tools": ["write"], "tool_timeout_sec": 60.0,
    });
    let (merged, deposits) = Home::new().merge("", &[], &entry);
    assert_eq!(deposits, ["t/AUTHORIZATION=plain"]);
    for line in ["allow = [\"read\"]", "deny = [\"write\"]", "timeout = \"60s\""] {
        assert!(merged.contains(line), "{merged}");
    }
}

#[test]
fn a_server_that_saves_beside_its_code_gets_a_volume_unless_it_has_a_file_already() {
    let (home, mut entry) = (Home::new(), run("npx -y @modelcontextprotocol/server-memory"));
    let in_volume = [
        r#"package = "npm:@modelcontextprotocol/server-memory""#,
        r#"volumes = ["t-data:/data"]"#,
        r#"env.MEMORY_FILE_PATH = "/data/memory.jsonl""#,
        "- it saves memory.jsonl in the volume t-data, which starts empty",
    ];
    home.expect(entry.clone(), &in_volume);
    home.merge("", &[], &entry);
    entry["env"] = json!({ "MEMORY_FILE_PATH": "~/not-yet.json" });
    home.expect(entry.clone(), &in_volume);

    entry["env"] = json!({ "MEMORY_FILE_PATH": "~/key.json" });
    let read = home.read(entry);
    assert!(read.contains("/H/key.json:/H/key.json") && read.contains("not replace it"), "{read}");
}
