//! One pod, from its creation to its deletion.

use std::future::pending;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::LocalBoxFuture;
use futures_util::{FutureExt, StreamExt};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::api::PostParams;
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::watch_object;
use purser_wire::Link;
use purser_wire::payload::pod::REACH_TIME;
use purser_wire::payload::run::Exit;
use purser_wire::payload::sandbox::{Ceiling, VolumeSource};
use tokio::sync::{oneshot, watch};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tracing::{Instrument, Span, info, warn};

use super::cluster::{Cluster, PRESUMED_DEAD};
use super::dial::{Line, Token, dial};
use super::error::{Error, ask};
use super::manifest;
use super::sighting::{Removal, Sighting, Stage};
use crate::runtime::{ContainerSpec, Handle, Started};

/// Enough for a cluster to add a node, and for that to pull a large image.
const START_TIME: Duration = Duration::from_secs(10 * 60);

/// A pod is unschedulable for a moment whenever its claim is new.
const UNPLACED_NOTICE: Duration = Duration::from_secs(3);

const REDIAL: Duration = Duration::from_millis(100);

const KILLED: Exit = Exit::Signal(libc::SIGKILL);

pub(super) async fn start(cluster: Rc<Cluster>, spec: ContainerSpec) -> Result<Started, Error> {
    let token = Token::new();
    let pod = manifest::pod(&cluster.home, &spec, token.hash())?;
    let late = Error::Late { pod: pod.name_any(), waited: START_TIME };
    let start = async {
        for volume in &spec.sandbox.volumes {
            if let VolumeSource::Named(name) = &volume.source {
                cluster.claims.ensure(&spec.identity, name).await?;
            }
        }
        let mut pod = RunPod::create(cluster, pod).await?;
        let link = pod.reach(&token).await?;
        Ok(Started { link, pid: None, unenforced: vec![Ceiling::Pids], handle: Box::new(pod) })
    };
    timeout(START_TIME, start).await.map_err(|_| late)?
}

/// Dropping it deletes the pod.
struct RunPod {
    seen: watch::Receiver<Sighting>,
    stop: CancellationToken,
    line: Option<Rc<Line>>,
    span: Span,
}

impl RunPod {
    async fn create(cluster: Rc<Cluster>, pod: Pod) -> Result<Self, Error> {
        let (created, is_created) = oneshot::channel();
        let (sightings, seen) = watch::channel(Sighting::default());
        let (stop, span) = (CancellationToken::new(), Span::current());
        actix::spawn(keep(cluster, pod, created, sightings, stop.clone()).in_current_span());
        let pod = Self { seen, stop, line: None, span };
        is_created.await.map_err(|_| Error::Ended("Purser is stopping".into()))??;
        Ok(pod)
    }

    /// Follows the pod until its proxy admits us.
    async fn reach(&mut self, token: &Token) -> Result<Link, Error> {
        let (mut reported, mut running_since) = (None, None);
        loop {
            let Sighting { stage, removal } = self.seen.borrow_and_update().clone();
            let mut pause = UNPLACED_NOTICE;
            match (&stage, removal) {
                (_, Some(Removal::Evicted(why))) => return Err(Error::Ended(why)),
                (Stage::Vanished, _) | (_, Some(Removal::Deleted)) => {
                    return Err(Error::Ended("it was deleted".into()));
                }
                (Stage::Ended { exit, message }, _) => {
                    return Err(Error::Ended(format!("it {exit}, saying {message:?}")));
                }
                (Stage::Unpulled { image, answer }, _) => {
                    return Err(Error::Pull { image: image.clone(), answer: answer.clone() });
                }
                (Stage::Uncreated(answer), _) => return Err(Error::Create(answer.clone())),
                (&Stage::Prepared { address, ref certificate, is_running }, _) => {
                    running_since = running_since.or(is_running.then(Instant::now));
                    match dial(address, certificate, token).await {
                        Ok((link, line)) => {
                            self.line = Some(line.into());
                            return Ok(link);
                        }
                        // Before the proxy gives up, which knows less of the reason.
                        Err(error)
                            if running_since.is_some_and(|it| it.elapsed() > REACH_TIME / 2) =>
                        {
                            return Err(Error::Unreachable(address, error));
                        }
                        Err(_) => pause = REDIAL,
                    }
                }
                (Stage::Pending | Stage::Unplaced(_), _) => {}
            }
            if timeout(pause, self.seen.changed()).await.is_err()
                && let Stage::Unplaced(why) = stage
                && reported.replace(why.clone()).as_ref() != Some(&why)
            {
                warn!("its pod cannot be scheduled: {why}");
            }
        }
    }
}

impl Handle for RunPod {
    fn ended(&mut self) -> LocalBoxFuture<'static, Exit> {
        let (mut seen, line) = (self.seen.clone(), self.line.clone());
        let ended = async move {
            seen.wait_for(|seen| seen.stage.is_over()).await.ok();
            let Sighting { stage, removal } = seen.borrow().clone();
            if stage == Stage::Vanished {
                line.inspect(|line| line.hang_up());
                sleep(PRESUMED_DEAD).await;
            }
            match (removal, stage) {
                (Some(Removal::Evicted(why)), _) => {
                    warn!("its pod was evicted: {why}");
                    Exit::Evicted
                }
                (Some(Removal::Deleted), _) => Exit::Deleted,
                (None, Stage::Ended { exit, .. }) => exit,
                (None, _) => KILLED,
            }
        };
        ended.instrument(self.span.clone()).boxed_local()
    }

    fn given_notice(&self) -> LocalBoxFuture<'static, ()> {
        let mut seen = self.seen.clone();
        async move {
            if seen.wait_for(|seen| seen.removal.is_some()).await.is_err() {
                pending().await
            }
        }
        .boxed_local()
    }

    fn has_egress(&self) -> bool {
        true
    }

    fn kill(&mut self) {
        self.line.iter().for_each(|line| line.hang_up());
        self.stop.cancel();
    }
}

impl Drop for RunPod {
    fn drop(&mut self) {
        self.kill();
    }
}

/// Creates the pod, reports on it until it is over, and deletes it. It is a task of its own, so
/// that this happens whoever is still waiting.
async fn keep(
    cluster: Rc<Cluster>,
    pod: Pod,
    created: oneshot::Sender<Result<(), Error>>,
    sightings: watch::Sender<Sighting>,
    stop: CancellationToken,
) {
    let name = pod.name_any();
    cluster.in_use.send_if_modified(|pods| pods.insert(name.clone()));
    let creation = ask("create the pod", cluster.pods.create(&PostParams::default(), &pod)).await;
    let exists = creation.is_ok();
    created.send(creation.map(drop)).ok();
    if exists {
        info!("created the pod {name}");
        let delete = async || cluster.delete(&name).await.unwrap_or_else(|error| warn!("{error}"));
        let stopped = async {
            stop.cancelled().await;
            timeout(PRESUMED_DEAD, delete().then(|()| sightings.closed())).await.ok();
        };
        let last = tokio::select! {
            last = follow(&cluster, &name, &sightings, &stop) => last,
            // Nobody waits for the end, or no news of it comes and the proxy has had its time.
            () = stopped => Stage::Ended { exit: KILLED, message: String::new() },
        };
        // A run's end may be the provider's, so the deletion comes before the news if it can.
        timeout(Duration::from_secs(1), delete()).await.ok();
        sightings.send_modify(|seen| seen.stage = last);
    }
    cluster.in_use.send_if_modified(|pods| pods.remove(&name));
}

/// Passes on every stage but the last, which it returns.
async fn follow(
    cluster: &Cluster,
    name: &str,
    sightings: &watch::Sender<Sighting>,
    stop: &CancellationToken,
) -> Stage {
    let mut changes = pin!(watch_object(cluster.pods.clone(), name).default_backoff());
    while let Some(change) = changes.next().await {
        let Ok(pod) = change.inspect_err(|error| warn!("cannot watch its pod: {error}")) else {
            continue;
        };
        let Sighting { stage, removal } = Sighting::of(pod.as_ref());
        // A deletion of our own is no reason for the end.
        let removal = removal.filter(|it| *it != Removal::Deleted || !stop.is_cancelled());
        sightings.send_modify(|seen| {
            seen.removal = removal.or(seen.removal.take());
            if !stage.is_over() {
                seen.stage = stage.clone();
            }
        });
        if stage.is_over() {
            return stage;
        }
    }
    Stage::Vanished
}
