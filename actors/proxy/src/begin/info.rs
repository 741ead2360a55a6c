//! Reads the image's `/DIVERGE.md`, which describes the image and its arguments.

use bytes::Bytes;
use purser_wire::payload::begin::Description;
use purser_wire::payload::{Failure, tagged, tagged_json};
use rustix::fs::{CWD, OFlags};
use serde_json::value::RawValue;

use crate::file::{ReadError, read_text};

const PATH: &str = "/DIVERGE.md";

/// The answer of the info channel. The file is read again for each request.
pub(super) fn answer() -> Bytes {
    let description = match read_text(CWD, PATH, OFlags::empty()) {
        Err(ReadError::Missing) => return tagged(1, &[]),
        Err(error) => Err(error.to_string()),
        Ok(text) => parse(&text),
    };
    match description {
        Ok(description) => tagged_json(0, &description),
        Err(problem) => tagged_json(2, &Failure::new("program", format!("{PATH} {problem}"))),
    }
}

fn parse(text: &str) -> Result<Description, String> {
    let fenced = text.strip_prefix("---\n").and_then(|rest| {
        rest.split_once("\n---\n").or_else(|| Some((rest.strip_suffix("\n---")?, "")))
    });
    let (schema, body) =
        fenced.ok_or("must start with a schema between two lines of `---` that end in LF")?;
    let schema: Box<RawValue> = serde_json::from_str(schema)
        .map_err(|error| format!("has a schema that is not JSON: {error}"))?;
    if !schema.get().starts_with('{') {
        return Err("has a schema that is not a JSON object".into());
    }
    Ok(Description { schema, body: body.into() })
}

#[cfg(test)]
mod tests {
    use super::parse;

    #[test]
    fn the_body_is_all_that_follows_the_second_fence() {
        assert_eq!(parse("---\n{}\n---\n\r\n# A\n---\n").unwrap().body, "\r\n# A\n---\n");
        assert_eq!(parse("---\n{}\n---").unwrap().body, "");
    }

    #[test]
    fn other_fences_and_schemas_are_errors() {
        for text in
            ["# A", "---\r\n{}\r\n---\r\n", "---\n{}\n", "---\n[]\n---\n", "---\na: b\n---\n"]
        {
            assert!(parse(text).is_err(), "{text:?}");
        }
    }
}
