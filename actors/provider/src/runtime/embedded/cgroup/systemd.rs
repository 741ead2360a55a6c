//! Asks systemd for a cgroup, through the tools that come with it.

use std::path::Path;
use std::process::{self, Command, Stdio};
use std::time::Duration;

use rustix::process::geteuid;
use tracing::debug;

use super::probe::Unified;
use super::within;

/// As long as `busctl` waits for an answer. On a busy host systemd takes many seconds, and after a
/// timeout containers run with no ceilings.
const MOVE_TIME: Duration = Duration::from_secs(25);

/// Moves this process into a systemd scope with a delegated cgroup, unless it has such a cgroup or
/// there is no systemd to ask. It blocks; call it before
/// [`Embedded::new`](super::super::Embedded::new).
pub fn ensure_delegated_cgroup() {
    let Some(current) = Unified::current().filter(|_| is_running()) else { return };
    // A service's own process stays in its unit, where the operator's limits and `systemctl` apply.
    let is_service = current.path.extension().is_some_and(|kind| kind == "service");
    if current.is_ours() || (is_service && current.holds_only_us()) {
        return;
    }

    let pid = process::id().to_string();
    let scope = format!("purser-{pid}.scope");
    let asked = answer(
        Command::new("busctl")
            .args([manager(!geteuid().is_root()), "call"])
            .args(["org.freedesktop.systemd1", "/org/freedesktop/systemd1"])
            .args(["org.freedesktop.systemd1.Manager", "StartTransientUnit", "ssa(sv)a(sa(sv))"])
            .args([&scope, "fail", "3"])
            .args(["PIDs", "au", "1", &pid])
            .args(["Delegate", "b", "true"])
            .args(["CollectMode", "s", "inactive-or-failed"])
            .arg("0"),
    );
    // The call only queues the move.
    let moved = asked.is_some()
        && within(MOVE_TIME, || Unified::current().is_some_and(|now| now.path.ends_with(&scope)));
    debug!(actor = "container", scope, moved, "asked systemd for a cgroup");
}

pub(super) fn is_running() -> bool {
    Path::new("/run/systemd/system").is_dir()
}

/// Whether the innermost unit on the way to `cgroup` has `Delegate=yes`.
pub(super) fn has_delegated(cgroup: &Path) -> bool {
    let names = cgroup.iter().filter_map(|name| name.to_str());
    let mut units = names.filter(|name| name.ends_with(".service") || name.ends_with(".scope"));
    let Some(unit) = units.next_back() else { return false };
    let of_user = units.any(|outer| outer.starts_with("user@"));
    let mut show = Command::new("systemctl");
    show.args([manager(of_user), "show", "--property=Delegate", "--value", "--", unit]);
    answer(&mut show).is_some_and(|value| value.trim_ascii() == b"yes")
}

fn manager(of_user: bool) -> &'static str {
    if of_user { "--user" } else { "--system" }
}

fn answer(command: &mut Command) -> Option<Vec<u8>> {
    let output = command.stdin(Stdio::null()).output().ok()?;
    output.status.success().then_some(output.stdout)
}
