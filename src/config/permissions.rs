//! The `permissions` of an entry.

use purser_daemon::config::Grant;

use super::error::Checked;
use super::node::{Node, Table};

const EXAMPLE: &str = r#"[{ agents = { actions = ["message"], within = "self" } }]"#;

pub(super) fn read(entry: &Table) -> Checked<Vec<Grant>> {
    let grant = |node: &Node| {
        Grant::try_from(node.json()?).map_err(|error| node.problem(&error, error.remedy()))
    };
    entry.list("permissions", EXAMPLE)?.iter().map(grant).collect()
}
