//! The keys that agents and tools share.

use bytesize::ByteSize;
use purser_daemon::config::{Ceilings, ContainerConfig, Placement};
use purser_wire::payload::ContainerPath;
use purser_wire::payload::adapter::{Entry, Program};
use purser_wire::payload::image::ImageSource;

use super::error::Checked;
use super::locate::Location;
use super::node::{Node, Table};
use super::{hosts, image, network, no_proxy, package, quantity, secrets, user, volumes};

pub(super) const KEYS: &[&str] = &[
    "image",
    "package",
    "with",
    "python",
    "provider",
    "program",
    "command",
    "args",
    "arguments",
    "env",
    "files",
    "secrets",
    "user",
    "user_namespace",
    "workdir",
    "volumes",
    "network",
    "memory",
    "disk",
    "cpus",
    "pids",
    "start_timeout",
];

/// Each key that is valid for only one `program`, and that program.
const PROGRAM_KEYS: &[(&str, &str)] =
    &[("arguments", "native"), ("port", "http"), ("path", "http")];

/// What differs between a tool's container and an agent's.
pub(super) struct Kind {
    /// The values of `program`, of which the first is the default.
    pub(super) programs: &'static [&'static str],
    /// A volume that the daemon adds.
    pub(super) own_volume: Option<&'static str>,
}

/// Reads the entry `owner`, whose keys are `table`. `None` if it has no image.
pub(super) fn read(
    owner: &Node,
    table: &Table,
    kind: &Kind,
    location: &Location,
) -> Checked<Option<ContainerConfig>> {
    let image = table.read("image", |node| image::read(node, location))?;
    let Some(image) = package::read(table)?.or(image) else { return Ok(None) };
    let command = table.read("command", command)?;
    if command.is_none() && matches!(image, ImageSource::Host | ImageSource::Rootfs(_)) {
        let cause = format!("the image `{image}` has no command of its own");
        return Err(owner.problem(cause, "add command = [\"PROGRAM\", \"ARGUMENT\"]"));
    }
    let program = program(owner, table, kind)?;
    let volumes = volumes::read(table, location)?;
    let mut mounts: Vec<_> = volumes.iter().map(|it| (it.path.clone(), it.read_only)).collect();
    mounts.extend(kind.own_volume.map(|path| owner.parse(path)).transpose()?.zip(Some(false)));
    let start_timeout = table
        .read("start_timeout", quantity::time_limit)?
        .unwrap_or(ContainerConfig::DEFAULT_START_TIMEOUT);
    let mut entry = Entry {
        name: owner.key.clone(),
        command,
        args: table.read("args", words)?,
        env: table.table("env")?.read_all(variable)?,
        files: table.table("files")?.read_all(file)?,
        workdir: table.read("workdir", |node| node.parse(node.text()?))?,
        root: None,
        secrets: secrets::read(table, &program, &mounts)?,
        dependencies: Vec::new(),
        start_timeout_ms: start_timeout.as_millis().try_into().ok(),
        program,
    };
    package::fill_arguments(&image, &mut entry);
    let mut container = ContainerConfig {
        image,
        placement: Placement::Embedded,
        entry,
        volumes,
        volume_sizes: Default::default(),
        user: None,
        user_owns_roots_files: false,
        user_namespace: table.read("user_namespace", Node::flag)?.unwrap_or(true),
        network: table.read("network", network::read)?.unwrap_or_default(),
        ceilings: Ceilings {
            memory: table.read("memory", |node| quantity::size(node, ByteSize::mib(6)))?,
            disk: table.read("disk", |node| quantity::size(node, ByteSize::mib(1)))?,
            cpus: table.read("cpus", quantity::cpus)?,
            pids: table.read("pids", quantity::pids)?,
        },
        start_timeout,
        brokered: Default::default(),
        authorities: Vec::new(),
    };
    hosts::read(table, &mut container)?;
    user::read(table, &mut container)?;
    no_proxy::add(&mut container, kind.own_volume.is_some());
    Ok(Some(container))
}

fn program(owner: &Node, table: &Table, kind: &Kind) -> Checked<Program> {
    let choices: Vec<_> = kind.programs.iter().map(|name| (*name, *name)).collect();
    let name = table.read("program", |node| node.one_of(&choices))?.unwrap_or(kind.programs[0]);
    for (key, only_for) in PROGRAM_KEYS {
        if let Some(node) = table.get(key).filter(|_| name != *only_for) {
            let instead =
                if *key == "arguments" { "use `args` for a command line" } else { "remove it" };
            let cause = format!("a {name:?} program does not take this key");
            return Err(node.problem(cause, format!("{instead}, or set program = {only_for:?}")));
        }
    }
    Ok(match name {
        "stdio" => Program::Stdio,
        "command" => Program::Command,
        "http" => Program::Http {
            port: table.read("port", port)?.ok_or_else(|| {
                owner.problem(
                    "an \"http\" program needs a port",
                    "add `port`, the one that it listens on",
                )
            })?,
            path: table.read("path", url_path)?.unwrap_or_else(|| "/mcp".into()),
        },
        _ => Program::Native {
            arguments: table
                .read("arguments", |node| node.table().and_then(|_| node.json()))?
                .unwrap_or_else(|| serde_json::json!({})),
        },
    })
}

fn port(node: &Node) -> Checked<u16> {
    quantity::port(node.scalar()?).ok_or_else(|| node.expected("a port from 1 to 65535"))
}

fn url_path(node: &Node) -> Checked<String> {
    let path = node.text()?;
    let is_valid = path.starts_with('/') && path.chars().all(|c| c.is_ascii_graphic());
    is_valid.then(|| path.into()).ok_or_else(|| node.expected("a URL's path, as in \"/mcp\""))
}

fn words(node: &Node) -> Checked<Vec<String>> {
    let words = node.list("[\"one\", \"word\", \"each\"]")?;
    words.iter().map(|word| word.scalar().map(String::from)).collect()
}

fn command(node: &Node) -> Checked<Vec<String>> {
    let words = words(node)?;
    if words.first().is_none_or(String::is_empty) {
        return Err(node.problem("the command names no program", "start the list with one"));
    }
    Ok(words)
}

fn variable(node: &Node) -> Checked<String> {
    variable_name(node, &node.key)?;
    node.scalar().map(String::from)
}

pub(super) fn variable_name(node: &Node, name: &str) -> Checked<String> {
    if name.is_empty()
        || name.contains(|c: char| "=$".contains(c) || c.is_whitespace() || c.is_control())
    {
        let remedy = "give the name alone, with no `=`, `$` or space";
        return Err(node.hide_in(node.problem("this is not a variable's name", remedy)));
    }
    Ok(name.into())
}

fn file(node: &Node) -> Checked<String> {
    if node.parse::<ContainerPath>(&node.key)?.is_root() {
        return Err(node.problem("this is not a file's path", "name one, as in \"/etc/tool.conf\""));
    }
    node.text().map(String::from)
}
