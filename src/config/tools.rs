//! The `[tools.NAME]` tables.

use std::time::Duration;

use indexmap::IndexMap;
use purser_daemon::config::{
    ContainerConfig, Lifetime, NameFilter, ProjectConfig, ServiceScope, ToolConfig, ToolName,
};
use purser_wire::payload::ContainerPath;
use purser_wire::payload::adapter::Program;

use super::container::{self, Kind};
use super::error::Checked;
use super::locate::Location;
use super::node::{Node, Table};
use super::{permissions, quantity, remote};

const KEYS: &[&str] = &[
    "enabled",
    "type",
    "scope",
    "timeout",
    "sleep_after",
    "keep_session",
    "allow",
    "deny",
    "pin",
    "mounts",
    "project",
    "project_path",
    "permissions",
    "port",
    "path",
];
const KIND: Kind = Kind { programs: &["stdio", "http", "native"], own_volume: None };
const TYPES: &[(&str, Lifetime)] =
    &[("service", Lifetime::Service(ServiceScope::Instance)), ("transient", Lifetime::Transient)];
const SCOPES: &[(&str, ServiceScope)] = &[
    ("instance", ServiceScope::Instance),
    ("template", ServiceScope::Template),
    ("global", ServiceScope::Global),
];

pub(super) type Tools = IndexMap<ToolName, ToolConfig>;

pub(super) fn read(tools: &Table, location: &Location) -> Checked<Tools> {
    tools.nodes().map(|node| Ok((node.parse(&node.key)?, tool(node, location)?))).collect()
}

fn tool(node: &Node, location: &Location) -> Checked<ToolConfig> {
    let table = node.table()?;
    table.allow(&[container::KEYS, remote::KEYS, KEYS])?;
    let no_image = || {
        node.problem(
            "the tool has no image",
            "add `image` or `package`; \"host\" runs a program of this machine's /usr",
        )
    };
    let container = match remote::read(node, table, &KIND, location)? {
        Some(bridge) => bridge,
        None => container::read(node, table, &KIND, location)?.ok_or_else(no_image)?,
    };
    let lifetime = lifetime(table)?;
    let sleep_after = table.read("sleep_after", |node| sleep_after(node, &container))?;
    Ok(ToolConfig {
        is_enabled: table.read("enabled", Node::flag)?.unwrap_or(true),
        sign_in: super::sign_in::read(table, &container)?,
        mounts: super::mounts::read(table, &container, lifetime)?,
        container,
        lifetime,
        project: project(table, lifetime)?,
        timeout: table
            .read("timeout", quantity::time_limit)?
            .unwrap_or(ToolConfig::DEFAULT_TIMEOUT),
        sleep_after,
        keep_session: table.read("keep_session", Node::flag)?.unwrap_or(false),
        filter: NameFilter {
            allow: table.read("allow", patterns)?,
            deny: table.read("deny", patterns)?.unwrap_or_default(),
        },
        is_pinned: table.read("pin", Node::flag)?.unwrap_or(false),
        permissions: permissions::read(table)?,
    })
}

fn project(table: &Table, lifetime: Lifetime) -> Checked<Option<ProjectConfig>> {
    let Some(node) = table.get("project") else {
        let problem =
            |it: &Node| it.problem("the tool is given no project", "add project = \"rw\"");
        return table.get("project_path").map_or(Ok(None), |node| Err(problem(node)));
    };
    if lifetime == Lifetime::Transient {
        return Err(node.problem(
            "a transient tool belongs to one run of one agent, so it has no project",
            "remove `project`, or set type = \"service\"",
        ));
    }
    let path = table.read("project_path", |node| {
        let path: ContainerPath = node.parse(node.text()?)?;
        let problem =
            || node.problem("a project cannot be at /", "use a folder such as /workspace");
        (!path.is_root()).then_some(path).ok_or_else(problem)
    })?;
    Ok(Some(ProjectConfig { read_only: node.one_of(&[("rw", false), ("ro", true)])?, path }))
}

fn sleep_after(node: &Node, container: &ContainerConfig) -> Checked<Duration> {
    if let Program::Native { .. } = container.entry.program {
        return Err(node.problem(
            "a native program is given its arguments only once, so it cannot sleep",
            "remove `sleep_after`",
        ));
    }
    quantity::time_limit(node)
}

fn patterns(node: &Node) -> Checked<Vec<String>> {
    let patterns = node.list(r#"["search", "get_*"]"#)?.iter();
    patterns.map(|pattern| Ok(pattern.text()?.to_owned())).collect()
}

fn lifetime(table: &Table) -> Checked<Lifetime> {
    match (table.read("type", |node| node.one_of(TYPES))?, table.get("scope")) {
        (Some(Lifetime::Transient), Some(scope)) => Err(scope.problem(
            "a transient tool belongs to one run of one agent, so it has no scope",
            "remove `scope`, or set type = \"service\"",
        )),
        (_, Some(scope)) => scope.one_of(SCOPES).map(Lifetime::Service),
        (lifetime, None) => Ok(lifetime.unwrap_or(Lifetime::Service(ServiceScope::default()))),
    }
}
