//! The daemon's API, which uses the same frames and scopes as the provider protocol.
//!
//! A scope's request is `[0]{"method","params"}`. Its responses are `[0]JSON`, zero or more, and
//! perhaps a last `[1]E`.

mod account;
mod control;
pub mod methods;
mod service;
mod socket;

use purser_wire::payload::Kind;
use purser_wire::tags::Tags;
use serde::{Deserialize, Serialize};

pub use self::control::{Control, Mcp, Responses};
pub(crate) use self::service::Service;
pub(crate) use self::socket::ControlSocket;
pub use crate::base::job::{JobRow, JobState, RawChunk};
pub use crate::base::observation::{Observation, Observed, Place};
pub use crate::base::store::{Origin, Version};
pub use crate::doors::gateway::UNAVAILABLE;
pub use crate::doors::rows::*;
pub use crate::fleet::tool::{DefinitionChange, DefinitionKind, Watched, json_lines};
pub use crate::resources::database::DatabaseRow;
pub use crate::resources::vault::{Edited, KeyListing, MAX_VALUE, REFRESH, SlotListing};

/// The `kind` of an error that is caused by a mistake in the config or the request.
pub const USAGE: &str = "usage";

/// The `kind` of the error for a tool that has listed nothing to compare with its record.
pub const NOT_LISTED: &str = "not_listed";

/// The `kind` of the error for an approval of changes that the operator has not been shown.
pub const NOT_SHOWN: &str = "not_shown";

#[derive(Serialize, Deserialize)]
struct Envelope<Params> {
    method: String,
    params: Option<Params>,
}

/// The scope of `containers.exec` has the exec channels under the tags that a run gives them.
fn exec_tags() -> Tags {
    Tags::run_client(Kind::Tool)
}

/// The scope of `agents.mcp` has the MCP channels under the tags that an agent's proxy gives them.
fn mcp_tags() -> Tags {
    Tags::begin_proxy(Kind::Agent)
}
