//! The bounds on named volumes and homes, and what `purser df` shows.

use std::path::PathBuf;
use std::time::Duration;
use std::{fs, thread};

use serde_json::Value;

use crate::harness::{Process, Purser, Running, Signal, assert_says, wait_for, wait_until};

const FILL: &str = "head -c 8M /dev/zero >>large; sleep 600";

fn folder(purser: &Purser, volume: &str) -> PathBuf {
    let identities = fs::read_dir(purser.path(".purser/volumes")).unwrap().flatten();
    identities.map(|it| it.path().join(volume)).find(|it| it.exists()).unwrap()
}

fn row(purser: &Purser, volume: &str) -> Value {
    let report = purser.run(&["df", "--json"]).json();
    report["volumes"].as_array().unwrap().iter().find(|it| it["name"] == volume).unwrap().clone()
}

#[test]
fn disk_bounds_a_home_whose_files_stay_and_whose_writer_gets_one_chance_to_shrink_it() {
    let config = |disk| format!("[agents.a]\n$SHELL\ndisk = '{disk}'");
    let purser = Purser::start(&config("4MiB"), &[]);
    let fill = || purser.send("a", &format!("cd; {FILL}")).fails(1, &["raise `disk`"]);
    purser.send("a", "echo kept >~/note").ok();
    fill();
    purser.logged("the volume home@a holds");
    assert_eq!(purser.send("a", "cat ~/note; rm ~/large").ok(), "kept");

    purser.run(&["stop", "a"]).ok();
    fill();
    fill();
    purser.send("a", "true").fails(1, &["stopped twice", "`disk`", "purser volume rm home@a"]);
    assert_says(&purser.run(&["df"]).ok(), &["4.0 MiB  over its limit"]);
    purser.reload(&config("64MiB"));
    assert_eq!(purser.send("a", "ls ~").ok(), "large\nnote");
}

#[test]
fn a_call_to_a_tool_that_its_full_home_bars_fails_with_that_reason() {
    let config = |home| {
        format!(
            "[tools.box]\n$TOOL\n[agents.editor]\ntools = ['box']\n[volumes.'{home}']\nsize = '4MiB'"
        )
    };
    let purser = Purser::start(&config("home@editor.box"), &[]);
    purser.run(&["exec", "box", "--", "true"]).fails(2, &["editor/box"]);
    for _ in 0..2 {
        purser.running("box");
        let fill = format!("cd; {FILL}");
        purser.run(&["exec", "editor/box", "--", "sh", "-c", &fill]).fails(1, &["purser logs"]);
    }
    purser.logged("stopped twice");
    purser.sh("editor", "box", "true").fails(1, &["stopped twice", "raise `size`"]);

    purser.configure(&config("home@box"));
    let mut reload = purser.run(&["reload"]);
    assert!(reload.wait().success());
    assert_says(&reload.stderr(), &["no agent or tool has this volume", "home@editor.box"]);
}

#[test]
fn a_volume_that_is_larger_than_its_new_size_opens_and_may_shrink_but_not_grow() {
    let entry = "[agents.a]\n$SHELL\nvolumes = ['data:/data']\nworkdir = '/data'";
    let mut purser = Purser::start(entry, &[]);
    let sums =
        purser.send("a", "for f in 1 2 3; do head -c 8M /dev/urandom >$f; done; cksum *").ok();
    purser.down(Signal::TERM);
    purser.configure(&format!("[volumes.data]\nsize = '4MiB'\n{entry}\ndisk = '1GiB'"));
    purser.up();
    assert_eq!(purser.send("a", "cksum *").ok(), sums);
    purser.send("a", FILL).fails(1, &["raise `size`"]);
    assert_eq!(purser.send("a", "rm large 1 2; ls").ok(), "3");
    assert_eq!(row(&purser, "data")["limit"], 4 << 20);

    purser.configure(&format!("[volumes.dta]\nsize = '4MiB'\n{entry}"));
    let mut check = purser.run(&["check"]);
    assert_eq!(check.wait().code(), Some(2));
    assert_says(&check.stderr(), &["volumes.dta: no agent or tool has this volume"]);
}

#[test]
fn no_way_of_filling_a_volume_escapes_its_bound() {
    fill_in_every_way(|purser| purser);
}

#[test]
fn no_way_of_filling_a_volume_escapes_its_bound_under_an_ordinary_user() {
    fill_in_every_way(|purser| purser.of_ordinary_user("200000:65536"));
}

fn fill_in_every_way(set_up: impl FnOnce(Purser) -> Purser) {
    let watched = ["empty-files", "deep", "read-only", "spliced", "reserved"];
    let ways = [&watched[..], &["deleted", "mapped", "mapped-deleted"]].concat();
    let entries = ways.iter().map(|way| {
        format!(
            "[agents.{way}]\n$SHELL\ndisk = '8MiB'
            volumes = ['./shared:/shared', '{way}:/data', '{way}:/read-only:ro']\n"
        )
    });
    let purser = Purser::new(&String::from_iter(entries));
    purser.write("shared/fill.py", include_str!("../programs/fill.py"));
    let go = fs::File::create(purser.path("shared/go")).unwrap();
    go.lock().unwrap();
    let mut purser = set_up(purser);
    purser.up();
    let writers = Vec::from_iter(ways.iter().map(|way| {
        let writer = purser.send(way, &format!("python3 -S /shared/fill.py {way} /data"));
        // As an ordinary user, a deleted file counts as the whole of its mapping.
        let is_ready = || fs::remove_file(purser.path("shared/ready")).is_ok();
        wait_until(way, || is_ready() || writer.stderr().contains("`disk`"));
        writer
    }));
    for way in watched {
        wait_until_asleep(launcher(&purser, way));
    }
    go.unlock().unwrap();
    for writer in writers {
        writer.fails(1, &["filling a volume past the entry's `disk`"]);
    }

    let reserved = fs::read(folder(&purser, "reserved").join("file")).unwrap();
    assert!(reserved.starts_with(b"kept") && reserved.len() == 32 << 20);
    assert!(row(&purser, "reserved")["bytes"].as_u64().unwrap() < 1 << 20);
}

#[test]
fn linux_aio_whose_writes_the_kernel_does_not_report_is_not_offered() {
    let purser = Purser::start("[agents.a]\n$SHELL", &[]);
    let call = if cfg!(target_arch = "x86_64") { 206 } else { 0 };
    let io_setup = format!(
        "python3 -Sc 'from ctypes import *
CDLL(None, use_errno=True).syscall({call}, 1, byref(c_ulong())); print(get_errno())'"
    );
    assert_eq!(
        purser.send("a", &io_setup).ok(),
        rustix::io::Errno::NOSYS.raw_os_error().to_string()
    );
}

#[test]
fn a_sparse_file_counts_as_what_it_holds() {
    let purser = Purser::start("[agents.a]\n$SHELL\ndisk = '4MiB'", &[]);
    purser.send("a", "truncate -s 1T sparse; echo end >>sparse").ok();
    purser.run(&["stop", "a"]).ok();
    assert_eq!(purser.send("a", "tail -c 4 sparse").ok(), "end");
    assert!(!purser.run(&["logs"]).ok().contains("the volume"));
}

#[test]
fn a_login_that_is_rotated_as_its_holder_is_stopped_is_kept() {
    let config = "[agents.a]\n$SHELL\ndisk = '4MiB'\nbind.LOGIN = 'login'
        secrets.LOGIN = { mode = 'rotating', file = '/login/token' }";
    let purser = Purser::start(config, &[("login", "t0")]);
    let script = "trap 'printf t1 >/login/token; exit' TERM
        head -c 8M /dev/zero >large; sleep 600 & wait";
    purser.send("a", script).fails(1, &["raise `disk`"]);
    purser.wait_for_value("login", "t1");
    assert!(!purser.run(&["vault", "ls"]).ok().contains("may be spent"));
}

fn launcher(purser: &Purser, agent: &str) -> Process {
    purser.agent(agent).process().parent().unwrap()
}

/// Waits until it has not woken for longer than any interval at which it measures.
fn wait_until_asleep(process: Process) {
    let wakes = || process.file("status").split_once("voluntary_ctxt").unwrap().1.to_owned();
    wait_for("it to sleep", || {
        let before = wakes();
        thread::sleep(Duration::from_millis(1200));
        (wakes() == before).then_some(())
    });
}

#[test]
fn df_shows_the_homes_of_entries_and_projects_that_are_gone_and_prune_deletes_only_those() {
    let kept = "[tools.box]\n$TOOL\nproject = 'rw'\n[agents.editor]\ntools = ['box']
        [agents.kept]\n$SHELL";
    let mut purser = Purser::start(&format!("{kept}\n[agents.gone]\n$SHELL"), &[]);
    let projects = tempfile::tempdir().unwrap();
    for project in ["here", "left"].map(|name| projects.path().join(name)) {
        fs::create_dir(&project).unwrap();
        let config = purser.path("purser.toml");
        let arguments = ["-c", config.to_str().unwrap(), "call", "editor", "box_sh"];
        let mut call = purser.command(&arguments);
        call.arg(r#"{"command": "touch ~/file"}"#).current_dir(project);
        Running::spawn(call).ok();
    }
    purser.send("kept", "true").ok();
    purser.send("gone", "head -c 2M /dev/zero >~/cache").ok();
    purser.down(Signal::TERM);
    fs::remove_dir(projects.path().join("left")).unwrap();
    purser.configure(kept);
    purser.up();

    let report = purser.run(&["df", "--json"]).json();
    let volumes = report["volumes"].as_array().unwrap();
    let abandoned = Vec::from_iter(volumes.iter().filter(|it| it["abandoned"] == true));
    let [project, agent] = abandoned[..] else { panic!("{report}") };
    assert_says(project["name"].as_str().unwrap(), &["home@editor.box@left-"]);
    assert_eq!(agent["name"], "home@gone");
    assert!(report["totals"]["volumes"].as_u64() > Some(2 << 20), "{report}");

    purser.run(&["volume", "prune"]).input("").fails(1, &["nothing was deleted", "--yes"]);
    assert_eq!(purser.run(&["volume", "prune", "--yes"]).ok().lines().count(), 2);
    let left = purser.run(&["df"]).ok();
    assert_says(&left, &["home@kept", "box@here-", "workspace@gone", "reserved for the vault"]);
    assert!(!left.contains("abandoned"), "{left}");
}
