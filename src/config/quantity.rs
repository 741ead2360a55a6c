//! Parses sizes, times and counts, such as `512MiB` and `1h30m`.

use std::num::NonZeroUsize;
use std::time::Duration;

use bytesize::ByteSize;

use super::error::Checked;
use super::node::Node;

/// A longer time could overflow when it is added to an `Instant`.
const LONGEST_TIME: Duration = Duration::from_secs(10 * 366 * 24 * 60 * 60);
/// The kernel's own limit on process ids.
const MOST_PIDS: u64 = 1 << 22;

/// A size in bytes. Every unit is binary, as in Docker, however it is spelt.
pub(super) fn size(node: &Node, least: ByteSize) -> Checked<u64> {
    let text = node.scalar()?.trim().to_lowercase();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let binary = match unit.trim_end_matches('b').trim_end_matches('i') {
        "" => format!("{number}b"),
        prefix => format!("{number}{prefix}ib"),
    };
    let size = binary.parse::<ByteSize>().ok().filter(|size| *size < ByteSize::eib(1));
    let size = size.ok_or_else(|| node.expected("a size, as in \"512MiB\" or \"1.5g\""))?;
    if size < least {
        let remedy = format!("give at least {least}, with a unit, as in \"512MiB\"");
        return Err(node.problem(format!("{size} is too little to run in"), remedy));
    }
    Ok(size.as_u64())
}

/// A length of time, which may be zero.
pub(super) fn time(node: &Node) -> Checked<Duration> {
    // humantime reads a capital M as months, but here it should mean minutes.
    let text = node.scalar()?.trim().to_lowercase();
    if text.parse::<f64>().is_ok_and(|number| number.is_finite() && number > 0.0) {
        let remedy = format!(
            "write \"{text}s\" for seconds, \"{text}m\" for minutes or \"{text}ms\" for milliseconds"
        );
        return Err(node.problem(format!("{text} has no unit"), remedy));
    }
    let time = humantime::parse_duration(&text).ok().filter(|time| *time <= LONGEST_TIME);
    time.ok_or_else(|| node.expected("a time of up to ten years, as in \"90s\" or \"1h30m\""))
}

/// A length of time that must not be zero.
pub(super) fn time_limit(node: &Node) -> Checked<Duration> {
    match time(node)? {
        Duration::ZERO => Err(node.problem(
            "a limit of zero leaves no time at all",
            "give a longer time, or remove the key for the default",
        )),
        time => Ok(time),
    }
}

pub(super) fn cpus(node: &Node) -> Checked<f64> {
    let cpus = node.scalar()?.trim().parse().ok().filter(|cpus| (0.01..=4096.0).contains(cpus));
    cpus.ok_or_else(|| node.expected("a number of cores from 0.01 to 4096, as in 2 or 0.5"))
}

/// The minimum is 4 because the limit also counts threads and the proxy.
pub(super) fn pids(node: &Node) -> Checked<u64> {
    let pids = node.scalar()?.trim().parse().ok().filter(|pids| (4..=MOST_PIDS).contains(pids));
    pids.ok_or_else(|| {
        node.expected(format!("a number of processes and threads from 4 to {MOST_PIDS}"))
    })
}

pub(super) fn threads(node: &Node) -> Checked<NonZeroUsize> {
    let threads = node.scalar()?.trim().parse().ok().filter(|it: &NonZeroUsize| it.get() <= 1024);
    threads.ok_or_else(|| node.expected("a number of threads from 1 to 1024"))
}

pub(super) fn port(text: &str) -> Option<u16> {
    text.parse().ok().filter(|port| *port != 0)
}
