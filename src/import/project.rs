//! Decides whether a server works on the user's project, and so gets `project`.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use purser_daemon::config::ProjectConfig;

use super::host::{Host, Text};

pub(super) const VARIABLE: &str = ProjectConfig::VARIABLE;

/// The value of `project`. A tool gets the most that any part of its entry needs.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Access {
    Read,
    Write,
}

/// When a known server works on the project.
#[derive(Clone, Copy, PartialEq, Eq)]
enum When {
    Always,
    /// Only if its entry names no folder. Otherwise it works on that folder.
    WithNoFolder,
}

/// Packages and programs that use their roots or their working folder, though no argument says so.
const KNOWN: [(&str, Access, When); 19] = [
    ("@modelcontextprotocol/server-filesystem", Access::Write, When::WithNoFolder),
    ("mcp-server-filesystem", Access::Write, When::WithNoFolder),
    ("mcp-server-git", Access::Write, When::WithNoFolder),
    ("@cyanheads/git-mcp-server", Access::Write, When::WithNoFolder),
    ("serena", Access::Write, When::WithNoFolder),
    ("serena-agent", Access::Write, When::WithNoFolder),
    ("serena-mcp-server", Access::Write, When::WithNoFolder),
    ("@playwright/mcp", Access::Write, When::Always),
    ("playwright-mcp", Access::Write, When::Always),
    ("chrome-devtools-mcp", Access::Write, When::Always),
    ("@wonderwhy-er/desktop-commander", Access::Write, When::Always),
    ("office-word-mcp-server", Access::Write, When::Always),
    ("task-master-ai", Access::Write, When::Always),
    ("@angular/cli", Access::Read, When::Always),
    ("@eslint/mcp", Access::Read, When::Always),
    ("next-devtools-mcp", Access::Read, When::Always),
    ("nx-mcp", Access::Read, When::WithNoFolder),
    ("repomix", Access::Read, When::Always),
    ("shadcn", Access::Read, When::Always),
];

/// What has been found out about one server.
pub(super) struct ProjectUse {
    pub(super) access: Option<Access>,
    /// Where an image has the project, if not at its own path.
    pub(super) path: Option<String>,
    /// Its entry names the project as its working folder.
    pub(super) starts_there: bool,
    /// Its entry names another working folder.
    pub(super) starts_elsewhere: bool,
    /// The first folder that its arguments or variables name by a fixed path.
    pub(super) named_folder: Option<PathBuf>,
    /// The project during the import.
    folder: Option<PathBuf>,
}

impl ProjectUse {
    pub(super) fn new(host: &Host) -> Self {
        Self {
            access: None,
            path: None,
            starts_there: false,
            starts_elsewhere: false,
            named_folder: None,
            folder: host.folder.clone(),
        }
    }

    pub(super) fn need(&mut self, access: Access) {
        self.access = self.access.max(Some(access));
    }

    /// `part`, which is `text` or a part of it, in a form that is right in any project. `None` if it
    /// does not refer to the project.
    pub(super) fn portable(&self, text: &Text, part: &str) -> Option<String> {
        let is_project =
            |it: &&str| *it == VARIABLE || self.folder.as_deref() == Some(Path::new(it));
        match text.project.as_deref().filter(is_project).filter(|folder| part.contains(folder)) {
            Some(folder) => Some(part.replace(folder, VARIABLE)),
            None => {
                (!self.starts_elsewhere && Path::new(part).starts_with(".")).then(|| part.into())
            }
        }
    }

    /// Whether `part` of `text` is the project itself.
    pub(super) fn is_whole(&self, text: &Text, part: &str) -> bool {
        self.portable(text, part)
            .is_some_and(|it| [".", VARIABLE].contains(&it.trim_end_matches('/')))
    }

    /// Looks up the names of a server's package, program and module. If it works on a fixed folder
    /// that another user owns, returns that owner as the value of `user`. Git and the folder's
    /// files need the server to run as the owner.
    pub(super) fn look_up(&mut self, names: &[String]) -> Option<String> {
        let (_, access, when) =
            KNOWN.iter().find(|(known, ..)| names.iter().any(|it| it == known))?;
        if *when == When::Always || self.named_folder.is_none() && !self.starts_elsewhere {
            self.need(*access);
            return None;
        }
        let folder = self.named_folder.as_ref()?.metadata().ok()?;
        let is_anothers = rustix::process::geteuid().is_root() && folder.uid() != 0;
        (is_anothers && self.access.is_none()).then(|| format!("{}:{}", folder.uid(), folder.gid()))
    }
}
