//! The disk space that files take. No link is followed.

use std::collections::HashSet;
use std::path::Path;

use cap_std::ambient_authority;
use cap_std::fs::{Dir, MetadataExt};

/// Files below this depth are not counted.
const MAX_DEPTH: usize = 256;
const BLOCK: u64 = 512;

/// The bytes that a file, or a folder's contents, take on disk.
pub(crate) fn usage(path: &Path) -> u64 {
    match Dir::open_ambient_dir(path, ambient_authority()) {
        Ok(folder) => usage_within(&folder),
        Err(_) => path.metadata().map_or(0, |file| file.len()),
    }
}

pub(crate) fn usage_within(folder: &Dir) -> u64 {
    measure(folder, MAX_DEPTH, &mut HashSet::new())
}

/// The folder may be in use, so whatever vanishes or cannot be read counts as nothing.
fn measure(folder: &Dir, depth: usize, linked: &mut HashSet<u64>) -> u64 {
    let entries = folder.entries().into_iter().flatten().map_while(Result::ok);
    let sizes = entries.filter_map(|entry| {
        let state = entry.metadata().ok()?;
        let is_counted = !state.is_dir() && state.nlink() > 1 && !linked.insert(state.ino());
        let inner = (state.is_dir() && depth > 0).then(|| entry.open_dir().ok()).flatten();
        let below = inner.map_or(0, |inner| measure(&inner, depth - 1, linked));
        (!is_counted).then_some(state.blocks() * BLOCK + below)
    });
    sizes.fold(0, u64::saturating_add)
}
