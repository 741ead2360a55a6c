//! A run's first listing. A tool counts as deployed once it has listed its tools. Its other lists
//! are requested at the same time, so that a rotating secret is locked only once.

use std::pin::{Pin, pin};
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::{join_all, maybe_done};
use purser_mcp::Request;
use purser_mcp::raw::Object;
use purser_wire::payload::mcp::{Answer, McpError, decode_answer};
use purser_wire::tags::Exchange;
use tokio::time::timeout;

use super::catalog::{LISTS, Offer};
use super::listing::{self, Listing};
use crate::run::fault::Cause;
use crate::run::{Outcome, Run, Work};

/// A program that fails to list its tools is usually about to exit, and its exit is the more useful
/// error. This is how long to wait for that.
const EXIT_WAIT: Duration = Duration::from_secs(1);

/// How long the other lists may take once the tools are listed. One that is late is fetched when a
/// client asks for it.
const OTHERS_WAIT: Duration = Duration::from_secs(2);

/// Instructions are cut to this many bytes, since they go into every client's context.
const MAX_INSTRUCTIONS: usize = 32 << 10;

const NO_PARAMS: Bytes = Bytes::from_static(b"null");

/// Fetches a new run's lists. The requests are sent before this returns, so that they precede any call.
/// If no list of tools comes, it stops the run with the reason. Time spent waiting for a secret or for
/// `purser login` does not count against `limit`.
pub(super) fn first_listing(run: Run, limit: Duration) -> impl Future<Output = Option<Offer>> {
    let [tools, others @ ..] = LISTS.map(|(exchange, _)| fetch(&run, exchange).boxed_local());
    let description = ask(&run, Exchange::Describe, NO_PARAMS);
    async move {
        let mut offer = Offer::default();
        offer.lists[0] = Some(await_tools(&run, tools, limit).await?);
        let (mut others, mut description) = (others.map(maybe_done), pin!(maybe_done(description)));
        let rest = async { tokio::join!(join_all(&mut others), &mut description) };
        timeout(OTHERS_WAIT, rest).await.ok();

        for (cached, list) in offer.lists[1..].iter_mut().zip(&mut others) {
            *cached = Pin::new(list).take_output().and_then(Result::ok);
        }
        let description = description.take_output().and_then(Result::ok).unwrap_or_default();
        let description = Object::parse(&description).unwrap_or_default();
        let instructions = description.get::<String>("instructions").filter(|it| !it.is_empty());
        offer.instructions =
            instructions.map(|it| it[..it.floor_char_boundary(MAX_INSTRUCTIONS)].into());
        let capabilities = description.object("capabilities").unwrap_or_default();
        offer.has_silent_resources =
            capabilities.object("resources").is_some_and(|it| it.get("listChanged") != Some(true));
        Some(offer)
    }
}

async fn await_tools(
    run: &Run,
    mut tools: impl Future<Output = Result<Listing, McpError>> + Unpin,
    limit: Duration,
) -> Option<Listing> {
    run.opened().await.ok()?;
    let why = loop {
        match timeout(limit, &mut tools).await {
            Ok(Ok(listing)) => return Some(listing),
            Ok(Err(error)) if error.asks_for_login() => break Cause::NotListed(error),
            Ok(Err(error)) => {
                timeout(EXIT_WAIT, run.ended()).await.err()?;
                break Cause::NotListed(error);
            }
            Err(_) if run.status().waiting.is_some() || run.status().is_followed() => {}
            Err(_) => break Cause::StartTimeout(limit),
        }
    };
    run.stop(why, Some(Duration::ZERO));
    None
}

/// The first page is asked for before this returns.
fn fetch(run: &Run, exchange: Exchange) -> impl Future<Output = Result<Listing, McpError>> + use<> {
    let (run, mut first) = (run.clone(), Some(ask(run, exchange, NO_PARAMS)));
    listing::fetch(exchange, None, Some(run.span().clone()), async move |params| {
        first.take().unwrap_or_else(|| ask(&run, exchange, params)).await
    })
}

pub(super) fn ask(
    run: &Run,
    exchange: Exchange,
    params: Bytes,
) -> impl Future<Output = Answer> + use<> {
    let pending =
        run.submit(Work::Exchange { request: Request::plain(exchange, params), caller: None });
    pending.outcome().map(|outcome| match outcome {
        Outcome::Answered(answer) => decode_answer(&answer),
        Outcome::Refused(why) => Err(McpError::internal(why)),
        Outcome::Undelivered | Outcome::Lost => Err(McpError::internal("the container ended")),
    })
}
