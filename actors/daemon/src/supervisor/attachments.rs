//! Which agents are attached to which services, and when a service with none retires.

#![allow(missing_docs, reason = "public for the simulation alone")]

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use purser_wire::payload::sandbox::Network;

use crate::bindings::Bindings;
use crate::config::{AgentName, Placement, ToolName};
use crate::template::TemplateId;

/// There is one container for each of these.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ScopeKey {
    pub tool: ToolId,
    pub owner: Owner,
}

/// A config's tool goes by its name, so that changing it replaces its container at once rather
/// than leaving the old one to share its volumes until it retires.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ToolId {
    Listed(ToolName),
    Declared(TemplateId),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Owner {
    Agent(AgentName),
    Template(String),
    Everyone,
}

/// What one agent brings to a service.
#[derive(Clone, Debug, PartialEq)]
pub struct Terms {
    pub bindings: Bindings,
    /// The agent's own, if the service takes after it.
    pub network: Option<Network>,
    /// The same.
    pub placement: Option<Placement>,
}

/// One agent's wish to be attached to one service.
#[derive(Clone, Debug)]
pub struct Wish {
    pub agent: AgentName,
    pub key: ScopeKey,
    pub terms: Terms,
    /// The secrets that the service is known to take.
    pub takes: Vec<String>,
}

/// A shared service never mixes credentials or networks.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "agents {attached} and {refused} would share it but differ in {difference}; make them agree, or give the tool `scope = \"instance\"`"
)]
pub struct Conflict {
    attached: AgentName,
    refused: AgentName,
    difference: String,
}

#[derive(Clone, Default)]
struct Service {
    attached: BTreeMap<AgentName, Terms>,
    detached_at: Option<Instant>,
    /// It stays until its container is gone, so that there are never two.
    is_retiring: bool,
}

#[derive(Clone, Default)]
pub struct Attachments {
    pub idle: Duration,
    services: BTreeMap<ScopeKey, Service>,
}

impl Attachments {
    /// Makes `wishes` the attachments of the agents that `is_settled` picks, as one step. Agents
    /// whose terms are unchanged keep their places. Returns each wish's fate, in order.
    pub fn settle(
        &mut self,
        is_settled: impl Fn(&AgentName) -> bool,
        wishes: &[Wish],
        now: Instant,
    ) -> Vec<Result<(), Conflict>> {
        let wished: BTreeMap<_, _> =
            wishes.iter().map(|wish| ((&wish.key, &wish.agent), &wish.terms)).collect();
        for (key, service) in &mut self.services {
            service.attached.retain(|agent, terms| {
                !is_settled(agent) || wished.get(&(key, agent)) == Some(&&*terms)
            });
        }
        let fates = wishes.iter().map(|wish| self.attach(wish)).collect();
        for service in self.services.values_mut() {
            service.is_retiring &= service.attached.is_empty();
            let is_idle = service.attached.is_empty() && !service.is_retiring;
            service.detached_at = is_idle.then(|| service.detached_at.unwrap_or(now));
        }
        fates
    }

    fn attach(&mut self, Wish { agent, key, terms, takes }: &Wish) -> Result<(), Conflict> {
        let service = self.services.entry(key.clone()).or_default();
        if let Some((attached, theirs)) = service.attached.first_key_value()
            && !service.attached.contains_key(agent)
        {
            let binding =
                takes.iter().find(|name| !terms.bindings.agrees_on(&theirs.bindings, name));
            let network = (terms.network != theirs.network).then(|| "their `network`".to_owned());
            let place =
                (terms.placement != theirs.placement).then(|| "their `provider`".to_owned());
            if let Some(difference) =
                binding.map(|name| format!("their binding of secret {name}")).or(network).or(place)
            {
                return Err(Conflict {
                    attached: attached.clone(),
                    refused: agent.clone(),
                    difference,
                });
            }
        }
        service.attached.insert(agent.clone(), terms.clone());
        Ok(())
    }

    pub fn attached(&self, key: &ScopeKey) -> Vec<AgentName> {
        self.services
            .get(key)
            .map(|service| service.attached.keys().cloned().collect())
            .unwrap_or_default()
    }

    /// The bindings that all attached agents have in common. `None` if none is attached.
    pub fn bindings(&self, key: &ScopeKey) -> Option<Bindings> {
        let mut all = self.services.get(key)?.attached.values().map(|terms| &terms.bindings);
        let mut common = all.next()?.clone();
        all.for_each(|bindings| common.narrow_to(bindings));
        Some(common)
    }

    /// The services whose idle time has just run out. Stop each, then call [`Self::forget`].
    pub fn retire(&mut self, now: Instant) -> Vec<ScopeKey> {
        let due = self.services.iter_mut().filter_map(|(key, service)| {
            service.detached_at.take_if(|at| now - *at >= self.idle)?;
            service.is_retiring = true;
            Some(key.clone())
        });
        due.collect()
    }

    /// Ends a detached service's idle time now. `true` if it is then due as by [`Self::retire`].
    pub fn retire_early(&mut self, key: &ScopeKey) -> bool {
        let Some(service) = self.services.get_mut(key) else { return false };
        let is_due = service.detached_at.take().is_some();
        service.is_retiring |= is_due;
        is_due
    }

    /// The service's container is gone. `false` if an agent has attached since it was to retire.
    pub fn forget(&mut self, key: &ScopeKey) -> bool {
        self.services.get(key).is_some_and(|service| service.is_retiring)
            && self.services.remove(key).is_some()
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.services
            .values()
            .filter_map(|service| service.detached_at?.checked_add(self.idle))
            .min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bindings::tests::bindings;

    const IDLE: Duration = Duration::from_secs(300);
    const TICK: Duration = Duration::from_millis(1);

    fn key() -> ScopeKey {
        ScopeKey { tool: ToolId::Listed("t".parse().unwrap()), owner: Owner::Everyone }
    }

    fn wish(agent: &str, vault_key: &str) -> Wish {
        let terms = Terms {
            placement: None,
            bindings: bindings(Some(vault_key)),
            network: Some(Network::Public),
        };
        Wish { agent: agent.parse().unwrap(), key: key(), terms, takes: vec!["TOKEN".into()] }
    }

    fn with(wishes: &[Wish]) -> (Attachments, Instant) {
        let (mut attachments, now) =
            (Attachments { idle: IDLE, ..Attachments::default() }, Instant::now());
        assert!(attachments.settle(|_| true, wishes, now).iter().all(Result::is_ok));
        (attachments, now)
    }

    #[test]
    fn a_service_outlives_its_last_agent_by_the_idle_time() {
        let (mut attachments, now) = with(&[wish("a", "k"), wish("b", "k")]);
        attachments.settle(|agent| &**agent == "a", &[], now);
        assert_eq!(attachments.deadline(), None);
        attachments.settle(|_| true, &[], now);
        attachments.settle(|_| true, &[], now + IDLE / 2);
        assert_eq!(attachments.retire(now + IDLE - TICK), []);
        assert_eq!(attachments.retire(now + IDLE), [key()]);
    }

    #[test]
    fn attaching_again_cancels_the_retirement() {
        let (mut attachments, now) = with(&[wish("a", "k")]);
        attachments.settle(|_| true, &[], now);
        attachments.settle(|_| true, &[wish("b", "other")], now + IDLE - TICK);
        assert_eq!((attachments.deadline(), attachments.retire(now + IDLE * 2)), (None, vec![]));
    }

    #[test]
    fn a_service_that_is_attached_while_it_retires_is_not_forgotten() {
        let (mut attachments, now) = with(&[wish("a", "k")]);
        attachments.settle(|_| true, &[], now);
        assert_eq!(attachments.retire(now + IDLE), [key()]);
        assert!(attachments.clone().forget(&key()));
        attachments.settle(|_| true, &[wish("a", "k")], now + IDLE);
        assert!(!attachments.forget(&key()));
    }

    #[test]
    fn an_agent_with_other_bindings_is_refused_and_the_attached_one_stays() {
        let (mut attachments, now) = with(&[wish("b", "k")]);
        let fates = attachments.settle(|_| true, &[wish("a", "other"), wish("b", "k")], now);
        assert_eq!(
            fates[0].as_ref().unwrap_err().to_string(),
            "agents b and a would share it but differ in their binding of secret TOKEN; \
             make them agree, or give the tool `scope = \"instance\"`"
        );
        assert_eq!(attachments.attached(&key()), ["b".parse().unwrap()]);
    }

    #[test]
    fn an_agent_with_another_network_is_refused() {
        let (mut attachments, now) = with(&[wish("a", "k")]);
        let mut offline = wish("b", "k");
        offline.terms.network = Some(Network::None);
        assert!(attachments.settle(|agent| &**agent == "b", &[offline], now)[0].is_err());
    }

    #[test]
    fn agents_that_change_their_binding_in_one_step_do_not_conflict() {
        let (mut attachments, now) = with(&[wish("a", "k"), wish("b", "k")]);
        assert_eq!(
            attachments.settle(|_| true, &[wish("a", "new"), wish("b", "new")], now),
            [Ok(()), Ok(())]
        );
        assert_eq!(attachments.bindings(&key()), Some(bindings(Some("new"))));
    }

    #[test]
    fn a_secret_that_was_not_compared_is_granted_only_if_all_agree() {
        let wishes =
            [wish("a", "k"), wish("b", "other")].map(|wish| Wish { takes: Vec::new(), ..wish });
        let common = with(&wishes).0.bindings(&key()).unwrap();
        assert!(common.resolve(&[("TOKEN".to_owned(), Default::default())].into()).is_err());
    }
}
