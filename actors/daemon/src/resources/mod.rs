//! What a run is given: secrets, a database, and a provider to run its container.

pub(crate) mod bindings;
pub(crate) mod blueprint;
pub(crate) mod broker;
pub(crate) mod database;
pub(crate) mod logins;
pub(crate) mod observations;
pub(crate) mod provider;
pub(crate) mod sign_in;
pub(crate) mod user_settings;
pub(crate) mod vault;
