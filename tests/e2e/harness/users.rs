//! Runs a test's commands with other mounts, or as another user, than the test itself.

use std::fs;
use std::os::unix::fs::lchown;
use std::path::Path;

use super::{BINARY, Purser};

const USER: u32 = 4242;

impl Purser {
    /// Each later command has mounts of its own, in which `script` has run in the test's folder.
    /// It replaces an earlier script, and takes root.
    pub(crate) fn after_mounting(mut self, script: &str) -> Self {
        let script = format!("{script}\nexec \"$@\"");
        self.wrapper = ["unshare", "--mount", "sh", "-ec", &script, "sh"].map(String::from).into();
        self
    }

    /// Under root, the folder and each later command become those of an ordinary user who has the
    /// `subordinate` ids, given as `FIRST:COUNT`. An ordinary user stays as they are. A folder
    /// `host/kernel` takes the place of the kernel's settings.
    pub(crate) fn of_ordinary_user(self, subordinate: &str) -> Self {
        self.of_ordinary_user_with(subordinate, "")
    }

    /// The same, with further `options` for `setpriv`.
    pub(crate) fn of_ordinary_user_with(self, subordinate: &str, options: &str) -> Self {
        if !rustix::process::geteuid().is_root() {
            return self;
        }
        let passwd = fs::read_to_string("/etc/passwd").unwrap();
        self.write("host/passwd", &format!("{passwd}tester:x:{USER}:{USER}::/:/bin/sh\n"));
        self.write("host/ids", &format!("tester:{subordinate}\n"));
        self.write("host/purser", "");
        give(&self.path(""));
        // The binary may lie in a folder that only root can enter.
        self.after_mounting(&format!(
            "[ ! -d host/kernel ] || mount --bind host/kernel /proc/sys/kernel
            mount --bind host/passwd /etc/passwd; mount --bind '{BINARY}' host/purser
            mount --bind host/ids /etc/subuid; mount --bind host/ids /etc/subgid
            shift; set -- setpriv --reuid {USER} --regid {USER} --clear-groups {options} \"$PWD/host/purser\" \"$@\""
        ))
    }
}

fn give(path: &Path) {
    lchown(path, Some(USER), Some(USER)).unwrap();
    if path.symlink_metadata().unwrap().is_dir() {
        path.read_dir().unwrap().for_each(|entry| give(&entry.unwrap().path()));
    }
}
