use serde_json::json;

use super::{KEY, World, does_its_work};
use crate::harness::assert_says;

#[test]
#[ignore = "it needs a package from npm; run tests/agents"]
fn it_does_its_work() {
    does_its_work("claude-code", "");
}

#[test]
#[ignore = "it needs a package from npm; run tests/agents"]
fn eight_work_at_once_on_the_login_of_the_shared_login_example_through_one_refresh() {
    let mut world = World::new("claude-code");
    let more = ["d", "e", "f", "g", "h"];
    let added = more.map(|name| format!("[agents.{name}]\ntemplate = 'coder'\n")).concat();
    let login = json!({ "claudeAiOauth": {
        "accessToken": "sk-ant-oat01-an-expired-token",
        "refreshToken": "refresh-token-number-0",
        "expiresAt": 1_700_000_000_000_u64,
        "scopes": ["user:inference"],
        "subscriptionType": "max",
    }});
    world.start_example("shared-login.toml", &added, &[("claude/login", &login.to_string())]);

    // Each waits in its command until all eight are in theirs.
    let order = "ORDER run touch here; until [ -e go ]; do sleep 0.1; done; echo finished";
    let agents = ["api", "web", "docs"].into_iter().chain(more);
    let jobs: Vec<_> = agents.clone().map(|agent| world.purser.detach(agent, order)).collect();
    for script in ["until [ -e here ]; do sleep 0.1; done", "touch go"] {
        for agent in agents.clone() {
            world.purser.run(&["exec", agent, "sh", "-c", script]).ok();
        }
    }
    for job in jobs {
        assert_says(&world.purser.run(&["jobs", "wait", &job]).ok(), &["The tool said: finished"]);
    }
    assert_eq!(world.model.stdout().matches("/oauth/token").count(), 1, "{}", world.model.stdout());
    assert_says(&world.purser.vault_get("claude/login"), &[KEY, "refresh-token-number-1"]);
}
