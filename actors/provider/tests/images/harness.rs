//! A provider whose runtime only records what it is asked to start.

use std::fs;
use std::future::ready;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::future::LocalBoxFuture;
use parking_lot::Mutex;
use purser_provider::runtime::{ContainerSpec, Root, Runtime, Started};
use purser_provider::{Identity, Provider};
use purser_wire::payload::image::{Image, ImageSource, Resolve, Resolving};
use purser_wire::payload::{Failure, outcome, tagged_json};
use purser_wire::tags::provider::{IMAGES_RESOLVE, TOOLS_RUN};
use purser_wire::{Client, Event, Incoming, Link};
use serde_json::json;
use tempfile::TempDir;

#[derive(Default)]
struct Recorder(Mutex<Option<ContainerSpec>>);

impl Runtime for Recorder {
    fn start(&self, spec: ContainerSpec) -> LocalBoxFuture<'static, Result<Started, Failure>> {
        *self.0.lock() = Some(spec);
        Box::pin(ready(Err(Failure::denied())))
    }
}

pub(crate) struct Host {
    provider: Provider,
    pub(crate) client: Client,
    recorder: Arc<Recorder>,
    state: TempDir,
}

impl Host {
    pub(crate) fn new() -> Self {
        Self::with_state(TempDir::new().unwrap())
    }

    pub(crate) fn with_state(state: TempDir) -> Self {
        let recorder = Arc::<Recorder>::default();
        let (link, served) = Link::pair();
        let provider = Provider::new(state.path(), recorder.clone()).unwrap();
        provider.serve(served, Identity::embedded());
        Self { provider, client: Client::start(link), recorder, state }
    }

    pub(crate) fn restart(self) -> Self {
        Self::with_state(self.state)
    }

    pub(crate) fn store(&self, part: &str) -> PathBuf {
        self.state.path().join("images").join(part)
    }

    pub(crate) fn count(&self, part: &str) -> usize {
        fs::read_dir(self.store(part)).unwrap().count()
    }

    /// The image, and the progress that came before it.
    pub(crate) async fn try_resolve(
        &self,
        source: &ImageSource,
    ) -> Result<(Image, Vec<(u64, u64)>), Failure> {
        let request = tagged_json(IMAGES_RESOLVE, &Resolve::from(source.clone()));
        let (_scope, mut events) = self.client.open(request);
        let mut progress = Vec::new();
        loop {
            let response = outcome::decode(&events.next_response().await.unwrap())?;
            match serde_json::from_slice(&response).unwrap() {
                Resolving::Progress { done, total } => progress.push((done, total)),
                Resolving::Earlier(_) => panic!("only a pull names the earlier digest"),
                Resolving::Resolved(image) => return Ok((image, progress)),
                Resolving::Installing | Resolving::Output(_) | Resolving::Used(_) => {
                    panic!("{source} is no package")
                }
            }
        }
    }

    pub(crate) async fn resolve(&self, source: &ImageSource) -> Image {
        self.try_resolve(source).await.unwrap().0
    }

    pub(crate) async fn expect_refusal(&self, source: &ImageSource, expected: &str) {
        let refusal = self.try_resolve(source).await.unwrap_err().to_string();
        assert!(refusal.contains(expected), "{refusal}");
    }

    /// What the runtime is asked to start for a run of this image.
    pub(crate) async fn run(
        &self,
        image: &Image,
        source: Option<&ImageSource>,
    ) -> Result<ContainerSpec, Failure> {
        let (_scope, mut events) = self.client.open(run_request(image, source));
        self.started(&events.next_response().await.unwrap())
    }

    /// Like `run`, for another client, which answers each channel with what `supply` gives.
    pub(crate) async fn run_supplied(
        &self,
        client: Identity,
        image: &Image,
        mut supply: impl AsyncFnMut(Bytes) -> Vec<Bytes>,
    ) -> Result<ContainerSpec, Failure> {
        let (link, served) = Link::pair();
        self.provider.serve(served, client);
        let (_scope, mut events) = Client::start(link).open(run_request(image, None));
        loop {
            match events.next().await.unwrap() {
                Event::Response(error) => return self.started(&error),
                Event::Opened(Incoming { request, responder }) => {
                    supply(request).await.into_iter().for_each(|piece| responder.send(piece));
                }
                _ => {}
            }
        }
    }

    fn started(&self, error: &[u8]) -> Result<ContainerSpec, Failure> {
        self.recorder.0.lock().take().ok_or_else(|| Failure::decode(&error[1..]))
    }

    pub(crate) async fn layers(&self, image: &Image) -> Vec<PathBuf> {
        match self.run(image, None).await.unwrap().root {
            Root::Layers(layers) => layers,
            other => panic!("{other:?} has no layers"),
        }
    }

    /// What each layer has in its file `name`, the lowest first.
    pub(crate) async fn names(&self, image: &Image) -> Vec<String> {
        let layers = self.layers(image).await;
        layers.iter().map(|layer| fs::read_to_string(layer.join("name")).unwrap()).collect()
    }
}

fn run_request(image: &Image, source: Option<&ImageSource>) -> Bytes {
    let registries: Vec<_> = image.references.iter().map(|it| &it.registry).collect();
    let request = json!({
        "image": image, "template": "", "memory": 1, "disk": 1, "arguments": null,
        "sandbox": { "image": source, "network": { "hosts": registries } },
    });
    tagged_json(TOOLS_RUN, &request)
}

pub(crate) fn skopeo_copy(options: &[&str], from: &ImageSource, to: &str) {
    let output = Command::new("skopeo")
        .args(["--insecure-policy", "copy", "--dest-tls-verify=false"])
        .args(options)
        .args([&from.to_string(), to])
        .output()
        .expect("skopeo is installed");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}
