//! A runtime on a temporary folder, and a busybox image for it.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use purser_provider::runtime::embedded::{Embedded, Settings};
use purser_provider::runtime::{ContainerSpec, ImageProcess, Root, Runtime, Started};
use purser_wire::payload::run::Exit;
use purser_wire::payload::sandbox::{Sandbox, Volume, VolumeSource};
use tempfile::TempDir;

/// Runs the script in the volume `/out`, and leaves its output there.
const STAND_IN: &[u8] = b"#!/bin/busybox sh\nexec >/out/log 2>&1\n. /out/script\n";

/// Ignores every request to stop, in two processes.
pub(crate) const STUBBORN: &str = "trap '' TERM HUP INT; sleep 600 & echo ready; sleep 600";

pub(crate) const MIB: u64 = 1 << 20;

pub(crate) struct Rig {
    pub(crate) runtime: Embedded,
    folder: PathBuf,
    _owned: Option<TempDir>,
}

impl Rig {
    pub(crate) fn new() -> Self {
        Self::with(|_, _| {})
    }

    /// `project/` holds the config and the state folder, as it does for most users.
    pub(crate) fn with(adjust: impl FnOnce(&Path, &mut Settings)) -> Self {
        // This name is too long for a socket address, and has characters that break mount options.
        let name = format!("odd, name: {}", "long ".repeat(20));
        let owned = tempfile::Builder::new().prefix(&name).tempdir().unwrap();
        let folder = owned.path().canonicalize().unwrap();
        write(&folder.join("project/purser.toml"), "config");
        write(&folder.join("image/etc/passwd"), "app:x:1000:100::/home/app:/bin/sh\n");
        fs::create_dir(folder.join("image/bin")).unwrap();
        fs::copy("/bin/busybox", folder.join("image/bin/busybox")).expect("install busybox-static");
        Self { _owned: Some(owned), ..Self::on(&folder, adjust) }
    }

    /// Another daemon, for a folder that exists.
    pub(crate) fn on(folder: &Path, adjust: impl FnOnce(&Path, &mut Settings)) -> Self {
        let mut settings = Settings {
            state_dir: folder.join("project/.purser"),
            proxy: STAND_IN,
            hidden: vec![folder.join("project/.purser/vault.key")],
            read_only: vec![folder.join("project/purser.toml")],
        };
        adjust(folder, &mut settings);
        Self { runtime: Embedded::new(settings).unwrap(), folder: folder.into(), _owned: None }
    }

    pub(crate) fn path(&self, relative: &str) -> PathBuf {
        self.folder.join(relative)
    }

    pub(crate) fn write(&self, relative: &str, text: &str) {
        write(&self.path(relative), text);
    }

    pub(crate) fn read(&self, relative: &str) -> String {
        fs::read_to_string(self.path(relative)).unwrap()
    }

    pub(crate) fn link(&self, relative: &str, target: impl AsRef<Path>) {
        fs::create_dir_all(self.path(relative).parent().unwrap()).unwrap();
        symlink(target, self.path(relative)).unwrap();
    }

    /// A container that will run `script`.
    pub(crate) fn job(&self, script: &str) -> Job<'_> {
        let run = uuid::Uuid::new_v4().simple().to_string();
        self.write(&format!("{run}/script"), script);
        let spec = ContainerSpec {
            run: run.clone(),
            identity: "local".into(),
            root: Root::Layers(vec![self.path("image")]),
            process: ImageProcess::default(),
            memory: 256 * MIB,
            disk: 64 * MIB,
            sandbox: Sandbox::default(),
            fuse_mounts: Vec::new(),
        };
        Job { rig: self, spec }.volume(&run, "/out")
    }
}

pub(crate) struct Job<'a> {
    rig: &'a Rig,
    pub(crate) spec: ContainerSpec,
}

impl Job<'_> {
    pub(crate) fn with(mut self, adjust: impl FnOnce(&mut ContainerSpec)) -> Self {
        adjust(&mut self.spec);
        self
    }

    /// `inside` may end in `:ro`.
    pub(crate) fn volume(self, host: &str, inside: &str) -> Self {
        let source = VolumeSource::Host(self.rig.path(host));
        self.mount(source, inside)
    }

    pub(crate) fn named(self, name: &str, inside: &str) -> Self {
        self.mount(VolumeSource::Named(name.into()), inside)
    }

    fn mount(self, source: VolumeSource, inside: &str) -> Self {
        let path = inside.trim_end_matches(":ro").parse().unwrap();
        let volume = Volume { source, path, read_only: inside.ends_with(":ro") };
        self.with(|spec| spec.sandbox.volumes.push(volume))
    }

    pub(crate) fn in_memory(self, folder: &str) -> Self {
        self.with(|spec| spec.sandbox.memory_folders.push(folder.parse().unwrap()))
    }

    pub(crate) fn user(self, user: &str) -> Self {
        self.with(|spec| spec.sandbox.user = Some(user.into()))
    }

    pub(crate) fn log(&self) -> String {
        fs::read_to_string(self.rig.path(&self.spec.run).join("log")).unwrap_or_default()
    }

    pub(crate) async fn start(&self) -> Started {
        self.rig.runtime.start(self.spec.clone()).await.unwrap()
    }

    /// Starts it, and waits until it has printed `ready`.
    pub(crate) async fn ready(&self) -> Started {
        let started = self.start().await;
        until(|| self.log().contains("ready")).await;
        started
    }

    pub(crate) async fn exit(&self) -> Exit {
        let mut started = self.start().await;
        started.handle.ended().await
    }

    /// Runs it, checks that it exits with 0, and returns the lines that it printed.
    pub(crate) async fn lines(&self) -> Vec<String> {
        assert_eq!(self.exit().await, Exit::Status(0), "{}", self.log());
        self.log().lines().map(str::to_owned).collect()
    }

    pub(crate) async fn is_refused(&self, words: &str) {
        let failure = self.rig.runtime.start(self.spec.clone()).await.err().expect("it started");
        assert!(failure.to_string().contains(words), "{failure}");
        assert_eq!(cgroups_of(&self.spec.run), [] as [PathBuf; 0]);
    }
}

fn write(path: &Path, text: &str) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, text).unwrap();
}

pub(crate) fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// A script that prints each of `commands` that succeeds.
pub(crate) fn attempts(commands: &[&str]) -> String {
    let attempt = |command| format!("({command}) >/dev/null 2>&1 && echo '{command}'\n");
    commands.iter().map(attempt).collect::<String>() + "true"
}

pub(crate) async fn until(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < Duration::from_secs(60), "it never happened");
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}

pub(crate) fn cgroups_of(run: &str) -> Vec<PathBuf> {
    let (mut found, mut ahead) = (Vec::new(), vec![PathBuf::from("/sys/fs/cgroup")]);
    while let Some(folder) = ahead.pop() {
        let entries = folder.read_dir().into_iter().flatten().flatten();
        ahead.extend(entries.filter(|e| e.file_type().unwrap().is_dir()).map(|e| e.path()));
        found.extend(folder.to_string_lossy().ends_with(run).then_some(folder));
    }
    found
}
