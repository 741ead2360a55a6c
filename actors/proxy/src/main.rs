//! PID 1 of every container. The proxy serves one begin scope on the link that it inherits, and
//! relays between that scope and the image's program.
//!
//! The proxy has one thread, so it keeps working when the program has reached the container's
//! process limit. Only FUSE mounts and lent folders add threads.

mod begin;
mod connection;
mod egress;
mod exec;
mod file;
mod files;
mod loopback;
mod output;
#[cfg(feature = "kubernetes")]
mod pod;
mod process;
mod program;
mod trust;

use std::env;
use std::os::fd::FromRawFd;
use std::os::unix::net::UnixStream;

use anyhow::{Context, ensure};
use purser_wire::payload::boot::{BOOT_VARIABLE, Boot, LINK_FD};
use purser_wire::{Allocator, Link, Server};

use crate::process::Init;

#[global_allocator]
static ALLOCATOR: Allocator = Allocator;

/// The exit status when the proxy itself fails.
const FAILED: u8 = 125;

fn main() {
    process::relaunch::exec_if_child();
    exec::copy::run_if_asked();
    Allocator::bound_the_heap();
    #[cfg(feature = "kubernetes")]
    if let Ok(task) = env::var(purser_wire::payload::pod::TASK_VARIABLE) {
        return exit_after(pod::run(&task));
    }
    exit_after(run(inherit_link()))
}

fn exit_after(work: impl Future<Output = anyhow::Result<u8>>) {
    actix::System::new().block_on(async {
        let status = work.await.unwrap_or_else(|error| {
            eprintln!("purser-proxy: {error:#}");
            FAILED
        });
        // The kernel kills every other process of the container with this one.
        std::process::exit(status.into())
    })
}

async fn run(link: anyhow::Result<UnixStream>) -> anyhow::Result<u8> {
    let init = Init::claim()?;
    let boot = env::var(BOOT_VARIABLE).context(BOOT_VARIABLE)?;
    let boot: Boot = serde_json::from_str(&boot).context(BOOT_VARIABLE)?;
    let link = Link::socket(tokio::net::UnixStream::from_std(link?)?)?;
    Ok(connection::serve(Server::start(link), init, boot).await)
}

/// Opens the inherited link, and marks every inherited descriptor above standard error
/// close-on-exec so that the program gets none of them.
#[expect(unsafe_code)]
fn inherit_link() -> anyhow::Result<UnixStream> {
    // SAFETY: these only set a flag on descriptors, and fail on those that are not open.
    let is_open = unsafe {
        libc::syscall(libc::SYS_close_range, LINK_FD, u32::MAX, libc::CLOSE_RANGE_CLOEXEC);
        libc::fcntl(LINK_FD, libc::F_SETFD, libc::FD_CLOEXEC) == 0
    };
    ensure!(is_open, "descriptor {LINK_FD} is not a link");
    // SAFETY: it is open, and nothing in this process has opened or claimed a descriptor yet.
    let link = unsafe { UnixStream::from_raw_fd(LINK_FD) };
    link.set_nonblocking(true)?;
    Ok(link)
}
