//! `purser diff` and `purser approve`.

use std::fmt::Write;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use purser_daemon::api::methods::{DefinitionsApprove, DefinitionsDiff, Method};
use purser_daemon::api::{
    Control, DefinitionChange, DefinitionKind, NOT_LISTED, NOT_SHOWN, ToolRow, json_lines,
};
use purser_wire::payload::Failure;
use similar::{Algorithm, capture_diff_slices_deadline, group_diff_ops};

use super::config_file::ConfigFile;
use super::{input, output, trial};

/// How many unchanged lines are shown around a change.
const CONTEXT: usize = 3;

/// The time limit for computing diffs. After it, the remaining diffs may be larger than necessary.
const PATIENCE: Duration = Duration::from_secs(5);

/// Letters and symbols that are drawn as empty space.
const BLANKS: [char; 6] = ['\u{115f}', '\u{1160}', '\u{2800}', '\u{3164}', '\u{ffa0}', '\u{1d159}'];

#[derive(clap::Args)]
pub(super) struct Args {
    /// The tool
    name: String,
    /// Print a JSON array of the changes
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub(super) struct Approve {
    #[command(flatten)]
    args: Args,
    /// Do not ask, even if `purser diff` has not shown the changes
    #[arg(short, long)]
    yes: bool,
}

pub(super) async fn diff(Args { name, json }: Args, config: Option<&Path>) -> Result<()> {
    let file = ConfigFile::open(config)?;
    match &ask(&file, &name, DefinitionsDiff { tool: name.clone() }).await?[..] {
        changes if json => output::json(&changes),
        [] => output::line(format_args!("The definitions of {name} are as recorded.")),
        changes => propose(&file, &name, changes),
    }
}

pub(super) async fn approve(Approve { args, yes }: Approve, config: Option<&Path>) -> Result<()> {
    let (Args { name, json }, file) = (args, ConfigFile::open(config)?);
    let approve = || ask(&file, &name, DefinitionsApprove { tool: name.clone() });
    let (mut approved, mut is_printed) = (approve().await, false);
    let failure = approved.as_ref().err().and_then(|error| error.downcast_ref::<Failure>());
    if failure.is_some_and(|it| it.kind() == Some(NOT_SHOWN)) && (yes || !json) {
        let changes = ask(&file, &name, DefinitionsDiff { tool: name.clone() }).await?;
        if !yes {
            output::untrusted(&render(&changes))?;
            let is_agreed = input::agrees(&format!("Approve these changes of {name}?"));
            ensure!(is_agreed, "nothing was approved; `--yes` approves without asking");
            is_printed = true;
        }
        approved = approve().await;
    }
    match &approved?[..] {
        changes if json => output::json(&changes),
        [] => output::line(format_args!("{name} has no change to approve.")),
        _ if is_printed => output::line(format_args!("Approved for {name}.")),
        changes => output::line(format_args!("{}Approved for {name}.", render(changes))),
    }
}

/// Shows the changes of a tool that was just tried, if it has any.
pub(super) async fn report(daemon: &Control, file: &ConfigFile, name: &str) -> Result<()> {
    match daemon.all(DefinitionsDiff { tool: name.into() }).await {
        Err(failure) if is_not_listed(&failure) => Ok(()),
        Ok(changes) if changes.is_empty() => Ok(()),
        changes => propose(file, name, &changes?),
    }
}

/// The warning for a container whose definitions are withheld. `None` if none are.
pub(super) fn withheld(ToolRow { name, withheld, .. }: &ToolRow) -> Option<String> {
    (*withheld > 0).then(|| format!("{withheld} withheld; run `purser diff {name}`"))
}

/// Calls the method `it` on the daemon. If none of the tool's containers has listed anything,
/// starts the tool and calls again.
async fn ask<M: Method + Clone>(file: &ConfigFile, name: &str, it: M) -> Result<Vec<M::Response>> {
    file.tool(name)?;
    let daemon = trial::daemon(&file.loaded).await?;
    match (daemon.all(it.clone()).await, file.loaded.daemon.agents_of(name).first()) {
        (Err(failure), Some(agent)) if is_not_listed(&failure) => {
            trial::watched(&daemon, agent, name).await?;
            Ok(daemon.all(it).await?)
        }
        (answer, _) => Ok(answer?),
    }
}

fn is_not_listed(failure: &Failure) -> bool {
    failure.kind() == Some(NOT_LISTED)
}

fn propose(file: &ConfigFile, name: &str, changes: &[DefinitionChange]) -> Result<()> {
    let advice = match file.tool(name)?.is_pinned && changes.iter().any(|it| it.listed.is_some()) {
        true => format!("What is new or changed is withheld until `purser approve {name}`."),
        false => format!("These changes are in effect. `purser approve {name}` records them."),
    };
    output::line(render(changes) + &advice)
}

/// Each line of a definition starts with a mark, so that none can be mistaken for a heading.
fn render(changes: &[DefinitionChange]) -> String {
    let (mut text, deadline) = (String::new(), Some(Instant::now() + PATIENCE));
    for change in changes {
        text += &visible(&heading(change));
        let [old, new] = [&change.recorded, &change.listed]
            .map(|json| json.as_ref().map(|it| json_lines(it.get())).unwrap_or_default());
        let edits = capture_diff_slices_deadline(Algorithm::Myers, &old, &new, deadline);
        for (place, group) in group_diff_ops(edits, CONTEXT).iter().enumerate() {
            text += if place > 0 { "\n  ...\n" } else { "\n" };
            let lines = group.iter().flat_map(|edit| edit.iter_changes(&old, &new));
            let lines = lines.map(|line| format!("{} {}", line.tag(), visible(&line.value())));
            text += &lines.collect::<Vec<_>>().join("\n");
        }
        text += "\n\n";
    }
    text
}

fn heading(
    DefinitionChange { kind, name, recorded, listed, containers }: &DefinitionChange,
) -> String {
    let mut heading = match (recorded, listed) {
        (None, _) => format!("New {kind}"),
        (_, None) => format!("Removed {kind}"),
        _ => format!("Changed {kind}"),
    };
    if *kind != DefinitionKind::Instructions {
        write!(heading, " {name:?}").ok();
    }
    if !containers.is_empty() {
        write!(heading, ", only for {}", containers.join(", ")).ok();
    }
    heading
}

/// Escapes each character that a person could overlook but a model would read. It does so even if
/// the output is not a terminal.
fn visible(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        match c {
            ' '..='~' => shown.push(c),
            _ if BLANKS.contains(&c) => shown.extend(c.escape_unicode()),
            _ => shown.extend(c.escape_debug()),
        }
    }
    shown
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_takes_no_room_or_moves_the_cursor_is_spelt_out_and_other_text_is_not() {
        let hidden = "\u{1b}\u{7f}\u{9b}\u{a0}\u{ad}\u{34f}\u{200b}\u{202e}\u{2028}\u{2060}\u{3164}\
                      \u{e000}\u{fe0f}\u{feff}\u{e0041}\u{e0100}";
        assert_eq!(visible(hidden), hidden.escape_unicode().to_string());
        assert_eq!(visible(r#"très "日本" \n 🙂"#), r#"très "日本" \n 🙂"#);
    }
}
