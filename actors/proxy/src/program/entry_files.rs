//! Writes the files of an entry's `files` table into the container's own root.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;

use purser_wire::payload::{ContainerPath, Failure};
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, mkdirat, openat2};

pub(super) fn write_all(files: &BTreeMap<String, String>) -> Result<(), Failure> {
    files.iter().try_for_each(|(path, text)| {
        write(path, text).map_err(|error| {
            let why = match error.kind() {
                io::ErrorKind::CrossesDevices => "it is in a volume or in the home folder".into(),
                _ => error.to_string(),
            };
            Failure::new(
                "program",
                format!("cannot write {path}: {why}; name another path in `files`"),
            )
        })
    })
}

fn write(path: &str, text: &str) -> io::Result<()> {
    let path = path.parse::<ContainerPath>().map_err(io::Error::other)?.to_path_buf();
    // A volume outlives the container, and may have a file of the user's at this path.
    let open = |path: &std::path::Path, flags, mode| -> io::Result<OwnedFd> {
        Ok(openat2(CWD, path, flags | OFlags::CLOEXEC, mode, ResolveFlags::NO_XDEV)?)
    };
    let folders: Vec<_> = path.ancestors().skip(1).collect();
    for folder in folders.into_iter().rev() {
        if let Some((parent, name)) = folder.parent().zip(folder.file_name()) {
            // If this fails, so does the next `open`, with a better error.
            mkdirat(open(parent, OFlags::PATH, Mode::empty())?, name, Mode::from(0o755)).ok();
        }
    }
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC | OFlags::NONBLOCK;
    File::from(open(&path, flags, Mode::from(0o644))?).write_all(text.as_bytes())
}
