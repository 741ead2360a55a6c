//! Mistakes that come from pasting out of a web page or a chat. Parsers do not explain them.

/// The remedy for a line that does not parse, if it has such a mistake.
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
