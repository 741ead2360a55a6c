//! The notifications that Purser acts on, as `{"method","params"?}`.

use bytes::Bytes;

use crate::raw::Object;

/// A larger notification is dropped, so that what is kept for slow listeners is bounded in bytes.
pub const MAX_NOTIFICATION: usize = 256 << 10;

/// The list of tools has changed.
pub const TOOLS_CHANGED: &str = "notifications/tools/list_changed";
/// The list of resources, or of their templates, has changed.
pub const RESOURCES_CHANGED: &str = "notifications/resources/list_changed";
/// The list of prompts has changed.
pub const PROMPTS_CHANGED: &str = "notifications/prompts/list_changed";
/// The notifications of all three lists.
pub const LIST_CHANGES: [&str; 3] = [TOOLS_CHANGED, RESOURCES_CHANGED, PROMPTS_CHANGED];
/// A client's roots have changed.
pub const ROOTS_CHANGED: &str = "notifications/roots/list_changed";
/// A subscribed resource has changed.
pub const UPDATED: &str = "notifications/resources/updated";
/// A subscription is in place.
pub const ACKNOWLEDGED: &str = "notifications/subscriptions/acknowledged";
/// A log message.
pub const LOG: &str = "notifications/message";
/// How far a request has come.
pub const PROGRESS: &str = "notifications/progress";

/// A notification with no parameters.
pub fn bare(method: &str) -> Bytes {
    new(method, &Object::default())
}

/// A notification, or a question, which has the same form.
pub fn new(method: &str, params: &Object) -> Bytes {
    let mut notification = Object::default().with("method", method);
    if !params.is_empty() {
        notification.set("params", &params.to_raw());
    }
    notification.to_bytes()
}

/// Sent to a listener that has missed notifications. It says that every list has changed, so that
/// the listener fetches them again.
pub fn missed() -> Vec<Bytes> {
    LIST_CHANGES.map(bare).into()
}

/// A notification's method.
pub fn method(notification: &[u8]) -> Option<String> {
    Object::parse(notification)?.get("method")
}
