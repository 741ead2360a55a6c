//! The proxy's start-up in a Kubernetes pod.
//!
//! With the embedded runtime, a launcher looks up the image's user, fills the volumes and passes
//! the proxy its link. A pod has no launcher, so the proxy does these things itself.

mod listener;
mod seed;

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use purser_wire::Server;
use purser_wire::payload::account::Account;
use purser_wire::payload::pod::{TASK_VARIABLE, Task};
use rustix::fs::{CWD, OFlags};

use crate::connection;
use crate::file::{ReadError, is_mounted, read_text};
use crate::process::Init;

/// Runs the [`Task`] that `task` holds as JSON, and returns the status to exit with.
pub(crate) async fn run(task: &str) -> Result<u8> {
    let init = Init::claim()?;
    match serde_json::from_str(task).context(TASK_VARIABLE)? {
        Task::Seed { user, claims, memory, placeholders, folders } => {
            let owner = account(&user)?.user;
            seed::fill(&claims, &memory, &owner)?;
            seed::make_placeholders(&placeholders, &folders, &owner)
                .context("cannot make a secret's file")?;
            Ok(0)
        }
        Task::Serve { user, boot, secret_files, token_hash } => {
            secret_files.iter().try_for_each(|file| check_placeholder(file))?;
            let boot = boot.run_as(account(&user)?);
            if let Some(home) = boot.variable("HOME") {
                seed::make_folder(home.as_ref(), &boot.user).context("cannot make the home")?;
            }
            if fs::create_dir("/tmp").is_ok() {
                fs::set_permissions("/tmp", Permissions::from_mode(0o1777))?;
            }
            let link = listener::await_provider(token_hash).await?;
            Ok(connection::serve(Server::start(link), init, boot).await)
        }
    }
}

/// Checks that the in-memory file is mounted at `file` itself. If `file` is a symbolic link, the node
/// mounts it at the link's target instead, and the secret would be written to disk beside the link.
fn check_placeholder(file: &Path) -> Result<()> {
    ensure!(
        is_mounted(CWD, file),
        "the secret's file {} is a symbolic link, so it cannot be kept in memory; name another `file`",
        file.display()
    );
    Ok(())
}

fn account(wanted: &str) -> Result<Account> {
    let table = |path| match read_text(CWD, path, OFlags::empty()) {
        Err(ReadError::Missing | ReadError::Irregular) => Ok(String::new()),
        text => text.with_context(|| format!("the image's {path}")),
    };
    Ok(Account::resolve(wanted, &table("/etc/passwd")?, &table("/etc/group")?)?)
}
