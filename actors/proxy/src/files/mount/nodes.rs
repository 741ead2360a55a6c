//! The files that the kernel knows, and the paths that lead to them.

use std::collections::HashMap;

use purser_wire::payload::fuse::op::{Attributes, Handle, Path, ROOT_ID};

/// A folder's id, and a name in that folder.
pub(super) type Entry = (u64, Vec<u8>);

/// How many of a file's hard links are remembered.
const MAX_ENTRIES: usize = 8;

/// Deeper than any path that the kernel accepts. Only a cycle of folders reaches this depth.
const MAX_DEPTH: usize = 2048;

/// Where a lookup's attributes came from.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Source {
    Lender,
    Cache,
}

#[derive(Default)]
struct Node {
    lookups: u64,
    /// The names under which the file was seen, the latest last.
    entries: Vec<Entry>,
    /// The attributes that the kernel got last.
    reported: Attributes,
    /// The size that the last lookup gave, if it came from the cache.
    cached_size: Option<u64>,
    generation: u64,
}

#[derive(Default)]
pub(super) struct Nodes {
    nodes: HashMap<u64, Node>,
    at: HashMap<Entry, u64>,
    /// The handles of each open file, by the file's id.
    handles: HashMap<u64, Vec<Handle>>,
}

pub(super) fn is_folder(attributes: &Attributes) -> bool {
    attributes.mode & libc::S_IFMT == libc::S_IFDIR
}

impl Nodes {
    /// The kernel is about to learn of this entry. Returns the file's generation.
    pub(super) fn found(&mut self, entry: Entry, attributes: Attributes, source: Source) -> u64 {
        let node = self.nodes.entry(attributes.id).or_default();
        (node.lookups, node.reported) = (node.lookups + 1, attributes);
        node.cached_size = (source == Source::Cache).then_some(attributes.size);
        let generation = node.generation;
        self.place(attributes.id, entry);
        generation
    }

    fn place(&mut self, id: u64, entry: Entry) {
        let Some(node) = self.nodes.get_mut(&id) else { return };
        if node.entries.last() == Some(&entry) && self.at.get(&entry) == Some(&id) {
            return;
        }
        node.entries.retain(|other| *other != entry);
        let kept = if is_folder(&node.reported) { 0 } else { MAX_ENTRIES - 1 };
        for old in node.entries.drain(..node.entries.len().saturating_sub(kept)) {
            if self.at.get(&old) == Some(&id) {
                self.at.remove(&old);
            }
        }
        node.entries.push(entry.clone());
        self.at.insert(entry, id);
    }

    fn take(&mut self, entry: &Entry) -> Option<u64> {
        let id = self.at.remove(entry)?;
        self.nodes.get_mut(&id)?.entries.retain(|other| other != entry);
        Some(id)
    }

    pub(super) fn removed(&mut self, entry: &Entry) {
        let node = self.take(entry).and_then(|id| self.nodes.get_mut(&id));
        // The kernel marks a removed folder's inode as dead, and a new folder may reuse its id.
        if let Some(node) = node.filter(|node| is_folder(&node.reported)) {
            node.generation += 1;
        }
    }

    pub(super) fn renamed(&mut self, from: Entry, to: Entry, is_exchange: bool) {
        let moved = self.take(&from);
        if !is_exchange {
            self.removed(&to);
        } else if let Some(other) = self.take(&to) {
            self.place(other, from);
        }
        if let Some(moved) = moved {
            self.place(moved, to);
        }
    }

    pub(super) fn forget(&mut self, id: u64, lookups: u64) {
        let Some(node) = self.nodes.get_mut(&id).filter(|_| id != ROOT_ID) else { return };
        node.lookups = node.lookups.saturating_sub(lookups);
        if node.lookups == 0 {
            for entry in self.nodes.remove(&id).into_iter().flat_map(|node| node.entries) {
                if self.at.get(&entry) == Some(&id) {
                    self.at.remove(&entry);
                }
            }
        }
    }

    /// Where the file was last seen.
    pub(super) fn entry(&self, id: u64) -> Option<&Entry> {
        let is_known = |(folder, _): &&Entry| *folder == ROOT_ID || self.nodes.contains_key(folder);
        self.nodes.get(&id)?.entries.iter().rfind(is_known)
    }

    pub(super) fn path(&self, mut id: u64) -> Option<Path> {
        let mut names = Vec::new();
        while id != ROOT_ID {
            let (folder, name) = self.entry(id).filter(|_| names.len() < MAX_DEPTH)?;
            names.push(name.as_slice());
            id = *folder;
        }
        names.reverse();
        Some(names.join(&b'/'))
    }

    pub(super) fn reported(&self, id: u64) -> Option<Attributes> {
        self.nodes.get(&id).map(|node| node.reported)
    }

    pub(super) fn take_cached_size(&mut self, id: u64) -> Option<u64> {
        self.nodes.get_mut(&id)?.cached_size.take()
    }

    pub(super) fn report(&mut self, id: u64, attributes: Attributes) {
        self.nodes.entry(id).and_modify(|node| node.reported = attributes);
    }

    /// Any handle that is open on the file.
    pub(super) fn handle(&self, id: u64) -> Option<Handle> {
        self.handles.get(&id)?.last().copied()
    }

    pub(super) fn open_files(&self) -> Vec<u64> {
        self.handles.keys().copied().collect()
    }

    pub(super) fn opened(&mut self, id: u64, handle: Handle) {
        self.handles.entry(id).or_default().push(handle);
    }

    pub(super) fn closed(&mut self, id: u64, handle: Handle) {
        let Some(handles) = self.handles.get_mut(&id) else { return };
        handles.iter().position(|open| *open == handle).map(|at| handles.remove(at));
        if handles.is_empty() {
            self.handles.remove(&id);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FOLDER: u32 = libc::S_IFDIR;
    const FILE: u32 = libc::S_IFREG;

    fn find(nodes: &mut Nodes, folder: u64, name: &str, id: u64, mode: u32) -> u64 {
        nodes.found(
            (folder, name.into()),
            Attributes { id, mode, ..Attributes::default() },
            Source::Lender,
        )
    }

    #[test]
    fn a_renamed_folder_takes_its_files_along() {
        let mut nodes = Nodes::default();
        find(&mut nodes, ROOT_ID, "a", 2, FOLDER);
        find(&mut nodes, 2, "f", 3, FILE);
        nodes.renamed((ROOT_ID, "a".into()), (ROOT_ID, "b".into()), false);
        assert_eq!(nodes.path(3), Some("b/f".into()));
    }

    #[test]
    fn a_file_is_reached_by_its_other_link_when_one_is_removed() {
        let mut nodes = Nodes::default();
        find(&mut nodes, ROOT_ID, "a", 2, FILE);
        find(&mut nodes, ROOT_ID, "b", 2, FILE);
        nodes.removed(&(ROOT_ID, "b".into()));
        assert_eq!(nodes.path(2), Some("a".into()));
        nodes.forget(2, 2);
        assert!(nodes.nodes.is_empty() && nodes.at.is_empty());
    }

    #[test]
    fn a_new_folder_with_a_removed_ones_id_is_another_generation() {
        let mut nodes = Nodes::default();
        let first = find(&mut nodes, ROOT_ID, "a", 2, FOLDER);
        nodes.removed(&(ROOT_ID, "a".into()));
        assert_ne!(find(&mut nodes, ROOT_ID, "a", 2, FOLDER), first);
    }

    #[test]
    fn folders_that_are_said_to_hold_each_other_have_no_path() {
        let mut nodes = Nodes::default();
        find(&mut nodes, 3, "a", 2, FOLDER);
        find(&mut nodes, 2, "b", 3, FOLDER);
        assert_eq!(nodes.path(2), None);
    }
}
