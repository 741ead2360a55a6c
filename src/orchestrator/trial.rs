//! Checks whether containers work on this host, by running one.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures_util::StreamExt;
use purser_provider::runtime::embedded::{Embedded, Settings, ensure_delegated_cgroup};
use purser_provider::{Identity, Provider};
use purser_wire::payload::adapter::RESERVED_MEMBER;
use purser_wire::payload::image::ImageSource;
use purser_wire::payload::mcp::decode_answer;
use purser_wire::payload::run::RunResponse;
use purser_wire::payload::sandbox::{Ceiling, Network};
use purser_wire::payload::{Failure, Kind, tagged_json};
use purser_wire::tags::provider::TOOLS_RUN;
use purser_wire::tags::{Channel, Exchange, Tags};
use purser_wire::{Client, Link};
use serde_json::json;

use super::{CLEANUP_WAIT, PROXY};

const TIMEOUT: Duration = Duration::from_secs(60);

/// Runs the example tool in a container and lists its tools. The state goes in `folder`, which must
/// be empty. Returns the limits that this host cannot enforce, and why its containers lack a full
/// range of user ids, if they do.
pub(crate) async fn try_container(folder: &Path) -> Result<(Vec<Ceiling>, Option<String>)> {
    ensure_delegated_cgroup();
    let settings =
        Settings { state_dir: folder.into(), proxy: PROXY, hidden: vec![], read_only: vec![] };
    let runtime = Embedded::new(settings)?;
    let lacks = (runtime.unenforced(), runtime.lack_of_ids());
    let provider = Provider::new(folder, Arc::new(runtime))?;
    let (near, far) = Link::pair();
    provider.serve(far, Identity::embedded());
    let listed = tokio::time::timeout(TIMEOUT, list_tools(Client::start(near))).await;
    tokio::time::timeout(CLEANUP_WAIT, provider.close()).await.ok();
    listed.context("the container did not answer")?.map(|()| lacks)
}

async fn list_tools(provider: Client) -> Result<()> {
    let entry =
        json!({ "name": "doctor", "program": "stdio", "command": ["purser", "example", "tool"] });
    let request = json!({
        "image": { "digest": "" }, "template": "", "memory": 256 << 20, "disk": 16 << 20,
        "arguments": { RESERVED_MEMBER: entry },
        "sandbox": { "image": ImageSource::Host, "network": Network::None },
    });
    let (scope, mut events) = provider.open(tagged_json(TOOLS_RUN, &request));
    let first = events.next_response().await.context("the container ended as it started")?;
    if let Some(RunResponse::Error(error)) = RunResponse::decode(Kind::Tool, &first) {
        bail!(Failure::decode(&error));
    }
    let list =
        Tags::run_client(Kind::Tool).request(Channel::Exchange(Exchange::ListTools), b"null");
    let answer = scope.open(list).next().await.context("the container ended before it answered")?;
    Ok(decode_answer(&answer).map(drop)?)
}
