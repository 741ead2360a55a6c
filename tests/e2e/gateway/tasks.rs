//! Tasks, in both generations.

use serde_json::{Value, json};

use super::session::Session;
use super::sleeping::wait_for_sleep;
use crate::harness::{Purser, Registry, assert_says, wait_for};

const SERVERS: [&str; 2] = ["old", "new"];

/// `task_server.py` in each generation, shared by the agents `a` and `b`.
fn start(keys: &str) -> Purser {
    let tools = SERVERS.map(|name| {
        format!(
            "[tools.{name}]
            $HOST
            command = ['python3', '-S', '/programs/task_server.py']
            env.GENERATION = '{name}'
            start_timeout = '2m'
            scope = 'global'
            {keys}\n"
        )
    });
    let agents = format!("[agents]\na.tools = {SERVERS:?}\nb.tools = {SERVERS:?}");
    Purser::start(&(tools.concat() + &agents), &[])
}

/// The parameters as a client of the new generation sends them.
fn new(mut params: Value) -> Value {
    let extensions = json!({ "io.modelcontextprotocol/tasks": {} });
    params["_meta"] = json!({
        "io.modelcontextprotocol/protocolVersion": "2026-07-28",
        "io.modelcontextprotocol/clientCapabilities": { "elicitation": {}, "extensions": extensions },
    });
    params
}

/// Makes a task as an old client, and returns the parameters that name it.
fn make(session: &mut Session, tool: &str, arguments: Value) -> Value {
    let call = json!({ "name": tool, "arguments": arguments, "task": {} });
    json!({ "taskId": session.result("tools/call", call)["task"]["taskId"] })
}

#[test]
fn an_old_client_follows_answers_lists_and_cancels_tasks_of_old_and_new_servers() {
    let purser = start("");
    let mut session = Session::open(&purser, "a");
    assert!(session.greeting["capabilities"]["tasks"]["requests"]["tools"]["call"].is_object());
    for (asked, server) in SERVERS.into_iter().enumerate() {
        let (tool, until) = (format!("{server}_job"), format!("shared/{server}"));
        let task = make(&mut session, &tool, json!({ "until": format!("/{until}"), "ask": true }));
        let state = session.result("tasks/get", task.clone());
        assert_eq!(json!([state["status"], state["pollInterval"]]), json!(["working", 50]));
        assert_eq!(state["taskId"], task["taskId"]);

        let waiting = session.start("tasks/result", task.clone());
        purser.write(&until, "");
        let is_question = |message: &Value| message["method"] == "elicitation/create";
        let question = || session.messages().into_iter().filter(is_question).nth(asked);
        let id = wait_for("the question", question)["id"].clone();
        session.send(json!({ "id": id, "result": { "action": "decline" } }));
        assert_eq!(session.text(waiting), "decline");
        let meta = &session.response(waiting)["result"]["_meta"];
        assert_eq!(meta["io.modelcontextprotocol/related-task"], task);

        let task = make(&mut session, &tool, json!({ "until": "/never" }));
        assert_eq!(session.result("tasks/cancel", task)["status"], "cancelled");
    }
    // Both servers count from 1.
    let list = session.result("tasks/list", json!({}));
    let ids =
        Value::from_iter(list["tasks"].as_array().unwrap().iter().map(|it| it["taskId"].clone()));
    assert_eq!(ids, json!(["1", "2", "1#purser-tool=new", "2#purser-tool=new"]));
}

#[test]
fn a_new_client_follows_and_cancels_tasks_of_old_and_new_servers() {
    let purser = start("");
    let mut session = Session::open(&purser, "a");
    for server in SERVERS {
        let until = format!("shared/{server}");
        let call = json!({ "name": format!("{server}_job"), "arguments": { "until": format!("/{until}") } });
        let [first, second] = [(); 2].map(|()| {
            let made = session.result("tools/call", new(call.clone()));
            assert_eq!(json!([made["resultType"], made["pollIntervalMs"]]), json!(["task", 50]));
            new(json!({ "taskId": made["taskId"] }))
        });
        assert_eq!(session.result("tasks/get", first.clone())["status"], "working");
        let ack = session.result("tasks/cancel", second.clone());
        assert_eq!(ack, json!({ "resultType": "complete" }));
        purser.write(&until, "");
        let done = session.result("tasks/get", first);
        assert_eq!(done["result"], json!({ "content": [{ "type": "text", "text": "done" }] }));
        assert_eq!(done.get("ttlMs"), Some(&Value::Null));
        assert_eq!(session.result("tasks/get", second)["status"], "cancelled");
    }
}

#[test]
fn no_other_client_or_agent_can_see_or_cancel_a_task() {
    let purser = start("");
    let mut owner = Session::open(&purser, "a");
    let task = make(&mut owner, "old_job", json!({ "until": "/never" }));
    for mut other in ["a", "b"].map(|agent| Session::open(&purser, agent)) {
        assert_eq!(other.result("tasks/list", json!({})), json!({ "tasks": [] }));
        for id in ["1", "1#purser-tool=old"] {
            for method in ["tasks/get", "tasks/result", "tasks/cancel"] {
                let request = other.start(method, json!({ "taskId": id }));
                assert_says(&other.response(request)["error"].to_string(), &["-32602", "no task"]);
            }
        }
    }
    assert_eq!(owner.result("tasks/get", task)["status"], "working");
}

#[test]
fn a_tool_sleeps_only_when_its_tasks_result_has_been_fetched() {
    let purser = start("sleep_after = '300ms'");
    let mut session = Session::open(&purser, "a");
    let task = make(&mut session, "old_job", json!({ "until": "/" }));
    assert_eq!(session.result("tasks/get", task.clone())["status"], "completed");
    // By the time that this one sleeps, the other would have.
    let later = make(&mut session, "new_job", json!({ "until": "/" }));
    session.result("tasks/result", later);
    wait_for_sleep(&purser, "new");
    assert_eq!(purser.tools("old")[0].state, "running");
    assert_eq!(session.result("tasks/result", task)["content"][0]["text"], "done");
    wait_for_sleep(&purser, "old");
}

#[test]
fn the_reference_servers_task_gives_its_report_to_a_client_of_each_generation() {
    let registry = Registry::start();
    registry.push("everything");
    let tool = format!("image = '{}/everything'\nstart_timeout = '2m'", registry.address);
    let purser = Purser::start(&format!("[tools.e]\n{tool}\n[agents.a]\ntools = ['e']"), &[]);
    let mut session = Session::open(&purser, "a");
    let (name, topic) = ("e_simulate-research-query", json!({ "topic": "figs" }));
    let old = make(&mut session, name, topic.clone());
    let made = session.result("tools/call", new(json!({ "name": name, "arguments": topic })));
    assert_says(&session.result("tasks/result", old).to_string(), &["Research Report: figs"]);
    let task = new(json!({ "taskId": made["taskId"] }));
    let report = || session.result("tasks/get", task.clone()).get("result").cloned();
    assert_says(&wait_for("the report", report).to_string(), &["Research Report: figs"]);
}
