//! A small disk for a state folder. Mounting it takes root.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use tempfile::NamedTempFile;

use super::{Running, SMALL_DISK, small_disk_size};

#[derive(Clone, Copy)]
pub(crate) enum FileSystem {
    Tmpfs,
    Ext4,
}

pub(crate) struct Mount(pub(crate) PathBuf);

impl Mount {
    pub(crate) fn new(folder: PathBuf, file_system: FileSystem) -> Self {
        let run = |words: &[&str]| {
            let mut command = Command::new(words[0]);
            command.args(&words[1..]);
            Running::spawn(command).ok()
        };
        fs::create_dir(&folder).unwrap();
        let (at, size) = (folder.to_str().unwrap(), small_disk_size());
        match file_system {
            FileSystem::Tmpfs => {
                run(&["mount", "-t", "tmpfs", "-o", &format!("size={size}"), SMALL_DISK, at])
            }
            FileSystem::Ext4 => {
                let image = NamedTempFile::new().unwrap();
                let image = image.path().to_str().unwrap();
                run(&["mkfs.ext4", "-q", "-b", "4096", "-m", "0", image, &size]);
                run(&["mount", "-o", "loop", image, at])
            }
        };
        Self(folder)
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        rustix::mount::unmount(&self.0, rustix::mount::UnmountFlags::DETACH).ok();
    }
}
