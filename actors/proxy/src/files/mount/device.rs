//! Having the runtime make a mount, which takes rights that no process of the container has.

use std::io::IoSliceMut;
use std::mem::MaybeUninit;
use std::os::fd::{FromRawFd, OwnedFd};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, anyhow};
use purser_wire::payload::boot::{Boot, MOUNTER_FD, Mounted};
use purser_wire::payload::fuse::Mount;
use purser_wire::payload::json;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendFlags, recvmsg, send};

pub(crate) struct Mounter(Mutex<OwnedFd>);

impl Mounter {
    /// Call it once.
    #[expect(unsafe_code)]
    pub(crate) fn inherit(boot: &Boot) -> Option<Arc<Self>> {
        // SAFETY: the runtime says that it left this descriptor open, and nothing else claims it.
        let claim = || unsafe { OwnedFd::from_raw_fd(MOUNTER_FD) };
        boot.has_mounts.then(|| Arc::new(Self(Mutex::new(claim()))))
    }

    /// The FUSE device, and the id that the proxy's own thread has in its requests. It blocks.
    pub(super) fn mount(&self, mount: &Mount) -> anyhow::Result<(OwnedFd, u32)> {
        let socket = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        send(&*socket, &json(mount), SendFlags::NOSIGNAL)?;
        let (mut answer, mut space) =
            ([0; 8192], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
        let mut carried = RecvAncillaryBuffer::new(&mut space);
        let buffers = &mut [IoSliceMut::new(&mut answer)];
        let length = recvmsg(&*socket, buffers, &mut carried, RecvFlags::CMSG_CLOEXEC)?.bytes;
        let mounted: Mounted =
            serde_json::from_slice(&answer[..length]).context("the runtime did not answer")?;
        let own_thread = mounted.map_err(|why| anyhow!(why))?;
        let device = carried.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
            _ => None,
        });
        Ok((device.context("the runtime sent no device")?, own_thread))
    }
}
