//! When an agent is sent a message without anyone asking.

use std::str::FromStr;

use croner::parser::{CronParser, FixedTimeRule};
use jiff::Timestamp;
use jiff::tz::TimeZone;

/// An `[[agents.NAME.schedule]]` table.
#[derive(Clone, Debug, PartialEq)]
pub struct Schedule {
    pub cron: Cron,
    pub timezone: TimeZone,
    pub message: String,
    /// Each message starts a new conversation.
    pub is_new: bool,
}

impl Schedule {
    /// The first time after `time` at which the message is due.
    pub fn next_after(&self, time: Timestamp) -> Option<Timestamp> {
        let time = time.to_zoned_datetime(self.timezone.clone());
        Some(self.cron.0.find_next_occurrence(&time, false).ok()?.timestamp())
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Cron(croner::Cron);

#[derive(Debug, thiserror::Error)]
#[error("{0}; write minute, hour, day, month and weekday, as in \"0 3 * * MON-FRI\"")]
pub struct InvalidCron(String);

impl Cron {
    pub(crate) fn as_str(&self) -> &str {
        self.0.as_str()
    }
}

impl FromStr for Cron {
    type Err = InvalidCron;

    fn from_str(text: &str) -> Result<Self, InvalidCron> {
        // This rule handles daylight saving changes as standard cron does.
        let parser = CronParser::builder().fixed_time_rule(FixedTimeRule::NoWildcard).build();
        let cron = parser.parse(text).map_err(|error| InvalidCron(error.to_string()))?;
        match cron.find_next_occurrence(&Timestamp::now().to_zoned_datetime(TimeZone::UTC), false) {
            Ok(_) => Ok(Self(cron)),
            Err(_) => Err(InvalidCron("no date matches this".to_owned())),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_that_the_clocks_skip_or_repeat_is_due_once() {
        let schedule = Schedule {
            cron: "30 2 * * *".parse().unwrap(),
            timezone: TimeZone::get("Europe/Berlin").unwrap(),
            message: String::new(),
            is_new: false,
        };
        let next = |time: &str| schedule.next_after(time.parse().unwrap()).unwrap().to_string();
        assert_eq!(next("2027-03-27T12:00:00Z"), "2027-03-28T01:00:00Z");
        assert_eq!(next("2027-10-30T12:00:00Z"), "2027-10-31T00:30:00Z");
        assert_eq!(next("2027-10-31T00:30:00.25Z"), "2027-11-01T01:30:00Z");
    }

    #[test]
    fn a_date_that_never_comes_is_refused() {
        assert!("0 0 31 2 *".parse::<Cron>().unwrap_err().to_string().starts_with("no date"));
    }
}
