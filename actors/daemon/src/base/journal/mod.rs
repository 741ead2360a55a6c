//! The log on disk: JSON lines under `logs/` in the state folder.
//!
//! Actors' lines, calls and containers' output are three streams. Each has its own size limit, so
//! one cannot evict the lines of another. A stream is a series of numbered files, its *segments*. A
//! segment is never renamed, so a reader can follow the writer without being notified. The first
//! segment holds the lines that were kept from evicted ones.

mod reader;
mod record;
mod share;
mod stream;
#[cfg(test)]
mod tests;
mod writer;

pub use self::reader::Reader;
pub use self::record::{Author, Level, Line, Record};
pub use self::writer::Writer;

/// The `tracing` target of an event whose message is a line that a container printed.
pub const OUTPUT: &str = "purser::output";

/// The `tracing` target of the line that each tool call gets.
pub const CALL: &str = "purser::call";
