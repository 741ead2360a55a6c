//! Which agents are attached to which services, and when a service with none retires.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use purser_wire::payload::sandbox::Network;

use crate::base::config::{AgentName, Placement, ToolName};
use crate::base::template::TemplateId;
use crate::resources::bindings::Bindings;

/// Identifies one instance of a service. Each has one container.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ScopeKey {
    pub tool: ToolId,
    pub owner: Owner,
    /// The folder that a tool with `project` runs for.
    pub project: Option<PathBuf>,
}

/// A config's tool is identified by its name. So a change to the tool replaces its container at once,
/// instead of leaving the old one to share its volumes until it retires.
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

/// What one agent needs of a service. Agents that share the service must agree on it.
#[derive(Clone, Debug, PartialEq)]
pub struct Terms {
    pub bindings: Bindings,
    /// The agent's `network`. Set only for a service that its program declared.
    pub network: Option<Network>,
    /// The agent's placement. Set only for a service that its program declared.
    pub placement: Option<Placement>,
}

/// One agent's request to be attached to one service.
#[derive(Clone, Debug)]
pub struct AttachRequest {
    pub agent: AgentName,
    pub key: ScopeKey,
    pub terms: Terms,
    /// The secrets that the service is known to take.
    pub takes: Vec<String>,
}

/// Two agents would share a service but need different secrets, networks or providers.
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
    /// The service is being stopped. It stays listed until its container is gone, so that a second
    /// one is never started beside it.
    is_retiring: bool,
}

#[derive(Clone, Default)]
pub struct Attachments {
    pub idle: Duration,
    services: BTreeMap<ScopeKey, Service>,
    /// The services that each agent's program last stopped declaring.
    dropped: BTreeMap<AgentName, Vec<ScopeKey>>,
}

impl Attachments {
    /// Replaces, in one step, the attachments of the agents that `is_settled` picks with `requests`.
    /// Agents whose terms are unchanged stay attached. Returns each request's result, in order.
    pub fn settle(
        &mut self,
        is_settled: impl Fn(&AgentName) -> bool,
        requests: &[AttachRequest],
        now: Instant,
    ) -> Vec<Result<(), Conflict>> {
        let requested: BTreeMap<_, _> = requests
            .iter()
            .map(|request| ((&request.key, &request.agent), &request.terms))
            .collect();
        for (key, service) in &mut self.services {
            service.attached.retain(|agent, terms| {
                !is_settled(agent) || requested.get(&(key, agent)) == Some(&&*terms)
            });
        }
        let results = requests.iter().map(|request| self.attach(request)).collect();
        for service in self.services.values_mut() {
            service.is_retiring &= service.attached.is_empty();
            let is_idle = service.attached.is_empty() && !service.is_retiring;
            service.detached_at = is_idle.then(|| service.detached_at.unwrap_or(now));
        }
        results
    }

    /// Settles one agent's attachments at its start: all of them, or none if one conflicts. The error
    /// has that request's index. Returns the services that must retire at once.
    ///
    /// Only the services that the program dropped most recently get their idle time. Otherwise a
    /// program that declared new services at every start could run any number of containers.
    pub(super) fn declare(
        &mut self,
        agent: &AgentName,
        requests: &[AttachRequest],
        now: Instant,
    ) -> Result<Vec<ScopeKey>, (usize, Conflict)> {
        let mut settled = self.clone();
        let results = settled.settle(|settling| settling == agent, requests, now);
        for (index, result) in results.into_iter().enumerate() {
            result.map_err(|conflict| (index, conflict))?;
        }
        let before = std::mem::replace(self, settled).services.into_iter();
        let was_attached = before.filter(|(_, service)| service.attached.contains_key(agent));
        let is_dropped = |key: &ScopeKey| requests.iter().all(|request| request.key != *key);
        let dropped: Vec<_> = was_attached.map(|(key, _)| key).filter(is_dropped).collect();
        if dropped.is_empty() {
            return Ok(Vec::new());
        }
        let mut earlier = self.dropped.insert(agent.clone(), dropped.clone()).unwrap_or_default();
        earlier.retain(|key| !dropped.contains(key) && self.retire_early(key));
        Ok(earlier)
    }

    fn attach(
        &mut self,
        AttachRequest { agent, key, terms, takes }: &AttachRequest,
    ) -> Result<(), Conflict> {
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

    /// Retires the detached services of the config's tools that are not in `tools`, and returns them.
    /// Handle them like the result of [`Self::retire`].
    pub(super) fn retire_all_but(&mut self, tools: &[ToolName]) -> Vec<ScopeKey> {
        let mut keys: Vec<_> = self.services.keys().cloned().collect();
        keys.retain(|key| {
            matches!(&key.tool, ToolId::Listed(it) if !tools.contains(it)) && self.retire_early(key)
        });
        keys
    }

    /// Ends a detached service's idle time now. If this returns `true`, handle the service like a
    /// result of [`Self::retire`].
    pub(super) fn retire_early(&mut self, key: &ScopeKey) -> bool {
        let Some(service) = self.services.get_mut(key) else { return false };
        let is_due = service.detached_at.take().is_some();
        service.is_retiring |= is_due;
        is_due
    }

    /// Call it once the service's container is gone. `false` if an agent has attached since the service
    /// began to retire.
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
    use crate::resources::bindings::tests::bindings;

    const IDLE: Duration = Duration::from_secs(300);
    const TICK: Duration = Duration::from_millis(1);

    fn key() -> ScopeKey {
        ScopeKey {
            tool: ToolId::Listed("t".parse().unwrap()),
            owner: Owner::Everyone,
            project: None,
        }
    }

    fn request(agent: &str, vault_key: &str) -> AttachRequest {
        let terms = Terms {
            placement: None,
            bindings: bindings(Some(vault_key)),
            network: Some(Network::Public),
        };
        AttachRequest {
            agent: agent.parse().unwrap(),
            key: key(),
            terms,
            takes: vec!["TOKEN".into()],
        }
    }

    fn of_tool(tool: &str, agent: &str) -> AttachRequest {
        let key = ScopeKey { tool: ToolId::Listed(tool.parse().unwrap()), ..key() };
        AttachRequest { key, ..request(agent, "k") }
    }

    fn with(requests: &[AttachRequest]) -> (Attachments, Instant) {
        let (mut attachments, now) =
            (Attachments { idle: IDLE, ..Attachments::default() }, Instant::now());
        assert!(attachments.settle(|_| true, requests, now).iter().all(Result::is_ok));
        (attachments, now)
    }

    #[test]
    fn a_service_outlives_its_last_agent_by_the_idle_time() {
        let (mut attachments, now) = with(&[request("a", "k"), request("b", "k")]);
        attachments.settle(|agent| &**agent == "a", &[], now);
        assert_eq!(attachments.deadline(), None);
        attachments.settle(|_| true, &[], now);
        attachments.settle(|_| true, &[], now + IDLE / 2);
        assert_eq!(attachments.retire(now + IDLE - TICK), []);
        assert_eq!(attachments.retire(now + IDLE), [key()]);
    }

    #[test]
    fn attaching_again_cancels_the_retirement() {
        let (mut attachments, now) = with(&[request("a", "k")]);
        attachments.settle(|_| true, &[], now);
        attachments.settle(|_| true, &[request("b", "other")], now + IDLE - TICK);
        assert_eq!((attachments.deadline(), attachments.retire(now + IDLE * 2)), (None, vec![]));
    }

    #[test]
    fn a_service_that_is_attached_while_it_retires_is_not_forgotten() {
        let (mut attachments, now) = with(&[request("a", "k")]);
        attachments.settle(|_| true, &[], now);
        assert_eq!(attachments.retire(now + IDLE), [key()]);
        assert!(attachments.clone().forget(&key()));
        attachments.settle(|_| true, &[request("a", "k")], now + IDLE);
        assert!(!attachments.forget(&key()));
    }

    #[test]
    fn an_agent_with_other_bindings_is_refused_and_the_attached_one_stays() {
        let (mut attachments, now) = with(&[request("b", "k")]);
        let results =
            attachments.settle(|_| true, &[request("a", "other"), request("b", "k")], now);
        assert_eq!(
            results[0].as_ref().unwrap_err().to_string(),
            "agents b and a would share it but differ in their binding of secret TOKEN; \
             make them agree, or give the tool `scope = \"instance\"`"
        );
        assert_eq!(attachments.attached(&key()), ["b".parse().unwrap()]);
    }

    #[test]
    fn a_declaration_with_one_conflict_changes_nothing() {
        let (mut attachments, now) = with(&[request("a", "k")]);
        let requests = [of_tool("other", "b"), request("b", "other")];
        let refused = attachments.declare(&"b".parse().unwrap(), &requests, now);
        assert!(matches!(refused, Err((1, _))));
        assert_eq!(attachments.attached(&requests[0].key), []);
    }

    #[test]
    fn only_the_services_that_a_program_dropped_last_get_their_idle_time() {
        let (mut attachments, now) = with(&[]);
        let retired = ["one", "two", "two", "three"].map(|tool| {
            attachments.declare(&"a".parse().unwrap(), &[of_tool(tool, "a")], now).unwrap()
        });
        assert_eq!(retired, [vec![], vec![], vec![], vec![of_tool("one", "a").key]]);
    }

    #[test]
    fn an_agent_with_another_network_is_refused() {
        let (mut attachments, now) = with(&[request("a", "k")]);
        let mut offline = request("b", "k");
        offline.terms.network = Some(Network::None);
        assert!(attachments.settle(|agent| &**agent == "b", &[offline], now)[0].is_err());
    }

    #[test]
    fn agents_that_change_their_binding_in_one_step_do_not_conflict() {
        let (mut attachments, now) = with(&[request("a", "k"), request("b", "k")]);
        assert_eq!(
            attachments.settle(|_| true, &[request("a", "new"), request("b", "new")], now),
            [Ok(()), Ok(())]
        );
        assert_eq!(attachments.bindings(&key()), Some(bindings(Some("new"))));
    }

    #[test]
    fn a_secret_that_was_not_compared_is_granted_only_if_all_agree() {
        let requests = [request("a", "k"), request("b", "other")]
            .map(|request| AttachRequest { takes: Vec::new(), ..request });
        let common = with(&requests).0.bindings(&key()).unwrap();
        assert!(common.resolve(&[("TOKEN".to_owned(), Default::default())].into()).is_err());
    }
}
