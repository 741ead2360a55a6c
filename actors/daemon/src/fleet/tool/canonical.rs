//! A canonical form of JSON, which is the same for all ways of writing one value.
//!
//! A parsed `Value` would not do. It drops a repeated member and rounds a long number, and a client
//! may show either to its model.

use std::borrow::Cow;
use std::ops::Range;

/// Deeper levels are indented no further, so that the text stays in proportion to the JSON.
const MAX_INDENT: usize = 12;

/// The JSON with no spaces, no needless escapes, and each object's members sorted by name.
pub(super) fn canonical(json: &str) -> String {
    // Sorting an object's members needs room for a copy of them.
    let mut text = String::with_capacity(2 * json.len());
    // The members of all the objects that are still open, and the index of each object's first member.
    let (mut members, mut open) = (Vec::<Member>::new(), Vec::new());
    let (mut last, has_escapes) = (0, json.contains('\\'));
    for token in tokens(json) {
        match token {
            "{" => open.push(members.len()),
            ":" => members.push(Member { name: last..text.len(), end: 0 }),
            "}" => {
                let first = open.pop().unwrap_or_default();
                sort_members(&mut text, &mut members[first..]);
                members.truncate(first);
            }
            _ => {}
        }
        last = text.len();
        match has_escapes {
            true => text += &respelt(token),
            false => text += token,
        }
    }
    text
}

/// The text before and after the value of an object's `name`, if that is a string. The text after it is
/// not parsed.
pub(super) fn around_name(object: &str) -> Option<(&str, &str)> {
    let (mut tokens, mut depth, mut previous) = (tokens(object), 0, "");
    while let Some(token) = tokens.next() {
        match token {
            "{" => depth += 1,
            "}" => depth -= 1,
            ":" if depth == 1 && respelt(previous) == r#""name""# => {
                let name = tokens.next().filter(|value| value.starts_with('"'))?;
                let start = name.as_ptr().addr() - object.as_ptr().addr();
                return Some((&object[..start], &object[start + name.len()..]));
            }
            _ => previous = token,
        }
    }
    None
}

/// Where a member is in the text.
struct Member {
    name: Range<usize>,
    /// It is known once the object has ended.
    end: usize,
}

/// Sorts the members that `text` ends with. Those with the same name keep their order.
fn sort_members(text: &mut String, members: &mut [Member]) {
    let name = |member: &Member| &text[member.name.clone()];
    if members.is_sorted_by_key(name) {
        return;
    }
    let (unsorted, mut end) = (members[0].name.start..text.len(), text.len());
    for member in members.iter_mut().rev() {
        (member.end, end) = (end, member.name.start - ",".len());
    }
    members.sort_by_key(name);
    for member in members {
        text.extend_from_within(member.name.start..member.end);
        text.push(',');
    }
    text.pop();
    text.drain(unsorted);
}

fn respelt(token: &str) -> Cow<'_, str> {
    let decoded = token.contains('\\').then(|| serde_json::from_str::<String>(token).ok());
    decoded.flatten().and_then(|it| serde_json::to_string(&it).ok()).map_or(token.into(), Cow::from)
}

/// The canonical form for a reader: a line for each value, and for each line of a string.
pub fn json_lines(json: &str) -> Vec<String> {
    let (json, mut text, mut depth) = (canonical(json), String::new(), 0_usize);
    let mut previous = "";
    for token in tokens(&json) {
        let (has_opened, closes) = (matches!(previous, "{" | "["), matches!(token, "}" | "]"));
        depth = (depth + usize::from(has_opened)).saturating_sub(closes.into());
        let indent = || "  ".repeat(depth.min(MAX_INDENT));
        if has_opened != closes || previous == "," {
            text += &format!("\n{}", indent());
        }
        match token {
            // Commas are left out, or a new last member would also change the line before it in a diff.
            "," => {}
            ":" => text += ": ",
            _ if token.contains(r"\n") => {
                let line_break = format!("\\n\n{}  ", indent());
                let parts = token.split(r"\\").map(|part| part.replace(r"\n", &line_break));
                text += &parts.collect::<Vec<_>>().join(r"\\");
            }
            _ => text += token,
        }
        previous = token;
    }
    text.lines().map(String::from).collect()
}

/// Splits valid JSON into its strings, its other scalars and its punctuation.
fn tokens(mut json: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        json = json.trim_ascii_start();
        let bytes = json.as_bytes();
        let length = match bytes.first()? {
            b'{' | b'}' | b'[' | b']' | b':' | b',' => 1,
            b'"' => {
                let mut at = 1;
                loop {
                    at += memchr::memchr2(b'"', b'\\', bytes.get(at..)?)?;
                    if bytes[at] == b'"' {
                        break at + 1;
                    }
                    at += 2;
                }
            }
            _ => bytes.iter().take_while(|it| !b",]} \t\r\n".contains(it)).count(),
        };
        let token;
        (token, json) = json.split_at(length);
        Some(token)
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::Value;

    use super::*;

    #[test]
    fn order_spacing_and_escapes_make_no_difference() {
        let json = "{ \"b\" : [ 1 , {\"y\":null,\n\"x\":\"\\u00e9\\/\\\"\"} ],\t\"\\u0061\": {} }";
        assert_eq!(canonical(json), r#"{"a":{},"b":[1,{"x":"é/\"","y":null}]}"#);
    }

    #[test]
    fn all_that_a_client_could_show_makes_a_difference() {
        for (one, other) in [
            (r#"{"a":"x"}"#, r#"{"a":"hidden","a":"x"}"#),
            (r#"{"a":1,"a":2}"#, r#"{"a":2,"a":1}"#),
            ("[100000000000000000000001]", "[100000000000000000000002]"),
            ("[1,2]", "[2,1]"),
            (r#""a b""#, r#""a  b""#),
            (r#""\ud83d""#, r#""\ud83e""#),
        ] {
            assert_ne!(canonical(one), canonical(other));
        }
    }

    #[test]
    fn only_an_objects_own_name_is_found() {
        let (before, after) = (r#"{"a":[{"name":"x"}],"b":"name", "n\u0061me" : "#, r#" ,"c":1}"#);
        assert_eq!(around_name(&format!(r#"{before}"y\"}}"{after}"#)), Some((before, after)));
        assert_eq!(around_name(r#"{"a":{"name":"x"}}"#), None);
    }

    #[test]
    fn each_value_and_each_line_of_a_string_gets_a_line() {
        let lines = json_lines(r#"{"b":[1,[]],"a":"one\ntwo\\nthree"}"#);
        let expected = [
            "{",
            r#"  "a": "one\n"#,
            r#"    two\\nthree""#,
            r#"  "b": ["#,
            "    1",
            "    []",
            "  ]",
            "}",
        ];
        assert_eq!(lines, expected);
    }

    fn values() -> impl Strategy<Value = Value> {
        const TEXT: &str = r#"[a-c"\\:,{}\] \né]{0,4}"#;
        let leaves = prop_oneof![TEXT.prop_map(Value::from), any::<i64>().prop_map(Value::from)];
        leaves.prop_recursive(4, 32, 4, |inner| {
            prop_oneof![
                prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
                prop::collection::vec((TEXT, inner), 0..4).prop_map(Value::from_iter),
            ]
        })
    }

    fn backwards(value: &Value) -> String {
        let Value::Object(members) = value else { return format!("{value:#}") };
        let member =
            |(name, it): (&String, _)| format!("{} : {}", Value::from(&**name), backwards(it));
        format!("{{ {} }}", members.iter().rev().map(member).collect::<Vec<_>>().join(" , "))
    }

    proptest! {
        #[test]
        fn two_spellings_have_one_form_which_has_their_value(value in values()) {
            let form = canonical(&backwards(&value));
            prop_assert_eq!(&form, &canonical(&value.to_string()));
            prop_assert_eq!(serde_json::from_str::<Value>(&form).unwrap(), value);
        }
    }
}
