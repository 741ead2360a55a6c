//! Secrets with `hosts`: real clients in containers, against `tests/programs/api_server.mjs`.

mod clients;
mod leaks;
mod protocols;

use std::process::Command;

use serde_json::{Value, json};

use crate::harness::{Internet, Purser, Running, assert_says, wait_for};

const KEY: &str = "sk-test-R3alValu3/OfTheKey+0123456789abcdef";

const SERVER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs/api_server.mjs");

/// A daemon whose vault key `key` is the one that the server wants.
struct World {
    purser: Purser,
    server: Running,
    ports: Value,
}

impl World {
    /// `listen` is the server's address and its first port, or nothing for loopback.
    fn new(listen: &[&str]) -> Self {
        let purser = Purser::empty();
        let run = |program: &str, arguments: &[&str]| {
            let mut command = Command::new(program);
            command.args(arguments).current_dir(purser.path(""));
            Running::spawn(command)
        };
        purser.certify("DNS:localhost,DNS:host.docker.internal,DNS:own.test,IP:127.0.0.1");
        let mut server = run("node", &[&[SERVER, KEY], listen].concat());
        let ports = wait_for("the server's ports", || {
            assert!(server.is_running(), "{}", server.stderr());
            serde_json::from_str(server.stdout().split_once('\n')?.0).ok()
        });
        Self { purser, server, ports }
    }

    /// Runs the agent `a`, whose `$KEY` has these keys too.
    fn with_secret(keys: &str) -> Self {
        Self::new(&[]).start(&agent("a", keys))
    }

    fn start(mut self, config: &str) -> Self {
        self.purser.configure(&self.fill(config));
        self.purser.vault_set("key", KEY);
        self.purser.up();
        self
    }

    /// Replaces `@h2`, `@h1`, `@plain` and `@h2c` with the server's ports.
    fn fill(&self, text: &str) -> String {
        let fill = |text: String, name: &&str| {
            text.replace(&format!("@{name}"), &self.ports[*name].to_string())
        };
        ["h2c", "h2", "h1", "plain"].iter().fold(text.to_owned(), fill)
    }

    /// Runs a script in the agent `a`. `get URL…` sends `$KEY` as a bearer token.
    fn run(&self, script: &str) -> Running {
        let get = r#"get() { curl -sS -m 60 -H "Authorization: Bearer $KEY" "$@"; }"#;
        self.purser.send("a", &self.fill(&format!("{get}\n{script}")))
    }

    #[track_caller]
    fn sh(&self, script: &str) -> String {
        self.run(script).ok()
    }

    fn uses(&self, host: &str) -> Option<f64> {
        let series = format!(r#"purser_secret_uses_total{{secret="KEY",host="{host}"}}"#);
        self.purser.monitor().metric(&self.fill(&series))
    }

    fn requests(&self) -> Vec<Value> {
        let lines = self.server.stdout();
        lines.lines().skip(1).map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    #[track_caller]
    fn last_request(&self) -> Value {
        self.requests().pop().expect("the server has had a request")
    }
}

fn agent(name: &str, keys: &str) -> String {
    format!("[agents.{name}]\n$AGENT\nsecrets.KEY = {{ env = 'KEY', {keys} }}\nbind.KEY = 'key'\n")
}

#[test]
fn a_program_has_a_placeholder_and_only_the_listed_hosts_get_the_value() {
    let secret =
        agent("a", "file = '/run/key', hosts = ['localhost:@h2', 'host.docker.internal:@h2']");
    let world = World::new(&[]).start(&format!("{secret}network = ['localhost:@h1']"));
    let placeholder = world.sh("echo $KEY");
    assert!(placeholder.starts_with("sk-test-") && placeholder != KEY, "{placeholder}");
    assert_eq!((placeholder.len(), &world.sh("cat /run/key")), (KEY.len(), &placeholder));

    for host in ["localhost", "127.0.0.1", "host.docker.internal"] {
        assert_eq!(world.sh(&format!("get https://{host}:@h2")), "right");
    }
    assert_eq!(world.sh("curl -sS -u me:$KEY https://localhost:@h2"), "right");
    assert_eq!(world.sh("get -k https://localhost:@h1"), "wrong");
    assert_eq!(world.last_request()["headers"]["authorization"], format!("Bearer {placeholder}"));

    let record = world.purser.logged(&world.fill("secret KEY used: GET host.docker.internal:@h2"));
    assert_eq!(record["agent"], "a");
    assert_eq!(world.uses("localhost:@h2"), Some(3.0));
}

#[test]
fn a_body_and_another_token_are_left_alone_and_so_is_a_url_unless_the_secret_says_otherwise() {
    let secrets = "secrets.Q = { env = 'Q', hosts = ['localhost:@h1'], query = true }
        secrets.P = { env = 'P', hosts = ['localhost:@h1'], path = true }
        bind.Q = 'key'
        bind.P = 'key'";
    let world = World::new(&[]).start(&(agent("a", "hosts = ['localhost:@h1']") + secrets));
    let placeholders = world
        .sh(r#"curl -sSo /dev/null -H 'Authorization: Bearer own' -H "X-Key: <$KEY>" -d "$KEY" \
            "https://localhost:@h1/$KEY/$Q/$P?k=$KEY&q=$Q&p=$P"; echo $KEY $Q $P"#);
    let [key, q, p] = placeholders.split(' ').collect::<Vec<_>>()[..] else { panic!() };
    let (request, value) = (world.last_request(), KEY.replace('+', "%2B"));
    assert_eq!(request["url"], format!("/{key}/{q}/{value}?k={key}&q={value}&p={p}"));
    assert_eq!(request["headers"]["authorization"], "Bearer own");
    assert_eq!(request["headers"]["x-key"], format!("<{KEY}>"));
    assert_eq!(request["body"], key);
}

#[test]
fn a_new_value_or_binding_takes_effect_at_the_next_request_of_a_running_program() {
    let config = "[tools.t]\n$TOOL\nsecrets.KEY = { env = 'KEY', hosts = ['localhost:@h1'] }
        [agents.a]\ntools = ['t']\nbind.KEY = 'key'";
    let world = World::new(&[]).start(config);
    let echo = r#"echo $PPID $KEY; curl -sS -H "Authorization: $KEY" https://localhost:@h1/echo"#;
    let echo = || world.purser.sh("a", "t", &world.fill(echo)).ok();
    let before = echo();
    let program = before.lines().next().unwrap();

    let longer = format!("{KEY}-and-more");
    world.purser.vault_set("key", &longer);
    let after = echo();
    assert_eq!(world.last_request()["headers"]["authorization"], longer);
    assert_eq!((after.lines().next(), after.len()), (Some(program), before.len() + 9));
    assert!(!after.contains("R3al") && !after.contains("more"), "{after}");

    world.purser.vault_set("other", "another-value");
    world.purser.reload(&world.fill(&config.replace("'key'", "'other'")));
    assert_eq!(echo().lines().next(), Some(program));
    assert_eq!(world.last_request()["headers"]["authorization"], "another-value");
}

#[test]
fn a_package_has_the_placeholder_in_its_arguments() {
    let config = "[tools.t]\npackage = 'npm:notes'\nargs = ['${KEY}']\nstart_timeout = '2m'
        secrets.KEY = { env = 'KEY', hosts = ['localhost:@h1'] }
        [agents.a]\ntools = ['t']\nbind.KEY = 'key'";
    let world = World::new(&[]);
    let _registry = world.purser.package_registry();
    let world = world.start(config);
    let script =
        r#"echo $ARGUMENTS; curl -sS -H "Authorization: Bearer $ARGUMENTS" https://localhost:@h1"#;
    let answer = world.purser.sh("a", "t", &world.fill(script)).ok();
    assert_says(&answer, &["sk-test-", "right"]);
    assert!(!answer.contains(KEY), "{answer}");
}

#[test]
fn a_value_that_is_removed_is_refused_in_the_middle_of_an_activity() {
    let world = World::with_secret("hosts = ['localhost:@h1']");
    let work = world.run(
        "touch /shared/began; until [ -e /shared/removed ]; do sleep 0.05; done
        get https://localhost:@h1",
    );
    world.purser.wait_for_file("shared/began");
    world.purser.run(&["vault", "rm", "key"]).ok();
    world.purser.write("shared/removed", "");
    assert_says(&work.ok(), &["secret KEY has no value", "purser vault set key"]);
    assert!(world.requests().is_empty());

    world.purser.vault_set("key", "line one\nline two");
    world.run("true").fails(1, &["one key on one line", "remove `hosts`"]);
}

#[test]
fn names_are_brokered_on_their_own_ports_and_never_without_tls_unless_the_config_says_so() {
    let _internet = Internet::enter();
    let hosts = "hosts = ['own.test', 'own.test:@plain', 'http://*.listed.test']";
    let world = World::new(&["11.0.0.1", "443"]).start(&agent("a", hosts));
    assert_eq!(world.sh("get https://OWN.test"), "right");
    assert_eq!(world.last_request()["headers"][":authority"], "own.test");

    let refusal = world.sh("get http://own.test:@plain");
    assert_says(&refusal, &["unencrypted", &world.fill("\"http://own.test:@plain\"")]);
    assert_says(&world.sh("get -H 'Host: public.test' https://own.test"), &["another host"]);
    assert_eq!(world.requests().len(), 1);

    // All three reach one server, and only the first goes through the broker.
    let answers = world.sh("get www.listed.test; get www.listed.test:81; get public.test");
    assert_eq!(answers, "11.0.0.2".repeat(3));
    world.purser.logged("used: GET www.listed.test");
    assert_eq!(world.uses("*.listed.test:80"), Some(1.0));
    assert_says(&world.sh("get db.listed.test"), &["cannot reach db.listed.test", "10.0.0.2"]);
}

#[test]
fn a_certificate_that_either_side_refuses_is_logged_with_the_remedy() {
    let world = World::new(&[]);
    std::fs::rename(world.purser.path("authority.pem"), world.purser.path("shared/own.pem"))
        .unwrap();
    let world = world.start(&agent("a", "hosts = ['localhost:@h1']"));
    assert_says(&world.sh("get https://localhost:@h1"), &["certificate", "SSL_CERT_FILE"]);
    assert!(world.requests().is_empty());

    world.sh("! get --cacert /shared/own.pem --capath /nowhere https://localhost:@h1");
    world.purser.logged("make it read the certificates in $SSL_CERT_FILE, or remove `hosts`");
}

#[test]
fn ps_and_doctor_name_the_secrets_that_a_program_can_read() {
    let open = "secrets.OPEN.env = 'OPEN'\nbind.OPEN = 'key'\ntools = ['t']";
    let tool = "[tools.t]\n$TOOL\nsecrets.KEY.env = 'KEY'";
    let config = format!("{}{open}\n{tool}", agent("a", "hosts = ['localhost:@h1']"));
    let World { purser, .. } = &World::new(&[]).start(&config);
    let rows = purser.run(&["ps", "--json"]).json();
    assert_eq!(rows["agents"][0]["readable_secrets"], json!(["OPEN"]));
    assert_eq!(rows["tools"][0]["readable_secrets"], json!(["KEY"]));
    assert_says(&purser.run(&["ps"]).ok(), &["can read OPEN", "can read KEY"]);
    let mut doctor = purser.run(&["doctor"]);
    doctor.wait();
    assert_says(&doctor.stdout(), &["agent a can read OPEN", "tool t can read KEY", "`hosts`"]);
}
