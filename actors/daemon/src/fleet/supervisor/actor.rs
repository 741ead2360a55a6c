//! The Supervisor actor: it carries out what [`Attachments`] and [`Declarations`] decide.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use actix::prelude::*;
use futures_util::future::join_all;
use humantime::format_duration;
use indexmap::IndexMap;
use tokio::sync::oneshot;
use tracing::{Span, error, error_span, info, warn};

use super::attachments::{AttachRequest, Attachments, Conflict, Owner, ScopeKey};
use super::clients::{Client, ClientId, Clients};
use super::declarations::Declarations;
use super::requests::{self, Wanted};
use crate::base::config::{AgentName, Project, ToolName};
use crate::base::deadline::Deadline;
use crate::base::store::{RETRY_AFTER, Store};
use crate::base::template::Template;
use crate::fleet::plan::Plan;
use crate::fleet::tool::{Assignment, Tool, ToolFactory};
use crate::fleet::toolbox::{ToolEntry, Toolbox};
use crate::resources::database::DatabaseScope;
use crate::run::DRAIN;
use crate::run::fault::{Cause, Fault, StopReason};

type Declared = oneshot::Sender<Result<(), Fault>>;

pub(super) enum Command {
    Apply { agents: Vec<(Arc<Plan>, Toolbox)>, idle: Duration, done: oneshot::Sender<()> },
    Declare { agent: AgentName, services: Vec<Template>, done: Declared },
    RetireAllBut(Vec<ToolName>),
    Open { id: ClientId, client: Client, toolbox: Toolbox, done: oneshot::Sender<()> },
    Enter { id: ClientId, project: Option<Project>, done: oneshot::Sender<()> },
    Close(ClientId),
    HttpClient { agent: AgentName, done: oneshot::Sender<()> },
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
    /// Each agent's services in all projects.
    entries: BTreeMap<AgentName, Vec<(Option<PathBuf>, ToolEntry)>>,
    clients: Clients,
    clients_toolboxes: BTreeMap<ClientId, Toolbox>,
    declarations: Declarations,
    /// Set from a failed write of the declarations until one succeeds.
    retry: Option<SpawnHandle>,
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
            entries: BTreeMap::new(),
            clients: Clients::default(),
            clients_toolboxes: BTreeMap::new(),
            declarations: Declarations::new(declared),
            retry: None,
            services: BTreeMap::new(),
            deadline: Deadline::default(),
            span: error_span!(parent: None, "actor", actor = "supervisor"),
        })
    }

    fn apply(&mut self, agents: Vec<(Arc<Plan>, Toolbox)>, ctx: &mut Context<Self>) {
        self.agents = agents.into_iter().map(|agent| (agent.0.name.clone(), agent)).collect();
        let is_native = |name: &_| self.agents.get(name).is_some_and(|(plan, _)| plan.is_native());
        self.declarations.retain(is_native);
        self.save_declarations(None, ctx);
        self.settle(None, ctx);
    }

    /// Recomputes the attachments of one agent, or with `None` of all agents.
    fn settle(&mut self, only: Option<&AgentName>, ctx: &mut Context<Self>) {
        let is_settled = |agent: &AgentName| only.is_none_or(|only| only == agent);
        let (requests, definitions): (Vec<_>, Vec<_>) = self
            .agents
            .values()
            .filter(|(plan, _)| is_settled(&plan.name))
            .flat_map(|(plan, _)| self.requests(plan, self.declarations.of(&plan.name)))
            .unzip();
        let results = self.attachments.settle(is_settled, &requests, Instant::now());
        self.carry_out(only, requests.into_iter().zip(definitions).zip(results), ctx);
    }

    /// Whether the client uses a tool that has `project`. Only then do attachments depend on the
    /// client.
    fn needs_project(&self, client: &Client) -> bool {
        let agent = self.agents.get(&client.agent);
        agent.is_some_and(|(plan, _)| plan.project_tools().any(|tool| client.uses(tool)))
    }

    fn open(&mut self, id: ClientId, client: Client, ctx: &mut Context<Self>) {
        let (agent, needs_project) = (client.agent.clone(), self.needs_project(&client));
        self.clients.insert(id, client);
        if needs_project {
            self.settle(Some(&agent), ctx);
        } else if let Some(toolbox) = self.clients_toolboxes.get(&id) {
            self.fill(&agent, [(self.clients.get(id), toolbox)]);
        }
    }

    fn enter(&mut self, id: ClientId, project: Option<Project>, ctx: &mut Context<Self>) {
        let Some(client) = self.clients.remove(id) else { return };
        let toolbox = self.clients_toolboxes.get(&id);
        let before = toolbox.map(|it| it.get().services.clone()).unwrap_or_default();
        self.open(id, Client { project, ..client }, ctx);
        // Retire the containers with no project, which only stood in until the client named its
        // project.
        let stand_ins = self.services.iter().filter(|(key, service)| {
            key.project.is_none() && before.iter().any(|it| it.tool.as_ref() == Ok(&service.tool))
        });
        for key in stand_ins.map(|(key, _)| key.clone()).collect::<Vec<_>>() {
            if self.attachments.retire_early(&key) {
                self.stop_retiring(key, StopReason::Idle, ctx);
            }
        }
    }

    /// Gives the agent, and each of its clients, the services that are meant for it.
    fn fill_toolboxes(&self, agent: &AgentName) {
        let clients = self.clients_toolboxes.iter().filter_map(|(id, toolbox)| {
            Some((Some(self.clients.get(*id).filter(|it| it.agent == *agent)?), toolbox))
        });
        self.fill(agent, clients.chain(self.agents.get(agent).map(|(_, own)| (None, own))));
    }

    fn fill<'a>(
        &self,
        agent: &AgentName,
        toolboxes: impl IntoIterator<Item = (Option<&'a Client>, &'a Toolbox)>,
    ) {
        let Some((plan, _)) = self.agents.get(agent) else { return };
        let all = self.entries.get(agent).map_or(&[][..], Vec::as_slice);
        let project_tools: HashSet<_> = plan.project_tools().collect();
        for (client, toolbox) in toolboxes {
            let project = client.and_then(|it| it.project.as_ref()).map(Project::path);
            let is_used = |entry: &ToolEntry| client.is_none_or(|it| it.uses(&entry.name));
            // If the client's tool name matches no entry, it may be a template's id. The client then
            // gets every entry that has no `project`, and looks for the id among those.
            let is_named = all.iter().any(|(_, entry)| is_used(entry));
            let entries = all.iter().filter(|(of, entry)| match is_used(entry) {
                true => of.as_deref() == project || !project_tools.contains(&*entry.name),
                false => !is_named && !project_tools.contains(&*entry.name),
            });
            let services: Vec<_> = entries.map(|(_, entry)| entry.clone()).collect();
            toolbox.modify_and_wake_if(|tools| {
                std::mem::replace(&mut tools.services, services) != tools.services
            });
        }
    }

    fn declare(
        &mut self,
        agent: &AgentName,
        services: &[Template],
        ctx: &mut Context<Self>,
    ) -> Result<(), Fault> {
        let (plan, _) = self.agents.get(agent).ok_or(StopReason::Removed)?;
        let (requests, definitions): (Vec<_>, Vec<_>) =
            self.requests(plan, services).into_iter().unzip();
        let retiring = self.attachments.declare(agent, &requests, Instant::now()).map_err(
            |(index, conflict)| Fault::from(conflict).of_dependency(&definitions[index].0.name()),
        )?;
        let attached = requests.into_iter().zip(definitions).map(|request| (request, Ok(())));
        self.carry_out(Some(agent), attached, ctx);
        retiring.into_iter().for_each(|key| self.stop_retiring(key, StopReason::Idle, ctx));
        self.declarations.set(agent.clone(), services.to_vec());
        Ok(())
    }

    /// Writes the unsaved declarations, and retries until that succeeds. `done` gets the first
    /// attempt's result.
    fn save_declarations(&mut self, done: Option<Declared>, ctx: &mut Context<Self>) {
        let rows = self.declarations.unsaved();
        if rows.is_empty() {
            return;
        }
        let written = self.store.run(move |tables| (tables.declare_services(&rows), rows));
        ctx.spawn(written.into_actor(self).map(|(written, rows), supervisor, ctx| {
            supervisor.declarations.handle_written(rows, written.is_ok());
            let was_retrying = supervisor.retry.take().map(|timer| ctx.cancel_future(timer));
            if let Err(cause) = &written {
                if was_retrying.is_none() {
                    warn!(parent: &supervisor.span, "the attachments are not stored yet; retrying: {cause}");
                }
                let retry = |it: &mut Self, ctx: &mut _| it.save_declarations(None, ctx);
                supervisor.retry = Some(ctx.run_later(RETRY_AFTER, retry));
            }
            if let Some(done) = done {
                done.send(written.map_err(|cause| Cause::Store(cause.to_string()).into())).ok();
            }
        }));
    }

    fn requests(&self, plan: &Plan, declared: &[Template]) -> Vec<(AttachRequest, Wanted)> {
        let mut requests = requests::of(plan, declared, &self.clients);
        // A template need not name all the secrets that its program takes, so add those that the
        // running service has declared.
        for (request, _) in &mut requests {
            request.takes.extend(
                self.services
                    .get(&request.key)
                    .into_iter()
                    .flat_map(|service| service.tool.declared_secrets()),
            );
        }
        requests
    }

    /// Updates the tools and the toolboxes after one agent's attachments, or all, were settled.
    fn carry_out(
        &mut self,
        only: Option<&AgentName>,
        settled: impl Iterator<Item = ((AttachRequest, Wanted), Result<(), Conflict>)>,
        ctx: &mut Context<Self>,
    ) {
        let is_settled = |agent: &AgentName| only.is_none_or(|only| only == agent);
        self.entries.retain(|agent, _| !is_settled(agent));
        for ((AttachRequest { agent, key, .. }, wanted), result) in settled {
            let (name, is_shared) = (wanted.0.name(), !matches!(key.owner, Owner::Agent(_)));
            let project = key.project.clone();
            let tool = result
                .map_err(Fault::from)
                .and_then(|()| self.assign(key, wanted).ok_or(StopReason::Removed.into()));
            if let Err(why) = &tool {
                error!(parent: &self.span, %agent, tool = name, "not attached: {why}");
            }
            self.entries
                .entry(agent)
                .or_default()
                .push((project, ToolEntry { name, tool, is_shared }));
        }
        let left = self
            .services
            .iter()
            .filter(|(key, service)| service.assignment.agents != self.attachments.attached(key));
        let left: Vec<_> =
            left.map(|(key, service)| (key.clone(), service.assignment.clone())).collect();
        for (key, Assignment { definition, project, .. }) in left {
            self.assign(key, (definition, project));
        }
        self.agents.keys().filter(|agent| is_settled(agent)).for_each(|it| self.fill_toolboxes(it));
        self.retire(ctx);
    }

    /// Starts the service, or tells it what has changed.
    fn assign(&mut self, key: ScopeKey, (definition, project): Wanted) -> Option<Tool> {
        let folder = project.as_ref().and_then(|it| it.path().to_str());
        let (agents, name) = (self.attachments.attached(&key), definition.name());
        let before = self.services.get(&key).map(|service| &service.assignment);
        let bindings =
            self.attachments.bindings(&key).or_else(|| Some(before?.bindings.clone()))?;
        let before = before.map_or(&[][..], |assignment| &assignment.agents);
        for agent in agents.iter().filter(|agent| !before.contains(agent)) {
            info!(parent: &self.span, %agent, tool = name, project = folder, "attached");
        }
        for agent in before.iter().filter(|agent| !agents.contains(agent)) {
            let retires = format!(
                "; it retires in {} unless an agent attaches",
                format_duration(self.attachments.idle)
            );
            info!(parent: &self.span, %agent, tool = name, project = folder, "detached{}", if agents.is_empty() { &retires } else { "" });
        }
        let unique_name = definition.unique_name();
        let database = match &key.owner {
            Owner::Agent(agent) => DatabaseScope::of_agents_tool(agent, &unique_name),
            Owner::Template(template) => DatabaseScope::of_templates_tool(template, &unique_name),
            Owner::Everyone => DatabaseScope::of_global_tool(&unique_name),
        };
        let database = database.in_project(project.as_ref());
        let assignment =
            Assignment { definition, bindings, database, agents, project, mount_source: None };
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
            self.stop_retiring(key, StopReason::Idle, ctx);
        }
        self.deadline.set(self.attachments.deadline(), ctx, Self::retire);
    }

    fn stop_retiring(&mut self, key: ScopeKey, reason: StopReason, ctx: &mut Context<Self>) {
        let Some(Service { tool, .. }) = self.services.get(&key) else { return };
        ctx.spawn(tool.stop(reason, DRAIN).into_actor(self).map(move |(), supervisor, _| {
            if let Entry::Occupied(service) = supervisor.services.entry(key)
                && service.get().tool.is_stopped()
                && supervisor.attachments.forget(service.key())
            {
                let Service { tool, assignment } = service.remove();
                let project = assignment.project_path();
                info!(parent: &supervisor.span, tool = tool.name(), project, "retired");
            }
        }));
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
                if settled.is_err() || self.declarations.is_saved(&agent) {
                    done.send(settled).ok();
                } else {
                    self.save_declarations(Some(done), ctx);
                }
            }
            Command::RetireAllBut(tools) => {
                for key in self.attachments.retire_all_but(&tools) {
                    self.stop_retiring(key, StopReason::Removed, ctx);
                }
            }
            Command::Open { id, client, toolbox, done } => {
                self.clients_toolboxes.insert(id, toolbox);
                self.open(id, client, ctx);
                done.send(()).ok();
            }
            Command::Enter { id, project, done } => {
                self.enter(id, project, ctx);
                done.send(()).ok();
            }
            Command::Close(id) => {
                self.clients_toolboxes.remove(&id);
                if let Some(client) = self.clients.remove(id).filter(|it| self.needs_project(it)) {
                    self.settle(Some(&client.agent), ctx);
                }
            }
            Command::HttpClient { agent, done } => {
                if self.clients.note_http_client(agent.clone()) {
                    self.settle(Some(&agent), ctx);
                }
                done.send(()).ok();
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
