//! Turns a config entry or a declared template into a run request.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bytes::Bytes;
use purser_net::{Authorities, pem};
use purser_wire::payload::adapter::{Entry, Program, RESERVED_MEMBER, SecretSpec};
use purser_wire::payload::fuse::FileKind;
use purser_wire::payload::image::{Image, ImageSource};
use purser_wire::payload::run::RunRequest;
use purser_wire::payload::sandbox::{Network, Sandbox, Volume, VolumeSource};
use purser_wire::payload::secret::Mode;
use purser_wire::payload::{ContainerPath, Kind, tagged_json};
use purser_wire::tags;
use rustls::pki_types::CertificateDer;
use serde_json::json;

use super::user_settings;
use crate::base::config::{
    AgentName, Brokered, Ceilings, ContainerConfig, Lifetime, Placement, ToolConfig,
};
use crate::base::template::{Template, TemplateType};

const GIB: u64 = 1 << 30;

pub(crate) const HOME_PREFIX: &str = "home@";

/// One container's limits, with the defaults filled in.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Limits {
    pub(crate) memory: u64,
    pub(crate) disk: u64,
    cpus: f64,
    pids: u64,
}

impl Limits {
    const TOOL: Self = Self { memory: GIB, disk: GIB, cpus: 2.0, pids: 512 };
    const AGENT: Self = Self { memory: 4 * GIB, disk: 4 * GIB, cpus: 4.0, pids: 2048 };
    /// Enough for a language runtime's threads.
    const FEWEST_PIDS: u64 = 64;

    pub(crate) fn of(kind: Kind, chosen: &Ceilings) -> Self {
        let default = if kind == Kind::Agent { Self::AGENT } else { Self::TOOL };
        Self {
            memory: chosen.memory.unwrap_or(default.memory),
            disk: chosen.disk.unwrap_or(default.disk),
            cpus: chosen.cpus.unwrap_or(default.cpus),
            pids: chosen.pids.unwrap_or(default.pids),
        }
    }

    /// The process limit for a declared tool, in proportion to its share of the agent's memory. So
    /// an agent cannot get many times its own limit by declaring many tools.
    fn pids_for(self, memory: u64) -> u64 {
        (memory / (self.memory / self.pids.max(1)).max(1)).max(Self::FEWEST_PIDS)
    }
}

/// Everything that decides what a container is. Two equal blueprints make the same container.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Blueprint {
    pub(crate) kind: Kind,
    /// The program does not speak the protocol itself, so the proxy's adapter runs it.
    pub(crate) is_stock: bool,
    /// It runs a program that the config names, so it gets a home folder and the user's settings.
    is_personal: bool,
    pub(crate) placement: Placement,
    pub(crate) template: Template,
    pub(crate) sandbox: Sandbox,
    pub(crate) brokered: BTreeMap<String, Brokered>,
    /// If not empty, the broker trusts only these certificate authorities.
    pub(crate) authorities: Vec<CertificateDer<'static>>,
    pub(crate) start_timeout: Duration,
}

impl Blueprint {
    /// A transient tool with no permissions and no mounts.
    pub(crate) fn of_container(container: &ContainerConfig, image: Image) -> Self {
        Self::of_entry(Kind::Tool, container, container.entry.clone(), image)
    }

    pub(crate) fn of_tool(tool: &ToolConfig, image: Image) -> Self {
        let mut blueprint = Self::of_container(&tool.container, image);
        blueprint.template.permissions.clone_from(&tool.permissions);
        tool.mounts.iter().for_each(|mount| blueprint.template.add_mount(mount.clone()));
        if let Lifetime::Service(scope) = tool.lifetime {
            (blueprint.template.kind, blueprint.template.scope) =
                (TemplateType::Service, Some(scope));
        }
        blueprint
    }

    pub(crate) fn of_agent(
        name: &AgentName,
        agent: &ContainerConfig,
        image: Image,
        tools: &[Template],
    ) -> Self {
        let workspace = ContainerPath::try_from(vec!["workspace".to_owned()]).unwrap_or_default();
        let mut entry = agent.entry.clone();
        entry.workdir.get_or_insert_with(|| workspace.clone());
        entry.dependencies = tools.iter().map(|template| json!(template)).collect();
        let mut agent = agent.clone();
        if !agent.volumes.iter().any(|volume| volume.path == workspace) {
            let source = VolumeSource::Named(workspace_volume(name));
            agent.volumes.push(Volume { source, path: workspace, read_only: false });
        }
        Self::of_entry(Kind::Agent, &agent, entry, image)
    }

    /// A tool that `agent`'s program declared. It is placed and confined as its agent is, and gets no volume.
    pub(crate) fn of_declared(template: Template, agent: &ContainerConfig) -> Self {
        let Limits { cpus, pids, .. } = Limits::of(Kind::Tool, &agent.ceilings);
        let pids = pids.min(Limits::of(Kind::Agent, &agent.ceilings).pids_for(template.memory));
        let sandbox = Sandbox {
            name: Some(template.id().short().to_owned()),
            cpus: Some(cpus),
            pids: Some(pids),
            required: agent.ceilings.required(),
            network: agent.network.clone(),
            ..Sandbox::default()
        };
        Self {
            kind: Kind::Tool,
            is_stock: false,
            is_personal: false,
            placement: agent.placement.clone(),
            template,
            sandbox,
            // The tool may use its agent's secrets, so they must be brokered for it too.
            brokered: agent.brokered.clone(),
            authorities: agent.authorities.clone(),
            start_timeout: agent.start_timeout,
        }
    }

    fn of_entry(kind: Kind, config: &ContainerConfig, mut entry: Entry, image: Image) -> Self {
        let limits = Limits::of(kind, &config.ceilings);
        let sandbox = Sandbox {
            name: Some(entry.name.clone()),
            cpus: Some(limits.cpus),
            pids: Some(limits.pids),
            required: config.ceilings.required(),
            network: config.network.clone(),
            user: config.user.clone(),
            user_owns_roots_files: config.user_owns_roots_files,
            shares_host_ids: !config.user_namespace,
            home: entry.env.get("HOME").and_then(|home| home.parse().ok()),
            image: matches!(
                config.image,
                ImageSource::Host | ImageSource::Rootfs(_) | ImageSource::Package(_)
            )
            .then(|| config.image.clone()),
            volumes: config.volumes.clone(),
            volume_sizes: config.volume_sizes.clone(),
            ..secret_mounts(&entry, &config.volumes)
        };
        entry.start_timeout_ms = config.start_timeout.as_millis().try_into().ok();
        let template = Template {
            secrets: entry.secrets.keys().cloned().collect(),
            ..Template::new(image, limits.memory, limits.disk, json!({ RESERVED_MEMBER: entry }))
        };
        Self {
            kind,
            is_stock: !matches!(entry.program, Program::Native { .. }),
            is_personal: entry.command.as_ref().is_none_or(|it| *it != ["purser", "bridge"]),
            placement: config.placement.clone(),
            template,
            sandbox,
            brokered: config.brokered.clone(),
            authorities: config.authorities.clone(),
            start_timeout: config.start_timeout,
        }
    }

    /// Adds the home folder of `scope`, and the user's settings as they are now.
    pub(crate) async fn personalized(mut self, scope: &impl ToString) -> Self {
        if self.is_personal {
            self.sandbox.home_volume = Some(home_volume(scope));
            user_settings::add(&mut self.sandbox, &self.placement).await;
        }
        self
    }

    /// A blueprint that starts the proxy in this image, with no program, network, volumes or
    /// secrets. A stock tool's command runs only at its first exchange, so any command that exists
    /// will do.
    pub(crate) fn without_program(self) -> Self {
        let entry =
            json!({ "name": "describe", "program": "stdio", "command": ["/proc/self/exe"] });
        let Template { image, memory, disk, .. } = self.template;
        let template = Template::new(image, memory, disk, json!({ RESERVED_MEMBER: entry }));
        let sandbox =
            Sandbox { network: Network::None, image: self.sandbox.image, ..Sandbox::default() };
        Self { kind: Kind::Tool, template, sandbox, ..self }
    }

    /// The hosts of all brokered secrets, as entries of a `network`.
    pub(crate) fn brokered_hosts(&self) -> Vec<String> {
        let hosts = self.brokered.values().flat_map(|secret| &secret.hosts);
        hosts.map(|host| host.entry_in(&self.sandbox.network)).collect()
    }

    pub(crate) fn request(&self) -> Bytes {
        let Template { image, memory, disk, arguments, .. } = &self.template;
        let mut sandbox = self.sandbox.clone();
        // A provider adds the authorities of its own host.
        if self.placement != Placement::Embedded && sandbox.network != Network::None {
            sandbox.authorities.extend(Authorities::of_host().private.iter().map(pem));
        }
        let request = RunRequest {
            image: image.clone(),
            template: self.template.id().to_string(),
            memory: *memory,
            disk: *disk,
            arguments: serde_json::value::to_raw_value(arguments).unwrap_or_default(),
            volume_mounts: Vec::new(),
            fuse_file_mounts: self.template.run_mounts(FileKind::File),
            fuse_directory_mounts: self.template.run_mounts(FileKind::Directory),
            sandbox,
        };
        let tag = if self.kind == Kind::Agent {
            tags::provider::AGENTS_RUN
        } else {
            tags::provider::TOOLS_RUN
        };
        tagged_json(tag, &request)
    }
}

pub(crate) fn home_volume(scope: &impl ToString) -> String {
    // This mapping is unambiguous: no name in a scope has a `.`, and no agent's name has an `@`.
    format!("{HOME_PREFIX}{}", scope.to_string().replace('/', ".").replace(':', "@"))
}

pub(crate) fn workspace_volume(agent: &AgentName) -> String {
    format!("workspace@{agent}")
}

/// The members of a sandbox that keep secrets out of volumes, which outlive the container. A
/// rotating secret needs its whole folder, because programs save it by renaming a file over it.
fn secret_mounts(entry: &Entry, volumes: &[Volume]) -> Sandbox {
    let volume_of = |folder: &ContainerPath| {
        let around = volumes.iter().filter(|volume| folder.starts_with(&volume.path));
        around.max_by_key(|volume| &volume.path)
    };
    let specs = entry.secrets.values().filter_map(|SecretSpec { file, mode, is_copy, .. }| {
        let file = file.as_ref().filter(|_| !is_copy)?;
        Some((file, file.split()?.0, *mode))
    });
    let rotating = specs.clone().filter(|(.., mode)| *mode == Mode::Rotating);
    let rotating: BTreeSet<_> = rotating.map(|(_, folder, _)| folder).collect();
    let is_saved = |folder: &ContainerPath| volume_of(folder).is_some_and(|it| !it.read_only);
    let (split, mut memory): (BTreeSet<_>, _) = rotating.iter().cloned().partition(is_saved);
    let mut secret_files = Vec::new();
    for (file, folder, _) in specs.filter(|(_, folder, _)| !rotating.contains(folder)) {
        let volume = volume_of(&folder);
        memory.extend(volume.map(|_| folder));
        if volume.is_none_or(|volume| !volume.read_only) {
            secret_files.push(file.clone());
        }
    }
    let (memory_folders, split_folders) = (Vec::from_iter(memory), Vec::from_iter(split));
    Sandbox { memory_folders, split_folders, secret_files, ..Sandbox::default() }
}
