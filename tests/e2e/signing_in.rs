//! `purser login` and `purser logout`.

use std::net::TcpListener;
use std::process::Command;

use serde_json::json;

use crate::harness::{
    Purser, Running, assert_says, cluster, fixture, portable_image, token, wait_for, wait_until,
};
use crate::remote_servers::{certify, first_line};

const SERVER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs/protected_server.py");
const BROWSER: &str = "curl --silent --insecure --noproxy * --location";
const LOGIN: &str = "`purser login far`";

/// `protected_server.py`, and a daemon whose agents `a` and `b` have it as the tool `far`.
struct World {
    purser: Purser,
    server: Running,
    origin: String,
}

impl World {
    fn start(path: &str, keys: &str) -> Self {
        let (purser, has_tls) = (Purser::empty(), keys.contains("ca_file"));
        let mut server = Command::new("python3");
        server.args(["-S", SERVER]).current_dir(purser.path(""));
        if has_tls {
            certify(&purser);
            server.args(["cert.pem", "key.pem"]);
        }
        let mut server = Running::spawn(server);
        let scheme = if has_tls { "https" } else { "http" };
        let origin = format!("{scheme}://localhost:{}", first_line(&mut server));
        let mut world = Self { purser, server, origin };
        world.purser.configure(&world.config(path, keys));
        world.purser.up();
        world
    }

    fn config(&self, path: &str, keys: &str) -> String {
        let origin = &self.origin;
        format!(
            "agents.a.tools = ['far']\nagents.b.tools = ['far']
            [tools.far]\nurl = '{origin}{path}'\nstart_timeout = '2m'\n{keys}"
        )
    }

    fn login(&self, options: &[&str]) -> Running {
        login(&self.purser, BROWSER, &[&["far"], options].concat())
    }

    fn call(&self, agent: &str, tool: &str) -> Running {
        self.purser.call(agent, &format!("far_{tool}"), json!({}))
    }

    fn events(&self) -> Vec<String> {
        self.server.stdout().lines().skip(1).map(String::from).collect()
    }
}

fn login(purser: &Purser, browser: &str, arguments: &[&str]) -> Running {
    let mut command = purser.command(&[&["login"], arguments].concat());
    command.env("BROWSER", browser);
    Running::spawn(command)
}

fn on_terminal(purser: &Purser, line: &[&str]) -> Running {
    let command = purser.command(line);
    let mut terminal = Command::new("python3");
    terminal.args(["-c", "import pty, sys; pty.spawn(sys.argv[1:])"]);
    terminal.arg(command.get_program()).args(line).current_dir(purser.path(""));
    for (name, value) in command.get_envs() {
        match value {
            Some(value) => terminal.env(name, value),
            None => terminal.env_remove(name),
        };
    }
    terminal.env("BROWSER", BROWSER);
    Running::spawn(terminal)
}

/// Returns what the last page says, or with `--write-out` what that asks for.
fn curl(arguments: &[&str]) -> String {
    let mut curl = Command::new("curl");
    curl.args(["--silent", "--noproxy", "*"]).args(arguments);
    Running::spawn(curl).ok()
}

fn wait_until_login_is_needed(purser: &Purser) {
    wait_until("the tool to need a login", || {
        purser.tools("far").iter().all(|tool| tool.state == "needs-login")
    });
}

#[test]
fn a_login_reaches_running_clients_is_refreshed_unnoticed_and_is_revoked_at_logout() {
    let world = World::start("/mcp", "ca_file = 'cert.pem'");
    let purser = &world.purser;
    wait_until_login_is_needed(purser);
    world.call("a", "whoami").fails(1, &["401", LOGIN]);
    purser.run(&["tools", "a"]).fails(1, &[LOGIN]);
    assert_says(&purser.run(&["ps"]).ok(), &["needs-login", LOGIN]);
    assert!(purser.tools("far").iter().all(|tool| tool.restarts == 0 && tool.run.is_none()));

    let mut client = purser.run(&["-c", "purser.toml", "mcp", "a"]);
    let hello = json!({ "protocolVersion": "2025-11-25", "capabilities": {} });
    client.write(&format!(
        "{}\n",
        json!({ "jsonrpc": "2.0", "id": 1, "method": "initialize", "params": hello })
    ));
    client.write("{\"jsonrpc\":\"2.0\",\"method\":\"notifications/initialized\"}\n");
    first_line(&mut client);
    assert_says(&world.login(&[]).ok(), &["tool far is signed in, for a, b"]);
    wait_until("the client to be told", || client.stdout().contains("tools/list_changed"));

    world.call("a", "expire").ok();
    let calls = ["a", "b", "a", "b"].map(|agent| world.call(agent, "whoami"));
    assert_eq!(calls.map(Running::ok), ["user1 may read"; 4]);
    assert_eq!(world.events(), ["authorization_code", "refresh_token"]);

    let seen = [world.call("a", "echo").ok(), json!(purser.journal()).to_string()];
    assert!(!seen.concat().contains("-value-"), "{seen:?}");

    assert_says(&purser.run(&["logout", "far"]).ok(), &["its tokens are revoked"]);
    assert_eq!(world.events()[2..], ["revoked user1"; 2]);
    wait_until_login_is_needed(purser);
    purser.run(&["tools", "a"]).fails(1, &[LOGIN]);
    purser.run(&["vault", "history", "oauth:far"]).fails(1, &["is empty"]);
    purser.run(&["logout", "far"]).fails(1, &["no login"]);
}

#[test]
fn a_refused_call_names_the_command_and_the_next_login_asks_for_old_and_new_scopes() {
    let world = World::start("/open", "");
    world.call("a", "whoami").fails(1, &[LOGIN]);
    assert_eq!(world.purser.tools("far")[0].state, "needs-login");
    world.login(&[]).ok();
    world.call("a", "write").fails(1, &["more scopes", LOGIN]);
    assert_eq!(world.call("a", "whoami").ok(), "user1 may read");
    world.login(&[]).ok();
    assert_eq!(world.call("a", "write").ok(), "user2 may read write");

    world.call("a", "ban").ok();
    world.call("a", "whoami").fails(1, &["invalid_grant", LOGIN]);
    world.login(&[]).ok();
    assert_eq!(world.call("b", "whoami").ok(), "user3 may read write");
}

#[test]
fn a_login_serves_only_its_own_agent_and_its_own_url() {
    let world = World::start("/mcp", "");
    world.login(&[]).ok();
    world.login(&["--agent", "b"]).ok();
    assert_eq!(world.call("a", "whoami").ok(), "user1 may read");
    wait_until("b to get its own", || world.call("b", "whoami").ok() == "user2 may read");

    world.purser.reload(&world.config("/other", ""));
    wait_until_login_is_needed(&world.purser);
    world.call("b", "whoami").fails(1, &["`purser login far --agent b`"]);
    assert_eq!(world.events(), ["authorization_code"; 2]);

    world.purser.reload(&world.config("/mcp", "scope = 'global'"));
    world.login(&["--agent", "b"]).fails(2, &["share the container"]);
    world.login(&["--agent", "c"]).fails(2, &["no agent \"c\""]);
    assert_eq!(world.call("b", "whoami").ok(), "user1 may read");
}

#[test]
fn without_a_browser_the_last_address_is_pasted_and_a_refusal_stores_nothing() {
    let world = World::start("/mcp", "oauth.parameters.deny = 'yes'");
    world.login(&[]).fails(1, &["refused the sign-in: access_denied"]);
    assert_eq!(world.purser.run(&["vault", "ls", "--json"]).json(), json!([]));

    world.purser.configure(&world.config("/mcp", ""));
    let mut login = world.login(&["--no-browser"]);
    let address = curl(&["--write-out", "%{redirect_url}", &first_line(&mut login)]);
    let forged = address.replace("state=", "state=x");
    assert_says(&curl(&[&forged]), &["not the sign-in"]);
    login.write(&format!("what?\n{forged}\n {address} \r\n"));
    login.ok();
    assert_eq!(world.call("a", "whoami").ok(), "user2 may read");
}

#[test]
fn client_credentials_need_no_browser_and_are_presented_again_for_each_new_token() {
    let keys =
        "oauth = { grant = 'client_credentials', client_id = 'robot', client_secret_key = 'key' }";
    let world = World::start("/mcp", keys);
    world.login(&[]).fails(1, &["purser vault set key"]);
    world.purser.vault_set("key", "a+b\n");
    world.login(&[]).ok();
    world.call("a", "expire").ok();
    assert_eq!(world.call("a", "whoami").ok(), "robot may read");
    assert_eq!(world.events(), ["client_credentials"; 2]);
}

#[test]
fn connect_keeps_an_entry_that_needs_a_login_and_offers_the_sign_in_on_a_terminal() {
    let world = World::start("/mcp", "");
    let (purser, url) = (&world.purser, format!("{}/mcp", world.origin));
    let entry = json!({ "command": "npx", "args": ["-y", "mcp-remote", url] });
    purser.write("mcp.json", &json!({ "mcpServers": { "wiki": entry } }).to_string());
    assert_says(&purser.run(&["import", "mcp.json"]).ok(), &["`purser login wiki`"]);
    let line = ["connect", "cursor", "editor", "--replace", "--file", "mcp.json"];
    let mut unasked = purser.run(&line);
    assert!(!unasked.wait().success());
    assert_says(&unasked.stdout(), &["kept", "`purser login wiki`"]);

    assert_says(&on_terminal(purser, &line).input("y\n").ok(), &["Sign in now?", "replaced"]);
    assert_eq!(purser.call("editor", "wiki_whoami", json!({})).ok(), "user1 may read");
}

#[test]
fn add_offers_the_sign_in_on_a_terminal() {
    let world = World::start("/mcp", "");
    let (purser, url) = (&world.purser, format!("{}/mcp", world.origin));
    let added = on_terminal(purser, &["add", "wiki", &url]).input("y\n").ok();
    assert_says(&added, &["Sign in now?", "and it answers"]);
    assert_eq!(purser.call("editor", "wiki_whoami", json!({})).ok(), "user1 may read");
}

#[test]
fn a_server_that_signs_in_by_itself_gets_the_redirect_in_its_container_on_a_remote_provider() {
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let keys = format!("listen = '127.0.0.1:0'\nallow_private_network = {}", cluster::is_in_use());
    let mut provider = Purser::provider(&keys);
    let url = provider.provide();
    let (table, image) = (provider.table(&url), portable_image());
    let program = json!(include_str!("../programs/signing_in_server.py"));
    // A start that is too slow to print its link in time is only repeated.
    let config = format!(
        "{table}[agents.a]\ntools = ['far']
        [tools.far]\nimage = '{image}'\nprovider = 'far'\nstart_timeout = '3s'
        command = ['python3', '-S', '-c', {program}, '{port}']"
    );
    let purser = Purser::start(&config, &[("far", &token("one"))]);
    wait_until_login_is_needed(&purser);
    purser.run(&["tools", "a"]).fails(1, &["`purser login far --agent a`"]);

    let mut login = login(&purser, "", &["far", "--no-browser"]);
    assert_says(&first_line(&mut login), &["https://issuer.invalid/"]);
    assert_says(&curl(&[&format!("localhost:{port}/done?code=c1&state=s1")]), &["Done"]);
    login.ok();
    assert_eq!(purser.sh("a", "far", "cat /tmp/redirect").ok(), "/done?code=c1&state=s1");
}

/// The tests that `tests/mcp-conformance` runs.
mod official {
    use super::*;

    /// The command line of a script of the fixture `conformance`.
    fn script(name: &str) -> [String; 2] {
        ["node/bin/node", name].map(|file| fixture("conformance").join(file).display().to_string())
    }

    /// `oidc-provider` with tokens that last this long, its server's URL, and a user's browser.
    fn issuer(seconds: &str) -> (Running, String, String) {
        let [node, script] = script("issuer.mjs");
        let mut command = Command::new(&node);
        command.args([&script, seconds]);
        let mut issuer = Running::spawn(command);
        let url = first_line(&mut issuer);
        (issuer, url, format!("{node} {script}"))
    }

    #[test]
    #[ignore = "it needs a large download; run tests/mcp-conformance"]
    fn every_scored_auth_scenario_of_the_conformance_suite_passes() {
        let [node, script] = script("sign_in.mjs");
        // It prints its counts, and the suite has its own deadlines.
        let status = Command::new(node).args([&script, env!("CARGO_BIN_EXE_purser")]).status();
        assert!(status.unwrap().success());
    }

    #[test]
    #[ignore = "it needs a large download; run tests/mcp-conformance"]
    fn a_login_at_oidc_provider_outlasts_three_tokens_and_a_restart_and_is_revoked() {
        let (issuer, url, browser) = issuer("5");
        let config =
            format!("agents.a.tools = ['far']\nagents.b.tools = ['far']\ntools.far.url = '{url}'");
        let mut purser = Purser::start(&config, &[]);
        login(&purser, &browser, &["far"]).ok();
        let token = |purser: &Purser| {
            let [one, _] =
                ["a", "b"].map(|it| purser.call(it, "far_whoami", json!({}))).map(Running::ok);
            one.strip_prefix("ada ").unwrap().parse::<u32>().unwrap()
        };
        let last = wait_for("three refreshes", || Some(token(&purser)).filter(|it| *it >= 4));
        purser.down(crate::harness::Signal::TERM);
        purser.up();
        wait_until("a refresh by the next daemon", || token(&purser) > last);
        let log = issuer.stdout();
        assert!(log.lines().skip(2).all(|line| line == "refresh_token"), "{log}");
        purser.run(&["logout", "far"]).ok();
        assert!(issuer.stdout().ends_with("revoked\n"), "{}", issuer.stdout());
    }

    #[test]
    #[ignore = "it needs a large download; run tests/mcp-conformance"]
    fn mcp_remote_signs_in_by_itself_from_a_container() {
        let (_issuer, url, browser) = issuer("3600");
        let metadata = curl(&[&url.replace("/mcp", "/.well-known/oauth-protected-resource")]);
        let hosts = metadata.split('/').filter_map(|part| part.split('"').next());
        let hosts = Vec::from_iter(hosts.filter(|part| part.starts_with("localhost:")));
        let config = format!(
            "agents.a.tools = ['far']
            [tools.far]
            image = 'host'
            command = ['/fixture/node/bin/node', '/fixture/node_modules/.bin/mcp-remote', '{url}']
            volumes = ['{}:/fixture:ro']
            network = {hosts:?}",
            fixture("conformance").display()
        );
        let purser = Purser::start(&config, &[]);
        login(&purser, &browser, &["far"]).ok();
        assert_eq!(purser.call("a", "far_whoami", json!({})).ok(), "ada 1");
    }
}
