//! What differs in the bodies of MCP's two generations.

use purser_wire::payload::mcp::McpError;
use purser_wire::tags::Exchange;
use serde::Serialize;
use serde_json::json;

use crate::raw::Object;
use crate::{CallOptions, Capabilities, notice, task};

pub(crate) const NEW_VERSION: &str = "2026-07-28";
pub(crate) const OLD_VERSION: &str = "2025-11-25";
pub(crate) const VERSIONS: [&str; 5] =
    [NEW_VERSION, OLD_VERSION, "2025-06-18", "2025-03-26", "2024-11-05"];

pub(crate) const INPUT_REQUIRED: &str = "input_required";
pub(crate) const LISTEN: &str = "subscriptions/listen";
pub(crate) const SUBSCRIPTION_ID: &str = "io.modelcontextprotocol/subscriptionId";

const PROTOCOL_VERSION: &str = "io.modelcontextprotocol/protocolVersion";
const CLIENT_INFO: &str = "io.modelcontextprotocol/clientInfo";
const CLIENT_CAPABILITIES: &str = "io.modelcontextprotocol/clientCapabilities";
const LOG_LEVEL: &str = "io.modelcontextprotocol/logLevel";

const RESOURCE_NOT_FOUND: i64 = -32002;
pub(crate) const MISSING_CAPABILITY: i64 = -32021;
pub(crate) const UNSUPPORTED_VERSION: i64 = -32022;

/// A list that can change.
pub(crate) struct List {
    /// Its member among a server's capabilities.
    pub(crate) capability: &'static str,
    /// Its member in the filter of a `subscriptions/listen`.
    pub(crate) filter: &'static str,
    /// The notification of a change.
    pub(crate) changed: &'static str,
}

pub(crate) const LISTS: [List; 3] = [
    List { capability: "tools", filter: "toolsListChanged", changed: notice::TOOLS_CHANGED },
    List {
        capability: "resources",
        filter: "resourcesListChanged",
        changed: notice::RESOURCES_CHANGED,
    },
    List { capability: "prompts", filter: "promptsListChanged", changed: notice::PROMPTS_CHANGED },
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Generation {
    /// Up to 2025-11-25: a handshake, then requests.
    Old,
    /// From 2026-07-28: every request describes its client in `_meta`.
    New,
}

impl Generation {
    pub(crate) fn of(version: &str) -> Result<Self, McpError> {
        match version {
            NEW_VERSION => Ok(Self::New),
            _ if VERSIONS.contains(&version) => Ok(Self::Old),
            _ => Err(McpError {
                code: UNSUPPORTED_VERSION,
                message: "unsupported protocol version".into(),
                data: Some(json!({ "requested": version, "supported": VERSIONS })),
            }),
        }
    }

    /// Whether this generation has the exchange's method.
    pub(crate) fn has(self, exchange: Exchange) -> bool {
        match exchange {
            Exchange::TaskResult | Exchange::ListTasks => self == Self::Old,
            Exchange::UpdateTask => self == Self::New,
            _ => true,
        }
    }

    /// Puts a result into this generation's form. It is marked as not to be cached, whatever the
    /// server said: it depends on who asks, and a tool can be replaced at any time.
    pub(crate) fn shape_result<'a>(self, result: Object<'a>, cacheable: bool) -> Object<'a> {
        match self {
            Self::Old => result,
            Self::New if cacheable => {
                self.shape_result(result, false).with("ttlMs", &0).with("cacheScope", "private")
            }
            Self::New if task::is_new_form(&result) => result,
            Self::New => result.with("resultType", "complete"),
        }
    }

    pub(crate) fn shape_error(self, mut error: McpError) -> McpError {
        if self == Self::New && error.code == RESOURCE_NOT_FOUND {
            error.code = McpError::INVALID_PARAMS;
        }
        error
    }
}

/// How Purser names itself, as a client and as a server.
pub(crate) fn implementation() -> impl Serialize {
    json!({ "name": "purser", "version": env!("CARGO_PKG_VERSION") })
}

/// Adds the description of the client that a new server needs in every request.
pub(crate) fn add_client_meta(params: &mut Object, options: CallOptions) {
    edit_meta(params, |meta| {
        meta.set(PROTOCOL_VERSION, NEW_VERSION);
        meta.set(CLIENT_INFO, &implementation());
        meta.set(CLIENT_CAPABILITIES, &options.capabilities.to_json());
        match options.log {
            Some(level) => meta.set(LOG_LEVEL, &level),
            None => meta.remove(LOG_LEVEL),
        }
    });
}

/// Removes a new client's description of itself from `_meta`, and returns it. `None` if there is none.
pub(crate) fn take_client_meta(
    params: &mut Object,
) -> Result<Option<(Generation, CallOptions)>, McpError> {
    let Some(meta) = params.object("_meta") else { return Ok(None) };
    let Some(version) = meta.get::<String>(PROTOCOL_VERSION) else { return Ok(None) };
    let generation = Generation::of(&version)?;
    let capabilities = meta.object(CLIENT_CAPABILITIES).as_ref().map(Capabilities::of);
    if generation == Generation::New && capabilities.is_none() {
        return Err(missing_client_meta());
    }
    let (capabilities, log) = (capabilities.unwrap_or_default(), meta.get(LOG_LEVEL));
    edit_meta(params, |meta| {
        for name in [PROTOCOL_VERSION, CLIENT_INFO, CLIENT_CAPABILITIES, LOG_LEVEL] {
            meta.remove(name);
        }
    });
    Ok(Some((
        generation,
        CallOptions { capabilities, log, stateless: true, ..CallOptions::default() },
    )))
}

pub(crate) fn missing_client_meta() -> McpError {
    let message = format!(
        "MCP {NEW_VERSION} needs `{PROTOCOL_VERSION}` and `{CLIENT_CAPABILITIES}` in _meta"
    );
    McpError::new(McpError::INVALID_PARAMS, message)
}

/// A new server's result in the old form. A task stays as it is, if the caller accepts tasks.
pub(crate) fn to_old_result(
    mut result: Object<'_>,
    exchange: Exchange,
    takes_tasks: bool,
) -> Result<Object<'_>, McpError> {
    let is_new_task = exchange == Exchange::CallTool && task::is_new_form(&result);
    if takes_tasks && (is_new_task || exchange == Exchange::GetTask) {
        return Ok(result);
    }
    if let Some(kind) = result.get::<String>("resultType").filter(|kind| kind != "complete") {
        let message = format!("the server's result is `{kind:.40}`, which Purser does not relay");
        return Err(McpError::internal(message));
    }
    for name in ["resultType", "ttlMs", "cacheScope"] {
        result.remove(name);
    }
    Ok(result)
}

/// Changes `_meta`, which is left out when it ends up empty.
pub(crate) fn edit_meta(body: &mut Object, edit: impl FnOnce(&mut Object)) {
    let mut meta = body.object("_meta").unwrap_or_default();
    edit(&mut meta);
    match (!meta.is_empty()).then(|| meta.to_raw()) {
        Some(meta) => body.set("_meta", &meta),
        None => body.remove("_meta"),
    }
}
