//! `[database] url`, against a server of the test's own on loopback.

use std::fs;
use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;
use std::process::Command;

use tempfile::TempDir;
use tokio::net::TcpSocket;

use super::{AGENTS, FILL, failure, scopes};
use crate::harness::{Purser, Running, Signal, assert_says, wait_until};

const NOBODY: u32 = 65534;

/// Its administrator is no superuser, as at a hosting service. It takes only TLS, and its
/// certificate names `localhost`.
const SERVE: &str = r#"
PATH=$(printf '%s\n' /usr/lib/postgresql/*/bin | sort -V | tail -n 1):$PATH
key='-x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes'
openssl req $key -subj /CN=issuer -keyout issuer.key -out issuer.pem
openssl req $key -subj /CN=stranger -keyout stranger.key -out stranger.pem
initdb --no-sync --no-locale --username root data
openssl req $key -subj /CN=server -CA issuer.pem -CAkey issuer.key -keyout data/server.key -sha384 \
    -addext subjectAltName=DNS:localhost -addext basicConstraints=CA:FALSE -out data/server.crt
printf 'hostssl %s all 127.0.0.1/32 %s\n' template1 password all scram-sha-256 >data/pg_hba.conf
echo "create role boss login createdb createrole password 'p@ss'" | postgres --single -D data postgres
echo 'create extension dblink' | postgres --single -D data template1
exec postgres -D data -h 127.0.0.1 -p "$0" -k '' --ssl=on --fsync=off
"#;

struct Server {
    process: Running,
    port: u16,
    folder: TempDir,
}

impl Server {
    fn start() -> Self {
        let folder = tempfile::tempdir().unwrap();
        // Bound so and not listening, it lets the server bind the port, and nobody draw it meanwhile.
        let reserved = TcpSocket::new_v4().unwrap();
        reserved.set_reuseaddr(true).unwrap();
        reserved.bind(([127, 0, 0, 1], 0).into()).unwrap();
        let port = reserved.local_addr().unwrap().port();
        let mut command = Command::new("sh");
        command.args(["-ec", SERVE, &port.to_string()]).current_dir(&folder).env("TZ", "UTC");
        if rustix::process::geteuid().is_root() {
            chown(&folder, Some(NOBODY), Some(NOBODY)).unwrap();
            command.uid(NOBODY).gid(NOBODY);
        }
        let mut process = Running::spawn(command);
        wait_until("the server to be ready", || {
            assert!(process.is_running(), "{}", process.stderr());
            process.stderr().contains("ready to accept connections")
        });
        Self { process, port, folder }
    }

    fn config(&self, host: &str, mode: &str, issuer: Option<&str>) -> String {
        let (port, folder) = (self.port, self.folder.path().display());
        let issuer = issuer.map(|it| format!("&sslrootcert={folder}/{it}.pem")).unwrap_or_default();
        format!(
            "[database]
            url = 'postgres://boss@{host}:{port}/postgres?sslmode={mode}{issuer}'
            password_key = 'db'
            {AGENTS}"
        )
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if self.process.is_running() {
            self.process.process().signal(Signal::QUIT);
            self.process.wait();
        }
    }
}

#[test]
fn an_administrators_server_holds_the_scopes_with_as_much_tls_as_the_url_asks() {
    let server = Server::start();
    let verified = server.config("localhost", "verify-full", Some("issuer"));
    let mut purser = Purser::start(&verified, &[("db", "p@ss")]);
    let first = "create table t as select 7; select string_agg(extname, ',') from pg_extension";
    assert_eq!(purser.sql("a", first).ok(), "plpgsql", "nothing of template1 is inherited");
    assert_eq!(purser.sql("b", "select to_regclass('t') is null").ok(), "t");
    assert_eq!(purser.db_shell("a", "table t").ok(), "7");
    purser.run(&["db", "drop", "b"]).ok();
    assert_eq!(scopes(&purser), ["a"]);
    assert!(!purser.path(".purser/postgres").exists());

    let cases = [
        ("verify-ca", Some("issuer"), None),
        ("require", None, None),
        ("verify-full", Some("issuer"), Some("not valid for name")),
        ("require", Some("stranger"), Some("UnknownIssuer")),
        ("disable", None, Some("no pg_hba.conf entry")),
    ];
    for (mode, issuer, refusal) in cases {
        purser.down(Signal::TERM);
        purser.configure(&server.config("127.0.0.1", mode, issuer));
        purser.up();
        let Some(refusal) = refusal else {
            assert_eq!(purser.sql("a", "table t").ok(), "7", "{mode}");
            continue;
        };
        let said = failure(purser.sql("a", "table t"));
        assert!(said.contains("`purser logs` says why") && !said.contains("boss"), "{said}");
        purser.logged(refusal);
    }
}

#[test]
fn an_administrator_who_is_no_superuser_holds_a_scope_to_its_size_and_no_other_database() {
    let server = Server::start();
    let config = server.config("localhost", "require", None);
    let config = config.replace("[database]", "[database]\nsize = '16MiB'");
    let direct = format!("[agents.direct]\n$AGENT\nnetwork = ['localhost:{}']", server.port);
    let purser = Purser::start(&format!("{config}\n{direct}"), &[("db", "p@ss")]);
    let url = format!("postgres://boss:p%40ss@localhost:{}", server.port);
    let foreign = format!(
        "psql -Xqc 'create database other' {url}/postgres; psql -XqAt {url}/other <<'SQL'
        create table t as select repeat('x', 1000) from generate_series(1, 20000);
        \\! touch /shared/full; until [ -e /shared/go ]; do sleep 0.05; done
        select count(*) from t;\nSQL"
    );
    let foreign = purser.send("direct", &foreign);
    purser.wait_for_file("shared/full");

    assert_says(&failure(purser.sql("a", FILL)), &["terminating connection"]);
    purser.logged("`[database] size`");
    let hide = "select current_user as me \\gset\nrevoke connect on database :me from :me;";
    assert_says(&failure(purser.sql("b", &format!("{hide}\n{FILL}"))), &["terminating connection"]);
    purser.write("shared/go", "");
    assert_eq!(foreign.ok(), "20000");
}

#[test]
fn a_url_may_require_channel_binding_for_pursers_logins_and_for_a_containers_own() {
    let server = Server::start();
    let config = server.config("localhost", "require&channel_binding=require", None);
    let direct = format!("[agents.direct]\n$AGENT\nnetwork = ['localhost:{}']", server.port);
    let mut purser = Purser::start(&format!("{config}\n{direct}"), &[("db", "p@ss")]);
    assert_eq!(purser.sql("a", "select 7").ok(), "7");
    assert_eq!(purser.db_shell("a", "select 8").ok(), "8");
    let url = format!(
        "postgres://boss:p%40ss@localhost:{}/postgres?channel_binding=require",
        server.port
    );
    assert_eq!(purser.send("direct", &format!("psql -Atc 'select 9' '{url}'")).ok(), "9");

    // For this database the server asks for the password itself, as an impostor would.
    purser.down(Signal::TERM);
    purser.configure(&config.replace("/postgres?", "/template1?"));
    purser.up();
    failure(purser.sql("b", "select 1"));
    purser.logged("the server offers no channel binding");
}

#[test]
fn a_password_in_a_config_that_a_container_could_read_is_refused_without_being_shown() {
    let purser = Purser::empty();
    let config = "[database]\nurl = 'postgres://boss:hunter2@localhost'\n[agents.a]\n\
                  image = 'host'\ncommand = ['true']\n";
    purser.write("purser.toml", config);
    purser.run(&["check"]).ok();
    fs::write(purser.path("purser.toml"), format!("{config}volumes = ['.:/workspace']")).unwrap();
    let error = purser.run(&["check"]).fails(2, &["a could read the password"]);
    assert_says(&error, &["password_key"]);
    assert!(!error.contains("hunter2"), "{error}");
}
