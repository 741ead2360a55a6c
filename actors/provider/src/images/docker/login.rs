//! The login that `docker login` or `podman login` stored for a registry.

use std::io;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use secrecy::SecretString;
use serde::Deserialize;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::Command;

use super::{DockerError, Settings, podman_files};

/// Docker Hub's logins are kept under this name.
const HUB: &str = "https://index.docker.io/v1/";
/// The user name with which a credential program marks an identity token.
const TOKEN_USER: &str = "<token>";
/// What a credential program prints when it has no entry for a registry.
const NO_ENTRY: &str = "credentials not found";

/// A credential program may have to ask the user to unlock a key ring.
const PROGRAM_TIME: Duration = Duration::from_secs(60);
const MAX_ANSWER: u64 = 64 << 10;

pub(in crate::images) enum Login {
    Password {
        user: String,
        password: SecretString,
    },
    /// An OAuth refresh token.
    Identity(SecretString),
}

/// An entry of `auths`. It is empty if a credential program has the login.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Stored {
    auth: String,
    username: String,
    password: String,
    identitytoken: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Answer {
    username: String,
    secret: String,
}

impl Login {
    /// `registry` is a host, with its port if it has one. A broken file is an error only if no other
    /// file has a login.
    pub(in crate::images) async fn of_user(
        registry: &str,
        repository: &str,
    ) -> Result<Option<Self>, DockerError> {
        let podman = podman_files().into_iter().map(|file| {
            Settings::in_file(&file).map(|settings| settings.narrowed_to(registry, repository))
        });
        let mut outcome = Ok(None);
        for settings in [Settings::of_user()].into_iter().chain(podman) {
            match async { settings?.login(registry).await }.await {
                Ok(Some(login)) => return Ok(Some(login)),
                lack => outcome = outcome.and(lack),
            }
        }
        outcome
    }

    fn new(user: &str, secret: &str) -> Option<Self> {
        (!secret.is_empty()).then(|| match user {
            TOKEN_USER => Self::Identity(secret.into()),
            _ => Self::Password { user: user.to_owned(), password: secret.into() },
        })
    }
}

impl Settings {
    async fn login(&self, registry: &str) -> Result<Option<Login>, DockerError> {
        let asked = match self.helper(registry) {
            Some(helper) => ask(helper, registry).await?,
            None => None,
        };
        asked.map_or_else(|| self.stored(registry), |login| Ok(Some(login)))
    }

    /// Podman's keys may name a part of a registry, as `quay.io/acme` does. Keeps only the longest
    /// that covers the repository.
    fn narrowed_to(mut self, registry: &str, repository: &str) -> Self {
        let covers = |(key, _): &(String, Stored)| {
            let part = key.split_once('/').filter(|_| !key.contains("://")).map(|(_, part)| part);
            host(key) == host(registry) && Path::new(repository).starts_with(part.unwrap_or(""))
        };
        let covering = self.auths.take().into_iter().flatten().filter(covers);
        let longest = covering.max_by_key(|(key, _)| (!key.contains("://"), key.len()));
        Self { auths: Some(longest.into_iter().collect()), ..self }
    }

    fn helper(&self, registry: &str) -> Option<&str> {
        let own = self.cred_helpers.iter().flatten().find(|(key, _)| host(key) == host(registry));
        let helper = own.map(|(_, helper)| helper).or(self.creds_store.as_ref());
        helper.map(String::as_str).filter(|helper| !helper.is_empty())
    }

    fn stored(&self, registry: &str) -> Result<Option<Login>, DockerError> {
        let entries = self.auths.iter().flatten().filter(|(key, _)| host(key) == host(registry));
        entries.filter_map(|(key, stored)| stored.login(key).transpose()).next().transpose()
    }
}

impl Stored {
    fn login(&self, key: &str) -> Result<Option<Login>, DockerError> {
        if !self.identitytoken.is_empty() {
            return Ok(Login::new(TOKEN_USER, &self.identitytoken));
        }
        if self.auth.is_empty() {
            return Ok(Login::new(&self.username, &self.password));
        }
        let pair = BASE64_STANDARD.decode(self.auth.trim()).ok();
        let pair = pair.and_then(|pair| String::from_utf8(pair).ok()).unwrap_or_default();
        let (user, password) = pair.split_once(':').ok_or_else(|| DockerError::Auth(key.into()))?;
        Ok(Login::new(user, password))
    }
}

/// A key of Docker's config is a host or a URL, and Docker Hub has several names.
fn host(key: &str) -> &str {
    let rest = key.split_once("://").map_or(key, |(_, rest)| rest);
    match rest.split_once('/').map_or(rest, |(host, _)| host) {
        "docker.io" | "index.docker.io" | "registry-1.docker.io" => HUB,
        host => host,
    }
}

pub(super) fn program(helper: &str) -> String {
    format!("docker-credential-{helper}")
}

async fn ask(helper: &str, registry: &str) -> Result<Option<Login>, DockerError> {
    let program = program(helper);
    let failed = |why: String| DockerError::Program(program.clone(), why);
    let run = async {
        let mut child = Command::new(&program)
            .arg("get")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .kill_on_drop(true)
            .spawn()?;
        let mut answer = Vec::new();
        if let Some((mut input, output)) = child.stdin.take().zip(child.stdout.take()) {
            // Ignore a failed write. If the program has exited without reading, its status says
            // more than the broken pipe.
            input.write_all(host(registry).as_bytes()).await.ok();
            drop(input);
            output.take(MAX_ANSWER).read_to_end(&mut answer).await?;
        }
        io::Result::Ok((child.wait().await?, answer))
    };
    let (status, answer) = tokio::time::timeout(PROGRAM_TIME, run)
        .await
        .map_err(|_| failed(format!("did not answer within {} s", PROGRAM_TIME.as_secs())))?
        .map_err(|error| failed(format!("cannot be run from Purser's PATH: {error}")))?;
    match serde_json::from_slice(&answer) {
        Ok(Answer { username, secret }) if status.success() => Ok(Login::new(&username, &secret)),
        _ if String::from_utf8_lossy(&answer).contains(NO_ENTRY) => Ok(None),
        _ => Err(failed(format!("gave no login ({status})"))),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn user(settings: &Settings, registry: &str) -> Option<String> {
        settings.stored(registry).unwrap().map(|login| match login {
            Login::Password { user, .. } => user,
            Login::Identity(_) => TOKEN_USER.to_owned(),
        })
    }

    #[test]
    fn a_login_is_for_exactly_its_host_and_port_however_the_key_is_spelt() {
        let settings = json!({ "auths": {
            HUB: { "auth": BASE64_STANDARD.encode("hub:pw") },
            "https://ghcr.io/v2/": { "username": "url", "password": "pw" },
            "r.example:5000": { "auth": BASE64_STANDARD.encode("00:"), "identitytoken": "t" },
            "quay.io": {},
        }});
        let settings: Settings = serde_json::from_value(settings).unwrap();
        let users = ["docker.io", "ghcr.io", "r.example:5000"].map(|it| user(&settings, it));
        assert_eq!(users.map(Option::unwrap), ["hub", "url", TOKEN_USER]);
        for other in ["quay.io", "r.example", "ghcr.io.example", "ghcr.io:8443"] {
            assert_eq!(user(&settings, other), None, "{other}");
        }
    }

    #[test]
    fn podmans_login_for_a_part_of_a_registry_is_used_only_there() {
        let login = |user| json!({ "username": user, "password": "pw" });
        let auths = json!({ "q.io": login("all"), "q.io/a": login("a"), "q.io/a/b": login("b") });
        let users = ["a/b", "a/c", "ab/c"].map(|repository| {
            let settings: Settings = serde_json::from_value(json!({ "auths": auths })).unwrap();
            user(&settings.narrowed_to("q.io", repository), "q.io").unwrap()
        });
        assert_eq!(users, ["b", "a", "all"]);
    }

    #[test]
    fn a_registrys_own_credential_program_replaces_the_store_even_if_it_is_empty() {
        let settings = json!({ "credsStore": "all", "credHelpers": { "a.io": "own", "b.io": "" } });
        let settings: Settings = serde_json::from_value(settings).unwrap();
        let helpers = ["a.io", "b.io", "c.io"].map(|registry| settings.helper(registry));
        assert_eq!(helpers, [Some("own"), None, Some("all")]);
    }
}
