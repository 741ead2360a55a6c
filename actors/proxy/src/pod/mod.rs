//! In a Kubernetes pod no launcher sees the image's files or hands over a link, so the proxy does
//! that work itself.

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

/// Does a [`Task`], and returns the status to exit with.
pub(crate) async fn run(task: &str) -> Result<u8> {
    let init = Init::claim()?;
    match serde_json::from_str(task).context(TASK_VARIABLE)? {
        Task::Seed { user, claims, memory, covers, folders } => {
            let owner = account(&user)?.user;
            seed::fill(&claims, &memory, &owner)?;
            seed::make_covers(&covers, &folders, &owner).context("cannot make a secret's file")?;
            Ok(0)
        }
        Task::Serve { user, boot, covered, token_hash } => {
            covered.iter().try_for_each(|file| check_cover(file))?;
            let boot = boot.run_as(account(&user)?);
            if fs::create_dir("/tmp").is_ok() {
                fs::set_permissions("/tmp", Permissions::from_mode(0o1777))?;
            }
            let link = listener::await_provider(token_hash).await?;
            Ok(connection::serve(Server::start(link), init, boot).await)
        }
    }
}

/// The node mounts a cover wherever a link leads, and the value would go beside the link, to disk.
fn check_cover(file: &Path) -> Result<()> {
    ensure!(
        is_mounted(CWD, file),
        "the secret's file {} is a link, so it cannot be kept in memory; name another `file`",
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
