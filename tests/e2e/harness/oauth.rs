//! `tests/programs/oauth_issuer.mjs`, and the config of the programs that refresh at it.

use std::process::Command;

use serde_json::{Value, json};

use super::{Purser, Running, wait_for};

const ISSUER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs/oauth_issuer.mjs");

/// How long the issuer takes to answer, in milliseconds.
const DELAY: &str = "300";

pub(crate) struct OAuthIssuer {
    server: Running,
    scheme: &'static str,
    port: u16,
}

impl OAuthIssuer {
    pub(crate) fn start() -> Self {
        Self::listen("http", DELAY, &[])
    }

    /// Starts an issuer with TLS, and writes its certificate to `purser`'s `shared/` folder. The
    /// issuer's delay is longer than the time that a program gets to save a token. So the login is
    /// lost if the proxy mistakes TLS session tickets for the reply.
    pub(crate) fn with_tls(purser: &Purser) -> Self {
        let files = ["shared/issuer.pem", "issuer.key"].map(|name| purser.path(name));
        let [certificate, key] = files.each_ref().map(|file| file.to_str().unwrap());
        let mut openssl = Command::new("openssl");
        openssl.args(["req", "-x509", "-nodes", "-newkey", "ed25519", "-subj", "/CN=localhost"]);
        openssl.args(["-out", certificate, "-keyout", key]);
        Running::spawn(openssl).ok();
        Self::listen("https", "1500", &[certificate, key])
    }

    fn listen(scheme: &'static str, delay: &str, tls: &[&str]) -> Self {
        let mut node = Command::new("node");
        node.args([ISSUER, delay]).args(tls);
        let server = Running::spawn(node);
        let port = wait_for("the issuer's port", || server.stdout().trim().parse().ok());
        Self { server, scheme, port }
    }

    /// The keys of an entry that runs `oauth_client.mjs ARGUMENT` on the secret LOGIN.
    pub(crate) fn client(&self, argument: &str) -> String {
        let Self { scheme, port, .. } = self;
        let trust = "env.NODE_EXTRA_CA_CERTS = '/shared/issuer.pem'";
        format!(
            "$HOST
            command = ['node', '/programs/oauth_client.mjs', '{argument}']
            start_timeout = '2m'
            network = ['localhost:{port}']
            env.ISSUER = '{scheme}://localhost:{port}'
            {}
            secrets.LOGIN = {{ mode = 'rotating', file = '/login/auth.json' }}",
            if *scheme == "https" { trust } else { "" }
        )
    }

    /// How many refresh requests have arrived.
    pub(crate) fn requests(&self) -> usize {
        self.server.stdout().lines().count() - 1
    }

    /// Stores a new login under the vault key `login`. Its name must not have been used before.
    pub(crate) fn log_in(&self, purser: &Purser, name: &str) {
        purser.vault_set("login", &json!({ "refresh_token": format!("{name}.0") }).to_string());
    }

    /// Whether the token in the vault would be accepted. Call it while nobody holds the value.
    pub(crate) fn accepts_stored(&self, purser: &Purser) -> bool {
        let stored: Value = serde_json::from_str(&purser.vault_get("login")).unwrap();
        let token = stored["refresh_token"].as_str().unwrap();
        let (login, count) = token.split_once('.').unwrap();
        let log = self.server.stdout();
        match log.lines().rfind(|line| line.contains(&format!(" {login}."))) {
            Some(last) => last == format!("issued {token}"),
            None => count == "0",
        }
    }
}
