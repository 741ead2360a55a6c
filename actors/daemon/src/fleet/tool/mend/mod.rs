//! Makes a listed item acceptable to strict clients. The official SDKs refuse a whole list for one
//! bad member of one item, and a merged list holds the items of every tool.
//!
//! A bad member is corrected if its meaning is clear, and removed if it is optional. Otherwise its item
//! is left out. A valid item is passed on byte for byte.

mod schema;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use purser_mcp::raw::Object;
use purser_wire::tags::Exchange;
use serde::Serialize;
use serde_json::json;
use serde_json::value::{RawValue, to_raw_value};

use self::Shape::*;

/// The JSON readers of Rust and of the Python SDK stop at 128 and at about 200 levels.
const MAX_DEPTH: usize = 120;

/// What a value must be.
#[derive(Clone, Copy)]
enum Shape {
    Text,
    Flag,
    Integer,
    /// A number from 0 to 1.
    Fraction,
    /// An RFC 3339 time with its offset.
    Time,
    OneOf(&'static [&'static str]),
    List(&'static Shape),
    /// An object with these required and optional members, and any others.
    Record(Members, Members),
    /// The `properties` of a schema.
    Properties,
    InputSchema,
    OutputSchema,
}

type Members = &'static [(&'static str, Shape)];

/// The required and the optional members of an object.
type Fields = (Members, Members);

const ICON: Shape = Record(
    &[("src", Text)],
    &[("mimeType", Text), ("sizes", List(&Text)), ("theme", OneOf(&["light", "dark"]))],
);
const ITEM: Fields = (
    &[("name", Text)],
    &[("title", Text), ("description", Text), ("icons", List(&ICON)), ("_meta", Record(&[], &[]))],
);
const HINTS: Members = &[
    ("title", Text),
    ("readOnlyHint", Flag),
    ("destructiveHint", Flag),
    ("idempotentHint", Flag),
    ("openWorldHint", Flag),
];
const EXECUTION: Members = &[("taskSupport", OneOf(&["required", "optional", "forbidden"]))];
const TOOL: Fields = (
    &[("inputSchema", InputSchema)],
    &[
        ("outputSchema", OutputSchema),
        ("annotations", Record(&[], HINTS)),
        ("execution", Record(&[], EXECUTION)),
    ],
);
const SCHEMA: Fields = (&[], &[("$schema", Text), ("required", List(&Text))]);
const ANNOTATIONS: Members = &[
    ("audience", List(&OneOf(&["user", "assistant"]))),
    ("priority", Fraction),
    ("lastModified", Time),
];
const RESOURCE: Fields =
    (&[], &[("mimeType", Text), ("size", Integer), ("annotations", Record(&[], ANNOTATIONS))]);
const ARGUMENT: Shape =
    Record(&[("name", Text)], &[("title", Text), ("description", Text), ("required", Flag)]);
const PROMPT: Fields = (&[], &[("arguments", List(&ARGUMENT))]);

/// A value's replacement, or `None` if it is valid. An error says why it is unusable.
type Verdict = Result<Option<Box<RawValue>>, String>;

/// Descriptions of what was changed. They quote nothing from the server, so they hold no secret.
pub(super) type Changes = BTreeSet<String>;

/// `key` is the item's name or URI, and `members` are the item's parsed members. An error says why the
/// item must be left out.
pub(super) fn item(
    exchange: Exchange,
    key: &str,
    item: &RawValue,
    mut members: Object,
) -> Result<(Box<RawValue>, Changes), String> {
    if item.get().len() > 2 * MAX_DEPTH && depth(item.get()) > MAX_DEPTH {
        return Err(format!("nests deeper than {MAX_DEPTH} levels"));
    }
    let mut changes = Changes::new();
    if !members.raw("name").is_some_and(|name| name.get().starts_with('"')) {
        members.set("name", key);
        changes.insert("its URI is used as its `name`".into());
    } else if members.repeats("name") {
        members.set("name", &members.raw("name").map(RawValue::to_owned));
        changes.insert("only its last `name` is kept".into());
    }
    let fields = match exchange {
        Exchange::ListResources | Exchange::ListTemplates => RESOURCE,
        Exchange::ListPrompts => PROMPT,
        _ => TOOL,
    };
    for fields in [ITEM, fields] {
        mend_members(fields, &mut members, &mut changes)?;
    }
    Ok((if changes.is_empty() { item.to_owned() } else { members.to_raw() }, changes))
}

impl Shape {
    fn mend(self, value: &RawValue, changes: &mut Changes) -> Verdict {
        let json = value.get();
        let text = || serde_json::from_str::<String>(json).unwrap_or_default();
        let require = |is_sound: bool, what: &str| {
            if is_sound { Ok(None) } else { Err(format!("is not {what}")) }
        };
        match self {
            Text => require(json.starts_with('"'), "text"),
            Flag => match text().parse::<bool>() {
                Ok(flag) => Ok(Some(raw(&flag))),
                Err(_) => require(json.parse::<bool>().is_ok(), "true or false"),
            },
            Integer => require(json.parse().is_ok_and(|it: f64| it.fract() == 0.0), "an integer"),
            Fraction => {
                require(json.parse().is_ok_and(|it: f64| (0.0..=1.0).contains(&it)), "from 0 to 1")
            }
            Time => require(is_time(&text()), "a time with its offset"),
            OneOf(words) => require(words.contains(&&*text()), &words.join(" or ")),
            List(shape) => list(*shape, value, changes),
            Record(required, optional) => {
                let mut members = object(value)?;
                let is_changed = mend_members((required, optional), &mut members, changes)?;
                Ok(is_changed.then(|| members.to_raw()))
            }
            Properties => properties(value),
            InputSchema => input_schema(value, changes),
            OutputSchema => output_schema(value, changes),
        }
    }
}

fn list(shape: Shape, value: &RawValue, changes: &mut Changes) -> Verdict {
    // A single value means a list of one.
    let parsed = serde_json::from_str::<Vec<&RawValue>>(value.get());
    let mut is_changed = parsed.is_err();
    let mut json = String::from("[");
    for entry in parsed.unwrap_or_else(|_| vec![value]) {
        let mended =
            shape.mend(entry, changes).map_err(|why| format!("has an entry that {why}"))?;
        is_changed |= mended.is_some();
        json.extend([
            if json.len() > 1 { "," } else { "" },
            mended.as_deref().unwrap_or(entry).get(),
        ]);
    }
    is_changed.then(|| RawValue::from_string(json + "]")).transpose().map_err(|it| it.to_string())
}

/// Returns whether any was changed. Each change is also added to `changes`.
fn mend_members(
    (required, optional): Fields,
    members: &mut Object,
    changes: &mut Changes,
) -> Result<bool, String> {
    let mut is_changed = false;
    for (place, &(name, shape)) in required.iter().chain(optional).enumerate() {
        let is_required = place < required.len();
        let Some(value) = members.raw(name).or(is_required.then_some(RawValue::NULL)) else {
            continue;
        };
        let mut inner = Changes::new();
        match shape.mend(value, &mut inner) {
            Ok(None) => continue,
            Ok(Some(mended)) => {
                members.set(name, &mended);
                if inner.is_empty() {
                    changes.insert(format!("`{name}` is corrected"));
                }
                changes.extend(inner.iter().map(|change| format!("in `{name}`, {change}")));
            }
            Err(why) if is_required => return Err(format!("has a bad `{name}`, which {why}")),
            Err(why) => {
                members.remove(name);
                changes.insert(format!("`{name}` is removed, because it {why}"));
            }
        }
        is_changed = true;
    }
    Ok(is_changed)
}

/// Clients want each property's schema to be an object.
fn properties(value: &RawValue) -> Verdict {
    if is_empty(value) {
        return Ok(Some(raw(&json!({}))));
    }
    let members = object(value)?;
    if members.members().all(|(_, schema)| schema.get().starts_with('{')) {
        return Ok(None);
    }
    let mended = members.members().map(|(name, schema)| match schema.get() {
        json if json.starts_with('{') => Ok((name, schema.to_owned())),
        "false" => Ok((name, raw(&json!({ "not": {} })))),
        _ if is_empty(schema) => Ok((name, raw(&json!({})))),
        _ => Err("has an entry that is not a schema"),
    });
    Ok(Some(raw(&mended.collect::<Result<BTreeMap<_, _>, _>>()?)))
}

/// Arguments are always an object, so a schema that allows an object is narrowed to that type.
fn input_schema(value: &RawValue, changes: &mut Changes) -> Verdict {
    if is_empty(value) {
        return Ok(Some(raw(&json!({ "type": "object" }))));
    }
    let members = object(value)?;
    let kinds = || members.get("type").or_else(|| members.get("type").map(|kind| vec![kind]));
    let is_object = |kind: &String| kind.eq_ignore_ascii_case("object");
    if !has_type_object(&members)
        && kinds().is_some_and(|kinds: Vec<String>| !kinds.iter().any(is_object))
    {
        return Err("does not describe an object".into());
    }
    let mended = object_schema(members, changes)?;
    let resolved = schema::without_dangling_references(mended.as_deref().unwrap_or(value));
    if resolved.is_some() {
        changes.insert("a `$ref` that leads nowhere is removed".into());
    }
    Ok(resolved.or(mended))
}

/// Clients check results against this schema, so nothing is guessed: a doubtful schema is removed.
fn output_schema(value: &RawValue, changes: &mut Changes) -> Verdict {
    let members = object(value)?;
    let is_implied = members.raw("type").is_none() && members.raw("properties").is_some();
    if !has_type_object(&members) && !is_implied {
        return Err("does not describe an object".into());
    }
    let mended = object_schema(members, changes)?;
    schema::check(mended.as_deref().unwrap_or(value))?;
    Ok(mended)
}

/// Mends the top level of a schema that is known to describe an object.
fn object_schema(mut members: Object, changes: &mut Changes) -> Verdict {
    const PROPERTIES: Fields = (&[("properties", Properties)], &[]);
    let mut is_changed = !has_type_object(&members);
    if is_changed {
        changes.insert("`type` is set to \"object\"".into());
        members.set("type", "object");
    }
    if members.raw("properties").is_some() {
        is_changed |= mend_members(PROPERTIES, &mut members, changes)?;
    }
    is_changed |= mend_members(SCHEMA, &mut members, changes)?;
    Ok(is_changed.then(|| members.to_raw()))
}

fn has_type_object(schema: &Object) -> bool {
    schema.raw("type").is_some_and(|kind| kind.get() == r#""object""#)
}

/// Whether it is a way to write `{}`. PHP and Lua write an empty object as `[]`.
fn is_empty(value: &RawValue) -> bool {
    matches!(value.get(), "null" | "true" | "[]")
}

fn is_time(text: &str) -> bool {
    let is_valid = |time: &str| humantime::parse_rfc3339(&format!("{time}Z")).is_ok();
    let without_offset = || {
        let (time, offset) = text.rsplit_once(['+', '-'])?;
        (offset.len() == 5 && is_valid(&format!("2000-01-01T{offset}:00"))).then_some(time)
    };
    let time = text.strip_suffix('Z').or_else(without_offset);
    // The parser also takes a leap second and a point with no digits. The TypeScript SDK does not.
    time.is_some_and(|it| is_valid(it) && !it.contains(":60") && !it.ends_with('.'))
}

fn depth(json: &str) -> usize {
    let (mut bytes, mut in_text, mut depth, mut deepest) = (json.bytes(), false, 0, 0);
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => _ = bytes.next(),
            b'"' => in_text = !in_text,
            b'[' | b'{' if !in_text => depth += 1,
            b']' | b'}' if !in_text => depth -= 1,
            _ => {}
        }
        deepest = deepest.max(depth);
    }
    deepest
}

fn object(value: &RawValue) -> Result<Object<'_>, &'static str> {
    Object::parse(value.get().as_bytes()).ok_or("is not an object")
}

fn raw(value: &impl Serialize) -> Box<RawValue> {
    to_raw_value(value).expect("the value has a JSON form")
}
