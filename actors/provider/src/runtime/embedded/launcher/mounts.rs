//! A container's volumes and memory-backed folders.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::path::Path;

use libc::{MOUNT_ATTR_NODEV, MOUNT_ATTR_NOSUID, MOUNT_ATTR_RDONLY};
use purser_wire::payload::ContainerPath;
use purser_wire::payload::sandbox::{Volume, VolumeSource};
use rustix::fs::{CWD, FileType, RenameFlags, fstat, renameat_with};

use super::copy::copy_folder;
use super::guard::Guard;
use super::host_layer::SYSTEM_FOLDERS;
use super::source::Source;
use super::sys;
use super::tree::{self, Owner, Tree};
use crate::runtime::embedded::error::{Doing, Error};
use crate::runtime::embedded::layout::{private_folder, unless};
use crate::runtime::embedded::message::Order;

/// All that is to be mounted into one container, parents first.
pub(super) struct Mounts<'a> {
    order: &'a Order,
    mounts: Vec<(ContainerPath, Mount)>,
}

enum Mount {
    Host { detached: OwnedFd, guard: Guard, read_only: bool },
    Named { name: String, read_only: bool },
    Memory,
    MemoryIfInVolume,
}

/// A mount that is in place, and whether it is a volume.
type Attached = (ContainerPath, OwnedFd, bool);

impl<'a> Mounts<'a> {
    /// Checks and opens the host's paths. It comes before the stage is mounted, which a volume
    /// that holds the state folder would otherwise take along.
    pub(super) fn open(order: &'a Order) -> Result<Self, Error> {
        let sandbox = &order.spec.sandbox;
        let system = if order.spec.root.is_host() { system_volumes() } else { Vec::new() };
        let mut mounts = Vec::new();
        for volume in system.iter().chain(&sandbox.volumes) {
            mounts.push((volume.path.clone(), Mount::open(volume, order)?));
        }
        for volume in order.spec.root.additions().into_iter().flat_map(|added| &added.volumes) {
            if !mounts.iter().any(|(path, _)| *path == volume.path) {
                mounts.push((volume.path.clone(), Mount::open_added(volume, order)?));
            }
        }
        mounts.extend(sandbox.memory_folders.iter().map(|path| (path.clone(), Mount::Memory)));
        mounts.sort_by(|(one, _), (other, _)| one.cmp(other));
        // Where these lead is known only once all else is in place.
        let secret_folders = sandbox.secret_folders.iter();
        mounts.extend(secret_folders.map(|path| (path.clone(), Mount::MemoryIfInVolume)));
        Ok(Self { order, mounts })
    }

    /// Returns a warning for each folder that had to be sealed.
    pub(super) fn attach(self, tree: &Tree, owner: Owner) -> Result<Vec<String>, Error> {
        let mut seals = Vec::new();
        let mut attached: Vec<Attached> = Vec::new();
        for (path, mount) in self.mounts {
            let action = format_args!("mount at {path}");
            let is_volume = matches!(mount, Mount::Host { .. } | Mount::Named { .. });
            let mount = match mount {
                Mount::Host { detached, guard, read_only } => {
                    let kind = tree::kind_of(&detached).doing(action)?;
                    let target = target(tree, &path, kind, owner)?;
                    attach_volume(&detached, &target, read_only).doing(action)?;
                    seals.extend(guard.apply(&detached, !read_only)?);
                    detached
                }
                Mount::Named { name, read_only } => {
                    let target = target(tree, &path, FileType::Directory, owner)?;
                    // Only the image seeds it, not an outer volume that happens to be there.
                    let is_image = !attached.iter().any(|(outer, ..)| path.starts_with(outer));
                    let volume = named(self.order, &name, is_image.then_some(&target), owner)
                        .doing(format_args!("open the volume `{name}`"))?;
                    attach_volume(&volume, &target, read_only).doing(action)?;
                    volume
                }
                Mount::MemoryIfInVolume
                    if !is_in_volume(tree, &path, &attached).doing(action)? =>
                {
                    continue;
                }
                Mount::Memory | Mount::MemoryIfInVolume => {
                    let target = target(tree, &path, FileType::Directory, owner)?;
                    match attached.iter().find(|(_, mount, _)| tree::is_same(mount, &target)) {
                        Some((.., true)) => return Err(Error::MemoryOverVolume(path)),
                        Some(_) => continue,
                        None => in_memory(&target, self.order.spec.memory, owner)
                            .doing(format_args!("copy {path} into memory"))?,
                    }
                }
            };
            attached.push((path, mount, is_volume));
        }

        // Through an image's links, a path that sorts later can be the parent of an earlier one.
        for (path, mount, _) in attached {
            if !tree.find(&path.to_path_buf()).is_ok_and(|found| tree::is_same(found, mount)) {
                return Err(Error::Covered(path));
            }
        }
        seals.into_iter().map(|seal| seal.close()).collect()
    }
}

impl Mount {
    /// A package lies in the state folder, where no other source may.
    fn open_added(volume: &Volume, order: &Order) -> Result<Self, Error> {
        let VolumeSource::Host(path) = &volume.source else { return Self::open(volume, order) };
        let action = format_args!("mount {path:?}");
        if !path.canonicalize().doing(action)?.starts_with(order.layout.state()) {
            return Self::open(volume, order);
        }
        let detached = File::open(path).and_then(tree::clone_mount).doing(action)?;
        Ok(Self::Host { detached, guard: Guard::default(), read_only: volume.read_only })
    }

    fn open(volume: &Volume, order: &Order) -> Result<Self, Error> {
        let read_only = volume.read_only;
        match &volume.source {
            VolumeSource::Named(name) => {
                let is_plain = |c: char| c.is_ascii_alphanumeric() || "_.@-".contains(c);
                let starts_well = name.starts_with(|c: char| c.is_ascii_alphanumeric());
                if !starts_well || !name.chars().all(is_plain) {
                    return Err(Error::VolumeName(name.clone()));
                }
                Ok(Self::Named { name: name.clone(), read_only })
            }
            VolumeSource::Host(path) => {
                let Source { path, file, guard } = Source::open(path, order)?;
                if !read_only {
                    order.layout.expose(&path).doing(format_args!("record the volume {path:?}"))?;
                }
                let detached = tree::clone_mount(file).doing(format_args!("mount {path:?}"))?;
                Ok(Self::Host { detached, guard, read_only })
            }
        }
    }
}

/// What the `host` image mounts.
fn system_volumes() -> Vec<Volume> {
    let volume = |name| {
        let path: ContainerPath = format!("/{name}").parse().ok()?;
        let is_folder = path.to_path_buf().symlink_metadata().ok()?.is_dir();
        let source = VolumeSource::Host(path.to_path_buf());
        is_folder.then_some(Volume { source, path, read_only: true })
    };
    SYSTEM_FOLDERS.into_iter().filter_map(volume).collect()
}

/// The mount point for `path`, made if it is missing.
pub(super) fn target(
    tree: &Tree,
    path: &ContainerPath,
    kind: FileType,
    owner: Owner,
) -> Result<OwnedFd, Error> {
    let action = format_args!("make the mount point {path}");
    let target = tree.make(&path.to_path_buf(), kind, owner).doing(action)?;
    let found = tree.locate(&target).doing(action)?;
    let is_system = ["/dev", "/proc", "/sys"].iter().any(|system| found.starts_with(system));
    if found == Path::new("/") || (is_system && !found.starts_with("/dev/shm")) {
        return Err(Error::ReservedTarget { path: path.clone(), found });
    }
    match (kind, tree::kind_of(&target).doing(action)?) {
        (FileType::Directory, FileType::Directory) => Ok(target),
        (FileType::Directory, _) => Err(ErrorKind::NotADirectory).doing(action),
        (_, FileType::Directory) => Err(ErrorKind::IsADirectory).doing(action),
        _ => Ok(target),
    }
}

/// Whether the innermost mount that holds the folder `path` is a volume.
fn is_in_volume(tree: &Tree, path: &ContainerPath, attached: &[Attached]) -> io::Result<bool> {
    // The proxy will fail in the same way, and can name the secret.
    let Ok(folder) = tree.make_folder(&path.to_path_buf(), Owner::ROOT) else { return Ok(false) };
    let (folder, mut innermost) = (tree.locate(folder)?, None);
    for (_, mount, is_volume) in attached {
        let place = tree.locate(mount)?;
        if folder.starts_with(&place) {
            innermost = innermost.max(Some((place, *is_volume)));
        }
    }
    Ok(innermost.is_some_and(|(_, is_volume)| is_volume))
}

fn attach_volume(volume: &OwnedFd, target: &OwnedFd, read_only: bool) -> io::Result<()> {
    let access = if read_only { MOUNT_ATTR_RDONLY } else { 0 };
    sys::restrict_mount(volume, MOUNT_ATTR_NOSUID | MOUNT_ATTR_NODEV | access, true)?;
    tree::attach(volume, target)
}

/// A detached mount of a named volume. At its first use it appears whole or not at all.
fn named(order: &Order, name: &str, seed: Option<&OwnedFd>, owner: Owner) -> io::Result<OwnedFd> {
    let volumes = order.layout.volumes().join(&order.spec.identity);
    let path = volumes.join(name);
    if !path.exists() {
        private_folder(&volumes)?;
        let unfinished = tempfile::tempdir_in(order.layout.unfinished_volumes())?;
        let new = unfinished.path().join(name);
        fs::create_dir(&new)?;
        if let Some(seed) = seed {
            copy_folder(seed, File::open(&new)?, owner)?;
        }
        let renamed = renameat_with(CWD, &new, CWD, &path, RenameFlags::NOREPLACE);
        unless(ErrorKind::AlreadyExists, renamed)?;
    }
    let volume = File::open(path)?;
    // Root can write whoever owns it, so it stays with the other user that shares it.
    if owner != Owner::ROOT && fstat(&volume)?.st_uid != owner.uid.as_raw() {
        owner.give(&volume, "".as_ref())?;
    }
    tree::clone_mount(volume)
}

/// Covers `folder` with a copy of it in memory.
fn in_memory(folder: &OwnedFd, size: u64, owner: Owner) -> io::Result<OwnedFd> {
    let memory = tree::tmpfs(size, 0o700)?;
    copy_folder(folder, &memory, owner)?;
    tree::attach(&memory, folder)?;
    Ok(memory)
}
