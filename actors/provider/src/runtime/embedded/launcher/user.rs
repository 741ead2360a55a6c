//! The user that an image's program runs as.

use std::fs::File;
use std::io::{self, ErrorKind, Read};

use purser_wire::payload::account::Account;
use purser_wire::payload::boot::User;
use rustix::fs::{FileType, Gid, Uid};

use super::tree::{self, Owner, Tree};
use crate::runtime::ContainerSpec;
use crate::runtime::embedded::error::{Doing, Error};

/// How much of an image's `passwd` or `group` is read.
const LONGEST_TABLE: u64 = 4 << 20;

pub(super) fn find(tree: &Tree, spec: &ContainerSpec) -> Result<Account, Error> {
    let read = |path| table(tree, path).doing(format_args!("read the image's {path}"));
    Ok(Account::resolve(spec.user(), &read("/etc/passwd")?, &read("/etc/group")?)?)
}

/// Who owns its files. Without root there is one host user, whom the program's user is mapped to.
pub(super) fn owner(user: &User, rootless: bool) -> Owner {
    match rootless {
        true => Owner::ROOT,
        false => Owner { uid: Uid::from_raw(user.uid), gid: Gid::from_raw(user.gid) },
    }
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
