//! Turns a layer's tar stream into the folder that overlayfs reads.
//!
//! No path from a layer is ever handed to the kernel whole. [`Tree`] walks it one name at a time,
//! reading symlinks itself as if the image were `/`, and every change is made to one name in one
//! open [`Folder`]. So nothing can be written outside the layer.

mod folder;
#[cfg(test)]
mod tests;

use std::ffi::OsStr;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use tar::EntryType;

use self::folder::{Attributes, Folder, Step, is_opaque};
use super::limits::{Budget, ensure_room};
use super::readers::for_each_entry;

const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..wh..opq";

/// As many as Linux follows.
const MAX_SYMLINKS: usize = 40;
const MAX_DEPTH: usize = 256;

/// Unpacks into the empty folder `target`, on top of the layers `below`, the lowest first.
pub(super) fn unpack(
    tar: impl Read,
    target: &Path,
    below: Vec<PathBuf>,
    budget: &Budget,
) -> io::Result<()> {
    let tree = Tree { target, below: visible(below).into_iter().rev().collect(), budget };
    tree.root()?.inherit_attributes()?;
    // Entries of one folder mostly follow each other, so the last walk is remembered.
    let mut last: Option<(PathBuf, Folder)> = None;
    for_each_entry(tar, |entry| {
        budget.spend(entry.size())?;
        ensure_room(target, entry.size())?;
        let path = entry_path(&entry.path()?)?;
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
            let is_folder = entry.header().entry_type().is_dir();
            return if is_folder {
                tree.root()?.set(Attributes::of(entry.header())?)
            } else {
                Ok(())
            };
        };
        let mut folder = match last.take() {
            Some((walked, folder)) if walked == parent => folder,
            _ => tree.walk(parent)?,
        };
        tree.add(&mut folder, name, entry)?;
        last = Some((parent.to_owned(), folder));
        Ok(())
    })
}

/// The layers from the last one with an opaque root upwards. Overlayfs ignores that mark on a root.
pub(super) fn visible(mut layers: Vec<PathBuf>) -> Vec<PathBuf> {
    let lowest = layers.iter().rposition(|layer| is_opaque(layer)).unwrap_or(0);
    layers.split_off(lowest)
}

/// The plain names of a path, where `/` and too many `..` both lead to the root.
pub(super) fn within_root(path: &Path) -> PathBuf {
    let mut names = PathBuf::new();
    for component in path.components() {
        match component {
            Component::Normal(name) => names.push(name),
            Component::ParentDir => drop(names.pop()),
            Component::RootDir | Component::CurDir | Component::Prefix(_) => {}
        }
    }
    names
}

fn entry_path(path: &Path) -> io::Result<PathBuf> {
    if path.components().any(|component| component == Component::ParentDir) {
        return Err(io::Error::other("a path in a layer may not contain `..`"));
    }
    Ok(within_root(path))
}

/// The layer that is being unpacked, seen on top of those below it.
struct Tree<'a> {
    target: &'a Path,
    /// The highest first.
    below: Vec<PathBuf>,
    budget: &'a Budget,
}

impl Tree<'_> {
    fn root(&self) -> io::Result<Folder> {
        Folder::root(self.target, &self.below)
    }

    /// Opens a folder, making those on the way that the layer leaves out.
    fn walk(&self, path: &Path) -> io::Result<Folder> {
        let mut path = path.to_owned();
        'symlink: for _ in 0..=MAX_SYMLINKS {
            if path.iter().count() > MAX_DEPTH {
                let text =
                    format!("it lies more than {MAX_DEPTH} folders deep, which is the limit");
                return Err(io::Error::other(text));
            }
            let mut folder = self.root()?;
            for (depth, name) in path.iter().enumerate() {
                match folder.step(name, self.budget)? {
                    Step::Folder(next) => folder = next,
                    Step::Symlink(target) => {
                        let mut followed: PathBuf = path.iter().take(depth).collect();
                        followed.push(target);
                        followed.extend(path.iter().skip(depth + 1));
                        path = within_root(&followed);
                        continue 'symlink;
                    }
                }
            }
            return Ok(folder);
        }
        Err(rustix::io::Errno::LOOP.into())
    }

    /// Device nodes and extended attributes are left out: with them a layer could reach the host's
    /// devices, or set overlayfs's own attributes.
    fn add(
        &self,
        folder: &mut Folder,
        name: &OsStr,
        entry: &mut tar::Entry<impl Read>,
    ) -> io::Result<()> {
        if name.as_bytes() == OPAQUE {
            return folder.make_opaque();
        }
        match name.as_bytes().strip_prefix(WHITEOUT) {
            Some(b"" | b"." | b"..") => {
                return Err(io::Error::other("this whiteout names no file"));
            }
            Some(hidden) => return folder.white_out(OsStr::from_bytes(hidden)),
            None => {}
        }
        let attributes = Attributes::of(entry.header());
        let target = entry.link_name()?.unwrap_or_default().into_owned();
        match entry.header().entry_type() {
            EntryType::Directory => folder.add_folder(name)?.set(attributes?),
            // Old archives mark a folder only by the slash.
            EntryType::Regular if entry.path_bytes().ends_with(b"/") => {
                folder.add_folder(name)?.set(attributes?)
            }
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                folder.add_file(name, entry, attributes?)
            }
            EntryType::Symlink => folder.add_symlink(name, &target, attributes?),
            EntryType::Fifo => folder.add_fifo(name, attributes?),
            EntryType::Link => {
                let target = entry_path(&target)?;
                let from = self.walk(target.parent().unwrap_or(&target))?;
                folder.add_hard_link(name, &from, target.file_name().unwrap_or_default())
            }
            _ => Ok(()),
        }
    }
}
