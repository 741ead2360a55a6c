//! Finds problems in the nested parts of a JSON Schema.

use percent_encoding::percent_decode_str;
use purser_wire::payload::bounded::Bounded;
use serde_json::value::RawValue;
use serde_json::{Map, Value};

const TYPES: [&str; 7] = ["null", "boolean", "object", "array", "number", "integer", "string"];

/// Removes each `$ref` to a missing part of the schema. The argument can then be anything, and the
/// server still checks it. `None` if there is none, or the schema is too large to tell.
pub(super) fn without_dangling_references(schema: &RawValue) -> Option<Box<RawValue>> {
    let json = Some(schema.get()).filter(|json| json.contains("$ref"))?;
    let Bounded(root) = serde_json::from_str(json).ok()?;
    let (mut mended, mut is_top, mut has_bases) = (root.clone(), true, false);
    visit(&mut mended, &mut |schema| {
        has_bases |= !std::mem::take(&mut is_top) && has_own_base(schema);
        let target = schema.get("$ref").and_then(Value::as_str);
        if target.is_some_and(|it| it.starts_with("#/") && !leads_somewhere(&root, it)) {
            schema.remove("$ref");
        }
    });
    (mended != root && !has_bases).then(|| super::raw(&mended))
}

/// The TypeScript SDK compiles every output schema when it lists the tools, and fails if it cannot.
pub(super) fn check(schema: &RawValue) -> Result<(), String> {
    let Bounded(root) = serde_json::from_str(schema.get()).map_err(|_| "is too large to check")?;
    let mut fault = None;
    visit(&mut root.clone(), &mut |schema| {
        let bad = schema.iter().find(|(keyword, value)| !is_sound(&root, schema, keyword, value));
        if let Some((keyword, _)) = bad {
            fault = Some(format!("has a `{keyword}` that clients cannot compile"));
        }
    });
    fault.map_or(Ok(()), Err)
}

/// Whether clients can compile this keyword. An unknown one is fine, since validators ignore it.
fn is_sound(root: &Value, schema: &Map<String, Value>, keyword: &str, value: &Value) -> bool {
    let is_schema = |value: &Value| value.is_object() || value.is_boolean();
    let is_type = |value: &Value| value.as_str().is_some_and(|it| TYPES.contains(&it));
    let is_list_of = |is_entry: fn(&Value) -> bool| {
        value.as_array().is_some_and(|list| list.iter().all(is_entry))
    };
    match keyword {
        "$ref" => value.as_str().is_some_and(|target| leads_somewhere(root, target)),
        "type" => is_type(value) || is_list_of(is_type),
        "required" => is_list_of(Value::is_string),
        "enum" => value.as_array().is_some_and(|list| !list.is_empty()),
        "allOf" | "anyOf" | "oneOf" => is_list_of(is_schema),
        "items" => is_schema(value) || is_list_of(is_schema),
        "not"
        | "if"
        | "then"
        | "else"
        | "contains"
        | "propertyNames"
        | "additionalItems"
        | "additionalProperties" => is_schema(value),
        "properties" => value.as_object().is_some_and(|all| all.values().all(is_schema)),
        "dependencies" => value.is_object(),
        "patternProperties" => value.as_object().is_some_and(|all| {
            all.iter().all(|(pattern, schema)| is_portable(pattern) && is_schema(schema))
        }),
        "pattern" => value.as_str().is_some_and(is_portable),
        "minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum" | "multipleOf"
        | "minLength" | "maxLength" | "minItems" | "maxItems" | "minProperties"
        | "maxProperties" => value.is_number(),
        "format" | "$id" => value.is_string(),
        "uniqueItems" => value.is_boolean(),
        "nullable" => value.is_boolean() && schema.contains_key("type"),
        // Draft 4's spelling of `$id`.
        "id" => false,
        _ => true,
    }
}

/// Whether this subschema has its own base URI. References inside it start from it, and not from the
/// root.
fn has_own_base(schema: &Map<String, Value>) -> bool {
    schema.get("$id").and_then(Value::as_str).is_some_and(|id| !id.starts_with('#'))
}

fn leads_somewhere(root: &Value, target: &str) -> bool {
    let pointer = target.strip_prefix('#').map(|it| percent_decode_str(it).decode_utf8_lossy());
    pointer.is_some_and(|pointer| root.pointer(&pointer).is_some())
}

/// Whether a regular expression avoids the common forms that other languages accept and
/// JavaScript's Unicode mode does not. It is not a full parser.
fn is_portable(pattern: &str) -> bool {
    let (mut rest, mut in_class) = (pattern.chars(), false);
    while let Some(next) = rest.next() {
        let after = rest.as_str();
        let starts = |forms: &[&str]| forms.iter().any(|form| after.starts_with(form));
        let is_sound = match (next, in_class) {
            ('\\', _) => match rest.next() {
                Some('p' | 'P') => rest.next() == Some('{') && rest.any(|it| it == '}'),
                Some('d' | 'D' | 's' | 'S' | 'w' | 'W') if in_class => {
                    rest.as_str().strip_prefix('-').is_none_or(|end| end.starts_with(']'))
                }
                Some('-') => in_class,
                escaped => {
                    escaped.is_some_and(|it| r"^$\.*+?()[]{}|/bBdDsSwWfnrtvux0".contains(it))
                }
            },
            ('[', false) | (']', true) => {
                in_class = !in_class;
                true
            }
            ('-', true) => !starts(&[r"\d", r"\s", r"\w"]),
            (_, true) => true,
            ('(', _) => !starts(&["?"]) || starts(&["?:", "?=", "?!", "?<"]),
            ('{', _) => {
                let mut ends = rest.by_ref().skip_while(|it| matches!(it, '0'..='9' | ','));
                after.starts_with(|it: char| it.is_ascii_digit()) && ends.next() == Some('}')
            }
            ('*' | '+' | '?', _) => !starts(&["+", "*"]),
            (other, _) => !matches!(other, ']' | '}'),
        };
        if !is_sound {
            return false;
        }
    }
    !in_class
}

/// Visits a schema, and then each schema inside it. Data, such as a `default`, is not visited.
fn visit(schema: &mut Value, each: &mut impl FnMut(&mut Map<String, Value>)) {
    let members = match schema {
        Value::Object(members) => members,
        Value::Array(list) => return list.iter_mut().for_each(|schema| visit(schema, each)),
        _ => return,
    };
    each(members);
    for (keyword, value) in members {
        match &**keyword {
            "properties" | "patternProperties" | "$defs" | "definitions" | "dependencies"
            | "dependentSchemas" => {
                let named = value.as_object_mut().into_iter().flat_map(Map::values_mut);
                named.for_each(|schema| visit(schema, each));
            }
            "allOf"
            | "anyOf"
            | "oneOf"
            | "not"
            | "if"
            | "then"
            | "else"
            | "items"
            | "prefixItems"
            | "additionalItems"
            | "unevaluatedItems"
            | "contains"
            | "propertyNames"
            | "additionalProperties"
            | "unevaluatedProperties" => {
                visit(value, each);
            }
            _ => {}
        }
    }
}
