//! Creates one run's pod, connects to its proxy, watches it, and deletes it.

use std::future::pending;
use std::pin::pin;
use std::sync::Arc;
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

use super::cluster::{Cluster, PROXY_EXIT_TIME};
use super::dial::{LinkSocket, Token, dial};
use super::error::{Error, api_call};
use super::manifest;
use super::state::{PodState, Removal, Stage};
use crate::runtime::{ContainerSpec, Handle, Started};

/// Long enough for a cluster to add a node, and for the node to pull a large image.
const START_TIME: Duration = Duration::from_secs(10 * 60);

/// How long a pod is unschedulable before that is logged. A new claim always causes a short wait.
const UNSCHEDULABLE_LOG_DELAY: Duration = Duration::from_secs(3);

const REDIAL_DELAY: Duration = Duration::from_millis(100);

const KILLED: Exit = Exit::Signal(libc::SIGKILL);

pub(super) async fn start(cluster: Arc<Cluster>, spec: ContainerSpec) -> Result<Started, Error> {
    let token = Token::new();
    let pod = manifest::pod(&cluster.provider, &spec, token.hash())?;
    let timed_out = Error::StartTimeout { pod: pod.name_any(), waited: START_TIME };
    let start = async {
        for volume in &spec.sandbox.volumes {
            if let VolumeSource::Named(name) = &volume.source {
                cluster.claims.ensure(&spec.identity, name).await?;
            }
        }
        let mut pod = RunPod::create(cluster, pod).await?;
        let link = pod.connect(&token).await?;
        Ok(Started { link, pid: None, unenforced: vec![Ceiling::Pids], handle: Box::new(pod) })
    };
    timeout(START_TIME, start).await.map_err(|_| timed_out)?
}

/// The handle of a run's pod. Dropping it deletes the pod.
struct RunPod {
    state: watch::Receiver<PodState>,
    stop: CancellationToken,
    socket: Option<Arc<LinkSocket>>,
    span: Span,
}

impl RunPod {
    async fn create(cluster: Arc<Cluster>, pod: Pod) -> Result<Self, Error> {
        let (created, is_created) = oneshot::channel();
        let (states, state) = watch::channel(PodState::default());
        let (stop, span) = (CancellationToken::new(), Span::current());
        actix::spawn(manage(cluster, pod, created, states, stop.clone()).in_current_span());
        let pod = Self { state, stop, socket: None, span };
        is_created.await.map_err(|_| Error::Ended("Purser is stopping".into()))??;
        Ok(pod)
    }

    /// Waits for the pod to start, and connects to its proxy.
    async fn connect(&mut self, token: &Token) -> Result<Link, Error> {
        let (mut reported, mut running_since) = (None, None);
        loop {
            let PodState { stage, removal } = self.state.borrow_and_update().clone();
            let mut pause = UNSCHEDULABLE_LOG_DELAY;
            match (&stage, removal) {
                (_, Some(Removal::Evicted(why))) => return Err(Error::Ended(why)),
                (Stage::Lost, _) | (_, Some(Removal::Deleted)) => {
                    return Err(Error::Ended("it was deleted".into()));
                }
                (Stage::Ended { exit, message }, _) => {
                    return Err(Error::Ended(format!("it {exit}, with the message {message:?}")));
                }
                (Stage::PullFailed { image, message }, _) => {
                    return Err(Error::Pull { image: image.clone(), message: message.clone() });
                }
                (Stage::CreateFailed(message), _) => return Err(Error::Create(message.clone())),
                (&Stage::Prepared { address, ref certificate, is_running }, _) => {
                    running_since = running_since.or(is_running.then(Instant::now));
                    match dial(address, certificate, token).await {
                        Ok((link, socket)) => {
                            self.socket = Some(socket.into());
                            return Ok(link);
                        }
                        // Fail before the proxy's own timeout, whose message would not say why
                        // the connection failed.
                        Err(error)
                            if running_since.is_some_and(|it| it.elapsed() > REACH_TIME / 2) =>
                        {
                            return Err(Error::Unreachable(address, error));
                        }
                        Err(_) => pause = REDIAL_DELAY,
                    }
                }
                (Stage::Pending | Stage::Unschedulable(_), _) => {}
            }
            if timeout(pause, self.state.changed()).await.is_err()
                && let Stage::Unschedulable(why) = stage
                && reported.replace(why.clone()).as_ref() != Some(&why)
            {
                warn!("its pod cannot be scheduled: {why}");
            }
        }
    }
}

impl Handle for RunPod {
    fn ended(&mut self) -> LocalBoxFuture<'static, Exit> {
        let (mut state, socket) = (self.state.clone(), self.socket.clone());
        let ended = async move {
            state.wait_for(|state| state.stage.is_over()).await.ok();
            let PodState { stage, removal } = state.borrow().clone();
            if stage == Stage::Lost {
                socket.inspect(|socket| socket.shut_down_writes());
                sleep(PROXY_EXIT_TIME).await;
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
        let mut state = self.state.clone();
        async move {
            if state.wait_for(|state| state.removal.is_some()).await.is_err() {
                pending().await
            }
        }
        .boxed_local()
    }

    fn has_egress(&self) -> bool {
        true
    }

    fn kill(&mut self) {
        self.socket.iter().for_each(|socket| socket.shut_down_writes());
        self.stop.cancel();
    }
}

impl Drop for RunPod {
    fn drop(&mut self) {
        self.kill();
    }
}

/// Creates the pod, publishes its state until it has ended, and deletes it. This runs as a separate
/// task, so that the pod is deleted even if the caller has stopped waiting.
async fn manage(
    cluster: Arc<Cluster>,
    pod: Pod,
    created: oneshot::Sender<Result<(), Error>>,
    states: watch::Sender<PodState>,
    stop: CancellationToken,
) {
    let name = pod.name_any();
    cluster.in_use.send_if_modified(|pods| pods.insert(name.clone()));
    let creation =
        api_call("create the pod", cluster.pods.create(&PostParams::default(), &pod)).await;
    let exists = creation.is_ok();
    created.send(creation.map(drop)).ok();
    if exists {
        info!("created the pod {name}");
        let delete = async || cluster.delete(&name).await.unwrap_or_else(|error| warn!("{error}"));
        let stopped = async {
            stop.cancelled().await;
            timeout(PROXY_EXIT_TIME, delete().then(|()| states.closed())).await.ok();
        };
        let last = tokio::select! {
            last = watch_until_ended(&cluster, &name, &states, &stop) => last,
            // Either the handle was dropped, or the API server has reported no end in the time
            // that the proxy needs to exit.
            () = stopped => Stage::Ended { exit: KILLED, message: String::new() },
        };
        // Delete the pod before publishing its end, because a provider that is shutting down
        // exits as soon as its last run has ended.
        timeout(Duration::from_secs(1), delete()).await.ok();
        states.send_modify(|state| state.stage = last);
    }
    cluster.in_use.send_if_modified(|pods| pods.remove(&name));
}

/// Publishes each change of the pod's state. The final stage is returned instead.
async fn watch_until_ended(
    cluster: &Cluster,
    name: &str,
    states: &watch::Sender<PodState>,
    stop: &CancellationToken,
) -> Stage {
    let mut changes = pin!(watch_object(cluster.pods.clone(), name).default_backoff());
    while let Some(change) = changes.next().await {
        let Ok(pod) = change.inspect_err(|error| warn!("cannot watch its pod: {error}")) else {
            continue;
        };
        let PodState { stage, removal } = PodState::of(pod.as_ref());
        // If Purser itself deleted the pod, do not report the deletion as the cause of its end.
        let removal = removal.filter(|it| *it != Removal::Deleted || !stop.is_cancelled());
        states.send_modify(|state| {
            state.removal = removal.or(state.removal.take());
            if !stage.is_over() {
                state.stage = stage.clone();
            }
        });
        if stage.is_over() {
            return stage;
        }
    }
    Stage::Lost
}
