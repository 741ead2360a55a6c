//! Checks the tools that an agent's program declares. The program is untrusted, so its tools get
//! nothing that the agent itself lacks.

use std::collections::HashSet;

use bytesize::ByteSize;
use purser_wire::payload::Kind;
use purser_wire::payload::adapter::RESERVED_MEMBER;
use purser_wire::payload::fuse::MAX_MOUNTS;
use serde_json::value::RawValue;

use crate::base::config::{ContainerConfig, Grant, Lifetime};
use crate::base::template::{Template, TemplateId, TemplateMount};
use crate::resources::blueprint::Limits;
use crate::run::fault::{Cause, Fault};

/// How many tools one agent's program may declare beyond those of its config.
const MAX_DECLARED: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum DeclarationError {
    #[error("the program's dependencies are not a list of tool templates: {0}")]
    Malformed(String),
    #[error("the program declares more than {MAX_DECLARED} tools")]
    TooMany,
    #[error(
        "the program's tools ask for {wanted} of {ceiling} in all, above the agent's own {allowed}; to allow it, raise the agent's `{ceiling}`"
    )]
    TooMuch { ceiling: &'static str, wanted: ByteSize, allowed: ByteSize },
    #[error("the program declares tool {}, which {reason}", template.short())]
    Invalid { template: TemplateId, reason: InvalidTemplate },
}

impl From<DeclarationError> for Fault {
    fn from(error: DeclarationError) -> Self {
        Cause::NotAllowed(error.to_string()).into()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum InvalidTemplate {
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
    #[error("names more than {MAX_MOUNTS} mounts, or one from or to `/`")]
    Mounts,
    #[error("names a secret twice, or by an empty name")]
    SecretNames,
    #[error(
        "asks for {wanted} of {ceiling}, above the agent's own {allowed}; to allow it, raise the agent's `{ceiling}`"
    )]
    Ceiling { ceiling: &'static str, wanted: ByteSize, allowed: ByteSize },
    #[error(
        "asks for a permission beyond `self`, {0}; to allow it, add that to the agent's `permissions`"
    )]
    Permission(String),
}

/// Checks a program's declaration, and returns the templates in it that are not in `listed`, which has
/// the templates of the config's tools.
pub(crate) fn admit(
    declaration: Option<&RawValue>,
    listed: &[TemplateId],
    agent: &ContainerConfig,
    allowed: &[Grant],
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
        let invalid = |reason| DeclarationError::Invalid { template: id.clone(), reason };
        if !seen.insert(id.clone()) {
            return Err(invalid(InvalidTemplate::Repeated));
        }
        if !listed.contains(&id) {
            check_declared(&template, agent, allowed).map_err(invalid)?;
            admitted.push(template);
        }
    }
    let limits = Limits::of(Kind::Agent, &agent.ceilings);
    check_total("memory", admitted.iter().map(|it| it.memory), limits.memory)?;
    check_total("disk", admitted.iter().map(|it| it.disk), limits.disk)?;
    Ok(admitted)
}

fn check_total(
    ceiling: &'static str,
    each: impl Iterator<Item = u64>,
    allowed: u64,
) -> Result<(), DeclarationError> {
    let (wanted, allowed) = (ByteSize(each.fold(0, u64::saturating_add)), ByteSize(allowed));
    (wanted <= allowed).then_some(()).ok_or(DeclarationError::TooMuch { ceiling, wanted, allowed })
}

/// `allowed` is what the operator lets the agent's tools have beyond `self`.
pub(crate) fn check_declared(
    template: &Template,
    agent: &ContainerConfig,
    allowed: &[Grant],
) -> Result<(), InvalidTemplate> {
    let require = |holds: bool, reason| if holds { Ok(()) } else { Err(reason) };
    let within = |ceiling, wanted, allowed| {
        require(
            wanted <= allowed,
            InvalidTemplate::Ceiling {
                ceiling,
                wanted: ByteSize(wanted),
                allowed: ByteSize(allowed),
            },
        )
    };
    let ungranted = template.permissions.iter().find(|grant| !grant.is_allowed_by(allowed));
    let names: HashSet<_> = template.secrets.iter().filter(|name| !name.is_empty()).collect();
    let limits = Limits::of(Kind::Agent, &agent.ceilings);
    let has_mounts = template.mounts().next().is_some();

    require(template.arguments.get(RESERVED_MEMBER).is_none(), InvalidTemplate::Reserved)?;
    require(
        template.lifetime().ok_or(InvalidTemplate::Scope)? == Lifetime::Transient || !has_mounts,
        InvalidTemplate::ServiceMount,
    )?;
    let is_root = |it: &TemplateMount| it.agent_path.is_root() || it.tool_path.is_root();
    require(template.mounts().count() <= MAX_MOUNTS, InvalidTemplate::Mounts)?;
    require(!template.mounts().any(|(_, mount)| is_root(mount)), InvalidTemplate::Mounts)?;
    require(names.len() == template.secrets.len(), InvalidTemplate::SecretNames)?;
    within("memory", template.memory, limits.memory)?;
    within("disk", template.disk, limits.disk)?;
    ungranted.map_or(Ok(()), |grant| {
        Err(InvalidTemplate::Permission(serde_json::json!(grant).to_string()))
    })
}
