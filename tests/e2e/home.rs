//! What an ordinary program expects of its place: a home folder, an account and the user's settings.

use std::fs;
use std::process::Command;

use serde_json::json;

use crate::harness::{Detached, Purser, Running, Signal, assert_says};

/// An agent on the folder `root`, which has BusyBox.
const ON_IMAGE: &str = "[agents.a]\nimage = 'rootfs:./root'\ncommand = ['/bin/sh', '-e']\n";

fn on_image(keys: &str) -> Purser {
    let purser = Purser::new(&format!("{ON_IMAGE}{keys}"));
    fs::create_dir_all(purser.path("root/bin")).unwrap();
    fs::copy("/bin/busybox", purser.path("root/bin/sh")).unwrap();
    purser
}

fn files_that_hold(purser: &Purser, text: &str) -> String {
    let mut grep = Command::new("sh");
    grep.args(["-c", "grep -rl \"$0\" .purser/volumes; true", text]).current_dir(purser.path(""));
    Running::spawn(grep).ok()
}

#[test]
fn each_agent_and_each_scope_of_a_tool_has_a_home_that_outlives_the_daemon() {
    let config = "[tools.own]\n$TOOL\n[tools.all]\n$TOOL\nscope = 'global'
        [templates.t]\n$SHELL\ntools = ['own', 'all']
        [agents.a]\ntemplate = 't'\n[agents.b]\ntemplate = 't'";
    let mut purser = Purser::start(config, &[]);
    purser.send("a", "touch ~/agent").ok();
    purser.sh("a", "own", "touch ~/own").ok();
    purser.sh("a", "all", "touch ~/all").ok();
    purser.down(Signal::KILL);
    purser.up();
    let seen = |agent| {
        let tool = |tool| purser.sh(agent, tool, "ls ~").ok();
        [purser.send(agent, "ls ~").ok(), tool("own"), tool("all")]
    };
    assert_eq!([seen("a"), seen("b")], [["agent", "own", "all"], ["", "", "all"]]);

    let listed = purser.run(&["volume", "ls"]).ok();
    assert_says(&listed, &["home@a ", "home@b.own", "home@global@all"]);
    purser.run(&["volume", "rm", "home@a"]).fails(1, &["in use"]);
    purser.run(&["stop", "a"]).ok();
    purser.run(&["volume", "rm", "home@a"]).ok();
    assert_eq!(purser.send("a", "ls ~").ok(), "");
}

#[test]
fn a_numeric_user_has_an_account_and_takes_over_its_predecessors_home() {
    let purser = Purser::start("[agents.a]\n$SHELL", &[]);
    purser.send("a", "umask 77; mkdir ~/deep; echo one >~/deep/file; ln -s /etc/hosts ~/link").ok();
    purser.reload("[agents.a]\n$SHELL\nuser = '1234:5678'");
    purser.run(&["stop", "a"]).ok();
    let script = "echo two >>~/deep/file; cat ~/deep/file; id -un; id -gn; stat -c '%u %n' ~";
    assert_eq!(purser.send("a", script).ok(), "one\ntwo\nuser1234\ngroup5678\n1234 /home/1234");
}

#[test]
fn a_home_shows_the_images_files_and_a_newer_images_too() {
    let mut purser = on_image("");
    let large = |word: &str| format!("{word}\n{}", " ".repeat(2 << 20));
    for (file, text) in [(".config/edited", "old\n"), (".config/moved", "old\n"), ("gone", "old\n")]
    {
        purser.write(&format!("root/root/{file}"), text);
    }
    purser.write("root/root/app/code", &large("old"));
    purser.write("root/root/program", &large("old"));
    purser.write("outside", "untouched");
    purser.up();
    let script = format!(
        "cd; echo mine >new; mv new .config/edited; echo mine >.config/own; echo mine >app/code
        rm gone; ln -sf {} .config/moved",
        purser.path("outside").display()
    );
    purser.send("a", &script).ok();
    purser.run(&["stop", "a"]).ok();
    purser.write("root/root/.config/moved", "new\n");
    purser.write("root/root/program", &large("new"));
    let show = "cd; for f in .config/* gone app/code program; do head -n1 $f; done";
    assert_eq!(purser.send("a", show).ok(), "mine\nnew\nmine\nold\nold\nnew");
    assert_eq!(purser.read("outside"), "untouched");
}

#[test]
fn secrets_under_the_home_work_without_fuse_and_never_reach_its_volume() {
    let config = "[agents.a]\n$SHELL\nbind = { LOGIN = 'login', KEY = 'key' }
        secrets.LOGIN = { mode = 'rotating', file = '/root/.cli/auth.json' }
        secrets.KEY = { file = '/root/.netrc' }";
    let purser = Purser::start(config, &[("login", "hush-1"), ("key", "hush-key")]);
    let rotate =
        "cd ~/.cli; cp auth.json old; printf hush-2 >new; mv new auth.json; echo kept >~/note
        grep -c fuse /proc/mounts; cat ~/.netrc";
    assert_eq!(purser.send("a", rotate).ok(), "0\nhush-key");
    purser.wait_for_value("login", "hush-2");
    purser.run(&["stop", "a"]).ok();
    assert_eq!(purser.send("a", "cat ~/note ~/.cli/*").ok(), "kept\nhush-2");
    assert_says(&files_that_hold(&purser, "kept"), &["home@a/note"]);
    assert_eq!(files_that_hold(&purser, "hush"), "");
}

#[test]
fn a_home_that_a_volume_or_a_login_covers_gets_no_volume_of_its_own() {
    let config = "[agents.a]\n$SHELL\nenv.HOME = '/shared/me'\nvolumes = ['./shared:/shared']
        [agents.b]\n$SHELL\nbind.LOGIN = 'login'
        secrets.LOGIN = { mode = 'rotating', file = '/root/auth.json' }";
    let purser = Purser::start(config, &[("login", "hush-1")]);
    purser.write("shared/me/note", "from the host");
    assert_eq!(purser.send("a", "cat ~/note").ok(), "from the host");
    purser.send("b", "cd; printf hush-2 >new; mv new auth.json").ok();
    purser.wait_for_value("login", "hush-2");
    assert!(!purser.run(&["volume", "ls"]).ok().contains("home@"));
}

#[test]
fn a_program_gets_the_users_git_identity_locale_and_time_zone_and_nothing_else() {
    let purser = on_image("[agents.b]\n$SHELL\nvolumes = ['./work/shop:/shop']");
    let git = "[user]\nname = \"Zoë \\\"Z\\\" ; Doe\"\nemail = zoe@home.test\nsigningkey = hush
        [credential]\nhelper = hush\n[includeIf \"gitdir:~/work/\"]\npath = work.inc";
    purser.write(".gitconfig", git);
    purser.write("work.inc", "[user]\nemail = zoe@work.test");
    let mut init = Command::new("git");
    init.arg("init").arg(purser.path("work/shop"));
    Running::spawn(init).ok();
    let _daemon = Detached(&purser);
    let mut up = purser.command(&["up", "--detach"]);
    up.envs([("TZ", "Asia/Tokyo"), ("LC_TIME", "C.UTF-8"), ("LC_TOKEN", "hush")]);
    up.env_remove("GIT_CONFIG_GLOBAL");
    Running::spawn(up).ok();

    let script = "cd /shop; git commit -q --allow-empty -m one; git log --format='%an <%ae>'
        git config user.email own@shop.test; git config user.email
        date +%z; echo $LC_TIME; (env; git config --list) | grep -c hush; true";
    let seen = purser.send("b", script).ok();
    assert_eq!(seen, "Zoë \"Z\" ; Doe <zoe@work.test>\nown@shop.test\n+0900\nC.UTF-8\n0");
    // This image has no time zones and no locales.
    assert_eq!(purser.send("a", "date +%z; echo ${LC_TIME-none}").ok(), "+0900\nnone");
}

#[test]
fn a_rename_over_a_mounted_file_fails_with_what_to_mount_instead() {
    let config = format!(
        "[agents.a]\ntools = ['box']\n[tools.box]\nimage = 'host'\nstart_timeout = '2m'
        command = ['python3', '-S', '/programs/stdio_server.py']
        volumes = ['./notes.json:/data/notes.json', '{}/tests/programs:/programs:ro']",
        env!("CARGO_MANIFEST_DIR")
    );
    let mut purser = Purser::new(&config);
    purser.write("notes.json", "old");
    purser.up();
    let error = purser.sh("a", "box", "cd /data; echo new >new; mv new notes.json 2>&1").ok();
    for in_result in [true, false] {
        let mut call =
            purser.call("a", "box_fail", json!({ "text": error, "in_result": in_result }));
        call.wait();
        let shown = call.stdout() + &call.stderr();
        assert_says(&shown, &["resource busy", "/data/notes.json is mounted", "mount that folder"]);
    }
    assert_eq!(purser.sh("a", "box", &format!("echo \"{error}\"")).ok(), error);
    purser.logged("/data/notes.json is mounted by itself");
    assert_eq!(purser.read("notes.json"), "old");
}

#[test]
fn a_changed_git_identity_reaches_the_next_container() {
    let purser = Purser::start("[agents.a]\n$SHELL", &[]);
    for name in ["", "Ann", "Ann", "Bob", ""] {
        purser.write(".gitconfig", &format!("[user]\nname = {name}"));
        assert_eq!(purser.send("a", "git config user.name").ok(), name);
        purser.run(&["stop", "a"]).ok();
    }
}
