//! The daemon as a whole: its start, its config, and its end.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{LocalBoxFuture, join, join_all};
use indexmap::IndexMap;
use purser_wire::payload::Failure;
use purser_wire::payload::begin::Description;
use purser_wire::payload::secret::{LAST_CHECKPOINT_TIME, Secret};
use secrecy::{ExposeSecret, SecretString};
use subtle::ConstantTimeEq;
use tokio::net::TcpListener;
use tokio::sync::{Mutex, Notify, mpsc};
use tracing::{Span, error, info, warn};

use crate::agent::Agent;
use crate::api::methods::Access;
use crate::api::{ControlSocket, Service};
use crate::config::{AgentName, Config, ContainerConfig, Lifetime, ToolConfig};
use crate::database::Databases;
use crate::fault::StopReason;
use crate::gateway::Endpoint;
use crate::plan::Plan;
use crate::provider::{Dial, Providers, PullObserver};
use crate::run::DRAIN;
use crate::run::launcher::Launcher;
use crate::run::machine::LOST_LINK_GRACE;
use crate::state::State;
use crate::store::Store;
use crate::supervisor::Supervisor;
use crate::tool::{Definition, ToolFactory};
use crate::vault::Vault;

/// How long an exit waits for a write-back that the disk keeps refusing.
const LAST_WRITES: Duration = Duration::from_secs(5);

/// How long an exit waits for one kind of container: the drain, the last checkpoint and the kill.
const STOP_STAGE: Duration =
    DRAIN.saturating_add(LAST_CHECKPOINT_TIME).saturating_add(Duration::from_secs(1));

/// Reads the config file again. The error is ready to be shown.
pub type Reread = Box<dyn Fn() -> LocalBoxFuture<'static, Result<Config, String>>>;

/// What the daemon needs from the program around it.
pub struct Wiring {
    /// Reaches the embedded provider.
    pub provider: Dial,
    /// Shows the progress of image pulls.
    pub pulls: PullObserver,
    /// Called for each reload.
    pub reread: Reread,
}

/// Why the daemon cannot start, take a new config, or end cleanly.
#[derive(Debug, thiserror::Error)]
pub enum DaemonError {
    /// The HTTP address is taken or not ours.
    #[error("cannot listen on {0}: {1}; set another `listen` in the config")]
    Listen(SocketAddr, io::Error),
    /// The control socket cannot be made.
    #[error("cannot create the control socket in the state folder: {0}")]
    ControlSocket(io::Error),
    /// The changed file does not load.
    #[error("{0}")]
    Config(String),
    /// The changed file differs in something that is fixed at the start.
    #[error(
        "`{0}` cannot change while the daemon runs, so nothing was reloaded; undo that change or restart `purser up`"
    )]
    NeedsRestart(&'static str),
    /// A reload came too late.
    #[error("the daemon is shutting down")]
    ShuttingDown,
    /// The disk refused a write-back to the last.
    #[error(
        "a rotated secret could not be written to the state folder and is lost; store a new one with `purser vault set`"
    )]
    Unsaved,
}

/// Whether clients should be sent here. It only ever moves forward.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Readiness {
    /// Some service has neither started nor failed to.
    Starting,
    Ready,
    Stopping,
}

/// A running daemon. It lives on the actix arbiter that started it.
#[derive(Clone)]
pub struct Daemon(Rc<Inner>);

struct Inner {
    launcher: Rc<Launcher>,
    store: Store,
    factory: ToolFactory,
    supervisor: Supervisor,
    agents: RefCell<IndexMap<AgentName, Agent>>,
    tokens: RefCell<HashMap<String, SecretString>>,
    /// Locked for a whole reload, and `None` from the shutdown on.
    config: Mutex<Option<Config>>,
    reread: Reread,
    state_dir: PathBuf,
    address: SocketAddr,
    control: ControlSocket,
    down: Notify,
    readiness: Cell<Readiness>,
}

impl Daemon {
    /// Starts listening, and starts every attached service.
    pub async fn start(config: Config, state: State, wiring: Wiring) -> Result<Self, DaemonError> {
        let cannot_listen = |error| DaemonError::Listen(config.listen, error);
        let listener = TcpListener::bind(config.listen).await.map_err(cannot_listen)?;
        let address = listener.local_addr().map_err(cannot_listen)?;
        let (control, commands) =
            ControlSocket::bind(&config.state_dir).map_err(DaemonError::ControlSocket)?;

        let State { store, vault, declared, tokens } = state;
        // The embedded provider's containers die with their daemon. Others may take a while to notice.
        let has_remotes = !config.providers.is_empty();
        vault.outwait_orphans(if has_remotes { LOST_LINK_GRACE } else { Duration::ZERO });
        let launcher = Rc::new(Launcher {
            providers: Providers::new(wiring.provider, wiring.pulls, vault.clone()),
            vault: vault.clone(),
            databases: Databases::new(&config.database, &config.state_dir, &vault, store.clone()),
        });
        let (api_clients, tools) = mpsc::unbounded_channel();
        let factory = ToolFactory { launcher: launcher.clone(), api_clients };
        let daemon = Self(Rc::new(Inner {
            supervisor: Supervisor::start(factory.clone(), store.clone(), declared),
            launcher,
            store: store.clone(),
            factory,
            agents: RefCell::default(),
            tokens: RefCell::new(tokens),
            config: Mutex::new(Some(config.clone())),
            reread: wiring.reread,
            state_dir: config.state_dir.clone(),
            address,
            control,
            down: Notify::new(),
            readiness: Cell::new(Readiness::Starting),
        }));
        let api = Service::new(vault, store, Some(daemon.clone()));
        actix::spawn(api.clone().serve_tools(tools));
        info!(actor = "daemon", "listening on http://{address}");
        daemon.apply(&config).await;
        actix::spawn(daemon.clone().become_ready());
        actix::spawn(crate::gateway::http::serve(listener, daemon.clone()));
        actix::spawn(api.listen(commands));
        Ok(daemon)
    }

    /// Reads the config again and applies it. On an error the old one stays in force.
    pub async fn reload(&self) -> Result<(), DaemonError> {
        let reload = async {
            let mut current = self.0.config.lock().await;
            let old = current.as_mut().ok_or(DaemonError::ShuttingDown)?;
            let new = (self.0.reread)().await.map_err(DaemonError::Config)?;
            let fixed = [
                ("state_dir", old.state_dir == new.state_dir),
                ("listen", old.listen == new.listen),
                ("[database]", old.database == new.database),
                ("[vault] key_file", old.vault_key_file == new.vault_key_file),
            ];
            if let Some((key, _)) = fixed.into_iter().find(|(_, is_same)| !is_same) {
                return Err(DaemonError::NeedsRestart(key));
            }
            self.apply(&new).await;
            *old = new;
            Ok(())
        };
        let reloaded = reload.await.inspect(|()| info!(actor = "daemon", "reloaded the config"));
        reloaded
            .inspect_err(|error| error!(actor = "daemon", "the config was not reloaded: {error}"))
    }

    /// Notified when the operator asks for a shutdown, which is for the daemon's owner to carry out.
    pub fn down(&self) -> &Notify {
        &self.0.down
    }

    /// Lets work in flight finish, takes the rotating values back, and stops every container.
    /// Agents go first, since they may be in the middle of calling their tools.
    pub async fn shut_down(&self) -> Result<(), DaemonError> {
        self.0.readiness.set(Readiness::Stopping);
        let agents = join_all(self.agents().iter().map(|it| it.stop(StopReason::Shutdown, DRAIN)));
        let reloads = async { self.0.config.lock().await.take() };
        // An agent's stop includes that of its transient tools.
        let agents = tokio::time::timeout(2 * STOP_STAGE, join(agents, reloads)).await;
        let services = tokio::time::timeout(STOP_STAGE, self.0.supervisor.shut_down()).await;
        if agents.is_err() || services.is_err() {
            warn!(actor = "daemon", "a container has not stopped in time; it ends with its link");
        }
        let saved = tokio::time::timeout(LAST_WRITES, self.0.launcher.vault.saved()).await;
        self.databases().shut_down().await;
        if saved.is_ok() {
            // Nothing is lost if it fails: the next start reads the log.
            self.0.store.run(|tables| tables.fold_log_in()).await.ok();
        }
        self.0.control.remove();
        saved.map_err(|_| DaemonError::Unsaved)
    }

    async fn apply(&self, config: &Config) {
        self.providers().configure(&config.providers);
        let mut left = self.0.agents.take();
        let mut settling = Vec::new();
        for plan in Plan::all(config).map(Arc::new) {
            let agent = left.swap_remove(&plan.name).inspect(|agent| agent.replan(plan.clone()));
            let agent = agent.unwrap_or_else(|| {
                let (factory, supervisor) = (self.0.factory.clone(), self.0.supervisor.clone());
                Agent::new(plan.clone(), factory, supervisor, |name, toolbox| {
                    Rc::new(Endpoint::inside(name, toolbox))
                })
            });
            settling.push((plan, agent.toolbox.clone()));
            self.0.agents.borrow_mut().insert(agent.name.clone(), agent);
        }
        let stops = join_all(left.values().map(|agent| agent.stop(StopReason::Removed, DRAIN)));
        self.0.supervisor.apply(settling, config.service_idle).await;
        stops.await;
    }

    async fn become_ready(self) {
        join_all(self.0.supervisor.services().await.iter().map(|tool| tool.first_start())).await;
        if self.readiness() == Readiness::Starting {
            self.0.readiness.set(Readiness::Ready);
        }
    }

    pub(crate) fn readiness(&self) -> Readiness {
        self.0.readiness.get()
    }

    pub(crate) fn vault(&self) -> &Vault {
        &self.0.launcher.vault
    }

    pub(crate) fn state_dir(&self) -> &Path {
        &self.0.state_dir
    }

    /// The `/DIVERGE.md` of the image behind a tool's or an agent's name.
    pub(crate) async fn describe(&self, name: &str) -> Option<Result<Description, Failure>> {
        let configured = self.0.config.lock().await.as_ref().and_then(|config| {
            let agent = || config.agents.get(name)?.container.as_ref();
            config.tools.get(name).map(|tool| &tool.container).or_else(agent).cloned()
        });
        let definition = match configured {
            Some(container) => Definition::Listed(Arc::new(ToolConfig {
                mounts: Vec::new(),
                container,
                lifetime: Lifetime::Transient,
                timeout: Duration::ZERO,
                sleep_after: None,
                filter: Default::default(),
                permissions: Vec::new(),
            })),
            None => {
                self.tools()
                    .await
                    .iter()
                    .find(|tool| tool.has_template(name))?
                    .assignment()
                    .definition
            }
        };
        Some(match definition.blueprint(&self.0.launcher, &Span::none(), drop).await {
            Ok(blueprint) => self.0.launcher.describe(blueprint).await,
            Err(why) => Err(Failure::new("image", why)),
        })
    }

    /// The config's tools, and its agents that have an image, by name. `None` from the shutdown on.
    pub(crate) async fn containers(&self) -> Option<Vec<(String, ContainerConfig)>> {
        let config = self.0.config.lock().await;
        let Config { tools, agents, .. } = config.as_ref()?;
        let tools = tools.iter().map(|(name, tool)| (name.to_string(), tool.container.clone()));
        let agents =
            agents.iter().filter_map(|(name, it)| Some((name.to_string(), it.container.clone()?)));
        Some(tools.chain(agents).collect())
    }

    pub(crate) fn databases(&self) -> &Databases {
        &self.0.launcher.databases
    }

    pub(crate) fn providers(&self) -> &Providers {
        &self.0.launcher.providers
    }

    pub(crate) fn agents(&self) -> Vec<Agent> {
        self.0.agents.borrow().values().cloned().collect()
    }

    pub(crate) fn agent(&self, name: &str) -> Option<Agent> {
        self.0.agents.borrow().get(name).cloned()
    }

    /// Every tool that has or awaits a container: the services, then each agent's transient tools.
    pub(crate) async fn tools(&self) -> Vec<crate::tool::Tool> {
        let mut tools = self.0.supervisor.services().await;
        self.agents()
            .iter()
            .for_each(|agent| tools.extend(agent.toolbox.borrow().transient_tools().cloned()));
        tools
    }

    /// The agent, if this is its token.
    pub(crate) fn authenticate(&self, agent: &str, token: &str) -> Option<Agent> {
        self.agent(agent).filter(|_| self.is_token_of(agent, token))
    }

    pub(crate) fn is_token_of(&self, holder: &str, token: &str) -> bool {
        let is_it =
            |own: &SecretString| own.expose_secret().as_bytes().ct_eq(token.as_bytes()).into();
        self.0.tokens.borrow().get(holder).is_some_and(is_it)
    }

    /// The URL of `path`, and the holder's token, which is made at the first ask.
    pub(crate) async fn access(
        &self,
        holder: &str,
        path: &str,
        renew: bool,
    ) -> Result<Access, Failure> {
        let name = holder.to_owned();
        let token = self.0.store.run(move |tables| tables.issue_token(&name, renew)).await;
        let token = token.map_err(|error| Failure::new("store", error))?;
        self.0.tokens.borrow_mut().insert(holder.to_owned(), token.clone());
        let mut address = self.0.address;
        if address.ip().is_unspecified() {
            address.set_ip(std::net::Ipv4Addr::LOCALHOST.into());
        }
        let token = Secret::from_text(token.expose_secret());
        Ok(Access { url: format!("http://{address}/{path}"), token })
    }
}
