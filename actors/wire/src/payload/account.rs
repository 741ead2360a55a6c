//! Finding a user in an image's `passwd` and `group`.

use std::collections::BTreeMap;

use super::boot::User;

#[derive(Debug, PartialEq, Eq)]
pub struct Account {
    pub user: User,
    pub home: String,
    /// The lines that `passwd` and `group` lack for it, by file name. Many programs fail if they
    /// cannot look up their own user.
    pub missing: BTreeMap<String, String>,
}

/// A user or group name that is not in the image.
#[derive(Debug, thiserror::Error)]
#[error("the image has no {kind} {name:?}; set `user` to one that it has, or to a number")]
pub struct UnknownAccount {
    kind: &'static str,
    name: String,
}

impl Account {
    /// Reads `USER[:GROUP]` as Docker does. A numeric id need not be in the files, and a given
    /// group replaces all of the user's own groups.
    pub fn resolve(wanted: &str, passwd: &str, group: &str) -> Result<Self, UnknownAccount> {
        let unknown = |kind, name: &str| UnknownAccount { kind, name: name.to_owned() };
        let (user, wanted_group) = wanted.split_once(':').unwrap_or((wanted, ""));
        let user = if user.is_empty() { "0" } else { user };

        let (uid, entry) = look_up(passwd, user).ok_or_else(|| unknown("user", user))?;
        let field = |at| entry.as_ref().and_then(|entry| entry.rest.get(at).copied());
        let fallback_home = if uid == 0 { "/root".into() } else { format!("/home/{uid}") };
        let home = field(2).filter(|home| !home.is_empty()).map_or(fallback_home, String::from);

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
        let missing = [
            ("passwd", missing_line(passwd, "user", uid, &format!("{gid}::{home}:/bin/sh"))),
            ("group", missing_line(group, "group", gid, "")),
        ];
        let missing = missing.into_iter().filter_map(|(file, line)| Some((file.into(), line?)));
        Ok(Self { user: User { uid, gid, groups }, home, missing: missing.collect() })
    }
}

/// The text that adds `id` to `table`, unless it is there.
fn missing_line(table: &str, kind: &str, id: u32, rest: &str) -> Option<String> {
    let name = if id == 0 { "root".into() } else { format!("{kind}{id}") };
    let start = if table.is_empty() || table.ends_with('\n') { "" } else { "\n" };
    entries(table).all(|entry| entry.id != id).then(|| format!("{start}{name}:x:{id}:{rest}\n"))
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

/// Rejects `u32::MAX`. The kernel reads it as "do not change the id", so the program would stay
/// root.
fn id(text: &str) -> Option<u32> {
    text.parse().ok().filter(|&id| id != u32::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    const PASSWD: &str = "# users\nroot:x:0:0::/root:/bin/sh\r\napp:x:1000:100:App:/home/app:\n";
    const GROUP: &str = "users:x:100:\naudio:x:29:apple,app\nvideo:x:44:apple\n";

    fn resolve(wanted: &str) -> Result<(u32, u32, Vec<u32>, String), UnknownAccount> {
        let Account { user, home, .. } = Account::resolve(wanted, PASSWD, GROUP)?;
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
        assert_eq!(resolve("7:8").unwrap(), (7, 8, vec![], "/home/7".into()));
        for wanted in ["", "root", "root:root"] {
            assert_eq!(Account::resolve(wanted, "", "").unwrap().user, User::default());
        }
    }

    #[test]
    fn only_a_number_that_the_image_lacks_gets_a_line() {
        assert!(Account::resolve("1000", PASSWD, GROUP).unwrap().missing.is_empty());
        let missing = Account::resolve("7:8", PASSWD, GROUP.trim()).unwrap().missing;
        assert_eq!(missing["passwd"], "user7:x:7:8::/home/7:/bin/sh\n");
        assert_eq!(missing["group"], "\ngroup8:x:8:\n");
    }

    #[test]
    fn unknown_names_and_impossible_numbers_are_refused() {
        for wanted in ["ghost", "app:ghosts", "4294967295", "-1"] {
            assert!(resolve(wanted).is_err(), "{wanted}");
        }
    }
}
