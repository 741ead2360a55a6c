//! Two network namespaces, joined by a veth pair and connected to nothing else.
//!
//! The test's thread, and all that it starts, is the host at 11.0.0.1. At the other end,
//! `tests/programs/internet.py` has the public 11.0.0.2 and 2003::2, and the private 10.0.0.2.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use rustix::mount::{UnmountFlags, mount_bind, unmount};
use rustix::thread::{UnshareFlags, unshare_unsafe};

use super::{Running, cluster, wait_until};

const SERVERS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs/internet.py");

const SET_UP: &str = r#"
    mount --make-rprivate /
    cover() { file=$(mktemp); cat >"$file"; chmod 644 "$file"; mount --bind "$file" "$1"; rm "$file"; }
    echo 'nameserver 11.0.0.2' | cover /etc/resolv.conf
    echo '127.0.0.1 localhost
        11.0.0.1 own.test
        11.0.0.2 public.test www.listed.test
        2003::2 six.test
        10.0.0.2 private.test db.listed.test' | cover /etc/hosts
    ip link add cable type veth peer name cable netns "$0"
    plug() {
        echo "link set lo up
            link set cable up
            address add 11.0.0.$1/24 dev cable
            address add 10.0.0.$1/24 dev cable
            address add 2003::$1/64 dev cable nodad"
    }
    plug 1 | ip -batch -
    plug 2 | nsenter --net --target "$0" ip -batch -"#;

pub(crate) struct Internet(Running);

impl Internet {
    #[expect(unsafe_code)]
    pub(crate) fn enter() -> Self {
        // SAFETY: only unsharing the table of descriptors is unsound, and this does not.
        unsafe { unshare_unsafe(UnshareFlags::NEWNET | UnshareFlags::NEWNS) }
            .expect("this test needs root, to make namespaces");
        let mut servers = Command::new("unshare");
        servers.args(["--net", "/usr/bin/python3", "-S", SERVERS]);
        let servers = Running::spawn(servers);
        wait_until("the servers to listen", || servers.stdout().contains("ready"));
        let mut set_up = Command::new("sh");
        set_up.args(["-ec", SET_UP, &servers.id().to_string()]);
        Running::spawn(set_up).ok();
        cluster::plug_in(rustix::thread::gettid().as_raw_pid().cast_unsigned());
        Self(servers)
    }

    /// A command that runs at the far end.
    pub(crate) fn command(&self, words: &[&str]) -> Command {
        let mut command = Command::new("nsenter");
        command.args(["--net", "--target", &self.0.id().to_string()]).args(words);
        command
    }

    /// Shows a file with this text at `path`, to this test alone.
    pub(crate) fn cover(&self, path: &str, text: &str) {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, text).unwrap();
        fs::set_permissions(&file, Permissions::from_mode(0o644)).unwrap();
        // Nothing can be mounted on an earlier cover, whose file is gone.
        unmount(path, UnmountFlags::DETACH).ok();
        mount_bind(file.path(), path).unwrap();
    }

    /// The DNS queries that the name server has received.
    pub(crate) fn questions(&self) -> String {
        self.0.stdout()
    }
}
