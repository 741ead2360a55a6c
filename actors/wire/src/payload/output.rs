//! The rate limit on a program's output. The proxy applies it, and the daemon enforces it again.

use std::time::Duration;

/// Longer lines are truncated to this many bytes.
pub const MAX_LINE: usize = 8 << 10;

const LINES_A_SECOND: u32 = 2000;
const BYTES_A_SECOND: u32 = 512 << 10;

/// How much of the rate limit a line uses, as the time to wait before the next line.
pub fn time_for(line: &str) -> Duration {
    let (second, bytes) = (Duration::from_secs(1), line.len().min(MAX_LINE) as u32);
    (second / LINES_A_SECOND).max(second * bytes / BYTES_A_SECOND)
}
