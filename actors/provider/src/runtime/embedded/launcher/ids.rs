//! The host's ids behind a container's users and groups, under a root daemon.
//!
//! Each container claims a *block* of 65,536 ids that nothing else on the host uses, and gets a user
//! namespace that maps its own ids to them. Its layers and volumes are *id-mapped*: the mount shifts
//! every owner in the same way, so a file has the same owner on disk as in the container.

use std::collections::BTreeSet;
use std::env::set_current_dir;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::thread;

use purser_wire::payload::sandbox::VolumeSource;
use rustix::fs::{Gid, Uid};
use rustix::mount::{MountFlags, mount};
use rustix::thread::UnshareFlags;
use serde::{Deserialize, Serialize};

use super::namespace::{self, Extent, Unmapped};
use super::root::Lower;
use super::subordinate::{self, Ranges};
use super::tree::{self, Owner};
use super::{noted_blocks, stage, sys, user};
use crate::container::is_volume_name;
use crate::runtime::embedded::layout::Layout;
use crate::runtime::embedded::message::LaunchRequest;

const BLOCK: u32 = 1 << 16;

/// These ids lie above those of SSSD and FreeIPA, and below 2³¹. systemd leaves them unused.
const FIRST_ID: u32 = 0x7740_0000;
const BLOCKS: u32 = (0x7FFE_0000 - FIRST_ID) / BLOCK;

/// The most blocks for one container. An image can name any number of groups and owners.
pub(super) const MOST_BLOCKS_EACH: usize = 8;

/// A launcher locks one byte of this file for each of its blocks, whichever daemon started it.
const CLAIMS: &str = "/run/purser-ids";

/// Which ids this host can give to containers.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(in super::super) enum HostIds {
    /// Root's daemon gives each container blocks of its own.
    Blocks,
    /// The daemon is root but cannot give out blocks, for this reason. Containers share the host's ids.
    Shared(String),
    /// An ordinary user's containers have that user's own id and these.
    Subordinate(Ranges),
    /// An ordinary user's containers have only that user's own id, for this reason.
    Single(String),
}

impl HostIds {
    /// The scratch folder must exist.
    pub(in super::super) fn probe(layout: &Layout) -> Self {
        if !rustix::process::geteuid().is_root() {
            return subordinate::joined().map_or_else(Self::Single, Self::Subordinate);
        }
        let tried = thread::scope(|scope| scope.spawn(|| try_mapped_overlay(layout)).join());
        match tried.unwrap_or_else(|panic| std::panic::resume_unwind(panic)) {
            Ok(()) => Self::Blocks,
            Err(why) => Self::Shared(why),
        }
    }

    /// What containers lack on this host, and the remedy.
    pub(in super::super) fn shortfall(&self) -> Option<String> {
        match self {
            Self::Blocks | Self::Subordinate(_) => None,
            Self::Shared(why) => Some(format!(
                "a container's root is the same user as Purser's, since {why}; to accept that, set \
                 `user_namespace = false`"
            )),
            Self::Single(why) => Some(format!(
                "a container has only one user, so `chown`, `gosu` and `apt` fail in it, since {why}"
            )),
        }
    }
}

/// Tries the id-mapped overlay mount that each start needs. The mounts vanish with the calling thread.
fn try_mapped_overlay(layout: &Layout) -> Result<(), String> {
    let ids = || -> io::Result<Ids> {
        sys::unshare(UnshareFlags::FS)?;
        stage::unshare_mounts()?;
        claims()?;
        let blocks = vec![Extent { inner: 0, outer: FIRST_ID, count: BLOCKS * BLOCK }];
        let namespace = Some(Unmapped::new()?.map(&blocks, &blocks)?);
        Ok(Ids { blocks, namespace, _claims: None })
    };
    let ids = ids().map_err(|cause| {
        format!(
            "no user namespace can get the ids from {FIRST_ID} up ({cause}), as when Purser itself \
             runs in one, or user.max_user_namespaces is 0"
        )
    })?;
    let overlay = || -> io::Result<()> {
        mount("stage", layout.stage(), "tmpfs", MountFlags::empty(), None)?;
        set_current_dir(layout.stage())?;
        ["empty", "root"].into_iter().try_for_each(fs::create_dir)?;
        ids.show_layer(&layout.unfinished_volumes(), "layer")?;
        Ok(mount("overlay", "root", "overlay", MountFlags::RDONLY, c"lowerdir=empty:layer")?)
    };
    overlay().map_err(|cause| {
        format!(
            "the state folder cannot be id-mapped ({cause}), which needs Linux 5.19 and a file \
             system such as ext4, XFS or Btrfs"
        )
    })
}

fn claims() -> io::Result<File> {
    File::options().write(true).create(true).truncate(false).mode(0o600).open(CLAIMS)
}

/// The first id of its block.
pub(super) fn block_of(id: u32) -> u32 {
    id - id % BLOCK
}

/// One container's ids.
pub(super) struct Ids {
    blocks: Vec<Extent>,
    namespace: Option<OwnedFd>,
    _claims: Option<File>,
}

impl Ids {
    /// Uses the launcher's own ids, with no user namespace or id-mapping.
    pub(super) fn of_launcher(launch: &LaunchRequest) -> Self {
        // The container may give a file to any id, so the volumes must be searched again later.
        written_volumes(launch).for_each(|volume| noted_blocks::forget(&volume));
        Self { blocks: Vec::new(), namespace: None, _claims: None }
    }

    /// Claims a block for the ids from 0, and one around each higher id that the container needs.
    pub(super) fn claim(launch: &LaunchRequest, lower: &Lower) -> io::Result<Self> {
        let mut starts = vec![0];
        for start in needed(launch, lower).map(block_of) {
            if !starts.contains(&start) && starts.len() < MOST_BLOCKS_EACH {
                starts.push(start);
            }
        }
        for volume in written_volumes(launch) {
            starts[1..].iter().for_each(|start| noted_blocks::note(&volume, *start));
        }
        // Daemons that do not share `/run` cannot see each other's claims, so the choice is random.
        let first = (uuid::Uuid::new_v4().as_u128() % u128::from(BLOCKS)) as u32;
        let mut candidates = (first..BLOCKS).chain(0..first);
        let claims = claims()?;
        let mut claim = |inner: u32| loop {
            let all_taken = || io::Error::other("all are in use; stop other containers");
            let number = candidates.next().ok_or_else(all_taken)?;
            if sys::try_lock_byte(&claims, number)? {
                // `u32::MAX` is not a valid id.
                let count = BLOCK.min(u32::MAX - inner);
                return io::Result::Ok(Extent { inner, outer: FIRST_ID + number * BLOCK, count });
            }
        };
        let blocks = starts.into_iter().map(&mut claim).collect::<io::Result<Vec<_>>>()?;
        let namespace =
            Unmapped::owned_by(Uid::from_raw(blocks[0].outer))?.map(&blocks, &blocks)?;
        Ok(Self { blocks, namespace: Some(namespace), _claims: Some(claims) })
    }

    pub(super) fn namespace(&self) -> Option<&OwnedFd> {
        self.namespace.as_ref()
    }

    /// The launcher's numbers for a user and a group of the container, if it has them.
    pub(super) fn owner(&self, uid: u32, gid: u32) -> Option<Owner> {
        let outer = |id: u32| {
            let within = |it: &Extent| {
                id.checked_sub(it.inner).filter(|rest| *rest < it.count).map(|rest| it.outer + rest)
            };
            if self.blocks.is_empty() { Some(id) } else { self.blocks.iter().find_map(within) }
        };
        Some(Owner { uid: Uid::from_raw(outer(uid)?), gid: Gid::from_raw(outer(gid)?) })
    }

    pub(super) fn root(&self) -> Owner {
        self.owner(0, 0).unwrap_or(Owner::ROOT)
    }

    /// Id-maps a detached mount, and the mounts below it.
    pub(super) fn map(&self, mount: impl AsFd) -> io::Result<()> {
        self.namespace.as_ref().map_or(Ok(()), |namespace| sys::map_mount(mount, namespace, true))
    }

    /// Like `map`, without the mounts below it.
    pub(super) fn map_top(&self, mount: impl AsFd) -> io::Result<()> {
        self.namespace.as_ref().map_or(Ok(()), |namespace| sys::map_mount(mount, namespace, false))
    }

    /// An id-mapped, detached mount of a folder of Purser's own.
    pub(super) fn mount_of(&self, folder: &Path) -> io::Result<OwnedFd> {
        let mount = tree::clone_mount(File::open(folder)?)?;
        self.map(&mount).map(|()| mount)
    }

    /// Makes the new path `name` lead to `layer`, for overlayfs.
    pub(super) fn show_layer(&self, layer: &Path, name: &str) -> io::Result<()> {
        if self.namespace.is_none() {
            return std::os::unix::fs::symlink(layer, name);
        }
        let mount = tree::clone_mount(File::open(layer)?)?;
        self.map_top(&mount)?;
        fs::create_dir(name)?;
        tree::attach(mount, File::open(name)?)
    }

    /// From now on the container's root owns what the launcher makes. The host's root could make
    /// nothing in an id-mapped mount.
    pub(super) fn act_as_root(&self) -> io::Result<()> {
        self.act_as(self.root())
    }

    /// Undoes [`act_as_root`](Self::act_as_root).
    pub(super) fn act_as_host(&self) -> io::Result<()> {
        self.act_as(Owner::ROOT)
    }

    /// Acts as the host's root during `work`, which writes in the state folder.
    pub(super) fn as_host<T>(&self, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        self.act_as_host()?;
        let result = work();
        self.act_as_root().and(result)
    }

    fn act_as(&self, owner: Owner) -> io::Result<()> {
        if self.namespace.is_none() {
            return Ok(());
        }
        sys::set_file_ids(owner).then_some(()).ok_or(ErrorKind::PermissionDenied)?;
        namespace::regain_capabilities()
    }
}

/// The ids of the container's user, then those of its volumes' owners, then the blocks that own
/// files in its layers and named volumes.
fn needed(launch: &LaunchRequest, lower: &Lower) -> impl Iterator<Item = u32> {
    let user = user::foresee(lower, &launch.spec).unwrap_or_default();
    let mut searched = if let Lower::Layers(layers) = lower { layers.clone() } else { Vec::new() };
    let folders = launch.spec.sandbox.volume_sources().filter_map(|source| match source {
        VolumeSource::Host(path) => Some(path),
        VolumeSource::Named(name) => {
            volume_folder(launch, &name).inspect(|it| searched.push(it.clone()))
        }
    });
    let owners = folders.filter_map(|it| it.metadata().ok()).flat_map(|it| [it.uid(), it.gid()]);
    let owners = BTreeSet::from_iter(owners);
    let of_files = searched.into_iter().flat_map(|folder| noted_blocks::of(&folder));
    [user.uid, user.gid].into_iter().chain(owners).chain(user.groups).chain(of_files)
}

/// The folders of the named volumes that the container may write to, its home included.
fn written_volumes(launch: &LaunchRequest) -> impl Iterator<Item = PathBuf> {
    let sandbox = &launch.spec.sandbox;
    let names = sandbox.volumes.iter().filter_map(|volume| match &volume.source {
        VolumeSource::Named(name) if !volume.read_only => Some(name),
        _ => None,
    });
    names.chain(&sandbox.home_volume).filter_map(|name| volume_folder(launch, name))
}

/// `None` for an invalid name, whose path could lead anywhere. The start fails on it later.
fn volume_folder(launch: &LaunchRequest, name: &str) -> Option<PathBuf> {
    is_volume_name(name).then(|| launch.layout.volume(&launch.spec.identity, name))
}
