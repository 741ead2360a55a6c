//! How fast a program's output travels. A proxy keeps to this, and the daemon holds it to it.

use std::time::Duration;

/// A longer line is cut.
pub const MAX_LINE: usize = 8 << 10;

const LINES_A_SECOND: u32 = 2000;
const BYTES_A_SECOND: u32 = 512 << 10;

/// The time that a line takes up.
pub fn time_for(line: &str) -> Duration {
    let (second, bytes) = (Duration::from_secs(1), line.len().min(MAX_LINE) as u32);
    (second / LINES_A_SECOND).max(second * bytes / BYTES_A_SECOND)
}
