use super::*;

fn error(text: &str) -> String {
    Saved::new(text).load().expect_err(text).to_string()
}

/// Each case is the lines to add to `head`, the last of which is wrong, and part of the error.
#[track_caller]
pub(super) fn refuses(head: &str, cases: &[(&str, &str)]) {
    for (keys, expected) in cases {
        let text = format!("{head}{keys}");
        let (error, place) = (error(&text), format!("purser.toml:{}: ", text.lines().count()));
        assert!(error.contains(expected) && error.contains(&place), "{text}\n\n{error}");
    }
}

#[test]
fn an_error_shows_the_place_the_line_the_cause_and_the_remedy() {
    let saved = Saved::new(&format!("\u{feff}{TOOL}memroy = '1g' # é\r\n"));
    let expected = format!(
        "{}:4: tools.t.memroy: unknown key\n    4 | memroy = '1g' # é\n help: did you mean `memory`?",
        saved.path(FILE_NAME).display()
    );
    assert_eq!(saved.load().unwrap_err().to_string(), expected);
}

#[test]
fn a_mount_needs_a_transient_tool_a_place_of_its_own_and_an_agent_that_can_lend_it() {
    let mount = "mounts = [{ agent = '/work', tool = '/data' }]";
    let transient = format!("{TOOL}type = 'transient'\n");
    refuses(TOOL, &[(mount, "set type = \"transient\"")]);
    refuses(
        &transient,
        &[
            ("mounts = [{ agent = '/work' }]", "no `tool` path"),
            ("mounts = [{ agent = '/', tool = '/data' }]", "from or to /"),
            ("mounts = [{ agent = '/a', tool = '/b', kind = 'files' }]", "`file`"),
            (
                "mounts = [{ agent = '/a', tool = '/b' }, { agent = '/c', tool = '/b/c' }]",
                "overlaps /b",
            ),
            (&format!("program = 'native'\nworkdir = '/data'\n{mount}"), "set `workdir`"),
            (&format!("volumes = ['v:/data/v']\n{mount}"), "overlaps /data/v"),
            (&format!("secrets.S.file = '/data/s/token'\n{mount}"), "overlaps /data/s/token"),
        ],
    );
    refuses(
        &format!("{transient}{mount}\n"),
        &[
            ("[agents.a]\ntools = ['t']", "an outside agent has no files"),
            (
                &format!("{AGENT}secrets.S.file = '/work/s/token'\ntools = ['t']"),
                "the agent's secret",
            ),
        ],
    );
}

#[test]
fn an_unknown_name_gets_the_nearest() {
    refuses(
        "",
        &[
            ("[tool.x]", "`tools`"),
            ("log.level = 'warning'", "`warn`"),
            ("[templates.x]\ntool = []", "`tools`"),
        ],
    );
    refuses(
        TOOL,
        &[
            ("environment = {}", "`env`"),
            ("scope = 'globl'", "`global`"),
            ("secrets.S = { mode = 'rotate' }", "`rotating`"),
            ("[agents.a]\ntools = ['tt']", "`t`"),
            ("[templates.coder]\n[agents.a]\ntemplate = 'codr'", "`coder`"),
        ],
    );
}

#[test]
fn no_error_shows_what_may_be_a_secret() {
    let lines = [
        "env = ['A=hunter2']",
        "env = 'A=hunter2'",
        "env = { A = 'hunter2', B = [] }",
        "env = { A = ['hunter2'] }",
        "env = { A = 'hunter2', A = 'hunter2' }",
        "env.A = hunter2",
        "env.A = 'hunter2",
        "env.A = \"\"\"\n[1]\nhunter2=\\q\"\"\"",
        "[tools.t.env]\nA = hunter2",
        "env.A = 'hunter2'\nsecrets.S.env = 'A'",
        "evn = { A = 'hunter2' }",
        "environment = ['A=hunter2']",
        "API_KEY = 'hunter2'",
        "secrets.S = 'hunter2'",
        "secrets.S = { value = 'hunter2' }",
        "secrets.S = { env = 'A=hunter2' }",
        "[agents]\na = { env.A = 'hunter2', imge = 'x' }",
    ];
    for line in lines {
        let error = error(&format!("{TOOL}{line}"));
        assert!(!error.contains("hunter2"), "{error}");
    }
}

#[test]
fn broken_toml_shows_its_line() {
    refuses(
        TOOL,
        &[
            ("memory = 512m", "4 | memory = 512m"),
            ("image = 'x'", "keep one of the two"),
            ("user = “x”", "straight quotes"),
            ("user\u{a0}= 'x'", "no-break"),
        ],
    );
}

#[test]
fn a_quantity_that_is_ambiguous_or_absurd_is_refused() {
    refuses(
        TOOL,
        &[
            ("timeout = 30", "write \"30s\" for seconds"),
            ("timeout = '30'", "write \"30s\" for seconds"),
            ("timeout = '0s'", "zero"),
            ("start_timeout = '9999999y'", "ten years"),
            ("memory = 512", "512 B is too little"),
            ("memory = '1,5g'", "a size"),
            ("memory = '-1g'", "a size"),
            ("disk = 0", "too little"),
            ("cpus = 0", "from 0.01"),
            ("cpus = nan", "from 0.01"),
            ("pids = 1", "from 4"),
        ],
    );
}

#[test]
fn a_secret_must_have_a_place_of_its_own_that_can_work() {
    refuses(
        AGENT,
        &[
            ("secrets.S = {}", "goes nowhere"),
            ("secrets.S = { mode = 'rotating', env = 'S' }", "cannot go in a variable"),
            ("program = 'native'\nsecrets.S = { file = '/a/b' }", "native"),
            ("secrets.S.env = 'V'\nsecrets.T.env = 'V'", "same place as the secret S"),
            ("secrets.S.file = '/a/b'\nsecrets.T.file = '/a//b'", "same place as the secret S"),
            ("secrets.S = { mode = 'rotating', file = '/token' }", "as in /login/token"),
            ("secrets.S.file = '/workspace/t'", "as in /workspace/login/t"),
            (
                "volumes = ['v:/v:ro']\nsecrets.S = { mode = 'rotating', file = '/v/t' }",
                "a volume, /v",
            ),
            ("secrets.S.file = 'token'", "starts with `/`"),
        ],
    );
}

#[test]
fn one_vault_key_cannot_be_both_fixed_and_rotating() {
    let head = format!(
        "{AGENT}secrets.R = {{ mode = 'rotating', file = '/a/b' }}\nbind.R = 'k'\n{TOOL}secrets.F.env = 'F'\n"
    );
    refuses(
        &head,
        &[("[agents.b]\ntools = ['t']\nbind.F = 'k'", "k is fixed for t, but rotating for a")],
    );
}

#[test]
fn a_key_that_does_not_fit_its_entry_is_refused() {
    refuses(
        TOOL,
        &[
            ("type = 'transient'\nscope = 'global'", "has no scope"),
            ("port = 80", "program = \"http\""),
            ("arguments = {}", "use `args`"),
            ("args = 'a b'", "a list"),
            ("[agents.a]\nmemory = '1g'", "outside agent"),
            ("[agents.a]\ntools = ['t', 't']", "listed twice"),
            ("[agents.a]\nprogram = 'stdio'", "outside agent"),
        ],
    );
    refuses(
        "[tools]\n",
        &[
            ("t = {}", "no image"),
            ("t.image = 'host'", "no command"),
            ("t.image = 'rootfs:r'", "no command"),
            ("t.image = './t.tar'", "oci-archive:FILE"),
            ("t = { image = 'x', command = [] }", "no program"),
            ("t = { image = 'x', program = 'http' }", "needs a port"),
            ("my_tool.image = 'x'", "lower-case letters"),
        ],
    );
}

#[test]
fn a_malformed_volume_or_host_is_refused() {
    refuses(
        TOOL,
        &[
            ("volumes = ['/a']", "is not a volume"),
            ("volumes = ['./a:/a:z']", "is not a volume"),
            ("volumes = ['a@b:/a']", "neither a volume's name nor a host path"),
            ("volumes = ['$PWD:/a']", "only `~/`"),
            ("volumes = ['a:/']", "cannot be at /"),
            ("volumes = ['a:/a',\n'b:/a/']", "two volumes are at /a"),
            ("network = 'api.example.com'", "hosts go in a list"),
            ("network = ['https://example.com']", "no scheme"),
            ("network = ['example.com:0']", "not a host"),
            ("network = ['*']", "not a host"),
            ("network = ['192.0.2.999']", "not a host"),
            ("network = ['localhost']", "name the port"),
            ("network = ['none']", "write network = \"none\""),
        ],
    );
}

#[test]
fn a_remote_servers_mistake_is_named_and_its_url_and_headers_are_not_shown() {
    let url = "url = 'https://a.test/hunter2'";
    for (keys, reason) in [
        ("url = 'ftp://a.test/hunter2'".into(), "starts with https://"),
        ("url = 'https://me:hunter2@a.test'".into(), "holds a login"),
        ("headers.X = 'hunter2'".into(), "add `url`"),
        (format!("{url}\nimage = 'host'"), "does not take this key"),
        (format!("{url}\npath = '/mcp'"), "does not take this key"),
        (format!("{url}\nheaders.X = \"hunter2\\n\""), "one line"),
        (format!("{url}\nheaders.X = hunter2"), "purser.toml"),
        (format!("{url}\nsecrets.S = {{}}"), "goes nowhere"),
        (format!("{url}\nsecrets.S.header = 'X: hunter2'"), "name alone"),
        (format!("{url}\nheaders.x = 'hunter2'\nsecrets.S.header = 'X'"), "given twice"),
        ("oauth.client_id = 'a'".into(), "add `url`"),
        (format!("{url}\noauth.client_secret = 'hunter2'"), "belongs in the vault"),
        (format!("{url}\noauth = {{}}\nheaders.authorization = 'hunter2'"), "already gets in"),
        (format!("{url}\noauth.client_secret_key = 'k'"), "add `client_id`"),
        (format!("{url}\noauth.grant = 'client_credentials'"), "add `client_secret_key`"),
        (format!("{url}\noauth.callback_port = 0"), "from 1 to 65535"),
        (format!("{url}\noauth.callback_url = 'http://b.test:1/'"), "of this machine"),
        (format!("{url}\noauth.parameters.state = 'a'"), "sets this parameter itself"),
    ] {
        let error = Saved::new(&format!("[tools.t]\n{keys}")).load().unwrap_err().to_string();
        assert!(error.contains(reason) && !error.contains("hunter2"), "{error}");
    }
}

#[test]
fn a_login_needs_a_file_an_issuer_and_hosts() {
    let (url, hosts) = ("token_url = 'https://a.example/token'", "hosts = ['b.example']");
    let login = |keys: &str| format!("secrets.L = {{ mode = 'oauth', {keys} }}");
    let whole = format!("file = '/l/a.json', {url}, {hosts}");
    let cases = [
        (login(&format!("env = 'L', {url}, {hosts}")), "set `file`"),
        (login(&format!("file = '/l/a.json', {hosts}")), "no `token_url`"),
        (login(&format!("file = '/l/a.json', {url}")), "no `hosts`"),
        (login(&whole.replace("https://", "")), "an endpoint's URL"),
        (login(&format!("{whole}, fields.refresh = 'rt'")), "refresh_token"),
        (format!("secrets.L = {{ {whole} }}"), "add mode = \"oauth\""),
        (format!("volumes = ['v:/l:ro']\n{}", login(&whole)), "read-only"),
        (
            format!(
                "{}\n{}",
                login(&whole).replace(".L", ".K").replace("/l/", "/k/"),
                login(&whole)
            ),
            "the same `token_url`",
        ),
    ];
    refuses(TOOL, &cases.each_ref().map(|(keys, expected)| (&**keys, *expected)));
}

#[test]
fn hosts_need_a_network_a_fixed_value_and_the_form_of_a_host() {
    refuses(
        TOOL,
        &[
            ("network = 'none'\nsecrets.S = { env = 'S', hosts = ['a.test'] }", "has no network"),
            ("secrets.S = { mode = 'rotating', file = '/a/b', hosts = ['a.test'] }", "rotating"),
            ("secrets.S = { env = 'S', hosts = [] }", "has no host"),
            ("secrets.S = { env = 'S', hosts = 'a.test' }", "a list"),
            ("secrets.S = { env = 'S', hosts = ['a.test/v1'] }", "is not a host"),
            ("secrets.S = { env = 'S', hosts = ['*'] }", "is not a host"),
            ("secrets.S = { env = 'S', hosts = ['localhost'] }", "name the port"),
            ("secrets.S = { env = 'S', query = true }", "add `hosts`"),
        ],
    );
    let remote = "[tools.t]\nurl = 'https://mcp.a.test/'\n";
    refuses(remote, &[("secrets.S = { header = 'K', hosts = ['a.test'] }", "mcp.a.test:443")]);
}
