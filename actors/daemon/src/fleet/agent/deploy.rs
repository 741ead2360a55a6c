//! Launching an agent's container, and starting and stopping the tools of its run.

use std::rc::Rc;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::{join_all, try_join, try_join_all};
use serde_json::value::RawValue;
use tracing::Span;

use crate::base::config::{AgentName, EntryKind, Lifetime};
use crate::base::template::{Template, TemplateId};
use crate::fleet::declared::admit;
use crate::fleet::plan::Plan;
use crate::fleet::supervisor::Supervisor;
use crate::fleet::tool::{Assignment, Definition, ToolFactory};
use crate::fleet::toolbox::{ToolEntry, Toolbox};
use crate::resources::blueprint::Blueprint;
use crate::resources::database::DatabaseScope;
use crate::resources::vault::Holder;
use crate::run::fault::{Fault, StopReason};
use crate::run::launcher::{Launch, Role};
use crate::run::mounts::MountSource;
use crate::run::{DRAIN, Run};

/// Makes the MCP server that answers the tool calls of an agent's own program.
pub(crate) type ServeTools = fn(AgentName, Toolbox) -> Rc<dyn purser_mcp::Server>;

#[derive(Clone)]
pub(super) struct Deployer {
    pub(super) factory: ToolFactory,
    pub(super) supervisor: Supervisor,
    pub(super) serve_tools: ServeTools,
    pub(super) toolbox: Toolbox,
}

impl Deployer {
    /// Fetches the images of the agent and of its tools, and launches the agent's container.
    /// `show` is told what is being waited for.
    pub(super) async fn launch(
        self,
        plan: Arc<Plan>,
        span: Span,
        show: impl Fn(String),
    ) -> Result<Run, Fault> {
        let launcher = self.factory.launcher.clone();
        let container = plan.config.container.as_ref().ok_or(StopReason::Reconfigured)?;
        let image = async { Ok(launcher.providers.resolve(container, &span, &show).await?) };
        let tools = plan.tools.iter().map(async |(name, tool)| {
            let blueprint = launcher.tool_blueprint(tool, &span, &show).await;
            blueprint.map(|it| it.template).map_err(|fault| fault.of_dependency(name))
        });
        let (image, tools) = try_join(image, try_join_all(tools)).await?;
        let blueprint = Blueprint::of_agent(&plan.name, container, image, &tools);
        let listed = tools.iter().map(Template::id).collect();
        let launch = Launch {
            holder: Holder::Agent(plan.name.clone()),
            entries: vec![EntryKind::Agent.path(&plan.name)],
            bindings: plan.own_bindings(),
            database: DatabaseScope::of_agent(&plan.name),
            span,
            role: Role::Agent {
                tools: (self.serve_tools)(plan.name.clone(), self.toolbox.clone()),
                deploy: Box::new(|run, declared| {
                    self.deploy(plan, listed, run, declared).boxed_local()
                }),
            },
        };
        launcher.launch(blueprint, launch).await
    }

    /// Attaches the services, starts the transient tools, and waits until all have listed their
    /// tools. `listed` has the templates of the config's tools, which the program need not declare.
    async fn deploy(
        self,
        plan: Arc<Plan>,
        listed: Vec<TemplateId>,
        run: String,
        declaration: Option<Box<RawValue>>,
    ) -> Result<(), Fault> {
        let Some(agent) = &plan.config.container else { return Ok(()) };
        let (transients, services): (Vec<_>, Vec<_>) =
            admit(declaration.as_deref(), &listed, agent, &plan.config.permissions)?
                .into_iter()
                .partition(|template| template.lifetime() == Some(Lifetime::Transient));
        self.supervisor.declare(plan.name.clone(), services).await?;
        let define = |it| Definition::Declared(Blueprint::of_declared(it, agent).into());
        let source = MountSource { placement: agent.placement.clone(), run };
        self.start_transients(&plan, Some(source), transients.into_iter().map(define).collect());

        let entries: Vec<_> = self.toolbox.get().entries().cloned().collect();
        let deployed = entries.into_iter().map(|ToolEntry { name, tool, .. }| async move {
            async { tool?.deployed().await }.await.map_err(|fault| fault.of_dependency(&name))
        });
        try_join_all(deployed).await.map(drop)
    }

    /// Starts the config's transient tools, and the `declared` ones.
    pub(super) fn start_transients(
        &self,
        plan: &Plan,
        mount_source: Option<MountSource>,
        declared: Vec<Definition>,
    ) {
        let listed = plan.transients().map(|(_, tool)| Definition::Listed(tool.clone().into()));
        let entries = listed.chain(declared).map(|definition| {
            let name = definition.name();
            let tool = self.factory.start(Assignment {
                database: DatabaseScope::of_agents_tool(&plan.name, &definition.unique_name()),
                definition,
                bindings: plan.tool_bindings(&name),
                agents: vec![plan.name.clone()],
                project: None,
                mount_source: mount_source.clone(),
            });
            ToolEntry { name, tool: Ok(tool), is_shared: false }
        });
        let entries = entries.collect();
        self.toolbox.modify(|tools| tools.transients = Some(entries));
    }

    pub(super) fn rebind_transients(&self, plan: &Plan) {
        for tool in self.toolbox.get().transient_tools() {
            let bindings = plan.tool_bindings(tool.name());
            tool.assign(Assignment { bindings, ..tool.assignment() });
        }
    }

    pub(super) fn stop_transients(&self) -> impl Future<Output = ()> + use<> {
        let tools = self.toolbox.get();
        join_all(tools.transient_tools().map(|it| it.stop(StopReason::RunEnded, DRAIN))).map(drop)
    }

    pub(super) fn remove_transients(&self) {
        // Clients are told to list again only if a tool has gone.
        self.toolbox.modify_and_wake_if(|it| it.transients.take().is_some_and(|it| !it.is_empty()));
    }
}
