//! Relays file requests without parsing them, for a run's FUSE mounts and `containers::fuse_serve`.

use bytes::Bytes;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use purser_wire::payload::fuse::{self, FileKind, Mount, ServeRun};
use purser_wire::payload::run::{FuseMount, RunRequest};
use purser_wire::payload::{Failure, Kind, outcome, tagged_json, untag};
use purser_wire::tags::{self, Channel, Tags};
use purser_wire::{Client, Event, Events, Incoming, Responder, Scope};

/// A run's mounts by their ids, in the order in which they are made: files, then folders.
#[derive(Clone, Default)]
pub(crate) struct Mounts(Vec<(String, Mount)>);

impl Mounts {
    /// The request's paths have been checked.
    pub(crate) fn of(request: &RunRequest) -> Self {
        let of_kind = |kind| {
            move |it: &FuseMount| Some((it.id.clone(), Mount { path: it.path().ok()?, kind }))
        };
        let files = request.fuse_file_mounts.iter().filter_map(of_kind(FileKind::File));
        let folders = request.fuse_directory_mounts.iter().filter_map(of_kind(FileKind::Directory));
        Self(files.chain(folders).collect())
    }

    pub(crate) fn points(&self) -> Vec<Mount> {
        self.0.iter().map(|(_, mount)| mount.clone()).collect()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Makes the mounts one at a time. Each mount's requests then go to the run's client.
    pub(crate) async fn make(self, proxy: Client, run: Scope, kind: Kind) -> Result<(), Failure> {
        for (id, mount) in self.0 {
            let (scope, mut events) = proxy.open(tagged_json(tags::proxy::FUSE_MOUNT, &mount));
            let why = match events.next_response().await.as_ref().and_then(untag) {
                Some((0, _)) => None,
                Some((_, why)) => Some(String::from_utf8_lossy(&why).into_owned()),
                None => Some("the container's proxy did not answer".to_owned()),
            };
            if let Some(why) = why {
                return Err(Failure::new("mount", format!("cannot mount {}: {why}", mount.path)));
            }
            let run = run.clone();
            actix::spawn(async move {
                let _open = scope;
                while let Some(event) = events.next().await {
                    let Event::Opened(Incoming { request, responder }) = event else { continue };
                    // The request is kept until its answer, so that it still counts against the
                    // memory budget of the proxy's link.
                    if let Some(ask) = on_run(&request, &id, kind) {
                        actix::spawn(relay(ask, &run, responder).map(|()| drop(request)));
                    }
                }
            });
        }
        Ok(())
    }
}

fn on_run(request: &Bytes, mount: &str, kind: Kind) -> Option<Bytes> {
    let (tag, ask) = untag(request).filter(|(_, ask)| ask.len() <= fuse::MAX_ASK)?;
    fuse::on_run(Tags::run_provider(kind).tag(Channel::Fuse(tag))?, mount, &ask)
}

/// Sends the ask at once, which keeps asks in their order. The future relays the answer.
fn relay(ask: Bytes, onward: &Scope, responder: Responder) -> impl Future<Output = ()> + use<> {
    onward.open(ask).one().map(|answer| answer.map_or((), |answer| responder.answer(answer)))
}

/// Serves `containers::fuse_serve`. `proxy` is `None` unless the client owns the container and it
/// has started.
pub(crate) async fn serve(
    request: ServeRun,
    proxy: Option<Client>,
    scope: Scope,
    mut from_client: Events,
) {
    let Some(proxy) = proxy else { return scope.respond(outcome::error(&Failure::missing())) };
    let (served, mut from_proxy) = proxy.open(tagged_json(tags::proxy::FUSE_SERVE, &request.serve));
    drop(proxy);
    let (mut is_answered, mut stops, mut asks) = (false, Vec::new(), FuturesUnordered::new());
    loop {
        tokio::select! {
            biased;
            event = from_proxy.next() => match event {
                Some(Event::Response(answer)) if !is_answered => {
                    is_answered = true;
                    scope.respond(answer);
                }
                None | Some(Event::Finished) => break,
                Some(_) => {}
            },
            Some(()) = asks.next() => {}
            event = from_client.next() => match event {
                Some(Event::Opened(Incoming { request, responder })) => match request.first() {
                    // No frame answers a stop, so its channel stays open until the scope's finish.
                    Some(&fuse::STOP) => stops.push((responder, served.open(request))),
                    Some(&tag) if fuse::is_ask(tag) => asks.push(relay(request, &served, responder)),
                    _ => {}
                },
                Some(_) => {}
                None => return drop(served.open(Bytes::from_static(&[fuse::STOP]))),
            },
        }
    }
    if !is_answered {
        scope.respond(outcome::error(&Failure::missing()));
    }
    // Each ask has its answer by now, or has ended with the proxy's scope.
    asks.count().await;
    scope.finish();
}
