use purser_daemon::config::{Lifetime, ServiceScope, ToolConfig};
use purser_wire::payload::adapter::Program;
use purser_wire::payload::image::ImageSource;
use purser_wire::payload::sandbox::{Network, VolumeSource};
use serde_json::json;

use super::*;

fn tool(keys: &str) -> ToolConfig {
    Saved::new(&format!("{TOOL}{keys}")).load().unwrap().tools["t"].clone()
}

#[test]
fn every_example_file_passes_the_check() {
    let files = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/config")).unwrap();
    let files: Vec<_> =
        files.map(|file| file.unwrap().path()).filter(|path| path.is_file()).collect();
    assert!(files.len() >= 3);
    for file in files {
        let (loaded, problems) = review(&file).unwrap();
        assert!(problems.is_empty() && !loaded.daemon.agents.is_empty(), "{file:?}: {problems:?}");
    }
}

#[test]
fn keys_that_are_left_out_get_their_defaults() {
    let saved = Saved::new(TOOL);
    let config = saved.load().unwrap();
    assert_eq!(config.vault_key_file, saved.path(".purser/vault.key"));
    assert_eq!(config.listen.to_string(), "127.0.0.1:7411");
    assert_eq!((config.service_idle.as_secs(), config.agent_idle), (300, None));
    assert_eq!(config.tools["t"].lifetime, Lifetime::Service(ServiceScope::Instance));
    assert_eq!(config.tools["t"].container.entry.program, Program::Stdio);
}

#[test]
fn a_byte_order_mark_and_crlf_change_nothing() {
    let text = include_str!("../../../config/team.toml");
    let windows = Saved::new(&format!("\u{feff}{}", text.replace('\n', "\r\n"))).load().unwrap();
    let clean = Saved::new(text).load().unwrap();
    assert_eq!((windows.agents, windows.tools), (clean.agents, clean.tools));
}

#[test]
fn sizes_are_binary_however_they_are_spelt() {
    for size in ["'512m'", "'512 MB'", "'512MiB'", "'512Mi'", "'0.5g'", "' 524288k '", "536870912"]
    {
        assert_eq!(
            tool(&format!("memory = {size}")).container.ceilings.memory,
            Some(512 << 20),
            "{size}"
        );
    }
}

#[test]
fn times_and_cores_read_as_people_write_them() {
    for (time, seconds) in
        [("1h30m", 5400), ("90 s", 90), ("1.5h", 5400), ("5M", 300), ("2 Minutes", 120)]
    {
        assert_eq!(tool(&format!("timeout = '{time}'")).timeout.as_secs(), seconds, "{time}");
    }
    for (cpus, cores) in [("1", 1.0), ("0.5", 0.5), ("'2'", 2.0)] {
        assert_eq!(tool(&format!("cpus = {cpus}")).container.ceilings.cpus, Some(cores));
    }
}

#[test]
fn numbers_and_booleans_in_env_keep_their_spelling() {
    let env = tool("env = { A = 8080, B = true, C = 3.10, D = '' }").container.entry.env;
    assert_eq!(json!(env), json!({ "A": "8080", "B": "true", "C": "3.10", "D": "" }));
}

#[test]
fn each_program_takes_its_own_keys() {
    let program = |keys| tool(keys).container.entry.program;
    assert_eq!(
        program("program = 'http'\nport = 80"),
        Program::Http { port: 80, path: "/mcp".into() }
    );
    assert_eq!(
        program("program = 'native'\narguments = { a = [0x10, 1.5, true], b.c = 'd' }"),
        Program::Native { arguments: json!({ "a": [16, 1.5, true], "b": { "c": "d" } }) }
    );
}

#[test]
fn paths_start_at_the_files_folder_or_at_home() {
    let saved = Saved::new(
        "state_dir = './s'\n[tools.t]\nimage = 'oci:layout:v1'\nvolumes = ['./r:/a:ro', '~/n:/b', 'cache:/c:rw']",
    );
    let config = saved.load().unwrap();
    let container = &config.tools["t"].container;
    assert_eq!(config.state_dir, saved.path("s"));
    assert_eq!(
        container.image,
        ImageSource::Oci { folder: saved.path("layout"), tag: Some("v1".into()) }
    );
    let volumes: Vec<_> =
        container.volumes.iter().map(|it| (it.source.clone(), it.read_only)).collect();
    let home = std::env::home_dir().unwrap();
    assert_eq!(
        volumes,
        [
            (VolumeSource::Host(saved.path("r")), true),
            (VolumeSource::Host(home.join("n")), false),
            (VolumeSource::Named("cache".into()), false),
        ]
    );
}

#[test]
fn a_network_is_a_word_or_a_list_and_an_empty_list_allows_nothing() {
    let hosts =
        ["a.example", "*.example:443", "192.0.2.1:80", "fd00::1", "[::1]:80"].map(String::from);
    assert_eq!(
        tool(&format!("network = {hosts:?}")).container.network,
        Network::Hosts(hosts.into())
    );
    let both = Network::PublicAnd(vec!["db:1".into()]);
    assert_eq!(tool("network = ['public', 'db:1']").container.network, both);
    assert_eq!(tool("network = []").container.network, Network::None);
    assert_eq!(tool("network = 'none'").container.network, Network::None);
}

#[test]
fn an_agent_overrides_its_template_and_adds_to_its_tables() {
    let text = format!(
        "{TOOL}secrets.T = {{ env = 'T' }}
        [templates.base]
        image = 'acme/base'
        args = ['old']
        tools = ['t']
        env = {{ A = 1, B = 1 }}
        secrets.S = {{ env = 'S' }}
        bind = {{ S = 's', T = 't' }}
        [agents.z]
        template = 'base'
        args = ['new']
        tools = []
        env.B = 2
        secrets.R = {{ env = 'R' }}
        bind.R = 'r'
        [agents.a]
        template = 'base'"
    );
    let agents = Saved::new(&text).load().unwrap().agents;
    let entry = &agents[0].container.as_ref().unwrap().entry;
    assert_eq!(
        json!([entry.name, entry.args, entry.env]),
        json!(["z", ["new"], { "A": "1", "B": "2" }])
    );
    assert_eq!(entry.secrets.keys().collect::<Vec<_>>(), ["R", "S"]);
    assert_eq!(json!(agents["z"].bind), json!({ "R": "r", "S": "s", "T": "t" }));
    assert_eq!((agents["z"].tools.len(), agents["a"].tools.len()), (0, 1));
}

#[test]
fn the_state_is_found_despite_mistakes_elsewhere_but_not_past_a_misspelling_of_it() {
    let saved =
        Saved::new("state_dir = 's'\nlisen = 1\nvault.key_file = 'k'\n[tools.T]\nimage = 3");
    let paths = StatePaths { state_dir: saved.path("s"), vault_key_file: saved.path("k") };
    assert_eq!(load_state_paths(&saved.path(FILE_NAME)).unwrap(), paths);
    let error = load_state_paths(&Saved::new("state-dir = 's'").path(FILE_NAME)).unwrap_err();
    assert!(error.to_string().contains("did you mean `state_dir`?"));
}

#[test]
fn what_refuses_only_one_start_loads_and_is_reported() {
    let text = |scope: &str| {
        format!(
            "[tools.t]\nimage = 'oci-archive:gone.tar'\nscope = '{scope}'\nvolumes = ['./gone:/a', '.:/b']
            secrets.S = {{ env = 'S' }}
            [agents]
            a = {{ tools = ['t'], bind.S = 'one' }}
            b = {{ tools = ['t'], bind.S = 'two' }}
            c = {{ tools = ['t'] }}"
        )
    };
    let problems = Saved::new(&text("global")).problems();
    let expected = [
        "gone.tar: No such",
        "gone: No such",
        "b and a share the service t",
        "agents.c: t takes the secret S",
    ];
    assert_eq!(problems.len(), expected.len(), "{problems:#?}");
    for (problem, expected) in problems.iter().zip(expected) {
        assert!(problem.contains(expected), "{problem}");
    }
    // Agents without a template do not share a template's service.
    assert_eq!(Saved::new(&text("template")).problems().len(), 3);
}

#[test]
fn a_secrets_hosts_join_the_network_and_a_remote_servers_secrets_have_its_host_by_default() {
    let text = format!(
        "{TOOL}network = ['b.test']
        secrets.S = {{ env = 'S', hosts = ['A.test', 'http://*.c.test', '[2003::1]:8443'] }}
        secrets.OPEN.env = 'OPEN'
        [tools.far]
        url = 'https://mcp.test/'
        secrets.S.header = 'K'
        secrets.OPEN = {{ header = 'L', hosts = [] }}"
    );
    let tools = Saved::new(&text).load().unwrap().tools;
    let listed = ["b.test", "a.test:443", "*.c.test:80", "[2003::1]:8443"];
    assert_eq!(tools[0].container.network.hosts(), listed);
    assert_eq!(tools[1].container.network.hosts(), ["mcp.test:443"]);
    assert!(tools.values().all(|tool| tool.container.readable_secrets().eq(["OPEN"])));
}
