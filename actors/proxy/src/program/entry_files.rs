//! Writes the files of an entry's `files` table.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::path::Path;

use purser_wire::payload::{ContainerPath, Failure};
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, mkdirat, openat2};

use crate::process::Owner;

/// A file in the container's own root is replaced. One in a volume or in the home folder belongs to
/// the program's user, and is written only if it is missing.
pub(super) fn write_all(files: &BTreeMap<String, String>, owner: Owner) -> Result<(), Failure> {
    files.iter().try_for_each(|(path, text)| {
        write(path, text, owner).map_err(|error| {
            let why = format!("cannot write {path}: {error}; name another path in `files`");
            Failure::new("program", why)
        })
    })
}

fn write(path: &str, text: &str, owner: Owner) -> io::Result<()> {
    let path = path.parse::<ContainerPath>().map_err(io::Error::other)?.to_path_buf();
    let created = match create(&path, OFlags::TRUNC, ResolveFlags::NO_XDEV, None) {
        // The path is in another mount. Follow no links, since an earlier container may have left some.
        Err(error) if error.kind() == ErrorKind::CrossesDevices => {
            create(&path, OFlags::EXCL, ResolveFlags::NO_SYMLINKS, Some(owner))
        }
        created => created,
    };
    match created {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        created => created?.write_all(text.as_bytes()),
    }
}

/// Makes the missing folders too.
fn create(path: &Path, flags: OFlags, how: ResolveFlags, owner: Option<Owner>) -> io::Result<File> {
    let open = |path: &Path, flags, mode: u32| {
        openat2(CWD, path, flags | OFlags::CLOEXEC, Mode::from(mode), how).map(File::from)
    };
    let give = |file: &File| owner.map_or(Ok(()), |owner| owner.give(file));
    let folders: Vec<_> = path.ancestors().skip(1).collect();
    for folder in folders.into_iter().rev() {
        if let Some((parent, name)) = folder.parent().zip(folder.file_name())
            && mkdirat(open(parent, OFlags::PATH, 0)?, name, Mode::from(0o755)).is_ok()
        {
            give(&open(folder, OFlags::DIRECTORY, 0)?)?;
        }
    }
    let file = open(path, flags | OFlags::WRONLY | OFlags::CREATE | OFlags::NONBLOCK, 0o644)?;
    give(&file).map(|()| file)
}
