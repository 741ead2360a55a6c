//! A container's root: its layers, a layer of Purser's files (the scaffold) above them, and its
//! disk above that.

use std::ffi::CString;
use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};

use libc::{MOUNT_ATTR_NODEV, MOUNT_ATTR_NOEXEC, MOUNT_ATTR_NOSUID, MOUNT_ATTR_RDONLY};
use purser_wire::payload::ContainerPath;
use purser_wire::payload::boot::Boot;
use purser_wire::payload::egress::RESOLVER;
use rustix::fs::{CWD, FileType, Mode, mknodat};
use rustix::mount::{self, MountFlags};

use super::disk::DISK;
use super::ids::Ids;
use super::source::Source;
use super::subordinate::Ranges;
use super::tree::{self, Owner, Tree};
use super::{owners, sys, user};
use crate::runtime::embedded::error::{Doing, Error};
use crate::runtime::embedded::layout::unless;
use crate::runtime::embedded::message::LaunchRequest;
use crate::runtime::{ContainerSpec, Root};

/// Its path on the stage.
pub(super) const ROOT: &str = "root";

const PACKAGE: &str = "package";
const SCAFFOLD: &str = "scaffold";
const SMALLEST_SHM: u64 = 64 << 20;
const LONGEST_HOSTNAME: usize = 63;

/// The read-only layers of a container's root.
pub(super) enum Lower {
    /// The topmost first.
    Layers(Vec<PathBuf>),
    Folder(Source),
}

impl Lower {
    pub(super) fn of(launch: &LaunchRequest) -> Result<Self, Error> {
        Ok(match &launch.spec.root {
            Root::Host | Root::HostWith(_) => Self::Layers(vec![launch.layout.host_layer()]),
            Root::Registry(image) => return Err(Error::NotPulled(image.clone())),
            Root::Folder(folder) => Self::Folder(Source::open(folder, launch)?),
            Root::Layers(layers) => {
                // overlayfs refuses a layer twice, and the higher copy hides the lower one anyway.
                let is_last_use = |&(at, layer): &(usize, _)| !layers[at + 1..].contains(layer);
                let layers = layers.iter().enumerate().filter(is_last_use).rev();
                let layers = layers.map(|(_, layer)| {
                    layer.canonicalize().doing(format_args!("find the layer {layer:?}"))
                });
                Self::Layers(layers.collect::<Result<_, _>>()?)
            }
        })
    }

    /// Adds the layers of [`owners`], if the container has `ranges` and starts as root.
    pub(super) fn with_owners(
        self,
        spec: &ContainerSpec,
        ranges: Option<Ranges>,
    ) -> io::Result<Self> {
        let is_root = || user::foresee(&self, spec).is_none_or(|it| (it.uid, it.gid) == (0, 0));
        let Some(ranges) = ranges.filter(|_| matches!(spec.root, Root::Layers(_)) && is_root())
        else {
            return Ok(self);
        };
        let mut layers = Vec::new();
        for layer in self.paths() {
            layers.extend(owners::layer_above(&layer, ranges)?);
            layers.push(layer);
        }
        Ok(Self::Layers(layers))
    }

    /// The topmost first.
    pub(super) fn paths(&self) -> Vec<PathBuf> {
        match self {
            Self::Layers(layers) => layers.clone(),
            Self::Folder(folder) => vec![tree::path_of(&folder.file)],
        }
    }
}

pub(super) fn hostname(spec: &ContainerSpec) -> String {
    let name = spec.sandbox.name.as_deref().filter(|name| !name.is_empty()).unwrap_or("purser");
    let plain = |c: char| if c.is_ascii_alphanumeric() { c } else { '-' };
    name.chars().map(plain).take(LONGEST_HOSTNAME).collect()
}

pub(super) fn mount(
    lower: Lower,
    hostname: &str,
    rootless: bool,
    ids: &Ids,
) -> Result<Tree, Error> {
    scaffold(hostname).doing("prepare the container's root")?;
    let named = match &lower {
        Lower::Layers(layers) => layers.first().cloned().unwrap_or_default(),
        Lower::Folder(Source { path, guard, .. }) => {
            for hidden in &guard.hidden {
                white_out(path, hidden, ids).doing(format_args!("hide {hidden:?}"))?;
            }
            path.clone()
        }
    };
    let layers = show_layers(ROOT, &lower.paths(), ids);
    let layers = layers.map_err(|cause| Error::Unmappable { path: named, cause })?;
    overlay(ROOT, &format!("{SCAFFOLD}:{layers}"), rootless)
        .doing("mount the container's root with overlayfs")?;
    Tree::open(ROOT).doing("open the container's root")
}

/// A detached mount of a package's folder. Writes to it go to this container's disk.
pub(super) fn package(folder: &Path, rootless: bool, ids: &Ids) -> io::Result<OwnedFd> {
    overlay(PACKAGE, &show_layers(PACKAGE, &[folder.to_owned()], ids)?, rootless)?;
    fs::set_permissions(PACKAGE, Permissions::from_mode(0o777))?;
    tree::clone_mount(fs::File::open(PACKAGE)?)
}

/// Copies the rules of the program's time zone from the host, if the image lacks them. Without
/// them the program uses UTC.
pub(super) fn add_time_zone(tree: &Tree, boot: &Boot, root: Owner) -> Option<()> {
    let path = format!("/usr/share/zoneinfo/{}", boot.variable("TZ")?);
    let path = path.parse::<ContainerPath>().ok()?.to_path_buf();
    tree.find(&path).err()?;
    let rules = fs::read(&path).ok().filter(|rules| rules.starts_with(b"TZif"))?;
    let file = tree.make(&path, FileType::RegularFile, root).ok()?;
    fs::write(tree::path_of(&file), rules).ok()
}

/// What every container has, whatever its image. As folders of a higher layer, these also cover
/// any link by which an image would redirect them.
fn scaffold(hostname: &str) -> io::Result<()> {
    let scaffold = Path::new(SCAFFOLD);
    for folder in ["dev", "etc", "proc", "sys", "tmp"] {
        fs::create_dir_all(scaffold.join(folder))?;
    }
    fs::set_permissions(scaffold.join("tmp"), Permissions::from_mode(0o1777))?;
    fs::write(scaffold.join("etc/hostname"), format!("{hostname}\n"))?;
    fs::write(scaffold.join("etc/resolv.conf"), format!("nameserver {RESOLVER}\n"))?;
    let hosts = format!("127.0.0.1\tlocalhost\n::1\tlocalhost\n127.0.1.1\t{hostname}\n");
    fs::write(scaffold.join("etc/hosts"), hosts)
}

/// Removes `hidden`, a path relative to the layer `folder`, from the container's view.
fn white_out(folder: &Path, hidden: &Path, ids: &Ids) -> io::Result<()> {
    let parents: Vec<_> = hidden.ancestors().skip(1).collect();
    for parent in parents.into_iter().rev() {
        // The container sees this folder's mode and owner, so they copy the layer's.
        let (ours, theirs) = (Path::new(SCAFFOLD).join(parent), folder.join(parent).metadata()?);
        unless(ErrorKind::AlreadyExists, fs::create_dir(&ours))?;
        fs::set_permissions(&ours, theirs.permissions())?;
        // The container may lack that owner, and under an ordinary user the launcher may too.
        let Owner { uid, gid } = ids.owner(theirs.uid(), theirs.gid()).unwrap_or(ids.root());
        unless(ErrorKind::InvalidInput, chown(&ours, Some(uid.as_raw()), Some(gid.as_raw())))?;
    }
    Ok(mknodat(CWD, Path::new(SCAFFOLD).join(hidden), FileType::CharacterDevice, Mode::empty(), 0)?)
}

/// Lists `layers` for overlayfs. Its options must fit in a page, so each gets a short, numbered path.
fn show_layers(name: &str, layers: &[PathBuf], ids: &Ids) -> io::Result<String> {
    let paths = Vec::from_iter((0..layers.len()).map(|number| format!("{}{number}", &name[..1])));
    layers.iter().zip(&paths).try_for_each(|(layer, path)| ids.show_layer(layer, path))?;
    Ok(paths.join(":"))
}

/// Mounts `layers`, the topmost first, at the stage's new folder `name`.
fn overlay(name: &str, layers: &str, rootless: bool) -> io::Result<()> {
    let [upper, work] = ["upper", "work"].map(|part| format!("{DISK}/{name}-{part}"));
    [&*upper, &*work, name].into_iter().try_for_each(fs::create_dir)?;
    let mut options =
        format!("upperdir={upper},workdir={work},lowerdir={}", layers.trim_end_matches(':'));
    if rootless {
        options += ",userxattr";
    }
    // No cgroup limits devices, so a device node in an image must not open.
    let flags = MountFlags::NODEV | MountFlags::NOSUID;
    Ok(mount::mount("overlay", name, "overlay", flags, &*CString::new(options)?)?)
}

/// Mounts `/dev` and `/sys`. libcontainer adds the devices and `/proc`.
pub(super) fn mount_system(tree: &Tree, launch: &LaunchRequest) -> Result<(), Error> {
    let inert = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    let mount = || -> io::Result<()> {
        let at = |path| Path::new(ROOT).join(path);
        mount::mount("dev", at("dev"), "tmpfs", MountFlags::NOSUID, c"mode=755,size=1m")?;
        fs::create_dir(at("dev/shm"))?;
        // Browsers keep rendered pages in `/dev/shm`, so it must be large.
        let options = format!("mode=1777,size={}", (launch.spec.memory / 2).max(SMALLEST_SHM));
        mount::mount("shm", at("dev/shm"), "tmpfs", inert, &*CString::new(options)?)?;
        mount::mount("sysfs", at("sys"), "sysfs", inert | MountFlags::RDONLY, None)?;

        // Mount the container's cgroup, from which language runtimes size their heaps and thread pools.
        let Some(cgroup) = launch.cgroup.unified() else { return Ok(()) };
        let cgroup = tree::clone_mount(fs::File::open(cgroup)?)?;
        let flags = MOUNT_ATTR_RDONLY | MOUNT_ATTR_NOSUID | MOUNT_ATTR_NODEV | MOUNT_ATTR_NOEXEC;
        sys::restrict_mount(&cgroup, flags, true)?;
        tree::attach(&cgroup, tree.find("sys/fs/cgroup".as_ref())?)
    };
    mount().doing("mount the container's /dev and /sys")
}
