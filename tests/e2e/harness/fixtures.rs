//! What `tests/run` builds, and a registry to serve its images from.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::{Running, wait_for};

#[track_caller]
pub(crate) fn fixture(name: &str) -> PathBuf {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("target/fixtures").join(name);
    assert!(folder.join(".built").exists(), "the fixture {name:?} is missing; run tests/run");
    folder
}

/// A real registry on loopback.
pub(crate) struct Registry {
    pub(crate) address: String,
    _process: Running,
    folder: TempDir,
}

impl Registry {
    /// The login that a [`private`](Self::private) registry takes.
    pub(crate) const LOGIN: &str = "me:s3cr3t:pw";

    pub(crate) fn start() -> Self {
        Self::with_auth(Value::Null)
    }

    pub(crate) fn private() -> Self {
        Self::with_auth(json!({ "htpasswd": { "realm": "test", "path": "htpasswd" } }))
    }

    fn with_auth(auth: Value) -> Self {
        let folder = TempDir::new().unwrap();
        let hashed = "me:$2b$04$abcdefghijklmnopqrstuu3bkkNrlwfBzopIfVg6MogFSo.UxNwE.";
        fs::write(folder.path().join("htpasswd"), hashed).unwrap();
        let config = json!({
            "auth": auth,
            "version": "0.1",
            "http": { "addr": "127.0.0.1:0" },
            "storage": { "filesystem": { "rootdirectory": folder.path() } },
        });
        fs::write(folder.path().join("config.yml"), config.to_string()).unwrap();
        let mut command = Command::new("docker-registry");
        command.args(["serve", "config.yml"]).current_dir(&folder);
        let process = Running::spawn(command);
        let address = wait_for("the registry to listen", || {
            Some(process.stderr().split_once("listening on ")?.1.split_once('"')?.0.to_owned())
        });
        Self { address, _process: process, folder }
    }

    /// Pushes an image of `tests/fixtures/images.py`. Returns it as a template's `image`.
    pub(crate) fn push(&self, name: &str) -> Value {
        self.push_as(name, name)
    }

    pub(crate) fn push_as(&self, image: &str, name: &str) -> Value {
        let mut skopeo = Command::new("skopeo");
        skopeo.args(["copy", "--dest-tls-verify=false", "--digestfile", "digest"]);
        skopeo.args(["--dest-creds", Self::LOGIN]);
        skopeo.arg(format!("oci:{}", fixture("images").join(image).display()));
        skopeo.arg(format!("docker://{}/{name}", self.address)).current_dir(&self.folder);
        Running::spawn(skopeo).ok();
        let digest = fs::read_to_string(self.folder.path().join("digest")).unwrap();
        json!({ "digest": digest, "references": [{ "registry": self.address, "name": name }] })
    }
}
