//! The daemon's side of the API.

mod agents;
mod daemon;
mod definitions;
mod exec;
mod images;
mod jobs;
mod logins;
mod logs;
mod postgres;
mod projects;
mod providers;
mod sign_in;
mod state;
mod tools;
mod vault;

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::Stream;
use purser_wire::payload::secret::Secret;
use purser_wire::payload::{Failure, outcome, tagged_json};
use purser_wire::{Budget, Events, Link, Request, Scope, Server};
use rustix::net::{RecvFlags, recv};
use secrecy::ExposeSecret;
use serde_json::value::RawValue;
use tokio::io::Interest;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use self::logs::LogReads;
use super::methods::{Access, ContainersExec, Method, ProjectsEnter, VaultCapture};
use super::{Envelope, USAGE};
use crate::base::store::Store;
use crate::base::threads::Thread;
use crate::doors::api::account::{Account, Authority, MAX_REQUESTS};
use crate::doors::first_request;
use crate::fleet::Fleet;
use crate::fleet::tool::ApiClient;
use crate::resources::vault::Vault;

/// The pause after a failed `accept`, which usually means that descriptors have run out.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// How many large requests the control socket reads at a time. The others wait unread.
const LARGE_REQUESTS: usize = 4;

#[derive(Clone)]
pub(crate) struct Service {
    vault: Vault,
    store: Store,
    /// `None` where only the vault and the state are served.
    fleet: Option<Fleet>,
    account: Account,
    budget: Budget,
    log_reads: LogReads,
}

impl Service {
    /// A service with the operator's account.
    pub(crate) fn new(vault: Vault, store: Store, fleet: Option<Fleet>) -> Self {
        let budget = fleet.as_ref().map(|it| it.providers().budget().clone()).unwrap_or_default();
        let log_reads = LogReads::new(&budget);
        Self { vault, store, fleet, account: Account::Operator, budget, log_reads }
    }

    pub(crate) fn for_account(&self, account: Account) -> Self {
        Self { account, log_reads: self.log_reads.with_own_share(&self.budget), ..self.clone() }
    }

    /// Serves each tool under its own account, which lasts across the tool's containers.
    pub(crate) async fn serve_tools(self, mut tools: mpsc::UnboundedReceiver<ApiClient>) {
        while let Some(ApiClient { status, mut connections }) = tools.recv().await {
            let account = Account::of_tool(move || status.get().assignment.clone());
            let service = self.for_account(account);
            actix::spawn(async move {
                while let Some(link) = connections.recv().await {
                    actix::spawn(service.clone().serve(link));
                }
            });
        }
    }

    pub(crate) async fn listen(self, listener: UnixListener) {
        let large_requests = Arc::new(Semaphore::new(LARGE_REQUESTS));
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                tokio::time::sleep(ACCEPT_RETRY).await;
                continue;
            };
            actix::spawn(self.clone().serve_command(stream, large_requests.clone()));
        }
    }

    /// A link that names an agent is read and written on that agent's thread.
    async fn serve_command(self, stream: UnixStream, large_requests: Arc<Semaphore>) {
        let mut head = vec![0; first_request::LENGTH];
        let peek = || Ok(recv(&stream, &mut head[..], RecvFlags::PEEK)?.0);
        let length = stream.async_io(Interest::READABLE, peek).await.unwrap_or(0);
        let agent = self.fleet.as_ref().and_then(|it| first_request::read(&head[..length], it));
        let thread = agent.map_or_else(Thread::current, |(agent, _)| agent.thread);
        drop(head);
        let share = self.budget.share("a command's requests");
        let accept = async || {
            let link = Link::accept_throttled(stream, large_requests).await;
            link.map(|link| Server::start(link.metered(share)))
        };
        if let Ok(server) = thread.run(accept).await {
            self.answer_all(server).await;
        }
    }

    pub(crate) async fn serve(self, link: Link) {
        let server = match self.account {
            Account::Operator => Server::start(link),
            Account::Tool(_) => Server::start_paced(link),
        };
        self.answer_all(server).await;
    }

    async fn answer_all(self, mut server: Server) {
        while let Some(request) = server.next().await {
            actix::spawn(self.clone().request(request));
        }
    }

    async fn request(self, Request { payload, scope, events }: Request) {
        let Some((method, params)) = open_envelope(payload) else { return };
        if let Err(failure) = self.answer(&method, &params.into(), &scope, events).await {
            scope.respond(outcome::error(&failure));
        }
    }

    /// Only the operator may call a method that cannot be granted. The other methods check each
    /// target against the caller's grants.
    async fn answer(
        &self,
        method: &str,
        params: &RefCell<Bytes>,
        scope: &Scope,
        events: Events,
    ) -> Result<(), Failure> {
        let authority = self.account.authority(method).ok_or_else(Failure::denied)?;
        let busy = |_| {
            Failure::new(
                "busy",
                format_args!("{MAX_REQUESTS} requests and messages are under way; let some end"),
            )
        };
        let admission = Rc::new(self.account.admit().map_err(busy)?);
        let call = Call {
            method,
            params,
            scope,
            authority: &authority,
            admission: &admission,
            log_reads: &self.log_reads,
        };
        match (method.split('.').next().unwrap_or_default(), &self.fleet) {
            (_, Some(fleet)) if method == VaultCapture::NAME => {
                logins::answer(fleet, call, events).await
            }
            ("vault", _) => vault::answer(&self.vault, self.fleet.as_ref(), call).await,
            ("state", _) => state::answer(&self.store, self.fleet.as_ref(), call).await,
            ("jobs", fleet) => jobs::answer(&self.store, fleet.as_ref(), call, events).await,
            (_, None) => Err(call.unknown()),
            ("agents" | "agents_templates", Some(fleet)) => {
                agents::answer(fleet, call, events).await
            }
            ("dependency_tools" | "accounts", Some(fleet)) => tools::answer(fleet, call).await,
            ("providers_outgoing" | "volumes", Some(fleet)) => providers::answer(fleet, call).await,
            ("containers", Some(fleet)) if method == ContainersExec::NAME => {
                exec::answer(fleet, call, events).await
            }
            ("projects", Some(fleet)) if method == ProjectsEnter::NAME => {
                projects::enter(fleet, call).await
            }
            ("definitions", Some(fleet)) => definitions::answer(fleet, call).await,
            ("images", Some(fleet)) => images::answer(fleet, call).await,
            ("login", Some(fleet)) => sign_in::answer(fleet, call, events).await,
            ("postgres", Some(fleet)) => postgres::answer(fleet.databases(), call).await,
            (_, Some(fleet)) => daemon::answer(fleet, call).await,
        }
    }
}

/// A request's method and parameters.
fn open_envelope(payload: Bytes) -> Option<(String, Bytes)> {
    let Envelope::<&RawValue> { method, params } =
        serde_json::from_slice(payload.strip_prefix(&[0])?).ok()?;
    Some((method, params.map_or("{}".into(), |it| payload.slice_ref(it.get().as_bytes()))))
}

#[derive(Clone, Copy)]
struct Call<'a> {
    method: &'a str,
    params: &'a RefCell<Bytes>,
    scope: &'a Scope,
    authority: &'a Authority,
    /// Work that outlasts the request keeps a clone, and so counts against the account.
    admission: &'a Rc<Option<OwnedSemaphorePermit>>,
    log_reads: &'a LogReads,
}

impl Call<'_> {
    fn params<M: Method>(self) -> Result<M, Failure> {
        serde_json::from_slice(&self.params.borrow())
            .map_err(|error| Failure::new(USAGE, format_args!("{}: {error}", M::NAME)))
    }

    /// Frees the request. Until then a large one counts among the [`LARGE_REQUESTS`].
    fn drop_params(self) {
        self.params.take();
    }

    fn respond<M: Method>(
        self,
        responses: impl IntoIterator<Item = M::Response>,
    ) -> Result<(), Failure> {
        responses.into_iter().for_each(|response| self.scope.respond(tagged_json(0, &response)));
        Ok(())
    }

    /// Fails unless the grants cover the target with this name. The error does not reveal whether
    /// it exists.
    fn require(self, name: &str) -> Result<(), Failure> {
        self.authority.reaches_named(name).then_some(()).ok_or_else(Failure::denied)
    }

    /// Logs the request if the caller is a tool.
    fn audit(self, target: &str) {
        if let Authority::Tool { name, agents, .. } = self.authority {
            tracing::info!(
                actor = "account",
                tool = name,
                agent = agents.join(","),
                "{} on {target}",
                self.method
            );
        }
    }

    fn unknown(self) -> Failure {
        Failure::new(USAGE, format_args!("there is no method {:?}", self.method))
    }
}

/// The URL of `path`, and the owner's token, which is made on first use.
async fn access(fleet: &Fleet, owner: &str, path: &str, renew: bool) -> Result<Access, Failure> {
    let token = fleet.tokens().issue(owner, renew).await;
    let token = token.map_err(|error| Failure::new("store", error))?;
    let mut address = fleet.address();
    if address.ip().is_unspecified() {
        address.set_ip(std::net::Ipv4Addr::LOCALHOST.into());
    }
    Ok(Access {
        url: format!("http://{address}/{path}"),
        token: Secret::from_text(token.expose_secret()),
    })
}

/// Resolves when the client has disconnected.
async fn disconnected(events: impl Stream) {
    futures_util::StreamExt::count(events).await;
}
