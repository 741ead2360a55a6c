//! Refuses responses in which an echoed value could not be found and masked. A program can ask a server
//! for such responses on purpose.

use hyper::body::{Body, Incoming};
use hyper::header::{CONTENT_ENCODING, CONTENT_RANGE, ETAG, LAST_MODIFIED, TRANSFER_ENCODING};
use hyper::{HeaderMap, Response, StatusCode};

use super::refusal::Refusal;
use super::route::Destination;

/// A page that repeats a request's head is smaller than this.
const LARGEST_PAGE: u64 = 1 << 20;

/// Fails if `response` cannot be masked. Call it for a request that carried a value.
pub(super) fn refuse(response: &Response<Incoming>, from: &Destination) -> Result<(), Refusal> {
    let (status, headers) = (response.status(), response.headers());
    let what = if response.body().is_end_stream() {
        return Ok(());
    } else if is_compressed(headers) {
        "a compressed body"
    } else if status == StatusCode::PARTIAL_CONTENT && is_part_of_page(headers) {
        "a part of a page"
    } else {
        return Ok(());
    };
    let why = format!(
        "{from} answered {status} with {what}, in which a secret cannot be masked; if the program \
         needs such answers, remove `hosts` from the secret"
    );
    Err(Refusal::new(StatusCode::BAD_GATEWAY, why))
}

pub(super) fn is_compressed(headers: &HeaderMap) -> bool {
    // Some servers put a character set in `Content-Encoding`.
    let plain = ["", "identity", "chunked", "none", "utf-8"].map(str::as_bytes);
    let mut codings =
        headers.get_all(CONTENT_ENCODING).iter().chain(headers.get_all(TRANSFER_ENCODING));
    codings.any(|coding| !plain.iter().any(|it| it.eq_ignore_ascii_case(coding.as_bytes())))
}

/// Whether a partial response may be part of a page that echoes the request, since a range can cut a
/// value in two. A response with a date or an ETag is a stored file, which echoes nothing.
fn is_part_of_page(headers: &HeaderMap) -> bool {
    if headers.contains_key(ETAG) || headers.contains_key(LAST_MODIFIED) {
        return false;
    }
    // Without this header, the body has several ranges.
    let Some(range) = headers.get(CONTENT_RANGE) else { return true };
    // A range in another unit has whole items, so it cannot cut a value.
    let Some(range) = range.to_str().ok().and_then(|it| it.strip_prefix("bytes ")) else {
        return false;
    };
    let numbers: Vec<u64> = range.split(['-', '/']).flat_map(str::parse).collect();
    !matches!(numbers[..], [first, last, size] if size > LARGEST_PAGE || (first, size) == (0, last.saturating_add(1)))
}
