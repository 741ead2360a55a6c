//! What the manual says about native programs.

use serde_json::json;

use crate::harness::{Purser, assert_says};

#[test]
fn the_documented_native_tool_and_agent_work_together() {
    let examples = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/examples");
    let config = include_str!("../../docs/examples/purser.toml")
        .replace("./programs", &format!("{examples}/programs"));
    let purser = Purser::start(&config, &[("tickets/next", "1")]);
    assert_eq!(purser.send("clerk", "hello").ok(), "T-1: hello");
    assert_eq!(purser.send("clerk", "again").ok(), "T-2: again");
    assert_eq!(purser.vault_get("tickets/next"), "3");
}

#[test]
fn describe_shows_an_images_diverge_md_without_starting_its_program() {
    let mut purser = Purser::new(
        "[tools.notes]\nimage = 'rootfs:./root'\ncommand = ['/absent']\n[tools.plain]\n$TOOL",
    );
    std::fs::create_dir(purser.path("root")).unwrap();
    purser.write("root/DIVERGE.md", "---\n{\"type\": \"object\"}\n---\n# Notes\n");
    purser.up();
    assert_says(&purser.run(&["describe", "notes"]).ok(), &["# Notes", "{\"type\": \"object\"}"]);
    let described = purser.run(&["describe", "notes", "--json"]).json();
    assert_eq!(described, json!({ "schema": { "type": "object" }, "body": "# Notes\n" }));
    purser.run(&["describe", "plain"]).fails(1, &["has no /DIVERGE.md"]);
    purser.run(&["describe", "other"]).fails(2, &["\"other\""]);
}
