//! The single-threaded process that builds one container and stays as its parent.
//!
//! The spawner forks one for each set of descriptors that arrives on its standard input: the daemon's
//! control socket, the proxy's link, and a standard error.

mod container;
mod copy;
mod disk;
mod fuse;
mod guard;
mod home;
mod host_layer;
mod ids;
mod init;
mod mounts;
mod namespace;
mod network;
mod noted_blocks;
mod owners;
mod quota;
mod resets;
mod root;
mod set_id;
mod source;
mod stage;
mod subordinate;
mod sys;
mod tree;
mod user;

use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::exit;

use purser_wire::payload::account::Account;
use purser_wire::payload::boot::Boot;
use purser_wire::payload::sandbox::VolumeSource;
use rustix::io::fcntl_dupfd_cloexec;
use rustix::process::geteuid;

pub(super) use self::disk::has_loop_devices;
use self::fuse::Mounter;
use self::host_layer::OWN_BIN;
pub(super) use self::ids::HostIds;
use self::ids::Ids;
use self::init::Running;
use self::mounts::{Mounts, Remaining};
use self::quota::Quotas;
pub use self::subordinate::join_subordinate_ids;
pub(super) use self::subordinate::with_right_to_map;
use super::cgroup::OpenCgroup;
use super::descriptors;
use super::error::{Doing, Error};
use super::message::{self, LaunchRequest, Report, SPAWNER};
use crate::runtime::{ContainerSpec, DEFAULT_PATH};

/// If this process was started to fork launchers, does that job and exits. It must be the first call
/// in `main` of any binary that uses [`Embedded`](super::Embedded), before there is a second thread.
pub fn run_launcher_if_asked() {
    if std::env::args_os().next().is_none_or(|name| name != SPAWNER) {
        return;
    }
    if let Err(error) = fork_launchers() {
        eprintln!("{error}");
        exit(1);
    }
    exit(0);
}

/// Returns when the daemon is gone, or in a launcher when its container has ended.
fn fork_launchers() -> io::Result<()> {
    rustix::thread::set_name(c"purser-spawner")?;
    sys::keep_zombies(false);
    let requests = sys::take_stdin()?;
    while let Some(received) = descriptors::receive(&requests)? {
        let Ok([control, link, stderr]) = <[_; 3]>::try_from(received) else { continue };
        match sys::fork() {
            Ok(Some(_)) => {}
            Ok(None) => {
                drop(requests);
                sys::keep_zombies(true);
                sys::set_stderr(stderr)?;
                let private = fcntl_dupfd_cloexec(&link, sys::FIRST_PRIVATE_FD)?;
                drop(link);
                return serve(control.into(), private);
            }
            Err(error) => drop(rustix::io::write(stderr, error.to_string().as_bytes())),
        }
    }
    Ok(())
}

fn serve(control: UnixStream, link: OwnedFd) -> io::Result<()> {
    rustix::thread::set_name(c"purser-launcher")?;
    let mut line = String::new();
    BufReader::new(&control).read_line(&mut line)?;
    let launch: LaunchRequest = serde_json::from_str(&line)?;
    drop(line);

    // If the daemon is gone the container must still be ended, so a failed report stops nothing.
    let report = |report| drop(message::line(&report).and_then(|line| (&control).write_all(&line)));
    let run = || {
        let rootless = !geteuid().is_root();
        stage::reset_process(rootless)?;
        let cgroup = OpenCgroup::create(&launch.cgroup)?;
        let (running, started) = start(&launch, &cgroup, link, rootless)?;
        report(started);
        running.supervise(&control, &cgroup, &report).doing("wait for the container")
    };
    report(run().map_or_else(|error| Report::Failed(error.into()), Report::Ended));
    Ok(())
}

/// Builds the container and starts its proxy. Also returns what to tell the daemon.
fn start(
    launch: &LaunchRequest,
    cgroup: &OpenCgroup,
    link: OwnedFd,
    rootless: bool,
) -> Result<(Running, Report), Error> {
    let spec = &launch.spec;
    if spec.root.is_host() {
        host_layer::ensure(&launch.layout, &launch.guarded.hidden)
            .doing("prepare the files of the `host` image")?;
    }
    let ranges = subordinate::of(launch);
    stage::unshare(rootless, ranges)?;
    let lower = root::Lower::of(launch)?.with_owners(spec, ranges);
    let lower = lower.doing("give the image's files their owners")?;
    let (ids, lack_of_ids) = match &launch.host_ids {
        _ if rootless || spec.sandbox.shares_host_ids => (Ids::of_launcher(launch), None),
        HostIds::Blocks => (Ids::claim(launch, &lower).doing("get ids for the container")?, None),
        other => (Ids::of_launcher(launch), other.shortfall()),
    };
    let mounts = Mounts::open(launch, rootless, &ids)?;
    stage::enter(&launch.layout)?;
    let mut warnings = Vec::from_iter(disk::mount(launch)?);
    warnings.extend(network::redirect_to_proxy(&spec.sandbox.network));
    warnings.extend(lack_of_ids);
    cgroup.enter()?;
    ids.act_as_root().doing("act as the container's root")?;

    let hostname = root::hostname(spec);
    let tree = root::mount(lower, &hostname, rootless, &ids)?;
    let account = user::find(&tree, spec)?;
    let user_is_mapped_to_root = rootless || spec.sandbox.user_owns_roots_files;
    let owner = user::owner(&account.user, user_is_mapped_to_root, &ids)?;
    let mut boot = boot(spec, account, user_is_mapped_to_root);
    root::add_time_zone(&tree, &boot, ids.root());
    let home = home::mount(launch, &tree, &boot, mounts.paths(), owner, &ids)?;
    root::mount_system(&tree, launch)?;
    let Remaining { warnings: limits, split_folders } =
        mounts.attach(&tree, home.as_deref(), owner)?;
    warnings.extend(limits);
    let quotas = ids.as_host(|| Ok(Quotas::open(launch, &tree, home.as_deref())));
    let quotas = quotas.doing("act as the host's root")??;
    drop(tree);
    stage::leave_host(&launch.layout)?;

    boot.split_folders = split_folders;
    boot.has_mounts |= !boot.split_folders.is_empty();
    boot.owner_in_mounts = boot.has_mounts.then(|| (owner.uid.as_raw(), owner.gid.as_raw()));
    let (ours, theirs) = boot.has_mounts.then(container::socket).transpose()?.unzip();
    super::sockets::send(&link).doing("hand the provider its sockets")?;
    let resets = resets::sockets();
    boot.reset_sockets = resets.len();
    let mut volumes = spec.sandbox.volumes.iter();
    let writes_to_host =
        volumes.any(|it| !it.read_only && matches!(it.source, VolumeSource::Host(_)));
    let (chmods, their_chmods) = writes_to_host.then(container::socket).transpose()?.unzip();
    let (mut container, init) =
        container::create(&boot, hostname, link, theirs, resets, their_chmods, &ids)?;
    let chmods =
        chmods.map(descriptors::receive).transpose().doing("watch the container's calls")?;
    let chmods = chmods.flatten().and_then(|mut listener| listener.pop());
    let mounter =
        ours.map(|socket| Mounter::prepare(socket, &init, spec, &boot.split_folders, owner));
    let mounter = mounter.transpose()?;
    ids.act_as_host().doing("act as the host's root")?;
    cgroup.leave_and_limit(spec)?;
    sys::ignore_stop_signals();
    container.start().map_err(|error| container::failed(&error))?;
    let started = Report::Started { pid: init.pid(), warnings };
    Ok((Running { init, mounter, chmods, ids, quotas }, started))
}

fn boot(spec: &ContainerSpec, account: Account, user_is_mapped_to_root: bool) -> Boot {
    let added = spec.root.additions().into_iter().flat_map(|additions| &additions.path);
    let added: String = added.map(|folder| format!("{}:", folder.display())).collect();
    let path = if spec.root.is_host() {
        format!("/{OWN_BIN}:{added}{DEFAULT_PATH}")
    } else {
        DEFAULT_PATH.to_owned()
    };
    Boot { user_is_mapped_to_root, ..spec.boot(&path).run_as(account) }
}
