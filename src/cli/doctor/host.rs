//! Checks this machine: disk space, containers, limits and registry logins.

use std::env;
use std::path::Path;

use bytesize::ByteSize;
use purser_daemon::config::{Config, ContainerConfig, Placement};
use purser_provider::images::credential_programs;
use purser_wire::payload::sandbox::Ceiling;
use rustix::fs::{Access, access, statvfs};

use super::{Report, Verdict, apparmor};
use crate::config::{Loaded, RuntimeConfig};
use crate::orchestrator::try_container;

/// With less free space than this, the check gives a warning.
const LITTLE_SPACE: u64 = 1 << 30;

pub(super) async fn check(report: &mut Report, loaded: Option<&Loaded>) {
    let config = loaded.map(|loaded| &loaded.daemon);
    // Put the test container's files on the same disk as the state folder.
    let state_dir = config.map_or_else(env::temp_dir, |config| config.state_dir.clone());
    let nearest = state_dir.ancestors().find(|folder| folder.exists()).unwrap_or(&state_dir);
    match tempfile::Builder::new().prefix(".purser-doctor-").tempdir_in(nearest) {
        Ok(folder) => {
            if config.is_some() {
                space(report, &state_dir, folder.path());
            }
            if loaded.is_none_or(|loaded| loaded.runtime == RuntimeConfig::Embedded) {
                containers(report, folder.path(), config).await;
            }
        }
        Err(error) => {
            let (folder, why) = (nearest.display(), error.kind());
            let remedy = "set `state_dir` to a folder that you can write";
            report.add(
                "state",
                Verdict::Fail,
                format_args!("cannot write in {folder}: {why}; {remedy}"),
            );
        }
    }
    logins(report);
}

fn space(report: &mut Report, state_dir: &Path, same_disk: &Path) {
    let free = statvfs(same_disk).map_or(0, |disk| disk.f_bavail.saturating_mul(disk.f_frsize));
    let detail = format!("{}, with {} free", state_dir.display(), ByteSize(free));
    match free < LITTLE_SPACE {
        true => report.add("state", Verdict::Warn, detail + "; `purser image prune` may free some"),
        false => report.add("state", Verdict::Ok, detail),
    }
}

async fn containers(report: &mut Report, folder: &Path, config: Option<&Config>) {
    let (unenforced, lack_of_ids) = match try_container(folder).await {
        Ok(lacks) => lacks,
        Err(error) => {
            report.add("containers", Verdict::Fail, error);
            return apparmor::check(report, false);
        }
    };
    let user = if rustix::process::geteuid().is_root() { "root" } else { "an ordinary user" };
    let kernel = rustix::system::uname().release().to_string_lossy().into_owned();
    report.add(
        "containers",
        Verdict::Ok,
        format_args!("a tool ran in one, as {user} on Linux {kernel}"),
    );
    apparmor::check(report, true);
    match lack_of_ids {
        Some(why) => report.add("users", Verdict::Warn, why),
        None => report.add("users", Verdict::Ok, "a container has a full range of ids"),
    }
    if unenforced.is_empty() {
        return report.add("ceilings", Verdict::Ok, "memory, cpus, pids and disk are enforced");
    }

    let entries = config.into_iter().flat_map(Config::containers).map(|(_, entry)| entry);
    let refused = entries.filter(|entry| unenforced.iter().any(|ceiling| needs(entry, *ceiling)));
    let refused: Vec<_> = refused.map(|entry| entry.entry.name.as_str()).collect();
    let ceilings: Vec<_> = unenforced.iter().map(Ceiling::to_string).collect();
    let (verdict, effect) = match refused.is_empty() {
        true => (Verdict::Warn, String::new()),
        false => (Verdict::Fail, format!(", so {} will not start", refused.join(", "))),
    };
    let remedy = "run Purser in a systemd unit with `Delegate=yes`, on cgroup v2";
    let detail = format!("{} cannot be enforced{effect}; {remedy}", ceilings.join(", "));
    report.add("ceilings", verdict, detail);
}

fn needs(entry: &ContainerConfig, ceiling: Ceiling) -> bool {
    entry.placement == Placement::Embedded && entry.ceilings.required().contains(&ceiling)
}

fn logins(report: &mut Report) {
    let effect = "so private images cannot be pulled";
    match credential_programs() {
        Err(error) => report.add("logins", Verdict::Warn, format_args!("{error}, {effect}")),
        Ok(programs) => {
            for program in programs {
                if is_on_path(&program) {
                    report.add("logins", Verdict::Ok, format_args!("{program} is on the PATH"));
                } else {
                    let cause =
                        format!("Docker's config names {program}, which is not on the PATH");
                    report.add(
                        "logins",
                        Verdict::Warn,
                        format_args!("{cause}, {effect}; install it"),
                    );
                }
            }
        }
    }
}

fn is_on_path(program: &str) -> bool {
    let path = env::var_os("PATH").unwrap_or_default();
    env::split_paths(&path).any(|folder| access(folder.join(program), Access::EXEC_OK).is_ok())
}
