//! `add`, `remove`, `disable`, `enable`, `search`, `outdated` and `upgrade`.

use std::process::Command;

use serde_json::{Value, json};

use crate::harness::{
    Detached, Purser, REGISTRY_TOKEN, Registry, Running, assert_says, portable_tool, wait_for,
    wait_until,
};

const PROGRAMS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs");

/// A stand-in for the MCP registry.
struct Published(Running);

impl Published {
    fn start(purser: &Purser, servers: &Value) -> Self {
        purser.write("servers.json", &servers.to_string());
        let mut command = Command::new("/usr/bin/python3");
        command
            .args(["-S", &format!("{PROGRAMS}/mcp_registry.py")])
            .arg(purser.path("servers.json"));
        Self(Running::spawn(command))
    }

    fn run(&self, purser: &Purser, arguments: &[&str]) -> Running {
        let url = wait_for("the registry", || Some(self.0.stdout().strip_suffix('\n')?.to_owned()));
        let mut command = purser.command(arguments);
        command.env("PURSER_REGISTRY", url).env("MY_TOKEN", "swordfish");
        Running::spawn(command)
    }
}

fn notes(package: &str) -> String {
    format!(
        "[tools.notes]\npackage = '{package}' # Mine\nstart_timeout = '2m'\n\
         [agents.editor]\ntools = ['notes']"
    )
}

fn running_version(purser: &Purser) -> String {
    let script = "node -p 'require(\"/opt/package/node_modules/notes/package.json\").version'";
    purser.sh("editor", "notes", script).ok().trim().to_owned()
}

#[test]
fn a_readmes_line_becomes_a_tool_that_answers_and_its_install_is_in_its_log() {
    let purser = Purser::new("");
    let (_packages, _daemon) = (purser.package_registry(), Detached(&purser));
    let line = "add notes -e NOTES_TOKEN=swordfish -e BRAVE_API_KEY=swordfish -- npx -y notes --a";
    let line: Vec<_> = line.split(' ').collect();
    let mut add = purser.run(&line);
    add.wait();
    assert_says(&add.stderr(), &["Waiting for the install of npm:notes"]);
    let secrets = ["can read NOTES_TOKEN", "cannot read BRAVE_API_KEY", "api.search.brave.com"];
    assert_says(&add.ok(), &[&secrets[..], &["added    notes", "it answers"]].concat());
    let script =
        "test $NOTES_TOKEN = swordfish -a $BRAVE_API_KEY != swordfish && printf %s $ARGUMENTS";
    assert_eq!(purser.sh("editor", "notes", script).ok(), "--a");
    let (log, config) = (purser.run(&["logs", "notes"]).ok(), purser.read("purser.toml"));
    assert_says(&log, &["npm http fetch GET 200", "added 1 package"]);
    assert!(!log.contains(REGISTRY_TOKEN) && !config.contains("swordfish"));
    assert_eq!(purser.run(&["image", "ls", "--json"]).json()[0]["version"], "1.0.0");

    assert_says(&purser.run(&line).ok(), &["present  notes"]);
    purser.run(&["add", "notes", "--", "npx", "other"]).fails(2, &["has another tool notes"]);
    assert_eq!(purser.read("purser.toml"), config);
}

#[test]
fn with_no_config_and_no_terminal_add_says_how_to_store_a_missing_secret() {
    let purser = Purser::empty();
    purser.run(&["add", "notes", "npx"]).fails(2, &["NAME -- COMMAND"]);
    purser.run(&["add", "a", "https://a.test", "-H", "swordfish"]).fails(2, &["NAME: VALUE"]);
    let header = "Authorization: Bearer ${UNSET_TOKEN}";
    let report =
        purser.run(&["add", "-t", "http", "Far", "https://a.test/mcp", "--header", header]);
    assert_says(&report.ok(), &["Far as far", "purser vault set far/AUTHORIZATION", "not tried"]);
    assert_says(&purser.run(&["check"]).ok(), &[".config/purser/purser.toml", "1 agent, 1 tool"]);
    assert_says(&purser.read(".config/purser/purser.toml"), &["pin = true"]);
}

#[test]
fn on_a_terminal_add_asks_for_each_secret_that_is_missing_or_an_example() {
    const TERMINAL: &str = "import pty, sys; pty.spawn(sys.argv[1:])";
    let purser = Purser::new("");
    let line = ["add", "a", "-e", "A_TOKEN=<YOUR_TOKEN>", "-e", "B_TOKEN", "--", "npx", "a"];
    let add = purser.command(&line);
    let mut terminal = Command::new("/usr/bin/python3");
    terminal.args(["-c", TERMINAL]).arg(add.get_program()).args(line).current_dir(purser.path(""));
    let mut terminal = Running::spawn(terminal);
    for (name, answer) in [("A_TOKEN", "swordfish\n"), ("B_TOKEN", "\n")] {
        wait_until("a prompt", || terminal.stdout().contains(&format!("Value of {name}")));
        terminal.write(answer);
    }
    wait_until("the report", || terminal.stdout().contains("not tried"));
    assert_says(&terminal.ok(), &["purser vault set a/B_TOKEN"]);
    assert_eq!(purser.vault_get("a/A_TOKEN"), "swordfish");
}

#[test]
fn a_server_of_the_registry_is_added_at_its_version_and_its_text_stays_text() {
    let purser = Purser::start("", &[]);
    let _packages = purser.package_registry();
    purser.write("later-version", "2.0.0");
    let odd = "${MY_TOKEN}\"\n[agents.odd]$(id)";
    let package = json!({
        "registryType": "npm", "identifier": "notes", "version": "1.0.0", "transport": { "type": "stdio" },
        "packageArguments": [{ "type": "positional", "value": odd }, { "type": "positional", "value": "~/shared" }],
        "environmentVariables": [{ "name": "CODE", "isSecret": true, "isRequired": true }],
    });
    let registry = Published::start(
        &purser,
        &json!([
            { "name": "io.github.acme/notes", "description": "\u{1b}[2J", "packages": [package], "status": "deprecated" },
            { "name": "io.github.acme/gone", "packages": [package], "status": "deleted" },
        ]),
    );
    registry.run(&purser, &["add", "io.github.acme/gone"]).fails(1, &["deleted"]);
    registry.run(&purser, &["add", "io.github.acme/none"]).fails(1, &["purser search"]);
    let mut add = registry.run(&purser, &["add", "io.github.acme/notes", "-e", "CODE=${MY_TOKEN}"]);
    add.wait();
    assert_says(&add.stderr(), &["\\u{1b}[2J", "deprecated"]);
    assert_says(&add.ok(), &["it answers"]);
    let seen = purser.sh("editor", "notes", "test $CODE = swordfish && printf %s \"$ARGUMENTS\"");
    assert_eq!(seen.ok(), format!("{odd} ~/shared"));
    assert!(!purser.read("purser.toml").contains("volumes"));
    assert_eq!(running_version(&purser), "1.0.0");
}

#[test]
fn search_reads_every_page_and_is_not_misled_by_the_start_of_most_names() {
    let purser = Purser::empty();
    let filler =
        (0..2100).map(|it| json!({ "name": format!("io.github.user{it}/notes-{}", it / 150) }));
    let servers = filler.chain([
        json!({ "name": "io.github.a/old-github", "status": "deprecated", "description": "a\n\u{1b}[2J" }),
        json!({ "name": "io.github.a/github-gone", "status": "deleted" }),
        json!({ "name": "io.github.a/github-odd", "packages": 1 }),
        json!({ "name": "io.github.github/github", "version": "1" }),
        json!({ "name": "io.github.github/github", "version": "2", "description": "Issues" }),
    ]);
    let registry = Published::start(&purser, &servers.collect());
    let search = |words| registry.run(&purser, &["search", words, "--json"]).json();
    let found = search("GitHub");
    let found: Vec<_> = found.as_array().unwrap().iter().map(|it| it["name"].clone()).collect();
    assert_eq!(found, ["io.github.github/github", "io.github.a/old-github"]);
    assert_eq!(search("issues github")[0]["version"], "2");
    assert_eq!(search("notes-0").as_array().unwrap().len(), 150);
    assert_says(&registry.run(&purser, &["search", "old"]).ok(), &["(deprecated) a\\n\\u{1b}[2J"]);
    let mut common = registry.run(&purser, &["search", "notes"]);
    common.wait();
    assert_says(&common.stderr(), &["too many"]);
    registry.run(&purser, &["search", "absent"]).fails(1, &["no server matches"]);
}

#[test]
fn disable_and_remove_stop_a_tool_at_once_and_lose_nothing() {
    let config = "# Mine
        [tools.other]\n$TOOL\n
        [tools.box]\nimage = 'host'\ncommand = ['purser', 'example', 'tool']
        volumes = ['box-data:/data']\nsecrets.KEY.env = 'KEY'\n
        [templates.all]\ntools = ['box', 'other'] # Both\nbind.KEY = 'box/key'
        [agents.editor]\ntemplate = 'all'\nbind.LEFTOVER = 'old'";
    let purser = Purser::start(config, &[("box/key", "swordfish")]);
    let entry = json!({ "command": "purser", "args": ["mcp", "editor", "--tool", "box"] });
    purser.write(".cursor/mcp.json", &json!({ "mcpServers": { "Box": entry } }).to_string());
    let (before, other) = (purser.read("purser.toml"), purser.running("other"));
    purser.running("box");

    assert_says(&purser.run(&["disable", "box"]).ok(), &["\"Box\" in", ".cursor/mcp.json"]);
    wait_until("the tool to retire", || purser.tools("box").is_empty());
    assert!(!purser.run(&["tools", "editor"]).ok().contains("box_"));
    purser.run(&["enable", "box"]).ok();
    assert_eq!(purser.read("purser.toml"), before);
    purser.running("box");

    purser.run(&["remove", "bax"]).fails(2, &["the nearest is \"box\""]);
    let report = purser.run(&["remove", "box"]).ok();
    assert_says(&report, &["vault rm box/key", "volume rm box-data", "\"Box\" in", "disconnect"]);
    wait_until("the tool to retire", || purser.tools("box").is_empty());
    let after = purser.read("purser.toml");
    assert_says(&after, &["# Mine\n", "tools = ['other'] # Both\n[agents.editor]"]);
    assert!(!after.contains("box"), "{after}");
    purser.run(&["check"]).ok();
    assert_eq!(purser.read("purser.toml.before-purser"), before);
    assert_eq!(purser.vault_get("box/key"), "swordfish");
    assert_eq!(purser.running("other").run, other.run);
}

#[test]
fn a_failed_install_is_reported_once_and_that_of_a_removed_tool_stops() {
    let purser = Purser::start("", &[]);
    let _packages = purser.package_registry();
    purser.write("later-version", "4.0.0");
    purser.run(&["add", "a", "--", "npx", "notes"]).fails(1, &["no compiler", "purser remove a"]);
    purser.vault_set("unrelated", "value");

    purser.write("later-version", "5.0.0");
    let _add = purser.run(&["add", "b", "--", "npx", "notes@5.0.0"]);
    wait_until("the progress", || purser.run(&["ps"]).ok().contains("notes@5.0.0: compiling"));
    let installer = wait_for("the install script", || {
        let mut processes = purser.daemon().process().descendants().into_iter();
        processes.find(|process| process.file("cmdline").starts_with("sleep"))
    });
    purser.run(&["remove", "b"]).ok();
    wait_until("the install to stop", || !installer.is_alive());
    assert_eq!(purser.run(&["logs", "a"]).ok().matches("installing npm:notes").count(), 1);
}

#[test]
fn an_upgrade_that_does_not_install_or_start_leaves_the_old_version_working() {
    let mut purser = Purser::new(&notes("npm:notes").replace("# Mine", "\ntype = 'transient'"));
    let _packages = purser.package_registry();
    purser.up();
    purser.run(&["image", "pull"]).ok();
    for (version, why) in [("3.0.0", "broken release"), ("4.0.0", "no compiler")] {
        purser.write("later-version", version);
        purser.run(&["upgrade"]).fails(1, &[why, "notes stays at 1.0.0"]);
        purser.run(&["restart", "notes"]).ok();
        assert_eq!(running_version(&purser), "1.0.0");
    }
    purser.write("later-version", "2.0.0");
    let report = purser.run(&["upgrade"]).ok();
    assert_says(
        &report,
        &["from 1.0.0 to 2.0.0, and it answers", r#"+   "description": "Of 2.0.0""#],
    );
    assert_eq!(running_version(&purser), "2.0.0");
}

#[test]
fn a_version_in_the_config_moves_only_when_its_tool_is_named_and_the_new_one_starts() {
    let mut purser = Purser::new(&notes("npm:notes@1.0.0"));
    let (_packages, before) = (purser.package_registry(), purser.read("purser.toml"));
    purser.up();
    purser.running("notes");
    purser.write("later-version", "3.0.0");
    assert_says(&purser.run(&["upgrade"]).ok(), &["pinned", "purser upgrade notes"]);
    purser.run(&["upgrade", "notes"]).fails(1, &["notes stays at 1.0.0"]);
    assert_eq!(running_version(&purser), "1.0.0");
    assert_eq!(
        purser.read("purser.toml"),
        before.replace("'npm:notes@1.0.0'", "\"npm:notes@1.0.0\"")
    );
    purser.write("later-version", "2.0.0");
    purser.run(&["upgrade", "notes"]).ok();
    assert_says(&purser.read("purser.toml"), &["package = \"npm:notes@2.0.0\" # Mine"]);
    assert_eq!(running_version(&purser), "2.0.0");
}

#[test]
fn outdated_compares_a_python_package_and_an_image_with_their_registries() {
    let images = Registry::start();
    let digest = images.push_as("toolbox", "moving")["digest"].clone();
    let config = notes("pypi:notes").replace("['notes']", "['notes', 'image']");
    let keys = portable_tool().split_once('\n').unwrap().1.to_owned();
    let image = format!("[tools.image]\nimage = '{}/moving'\n{keys}", images.address);
    let mut purser = Purser::new(&format!("{config}\n{image}\n[tools.box]\n$TOOL"));
    let _packages = purser.package_registry();
    purser.up();
    purser.running("notes");
    purser.running("image");
    purser.write("later-version", "2.0.0");
    let no_server = images.push_as("one", "moving")["digest"].clone();
    let rows = purser.run(&["outdated", "--json"]).json();
    let [package, image] = &rows.as_array().unwrap()[..] else { panic!("{rows}") };
    assert_eq!([&package["installed"], &package["newest"]], ["1.0.0", "2.0.0"]);
    assert_eq!([&image["installed"], &image["newest"]], [&digest, &no_server]);

    purser.run(&["upgrade", "box"]).fails(2, &["no package"]);
    purser.run(&["upgrade", "image"]).fails(1, &["did not start", "image stays at"]);
    purser.run(&["restart", "image"]).ok();
}
