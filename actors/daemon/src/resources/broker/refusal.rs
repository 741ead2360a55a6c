//! The response that a program gets when the broker cannot serve its request.

use std::fmt::Display;

use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::{Response, StatusCode};
use purser_wire::payload::broker::ERROR_HEADER;

use super::body::{self, Body};

#[derive(Clone, Debug, thiserror::Error)]
#[error("{text}")]
pub(crate) struct Refusal {
    status: StatusCode,
    /// The cause and the remedy. The program reads it, so it must hold no value.
    text: String,
}

impl Refusal {
    pub(super) fn new(status: StatusCode, text: impl Display) -> Self {
        Self { status, text: text.to_string() }
    }

    pub(super) fn into_response(self) -> Response<Body> {
        let mut response = Response::new(body::full(format!("purser: {self}\n")));
        *response.status_mut() = self.status;
        let headers = response.headers_mut();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
        if let Ok(text) = self.text.replace(char::is_control, " ").try_into() {
            headers.insert(ERROR_HEADER, text);
        }
        response
    }
}
