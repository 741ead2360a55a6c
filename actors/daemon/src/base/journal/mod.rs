//! The log on disk: JSON lines under `logs/` in the state folder.
//!
//! Actors' lines, calls and containers' output are three streams, each with its own bound, so none
//! evicts a line of another. A stream is a row of numbered segments. Each keeps its number, which lets
//! a reader follow the writer without any word from it. The first holds what is left of all the
//! evicted ones.

mod reader;
mod record;
mod share;
mod stream;
#[cfg(test)]
mod tests;
mod writer;

pub use self::reader::Reader;
pub use self::record::{Level, Origin, Record};
pub use self::writer::Writer;

/// The `tracing` target of an event whose message is a line that a container printed.
pub const OUTPUT: &str = "purser::output";

/// The `tracing` target of the line that each tool call gets.
pub const CALL: &str = "purser::call";
