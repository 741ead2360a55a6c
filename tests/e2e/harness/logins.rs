//! `tests/programs/login_issuer.py`, and the config of agents whose login the daemon refreshes there.

use std::process::Command;

use serde_json::{Value, json};

use super::{Purser, Running, wait_for, wait_until};

const ISSUER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs/login_issuer.py");
const CLIENT: &str = include_str!("../../programs/login_client.py");

pub(crate) struct LoginIssuer {
    server: Running,
    commands: usize,
    pub(crate) host: String,
}

impl LoginIssuer {
    /// Every real token has this.
    pub(crate) const SECRET: &str = "S3CRET";

    pub(crate) fn start() -> Self {
        let mut python = Command::new("python3");
        python.arg(ISSUER);
        let server = Running::spawn(python);
        let port: u16 = wait_for("the issuer's port", || server.stdout().trim().parse().ok());
        Self { server, commands: 0, host: format!("localhost:{port}") }
    }

    /// The key of an entry whose secret LOGIN is a login of this issuer.
    pub(crate) fn secret(&self, file: &str) -> String {
        let host = &self.host;
        format!(
            "secrets.LOGIN = {{ mode = 'oauth', file = '{file}', token_url = 'http://{host}/oauth/token', hosts = ['{host}'] }}"
        )
    }

    /// An agent that runs `login_client.py` on the vault key `login`. It needs an image.
    pub(crate) fn agent(&self, name: &str, file: &str) -> String {
        format!(
            "[agents.{name}]
            command = ['python3', '-S', '-c', {}]
            start_timeout = '2m'
            env = {{ LOGIN_FILE = '{file}', ISSUER = '{}' }}
            {}
            bind.LOGIN = 'login'",
            json!(CLIENT),
            self.host,
            self.secret(file),
        )
    }

    /// Stores a new login, whose name must not have been used before.
    pub(crate) fn log_in(&self, purser: &Purser, name: &str) {
        let [access, refresh] = ["access", "refresh"].map(|it| format!("{it}.{name}.0.S3CRET"));
        let login = json!({ "accessToken": access, "refreshToken": refresh, "expiresAt": 0, "scopes": ["read", "write"] });
        purser.vault_set("login", &json!({ "oauth": login }).to_string());
    }

    pub(crate) fn command(&mut self, command: &str) {
        self.commands += 1;
        self.server.write(&format!("{command}\n"));
        wait_until("the issuer", || self.events("done").len() == self.commands);
    }

    /// Does not wait for the issuer to have done it.
    pub(crate) fn release_at_once(&mut self) {
        self.commands += 1;
        self.server.write("release\n");
    }

    /// The rest of each line that begins with `word`.
    pub(crate) fn events(&self, word: &str) -> Vec<String> {
        let log = self.server.stdout();
        log.lines().filter_map(|line| Some(line.strip_prefix(word)?.trim().to_owned())).collect()
    }

    /// Has `agent` refresh, and returns while the issuer holds back its answer. The agent's program
    /// goes on with `then`.
    pub(crate) fn begin_refresh(&mut self, purser: &Purser, agent: &str, then: &str) -> Running {
        self.command("expire");
        self.command("hold");
        let before = self.events("issued").len();
        let mut work = purser.send(agent, &format!("use\n{then}"));
        wait_until("the old token to be spent", || {
            let is_spent = self.events("issued").len() > before;
            assert!(is_spent || work.is_running(), "{}{}", work.stdout(), work.stderr());
            is_spent
        });
        work
    }

    /// Whether the vault has the last refresh token that was issued.
    pub(crate) fn accepts_stored(&self, purser: &Purser) -> bool {
        let stored: Value = serde_json::from_str(&purser.vault_get("login")).unwrap();
        let issued = self.events("issued").pop().unwrap();
        let (newest, _) = issued.split_once(' ').unwrap();
        stored["oauth"]["refreshToken"] == format!("refresh.{newest}.S3CRET")
    }
}
