//! The file system that takes a container's own writes, whose size is the disk ceiling.

use std::ffi::CString;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;
use rustix::mount::{self, MountFlags};
use tempfile::NamedTempFile;

use super::sys;
use crate::disk::written_ranges;
use crate::runtime::embedded::error::{Doing, Error};
use crate::runtime::embedded::message::LaunchRequest;

/// Its path on the stage.
pub(super) const DISK: &str = "disk";

const LOOP_CONTROL: &str = "/dev/loop-control";
const LOOP_ATTEMPTS: usize = 1000;
const FLAGS: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV);

/// The minimum that fits a container's mount points. To tmpfs, a size of zero means no limit.
const MIN_BYTES: u64 = 64 << 10;
const MIN_FILES: u64 = 1024;

pub(in super::super) fn has_loop_devices() -> bool {
    mkfs().is_some() && open(LOOP_CONTROL).is_ok()
}

/// Returns a warning if it had to fall back to a tmpfs.
pub(super) fn mount(launch: &LaunchRequest) -> Result<Option<String>, Error> {
    let size = launch.spec.disk.max(MIN_BYTES);
    fs::create_dir(DISK).doing("prepare the container's disk")?;
    // Loop devices can run out, and ext4 has a minimum size. A tmpfs enforces the ceiling as well.
    let warning = match launch.loop_devices.then(|| mount_ext4(&launch.layout.scratch(), size)) {
        Some(Ok(())) => return Ok(None),
        Some(Err(error)) => Some(format!(
            "cannot mount a loop device: {error}; the container's writes count against its memory"
        )),
        None => None,
    };
    mount_tmpfs(size).doing("mount the container's disk")?;
    Ok(warning)
}

fn mount_tmpfs(size: u64) -> io::Result<()> {
    let files = (size / 4096).max(MIN_FILES);
    let options = CString::new(format!("size={size},nr_inodes={files}"))?;
    Ok(mount::mount("disk", DISK, "tmpfs", FLAGS, &*options)?)
}

/// The backing file has no name and the loop device detaches itself, so both are freed at the unmount.
fn mount_ext4(scratch: &Path, size: u64) -> io::Result<()> {
    let file = tempfile::tempfile_in(scratch)?;
    file.set_len(size)?;
    copy_sparse(&blank_disk(scratch, size)?, &file)?;

    let control = open(LOOP_CONTROL)?;
    for _ in 0..LOOP_ATTEMPTS {
        let path = format!("/dev/loop{}", sys::free_loop_device(&control)?);
        let attach = |device| sys::attach_loop_device(&device, &file).map(|()| device);
        let _device = match open(&path).and_then(attach) {
            // Another launcher took the device first, and still has it or is just giving it up.
            Err(e) if matches!(Errno::from_io_error(&e), Some(Errno::BUSY | Errno::NXIO)) => {
                continue;
            }
            device => device?,
        };
        // Nothing on it outlives the container, so nothing needs to reach the host's disk.
        return Ok(mount::mount(path, DISK, "ext4", FLAGS, c"nobarrier,noinit_itable")?);
    }
    Err(ErrorKind::ResourceBusy.into())
}

/// An empty file system of `size` bytes. Copying one is many times faster than making one.
fn blank_disk(scratch: &Path, size: u64) -> io::Result<File> {
    let path = scratch.join(format!("blank-{size}.ext4"));
    if let Ok(blank) = File::open(&path) {
        return Ok(blank);
    }
    let blank = NamedTempFile::new_in(scratch)?;
    blank.as_file().set_len(size)?;
    let made = Command::new(mkfs().ok_or(ErrorKind::NotFound)?)
        .args(["-q", "-F", "-m0", "-O", "^has_journal,^resize_inode,sparse_super2"])
        .args(["-E", "lazy_itable_init=1,nodiscard,num_backup_sb=0"])
        .arg(blank.path())
        .output()?;
    if !made.status.success() {
        return Err(io::Error::other(String::from_utf8_lossy(made.stderr.trim_ascii())));
    }
    Ok(blank.persist(path)?)
}

fn copy_sparse(from: &File, mut to: &File) -> io::Result<()> {
    for range in written_ranges(from, from.metadata()?.len())? {
        seek(from, SeekFrom::Start(range.start))?;
        seek(to, SeekFrom::Start(range.start))?;
        io::copy(&mut from.take(range.end - range.start), &mut to)?;
    }
    Ok(())
}

fn mkfs() -> Option<PathBuf> {
    ["/usr/sbin/mkfs.ext4", "/sbin/mkfs.ext4"].into_iter().map(PathBuf::from).find(|p| p.exists())
}

fn open(device: &str) -> io::Result<File> {
    File::options().read(true).write(true).open(device)
}
