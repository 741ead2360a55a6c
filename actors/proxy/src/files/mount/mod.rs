//! `fuse::mount`: a FUSE mount whose operations are sent to the other end of a scope.
//!
//! The runtime makes the mount from outside and hands over the device. The mount's threads wait for
//! answers that the proxy's main thread relays, so that thread must never wait for a mount. Its
//! requests fail with `EDEADLK`, and it starts programs through [`crate::process::relaunch`]. When
//! the proxy dies the device closes, which ends every request that is still waiting.

mod cache;
mod convert;
mod device;
mod kernel;
mod listings;
mod locks;
mod nodes;
mod plain;
mod read_ahead;
mod remote;
mod view;

use std::sync::{Arc, mpsc};
use std::{io, thread};

use fuser::{Config, Session, SessionACL};
use purser_wire::payload::fuse::{FileKind, Mount};
use purser_wire::payload::tagged;
use purser_wire::{Events, Scope};
use tokio::runtime::Handle;

pub(crate) use self::cache::forget_all;
use self::device::Made;
pub(crate) use self::device::Mounter;
use self::kernel::Kernel;
pub(super) use self::remote::Job;
use self::remote::Remote;
use self::view::View;
use crate::process::Owner;

/// How many requests of one mount are worked on at once.
const THREADS: usize = 4;

/// Makes the mount, and serves it for the rest of the proxy's life.
pub(crate) async fn mount(
    mount: Mount,
    mounter: Option<Arc<Mounter>>,
    owner: Owner,
    scope: Scope,
    mut events: Events,
) {
    let refuse = |scope: &Scope, why: &str| {
        scope.respond(tagged(1, why.as_bytes()));
        scope.finish();
    };
    let Some(mounter) = mounter else {
        return refuse(&scope, "this container's runtime makes no FUSE mounts; use a volume");
    };
    let (answers, remote) = (scope.clone(), Remote::new(scope.clone(), Handle::current()));
    let run = move || match mounter.mount(&mount) {
        Ok(made) => {
            answers.respond(tagged(0, &[]));
            if let Err(error) = serve(made, View::new(remote, mount.kind), owner) {
                eprintln!("purser-proxy: the mount at {} has failed: {error}", mount.path);
            }
        }
        Err(error) => refuse(&answers, &error.to_string()),
    };
    if let Err(error) = thread::Builder::new().name("mount".into()).spawn(run) {
        return refuse(&scope, &format!("no thread can be started for it: {error}; raise `pids`"));
    }
    // The other end has no channel to open here.
    events.next_response().await;
}

/// Serves a mounted folder whose operations another thread of this proxy takes from `jobs`.
pub(super) fn serve_locally(made: Made, jobs: mpsc::Sender<Job>, owner: Owner) -> io::Result<()> {
    let view = View::new(Remote::Local(jobs), FileKind::Directory);
    let run = move || {
        if let Err(error) = serve(made, view, owner) {
            eprintln!("purser-proxy: the mount of a secret's folder has failed: {error}");
        }
    };
    thread::Builder::new().name("mount".into()).spawn(run).map(drop)
}

fn serve(Made { device, main_thread, .. }: Made, view: View, owner: Owner) -> io::Result<()> {
    let (view, mut config) = (Arc::new(view), Config::default());
    config.n_threads = Some(THREADS);
    let kernel = Kernel::new(view.clone(), owner, main_thread);
    let session = Session::from_fd(kernel, device, SessionACL::All, config)?;
    view.notify_through(session.notifier());
    session.run()
}
