//! The body of a request to a token endpoint, or of its answer.

use bytes::Bytes;
use serde_json::{Map, Value};
use url::form_urlencoded;

pub(crate) type Members = Map<String, Value>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    Json,
    Form,
}

impl Encoding {
    /// Whatever is not a JSON object is read as a form. A name that a form repeats gets an array.
    pub fn read(body: &[u8]) -> (Members, Self) {
        if let Ok(members) = serde_json::from_slice(body) {
            return (members, Self::Json);
        }
        let mut members = Members::new();
        for (name, value) in form_urlencoded::parse(body.trim_ascii()) {
            match members.entry(name).or_insert(Value::Null) {
                Value::Array(values) => values.push(value.into()),
                first @ Value::String(_) => *first = Value::Array(vec![first.take(), value.into()]),
                none => *none = value.into(),
            }
        }
        (members, Self::Form)
    }

    pub fn write(self, json: &Value) -> Bytes {
        if self == Self::Json {
            return json.to_string().into();
        }
        let mut form = form_urlencoded::Serializer::new(String::new());
        for (name, value) in json.as_object().into_iter().flatten() {
            for value in value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice) {
                form.append_pair(name, &value.as_str().map_or(value.to_string(), str::to_owned));
            }
        }
        form.finish().into()
    }

    pub fn content_type(self) -> &'static str {
        match self {
            Self::Json => "application/json",
            Self::Form => "application/x-www-form-urlencoded",
        }
    }
}
