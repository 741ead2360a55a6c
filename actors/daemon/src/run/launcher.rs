//! Starts every container: finds its image, connects to its provider, and opens its mounts.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use purser_wire::Link;
use purser_wire::payload::begin::Description;
use purser_wire::payload::image::ImageSource;
use purser_wire::payload::run::RunResponse;
use purser_wire::payload::{Failure, Kind, untag};
use purser_wire::tags::{Channel, Tags};
use tokio::sync::mpsc;
use tracing::Span;

use super::actor::RunActor;
use super::handle::Run;
use super::machine::Settings;
use super::registration::Deploy;
use super::secrets::Secrets;
use super::services::Services;
use crate::base::config::ToolConfig;
use crate::resources::bindings::Bindings;
use crate::resources::blueprint::Blueprint;
use crate::resources::broker::{Broker, Session};
use crate::resources::database::{DatabaseScope, Databases, Sessions};
use crate::resources::logins::Logins;
use crate::resources::provider::Providers;
use crate::resources::vault::{Holder, Vault};
use crate::run::fault::Fault;
use crate::run::mounts::{MountSource, Mounts};

pub(crate) struct Launcher {
    pub(crate) providers: Providers,
    pub(crate) vault: Vault,
    pub(crate) logins: Logins,
    pub(crate) databases: Arc<Databases>,
    pub(crate) broker: Arc<Broker>,
}

/// What a run gets from its owner, besides the blueprint of its container.
pub(crate) struct Launch {
    pub(crate) role: Role,
    pub(crate) holder: Holder,
    /// The config entries, such as `tools.NAME`, under which the run's connections are recorded.
    pub(crate) entries: Vec<String>,
    pub(crate) bindings: Bindings,
    pub(crate) database: DatabaseScope,
    /// The span of the actor that owns the run.
    pub(crate) span: Span,
}

pub(crate) enum Role {
    Agent {
        deploy: Deploy,
        /// Answers its tool calls.
        tools: Rc<dyn purser_mcp::Server>,
    },
    Tool {
        /// The time limit of one call.
        timeout: Duration,
        mount_source: Option<MountSource>,
        /// Gets each connection that its program makes to the daemon's API.
        daemon_connections: mpsc::UnboundedSender<Link>,
    },
}

impl Launcher {
    /// Fetches the tool's image if need be. `show` is told what is being waited for.
    pub(crate) async fn tool_blueprint(
        &self,
        tool: &ToolConfig,
        span: &Span,
        show: impl Fn(String),
    ) -> Result<Blueprint, Fault> {
        Ok(Blueprint::of_tool(tool, self.providers.resolve(&tool.container, span, show).await?))
    }

    pub(crate) async fn launch(&self, blueprint: Blueprint, launch: Launch) -> Result<Run, Fault> {
        let mut blueprint = blueprint.personalized(&launch.database).await;
        let provider = self.providers.connect(&blueprint.placement).await?;
        if matches!(blueprint.sandbox.image, None | Some(ImageSource::Package(_))) {
            let digest = &blueprint.template.image.digest;
            self.providers.uncollected.note_run(&blueprint.placement, digest);
        }
        let observer = self.providers.observations.observer(launch.entries);
        let broker = Session::new(&self.broker, &blueprint, &launch.holder, &observer);
        if broker.is_some() {
            blueprint.sandbox.brokered = blueprint.brokered_hosts();
            blueprint.sandbox.authorities.push(self.broker.certificate());
        }
        let mut services = Services {
            images: self.providers.image_relay(&blueprint),
            tools: None,
            mounts: Mounts::default(),
            database: Sessions::new(&self.databases, launch.database),
            broker: broker.clone(),
            daemon_connections: None,
            observer,
        };
        let (deploy, timeout) = match launch.role {
            Role::Agent { deploy, tools } => {
                services.tools = Some(purser_mcp::remote::ChannelServer::new(tools));
                (Some(deploy), Duration::ZERO)
            }
            Role::Tool { timeout, mount_source, daemon_connections } => {
                services.mounts = Mounts::open(&self.providers, mount_source, &blueprint).await?;
                services.daemon_connections = Some(daemon_connections);
                (None, timeout)
            }
        };
        let Blueprint { kind, is_stock, start_timeout, .. } = blueprint;
        let settings = Settings { kind, is_stock, start_timeout, timeout };
        let (scope, events) = provider.open(blueprint.request());
        broker.iter().for_each(|broker| broker.attach(scope.clone(), Tags::run_client(kind)));
        let secrets = Secrets::new(self.vault.clone(), launch.holder, launch.bindings, broker);
        let actor = RunActor::new(settings, scope, deploy, secrets, services, &launch.span);
        Ok(Run::start(actor, events))
    }

    /// Reads an image's `/DIVERGE.md`. That file says which arguments the program needs, so it is
    /// read from a container in which the program is not started.
    pub(crate) async fn describe(&self, blueprint: Blueprint) -> Result<Description, Failure> {
        let provider = self.providers.connect(&blueprint.placement).await;
        let provider = provider.map_err(|why| Failure::new("image", Fault::from(why)))?;
        let blueprint = blueprint.without_program();
        let images = self.providers.image_relay(&blueprint);
        let read = async {
            let (scope, mut events) = provider.open(blueprint.request());
            let info = scope.open(Tags::run_client(Kind::Tool).request(Channel::Info, &[]));
            let first = images.next_response(Tags::run_provider(Kind::Tool), &mut events).await?;
            if let Some(RunResponse::Error(error)) = RunResponse::decode(Kind::Tool, &first) {
                return Some(Err(Failure::decode(&error)));
            }
            match untag(&info.one().await.ok()?)? {
                (0, description) => serde_json::from_slice(&description).ok().map(Ok),
                (1, _) => Some(Err(Failure::new(
                    "missing",
                    "the image has no /DIVERGE.md, as is usual for a stock program",
                ))),
                (_, error) => Some(Err(Failure::decode(&error))),
            }
        };
        let answer = tokio::time::timeout(blueprint.start_timeout, read).await.ok().flatten();
        answer.unwrap_or_else(|| Err(Failure::new("program", "the container did not answer")))
    }
}
