//! The further ids that `/etc/subuid` and `/etc/subgid` give an ordinary user.
//!
//! The daemon joins a user namespace in which each of these ids, and the user's own, stands for
//! itself. There it has the capabilities to measure, copy and remove whatever they own, and its
//! launchers can hand them to containers without running `newuidmap` at each start.

use std::cmp::Reverse;
use std::os::fd::OwnedFd;
use std::process::{Command, Stdio};
use std::sync::OnceLock;
use std::{fmt, fs, io};

use nix::unistd::User;
use rustix::process::{Pid, getegid, geteuid};
use rustix::thread::{
    CapabilitySet, CapabilitySets, capabilities, clear_ambient_capability_set,
    configure_capability_in_ambient_set, set_capabilities,
};
use serde::{Deserialize, Serialize};

use super::ids::HostIds;
use super::namespace::{self, Extent, Unmapped};
use crate::runtime::embedded::message::LaunchRequest;

/// As many ids as images use. The first range with this many is chosen, even if a later one is larger.
const ENOUGH: u32 = 65_535;

static JOINED: OnceLock<Result<Ranges, String>> = OnceLock::new();

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(in super::super) struct Ranges {
    users: Range,
    groups: Range,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Range {
    own: u32,
    first: u32,
    count: u32,
}

/// Lets this process use an ordinary user's subordinate ids, if there are any. Call it before there
/// is a second thread. Set-user-id programs gain nothing in its children afterwards, and other
/// users' files seem to belong to `nobody`.
pub fn join_subordinate_ids() {
    if !geteuid().is_root() {
        JOINED.get_or_init(join);
    }
}

/// The ranges that this process has joined, or why it has none.
pub(super) fn joined() -> Result<Ranges, String> {
    JOINED.get().cloned().unwrap_or_else(|| Err("this command does not use /etc/subuid".into()))
}

/// The ranges that a container gets.
pub(super) fn of(LaunchRequest { spec, host_ids, .. }: &LaunchRequest) -> Option<Ranges> {
    let HostIds::Subordinate(ranges) = host_ids else { return None };
    // Every later container must be able to read an installed package, whatever ids it has.
    let mut added = spec.root.additions().into_iter().flat_map(|added| &added.volumes);
    let installs = added.any(|volume| !volume.read_only);
    (!installs && !spec.sandbox.shares_host_ids).then_some(*ranges)
}

fn join() -> Result<Ranges, String> {
    if capabilities(None).is_ok_and(|it| it.effective.contains(CapabilitySet::NET_BIND_SERVICE)) {
        return Err("Purser has CAP_NET_BIND_SERVICE, which it would lose by using /etc/subuid; \
                    listen on a port above 1023, and start it without that capability"
            .into());
    }
    let uid = geteuid().as_raw();
    let name = User::from_uid(uid.into()).ok().flatten().map_or(uid.to_string(), |user| user.name);
    let range = |file, own| {
        let text = fs::read_to_string(file).unwrap_or_default();
        Range::find(&text, &[&name, &uid.to_string()], own).ok_or_else(|| {
            format!(
                "{file} has no range for {name}; add a free one, as with `sudo usermod \
                 --add-subuids 100000-165535 --add-subgids 100000-165535 {name}`"
            )
        })
    };
    let (users, groups) = (range("/etc/subuid", uid)?, range("/etc/subgid", getegid().as_raw())?);

    let failed = |cause| format!("no user namespace can be made: {cause}");
    let unmapped = Unmapped::new().map_err(failed)?;
    users.grant("newuidmap", unmapped.pid())?;
    groups.grant("newgidmap", unmapped.pid())?;
    unmapped.open().and_then(namespace::enter).map_err(failed)?;
    Ok(Ranges { users, groups })
}

impl Ranges {
    /// A container's user namespace: the user is its root, and the ranges follow from 1.
    pub(super) fn namespace(self) -> io::Result<OwnedFd> {
        let extents = |Range { own, first, count }| {
            [Extent { inner: 0, outer: own, count: 1 }, Extent { inner: 1, outer: first, count }]
        };
        Unmapped::new()?.map(&extents(self.users), &extents(self.groups))
    }
}

impl fmt::Display for Ranges {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { users, groups } = self;
        write!(f, "{}+{}-{}+{}", users.first, users.count, groups.first, groups.count)
    }
}

/// Runs `spawn`, whose child inherits the capabilities that [`Ranges::namespace`] needs. No other
/// child of the daemon has any capability.
pub(in super::super) fn with_right_to_map<T>(
    spawn: impl FnOnce() -> io::Result<T>,
) -> io::Result<T> {
    if joined().is_err() {
        return spawn();
    }
    let (sets, rights) = (capabilities(None)?, CapabilitySet::SETUID | CapabilitySet::SETGID);
    set_capabilities(None, CapabilitySets { inheritable: rights, ..sets })?;
    rights.iter().try_for_each(|right| configure_capability_in_ambient_set(right, true))?;
    let child = spawn();
    clear_ambient_capability_set()?;
    child
}

impl Range {
    /// The best range of one of `names`. Files on disk keep these ids, so a line that is added
    /// later is chosen only if the earlier ranges are too small.
    fn find(text: &str, names: &[&str], own: u32) -> Option<Self> {
        let ranges = text.lines().filter_map(|line| {
            let (name, numbers) = line.trim().split_once(':')?;
            let (first, count) = numbers.split_once(':')?;
            let (first, count): (u32, u32) = (first.parse().ok()?, count.parse().ok()?);
            let ids = first..first.checked_add(count)?;
            (names.contains(&name) && !ids.is_empty() && !ids.contains(&own)).then_some(Self {
                own,
                first,
                count,
            })
        });
        ranges.min_by_key(|range| Reverse(range.count.min(ENOUGH)))
    }

    /// Has the set-user-id `program` map these ids to themselves in the namespace of `pid`.
    fn grant(self, program: &str, pid: Pid) -> Result<(), String> {
        let Self { own, first, count } = self;
        let mut command = Command::new(program);
        command.arg(pid.as_raw_nonzero().to_string()).stdin(Stdio::null());
        let output = command.args([own, own, 1, first, first, count].map(|it| it.to_string()));
        let output = output.output().map_err(|cause| {
            format!("`{program}` does not run ({cause}); install `uidmap` or `shadow-utils`")
        })?;
        let said = String::from_utf8_lossy(output.stderr.trim_ascii());
        output.status.success().then_some(()).ok_or_else(|| format!("`{program}` failed: {said}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_full_range_of_the_user_is_chosen_and_bad_lines_are_skipped() {
        let text = "# ranges\nother:1:70000\nme:1000:1\nme:x:65536\nme:4294967295:65536\nme:5:0
            me:900:65536\nme:90000:10\n1000:100000:65536\nme:200000:1000000";
        let find = |names| Range::find(text, names, 1000).map(|it| (it.first, it.count));
        assert_eq!(find(&["me", "1000"]), Some((100_000, 65_536)));
        assert_eq!(find(&["me"]), Some((200_000, 1_000_000)));
        assert_eq!(find(&["m"]), None);
    }
}
