//! Which images and volumes the config still needs.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{fs, io};

use bytesize::ByteSize;
use indexmap::IndexMap;
use purser_wire::payload::inventory::{Claim, Claimed, Collect, Pruned};
use purser_wire::payload::sandbox::VolumeSource;
use tracing::{debug, info};

use super::tool::{Definition, Tool};
use crate::base::config::{Config, ContainerConfig, Placement, Project};
use crate::resources::blueprint::{HOME_PREFIX, home_volume, workspace_volume};
use crate::resources::database::DatabaseScope;
use crate::resources::provider::{Providers, image_store};

/// The subfolder of the state folder that has a symlink to each project, named by the project's id.
const PROJECTS: &str = "projects";

/// What the config says about a volume.
#[derive(Default)]
pub(crate) struct VolumeUse {
    /// The smallest `size` or `disk` that bounds it.
    pub(crate) limit: Option<u64>,
    /// It is the home of an entry or a project that is gone.
    pub(crate) is_abandoned: bool,
}

/// The images that one provider must keep, for the config and for the tools that agents declared.
pub(crate) fn claims(
    entries: &[(String, ContainerConfig)],
    tools: &[Tool],
    place: &Placement,
) -> Vec<Claim> {
    let entries = entries
        .iter()
        .filter(|(_, entry)| [image_store(entry), &entry.placement].contains(&place))
        .map(|(name, it)| Claim { by: name.clone(), image: Claimed::Source(it.image.clone()) });
    let declared = tools.iter().filter_map(|tool| {
        let Definition::Declared(blueprint) = tool.assignment().definition else { return None };
        let image = Claimed::Digest(blueprint.template.image.digest.clone());
        (blueprint.placement == *place).then(|| Claim { by: tool.name().to_owned(), image })
    });
    entries.chain(declared).collect()
}

pub(super) async fn collect(providers: &Providers, place: &Placement, request: Collect) {
    let provider = place.name();
    match providers.collect_images(place, &request).await {
        Ok(Pruned { bytes: 0, .. }) => {}
        Ok(Pruned { images, bytes }) => info!(
            actor = "daemon",
            provider,
            images = images.join(", "),
            "deleted {} of unused images, past `[images] keep_unused`",
            ByteSize(bytes)
        ),
        // Usually a pull is under way, and another collection follows when it ends.
        Err(why) => debug!(actor = "daemon", provider, "no images were collected: {why}"),
    }
}

/// What the config says about each of these volumes. It blocks.
pub(super) fn volume_uses(config: &Config, names: &[String]) -> Vec<VolumeUse> {
    let own = OwnVolumes::of(config);
    names.iter().map(|name| volume_use(config, &own, name)).collect()
}

/// Records where a project is, since the names of its homes have only its id. It blocks.
pub(super) fn note_project(state_dir: &Path, project: &Project) -> io::Result<()> {
    fs::create_dir_all(state_dir.join(PROJECTS))?;
    symlink(project.path(), project_link(state_dir, &project.id()))
}

fn project_link(state_dir: &Path, id: &str) -> PathBuf {
    state_dir.join(PROJECTS).join(id)
}

/// The names that Purser may give to each entry's volumes, without a project's id. A tool keeps its
/// home for an agent that no longer lists it, and for another `scope`.
pub struct OwnVolumes<'a>(IndexMap<String, &'a ContainerConfig>);

impl<'a> OwnVolumes<'a> {
    pub fn of(config: &'a Config) -> Self {
        let mut own = IndexMap::new();
        for (name, agent) in &config.agents {
            let names = [home_volume(&DatabaseScope::of_agent(name)), workspace_volume(name)];
            own.extend(agent.container.iter().flat_map(|it| names.clone().map(|name| (name, it))));
        }
        for (name, tool) in &config.tools {
            let agents = config.agents.iter();
            let scopes = agents.flat_map(|(agent, it)| DatabaseScope::all_of_tool(agent, it, name));
            // A global tool keeps its home even if there is no agent.
            let scopes = scopes.chain([DatabaseScope::of_global_tool(name)]);
            own.extend(scopes.map(|scope| (home_volume(&scope), &tool.container)));
        }
        Self(own)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    /// The entry whose home or workspace this is, in any project.
    pub fn owner(&self, name: &str) -> Option<&'a ContainerConfig> {
        self.exact_owner(name).or_else(|| self.exact_owner(name.rsplit_once('@')?.0))
    }

    fn exact_owner(&self, name: &str) -> Option<&'a ContainerConfig> {
        self.0.get(name).copied()
    }
}

fn volume_use(config: &Config, own: &OwnVolumes, name: &str) -> VolumeUse {
    let owner = own.owner(name);
    let in_project = name.rsplit_once('@').filter(|_| own.exact_owner(name).is_none());
    let is_project_gone = in_project.is_some_and(|(_, id)| {
        let link = project_link(&config.state_dir, id);
        link.is_symlink() && matches!(link.try_exists(), Ok(false))
    });

    let source = VolumeSource::Named(name.to_owned());
    let writes = |entry: &&ContainerConfig| {
        entry.volumes.iter().any(|volume| volume.source == source && !volume.read_only)
    };
    let writers = config.containers().map(|(_, it)| it).filter(writes).chain(owner);
    let limits = writers.filter_map(|it| it.volume_sizes.get(name).copied().or(it.ceilings.disk));
    let is_abandoned = name.starts_with(HOME_PREFIX) && (owner.is_none() || is_project_gone);
    VolumeUse { limit: limits.min(), is_abandoned }
}
