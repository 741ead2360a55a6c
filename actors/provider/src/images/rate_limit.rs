//! Remembers which registries have asked for a pause in requests.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use reqwest::header::RETRY_AFTER;
use reqwest::{Response, StatusCode};

use super::ImageError;

/// The longest that one request waits in total. After that, the request fails without being sent.
pub(super) const PATIENCE: Duration = Duration::from_secs(30);

/// The pause after a 429 with no valid `Retry-After`.
const USUAL_PAUSE: Duration = Duration::from_secs(60);
const LEAST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(60 * 60);

/// The end of each registry's pause.
#[derive(Default)]
pub(super) struct RateLimits(Mutex<HashMap<String, Instant>>);

impl RateLimits {
    /// Waits until the registry may be asked, and takes that time from `patience`.
    pub(super) async fn wait(
        &self,
        registry: &str,
        patience: &mut Duration,
    ) -> Result<(), ImageError> {
        while let Some(left) = self.left(registry) {
            *patience = patience.checked_sub(left).ok_or_else(|| ImageError::RateLimited {
                registry: registry.to_owned(),
                seconds: left.as_secs() + 1,
            })?;
            tokio::time::sleep(left).await;
        }
        Ok(())
    }

    /// Returns whether the response asks for a pause.
    pub(super) fn note(&self, registry: &str, response: &Response) -> bool {
        let named = response.headers().get(RETRY_AFTER).and_then(|it| it.to_str().ok());
        let Some(pause) = pause(response.status(), named, SystemTime::now()) else { return false };
        let (mut pauses, now) = (self.pauses(), Instant::now());
        pauses.retain(|_, end| *end > now);
        let end = pauses.entry(registry.to_owned()).or_insert(now);
        *end = (*end).max(now + pause);
        true
    }

    fn left(&self, registry: &str) -> Option<Duration> {
        self.pauses().get(registry)?.checked_duration_since(Instant::now())
    }

    fn pauses(&self) -> MutexGuard<'_, HashMap<String, Instant>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// `Retry-After` is a number of seconds, or a date.
fn pause(status: StatusCode, retry_after: Option<&str>, now: SystemTime) -> Option<Duration> {
    let named = retry_after.and_then(|text| {
        let date = || httpdate::parse_http_date(text).ok();
        let until = |date: SystemTime| date.duration_since(now).unwrap_or_default();
        text.parse().ok().map(Duration::from_secs).or_else(|| date().map(until))
    });
    let pause = match status {
        StatusCode::TOO_MANY_REQUESTS => named.unwrap_or(USUAL_PAUSE),
        StatusCode::SERVICE_UNAVAILABLE => named?,
        _ => return None,
    };
    Some(pause.clamp(LEAST_PAUSE, LONGEST_PAUSE))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pause_is_read_from_seconds_or_a_date_and_is_neither_zero_nor_endless() {
        for (status, header, seconds) in [
            (429, Some("7"), Some(7)),
            (503, Some("Thu, 01 Jan 1970 00:02:00 GMT"), Some(120)),
            (429, Some("0"), Some(1)),
            (429, Some("18446744073709551615"), Some(3600)),
            (429, Some("soon"), Some(60)),
            (503, None, None),
            (200, Some("7"), None),
        ] {
            let found = pause(status.try_into().unwrap(), header, SystemTime::UNIX_EPOCH);
            assert_eq!(found, seconds.map(Duration::from_secs), "{status} {header:?}");
        }
    }
}
