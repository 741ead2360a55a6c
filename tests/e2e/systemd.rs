//! Purser as a systemd service. `tests/deploy/run` runs the units under a real systemd.

use std::os::unix::net::UnixDatagram;
use std::process::Command;
use std::sync::mpsc;
use std::{fs, iter, thread};

use crate::harness::{Purser, Running, Signal, wait_for};

#[test]
fn the_daemon_takes_its_key_as_a_credential_and_reports_readiness_life_and_its_stop() {
    let purser = Purser::new("");
    purser.vault_set("login", "canary");
    fs::rename(purser.path(".purser/vault.key"), purser.path("shared/purser-vault-key")).unwrap();
    let socket = UnixDatagram::bind(purser.path("notify")).unwrap();
    let receive = move || {
        let mut notice = [0; 64];
        let length = socket.recv(&mut notice).unwrap();
        String::from_utf8_lossy(&notice[..length]).trim().to_owned()
    };
    // They are taken as they come, as systemd takes them: past ten unread ones the sender blocks.
    let (sender, notices) = mpsc::channel();
    thread::spawn(move || iter::repeat_with(receive).try_for_each(|notice| sender.send(notice)));
    let next = || wait_for("a notice", || notices.try_recv().ok());

    let mut up = purser.command(&["up"]);
    up.env("CREDENTIALS_DIRECTORY", purser.path("shared"));
    up.env("NOTIFY_SOCKET", purser.path("notify")).env("WATCHDOG_USEC", "300000");
    let daemon = Running::spawn(up);
    assert_eq!(next(), "READY=1");
    assert_eq!(purser.vault_get("login"), "canary");
    assert_eq!([next(), next()], ["WATCHDOG=1"; 2]);
    daemon.process().signal(Signal::TERM);
    while next() != "STOPPING=1" {}
    daemon.ok();
}

#[test]
fn systemd_finds_nothing_wrong_with_the_units() {
    for kind in ["system", "user"] {
        let purser = Purser::empty();
        let unit = format!("{}/deploy/systemd/{kind}/purser.service", env!("CARGO_MANIFEST_DIR"));
        let unit = fs::read_to_string(unit).unwrap();
        purser.write(
            "purser.service",
            &unit.replace("/usr/bin/purser", env!("CARGO_BIN_EXE_purser")),
        );
        let mut verify = Command::new("systemd-analyze");
        verify
            .args([&format!("--{kind}"), "verify", "--man=no"])
            .arg(purser.path("purser.service"));
        verify.env("XDG_RUNTIME_DIR", purser.path("shared"));
        let mut verify = Running::spawn(verify);
        assert!(verify.wait().success(), "{}", verify.stderr());
        assert!(!verify.stderr().contains("purser.service"), "{}", verify.stderr());
    }
}
