//! The file with the copy of a login. It has placeholders for its tokens, so it can be at any path,
//! and the program may change or delete it.

use std::cell::Cell;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use purser_wire::payload::ContainerPath;
use purser_wire::payload::fields::Fields;
use purser_wire::payload::secret::{PLACEHOLDER_TAG, Secret};
use rustix::fs::{AtFlags, OFlags};

use super::files::{is_in_root, rename_into_place};
use crate::file::{ReadError, read_text};
use crate::process::Owner;

pub(super) struct CopyFile {
    pub(super) path: ContainerPath,
    /// Opened before the program runs, so that the program cannot redirect it with a symbolic link.
    folder: File,
    name: String,
    owner: Owner,
    /// The file is on a volume, and is still as this container found it.
    may_be_the_users: Cell<bool>,
}

impl CopyFile {
    pub(super) fn open(path: &ContainerPath, owner: Owner) -> io::Result<Self> {
        let (folder, name) = path.split().ok_or(io::ErrorKind::IsADirectory)?;
        let folder = make_folder(&folder.to_path_buf(), owner)?;
        let is_on_volume = !is_in_root(&folder)?;
        // The program saves its login by renaming a file over it. So it needs to own the folder,
        // unless that is in a volume, whose folders are left as the user has them.
        if !is_on_volume && folder.metadata()?.mode() & 0o002 == 0 && !owner.uid.is_root() {
            owner.give(&folder)?;
        }
        let (path, name) = (path.clone(), name.into());
        Ok(Self { path, folder, name, owner, may_be_the_users: is_on_volume.into() })
    }

    /// A blank value removes the file, so that the program asks to be logged in.
    pub(super) fn write(&self, value: &Secret) -> io::Result<()> {
        if self.may_be_the_users.get() && self.read().is_ok_and(|text| has_real_token(&text)) {
            return Err(io::Error::other(
                "a volume has a real login there, which would be lost; store it with `purser vault set` if you need it, and move it out of the volume",
            ));
        }
        self.may_be_the_users.set(false);
        let text = value.expose_text();
        if text.is_empty() {
            rustix::fs::unlinkat(&self.folder, &self.name, AtFlags::empty()).ok();
            return Ok(());
        }
        rename_into_place(&self.folder, &self.name, &text, self.owner)
    }

    pub(super) fn read(&self) -> Result<String, ReadError> {
        read_text(&self.folder, &self.name, OFlags::NOFOLLOW)
    }
}

/// Opens a folder. It and its parents are created if they are missing, and then belong to `owner`.
fn make_folder(path: &Path, owner: Owner) -> io::Result<File> {
    if let Some(parent) = path.parent().filter(|_| !path.exists()) {
        make_folder(parent, owner)?;
        match fs::create_dir(path) {
            // Another container with the same volume created it first.
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            made => made.and_then(|()| owner.give(File::open(path)?))?,
        }
    }
    File::open(path)
}

fn has_real_token(text: &str) -> bool {
    !text.contains(PLACEHOLDER_TAG) && Fields::of(text).values.iter().any(|it| it.is_token())
}
