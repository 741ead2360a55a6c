//! The `[[agents.NAME.schedule]]` tables.

use jiff::tz::TimeZone;
use purser_daemon::config::Schedule;

use super::error::Checked;
use super::node::{Node, Table};

const KEYS: &[&str] = &["cron", "message", "timezone", "new"];

pub(super) fn read(agent: &Table) -> Checked<Vec<Schedule>> {
    let example = r#"[{ cron = "0 3 * * *", message = "Triage the new issues." }]"#;
    agent.list("schedule", example)?.iter().map(schedule).collect()
}

fn schedule(node: &Node) -> Checked<Schedule> {
    let table = node.table()?;
    table.allow(&[KEYS])?;
    let required = |key: &str| {
        let missing = || node.problem(format!("a schedule needs `{key}`"), "add it");
        table.get(key).ok_or_else(missing)
    };
    let cron = required("cron")?;
    let is_new = table.read("new", Node::flag)?;
    Ok(Schedule {
        cron: cron.parse(cron.text()?.trim())?,
        message: required("message")?.text()?.to_owned(),
        timezone: table.read("timezone", timezone)?.unwrap_or_else(TimeZone::system),
        is_new: is_new.unwrap_or_default(),
    })
}

fn timezone(node: &Node) -> Checked<TimeZone> {
    let name = node.text()?.trim();
    let remedy = "give a name of the time zone database, as in \"Europe/Berlin\" or \"UTC\"";
    TimeZone::get(name).map_err(|_| node.problem(format!("unknown time zone {name:?}"), remedy))
}
