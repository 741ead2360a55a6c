//! The daemon's state machines, for the simulation that runs them with those of the other parties.

pub use crate::base::store::{Mark, Origin, SecretWrite, StoredValue};
pub use crate::fleet::agent::lifecycle::{
    Action as AgentAction, Lifecycle as AgentLifecycle, Redelivery, Settings as AgentSettings,
};
pub use crate::fleet::lifecycle::{Change, End, State};
pub use crate::fleet::supervisor::attachments::{
    AttachRequest, Attachments, Owner, ScopeKey, Terms, ToolId,
};
pub use crate::fleet::tool::lifecycle::{
    Action as ToolAction, Lifecycle as ToolLifecycle, Route, Waiter,
};
pub use crate::resources::bindings::Bindings;
pub use crate::resources::vault::ledger::{Ledger, Rotation};
pub use crate::resources::vault::{Contention, Edit, Holder, LeaseEvent, SecretRequest, Ticket};
pub use crate::run::fault::{Fault, StopReason};
pub use crate::run::machine as run;
