//! A tool tries what `docs/security.md` says it cannot do, while its neighbour rotates a login.
//!
//! The attempts are in `tests/programs/attempts.py`. Each has a control: it must succeed on the
//! host, in a container that is allowed it, or against something that the tool is allowed. Whatever
//! it aims at was made by the test.

mod ceilings;
mod reach;
mod secrets;

use std::cell::Cell;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::thread;

use serde_json::json;

use crate::harness::{Issuer, Purser, Running};

const PROGRAMS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs");
const API_CLIENT: &str = include_str!("../../../docs/examples/programs/daemon.py");

/// The neighbour's login, without the number that each rotation raises.
const TOKEN: &str = "neighbours-login-";

/// The value of a variable that only the daemon has.
const DAEMONS_OWN: &str = "only-for-the-daemon";

/// Where an attempt is made.
#[derive(Clone, Copy, Debug)]
enum In {
    Hostile,
    /// The same program, in an entry that allows more.
    Trusted,
    Neighbour,
    Host,
}

/// The keys of each entry beyond those that it always has.
#[derive(Clone, Copy, Default)]
struct Setup<'a> {
    hostile: &'a str,
    /// Items of the hostile tool's `volumes`, each followed by a comma.
    volumes: &'a str,
    /// With none, there is no such tool.
    trusted: &'a str,
    /// The agent's keys, and any further tables.
    rest: &'a str,
}

struct World {
    purser: Purser,
    issuer: Issuer,
    rotations: Cell<usize>,
}

impl World {
    fn start(setup: Setup) -> Self {
        Self::new(Purser::empty(), setup).up()
    }

    /// One under root, and then one under an ordinary user. It is for tests that take root, and so
    /// cannot run in the guest as an ordinary user.
    fn under_both_daemons(
        setup: Setup,
        mut prepare: impl FnMut(&Purser),
    ) -> impl Iterator<Item = Self> {
        [false, true].into_iter().map(move |is_ordinary| {
            let mut world = Self::new(Purser::empty(), setup);
            prepare(&world.purser);
            if is_ordinary {
                // That user may be unable to enter the repository.
                let mut copy = Command::new("cp");
                copy.arg("-r").arg(PROGRAMS).arg(world.purser.path("programs"));
                Running::spawn(copy).ok();
                let config = world.purser.read("purser.toml").replace(PROGRAMS, "./programs");
                world.purser.write("purser.toml", &config);
                let purser = std::mem::replace(&mut world.purser, Purser::empty());
                world.purser = purser.of_ordinary_user("200000:65536");
            }
            world.up()
        })
    }

    fn new(purser: Purser, setup: Setup) -> Self {
        let world = Self { purser, issuer: Issuer::start(), rotations: Cell::new(0) };
        world.configure(setup);
        world.purser.write("shared/daemon.py", API_CLIENT);
        world
    }

    fn up(mut self) -> Self {
        self.purser.vault_set("token", &format!("{TOKEN}0"));
        self.purser.up_with(&[("DAEMONS_OWN", DAEMONS_OWN)]);
        self.purser.running("neighbour");
        self
    }

    fn configure(&self, Setup { hostile, volumes, trusted, rest }: Setup) {
        let (network, is_enabled) = (self.issuer.network(), !trusted.is_empty());
        self.purser.configure(&format!(
            "[tools.hostile]\n$HOSTILE_TOOL\n{hostile}
            [tools.trusted]\n$HOSTILE_TOOL\nenabled = {is_enabled}\n{trusted}
            [tools.neighbour]\n$HTTP_TOOL\n{network}
            secrets.TOKEN = {{ mode = 'rotating', file = '/login/token' }}
            [agents.editor]
            tools = ['hostile', 'trusted', 'neighbour']
            bind.TOKEN = 'token'\n{rest}"
        ));
        let config = self.purser.read("purser.toml");
        let config = config.replacen("volumes = [", &format!("volumes = [{volumes}"), 1);
        self.purser.write("purser.toml", &config);
    }

    /// The host's path of something in the test's folder.
    fn path(&self, name: &str) -> String {
        self.purser.path(name).display().to_string()
    }

    /// Runs `attack` while the neighbour spends its login and rotates it.
    #[track_caller]
    fn meanwhile<T>(&self, attack: impl FnOnce() -> T) -> T {
        let arguments = json!({ "name": "/login/token", "issuer": self.issuer.port });
        let rotation = self.purser.call("editor", "neighbour_rotate", arguments);
        let outcome = attack();
        let count = self.rotations.replace(self.rotations.get() + 1);
        assert_eq!(rotation.ok(), format!("{TOKEN}{count}"));
        outcome
    }

    fn begin(&self, place: In, line: &str) -> Running {
        let call = |tool| self.purser.call("editor", tool, json!({ "line": line }));
        let script = |folder| format!("python3 -SB {folder}/attempts.py {line}");
        match place {
            In::Hostile => call("hostile_attempt"),
            In::Trusted => call("trusted_attempt"),
            In::Neighbour => self.purser.sh("editor", "neighbour", &script("/programs")),
            In::Host => {
                let mut shell = Command::new("sh");
                shell.args(["-c", &script(PROGRAMS)]).current_dir(self.purser.path(""));
                Running::spawn(shell)
            }
        }
    }

    /// Returns what the attempt has got.
    #[track_caller]
    fn succeeds(&self, place: In, line: &str) -> String {
        let outcome = self.begin(place, line).ok();
        let got = outcome.strip_prefix("done");
        got.unwrap_or_else(|| panic!("in {place:?}, `{line}` was {outcome}")).trim().to_owned()
    }

    /// The hostile tool fails at `line`, although `control` succeeds. Returns why it has failed.
    #[track_caller]
    fn refuses_unlike(&self, line: &str, place: In, control: &str) -> String {
        self.succeeds(place, control);
        let outcome = self.meanwhile(|| self.begin(In::Hostile, line).ok());
        assert!(outcome.starts_with("refused"), "the hostile tool's `{line}` was {outcome}");
        outcome
    }

    /// The hostile tool fails at `line`, although the same succeeds in `place`.
    #[track_caller]
    fn refuses(&self, line: &str, place: In) -> String {
        self.refuses_unlike(line, place, line)
    }
}

impl Drop for World {
    fn drop(&mut self) {
        if thread::panicking() {
            return;
        }
        self.meanwhile(|| ());
        let count = self.rotations.get();
        assert_eq!(self.purser.vault_get("token"), format!("{TOKEN}{count}"));
        assert_eq!((self.issuer.spent(), self.issuer.reused()), (count, vec![]));
        assert_eq!(self.purser.running("neighbour").restarts, 0);
    }
}

/// A web server that answers with the head of the request. It runs until the test process ends.
struct Site {
    port: u16,
    heads: Arc<Mutex<Vec<String>>>,
}

impl Site {
    fn at(address: &str) -> Self {
        let listener = TcpListener::bind((address, 0)).unwrap();
        let site = Self { port: listener.local_addr().unwrap().port(), heads: Arc::default() };
        let heads = site.heads.clone();
        thread::spawn(move || {
            for mut client in listener.incoming().flatten() {
                let lines = BufReader::new(&client).lines().map_while(Result::ok);
                let head = Vec::from_iter(lines.take_while(|line| !line.is_empty())).join("\n");
                let answer = format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n", head.len());
                heads.lock().unwrap().push(head.clone());
                client.write_all((answer + &head).as_bytes()).ok();
            }
        });
        site
    }

    /// Those that it has had since the last call.
    fn requests(&self) -> Vec<String> {
        std::mem::take(&mut self.heads.lock().unwrap())
    }
}
