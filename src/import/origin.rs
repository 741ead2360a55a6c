//! Finds the tool that was imported from an entry. The name alone is not enough: another client or
//! project may have a different server of that name.

use std::collections::BTreeMap;

use purser_daemon::config::{AgentConfig, VaultKey};
use purser_wire::payload::secret::Secret;
use serde_json::Value;

use super::merge::{document_of, meaning, without_choices};
use super::{Host, Listed, Skip, Tool, read, skip};

/// The keys that say which server a tool is. The user may change the others after an import.
const IDENTITY: &str = "package with python image url command args env headers secrets";

/// The config and the vault, as imports have left them.
pub(crate) struct Imported {
    config: toml::Table,
    vault: BTreeMap<VaultKey, Option<Secret>>,
}

impl Imported {
    pub(crate) fn new(config: toml::Table, vault: BTreeMap<VaultKey, Option<Secret>>) -> Self {
        Self { config: without_choices(config), vault }
    }

    /// The name of `agent`'s tool that runs the same server as this entry of `file`.
    pub(crate) fn tool_of(
        &self,
        file: &Value,
        server: &Listed,
        host: &Host,
        agent: &AgentConfig,
    ) -> Result<String, Skip> {
        read(file, server, &server.tool, host)?;
        let mut names: Vec<&str> = agent.tools.iter().map(|name| &**name).collect();
        let may_have_been = server.may_have_been(host.project());
        names.retain(|name| may_have_been(name));
        names.sort_by_key(|name| *name != server.tool);
        let mut closest = None;
        for name in names {
            let Some(difference) = self.difference(&read(file, server, name, host)?, agent) else {
                return Ok(name.to_owned());
            };
            closest.get_or_insert(format!(
                "the tool {name} differs from it in {difference}; make the two agree, or rename \
                 the server and import it"
            ));
        }
        skip(closest.unwrap_or("it has not been imported; run `purser import`".into()))
    }

    /// How the config's tool of this name differs from `tool`.
    fn difference(&self, tool: &Tool, agent: &AgentConfig) -> Option<String> {
        let alone =
            meaning(&document_of(&tool.name, tool.table.clone().into())).unwrap_or_default();
        let [wanted, found] = [&alone, &self.config]
            .map(|config| config.get("tools").and_then(|tools| tools.get(&tool.name)));
        let values = |key: &str| [wanted, found].map(|table| table.and_then(|it| it.get(key)));
        let differs = |key: &&str| match (*key, values(key)) {
            ("workdir", [None, _]) => false,
            (_, [wanted, found]) => wanted != found,
        };
        if let Some(key) = IDENTITY.split(' ').chain(["workdir"]).find(differs) {
            return Some(format!("`{key}`"));
        }
        // An image's arguments are paths in its container, so only its volumes say what it works on.
        let is_image = values("image")[0].is_some_and(|image| image.as_str() != Some("host"));
        let [wanted, found] = values("volumes").map(|list| {
            let volumes = list.and_then(toml::Value::as_array).into_iter().flatten();
            Vec::from_iter(volumes.filter_map(|it| Some(it.as_str()?.trim_end_matches(":ro"))))
        });
        if is_image && !wanted.iter().all(|volume| found.contains(volume)) {
            return Some("`volumes`".into());
        }
        let other = tool.secrets.iter().find(|secret| {
            let held = agent.bind.get(&secret.name).and_then(|key| self.vault.get(key)?.as_ref());
            secret.value.as_ref().is_ok_and(|value| held != Some(value))
        });
        other.map(|secret| format!("the value of {}", secret.place))
    }
}
