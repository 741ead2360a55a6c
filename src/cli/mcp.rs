//! `purser mcp`. The client's session is with this process, so it survives a restart of the daemon.

use std::cell::RefCell;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use futures_util::future::{LocalBoxFuture, OptionFuture, Shared};
use futures_util::stream::{self, LocalBoxStream};
use futures_util::{FutureExt, StreamExt};
use purser_daemon::api::methods::{Folder, ProjectsEnter};
use purser_daemon::api::{Control, Mcp};
use purser_mcp::remote::Channels;
use purser_mcp::{Caller, Request, Server, notice};
use purser_wire::Unanswered;
use purser_wire::payload::mcp::{Answer, McpError};
use purser_wire::tags::Exchange;
use serde_json::Value;
use tokio::sync::{Mutex, watch};
use tokio::time::{Instant, sleep, timeout};
use url::Url;

use super::daemon::Address;
use super::project;
use crate::config::Search;
use crate::stdio;

/// How long a request waits for a stopped daemon to come back.
const RECONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a request waits for systemd to restart a dead daemon, which takes 2 s, before this
/// process starts one itself.
const SERVICE_RESTART_WAIT: Duration = Duration::from_secs(4);
/// How long the handshake waits for a single tool to start. Claude Code waits 25 s for a server.
const START_WAIT: Duration = Duration::from_secs(20);
/// How long a client may take to list its roots. Its requests wait meanwhile.
const ROOTS_WAIT: Duration = Duration::from_secs(10);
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

/// The connection to the daemon, or why there is none.
type Link = Result<Connection, String>;

#[derive(Clone)]
struct Connection {
    server: Channels,
    daemon: Control,
    /// The daemon's name for this client, if its first root is to be its project.
    client: Option<u64>,
}

impl Connection {
    async fn enter(&self, folder: Option<Folder>) {
        let Some(client) = self.client else { return };
        if let Err(why) = self.daemon.all(ProjectsEnter { client, folder }).await {
            project::report_none(&why.to_string());
        }
    }
}

pub(super) async fn run(Args { agent, tool }: Args, config: Option<&Path>) -> Result<()> {
    // Editors run this command in repositories that may be untrusted, so ignore a config there.
    let address = Address::of(config, Search::SkipWorkingFolder)?.for_agent(&agent);
    super::up::ensure_running(&address).await?;
    let (starter, here) = (Rc::new(Mutex::new(address.clone())), project::working_folder());
    let root = Rc::<RefCell<Option<Folder>>>::default();
    let connect = {
        let (agent, tool, here, root) = (agent.clone(), tool.clone(), here.clone(), root.clone());
        async move || -> Result<_> {
            let daemon = address.connect().await?;
            let open = daemon.mcp(agent.clone(), tool.clone(), here.clone()).await?;
            let client = open.no_project.as_ref().map(|it| it.client);
            let connection = Connection { server: open.server.clone(), daemon, client };
            let root = root.borrow().clone();
            if root.is_some() {
                connection.enter(root).await;
            }
            Ok((connection, open))
        }
    };
    let (connection, open) = connect().await?;
    if let Some(tool) = &tool {
        // A client reads the instructions only once, and they come with the tool's lists.
        let daemon = &connection.daemon;
        super::trial::await_start(daemon, &agent, tool, here.as_ref(), START_WAIT, |row| {
            row.listed
        })
        .await?;
    }
    let (link, current) = watch::channel(Ok(connection));
    actix::spawn(stay_connected(connect, open, link));
    let server = Rc::new(Reconnecting { link: current, starter, root, moved: RefCell::default() });
    Ok(stdio::serve(server).await?)
}

async fn stay_connected(
    connect: impl AsyncFn() -> Result<(Connection, Mcp)>,
    mut open: Mcp,
    link: watch::Sender<Link>,
) {
    loop {
        open.closed().await;
        let mut why = "the daemon has stopped".to_owned();
        open = loop {
            link.send_modify(|link| *link = Err(why));
            sleep(RETRY_AFTER).await;
            match connect().await {
                Ok((connection, open)) => {
                    link.send_modify(|link| *link = Ok(connection));
                    break open;
                }
                Err(error) => why = format!("{error:#}"),
            }
        };
    }
}

/// The first folder in a result of `roots/list`.
fn first_root(result: &[u8]) -> Option<Folder> {
    let result: Value = serde_json::from_slice(result).ok()?;
    let uri = Url::parse(result["roots"][0]["uri"].as_str()?).ok()?;
    project::folder(&Some(uri).filter(|it| it.scheme() == "file")?.to_file_path().ok()?)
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
    /// The client's first root, if that is its project.
    root: Rc<RefCell<Option<Folder>>>,
    /// Resolves once the daemon knows the roots that were last asked for.
    moved: RefCell<Option<Shared<LocalBoxFuture<'static, ()>>>>,
}

impl Reconnecting {
    /// Whether the project comes from the client's roots. It does if a tool needs a project and the
    /// working folder cannot be one.
    fn follows_roots(&self) -> bool {
        self.moved.borrow().is_some()
            || self.link.borrow().as_ref().is_ok_and(|link| link.client.is_some())
    }

    /// Makes the first root in `answer` the project.
    fn follow(&self, answer: impl Future<Output = Answer> + 'static) {
        let (earlier, root, link) = (self.moved.take(), self.root.clone(), self.link.clone());
        let moved = async move {
            let (answer, _) =
                tokio::join!(timeout(ROOTS_WAIT, answer), OptionFuture::from(earlier));
            let Ok(Ok(roots)) = answer else {
                return project::report_none("the client did not list its roots");
            };
            let folder = first_root(&roots);
            root.replace(folder.clone());
            let link = link.borrow().clone();
            if let Ok(connection) = link {
                connection.enter(folder).await;
            }
        };
        let moved = moved.boxed_local().shared();
        actix::spawn(moved.clone());
        self.moved.replace(Some(moved));
    }
}

impl Server for Reconnecting {
    fn request(&self, request: Request) -> LocalBoxFuture<'static, Answer> {
        // A client of the new generation can be asked only during a request.
        let is_unasked = self.moved.borrow().is_none() && self.follows_roots();
        if let Some(roots) = request.caller.as_ref().filter(|_| is_unasked).and_then(Caller::roots)
        {
            self.follow(roots);
        }
        let (mut link, starter) = (self.link.clone(), self.starter.clone());
        let moved = OptionFuture::from(self.moved.borrow().clone());
        async move {
            moved.await;
            if timeout(SERVICE_RESTART_WAIT, link.wait_for(Result::is_ok)).await.is_err() {
                replace_if_dead(&starter).await?;
                timeout(RECONNECT_TIMEOUT - SERVICE_RESTART_WAIT, link.wait_for(Result::is_ok))
                    .await
                    .ok();
            }
            let server = link.borrow_and_update().clone().map_err(McpError::internal)?.server;
            let mut answer = server.request(request.clone()).await;
            // Only a subscription is sent again to the next daemon. Other requests must not run
            // twice.
            while request.exchange == Exchange::Watch
                && is_cut_off(&answer)
                && link.changed().await.is_ok()
            {
                let Ok(Connection { server, .. }) = link.borrow_and_update().clone() else {
                    continue;
                };
                answer = renew(&server, &request).await;
            }
            answer
        }
        .boxed_local()
    }

    fn roots_changed(&self, ask: &dyn Fn() -> LocalBoxFuture<'static, Answer>) {
        if self.follows_roots() {
            self.follow(ask());
        }
    }

    fn notifications(&self) -> LocalBoxStream<'static, Bytes> {
        let mut link = self.link.clone();
        let present = link.borrow_and_update().clone().map(|link| link.server.notifications());
        // A daemon that comes back may have other tools.
        let later = stream::unfold(link, async |mut link| {
            link.changed().await.ok()?;
            let server = link.borrow_and_update().clone();
            Some((
                server.map(|Connection { server, .. }| {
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
