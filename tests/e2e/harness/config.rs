//! Shorthands for the entries that most configs have. Each stands on a line of its own.
//!
//! | Line | Runs |
//! |---|---|
//! | `$HOST` | the entry's own `command` |
//! | `$SHELL` | each message in `sh`, with no `/shared` |
//! | `$TOOL`, `$HTTP_TOOL`, `$NATIVE_TOOL` | the tools of `tests/programs/toolbox.py` |
//! | `$AGENT` | each message as a shell script, in which `ask TOOL_name JSON` calls a tool |
//! | `$NATIVE_AGENT` | `tests/programs/native_agent.py` |
//! | `$HOSTILE_TOOL`, `$HOSTILE_AGENT` | `hostile_server.py` and `hostile_agent.py` there |
//!
//! All have `image = "host"`, and the test's `shared/` folder at `/shared`. On a cluster they
//! have an image with the same programs, and a volume that is that folder.

use super::cluster;

const PROGRAMS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs");

const SHELL: &str = r#"ask() { echo "$*" | purser example agent; }; eval "$(cat)""#;

pub(super) fn expand(config: &str) -> String {
    let lines: Vec<_> = config.lines().map(|line| expand_line(line.trim())).collect();
    let config = format!("listen = '127.0.0.1:0'\n{}\n", lines.join("\n"));
    if cluster::is_in_use() { on_cluster(config) } else { config }
}

fn on_cluster(mut config: String) -> String {
    const TABLE: &str = "[provider]\n";
    if !config.contains(TABLE) {
        config += TABLE;
    }
    let registry = cluster::registry();
    config.replace(TABLE, &format!("{TABLE}runtime = 'kubernetes'\n"))
        + &format!("[provider.kubernetes]\nname = 'test'\nimage = '{registry}/purser'\n")
}

fn expand_line(line: &str) -> String {
    let (image, volumes) = match cluster::is_in_use() {
        true => (format!("{}/box", cluster::registry()), "'shared:/shared'".into()),
        false => ("host".into(), format!("'{PROGRAMS}:/programs:ro', './shared:/shared'")),
    };
    let host = format!("image = '{image}'\nvolumes = [{volumes}]");
    let patient = format!("{host}\nstart_timeout = '2m'");
    let python = |program, script| {
        let command = format!("['python3', '-S', '/programs/{script}.py']");
        format!("{patient}\nprogram = '{program}'\ncommand = {command}")
    };
    match line {
        "$HOST" => host,
        "$SHELL" => format!("image = '{image}'\ncommand = ['sh']"),
        "$TOOL" => python("stdio", "stdio_server"),
        "$HTTP_TOOL" => python("http", "http_server") + "\nport = 8080",
        "$NATIVE_TOOL" => python("native", "native_tool"),
        "$AGENT" => format!("{patient}\ncommand = ['sh', '-c', '{SHELL}']"),
        "$NATIVE_AGENT" => python("native", "native_agent"),
        "$HOSTILE_TOOL" => python("stdio", "hostile_server"),
        "$HOSTILE_AGENT" => python("native", "hostile_agent"),
        _ => line.to_owned(),
    }
}
