//! Messages as jobs: their queue, their ends, schedules, the HTTP routes, and agents as tools.

use std::process::Command;

use serde_json::{Value, json};

use crate::harness::{Purser, Running, Signal, assert_says, wait_for, wait_until};

const CODER: &str = "[agents.coder]\n$AGENT";

/// Says that it has begun, and runs until `shared/go` exists.
const HELD: &str = "echo begun; touch /shared/begun; until [ -e /shared/go ]; do sleep 0.02; done";

impl Purser {
    #[track_caller]
    pub(crate) fn detach(&self, agent: &str, text: &str) -> String {
        self.run(&["send", agent, text, "--detach"]).ok()
    }

    #[track_caller]
    pub(crate) fn jobs(&self) -> Vec<Value> {
        serde_json::from_value(self.run(&["jobs", "--all", "--json"]).json()).unwrap()
    }

    #[track_caller]
    fn job_states(&self) -> Vec<String> {
        self.jobs().iter().map(|job| job["state"].as_str().unwrap().to_owned()).collect()
    }

    fn wait_job(&self, id: &str) -> Running {
        self.run(&["jobs", "wait", id])
    }

    /// The status and the JSON of a request under `/agents/AGENT/jobs`, with `holder`'s token.
    fn http(&self, holder: &str, path: &str, options: &[&str]) -> (u16, Value) {
        let access = self.access(holder);
        let url = format!("{}/agents/{path}", access.url.split("/agents/").next().unwrap());
        let mut curl = Command::new("curl");
        curl.args(["-sS", "--noproxy", "*", "-w", "\n%{http_code}", "--oauth2-bearer"]);
        curl.args([&access.token, &url]).args(options);
        let output = Running::spawn(curl).ok();
        let (body, status) = output.rsplit_once('\n').unwrap();
        (status.parse().unwrap(), serde_json::from_str(body).unwrap())
    }
}

#[test]
fn a_job_keeps_its_reply_and_its_end_and_is_logged_and_counted() {
    let mut purser = Purser::start(CODER, &[]);
    let good = purser.detach("coder", "echo one; echo \"new=$PURSER_NEW_CONVERSATION\"");
    let bad = purser.detach("coder", "echo so far; echo out of credit >&2; exit 7");
    assert_eq!(purser.run(&["send", "coder", "--new", "echo $PURSER_NEW_CONVERSATION"]).ok(), "1");

    let monitor = purser.monitor();
    assert_eq!(monitor.metric(r#"purser_jobs_started_total{agent="coder"}"#), Some(3.0));
    assert_eq!(
        monitor.metric(r#"purser_jobs_ended_total{agent="coder",state="failed"}"#),
        Some(1.0)
    );
    assert_eq!(purser.logged("failed: the command exited with status 7")["job"], bad);

    purser.down(Signal::TERM);
    purser.run(&["vault", "rekey"]).ok();
    let rows: Vec<_> = purser.jobs().iter().map(|it| json!([it["state"], it["exit"]])).collect();
    assert_eq!(json!(rows), json!([["done", 0], ["failed", 7], ["done", 0]]));
    assert_eq!(purser.wait_job(&good).ok(), "one\nnew=");
    let mut wait = purser.wait_job(&bad);
    wait.wait();
    assert_eq!(wait.stdout(), "so far\n");
    wait.fails(1, &["status 7", "out of credit"]);
    purser.wait_job("nothing").fails(2, &["there is no job"]);
    assert_says(&purser.run(&["jobs", "coder"]).ok(), &[&good, "failed", "operator"]);
}

#[test]
fn ctrl_c_says_how_to_follow_the_job_and_wait_prints_its_reply_from_the_start() {
    let purser = Purser::start(CODER, &[]);
    let mut send = purser.send("coder", &format!("{HELD}; echo ended"));
    wait_until("the reply to begin", || send.stdout() == "begun\n");
    send.process().signal(Signal::INT);
    assert_eq!(send.wait().code(), Some(130));
    let id = purser.jobs()[0]["id"].as_str().unwrap().to_owned();
    assert_says(&send.stderr(), &[&format!("jobs wait {id}"), &format!("jobs cancel {id}")]);

    let wait = purser.wait_job(&id);
    wait_until("the start of the reply", || wait.stdout() == "begun\n");
    purser.write("shared/go", "");
    assert_eq!(wait.ok(), "begun\nended");
}

#[test]
fn queued_jobs_outlive_the_daemon_in_order_and_the_running_one_is_not_repeated() {
    for signal in [Signal::KILL, Signal::TERM] {
        let mut purser = Purser::start(CODER, &[]);
        let first = purser.detach("coder", &format!("echo 0 >>/shared/ran; {HELD}"));
        purser.wait_for_file("shared/begun");
        let queued = [1, 2, 3].map(|n| purser.detach("coder", &format!("echo {n} >>/shared/ran")));
        assert_eq!(purser.job_states(), ["running", "queued", "queued", "queued"]);

        purser.down(signal);
        assert_eq!(purser.job_states(), ["interrupted", "queued", "queued", "queued"]);
        purser.up();
        purser.wait_job(&queued[2]).ok();
        assert_eq!(purser.read("shared/ran"), "0\n1\n2\n3\n");
        assert_eq!(purser.job_states(), ["interrupted", "done", "done", "done"]);
        purser.wait_job(&first).fails(1, &["daemon"]);
    }
}

#[test]
fn a_long_message_is_stored_while_the_senders_of_many_others_wait() {
    let purser = Purser::start(CODER, &[]);
    purser.detach("coder", HELD);
    let text = "#".repeat(2 << 20);
    let _senders = [(); 6].map(|()| purser.run(&["send", "coder"]).input(&text).end_input());
    wait_until("all to be stored", || purser.jobs().len() == 7);
}

#[test]
fn a_restored_backup_does_not_run_its_queued_jobs_again() {
    let mut purser = Purser::start(CODER, &[]);
    purser.detach("coder", HELD);
    let queued = purser.detach("coder", "echo once >>/shared/ran");
    purser.run(&["backup", "all.tar"]).ok();
    purser.write("shared/go", "");
    purser.wait_job(&queued).ok();
    purser.down(Signal::TERM);
    purser.run(&["restore", "all.tar", "--force"]).ok();
    purser.up();
    assert_eq!(purser.send("coder", "cat /shared/ran").ok(), "once");
    assert_eq!(purser.job_states(), ["interrupted", "interrupted", "done"]);
}

#[test]
fn cancel_ends_that_messages_processes_sigterm_first_and_leaves_the_run_and_its_queue() {
    let purser = Purser::start(CODER, &[]);
    purser.send("coder", "setsid sleep 6001 >/dev/null 2>&1 &").ok();
    let run = purser.agent("coder").run;
    let stubborn = "(setsid sh -c 'trap \"\" TERM; touch /shared/begun; exec sleep 6002' &)
        trap 'echo terminated; exit 0' TERM; touch /shared/trapped; sleep 6003 & wait";
    let running = purser.detach("coder", stubborn);
    let skipped = purser.detach("coder", "touch /shared/skipped");
    let next =
        purser.detach("coder", "cat /proc/[0-9]*/cmdline | tr '\\0' '\\n' | grep -x '600[0-9]'");
    purser.wait_for_file("shared/begun");
    purser.wait_for_file("shared/trapped");

    purser.run(&["jobs", "cancel", &skipped]).ok();
    purser.run(&["jobs", "cancel", &running]).ok();
    assert_eq!(purser.wait_job(&next).ok(), "6001");
    let mut wait = purser.wait_job(&running);
    wait.wait();
    assert_eq!(wait.stdout(), "terminated\n");
    wait.fails(1, &["cancelled"]);
    assert_eq!(purser.job_states(), ["done", "cancelled", "cancelled", "done"]);
    assert!(purser.agent("coder").run == run && !purser.path("shared/skipped").exists());
    purser.run(&["jobs", "cancel", &next]).fails(1, &["had already ended"]);
}

#[test]
fn a_timeout_ends_the_message_and_keeps_the_login_that_it_saves_on_sigterm() {
    let config = format!(
        "{CODER}\ntimeout = '3s'
        secrets.LOGIN = {{ mode = 'rotating', file = '/login/token' }}\nbind.LOGIN = 'login'"
    );
    let purser = Purser::start(&config, &[("login", "token-0")]);
    let hang = "trap 'printf token-1 >/login/token; exit' TERM; sleep 600 & wait";
    purser.send("coder", hang).fails(1, &["did not finish within 3s", "`timeout`"]);
    let run = purser.agent("coder").run;
    assert_eq!(purser.vault_get("login"), "token-1");
    assert_eq!(purser.free_value("login")["unheard"], Value::Null);
    assert_eq!(purser.send("coder", "cat /login/token").ok(), "token-1");
    assert_eq!(purser.agent("coder").run, run);
}

#[test]
fn cancelling_a_native_programs_loop_replaces_its_run() {
    let purser = Purser::start("[agents.coder]\n$NATIVE_AGENT", &[]);
    let id = purser.detach("coder", &format!("do sh {}", json!({ "command": HELD })));
    purser.wait_for_file("shared/begun");
    purser.run(&["jobs", "cancel", &id]).ok();
    assert_eq!(purser.send("coder", "hello").ok(), "hello");
}

#[test]
fn the_queue_that_a_stop_has_cancelled_stays_cancelled_if_the_daemon_is_then_killed() {
    let mut purser = Purser::start(CODER, &[]);
    purser.detach("coder", HELD);
    let access = purser.access("coder");
    let mut curl = Command::new("curl");
    curl.args(["-fsS", "--noproxy", "*", "-d", r#"{"text": "true"}"#, "--oauth2-bearer"]);
    curl.arg(&access.token).args(vec![access.url.replace("/mcp", "/jobs"); 200]);
    Running::spawn(curl).ok();
    purser.run(&["stop", "coder"]).ok();
    purser.down(Signal::KILL);
    assert_eq!(purser.job_states()[1..], ["cancelled"; 200]);
}

#[test]
fn a_stop_and_a_removal_cancel_the_queue() {
    let purser = Purser::start(CODER, &[]);
    purser.detach("coder", "touch /shared/begun; sleep 600");
    let queued = purser.detach("coder", "true");
    purser.wait_for_file("shared/begun");
    purser.run(&["stop", "coder"]).ok();
    purser.wait_job(&queued).fails(1, &["told to stop"]);

    let running = purser.detach("coder", "sleep 600");
    let queued = purser.detach("coder", "true");
    purser.reload("");
    for id in [running, queued] {
        purser.wait_job(&id).fails(1, &["left the config"]);
    }
    wait_until("all to be cancelled", || purser.job_states() == ["cancelled"; 4]);
}

#[test]
fn send_prints_a_long_reply_whole_and_the_job_keeps_its_start_and_its_end() {
    let purser = Purser::start(CODER, &[]);
    let script = "echo first; head -c 6000000 /dev/zero | tr '\\0' x; echo; echo last";
    assert_eq!(purser.send("coder", script).ok().len(), 6_000_011);
    let mut wait = purser.wait_job(purser.jobs()[0]["id"].as_str().unwrap());
    wait.wait();
    assert_says(&wait.stderr(), &["were not kept"]);
    let kept = wait.ok();
    assert!(kept.starts_with("first\nxx") && kept.ends_with("xx\nlast") && kept.len() <= 4 << 20);
}

#[test]
fn http_takes_a_job_once_for_each_key_and_shows_it_only_to_its_agents_token() {
    let purser = Purser::start(&format!("{CODER}\n[agents.other]\n$AGENT"), &[]);
    let post = |holder, body: &str| {
        purser.http(holder, "coder/jobs", &["-H", "Idempotency-Key: k", "-d", body])
    };
    let body = json!({ "text": "echo ran | tee -a /shared/ran" }).to_string();
    let (status, job) = post("coder", &body);
    assert_eq!((status, post("coder", &body)), (202, (202, job.clone())));
    assert_eq!(post("coder", r#"{"text": "another"}"#).0, 422);
    assert_eq!(post("coder", r#"{"message": "x"}"#).0, 400);
    assert_eq!(post("other", &body).0, 401);

    let id = job["id"].as_str().unwrap();
    purser.wait_job(id).ok();
    let (status, row) = purser.http("coder", &format!("coder/jobs/{id}"), &[]);
    assert_eq!((status, &row["state"], &row["reply"]), (200, &json!("done"), &json!("ran\n")));
    assert_eq!(purser.http("other", &format!("other/jobs/{id}"), &[]).0, 404);
    assert_eq!(purser.read("shared/ran"), "ran\n");

    let inside = r#"python3 -Sc 'import http.client as h; c = h.HTTPConnection("127.0.0.1")
c.request("POST", "/agents/coder/jobs", "{}"); print(c.getresponse().status)'"#;
    assert_eq!(purser.send("coder", inside).ok(), "404");
}

#[test]
fn a_schedule_is_not_doubled_while_its_job_runs() {
    let schedule = format!("[[agents.coder.schedule]]\ncron = '* * * * * *'\nmessage = '{HELD}'");
    let purser = Purser::start(&format!("{CODER}\n{schedule}"), &[]);
    purser.logged("is skipped once");
    assert_eq!(purser.job_states(), ["running"]);
    purser.write("shared/go", "");
    wait_until("the next job", || purser.jobs().len() > 1);
    assert_eq!(purser.jobs()[0]["sender"], "schedule");
}

#[test]
fn a_schedule_that_was_missed_many_times_sends_one_message() {
    let schedule = "cron = '0 0 29 2 *'\ntimezone = 'Asia/Tokyo'\nmessage = 'echo leap'";
    let mut purser = Purser::start(&format!("{CODER}\n[[agents.coder.schedule]]\n{schedule}"), &[]);
    purser.send("coder", "true").ok();
    purser.down(Signal::TERM);
    let mut sqlite = Command::new("sqlite3");
    sqlite.arg(purser.path(".purser/purser.db")).arg("UPDATE schedules SET done_until = 0");
    Running::spawn(sqlite).ok();
    for _ in 0..2 {
        purser.up();
        let missed = wait_for("the missed message", || purser.jobs().get(1).cloned());
        assert_eq!(purser.wait_job(missed["id"].as_str().unwrap()).ok(), "leap");
        purser.send("coder", "true").ok();
        purser.down(Signal::TERM);
    }
    assert_eq!(purser.jobs().iter().filter(|job| job["sender"] == "schedule").count(), 1);
}

#[test]
fn an_agent_that_is_a_tool_answers_with_its_reply_and_keeps_its_own_secrets() {
    let purser = Purser::start(
        "[agents.lead]\n$AGENT\ntools = ['helper']
        [agents.editor]\ntools = ['helper']
        [agents.helper]\n$AGENT\nsecrets.KEY.env = 'KEY'\nbind.KEY = 'key'",
        &[("key", "12345678")],
    );
    let ask = r#"echo "[$KEY]"; ask helper_message '{"text": "printf ${#KEY}"}'"#;
    assert_eq!(purser.send("lead", ask).ok(), "[]\n8");
    assert_eq!(purser.jobs()[1]["sender"], "agent lead");
    assert_says(&purser.run(&["tools", "editor"]).ok(), &["helper_message"]);

    let mut failing = purser.call("editor", "helper_message", json!({ "text": "exit 3" }));
    assert!(!failing.wait().success());
    assert_says(&(failing.stdout() + &failing.stderr()), &["status 3"]);

    let abandoned = purser.call("editor", "helper_message", json!({ "text": HELD }));
    purser.wait_for_file("shared/begun");
    drop(abandoned);
    wait_until("its job to be cancelled", || purser.job_states()[3] == "cancelled");
}

#[test]
fn a_queued_job_whose_calling_agent_ended_with_the_daemon_is_cancelled() {
    let mut purser = Purser::start(&format!("[agents.editor]\ntools = ['coder']\n{CODER}"), &[]);
    purser.detach("coder", HELD);
    purser.wait_for_file("shared/begun");
    let _call = purser.call("editor", "coder_message", json!({ "text": "true" }));
    wait_until("its job to be stored", || purser.jobs().len() == 2);
    assert_says(&purser.run(&["ps"]).ok(), &["2 unfinished jobs"]);
    purser.down(Signal::TERM);
    purser.up();
    purser.send("coder", "true").ok();
    assert_eq!(purser.job_states(), ["interrupted", "cancelled", "done"]);
}

#[test]
fn add_does_not_put_a_tool_in_place_of_an_agent_that_is_listed_as_one() {
    let purser = Purser::new(&format!("[agents.lead]\ntools = ['coder']\n{CODER}"));
    let before = purser.read("purser.toml");
    let mut add = purser.run(&["add", "coder", "--", "/bin/cat", "-"]);
    assert!(!add.wait().success());
    assert_says(&add.stderr(), &["an agent is used as the tool coder"]);
    assert_eq!(purser.read("purser.toml"), before);
}

#[test]
fn a_config_in_which_an_agent_would_wait_for_itself_or_a_schedule_is_wrong_is_refused() {
    let login = "secrets.L = { mode = 'rotating', file = '/login/token' }\nbind.L = 'login'";
    let agent = |name, rest: &str| format!("[agents.{name}]\n$AGENT\n{rest}\n");
    let scheduled = |keys| agent("a", &format!("schedule = [{{ {keys} }}]"));
    let circle = [("a", "b"), ("b", "c"), ("c", "a")];
    for (config, why) in [
        (circle.map(|(a, b)| agent(a, &format!("tools = ['{b}']"))).concat(), "a -> b -> c -> a"),
        (
            agent("a", &format!("tools = ['b']\n{login}")) + &agent("b", login),
            "while it waits for b",
        ),
        (agent("a", "tools = ['b']") + "[agents.b]", "b has no image"),
        (scheduled("cron = '0 25 * * *', message = ''"), "write minute, hour"),
        (scheduled("cron = '@daily', message = '', timezone = 'Mars'"), "unknown time zone"),
        (scheduled("cron = '@daily'"), "needs `message`"),
    ] {
        Purser::new(&config).run(&["check"]).fails(2, &[why]);
    }
}
