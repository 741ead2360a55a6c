//! FUSE mounts, made from outside so that the container needs neither the device nor a capability.
//!
//! Every mount point is found before the container runs and before any mount exists. So no process
//! can race the search, and it never enters a FUSE mount, which could block the launcher.
//! The launcher keeps no copy of a device: the proxy's death must end the mount's requests.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;

use purser_wire::payload::boot::Mounted;
use purser_wire::payload::fuse::{FileKind, Mount};
use purser_wire::payload::{ContainerPath, json};
use rustix::fs::FileType;
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsconfig_set_flag,
    fsconfig_set_string, fsmount, fsopen,
};
use rustix::net::{RecvFlags, recv};
use rustix::thread::{
    LinkNameSpaceType, ThreadNameSpaceType, move_into_link_name_space, move_into_thread_name_spaces,
};

use super::init::Child;
use super::mounts;
use super::tree::{self, Owner, Tree};
use crate::runtime::ContainerSpec;
use crate::runtime::embedded::descriptors;
use crate::runtime::embedded::error::{Doing, Error};

/// The mounts that are yet to be made.
pub(super) struct Mounter {
    requests: OwnedFd,
    pending: Vec<Pending>,
}

struct Pending {
    mount: Mount,
    point: OwnedFd,
    /// The path of `point`, with no link in it.
    place: PathBuf,
    device: File,
    /// The tmpfs for the secrets of a split folder.
    memory: Option<OwnedFd>,
}

impl Mounter {
    /// Call it after `init` has entered the container's root, and before it is started.
    pub(super) fn prepare(
        requests: OwnedFd,
        init: &Child,
        spec: &ContainerSpec,
        split_folders: &[ContainerPath],
        owner: Owner,
    ) -> Result<Self, Error> {
        let tree = inside(init, || Tree::open("/")).doing("enter the container")?;
        let split = |path: &ContainerPath| Mount { path: path.clone(), kind: FileKind::Directory };
        let split = split_folders.iter().map(|path| (split(path), true));
        let mut pending = Vec::<Pending>::new();
        for (mount, is_split) in spec.fuse_mounts.iter().map(|it| (it.clone(), false)).chain(split)
        {
            let folder = mount.path.clone();
            let device = match File::options().read(true).write(true).open("/dev/fuse") {
                Err(cause) if is_split => return Err(Error::NoFuseForSecret { folder, cause }),
                device => device.map_err(Error::NoFuse)?,
            };
            let point = mounts::target(&tree, &mount.path, file_type(&mount), owner)?;
            let place = tree.locate(&point).doing(format_args!("find {}", mount.path))?;
            let overlaps =
                |it: &&Pending| it.place.starts_with(&place) || place.starts_with(&it.place);
            match pending.iter().find(overlaps).map(|other| other.mount.path.clone()) {
                Some(other) if is_split => return Err(Error::NestedWithSecret { folder, other }),
                Some(_) => return Err(Error::Covered(mount.path)),
                None => {}
            }
            // Only the proxy gets this descriptor, so the mode need not keep anyone out.
            let memory = is_split.then(|| tree::tmpfs(spec.memory, 0o777)).transpose();
            let memory = memory.doing(format_args!("make a tmpfs for the secrets in {folder}"))?;
            pending.push(Pending { mount, point, place, device, memory });
        }
        Ok(Self { requests, pending })
    }

    /// Makes the mount that the proxy has asked for. Returns `None` if no further request will be
    /// served.
    pub(super) fn serve_one(mut self, init: &Child) -> Option<Self> {
        let mut request = vec![0; 64 << 10];
        let (length, _) = recv(&self.requests, &mut request[..], RecvFlags::DONTWAIT).ok()?;
        // The proxy is not trusted: any request but one for a pending mount closes the socket.
        let wanted: Mount = serde_json::from_slice(&request[..length]).ok()?;
        let made = self.pending.remove(self.pending.iter().position(|it| it.mount == wanted)?);
        let mounted: Mounted = made.make(init).map(|()| init.pid()).map_err(|it| it.to_string());
        let carried = [Some(made.device.as_fd()), made.memory.as_ref().map(AsFd::as_fd)];
        let carried = Vec::from_iter(carried.into_iter().flatten().filter(|_| mounted.is_ok()));
        descriptors::send(&self.requests, &json(&mounted), &carried).ok()?;
        (!self.pending.is_empty()).then_some(self)
    }
}

impl AsFd for Mounter {
    /// Becomes readable when the proxy asks for a mount.
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.requests.as_fd()
    }
}

impl Pending {
    fn make(&self, init: &Child) -> io::Result<()> {
        let context = fsopen("fuse", FsOpenFlags::FSOPEN_CLOEXEC)?;
        let options = [
            ("source", "purser".to_owned()),
            ("fd", self.device.as_raw_fd().to_string()),
            ("rootmode", format!("{:o}", file_type(&self.mount).as_raw_mode())),
            ("user_id", "0".to_owned()),
            ("group_id", "0".to_owned()),
        ];
        for (name, value) in options {
            fsconfig_set_string(&context, name, value)?;
        }
        fsconfig_set_flag(&context, "allow_other")?;
        // The kernel never looks up a mount's root. This flag makes it fetch the file's size at
        // each open.
        if self.mount.kind == FileKind::File {
            fsconfig_set_flag(&context, "default_permissions")?;
        }
        fsconfig_create(&context)?;
        let inert = MountAttrFlags::MOUNT_ATTR_NOSUID | MountAttrFlags::MOUNT_ATTR_NODEV;
        let mount = fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, inert)?;
        inside(init, || tree::attach(&mount, &self.point))
    }
}

fn file_type(mount: &Mount) -> FileType {
    match mount.kind {
        FileKind::File => FileType::RegularFile,
        FileKind::Directory => FileType::Directory,
    }
}

/// Runs `work` in the container's mount namespace.
fn inside<T>(init: &Child, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    let home = File::open("/proc/self/ns/mnt")?;
    move_into_thread_name_spaces(init.as_fd(), ThreadNameSpaceType::MOUNT)?;
    let result = work();
    move_into_link_name_space(home.as_fd(), Some(LinkNameSpaceType::Mount))?;
    result
}
