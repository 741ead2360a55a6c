//! A tool's lists in the store. They are found again only for the same scope, entry, image and
//! secrets, since any of those can change what a server lists.

use std::collections::HashSet;
use std::path::Path;

use secrecy::ExposeSecret;
use sha2::{Digest, Sha256};
use tracing::debug;

use super::catalog::Offer;
use super::{Assignment, Definition};
use crate::base::config::Config;
use crate::base::store::{ListOwner, MAX_LISTS, Store, StoredLists};
use crate::resources::blueprint::Blueprint;
use crate::resources::database::DatabaseScope;

/// Where a container's lists are stored, and what they depend on.
#[derive(Clone)]
pub(super) struct Key {
    owner: ListOwner,
    pub(super) container: String,
    /// From [`secrets`].
    pub(super) secrets: String,
}

impl Key {
    /// `None` for a declared tool, whose lists are not stored.
    pub(super) async fn of(
        store: &Store,
        assignment: &Assignment,
        blueprint: &Blueprint,
    ) -> Option<Self> {
        let Definition::Listed(tool) = &assignment.definition else { return None };
        // Another version of Purser may mend lists differently.
        let (version, image) = (env!("CARGO_PKG_VERSION"), &blueprint.template.image.digest);
        let container = (&tool.container, &tool.mounts, &tool.permissions, &tool.project);
        Some(Self {
            owner: owner(assignment)?,
            container: format!("{version} {image} {container:?}"),
            secrets: secrets(store, assignment).await?,
        })
    }

    fn definition(&self) -> String {
        let hash = Sha256::new().chain_update(&self.container).chain_update(&self.secrets);
        hex::encode(hash.finalize())
    }

    pub(super) fn recall(&self, store: &Store) -> impl Future<Output = Option<Offer>> + use<> {
        let key = self.clone();
        store.run(move |tables| {
            let StoredLists { project, json } =
                tables.lists(&key.owner, &key.definition()).ok()??;
            let offer = serde_json::from_str(json.expose_secret()).ok()?;
            Some(if project == key.owner.project {
                offer
            } else {
                for_any_project(offer, &project)
            })
        })
    }

    /// If this fails, the only cost is that next time the tool must start before it can be listed.
    pub(super) fn save(&self, store: &Store, offer: Offer) -> impl Future<Output = ()> + use<> {
        let key = self.clone();
        store.run(move |tables| {
            let items = offer.lists.iter().flatten().flat_map(|list| list.iter());
            let saved = if items.map(|item| item.json.get().len()).sum::<usize>() > MAX_LISTS {
                tables.retain_lists(|owner| *owner != key.owner)
            } else {
                let json = serde_json::to_string(&offer).unwrap_or_default();
                tables.put_lists(&key.owner, &key.definition(), &json)
            };
            if let Err(cause) = saved {
                debug!(tool = key.owner.tool, "its lists are not stored: {cause}");
            }
        })
    }
}

/// Whether the store may have lists for this tool. It does not need the image, which can be slow to
/// get.
pub(super) async fn may_exist(store: &Store, assignment: &Assignment) -> bool {
    let Some(owner) = owner(assignment) else { return false };
    store.run(move |tables| tables.has_lists(&owner)).await.unwrap_or(false)
}

/// Text that changes when a secret is bound to another key, or the operator changes its value or
/// the login.
pub(super) fn secrets(
    store: &Store,
    assignment: &Assignment,
) -> impl Future<Output = Option<String>> + use<> {
    let mut keys = assignment.bindings.keys();
    keys.extend(assignment.login_keys().map(|key| (String::new(), key)));
    store.run(move |tables| {
        let edits = keys.iter().map(|(_, key)| tables.last_edit(key).ok());
        Some(format!("{keys:?} {:?}", edits.collect::<Option<Vec<_>>>()?))
    })
}

/// Deletes the lists of each tool that its agents no longer have.
pub(crate) fn forget_removed(store: &Store, config: &Config) {
    let mut kept = HashSet::new();
    for (name, agent) in &config.agents {
        let scopes = agent.tools.iter().flat_map(|it| DatabaseScope::all_of_tool(name, agent, it));
        kept.extend(scopes.map(|scope| scope.to_string()));
    }
    let is_kept = move |owner: &ListOwner| kept.contains(&owner.scope);
    drop(store.run(move |tables| tables.retain_lists(is_kept)));
}

fn owner(assignment: &Assignment) -> Option<ListOwner> {
    let Definition::Listed(_) = &assignment.definition else { return None };
    Some(ListOwner {
        tool: assignment.definition.name(),
        scope: assignment.database.without_project().to_owned(),
        project: assignment.project_path().unwrap_or_default().to_owned(),
    })
}

/// Adapts another project's offer. Keeps the tools and the instructions, unless they mention that
/// project. Drops resources and prompts, which are usually specific to a project.
fn for_any_project(offer: Offer, project: &str) -> Offer {
    let name = Path::new(project).file_name().and_then(|name| name.to_str());
    let is_general = |text: &str| name.is_none_or(|name| !text.contains(name));
    let [tools, ..] = offer.lists;
    let tools = tools.filter(|tools| tools.iter().all(|tool| is_general(tool.json.get())));
    Offer {
        lists: [tools, None, None, None],
        instructions: offer.instructions.filter(|text| is_general(text)),
        is_borrowed: true,
        ..Offer::default()
    }
}
