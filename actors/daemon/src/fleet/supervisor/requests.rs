//! The services that one agent is to be attached to.

use super::attachments::{AttachRequest, Owner, ScopeKey, Terms, ToolId};
use crate::base::config::{Lifetime, ServiceScope};
use crate::base::template::Template;
use crate::fleet::declared::check_declared;
use crate::fleet::plan::Plan;
use crate::fleet::tool::Definition;
use crate::resources::blueprint::Blueprint;

/// The services that the agent's config lists, followed by those that its program declared and that
/// the current config allows.
pub(super) fn of(plan: &Plan, declared: &[Template]) -> Vec<(AttachRequest, Definition)> {
    let listed = plan.tools.iter().filter_map(|(name, tool)| {
        let request = AttachRequest {
            agent: plan.name.clone(),
            key: ScopeKey {
                tool: ToolId::Listed(name.clone()),
                owner: owner(plan, tool.lifetime)?,
            },
            terms: Terms { bindings: plan.tool_bindings(name), network: None, placement: None },
            takes: tool.container.entry.secrets.keys().cloned().collect(),
        };
        Some((request, Definition::Listed(tool.clone().into())))
    });
    let declared = declared.iter().filter_map(|template| {
        let agent =
            plan.config.container.as_ref().filter(|agent| {
                check_declared(template, agent, &plan.config.permissions).is_ok()
            })?;
        let request = AttachRequest {
            agent: plan.name.clone(),
            key: ScopeKey {
                tool: ToolId::Declared(template.id()),
                owner: owner(plan, template.lifetime()?)?,
            },
            terms: Terms {
                bindings: plan.own_bindings(),
                network: Some(agent.network.clone()),
                placement: Some(agent.placement.clone()),
            },
            takes: template.secrets.clone(),
        };
        Some((
            request,
            Definition::Declared(Blueprint::of_declared(template.clone(), agent).into()),
        ))
    });
    listed.chain(declared).collect()
}

/// `None` for a transient tool.
fn owner(plan: &Plan, lifetime: Lifetime) -> Option<Owner> {
    let Lifetime::Service(scope) = lifetime else { return None };
    Some(match (scope, &plan.config.template) {
        (ServiceScope::Instance, _) | (ServiceScope::Template, None) => {
            Owner::Agent(plan.name.clone())
        }
        (ServiceScope::Template, Some(template)) => Owner::Template(template.clone()),
        (ServiceScope::Global, _) => Owner::Everyone,
    })
}
