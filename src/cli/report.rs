//! What `import`, `connect` and `disconnect` did with each server.

use std::fmt::Display;
use std::path::Path;

use anyhow::Result;
use serde::Serialize;

use super::output;
use crate::logging::printable;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Status {
    Added,
    Present,
    Skipped,
    Replaced,
    Restored,
    Removed,
    Kept,
}

#[derive(Serialize)]
pub(super) struct Row {
    server: String,
    pub(super) status: Status,
    reason: Option<String>,
    /// The project that Claude Code lists the server for.
    #[serde(skip_serializing_if = "Option::is_none")]
    project: Option<String>,
    /// The client's file, where a command reads several.
    #[serde(skip_serializing_if = "Option::is_none")]
    file: Option<String>,
}

impl Row {
    pub(super) fn new(server: &str, project: Option<&Path>, status: Status) -> Self {
        let project = project.map(|folder| folder.display().to_string());
        Self { server: server.into(), status, reason: None, project, file: None }
    }

    pub(super) fn in_file(self, file: &str) -> Self {
        Self { file: Some(file.into()), ..self }
    }

    pub(super) fn because(self, reason: impl Display) -> Self {
        Self { reason: Some(reason.to_string()), ..self }
    }
}

/// Prints the rows as JSON, or a line for each and then `summary`.
pub(super) fn print(rows: &[Row], summary: &str, json: bool) -> Result<()> {
    if json {
        output::note(summary);
        return output::json(&rows);
    }
    for Row { server, status, reason, project, .. } in rows {
        let status = format!("{status:?}").to_lowercase();
        let project = project.as_ref().map(|it| format!(" of {it}")).unwrap_or_default();
        let reason = reason.as_ref().map(|it| format!(": {it}")).unwrap_or_default();
        output::line(printable(&format!("{status:9}{server}{project}{reason}")))?;
    }
    output::line(summary)
}
