//! Agents that are listed in another agent's `tools`.

use std::collections::HashSet;

use purser_daemon::config::{AgentConfig, VaultKey};
use purser_wire::payload::secret::Mode;

use super::agents::{self, Agents, declared_secrets};
use super::error::Checked;
use super::node::Table;
use super::tools::Tools;

/// Refuses whatever would make an agent wait for itself.
pub(super) fn check(root: &Table, agents: &Agents, tools: &Tools) -> Checked<()> {
    for (node, (name, agent)) in root.table("agents")?.nodes().zip(agents) {
        let keys = agents::keys(root, node)?;
        let held: Vec<_> = rotating_keys(agent, tools).filter(|(by, _)| *by == &**name).collect();
        let mut seen = HashSet::new();
        for (item, first) in agents::listed(&keys, &agent.agents)? {
            if agents[first].container.is_none() {
                let cause = format!("{first} has no image, so it takes no messages");
                return Err(item.problem(cause, "remove it from this list"));
            }
            let mut paths = vec![vec![&**name, &**first]];
            while let Some(path) = paths.pop() {
                let last = path[path.len() - 1];
                if last == &**name {
                    let cause =
                        format!("these agents have each other as tools: {}", path.join(" -> "));
                    return Err(item.problem(cause, "remove one of them from a `tools` list"));
                }
                if !seen.insert(last) {
                    continue;
                }
                let is_held = |(_, key): &(_, _)| held.iter().any(|(_, held)| held == key);
                if let Some((_, key)) = rotating_keys(&agents[last], tools).find(is_held) {
                    return Err(item.problem(
                        format!("{name} would hold the rotating vault key {key} while it waits for {last}, which needs it"),
                        "bind another key for one of them, or use mode = \"oauth\"",
                    ));
                }
                paths.extend(agents[last].agents.iter().map(|it| [&path[..], &[&**it]].concat()));
            }
        }
    }
    Ok(())
}

/// The vault keys that an agent and its tools lock, each with the name of the entry that locks it.
fn rotating_keys<'a>(
    agent: &'a AgentConfig,
    tools: &'a Tools,
) -> impl Iterator<Item = (&'a str, &'a VaultKey)> {
    let rotating = declared_secrets(agent, tools).filter(|secret| secret.mode == Mode::Rotating);
    rotating.filter_map(|secret| Some((secret.by, agent.bind.get(secret.name)?)))
}
