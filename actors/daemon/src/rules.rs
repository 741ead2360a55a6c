//! The daemon's state machines, for the simulation that runs them with those of the other parties.

pub use crate::fleet::lifecycle::{Change, End, State};
pub use crate::resources::bindings::Bindings;
pub use crate::resources::vault::{Contention, Holder, SecretRequest};
pub use crate::run::fault::{Fault, StopReason};
pub use crate::run::machine as run;

/// When an agent's run starts and stops.
pub mod agent {
    pub use crate::fleet::agent::lifecycle::{Action, Lifecycle, Redelivery, Settings};
}

/// When a login is refreshed, and how logins and issuers' answers are read.
pub mod logins {
    pub use crate::resources::logins::answer::{Answer, Failure, Reply};
    pub use crate::resources::logins::file::{InvalidLogin, Kind, Login};
    pub use crate::resources::logins::machine::{
        Action, Ask, AskId, Machine, PAUSE_AFTER_UNKNOWN, Renewed, Unrenewed,
    };
    pub use crate::resources::logins::message::Encoding;
}

/// Which services are attached, and when one retires.
pub mod supervisor {
    pub use crate::fleet::supervisor::attachments::{
        AttachRequest, Attachments, Owner, ScopeKey, Terms, ToolId,
    };
}

/// When a tool's container starts and stops.
pub mod tool {
    pub use crate::fleet::tool::lifecycle::{Action, Lifecycle, Route, Waiter};
}

/// Who gets which value, and what is written when.
pub mod vault {
    pub use crate::base::store::{Mark, Origin, SecretWrite, StoredValue};
    pub use crate::resources::vault::ledger::{Ledger, Rotation};
    pub use crate::resources::vault::machine::{Action, Machine};
    pub use crate::resources::vault::{Edit, LeaseEvent, Ticket, Verdict};
}
