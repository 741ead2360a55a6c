//! A tool counts as deployed once it has listed its tools.

use std::pin::pin;
use std::time::Duration;

use bytes::Bytes;
use purser_wire::payload::mcp::{McpError, decode_answer};
use purser_wire::tags::Exchange;
use tokio::time::timeout;

use super::listing::{self, Listing};
use crate::fault::Cause;
use crate::run::{Outcome, Run, Work};

/// A program that cannot list its tools is most often dying, and how it died is the better reason.
const EXIT_WAIT: Duration = Duration::from_secs(1);

/// Asks for the first page at once, so that it is ahead of any call. If no list comes, the run is
/// ended with the reason. Time spent waiting for a key does not count against `patience`.
pub(super) fn first_listing(run: Run, patience: Duration) -> impl Future<Output = Option<Listing>> {
    let ask = |run: &Run, params| {
        run.submit(Work::Exchange { exchange: Exchange::ListTools, params, caller: None })
    };
    let mut first = Some(ask(&run, Bytes::from_static(b"null")));
    async move {
        run.opened().await.ok()?;
        let mut fetch = pin!(listing::fetch(Exchange::ListTools, async |params| {
            match first.take().unwrap_or_else(|| ask(&run, params)).outcome().await {
                Outcome::Answered(answer) => decode_answer(&answer),
                Outcome::Refused(why) => Err(McpError::internal(why)),
                Outcome::Undelivered | Outcome::Lost => Err(McpError::internal("it ended")),
            }
        }));
        let why = loop {
            match timeout(patience, &mut fetch).await {
                Ok(Ok(listing)) => return Some(listing),
                Ok(Err(error)) => {
                    timeout(EXIT_WAIT, run.ended()).await.err()?;
                    break Cause::NotListed(error);
                }
                Err(_) if run.status().waiting.is_some() => {}
                Err(_) => break Cause::Silent(patience),
            }
        };
        run.stop(why, Some(Duration::ZERO));
        None
    }
}
