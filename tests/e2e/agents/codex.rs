use std::process::Command;

use super::{KEY, World, does_its_work};
use crate::harness::{Running, assert_says, wait_for};

#[test]
#[ignore = "it needs a package from npm; run tests/agents"]
fn it_does_its_work() {
    does_its_work("codex", "/v1");
}

#[test]
#[ignore = "it needs a package from npm; run tests/agents"]
fn the_team_examples_agents_use_github_and_their_reviewer() {
    let mut world = World::new("codex");
    world.start_example("team.toml", "", &[("openai/key", KEY), ("github/bot", KEY)]);
    assert_says(&world.order("backend", "call github_list_issues {}"), &["The first issue"]);
    // The reviewer's order is escaped, so that the model does not take it for the sender's.
    let review = r#"call reviewer_message {"text": "\u004fRDER say approved"}"#;
    assert_says(&world.order("frontend", review), &["The tool said", "approved"]);
}

#[test]
#[ignore = "it needs a package from npm; run tests/agents"]
fn the_manuals_commands_take_a_repository_to_a_nightly_agent() {
    let world = World::new("codex");
    let page = include_str!("../../../docs/nightly-agent.md");
    let blocks = page.split("```sh\n").skip(1).map(|it| it.split_once("```").unwrap().0);
    // The night comes every second here, and the mock needs to be told exactly what to do.
    let script = blocks.collect::<String>().replace("0 3 * * *", "* * * * * *");
    let script = script.replace("Triage yesterday's", "ORDER run echo found >TRIAGE.md # ");
    std::fs::rename(world.purser.path(".purser"), world.purser.path("installed")).unwrap();
    let script = script.replacen('\n', "\nmv ../installed/images .purser/\n", 1);
    world.purser.write("repo/README", "");

    let purser = world.purser.command(&[]);
    let shell = |script: &str| {
        let mut shell = Command::new("sh");
        shell.envs(purser.get_envs().filter_map(|(name, value)| Some((name, value?))));
        shell.envs([("OPENAI_API_KEY", KEY), ("GITHUB_TOKEN", KEY)]);
        shell.args(["-ec", &format!("purser() {{ \"$0\" \"$@\"; }}\n{script}")]);
        shell.arg(purser.get_program()).current_dir(world.purser.path("repo"));
        Running::spawn(shell)
    };
    let _daemon = Down(&shell);
    assert_says(&shell(&format!("git init -q\n{script}")).ok(), &["A title", "github_list_issues"]);
    let found = wait_for("the night's work", || {
        std::fs::read_to_string(world.purser.path("repo/TRIAGE.md"))
            .ok()
            .filter(|it| !it.is_empty())
    });
    assert_eq!(found, "found\n");
    assert_eq!(shell("git status --short").ok(), "?? README\n?? TRIAGE.md");
    assert_eq!(shell("purser exec coder -- ls -A .purser").ok(), "");
}

struct Down<'a>(&'a dyn Fn(&str) -> Running);

impl Drop for Down<'_> {
    fn drop(&mut self) {
        self.0("purser down").wait();
    }
}
