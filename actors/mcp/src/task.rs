//! Tasks: calls whose result is fetched later. Unlike other messages, those about a task keep the
//! form of the client's generation until they reach the [client](crate::client).
//!
//! | | Old generation | New generation |
//! |---|---|---|
//! | A call becomes a task | if it has `task` | if its client declares [`EXTENSION`] and the server chooses |
//! | The call's result | `{"task":{…}}` | the task, with `"resultType":"task"` |
//! | The outcome | `tasks/result`, which waits | `result` or `error` in `tasks/get` |
//! | Questions | come during `tasks/result` | `inputRequests` in `tasks/get`, then `tasks/update` |

use std::time::Duration;

use bytes::Bytes;
use purser_wire::payload::mcp::McpError;
use serde_json::json;

use crate::generation::MISSING_CAPABILITY;
use crate::raw::Object;

pub(crate) const EXTENSION: &str = "io.modelcontextprotocol/tasks";
/// The member of `_meta` with which an old server says which task a message is about.
pub(crate) const RELATED: &str = "io.modelcontextprotocol/related-task";
pub(crate) const RESULT_TYPE: &str = "task";

pub const ID: &str = "taskId";

/// What Purser needs to know of a task, in either generation.
#[derive(Debug, PartialEq)]
pub struct Task {
    pub id: String,
    /// How long the server keeps it. `None` means no limit.
    pub ttl: Option<Duration>,
    /// It has ended, and the client has no outcome left to fetch.
    pub is_settled: bool,
}

impl Task {
    /// The task that a call has made, if its result is one.
    pub fn made_by(result: &[u8]) -> Option<Self> {
        let result = Object::parse(result)?;
        if is_new_form(&result) { Self::read(&result) } else { Self::read(&result.object("task")?) }
    }

    /// Reads the answer to `tasks/get`.
    pub fn read(task: &Object) -> Option<Self> {
        let has_outcome = task.raw("result").or(task.raw("error")).is_some();
        Some(Self {
            id: task.get(ID)?,
            ttl: task.get("ttlMs").or_else(|| task.get("ttl")).map(Duration::from_millis),
            is_settled: has_outcome || task.get("status") == Some("cancelled"),
        })
    }
}

/// Changes the id in a result that is a task, holds one or refers to one.
pub fn with_id(result: Bytes, id: &str) -> Bytes {
    fn replace(object: &mut Object, path: &[&str], id: &str) -> Option<()> {
        let Some((name, rest)) = path.split_first() else {
            object.raw(ID)?;
            object.set(ID, id);
            return Some(());
        };
        let mut inner = object.object(name)?;
        replace(&mut inner, rest, id)?;
        let inner = inner.to_raw();
        object.set(name, &inner);
        Some(())
    }
    let changed = Object::parse(&result).map(|mut object| {
        for path in [&[][..], &["task"], &["_meta", RELATED]] {
            replace(&mut object, path, id);
        }
        object.to_bytes()
    });
    changed.unwrap_or(result)
}

/// Whether a call's result is a task of the new generation.
pub(crate) fn is_new_form(result: &Object) -> bool {
    result.get("resultType") == Some(RESULT_TYPE)
}

pub(crate) fn missing_extension() -> McpError {
    McpError {
        code: MISSING_CAPABILITY,
        message: format!("the client must declare the extension `{EXTENSION}`"),
        data: Some(json!({ "requiredCapabilities": { "extensions": { EXTENSION: {} } } })),
    }
}
