//! A Purser under load, and what must hold of it whatever happens.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use serde_json::json;

use super::load::{Acknowledged, Client};
use crate::harness::{
    Issuer, Purser, Running, SMALL_DISK, portable_tool, small_disk_size, token, wait_until,
};

const ROTATING: &str = "secrets.LOGIN = { mode = 'rotating', file = '/login/token' }";

pub(super) struct World {
    /// The commands that the clients repeat. Those that `call` answer with the token that they used.
    commands: Vec<Vec<String>>,
    clients: Vec<Client>,
    rotations: Vec<Acknowledged>,
    rows: Vec<String>,
    pub(super) issuer: Issuer,
    pub(super) daemon: Purser,
    pub(super) provider: Option<Purser>,
}

/// What a daemon holds while nothing is asked of it.
#[derive(Debug)]
pub(super) struct Footprint {
    pub(super) descriptors: usize,
    pub(super) kibibytes: usize,
}

impl World {
    /// Three tools on one login, and an agent whose tool writes to its files and to a database.
    /// The state is on a small disk, so the caller needs a mount namespace of its own.
    pub(super) fn on_one_machine() -> Self {
        let issuer = Issuer::start();
        let mut daemon = Purser::new(&format!(
            "{}
            [tools.native]\n$NATIVE_TOOL
            arguments.secrets.LOGIN = 'rotating'
            secrets.LOGIN.mode = 'rotating'
            [tools.box]\n$TOOL\ntype = 'transient'
            [tools.files]\n$TOOL\ntype = 'transient'
            mounts = [{{ agent = '/workspace', tool = '/data' }}]
            [agents.a]\ntools = ['stock', 'native']\nbind.LOGIN = 'login'
            [agents.b]\ntools = ['stock']\nbind.LOGIN = 'login'
            [agents.reader]\ntools = ['box']
            [agents.coder]\n$AGENT\ntools = ['files']",
            spender(&issuer),
        ));
        mount_small_disk(&daemon.path(".purser"));
        daemon.vault_set("login", "t0");
        daemon.up();
        daemon.tool_sql("coder", "files", "create table rows (id serial)");
        daemon.sh("reader", "box", "true").ok();
        let save = "psql -XqAtc 'insert into rows default values returning id' \"$DATABASE_URL\" \\
            >/data/row && echo saved";
        daemon.write("shared/save", save);
        let message = r#"ask files_sh '{"command": "sh /shared/save"}' | grep -q saved && cat row"#;
        let commands: [&[&str]; _] = [
            &["call", "a", "stock_rotate"],
            &["call", "b", "stock_rotate"],
            &["call", "a", "native_rotate", r#"{"name": "LOGIN"}"#],
            &["send", "coder", message],
        ];
        Self::under_load(&commands, issuer, daemon, None)
    }

    /// One login, shared by a tool here and a tool on a `purser provider`.
    pub(super) fn with_a_provider() -> Self {
        let issuer = Issuer::start();
        let mut provider = Purser::provider("listen = '127.0.0.1:0'\nallow_private_network = true");
        let url = provider.provide();
        // It must come back at the same address.
        let config = provider.read("purser.toml");
        let (head, keys) = config.split_once("[provider]").unwrap();
        let keys = keys.replace("127.0.0.1:0", url.trim_start_matches("wss://"));
        provider.write("purser.toml", &format!("{head}[provider]{keys}"));
        let config = format!(
            "{}[tools.far]\nprovider = 'far'\n{}\n{ROTATING}\n{}\n{}
            [agents.a]\ntools = ['far', 'stock']\nbind.LOGIN = 'login'",
            provider.table(&url),
            portable_tool(),
            issuer.network(),
            spender(&issuer),
        );
        let daemon = Purser::start(&config, &[("far", &token("one")), ("login", "t0")]);
        let rotate = json!({ "name": "/login/token", "issuer": issuer.port }).to_string();
        let commands: [&[&str]; _] =
            [&["call", "a", "far_rotate", &rotate], &["call", "a", "stock_rotate"]];
        Self::under_load(&commands, issuer, daemon, Some(provider))
    }

    fn under_load(
        commands: &[&[&str]],
        issuer: Issuer,
        daemon: Purser,
        provider: Option<Purser>,
    ) -> Self {
        let commands =
            commands.iter().map(|it| it.iter().map(|&word| word.into()).collect()).collect();
        let (clients, rotations, rows) = Default::default();
        let mut world = Self { commands, clients, rotations, rows, issuer, daemon, provider };
        world.resume();
        world
    }

    pub(super) fn resume(&mut self) {
        for command in &self.commands {
            let words: Vec<_> = command.iter().map(String::as_str).collect();
            self.clients.push(Client::start(&self.daemon.path("purser.toml"), &words));
        }
        self.await_progress(Instant::now());
    }

    /// Waits until every client has succeeded with a command that began after `then`.
    pub(super) fn await_progress(&self, then: Instant) {
        for client in &self.clients {
            wait_until(&client.name, || {
                self.cut_back_offs_short();
                client.has_succeeded_since(then)
            });
        }
    }

    /// Tools that are killed so often would spend the run in back-off, which any edit of the vault ends.
    fn cut_back_offs_short(&self) {
        if self.daemon.ps().tools.iter().any(|tool| tool.state == "backoff") {
            // It is refused for a moment after a full disk, until a stalled write-back is retried.
            self.daemon.run(&["vault", "set", "nudge"]).input("a-value-that-nobody-takes").wait();
        }
    }

    /// Ends the load, and waits until no lock is held and nobody waits for one.
    pub(super) fn pause(&mut self) {
        for client in self.clients.drain(..) {
            if client.name.starts_with("call") {
                self.rotations.extend(client.stop());
            } else {
                self.rows.extend(client.stop().into_iter().map(|it| it.answer));
            }
        }
        if self.provider.is_none() {
            // No client keeps this one up, and a footprint counts its descriptors.
            wait_until("the reader's tool", || {
                self.daemon.sh("reader", "box", "true").wait().success()
            });
        }
        self.daemon.free_value("login");
    }

    pub(super) fn footprint(&self) -> Footprint {
        let daemon = self.daemon.daemon().process();
        let status = daemon.file("status");
        let anonymous = status.split_once("RssAnon:").unwrap().1.split_whitespace().next();
        Footprint {
            descriptors: daemon.descriptors(),
            kibibytes: anonymous.unwrap().parse().unwrap(),
        }
    }

    /// Checks all that was acknowledged against what is there now. Returns the count of rotations.
    pub(super) fn audit(&mut self) -> usize {
        assert!(!self.daemon.path("shared/overlaps").exists(), "the login had two holders at once");
        assert!(self.issuer.spent() > 0 && self.issuer.reused().is_empty());
        let number = |token: &str| token.strip_prefix('t').unwrap().parse::<u64>().unwrap();
        self.rotations.sort_by_key(|call| number(&call.answer));
        let mut latest_start = self.rotations[0].began;
        for [earlier, later] in self.rotations.array_windows() {
            assert_ne!(earlier.answer, later.answer, "two callers were told of one token");
            latest_start = latest_start.max(earlier.began);
            assert!(latest_start < later.ended, "the rotation from {} was lost", later.answer);
        }
        let last = self.rotations.last().unwrap();
        assert!(number(&self.daemon.vault_get("login")) > number(&last.answer));

        if self.provider.is_none() {
            let stored = self.daemon.db_shell("coder/files", "table rows").ok();
            let stored: BTreeSet<_> = stored.lines().collect();
            assert_eq!(self.rows.iter().find(|row| !stored.contains(row.as_str())), None);
        }
        self.rotations.len()
    }
}

fn spender(issuer: &Issuer) -> String {
    let command = format!("command = ['/programs/spender.sh', '{}']", issuer.port);
    format!("[tools.stock]\n$HOST\n{command}\n{ROTATING}\n{}", issuer.network())
}

fn mount_small_disk(folder: &Path) {
    fs::create_dir(folder).unwrap();
    let options = format!("size={},mode=700", small_disk_size());
    let mut mount = Command::new("mount");
    mount.args(["-t", "tmpfs", "-o", &options, SMALL_DISK]).arg(folder);
    Running::spawn(mount).ok();
}
