//! Fills a pod's new volumes with copies of the image's folders at their mount points.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use purser_wire::payload::boot::User;
use purser_wire::payload::pod::{CLAIM_CONTENT, Seed};

pub(super) fn fill(claims: &[Seed], memory: &[Seed], owner: &User) -> Result<()> {
    let failed = |seed: &Seed| {
        format!(
            "cannot fill a volume from {:?}",
            seed.from.as_deref().unwrap_or("nothing".as_ref())
        )
    };
    for seed in claims {
        fill_claim(seed, owner).with_context(|| failed(seed))?;
    }
    for seed in memory {
        fill_folder(seed.from.as_deref(), &seed.volume, owner).with_context(|| failed(seed))?;
    }
    Ok(())
}

pub(super) fn make_placeholders(
    placeholders: &[PathBuf],
    folders: &[PathBuf],
    owner: &User,
) -> io::Result<()> {
    for placeholder in placeholders {
        File::create(placeholder)?;
        set_mode(placeholder, 0o600)?;
        set_owner(placeholder, owner)?;
    }
    folders.iter().try_for_each(|folder| make_folder(folder, owner))
}

/// Creates `folder` and its missing parents. It creates nothing behind a symbolic link, because in
/// this container a link could lead into a volume that is meant to be read-only.
pub(super) fn make_folder(folder: &Path, owner: &User) -> io::Result<()> {
    let Some(parent) = folder.parent().filter(|_| !folder.exists()) else { return Ok(()) };
    make_folder(parent, owner)?;
    if parent.canonicalize().is_ok_and(|real| real == parent) && fs::create_dir(folder).is_ok() {
        set_owner(folder, owner)?;
    }
    Ok(())
}

fn fill_claim(Seed { from, volume }: &Seed, owner: &User) -> io::Result<()> {
    // Another pod may be filling the same claim.
    let lock = File::create(volume.join("lock"))?;
    lock.lock()?;
    let (content, unfinished) = (volume.join(CLAIM_CONTENT), volume.join("unfinished"));
    if !content.try_exists()? {
        if unfinished.try_exists()? {
            fs::remove_dir_all(&unfinished)?;
        }
        fs::create_dir(&unfinished)?;
        fill_folder(from.as_deref(), &unfinished, owner)?;
        fs::rename(&unfinished, &content)?;
    }
    // Root can write to the folder whoever owns it. So a pod that runs as root leaves the owner
    // unchanged, so that another user who shares the volume can still write to it.
    if owner.uid != 0 && content.metadata()?.uid() != owner.uid {
        set_owner(&content, owner)?;
    }
    Ok(())
}

fn fill_folder(from: Option<&Path>, to: &Path, owner: &User) -> io::Result<()> {
    let mut mode = 0o755;
    if let Some(from) = from.filter(|from| from.exists()) {
        copy_entries(from, to, owner)?;
        mode = from.metadata()?.mode() | 0o700;
    }
    set_mode(to, mode)?;
    set_owner(to, owner)
}

/// Recursive. The kernel's limit on the length of a path bounds the depth.
fn copy_entries(from: &Path, to: &Path, owner: &User) -> io::Result<()> {
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let (original, copy, state) = (entry.path(), to.join(entry.file_name()), entry.metadata()?);
        if state.is_symlink() {
            symlink(fs::read_link(original)?, &copy)?;
        } else if state.is_file() {
            fs::copy(original, &copy)?;
            set_mode(&copy, state.mode())?;
        } else if state.is_dir() {
            fs::create_dir(&copy)?;
            copy_entries(&original, &copy, owner)?;
            set_mode(&copy, state.mode())?;
        } else {
            continue;
        }
        set_owner(&copy, owner)?;
    }
    Ok(())
}

fn set_mode(path: &Path, mode: u32) -> io::Result<()> {
    fs::set_permissions(path, Permissions::from_mode(mode & 0o1777))
}

fn set_owner(path: &Path, owner: &User) -> io::Result<()> {
    lchown(path, Some(owner.uid), Some(owner.gid))
}
