//! All the agents and tools of one daemon: their start, a reload of their config, and their stop.

pub(crate) mod agent;
mod declared;
mod error;
pub(crate) mod exec;
pub(crate) mod jobs;
pub(crate) mod lifecycle;
pub(crate) mod links;
pub(crate) mod load;
pub(crate) mod plan;
pub(crate) mod shutdown;
pub(crate) mod state_folder;
pub(crate) mod storage;
pub(crate) mod supervisor;
pub(crate) mod tally;
pub(crate) mod tool;
pub(crate) mod toolbox;

use std::cell::{Cell, RefCell};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{LocalBoxFuture, join, join_all};
use indexmap::IndexMap;
use purser_wire::payload::Failure;
use purser_wire::payload::begin::Description;
use purser_wire::payload::inventory::Collect;
use purser_wire::payload::secret::LAST_CHECKPOINT_TIME;
use tokio::sync::{Mutex, mpsc};
use tokio::task::JoinSet;
use tracing::{Span, error, info, warn};

use self::agent::{Agent, ServeTools};
pub use self::error::DaemonError;
use self::jobs::{Jobs, schedules};
use self::plan::Plan;
use self::shutdown::Shutdown;
use self::state_folder::StateFolder;
use self::storage::VolumeUse;
use self::supervisor::Supervisor;
use self::tool::{ApiClient, Challenges, Pins, Tool, ToolFactory};
use self::toolbox::AgentTool;
use crate::base::config::{AgentName, Config, ContainerConfig, NotAProject, Placement, Project};
use crate::base::store::Store;
use crate::base::threads::Threads;
use crate::resources::blueprint::Blueprint;
use crate::resources::broker::Broker;
use crate::resources::database::Databases;
use crate::resources::logins::Logins;
use crate::resources::provider::Providers;
use crate::resources::vault::{Tokens, Vault};
use crate::run::DRAIN;
use crate::run::fault::{Fault, StopReason};
use crate::run::launcher::Launcher;
use crate::run::machine::LOST_LINK_GRACE;

/// How long an exit waits for one kind of container: the drain, the last checkpoint and the kill.
const STOP_STAGE: Duration =
    DRAIN.saturating_add(LAST_CHECKPOINT_TIME).saturating_add(Duration::from_secs(1));

/// Reads the config file again. The error is ready to be shown.
pub type Reread = Box<dyn Fn() -> LocalBoxFuture<'static, Result<Config, String>>>;

/// The name under which the token of `/metrics` is stored. No agent can have it.
pub(crate) const METRICS_OWNER: &str = "@metrics";

/// What the fleet needs from the layer above it.
pub(crate) struct Setup {
    pub(crate) providers: Providers,
    pub(crate) reread: Reread,
    pub(crate) address: SocketAddr,
    /// Gets each tool that may connect to the daemon's API.
    pub(crate) api_clients: mpsc::UnboundedSender<ApiClient>,
    pub(crate) serve_tools: ServeTools,
}

/// What `/readyz` reports. It never returns to an earlier variant.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Readiness {
    /// Some service has neither started nor failed to.
    Starting,
    Ready,
    Stopping,
}

/// The agents and tools of a running daemon. It stays on the main thread.
#[derive(Clone)]
pub(crate) struct Fleet(Rc<Inner>);

struct Inner {
    store: Store,
    factory: ToolFactory,
    serve_tools: ServeTools,
    supervisor: Supervisor,
    agents: RefCell<IndexMap<AgentName, Agent>>,
    jobs: Jobs,
    schedules: Cell<JoinSet<()>>,
    tokens: Tokens,
    /// Locked for a whole reload, and `None` from the shutdown on.
    config: Mutex<Option<Config>>,
    reread: Reread,
    state_dir: PathBuf,
    /// The config and the vault's key file.
    own_files: [PathBuf; 2],
    address: SocketAddr,
    shutdown: Shutdown,
    readiness: Cell<Readiness>,
}

impl Fleet {
    /// Starts every attached service.
    pub(crate) async fn start(config: Config, state: StateFolder, setup: Setup) -> Self {
        let Setup { providers, reread, address, api_clients, serve_tools } = setup;
        let StateFolder { store, vault, declared, tokens, definitions, jobs } = state;
        if let Err(cause) = store.run(|tables| tables.keep_reserve()).await {
            warn!(actor = "daemon", "if the disk fills up, rotations will have to wait: {cause}");
        }
        // The embedded provider's containers die with their daemon. A remote provider needs time to
        // notice the lost link and stop its containers.
        let has_remotes = !config.providers.is_empty();
        vault.lock_orphans(if has_remotes { LOST_LINK_GRACE } else { Duration::ZERO });
        let databases = Databases::new(&config, &vault, store.clone());
        let logins = Logins::new(vault.clone());
        let broker = Broker::new(vault.clone(), logins.clone());
        let launcher = Arc::new(Launcher { providers, vault, logins, databases, broker });
        let factory = ToolFactory {
            launcher,
            threads: Threads::new(config.threads).into(),
            store: store.clone(),
            challenges: Challenges::default(),
            pins: Pins::new(store.clone(), definitions),
            api_clients,
        };
        let fleet = Self(Rc::new(Inner {
            supervisor: Supervisor::start(factory.clone(), store.clone(), declared),
            factory,
            serve_tools,
            agents: RefCell::default(),
            jobs: Jobs::start(store.clone()),
            schedules: Cell::default(),
            tokens: Tokens::new(store.clone(), tokens),
            store,
            config: Mutex::new(Some(config.clone())),
            reread,
            state_dir: config.state_dir.clone(),
            own_files: [config.file.clone(), config.vault_key_file.clone()],
            address,
            shutdown: Shutdown::default(),
            readiness: Cell::new(Readiness::Starting),
        }));
        fleet.apply(&config).await;
        fleet.0.jobs.resume(jobs);
        fleet.0.schedules.set(schedules::start(&fleet.0.jobs, &config));
        actix::spawn(fleet.clone().become_ready());
        actix::spawn(fleet.clone().collect_images());
        fleet
    }

    /// Reads the config again and applies it. On an error the old one stays in force.
    pub(crate) async fn reload(&self) -> Result<(), DaemonError> {
        let reload = async {
            let mut current = self.0.config.lock().await;
            let old = current.as_mut().ok_or(DaemonError::ShuttingDown)?;
            let new = (self.0.reread)().await.map_err(DaemonError::Config)?;
            let fixed = [
                ("state_dir", old.state_dir == new.state_dir),
                ("listen", old.listen == new.listen),
                ("threads", old.threads == new.threads),
                ("[database]", old.database == new.database),
                ("[vault] key_file", old.vault_key_file == new.vault_key_file),
            ];
            if let Some((key, _)) = fixed.into_iter().find(|(_, is_same)| !is_same) {
                return Err(DaemonError::NeedsRestart(key));
            }
            self.0.schedules.take();
            *self.databases().ceilings.lock() = new.database_ceilings;
            self.providers().uncollected.add(&Placement::Embedded);
            self.apply(&new).await;
            self.0.schedules.set(schedules::start(&self.0.jobs, &new));
            *old = new;
            Ok(())
        };
        let reloaded = reload.await.inspect(|()| info!(actor = "daemon", "reloaded the config"));
        reloaded
            .inspect_err(|error| error!(actor = "daemon", "the config was not reloaded: {error}"))
    }

    pub(crate) fn shutdown(&self) -> &Shutdown {
        &self.0.shutdown
    }

    /// Lets work in flight finish, takes the rotating values back, and stops every container.
    /// Agents go first, since they may be in the middle of calling their tools.
    pub(crate) async fn shut_down(&self) -> Result<(), DaemonError> {
        self.0.readiness.set(Readiness::Stopping);
        self.0.schedules.take();
        self.0.jobs.close();
        let agents = join_all(self.agents().iter().map(|it| it.stop(StopReason::Shutdown, DRAIN)));
        let reloads = async { self.0.config.lock().await.take() };
        // An agent's stop includes that of its transient tools.
        let agents = tokio::time::timeout(2 * STOP_STAGE, join(agents, reloads)).await;
        let services = tokio::time::timeout(STOP_STAGE, self.0.supervisor.shut_down()).await;
        if agents.is_err() || services.is_err() {
            warn!(actor = "daemon", "a container has not stopped in time; it ends with its link");
        }
        self.0.shutdown.unless_forced(self.logins().stop()).await;
        let unsaved = self.vault().try_flush().await;
        self.databases().shut_down().await;
        if let Some(unsaved) = unsaved {
            self.0.shutdown.save_unless_forced(self.vault(), unsaved).await?;
        }
        self.0.jobs.flush().await;
        self.providers().observations.save().await.ok();
        // If this fails, nothing is lost, because the next start reads the write-ahead log.
        self.0.store.run(|tables| tables.merge_and_truncate_log()).await.ok();
        Ok(())
    }

    async fn apply(&self, config: &Config) {
        self.providers().configure(&config.providers);
        let owners = config.agents.keys().map(|name| &**name).chain([METRICS_OWNER]);
        let revoked = self.0.tokens.set_owners(owners.map(str::to_owned).collect());
        tool::forget_removed(&self.0.store, config);
        self.pins().configure(config);
        self.providers().observations.forget_removed(config);
        self.threads().retain_agents(|agent| config.agents.contains_key(agent));
        let mut left = self.0.agents.take();
        let mut settling = Vec::new();
        for plan in Plan::all(config).map(Arc::new) {
            let agent = left.swap_remove(&plan.name).inspect(|agent| agent.replan(plan.clone()));
            let agent = agent.unwrap_or_else(|| {
                let (factory, supervisor) = (self.0.factory.clone(), self.0.supervisor.clone());
                Agent::new(plan.clone(), factory, supervisor, self.0.serve_tools)
            });
            self.offer_agents(&plan, &agent);
            settling.push((plan, agent.toolbox.clone()));
            self.0.agents.borrow_mut().insert(agent.name.clone(), agent);
        }
        self.0.jobs.set_agents(self.agents());
        let stops = join_all(left.values().map(|agent| agent.stop(StopReason::Removed, DRAIN)));
        self.0.supervisor.apply(settling, config.service_idle).await;
        let enabled = config.tools.iter().filter(|(_, tool)| tool.is_enabled);
        self.0.supervisor.retire_all_but(enabled.map(|(name, _)| name.clone()).collect());
        join(stops, revoked).await;
        self.flush().await;
    }

    /// Resolves when every agent and tool has handled all that it was sent, on whichever thread.
    pub(crate) async fn flush(&self) {
        join_all(self.agents().iter().map(Agent::flush)).await;
        toolbox::flush(self.tools().await.iter()).await;
    }

    fn offer_agents(&self, plan: &Plan, agent: &Agent) {
        let names = &plan.config.agents;
        let offer = |name: &AgentName| AgentTool {
            name: name.clone(),
            delegations: self.0.jobs.delegations(),
        };
        agent.toolbox.modify_and_wake_if(|tools| {
            let old = std::mem::replace(&mut tools.agents, names.iter().map(offer).collect());
            old.iter().map(|it| &it.name).ne(names)
        });
    }

    async fn become_ready(self) {
        join_all(self.0.supervisor.services().await.iter().map(|tool| tool.first_start())).await;
        if self.readiness() == Readiness::Starting {
            self.0.readiness.set(Readiness::Ready);
        }
    }

    /// Tells a provider to delete its unused images beyond `keep_unused`, whenever it may have gained
    /// some.
    async fn collect_images(self) {
        loop {
            for place in self.providers().uncollected.next().await {
                let keep = self.0.config.lock().await.as_ref().map(|it| it.keep_unused_images);
                let Some((keep, entries)) = keep.zip(self.containers().await) else { return };
                let claims = storage::claims(&entries, &self.tools().await, &place);
                storage::collect(self.providers(), &place, Collect { claims, keep }).await;
            }
        }
    }

    /// What the config says about each of these volumes. Empty once the shutdown has begun.
    pub(crate) async fn volume_uses(&self, names: Vec<String>) -> Vec<VolumeUse> {
        let Some(config) = self.0.config.lock().await.clone() else { return Vec::new() };
        let uses = tokio::task::spawn_blocking(move || storage::volume_uses(&config, &names));
        uses.await.unwrap_or_default()
    }

    pub(crate) fn readiness(&self) -> Readiness {
        self.0.readiness.get()
    }

    pub(crate) fn jobs(&self) -> &Jobs {
        &self.0.jobs
    }

    pub(crate) fn broker(&self) -> &Broker {
        &self.0.factory.launcher.broker
    }

    pub(crate) fn vault(&self) -> &Vault {
        &self.0.factory.launcher.vault
    }

    pub(crate) fn logins(&self) -> &Logins {
        &self.0.factory.launcher.logins
    }

    pub(crate) fn challenges(&self) -> &Challenges {
        &self.0.factory.challenges
    }

    pub(crate) fn pins(&self) -> &Pins {
        &self.0.factory.pins
    }

    pub(crate) fn threads(&self) -> &Threads {
        &self.0.factory.threads
    }

    pub(crate) fn state_dir(&self) -> &Path {
        &self.0.state_dir
    }

    pub(crate) fn supervisor(&self) -> &Supervisor {
        &self.0.supervisor
    }

    /// Checks a client's folder. The client's `home` may differ from the daemon's.
    pub(crate) async fn open_project(
        &self,
        folder: PathBuf,
        home: Option<PathBuf>,
    ) -> Result<Project, NotAProject> {
        let (state_dir, own_files) = (self.0.state_dir.clone(), self.0.own_files.clone());
        let open = move || {
            let homes: Vec<_> = home.into_iter().chain(std::env::home_dir()).collect();
            let project = Project::open(&folder, &homes, &state_dir, &own_files);
            project.inspect(|project| drop(storage::note_project(&state_dir, project)))
        };
        tokio::task::spawn_blocking(open).await.map_err(std::io::Error::other)?
    }

    /// The `/DIVERGE.md` of the image behind a tool's or an agent's name.
    pub(crate) async fn describe(&self, name: &str) -> Option<Result<Description, Failure>> {
        let configured = self.0.config.lock().await.as_ref().and_then(|config| {
            let agent = || config.agents.get(name)?.container.as_ref();
            config.tools.get(name).map(|tool| &tool.container).or_else(agent).cloned()
        });
        let (launcher, span) = (&self.0.factory.launcher, Span::none());
        let blueprint = match configured {
            Some(container) => {
                let image = self.providers().resolve(&container, &span, drop).await;
                image.map(|image| Blueprint::of_container(&container, image)).map_err(Fault::from)
            }
            None => {
                let tool = self.tools().await.into_iter().find(|tool| tool.has_template(name))?;
                tool.assignment().blueprint(launcher, &span, drop).await
            }
        };
        Some(match blueprint {
            Ok(blueprint) => launcher.describe(blueprint).await,
            Err(why) => Err(Failure::new("image", why)),
        })
    }

    /// The config's tools, and its agents that have an image, by name. `None` from the shutdown on.
    pub(crate) async fn containers(&self) -> Option<Vec<(String, ContainerConfig)>> {
        let config = self.0.config.lock().await;
        Some(
            config
                .as_ref()?
                .containers()
                .map(|(_, it)| (it.entry.name.clone(), it.clone()))
                .collect(),
        )
    }

    pub(crate) fn databases(&self) -> &Databases {
        &self.0.factory.launcher.databases
    }

    pub(crate) fn providers(&self) -> &Providers {
        &self.0.factory.launcher.providers
    }

    pub(crate) fn agents(&self) -> Vec<Agent> {
        self.0.agents.borrow().values().cloned().collect()
    }

    pub(crate) fn agent(&self, name: &str) -> Option<Agent> {
        self.0.agents.borrow().get(name).cloned()
    }

    /// Every tool that has or awaits a container: the services, then each agent's transient tools.
    pub(crate) async fn tools(&self) -> Vec<Tool> {
        let mut tools = self.0.supervisor.services().await;
        self.agents()
            .iter()
            .for_each(|agent| tools.extend(agent.toolbox.get().transient_tools().cloned()));
        tools
    }

    pub(crate) fn tokens(&self) -> &Tokens {
        &self.0.tokens
    }

    /// Where the daemon listens for HTTP.
    pub(crate) fn address(&self) -> SocketAddr {
        self.0.address
    }
}
