//! The `[agents.NAME]` and `[templates.NAME]` tables.

use std::collections::{HashMap, HashSet};
use std::ops::Deref;

use indexmap::IndexMap;
use purser_daemon::config::{AgentConfig, AgentName, ToolName};
use purser_wire::payload::adapter::Program;
use purser_wire::payload::secret::Mode;

use super::container::{self, Kind};
use super::error::{Checked, Problem};
use super::locate::Location;
use super::nearest::suggest;
use super::node::{Node, Table};
use super::tools::Tools;
use super::{agent_tools, permissions, presets, quantity, schedule};

const KEYS: &[&str] = &["tools", "bind", "permissions", "timeout", "schedule"];
/// The keys, besides a container's, that only an agent with an image can use.
const MESSAGE_KEYS: &[&str] = &["timeout", "schedule"];
const KIND: Kind = Kind { programs: &["command", "native"], own_volume: Some("/workspace") };
/// The tables in which an agent adds to its template's keys.
const MERGED: &[&str] = &["env", "secrets", "bind", "files"];

pub(super) type Agents = IndexMap<AgentName, AgentConfig>;

/// A secret that an agent or one of its tools declares.
pub(super) struct DeclaredSecret<'a> {
    pub(super) name: &'a str,
    pub(super) mode: Mode,
    /// The agent's or the tool's name.
    pub(super) by: &'a str,
}

pub(super) fn declared_secrets<'a>(
    agent: &'a AgentConfig,
    tools: &'a Tools,
) -> impl Iterator<Item = DeclaredSecret<'a>> {
    let tools = agent.tools.iter().map(|name| &tools[name]).filter(|tool| tool.is_enabled);
    let tools = tools.map(|tool| &tool.container);
    agent.container.iter().chain(tools).flat_map(|container| {
        let by = &container.entry.name;
        container.entry.secrets.iter().map(move |(name, spec)| DeclaredSecret {
            name,
            mode: spec.mode,
            by,
        })
    })
}

pub(super) fn read(root: &Table, tools: &Tools, location: &Location) -> Checked<Agents> {
    for template in root.table("templates")?.nodes() {
        template.parse::<AgentName>(&template.key)?;
        template.table()?.allow(&[container::KEYS, KEYS, presets::KEYS])?;
    }
    let mut agents = Agents::new();
    for node in root.table("agents")?.nodes() {
        node.table()?.allow(&[container::KEYS, KEYS, presets::KEYS, &["template"]])?;
        let (name, keys) = (node.parse(&node.key)?, keys(root, node)?);
        let agent = agent(node, &keys, tools, root.table("agents")?, location)?;
        super::mounts::check_agent(&keys, &agent, tools)?;
        agents.insert(name, agent);
    }
    check_modes(root, &agents, tools)?;
    agent_tools::check(root, &agents, tools)?;
    Ok(agents)
}

/// The preset's keys, overridden by the template's, overridden by the agent's own.
pub(super) fn keys(root: &Table, agent: &Node) -> Checked<Table> {
    let keys = with_template(root, agent)?;
    keys.over(&presets::read(&keys)?, MERGED)
}

fn with_template(root: &Table, agent: &Node) -> Checked<Table> {
    let own = agent.table()?;
    let Some(choice) = own.get("template") else { return Ok(own.clone()) };
    let (name, templates) = (choice.text()?, root.table("templates")?);
    let names = templates.nodes().map(|node| node.key.as_str());
    let template = templates.get(name).ok_or_else(|| undefined(choice, "template", name, names))?;
    own.over(template.table()?, MERGED)
}

/// Each of `names`, with its item in the agent's `tools`.
pub(super) fn listed<'a, Name: Deref<Target = str>>(
    agent: &'a Table,
    names: &'a [Name],
) -> Checked<impl Iterator<Item = (&'a Node, &'a Name)>> {
    let name_of =
        |item: &Node| names.iter().find(|name| item.text().is_ok_and(|it| it == &***name));
    Ok(tool_nodes(agent)?.iter().filter_map(move |item| Some((item, name_of(item)?))))
}

fn tool_nodes(agent: &Table) -> Checked<&[Node]> {
    agent.list("tools", "[\"github\"]")
}

fn agent(
    node: &Node,
    table: &Table,
    tools: &Tools,
    agents: &Table,
    location: &Location,
) -> Checked<AgentConfig> {
    let container = container::read(node, table, &KIND, location)?;
    let misplaced = container::KEYS.iter().chain(MESSAGE_KEYS).find_map(|key| table.get(key));
    if let (None, Some(key)) = (&container, misplaced) {
        return Err(key.problem(
            format!(
                "{} has no image, so it is an outside agent, for which nothing is run",
                node.key
            ),
            "add `preset` or `image`, or keep only `tools`, `bind` and `template`",
        ));
    }
    let is_native =
        container.as_ref().is_some_and(|it| matches!(it.entry.program, Program::Native { .. }));
    if let Some(key) = table.get("permissions").filter(|_| !is_native) {
        return Err(key.problem(
            "an agent's permissions are for the tools that a native program declares",
            "put `permissions` on the tool that needs them",
        ));
    }
    let (tools, agents) = tool_list(table, tools, agents)?;
    Ok(AgentConfig {
        container,
        permissions: permissions::read(table)?,
        template: table.read("template", Node::text)?.map(String::from),
        tools,
        agents,
        timeout: table.read("timeout", quantity::time_limit)?,
        schedule: schedule::read(table)?,
        bind: table.table("bind")?.read_all(|key| key.parse(key.text()?))?,
    })
}

/// The tools and the agents in `tools`. A name that stands for both means the tool.
fn tool_list(
    agent: &Table,
    tools: &Tools,
    agents: &Table,
) -> Checked<(Vec<ToolName>, Vec<AgentName>)> {
    let (mut lists, mut seen) = ((Vec::new(), Vec::new()), HashSet::new());
    for node in tool_nodes(agent)? {
        let name = node.text()?;
        if !seen.insert(name) {
            return Err(node.problem(format!("{name} is listed twice"), "list it once"));
        }
        match (tools.get_key_value(name), agents.get(name)) {
            (Some((name, _)), _) => lists.0.push(name.clone()),
            (None, Some(agent)) => lists.1.push(agent.parse(name)?),
            (None, None) => {
                return Err(undefined(node, "tool", name, tools.keys().map(|it| &**it)));
            }
        }
    }
    Ok(lists)
}

fn undefined<'a>(
    node: &Node,
    what: &str,
    name: &str,
    defined: impl Iterator<Item = &'a str>,
) -> Problem {
    let remedy = suggest(name, &defined.collect::<Vec<_>>());
    let remedy = remedy.unwrap_or_else(|| format!("define it in a [{what}s.NAME] table"));
    node.problem(format!("unknown {what} {name:?}"), remedy)
}

/// Refuses a vault key that is used as both fixed and rotating. The fixed copy would stop working
/// at the first rotation.
fn check_modes(root: &Table, agents: &Agents, tools: &Tools) -> Checked<()> {
    let mut first_uses = HashMap::new();
    for (node, agent) in root.table("agents")?.nodes().zip(agents.values()) {
        let table = keys(root, node)?;
        for DeclaredSecret { name, mode, by } in declared_secrets(agent, tools) {
            let Some(binding) = table.table("bind")?.get(name) else { continue };
            let key = &agent.bind[name];
            let (first_mode, first_by, first_path) =
                first_uses.entry(key).or_insert_with(|| (mode, by, binding.path.clone()));
            if *first_mode != mode {
                return Err(binding.problem(
                    format!("the vault key {key} is {mode} for {by}, but {first_mode} for {first_by} (through {first_path})"),
                    "give both secrets the same `mode`, or give them different names and keys",
                ));
            }
        }
    }
    Ok(())
}
