//! One history's config, drawn from its seed.

use std::collections::BTreeSet;
use std::time::Duration;

use fastrand::Rng;
use purser_daemon::config::{AgentName, VaultKey};
use purser_daemon::rules::{Holder, SecretRequest};
use purser_wire::payload::Kind;
use purser_wire::payload::secret::{Declaration, Mode};

/// What has one container at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Agent(usize),
    /// A tool, and its agent unless all share it.
    Tool(usize, Option<usize>),
}

impl Role {
    pub fn kind(self) -> Kind {
        if let Self::Agent(_) = self { Kind::Agent } else { Kind::Tool }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lifetime {
    Transient,
    Instance,
    Global,
}

/// What agents and tools have in common.
#[derive(Debug)]
pub struct Entry {
    pub is_stock: bool,
    pub secrets: Vec<SecretRequest>,
    /// A stock program may refresh on a timer, besides in its calls.
    pub has_timer: bool,
    /// `agent_idle`, or `sleep_after`.
    pub idle: Option<Duration>,
}

#[derive(Debug)]
pub struct AgentConfig {
    pub name: AgentName,
    pub entry: Entry,
    pub is_outside: bool,
    pub tools: BTreeSet<usize>,
}

#[derive(Debug)]
pub struct Config {
    /// Each key, with how many values it has at first. The last one is for fixed secrets.
    pub keys: Vec<(VaultKey, u32)>,
    pub agents: Vec<AgentConfig>,
    pub tools: Vec<(Entry, Lifetime)>,
    pub service_idle: Duration,
    /// The provider is on another host.
    pub is_remote: bool,
    /// Without faults nothing is killed, nothing fails, and the issuer keeps to the documented limits.
    pub has_faults: bool,
}

impl Config {
    pub fn draw(rng: &mut Rng) -> Self {
        let key = |key| (format!("key{key}").parse().unwrap(), 1 + rng.u32(..3) / 2);
        let mut keys: Vec<_> = (0..4).map(key).collect();
        keys.truncate(rng.usize(2..=4));
        let tool = |rng: &mut Rng| {
            let lifetimes = [Lifetime::Transient, Lifetime::Instance, Lifetime::Global];
            (Entry::draw(rng, &keys, Kind::Tool), lifetimes[rng.usize(..3)])
        };
        let tools: Vec<_> = (0..rng.usize(1..=2)).map(|_| tool(rng)).collect();
        let agents = (0..rng.usize(1..=3)).map(|agent| AgentConfig {
            name: format!("agent{agent}").parse().unwrap(),
            entry: Entry::draw(rng, &keys, Kind::Agent),
            is_outside: rng.u8(..5) == 0,
            tools: (0..tools.len()).filter(|_| rng.u8(..4) > 0).collect(),
        });
        Self {
            agents: agents.collect(),
            tools,
            keys,
            service_idle: Duration::from_secs([0, 1, 20][rng.usize(..3)]),
            is_remote: rng.bool(),
            has_faults: rng.u8(..3) > 0,
        }
    }

    pub fn entry(&self, role: Role) -> &Entry {
        match role {
            Role::Agent(agent) => &self.agents[agent].entry,
            Role::Tool(tool, _) => &self.tools[tool].0,
        }
    }

    /// Binds each of its rotating secrets to the next key.
    pub fn rebind(&mut self, role: Role) {
        let entry = match role {
            Role::Agent(agent) => &mut self.agents[agent].entry,
            Role::Tool(tool, _) => &mut self.tools[tool].0,
        };
        let keys = &self.keys[..self.keys.len() - 1];
        for secret in &mut entry.secrets {
            if let Some(place) = keys.iter().position(|(key, _)| *key == secret.key) {
                secret.key = keys[(place + 1) % keys.len()].0.clone();
            }
        }
    }

    pub fn holder(&self, role: Role) -> Holder {
        match role {
            Role::Agent(agent) => Holder::Agent(self.agents[agent].name.clone()),
            Role::Tool(..) => Holder::Tool(format!("{role:?}")),
        }
    }

    pub fn is_transient(&self, role: Role) -> bool {
        matches!(role, Role::Tool(tool, _) if self.tools[tool].1 == Lifetime::Transient)
    }

    pub fn tool(&self, tool: usize, agent: usize) -> Role {
        Role::Tool(tool, (self.tools[tool].1 != Lifetime::Global).then_some(agent))
    }

    pub fn tools_of(&self, agent: usize) -> Vec<Role> {
        self.agents[agent].tools.iter().map(|tool| self.tool(*tool, agent)).collect()
    }

    /// Each agent, with each service that it lists.
    pub fn attachments(&self) -> Vec<(usize, Role)> {
        let of_agent = |agent| self.tools_of(agent).into_iter().map(move |tool| (agent, tool));
        let all = (0..self.agents.len()).flat_map(of_agent);
        all.filter(|(_, tool)| !self.is_transient(*tool)).collect()
    }
}

impl Entry {
    fn draw(rng: &mut Rng, keys: &[(VaultKey, u32)], kind: Kind) -> Self {
        let ((fixed, _), rotating) = keys.split_last().unwrap();
        let mut keys: Vec<_> = rotating.iter().map(|(key, _)| (key, Mode::Rotating)).collect();
        rng.shuffle(&mut keys);
        keys.truncate([0, 1, 1, 1, 2, 2][rng.usize(..6)]);
        keys.extend((rng.u8(..4) == 0).then_some((fixed, Mode::Fixed)));
        let secret = |((key, mode), name): ((&VaultKey, _), &str)| SecretRequest {
            name: name.to_owned(),
            key: key.clone(),
            mode,
        };
        let is_stock = rng.u8(..3) > 0;
        let idle = [None, Some(1), Some(10)][rng.usize(..3)].map(Duration::from_secs);
        Self {
            is_stock,
            secrets: keys.into_iter().zip(["A", "B", "C"]).map(secret).collect(),
            has_timer: is_stock && rng.bool(),
            idle: idle.filter(|_| is_stock || kind == Kind::Agent),
        }
    }

    pub fn declaration(&self) -> Declaration {
        self.secrets.iter().map(|secret| (secret.name.clone(), secret.mode)).collect()
    }
}
