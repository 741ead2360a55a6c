//! The private server's folder, and the user that it runs as.
//!
//! Under root that user cannot enter the state folder. So the server inherits its own folder as a
//! descriptor, and knows it by that descriptor's path in `/proc`. The descriptor is also locked, so
//! the lock is free exactly when every process of the last server is gone.

use std::fs::{self, File, Permissions, TryLockError};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, lchown};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use nix::unistd::User;
use rustix::io::{Errno, FdFlags, fcntl_setfd};
use rustix::process::{self, Pid, Signal};
use tokio::process::Command;

use super::programs::major_version;
use super::{ADMINISTRATOR, PORT};

pub(super) const DATA: &str = "data";
/// Becomes [`DATA`] once `initdb` has finished.
pub(super) const NEW_DATA: &str = "data.new";
pub(super) const SOCKET: &str = "socket";
pub(super) const ACCESS_RULES: &str = "pg_hba.conf";

/// How long what is left of the last server may take to die.
const SWEEP_TIME: Duration = Duration::from_secs(10);
const SWEEP_POLL: Duration = Duration::from_millis(20);

/// The private server's data at rest. No server can start on it until this is dropped.
pub struct PrivateData(#[expect(dead_code, reason = "released by its drop")] File);

impl PrivateData {
    /// All that belongs to the server, in the state folder.
    pub const FOLDER: &str = "postgres";
    /// The part of that which cannot be made again.
    pub const PATH: &str = "postgres/data";

    /// Ends what is left of the last server, so no daemon may be running one. It blocks.
    pub fn hold(state_dir: &Path) -> io::Result<Self> {
        let folder = File::open(state_dir.join(Self::FOLDER))?;
        lock(&folder, &state_dir.join(Self::PATH))?;
        Ok(Self(folder))
    }
}

pub(super) struct Folder {
    pub(super) path: PathBuf,
    /// Of the PostgreSQL that made the data. `None` if there is none yet.
    pub(super) version: Option<u32>,
    locked: File,
    /// The user and group that root hands the server to.
    owner: Option<(u32, u32)>,
}

impl Folder {
    /// Makes the folder ready for a start, whatever became of the last server. It blocks.
    pub(super) fn claim(path: PathBuf) -> io::Result<Self> {
        let named = |error| io::Error::other(format!("{}: {error}", path.display()));
        Self::prepare(&path).map_err(named)
    }

    fn prepare(path: &Path) -> io::Result<Self> {
        make_folder(path, 0o755, None)?;
        let (data, locked) = (path.join(DATA), File::open(path)?);
        lock(&locked, &data)?;
        let owner = process::geteuid().is_root().then(unprivileged).transpose()?;
        make_folder(&path.join(SOCKET), 0o700, owner)?;
        // Only the daemon and the server's own user can reach the socket.
        let rules = format!(
            "local all,replication {ADMINISTRATOR} trust\nlocal sameuser all scram-sha-256\n"
        );
        fs::write(path.join(ACCESS_RULES), rules)?;
        fs::set_permissions(path.join(ACCESS_RULES), Permissions::from_mode(0o644))?;

        let version = if data.try_exists()? {
            owner.map_or(Ok(()), |owner| hand_over(&data, owner))?;
            // After a reboot the id in these files may be another process's, and they would hold.
            if servers_in(&data).is_empty() {
                fs::remove_file(data.join("postmaster.pid")).ok();
                fs::remove_file(path.join(SOCKET).join(format!(".s.PGSQL.{PORT}.lock"))).ok();
            }
            let text = fs::read_to_string(data.join("PG_VERSION")).unwrap_or_default();
            let damaged = "data/PG_VERSION is unreadable; put back a copy of the folder";
            Some(major_version(&text).ok_or_else(|| io::Error::other(damaged))?)
        } else {
            fs::remove_dir_all(path.join(NEW_DATA)).ok();
            make_folder(&path.join(NEW_DATA), 0o700, owner)?;
            None
        };
        Ok(Self { path: path.to_owned(), version, locked, owner })
    }

    /// It blocks.
    pub(super) fn adopt_new_data(&self) -> io::Result<()> {
        fs::rename(self.path.join(NEW_DATA), self.path.join(DATA))?;
        self.locked.sync_all()
    }

    /// The path of an entry, for a program of [`Self::command`].
    pub(super) fn inside(&self, name: &str) -> String {
        format!("/proc/self/fd/{}/{name}", self.locked.as_raw_fd())
    }

    /// Runs `program` unprivileged, and for no longer than the thread that spawns it. It must be
    /// spawned before `self` is dropped.
    #[expect(unsafe_code)]
    pub(super) fn command(&self, program: &Path) -> Command {
        let mut command = Command::new(program);
        // In a group of its own, Ctrl-C leaves it up while the containers finish their work.
        command.env_clear().env("TZ", "UTC").current_dir("/").process_group(0);
        if let Some((user, group)) = self.owner {
            command.uid(user).gid(group);
        }
        let (folder, daemon) = (self.locked.as_raw_fd(), process::getpid());
        let before_exec = move || {
            // SAFETY: the child has its own copy of the descriptor, which nothing closes.
            fcntl_setfd(unsafe { BorrowedFd::borrow_raw(folder) }, FdFlags::empty())?;
            // At SIGQUIT the server ends all its children, and kills those that linger.
            process::set_parent_process_death_signal(Some(Signal::QUIT))?;
            if process::getppid() == Some(daemon) { Ok(()) } else { Err(Errno::SRCH.into()) }
        };
        // SAFETY: it only makes system calls, which is sound between fork and exec.
        unsafe { command.pre_exec(before_exec) };
        command
    }
}

fn make_folder(path: &Path, mode: u32, owner: Option<(u32, u32)>) -> io::Result<()> {
    fs::create_dir_all(path)?;
    fs::set_permissions(path, Permissions::from_mode(mode))?;
    owner.map_or(Ok(()), |(user, group)| chown(path, Some(user), Some(group)))
}

/// A busy backend does not notice that its server was killed, and would keep the next from starting.
fn lock(folder: &File, data: &Path) -> io::Result<()> {
    let deadline = Instant::now() + SWEEP_TIME;
    loop {
        match folder.try_lock() {
            Err(TryLockError::WouldBlock) if Instant::now() < deadline => {}
            Err(TryLockError::WouldBlock) => {
                return Err(io::Error::other("a process of the last server will not end"));
            }
            locked => return Ok(locked?),
        }
        for leftover in servers_in(data) {
            process::kill_process(leftover, Signal::KILL).ok();
        }
        std::thread::sleep(SWEEP_POLL);
    }
}

/// Every process of a server works in its data folder.
fn servers_in(data: &Path) -> Vec<Pid> {
    let identity = |path: &Path| fs::metadata(path).ok().map(|it| (it.dev(), it.ino()));
    let Some(data) = identity(data) else { return Vec::new() };
    let is_server = |process: &PathBuf| {
        fs::read(process.join("comm")).is_ok_and(|name| name == b"postgres\n")
            && identity(&process.join("cwd")) == Some(data)
    };
    let all = fs::read_dir("/proc").into_iter().flatten().flatten().map(|entry| entry.path());
    let pid = |process: PathBuf| Pid::from_raw(process.file_name()?.to_str()?.parse().ok()?);
    all.filter(is_server).filter_map(pid).collect()
}

/// A user of the machine's, since `initdb` needs a name.
fn unprivileged() -> io::Result<(u32, u32)> {
    let user = ["postgres", "nobody"].into_iter().find_map(|name| User::from_name(name).ok()?);
    let user = user.ok_or_else(|| io::Error::other("there is no user `postgres`; add one"))?;
    Ok((user.uid.as_raw(), user.gid.as_raw()))
}

/// Restored data may be another user's. A folder comes after its entries, so that what is cut
/// off here is taken up at the next start.
fn hand_over(path: &Path, owner @ (user, group): (u32, u32)) -> io::Result<()> {
    let found = path.symlink_metadata()?;
    if found.is_dir() && found.uid() != user {
        fs::read_dir(path)?.try_for_each(|entry| hand_over(&entry?.path(), owner))?;
    }
    lchown(path, Some(user), Some(group))
}
