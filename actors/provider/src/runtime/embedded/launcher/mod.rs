//! The single-threaded process that builds one container and stays as its parent.
//!
//! It finds the daemon's control socket on standard input and the proxy's link on standard output.

mod container;
mod copy;
mod disk;
mod fuse;
mod guard;
mod home;
mod host_layer;
mod init;
mod mounts;
mod network;
mod resets;
mod root;
mod source;
mod stage;
mod sys;
mod tree;
mod user;

use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::exit;

use purser_wire::payload::account::Account;
use purser_wire::payload::boot::Boot;
use rustix::process::geteuid;

pub(super) use self::disk::has_loop_devices;
use self::fuse::Mounter;
use self::host_layer::OWN_BIN;
use self::init::Init;
use self::mounts::{Mounts, Remaining};
use super::cgroup::OpenCgroup;
use super::error::{Doing, Error};
use super::message::{self, LAUNCHER, LaunchRequest, Report};
use crate::runtime::{ContainerSpec, DEFAULT_PATH};

/// If this process was started as a launcher, does that job and exits. It must be the first call
/// in `main` of any binary that uses [`Embedded`](super::Embedded), before there is a second thread.
pub fn run_launcher_if_asked() {
    if std::env::args_os().next().is_none_or(|name| name != LAUNCHER) {
        return;
    }
    if let Err(error) = serve() {
        eprintln!("{error}");
        exit(1);
    }
    exit(0);
}

fn serve() -> io::Result<()> {
    rustix::thread::set_name(c"purser-launcher")?;
    let null = File::options().read(true).write(true).open("/dev/null")?;
    let control = UnixStream::from(sys::take_over(io::stdin(), &null)?);
    let link = sys::take_over(io::stdout(), &null)?;
    drop(null);

    let mut line = String::new();
    BufReader::new(&control).read_line(&mut line)?;
    let launch: LaunchRequest = serde_json::from_str(&line)?;

    // If the daemon is gone the container must still be ended, so a failed report stops nothing.
    let report = |report| drop(message::line(&report).and_then(|line| (&control).write_all(&line)));
    let run = || {
        let cgroup = OpenCgroup::create(&launch.cgroup)?;
        let (init, mounter, started) = start(&launch, &cgroup, link)?;
        report(started);
        init.supervise(&control, mounter, &cgroup).doing("wait for the container")
    };
    report(run().map_or_else(|error| Report::Failed(error.into()), Report::Ended));
    Ok(())
}

/// Builds the container and starts its proxy. Also returns what to tell the daemon.
fn start(
    launch: &LaunchRequest,
    cgroup: &OpenCgroup,
    link: OwnedFd,
) -> Result<(Init, Option<Mounter>, Report), Error> {
    let spec = &launch.spec;
    let rootless = !geteuid().is_root();
    stage::reset_process(rootless)?;
    if spec.root.is_host() {
        host_layer::ensure(&launch.layout, &launch.guarded.hidden)
            .doing("prepare the files of the `host` image")?;
    }
    stage::unshare(rootless)?;
    let mounts = Mounts::open(launch, rootless)?;
    let lower = root::Lower::of(launch)?;
    stage::enter(&launch.layout)?;
    let mut warnings = Vec::from_iter(disk::mount(launch)?);
    warnings.extend(network::redirect_to_proxy(&spec.sandbox.network));
    cgroup.enter()?;

    let hostname = root::hostname(spec);
    let tree = root::mount(lower, &hostname, rootless)?;
    let account = user::find(&tree, spec)?;
    let only_root_is_mapped = rootless || spec.sandbox.user_owns_roots_files;
    let owner = user::owner(&account.user, only_root_is_mapped);
    let mut boot = boot(spec, account, only_root_is_mapped);
    root::add_time_zone(&tree, &boot);
    let home = home::mount(launch, &tree, &boot, mounts.paths(), owner)?;
    root::mount_system(&tree, launch)?;
    let Remaining { warnings: limits, split_folders } =
        mounts.attach(&tree, home.as_deref(), owner)?;
    warnings.extend(limits);
    drop(tree);
    stage::leave_host(&launch.layout)?;

    boot.split_folders = split_folders;
    boot.has_mounts |= !boot.split_folders.is_empty();
    let (ours, theirs) = boot.has_mounts.then(fuse::sockets).transpose()?.unzip();
    super::sockets::send(&link).doing("hand the provider its sockets")?;
    let resets = resets::sockets();
    boot.reset_sockets = resets.len();
    let (mut container, init) = container::create(&boot, hostname, link, theirs, resets)?;
    let mounter =
        ours.map(|socket| Mounter::prepare(socket, &init, spec, &boot.split_folders, owner));
    let mounter = mounter.transpose()?;
    cgroup.leave_and_limit(spec)?;
    sys::ignore_stop_signals();
    container.start().map_err(|error| container::failed(&error))?;
    let started = Report::Started { pid: init.pid(), keeps_home: home.is_some(), warnings };
    Ok((init, mounter, started))
}

fn boot(spec: &ContainerSpec, account: Account, only_root_is_mapped: bool) -> Boot {
    let added = spec.root.additions().into_iter().flat_map(|additions| &additions.path);
    let added: String = added.map(|folder| format!("{}:", folder.display())).collect();
    let path = if spec.root.is_host() {
        format!("/{OWN_BIN}:{added}{DEFAULT_PATH}")
    } else {
        DEFAULT_PATH.to_owned()
    };
    Boot { only_root_is_mapped, ..spec.boot(&path).run_as(account) }
}
