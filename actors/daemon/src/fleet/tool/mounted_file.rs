//! Explains the error that a program gets when it renames a file over a single-file mount. The kernel
//! says only that the file is busy.

use purser_wire::payload::fuse::FileKind;
use purser_wire::payload::json;
use purser_wire::payload::mcp::Answer;
use purser_wire::payload::sandbox::{VolumeSource, single_file_advice};
use serde_json::{Value, json};

use super::definition::Definition;
use crate::base::config::ToolConfig;

/// A longer result is not searched.
const LONGEST_ERROR: usize = 8 << 10;

/// Adds the remedy to such an error. Every other answer stays as it is.
pub(super) fn explain(answer: Answer, definition: &Definition) -> Answer {
    let Definition::Listed(tool) = definition else { return answer };
    match answer {
        Ok(result) => Ok(explained(&result, tool).map_or(result, |it| json(&it))),
        Err(mut error) => {
            error.message.extend(advice(&error.message, tool).map(|it| format!("; {it}")));
            Err(error)
        }
    }
}

fn explained(result: &[u8], tool: &ToolConfig) -> Option<Value> {
    let text = str::from_utf8(Some(result).filter(|it| it.len() <= LONGEST_ERROR)?).ok()?;
    let advice = format!("Purser: {}", advice(text, tool)?);
    let mut result = serde_json::from_str(text).ok().filter(|it: &Value| it["isError"] == true)?;
    result["content"].as_array_mut()?.push(json!({ "type": "text", "text": advice }));
    Some(result)
}

fn advice(error: &str, tool: &ToolConfig) -> Option<String> {
    if !error.contains("resource busy") && !error.contains("Resource busy") {
        return None;
    }
    let volumes = tool.container.volumes.iter();
    let volumes = volumes.filter(|it| matches!(&it.source, VolumeSource::Host(it) if it.is_file()));
    let mounts = tool.mounts.iter().filter(|mount| mount.kind == FileKind::File);
    let mut files = volumes.map(|volume| &volume.path).chain(mounts.map(|mount| &mount.tool));
    files.find(|file| file.split().is_some_and(|it| error.contains(it.1))).map(single_file_advice)
}
