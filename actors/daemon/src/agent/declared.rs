//! What an agent's program may declare. It is untrusted, and gets nothing that its agent lacks.

use std::collections::HashSet;

use bytesize::ByteSize;
use purser_wire::payload::Kind;
use purser_wire::payload::adapter::RESERVED_MEMBER;
use serde_json::value::RawValue;

use crate::blueprint::Limits;
use crate::config::{ContainerConfig, Lifetime};
use crate::template::{Template, TemplateId};

/// How many tools one agent's program may declare beyond those of its config.
const MAX_DECLARED: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum DeclarationError {
    #[error("the program's dependencies are not a list of tool templates: {0}")]
    Malformed(String),
    #[error("the program declares more than {MAX_DECLARED} tools")]
    TooMany,
    #[error("the program declares tool {}, which {flaw}", template.short())]
    Flawed { template: TemplateId, flaw: Flaw },
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Flaw {
    #[error("it also declares earlier; declare each template once")]
    Repeated,
    #[error(
        "uses the reserved argument \"{RESERVED_MEMBER}\" without being one of the agent's `tools`; list it in the config"
    )]
    Reserved,
    #[error("must have a `scope` if it is a service, and none if it is transient")]
    Scope,
    #[error("is a service and names a mount; only a transient tool may")]
    ServiceMount,
    #[error("names a mount, and this release lends no files")]
    Mount,
    #[error("names a secret twice, or by an empty name")]
    SecretNames,
    #[error(
        "asks for {wanted} of {ceiling}, above the agent's own {allowed}; to allow it, raise the agent's `{ceiling}`"
    )]
    Ceiling { ceiling: &'static str, wanted: ByteSize, allowed: ByteSize },
    #[error("asks for a permission beyond `self`")]
    Permission,
}

/// The templates that the program added to `listed`, those of the tools in its config.
pub(super) fn admit(
    declaration: Option<&RawValue>,
    listed: &[TemplateId],
    agent: &ContainerConfig,
) -> Result<Vec<Template>, DeclarationError> {
    let malformed = |error: serde_json::Error| DeclarationError::Malformed(error.to_string());
    let entries: Vec<&RawValue> =
        serde_json::from_str(declaration.map_or("[]", RawValue::get)).map_err(malformed)?;
    if entries.len() > listed.len() + MAX_DECLARED {
        return Err(DeclarationError::TooMany);
    }
    let (mut seen, mut admitted) = (HashSet::new(), Vec::new());
    for entry in entries {
        let template: Template = serde_json::from_str(entry.get()).map_err(malformed)?;
        let id = template.id();
        let flawed = |flaw| DeclarationError::Flawed { template: id.clone(), flaw };
        if !seen.insert(id.clone()) {
            return Err(flawed(Flaw::Repeated));
        }
        if !listed.contains(&id) {
            check_declared(&template, agent).map_err(flawed)?;
            admitted.push(template);
        }
    }
    Ok(admitted)
}

pub(crate) fn check_declared(template: &Template, agent: &ContainerConfig) -> Result<(), Flaw> {
    let require = |holds: bool, flaw| if holds { Ok(()) } else { Err(flaw) };
    let within = |ceiling, wanted, allowed| {
        require(
            wanted <= allowed,
            Flaw::Ceiling { ceiling, wanted: ByteSize(wanted), allowed: ByteSize(allowed) },
        )
    };
    let is_only_self = |grant: &serde_json::Value| {
        grant.as_object().is_some_and(|kinds| kinds.len() == 1)
            && grant["agents"]["within"] == "self"
    };
    let names: HashSet<_> = template.secrets.iter().filter(|name| !name.is_empty()).collect();
    let limits = Limits::of(Kind::Agent, &agent.ceilings);
    let has_mounts = template.mounts().next().is_some();

    require(template.arguments.get(RESERVED_MEMBER).is_none(), Flaw::Reserved)?;
    require(
        template.lifetime().ok_or(Flaw::Scope)? == Lifetime::Transient || !has_mounts,
        Flaw::ServiceMount,
    )?;
    require(!has_mounts, Flaw::Mount)?;
    require(names.len() == template.secrets.len(), Flaw::SecretNames)?;
    within("memory", template.memory, limits.memory)?;
    within("disk", template.disk, limits.disk)?;
    require(template.permissions.iter().all(is_only_self), Flaw::Permission)
}
