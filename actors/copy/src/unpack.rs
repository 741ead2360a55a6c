//! Writes an archive's files. The archive may come from a container, so it cannot choose the copy's
//! place or name, and none of its entries can reach outside the copy, even through a link.

use std::fs;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use cap_std::ambient_authority;
use cap_std::fs::{Dir, OpenOptions, Permissions};
use tar::{Archive, Entry, EntryType};

use crate::{BUFFER, CopyError, failed, name_of};

/// Puts the copy of `source` at `to`, or inside `to` if that is a folder. With no `source`, puts
/// the archive's whole contents into the folder `to`.
pub fn unpack(from: impl Read, source: Option<&Path>, to: &Path) -> Result<(), CopyError> {
    let mut archive = Archive::new(BufReader::with_capacity(BUFFER, from));
    // `pack` makes no hard links, and one could give a second name to a file that was not copied.
    let mut entries = archive.entries()?.map(|entry| match entry? {
        entry if source.is_some() && entry.header().entry_type().is_hard_link() => {
            Err(CopyError::Outside(entry.link_name()?.unwrap_or_default().into_owned()))
        }
        entry => Ok(entry),
    });
    let name = source.map_or(Path::new("."), name_of);
    let mut tree = match source {
        None => Tree::open(to)?,
        Some(_) => {
            let first = entries.next().ok_or_else(|| io::Error::other("it is empty"))??;
            let kind = first.header().entry_type();
            let target = target(to, name, kind)?;
            if !kind.is_dir() {
                let parent = target.parent().filter(|it| *it != "").unwrap_or(".".as_ref());
                return Tree::open(parent)?.put(name_of(&target), first);
            }
            Tree::create(&target, mode_of(&first))?
        }
    };
    for entry in entries {
        let entry = entry?;
        let path = entry.path()?.into_owned();
        let inner = within(&path, name).ok_or_else(|| CopyError::Outside(path.clone()))?;
        if inner != Path::new("") {
            tree.put(&inner, entry)?;
        }
    }
    // The sender may still be writing the archive's padding.
    io::copy(&mut archive.into_inner(), &mut io::sink())?;
    tree.finish()
}

/// Where the copy goes, by the rules of `docker cp`.
fn target(to: &Path, name: &Path, kind: EntryType) -> Result<PathBuf, CopyError> {
    let target = match to.is_dir() {
        true => to.join(name),
        false if !kind.is_dir() && to.as_os_str().as_encoded_bytes().ends_with(b"/") => {
            return Err(CopyError::NoFolder(to.to_owned()));
        }
        false => to.to_owned(),
    };
    match target.symlink_metadata() {
        Ok(found) if kind.is_dir() && !found.is_dir() => Err(CopyError::FolderOverFile(target)),
        // The link may be `/dev/stdout`, which must not be replaced, or may come from an earlier
        // copy, and then must not be followed.
        Ok(found) if found.is_symlink() && !kind.is_symlink() => Err(CopyError::OverLink(target)),
        _ => Ok(target),
    }
}

/// The part of `path` below `top`.
fn within(path: &Path, top: &Path) -> Option<PathBuf> {
    let plain = |path: &Path| -> Option<PathBuf> {
        let parts = path.components().filter(|part| *part != Component::CurDir);
        parts.map(|part| matches!(part, Component::Normal(_)).then_some(part)).collect()
    };
    Some(plain(path)?.strip_prefix(plain(top)?).ok()?.to_owned())
}

/// The entry's mode, without the set-user-id, set-group-id and sticky bits.
fn mode_of(entry: &Entry<impl Read>) -> u32 {
    entry.header().mode().unwrap_or(0o700) & 0o777
}

struct Tree {
    root: Dir,
    path: PathBuf,
    /// The folders that were made. They get their modes last, since a mode may forbid writing.
    folders: Vec<(PathBuf, u32)>,
}

impl Tree {
    fn open(path: &Path) -> Result<Self, CopyError> {
        let root = Dir::open_ambient_dir(path, ambient_authority());
        let root = root.map_err(failed("open the folder", path))?;
        Ok(Self { root, path: path.to_owned(), folders: Vec::new() })
    }

    fn create(path: &Path, mode: u32) -> Result<Self, CopyError> {
        if path.is_dir() {
            return Self::open(path);
        }
        fs::create_dir(path).map_err(failed("make the folder", path))?;
        Ok(Self { folders: vec![(".".into(), mode)], ..Self::open(path)? })
    }

    fn put(&mut self, path: &Path, entry: Entry<impl Read>) -> Result<(), CopyError> {
        self.try_put(path, entry).map_err(failed("write", &self.path.join(path)))
    }

    fn try_put(&mut self, path: &Path, mut entry: Entry<impl Read>) -> io::Result<()> {
        let kind = entry.header().entry_type();
        let found = self.root.symlink_metadata(path).ok();
        if kind.is_dir() {
            if !found.is_some_and(|it| it.is_dir()) {
                self.root.create_dir_all(path)?;
                self.folders.push((path.to_owned(), mode_of(&entry)));
            }
            return Ok(());
        }
        if found.as_ref().is_some_and(|it| !(it.is_file() || it.is_symlink() || it.is_dir())) {
            return Err(io::Error::other("it is a socket, a pipe or a device; name another path"));
        }
        // An existing file is replaced only once the copy is complete.
        let temporary = path.with_file_name(format!(".purser-cp-{}", std::process::id()));
        let new = if found.is_some() { &temporary } else { path };
        let mut made = self.make(new, &mut entry);
        if made.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::NotFound) {
            // An archive that the user gave need not list its folders.
            path.parent().map_or(Ok(()), |parent| self.root.create_dir_all(parent))?;
            made = self.make(new, &mut entry);
        }
        let placed = made.and_then(|is_made| match is_made && found.is_some() {
            true => self.root.rename(new, &self.root, path),
            false => Ok(()),
        });
        placed.inspect_err(|_| drop(self.root.remove_file(new)))
    }

    /// Returns `false` for a kind of file that is not copied.
    fn make(&self, path: &Path, entry: &mut Entry<impl Read>) -> io::Result<bool> {
        let link = entry.link_name()?.unwrap_or_default().into_owned();
        match entry.header().entry_type() {
            EntryType::Symlink => self.root.symlink_contents(link, path)?,
            EntryType::Link => self.root.hard_link(link, &self.root, path)?,
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                let file =
                    self.root.open_with(path, OpenOptions::new().write(true).create_new(true))?;
                write(&file.into_std(), entry)?;
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    fn finish(self) -> Result<(), CopyError> {
        self.folders.iter().rev().try_for_each(|(path, mode)| {
            let mode = Permissions::from_std(fs::Permissions::from_mode(*mode));
            let set = self.root.set_permissions(path, mode);
            set.map_err(failed("set the mode of", &self.path.join(path)))
        })
    }
}

fn write(file: &fs::File, entry: &mut Entry<impl Read>) -> io::Result<()> {
    file.set_permissions(fs::Permissions::from_mode(mode_of(entry)))?;
    let size = entry.size();
    let mut writer = BufWriter::with_capacity(size.min(BUFFER as u64) as usize, file);
    if io::copy(entry, &mut writer)? < size {
        return Err(io::Error::other("the archive ends in the middle of it"));
    }
    writer.flush()?;
    let modified = UNIX_EPOCH.checked_add(Duration::from_secs(entry.header().mtime()?));
    modified.map_or(Ok(()), |time| file.set_modified(time))
}
