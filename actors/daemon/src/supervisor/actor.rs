//! The Supervisor actor: [`Attachments`], with tools and a store around it.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;
use std::time::{Duration, Instant};

use actix::prelude::*;
use futures_util::future::join_all;
use humantime::format_duration;
use indexmap::IndexMap;
use tokio::sync::oneshot;
use tracing::{Span, error, error_span, info};

use super::attachments::{Attachments, Conflict, Owner, ScopeKey, Wish};
use super::wishes;
use crate::config::AgentName;
use crate::database::DatabaseScope;
use crate::deadline::Deadline;
use crate::fault::{Cause, Fault, StopReason};
use crate::plan::Plan;
use crate::run::DRAIN;
use crate::store::Store;
use crate::template::Template;
use crate::tool::{Assignment, Definition, Tool, ToolFactory};
use crate::toolbox::{Slot, Toolbox};

pub(super) enum Command {
    Apply { agents: Vec<(Arc<Plan>, Toolbox)>, idle: Duration, done: oneshot::Sender<()> },
    Declare { agent: AgentName, services: Vec<Template>, done: oneshot::Sender<Result<(), Fault>> },
    Services(oneshot::Sender<Vec<Tool>>),
    ShutDown(oneshot::Sender<()>),
}

impl Message for Command {
    type Result = ();
}

struct Service {
    tool: Tool,
    /// What the tool was last told.
    assignment: Assignment,
}

pub(super) struct SupervisorActor {
    factory: ToolFactory,
    store: Store,
    attachments: Attachments,
    agents: IndexMap<AgentName, (Arc<Plan>, Toolbox)>,
    declared: BTreeMap<AgentName, Vec<Template>>,
    /// The services that each agent's program last ceased to declare.
    dropped: BTreeMap<AgentName, Vec<ScopeKey>>,
    services: BTreeMap<ScopeKey, Service>,
    deadline: Deadline,
    span: Span,
}

impl SupervisorActor {
    pub(super) fn start(
        factory: ToolFactory,
        store: Store,
        declared: BTreeMap<AgentName, Vec<Template>>,
    ) -> Addr<Self> {
        Actor::start(Self {
            factory,
            store,
            attachments: Attachments::default(),
            agents: IndexMap::new(),
            declared,
            dropped: BTreeMap::new(),
            services: BTreeMap::new(),
            deadline: Deadline::default(),
            span: error_span!(parent: None, "actor", actor = "supervisor"),
        })
    }

    fn declared_by(&self, agent: &AgentName) -> &[Template] {
        self.declared.get(agent).map_or(&[], Vec::as_slice)
    }

    fn apply(&mut self, agents: Vec<(Arc<Plan>, Toolbox)>, ctx: &mut Context<Self>) {
        self.agents = agents.into_iter().map(|agent| (agent.0.name.clone(), agent)).collect();
        let has_left = |name: &AgentName, _: &mut _| {
            !self.agents.get(name).is_some_and(|(plan, _)| plan.is_native())
        };
        for (agent, _) in self.declared.extract_if(.., has_left) {
            // Should this fail, the row is found stale again at the next start.
            drop(self.store.run(move |tables| tables.declare_services(&agent, &[])));
        }
        let (wishes, definitions): (Vec<_>, Vec<_>) = self
            .agents
            .values()
            .flat_map(|(plan, _)| self.wishes(plan, self.declared_by(&plan.name)))
            .unzip();
        let fates = self.attachments.settle(|_| true, &wishes, Instant::now());
        self.carry_out(None, wishes.into_iter().zip(definitions).zip(fates), ctx);
    }

    fn declare(
        &mut self,
        agent: &AgentName,
        services: &[Template],
        ctx: &mut Context<Self>,
    ) -> Result<(), Fault> {
        let (plan, _) = self.agents.get(agent).ok_or(StopReason::Removed)?;
        let (wishes, definitions): (Vec<_>, Vec<_>) =
            self.wishes(plan, services).into_iter().unzip();
        let mut settled = self.attachments.clone();
        let fates = settled.settle(|settling| settling == agent, &wishes, Instant::now());
        if let Some((Err(conflict), definition)) =
            fates.iter().zip(&definitions).find(|(fate, _)| fate.is_err())
        {
            return Err(Fault::from(conflict.clone()).of_dependency(&definition.name()));
        }
        let before = wishes::of(plan, self.declared_by(agent)).into_iter().map(|(it, _)| it.key);
        let dropped = before.filter(|key| wishes.iter().all(|wish| wish.key != *key)).collect();
        self.attachments = settled;
        self.carry_out(Some(agent), wishes.into_iter().zip(definitions).zip(fates), ctx);
        self.note_dropped(agent, dropped, ctx);
        Ok(())
    }

    /// Only the services that a program dropped last get their idle time. Otherwise one that
    /// declares others at every start could run any number of containers.
    fn note_dropped(&mut self, agent: &AgentName, keys: Vec<ScopeKey>, ctx: &mut Context<Self>) {
        if keys.is_empty() {
            return;
        }
        for key in self.dropped.insert(agent.clone(), keys.clone()).unwrap_or_default() {
            if !keys.contains(&key) && self.attachments.retire_early(&key) {
                self.stop_retiring(key, ctx);
            }
        }
    }

    fn wishes(&self, plan: &Plan, declared: &[Template]) -> Vec<(Wish, Definition)> {
        let mut wishes = wishes::of(plan, declared);
        // A template need not name all the secrets that its program turns out to take.
        for (wish, _) in &mut wishes {
            wish.takes.extend(
                self.services
                    .get(&wish.key)
                    .into_iter()
                    .flat_map(|service| service.tool.declared_secrets()),
            );
        }
        wishes
    }

    /// Brings tools and toolboxes into line after one agent's attachments, or all, were settled.
    fn carry_out(
        &mut self,
        only: Option<&AgentName>,
        settled: impl Iterator<Item = ((Wish, Definition), Result<(), Conflict>)>,
        ctx: &mut Context<Self>,
    ) {
        let mut slots: BTreeMap<AgentName, Vec<Slot>> = BTreeMap::new();
        for ((Wish { agent, key, .. }, definition), fate) in settled {
            let (name, is_shared) = (definition.name(), !matches!(key.owner, Owner::Agent(_)));
            let tool = fate
                .map_err(Fault::from)
                .and_then(|()| self.assign(key, definition).ok_or(StopReason::Removed.into()));
            if let Err(why) = &tool {
                error!(parent: &self.span, %agent, tool = name, "not attached: {why}");
            }
            slots.entry(agent).or_default().push(Slot { name, tool, is_shared });
        }
        let left = self
            .services
            .iter()
            .filter(|(key, service)| service.assignment.agents != self.attachments.attached(key));
        let left: Vec<_> = left
            .map(|(key, service)| (key.clone(), service.assignment.definition.clone()))
            .collect();
        for (key, definition) in left {
            self.assign(key, definition);
        }
        for (agent, (_, toolbox)) in
            self.agents.iter().filter(|(agent, _)| only.is_none_or(|only| only == *agent))
        {
            let services = slots.remove(agent).unwrap_or_default();
            toolbox.send_if_modified(|tools| {
                std::mem::replace(&mut tools.services, services) != tools.services
            });
        }
        self.retire(ctx);
    }

    /// Starts the service, or tells it what has changed.
    fn assign(&mut self, key: ScopeKey, definition: Definition) -> Option<Tool> {
        let (agents, name) = (self.attachments.attached(&key), definition.name());
        let before = self.services.get(&key).map(|service| &service.assignment);
        let bindings =
            self.attachments.bindings(&key).or_else(|| Some(before?.bindings.clone()))?;
        let before = before.map_or(&[][..], |assignment| &assignment.agents);
        for agent in agents.iter().filter(|agent| !before.contains(agent)) {
            info!(parent: &self.span, %agent, tool = name, "attached");
        }
        for agent in before.iter().filter(|agent| !agents.contains(agent)) {
            let retires = format!(
                "; it retires in {} unless an agent attaches",
                format_duration(self.attachments.idle)
            );
            info!(parent: &self.span, %agent, tool = name, "detached{}", if agents.is_empty() { &retires } else { "" });
        }
        let unique_name = definition.unique_name();
        let database = match &key.owner {
            Owner::Agent(agent) => DatabaseScope::of_agents_tool(agent, &unique_name),
            Owner::Template(template) => DatabaseScope::of_templates_tool(template, &unique_name),
            Owner::Everyone => DatabaseScope::of_global_tool(&unique_name),
        };
        let assignment = Assignment { definition, bindings, database, agents, mount_source: None };
        let service = self.services.entry(key).or_insert_with(|| Service {
            tool: self.factory.start(assignment.clone()),
            assignment: assignment.clone(),
        });
        if service.assignment != assignment {
            service.tool.assign(assignment.clone());
            service.assignment = assignment;
        }
        Some(service.tool.clone())
    }

    fn retire(&mut self, ctx: &mut Context<Self>) {
        for key in self.attachments.retire(Instant::now()) {
            self.stop_retiring(key, ctx);
        }
        self.deadline.set(self.attachments.deadline(), ctx, Self::retire);
    }

    fn stop_retiring(&mut self, key: ScopeKey, ctx: &mut Context<Self>) {
        let Some(Service { tool, .. }) = self.services.get(&key) else { return };
        ctx.spawn(tool.stop(StopReason::Idle, DRAIN).into_actor(self).map(
            move |(), supervisor, _| {
                if let Entry::Occupied(service) = supervisor.services.entry(key)
                    && service.get().tool.is_stopped()
                    && supervisor.attachments.forget(service.key())
                {
                    let retired = service.remove();
                    info!(parent: &supervisor.span, tool = retired.tool.name(), "retired");
                }
            },
        ));
    }
}

impl Actor for SupervisorActor {
    type Context = Context<Self>;
}

impl Handler<Command> for SupervisorActor {
    type Result = ();

    fn handle(&mut self, command: Command, ctx: &mut Context<Self>) {
        match command {
            Command::Apply { agents, idle, done } => {
                self.attachments.idle = idle;
                self.apply(agents, ctx);
                done.send(()).ok();
            }
            Command::Declare { agent, services, done } => {
                let settled = self.declare(&agent, &services, ctx);
                if settled.is_err() || self.declared_by(&agent) == services {
                    return drop(done.send(settled));
                }
                self.declared.insert(agent.clone(), services.clone());
                let stored =
                    self.store.run(move |tables| tables.declare_services(&agent, &services));
                actix::spawn(async {
                    done.send(stored.await.map_err(|error| Cause::Store(error.to_string()).into()))
                        .ok()
                });
            }
            Command::Services(reply) => drop(
                reply.send(self.services.values().map(|service| service.tool.clone()).collect()),
            ),
            Command::ShutDown(done) => {
                self.agents.clear();
                let stops = join_all(
                    self.services
                        .values()
                        .map(|service| service.tool.stop(StopReason::Shutdown, DRAIN)),
                );
                actix::spawn(async {
                    stops.await;
                    done.send(())
                });
            }
        }
    }
}
