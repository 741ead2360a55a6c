//! What an entry's containers were seen to do. `purser tighten` works from these alone.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Observation {
    /// The container answered a message, or a call with no error, on a provider that reports hosts.
    Worked,
    /// The container connected to this host. It chose the text, which may not be a valid host.
    Host(String),
    /// The broker read a request to a host, which is written as in `hosts`.
    Request { secret: String, host: String, place: Place },
}

/// Where a secret appeared in a request.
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
    /// In a signed request, whose signature a placeholder would invalidate.
    Signed,
    /// The broker could not tell, or could not mask it in the response.
    Unknown,
}

/// The observations of one owner.
#[derive(Debug, Serialize, Deserialize)]
pub struct Observed {
    /// `tools.NAME` or `agents.NAME`, or a package for what its install did.
    pub owner: String,
    /// The time of the first observation, in seconds since 1970.
    pub since: i64,
    pub observations: Vec<Observation>,
}
