//! What an entry's containers were seen to do. `purser tighten` works from these alone.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Observation {
    /// It answered a message, or a call with no error, on a provider that reports hosts.
    Worked,
    /// It connected to this host. The container chose the text, so it may be no valid host.
    Host(String),
    /// The broker read a request to a host, which is written as in `hosts`.
    Request { secret: String, host: String, place: Place },
}

/// Where a request had a secret.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Place {
    Nowhere,
    /// The broker put it in.
    Brokered,
    Header,
    Query,
    Path,
    /// In the body, or in a header that the broker leaves alone.
    Elsewhere,
    /// Under a signature, which a placeholder would spoil.
    Signed,
    /// The broker could not tell, or could not mask it in the response.
    Unknown,
}

/// The observations of one owner.
#[derive(Debug, Serialize, Deserialize)]
pub struct Observed {
    /// `tools.NAME` or `agents.NAME`, or a package for what its install did.
    pub owner: String,
    /// The time of the first, in seconds since 1970.
    pub since: i64,
    pub observations: Vec<Observation>,
}
