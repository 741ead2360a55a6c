//! Which projects are open for which tools. It does no I/O.

use std::collections::{BTreeMap, BTreeSet};

use crate::base::config::{AgentName, Project};

pub(crate) type ClientId = u64;

/// A client on the control socket.
pub(crate) struct Client {
    pub(crate) agent: AgentName,
    /// If set, the client gets only this tool.
    pub(crate) only: Option<String>,
    pub(crate) project: Option<Project>,
}

impl Client {
    pub(crate) fn uses(&self, tool: &str) -> bool {
        self.only.as_ref().is_none_or(|only| only == tool)
    }
}

#[derive(Default)]
pub(super) struct Clients {
    open: BTreeMap<ClientId, Client>,
    /// The agents that have had a client on HTTP, which has no project and need not say when it leaves.
    on_http: BTreeSet<AgentName>,
}

impl Clients {
    pub(super) fn get(&self, id: ClientId) -> Option<&Client> {
        self.open.get(&id)
    }

    pub(super) fn insert(&mut self, id: ClientId, client: Client) {
        // The folder may have been replaced since the other clients opened it.
        for theirs in self.open.values_mut().flat_map(|other| &mut other.project) {
            if let Some(newer) = client.project.as_ref().filter(|it| it.path() == theirs.path()) {
                theirs.clone_from(newer);
            }
        }
        self.open.insert(id, client);
    }

    pub(super) fn remove(&mut self, id: ClientId) -> Option<Client> {
        self.open.remove(&id)
    }

    /// `true` if this is the agent's first HTTP client.
    pub(super) fn note_http_client(&mut self, agent: AgentName) -> bool {
        self.on_http.insert(agent)
    }

    /// The projects in which the agent needs this tool, each once. `None` is no project, which an
    /// agent's own program always has.
    pub(super) fn projects(
        &self,
        agent: &AgentName,
        has_program: bool,
        tool: &str,
    ) -> Vec<Option<Project>> {
        let users = self.open.values().filter(|it| it.agent == *agent && it.uses(tool));
        let without = (has_program || self.on_http.contains(agent)).then_some(None);
        let projects = users.map(|client| client.project.as_ref()).chain(without);
        let by_path: BTreeMap<_, _> = projects.map(|it| (it.map(Project::path), it)).collect();
        by_path.into_values().map(Option::<&Project>::cloned).collect()
    }
}
