//! What `/proc` tells of a container: the deleted files that it holds, which take space and are in
//! no folder, and how much it has written.

use std::collections::HashSet;
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, StatxFlags, makedev, statx};

use crate::disk::{BLOCK, Usage};

/// The container's own `/proc`.
pub(super) struct Processes(PathBuf);

/// The deleted files of a volume that a container holds.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Held {
    Nothing,
    Measured,
    /// It may hold some whose size cannot be read.
    Unknown,
}

impl Processes {
    pub(super) fn of(init: u32) -> Self {
        Self(format!("/proc/{init}/root/proc").into())
    }

    /// The bytes that the container's processes, and the children that they have reaped, have
    /// written to any disk.
    pub(super) fn written(&self) -> u64 {
        let written = |process: PathBuf| field(&read(process.join("io")), "write_bytes:");
        numbered(&self.0).filter_map(written).sum()
    }

    /// A hash of the context switch counts of the program's threads, or `None` if one is running.
    /// If two calls return the same hash, no thread ran between them.
    pub(super) fn rest(&self) -> Option<u64> {
        let mut switches = DefaultHasher::new();
        for thread in numbered(&self.0).filter(|it| !it.ends_with("1")).flat_map(threads) {
            let status =
                Some(read(thread.join("status"))).filter(|it| !it.contains("\nState:\tR"))?;
            (thread, status.split_once("\nvoluntary_ctxt_switches:")?.1).hash(&mut switches);
        }
        Some(switches.finish())
    }

    /// Adds the deleted files of the volume that is mounted at `places`, and lies on `device`.
    pub(super) fn add_deleted(&self, usage: &mut Usage, places: &[PathBuf], device: u64) -> Held {
        let prefixes = Vec::from_iter(places.iter().map(|it| format!("{}/", as_in_maps(it))));
        let is_deleted = |path: &str| {
            path.ends_with(" (deleted)") && prefixes.iter().any(|it| path.starts_with(it))
        };
        let (mut held, mut sockets) = (Held::Nothing, HashSet::new());
        // A thread can have descriptors of its own, and can outlive the process's first.
        for thread in numbered(&self.0).flat_map(threads) {
            let descriptors = thread.join("fd");
            // An ordinary user cannot list the descriptors of some undumpable processes, or of one
            // that has ended. Only a live process has a `VmSize`.
            if descriptors.read_dir().is_err_and(|it| it.kind() == ErrorKind::PermissionDenied)
                && field(&read(thread.join("status")), "VmSize:").is_some()
            {
                held = Held::Unknown;
            }
            for link in numbered(&descriptors).chain([thread.join("exe")]) {
                let is_candidate = match link.read_link().map(|path| as_in_maps(&path)) {
                    Ok(path) if path.starts_with("socket:") => {
                        if sockets.insert(path) && has_descriptors_in_flight(&thread, &link) {
                            held = Held::Unknown;
                        }
                        false
                    }
                    Ok(path) => is_deleted(&path),
                    // The path is too long to be read.
                    Err(error) => error.kind() == ErrorKind::InvalidFilename,
                };
                if is_candidate {
                    held = held.max(add_file(usage, &link, device).unwrap_or(Held::Nothing));
                }
            }
        }

        for thread in numbered(&self.0).filter_map(|process| threads(process).last()) {
            let thread = self.0.join(thread.file_name().unwrap_or_default());
            let maps = read(thread.join("maps"));
            for mapping in maps.lines().filter_map(Mapping::parse).filter(|it| is_deleted(it.path))
            {
                let Mapping { start, end, inode, .. } = mapping;
                let link = thread.join(format!("map_files/{start:x}-{end:x}"));
                // Only the host's root may follow that link.
                held = held.max(add_file(usage, &link, device).unwrap_or_else(|| {
                    let is_new = usage.add(inode, 0, (end - start) / BLOCK);
                    if is_new { Held::Unknown } else { Held::Measured }
                }));
            }
        }
        held
    }
}

/// Adds the file behind `link` if it is on `device`. `None` if the link cannot be followed.
fn add_file(usage: &mut Usage, link: &Path, device: u64) -> Option<Held> {
    // A FUSE mount is not asked, since the container could leave the request unanswered.
    let file = statx(CWD, link, AtFlags::STATX_DONT_SYNC, StatxFlags::BASIC_STATS).ok()?;
    if makedev(file.stx_dev_major, file.stx_dev_minor) != device {
        return Some(Held::Nothing);
    }
    usage.add(file.stx_ino, file.stx_size, file.stx_blocks);
    Some(Held::Measured)
}

/// Whether an unread message on the socket holds files. The kernel does not say which.
fn has_descriptors_in_flight(thread: &Path, socket: &Path) -> bool {
    let info = read(thread.join("fdinfo").join(socket.file_name().unwrap_or_default()));
    field(&info, "scm_fds:") > Some(0)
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

fn threads(process: PathBuf) -> impl Iterator<Item = PathBuf> {
    numbered(&process.join("task"))
}

/// Empty if the process has ended.
fn read(file: PathBuf) -> String {
    String::from_utf8_lossy(&fs::read(file).unwrap_or_default()).into_owned()
}

/// The number in the line that starts with `name`.
fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(name))?.split_whitespace().next()?.parse().ok()
}
