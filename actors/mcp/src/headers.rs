//! The headers of Streamable HTTP, and how text is encoded in them.

use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::header::{HeaderName, HeaderValue};

use crate::raw::Object;

pub const SESSION: HeaderName = HeaderName::from_static("mcp-session-id");
pub const VERSION: HeaderName = HeaderName::from_static("mcp-protocol-version");
pub(crate) const METHOD: HeaderName = HeaderName::from_static("mcp-method");
pub(crate) const NAME: HeaderName = HeaderName::from_static("mcp-name");
pub const LAST_EVENT: HeaderName = HeaderName::from_static("last-event-id");

pub(crate) const JSON: HeaderValue = HeaderValue::from_static("application/json");
pub(crate) const EVENT_STREAM: HeaderValue = HeaderValue::from_static("text/event-stream");

/// What `Mcp-Name` holds for a request, if its method has one.
pub(crate) fn name(method: &str, params: &Object) -> Option<String> {
    match method {
        "tools/call" | "prompts/get" => params.get("name"),
        "resources/read" => params.get("uri"),
        "tasks/get" | "tasks/update" | "tasks/cancel" => params.get(crate::task::ID),
        _ => None,
    }
}

/// Any text as a header's value: unchanged if it is plain ASCII, and otherwise in Base64.
pub(crate) fn encode(text: &str) -> HeaderValue {
    let is_plain = text.bytes().all(|byte| matches!(byte, b' '..=b'~'))
        && text.trim() == text
        && wrapped(text).is_none();
    let value =
        if is_plain { text } else { &format!("=?base64?{}?=", BASE64_STANDARD.encode(text)) };
    HeaderValue::from_str(value).expect("printable ASCII is a header value")
}

pub(crate) fn decode(value: &HeaderValue) -> Option<String> {
    let text = value.to_str().ok()?;
    match wrapped(text) {
        Some(base64) => String::from_utf8(BASE64_STANDARD.decode(base64).ok()?).ok(),
        None => Some(text.into()),
    }
}

fn wrapped(text: &str) -> Option<&str> {
    text.strip_prefix("=?base64?")?.strip_suffix("?=")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_text_survives_a_header() {
        assert_eq!(encode("file:///a b"), "file:///a b");
        assert_eq!(encode("é"), "=?base64?w6k=?=");
        for text in ["", " padded ", "a\r\nInjected: 1", "=?base64?w6k=?="] {
            assert_eq!(decode(&encode(text)).as_deref(), Some(text));
        }
    }
}
