use std::collections::BTreeMap;
use std::fs;

use serde_json::{Map, json};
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

    fn write(&self, name: &str, text: &str) {
        let path = self.0.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    fn host(&self) -> Host {
        let (home, project) = (self.0.path().to_owned(), self.0.path().join("project"));
        Host {
            variables: [("MY_TOKEN".to_owned(), "plain".into())].into(),
            file: home.join("client/settings.json"),
            home: Some(home),
            folder: Some(project),
            is_of_project: false,
        }
    }

    fn servers(&self, file: &Value) -> Vec<Server> {
        servers(file, &self.host()).unwrap()
    }

    /// Each server that is not skipped, with its table on one line.
    fn carried(&self, file: &Value) -> Vec<String> {
        let tools = self.servers(file).into_iter().filter_map(|server| server.tool.ok());
        tools.map(|it| format!("{} {}", it.name, it.table.into_inline_table())).collect()
    }

    #[track_caller]
    fn expect_parts(&self, entry: Value, parts: &[&str]) {
        let read = self.read(entry);
        assert!(parts.iter().all(|part| read.contains(part)), "{read}");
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
        let mut merge = Merge::new(&path, config, vault).unwrap();
        for server in self.servers(&json!({ "mcpServers": { "t": entry } })) {
            merge.add(&agent, &mut server.tool.unwrap()).ok();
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
        json!({ "t": entry, "$schema": "a" }),
        json!({ "mcp": { "excluded": ["other"] }, "mcpServers": { "t": entry } }),
        json!({ "mcpServers": { "t": { "transport": entry } } }),
        json!({ "mcpServers": { "t": run("bash -lc 'export A=1 && exec npx -y notes 2>/dev/null'") } }),
        json!({ "context_servers": { "t": nested } }),
        json!({ "mcp": { "t": listed } }),
        json!({ "mcpServers": { "T": { "command": "env A=1 /opt/node/bin/npx --yes notes@latest" } } }),
        json!({ "mcpServers": { "t": run("CMD.EXE /c A=1 pnpm dlx notes") } }),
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
        r#"args = ["--api-key", "${ARG_API_KEY}", "--token=${ARG_TOKEN}", "--max-tokens", "9", "${ARG}", "${project}", "--key", "/H/key.json"]"#,
 r#"project = "rw""#,
        r#"volumes = ["/H/key.json:/H/key.json:ro"]"#,
        r#"secrets.T_ARG_API_KEY = { env = "ARG_API_KEY" }"#,
        r#"secrets.T_ARG_TOKEN = { env = "ARG_TOKEN" }"#,
        r#"secrets.T_ARG = { env = "ARG" }"#,
        "T_ARG_API_KEY is swordfish",
        "T_ARG_TOKEN is x",
        "T_ARG is postgres://me:pw@db/a",
        "- it can read /H/key.json",
        "- it runs once for each project that uses it, and can read and change that folder",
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
            r#"project = "ro""#,
            r#"project_path = "/data""#,
            r#"volumes = ["cache:/cache"]"#,
            r#"env.LEVEL = "info""#,
            r#"secrets.T_MY_TOKEN = { env = "MY_TOKEN" }"#,
            r#"secrets.T_TOKEN = { env = "TOKEN" }"#,
            "T_MY_TOKEN is plain",
            "T_TOKEN needs ${input:token}",
            "- its UNSET has no value here, and is left out",
            "- its volume cache starts empty; the files stay in Docker's volume",
            "- /run/a.sock is not mounted, since it leads out of the container",
            "- its option --cap-add is left out",
            "- its `autoApprove` is left out",
            "- it runs once for each project that uses it, and can read that folder",
        ],
    );
}

#[test]
fn a_remote_server_reads_the_same_directly_and_through_a_bridge() {
    let (url, home) = ("https://a.test/sse", Home::new());
    home.expect_parts(json!({ "type": "sse", "url": url }), &[r#"transport = "sse""#]);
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
        (run("docker run a/b sh -c 'serve $HOME/hunter2'"), "argument 3"),
        (run("docker exec -i db serve"), "only `docker run`"),
        (run("uvx --from git+https://hunter2@a.test/b b"), "with no login"),
        (run("uvx --index-url=https://hunter2@a.test b"), "--index-url"),
        (run("NPM_CONFIG_REGISTRY=https://hunter2@a.test npx b"), "registry settings"),
        (run("bash start.sh hunter2"), "through bash"),
        (run("bash -c 'echo hunter2 | npx b'"), "shell script"),
        (run("bash -c 'TOKEN=$(cat hunter2) npx b'"), "shell script"),
        (run("sh -c '. ./hunter2 && npx b'"), "shell script"),
        (run("npx git+ssh://hunter2@a.test/b"), "with no login"),
        (run("uvx --with 'c @ https://hunter2@a.test/c.whl' b"), "with no login"),
        (run("npx tsx /nowhere/hunter2.ts"), "script was not found"),
        (run("npx --no hunter2"), "node_modules"),
        (
            run("HTTPS_PROXY=http://hunter2@a.test npx mcp-remote https://b.test --enable-proxy"),
            "proxy",
        ),
        (run("/usr/bin/purser mcp editor"), "Purser itself"),
        (json!({ "url": "https://${MY_TOKEN}.a.test/hunter2" }), "secret in a place"),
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
                    secrets.T_TOKEN = { env = \"TOKEN\" }\n\
                    sleep_after = \"5m\"\nkeep_session = true\n\n# Who\n[agents.editor]\n\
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
    home.expect_parts(entry.clone(), &["skipped: ", "move the file to a folder of its own"]);
    home.write("memory/graph.jsonl", "");
    entry["env"] = json!({ "MEMORY_FILE_PATH": "~/memory/graph.jsonl" });
    home.expect_parts(entry, &[r#"volumes = ["/H/memory:/H/memory"]"#, "/H/memory/graph.jsonl"]);
}

#[test]
fn a_browser_is_set_up_for_a_container_unless_it_runs_elsewhere() {
    let home = Home::new();
    let no_sandbox = r#"PLAYWRIGHT_MCP_SANDBOX = "false""#;
    home.expect_parts(
        run("npx @playwright/mcp"),
        &[no_sandbox, "development server", "has no window", "for each project"],
    );
    home.expect_parts(run("npx @playwright/mcp --browser=webkit"), &["downloads webkit"]);
    home.expect_parts(run("npx @playwright/mcp --extension"), &["skipped: "]);
    let arguments = r#"args = ["--headless", "--chrome-arg=--no-sandbox"]"#;
    home.expect_parts(run("npx chrome-devtools-mcp"), &[arguments]);
    home.expect_parts(run("npx chrome-devtools-mcp --headless"), &[arguments]);
    let attached = home.read(run("npx chrome-devtools-mcp --browser-url=http://127.0.0.1:9222"));
    assert!(attached.contains("localhost:9222") && !attached.contains("sandbox"), "{attached}");
}

#[test]
fn a_secret_with_an_empty_default_is_asked_for_and_a_setting_stays_empty() {
    let home = Home::new();
    home.expect(
        run("API_KEY=${UNSET:-} PLACE=${UNSET:-} npx notes"),
        &[
            r#"package = "npm:notes""#,
            r#"env.PLACE = """#,
            r#"secrets.T_API_KEY = { env = "API_KEY" }"#,
            "T_API_KEY needs ${UNSET}",
        ],
    );
    let headers = json!({ "Authorization": "Bearer ${UNSET:-}" });
    home.expect_parts(
        json!({ "url": "https://a.test", "headers": headers }),
        &[r#"prefix = "Bearer ""#, "T_AUTHORIZATION needs ${UNSET}"],
    );
}

#[test]
fn variables_with_no_braces_and_files_are_filled_in() {
    let home = Home::new();
    home.write("client/token", "from-a-file\n");
    let mut entry = run("npx notes $HOME/project/build");
    entry["env"] = json!({ "A": "{file:./token}", "B": "id:$MY_TOKEN", "PASSWORD": "pa$SWORD" });
    entry["env_vars"] = json!(["MY_TOKEN", { "name": "OTHER", "source": "local" }]);
    home.expect_parts(
        entry,
        &[
            r#"volumes = ["/H/project/build:/H/project/build"]"#,
            "T_A is from-a-file\n",
            "T_B is id:plain\n",
            "T_PASSWORD is pa$SWORD\n",
            "T_MY_TOKEN is plain\n",
            "T_OTHER needs ${OTHER}\n",
        ],
    );
}

#[test]
fn a_server_that_is_switched_off_outside_its_entry_is_skipped() {
    let (home, both) = (Home::new(), json!({ "no": run("npx a"), "yes": run("npx b") }));
    let only_yes = [r#"yes { package = "npm:b" }"#];
    for file in [
        json!({ "projects": { "/a": { "mcpServers": both, "disabledMcpServers": ["no"] } } }),
        json!({ "mcpServers": both, "projects": { "/a": { "disabledMcpServers": ["no"] } } }),
        json!({ "mcpServers": both, "mcp": { "excluded": ["no"] } }),
        json!({ "mcpServers": both, "mcp": { "allowed": ["yes"] } }),
        json!({ "mcp": both, "tools": { "no*": false } }),
        json!({ "mcp": both, "tools": { "*": false, "yes_*": true } }),
        json!({ "mcp": both, "permission": { "no_*": "deny", "yes_*": "ask" } }),
    ] {
        assert_eq!(home.carried(&file), only_yes, "{file}");
    }
    let tools = json!({ "no_*": false, "no_read": true, "yes_drop": false });
    assert_eq!(
        home.carried(&json!({ "mcp": both, "tools": tools })),
        [
            r#"no { package = "npm:a", allow = ["read"] }"#,
            r#"yes { package = "npm:b", deny = ["drop"] }"#,
        ]
    );

    let file = json!({ "mcpServers": both });
    home.write("project/.claude/settings.local.json", r#"{ "disabledMcpjsonServers": ["no"] }"#);
    let host = Host { file: home.0.path().join("project/.mcp.json"), ..home.host() };
    let carried: Vec<_> = servers(&file, &host).unwrap().iter().map(|it| it.tool.is_ok()).collect();
    assert_eq!(carried, [false, true]);
    home.write("client/mcp-server-enablement.json", r#"{ "no": { "enabled": false } }"#);
    assert_eq!(home.carried(&file), only_yes);
}

#[test]
fn npx_runs_the_projects_own_program_before_any_from_the_registry() {
    let home = Home::new();
    home.write("project/package.json", r#"{ "devDependencies": { "absent": "file:../absent" } }"#);
    home.write("project/node_modules/.bin/serve", "");
    let manifest = r#"{ "version": "1.0.0", "bin": { "serve": "a.js" } }"#;
    home.write("project/node_modules/@acme/notes/package.json", manifest);
    for line in ["npx serve", "npx -y @acme/notes@1.0.0", "pnpm exec serve"] {
        home.expect_parts(
            run(line),
            &[
                r#"command = ["/H/project/node_modules/.bin/serve"]"#,
                r#"workdir = "/H/project""#,
                r#"volumes = ["/H/project:/H/project:ro"]"#,
            ],
        );
    }
    for line in ["npx @acme/notes@2.0.0", "npx @acme/notes@latest", "pnpm dlx @acme/notes"] {
        home.expect_parts(run(line), &[r#"package = "npm:@acme/notes"#]);
    }
    home.expect_parts(run("npx absent"), &["skipped", "not installed"]);
}

#[test]
fn a_script_that_a_package_runs_gets_its_project() {
    Home::new().expect(
        run("npx tsx build/index.js --framework next.js"),
        &[
            r#"package = "npm:tsx""#,
            r#"args = ["/H/project/build/index.js", "--framework", "next.js"]"#,
            r#"workdir = "/H/project""#,
            r#"project = "ro""#,
            r#"volumes = ["/H/project:/H/project:ro"]"#,
            "- it can read /H/project",
            "- it runs once for each project that uses it, and can read that folder",
        ],
    );
}

#[test]
fn repositories_further_packages_and_a_python_version_are_carried_over() {
    let home = Home::new();
    let on_github = r#"package = "npm:git+https://github.com/acme/notes#v1""#;
    home.expect(run("npx -y github:acme/notes#v1"), &[on_github]);
    home.expect(run("npx acme/notes#v1"), &[on_github]);
    home.expect(
        run("uvx --from 'notes @ git+https://a.test/b@main' serve"),
        &[r#"package = "pypi:git+https://a.test/b@main""#, r#"command = ["serve"]"#],
    );
    home.expect(
        run("uvx -p cpython@3.12 --with 'a[x,y]>=1,<2,b' notes>=3"),
        &[
            r#"package = "pypi:notes""#,
            r#"with = ["notes>=3", "a[x,y]>=1,<2", "b"]"#,
            r#"python = "3.12""#,
        ],
    );
}

#[test]
fn uv_run_with_no_venv_installs_what_the_script_the_project_or_the_options_list() {
    let home = Home::new();
    let manifest = "[project]\nrequires-python = '>=3.11'\ndependencies = ['a>=1', 'b']\n";
    home.write("py/pyproject.toml", manifest);
    home.write("py/main.py", "");
    home.write("py/alone.py", "# /// script\r\n# dependencies = [\r\n#   'c',\r\n# ]\r\n# ///\r\n");
    home.expect_parts(run("uv --directory ~/py run --frozen main.py"), &[
        "package = \"pypi:a\"\nwith = [\"a>=1\", \"b\"]\npython = \">=3.11\"\ncommand = [\"python\"]\n\
         args = [\"/H/py/main.py\"]\nworkdir = \"/H/py\"\nvolumes = [\"/H/py:/H/py:ro\"]\n",
    ]);
    home.expect_parts(run("uv run ~/py/alone.py"), &["package = \"pypi:c\"\ncommand"]);
    home.expect(
        run("uv run --with notes --python 3.10 serve"),
        &[r#"package = "pypi:notes""#, r#"python = "3.10""#, r#"command = ["serve"]"#],
    );
    home.write("py/pyproject.toml", &format!("{manifest}[build-system]"));
    home.expect_parts(run("uv run --directory ~/py serve"), &["skipped", "uv sync"]);
}

#[test]
fn a_venv_gets_the_python_that_it_was_made_from() {
    let (home, python) = (Home::new(), ".pyenv/versions/3.12.1");
    for file in [&format!("{python}/bin/python3"), &format!("{python}/lib/a"), "py/pyproject.toml"]
    {
        home.write(file, "");
    }
    home.write("py/.venv/pyvenv.cfg", "");
    home.write("py/.venv/bin/serve", "");
    let (real, link) = (format!("{python}/bin/python3"), "py/.venv/bin/python");
    std::os::unix::fs::symlink(home.0.path().join(real), home.0.path().join(link)).unwrap();
    let volumes = format!(
        r#"["/H/py:/H/py:ro", "/H/{python}/bin:/H/{python}/bin:ro", "/H/{python}/lib:/H/{python}/lib:ro"]"#
    );
    for line in ["uv run --project ~/py serve", "~/py/.venv/bin/serve"] {
        home.expect_parts(run(line), &[r#"command = ["/H/py/.venv/bin/serve"]"#, &volumes]);
    }
}

#[test]
fn a_key_in_a_url_goes_to_the_vault_and_a_harmless_path_or_query_stays() {
    let home = Home::new();
    for url in [
        "https://a.test/mcp?project_ref=abcdefghijklmnopqrst&read_only=true",
        "https://a2024b.test/v1beta1/context7/auth/mcp/",
    ] {
        assert!(home.read(json!({ "url": url })).starts_with(&format!("url = \"{url}\"\n-")));
    }
    for (url, written, secret) in [
        ("a.test/mcp?apiKey=cat&a=b", "a.test/mcp?apiKey=${URL_APIKEY}&a=b", "is cat"),
        ("a.test/s/Zk81xQ0pLm==/mcp", "a.test/s/${URL}/mcp", "is Zk81xQ0pLm=="),
        ("a.test/qk3vnwzx7tbp/mcp", "a.test/${URL}/mcp", "is qk3vnwzx7tbp"),
        ("a.test/?k=qKvNwzXtbPrs", "a.test/?k=${URL_K}", "is qKvNwzXtbPrs"),
        ("a.test/token/cat/mcp", "a.test/token/${URL}/mcp", "is cat"),
        ("a.test?Zk81xQ0pLm==", "a.test?${URL}", "is Zk81xQ0pLm=="),
        ("a.test/${MY_TOKEN}/mcp", "a.test/${URL}/mcp", "is plain"),
        ("a.test/?k=${input:key}", "a.test/?k=${URL_K}", "needs ${input:key}"),
        ("me:c%40t@a.test/mcp", "a.test/mcp", "T_AUTHORIZATION is bWU6Y0B0"),
    ] {
        let entry = json!({ "url": format!("https://{url}") });
        home.expect_parts(entry.clone(), &[&format!("url = \"https://{written}\"\n"), secret]);
        assert!(home.merge("", &[], &entry).0.contains("bind.T_"), "{url}");
    }
}

#[test]
fn oauth_settings_are_carried_over_from_a_client_and_from_mcp_remote() {
    let home = Home::new();
    let oauth = json!({ "clientId": "me", "clientSecret": "${MY_TOKEN}", "scopes": ["a", "b"], "callbackPort": 3118 });
    let direct = json!({ "url": "https://a.test", "oauth": oauth });
    let bridge = json!({ "command": "npx", "env": { "KEY": "plain" }, "args": [
        "mcp-remote", "--auth-timeout", "60", "https://a.test", "9696", "--host", "127.0.0.1",
        "--static-oauth-client-info", r#"{"client_id":"me","client_secret":"${KEY}"}"#,
        "--static-oauth-client-metadata", r#"{"scope":"a b"}"#, "--authorize-param", "audience=x",
        "--authorization-server", "https://sso.test",
    ]});
    home.expect_parts(direct.clone(), &["oauth.callback_port = 3118"]);
    home.expect_parts(
        bridge.clone(),
        &[
            r#"oauth.callback_url = "http://127.0.0.1:9696/oauth/callback""#,
            r#"oauth.parameters = { audience = "x" }"#,
            r#"oauth.issuer = "https://sso.test""#,
        ],
    );
    for entry in [direct, bridge] {
        let settings =
            [r#"oauth.client_id = "me""#, r#"oauth.scopes = ["a", "b"]"#, "`purser login t`"];
        home.expect_parts(entry.clone(), &settings);
        let (config, deposits) = home.merge("", &[], &entry);
        assert_eq!(deposits, ["t/oauth-client-secret=plain"]);
        assert!(!config.contains("plain"), "{config}");
        assert_eq!(home.merge("", &[("t/oauth-client-secret", "other")], &entry).0, "");
    }
}

#[test]
fn the_authorities_of_mcp_remote_are_kept_and_its_other_variables_are_reported() {
    let line = "NODE_EXTRA_CA_CERTS=../key.json DEBUG=1 npx mcp-remote --header A:b https://a.test";
    Home::new().expect_parts(
        run(line),
        &["url = \"https://a.test\"\nca_file = \"/H/key.json\"\n", "its DEBUG is left out"],
    );
}

#[test]
fn the_proxy_of_mcp_remote_is_carried_over_only_if_it_is_the_hosts_too() {
    let entry = run("https_proxy=http://p.test:1 npx mcp-remote https://a.test --enable-proxy");
    let file = json!({ "mcpServers": { "t": entry } });
    let read = |proxy: &str| {
        let mut host = Home::new().host();
        host.variables.insert("HTTPS_PROXY".into(), proxy.into());
        let tool = servers(&file, &host).unwrap().remove(0).tool;
        tool.map_or_else(|why| format!("skipped: {why}"), |tool| tool.notes.concat())
    };
    assert!(read("http://p.test:1").contains("it uses the daemon's https_proxy"));
    assert!(read("http://q.test:1").starts_with("skipped: it has a proxy of its own"));
}

#[test]
fn a_port_of_this_machine_that_an_entry_names_is_opened_to_its_tool() {
    let home = Home::new();
    for (line, address) in [
        ("npx db postgresql://me:pw@localhost/a", Some("localhost:5432")),
        ("URL=http://127.0.0.1:5678/a npx db", Some("localhost:5678")),
        ("PGHOST=10.0.0.7 PGPORT=5433 npx db", Some("10.0.0.7:5433")),
        ("docker run a/b redis://host.docker.internal", Some("host.docker.internal:6379")),
        ("docker run --network host a/b localhost:81", Some("localhost:81")),
        ("docker run a/b localhost:81", None),
        ("REDIRECT_URI=http://localhost:3000 npx db --host 127.0.0.1 --port 80", None),
        ("npx db https://localhost.a.test:81", None),
    ] {
        let read = home.read(run(line));
        let network = read.lines().find_map(|line| line.strip_prefix("network = "));
        assert_eq!(
            network,
            address.map(|it| format!(r#"["public", "{it}"]"#)).as_deref(),
            "{line}"
        );
    }
}

#[test]
fn a_server_that_works_on_the_users_folder_follows_the_project_from_wherever_it_is_imported() {
    let home = Home::new();
    for (line, table) in [
        ("npx a .", r#"package = "npm:a", args = ["."], project = "rw""#),
        ("npx a --db ./a.db", r#"package = "npm:a", args = ["--db", "./a.db"], project = "rw""#),
        (
            "npx a --in=${workspaceFolder}/build",
            r#"package = "npm:a", args = ["--in=${project}/build"], project = "rw""#,
        ),
        ("bash -c 'cd $PWD && npx a'", r#"package = "npm:a", project = "rw""#),
        ("uvx mcp-server-git", r#"package = "pypi:mcp-server-git", project = "rw""#),
        (
            "python -m mcp_server_git",
            r#"image = "host", command = ["python3"], args = ["-m", "mcp_server_git"], project = "rw""#,
        ),
        ("npx task-master-ai@latest", r#"package = "npm:task-master-ai", project = "rw""#),
        ("npx @eslint/mcp", r#"package = "npm:@eslint/mcp", project = "ro""#),
        (
            "docker run --mount type=bind,src=${workspaceFolder},dst=/w a/b",
            r#"image = "a/b", project = "rw", project_path = "/w""#,
        ),
        (
            "docker run -v $PWD:$PWD -w $PWD a/b $PWD",
            r#"image = "a/b", args = ["${project}"], project = "rw""#,
        ),
    ] {
        for host in [home.host(), Host { folder: None, ..home.host() }] {
            let tool = servers(&json!({ "t": run(line) }), &host).unwrap().remove(0).tool.unwrap();
            assert_eq!(tool.table.into_inline_table().to_string(), format!("{{ {table} }}"));
        }
        assert!(home.merge("", &[], &run(line)).0.contains("project = "), "{line}");
    }
}

#[test]
fn a_server_that_names_a_fixed_folder_gets_no_project() {
    let home = Home::new();
    let of_project = Host { is_of_project: true, ..home.host() };
    for (line, host) in [
        ("npx @modelcontextprotocol/server-filesystem ~/project/build", home.host()),
        ("uvx mcp-server-git --repository ~/project", home.host()),
        ("bash -c 'cd ~/project/build && npx a . $PWD'", home.host()),
        ("npx a --key ./package.json", home.host()),
        ("npx a ${workspaceFolder}/build ./package.json", of_project),
    ] {
        let tool = servers(&json!({ "t": run(line) }), &host).unwrap().remove(0).tool.unwrap();
        assert!(
            tool.table.contains_key("volumes") && !tool.table.contains_key("project"),
            "{line}"
        );
    }
}

#[test]
fn the_project_in_a_place_that_the_daemon_does_not_fill_needs_an_import_from_there() {
    let host = Host { folder: None, ..Home::new().host() };
    for entry in [
        json!({ "url": "https://a.test", "headers": { "X-Folder": "${workspaceFolder}" } }),
        run("KEY=${workspaceFolder}/key npx a ."),
        run("docker run -v ${workspaceFolder}/data:/data a/b"),
        run("uv run --directory ${workspaceFolder} python -m a"),
    ] {
        let why = servers(&json!({ "t": entry }), &host).unwrap().remove(0).tool.err().unwrap();
        assert!(why.0.contains("import from the project's folder"), "{why}");
    }
}
