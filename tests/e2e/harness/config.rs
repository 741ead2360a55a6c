//! Shorthands for the entries that most configs have. Each stands on a line of its own.
//!
//! | Line | Runs |
//! |---|---|
//! | `$HOST` | the entry's own `command` |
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
    let runtime = cluster::is_in_use().then(|| {
        let settings = format!("name = 'test'\nimage = '{}/purser'", cluster::registry());
        format!("[provider]\nruntime = 'kubernetes'\n[provider.kubernetes]\n{settings}\n")
    });
    format!("listen = '127.0.0.1:0'\n{}\n{}", lines.join("\n"), runtime.unwrap_or_default())
}

fn expand_line(line: &str) -> String {
    let host = match cluster::is_in_use() {
        true => format!("image = '{}/box'\nvolumes = ['shared:/shared']", cluster::registry()),
        false => {
            format!("image = 'host'\nvolumes = ['{PROGRAMS}:/programs:ro', './shared:/shared']")
        }
    };
    let patient = format!("{host}\nstart_timeout = '2m'");
    let python = |program, script| {
        let command = format!("['python3', '-S', '/programs/{script}.py']");
        format!("{patient}\nprogram = '{program}'\ncommand = {command}")
    };
    match line {
        "$HOST" => host,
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
