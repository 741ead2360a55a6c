//! What the Kubernetes runtime and the proxy agree on. None of it is secret, since it is all in
//! the pod's manifest.

use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::boot::Boot;

/// The volume that the first init container fills.
pub const FOLDER: &str = "/dev/purser";

/// The proxy's binary.
pub const PROXY: &str = "/dev/purser/proxy";

/// The proxy's certificate, as DER.
pub const CERTIFICATE: &str = "/dev/purser/certificate";

/// Its private key, as PKCS #8. The proxy removes it before any program runs.
pub const KEY: &str = "/dev/purser/key";

/// The server name in the certificate.
pub const SERVER_NAME: &str = "proxy";

/// The port that the proxy listens on. It is above the kernel's default range of ephemeral ports.
pub const LINK_PORT: u16 = 61002;

/// How long a proxy waits for its provider before it exits.
pub const REACH_TIME: Duration = Duration::from_secs(30);

/// The subfolder of a volume claim that is mounted in a container. It is created atomically.
pub const CLAIM_CONTENT: &str = "data";

/// The environment variable that holds [`Task`] as JSON.
pub const TASK_VARIABLE: &str = "PURSER_POD_TASK";

/// What the proxy's binary is to do in a container of a pod.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Task {
    /// Copy the image's folders into the volumes, and exit. In this container the volumes are
    /// mounted elsewhere, so they do not hide those folders.
    Seed {
        /// The owner of the copied files, as `USER[:GROUP]`.
        user: String,
        /// The volume claims, which are filled at their first use.
        claims: Vec<Seed>,
        /// The memory-backed folders, which are filled after them.
        memory: Vec<Seed>,
        /// The empty files to create in memory. Each is mounted at the path of a secret's file.
        placeholders: Vec<PathBuf>,
        /// The folders to create in volume claims, because each holds a secret's file. Otherwise
        /// the node would create them, owned by root.
        folders: Vec<PathBuf>,
    },
    /// Run as the proxy.
    Serve {
        /// The user that the program runs as, as `USER[:GROUP]`.
        user: String,
        /// The program's settings. The proxy fills in [`Boot::user`] from `user`.
        boot: Boot,
        /// The paths of the secrets' files. A placeholder must be mounted at each.
        secret_files: Vec<PathBuf>,
        /// The SHA-256 of the token that the provider must present.
        token_hash: [u8; 32],
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Seed {
    /// The image's folder to copy into the volume. It need not exist.
    pub from: Option<PathBuf>,
    /// Where the volume is mounted.
    pub volume: PathBuf,
}
