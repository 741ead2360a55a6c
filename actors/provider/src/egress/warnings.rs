//! Keeps a container that is refused again and again from filling the log.

use std::collections::HashSet;
use std::time::{Duration, Instant};

const PERIOD: Duration = Duration::from_secs(60);
const MAX_LINES: usize = 20;

#[derive(Default)]
pub(super) struct Warnings {
    period_start: Option<Instant>,
    logged: HashSet<String>,
}

impl Warnings {
    /// What to log, if anything. A period gets each line once, and at most [`MAX_LINES`] lines,
    /// followed by one notice that there were more.
    pub(super) fn admit(&mut self, line: String, now: Instant) -> Option<String> {
        if self.period_start.is_none_or(|start| now >= start + PERIOD) {
            *self = Self { period_start: Some(now), logged: HashSet::new() };
        }
        if self.logged.len() > MAX_LINES || !self.logged.insert(line.clone()) {
            return None;
        }
        Some(match self.logged.len() {
            ..=MAX_LINES => line,
            _ => "more connections fail than are logged in a minute".to_owned(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_is_logged_once_a_period_and_a_flood_ends_in_one_notice() {
        let (mut warnings, start) = (Warnings::default(), Instant::now());
        let lines = (0..1000).map(|number| (number / 2).to_string());
        let logged: Vec<_> = lines.filter_map(|line| warnings.admit(line, start)).collect();
        assert_eq!(logged[..2], ["0", "1"]);
        assert_eq!(logged.len(), MAX_LINES + 1);
        assert!(logged[MAX_LINES].starts_with("more connections"));
        assert!(warnings.admit("0".into(), start + PERIOD).is_some());
    }
}
