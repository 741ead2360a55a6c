//! What the operator has set up for Docker or Podman: registry logins, and an engine that holds images.

mod engine;
mod login;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use serde::Deserialize;
use serde::de::DeserializeOwned;

pub(super) use self::engine::save;
pub(super) use self::login::Login;

/// Why Docker's settings cannot be used. No message quotes a file or output, which may hold
/// passwords.
#[derive(Debug, thiserror::Error)]
pub enum DockerError {
    #[error("cannot read {0:?}: {1}")]
    Unreadable(PathBuf, io::Error),
    #[error("{0:?} is not as Docker or Podman writes it, at line {1}; correct it")]
    Malformed(PathBuf, usize),
    #[error("the `auth` of {0} in Docker's or Podman's config is not USER:PASSWORD in base64")]
    Auth(String),
    #[error("Docker's or Podman's config names the credential program {0:?}, which {1}")]
    Program(String, String),
    #[error(
        "the Docker engine at {0:?} is not on a Unix socket; use `docker save` and `docker-archive:`"
    )]
    RemoteEngine(String),
    #[error("cannot reach the Docker engine at {0:?}: {1}; start it, or set DOCKER_HOST")]
    Unreachable(PathBuf, String),
    #[error("the Docker engine has no such image; `docker images` lists those that it has")]
    NotFound,
    #[error("the Docker engine answered with an error: {0:?}")]
    Refused(String),
}

/// Docker's `config.json` or Podman's `auth.json`. It is read at each use, so a `docker login` needs no reload.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Settings {
    auths: Option<BTreeMap<String, login::Stored>>,
    creds_store: Option<String>,
    cred_helpers: Option<BTreeMap<String, String>>,
    current_context: Option<String>,
    #[serde(skip)]
    folder: PathBuf,
}

impl Settings {
    fn of_user() -> Result<Self, DockerError> {
        let chosen = variable("DOCKER_CONFIG").map(PathBuf::from);
        let folder = chosen.or_else(|| Some(env::home_dir()?.join(".docker")));
        folder.map_or_else(|| Ok(Self::default()), Self::in_folder)
    }

    fn in_folder(folder: PathBuf) -> Result<Self, DockerError> {
        let settings = Self::in_file(&folder.join("config.json"))?;
        Ok(Self { folder, ..settings })
    }

    fn in_file(path: &Path) -> Result<Self, DockerError> {
        match read(path) {
            Err(DockerError::Unreadable(_, error)) if error.kind() == io::ErrorKind::NotFound => {
                Ok(Self::default())
            }
            settings => settings,
        }
    }
}

/// The files in which Podman, Buildah and Skopeo look for a login, in their order.
fn podman_files() -> Vec<PathBuf> {
    if let Some(file) = variable("REGISTRY_AUTH_FILE") {
        return vec![file.into()];
    }
    let session = variable("XDG_RUNTIME_DIR").map_or_else(
        || format!("/run/containers/{}", rustix::process::getuid().as_raw()),
        |folder| format!("{folder}/containers"),
    );
    let config = variable("XDG_CONFIG_HOME").map(PathBuf::from);
    let lasting = config.or_else(|| Some(env::home_dir()?.join(".config")));
    // Another user's Podman may have made `/run/containers`, and made it unreadable.
    let session = Some(PathBuf::from(session)).filter(|folder| folder.exists());
    let folders = session.into_iter().chain(lasting.map(|it| it.join("containers")));
    folders.map(|folder| folder.join("auth.json")).collect()
}

/// The credential programs that Docker's config names. None of them is run.
pub fn credential_programs() -> Result<Vec<String>, DockerError> {
    let Settings { creds_store, cred_helpers, .. } = Settings::of_user()?;
    let names = creds_store.into_iter().chain(cred_helpers.unwrap_or_default().into_values());
    let mut programs: Vec<_> =
        names.filter(|name| !name.is_empty()).map(|name| login::program(&name)).collect();
    programs.sort();
    programs.dedup();
    Ok(programs)
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// An empty file reads as an empty object, as it does to Docker.
fn read<T: DeserializeOwned>(path: &Path) -> Result<T, DockerError> {
    let text = fs::read_to_string(path).map_err(|it| DockerError::Unreadable(path.into(), it))?;
    let text = text.trim_start_matches('\u{feff}').trim_end();
    serde_json::from_str(if text.is_empty() { "{}" } else { text })
        .map_err(|error| DockerError::Malformed(path.into(), error.line()))
}
