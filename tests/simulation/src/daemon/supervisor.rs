//! Connects the supervisor's machine to the services, and carries a reload out.

use std::collections::BTreeMap;

use purser_daemon::rules::supervisor::{self, AttachRequest, Owner, ScopeKey, Terms};
use purser_daemon::rules::{Bindings, Change, StopReason};

use super::ToolId;
use crate::agenda::Place;
use crate::world::{Role, World};

impl World {
    /// The config's entry for `edited` has changed in this way.
    pub fn reload(&mut self, edited: Role, change: Change) {
        let is_edited = move |role| match (role, edited) {
            (Role::Tool(tool, _), Role::Tool(edited, _)) => tool == edited,
            _ => role == edited,
        };
        for agent in 0..self.config.agents.len() {
            let mut transients = self.config.tools_of(agent);
            transients.retain(|tool| self.config.is_transient(*tool));
            if transients.into_iter().chain([Role::Agent(agent)]).any(is_edited) {
                self.reload_agent(agent, change);
            }
        }
        self.attach_services(|role| if is_edited(role) { change } else { Change::Other });
    }

    pub fn attach_services(&mut self, change: impl Fn(Role) -> Change) {
        let attachments = self.config.attachments();
        let request = |&(agent, service): &(usize, Role)| {
            let agent = self.config.agents[agent].name.clone();
            let bindings = Bindings::new(String::new(), &BTreeMap::new(), &agent, &BTreeMap::new());
            let terms = Terms { bindings, network: None, placement: None };
            AttachRequest { agent, key: self.scope_key(service), terms, takes: Vec::new() }
        };
        let requests: Vec<_> = attachments.iter().map(request).collect();
        self.daemon.attachments.settle(|_| true, &requests, self.now);

        let services: BTreeMap<_, _> =
            attachments.into_iter().map(|(_, role)| (self.scope_key(role), role)).collect();
        for (key, role) in services {
            if let Some(&tool) = self.daemon.services.get(&key) {
                // One that nobody was attached to has missed any new bindings since.
                self.assign(tool, Change::Bindings);
                self.assign(tool, change(role));
            } else {
                let tool = self.start_tool(role);
                self.daemon.services.insert(key, tool);
            }
        }
        self.retire_services();
    }

    fn retire_services(&mut self) {
        for key in self.daemon.attachments.retire(self.now) {
            let tool = self.daemon.services[&key];
            let is_confirmed = self.stop_tool(tool, StopReason::Idle);
            self.when(Place::Supervisor, is_confirmed, move |w| {
                if w.daemon.tools[tool].life.is_stopped() && w.daemon.attachments.forget(&key) {
                    w.daemon.services.remove(&key);
                }
            });
        }
        let deadline = self.daemon.attachments.deadline();
        self.agenda.set_deadline(Place::Supervisor, deadline, Self::retire_services);
    }

    fn scope_key(&self, service: Role) -> ScopeKey {
        let Role::Tool(tool, agent) = service else { unreachable!("an agent is no service") };
        let owner = agent.map(|agent| Owner::Agent(self.config.agents[agent].name.clone()));
        let tool = supervisor::ToolId::Listed(format!("tool{tool}").parse().unwrap());
        ScopeKey { tool, owner: owner.unwrap_or(Owner::Everyone), project: None }
    }

    pub fn find_tool(&self, role: Role) -> Option<ToolId> {
        let transients =
            self.daemon.agents.iter().flat_map(|agent| agent.transients.iter().flatten());
        let mut tools = transients.chain(self.daemon.services.values()).copied();
        tools.find(|tool| self.daemon.tools[*tool].role == role)
    }
}
