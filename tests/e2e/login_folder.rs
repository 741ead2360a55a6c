//! A rotating secret's file on a volume: the files beside it are saved, and the login never is.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use crate::harness::{Purser, Signal, assert_says};

/// Part of every token, and of nothing else.
const MARK: &str = "refresh-token";

/// Each way to save the login. `new` prints the next value.
const SAVES: [&str; 9] = [
    "new >auth.json",
    "rm auth.json; new >auth.json",
    "new >auth.json.tmp; mv auth.json.tmp auth.json",
    "new >.auth.json.123.tmp; mv .auth.json.123.tmp auth.json",
    "new >.tmpAbC123; mv .tmpAbC123 auth.json",
    "cp auth.json auth.json.bak; new >auth.json",
    "mv auth.json previous; new >auth.json",
    "new >auth.new; rm auth.json; ln auth.new auth.json; rm auth.new",
    "mkdir -p backups; cp auth.json backups/first; new >auth.json",
];

const WORK: &str = "echo line >>history.jsonl
    mkdir -p sessions/2027; echo talk >sessions/2027/one
    echo old >config.toml; echo new >.tmpXyZ789; mv .tmpXyZ789 config.toml
    exec 3>settings.tmp; echo first >&3; mv settings.tmp settings; echo second >&3
    mkdir state.lock; rmdir state.lock; flock run.lock sh -c '! flock -n run.lock true'";

const SHOW_WORK: &str = "cat history.jsonl sessions/2027/one config.toml settings";

fn config(folder: &str, keys: &str) -> String {
    format!(
        "[agents.a]
        image = 'host'
        command = ['sh', '-e']
        start_timeout = '2m'
        workdir = '{folder}'
        secrets.LOGIN = {{ mode = 'rotating', file = '{folder}/auth.json' }}
        bind.LOGIN = 'login'
        {keys}"
    )
}

fn json_login(number: usize) -> String {
    format!(r#"{{"token":"{MARK}-{number}"}}"#)
}

fn text_login(number: usize) -> String {
    format!("{MARK}-{number}")
}

/// The login is `/shared/cli/auth.json`, in a host folder.
fn start_on_host_folder(login: &str) -> Purser {
    let config = config("/shared/cli", "volumes = ['./shared:/shared']");
    let purser = Purser::start(&config, &[("login", login)]);
    fs::create_dir(purser.path("shared/cli")).unwrap();
    purser
}

/// Searches every byte below `folder`, and returns how many files it read.
#[track_caller]
fn assert_no_token_in(folder: &Path) -> usize {
    let mut files = 0;
    for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
        if entry.file_type().unwrap().is_dir() {
            files += assert_no_token_in(&entry.path());
        } else {
            let contents = fs::read(entry.path()).unwrap();
            assert!(!String::from_utf8_lossy(&contents).contains(MARK), "{:?}", entry.path());
            files += 1;
        }
    }
    files
}

/// Saves the login in every way, works beside it, and ends the container in every way.
fn check_volume(mut purser: Purser, volume: &str, login: fn(usize) -> String) {
    for (save, number) in SAVES.iter().zip(1..) {
        let script = format!("new() {{ printf %s '{}'; }}; {save}; cat auth.json", login(number));
        assert_eq!(purser.send("a", &script).ok(), login(number), "{save}");
        assert_eq!(purser.vault_get("login"), login(number), "{save}");
        assert_no_token_in(&purser.path(volume));
    }
    let backups = purser.send("a", "cat auth.json.bak previous backups/first").ok();
    assert_eq!(backups, [5, 6, 8].map(login).concat());

    let ends: [fn(&mut Purser); 5] = [
        |purser| drop(purser.run(&["stop", "a"]).ok()),
        |purser| drop(purser.run(&["restart", "a"]).ok()),
        |purser| {
            purser.agent("a").process().kill();
            purser.run(&["stop", "a"]).ok();
        },
        |purser| {
            purser.down(Signal::TERM);
            purser.up();
        },
        |purser| {
            purser.down(Signal::KILL);
            purser.up();
        },
    ];
    for (end, lines) in ends.into_iter().zip(1..) {
        purser.send("a", WORK).ok();
        end(&mut purser);
        let work = "line\n".repeat(lines) + "talk\nnew\nfirst\nsecond\n" + &login(SAVES.len());
        assert_eq!(purser.send("a", &format!("{SHOW_WORK} auth.json")).ok(), work);
    }
    assert_eq!(assert_no_token_in(&purser.path(volume)), 5);
}

#[test]
fn a_host_folder_keeps_the_files_beside_a_login_and_never_the_login() {
    check_volume(start_on_host_folder(&text_login(0)), "shared", text_login);
}

#[test]
fn the_default_workspace_keeps_the_files_of_a_user_who_is_not_root() {
    let config = config("/workspace/.cli", "user = '1000:1000'");
    let purser = Purser::start(&config, &[("login", &json_login(0))]);
    check_volume(purser, ".purser/volumes", json_login);
}

#[test]
fn a_login_can_lie_in_the_root_of_a_named_volume() {
    let config = config("/data", "volumes = ['data:/data']");
    let purser = Purser::start(&config, &[("login", &text_login(0))]);
    check_volume(purser, ".purser/volumes", text_login);
}

#[test]
fn the_program_sees_the_folders_files_and_the_volume_keeps_its_own_login_and_backup() {
    let purser = start_on_host_folder(&text_login(0));
    for name in ["auth.json", "auth.json.bak", "notes"] {
        purser.write(&format!("shared/cli/{name}"), "host ");
    }
    let script = "cat *; cp auth.json auth.json.bak; cat auth.json.bak; ls";
    let login = text_login(0);
    let shown = format!("{login}host host {login}auth.json\nauth.json.bak\nnotes");
    assert_eq!(purser.send("a", script).ok(), shown);
    purser.send("a", "printf next >x.tmp; mv x.tmp auth.json").ok();
    assert_eq!(purser.read("shared/cli/auth.json"), "host ");
    assert_eq!(assert_no_token_in(&purser.path("shared")), 3);
}

#[test]
fn a_container_that_is_killed_before_the_rename_leaves_no_token() {
    let purser = start_on_host_folder(&json_login(0));
    let (text, json) = (text_login(1), json_login(1));
    let script = format!(
        "for name in auth.json.tmp .auth.json.123.tmp .tmpAbC123; do echo {text} >$name; done
        echo {text} >$(mktemp -p . state-XXXXXXXXXXXXXXXXXXXX)
        mkdir .atomic; for name in unrelated .atomic/file; do echo '{json}' >$name; done
        touch written; sleep 1000"
    );
    let mut message = purser.send("a", &script);
    purser.wait_for_file("shared/cli/written");
    purser.agent("a").process().kill();
    assert!(!message.wait().success());
    assert_eq!(assert_no_token_in(&purser.path("shared")), 1);
}

/// Another account's file. It has the login's keys.
fn profile(name: &str) -> String {
    format!(r#"{{"token":"{name}-account"}}"#)
}

/// Writes files that look like copies of the login and are not. `check_lookalikes` reads them.
fn write_lookalikes(purser: &Purser) -> String {
    fs::create_dir(purser.path("shared/cli/profiles")).unwrap();
    for name in ["profiles/work.json", "profiles/home.json", "auth.json.work"] {
        purser.write(&format!("shared/cli/{name}"), &profile("old"));
    }
    purser.write("shared/cli/tmp_results.csv", "a,1\n");
    format!(
        r#"new() {{ printf %s '{}'; }}
        new >profiles/work.json; new >profiles/new.json; new >auth.json.work
        new >profiles/x.tmp; mv profiles/x.tmp profiles/home.json; mv profiles accounts
        echo b,2 >>tmp_results.csv
        python3 -S -c "import os
os.write(os.open('session-20270102', os.O_CREAT | os.O_RDWR | os.O_EXCL, 0o600), b'talk')"
        exec 3>open.tmp; echo open >&3"#,
        profile("new")
    )
}

#[track_caller]
fn check_lookalikes(purser: &Purser) {
    let read = |name| purser.read(&format!("shared/cli/{name}"));
    for name in ["accounts/work.json", "accounts/home.json", "accounts/new.json", "auth.json.work"]
    {
        assert_eq!(read(name), profile("new"), "{name}");
    }
    let others = ["tmp_results.csv", "session-20270102", "open.tmp"].map(read);
    assert_eq!(others, ["a,1\nb,2\n", "talk", "open\n"]);
}

#[test]
fn files_that_only_look_like_the_login_are_on_the_volume_when_the_activity_ends() {
    let purser = start_on_host_folder(&json_login(0));
    purser.send("a", &(write_lookalikes(&purser) + "; new >accounts/plain")).ok();
    check_lookalikes(&purser);
    assert_eq!(purser.read("shared/cli/accounts/plain"), profile("new"));
    purser.write("shared/cli/accounts/work.json", "edited on the host");
    assert_eq!(purser.send("a", "cat accounts/work.json").ok(), "edited on the host");
}

#[test]
fn a_stop_saves_files_that_only_look_like_the_login_and_no_token_that_awaits_its_rename() {
    let purser = start_on_host_folder(&json_login(0));
    let (lookalikes, next) = (write_lookalikes(&purser), json_login(1));
    let script = format!(
        "{lookalikes}
        for name in auth.json.tmp .tmpAbC123 accounts/y.tmp unrelated $(mktemp -p . sXXXXXXXXXXXXXXXXXXXX)
        do echo '{next}' >$name; done
        printf %s '{}' >half.tmp; touch written; sleep 1000",
        next.trim_end_matches('}')
    );
    let _message = purser.send("a", &script);
    purser.wait_for_file("shared/cli/written");
    purser.run(&["stop", "a"]).ok();
    check_lookalikes(&purser);
    assert_eq!(assert_no_token_in(&purser.path("shared")), 8);
    purser.logged("a temporary file with the login's next token");
}

#[test]
fn a_file_with_an_earlier_token_is_reported_and_the_volume_keeps_its_own_version() {
    let purser = start_on_host_folder(&json_login(0));
    purser.write("shared/cli/work.json", &profile("old"));
    let script = format!(
        "cp auth.json work.json; gzip -k auth.json
        echo \"got $(cat auth.json)\" >log.tmp; mv log.tmp log; printf %s '{}' >auth.json",
        json_login(1)
    );
    purser.send("a", &script).ok();
    purser.logged("is not saved to the volume: it holds a token of the login");
    purser.run(&["stop", "a"]).ok();
    assert_eq!(purser.read("shared/cli/work.json"), profile("old"));
    assert_eq!(assert_no_token_in(&purser.path("shared")), 1);
}

#[test]
fn a_login_that_is_edited_through_a_file_of_any_name_is_stored_at_once() {
    let purser = start_on_host_folder(&json_login(0));
    let script = "sed -i s/-0/-1/ auth.json; until test -e go; do sleep 0.05; done";
    let message = purser.send("a", script);
    purser.wait_for_value("login", &json_login(1));
    assert_eq!(assert_no_token_in(&purser.path("shared")), 0);
    purser.write("shared/cli/go", "");
    message.ok();
}

#[test]
fn a_database_in_wal_mode_keeps_its_commits_when_the_container_is_killed() {
    let purser = start_on_host_folder(&json_login(0));
    let python = |code| {
        let open = "import sqlite3, time; db = sqlite3.connect('state.db', isolation_level=None)";
        purser.send("a", &format!("python3 -S -c \"{open}\n{code}\""))
    };
    let mut writer = python(
        "db.execute('pragma journal_mode=wal'); db.execute('create table t(n)')
for n in range(100): db.execute('insert into t values (?)', [n])
count, = sqlite3.connect('state.db').execute('select count(*) from t').fetchone()
open(f'saw-{count}', 'w'); time.sleep(1000)",
    );
    purser.wait_for_file("shared/cli/saw-100");
    assert!(purser.path("shared/cli/state.db-wal").exists());
    purser.agent("a").process().kill();
    assert!(!writer.wait().success());
    assert_eq!(python("print(*db.execute('select sum(n) from t'))").ok(), "(4950,)");
}

#[test]
fn a_tool_that_writes_without_pause_is_frozen_between_calls() {
    let config = "[tools.box]
        $TOOL
        secrets.LOGIN = { mode = 'rotating', file = '/shared/auth.json' }
        [agents.a]
        tools = ['box']
        bind.LOGIN = 'login'";
    let purser = Purser::start(config, &[("login", &text_login(0))]);
    let writer = "(while :; do echo line >>/shared/history; done) >/dev/null 2>&1 &";
    purser.sh("a", "box", writer).ok();
    for login in (1..10).map(text_login) {
        purser.sh("a", "box", &format!("printf {login} >/shared/auth.json")).ok();
        assert_eq!(purser.vault_get("login"), login);
    }
    assert_eq!(assert_no_token_in(&purser.path("shared")), 1);
}

#[test]
fn an_agent_lends_a_folder_beside_its_login_and_can_still_be_killed() {
    let tool = "tools = ['box']
        volumes = ['./shared:/shared']
        secrets.API.file = '/shared/keys/api'
        bind.API = 'api'
        [tools.box]
        $TOOL
        type = 'transient'
        mounts = [{ agent = '/shared/src', tool = '/src' }]";
    let vault = [("login", &*text_login(0)), ("api", &*text_login(1))];
    let purser = Purser::start(&config("/shared", tool), &vault);
    fs::create_dir(purser.path("shared/src")).unwrap();
    assert_eq!(purser.send("a", "echo agent >src/file; cat keys/api").ok(), text_login(1));
    let holder = "cat /src/file; exec 3</src/file; sleep 1000 >/dev/null 2>&1 &";
    assert_says(&purser.sh("a", "box", holder).ok(), &["agent"]);
    purser.agent("a").process().kill();
    purser.run(&["stop", "a"]).ok();
    assert_eq!(assert_no_token_in(&purser.path("shared")), 2);
}

#[test]
fn a_folder_that_the_user_cannot_write_still_takes_a_new_login() {
    let config = config("/shared", "volumes = ['./shared:/shared']\nuser = '1000'");
    let purser = Purser::start(&config, &[("login", "first")]);
    let set_mode =
        |mode| fs::set_permissions(purser.path("shared"), PermissionsExt::from_mode(mode));
    set_mode(0o555).unwrap();
    purser.send("a", "printf second >x.tmp; mv x.tmp auth.json; ! touch other").ok();
    set_mode(0o755).unwrap();
    assert_eq!(purser.vault_get("login"), "second");
}

#[test]
fn a_second_logins_folder_inside_the_first_is_refused() {
    let second = "secrets.B = { mode = 'rotating', file = '/workspace/b/token' }\nbind.B = 'b'";
    let purser = Purser::start(&config("/workspace", second), &[("login", "1"), ("b", "2")]);
    purser.send("a", "true").fails(1, &["/workspace/b", "move one of them"]);
}
