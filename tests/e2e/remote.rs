//! A daemon and a `purser provider`. The tests with a [`Machine`] put a cable between them.

use std::fs;
use std::process::Command;
use std::time::Instant;

use purser_wire::payload::inventory::{Connect, ListedTool};
use purser_wire::payload::{tagged, tagged_json};
use purser_wire::tags::{Channel, Exchange, Tags, provider};
use purser_wire::{Client, LOST_LINK_SILENCE, Link};
use serde_json::{Value, json};

use crate::harness::{
    Machine, Purser, Registry, Running, Signal, as_windows_saves, assert_says, cluster,
    portable_tool, token, wait_for, wait_until,
};

const LOOPBACK: &str = "listen = '127.0.0.1:0'";
const ROTATING: &str = "secrets.LOGIN = { mode = 'rotating', file = '/login/token' }";

fn provider(keys: &str) -> (Purser, String) {
    let mut provider = Purser::provider(keys);
    let url = provider.provide();
    let table = provider.table(&url);
    (provider, table)
}

/// These keys, for a provider of the [`portable_tool`]. A cluster's registry is not public.
fn hosting(keys: &str) -> String {
    format!("{keys}\nallow_private_network = {}", cluster::is_in_use())
}

/// The agent `a`, with the tool `box` on the provider `far`.
fn far_box(table: &str, keys: &str) -> String {
    let tool = portable_tool();
    format!("{table}[tools.box]\nprovider = 'far'\n{tool}\n{keys}\n[agents.a]\ntools = ['box']\n")
}

/// The same with a rotating secret, which the tool `near` on the embedded provider also takes.
fn shared_login(table: &str) -> String {
    far_box(table, ROTATING)
        + &format!(
            "bind.LOGIN = 'login'
            [tools.near]
            $TOOL
            {ROTATING}
            [agents.b]
            tools = ['near']
            bind.LOGIN = 'login'"
        )
}

fn rotate(daemon: &Purser, agent: &str, tool: &str) -> Running {
    daemon.call(agent, &format!("{tool}_rotate"), json!({ "name": "/login/token" }))
}

/// A provider and a daemon on two machines. The daemon's config is made from the provider's table.
fn apart(keys: &str, config: impl Fn(&str) -> String) -> (Machine, Purser, Purser) {
    let (near, far) = Machine::pair();
    let mut provider = Purser::provider(&hosting(&format!("listen = '192.0.2.2:14979'\n{keys}")));
    let url = far.enter(|| provider.provide());
    let config = config(&provider.table(&url));
    let daemon = near.enter(|| Purser::start(&config, &[("far", &token("one")), ("login", "t1")]));
    (far, provider, daemon)
}

#[test]
fn a_cut_link_ends_in_recovery_with_no_leftover_container_and_no_stuck_lock() {
    let (far, provider, daemon) = apart("", shared_login);
    let container = daemon.running("box").process();
    assert!(provider.runs(container));
    daemon.running("near");
    let holding = daemon.sh("a", "box", "printf t2 >/login/token; sleep 1000");
    daemon.wait_for_value("login", "t2");

    let cut = Instant::now();
    far.ip("link set cable down");
    let mut waiting = rotate(&daemon, "b", "near");
    wait_until("the provider to stop the container", || {
        let has_its_turn = !waiting.is_running();
        let is_alive = container.is_alive();
        assert!(!(has_its_turn && is_alive), "the login had two holders");
        !is_alive
    });
    holding.fails(1, &["the link to its provider was lost"]);
    assert_eq!(waiting.ok(), "t2");
    // A floor, which no slow machine can break. Without the grace it would take one silence.
    assert!(cut.elapsed() >= 2 * LOST_LINK_SILENCE);
    assert_eq!(provider.processes(), []);

    far.ip("link set cable up");
    assert!(daemon.running("box").restarts > 0);
    assert_eq!(rotate(&daemon, "a", "box").ok(), "t3");
}

/// `home` lends to a tool on `far`, and `away`, which runs there, to one on the embedded provider.
fn lending_both_ways(table: &str) -> String {
    let tool = |name, provider| {
        format!(
            "[tools.{name}]
            provider = '{provider}'
            type = 'transient'
            mounts = [{{ agent = '/workspace', tool = '/data' }}]
            {}\n",
            portable_tool()
        )
    };
    let agent = |name, provider, tool| {
        format!(
            "[agents.{name}]
            provider = '{provider}'
            image = 'host'
            command = ['sh']
            tools = ['{tool}']\n"
        )
    };
    let tools = tool("there", "far") + &tool("here", "embedded");
    format!("{table}{tools}{}{}", agent("home", "embedded", "there"), agent("away", "far", "here"))
}

#[test]
fn files_are_lent_between_providers_and_a_cut_link_leaves_no_borrower_and_no_file_locked() {
    let (far, provider, daemon) = apart("allow_host_image = true", lending_both_ways);
    let pairs = [("home", "there"), ("away", "here")];
    let is_locked = |agent| daemon.send(agent, "flock -n f true; echo $?").ok() == "1";
    let holders = pairs.map(|(agent, tool)| {
        let sum = daemon.send(agent, "seq 300000 >f; md5sum <f").ok();
        daemon.sh(agent, tool, "md5sum </data/f >/data/sum").ok();
        assert_eq!(daemon.send(agent, "cat sum").ok(), sum);
        let hold = "{ python3 -Sc 'import fcntl; fcntl.flock(3, fcntl.LOCK_EX)'
            while :; do cat /data/sum; sleep 0.1; done; } 3</data/f";
        let holder = daemon.sh(agent, tool, hold);
        wait_until("the tool to lock the file", || is_locked(agent));
        holder
    });
    let [there, here] = ["there", "here"].map(|tool| daemon.running(tool).process());
    let on_provider = || provider.processes();
    let remote = on_provider();
    assert!(remote.contains(&there) && !remote.contains(&here));
    assert!(remote.contains(&daemon.agent("away").process()));

    far.ip("link set cable down");
    for mut holder in holders {
        assert!(!holder.wait().success());
    }
    wait_until("the containers to end", || on_provider().is_empty() && !here.is_alive());
    wait_until("the lock to be free", || !is_locked("home"));

    far.ip("link set cable up");
    for (agent, tool) in pairs {
        wait_until("the agent to answer", || daemon.send(agent, "true").wait().success());
        assert!(!is_locked(agent));
        daemon.running(tool);
        daemon.sh(agent, tool, "tail -n 1 /data/f >/data/last").ok();
        assert_eq!(daemon.send(agent, "cat last").ok(), "300000");
    }
}

#[test]
fn a_provider_that_stops_lets_a_call_finish_and_its_services_come_back_with_it() {
    let (far, mut provider, daemon) = apart("", shared_login);
    let certificate = provider.read(".purser/provider.crt");
    let call = daemon.sh("a", "box", "echo begun >&2; sleep 1; printf t2 >/login/token; echo done");
    daemon.logged("begun");
    assert_says(&provider.down(Signal::TERM), &["provider.crt", "ca_file", "stopped"]);
    assert_eq!(call.ok(), "done");
    assert_eq!(rotate(&daemon, "b", "near").ok(), "t2");
    assert!(!daemon.journal().iter().any(|record| record.to_string().contains("was lost")));

    far.enter(|| provider.provide());
    assert_eq!(provider.read(".purser/provider.crt"), certificate);
    assert_eq!(rotate(&daemon, "a", "box").ok(), "t3");
}

#[test]
fn a_wrong_token_and_an_untrusted_certificate_are_named_and_mended_without_a_restart() {
    let (mut provider, table) = provider(&hosting(LOOPBACK));
    let untrusting = table.split_once("ca_file").unwrap().0;
    let daemon = Purser::start(&far_box(untrusting, ""), &[]);
    let says = |parts: &[&str]| {
        let row = &daemon.run(&["providers", "--json"]).json()[1];
        assert_eq!((&row["name"], &row["reachable"]), (&json!("far"), &json!(false)));
        assert_says(row["error"].as_str().unwrap(), parts);
    };
    says(&["purser vault set far"]);
    daemon.vault_set("far", "not-the-token-but-as-long");
    says(&["certificate is not trusted", "ca_file"]);
    daemon.reload(&far_box(&table, ""));
    says(&["turned the token away", "purser vault set far"]);
    provider.logged("credential is not known");

    daemon.vault_set("far", &token("one"));
    daemon.running("box");
    let row = &daemon.run(&["providers", "--json"]).json()[1];
    assert!(row["capacity"]["container_memory"].as_u64() > Some(0), "{row}");
    for log in [provider.daemon().stderr(), daemon.daemon().stderr()] {
        assert!(!log.contains("the-token"), "{log}");
    }

    provider.write("one.token", "a-new-token-after-a-leak");
    provider.daemon().process().signal(Signal::HUP);
    provider.logged("read the tokens");
    says(&["turned the token away"]);
    provider.down(Signal::TERM);
    says(&["cannot be reached", "that `purser provider` runs there"]);
}

#[test]
fn a_certificate_from_a_private_authority_is_trusted_only_under_its_own_name() {
    let mut provider =
        Purser::provider(&format!("{LOOPBACK}\ncert_file = 'own.crt'\nkey_file = 'own.key'"));
    let new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes";
    let script = format!(
        "{new} -subj /CN=ca -keyout ca.key -out ca.crt &&
        {new} -subj /CN=own -keyout own.key -out own.crt -CA ca.crt -CAkey ca.key \
            -addext subjectAltName=DNS:localhost -addext basicConstraints=CA:FALSE"
    );
    let mut openssl = Command::new("sh");
    openssl.args(["-c", &script]).current_dir(provider.path(""));
    Running::spawn(openssl).ok();
    for file in ["ca.crt", "own.crt", "own.key"] {
        provider.write(file, &as_windows_saves(&provider.read(file)));
    }
    let url = provider.provide();
    let table = |name, url| {
        let file = provider.path("ca.crt");
        format!("[providers.{name}]\nurl = '{url}'\ntoken_key = 'far'\nca_file = {file:?}\n")
    };
    let config = table("named", url.replace("127.0.0.1", "localhost")) + &table("other", url);
    let daemon = Purser::start(&config, &[("far", &token("one"))]);
    let rows = daemon.run(&["providers", "--json"]).json();
    assert_eq!(rows[1]["reachable"], true, "{rows}");
    assert_says(rows[2]["error"].as_str().unwrap(), &["not valid for name"]);
}

#[test]
fn two_identities_have_volumes_of_their_own_and_delete_only_those_that_are_unused() {
    let (_provider, table) = provider(&hosting(LOOPBACK));
    let config = far_box(&table, "volumes = ['data:/data']");
    let [one, two] = ["one", "two"].map(|name| Purser::start(&config, &[("far", &token(name))]));
    one.sh("a", "box", "head -c 3000000 /dev/urandom >/data/mine").ok();
    assert_eq!(two.sh("a", "box", "ls /data").ok(), "");
    let volumes = |daemon: &Purser| {
        let mut rows = daemon.run(&["volume", "ls", "--json"]).json();
        rows.as_array_mut().unwrap().retain(|row| row["name"] != "home@a.box");
        rows
    };
    let listed = volumes(&one);
    let bytes = listed[0]["bytes"].as_u64().unwrap();
    assert_eq!(
        listed,
        json!([{ "provider": "far", "name": "data", "bytes": bytes, "in_use": true,
            "limit": null, "abandoned": false }])
    );
    assert!(bytes >= 3_000_000);
    // A claim is listed with its size, not its use.
    assert!(cluster::is_in_use() || volumes(&two)[0]["bytes"].as_u64() < Some(3_000_000));

    let remove = |daemon: &Purser, name| daemon.run(&["volume", "rm", name, "--provider", "far"]);
    remove(&two, "data").fails(1, &["in use"]);
    two.reload(&far_box(&table, ""));
    wait_until("the volume to be unused", || volumes(&two)[0]["in_use"] == false);
    remove(&two, "../remote-one/data").fails(1, &["has no volume"]);
    remove(&two, "data").ok();
    assert_eq!(volumes(&two), json!([]));
    assert_eq!(one.sh("a", "box", "ls /data").ok(), "mine");
}

#[test]
fn the_host_image_runs_only_where_the_provider_allows_it_and_a_reload_moves_an_agent() {
    let (_strict, strict) = provider(LOOPBACK);
    let (lenient, table) = provider(&format!("{LOOPBACK}\nallow_host_image = true"));
    let config =
        |table| format!("{table}[agents.a]\nprovider = 'far'\nimage = 'host'\ncommand = ['sh']");
    let daemon = Purser::start(&config(&strict), &[("far", &token("one"))]);
    daemon.send("a", "echo hi").fails(1, &["allow_host_image"]);
    daemon.reload(&config(&table));
    let files = ["one.token", ".purser/provider.key"].map(|name| lenient.path(name));
    assert!(files.iter().all(|file| fs::exists(file).unwrap()));
    assert_eq!(daemon.send("a", &format!("cat {:?} {:?}; echo hi", files[0], files[1])).ok(), "hi");
    assert!(lenient.daemon().process().descendants().contains(&daemon.agent("a").process()));
}

#[test]
fn a_provider_pulls_a_registrys_image_itself() {
    let keys = format!("{LOOPBACK}\nallow_private_network = true");
    let ((provider, table), registry) = (provider(&keys), Registry::start());
    registry.push("toolbox");
    let tool = format!("image = '{}/toolbox'\nprogram = 'native'", registry.address);
    let config =
        format!("{table}[tools.box]\nprovider = 'far'\n{tool}\n[agents.a]\ntools = ['box']");
    let daemon = Purser::start(&config, &[("far", &token("one"))]);
    assert_eq!(daemon.sh("a", "box", "echo hi").ok(), "hi");
    assert!(provider.runs(daemon.running("box").process()));
}

#[test]
fn by_default_a_provider_asks_no_registry_of_its_own_network_for_a_client() {
    let (_provider, table) = provider(LOOPBACK);
    let registry = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    registry.set_nonblocking(true).unwrap();
    let port = registry.local_addr().unwrap().port();
    for host in ["127.0.0.1", "localhost"] {
        let tool = format!("[tools.box]\nprovider = 'far'\nimage = '{host}:{port}/box'");
        let config = format!("{table}{tool}\n[agents.a]\ntools = ['box']");
        let daemon = Purser::start(&config, &[("far", &token("one"))]);
        let refusal = [&format!("{host}:{port} is not public"), "allow_private_network = true"];
        assert_says(&daemon.logged(refusal[0]).to_string(), &refusal);
        daemon.run(&["image", "pull"]).fails(1, &refusal);
    }
    assert!(registry.accept().is_err());
}

#[test]
fn a_state_folder_takes_one_provider_and_a_daemon_beside_it_mounts_no_folder_that_holds_a_token() {
    let (mut provider, _) = provider(LOOPBACK);
    provider.run(&["provider"]).fails(1, &["another purser is using the state folder"]);
    provider.down(Signal::INT);
    let agent = "[agents.a]\nimage = 'host'\ncommand = ['sh']\nvolumes = ['.:/here']";
    provider.configure(&format!("[provider]\ntokens.one = 'one.token'\n{agent}"));
    provider.up();
    provider.send("a", "true").fails(1, &["one.token", "could not be kept hidden"]);
}

#[test]
fn a_connect_is_fed_by_the_daemon_that_runs_the_tool_and_is_its_identitys_alone() {
    let (_provider, table) = provider(&hosting(&format!("{LOOPBACK}\ntls = false")));
    let address = table.split_once("ws://").unwrap().1.split_once('\'').unwrap().0;
    let daemon = Purser::start(&shared_login(&table), &[("far", &token("one")), ("login", "t1")]);
    let id = daemon.running("box").run.unwrap();
    assert_eq!(rotate(&daemon, "b", "near").ok(), "t1");

    let answer = actix_rt::System::new().block_on(async {
        let list = async |identity| {
            let socket = tokio::net::TcpStream::connect(address).await.unwrap();
            let link = Link::dial_remote("ws://localhost", socket, &token(identity).into()).await;
            let client = Client::start(link.unwrap());
            let (_scope, mut events) = client.open(tagged(provider::TOOLS_LIST, &[]));
            let first = events.next_response().await;
            (client, first.map(|it| serde_json::from_slice::<ListedTool>(&it[1..]).unwrap().id))
        };
        assert_eq!(list("two").await.1, None);
        let (client, listed) = list("one").await;
        assert_eq!(listed.as_ref(), Some(&id));
        let (scope, _events) = client.open(tagged_json(provider::TOOLS_CONNECT, &Connect { id }));
        let call = json!({ "name": "rotate", "arguments": { "name": "/login/token" } }).to_string();
        let call = Tags::connect().request(Channel::Exchange(Exchange::CallTool), call.as_bytes());
        scope.open(call).one().await.unwrap()
    });
    let answer: Value = serde_json::from_slice(&answer[1..]).unwrap();
    assert_eq!(answer["content"][0]["text"], "t2", "{answer}");
    assert_eq!(rotate(&daemon, "b", "near").ok(), "t3");
}

#[test]
fn a_stranger_that_says_nothing_is_dropped() {
    let mut provider = Purser::provider(LOOPBACK);
    let url = provider.provide();
    let stranger = std::net::TcpStream::connect(url.trim_start_matches("wss://")).unwrap();
    stranger.set_nonblocking(true).unwrap();
    assert_eq!(wait_for("the provider to hang up", || stranger.peek(&mut [0]).ok()), 0);
}
