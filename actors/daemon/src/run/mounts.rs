//! The live mounts of an agent's files in one run of a transient tool. Each is a `fuse_serve` scope
//! on the agent's provider.
//!
//! They are opened again for each run, so a tool's open files and locks are released when it ends.

use std::rc::Rc;

use bytes::Bytes;
use purser_wire::payload::fuse::ask::Ask;
use purser_wire::payload::fuse::op::Op;
use purser_wire::payload::fuse::{self, FileKind, Serve, ServeRun};
use purser_wire::payload::{Failure, outcome, tagged, tagged_json};
use purser_wire::{Client, Responder, Scope, tags};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use crate::base::config::Placement;
use crate::base::template::TemplateMount;
use crate::resources::blueprint::Blueprint;
use crate::resources::provider::Providers;
use crate::run::fault::{Cause, Fault};

/// How many requests one mount may have in flight. This bounds the memory that a tool can make the
/// agent or the daemon spend on answers.
const IN_FLIGHT: usize = 32;

/// The agent's run whose files are mounted.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct MountSource {
    pub(crate) placement: Placement,
    pub(crate) run: String,
}

/// A run's mounts, in the template's order. Dropping this closes their link, which ends them.
#[derive(Default)]
pub(crate) struct Mounts {
    mounts: Vec<Rc<Mount>>,
    connection: Option<Client>,
}

struct Mount {
    scope: Scope,
    /// For a file mount, the file's name in the folder that is served.
    only: Option<String>,
    in_flight: Semaphore,
}

impl Mounts {
    /// Opens the mounts on a link of their own, so that a slow tool does not delay the agent's
    /// traffic.
    pub(crate) async fn open(
        providers: &Providers,
        source: Option<MountSource>,
        tool: &Blueprint,
    ) -> Result<Self, Fault> {
        let mut mounts = Self::default();
        let Some(source) = source.filter(|_| tool.template.mounts().next().is_some()) else {
            return Ok(mounts);
        };
        let connection = mounts.connection.insert(providers.connect(&source.placement).await?);
        for (kind, paths) in tool.template.mounts() {
            let opened = timeout(tool.start_timeout, Mount::open(connection, &source, kind, paths));
            let mount = opened.await.unwrap_or_else(|_| Err("the agent does not answer".into()));
            let refused = |why| {
                Failure::new(
                    "mount",
                    format!("nothing can be mounted at {}: {why}", paths.tool_path),
                )
            };
            mounts.mounts.push(Rc::new(mount.map_err(|why| Cause::Failed(refused(why)))?));
        }
        Ok(mounts)
    }

    /// Relays one of the tool's file requests. One that is not allowed ends with no answer.
    pub(crate) fn ask(&self, tag: u8, body: Bytes, responder: Responder) {
        let Some((mount, request)) = self.route(tag, body) else { return };
        actix::spawn(async move {
            let _permit = mount.in_flight.acquire().await;
            if let Ok(answer) = mount.scope.open(request).one().await {
                responder.answer_flushed(answer).await;
            }
        });
    }

    fn route(&self, tag: u8, body: Bytes) -> Option<(Rc<Mount>, Bytes)> {
        let (id, ask) = fuse::off_run(body).filter(|(_, ask)| ask.len() <= fuse::MAX_ASK)?;
        let mount = self.mounts.get(id.parse::<usize>().ok()?)?;
        let request = match (&mount.only, tag) {
            (None, _) => tagged(tag, &ask),
            (Some(name), fuse::EXTENDED) => Op::decode(&ask)?.about_file(name)?.encode(),
            (Some(name), _) => Ask::decode(tag, ask)?.about_file(name)?.encode()?,
        };
        Some((mount.clone(), request))
    }
}

impl Drop for Mounts {
    fn drop(&mut self) {
        self.connection.iter().for_each(Client::close);
    }
}

impl Mount {
    async fn open(
        provider: &Client,
        source: &MountSource,
        kind: FileKind,
        paths: &TemplateMount,
    ) -> Result<Self, String> {
        let (path, only) = match paths.agent_path.split().filter(|_| kind == FileKind::File) {
            Some((folder, name)) => (folder, Some(name.to_owned())),
            None => (paths.agent_path.clone(), None),
        };
        let request =
            ServeRun { id: source.run.clone(), serve: Serve { path, only: only.clone() } };
        let (scope, mut events) = provider.open(tagged_json(tags::provider::FUSE_SERVE, &request));
        let answer =
            events.next_response().await.ok_or("the agent's provider does not serve mounts")?;
        match outcome::decode(&answer) {
            Ok(_) => Ok(Self { scope, only, in_flight: Semaphore::new(IN_FLIGHT) }),
            Err(failure) if failure == Failure::missing() => {
                Err("the agent's run has ended".into())
            }
            Err(failure) => Err(failure.to_string()),
        }
    }
}
