//! The commands that need no daemon: `init`, `check` and `logs`.
#![cfg(test)]

use std::fs;
use std::io::{self, BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Command, Stdio};

use purser_daemon::journal::{Level, Line, Record, Writer};
use tempfile::TempDir;

/// A home folder, which is also the working folder.
struct Home(TempDir);

impl Home {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_purser"));
        command
            .args(arguments.split(' '))
            .current_dir(&self.0)
            .env_clear()
            .env("HOME", self.0.path());
        command
    }

    /// What a command prints on standard output if it succeeds, and on standard error if not.
    #[track_caller]
    fn run(&self, arguments: &str, status: i32) -> String {
        let output = self.command(arguments).output().unwrap();
        assert_eq!(output.status.code(), Some(status), "{output:?}");
        String::from_utf8(if status == 0 { output.stdout } else { output.stderr }).unwrap()
    }

    fn log(&self, state_dir: &str, actor: &str, agent: Option<&str>, message: &str) {
        let record =
            Record { agent: agent.map(String::from), ..Record::new(Level::Info, actor, message) };
        let line = Line { author: record.author, text: record.to_json() };
        Writer::open(&self.path(state_dir)).unwrap().write(&[line]).unwrap();
    }
}

fn last_word(line: &str) -> &str {
    line.rsplit(' ').next().unwrap()
}

#[test]
fn init_writes_a_config_that_passes_the_check_and_never_overwrites() {
    let home = Home::new();
    assert!(home.run("check", 2).contains("purser init"));
    home.run("init", 0);
    assert!(home.run("check", 0).ends_with("is valid: 2 agents, 1 tool\n"));

    fs::write(home.path("purser.toml"), "# mine").unwrap();
    assert!(home.run("init", 1).starts_with("error: purser.toml already exists"));
    assert_eq!(fs::read_to_string(home.path("purser.toml")).unwrap(), "# mine");
}

#[test]
fn the_flag_comes_before_the_variable_the_working_folder_and_the_users_folder() {
    let home = Home::new();
    let checked = |arguments, variable| {
        let output = home.command(arguments).env("PURSER_CONFIG", variable).output().unwrap();
        String::from_utf8(output.stdout).unwrap()
    };
    home.run("init -c .config/purser/purser.toml", 0);
    assert!(checked("check", "").contains("/.config/purser/purser.toml "));
    for file in ["purser.toml", "variable.toml", "flag.toml"] {
        home.run(&format!("-c {file} init"), 0);
    }
    assert!(checked("check", "").starts_with(home.path("purser.toml").to_str().unwrap()));
    assert!(checked("check", "variable.toml").contains("/variable.toml "));
    assert!(checked("check -c flag.toml", "variable.toml").contains("/flag.toml "));
}

#[test]
fn the_users_config_keeps_its_state_in_the_users_state_folder_however_it_is_named() {
    let home = Home::new();
    home.run("init -c .config/purser/purser.toml", 0);
    home.log(".local/state/purser", "vault", None, "found");
    for arguments in ["logs", "logs -c .config/purser/../purser/purser.toml"] {
        assert_eq!(last_word(&home.run(arguments, 0)), "found\n");
    }
}

#[test]
fn check_exits_with_2_for_what_would_not_start() {
    let home = Home::new();
    fs::write(home.path("purser.toml"), "[agents.a]\nimage = 'x'\nsecrets.S.env = 'S'").unwrap();
    assert!(home.run("check", 2).contains("purser.toml:1: agents.a: a takes the secret S"));
}

#[test]
fn logs_picks_lines_by_agent_or_actor_and_names_the_nearest_of_an_unknown_name() {
    let home = Home::new();
    home.run("init", 0);
    home.log(".purser", "service_tool", Some("helper,former"), "one");
    home.log(".purser", "vault", None, "two");
    home.log(".purser", "agent", Some("helper"), "three");

    for (arguments, expected) in [
        ("logs", "one two three"),
        ("logs helper", "one three"),
        ("logs former", "one"),
        ("logs vault", "two"),
        ("logs -n 2", "two three"),
        ("logs editor", ""),
    ] {
        let lines = home.run(arguments, 0);
        assert_eq!(lines.lines().map(last_word).collect::<Vec<_>>().join(" "), expected);
    }
    let record: Record = serde_json::from_str(&home.run("logs vault --json", 0)).unwrap();
    assert_eq!(record.message, "two");
    assert!(home.run("logs formr", 2).contains("the nearest is \"former\""));
}

#[test]
fn logs_follows_new_lines_and_ends_quietly_when_its_reader_goes() {
    let home = Home::new();
    home.run("init", 0);
    let (reader, writer) = io::pipe().unwrap();
    let mut child = home.command("logs -f").stdout(writer).stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(reader).lines();
    for message in ["one", "two"] {
        home.log(".purser", "vault", None, message);
        assert_eq!(last_word(&lines.next().unwrap().unwrap()), message);
    }
    drop(lines);
    // Another test's child may hold the pipe open for a moment, between its fork and its exec.
    while child.try_wait().unwrap().is_none() {
        home.log(".purser", "vault", None, "unread");
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
}
