//! The two containers of an install. Each is a run of a stock agent whose program is a shell and
//! whose one message is the script. That keeps the settings out of command lines and off the disk.

use std::pin::pin;
use std::time::Duration;

use futures_util::future::Fuse;
use futures_util::{FutureExt, StreamExt};
use purser_wire::Client;
use purser_wire::payload::adapter::RESERVED_MEMBER;
use purser_wire::payload::agent::{Chunk, Message};
use purser_wire::payload::image::{Image, ImageSource, Resolving};
use purser_wire::payload::package::{self, Ecosystem, Package, Source};
use purser_wire::payload::run::RunResponse;
use purser_wire::payload::sandbox::{Network, Sandbox};
use purser_wire::payload::{Failure, Kind, json, tagged_json};
use purser_wire::tags::provider::AGENTS_RUN;
use purser_wire::tags::{Channel, Tags};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::error::PackageError;
use super::host_volume;
use super::settings::Settings;
use super::toolchain::Toolchain;

const TIME: Duration = Duration::from_secs(20 * 60);
const LOOK_UP_TIME: Duration = Duration::from_secs(2 * 60);
const MEMORY: u64 = 4 << 30;
const DISK: u64 = 4 << 30;
const PIDS: u64 = 2048;
const LONGEST_REPORT: usize = 64 << 10;

/// What the build prints. The package could have forged it, so it affects only that package.
#[derive(Serialize, Deserialize)]
pub(super) struct Report {
    /// Absent from the records of Purser 0.1.0.
    pub(super) name: Option<String>,
    /// For a repository, the commit.
    pub(super) version: String,
    pub(super) executables: Vec<String>,
}

pub(super) struct Installer<'a> {
    pub(super) provider: Client,
    /// The `host` image, with the toolchain and the new folder.
    pub(super) image: Image,
    pub(super) wanted: &'a Package,
    pub(super) toolchain: &'a Toolchain,
    pub(super) progress: &'a dyn Fn(Resolving),
}

impl Installer<'_> {
    pub(super) async fn run(&self, settings: Settings) -> Result<Report, PackageError> {
        let steps = async {
            self.step("fetch", &settings).await.map_err(|failure| {
                if settings.has_credentials() {
                    PackageError::GuardedFetch(settings.scrub(&failure))
                } else {
                    PackageError::Fetch(failure)
                }
            })?;
            let report = self.step("build", &settings.without_credentials()).await;
            serde_json::from_str(&report.map_err(PackageError::Build)?)
                .map_err(|_| PackageError::Build(failure("it left no readable package")))
        };
        tokio::time::timeout(TIME, steps).await.map_err(|_| PackageError::TimedOut(TIME))?
    }

    /// The version or commit that an install would get now. Nothing is installed.
    pub(super) async fn newest(&self, settings: Settings) -> Result<String, PackageError> {
        let printed = tokio::time::timeout(LOOK_UP_TIME, self.step("newest", &settings)).await;
        let printed = printed.unwrap_or_else(|_| Err(failure("it did not answer in time")));
        let printed = printed.map_err(|failure| PackageError::Fetch(settings.scrub(&failure)))?;
        let version = printed.trim();
        let is_version = self.wanted.at(version).is_ok_and(|it| it.version() == Some(version));
        let unknown = || PackageError::Fetch(failure("no version of it was found"));
        is_version.then(|| version.to_owned()).ok_or_else(unknown)
    }

    /// Runs one function of the script, and returns what it printed once its container is gone.
    async fn step(&self, function: &str, settings: &Settings) -> Result<String, Failure> {
        let message = Message::text(function.to_owned(), &self.script(function, settings));
        let (run, mut events) = self.provider.open(self.request(settings));
        let tags = Tags::run_client(Kind::Agent);
        let (mut printed, mut outcome) = (String::new(), None);
        let mut output = run.open(tags.request(Channel::Output, &[])).fuse();
        let mut checkpoint = pin!(Fuse::terminated());
        loop {
            let response = tokio::select! {
                biased;
                Some(line) = output.next() => {
                    let line = String::from_utf8_lossy(line.get(1..).unwrap_or_default());
                    (self.progress)(Resolving::Output(settings.mask(&line)));
                    continue;
                }
                _ = &mut checkpoint => {
                    run.open_in_order(tags.request(Channel::Stop, &[]));
                    continue;
                }
                response = events.next_response() => response,
            };
            let Some(response) = response else { break };
            match RunResponse::decode(Kind::Agent, &response) {
                Some(RunResponse::Running(_)) => {
                    run.open_in_order(tags.request(Channel::Enqueue, &json(&message)));
                }
                Some(RunResponse::Chunk(chunk)) => match serde_json::from_slice(&chunk) {
                    Ok(Chunk::AssistantTextContent { text }) if printed.len() < LONGEST_REPORT => {
                        printed += &text;
                    }
                    Ok(Chunk::Notification { is_fatal: true, message }) => {
                        outcome = Some(Err(message));
                    }
                    _ => {}
                },
                Some(RunResponse::Inactive(_)) => {
                    outcome.get_or_insert(Ok(()));
                    // The proxy sends the last lines of output before it answers this.
                    checkpoint.set(run.open(tags.request(Channel::Checkpoint, &[])).one().fuse());
                }
                Some(RunResponse::Error(error)) => outcome = Some(Err(Failure::decode(&error))),
                Some(RunResponse::Active) | None => {}
            }
        }
        outcome.unwrap_or_else(|| Err(failure("its container ended early"))).map(|()| printed)
    }

    fn request(&self, settings: &Settings) -> bytes::Bytes {
        let sandbox = Sandbox {
            name: Some("install".to_owned()),
            pids: Some(PIDS),
            network: Network::PublicAnd(settings.hosts.iter().cloned().collect()),
            authorities: settings.authorities.iter().cloned().collect(),
            image: Some(ImageSource::Package(self.wanted.clone())),
            volumes: settings.paths().filter_map(|path| host_volume(path)).collect(),
            ..Sandbox::default()
        };
        let shell = ["sh", "-euc", r#"eval "$(cat)""#];
        let entry = json!({ "name": "install", "program": "command", "command": shell });
        let request = json!({
            "image": self.image, "template": "install", "memory": MEMORY, "disk": DISK,
            "arguments": { RESERVED_MEMBER: entry }, "sandbox": sandbox,
        });
        tagged_json(AGENTS_RUN, &request)
    }

    fn script(&self, function: &str, settings: &Settings) -> String {
        let functions = match self.wanted.ecosystem() {
            Ecosystem::Npm => include_str!("npm.sh"),
            Ecosystem::Pypi => include_str!("pypi.sh"),
        };
        let (repository, folder) = match self.wanted.source() {
            Source::Git { url, folder } => (url.as_str(), folder.as_deref().unwrap_or(".")),
            Source::Registry(_) => ("", ""),
        };
        let inputs = [
            ("repository", repository),
            ("folder", folder),
            ("reference", self.wanted.version().unwrap_or("HEAD")),
            ("name", self.wanted.name()),
            ("requirement", &self.wanted.requirement()),
            ("interpreter", &self.toolchain.executable.to_string_lossy()),
            ("guarded", if settings.has_credentials() { "yes" } else { "" }),
        ]
        .map(|(name, value)| format!("{name}={}\n", quoted(value)));
        let variables =
            settings.variables.iter().map(|(name, it)| format!("export {name}={}\n", quoted(it)));
        let files = settings.files.iter().map(|(path, text)| {
            format!("mkdir -p \"$(dirname {path})\"\nprintf %s {} >{path}\n", quoted(text))
        });
        let prelude: String = inputs.into_iter().chain(variables).chain(files).collect();
        let others: Vec<_> = self.wanted.others().iter().map(|it| quoted(it)).collect();
        let (git, others) = (include_str!("git.sh"), others.join(" "));
        format!("{prelude}{git}{functions}\ncd {}\n{function} {others}\n", package::FOLDER)
    }
}

fn failure(text: &str) -> Failure {
    Failure::new("image", text)
}

fn quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}
