//! `purser exec` and `purser cp`.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::Command;

use crate::harness::{Purser, Running, cluster, portable_tool, token, wait_until};

const CONFIG: &str = "[tools.box]\n$TOOL\nenv.WHO = 'box'\nsleep_after = '1s'
    [tools.brief]\n$TOOL\ntype = 'transient'\nenv.WHO = 'brief'
    [agents.coder]\n$AGENT\nuser = '1000'\ntools = ['box', 'brief']
    secrets.KEY.env = 'KEY'\nbind.KEY = 'key'
    [agents.editor]";

fn start() -> Purser {
    Purser::start(CONFIG, &[("key", "first-key")])
}

impl Purser {
    fn exec(&self, name: &str, script: &str) -> Running {
        self.run(&["exec", name, "--", "sh", "-c", script])
    }
}

#[test]
fn a_command_has_the_programs_user_folder_and_present_secrets_and_its_own_streams_and_status() {
    let purser = start();
    let mut exec =
        purser.exec("coder", "id -u; pwd; echo $KEY; cat; echo no >&2; exit 7").input("in");
    assert_eq!(exec.wait().code(), Some(7));
    assert_eq!((&*exec.stdout(), &*exec.stderr()), ("1000\n/workspace\nfirst-key\nin", "no\n"));

    purser.vault_set("key", "second-key");
    assert_eq!(purser.run(&["exec", "coder"]).input("echo $KEY").ok(), "second-key");
    purser.run(&["exec", "coder", "nothing"]).fails(127, &["has no command"]);
    purser.exec("editor", "true").fails(2, &["has no image"]);
    purser.exec("coder/nothing", "true").fails(2, &["is not a tool"]);

    wait_until("the tool to sleep", || purser.tools("box")[0].state == "sleeping");
    for tool in ["box", "brief"] {
        assert_eq!(purser.exec(&format!("coder/{tool}"), "echo $WHO").ok(), tool);
    }
}

#[test]
fn on_a_terminal_a_shell_gets_its_size_and_ctrl_c_and_the_terminal_is_put_back() {
    let purser = start();
    let exec = purser.command(&["exec", "coder"]);
    let mut person = Command::new("python3");
    person.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs/terminal.py"));
    person.arg(exec.get_program()).args(exec.get_args()).current_dir(purser.path(""));
    assert_eq!(Running::spawn(person).ok(), "9 cooked");
}

#[test]
fn a_command_runs_beside_the_jobs_and_ends_when_its_operator_leaves() {
    let purser = start();
    let job = purser.detach("coder", "echo $$ >/workspace/job; exec sleep 6001");
    let wait =
        "until [ -s job ]; do sleep 0.02; done; kill -0 $(cat job); echo $$; exec sleep 6002";
    let exec = purser.exec("coder", wait);
    wait_until("the command to see the job", || exec.stdout().ends_with('\n'));
    let is_alive = format!("kill -0 {}", exec.stdout().trim());
    purser.run(&["jobs", "cancel", &job]).ok();
    purser.send("coder", &is_alive).ok();
    drop(exec);
    wait_until("the command to end", || !purser.send("coder", &is_alive).wait().success());
}

#[test]
fn a_rotating_secret_is_held_while_a_command_runs_and_its_new_value_is_stored() {
    let login = "secrets.LOGIN = { mode = 'rotating', file = '/login/token' }";
    let purser = Purser::start(
        &format!(
            "[tools.box]\n$TOOL\n{login}\n[agents.a]\ntools = ['box']\nbind.LOGIN = 'login'
            [agents.coder]\n$AGENT\n{login}\nbind.LOGIN = 'login'"
        ),
        &[("login", "0")],
    );
    purser.running("box");
    let rotate = "n=$(cat /login/token); echo $n; read _; printf $((n + 1)) >/login/token";
    for (name, spent, next) in [("coder", "0\n", "1"), ("a/box", "1\n", "2")] {
        let exec = purser.exec(name, rotate);
        wait_until("the command to have the value", || exec.stdout() == spent);
        let message = purser.send("coder", "cat /login/token");
        wait_until("the message to wait", || message.stderr().contains("waiting for"));
        exec.input("\n").ok();
        assert_eq!(message.ok(), next);
        assert!(purser.free_value("login")["unheard"].is_null());
    }
}

#[test]
fn cp_carries_a_tree_in_and_out_with_its_modes_and_links() {
    let purser = start();
    let large: String = (0..400_000).map(|n| format!("{n}\n")).collect();
    purser.write("tree/deep/er/large", &large);
    purser.write("tree/run me", "echo ran");
    fs::set_permissions(purser.path("tree/run me"), fs::Permissions::from_mode(0o750)).unwrap();
    symlink("/etc/passwd", purser.path("tree/link")).unwrap();

    purser.run(&["cp", "tree", "coder:"]).ok();
    let seen =
        purser.exec("coder", "cd tree; stat -c '%u %a' 'run me'; readlink link; mkfifo pipe");
    assert_eq!(seen.ok(), "1000 750\n/etc/passwd");
    let mut out = purser.run(&["cp", "coder:/workspace/tree", "back"]);
    assert!(out.wait().success() && out.stderr().contains("left out"), "{}", out.stderr());
    assert!(purser.read("back/deep/er/large") == large && purser.path("back/link").is_symlink());

    purser.run(&["cp", "back/run me", "coder/box:/tmp/script"]).ok();
    assert!(purser.run(&["cp", "coder/box:/tmp/script", "-"]).ok().contains("echo ran"));
    purser.run(&["cp", "coder:nothing", "here"]).fails(1, &["in the container", "No such file"]);
    purser.run(&["cp", "nothing", "coder:"]).fails(1, &["cannot read", "No such file"]);
    purser.run(&["cp", "tree", "coder:/proc"]).fails(1, &["in the container", "cannot make"]);
    purser.run(&["cp", "tree", "back"]).fails(2, &["AGENT:PATH"]);
}

#[test]
fn exec_and_cp_work_on_a_remote_provider() {
    let mut provider = Purser::provider(&format!(
        "listen = '127.0.0.1:0'\nallow_private_network = {}",
        cluster::is_in_use()
    ));
    let url = provider.provide();
    let (table, tool) = (provider.table(&url), portable_tool());
    let config =
        format!("{table}[tools.box]\nprovider = 'far'\n{tool}\n[agents.a]\ntools = ['box']");
    let purser = Purser::start(&config, &[("far", &token("one"))]);
    purser.write("note", "from here");
    purser.run(&["cp", "note", "a/box:/tmp"]).ok();
    let print = "print(open('/tmp/note').read())";
    assert_eq!(purser.run(&["exec", "a/box", "python3", "-Sc", print]).ok(), "from here");
}
