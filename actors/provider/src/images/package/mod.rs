//! npm and Python packages, installed once onto the `host` image.
//!
//! An install is two containers that share one new folder. The first *fetches*: it has the user's
//! registry settings and, if those hold a credential, can start none of the package's code. The
//! second *builds*: the package's scripts run there, with no credential. The folder then enters the
//! store under the digest of its [`Record`], and the package's name is pinned to that digest.

mod error;
mod installer;
mod settings;
mod toolchain;
mod user;

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use purser_wire::Client;
use purser_wire::payload::image::{Image, Resolving, Versions};
use purser_wire::payload::package::{self, Ecosystem, Package};
use purser_wire::payload::sandbox::{Volume, VolumeSource};
use purser_wire::payload::{Failure, json};
use serde::{Deserialize, Serialize};
use tempfile::TempDir;
use tokio::sync::OnceCell;
use tokio::task::spawn_blocking;
use uuid::Uuid;

use self::error::PackageError;
use self::installer::{Installer, Report};
use self::settings::Settings;
use self::toolchain::Toolchain;
use self::user::User;
use super::ImageError;
use super::digest::Digest;
use super::job::WeakMap;
use super::sources::{NO_STAMP, Tag};
use super::store::{Store, remove_tree};
use crate::runtime::{Additions, ImageProcess, Root};

/// A provider's packages, and the interpreters that they and the `host` image run on.
pub(crate) struct Packages {
    store: Arc<Store>,
    /// The root of each install that is under way, by the digest that its containers name.
    unfinished: WeakMap<OnceLock<Root>>,
    at_home: OnceCell<Vec<Toolchain>>,
}

#[derive(Serialize, Deserialize)]
struct Record {
    /// Two installs of one version can differ in their dependencies.
    id: String,
    package: Package,
    toolchain: Toolchain,
    #[serde(flatten)]
    report: Report,
}

impl Packages {
    pub(super) fn new(store: Arc<Store>) -> Self {
        Self { store, unfinished: WeakMap::default(), at_home: OnceCell::new() }
    }

    /// The image that `package` is pinned to, installed first if there is none. `provider` runs the
    /// containers for that, and `progress` is told of their start and their output.
    pub(crate) async fn resolve(
        &self,
        package: &Package,
        tag: Tag,
        provider: impl FnOnce() -> Client,
        progress: &dyn Fn(Resolving),
    ) -> Result<Image, Failure> {
        let pinned = async || self.pinned(package).await.filter(|_| tag == Tag::AsPinned);
        let usable = |pinned: &Option<(Digest, Record)>| {
            pinned
                .as_ref()
                .filter(|(_, record)| record.toolchain.exists())
                .map(|(it, _)| image(*it))
        };
        if let Some(image) = usable(&pinned().await) {
            return Ok(image);
        }
        progress(Resolving::Installing);
        let _lock = self.store.lock(&package.to_string()).await;
        let pinned = pinned().await;
        if let Some(image) = usable(&pinned) {
            return Ok(image);
        }
        // If the interpreter is gone, the same version is installed again.
        let wanted = pinned.and_then(|(_, record)| package.at(&record.report.version).ok());
        let wanted = wanted.as_ref().unwrap_or(package);
        let installed = self.install(package, wanted, provider(), progress).await;
        installed.map(image).map_err(|error| error.about(package))
    }

    /// Asks the registry for the newest version in the package's range, or for the newest of all if
    /// the package names one version. `None` if it is not installed.
    pub(crate) async fn versions(
        &self,
        package: &Package,
        provider: Client,
    ) -> Result<Option<Versions>, Failure> {
        let Some((_, record)) = self.pinned(package).await else { return Ok(None) };
        let wanted = &if package.is_exact() { package.at_any_version() } else { package.clone() };
        let look_up = async {
            let toolchain = &match record.toolchain.exists() {
                true => record.toolchain.clone(),
                false => Toolchain::for_package(package, &User::current()).await?,
            };
            let Workspace { settings, image, folder: _folder, root: _root, .. } =
                self.workspace(package, toolchain).await?;
            Installer { provider, image, wanted, toolchain, progress: &drop }.newest(settings).await
        };
        let newest = look_up
            .await
            .map_err(|error| Failure::new("image", format!("cannot look up {package}: {error}")))?;
        let installed = record.report.version;
        // A pre-release can be ahead of the registry's newest version.
        let is_ahead = matches!(package.source(), package::Source::Registry(_))
            && release(&installed) > release(&newest);
        Ok(Some(Versions { newest: if is_ahead { installed.clone() } else { newest }, installed }))
    }

    async fn pinned(&self, package: &Package) -> Option<(Digest, Record)> {
        let name = package.to_string();
        let read = move |store: &Store| {
            let digest = store.pinned(&name, NO_STAMP).ok_or(ImageError::NotInStore)?;
            Ok((digest, Record::read(store, digest)?))
        };
        self.on_disk(read).await.ok()
    }

    /// Installs `wanted`, and pins `package` to it. If it requires another version of Python than
    /// the usual one, the machine's other versions are tried.
    async fn install(
        &self,
        package: &Package,
        wanted: &Package,
        provider: Client,
        progress: &dyn Fn(Resolving),
    ) -> Result<Digest, PackageError> {
        let install_on = |it| self.install_on(it, package, wanted, provider.clone(), progress);
        let user = User::current();
        let usual = Toolchain::for_package(package, &user).await?;
        let version = usual.version;
        let error = match install_on(usual).await {
            Err(error) if error.wants_other_python() => error,
            outcome => return outcome,
        };
        for other in Toolchain::other_pythons(package, version, &user).await {
            match install_on(other).await {
                Err(error) if error.wants_other_python() => {}
                outcome => return outcome,
            }
        }
        Err(error)
    }

    async fn install_on(
        &self,
        toolchain: Toolchain,
        package: &Package,
        wanted: &Package,
        provider: Client,
        progress: &dyn Fn(Resolving),
    ) -> Result<Digest, PackageError> {
        let Workspace { settings, id, image, mut folder, root: _root } =
            self.workspace(package, &toolchain).await?;
        let installer = Installer { provider, image, wanted, toolchain: &toolchain, progress };
        let report = installer.run(settings).await?;

        let record = Record { id, package: package.clone(), toolchain, report };
        let whole = folder.0.take().ok_or(ImageError::Cancelled)?;
        Ok(self.on_disk(move |store| record.keep(store, whole)).await?)
    }

    async fn workspace(
        &self,
        package: &Package,
        toolchain: &Toolchain,
    ) -> Result<Workspace, PackageError> {
        let settings = {
            let (package, toolchain) = (package.clone(), toolchain.clone());
            blocking(move || settings::read(&package, &toolchain, &User::current())).await??
        };

        let folder = Unfinished(Some(self.on_disk(Store::new_layer).await?));
        let id = Uuid::new_v4().to_string();
        let mut additions = toolchain.additions();
        additions.volumes.extend(folder.0.as_ref().and_then(|it| package_volume(it.path())));
        let root = self.unfinished.get(&Digest::of(&id).to_string());
        root.get_or_init(|| Root::HostWith(additions));
        Ok(Workspace { settings, image: image(Digest::of(&id)), id, folder, root })
    }

    /// The root and the command of a run that names `image`.
    pub(super) async fn find(&self, image: &Image) -> Result<(Root, ImageProcess), ImageError> {
        if let Some(root) = self.unfinished.get(&image.digest).get() {
            return Ok((root.clone(), ImageProcess::default()));
        }
        let digest = image.digest.parse()?;
        let record = self.on_disk(move |store| Record::read(store, digest)).await?;
        let mut additions = record.toolchain.additions();
        additions.package = Some(self.store.package(digest));
        additions.path.insert(0, record.programs());
        let process = ImageProcess { entrypoint: record.command(), ..ImageProcess::default() };
        Ok((Root::HostWith(additions), process))
    }

    /// The root of `image = "host"`.
    pub(super) async fn host(&self) -> Root {
        let at_home = self.at_home.get_or_init(async || Toolchain::at_home(&User::current()).await);
        let mut all = Additions::default();
        for toolchain in at_home.await.iter().filter(|toolchain| toolchain.exists()) {
            let Additions { volumes, path, .. } = toolchain.additions();
            all.volumes.extend(volumes);
            all.path.extend(path);
        }
        if all.volumes.is_empty() { Root::Host } else { Root::HostWith(all) }
    }

    async fn on_disk<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Store) -> Result<T, ImageError> + Send + 'static,
    ) -> Result<T, ImageError> {
        let store = self.store.clone();
        blocking(move || work(&store)).await?
    }
}

impl Record {
    fn read(store: &Store, digest: Digest) -> Result<Self, ImageError> {
        let text =
            std::fs::read(store.blob(digest)).ok().filter(|_| store.package(digest).is_dir());
        text.and_then(|text| serde_json::from_slice(&text).ok()).ok_or(ImageError::NotInStore)
    }

    /// The pin is written last, so that it never names an unfinished install.
    fn keep(&self, store: &Store, folder: TempDir) -> Result<Digest, ImageError> {
        let digest = store.keep_bytes(&json(self))?;
        store.keep_layer(folder, &store.package(digest))?;
        store.pin(&self.package.to_string(), NO_STAMP, digest)?;
        Ok(digest)
    }

    /// The folder of its executables.
    fn programs(&self) -> PathBuf {
        Path::new(package::FOLDER).join(match self.package.ecosystem() {
            Ecosystem::Npm => "node_modules/.bin",
            Ecosystem::Pypi => "bin",
        })
    }

    /// Its one executable, or the one that has its name. Otherwise a command that prints an error.
    fn command(&self) -> Vec<String> {
        let plain = |name: &str| name.to_lowercase().replace(['_', '.'], "-");
        let name = self.report.name.as_deref().unwrap_or(self.package.name());
        let own_name = plain(name.rsplit('/').next().unwrap_or_default());
        let chosen = match self.report.executables.as_slice() {
            [only] => Some(only),
            several => several.iter().find(|name| plain(name) == own_name),
        };
        if let Some(name) = chosen {
            return vec![format!("{}/{name}", self.programs().display())];
        }
        let advice = format!(
            "the executables of {} are {:?}; say what to run with `command`",
            self.package, self.report.executables
        );
        ["sh", "-c", "echo \"$0\" >&2; exit 127", &advice].map(String::from).into()
    }
}

/// What the containers of an install are given.
struct Workspace {
    settings: Settings,
    id: String,
    /// It names `root` for as long as that is held.
    image: Image,
    root: Arc<OnceLock<Root>>,
    folder: Unfinished,
}

/// The version of the package that has this digest. It blocks.
pub(super) fn version(store: &Store, digest: Digest) -> Option<String> {
    Some(Record::read(store, digest).ok()?.report.version)
}

/// The numbers at the start of a version.
fn release(version: &str) -> Vec<u64> {
    let numbers = version.split(|c: char| !c.is_ascii_digit() && c != '.').next();
    numbers.unwrap_or_default().split('.').map_while(|number| number.parse().ok()).collect()
}

/// The folder of an install, which is removed unless it is taken.
struct Unfinished(Option<TempDir>);

impl Drop for Unfinished {
    fn drop(&mut self) {
        if let Some(folder) = self.0.take().map(TempDir::keep) {
            spawn_blocking(move || remove_tree(&folder));
        }
    }
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, ImageError> {
    spawn_blocking(work).await.map_err(|error| ImageError::Thread(error.into()))
}

fn image(digest: Digest) -> Image {
    Image { digest: digest.to_string(), references: Vec::new() }
}

fn package_volume(folder: &Path) -> Option<Volume> {
    let source = VolumeSource::Host(folder.to_owned());
    Some(Volume { source, path: package::FOLDER.parse().ok()?, read_only: false })
}

/// A volume that mounts the host's `path` at the same path.
fn host_volume(path: &Path) -> Option<Volume> {
    let source = VolumeSource::Host(path.to_owned());
    Some(Volume { source, path: path.to_str()?.parse().ok()?, read_only: true })
}
