//! `purser mcp`. The client's session is with this process, so it outlasts a restart of the daemon.

use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use futures_util::future::LocalBoxFuture;
use futures_util::stream::{self, LocalBoxStream};
use futures_util::{FutureExt, StreamExt};
use purser_daemon::api::{Control, Responses};
use purser_mcp::remote::Channels;
use purser_mcp::{Request, Server, front, notice};
use purser_wire::Unanswered;
use purser_wire::payload::mcp::{Answer, McpError};
use purser_wire::tags::Exchange;
use tokio::sync::{Mutex, watch};
use tokio::time::{Instant, sleep, timeout};

use super::daemon::Address;
use crate::config::Search;

/// How long a request waits for a daemon that has gone to come back.
const PATIENCE: Duration = Duration::from_secs(30);
/// How long a request leaves the restart of a dead daemon to a service manager, which takes 2 s.
const HEAD_START: Duration = Duration::from_secs(4);
const RETRY_AFTER: Duration = Duration::from_millis(200);
/// For how long, and how often, a new daemon is asked for a subscription that the last one had.
const RENEWAL_TIME: Duration = Duration::from_secs(5 * 60);
const RENEW_AFTER: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub(super) struct Args {
    /// The agent whose tools are served
    agent: String,
}

/// The daemon's server, or why there is none.
type Link = Result<Channels, String>;

pub(super) async fn run(Args { agent }: Args, config: Option<&Path>) -> Result<()> {
    // Editors start this inside repositories that nobody has read.
    let address = Address::of(config, Search::SkipWorkingFolder)?;
    super::up::ensure(&address).await?;
    let starter = Rc::new(Mutex::new(address.clone()));
    let connect =
        async move || -> Result<_> { Ok(address.connect().await?.mcp(agent.clone()).await?) };
    let (server, open) = connect().await?;
    let (link, current) = watch::channel(Ok(server));
    actix::spawn(stay_connected(connect, open, link));
    let server = Rc::new(Reconnecting { link: current, starter });
    Ok(front::serve_stdio(server, tokio::io::stdin(), tokio::io::stdout()).await?)
}

async fn stay_connected(
    connect: impl AsyncFn() -> Result<(Channels, Responses<()>)>,
    mut open: Responses<()>,
    link: watch::Sender<Link>,
) {
    loop {
        while let Ok(Some(())) = open.next().await {}
        let mut why = "the daemon has stopped".to_owned();
        open = loop {
            link.send_modify(|link| *link = Err(why));
            sleep(RETRY_AFTER).await;
            match connect().await {
                Ok((server, open)) => {
                    link.send_modify(|link| *link = Ok(server));
                    break open;
                }
                Err(error) => why = format!("{error:#}"),
            }
        };
    }
}

/// Starts a daemon in place of one that died. One that was stopped is meant to stay so.
async fn replace_if_dead(starter: &Mutex<Address>) -> Result<(), McpError> {
    let address = starter.lock().await;
    if Control::was_stopped(&address.paths.state_dir) {
        return Ok(());
    }
    super::up::ensure(&address).await.map_err(|error| McpError::internal(format!("{error:#}")))
}

fn is_cut_off(answer: &Answer) -> bool {
    *answer == Err(McpError::internal(Unanswered::Ended))
}

/// A new daemon refuses a subscription until its tool has started, and no client would hear of that.
async fn renew(server: &Channels, subscription: &Request) -> Answer {
    let start = Instant::now();
    loop {
        let answer = server.request(subscription.clone()).await;
        if is_cut_off(&answer) || start.elapsed() > RENEWAL_TIME {
            return answer;
        }
        sleep(RENEW_AFTER).await;
    }
}

struct Reconnecting {
    link: watch::Receiver<Link>,
    /// Requests take turns with it, so that they start one daemon between them.
    starter: Rc<Mutex<Address>>,
}

impl Server for Reconnecting {
    fn request(&self, request: Request) -> LocalBoxFuture<'static, Answer> {
        let (mut link, starter) = (self.link.clone(), self.starter.clone());
        async move {
            if timeout(HEAD_START, link.wait_for(Result::is_ok)).await.is_err() {
                replace_if_dead(&starter).await?;
                timeout(PATIENCE - HEAD_START, link.wait_for(Result::is_ok)).await.ok();
            }
            let server = link.borrow_and_update().clone().map_err(McpError::internal)?;
            let mut answer = server.request(request.clone()).await;
            // A subscription is made anew with the next daemon. Nothing else is sent twice.
            while request.exchange == Exchange::Watch
                && is_cut_off(&answer)
                && link.changed().await.is_ok()
            {
                let Ok(server) = link.borrow_and_update().clone() else { continue };
                answer = renew(&server, &request).await;
            }
            answer
        }
        .boxed_local()
    }

    fn notifications(&self) -> LocalBoxStream<'static, Bytes> {
        let mut link = self.link.clone();
        let present = link.borrow_and_update().clone().map(|server| server.notifications());
        // A daemon that comes back may have other tools.
        let later = stream::unfold(link, async |mut link| {
            link.changed().await.ok()?;
            let server = link.borrow_and_update().clone();
            Some((
                server.map(|server| {
                    stream::iter(notice::missed()).chain(server.notifications()).boxed_local()
                }),
                link,
            ))
        });
        stream::iter([present])
            .chain(later)
            .flat_map(|server| stream::iter(server).flatten())
            .boxed_local()
    }
}
