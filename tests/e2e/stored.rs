//! What is kept in the state folder: backups, the vault's key, and every released format.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use serde_json::json;

use crate::declared::{declaring, template};
use crate::harness::{Purser, Registry, Running, Signal, assert_says, wait_until};

const CONFIG: &str = "
    [tools.notes]
    $TOOL
    secrets.TOKEN = { mode = 'rotating', file = '/secrets/token' }
    [agents.writer]
    $AGENT
    [agents.editor]
    tools = ['notes']
    bind = { TOKEN = 'notes/token' }";

fn start() -> Purser {
    Purser::start(CONFIG, &[("notes/token", "canary-1")])
}

#[test]
fn a_backup_of_a_running_daemon_brings_vault_tokens_and_volumes_to_another_machine() {
    let old = start();
    old.send("writer", "echo draft > a; ln a b; ln -s /etc/shadow out; mkfifo pipe; chmod 640 a")
        .ok();
    let token = old.access("editor").token;
    let mut without_tar = old.command(&["backup", "all.tar"]);
    without_tar.env("PATH", "/nonexistent");
    let mut backup = Running::spawn(without_tar);
    assert!(backup.wait().success());
    assert_says(&backup.stderr(), &["vault.key", "which it does not hold"]);
    let (archive, key) = (old.path("all.tar"), old.path(".purser/vault.key"));
    assert_eq!(fs::metadata(&archive).unwrap().permissions().mode() & 0o777, 0o600);
    let contents = String::from_utf8_lossy(&fs::read(&archive).unwrap()).into_owned();
    for secret in ["canary-1", &token, old.read(".purser/vault.key").trim()] {
        assert!(!contents.contains(secret));
    }

    let mut new = Purser::new(CONFIG);
    let (archive, key) = (archive.to_str().unwrap(), key.to_str().unwrap());
    new.run(&["restore", archive]).fails(1, &["nothing has changed", "vault.key is missing"]);
    let mut without_tar = new.command(&["restore", archive, "--key", key]);
    without_tar.env("PATH", "/nonexistent");
    Running::spawn(without_tar).ok();
    new.up();
    assert_eq!(new.vault_get("notes/token"), "canary-1");
    assert_eq!(new.access("editor").token, token);
    let found = new.send("writer", "cat b; stat -c '%h %a' a; readlink out; test -p pipe").ok();
    assert_eq!(found, "draft\n2 640\n/etc/shadow");
}

#[test]
fn a_backup_to_standard_output_is_restored_from_standard_input() {
    let purser = Purser::new(CONFIG);
    purser.vault_set("notes/token", "canary-1");
    let backup = purser.command(&["backup", "-"]).output().unwrap();
    assert!(backup.status.success() && !purser.path("-").exists());
    assert!(backup.stdout.len().is_multiple_of(512));
    fs::write(purser.path("all.tar"), backup.stdout).unwrap();
    purser.vault_set("notes/token", "canary-2");
    let archive = fs::File::open(purser.path("all.tar")).unwrap();
    let restore = purser.command(&["restore", "-", "--force"]).stdin(archive).output().unwrap();
    assert!(restore.status.success(), "{restore:?}");
    assert_eq!(purser.vault_get("notes/token"), "canary-1");
}

#[test]
fn restore_mends_a_damaged_store_and_keeps_what_it_replaced() {
    let purser = Purser::new(CONFIG);
    purser.vault_set("notes/token", "canary-1");
    purser.run(&["backup", "all.tar"]).ok();
    purser.run(&["backup", "all.tar"]).fails(1, &["all.tar exists"]);
    purser.write(".purser/purser.db", "no database");
    // SQLite would find every page in its log.
    fs::remove_file(purser.path(".purser/purser.db-wal")).ok();
    purser.run(&["vault", "ls"]).fails(1, &["is damaged", "purser restore"]);

    let mut restore = purser.run(&["restore", "all.tar"]);
    assert!(restore.wait().success());
    assert_eq!(purser.vault_get("notes/token"), "canary-1");
    let note = restore.stderr();
    let (_, replaced) = note.trim().split_once("what it replaced is in ").unwrap();
    assert_eq!(purser.read(&format!("{replaced}/purser.db")), "no database");
}

#[test]
fn restore_refuses_a_running_daemon_a_broken_archive_and_spent_tokens() {
    let mut purser = start();
    purser.run(&["backup", "all.tar"]).ok();
    purser.sh("editor", "notes", "printf canary-2 > /secrets/token").ok();
    purser.run(&["restore", "all.tar"]).fails(1, &["another purser is using"]);
    purser.down(Signal::TERM);

    let archive = fs::read(purser.path("all.tar")).unwrap();
    let mut unrelated = tar::Builder::new(Vec::new());
    unrelated.append_path_with_name(purser.path("purser.toml"), "notes.txt").unwrap();
    for (broken, why) in [
        (&archive[..5000], "is cut off"),
        (&archive[..archive.len() - 600], "is cut off"),
        (&[0; 10240], "not a tar archive"),
        (&[0x1f; 10240], "not a tar archive"),
        (b"no archive", "not a tar archive"),
        (&unrelated.into_inner().unwrap(), "has no vault"),
    ] {
        fs::write(purser.path("broken.tar"), broken).unwrap();
        purser.run(&["restore", "broken.tar"]).fails(1, &["nothing has changed", why]);
    }
    purser.run(&["restore", "all.tar"]).fails(1, &["notes/token rotated since", "--force"]);
    assert_eq!(purser.vault_get("notes/token"), "canary-2");
    purser.run(&["restore", "all.tar", "--force"]).ok();
    assert_eq!(purser.vault_get("notes/token"), "canary-1");
}

#[test]
fn the_vaults_key_changes_under_a_running_daemon_and_earlier_backups_open_with_the_old_one() {
    let mut purser = start();
    purser.run(&["backup", "all.tar"]).ok();
    let old_key = purser.read(".purser/vault.key");
    purser.run(&["vault", "rekey"]).ok();
    assert_ne!(purser.read(".purser/vault.key"), old_key);
    purser.vault_set("later", "canary-3");
    purser.down(Signal::KILL);
    assert_eq!(
        [purser.vault_get("notes/token"), purser.vault_get("later")],
        ["canary-1", "canary-3"]
    );

    purser.run(&["restore", "all.tar"]).fails(1, &["holds another key", "--key"]);
    purser.run(&["restore", "all.tar", "--key", ".purser/vault.key.old-1"]).ok();
    assert_eq!(purser.vault_get("notes/token"), "canary-1");
}

#[test]
fn the_vault_moves_to_a_key_file_elsewhere() {
    let purser = Purser::new("");
    purser.vault_set("key", "canary-1");
    purser.run(&["vault", "rekey", "--to", "keys/new"]).ok();
    purser.run(&["vault", "ls"]).fails(1, &["holds another key", "key_file"]);
    purser.configure("[vault]\nkey_file = './keys/new'");
    assert_eq!(purser.vault_get("key"), "canary-1");
}

#[test]
fn the_store_is_whole_in_its_one_file_after_an_edit_and_after_a_stop() {
    let mut purser = Purser::new(CONFIG);
    let in_a_copy =
        |purser: &Purser| with_store_of(&purser.path(".purser"), "").vault_get("notes/token");
    purser.vault_set("notes/token", "canary-1");
    assert_eq!(in_a_copy(&purser), "canary-1");
    purser.up();
    purser.sh("editor", "notes", "printf canary-2 > /secrets/token").ok();
    purser.down(Signal::TERM);
    assert_eq!(in_a_copy(&purser), "canary-2");
}

#[test]
fn a_store_of_each_format_opens_whole_and_becomes_what_a_new_one_is() {
    let ask = |purser: &Purser, query| {
        let mut sqlite = Command::new("sqlite3");
        sqlite.arg(purser.path(".purser/purser.db")).arg(query);
        Running::spawn(sqlite).ok()
    };
    let new = Purser::new("");
    new.vault_set("key", "value");
    let newest: u32 = ask(&new, "PRAGMA user_version").parse().unwrap();
    for format in 1..=newest {
        let folder = format!("{}/tests/fixtures/state/{format}", env!("CARGO_MANIFEST_DIR"));
        // The newest format gets its folder when it is released.
        if format == newest && !Path::new(&folder).exists() {
            break;
        }
        let mut old =
            with_store_of(folder.as_ref(), "[agents.editor]\n[agents.coder]\n$NATIVE_AGENT");
        let get = |words: &[&str]| old.run(&[&["vault", "get"], words].concat()).ok();
        assert_eq!([get(&["login"]), get(&["login", "--version", "1"])], ["t2", "t1"]);
        assert_eq!(["1", "2"].map(|slot| get(&["pool", "--slot", slot])), ["first", "zwei\nß"]);
        assert_eq!(get(&["structured"]), r#"{"refresh":7}"#);
        assert_eq!(get(&["removed", "--version", "1"]), "gone");
        assert_says(&old.run(&["vault", "ls"]).ok(), &["may be spent: tool notes of agent editor"]);
        assert_eq!(ask(&old, ".schema"), ask(&new, ".schema"));
        assert_eq!(ask(&old, "SELECT * FROM databases"), "coder|purser_ae80f6f1cbc5688aa9c62664");

        old.up();
        let token = "49e67bae292223848edf98b910e35767eba00ba69a1f5e8acfca2c600c29d1f1";
        assert_eq!(old.access("editor").token, token);
        let declared = old.ps().tools.remove(0);
        assert_eq!((&*declared.name, &declared.attached[..]), ("4fc5ad26", &["coder".into()][..]));
    }
}

/// The first release ran containers with the host's ids, and kept a volume as a plain folder.
#[test]
fn a_released_state_folder_opens_with_every_file_of_its_volume_and_its_database_unchanged() {
    let released = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/state/1");
    let config = "[agents.editor]\n[agents.coder]\n$SHELL\nvolumes = ['data:/data']";
    let mut purser = with_store_of(&released, &format!("{config}\nuser_namespace = false"));
    let on_host = |purser: &Purser, script: &str| {
        let mut shell = Command::new("sh");
        shell.args(["-ec", script]).current_dir(purser.path(".purser"));
        Running::spawn(shell).ok()
    };
    purser.up();
    purser.sql("coder", "create table kept as select 7").ok();
    purser.down(Signal::TERM);
    let fill = "rm purser.db*; cd volumes/*/data; mkdir -m 700 db; echo 1 >db/a; ln db/a b; ln -s /etc c
        mkfifo d; echo 2 >e; chown -R 999:998 db; chown -h 33:0 c; chown 65534:65534 d; chmod 4750 e";
    on_host(&purser, fill);
    fs::copy(released.join("purser.db"), purser.path(".purser/purser.db")).unwrap();
    // The volume's own folder gets an attribute, which moves its time of change.
    let list = "stat -c '%u:%g %A %i %Y' .; find . -mindepth 1 -printf '%p %U:%G %M %n %i %C@ %l\\n' -type f -exec cat {} \\; | sort";
    let stored = |purser: &Purser| on_host(purser, &format!("cd volumes/*/data; {list}"));
    let database_owners = "find postgres/data -printf '%U:%G\\n' | sort -u";
    let before = (stored(&purser), on_host(&purser, database_owners));
    assert_says(&before.0, &["./db/a 999:998", "./e 0:0 -rwsr-x---"]);

    purser.configure(config);
    purser.up();
    assert_ne!(purser.send("coder", "awk '{ print $2 }' /proc/self/uid_map").ok(), "0");
    assert_eq!(purser.send("coder", &format!("cd /data; {list}")).ok(), before.0);
    assert_eq!(purser.sql("coder", "table kept").ok(), "7");
    purser.down(Signal::TERM);
    assert_eq!((stored(&purser), on_host(&purser, database_owners)), before);
}

/// Asks for the event stream of the agent `editor`. Returns the status line, and the rest.
fn open_stream(purser: &Purser, token: &str) -> (String, impl Read + use<>) {
    let url = purser.access("editor").url;
    let (host, path) = url.trim_start_matches("http://").split_once('/').unwrap();
    let mut stream = TcpStream::connect(host).unwrap();
    // Shorter than the time between two keep-alive comments, so a stream that stays open fails.
    stream.set_read_timeout(Some(Duration::from_secs(50))).unwrap();
    let head = format!("Host: {host}\r\nAuthorization: Bearer {token}");
    write!(stream, "GET /{path} HTTP/1.0\r\n{head}\r\n\r\n").unwrap();
    let (mut response, mut status) = (BufReader::new(stream), String::new());
    response.read_line(&mut status).unwrap();
    (status, response)
}

#[test]
fn a_removed_agents_token_stays_dead_when_an_agent_of_that_name_is_added() {
    let mut purser = Purser::start("[agents.editor]\n[agents.other]", &[]);
    let kept = (purser.access("other").token, purser.monitor().token);
    for is_down in [false, true] {
        let old = purser.access("editor").token;
        if is_down {
            purser.down(Signal::TERM);
            purser.configure("[agents.other]");
            purser.up();
        } else {
            purser.reload("[agents.other]");
        }
        purser.down(Signal::KILL);
        purser.configure("[agents.editor]\n[agents.other]");
        purser.up();
        assert_says(&open_stream(&purser, &old).0, &["401"]);
    }
    assert_eq!((purser.access("other").token, purser.monitor().token), kept);
}

#[test]
fn a_stream_ends_when_its_token_is_renewed_or_its_agent_is_removed() {
    let purser = Purser::start("[agents.editor]", &[]);
    let renew = || drop(purser.run(&["url", "editor", "--renew"]).ok());
    let remove = || ["[agents.other]", "[agents.editor]"].iter().for_each(|it| purser.reload(it));
    for revoke in [&renew as &dyn Fn(), &remove] {
        let token = purser.access("editor").token;
        let (status, mut stream) = open_stream(&purser, &token);
        assert_says(&status, &["200"]);
        revoke();
        stream.read_to_end(&mut Vec::new()).expect("the stream ends");
        assert_says(&open_stream(&purser, &token).0, &["401"]);
    }
}

/// Makes every write to the store fail, until the result is waited for.
fn lock_store(purser: &Purser) -> Running {
    let mut sqlite = Command::new("sqlite3");
    sqlite.args(["-bail", "-cmd", ".timeout 60000"]).arg(purser.path(".purser/purser.db"));
    let sqlite = Running::spawn(sqlite).input("BEGIN IMMEDIATE;\n.shell echo locked\n");
    wait_until("the store to be locked", || sqlite.stdout().contains("locked"));
    sqlite
}

#[test]
fn an_attachment_that_the_store_refused_is_written_once_it_takes_writes_again() {
    let registry = Registry::start();
    let service = json!({ "type": "service", "scope": "instance" });
    let service = template(&registry.push("toolbox"), service);
    let mut purser = Purser::start(&declaring(&[&service], ""), &[]);
    let lock = lock_store(&purser);
    purser.run(&["restart", "coder"]).fails(1, &["the store failed"]);
    lock.ok();
    purser.send("coder", "hello").ok();

    purser.down(Signal::KILL);
    purser.up();
    let attached: Vec<_> = purser.ps().tools.into_iter().flat_map(|tool| tool.attached).collect();
    assert_eq!(attached, ["coder"]);
}

#[test]
fn a_value_is_not_granted_until_the_store_has_it_marked_as_out() {
    let mut purser = Purser::start(
        "[agents.a]\n$AGENT\nsecrets.LOGIN = { mode = 'rotating', file = '/login/token' }\nbind.LOGIN = 'login'",
        &[("login", "t1")],
    );
    let lock = lock_store(&purser);
    // A message could not be stored now, so this starts the agent without one.
    let _start = purser.run(&["restart", "a"]);
    let is_granted = || purser.agent("a").state == "running";
    wait_until("a word on the disk", || {
        is_granted() || purser.run(&["ps"]).ok().contains("the disk of")
    });
    assert!(!is_granted());
    let message = purser.send("a", "touch /shared/spent; sleep 600");
    let has_spent = || purser.path("shared/spent").exists();
    wait_until("a word to the sender", || has_spent() || message.stderr().contains("the disk of"));
    assert!(!has_spent());

    lock.ok();
    purser.wait_for_file("shared/spent");
    purser.down(Signal::KILL);
    assert_says(&purser.run(&["vault", "ls"]).ok(), &["may be spent: agent a"]);
}

/// A new state folder, with the store's one file and its key from `folder`.
fn with_store_of(folder: &Path, config: &str) -> Purser {
    let purser = Purser::new(config);
    fs::create_dir(purser.path(".purser")).unwrap();
    for name in ["purser.db", "vault.key"] {
        fs::copy(folder.join(name), purser.path(".purser").join(name)).unwrap();
    }
    purser
}

#[test]
fn the_backup_holds_a_volume_with_more_levels_than_the_shell_allows_open_files() {
    let mut purser = Purser::start("[agents.a]\n$SHELL", &[]);
    let deep = "d/".repeat(300);
    purser.send("a", &format!("mkdir -p {deep}; echo kept >{deep}file")).ok();
    purser.down(Signal::TERM);
    let mut backup = Command::new("prlimit");
    backup.args(["--nofile=128:", env!("CARGO_BIN_EXE_purser"), "-c", "purser.toml"]);
    backup.args(["backup", "all.tar"]).current_dir(purser.path("."));
    Running::spawn(backup).ok();
    purser.run(&["restore", "all.tar"]).ok();
    purser.up();
    assert_eq!(purser.send("a", &format!("cat {deep}file")).ok(), "kept");
}
