//! The times in a login. A refresh rewrites each in the form that its program uses.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde_json::Value;

/// A smaller number of seconds is a duration, since as a date it would be no later than 2001.
const EARLIEST_DATE: f64 = 1e9;
/// A larger date is in milliseconds, since in seconds it is after the year 5000.
const LATEST_DATE: f64 = 1e11;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Meaning {
    /// When the tokens were issued.
    Issued,
    /// For how many seconds the access token is valid.
    Lifetime,
    /// When the access token expires.
    Expiry,
    RefreshLifetime,
    RefreshExpiry,
}

impl Meaning {
    /// `name` has only lower-case letters and digits.
    pub(super) fn of(name: &str, value: &Value) -> Option<Self> {
        let strip = |prefixes: &[&str]| prefixes.iter().find_map(|it| name.strip_prefix(it));
        let of_refresh = strip(&["refreshtoken", "refresh"]);
        let name = of_refresh.or(strip(&["accesstoken", "access", "token"])).unwrap_or(name);
        let units = ["timestamp", "millis", "date", "time", "unix", "utc", "ms"];
        let name = units.iter().find_map(|unit| name.strip_suffix(unit)).unwrap_or(name);
        let is_length = number(value).is_some_and(|it| (60.0..EARLIEST_DATE).contains(&it));
        let (lifetime, expiry) = match of_refresh {
            Some(_) => (Self::RefreshLifetime, Self::RefreshExpiry),
            None => (Self::Lifetime, Self::Expiry),
        };
        match name {
            _ if value.is_boolean() || value.is_object() || value.is_array() => None,
            "expiresin" => Some(lifetime),
            "expires" if is_length => Some(lifetime),
            "expiresat" | "expireson" | "expireat" | "expires" | "expiry" | "expiration"
            | "expire" | "exp" => Some(expiry),
            "lastrefresh" | "refreshedat" | "obtainedat" | "issuedat" | "createdat" => {
                Some(Self::Issued)
            }
            _ => None,
        }
    }
}

/// A number, which may be in a string.
pub(super) fn number(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| value.as_str()?.parse().ok()).filter(|it: &f64| it.is_finite())
}

/// The seconds since 1970.
pub(super) fn seconds(time: SystemTime) -> f64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}

/// The seconds since 1970 of a date that is in seconds or in milliseconds.
pub(super) fn date_in_seconds(date: f64) -> f64 {
    if date > LATEST_DATE { date / 1000.0 } else { date }
}

/// `seconds` in the form of `old`, which is the present value of the field `name`.
pub(super) fn write(seconds: f64, meaning: Meaning, name: &str, old: &Value) -> Value {
    let is_date = !matches!(meaning, Meaning::Lifetime | Meaning::RefreshLifetime);
    let seconds = seconds.clamp(0.0, LATEST_DATE);
    let is_millis = match number(old) {
        Some(date) if date >= EARLIEST_DATE => date > LATEST_DATE,
        // The old value does not show its unit. Such names are typical of JavaScript programs, which
        // use milliseconds.
        _ => name.contains(char::is_uppercase) || ["expires", "expiry_date"].contains(&name),
    };
    let count = (seconds * if is_date && is_millis { 1000.0 } else { 1.0 }) as u64;
    match old.as_str() {
        Some(text) if is_date && number(old).is_none() => like_date(seconds as u64, text).into(),
        Some(_) => count.to_string().into(),
        None => count.into(),
    }
}

/// The time in UTC, with the separator and the kind of zone that `old` has.
fn like_date(seconds: u64, old: &str) -> String {
    let date = humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs(seconds));
    let zone = match old.get("2027-01-02T".len()..) {
        Some(time) if time.contains(['+', '-']) => "+00:00",
        Some(time) if !time.ends_with('Z') => "",
        _ => "Z",
    };
    let separator = if old.get(10..11) == Some(" ") { " " } else { "T" };
    date.to_string().replace('Z', zone).replace('T', separator)
}
