//! An answer with which a server asks for a login, or for one with more scopes.

use hyper::header::{CONTENT_TYPE, HeaderMap, HeaderValue, WWW_AUTHENTICATE};
use hyper::{Response, StatusCode};
use purser_mcp::front::Body;
use purser_wire::payload::json;
use purser_wire::payload::mcp::McpError;

/// The server's request for a login, as an MCP error. The daemon adds the command that fixes it.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub(super) struct Challenged(McpError);

/// All of an answer's `WWW-Authenticate` headers, as one.
pub(crate) fn challenge(headers: &HeaderMap) -> String {
    let values = headers.get_all(WWW_AUTHENTICATE).iter().filter_map(|value| value.to_str().ok());
    Vec::from_iter(values).join(", ")
}

impl Challenged {
    /// `why` is the broker's reason, if the answer is the broker's own.
    pub(super) fn of(answer: &reqwest::Response, why: Option<&str>) -> Option<Self> {
        let (server, challenge) =
            (answer.url().origin().ascii_serialization(), challenge(answer.headers()));
        let (code, usual) = match answer.status() {
            StatusCode::UNAUTHORIZED => (McpError::NEEDS_LOGIN, "answered HTTP 401 Unauthorized"),
            StatusCode::FORBIDDEN if challenge.contains("insufficient_scope") => {
                (McpError::NEEDS_SCOPE, "wants more scopes for this than it was granted")
            }
            _ => return None,
        };
        let message = why.map_or_else(|| format!("{server} {usual}"), String::from);
        Some(Self(McpError { code, message, data: Some(challenge.into()) }))
    }

    pub(super) fn response(self) -> Response<Body> {
        let message = serde_json::json!({ "jsonrpc": "2.0", "id": null, "error": self.0 });
        let mut response = Response::new(json(&message).into());
        *response.status_mut() = StatusCode::UNAUTHORIZED;
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        response
    }
}
