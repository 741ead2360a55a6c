//! Who gets which secret, and where it must never show.

use std::process::Command;

use serde_json::json;

use crate::harness::{Purser, Running, Signal, assert_says, wait_until};

fn fixed(key: &str) -> String {
    format!(
        "[tools.box]
        $TOOL
        secrets.API = {{ env = 'API_KEY', file = '/run/api/key' }}
        [agents.editor]
        tools = ['box']
        bind.API = '{key}'"
    )
}

#[test]
fn a_fixed_value_is_read_by_many_at_once_and_never_taken_back() {
    let config = fixed("api")
        + "
        [agents.coder]
        $AGENT
        tools = ['box']
        secrets.API.env = 'OWN'
        bind.API = 'api'";
    let value = "two words, \"quotes\", $HOME and é";
    let purser = Purser::start(&config, &[("api", value)]);
    let script = r#"echo "$OWN"; ask box_secret '{"name": "API_KEY"}'"#;
    assert_eq!(purser.send("coder", script).ok(), format!("{value}\n{value}"));

    let overwrite = "cat /run/api/key; rm /run/api/key; echo changed >/run/api/key";
    assert_eq!(purser.sh("editor", "box", overwrite).ok(), value);
    purser.run(&["restart", "box"]).ok();
    assert_eq!(purser.vault_get("api"), value);
}

#[test]
fn a_fixed_value_stays_out_of_a_volume_and_work_beside_its_file_is_saved() {
    let config = "[agents.coder]
        $AGENT
        secrets.API.file = '/shared/app/.env'
        secrets.NEW.file = '/shared/app/new/key'
        bind = { API = 'api', NEW = 'api' }";
    let purser = Purser::start(config, &[("api", "a-long-value")]);
    std::fs::create_dir(purser.path("shared/app")).unwrap();
    purser.write("shared/app/.env", "the host's");
    purser.write("shared/app/main", "old");
    let edit = "cd /shared/app; sed -i s/old/new/ main; printf made >new/file; cat .env new/key";
    assert_eq!(purser.send("coder", edit).ok(), "a-long-valuea-long-value");
    purser.vault_set("api", "short");
    assert_eq!(purser.send("coder", "cat /shared/app/.env").ok(), "short");
    purser.run(&["stop", "coder"]).ok();
    let saved = ["main", "new/file", ".env", "new/key"];
    assert_eq!(
        saved.map(|it| purser.read(&format!("shared/app/{it}"))),
        ["new", "made", "the host's", ""]
    );

    std::fs::remove_file(purser.path("shared/app/.env")).unwrap();
    std::os::unix::fs::symlink("main", purser.path("shared/app/.env")).unwrap();
    purser.send("coder", "true").fails(1, &["/shared/app/.env", "name another `file`"]);
}

#[test]
fn fixed_values_beside_a_rotating_one_and_in_a_read_only_volume_stay_out_of_the_volume() {
    let config = "[agents.coder]
        $AGENT
        secrets.LOGIN = { mode = 'rotating', file = '/shared/app/login' }
        secrets.API.file = '/shared/app/key'
        secrets.SYSTEM.file = '/usr/src/key'
        bind = { LOGIN = 'login', API = 'api', SYSTEM = 'api' }";
    let purser = Purser::start(config, &[("login", "1"), ("api", "2")]);
    std::fs::create_dir(purser.path("shared/app")).unwrap();
    purser.write("shared/app/settings", "3");
    assert_eq!(purser.send("coder", "cat /shared/app/* /usr/src/key").ok(), "2132");
    assert_eq!(std::fs::read_dir(purser.path("shared/app")).unwrap().count(), 1);
}

#[test]
fn a_set_a_removal_and_a_changed_binding_reach_a_running_tool_at_its_next_call() {
    let purser = Purser::start(&fixed("one"), &[("one", "value-1"), ("other", "value-3")]);
    let read = || purser.sh("editor", "box", "echo $API_KEY $(cat /run/api/key)");
    assert_eq!(read().ok(), "value-1 value-1");
    purser.vault_set("one", "value-2");
    assert_eq!(read().ok(), "value-2 value-2");
    purser.run(&["vault", "rm", "one"]).ok();
    read().fails(1, &["purser vault set one"]);
    purser.reload(&fixed("other"));
    assert_eq!(read().ok(), "value-3 value-3");
}

#[test]
fn an_entry_gets_only_the_names_and_modes_that_its_own_table_lists() {
    let purser = Purser::start(
        "[tools.plain]
        $TOOL
        [tools.listed]
        $NATIVE_TOOL
        secrets.API = {}
        arguments.secrets.API = 'fixed'
        [tools.unlisted]
        $NATIVE_TOOL
        arguments.secrets.API = 'fixed'
        [tools.other-mode]
        $NATIVE_TOOL
        secrets.API = {}
        arguments.secrets.API = 'rotating'
        [agents.editor]
        tools = ['plain', 'listed', 'unlisted', 'other-mode']
        bind.API = 'api'",
        &[("api", "the-value")],
    );
    let read =
        |tool: &str| purser.call("editor", &format!("{tool}_secret"), json!({"name": "API"}));
    assert_eq!(read("listed").ok(), "the-value");
    read("unlisted").fails(1, &["\"API\"", "[tools.unlisted] does not allow"]);
    read("other-mode").fails(1, &["rotating secret \"API\"", "[tools.other-mode] does not allow"]);
    assert!(!purser.sh("editor", "plain", "env").ok().contains("the-value"));
}

#[test]
fn no_value_shows_in_a_log_an_error_a_listing_an_argument_list_or_the_state_folder() {
    let mut purser = Purser::start(
        "[log]
        level = 'trace'
        [templates.leaky]
        $AGENT
        secrets.API.env = 'API'
        secrets.LOGIN = { mode = 'rotating', file = '/login/token' }
        bind = { API = 'api', LOGIN = 'login' }
        [agents.coder]
        template = 'leaky'",
        &[("api", "canary-fixed"), ("login", r#"{"refresh": "canary-0"}"#)],
    );
    purser.send("coder", "sed -i s/-0/-1/ /login/token").ok();
    let leak = "echo leaking $API $(cat /login/token) >&2; exit 1";
    let mut seen = purser.send("coder", leak).fails(1, &["leaking [secret]"]);
    wait_until("the write-back", || purser.vault_get("login").contains("canary-1"));
    purser.logged("leaking");

    let daemon = purser.daemon().process();
    for process in daemon.descendants().into_iter().chain([daemon]) {
        seen += &(process.file("cmdline") + &process.file("environ"));
    }
    for listing in [&["ps"][..], &["logs"], &["vault", "ls"], &["vault", "history", "login"]] {
        seen += &(purser.run(listing).ok() + &purser.run(&[listing, &["--json"]].concat()).ok());
    }
    seen += &purser.down(Signal::TERM);
    assert_says(&seen, &["DEBUG", "leaking"]);
    assert!(!seen.contains("canary"), "{seen}");

    let mut grep = Command::new("grep");
    grep.args(["-rl", "-D", "skip", "canary"]).arg(purser.path(".purser"));
    let mut grep = Running::spawn(grep);
    assert_eq!(grep.wait().code(), Some(1), "{}{}", grep.stdout(), grep.stderr());
}
