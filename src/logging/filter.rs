//! Decides which events and spans are logged.

use purser_daemon::journal::OUTPUT;
use tracing::{Level, Metadata};
use tracing_subscriber::filter::{ParseError, Targets};

pub(super) struct Filter(Targets);

impl Filter {
    /// `level` applies to every target that `rust_log` does not name.
    pub(super) fn new(level: Level, rust_log: &str) -> Result<Self, ParseError> {
        let directives = rust_log.split(',').map(str::trim).filter(|it| !it.is_empty());
        // Of two directives for the same target, the later wins.
        let directives: Vec<_> = [level.as_str()].into_iter().chain(directives).collect();
        directives.join(",").parse().map(Self)
    }

    pub(super) fn admits(&self, metadata: &Metadata<'_>) -> bool {
        let (target, level) = (metadata.target(), metadata.level());
        let is_asked_for = self.0.would_enable(target, level);
        if !is_ours(target) {
            // At levels more verbose than warn, libraries print payloads, and payloads hold secrets.
            return metadata.is_event() && *level <= Level::WARN && is_asked_for;
        }
        // Spans stay enabled at any level, because a warning takes its agent's and tool's names
        // from them.
        is_asked_for || target == OUTPUT || (metadata.is_span() && *level <= Level::INFO)
    }

    /// Whether containers' output goes to the console as well as to the journal.
    pub(super) fn shows_output(&self) -> bool {
        self.0.would_enable(OUTPUT, &Level::DEBUG)
    }
}

pub(super) fn is_ours(target: &str) -> bool {
    target.starts_with("purser")
}
