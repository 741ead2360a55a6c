//! The blocks of ids that own the files of a layer or a named volume, under a root daemon.
//!
//! A container can use a file only if it has the ids of its owner. So each such folder is searched
//! once. Each block's first id is then noted in an attribute of the folder, which no container can see.

use std::collections::BTreeSet;
use std::path::Path;

use rustix::fs::{CWD, XattrFlags, listxattr, removexattr, setxattr};

use super::ids::{MOST_BLOCKS_EACH, block_of};
use crate::disk::{Entry, walk};

const PREFIX: &str = "trusted.purser.block.";

/// The first id of each block.
pub(super) fn of(folder: &Path) -> BTreeSet<u32> {
    let mut blocks = read(folder);
    // The block of 0 is noted last, and shows that the search was finished.
    if blocks.insert(0) {
        let add = |Entry { state, .. }: &Entry| {
            if blocks.len() < MOST_BLOCKS_EACH {
                blocks.extend([state.st_uid, state.st_gid].map(block_of));
            }
            Ok(())
        };
        if walk(CWD, folder, add).is_ok() {
            blocks.iter().rev().for_each(|block| note(folder, *block));
        }
    }
    blocks
}

/// Does nothing to a folder that does not exist yet. That one is searched at its next use.
pub(super) fn note(folder: &Path, block: u32) {
    setxattr(folder, format!("{PREFIX}{block}"), &[], XattrFlags::CREATE).ok();
}

/// Has the next container search the folder again.
pub(super) fn forget(folder: &Path) {
    removexattr(folder, format!("{PREFIX}0")).ok();
}

fn read(folder: &Path) -> BTreeSet<u32> {
    let mut names = [0_u8; 4096];
    let length = listxattr(folder, &mut names).unwrap_or_default();
    let block = |name| str::from_utf8(name).ok()?.strip_prefix(PREFIX)?.parse().ok();
    names[..length].split(|byte| *byte == 0).filter_map(block).collect()
}
