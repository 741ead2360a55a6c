//! What a provider answers to the request that opens a scope.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::{self, ThreadId};
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use purser_wire::payload::fuse::ServeRun;
use purser_wire::payload::image::{Image, ImageSource, Resolve, Resolving, Revert};
use purser_wire::payload::provider::{Capabilities, Capacity, Info, PROTOCOL_VERSION};
use purser_wire::payload::{Failure, Kind, json, outcome, untag};
use purser_wire::tags::provider::*;
use purser_wire::{Budget, Client, Events, Link, Request, Scope, Server, Spin};
use tokio::sync::watch;

use crate::container::{self, Refusal};
use crate::images::{Access, ImageError, ImageStores, Images, LockFile, PackageRequest, Tag};
use crate::running::RunningContainers;
use crate::runtime::Runtime;
use crate::{Identity, connect, usage, volumes};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);

/// How long a provider that is closing waits for its clients to read their last frames and leave.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

/// Runs containers for its clients. Clones share everything.
#[derive(Clone)]
pub struct Provider {
    state_dir: Arc<PathBuf>,
    pub(crate) runtime: Arc<dyn Runtime>,
    pub(crate) images: ImageStores,
    pub(crate) running: RunningContainers,
    budget: Budget,
    spins: Arc<Mutex<HashMap<ThreadId, Spin>>>,
    /// Has a receiver for each link that is being served.
    links: watch::Sender<()>,
}

impl Provider {
    pub fn new(state_dir: &Path, runtime: Arc<dyn Runtime>) -> Result<Self, ImageError> {
        // Read the host's authorities now, so that no container's start blocks on that.
        purser_net::Authorities::of_host();
        Ok(Self {
            state_dir: Arc::new(state_dir.to_owned()),
            images: ImageStores::open(state_dir, !runtime.pulls_images())?,
            runtime,
            budget: Budget::default(),
            spins: Arc::default(),
            links: watch::Sender::default(),
            running: RunningContainers::default(),
        })
    }

    /// Sets the lock file from which the embedded daemon's packages are installed.
    pub fn with_lock(self, lock: LockFile) -> Self {
        self.images.embedded.packages.lock.get_or_init(|| lock.into());
        self
    }

    /// The memory for what its containers have sent. A daemon in the same process shares it.
    pub fn budget(&self) -> &Budget {
        &self.budget
    }

    pub(crate) fn spin_of_this_thread(&self) -> Spin {
        self.spins.lock().entry(thread::current().id()).or_insert_with(Spin::start).clone()
    }

    /// Serves one connection in the background. It runs on this thread, as do the containers that
    /// it starts. They are stopped when the connection ends.
    pub fn serve(&self, link: Link, client: Identity) {
        let provider = self.clone();
        let (mut server, served) = (Server::start(link), self.links.subscribe());
        actix::spawn(async move {
            let _served = served;
            while let Some(request) = server.next().await {
                provider.answer(request, &client);
            }
        });
    }

    /// Whether a container with this id runs for this client.
    pub fn runs(&self, client: &Identity, id: &str) -> bool {
        self.running.contains(client, id)
    }

    /// Resolves when no container is left.
    pub async fn drained(&self) {
        self.running.drained().await;
        self.runtime.settled().await;
    }

    /// Stops every container, each when its work ends or times out. Then waits for the clients to
    /// read each run's finish, so that they can free its locks at once.
    pub async fn close(&self) {
        self.running.close();
        self.drained().await;
        tokio::time::timeout(CLOSE_TIMEOUT, self.links.closed()).await.ok();
    }

    /// Dropping a scope here finishes it.
    fn answer(&self, Request { payload, scope, events }: Request, client: &Identity) {
        let Some((tag, body)) = untag(&payload) else { return };
        match tag {
            AGENTS_RUN => container::run(self, client, Kind::Agent, &body, scope, events),
            TOOLS_RUN => container::run(self, client, Kind::Tool, &body, scope, events),
            FUSE_SERVE => {
                if let Some(failure) = self.runtime.refuses_live_files() {
                    scope.respond(outcome::error(&failure));
                } else if let Ok(request) = serde_json::from_slice::<ServeRun>(&body) {
                    let proxy = self.running.proxy(client, &request.id);
                    actix::spawn(crate::files::serve(request, proxy, scope, events));
                }
            }
            INFO => scope.respond(json(&Info {
                version: PROTOCOL_VERSION.to_owned(),
                capabilities: Capabilities { sandbox: true },
            })),
            CAPACITY => match self.capacity() {
                Ok(capacity) => scope.respond(json(&capacity)),
                Err(error) => {
                    tracing::warn!(actor = "provider", "cannot measure the disk: {error}")
                }
            },
            IMAGES_RESOLVE | IMAGES_PULL => {
                let tag = if tag == IMAGES_PULL { Tag::Latest } else { Tag::AsPinned };
                if let Ok(request) = serde_json::from_slice(&body) {
                    actix::spawn(resolve(
                        self.clone(),
                        client.clone(),
                        request,
                        tag,
                        scope,
                        events,
                    ));
                }
            }
            IMAGES_VERSIONS | IMAGES_REVERT => {
                let (provider, client, mut events) = (self.clone(), client.clone(), events);
                actix::spawn(async move {
                    tokio::select! {
                        answer = provider.versions(&client, tag, &body) => {
                            scope.respond(answer.unwrap_or_else(|it| outcome::error(&it)));
                        }
                        _ = events.next_response() => {}
                    }
                });
            }
            IMAGES_LIST | IMAGES_PRUNE | IMAGES_COLLECT => {
                usage::images(self, client, tag, &body, scope)
            }
            MEMORY => usage::memory(self, client, scope),
            IMAGES_EXPORT => {
                let (stores, client) = (self.images.clone(), client.clone());
                actix::spawn(async move {
                    if let Ok(image) = serde_json::from_slice(&body)
                        && let Ok(images) = stores.of(&client).await
                    {
                        images.export(image, scope, events).await;
                    }
                });
            }
            TOOLS_LIST => connect::list(self, client, &scope),
            TOOLS_CONNECT => connect::connect(self, client, &body, scope, events),
            VOLUMES_LIST => drop(actix::spawn(volumes::list(self.clone(), client.clone(), scope))),
            VOLUMES_DELETE => volumes::delete(self, client, &body, scope),
            _ => unsupported(tag).into_iter().for_each(|answer| scope.respond(answer)),
        }
    }

    /// To install a package, the provider sends run requests to itself.
    fn own_client(&self) -> Client {
        let (near, far) = Link::pair();
        self.serve(far, Identity::embedded());
        Client::start(near)
    }

    async fn images_for(&self, client: &Identity, source: &ImageSource) -> Result<Images, Failure> {
        Refusal::check_image_source(client, source)?;
        self.images.of(client).await
    }

    /// `images::versions` and `images::revert`.
    async fn versions(&self, client: &Identity, tag: u8, body: &[u8]) -> Result<Bytes, Failure> {
        let malformed = |error| Failure::new("protocol", error);
        let Resolve { source, network, .. } = serde_json::from_slice(body).map_err(malformed)?;
        let images = self.images_for(client, &source).await?;
        let versions = match &source {
            _ if tag == IMAGES_REVERT => {
                images.revert(serde_json::from_slice::<Revert>(body).map_err(malformed)?).await?;
                None
            }
            ImageSource::Package(package) => {
                let request = PackageRequest {
                    package,
                    network: &network,
                    tag: Tag::AsPinned,
                    is_upgrade: false,
                    provider: &|| self.own_client(),
                    progress: &drop,
                };
                images.packages.versions(request).await?
            }
            source => images.versions(source, access(client)).await?,
        };
        Ok(outcome::ok(&json(&versions)))
    }

    async fn get_image(
        &self,
        images: &Images,
        &Resolve { ref source, ref network, is_upgrade }: &Resolve,
        tag: Tag,
        access: Access,
        scope: &Scope,
    ) -> Result<Image, Failure> {
        images.check_source(source)?;
        let ImageSource::Package(package) = source else {
            return images.resolve(source, tag, access).await;
        };
        let provider = &|| self.own_client();
        let progress = &|step: Resolving| scope.respond(outcome::ok(&json(&step)));
        let _in_use = images.keep_from_pruning().await;
        let request = PackageRequest { package, network, tag, is_upgrade, provider, progress };
        images.packages.resolve(request).await
    }

    fn capacity(&self) -> io::Result<Capacity> {
        let (disk, system) = (rustix::fs::statvfs(&*self.state_dir)?, rustix::system::sysinfo());
        let memory = system.totalram * u64::from(system.mem_unit);
        let reserved = self.running.reserved();
        Ok(Capacity {
            volumes_disk: 0,
            images_disk: 0,
            container_memory: memory.saturating_sub(reserved.memory),
            container_disk: (disk.f_bavail * disk.f_frsize).saturating_sub(reserved.disk),
        })
    }
}

/// The protocol's "unsupported" answer for each endpoint that Purser does not serve.
fn unsupported(endpoint: u8) -> Option<Bytes> {
    let byte = match endpoint {
        3..=7 | 13 => 4, // volumes: list, stat, read, write, filetree; delete
        8 => 5,          // volumes::fuse_serve
        9 | 11 => 1,     // volumes: create_capacity, edit_capacity
        10 => 3,         // volumes::create
        12 => 7,         // volumes::edit
        14 | 18 => 2,    // images: check, delete
        15 | 17 => 4,    // images: list, build
        16 => 1,         // images::stat
        19 => 0,         // images::oci
        22 | 23 => {
            let failure = Failure::new("unsupported", "this provider does not connect daemons");
            return Some(outcome::error(&failure));
        }
        _ => return None,
    };
    Some(Bytes::from(vec![byte]))
}

/// Registry logins belong to this provider's operator, so a remote client gets none.
fn access(client: &Identity) -> Access {
    match (client.is_embedded(), client.may_reach_private()) {
        (true, _) => Access::Operator,
        (false, true) => Access::Anonymous,
        (false, false) => Access::Public,
    }
}

/// `images::resolve`. The work is dropped if the client leaves.
async fn resolve(
    provider: Provider,
    client: Identity,
    request: Resolve,
    tag: Tag,
    scope: Scope,
    mut events: Events,
) {
    let source = &request.source;
    let images = match provider.images_for(&client, source).await {
        Ok(images) => images,
        Err(failure) => return scope.respond(outcome::error(&failure)),
    };
    if tag == Tag::Latest
        && let Some(earlier) = images.pinned(source).await
    {
        scope.respond(outcome::ok(&json(&Resolving::Earlier(earlier))));
    }
    let progress = images.progress(source);
    let report = async {
        let (mut done, mut total) = (0, 0);
        loop {
            (done, total) = progress.after((done, total)).await;
            scope.respond(outcome::ok(&json(&Resolving::Progress { done, total })));
            scope.flushed().await;
            tokio::time::sleep(PROGRESS_INTERVAL).await;
        }
    };
    let get = async {
        let resolved = provider.get_image(&images, &request, tag, access(&client), &scope).await;
        // Let `report` run once more, in case the job ended before any progress was sent.
        tokio::task::yield_now().await;
        resolved
    };
    let resolved = tokio::select! {
        biased;
        never = report => never,
        resolved = get => resolved,
        _ = events.next_response() => return,
    };
    scope.respond(match resolved {
        Ok(image) => outcome::ok(&json(&Resolving::Resolved(image))),
        Err(failure) => outcome::error(&failure),
    });
}
