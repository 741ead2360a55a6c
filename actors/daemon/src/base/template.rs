//! Dependency tool templates, and their ids.

use std::fmt;
use std::sync::Arc;

use purser_wire::payload::ContainerPath;
use purser_wire::payload::fuse::FileKind;
use purser_wire::payload::image::Image;
use purser_wire::payload::run::FuseMount;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::base::config::{Grant, Lifetime, MountConfig, ServiceScope};

/// What an agent's program declares for each tool that it depends on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Template {
    #[serde(rename = "type")]
    pub(crate) kind: TemplateType,
    pub(crate) image: Image,
    pub(crate) memory: u64,
    pub(crate) disk: u64,
    #[serde(deserialize_with = "purser_wire::payload::bounded::deserialize")]
    pub(crate) arguments: Value,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) secrets: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) permissions: Vec<Grant>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) fuse_file_mounts: Vec<TemplateMount>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) fuse_directory_mounts: Vec<TemplateMount>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) scope: Option<ServiceScope>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum TemplateType {
    Transient,
    Service,
}

/// A path of the agent's container, and where a transient tool sees it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct TemplateMount {
    pub(crate) agent_path: ContainerPath,
    pub(crate) tool_path: ContainerPath,
}

impl Template {
    /// A transient tool with no optional member.
    pub(crate) fn new(image: Image, memory: u64, disk: u64, arguments: Value) -> Self {
        Self {
            kind: TemplateType::Transient,
            image,
            memory,
            disk,
            arguments,
            secrets: Vec::new(),
            permissions: Vec::new(),
            fuse_file_mounts: Vec::new(),
            fuse_directory_mounts: Vec::new(),
            scope: None,
        }
    }

    /// The SHA-256 of its canonical JSON. The registries that have the image are left out.
    pub(crate) fn id(&self) -> TemplateId {
        let mut canonical = self.clone();
        canonical.image.references.clear();
        canonical.secrets.sort();
        let mut json = serde_json::json!(canonical);
        json.sort_all_objects();
        TemplateId(hex::encode(Sha256::digest(json.to_string())).into())
    }

    /// `None` for a service with no scope, or a transient tool with one.
    pub(crate) fn lifetime(&self) -> Option<Lifetime> {
        match (self.kind, self.scope) {
            (TemplateType::Transient, None) => Some(Lifetime::Transient),
            (TemplateType::Service, Some(scope)) => Some(Lifetime::Service(scope)),
            _ => None,
        }
    }

    /// A mount's index here is its id on the tool's run.
    pub(crate) fn mounts(&self) -> impl Iterator<Item = (FileKind, &TemplateMount)> {
        let files = self.fuse_file_mounts.iter().map(|mount| (FileKind::File, mount));
        files.chain(self.fuse_directory_mounts.iter().map(|mount| (FileKind::Directory, mount)))
    }

    pub(crate) fn add_mount(&mut self, MountConfig { agent, tool, kind }: MountConfig) {
        let mount = TemplateMount { agent_path: agent, tool_path: tool };
        match kind {
            FileKind::File => self.fuse_file_mounts.push(mount),
            FileKind::Directory => self.fuse_directory_mounts.push(mount),
        }
    }

    /// The mounts of one kind, as a run request names them.
    pub(crate) fn run_mounts(&self, wanted: FileKind) -> Vec<FuseMount> {
        let mounts = self.mounts().enumerate().filter(|(_, (kind, _))| *kind == wanted);
        let mount = |(id, (_, mount)): (usize, (_, &TemplateMount))| FuseMount {
            container_path: mount.tool_path.components().to_vec(),
            id: id.to_string(),
        };
        mounts.map(mount).collect()
    }
}

/// 64 lower-case hex digits.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TemplateId(Arc<str>);

impl TemplateId {
    /// The first 8 digits, which name a tool that has no other name.
    pub(crate) fn short(&self) -> &str {
        &self.0[..8]
    }

    pub(crate) fn is_named_by(&self, name: &str) -> bool {
        name == &*self.0 || name == self.short()
    }
}

impl fmt::Display for TemplateId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_id_ignores_order_references_empty_members_and_the_long_form_of_a_scope() {
        let id = |json: &str| serde_json::from_str::<Template>(json).unwrap().id().to_string();
        let template = r#"{"type":"service","scope":"global","secrets":["B","A"],"permissions":[],"memory":1024,
            "image":{"digest":"sha256:00ff","references":[{"registry":"r","name":"n"}]},
            "disk":2048,"arguments":{"b":1,"a":[2,1]}}"#;
        assert_eq!(
            id(template),
            "63f973993b6e8e79b84f96345e8c4635b246986a7d2c9ad4e5c2b9ab483a4159"
        );
        assert_eq!(
            id(&template.replace("global", "per_agent_instance")),
            id(&template.replace("global", "instance"))
        );
    }
}
