//! Asks the runtime to make a mount, which needs rights that no process of the container has.

use std::io::IoSliceMut;
use std::mem::MaybeUninit;
use std::os::fd::{FromRawFd, OwnedFd};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, anyhow, bail};
use purser_wire::payload::boot::{Boot, MOUNTER_FD, Mounted};
use purser_wire::payload::fuse::Mount;
use purser_wire::payload::json;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendFlags, recvmsg, send};

pub(crate) struct Mounter(Mutex<OwnedFd>);

/// A mount that the runtime has made.
pub(in crate::files) struct Made {
    pub(super) device: OwnedFd,
    /// The id that the proxy's main thread has in the mount's requests.
    pub(super) main_thread: u32,
    /// An empty tmpfs, for a split folder.
    pub(in crate::files) memory: Option<OwnedFd>,
}

impl Mounter {
    /// Takes ownership of the inherited socket, so call it only once.
    #[expect(unsafe_code)]
    pub(crate) fn inherit(boot: &Boot) -> Option<Arc<Self>> {
        // SAFETY: the runtime says that it left this descriptor open, and nothing else claims it.
        let claim = || unsafe { OwnedFd::from_raw_fd(MOUNTER_FD) };
        boot.has_mounts.then(|| Arc::new(Self(Mutex::new(claim()))))
    }

    /// Blocks until the runtime answers.
    pub(in crate::files) fn mount(&self, mount: &Mount) -> anyhow::Result<Made> {
        let socket = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        send(&*socket, &json(mount), SendFlags::NOSIGNAL)?;
        let (mut answer, mut space) =
            ([0; 8192], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))]);
        let mut carried = RecvAncillaryBuffer::new(&mut space);
        let buffers = &mut [IoSliceMut::new(&mut answer)];
        let length = recvmsg(&*socket, buffers, &mut carried, RecvFlags::CMSG_CLOEXEC)?.bytes;
        let mounted: Mounted =
            serde_json::from_slice(&answer[..length]).context("the runtime did not answer")?;
        let main_thread = mounted.map_err(|why| anyhow!(why))?;
        let Some(RecvAncillaryMessage::ScmRights(mut descriptors)) = carried.drain().next() else {
            bail!("the runtime sent no descriptors");
        };
        let device = descriptors.next().context("the runtime sent no device")?;
        Ok(Made { device, main_thread, memory: descriptors.next() })
    }
}
