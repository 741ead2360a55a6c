//! A `purser provider`, and a network of the test's own to put it on.

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::path::Path;
use std::process::Command;
use std::thread;

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use super::{Purser, Running, cluster, fixture, wait_for, wait_until};

/// The token of an identity of [`Purser::provider`].
pub(crate) fn token(identity: &str) -> String {
    format!("the-token-of-{identity}-is-long-enough")
}

/// The daemon holds this image, except on a cluster, where it must be in a registry.
pub(crate) fn portable_image() -> String {
    match cluster::is_in_use() {
        true => format!("{}/box", cluster::registry()),
        false => format!("oci:{}", fixture("images").join("toolbox").display()),
    }
}

/// The keys of a toolbox that can run on a remote provider, and so has no host volume.
pub(crate) fn portable_tool() -> String {
    let image = portable_image();
    format!(
        "image = '{image}'\ncommand = ['python3', '-S', '/programs/stdio_server.py']\nstart_timeout = '2m'"
    )
}

impl Purser {
    /// A provider for the identities `one` and `two`, which is not up yet.
    pub(crate) fn provider(keys: &str) -> Self {
        let provider = Self::new(&format!(
            "[provider]\ntokens = {{ one = 'one.token', two = 'two.token' }}\n{keys}"
        ));
        provider.write("one.token", &format!("{}\n", token("one")));
        provider.write("two.token", &format!("\u{feff}{}\r\n", token("two")));
        provider
    }

    /// Starts `purser provider` as this folder's daemon. Returns its URL.
    #[track_caller]
    pub(crate) fn provide(&mut self) -> String {
        let mut provider = self.run(&["provider"]);
        let url = wait_for("the provider to listen", || {
            assert!(provider.is_running(), "the provider ended:\n{}", provider.stderr());
            let log = provider.stderr();
            Some(log.split_once("listening on ")?.1.split_once(char::is_whitespace)?.0.to_owned())
        });
        self.daemon = Some(provider);
        url
    }

    /// The table with which a daemon reaches this provider as `far`, with the vault key `far`.
    pub(crate) fn table(&self, url: &str) -> String {
        let certificate = self.path(".purser/provider.crt");
        let trust = format!("ca_file = '{}'", certificate.display());
        let trust = if url.starts_with("wss") { &trust } else { "" };
        format!("[providers.far]\nurl = '{url}'\ntoken_key = 'far'\n{trust}\n")
    }
}

/// A network namespace, which lasts as long as a process is in it.
pub(crate) struct Machine {
    holder: Running,
}

impl Machine {
    /// Two namespaces at 192.0.2.1 and 192.0.2.2, joined by a veth pair and connected to nothing
    /// else.
    pub(crate) fn pair() -> (Self, Self) {
        let (near, far) = (Self::new(), Self::new());
        near.ip(&format!("link add cable type veth peer name cable netns {}", far.holder.id()));
        for (machine, host) in [(&near, 1), (&far, 2)] {
            machine.ip("link set lo up");
            machine.ip(&format!("address add 192.0.2.{host}/24 dev cable"));
            machine.ip("link set cable up");
        }
        (near, far)
    }

    fn new() -> Self {
        let mut command = Command::new("unshare");
        command.args(["--net", "sh", "-c", "echo in; exec cat"]);
        let mut holder = Running::spawn(command);
        wait_until("a network namespace", || {
            assert!(holder.is_running(), "this test needs root: {}", holder.stderr());
            !holder.stdout().is_empty()
        });
        cluster::plug_in(holder.id());
        Self { holder }
    }

    /// Runs `work` on a new thread in this namespace. Processes that it starts inherit the
    /// namespace.
    pub(crate) fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let path = format!("/proc/{}/ns/net", self.holder.id());
        assert_ne!(
            fs::read_link(&path).unwrap(),
            fs::read_link("/proc/thread-self/ns/net").unwrap()
        );
        let namespace = File::open(Path::new(&path)).unwrap();
        let inside = || {
            move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
            work()
        };
        thread::scope(|scope| scope.spawn(inside).join().unwrap())
    }

    pub(crate) fn ip(&self, arguments: &str) {
        let mut command = Command::new("ip");
        command.args(arguments.split(' '));
        self.enter(|| Running::spawn(command).ok());
    }
}
