//! The client's side of the API.

use std::io;
use std::marker::PhantomData;
use std::path::Path;

use futures_util::StreamExt;
use futures_util::future::LocalBoxFuture;
use purser_mcp::remote::Channels;
use purser_wire::payload::{Failure, outcome, tagged_json};
use purser_wire::tags::Channel;
use purser_wire::{Client, Event, Events, Link, Replies, Scope};
use serde::de::DeserializeOwned;

use super::methods::{AgentsMcp, ExecEvent, Folder, Method, NoProject};
use super::service::Service;
use super::{ControlSocket, Envelope, exec_tags, mcp_tags};
use crate::base::config::AgentName;
use crate::fleet::state_folder::StateFolder;

#[derive(Clone)]
pub struct Control(Client);

impl Control {
    /// Serves the methods of the vault and the state in this process, for when no daemon is up.
    pub fn without_daemon(state: StateFolder) -> Self {
        let (near, far) = Link::pair();
        actix::spawn(Service::new(state.vault, state.store, None).serve(far));
        Self::new(near)
    }

    pub(crate) fn new(link: Link) -> Self {
        Self(Client::start(link))
    }

    /// Connects to the daemon of a state folder. `None` if none is up. Calls to the tools of `agent`
    /// are faster on this connection, since the daemon serves it on that agent's thread.
    pub fn connect<'a>(
        state_dir: &'a Path,
        agent: Option<&'a str>,
    ) -> LocalBoxFuture<'a, io::Result<Option<Self>>> {
        Box::pin(async move {
            let agent = agent.and_then(|name| name.parse::<AgentName>().ok());
            let path = agent.map(|agent| format!("agents/{agent}")).unwrap_or_default();
            match ControlSocket::connect(state_dir).await {
                Ok(stream) => {
                    let (reader, writer) = purser_wire::split(stream)?;
                    let stream = tokio::io::join(reader, writer);
                    let link =
                        Link::dial_websocket(&format!("ws://localhost/{path}"), stream).await?;
                    Ok(Some(Self::new(link)))
                }
                Err(error)
                    if matches!(
                        error.kind(),
                        io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused
                    ) =>
                {
                    Ok(None)
                }
                Err(error) => Err(error),
            }
        })
    }

    /// Whether the folder's last daemon shut down normally. A daemon that crashes leaves its socket
    /// behind.
    pub fn was_stopped(state_dir: &Path) -> bool {
        !ControlSocket::exists(state_dir)
    }

    /// Calls a method whose responses are read as they come.
    pub fn call<M: Method>(&self, params: M) -> Responses<M::Response> {
        let (scope, events) = self
            .0
            .open(tagged_json(0, &Envelope { method: M::NAME.to_owned(), params: Some(params) }));
        Responses { scope, events, response: PhantomData }
    }

    /// Calls a method and reads all its responses.
    pub async fn all<M: Method>(&self, params: M) -> Result<Vec<M::Response>, Failure> {
        let (all, ending) = self.call(params).gather().await;
        ending.map(|()| all)
    }

    pub async fn one<M: Method>(&self, params: M) -> Result<M::Response, Failure> {
        self.all(params).await?.pop().ok_or_else(mismatch)
    }

    /// Connects to the agent's tools, or to its one `tool` under that tool's own names.
    pub async fn mcp(
        &self,
        agent: String,
        tool: Option<String>,
        folder: Option<Folder>,
    ) -> Result<Mcp, Failure> {
        let mut open = self.call(AgentsMcp { agent, tool, folder });
        let no_project = open.next().await?.ok_or_else(mismatch)?;
        Ok(Mcp { server: Channels::new(open.scope.clone(), mcp_tags()), no_project, open })
    }
}

/// A connection to an agent's tools. Its project is open until it is dropped.
pub struct Mcp {
    pub server: Channels,
    pub no_project: Option<NoProject>,
    open: Responses<Option<NoProject>>,
}

impl Mcp {
    /// Resolves when the daemon exits.
    pub async fn closed(&mut self) {
        while let Ok(Some(_)) = self.open.next().await {}
    }
}

pub struct Responses<T> {
    scope: Scope,
    events: Events,
    response: PhantomData<T>,
}

impl Responses<ExecEvent> {
    /// Opens one of the exec channels, once the container is ready.
    pub fn open_exec(&self, channel: Channel, body: &[u8]) -> Replies {
        self.scope.open(exec_tags().request(channel, body))
    }
}

impl<T: DeserializeOwned> Responses<T> {
    /// All the responses, and the error that may have followed them.
    pub async fn gather(mut self) -> (Vec<T>, Result<(), Failure>) {
        let mut all = Vec::new();
        loop {
            match self.next().await {
                Ok(Some(response)) => all.push(response),
                ending => return (all, ending.map(drop)),
            }
        }
    }

    /// The next response, or `None` at the finish.
    pub async fn next(&mut self) -> Result<Option<T>, Failure> {
        loop {
            match self.events.next().await {
                Some(Event::Response(payload)) => {
                    return serde_json::from_slice(&outcome::decode(&payload)?)
                        .map(Some)
                        .map_err(|_| mismatch());
                }
                Some(Event::Finished) => return Ok(None),
                Some(_) => {}
                None => {
                    return Err(Failure::new("closed", "the daemon ended before it had answered"));
                }
            }
        }
    }
}

fn mismatch() -> Failure {
    Failure::new(
        "protocol",
        "cannot read the daemon's answer; if the daemon is from another release, restart it",
    )
}
