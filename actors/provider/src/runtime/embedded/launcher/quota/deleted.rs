//! Deleted files that a container's processes still have open or mapped. They take space, and are
//! in no folder.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, StatxFlags, makedev, statx};

use crate::disk::{BLOCK, Usage};

/// Adds those of the volume at `place` in the container of `init`, and returns whether there are any.
pub(super) fn add(usage: &mut Usage, init: u32, place: &Path, device: u64) -> bool {
    let prefix = format!("{}/", as_in_maps(place));
    let is_deleted = |path: &str| path.starts_with(&prefix) && path.ends_with(" (deleted)");
    let (processes, mut has_any) = (PathBuf::from(format!("/proc/{init}/root/proc")), false);
    for process in numbered(&processes) {
        // A thread can have descriptors of its own, and can outlive the process's first.
        let threads = Vec::from_iter(numbered(&process.join("task")));
        for link in threads.iter().flat_map(|thread| numbered(&thread.join("fd"))) {
            let is_candidate = match link.read_link() {
                Ok(path) => is_deleted(&as_in_maps(&path)),
                // The path is too long to be read.
                Err(error) => error.kind() == ErrorKind::InvalidFilename,
            };
            if is_candidate {
                has_any |= add_file(usage, &link, device).unwrap_or(false);
            }
        }

        let Some(thread) = threads.last().and_then(|it| it.file_name()) else { continue };
        let thread = processes.join(thread);
        let maps = fs::read(thread.join("maps")).unwrap_or_default();
        for mapping in String::from_utf8_lossy(&maps).lines().filter_map(Mapping::parse) {
            if is_deleted(mapping.path) {
                let Mapping { start, end, inode, .. } = mapping;
                let link = thread.join(format!("map_files/{start:x}-{end:x}"));
                // Only the host's root may follow that link.
                has_any |= add_file(usage, &link, device).unwrap_or_else(|| {
                    usage.add(inode, 0, (end - start) / BLOCK);
                    true
                });
            }
        }
    }
    has_any
}

/// Returns whether the file behind `link` is on `device`, if the link can be followed.
fn add_file(usage: &mut Usage, link: &Path, device: u64) -> Option<bool> {
    // A FUSE mount is not asked, since the container could leave the request unanswered.
    let file = statx(CWD, link, AtFlags::STATX_DONT_SYNC, StatxFlags::BASIC_STATS).ok()?;
    let is_there = makedev(file.stx_dev_major, file.stx_dev_minor) == device;
    if is_there {
        usage.add(file.stx_ino, file.stx_size, file.stx_blocks);
    }
    Some(is_there)
}

/// A line of `/proc/PID/maps` that names a file.
struct Mapping<'a> {
    start: u64,
    end: u64,
    inode: u64,
    path: &'a str,
}

impl<'a> Mapping<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let (fields, path) = line.split_at(line.find('/')?);
        let mut fields = fields.split([' ', '-']).filter(|field| !field.is_empty());
        let mut address = || u64::from_str_radix(fields.next()?, 16).ok();
        let (start, end) = (address()?, address()?);
        Some(Self { start, end, inode: fields.next_back()?.parse().ok()?, path })
    }
}

fn as_in_maps(path: &Path) -> String {
    path.to_string_lossy().replace('\n', "\\012")
}

/// The entries of a folder of `/proc` whose names are numbers.
fn numbered(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = folder.read_dir().into_iter().flatten().map_while(Result::ok);
    let is_number = |entry: &fs::DirEntry| entry.file_name().as_encoded_bytes()[0].is_ascii_digit();
    entries.filter(is_number).map(|entry| entry.path())
}
