//! The user that an image's program runs as.

use std::fs::File;
use std::io::{self, ErrorKind, Read};

use purser_wire::payload::account::Account;
use purser_wire::payload::boot::User;
use rustix::fs::FileType;

use super::ids::Ids;
use super::root::Lower;
use super::tree::{self, Owner, Tree};
use crate::runtime::ContainerSpec;
use crate::runtime::embedded::error::{Doing, Error};

/// How much of an image's `passwd` or `group` is read.
const LONGEST_TABLE: u64 = 4 << 20;

pub(super) fn find(tree: &Tree, spec: &ContainerSpec) -> Result<Account, Error> {
    let read = |path| table(tree, path).doing(format_args!("read the image's {path}"));
    Ok(Account::resolve(spec.user(), &read("/etc/passwd")?, &read("/etc/group")?)?)
}

/// The user that [`find`] will most likely give, before the layers are mounted.
pub(super) fn foresee(lower: &Lower, spec: &ContainerSpec) -> Option<User> {
    let layers = (!spec.user().is_empty()).then(|| lower.paths())?;
    let topmost = |path| {
        let mut tables = layers.iter().filter_map(|it| table(&Tree::open(it).ok()?, path).ok());
        tables.find(|text| !text.is_empty()).unwrap_or_default()
    };
    Some(Account::resolve(spec.user(), &topmost("/etc/passwd"), &topmost("/etc/group")).ok()?.user)
}

/// The owner of the program's files, as ids in the launcher's user namespace.
pub(super) fn owner(user: &User, is_mapped_to_root: bool, ids: &Ids) -> Result<Owner, Error> {
    let User { uid, gid, .. } = *user;
    let owner = if is_mapped_to_root { Some(ids.root()) } else { ids.owner(uid, gid) };
    owner.ok_or_else(|| Error::UnmappedUser(format!("{uid}:{gid}")))
}

/// The text of `path`, or an empty string if the image has no such regular file.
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
