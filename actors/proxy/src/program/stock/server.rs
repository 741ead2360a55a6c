//! A stock MCP server. Callers see one server, although its process is restarted from time to time.

use std::future::ready;
use std::net::SocketAddr;
use std::rc::{Rc, Weak};

use bytes::Bytes;
use futures_util::future::LocalBoxFuture;
use futures_util::stream::{self, LocalBoxStream};
use futures_util::{FutureExt, StreamExt};
use purser_mcp::client::Client;
use purser_mcp::{Request, Server};
use purser_wire::Reader;
use purser_wire::payload::mcp::{Answer, McpError};
use tokio::sync::watch;

use super::secrets::Secrets;
use crate::process::{Exit, ExitWatch, Launch, LaunchError, Pipes};
use crate::program::tool::Tool;

pub(super) enum Transport {
    Stdio,
    Http(SocketAddr, String),
}

pub(super) struct StockServer {
    this: Weak<Self>,
    launch: Launch,
    transport: Transport,
    /// The URI of its only root, if it has a project.
    root: Option<String>,
    secrets: Rc<Secrets>,
    exit_watch: ExitWatch,
    /// The latest process, and the generation of the secrets that it was started with.
    latest: watch::Sender<Option<(u64, Tool)>>,
}

impl StockServer {
    pub(super) fn create(
        launch: Launch,
        transport: Transport,
        root: Option<String>,
        secrets: Rc<Secrets>,
        exit_watch: ExitWatch,
    ) -> Rc<dyn Server> {
        let latest = watch::Sender::new(None);
        Rc::new_cyclic(|this: &Weak<Self>| Self {
            this: this.clone(),
            launch,
            transport,
            root,
            secrets,
            exit_watch,
            latest,
        })
    }

    fn running(&self) -> Result<Tool, McpError> {
        let generation = self.secrets.generation();
        if let Some((of, tool)) = &*self.latest.borrow()
            && *of == generation
            && !tool.client.ended_at_old_handshake()
        {
            return Ok(tool.clone());
        }
        let environment = self.secrets.environment().filter(|_| self.exit_watch.exit().is_none());
        let stopping = || McpError::new(McpError::UNDELIVERED, "the container is stopping");
        let tool = self.start(&environment.ok_or_else(stopping)?).map_err(|error| {
            self.launch.output.print(error.to_string().as_bytes());
            self.exit_watch.end(LaunchError::EXIT);
            McpError::internal(error)
        })?;
        if let Some((_, earlier)) = self.latest.send_replace(Some((generation, tool.clone()))) {
            tool.client.inherit(&earlier.client);
        }
        actix::spawn(self.supervise(tool.clone()));
        Ok(tool)
    }

    fn start(&self, environment: &[(String, String)]) -> Result<Tool, LaunchError> {
        let output = self.launch.output.clone();
        let (process, client) = match &self.transport {
            Transport::Stdio => {
                let (process, Pipes { stdin, stdout }) = self.launch.start_piped(environment)?;
                let stdout = stdout.into_nonblocking_fd().and_then(Reader::new);
                let (stdout, output) =
                    (stdout.map_err(|it| self.launch.start_error(it))?, output.clone());
                (process, Client::stdio(stdout, stdin, move |noise| output.print(noise)))
            }
            Transport::Http(address, path) => {
                (self.launch.start(environment)?, Client::http(*address, path))
            }
        };
        self.root.iter().for_each(|uri| client.set_root(uri));
        Ok(Tool { client, process, output })
    }

    /// Reports the process's exit as the program's, unless a feed, a sleep or the handshake caused
    /// it.
    fn supervise(&self, tool: Tool) -> impl Future<Output = ()> + use<> {
        let (init, exit_watch) = (self.launch.init.clone(), self.exit_watch.clone());
        let (secrets, generation) = (self.secrets.clone(), self.secrets.generation());
        async move {
            let exit = tool.gone().await;
            tool.client.close();
            tool.client.handshake_ended().await;
            if secrets.generation() == generation && !tool.client.ended_at_old_handshake() {
                exit_watch.end(exit.unwrap_or(Exit::KILLED));
                init.kill_all().await;
            }
        }
    }
}

impl Server for StockServer {
    fn request(&self, request: Request) -> LocalBoxFuture<'static, Answer> {
        let (this, tool) = match self.running() {
            Ok(tool) => (self.this.clone(), tool),
            Err(error) => return ready(Err(error)).boxed_local(),
        };
        Box::pin(async move {
            match (tool.request(request.clone()).await, this.upgrade()) {
                // A request is not sent before the handshake succeeds, so this retry cannot run it
                // twice.
                (Err(_), Some(this)) if tool.client.ended_at_old_handshake() => {
                    this.running()?.request(request).await
                }
                (answer, _) => answer,
            }
        })
    }

    fn notifications(&self) -> LocalBoxStream<'static, Bytes> {
        let mut latest = self.latest.subscribe();
        latest.mark_changed();
        let of_each_process = stream::unfold(latest, async |mut latest| {
            latest.changed().await.ok()?;
            let notifications = latest.borrow().as_ref().map(|(_, tool)| tool.notifications());
            Some((stream::iter(notifications).flatten(), latest))
        });
        of_each_process.flatten().boxed_local()
    }
}
