//! The services that each agent's program declared at its last start, and which of them the store lacks.

use std::collections::{BTreeMap, BTreeSet};

use crate::base::config::AgentName;
use crate::base::template::Template;

pub(super) struct Declarations {
    by_agent: BTreeMap<AgentName, Vec<Template>>,
    /// An agent stays here until a write of its present declaration has succeeded.
    unsaved: BTreeSet<AgentName>,
}

impl Declarations {
    pub(super) fn new(stored: BTreeMap<AgentName, Vec<Template>>) -> Self {
        Self { by_agent: stored, unsaved: BTreeSet::new() }
    }

    pub(super) fn of(&self, agent: &AgentName) -> &[Template] {
        self.by_agent.get(agent).map_or(&[], Vec::as_slice)
    }

    pub(super) fn set(&mut self, agent: AgentName, services: Vec<Template>) {
        if self.of(&agent) != services {
            self.unsaved.insert(agent.clone());
            self.by_agent.insert(agent, services);
        }
    }

    /// Forgets the declarations of the agents that `keep` refuses.
    pub(super) fn retain(&mut self, keep: impl Fn(&AgentName) -> bool) {
        let removed = self.by_agent.extract_if(.., |agent, _| !keep(agent));
        self.unsaved.extend(removed.map(|(agent, _)| agent));
    }

    pub(super) fn is_saved(&self, agent: &AgentName) -> bool {
        !self.unsaved.contains(agent)
    }

    /// What to write. Report the outcome with [`Self::handle_written`].
    pub(super) fn unsaved(&self) -> Vec<(AgentName, Vec<Template>)> {
        self.unsaved.iter().map(|agent| (agent.clone(), self.of(agent).to_vec())).collect()
    }

    /// Writes must be reported in the order in which they were made.
    pub(super) fn handle_written(&mut self, rows: Vec<(AgentName, Vec<Template>)>, is_ok: bool) {
        for (agent, services) in rows {
            if is_ok && self.of(&agent) == services {
                self.unsaved.remove(&agent);
            } else {
                self.unsaved.insert(agent);
            }
        }
    }
}
