//! What pasting from a web page or a chat does to a file, which a parser's error does not name.

/// The remedy for a line that does not parse, if it shows such a trace.
pub(crate) fn remedy(line: &str) -> Option<&'static str> {
    if line.trim_start().starts_with("```") {
        Some("remove the lines of ``` that came with it from a README")
    } else if line.contains(|c: char| c.is_whitespace() && !c.is_ascii()) {
        Some("replace the no-break or other special spaces in this line with plain ones")
    } else if line.contains(['“', '”', '‘', '’']) {
        Some("replace the curly quotes in this line with straight quotes")
    } else {
        None
    }
}
