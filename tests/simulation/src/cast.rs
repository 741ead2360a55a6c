//! One history's config, drawn from its seed.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use purser_daemon::config::{AgentName, Placement, VaultKey};
use purser_daemon::rules::{
    AttachRequest, Bindings, Holder, Owner, ScopeKey, SecretRequest, Terms, ToolId,
};
use purser_wire::payload::Kind;
use purser_wire::payload::secret::Mode;

/// What there should be one container of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Role {
    Agent(usize),
    /// A tool, and the agent whose instance of it this is.
    Service(usize, Option<usize>),
}

impl Role {
    pub(crate) fn kind(self) -> Kind {
        if let Self::Agent(_) = self { Kind::Agent } else { Kind::Tool }
    }

    pub(crate) fn holder(self) -> Holder {
        match self {
            Self::Agent(agent) => Holder::Agent(agent_name(agent)),
            Self::Service(..) => Holder::Tool(format!("{self:?}")),
        }
    }
}

#[derive(Debug)]
pub(crate) struct Entry {
    pub(crate) is_stock: bool,
    /// The rotating secrets come first, each named by its place.
    pub(crate) wants: Vec<SecretRequest>,
    /// For a tool.
    is_global: bool,
    /// For an agent.
    pub(crate) tools: Vec<usize>,
}

impl Entry {
    fn draw(rng: &mut Rng, keys: &[(VaultKey, u32)], tools: usize) -> Self {
        let mut keys: Vec<_> = keys.iter().map(|(key, _)| (key.clone(), Mode::Rotating)).collect();
        rng.shuffle(&mut keys);
        keys.truncate([0, 1, 1, 1, 2, 2][rng.usize(..6)]);
        keys.extend((rng.u8(..4) == 0).then(|| (fixed_key(), Mode::Fixed)));
        let want =
            |(place, (key, mode))| SecretRequest { name: usize::to_string(&place), key, mode };
        Self {
            is_stock: rng.u8(..3) > 0,
            wants: keys.into_iter().enumerate().map(want).collect(),
            is_global: rng.bool(),
            tools: (0..tools).filter(|_| rng.u8(..3) > 0).collect(),
        }
    }

    pub(crate) fn rotating(&self) -> usize {
        self.wants.iter().filter(|want| want.mode == Mode::Rotating).count()
    }
}

#[derive(Debug)]
pub(crate) struct Cast {
    /// The rotating keys, and how many values each starts with.
    pub(crate) keys: Vec<(VaultKey, u32)>,
    pub(crate) agents: Vec<Entry>,
    pub(crate) tools: Vec<Entry>,
    /// The provider is another process on another host.
    pub(crate) is_remote: bool,
    pub(crate) service_idle: Duration,
}

impl Cast {
    pub(crate) fn draw(rng: &mut Rng) -> Self {
        let key = |key| (name(format!("key{key}")), [1, 1, 2][rng.usize(..3)]);
        let keys: Vec<_> = (0..3).map(key).collect();
        let keys = keys[..rng.usize(1..=3)].to_vec();
        let (agents, tools) = (rng.usize(1..=3), rng.usize(1..=2));
        Self {
            agents: (0..agents).map(|_| Entry::draw(rng, &keys, tools)).collect(),
            tools: (0..tools).map(|_| Entry::draw(rng, &keys, 0)).collect(),
            keys,
            is_remote: rng.bool(),
            service_idle: Duration::from_secs([0, 1, 20][rng.usize(..3)]),
        }
    }

    pub(crate) fn entry(&self, role: Role) -> &Entry {
        match role {
            Role::Agent(agent) => &self.agents[agent],
            Role::Service(tool, _) => &self.tools[tool],
        }
    }

    pub(crate) fn service(&self, agent: usize, tool: usize) -> Role {
        Role::Service(tool, (!self.tools[tool].is_global).then_some(agent))
    }

    /// Each agent with each service that it lists.
    pub(crate) fn attachments(&self) -> impl Iterator<Item = (usize, Role)> {
        self.agents.iter().enumerate().flat_map(move |(agent, entry)| {
            entry.tools.iter().map(move |tool| (agent, self.service(agent, *tool)))
        })
    }
}

pub(crate) fn wish(agent: usize, service: Role) -> AttachRequest {
    let Role::Service(tool, owner) = service else { unreachable!("agents attach to services") };
    let owner = owner.map_or(Owner::Everyone, |agent| Owner::Agent(agent_name(agent)));
    let agent = agent_name(agent);
    let bindings = Bindings::new(String::new(), &BTreeMap::new(), &agent, &BTreeMap::new());
    AttachRequest {
        agent,
        key: ScopeKey { tool: ToolId::Listed(name(format!("tool{tool}"))), owner },
        terms: Terms { bindings, network: None, placement: Some(Placement::Embedded) },
        takes: Vec::new(),
    }
}

pub(crate) fn agent_name(agent: usize) -> AgentName {
    name(format!("agent{agent}"))
}

pub(crate) fn fixed_key() -> VaultKey {
    name("fixed".to_owned())
}

fn name<Name: TryFrom<String, Error: std::fmt::Debug>>(text: String) -> Name {
    text.try_into().expect("the cast's names are valid")
}
