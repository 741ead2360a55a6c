//! The real coding agents, unmodified, against `tests/programs/model.py` at their makers' host names.

mod claude_code;
mod codex;

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, chown};
use std::process::Command;

use serde_json::json;

use crate::harness::{Internet, Purser, Running, assert_says, fixture, wait_until};

const KEY: &str = "sk-test-0123456789abcdefR3alValu3";

const MODEL: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs/model.py");

const HOSTS: [&str; 6] = [
    "api.openai.com",
    "api.anthropic.com",
    "platform.claude.com",
    "generativelanguage.googleapis.com",
    "api.githubcopilot.com",
    "gateway.test",
];

/// A folder whose daemon reaches only the mock, in a network namespace of the test's own.
struct World {
    purser: Purser,
    model: Running,
    _internet: Internet,
}

impl World {
    /// The state folder starts with the packages that `tests/agents` has installed under this name.
    fn new(installed: &str) -> Self {
        let (_internet, purser) = (Internet::enter(), Purser::empty());
        let mut hosts = File::options().append(true).open("/etc/hosts").unwrap();
        writeln!(hosts, "11.0.0.1 {}", HOSTS.join(" ")).unwrap();
        purser.certify(&HOSTS.map(|host| format!("DNS:{host}")).join(","));
        let mut model = Command::new("/usr/bin/python3");
        model.args([MODEL, KEY, "cert.pem", "key.pem"]).current_dir(purser.path(""));
        let model = Running::spawn(model);
        wait_until("the model to listen", || model.stdout().ends_with('\n'));
        let world = Self { purser, model, _internet };
        world.install(installed, ".purser");
        world
    }

    fn install(&self, installed: &str, state: &str) {
        let images = fixture(&format!("agents/{installed}")).join(".purser/images");
        fs::create_dir_all(self.purser.path(state)).unwrap();
        let mut copy = Command::new("cp");
        copy.args(["-a", "--reflink=auto"]).arg(images).arg(self.purser.path(state));
        Running::spawn(copy).ok();
    }

    /// Starts a file of `config/` with this text added, and every one of these vault keys set.
    fn start_example(&mut self, name: &str, added: &str, vault: &[(&str, &str)]) {
        let example = format!("{}/config/{name}", env!("CARGO_MANIFEST_DIR"));
        self.purser.configure(&(fs::read_to_string(example).unwrap() + added));
        vault.iter().for_each(|(key, value)| self.purser.vault_set(key, value));
        self.purser.up();
    }

    #[track_caller]
    fn order(&self, agent: &str, order: &str) -> String {
        self.purser.send(agent, &format!("ORDER {order}")).ok()
    }
}

/// What each preset must do. Root owns the workspace of `twin`. `path` is the end of its maker's `base_url`.
fn does_its_work(preset: &str, path: &str) {
    let mut world = World::new(preset);
    world.purser.write("repo/notes", "old\n");
    for file in ["repo", "repo/notes"] {
        chown(world.purser.path(file), Some(1234), Some(1234)).unwrap();
    }
    world.purser.configure(&format!(
        "[tools.box]\n$TOOL
        [templates.base]\npreset = '{preset}'\ntools = ['box']\nbind.API_KEY = 'key'
        [agents.coder]\ntemplate = 'base'\nvolumes = ['./repo:/workspace']
        [agents.twin]\ntemplate = 'base'\nvolumes = ['./shared:/workspace']\nbase_url = 'https://gateway.test{path}/'
        env = {{ HTTP_PROXY = 'http://proxy.test:3128', https_proxy = 'http://proxy.test:3128' }}"
    ));
    world.purser.vault_set("key", KEY);
    world.purser.up();
    let purser = &world.purser;

    assert_says(
        &world.order("coder", "run echo new | tee -a notes >made; echo uid=$(id -u)"),
        &["uid=1234"],
    );
    assert_eq!(purser.read("repo/notes"), "old\nnew\n");
    assert_eq!(purser.path("repo/made").metadata().unwrap().uid(), 1234);

    purser.run(&["stop", "coder"]).ok();
    assert_says(&world.order("coder", "recall"), &["run echo new"]);
    assert_says(&purser.run(&["send", "coder", "--new", "ORDER recall"]).ok(), &["Earlier: []"]);
    assert_says(&world.order("twin", "recall"), &["Earlier: []"]);
    assert_says(
        &world.order("twin", r#"call box_echo {"text": "from a tool"}"#),
        &["said", "from a tool"],
    );
    assert!(world.model.stdout().contains("200 POST gateway.test"));

    // The model has the real key, so it can tell whether the agent has shown it.
    let search = "run cat /proc/[0-9]*/environ | tr '\\0' '\\n' | grep -a _API_KEY=; grep -rIs sk-test ~ | head";
    assert_says(&world.order("coder", search), &["_API_KEY=sk-"]);
    assert!(!world.model.stdout().contains("the key is in the body"));

    purser.vault_set("key", "sk-test-0123456789abcdefWr0ngOne1");
    let error = purser.send("coder", "ORDER say hello").fails(1, &["agent coder failed"]);
    assert!(!error.contains("Wr0ngOne1"), "{error}");
    assert_eq!(purser.jobs().last().unwrap()["state"], "failed");
}

#[test]
#[ignore = "it needs packages from npm; run tests/agents"]
fn gemini_does_its_work() {
    does_its_work("gemini", "");
}

#[test]
#[ignore = "it needs packages from npm; run tests/agents"]
fn opencode_does_its_work() {
    does_its_work("opencode", "/v1");
}

#[test]
#[ignore = "it needs packages from npm and PyPI; run tests/agents"]
fn each_tool_of_the_editor_example_answers() {
    let mut world = World::new("editor");
    world.start_example("editor.toml", "", &[("github/me", KEY)]);
    let call = |name, arguments| world.purser.call("editor", name, arguments).ok();
    assert_says(&call("github_list_issues", json!({})), &["The first issue"]);
    assert_says(&call("time_get_current_time", json!({ "timezone": "Asia/Tokyo" })), &["+09:00"]);
    call("notes_write_file", json!({ "path": "/notes/a", "content": "kept" }));
    assert_eq!(call("notes_read_text_file", json!({ "path": "/notes/a" })), "kept");
}

#[test]
fn the_workspaces_user_is_not_root_even_where_root_owns_the_files() {
    let purser =
        Purser::new("[agents.a]\n$SHELL\nuser = '@workspace'\nvolumes = ['./repo:/workspace']");
    purser.write("repo/notes", "old\n");
    let mut purser = purser;
    purser.up();
    let script =
        "echo new >>notes; touch ~/mine; id -u; stat -c %u notes; grep CapEff /proc/self/status";
    assert_eq!(purser.send("a", script).ok(), "1000\n1000\nCapEff:\t0000000000000000");
    assert_eq!(purser.read("repo/notes"), "old\nnew\n");
}

#[test]
fn an_entrys_files_are_written_and_replace_nothing_in_a_volume() {
    let purser = Purser::start(
        "[agents.a]\n$AGENT\nuser = '1000'
        files = { '/etc/deep/conf' = '1', '/workspace/mine' = '2', '/workspace/deep/new' = '3' }",
        &[],
    );
    let script = "cat /etc/deep/conf mine deep/new; printf 4 >mine; rm deep/new";
    assert_eq!(purser.send("a", script).ok(), "123");
    purser.run(&["stop", "a"]).ok();
    assert_eq!(purser.send("a", script).ok(), "143");
}

#[test]
fn a_mistake_about_a_preset_is_shown_at_the_users_own_line() {
    for (keys, why) in [
        ("preset = 'claude'", "claude-code"),
        ("preset = 'codex'\nnetwork = 'none'", "preset = 'codex'"),
        ("preset = 'codex'\nbase_url = 'llm.example.com'", "a URL with no login"),
        ("$AGENT\nbase_url = 'https://llm.example.com'", "only a preset takes it"),
    ] {
        Purser::new(&format!("[agents.a]\n{keys}\nbind.API_KEY = 'key'"))
            .run(&["check"])
            .fails(2, &[why]);
    }
    assert_says(
        &Purser::empty().run(&["preset", "show", "gemini"]).ok(),
        &["npm:@google/gemini-cli"],
    );
}

#[test]
fn init_does_not_make_the_home_folder_an_agents_workspace() {
    let purser = Purser::empty();
    purser.run(&["init", "--preset", "codex"]).fails(2, &["home folder"]);
    assert!(!purser.path(".purser/purser.toml").exists());
}
