//! Remembers which of an agent's tools linked to a resource that is in no list.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

/// At least this many of the latest links are remembered, and at most twice as many.
const KEPT: usize = 1024;

/// Tool names by URI, in two generations: the newer links, and the older ones. Clones share them.
#[derive(Clone, Default)]
pub(crate) struct Links(Arc<Mutex<[HashMap<String, String>; 2]>>);

impl Links {
    pub(crate) fn tool(&self, uri: &str) -> Option<String> {
        self.0.lock().iter().find_map(|links| links.get(uri)).cloned()
    }

    pub(crate) fn remember(&self, uri: &str, tool: &str) {
        let [newer, older] = &mut *self.0.lock();
        if newer.len() == KEPT {
            *older = std::mem::take(newer);
        }
        newer.insert(uri.into(), tool.into());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_latest_links_are_remembered() {
        let links = Links::default();
        (0..=2 * KEPT).for_each(|number| links.remember(&number.to_string(), "t"));
        assert_eq!(links.tool(&KEPT.to_string()).as_deref(), Some("t"));
        assert_eq!(links.tool("0"), None);
    }
}
