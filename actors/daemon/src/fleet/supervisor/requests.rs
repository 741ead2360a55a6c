//! The services that one agent is to be attached to.

use super::attachments::{AttachRequest, Owner, ScopeKey, Terms, ToolId};
use super::clients::Clients;
use crate::base::config::{Lifetime, Project, ServiceScope};
use crate::base::template::Template;
use crate::fleet::declared::check_declared;
use crate::fleet::plan::Plan;
use crate::fleet::tool::Definition;
use crate::resources::blueprint::Blueprint;

/// What a service is to run.
pub(super) type Wanted = (Definition, Option<Project>);

/// The services that the agent's config lists, followed by those that its program declared and that
/// the current config allows. A tool with `project` is there once for each project that is open.
pub(super) fn of(
    plan: &Plan,
    declared: &[Template],
    clients: &Clients,
) -> Vec<(AttachRequest, Wanted)> {
    let instances = plan.tools.iter().flat_map(|(name, tool)| {
        let projects = match tool.project {
            Some(_) => clients.projects(&plan.name, !plan.is_outside(), name),
            None => vec![None],
        };
        projects.into_iter().map(move |project| (name, tool, project))
    });
    let listed = instances.filter_map(|(name, tool, project)| {
        let request = AttachRequest {
            agent: plan.name.clone(),
            key: ScopeKey {
                tool: ToolId::Listed(name.clone()),
                owner: owner(plan, tool.lifetime)?,
                project: project.as_ref().map(|it| it.path().to_owned()),
            },
            terms: Terms { bindings: plan.tool_bindings(name), network: None, placement: None },
            takes: tool.container.entry.secrets.keys().cloned().collect(),
        };
        Some((request, (Definition::Listed(tool.clone().into()), project)))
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
                project: None,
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
            (Definition::Declared(Blueprint::of_declared(template.clone(), agent).into()), None),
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
