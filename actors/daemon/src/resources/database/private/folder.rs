//! The private server's folder, and the user that it runs as.
//!
//! If the daemon is root, that user cannot enter the state folder. So the server inherits a
//! descriptor of its own folder, and uses that descriptor's path in `/proc`. The descriptor also
//! holds a lock, which is released only when every process of the server has exited.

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

/// How long to wait for the previous server's remaining processes to die.
const KILL_TIMEOUT: Duration = Duration::from_secs(10);
const KILL_POLL: Duration = Duration::from_millis(20);

/// A lock on the private server's data. No server can start until it is dropped.
pub struct PrivateData(#[expect(dead_code, reason = "released by its drop")] File);

impl PrivateData {
    pub const FOLDER: &str = "postgres";
    /// The data folder, which is the only part that cannot be recreated.
    pub const PATH: &str = "postgres/data";

    /// Kills any remaining server processes and takes the lock. It blocks, and must not be called
    /// while a daemon is running.
    pub fn hold(state_dir: &Path) -> io::Result<Self> {
        let folder = File::open(state_dir.join(Self::FOLDER))?;
        lock(&folder, &state_dir.join(Self::PATH))?;
        Ok(Self(folder))
    }
}

pub(super) struct Folder {
    pub(super) path: PathBuf,
    /// The major version of the PostgreSQL that created the data. `None` if there is no data yet.
    pub(super) version: Option<u32>,
    locked: File,
    /// The user and group that the server runs as, if the daemon is root.
    owner: Option<(u32, u32)>,
}

impl Folder {
    /// Prepares the folder for a start, even if the last server crashed. It blocks.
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
            owner.map_or(Ok(()), |owner| chown_all(&data, owner))?;
            // Remove stale lock files. After a reboot their pid may belong to another process, and
            // PostgreSQL would then refuse to start.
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

    /// Renames the folder that `initdb` has filled to [`DATA`]. It blocks.
    pub(super) fn adopt_new_data(&self) -> io::Result<()> {
        fs::rename(self.path.join(NEW_DATA), self.path.join(DATA))?;
        self.locked.sync_all()
    }

    /// The path by which a program started with [`Self::command`] reaches `name` in this folder.
    pub(super) fn inside(&self, name: &str) -> String {
        format!("/proc/self/fd/{}/{name}", self.locked.as_raw_fd())
    }

    /// A command that runs `program` unprivileged, and that ends with the thread that spawns it. It
    /// must be spawned before `self` is dropped.
    #[expect(unsafe_code)]
    pub(super) fn command(&self, program: &Path) -> Command {
        let mut command = Command::new(program);
        // Its own process group keeps Ctrl-C from ending the server while containers finish their
        // work.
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
        // SAFETY: the closure only makes system calls, which is sound between fork and exec.
        unsafe { command.pre_exec(before_exec) };
        command
    }
}

fn make_folder(path: &Path, mode: u32, owner: Option<(u32, u32)>) -> io::Result<()> {
    fs::create_dir_all(path)?;
    fs::set_permissions(path, Permissions::from_mode(mode))?;
    owner.map_or(Ok(()), |(user, group)| chown(path, Some(user), Some(group)))
}

/// Locks the folder, and kills leftover server processes that hold the lock. A busy backend does
/// not notice that its server was killed, and would keep the next one from starting.
fn lock(folder: &File, data: &Path) -> io::Result<()> {
    let deadline = Instant::now() + KILL_TIMEOUT;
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
        std::thread::sleep(KILL_POLL);
    }
}

/// Finds the server's processes by their working folder, which is the data folder.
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

/// The user to run the server as. It must exist in the user database, because `initdb` needs its
/// name.
fn unprivileged() -> io::Result<(u32, u32)> {
    let user = ["postgres", "nobody"].into_iter().find_map(|name| User::from_name(name).ok()?);
    let user = user.ok_or_else(|| io::Error::other("there is no user `postgres`; add one"))?;
    Ok((user.uid.as_raw(), user.gid.as_raw()))
}

/// Changes the owner recursively, because restored data may belong to another user. A folder is
/// changed after its entries, so the next start completes an interrupted run.
fn chown_all(path: &Path, owner @ (user, group): (u32, u32)) -> io::Result<()> {
    let found = path.symlink_metadata()?;
    if found.is_dir() && found.uid() != user {
        fs::read_dir(path)?.try_for_each(|entry| chown_all(&entry?.path(), owner))?;
    }
    lchown(path, Some(user), Some(group))
}
