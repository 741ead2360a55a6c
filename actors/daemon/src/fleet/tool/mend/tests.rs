use serde_json::Value;

use super::*;

fn mend_tool(tool: &RawValue) -> Result<(Box<RawValue>, Changes), String> {
    item(Exchange::ListTools, "t", tool, object(tool).unwrap())
}

/// What becomes of one member of a tool: `null` if it is removed, `None` if the tool is left out.
fn mended(member: &str, value: Value) -> Option<Value> {
    let mut tool = json!({ "name": "t", "inputSchema": { "type": "object" } });
    tool[member] = value;
    let (json, changes) = mend_tool(&raw(&tool)).ok()?;
    let mended: Value = serde_json::from_str(json.get()).unwrap();
    assert_eq!(changes.is_empty(), mended == tool, "{changes:?}");
    Some(mended[member].clone())
}

#[test]
fn a_sound_item_keeps_its_bytes() {
    let json = r##"{"name": "t", "x":1.50e3, "inputSchema":{"type":"object", "$defs":{"a b":{}},
        "properties":{"z":{"$ref":"#/$defs/a%20b"}, "$ref":{"default":{"$ref":"#/data"}}}}}"##;
    let (kept, changes) = mend_tool(serde_json::from_str(json).unwrap()).unwrap();
    assert_eq!((kept.get(), changes.len()), (json, 0));
}

#[test]
fn an_input_schema_with_one_meaning_is_corrected() {
    for (odd, mut sound) in [
        (json!(null), json!({})),
        (json!({ "type": ["null", "object"], "required": true }), json!({})),
        (
            json!({ "properties": [], "required": "a" }),
            json!({ "properties": {}, "required": ["a"] }),
        ),
        (
            json!({ "properties": { "a": true, "b": false, "c": { "$ref": "#/no", "title": "c" } } }),
            json!({ "properties": { "a": {}, "b": { "not": {} }, "c": { "title": "c" } } }),
        ),
    ] {
        sound["type"] = "object".into();
        assert_eq!(mended("inputSchema", odd), Some(sound));
    }
}

#[test]
fn a_tool_whose_arguments_are_unknown_is_left_out() {
    let deep = (0..MAX_DEPTH).fold(json!({}), |inner, _| json!({ "not": inner }));
    for odd in
        [json!("text"), json!({ "type": "array" }), json!({ "properties": { "a": 1 } }), deep]
    {
        assert_eq!(mended("inputSchema", odd), None);
    }
}

#[test]
fn an_output_schema_is_removed_only_if_clients_cannot_compile_it() {
    let with = |id: Value| json!({ "type": "object", "properties": { "id": id } });
    let pattern = |pattern: &str| with(json!({ "pattern": pattern }));
    for sound in [r"^(?:[\w.+-]+|\p{L}{2,3}?)\.[a-z\-]$", r"(?<year>\d{4})-\d+"].map(pattern) {
        assert_eq!(mended("outputSchema", sound.clone()), Some(sound));
    }
    let patterns = [r"(?P<a>b)", r"(?i)a", r"a\Z", r"[\w-.]", r"a\-b", "{name}", "[a"].map(pattern);
    let others = [json!({ "type": "int" }), json!({ "items": { "$ref": "other.json" } })].map(with);
    for odd in patterns.into_iter().chain(others).chain([json!({ "type": "array" })]) {
        assert_eq!(mended("outputSchema", odd.clone()), Some(Value::Null), "{odd}");
    }
}

#[test]
fn a_time_needs_its_offset() {
    assert!(["2025-01-12T15:00:58Z", "2025-01-12T15:00:58.25-03:30"].into_iter().all(is_time));
    assert!(
        !["2025-01-12T15:00:58", "2025-01-12", "2025-02-30T00:00:00Z"].into_iter().any(is_time)
    );
}
