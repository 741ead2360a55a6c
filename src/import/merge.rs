//! Adds tools to a config's text. Nothing that is already in the config or the vault is replaced.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use purser_daemon::config::{AgentName, VaultKey};
use purser_wire::payload::secret::Secret;
use toml_edit::{Array, DocumentMut, InlineTable, Item, Table, Value};

use super::{Credential, Skip, Tool, services, skip};
use crate::clients::headless_table;
use crate::config::{self, ConfigError};

/// A config that is being added to.
pub(crate) struct Merge<'a> {
    path: &'a Path,
    document: DocumentMut,
    agents: BTreeMap<AgentName, Agent>,
    /// Each key that has a value, or that an agent binds.
    vault: BTreeMap<VaultKey, Option<Secret>>,
    /// The values to store in the vault.
    pub(crate) deposits: Vec<(VaultKey, Secret)>,
}

/// An agent's tools and bindings, including those of its template.
#[derive(Default)]
struct Agent {
    listed: Vec<String>,
    bound: BTreeMap<String, VaultKey>,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Outcome {
    Added,
    AlreadyThere,
}

impl<'a> Merge<'a> {
    pub(crate) fn new(
        path: &'a Path,
        text: &str,
        mut vault: BTreeMap<VaultKey, Option<Secret>>,
    ) -> Result<Self> {
        let agents = config::load_text(path, text)?.daemon.agents;
        for key in agents.values().flat_map(|agent| agent.bind.values()) {
            vault.entry(key.clone()).or_default();
        }
        let agents = agents.into_iter().map(|(name, agent)| {
            let agents = agent.agents.iter().map(ToString::to_string);
            let listed = agent.tools.iter().map(ToString::to_string).chain(agents).collect();
            (name, Agent { listed, bound: agent.bind.into_iter().collect() })
        });
        let (document, agents) = (text.parse()?, agents.collect());
        Ok(Self { path, document, agents, vault, deposits: Vec::new() })
    }

    pub(crate) fn text(&self) -> String {
        self.document.to_string()
    }

    /// Whether an agent of this name lists the tool.
    pub(crate) fn has(&self, agent: &str, tool: &str) -> bool {
        self.agents.get(agent).is_some_and(|agent| agent.listed.iter().any(|it| it == tool))
    }

    /// Whether one of the keys that `agent` binds for the tool will be empty.
    pub(crate) fn lacks_secret(&self, agent: &AgentName, tool: &Tool) -> bool {
        let value = |name| self.vault.get(self.agents.get(agent)?.bound.get(name)?)?.as_ref();
        tool.secrets.iter().any(|secret| value(&secret.name).is_none())
    }

    /// Whether the config has a different tool of this one's name.
    pub(crate) fn has_other(&self, tool: &Tool) -> bool {
        let old = self.document.get("tools").and_then(|tools| tools.get(&tool.name));
        let meaning_of = |item: Item| meaning(&document_of(&tool.name, item));
        old.is_some_and(|old| meaning_of(awake(old)) != meaning_of(tool.table.clone().into()))
    }

    /// Gives `agent` the tool. The tool's notes then say what became of its secrets.
    pub(crate) fn add(&mut self, agent: &AgentName, tool: &mut Tool) -> Result<Outcome, Skip> {
        let alone = document_of(&tool.name, tool.table.clone().into());
        if let Err(ConfigError::Invalid { cause, .. }) = config::load_text(self.path, &alone) {
            return skip(format!("the config would not take it: {cause}"));
        }
        if self.has_other(tool) {
            let name = &tool.name;
            return skip(format!("the config has another tool {name}, which stays as it is"));
        }
        let is_new = self.document.get("tools").and_then(|tools| tools.get(&tool.name)).is_none();
        if is_new && self.agents.values().any(|it| it.listed.contains(&tool.name)) {
            // Each `tools` list that names the agent would get this tool in its place.
            return skip(format!("an agent is used as the tool {}; rename the server", tool.name));
        }
        if let Some(secret) = tool.client_secret.as_ref().filter(|_| is_new)
            && let Some(Some(held)) = self.vault.get(secret.name.as_str())
            && secret.value.as_ref().ok() != Some(held)
        {
            // The other client's secret would be sent to this server's issuer.
            return skip(format!("the vault's {} is another client's; remove it", secret.name));
        }
        let Agent { listed, bound } = self.agent(agent);
        let is_listed = listed.contains(&tool.name);
        let is_bound = |secret: &&Credential| bound.contains_key(&secret.name);
        if let Some(secret) = tool.secrets.iter().find(is_bound).filter(|_| is_new) {
            // The new tool would get another tool's secret.
            return skip(format!("the agent binds {} already; rename the server", secret.name));
        }
        let keys = tool.secrets.iter().map(|secret| self.key_for(agent, &tool.name, secret));
        let keys = keys.collect::<Result<Vec<_>, _>>()?;

        if is_new {
            services::keep_out(tool);
            insert(self.section("tools"), &tool.name, sleepy(tool.table.clone()));
        } else {
            tool.notes.clear();
        }
        if !is_listed {
            self.list(agent, &tool.name);
        }
        for (secret, key) in tool.secrets.iter().zip(keys) {
            tool.notes.extend(self.bind(agent, secret, key));
        }
        if let Some(secret) = &tool.client_secret {
            tool.notes.extend(secret.name.parse().ok().and_then(|key| self.deposit(secret, key)));
        }
        Ok(if is_new || !is_listed { Outcome::Added } else { Outcome::AlreadyThere })
    }

    /// The key that is bound already, or else one that is unused or has this same value.
    fn key_for(
        &self,
        agent: &AgentName,
        tool: &str,
        secret: &Credential,
    ) -> Result<VaultKey, Skip> {
        if let Some(key) = self.agents.get(agent).and_then(|it| it.bound.get(&secret.name)) {
            return Ok(key.clone());
        }
        let usual = format!("{tool}/{}", secret.place);
        let is_free = |key: &VaultKey| match (self.vault.get(key), &secret.value) {
            (None, _) => true,
            (Some(held), value) => held.is_some() && held.as_ref() == value.as_ref().ok(),
        };
        let names = [usual.clone()].into_iter().chain((2..).map(|it| format!("{usual}-{it}")));
        let key = names.map_while(|name| name.parse().ok()).find(is_free);
        key.ok_or_else(|| Skip("a secret's name is too long for the vault; shorten it".into()))
    }

    fn bind(&mut self, agent: &AgentName, secret: &Credential, key: VaultKey) -> Option<String> {
        if self.agent(agent).bound.insert(secret.name.clone(), key.clone()).is_none() {
            let agent = self.agent_table(agent);
            if agent.get("bind").is_none() && agent.is_table() {
                let mut dotted = Table::new();
                dotted.set_dotted(true);
                agent["bind"] = dotted.into();
            }
            agent["bind"][&secret.name] = toml_edit::value(&*key);
            agent["bind"].as_inline_table_mut().into_iter().for_each(InlineTable::fmt);
        }
        self.deposit(secret, key)
    }

    fn deposit(&mut self, secret: &Credential, key: VaultKey) -> Option<String> {
        let held = self.vault.entry(key.clone()).or_default();
        match (&*held, &secret.value) {
            (None, Ok(value)) => {
                *held = Some(value.clone());
                self.deposits.push((key.clone(), value.clone()));
                Some(format!("its {} goes to the vault as {key}", secret.place))
            }
            (None, Err(gap)) => Some(format!("it needs {gap}; run `purser vault set {key}`")),
            (Some(held), Ok(value)) if held != value => {
                Some(format!("the vault's {key} differs from the file's, and stays as it is"))
            }
            (Some(_), _) => None,
        }
    }

    fn list(&mut self, agent: &AgentName, tool: &str) {
        let inherited = Array::from_iter(&self.agent(agent).listed);
        if let Some(list) =
            self.agent_table(agent)["tools"].or_insert(inherited.into()).as_array_mut()
        {
            list.push(tool);
        }
        self.agent(agent).listed.push(tool.to_owned());
    }

    fn agent(&mut self, name: &AgentName) -> &mut Agent {
        self.agents.entry(name.clone()).or_default()
    }

    /// The agent's table, which is added if the config has none.
    pub(crate) fn agent_table(&mut self, name: &str) -> &mut Item {
        let agents = self.section("agents");
        if agents.get(name).is_none() {
            insert(agents, name, Table::new());
        }
        &mut agents[name]
    }

    fn section(&mut self, key: &str) -> &mut Item {
        self.document.entry(key).or_insert_with(headless_table)
    }
}

/// A new tool sleeps when it is unused, but not while a client that has called it is connected. So
/// its program keeps its state for as long as it would under the editor.
fn sleepy(mut tool: Table) -> Table {
    tool["sleep_after"] = toml_edit::value("5m");
    tool["keep_session"] = toml_edit::value(true);
    tool
}

/// The tool without what [`sleepy`] adds, which the user may have changed.
fn awake(tool: &Item) -> Item {
    let mut tool = tool.clone();
    if let Some(table) = tool.as_table_like_mut() {
        table.remove("sleep_after");
        table.remove("keep_session");
    }
    tool
}

fn insert(section: &mut Item, name: &str, table: Table) {
    let is_inline = section.is_inline_table();
    section[name] =
        if is_inline { Value::from(table.into_inline_table()).into() } else { table.into() };
}

/// A config that has only this tool.
pub(super) fn document_of(name: &str, tool: Item) -> String {
    let mut document = DocumentMut::new();
    document.entry("tools").or_insert_with(headless_table)[name] = tool;
    document.to_string()
}

pub(super) fn meaning(text: &str) -> Option<toml::Table> {
    text.parse().ok().map(without_choices)
}

/// A config without the keys of tools that no client's entry has, and that the user may change.
pub(super) fn without_choices(mut config: toml::Table) -> toml::Table {
    fn tables<'a>(table: &'a mut toml::Table, key: &str) -> Vec<&'a mut toml::Table> {
        let members = table.get_mut(key).and_then(toml::Value::as_table_mut).into_iter().flatten();
        members.filter_map(|(_, member)| member.as_table_mut()).collect()
    }
    for tool in tables(&mut config, "tools") {
        tool.remove("enabled");
        tool.remove("pin");
        for secret in tables(tool, "secrets") {
            secret.retain(|key, _| !["hosts", "query", "path"].contains(&key));
        }
    }
    config
}
