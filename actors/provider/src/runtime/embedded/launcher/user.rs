//! Whom an image's program runs as.

use std::fs::File;
use std::io::{self, ErrorKind, Read};

use purser_wire::payload::boot::User;
use rustix::fs::{FileType, Gid, Uid};

use super::tree::{self, Owner, Tree};
use crate::runtime::ContainerSpec;
use crate::runtime::embedded::error::{Doing, Error};

/// How much of an image's `passwd` or `group` is read.
const LONGEST_TABLE: u64 = 4 << 20;

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Account {
    pub(super) user: User,
    pub(super) home: String,
}

impl Account {
    pub(super) fn find(tree: &Tree, spec: &ContainerSpec) -> Result<Self, Error> {
        let read = |path| table(tree, path).doing(format_args!("read the image's {path}"));
        let wanted = spec.sandbox.user.as_deref().or(spec.process.user.as_deref());
        let mut account =
            Self::resolve(wanted.unwrap_or_default(), &read("/etc/passwd")?, &read("/etc/group")?)?;
        if spec.root.is_host() && account.home == "/" {
            account.home = format!("/home/{}", account.user.uid);
        }
        Ok(account)
    }

    /// Who owns its files. Without root there is one host user, whom the program's user is mapped to.
    pub(super) fn owner(&self, rootless: bool) -> Owner {
        match rootless {
            true => Owner::ROOT,
            false => Owner { uid: Uid::from_raw(self.user.uid), gid: Gid::from_raw(self.user.gid) },
        }
    }

    /// Reads `USER[:GROUP]` as Docker does. A number needs no entry, and a group that is given
    /// replaces all of the user's own.
    fn resolve(wanted: &str, passwd: &str, group: &str) -> Result<Self, Error> {
        let unknown = |kind, name: &str| Error::UnknownAccount { kind, name: name.to_owned() };
        let (user, wanted_group) = wanted.split_once(':').unwrap_or((wanted, ""));
        let user = if user.is_empty() { "0" } else { user };

        let (uid, entry) = look_up(passwd, user).ok_or_else(|| unknown("user", user))?;
        let field = |at| entry.as_ref().and_then(|entry| entry.rest.get(at).copied());
        let fallback_home = if uid == 0 { "/root" } else { "/" };
        let home = field(2).filter(|home| !home.is_empty()).unwrap_or(fallback_home).to_owned();

        let (gid, groups) = if wanted_group.is_empty() {
            let has_user = |group: &Entry| {
                let mut members = group.rest.first().into_iter().flat_map(|list| list.split(','));
                entry.as_ref().is_some_and(|user| members.any(|member| member == user.name))
            };
            let groups = entries(group).filter(has_user).map(|group| group.id).collect();
            (field(0).and_then(id).unwrap_or(0), groups)
        } else {
            let found = look_up(group, wanted_group);
            (found.ok_or_else(|| unknown("group", wanted_group))?.0, Vec::new())
        };
        Ok(Self { user: User { uid, gid, groups }, home })
    }
}

/// A line of `passwd` or `group`.
struct Entry<'a> {
    name: &'a str,
    id: u32,
    /// The fields after the id.
    rest: Vec<&'a str>,
}

fn entries(table: &str) -> impl Iterator<Item = Entry<'_>> {
    table.lines().filter_map(|line| {
        let mut fields = line.trim().split(':');
        Some(Entry { name: fields.next()?, id: id(fields.nth(1)?)?, rest: fields.collect() })
    })
}

fn look_up<'a>(table: &'a str, wanted: &str) -> Option<(u32, Option<Entry<'a>>)> {
    if let Some(id) = id(wanted) {
        return Some((id, entries(table).find(|entry| entry.id == id)));
    }
    match entries(table).find(|entry| entry.name == wanted) {
        Some(entry) => Some((entry.id, Some(entry))),
        None => (wanted == "root").then_some((0, None)),
    }
}

/// To the kernel, the largest number means "leave the id as it is", which here would be root's.
fn id(text: &str) -> Option<u32> {
    text.parse().ok().filter(|&id| id != u32::MAX)
}

/// The text of `path`; none if the image has no such regular file.
fn table(tree: &Tree, path: &str) -> io::Result<String> {
    let file = match tree.find(path.as_ref()) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(String::new()),
        file => file?,
    };
    let mut bytes = Vec::new();
    if tree::kind_of(&file)? == FileType::RegularFile {
        File::open(tree::path_of(&file))?.take(LONGEST_TABLE).read_to_end(&mut bytes)?;
    }
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    const PASSWD: &str = "# users\nroot:x:0:0::/root:/bin/sh\r\napp:x:1000:100:App:/home/app:\n";
    const GROUP: &str = "users:x:100:\naudio:x:29:apple,app\nvideo:x:44:apple\n";

    fn resolve(wanted: &str) -> Result<(u32, u32, Vec<u32>, String), Error> {
        let Account { user, home } = Account::resolve(wanted, PASSWD, GROUP)?;
        Ok((user.uid, user.gid, user.groups, home))
    }

    #[test]
    fn a_name_or_its_number_brings_groups_and_home() {
        for wanted in ["app", "1000", "app:"] {
            assert_eq!(resolve(wanted).unwrap(), (1000, 100, vec![29], "/home/app".into()));
        }
    }

    #[test]
    fn a_given_group_replaces_the_users_own() {
        assert_eq!(resolve("app:video").unwrap(), (1000, 44, vec![], "/home/app".into()));
    }

    #[test]
    fn numbers_and_root_need_no_entry() {
        assert_eq!(resolve("7:8").unwrap(), (7, 8, vec![], "/".into()));
        for wanted in ["", "root", "root:root"] {
            assert_eq!(Account::resolve(wanted, "", "").unwrap().user, User::default());
        }
    }

    #[test]
    fn unknown_names_and_impossible_numbers_are_refused() {
        for wanted in ["ghost", "app:ghosts", "4294967295", "-1"] {
            assert!(matches!(resolve(wanted), Err(Error::UnknownAccount { .. })), "{wanted}");
        }
    }
}
