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

/// The name that the certificate bears.
pub const SERVER_NAME: &str = "proxy";

/// Where the proxy listens. It lies above the ports that the kernel hands out.
pub const LINK_PORT: u16 = 61002;

/// How long a proxy waits for its provider before it exits.
pub const REACH_TIME: Duration = Duration::from_secs(30);

/// The folder of a claim that a container gets. It appears whole or not at all.
pub const CLAIM_CONTENT: &str = "data";

/// The environment variable that holds [`Task`] as JSON.
pub const TASK_VARIABLE: &str = "PURSER_POD_TASK";

/// What the proxy's binary is to do in a container of a pod.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Task {
    /// Fill the volumes from the image, whose folders they do not cover here, and exit.
    Seed {
        /// Who gets the files, as `USER[:GROUP]`.
        user: String,
        /// The claims, which are filled at their first use.
        claims: Vec<Seed>,
        /// The memory-backed folders, which are filled after them.
        memory: Vec<Seed>,
        /// The empty files to create in memory. Each is mounted at the path of a secret's file.
        placeholders: Vec<PathBuf>,
        /// The folders of claims that hold such a file. The node would make them as root's.
        folders: Vec<PathBuf>,
    },
    /// Be the proxy.
    Serve {
        /// Whom the program runs as, as `USER[:GROUP]`.
        user: String,
        /// All of its boot but that user.
        boot: Boot,
        /// The paths of the secrets' files. A placeholder must be mounted at each.
        secret_files: Vec<PathBuf>,
        /// The SHA-256 of the token that admits the provider.
        token_hash: [u8; 32],
    },
}

/// One volume to fill.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Seed {
    /// The folder that it starts as a copy of. It need not exist.
    pub from: Option<PathBuf>,
    /// Where the volume is mounted.
    pub volume: PathBuf,
}
