//! Finds the agent that a new connection is for, so that the connection can move to that agent's
//! thread. This chooses only a thread, and allows nothing.

use crate::fleet::Fleet;
use crate::fleet::agent::Agent;

/// Enough for a method, and a path up to the end of the agent's name.
pub(super) const LENGTH: usize = 256;

/// `head` is the start of an HTTP request.
pub(super) fn agent(head: &[u8], fleet: &Fleet) -> Option<Agent> {
    let path = head.split(|&byte| byte == b' ').nth(1)?;
    let name = path.strip_prefix(b"/agents/")?.split(|&byte| byte == b'/').next()?;
    fleet.agent(str::from_utf8(name).ok()?)
}
