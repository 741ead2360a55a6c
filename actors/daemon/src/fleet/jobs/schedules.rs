//! Sends the messages of agents' schedules.

use std::time::Duration;

use jiff::Timestamp;
use tokio::task::JoinSet;
use tokio::time::sleep;
use tracing::warn;

use super::{Jobs, Submission, SubmitError};
use crate::base::config::{AgentName, Config, Schedule};
use crate::base::job::Prompt;
use crate::base::store::Once;

/// The longest sleep between two looks at the clock, which jumps when the machine wakes up.
const CLOCK_CHECK: Duration = Duration::from_secs(30);

/// The pause after a job could not be stored.
const RETRY_AFTER: Duration = Duration::from_secs(10);

/// Starts the config's schedules. Dropping the result stops them. The store records how far each has
/// got, so none repeats a message.
pub(crate) fn start(jobs: &Jobs, config: &Config) -> JoinSet<()> {
    let (mut tasks, mut names) = (JoinSet::new(), Vec::new());
    for (agent, config) in &config.agents {
        for (place, schedule) in config.schedule.iter().enumerate() {
            // A schedule keeps its name when its message is edited, or another is added before it.
            let twins = config.schedule[..place].iter().filter(|it| it.cron == schedule.cron);
            let name = format!("{agent} {} {}", twins.count(), schedule.cron.as_str());
            names.push(name.clone());
            tasks.spawn_local(follow(jobs.clone(), agent.clone(), name, schedule.clone()));
        }
    }
    drop(jobs.0.store.run(move |tables| tables.keep_schedules(&names)));
    tasks
}

async fn follow(jobs: Jobs, agent: AgentName, name: String, schedule: Schedule) {
    loop {
        if let Err(error) = send_next(&jobs, &agent, &name, &schedule).await {
            warn!(actor = "job", %agent, "a scheduled message is not sent yet: {error}");
            sleep(RETRY_AFTER).await;
        }
    }
}

/// Waits until the schedule is due, and sends its message. However many times were missed, it sends one
/// message, and records the schedule as done up to now.
async fn send_next(
    jobs: &Jobs,
    agent: &AgentName,
    name: &str,
    schedule: &Schedule,
) -> Result<(), SubmitError> {
    let (store, [read, skipped]) = (&jobs.0.store, [name, name].map(str::to_owned));
    let (done_until, latest) = store.run(move |tables| tables.schedule(&read)).await?;
    let Some(due) = schedule.next_after(done_until) else { return std::future::pending().await };
    while let Ok(left) = Duration::try_from(due.duration_since(Timestamp::now())) {
        sleep(left.min(CLOCK_CHECK)).await;
    }
    if let Some(job) = latest.filter(|id| jobs.find(id).is_some()) {
        let cron = schedule.cron.as_str();
        warn!(actor = "job", %agent, job, "the schedule {cron:?} is skipped once, because its last job has not ended");
        return Ok(store.run(move |tables| tables.skip_schedule(&skipped)).await?);
    }
    let submission = Submission {
        prompt: Prompt { text: schedule.message.as_str().into(), is_new: schedule.is_new },
        sender: "schedule".to_owned(),
        once: Some(Once::Schedule(name.to_owned())),
    };
    jobs.submit(agent, submission).await.map(drop)
}
