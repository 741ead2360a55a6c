//! The home folder, which is a named volume that also shows what the image has there.
//!
//! The image's small files are copied into the volume, so that the program's changes to them
//! persist. A large entry is assumed to be installed software, and is mounted from the container's
//! root, which costs no copy.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use purser_wire::payload::ContainerPath;
use purser_wire::payload::boot::Boot;
use rustix::fs::{FileType, Mode, OFlags, ResolveFlags, fstat, mkdirat, open, openat};
use sha2::{Digest, Sha256};

use super::copy::MAX_DEPTH;
use super::host_layer::SYSTEM_FOLDERS;
use super::ids::Ids;
use super::mounts::attach_volume;
use super::tree::{self, Owner, Tree, path_of};
use crate::runtime::embedded::error::{Doing, Error};
use crate::runtime::embedded::layout::{private_folder, unless};
use crate::runtime::embedded::message::LaunchRequest;

/// A home in one of these, or in a folder of programs, is not kept.
const NOT_HOMES: [&str; 6] = ["dev", "etc", "proc", "run", "sys", "tmp"];

/// The most that one entry of the image's home may hold and still be copied.
const SMALL: Size = Size { files: 100, bytes: 1 << 20 };

/// Lists the digests of the image's files as they were last copied.
const RECORD: &str = ".purser-copied";
const LONGEST_RECORD: u64 = 4 << 20;

/// Makes the home folder and mounts its volume, unless one of the `later` mounts will cover it.
/// Returns the volume's path in the container.
pub(super) fn mount<'a>(
    launch: &'a LaunchRequest,
    tree: &Tree,
    boot: &Boot,
    later: impl Iterator<Item = &'a ContainerPath>,
    owner: Owner,
    ids: &Ids,
) -> Result<Option<PathBuf>, Error> {
    let named = Path::new(boot.variable("HOME").unwrap_or("/"));
    let folder = tree.make_folder(named, owner).ok();
    let folder = folder.filter(|it| path_of(it).read_dir().is_ok());
    let Some((folder, name)) = folder.zip(launch.spec.sandbox.home_volume.as_ref()) else {
        return Ok(None);
    };
    let action = format_args!("mount the volume `{name}` as the home folder");
    let place = tree.locate(&folder).doing(action)?;
    let mut reserved = NOT_HOMES.iter().chain(&SYSTEM_FOLDERS);
    let is_reserved = reserved.any(|it| place.starts_with(Path::new("/").join(it)));
    let later = later.chain(launch.spec.fuse_mounts.iter().map(|mount| &mount.path));
    let is_covered = later.map(ContainerPath::to_path_buf).any(|path| {
        let real = tree.find(&path).and_then(|it| tree.locate(it));
        named.starts_with(&path) || real.is_ok_and(|real| place.starts_with(real))
    });
    if place.parent().is_none() || is_reserved || is_covered {
        return Ok(None);
    }
    let volume = launch.layout.volume(&launch.spec.identity, name);
    attach(&volume, &folder, owner, ids).doing(action)?;
    Ok(Some(place))
}

fn attach(volume: &Path, folder: &OwnedFd, owner: Owner, ids: &Ids) -> io::Result<()> {
    ids.as_host(|| private_folder(volume))?;
    let volume = ids.mount_of(volume)?;
    if fstat(&volume)?.st_uid != owner.uid.as_raw() {
        give_all(&volume, owner, MAX_DEPTH)?;
    }

    let mut copier = Copier { owner, earlier: read_record(&volume), present: BTreeSet::new() };
    let mut large = Vec::new();
    for name in names(&path_of(folder))? {
        let (entry, mut allowed) = (path_of(folder).join(&name), SMALL);
        if allowed.take(&entry).is_some() {
            copier.copy(&entry, &volume, name.as_ref())?;
        } else {
            let entry = tree::clone_mount(child(folder, &name)?)?;
            match tree::kind_of(&entry)? {
                FileType::Directory => large.push((entry, make_folder(&volume, &name, owner)?)),
                _ => large.push((entry, make_file(&volume, &name, 0o644, owner)?.into())),
            }
        }
    }
    if copier.present != copier.earlier {
        let record = Vec::from_iter(copier.present).join("\n");
        make_file(&volume, RECORD.as_ref(), 0o600, owner)?.write_all(record.as_bytes())?;
    }
    attach_volume(&volume, folder, false)?;
    large.into_iter().try_for_each(|(entry, point)| tree::attach(entry, point))
}

#[derive(Clone, Copy)]
struct Size {
    files: u64,
    bytes: u64,
}

impl Size {
    /// Subtracts `entry` and all that is in it. `None` as soon as that is more than is left, or if
    /// some of it cannot be read.
    fn take(&mut self, entry: &Path) -> Option<()> {
        let found = entry.symlink_metadata().ok()?;
        self.files = self.files.checked_sub(1)?;
        if found.is_dir() {
            return entry.read_dir().ok()?.try_for_each(|inner| self.take(&inner.ok()?.path()));
        }
        self.bytes = self.bytes.checked_sub(found.len())?;
        (!found.is_file() || File::open(entry).is_ok()).then_some(())
    }
}

/// Copies each file of the image that the volume lacks, or that the image has changed.
struct Copier {
    owner: Owner,
    earlier: BTreeSet<String>,
    present: BTreeSet<String>,
}

impl Copier {
    /// `folder` is the volume's folder for `entry`, whose path in the home is `path`.
    fn copy(&mut self, entry: &Path, folder: &OwnedFd, path: &Path) -> io::Result<()> {
        let (found, name) = (entry.symlink_metadata()?, path.file_name().unwrap_or_default());
        if found.is_dir() {
            let folder = make_folder(folder, name, self.owner)?;
            let mut names = names(entry)?.into_iter();
            return names.try_for_each(|it| self.copy(&entry.join(&it), &folder, &path.join(&it)));
        }
        let contents = match entry.read_link() {
            Ok(target) => target.into_os_string().into_vec(),
            Err(_) if found.is_file() => fs::read(entry)?,
            Err(_) => return Ok(()),
        };
        let parts = [path.as_os_str().as_bytes(), b"\0", &found.mode().to_le_bytes(), &contents];
        let digest = hex::encode(Sha256::digest(parts.concat()));
        let copy = path_of(folder).join(name);
        let is_copied = self.earlier.contains(&digest) && copy.symlink_metadata().is_ok();
        self.present.insert(digest);
        if is_copied {
            Ok(())
        } else if found.is_symlink() {
            remove(folder, name)?;
            symlink(OsStr::from_bytes(&contents), copy)?;
            self.owner.give(folder, name)
        } else {
            make_file(folder, name, found.mode(), self.owner)?.write_all(&contents)
        }
    }
}

/// The container may have replaced the record with anything, such as a link or a FIFO.
fn read_record(volume: &OwnedFd) -> BTreeSet<String> {
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let mut text = String::new();
    if let Ok(file) = open(path_of(volume).join(RECORD), flags, Mode::empty()) {
        File::from(file).take(LONGEST_RECORD).read_to_string(&mut text).ok();
    }
    text.lines().map(String::from).collect()
}

/// Hands the files of an earlier container to this one's user.
fn give_all(folder: &OwnedFd, owner: Owner, depth: usize) -> io::Result<()> {
    for name in names(&path_of(folder))? {
        match child(folder, &name) {
            Ok(inner) if depth > 0 && tree::kind_of(&inner)?.is_dir() => {
                give_all(&inner, owner, depth - 1)?;
            }
            _ => unless(ErrorKind::NotFound, owner.give(folder, &name))?,
        }
    }
    // Change the folder's own owner last, so that the next start finishes what an interrupted one
    // began.
    owner.give(folder, "".as_ref())
}

/// The folder `name`, made in place of whatever else has that name.
fn make_folder(parent: &OwnedFd, name: &OsStr, owner: Owner) -> io::Result<OwnedFd> {
    if !child(parent, name).and_then(tree::kind_of).is_ok_and(FileType::is_dir) {
        remove(parent, name)?;
        mkdirat(parent, name, Mode::RWXU)?;
        owner.give(parent, name)?;
    }
    child(parent, name)
}

/// A new, empty file in place of whatever has that name.
fn make_file(folder: &OwnedFd, name: &OsStr, mode: u32, owner: Owner) -> io::Result<File> {
    remove(folder, name)?;
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    let file = openat(folder, name, flags, Mode::from_raw_mode(mode & 0o777))?;
    owner.give(&file, "".as_ref())?;
    Ok(file.into())
}

fn remove(folder: &OwnedFd, name: &OsStr) -> io::Result<()> {
    let entry = path_of(folder).join(name);
    match fs::remove_file(&entry) {
        Err(error) if error.kind() == ErrorKind::IsADirectory => fs::remove_dir_all(entry),
        removed => unless(ErrorKind::NotFound, removed),
    }
}

fn child(folder: &OwnedFd, name: &OsStr) -> io::Result<OwnedFd> {
    tree::resolve(folder, name.as_ref(), ResolveFlags::NO_SYMLINKS)
}

fn names(folder: &Path) -> io::Result<Vec<OsString>> {
    folder.read_dir()?.map(|entry| Ok(entry?.file_name())).collect()
}
