//! One run: from its request to its scope's finish.

mod actor;
mod check;
mod closing;
mod halves;
pub(crate) mod lifecycle;
mod relay;
mod status;
mod trust;

use std::rc::Rc;

use futures_util::FutureExt;
use purser_net::Policy;
use purser_wire::payload::begin::BeginRequest;
use purser_wire::payload::run::{RunRequest, RunResponse};
use purser_wire::payload::{Failure, Kind, json, tagged_json};
use purser_wire::tags::Tags;
use purser_wire::{Events, Scope, tags};
use tracing::Instrument;

use self::actor::{Container, Plan};
pub(crate) use self::check::{Refusal, is_volume_name};
use crate::egress::{Broker, Database, Meter, Routes};
use crate::files::Mounts;
use crate::images::Supplier;
use crate::runtime::{ContainerSpec, Started};
use crate::{Identity, Provider};

/// Serves `containers::agents::run` or `containers::tools::run`.
pub(crate) fn run(
    provider: &Provider,
    client: &Identity,
    kind: Kind,
    request: &[u8],
    scope: Scope,
    events: Events,
) {
    let Ok(mut request) = serde_json::from_slice::<RunRequest>(request) else { return };
    // Two secrets may live in one folder.
    request.sandbox.memory_folders.sort();
    request.sandbox.memory_folders.dedup();
    let checked = Refusal::check_run(client, &request);
    let policy = match checked
        .and_then(|()| Ok(Policy::new(&request.sandbox.network, client.may_reach_private())?))
    {
        Ok(policy) => policy,
        Err(refusal) => {
            return scope.respond(RunResponse::Error(json(&Failure::from(refusal))).encode(kind));
        }
    };

    let place = provider.running.enter(client.clone(), &request);
    let mounts = Mounts::of(&request);
    let RunRequest { image, template, memory, disk, arguments, sandbox, .. } = request;
    let trust = trust::of(&sandbox);
    let broker = Rc::new(Broker::new(&sandbox.brokered, scope.clone(), Tags::run_provider(kind)));
    let name = sandbox.name.as_deref();
    let (begin_tag, agent, tool) = match kind {
        Kind::Agent => (tags::proxy::AGENTS_BEGIN, name, None),
        Kind::Tool => (tags::proxy::TOOLS_BEGIN, None, name),
    };
    let span = tracing::info_span!("container", actor = "container", agent, tool, run = place.id());

    let share = provider.budget().share("a container's frames");
    let spin = provider.spin_of_this_thread();
    let meter = Meter { share, spin: spin.clone() };
    let (provider, run, identity) = (provider.clone(), place.id().to_owned(), client.file_name());
    let fuse_mounts = mounts.points();
    // The embedded daemon's images are this provider's own.
    let is_remote = !client.is_embedded();
    let supplier =
        is_remote.then(|| Supplier { run: scope.clone(), tags: Tags::run_provider(kind) });
    let (client, network) = (client.clone(), policy.clone());
    let start = async move {
        let images = provider.images.of(&client).await?;
        let (root, process) =
            images.find(&image, sandbox.image.as_ref(), network, supplier).await?;
        let spec =
            ContainerSpec { run, identity, root, process, memory, disk, sandbox, fuse_mounts };
        let started = provider.runtime.start(spec).await?;
        Ok(Started { link: started.link.spinning(&spin), ..started })
    };
    let start = start.instrument(span.clone()).boxed_local();
    let begin = tagged_json(begin_tag, &BeginRequest { arguments, template, trust });
    let database = Rc::new(Database::new(scope.clone(), Tags::run_provider(kind)));
    let routes = Routes { policy, broker, database, meter };
    let plan = Plan { kind, routes, place, span, is_remote, start, begin, mounts };
    Container::launch(plan, scope, events);
}
