//! Putting an agent's tools in place for one run.

use std::rc::Rc;
use std::sync::Arc;

use futures_util::future::try_join_all;
use serde_json::value::RawValue;

use super::declared::admit;
use crate::blueprint::Blueprint;
use crate::config::Lifetime;
use crate::daemon::Shared;
use crate::database::DatabaseScope;
use crate::fault::Fault;
use crate::loans::Lender;
use crate::plan::Plan;
use crate::supervisor::Supervisor;
use crate::template::TemplateId;
use crate::tool::{Assignment, Definition, Tool};
use crate::toolbox::{Slot, Toolbox};

#[derive(Clone)]
pub(super) struct Deployment {
    pub(super) shared: Rc<Shared>,
    pub(super) supervisor: Supervisor,
    pub(super) plan: Arc<Plan>,
    pub(super) toolbox: Toolbox,
}

impl Deployment {
    /// Settles the attachments, starts the transient tools, and waits until all are deployed.
    /// `listed` has the templates of the config's tools, which the agent gets in any case.
    pub(super) async fn deploy(
        self,
        listed: Vec<TemplateId>,
        run: String,
        declaration: Option<Box<RawValue>>,
    ) -> Result<(), Fault> {
        let Some(agent) = &self.plan.config.container else { return Ok(()) };
        let (transients, services): (Vec<_>, Vec<_>) =
            admit(declaration.as_deref(), &listed, agent, &self.plan.config.permissions)?
                .into_iter()
                .partition(|template| template.lifetime() == Some(Lifetime::Transient));
        self.supervisor.declare(self.plan.name.clone(), services).await?;
        self.start_transients(
            Some(Lender { placement: agent.placement.clone(), run }),
            transients.into_iter().map(|template| {
                Definition::Declared(Blueprint::of_declared(template, agent).into())
            }),
        );

        let slots: Vec<_> = self.toolbox.borrow().slots().cloned().collect();
        let deployed = slots.into_iter().map(|Slot { name, tool, .. }| async move {
            async { tool?.deployed().await }.await.map_err(|fault| fault.of_dependency(&name))
        });
        try_join_all(deployed).await.map(drop)
    }

    /// Starts the config's transient tools, and those `declared`.
    pub(super) fn start_transients(
        &self,
        lender: Option<Lender>,
        declared: impl Iterator<Item = Definition>,
    ) {
        let listed =
            self.plan.transients().map(|(_, tool)| Definition::Listed(tool.clone().into()));
        let slots = listed.chain(declared).map(|definition| {
            let name = definition.name();
            let assignment = Assignment {
                database: DatabaseScope::of_agents_tool(&self.plan.name, &definition),
                definition,
                bindings: self.plan.tool_bindings(&name),
                agents: vec![self.plan.name.clone()],
                lender: lender.clone(),
            };
            Slot { name, tool: Ok(Tool::start(self.shared.clone(), assignment)), is_shared: false }
        });
        let slots = slots.collect();
        self.toolbox.send_modify(|tools| tools.transients = Some(slots));
    }
}
