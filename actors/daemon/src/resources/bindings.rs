//! Which secrets a container may take, and from which vault keys. It may take none by default.

use std::collections::BTreeMap;

use purser_wire::payload::adapter::SecretSpec;
use purser_wire::payload::secret::{Declaration, Mode};

use crate::base::config::{AgentName, Brokered, VaultKey};
use crate::resources::vault::SecretRequest;

/// One entry's `secrets` table, with one agent's bindings.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Bindings {
    /// The config table whose `secrets` these are, such as `tools.github`.
    table: String,
    /// The agent whose `bind` table gave the keys.
    agent: AgentName,
    secrets: BTreeMap<String, (Mode, Option<VaultKey>)>,
    brokered: BTreeMap<String, Brokered>,
}

/// Why the config does not provide a secret that a program declares.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum BindingError {
    #[error(
        "the program asks for a {mode} secret {name:?}, which [{table}] does not allow; to allow it, add `secrets.{name:?} = {{ mode = \"{mode}\" }}` there"
    )]
    NotListed { name: String, mode: Mode, table: String },
    #[error(
        "secret {name} is not bound; add `bind.{name} = \"KEY\"` to [agents.{agent}], store the value with `purser vault set KEY`, and run `purser reload`"
    )]
    Unbound { name: String, agent: AgentName },
}

impl Bindings {
    /// A secret that is missing from `bind` is kept, with no key.
    pub fn new(
        table: String,
        secrets: &BTreeMap<String, SecretSpec>,
        agent: &AgentName,
        bind: &BTreeMap<String, VaultKey>,
    ) -> Self {
        let secrets =
            secrets.iter().map(|(name, spec)| (name.clone(), (spec.mode, bind.get(name).cloned())));
        Self { table, agent: agent.clone(), secrets: secrets.collect(), brokered: BTreeMap::new() }
    }

    /// Agents that share a container must also agree on where its secrets may be sent.
    pub(crate) fn brokering(self, brokered: BTreeMap<String, Brokered>) -> Self {
        Self { brokered, ..self }
    }

    pub(crate) fn key(&self, name: &str) -> Option<&VaultKey> {
        self.secrets.get(name)?.1.as_ref()
    }

    /// The vault key for each secret that a program declared, in declared order.
    pub(crate) fn resolve(
        &self,
        declaration: &Declaration,
    ) -> Result<Vec<SecretRequest>, BindingError> {
        let want = |(name, &mode): (&String, &Mode)| {
            let name = name.clone();
            match self.secrets.get(&name).filter(|(listed, _)| *listed == mode) {
                Some((_, Some(key))) => Ok(SecretRequest { name, key: key.clone(), mode }),
                Some((_, None)) => Err(BindingError::Unbound { name, agent: self.agent.clone() }),
                None => Err(BindingError::NotListed { name, mode, table: self.table.clone() }),
            }
        };
        declaration.iter().map(want).collect()
    }

    pub(crate) fn agent(&self) -> &AgentName {
        &self.agent
    }

    /// Each secret that is bound, with its key.
    pub(crate) fn keys(&self) -> Vec<(String, VaultKey)> {
        let bound = self.secrets.iter().filter_map(|(name, it)| Some((name, it.1.as_ref()?)));
        bound.map(|(name, key)| (name.clone(), key.clone())).collect()
    }

    pub(crate) fn agrees_on(&self, other: &Self, name: &str) -> bool {
        self.secrets.get(name) == other.secrets.get(name)
            && self.brokered.get(name) == other.brokered.get(name)
    }

    /// Drops every secret that `other` does not list and bind in the same way.
    pub(crate) fn narrow_to(&mut self, other: &Self) {
        let own = self.clone();
        self.secrets.retain(|name, _| own.agrees_on(other, name));
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    /// `TOKEN` is listed as fixed, and bound to `key` if there is one.
    pub(crate) fn bindings(key: Option<&str>) -> Bindings {
        let secrets = BTreeMap::from([("TOKEN".into(), SecretSpec::default())]);
        let bind = ["TOKEN", "OTHER"]
            .into_iter()
            .filter_map(|name| Some((name.into(), key?.parse().unwrap())));
        Bindings::new("tools.t".into(), &secrets, &"a".parse().unwrap(), &bind.collect())
    }

    fn resolve(
        key: Option<&str>,
        name: &str,
        mode: Mode,
    ) -> Result<Vec<SecretRequest>, BindingError> {
        bindings(key).resolve(&Declaration::from([(name.to_owned(), mode)]))
    }

    #[test]
    fn a_program_gets_only_the_names_and_modes_that_its_own_table_lists() {
        assert_eq!(&*resolve(Some("k"), "TOKEN", Mode::Fixed).unwrap()[0].key, "k");
        assert!(matches!(
            resolve(Some("k"), "TOKEN", Mode::Rotating),
            Err(BindingError::NotListed { .. })
        ));
        assert!(matches!(
            resolve(Some("k"), "OTHER", Mode::Fixed),
            Err(BindingError::NotListed { .. })
        ));
    }

    #[test]
    fn nothing_is_bound_by_default() {
        assert!(matches!(resolve(None, "TOKEN", Mode::Fixed), Err(BindingError::Unbound { .. })));
    }
}
