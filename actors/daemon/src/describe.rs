//! Reading an image's `/DIVERGE.md`. It says which arguments the program takes, so it must be
//! readable before the program can start: a container is made for it, in which nothing runs.

use purser_wire::payload::begin::Description;
use purser_wire::payload::run::RunResponse;
use purser_wire::payload::{Failure, Kind, untag};
use purser_wire::tags::{Channel, Tags};
use tracing::Span;

use crate::daemon::Shared;
use crate::tool::Definition;

pub(crate) async fn describe(
    shared: &Shared,
    definition: &Definition,
) -> Result<Description, Failure> {
    let prepared = definition.prepare(shared, &Span::none(), drop).await;
    let (blueprint, provider) = prepared.map_err(|why| Failure::new("image", why))?;
    let blueprint = blueprint.without_program();
    let images = shared.providers.image_relay(&blueprint);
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
