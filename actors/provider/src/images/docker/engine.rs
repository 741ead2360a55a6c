//! Does what `docker save` does, through the engine's socket.

use std::path::PathBuf;
use std::time::Duration;

use reqwest::{Client, StatusCode};
use serde::Deserialize;

use super::{DockerError, Settings, read, variable};
use crate::cause::innermost;
use crate::images::ImageError;
use crate::images::digest::Digest;
use crate::images::job::Job;
use crate::images::limits::MAX_BYTES;
use crate::images::registry::http_client;
use crate::images::store::Blob;

const DEFAULT_HOST: &str = "unix:///var/run/docker.sock";

/// An engine may copy a whole image before it sends the first byte.
const SAVE_TIMEOUT: Duration = Duration::from_secs(10 * 60);
const MAX_ERROR_TEXT: usize = 300;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Context {
    endpoints: Endpoints,
}

#[derive(Deserialize)]
struct Endpoints {
    docker: Endpoint,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Endpoint {
    host: String,
}

/// The archive of one image.
pub(in crate::images) async fn save(name: &str, job: &Job) -> Result<Blob, ImageError> {
    let socket = socket()?;
    let unreachable =
        |error| DockerError::Unreachable(socket.clone(), innermost(&error).to_string());
    let client = http_client().no_proxy().unix_socket(socket.clone()).tls_certs_only([]);
    let client: Client = client.read_timeout(SAVE_TIMEOUT).build().map_err(unreachable)?;
    let request = client.get("http://docker/images/get").query(&[("names", tagged(name))]);
    let mut response = request.send().await.map_err(unreachable)?;
    match response.status() {
        StatusCode::OK => {}
        StatusCode::NOT_FOUND => return Err(DockerError::NotFound.into()),
        status => {
            let text = response.chunk().await.ok().flatten().unwrap_or_default();
            let text = String::from_utf8_lossy(&text[..text.len().min(MAX_ERROR_TEXT)]);
            return Err(DockerError::Refused(format!("{status} {}", text.trim())).into());
        }
    }
    let mut archive = job.store.new_blob()?;
    while let Some(piece) = response.chunk().await.map_err(unreachable)? {
        if archive.size() + piece.len() as u64 > MAX_BYTES {
            return Err(ImageError::TooLarge(format!("it is over {} GiB", MAX_BYTES >> 30)));
        }
        archive.write(&piece)?;
    }
    Ok(archive.finish())
}

/// Given a bare name, the engine would save every tag of it.
fn tagged(name: &str) -> String {
    let has_tag = name.rsplit('/').next().is_some_and(|last| last.contains(':'));
    if has_tag { name.to_owned() } else { format!("{name}:latest") }
}

/// The socket that the `docker` command would use.
fn socket() -> Result<PathBuf, DockerError> {
    let host = match variable("DOCKER_HOST") {
        Some(host) => host,
        None => Settings::of_user()?.host(variable("DOCKER_CONTEXT"))?,
    };
    host.strip_prefix("unix://").map(PathBuf::from).ok_or(DockerError::RemoteEngine(host.clone()))
}

impl Settings {
    /// Docker Desktop and the rootless engine are found through a context.
    fn host(self, chosen: Option<String>) -> Result<String, DockerError> {
        match chosen.or(self.current_context).as_deref() {
            None | Some("" | "default") => Ok(DEFAULT_HOST.to_owned()),
            Some(name) => {
                let folder = self.folder.join("contexts/meta").join(Digest::of(name).hex());
                read(&folder.join("meta.json")).map(|it: Context| it.endpoints.docker.host)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn the_engine_is_that_of_the_current_context_unless_another_is_chosen() {
        let folder = tempfile::tempdir().unwrap();
        let context = folder.path().join("contexts/meta").join(Digest::of("rootless").hex());
        fs::create_dir_all(&context).unwrap();
        let meta = r#"{"Name":"rootless","Endpoints":{"docker":{"Host":"unix:///my.sock"}}}"#;
        fs::write(context.join("meta.json"), meta).unwrap();
        fs::write(folder.path().join("config.json"), r#"{"currentContext":"rootless"}"#).unwrap();
        let host = |chosen: Option<&str>| {
            Settings::in_folder(folder.path().into()).unwrap().host(chosen.map(String::from))
        };
        assert_eq!(host(None).unwrap(), "unix:///my.sock");
        assert_eq!(host(Some("default")).unwrap(), DEFAULT_HOST);
        assert!(host(Some("gone")).is_err());
    }
}
