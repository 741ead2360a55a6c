//! A container's volumes, and the in-memory mounts that keep secrets out of them.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use libc::{MOUNT_ATTR_NODEV, MOUNT_ATTR_NOSUID, MOUNT_ATTR_RDONLY};
use purser_wire::payload::sandbox::{Volume, VolumeSource, single_file_advice};
use purser_wire::payload::{ContainerPath, package};
use rustix::fs::{
    CWD, FileType, Mode, RenameFlags, ResolveFlags, StatVfsMountFlags, fstat, fstatvfs, mknodat,
    renameat_with,
};
use rustix::io::Errno;

use super::copy::copy_folder;
use super::guard::Guard;
use super::host_layer::{BROWSER_FOLDERS, SYSTEM_FOLDERS};
use super::ids::Ids;
use super::source::Source;
use super::tree::{self, Owner, Tree};
use super::{root, sys};
use crate::container::is_volume_name;
use crate::runtime::embedded::error::{Doing, Error};
use crate::runtime::embedded::layout::{private_folder, unless};
use crate::runtime::embedded::message::LaunchRequest;
use crate::runtime::is_reserved;

/// All that is to be mounted into one container, parents first.
pub(super) struct Mounts<'a> {
    launch: &'a LaunchRequest,
    ids: &'a Ids,
    mounts: Vec<(ContainerPath, Mount)>,
    warnings: Vec<String>,
}

enum Mount {
    Host { detached: OwnedFd, guard: Guard, read_only: bool },
    Named { name: String, read_only: bool },
    Package { folder: PathBuf, rootless: bool },
    Memory,
    Split,
    SecretFile,
}

/// What [`Mounts::attach`] leaves for the launcher to do.
pub(super) struct Remaining {
    /// One for each volume that the container cannot change freely.
    pub(super) warnings: Vec<String>,
    /// The folders that the proxy must mount over, since they are in writable volumes.
    pub(super) split_folders: Vec<ContainerPath>,
}

/// A mount that is in place, and whether it is a volume.
type Attached = (ContainerPath, OwnedFd, bool);

impl<'a> Mounts<'a> {
    /// Checks and opens the host's paths. Call it before the stage is mounted, or a volume that
    /// holds the state folder would include the stage.
    pub(super) fn open(
        launch: &'a LaunchRequest,
        rootless: bool,
        ids: &'a Ids,
    ) -> Result<Self, Error> {
        let sandbox = &launch.spec.sandbox;
        let system = if launch.spec.root.is_host() { system_volumes() } else { Vec::new() };
        let (mut mounts, mut warnings) = (Vec::new(), Vec::new());
        for volume in &sandbox.volumes {
            let mount = Mount::open(volume, launch)?;
            warnings.extend(mount.map(volume, ids)?);
            mounts.push((volume.path.clone(), mount));
        }
        let is_free = |path: &ContainerPath| sandbox.volumes.iter().all(|it| it.path != *path);
        let added = launch.spec.root.additions();
        for volume in system.iter().chain(added.into_iter().flat_map(|added| &added.volumes)) {
            if is_free(&volume.path) {
                let mount = Mount::open_added(volume, launch)?;
                // Drop the warning: programs and libraries work whoever appears to own them.
                mount.map(volume, ids)?;
                mounts.push((volume.path.clone(), mount));
            }
        }
        let package = added.and_then(|added| added.package.clone());
        let package = package.map(|folder| Mount::Package { folder, rootless });
        mounts.extend(package::FOLDER.parse().ok().filter(is_free).zip(package));
        mounts.extend(sandbox.whole_memory_folders().map(|path| (path.clone(), Mount::Memory)));
        mounts.extend(sandbox.split_folders.iter().map(|path| (path.clone(), Mount::Split)));
        mounts.sort_by(|(one, _), (other, _)| one.cmp(other));
        // Secret files come last: whether one lies in a volume is known only after the other mounts.
        mounts.extend(sandbox.secret_files.iter().map(|path| (path.clone(), Mount::SecretFile)));
        Ok(Self { launch, ids, mounts, warnings })
    }

    pub(super) fn paths(&self) -> impl Iterator<Item = &ContainerPath> {
        self.mounts.iter().map(|(path, _)| path)
    }

    /// `home` is the path of the home folder, if that is a volume.
    pub(super) fn attach(
        self,
        tree: &Tree,
        home: Option<&Path>,
        owner: Owner,
    ) -> Result<Remaining, Error> {
        let (ids, mut warnings) = (self.ids, self.warnings);
        let (mut seals, mut split_folders) = (Vec::new(), Vec::<ContainerPath>::new());
        let mut attached: Vec<Attached> = Vec::new();
        let size = self.launch.spec.memory;
        for (path, mount) in self.mounts {
            let action = format_args!("mount at {path}");
            let mount = match mount {
                Mount::Host { detached, guard, read_only } => {
                    let kind = tree::kind_of(&detached).doing(action)?;
                    let target = target(tree, &path, kind, owner)?;
                    attach_volume(&detached, &target, read_only).doing(action)?;
                    seals.extend(guard.apply(&detached, !read_only)?);
                    if kind == FileType::RegularFile && !read_only {
                        warnings.push(single_file_advice(&path));
                    }
                    detached
                }
                Mount::Package { folder, rootless } => {
                    let target = target(tree, &path, FileType::Directory, owner)?;
                    let package = root::package(&folder, rootless, ids).doing(action)?;
                    attach_volume(&package, &target, false).doing(action)?;
                    package
                }
                Mount::Named { name, read_only } => {
                    let target = target(tree, &path, FileType::Directory, owner)?;
                    // A new volume starts as a copy of the image's folder, but never of an outer
                    // volume's.
                    let is_image = !attached.iter().any(|(outer, ..)| path.starts_with(outer));
                    let volume = named(self.launch, &name, is_image.then_some(&target), owner, ids)
                        .doing(format_args!("open the volume `{name}`"))?;
                    attach_volume(&volume, &target, read_only).doing(action)?;
                    volume
                }
                Mount::Memory | Mount::Split => {
                    if let Some(folder) = split_folders.iter().find(|it| path.starts_with(it)) {
                        let folder = folder.clone();
                        return Err(Error::NestedWithSecret { folder, other: path });
                    }
                    let target = target(tree, &path, FileType::Directory, owner)?;
                    // The daemon cannot know that a link in the image leads into a volume.
                    let is_unforeseen = attached.iter().all(|(outer, mount, _)| {
                        !path.starts_with(outer) && !tree::is_same(mount, &target)
                    });
                    if (matches!(mount, Mount::Split) || is_unforeseen)
                        && is_in_volume(tree, &target, &attached, None).doing(action)?
                        && is_writable(&target).doing(action)?
                    {
                        split_folders.push(path);
                    } else {
                        attached.extend(folder_in_memory(tree, path, &attached, size, owner)?);
                    }
                    continue;
                }
                Mount::SecretFile => {
                    attached
                        .extend(keep_out_of_volumes(tree, &path, &attached, home, size, owner)?);
                    continue;
                }
            };
            attached.push((path, mount, true));
        }

        // Through an image's links, a path that sorts later can be the parent of an earlier one.
        for (path, mount, _) in attached {
            if !tree.find(&path.to_path_buf()).is_ok_and(|found| tree::is_same(found, mount)) {
                return Err(Error::Covered(path));
            }
        }
        for seal in seals {
            warnings.push(seal.close()?);
        }
        Ok(Remaining { warnings, split_folders })
    }
}

impl Mount {
    /// Id-maps a host's file or folder. Returns a warning if some of it stays as it is.
    fn map(&self, volume: &Volume, ids: &Ids) -> Result<Option<String>, Error> {
        let (Self::Host { detached, .. }, VolumeSource::Host(path)) = (self, &volume.source) else {
            return Ok(None);
        };
        let Err(cause) = ids.map(detached) else { return Ok(None) };
        let what = if ids.map_top(detached).is_ok() {
            format!("a mount below {path:?}")
        } else if volume.read_only && is_public(detached) {
            format!("{path:?}")
        } else {
            return Err(Error::Unmappable { path: path.clone(), cause });
        };
        Ok(Some(format!(
            "{what} cannot be id-mapped, so the container may do there only what every user of the \
             host may; if it needs more, set `user_namespace = false`"
        )))
    }

    /// Only an install's volume may have its source in the state folder.
    fn open_added(volume: &Volume, launch: &LaunchRequest) -> Result<Self, Error> {
        let VolumeSource::Host(path) = &volume.source else { return Self::open(volume, launch) };
        let action = format_args!("mount {path:?}");
        if !path.canonicalize().doing(action)?.starts_with(launch.layout.state()) {
            return Self::open(volume, launch);
        }
        let detached = File::open(path).and_then(tree::clone_mount).doing(action)?;
        Ok(Self::Host { detached, guard: Guard::default(), read_only: volume.read_only })
    }

    fn open(volume: &Volume, launch: &LaunchRequest) -> Result<Self, Error> {
        let read_only = volume.read_only;
        match &volume.source {
            VolumeSource::Named(name) => {
                if !is_volume_name(name) {
                    return Err(Error::VolumeName(name.clone()));
                }
                Ok(Self::Named { name: name.clone(), read_only })
            }
            VolumeSource::Host(path) => {
                let Source { path, file, guard } = Source::open(path, launch)?;
                if !read_only {
                    launch
                        .layout
                        .expose(&path)
                        .doing(format_args!("record the volume {path:?}"))?;
                }
                let detached = tree::clone_mount(file).doing(format_args!("mount {path:?}"))?;
                Ok(Self::Host { detached, guard, read_only })
            }
        }
    }
}

/// Whether it is a file or a folder that every user may read.
fn is_public(file: &OwnedFd) -> bool {
    fstat(file).is_ok_and(|found| match FileType::from_raw_mode(found.st_mode) {
        FileType::Directory => found.st_mode & 0o5 == 0o5,
        FileType::RegularFile => found.st_mode & 0o4 != 0,
        _ => false,
    })
}

/// What the `host` image mounts.
fn system_volumes() -> Vec<Volume> {
    let volume = |name| {
        let path: ContainerPath = format!("/{name}").parse().ok()?;
        let is_folder = path.to_path_buf().symlink_metadata().ok()?.is_dir();
        let source = VolumeSource::Host(path.to_path_buf());
        is_folder.then_some(Volume { source, path, read_only: true })
    };
    SYSTEM_FOLDERS.into_iter().chain(BROWSER_FOLDERS).filter_map(volume).collect()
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
    if found == Path::new("/") || is_reserved(&found) {
        return Err(Error::ReservedTarget { path: path.clone(), found });
    }
    match (kind, tree::kind_of(&target).doing(action)?) {
        (FileType::Directory, FileType::Directory) => Ok(target),
        (FileType::Directory, _) => Err(ErrorKind::NotADirectory).doing(action),
        (_, FileType::Directory) => Err(ErrorKind::IsADirectory).doing(action),
        _ => Ok(target),
    }
}

/// Whether the innermost mount that holds `folder` is a volume, or else `home`.
fn is_in_volume(
    tree: &Tree,
    folder: &OwnedFd,
    attached: &[Attached],
    home: Option<&Path>,
) -> io::Result<bool> {
    let folder = tree.locate(folder)?;
    let mut innermost = home.filter(|it| folder.starts_with(it)).map(|it| (it.to_owned(), true));
    for (_, mount, is_volume) in attached {
        let place = tree.locate(mount)?;
        if folder.starts_with(&place) {
            innermost = innermost.max(Some((place, *is_volume)));
        }
    }
    Ok(innermost.is_some_and(|(_, is_volume)| is_volume))
}

pub(super) fn attach_volume(volume: &OwnedFd, target: &OwnedFd, read_only: bool) -> io::Result<()> {
    let access = if read_only { MOUNT_ATTR_RDONLY } else { 0 };
    sys::restrict_mount(volume, MOUNT_ATTR_NOSUID | MOUNT_ATTR_NODEV | access, true)?;
    tree::attach(volume, target)
}

/// A detached mount of a named volume. At its first use it is created atomically.
fn named(
    launch: &LaunchRequest,
    name: &str,
    seed: Option<&OwnedFd>,
    owner: Owner,
    ids: &Ids,
) -> io::Result<OwnedFd> {
    let volumes = launch.layout.volumes().join(&launch.spec.identity);
    let path = volumes.join(name);
    if !path.exists() {
        ids.as_host(|| private_folder(&volumes))?;
        let unfinished = tempfile::tempdir_in(launch.layout.unfinished_volumes())?;
        let new = unfinished.path().join(name);
        ids.as_host(|| fs::create_dir(&new))?;
        if let Some(seed) = seed {
            copy_folder(seed, ids.mount_of(&new)?, owner)?;
        }
        let renamed = renameat_with(CWD, &new, CWD, &path, RenameFlags::NOREPLACE);
        unless(ErrorKind::AlreadyExists, renamed)?;
    }
    let volume = ids.mount_of(&path)?;
    // Root can write to the volume whoever owns it, so a container that runs as root leaves the
    // owner unchanged.
    if owner != ids.root() && fstat(&volume)?.st_uid != owner.uid.as_raw() {
        owner.give(&volume, "".as_ref())?;
    }
    Ok(volume)
}

fn is_writable(folder: &OwnedFd) -> io::Result<bool> {
    Ok(!fstatvfs(folder)?.f_flag.contains(StatVfsMountFlags::RDONLY))
}

/// Covers the folder `path` with a copy of it in memory, unless it is one already.
fn folder_in_memory(
    tree: &Tree,
    path: ContainerPath,
    attached: &[Attached],
    size: u64,
    owner: Owner,
) -> Result<Option<Attached>, Error> {
    let folder = target(tree, &path, FileType::Directory, owner)?;
    match attached.iter().find(|(_, mount, _)| tree::is_same(mount, &folder)) {
        Some((.., true)) => return Err(Error::MemoryOverVolume(path)),
        Some(_) => return Ok(None),
        None => {}
    }
    let copy = || {
        let memory = tree::tmpfs(size, 0o700)?;
        copy_folder(&folder, &memory, owner)?;
        tree::attach(&memory, &folder).map(|()| memory)
    };
    let memory = copy().doing(format_args!("copy {path} into memory"))?;
    Ok(Some((path, memory, false)))
}

/// In a writable volume only the file `path` is covered, so that work beside it is saved.
fn keep_out_of_volumes(
    tree: &Tree,
    path: &ContainerPath,
    attached: &[Attached],
    home: Option<&Path>,
    size: u64,
    owner: Owner,
) -> Result<Option<Attached>, Error> {
    let action = format_args!("make room for a secret at {path}");
    let Some((parent, name)) = path.split() else { return Ok(None) };
    let folder = tree.make_folder(&parent.to_path_buf(), owner).doing(action)?;
    if !is_in_volume(tree, &folder, attached, home).doing(action)? {
        return Ok(None);
    }
    if !is_writable(&folder).doing(action)? {
        return folder_in_memory(tree, parent, attached, size, owner);
    }
    match mknodat(&folder, name, FileType::RegularFile, Mode::from_raw_mode(0o644), 0) {
        Err(Errno::EXIST) => {}
        made => made
            .map_err(io::Error::from)
            .and_then(|()| owner.give(&folder, name.as_ref()))
            .doing(action)?,
    }
    // Refuse a link: the proxy would not follow it, but replace it with a file that holds the value.
    let target = tree::resolve(&folder, name.as_ref(), ResolveFlags::NO_SYMLINKS).ok();
    let target =
        target.filter(|it| tree::kind_of(it).is_ok_and(|kind| kind == FileType::RegularFile));
    let target = target.ok_or_else(|| Error::IrregularSecretFile(path.clone()))?;
    let file = file_in_memory(attached.len(), size, owner).doing(action)?;
    tree::attach(&file, target).doing(action)?;
    Ok(Some((path.clone(), file, false)))
}

/// A detached mount of one empty file. Only attached mounts can be cloned, so it uses the stage.
fn file_in_memory(number: usize, size: u64, owner: Owner) -> io::Result<OwnedFd> {
    let folder = PathBuf::from(format!("secret-{number}"));
    fs::create_dir(&folder)?;
    tree::attach(tree::tmpfs(size, 0o700)?, File::open(&folder)?)?;
    let file =
        File::options().write(true).create_new(true).mode(0o600).open(folder.join("value"))?;
    owner.give(&file, "".as_ref())?;
    tree::clone_mount(file)
}
