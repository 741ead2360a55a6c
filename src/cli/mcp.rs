//! `purser mcp`. The client's session is with this process, so it survives a restart of the daemon.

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

/// How long a request waits for a stopped daemon to come back.
const RECONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a request waits for systemd to restart a dead daemon, which takes 2 s, before this
/// process starts one itself.
const SERVICE_RESTART_WAIT: Duration = Duration::from_secs(4);
/// How long the handshake waits for a single tool to start. Claude Code waits 25 s for a server.
const START_WAIT: Duration = Duration::from_secs(20);
const RETRY_AFTER: Duration = Duration::from_millis(200);
/// For how long, and how often, a subscription is retried after the daemon has restarted.
const RENEWAL_TIME: Duration = Duration::from_secs(5 * 60);
const RENEW_AFTER: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub(super) struct Args {
    /// The agent whose tools are served
    agent: String,
    /// Serve only this tool, under its own names and instructions
    #[arg(long)]
    tool: Option<String>,
}

/// The daemon's server, or why there is none.
type Link = Result<Channels, String>;

pub(super) async fn run(Args { agent, tool }: Args, config: Option<&Path>) -> Result<()> {
    // Editors run this command in repositories that may be untrusted, so ignore a config there.
    let address = Address::of(config, Search::SkipWorkingFolder)?;
    super::up::ensure_running(&address).await?;
    if let Some(tool) = &tool {
        // A client reads the instructions only once, and they come with the tool's lists.
        let daemon = address.connect().await?;
        super::trial::await_start(&daemon, &agent, tool, START_WAIT, |row| row.listed).await?;
    }
    let starter = Rc::new(Mutex::new(address.clone()));
    let connect = async move || -> Result<_> {
        Ok(address.connect().await?.mcp_of(agent.clone(), tool.clone()).await?)
    };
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

/// Starts a new daemon if the last one crashed. One that was stopped on purpose stays stopped.
async fn replace_if_dead(starter: &Mutex<Address>) -> Result<(), McpError> {
    let address = starter.lock().await;
    if Control::was_stopped(&address.paths.state_dir) {
        return Ok(());
    }
    super::up::ensure_running(&address)
        .await
        .map_err(|error| McpError::internal(format!("{error:#}")))
}

fn is_cut_off(answer: &Answer) -> bool {
    *answer == Err(McpError::internal(Unanswered::Ended))
}

/// Retries a subscription. A new daemon refuses it until the tool has started, and the client would
/// not be told that its subscription was lost.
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
    /// Locked while a daemon is being started, so that concurrent requests start only one.
    starter: Rc<Mutex<Address>>,
}

impl Server for Reconnecting {
    fn request(&self, request: Request) -> LocalBoxFuture<'static, Answer> {
        let (mut link, starter) = (self.link.clone(), self.starter.clone());
        async move {
            if timeout(SERVICE_RESTART_WAIT, link.wait_for(Result::is_ok)).await.is_err() {
                replace_if_dead(&starter).await?;
                timeout(RECONNECT_TIMEOUT - SERVICE_RESTART_WAIT, link.wait_for(Result::is_ok))
                    .await
                    .ok();
            }
            let server = link.borrow_and_update().clone().map_err(McpError::internal)?;
            let mut answer = server.request(request.clone()).await;
            // Only a subscription is sent again to the next daemon. Other requests must not run
            // twice.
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
