//! What an agent lends to one run of a transient tool: a `fuse_serve` for each of the tool's mounts.
//!
//! They are opened anew for each run, so the files and locks that a tool held go when it does.

use std::rc::Rc;

use bytes::Bytes;
use purser_wire::payload::fuse::ask::Ask;
use purser_wire::payload::fuse::op::Op;
use purser_wire::payload::fuse::{self, FileKind, Serve, ServeRun};
use purser_wire::payload::{Failure, outcome, tagged, tagged_json};
use purser_wire::{Client, Responder, Scope, tags};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use crate::blueprint::Blueprint;
use crate::config::Placement;
use crate::fault::{Cause, Fault};
use crate::provider::Providers;
use crate::template::TemplateMount;

/// How many asks of one mount may be between the agent and the tool. It bounds the answers that a
/// tool can make either of them, or the daemon, hold.
const IN_FLIGHT: usize = 32;

/// An agent's run.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Lender {
    pub(crate) placement: Placement,
    pub(crate) run: String,
}

/// In the order of the template's mounts. Dropping it closes their link, which ends them.
#[derive(Default)]
pub(crate) struct Loans {
    loans: Vec<Rc<Loan>>,
    connection: Option<Client>,
}

struct Loan {
    scope: Scope,
    /// For a file mount, the file's name in the folder that is served.
    only: Option<String>,
    room: Semaphore,
}

impl Loans {
    /// They get a link of their own, so that a slow tool holds up nothing else of the agent's.
    pub(crate) async fn open(
        providers: &Providers,
        lender: Option<Lender>,
        tool: &Blueprint,
    ) -> Result<Self, Fault> {
        let mut loans = Self::default();
        let Some(lender) = lender.filter(|_| tool.template.mounts().next().is_some()) else {
            return Ok(loans);
        };
        let connection = loans.connection.insert(providers.connect(&lender.placement).await?);
        for (kind, mount) in tool.template.mounts() {
            let opened = timeout(tool.start_timeout, Loan::open(connection, &lender, kind, mount));
            let loan = opened.await.unwrap_or_else(|_| Err("the agent does not answer".into()));
            let refused = |why| {
                Failure::new(
                    "mount",
                    format!("nothing can be mounted at {}: {why}", mount.tool_path),
                )
            };
            loans.loans.push(Rc::new(loan.map_err(|why| Cause::Failed(refused(why)))?));
        }
        Ok(loans)
    }

    /// Answers an ask of the tool's run. One that is not the tool's to make gets a bare finish.
    pub(crate) fn ask(&self, tag: u8, body: Bytes, responder: Responder) {
        let Some((loan, request)) = self.route(tag, body) else { return };
        actix::spawn(async move {
            let _room = loan.room.acquire().await;
            if let Ok(answer) = loan.scope.open(request).one().await {
                responder.answer_flushed(answer).await;
            }
        });
    }

    fn route(&self, tag: u8, body: Bytes) -> Option<(Rc<Loan>, Bytes)> {
        let (id, ask) = fuse::off_run(body).filter(|(_, ask)| ask.len() <= fuse::MAX_ASK)?;
        let loan = self.loans.get(id.parse::<usize>().ok()?)?;
        let request = match (&loan.only, tag) {
            (None, _) => tagged(tag, &ask),
            (Some(name), fuse::EXTENDED) => Op::decode(&ask)?.about_file(name)?.encode(),
            (Some(name), _) => Ask::decode(tag, ask)?.about_file(name)?.encode()?,
        };
        Some((loan.clone(), request))
    }
}

impl Drop for Loans {
    fn drop(&mut self) {
        self.connection.iter().for_each(Client::close);
    }
}

impl Loan {
    async fn open(
        provider: &Client,
        lender: &Lender,
        kind: FileKind,
        mount: &TemplateMount,
    ) -> Result<Self, String> {
        let (path, only) = match mount.agent_path.split().filter(|_| kind == FileKind::File) {
            Some((folder, name)) => (folder, Some(name.to_owned())),
            None => (mount.agent_path.clone(), None),
        };
        let request =
            ServeRun { id: lender.run.clone(), serve: Serve { path, only: only.clone() } };
        let (scope, mut events) = provider.open(tagged_json(tags::provider::FUSE_SERVE, &request));
        let answer = events.next_response().await.ok_or("the agent's provider lends no files")?;
        match outcome::decode(&answer) {
            Ok(_) => Ok(Self { scope, only, room: Semaphore::new(IN_FLIGHT) }),
            Err(failure) if failure == Failure::missing() => {
                Err("the agent's run has ended".into())
            }
            Err(failure) => Err(failure.to_string()),
        }
    }
}
