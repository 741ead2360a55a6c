//! Projects: the folders that clients work in, and how a tool is given one.

use std::fs::Metadata;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::unistd::User;
use purser_wire::payload::ContainerPath;
use purser_wire::payload::sandbox::{Volume, VolumeSource};
use sha2::{Digest, Sha256};
use url::Url;

use super::ContainerConfig;

/// These hold many programs' files, and are never a project. A folder inside one may be.
const SYSTEM_FOLDERS: [&str; 9] =
    ["/etc", "/home", "/opt", "/root", "/usr", "/usr/bin", "/usr/lib", "/var", "/var/lib"];
/// Nothing inside these is a project, apart from a removable drive.
const KERNEL_FOLDERS: [&str; 4] = ["/dev", "/proc", "/run", "/sys"];
/// The mode of a folder such as `/tmp`: sticky, and writable by all.
const SHARED_MODE: u32 = 0o1002;
const MAX_LINKS: u8 = 16;

/// A tool's `project` and `project_path`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ProjectConfig {
    pub read_only: bool,
    /// Where the container has the folder, if not at the folder's own path.
    pub path: Option<ContainerPath>,
}

/// A folder that may be given to tools.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Project {
    /// Canonical.
    path: PathBuf,
    own_path: ContainerPath,
    /// Its owner, as `UID:GID`.
    user: String,
    /// The device and inode, so that a folder recreated at the same path gets a new container.
    inode: (u64, u64),
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum NotAProject {
    #[error("it cannot be opened: {0}")]
    Unreadable(#[from] io::Error),
    #[error("it is not a folder with an absolute path in UTF-8")]
    NotAFolder,
    #[error("it belongs to the whole system")]
    System,
    #[error("it is or holds a home folder")]
    Home,
    #[error("it holds Purser's config or state, or is part of that state")]
    Purser,
}

impl ProjectConfig {
    /// In a tool's `command`, `args` and `env`, this stands for the project's path.
    pub const VARIABLE: &str = "${project}";

    /// Gives `container` the project. With none, [`Self::VARIABLE`] becomes its working folder.
    pub(crate) fn apply(&self, project: Option<&Project>, container: &mut ContainerConfig) {
        let inside = project.map(|it| self.path.as_ref().unwrap_or(&it.own_path));
        let shown = inside.map_or(".".to_owned(), ToString::to_string);
        let entry = &mut container.entry;
        let words = entry.command.iter_mut().chain(&mut entry.args).flatten();
        for text in words.chain(entry.env.values_mut()) {
            *text = text.replace(Self::VARIABLE, &shown);
        }
        let Some((project, path)) = project.zip(inside.cloned()) else { return };
        entry.root = Url::from_file_path(&shown).ok().map(String::from);
        if self.path.is_none() {
            entry.workdir.get_or_insert_with(|| path.clone());
        }
        container.user.get_or_insert_with(|| project.user.clone());
        let source = VolumeSource::Host(project.path.clone());
        // `volumes` may mount this folder too. The mount is writable if either setting makes it so.
        let is_writable = |it: &Volume| it.path == path && it.source == source && !it.read_only;
        let read_only = self.read_only && !container.volumes.iter().any(is_writable);
        container.volumes.retain(|volume| volume.path != path);
        container.volumes.push(Volume { source, path, read_only });
    }
}

impl Project {
    /// Checks that `folder` may be a project. This call blocks. The home folder of the folder's owner
    /// counts as one of `homes`.
    pub(crate) fn open(
        folder: &Path,
        homes: &[PathBuf],
        state_dir: &Path,
        own_files: &[PathBuf],
    ) -> Result<Self, NotAProject> {
        let path = folder.canonicalize()?;
        let status = path.metadata()?;
        let own_path = path.to_str().and_then(|path| path.parse::<ContainerPath>().ok());
        let own_path = own_path.filter(|_| folder.is_absolute() && status.is_dir());
        let own_path = own_path.ok_or(NotAProject::NotAFolder)?;
        let holds = |other: &Path| is_on_the_way(inode(&status), other, MAX_LINKS);

        let is_kernels = KERNEL_FOLDERS.iter().any(|it| path.starts_with(it));
        if own_path.is_root()
            || is_kernels && !path.starts_with("/run/media")
            || status.mode() & SHARED_MODE == SHARED_MODE
        {
            return Err(NotAProject::System);
        }
        let owners_home = User::from_uid(status.uid().into()).ok().flatten().map(|user| user.dir);
        if homes.iter().chain(&owners_home).any(|home| holds(home)) {
            return Err(NotAProject::Home);
        }
        if SYSTEM_FOLDERS.iter().any(|it| path == Path::new(it)) {
            return Err(NotAProject::System);
        }
        let is_in_state = is_on_the_way(inode(&state_dir.metadata()?), &path, 0);
        if is_in_state || holds(state_dir) || own_files.iter().any(|file| holds(file)) {
            return Err(NotAProject::Purser);
        }
        let user = format!("{}:{}", status.uid(), status.gid());
        Ok(Self { path, own_path, user, inode: inode(&status) })
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// A short name that no other project has, of letters, digits and `-`.
    pub(crate) fn id(&self) -> String {
        let name = self.own_path.split().map_or("", |(_, name)| name);
        let name: String = name.chars().filter(char::is_ascii_alphanumeric).take(16).collect();
        format!("{name}-{}", hex::encode(&Sha256::digest(self.own_path.to_string())[..6]))
    }
}

fn inode(status: &Metadata) -> (u64, u64) {
    (status.dev(), status.ino())
}

/// Whether `folder` is `path`, lies above it, or holds a link that leads there. Inodes are compared,
/// since one folder may be mounted in two places.
fn is_on_the_way(folder: (u64, u64), path: &Path, links: u8) -> bool {
    path.ancestors().any(|step| {
        let target = step.read_link().ok().filter(|_| links > 0);
        step.metadata().is_ok_and(|status| inode(&status) == folder)
            || target.is_some_and(|it| is_on_the_way(folder, &step.with_file_name(it), links - 1))
    })
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn no_folder_on_the_way_to_a_home_the_state_or_the_config_is_a_project() {
        let top = tempfile::tempdir().unwrap();
        let at = |name: &str| top.path().canonicalize().unwrap().join(name);
        for folder in ["users/me/shop", "var/state/volumes", "conf", "hop", "dotfiles"] {
            fs::create_dir_all(at(folder)).unwrap();
        }
        fs::write(at("dotfiles/purser.toml"), "").unwrap();
        for (link, target) in [
            ("conf/purser.toml", "../hop/link"),
            ("hop/link", "../dotfiles/purser.toml"),
            ("users/me/shop/up", ".."),
            ("to-shop", "users/me/shop"),
        ] {
            symlink(target, at(link)).unwrap();
        }
        let open = |name: &str| {
            Project::open(&at(name), &[at("users/me")], &at("var/state"), &[at("conf/purser.toml")])
        };
        for name in ["users/me", "users", "users/me/shop/up"] {
            assert!(matches!(open(name), Err(NotAProject::Home)), "{name}");
        }
        for name in ["var", "var/state/volumes", "conf", "hop", "dotfiles"] {
            assert!(matches!(open(name), Err(NotAProject::Purser)), "{name}");
        }
        for name in ["/", "/tmp", "/etc", "/proc/self"] {
            assert!(matches!(open(name), Err(NotAProject::System | NotAProject::Home)), "{name}");
        }
        assert!(open("dotfiles/purser.toml").is_err() && open("missing").is_err());
        assert_eq!(open("to-shop").unwrap().path(), at("users/me/shop"));
    }
}
