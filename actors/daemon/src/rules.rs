//! The daemon's state machines, for the simulation that runs them with those of the other parties.

pub use crate::agent::lifecycle::{
    Action as AgentAction, Lifecycle as AgentLifecycle, Redelivery, Settings as AgentSettings,
};
pub use crate::bindings::Bindings;
pub use crate::fault::{Fault, StopReason};
pub use crate::lifecycle::{Change, End, State};
pub use crate::run::machine as run;
pub use crate::store::{Mark, Origin, SecretWrite, StoredValue};
pub use crate::supervisor::attachments::{
    AttachRequest, Attachments, Owner, ScopeKey, Terms, ToolId,
};
pub use crate::tool::lifecycle::{Action as ToolAction, Lifecycle as ToolLifecycle, Route, Waiter};
pub use crate::vault::ledger::{Ledger, Rotation};
pub use crate::vault::{Contention, Edit, Holder, LeaseEvent, SecretRequest, Ticket};
