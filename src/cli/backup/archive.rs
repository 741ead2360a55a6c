//! A tar archive in GNU's format, with owners, hard links, pipes and sparse files.
//!
//! The `tar` crate's own walk is not used. It opens files by path, so a running container could
//! swap a file for a link to any file of the host.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, File, FileTimes, Permissions};
use std::io::{self, BufRead, BufReader, BufWriter, ErrorKind, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown};
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result, bail, ensure};
use purser_provider::disk::{self, Entry};
use rustix::fs::{CWD, FileType, Mode, OFlags, mknodat, readlinkat};
use tar::{Archive, Builder, EntryType, GnuExtSparseHeader, GnuSparseHeader, Header};

const BUFFER: usize = 128 << 10;
const BLOCK: usize = 512;

/// The longest path that is archived. It leaves room for the folder that the archive is restored
/// to, within the kernel's 4,096 bytes.
const LONGEST_PATH: usize = 3584;

pub(super) struct Writer<'a> {
    archive: Builder<BufWriter<&'a File>>,
    /// The first path of each file that has several, by its device and inode.
    linked: HashMap<(u64, u64), PathBuf>,
    /// What was written, replaced or removed while it was being read.
    pub(super) changed: Vec<PathBuf>,
    /// How many files were left out, because no restore could write their paths.
    pub(super) too_deep: usize,
}

impl<'a> Writer<'a> {
    pub(super) fn new(file: &'a File) -> Self {
        let archive = Builder::new(BufWriter::with_capacity(BUFFER, file));
        Self { archive, linked: HashMap::new(), changed: Vec::new(), too_deep: 0 }
    }

    /// Adds `name` in `folder`, and all that is in it but `except`.
    pub(super) fn add(&mut self, folder: &Path, name: &Path, except: &str) -> Result<()> {
        let add = |entry: &Entry| {
            if entry.path.as_os_str().len() > LONGEST_PATH {
                self.too_deep += 1;
                return Ok(());
            }
            if entry.path.starts_with(except) {
                return Ok(());
            }
            self.add_entry(entry).map_err(|it| io::Error::other(format!("{:?}: {it}", entry.path)))
        };
        Ok(disk::walk(File::open(folder)?, name, add)?)
    }

    pub(super) fn finish(self) -> io::Result<()> {
        self.archive.into_inner()?.flush()
    }

    fn add_entry(&mut self, entry: &Entry) -> io::Result<()> {
        let (state, path) = (&entry.state, entry.path);
        let mut header = Header::new_gnu();
        header.set_mode(state.st_mode & 0o7777);
        header.set_uid(state.st_uid.into());
        header.set_gid(state.st_gid.into());
        header.set_mtime(state.st_mtime.try_into().unwrap_or(0));
        header.set_size(0);
        let lost = match (entry.kind(), entry.folder) {
            (_, Some(Err(error))) => error,
            (kind @ (FileType::Directory | FileType::Fifo), _) => {
                header.set_entry_type(if kind.is_dir() {
                    EntryType::Directory
                } else {
                    EntryType::Fifo
                });
                return self.archive.append_data(&mut header, path, io::empty());
            }
            (FileType::Symlink, _) => match readlinkat(entry.parent, entry.name, Vec::new()) {
                Ok(target) => {
                    return self.add_link(header, EntryType::Symlink, path, target.as_bytes());
                }
                Err(error) => error,
            },
            (FileType::RegularFile, _) => match entry.open(OFlags::RDONLY) {
                Ok(file) => return self.add_file(header, path, &file.into()),
                Err(error) => error,
            },
            // A socket is of no use without its server.
            _ => return Ok(()),
        };
        self.changed.push(path.to_owned());
        if disk::has_vanished(lost) { Ok(()) } else { Err(lost.into()) }
    }

    /// `Builder::append_link` would tidy a short target, as from `a/./b` to `a/b`.
    fn add_link(
        &mut self,
        mut header: Header,
        kind: EntryType,
        path: &Path,
        target: &[u8],
    ) -> io::Result<()> {
        header.set_entry_type(kind);
        match header.set_link_name_literal(target) {
            Ok(()) => self.archive.append_data(&mut header, path, io::empty()),
            Err(_) => self.archive.append_link(&mut header, path, OsStr::from_bytes(target)),
        }
    }

    fn add_file(&mut self, mut header: Header, path: &Path, file: &File) -> io::Result<()> {
        let before = file.metadata()?;
        let (identity, length) = ((before.dev(), before.ino()), before.len());
        if !before.is_file() {
            self.changed.push(path.to_owned());
            return Ok(());
        }
        if let Some(first) = self.linked.get(&identity).filter(|_| before.nlink() > 1).cloned() {
            return self.add_link(header, EntryType::Link, path, first.as_os_str().as_bytes());
        }
        self.linked.extend((before.nlink() > 1).then(|| (identity, path.to_owned())));

        let mut ranges = disk::written_ranges(file, length)?;
        // Tar readers need whole blocks in every range but the last.
        if ranges.iter().any(|it| it.end < length && !it.end.is_multiple_of(BLOCK as u64)) {
            ranges = Vec::from_iter(Some(0..length));
        }
        let written = ranges.iter().map(|range| range.end - range.start).sum();
        header.set_size(written);
        header.set_entry_type(EntryType::Regular);
        let map = if written < length { sparse_map(&mut header, &ranges, length) } else { vec![] };
        let contents = Contents { file, ranges: ranges.into_iter(), current: 0..0 };
        self.archive.append_data(&mut header, path, map.as_slice().chain(contents))?;

        let after = file.metadata()?;
        if (after.ctime(), after.ctime_nsec()) != (before.ctime(), before.ctime_nsec()) {
            self.changed.push(path.to_owned());
        }
        Ok(())
    }
}

/// Lists the ranges in the header. Returns the extension blocks that follow the header, which list
/// the ranges that do not fit in it.
fn sparse_map(header: &mut Header, ranges: &[Range<u64>], length: u64) -> Vec<u8> {
    header.set_entry_type(EntryType::GNUSparse);
    let mut ranges = ranges.iter().cloned().chain(Some(length..length)).peekable();
    // Returns whether more ranges follow.
    let mut fill = |slots: &mut [GnuSparseHeader]| {
        for (slot, range) in slots.iter_mut().zip(&mut ranges) {
            slot.set_offset(range.start);
            slot.set_length(range.end - range.start);
        }
        ranges.peek().is_some()
    };
    let (mut blocks, mut has_more) = (Vec::new(), false);
    if let Some(header) = header.as_gnu_mut() {
        has_more = fill(&mut header.sparse);
        header.set_is_extended(has_more);
        header.set_real_size(length);
    }
    while has_more {
        let mut block = GnuExtSparseHeader::new();
        has_more = fill(&mut block.sparse);
        block.set_is_extended(has_more);
        blocks.extend(block.as_bytes());
    }
    blocks
}

/// Reads ranges of a file. The header already has their length, so if the file has shrunk, the
/// missing bytes are read as zeros.
struct Contents<'a> {
    file: &'a File,
    ranges: std::vec::IntoIter<Range<u64>>,
    current: Range<u64>,
}

impl Read for Contents<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.current.is_empty() {
            self.current = self.ranges.next().unwrap_or_default();
            self.file.seek(SeekFrom::Start(self.current.start))?;
        }
        let left = self.current.end - self.current.start;
        let count = self.file.chain(io::repeat(0)).take(left).read(buffer)?;
        self.current.start += count as u64;
        Ok(count)
    }
}

/// Writes nothing outside `folder`. Owners are restored as far as this process may change them.
pub(super) fn extract(file: File, folder: &Path) -> Result<()> {
    const CUT_OFF: &str = "the archive is cut off; copy it again, or use another backup";
    let (mut reader, mut first) = (BufReader::with_capacity(BUFFER, file), Vec::new());
    reader.by_ref().take(BLOCK as u64).read_to_end(&mut first)?;
    let is_tar = first.len() == BLOCK
        && Archive::new(&*first).entries()?.raw(true).next().is_some_and(|it| it.is_ok());
    ensure!(is_tar, "it is not a tar archive; if it is compressed, decompress it first");
    match unpack(first.chain(&mut reader), folder) {
        Err(_) if reader.fill_buf()?.is_empty() => bail!(CUT_OFF),
        unpacked => unpacked?,
    }
    // An archive that is cut off between two files lacks the second block of its end mark.
    reader.read_exact(&mut [0; BLOCK]).context(CUT_OFF)
}

fn unpack(reader: impl Read, folder: &Path) -> Result<()> {
    let mut archive = Archive::new(reader);
    // A folder's mode may forbid writing, and each write changes its time, so folders are done last.
    let (folder, mut folders) = (&folder.canonicalize()?, Vec::new());
    for entry in archive.entries()? {
        let mut entry = entry?;
        let (header, name) = (entry.header().clone(), entry.path()?.into_owned());
        let (path, kind) = (folder.join(&name), header.entry_type());
        let cannot_restore = || format!("cannot restore {name:?}");
        // The `tar` crate refuses a hard link to a symbolic link that leads nowhere, or outside.
        if let Some(first) = entry.link_name()?.filter(|_| kind.is_hard_link()) {
            let link =
                || anyhow::Ok(fs::hard_link(inside(folder, &first)?, inside(folder, &name)?)?);
            link().with_context(cannot_restore)?;
            continue;
        }
        ensure!(name.is_relative() && entry.unpack_in(folder)?, "{name:?} leads out of the backup");
        if kind.is_dir() {
            fs::set_permissions(&path, Permissions::from_mode(0o700))?;
            folders.push((path.canonicalize()?, header));
        } else {
            if kind.is_fifo() {
                fs::remove_file(&path)?;
                mknodat(CWD, &path, FileType::Fifo, Mode::empty(), 0)?;
            }
            set_owner_and_mode(&path, &header).with_context(cannot_restore)?;
        }
    }
    for (path, header) in folders.iter().rev() {
        let time = UNIX_EPOCH.checked_add(Duration::from_secs(header.mtime()?));
        File::open(path)?.set_times(FileTimes::new().set_modified(time.unwrap_or(UNIX_EPOCH)))?;
        set_owner_and_mode(path, header)?;
    }
    Ok(())
}

/// Resolves `name` in `folder`, and fails if it leads outside. A link in its last component is not
/// followed. `folder` must be canonical.
fn inside(folder: &Path, name: &Path) -> Result<PathBuf> {
    let path = folder.join(name);
    let parent = path.parent().unwrap_or(&path).canonicalize()?;
    let last = path.file_name().filter(|_| parent.starts_with(folder));
    Ok(parent.join(last.with_context(|| format!("{name:?} leads out of the backup"))?))
}

/// Sets the owner before the mode, since a change of owner clears the set-user-id bit.
fn set_owner_and_mode(path: &Path, header: &Header) -> io::Result<()> {
    let (user, group) = (header.uid()?.try_into().ok(), header.gid()?.try_into().ok());
    match lchown(path, user, group) {
        Err(it) if matches!(it.kind(), ErrorKind::PermissionDenied | ErrorKind::InvalidInput) => {}
        changed => changed?,
    }
    if path.is_symlink() {
        return Ok(());
    }
    fs::set_permissions(path, Permissions::from_mode(header.mode()?))
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    const FILL: &str = "mkdir -p v/closed v/left; cd v; echo out >left/out
        echo one >file; ln file hard; ln -s .//a/../b/ link; mkfifo pipe; : >empty
        long=$(printf %0200d 0); mkdir $long; echo two >$long/$long; ln -s $long/$long far
        for n in $(seq 40); do echo $n | dd of=sparse bs=1M seek=$n conv=notrunc status=none; done
        truncate -s 50M sparse; truncate -s 1M holes; echo three >closed/in
        chown -h 1234:5678 file link closed 2>/dev/null || true
        chmod 4750 file; chmod 500 closed; touch -d @1000000 file closed";

    const LIST: &str = "find v -path v/left -prune -o -type d -printf '%p %m %U:%G\\n' \
        -o -printf '%p %y %m %U:%G %n %s %l\\n' -type f -exec cksum {} + | sort
        stat -c %Y v/file v/closed; test $(stat -c %b v/sparse) -lt 2000; chmod 700 v/closed";

    fn sh(folder: &Path, script: &str) -> String {
        let output = Command::new("sh").args(["-ec", script]).current_dir(folder).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    #[test]
    fn every_kind_of_file_comes_back_whether_purser_or_gnu_tar_writes_or_reads_the_archive() {
        let top = tempfile::tempdir().unwrap();
        let top = top.path();
        sh(top, FILL);
        let file = File::create(top.join("ours.tar")).unwrap();
        let mut writer = Writer::new(&file);
        writer.add(top, "v".as_ref(), "v/left").unwrap();
        writer.finish().unwrap();
        sh(
            top,
            "tar -c --sparse --numeric-owner -f gnu.tar v; mkdir 1 2 3; tar -xpf ours.tar -C 1",
        );
        extract(File::open(top.join("ours.tar")).unwrap(), &top.join("2")).unwrap();
        extract(File::open(top.join("gnu.tar")).unwrap(), &top.join("3")).unwrap();

        let original = sh(top, LIST);
        for copy in ["1", "2", "3"] {
            assert_eq!(sh(&top.join(copy), LIST), original, "{copy}");
        }
        assert!(!top.join("2/v/left").exists() && file.metadata().unwrap().len() < 1 << 20);
    }

    #[test]
    fn a_symbolic_link_that_gnu_tar_stored_with_two_names_comes_back_wherever_it_leads() {
        let top = tempfile::tempdir().unwrap();
        let top = top.path();
        let make = "mkdir v in; cd v; ln -s /etc out; ln -s gone lost; ln -P out out2
            ln -P lost lost2; cd ..; tar -cf gnu.tar v";
        sh(top, make);
        extract(File::open(top.join("gnu.tar")).unwrap(), &top.join("in")).unwrap();
        assert_eq!(sh(top, "readlink in/v/*"), "gone\ngone\n/etc\n/etc\n");
    }

    #[test]
    fn an_archive_that_is_cut_between_files_or_leads_out_is_refused() {
        let top = tempfile::tempdir().unwrap();
        let top = top.path();
        let make = "mkdir in out a; echo x >out/x; ln -s ../out a/link; tar -cf whole.tar out
            head -c 1536 whole.tar >cut.tar; tar -cPf up.tar -C a ../out/x
            tar -cf link.tar -C a link link/x; ln out/x a/y
            tar -cf hard.tar -C a link link/x y; tar --delete -f hard.tar link/x; echo kept >out/x";
        sh(top, make);
        for name in ["cut.tar", "up.tar", "link.tar", "hard.tar"] {
            assert!(
                extract(File::open(top.join(name)).unwrap(), &top.join("in")).is_err(),
                "{name}"
            );
        }
        assert_eq!(sh(top, "cat out/x"), "kept\n");
    }
}
