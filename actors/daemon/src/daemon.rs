//! Starts the fleet, and serves its API and HTTP endpoints.

use std::rc::Rc;

use futures_util::future::LocalBoxFuture;
use purser_wire::Budget;
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tracing::info;

use crate::base::config::Config;
use crate::doors::api::{ControlSocket, Service};
use crate::doors::gateway::Endpoint;
use crate::doors::http;
use crate::fleet::shutdown::Shutdown;
use crate::fleet::state_folder::StateFolder;
use crate::fleet::{DaemonError, Fleet, Reread, Setup};
use crate::resources::observations::Observations;
use crate::resources::provider::{Dial, Providers, PullObserver};

/// What the daemon needs from the command that runs it.
pub struct Wiring {
    /// Reaches the embedded provider.
    pub provider: Dial,
    /// The memory for messages in flight, which the embedded provider shares.
    pub budget: Budget,
    pub pulls: PullObserver,
    pub reread: Reread,
}

pub struct Daemon {
    fleet: Fleet,
    control: ControlSocket,
}

impl Daemon {
    /// Starts listening, and starts every attached service.
    pub fn start(
        config: Config,
        state: StateFolder,
        wiring: Wiring,
    ) -> LocalBoxFuture<'static, Result<Self, DaemonError>> {
        Box::pin(async move {
            let cannot_listen = |error| DaemonError::Listen(config.listen, error);
            let listener = TcpListener::bind(config.listen).await.map_err(cannot_listen)?;
            let address = listener.local_addr().map_err(cannot_listen)?;
            let (control, commands) =
                ControlSocket::bind(&config.state_dir).map_err(DaemonError::ControlSocket)?;
            info!(actor = "daemon", "listening on http://{address}");

            let (vault, store) = (state.vault.clone(), state.store.clone());
            let (api_clients, tools) = mpsc::unbounded_channel();
            let observations = Observations::new(store.clone());
            let setup = Setup {
                providers: Providers::new(
                    wiring.provider,
                    wiring.pulls,
                    vault.clone(),
                    wiring.budget,
                    observations,
                ),
                reread: wiring.reread,
                address,
                api_clients,
                serve_tools: |agent, toolbox| Rc::new(Endpoint::inside(agent, toolbox)),
            };
            let fleet = Fleet::start(config, state, setup).await;
            let api = Service::new(vault, store, Some(fleet.clone()));
            actix::spawn(api.clone().serve_tools(tools));
            actix::spawn(api.listen(commands));
            actix::spawn(http::serve(listener, fleet.clone()));
            Ok(Self { fleet, control })
        })
    }

    /// Reads the config again and applies it, in the background. The outcome is logged.
    pub fn reload(&self) {
        let fleet = self.fleet.clone();
        actix::spawn(async move { fleet.reload().await.ok() });
    }

    /// A health check. Each call of the returned closure resolves when every thread has run a task.
    pub fn health_check(&self) -> impl AsyncFn() + use<> {
        let fleet = self.fleet.clone();
        async move || fleet.threads().ping().await
    }

    pub fn shutdown(&self) -> &Shutdown {
        self.fleet.shutdown()
    }

    /// Stops every container. It does not return while a rotation is not on disk, unless the exit is
    /// [forced](Shutdown::force).
    pub fn shut_down(&self) -> LocalBoxFuture<'_, Result<(), DaemonError>> {
        Box::pin(self.fleet.shut_down())
    }

    /// The last step before the process exits. It tells each `purser down` how the shutdown went.
    pub async fn report_exit(&self, outcome: Result<(), String>) {
        self.fleet.shutdown().report_ended(outcome).await;
        self.control.remove();
    }
}
