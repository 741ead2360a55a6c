//! Gives an image's files their owners, under an ordinary user's daemon.
//!
//! An ordinary user cannot id-map a mount, and a program that is not root needs the image's files
//! to be the user's own. So a layer records any owner but root only in an attribute. A container
//! that starts as root gets a second layer above it, with a copy of each such file that belongs to
//! a subordinate id.

use std::collections::HashMap;
use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, lchown};
use std::path::{Path, PathBuf};

use super::subordinate::Ranges;
use crate::noted_owner;
use crate::runtime::embedded::layout::unless;

/// The layer of copies for `layer`, unless it is empty. It is made once, and kept beside the layer.
pub(super) fn layer_above(layer: &Path, ranges: Ranges) -> io::Result<Option<PathBuf>> {
    let copies = layer.with_added_extension(ranges.to_string());
    if !copies.exists() {
        let lock = File::open(layer)?;
        lock.lock()?;
        if !copies.exists() {
            let unfinished = layer.with_added_extension("unfinished");
            unless(ErrorKind::NotFound, fs::remove_dir_all(&unfinished))?;
            fs::create_dir(&unfinished)?;
            if copy_noted(layer, &unfinished, &mut HashMap::new())? {
                rustix::fs::syncfs(&lock)?;
            }
            fs::rename(unfinished, &copies)?;
        }
    }
    Ok(copies.read_dir()?.next().map(|_| copies))
}

/// Copies what has a noted owner, and the folders above it. Says whether there was any. `copied` has
/// the copy of each inode, so that hard links stay links.
fn copy_noted(from: &Path, to: &Path, copied: &mut HashMap<u64, PathBuf>) -> io::Result<bool> {
    let mut has_any = false;
    for entry in from.read_dir()? {
        let entry = entry?;
        let (original, copy) = (entry.path(), to.join(entry.file_name()));
        let owner = noted_owner::read(&original);
        let has_noted = entry.file_type()?.is_dir() && copy_noted(&original, &copy, copied)?;
        if owner.is_none() && !has_noted {
            continue;
        }
        has_any = true;
        let found = entry.metadata()?;
        fs::create_dir_all(if found.is_dir() { &copy } else { to })?;
        if let Some(first) = copied.get(&found.ino()) {
            fs::hard_link(first, copy)?;
            continue;
        }
        if found.is_file() {
            fs::copy(original, &copy)?;
            copied.insert(found.ino(), copy.clone());
        }
        finish(&copy, &found, owner.unwrap_or_default())?;
    }
    Ok(has_any)
}

fn finish(copy: &Path, original: &Metadata, (uid, gid): (u32, u32)) -> io::Result<()> {
    // The range may lack that id.
    unless(ErrorKind::InvalidInput, lchown(copy, Some(uid), Some(gid)))?;
    fs::set_permissions(copy, original.permissions())?;
    File::open(copy)?.set_modified(original.modified()?)
}
