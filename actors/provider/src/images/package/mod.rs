//! npm and Python packages, installed once onto the `host` image.
//!
//! An install is two containers that share one new folder. The first *fetches*: it has the user's
//! registry settings and, if those hold a credential, can start none of the package's code. The
//! second *builds*: the package's scripts run there, with no credential. The folder then enters the
//! store under the digest of its [`Record`], its tree enters the [`LockFile`], and the package's name
//! is pinned to that digest.

mod error;
mod installer;
mod lock;
mod reach;
mod record;
mod settings;
mod toolchain;
mod tree;
mod user;

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use purser_wire::Client;
use purser_wire::payload::image::{Image, Resolving, Versions};
use purser_wire::payload::package::{self, Package};
use purser_wire::payload::sandbox::{Network, Volume, VolumeSource};
use purser_wire::payload::{Failure, json};
use tempfile::TempDir;
use tokio::sync::{Mutex, OnceCell, Semaphore};
use tokio::task::spawn_blocking;
use uuid::Uuid;

use self::error::PackageError;
use self::installer::Installer;
pub use self::lock::LockFile;
use self::lock::Locked;
use self::reach::Reach;
pub(super) use self::record::source_of;
use self::record::{Install, Record, further_pin};
use self::settings::Settings;
use self::toolchain::Toolchain;
use self::user::User;
use super::ImageError;
use super::digest::Digest;
use super::job::{WeakMap, blocking};
use super::sources::Tag;
use super::store::{Store, remove_tree};
use crate::runtime::{Additions, ImageProcess, Root};

/// Each look-up runs on a thread, and the C library keeps that thread's memory afterwards.
const LOOK_UPS_AT_ONCE: usize = 2;

/// A provider's packages, and the interpreters that they and the `host` image run on.
pub(crate) struct Packages {
    store: Arc<Store>,
    pub(crate) lock: OnceLock<Arc<LockFile>>,
    /// The lock's entry when a pull began, by the digest that the package had then. A revert names
    /// that digest, so it gets the right entry even if another pull has run since.
    replaced: Mutex<HashMap<Digest, Option<Locked>>>,
    /// The root of each install that is under way, by the digest that its containers name.
    unfinished: WeakMap<OnceLock<Root>>,
    at_home: OnceCell<Vec<Toolchain>>,
    look_ups: Semaphore,
}

/// One entry's request for its package.
pub(crate) struct Request<'a> {
    pub(crate) package: &'a Package,
    pub(crate) network: &'a Network,
    pub(crate) tag: Tag,
    pub(crate) is_upgrade: bool,
    /// Opens a link to the provider that runs an install's containers.
    pub(crate) provider: &'a dyn Fn() -> Client,
    /// Called when an install starts, and with each line of its output.
    pub(crate) progress: &'a dyn Fn(Resolving),
}

/// What the lock and the store have for a request.
struct Found {
    locked: Option<Locked>,
    /// Why the lock cannot be read.
    unreadable: Option<PackageError>,
    installs: Vec<Install>,
}

impl Found {
    fn current(&self) -> impl Iterator<Item = &Install> {
        self.installs.iter().filter(|it| it.is_current(self.locked.as_ref()))
    }

    fn usable(&self, network: &Network) -> Option<&Install> {
        self.current().find(|it| it.record.reach.suits(network))
    }

    /// The usable install, or else the one that the package's name is pinned to.
    fn latest(&self, network: &Network) -> Option<&Install> {
        self.usable(network).or(self.installs.first())
    }
}

impl Request<'_> {
    fn answer(&self, digest: Digest, record: &Record) -> Image {
        record.reach.used.iter().for_each(|host| (self.progress)(Resolving::Used(host.clone())));
        image(digest)
    }

    fn installer<'a>(
        &'a self,
        image: Image,
        wanted: &'a Package,
        toolchain: &'a Toolchain,
    ) -> Installer<'a> {
        let (provider, reach) = ((self.provider)(), Reach::new(self.network).into());
        Installer {
            provider,
            image,
            wanted,
            toolchain,
            locked: None,
            reach,
            progress: self.progress,
        }
    }
}

impl Packages {
    pub(super) fn new(store: Arc<Store>) -> Self {
        let (lock, replaced, unfinished, at_home) = Default::default();
        Self {
            store,
            lock,
            replaced,
            unfinished,
            at_home,
            look_ups: Semaphore::new(LOOK_UPS_AT_ONCE),
        }
    }

    /// Returns the locked version of the package, and installs it first if need be. An upgrade, or a
    /// pull of a package that is installed already, installs and locks the newest versions.
    pub(crate) async fn resolve(&self, request: Request<'_>) -> Result<Image, Failure> {
        self.get(&request).await.map_err(|error| error.about(request.package))
    }

    async fn get(&self, request: &Request<'_>) -> Result<Image, PackageError> {
        let &Request { package, network, tag, progress, .. } = request;
        let is_start = tag == Tag::AsPinned;
        let found = self.look_for(request).await?;
        match found.usable(network).filter(|_| is_start) {
            Some(it) if found.locked.is_some() => return Ok(request.answer(it.digest, &it.record)),
            Some(_) => {}
            None => progress(Resolving::Installing),
        }
        let _alone = self.store.lock(&package.to_string()).await;
        let mut found = self.look_for(request).await?;
        if is_start && found.locked.is_none() && !found.installs.is_empty() {
            match self.adopt(request, &found.installs[0]).await {
                Ok(()) => found = self.look_for(request).await?,
                Err(why) => progress(Resolving::Output(format!("{package} is not locked: {why}"))),
            }
        }
        match found.usable(network) {
            Some(it) if is_start => return Ok(request.answer(it.digest, &it.record)),
            Some(it) => progress(Resolving::Earlier(it.digest.to_string())),
            None => {}
        }
        if let Some(error) = found.unreadable {
            return Err(error);
        }
        if !is_start && let Some(earlier) = found.latest(network) {
            self.replaced.lock().await.insert(earlier.digest, found.locked.clone());
        }
        self.install(request, &found).await
    }

    async fn look_for(&self, request: &Request<'_>) -> Result<Found, ImageError> {
        let (package, network) = (request.package.clone(), request.network.clone());
        let (lock, _turn) = (self.lock.get().cloned(), self.look_ups.acquire().await);
        self.on_disk(move |store| {
            let (locked, unreadable) = match lock.map_or(Ok(None), |lock| lock.get(&package)) {
                Ok(locked) => (locked, None),
                Err(error) => (None, Some(error)),
            };
            Ok(Found { locked, unreadable, installs: Install::all(store, &package, &network) })
        })
        .await
    }

    /// Adds an existing install to the lock file. It uses no network.
    async fn adopt(&self, request: &Request<'_>, install: &Install) -> Result<(), PackageError> {
        let Install { pin, digest, record, .. } = install;
        let tree = match &record.tree {
            Some(tree) => tree.clone(),
            None => {
                let offline = Request { network: &Network::None, progress: &drop, ..*request };
                offline
                    .installer(image(*digest), request.package, &record.toolchain)
                    .survey()
                    .await?
            }
        };
        let locked = Locked::after(None, true, &record.report.version, record.platform(), tree);
        self.commit(pin.clone(), *digest, Some(locked)).await
    }

    /// Writes the lock file and then the pin. After a crash between the two, the next start installs
    /// what the lock file says.
    async fn commit(
        &self,
        pin: String,
        digest: Digest,
        locked: Option<Locked>,
    ) -> Result<(), PackageError> {
        let (store, lock) = (self.store.clone(), self.lock.get().cloned());
        blocking(move || {
            let record = Record::read(&store, digest)?;
            lock.map_or(Ok(()), |lock| lock.set(&record.package, locked.as_ref()))?;
            Ok(record.pin(&store, &pin, digest, locked.as_ref())?)
        })
        .await
    }

    /// Undoes a pull. `digest` is the one that the package had before it.
    pub(super) async fn revert(&self, package: &Package, digest: &str) -> Result<(), Failure> {
        let _alone = self.store.lock(&package.to_string()).await;
        let revert = async {
            let digest = digest.parse()?;
            let locked = self.replaced.lock().await.get(&digest).cloned().flatten();
            self.commit(package.to_string(), digest, locked).await
        };
        revert.await.map_err(|error| error.about(package))
    }

    /// Removes every other package from the lock.
    pub(crate) async fn unlock_all_but(&self, names: Vec<String>) -> Result<(), Failure> {
        let Some(lock) = self.lock.get().cloned() else { return Ok(()) };
        let unlock = blocking(move || lock.retain(|name| names.contains(name)));
        unlock.await.map_err(|error| Failure::new("image", error))
    }

    /// Asks the registry for the newest version in the package's range, or for the newest of all if
    /// the package names one version. `None` for a range that is neither locked nor installed.
    pub(crate) async fn versions(&self, request: Request<'_>) -> Result<Option<Versions>, Failure> {
        let package = request.package;
        let wanted = &if package.is_exact() { package.at_any_version() } else { package.clone() };
        let look_up = async {
            let found = self.look_for(&request).await?;
            let installed = found.latest(request.network).map(|it| &it.record.report.version);
            let locked = found.locked.as_ref().map(|it| &it.version);
            if installed.or(locked).is_none() && !package.is_exact() {
                return Ok(None);
            }
            let toolchain = &match found.current().next() {
                Some(install) => install.record.toolchain.clone(),
                None => Toolchain::for_package(package, &User::current()).await?,
            };
            let Workspace { settings, image, folder: _folder, root: _root, .. } =
                self.workspace(&request, toolchain).await?;
            let newest = request.installer(image, wanted, toolchain).newest(settings).await?;
            // The two differ after the lock file has changed. Show one that is not the newest.
            let installed = installed.filter(|it| **it != newest).or(locked).or(installed).cloned();
            // A pre-release can be ahead of the registry's newest version.
            let ahead = installed.clone().filter(|it| {
                matches!(package.source(), package::Source::Registry(_))
                    && release(it) > release(&newest)
            });
            Ok(Some(Versions { newest: ahead.unwrap_or(newest), installed }))
        };
        let failed =
            |it: PackageError| Failure::new("image", format!("cannot look up {package}: {it}"));
        look_up.await.map_err(failed)
    }

    /// Tries first a Python version that the package was locked with. If the package requires a
    /// different version, the machine's other versions are tried.
    async fn install(&self, request: &Request<'_>, found: &Found) -> Result<Image, PackageError> {
        let (package, user) = (request.package, User::current());
        let is_anew =
            request.tag == Tag::Latest && (request.is_upgrade || !found.installs.is_empty());
        let mut first = Toolchain::for_package(package, &user).await?;
        if let Some(Locked { trees, .. }) = found.locked.as_ref().filter(|_| !is_anew) {
            let is_locked = |it: &Toolchain| trees.contains_key(&it.platform(package.ecosystem()));
            if !is_locked(&first) && package.ecosystem() == package::Ecosystem::Pypi {
                let others = Toolchain::other_pythons(package, first.version, &user).await;
                first = others.into_iter().find(is_locked).unwrap_or(first);
            }
        }
        let install_on = |toolchain| self.install_on(toolchain, request, found, is_anew);
        let version = first.version;
        let error = match install_on(first).await {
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

    /// With `is_anew`, the newest versions are installed, not the locked ones.
    async fn install_on(
        &self,
        toolchain: Toolchain,
        request: &Request<'_>,
        found: &Found,
        is_anew: bool,
    ) -> Result<Image, PackageError> {
        let &Request { package, network, .. } = request;
        let locked = found.locked.as_ref().filter(|_| !is_anew);
        // An install whose interpreter is gone may have no entry in the lock.
        let unlocked = found.installs.first().filter(|_| !is_anew);
        let version = locked.map(|it| &it.version).or(unlocked.map(|it| &it.record.report.version));
        let wanted = version.and_then(|it| package.at(it).ok()).unwrap_or_else(|| package.clone());

        let Workspace { settings, id, image, mut folder, root: _root } =
            self.workspace(request, &toolchain).await?;
        let installer = Installer { locked, ..request.installer(image, &wanted, &toolchain) };
        let kept = found.usable(network).filter(|_| request.is_upgrade);
        let is_installed = |tree: &_, commit: &str| {
            kept.is_some_and(|Install { record, .. }| {
                record.tree.as_ref() == Some(tree) && ["", &record.report.version].contains(&commit)
            })
        };
        let Some((report, tree)) = installer.run(settings, is_installed).await? else {
            let kept = kept.ok_or(ImageError::NotInStore)?;
            return Ok(request.answer(kept.digest, &kept.record));
        };

        let (reach, platform) = (installer.reach.take(), toolchain.platform(package.ecosystem()));
        let locked =
            Locked::after(found.locked.as_ref(), is_anew, &report.version, platform, tree.clone());
        let first = package.to_string();
        let keeps_first = !is_anew
            && found.installs.iter().any(|it| it.pin == first && it.is_current(Some(&locked)));
        let pin = if keeps_first { further_pin(package, network) } else { first };
        let (package, toolchain, tree) = (package.clone(), toolchain.clone(), Some(tree));
        let record = Record { id, package, toolchain, tree, reach, report };
        let (text, whole) = (json(&record), folder.0.take().ok_or(ImageError::Cancelled)?);
        let keep = move |store: &Store| {
            let digest = store.keep_bytes(&text)?;
            store.keep_layer(whole, &store.package(digest)).map(|()| digest)
        };
        let digest = self.on_disk(keep).await?;
        self.commit(pin, digest, Some(locked)).await?;
        Ok(request.answer(digest, &record))
    }

    async fn workspace(
        &self,
        request: &Request<'_>,
        toolchain: &Toolchain,
    ) -> Result<Workspace, PackageError> {
        let settings = {
            let (package, network) = (request.package.clone(), request.network.clone());
            let toolchain = toolchain.clone();
            blocking(move || settings::read(&package, &toolchain, &network, &User::current()))
                .await?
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
        blocking(move || work(&store)).await
    }
}

/// What the containers of an install are given.
struct Workspace {
    settings: Settings,
    id: String,
    /// A run that names this image gets `root`, until the workspace is dropped.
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
