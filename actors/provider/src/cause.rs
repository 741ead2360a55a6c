//! Finds the cause in an HTTP client's chain of errors.

use std::error::Error;

/// Only the innermost error says what happened, such as "connection refused".
pub(crate) fn innermost<'a>(error: &'a (dyn Error + 'static)) -> &'a (dyn Error + 'static) {
    std::iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error)
}
