//! The daemon's state in Prometheus's text format.

use std::fmt::Display;

use crate::base::job::JobState;
use crate::doors::rows::{AgentRow, State, ToolRow};
use crate::fleet::Fleet;
use crate::fleet::agent::Agent;
use crate::fleet::tally::{BUCKETS, CallOutcome};
use crate::resources::vault::KeyListing;

pub(super) async fn render(fleet: &Fleet) -> String {
    let mut page = Page::default();
    page.family("build_info", "gauge", "The version of the running daemon.");
    page.sample("", &[("version", env!("CARGO_PKG_VERSION"))], 1);
    calls(&mut page, &fleet.agents());
    jobs(&mut page, fleet);
    containers(&mut page, fleet).await;
    vault(&mut page, &fleet.vault().list().await);
    page.family("secret_uses_total", "counter", "Requests into which the broker put a secret.");
    for ((secret, host), count) in fleet.broker().uses() {
        page.sample("", &[("secret", &secret), ("host", &host)], count);
    }
    page.text
}

fn calls(page: &mut Page, agents: &[Agent]) {
    let tallies: Vec<_> =
        agents.iter().map(|it| (&*it.name, it.toolbox.get().calls.by_tool())).collect();
    let series = tallies.iter().flat_map(|(agent, tools)| {
        tools.iter().map(|(tool, counts)| (("agent", *agent), ("tool", tool.as_str()), counts))
    });

    page.family("calls_total", "counter", "Tool calls that have ended.");
    for (agent, tool, counts) in series.clone() {
        for outcome in CallOutcome::ALL {
            page.sample("", &[agent, tool, ("outcome", outcome.name())], counts.of(outcome));
        }
    }
    page.family(
        "call_duration_seconds",
        "histogram",
        "How long tool calls took, waiting included.",
    );
    for (agent, tool, counts) in series {
        for (bound, count) in BUCKETS.iter().zip(counts.within) {
            page.sample("_bucket", &[agent, tool, ("le", &bound.to_string())], count);
        }
        page.sample("_bucket", &[agent, tool, ("le", "+Inf")], counts.total());
        page.sample("_sum", &[agent, tool], counts.seconds);
        page.sample("_count", &[agent, tool], counts.total());
    }
}

fn jobs(page: &mut Page, fleet: &Fleet) {
    let agents = fleet.agents().into_iter().filter(|agent| !agent.plan().is_outside());
    let agents: Vec<_> =
        agents.filter_map(|it| Some((fleet.jobs().counts(&it.name)?, it.name))).collect();
    page.family("jobs_unfinished", "gauge", "Jobs that are queued or running.");
    agents.iter().for_each(|((_, count), agent)| page.sample("", &[("agent", agent)], count));
    page.family("jobs_started_total", "counter", "Jobs that have started.");
    agents.iter().for_each(|((it, _), agent)| page.sample("", &[("agent", agent)], it.started));
    page.family("jobs_ended_total", "counter", "Jobs that have ended, by their state.");
    for ((counts, _), agent) in &agents {
        for state in JobState::ENDS {
            let count = counts.ended.get(&state).unwrap_or(&0);
            page.sample("", &[("agent", agent), ("state", &state.to_string())], count);
        }
    }
}

async fn containers(page: &mut Page, fleet: &Fleet) {
    let memory = super::memory(fleet).await;
    let mut agents: Vec<_> =
        fleet.agents().iter().map(|it| AgentRow::new(it, fleet.jobs())).collect();
    agents.retain(|agent| !agent.outside);
    // Skip detached services, because two containers of one tool would have identical labels.
    let tools = fleet.tools().await;
    let tools = tools.iter().map(ToolRow::from).filter(|tool| !tool.attached.is_empty());
    let tools: Vec<(String, ToolRow)> = tools.map(|it| (it.attached.join(","), it)).collect();

    let of_agents =
        agents.iter().map(|it| (vec![("agent", &*it.name), ("tool", "")], it.state, &it.run));
    let of_tools = tools.iter().map(|(agents, it)| (labels(agents, it), it.state, &it.run));
    let all = of_agents.chain(of_tools);

    page.family("state", "gauge", "1 for the state that an agent or a tool is in, else 0.");
    for (labels, present, _) in all.clone() {
        for state in State::ALL {
            let name = state.to_string();
            let labels = [&labels[..], &[("state", &*name)]].concat();
            page.sample("", &labels, u8::from(state == present));
        }
    }
    page.family(
        "memory_bytes",
        "gauge",
        "A container's memory, less the cache that is not in use.",
    );
    for (labels, _, run) in all {
        if let Some(bytes) = run.as_ref().and_then(|run| memory.get(run)) {
            page.sample("", &labels, bytes);
        }
    }
    page.family("restarts_total", "counter", "Containers of a tool that were replaced.");
    for (agents, tool) in &tools {
        page.sample("", &labels(agents, tool), tool.restarts);
    }
}

fn labels<'a>(agents: &'a str, tool: &'a ToolRow) -> Vec<(&'static str, &'a str)> {
    let project = tool.project.as_deref().map(|path| ("project", path));
    [("agent", agents), ("tool", &tool.name)].into_iter().chain(project).collect()
}

fn vault(page: &mut Page, keys: &[KeyListing]) {
    let mut gauge = |name, help, count: fn(&KeyListing) -> usize| {
        page.family(name, "gauge", help);
        keys.iter().for_each(|key| page.sample("", &[("key", &key.key)], count(key)));
    };
    gauge("vault_values", "The values of a vault key.", |key| key.slots.len());
    gauge("vault_locked", "The values of a vault key that are locked.", |key| {
        key.slots.iter().filter(|slot| slot.holder.is_some()).count()
    });
    gauge("vault_refused", "The values of a vault key that their issuer refuses.", |key| {
        key.slots.iter().filter(|slot| slot.refused.is_some()).count()
    });
    gauge("vault_may_be_spent", "The values of a vault key that may be spent.", |key| {
        key.slots.iter().filter(|slot| slot.unheard.is_some()).count()
    });
    gauge("vault_waiting", "Containers that wait for a vault key.", |key| key.waiting.len());
}

#[derive(Default)]
struct Page {
    text: String,
    family: &'static str,
}

impl Page {
    fn family(&mut self, name: &'static str, kind: &str, help: &str) {
        self.family = name;
        self.text += &format!("# HELP purser_{name} {help}\n# TYPE purser_{name} {kind}\n");
    }

    fn sample(&mut self, suffix: &str, labels: &[(&str, &str)], value: impl Display) {
        let labels = labels.iter().map(|(name, text)| {
            let text = text.replace('\\', r"\\").replace('"', r#"\""#).replace('\n', r"\n");
            format!("{name}=\"{text}\"")
        });
        let labels = labels.collect::<Vec<_>>().join(",");
        self.text += &format!("purser_{}{suffix}{{{labels}}} {value}\n", self.family);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_cannot_end_its_quotes_or_its_line() {
        let mut page = Page { family: "x", ..Page::default() };
        page.sample("", &[("key", "a\\\"} 1\nb")], 2);
        assert_eq!(page.text, concat!(r#"purser_x{key="a\\\"} 1\nb"} 2"#, "\n"));
    }
}
