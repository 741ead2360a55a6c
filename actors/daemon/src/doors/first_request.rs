//! Reads the head of a new connection's first request, so that the connection can move to the thread
//! of the agent that it names before hyper or the WebSocket library has it.

use crate::fleet::Fleet;
use crate::fleet::agent::Agent;

/// A connection with a longer head stays on the main thread.
pub(super) const LENGTH: usize = 4 << 10;

const MAX_HEADERS: usize = 64;

/// The agent in the path, and the `Authorization` header, which is empty if there is none.
pub(super) fn read<'a>(head: &'a [u8], fleet: &Fleet) -> Option<(Agent, &'a [u8])> {
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut request = httparse::Request::new(&mut headers);
    request.parse(head).ok()?;
    let agent = fleet.agent(request.path?.strip_prefix("/agents/")?.split('/').next()?)?;
    let header = request.headers.iter().find(|it| it.name.eq_ignore_ascii_case("authorization"));
    Some((agent, header.map_or(&[], |it| it.value)))
}
