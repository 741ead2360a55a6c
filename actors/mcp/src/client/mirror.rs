//! The headers in which a new server wants a request's method, name and some arguments repeated.

use std::collections::HashMap;

use hyper::header::{HeaderMap, HeaderName};
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use crate::headers;
use crate::raw::Object;

/// Each tool's marked arguments, as its last listing gave them.
#[derive(Default)]
pub(super) struct Mirror(HashMap<String, Vec<Argument>>);

/// More tools than this, over all listings, are not remembered.
const MAX_TOOLS: usize = 10_000;

struct Argument {
    path: Vec<String>,
    header: HeaderName,
}

impl Mirror {
    /// Notes the `x-mcp-header` marks in a page of `tools/list`.
    pub(super) fn learn(&mut self, page: &[u8]) {
        let page = Object::parse(page).unwrap_or_default();
        for tool in page.get::<Vec<&RawValue>>("tools").unwrap_or_default() {
            let Ok(Tool { name, input_schema }) = serde_json::from_str(tool.get()) else {
                continue;
            };
            let mut arguments = Vec::new();
            marked(&input_schema, &mut Vec::new(), &mut arguments);
            self.0.remove(&name);
            if !arguments.is_empty() && self.0.len() < MAX_TOOLS {
                self.0.insert(name, arguments);
            }
        }
    }

    pub(super) fn add_headers(&self, method: &str, params: &Object, to: &mut HeaderMap) {
        to.insert(headers::METHOD, headers::encode(method));
        let Some(name) = headers::name(method, params) else { return };
        to.insert(headers::NAME, headers::encode(&name));
        let Some(marked) = self.0.get(&name).filter(|_| method == "tools/call") else { return };
        let arguments: Value = params.get("arguments").unwrap_or_default();
        for Argument { path, header } in marked {
            let text = match path.iter().try_fold(&arguments, |value, name| value.get(name)) {
                Some(Value::String(text)) => text.clone(),
                Some(value @ (Value::Bool(_) | Value::Number(_))) => value.to_string(),
                _ => continue,
            };
            // `insert` would panic at the most headers that a map can hold.
            to.try_insert(header, headers::encode(&text)).ok();
        }
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Tool {
    name: String,
    input_schema: Value,
}

/// The depth is bounded by that of a parsed `Value`.
fn marked(schema: &Value, path: &mut Vec<String>, found: &mut Vec<Argument>) {
    for (name, property) in schema["properties"].as_object().into_iter().flatten() {
        path.push(name.clone());
        if let Some(mark) = property["x-mcp-header"].as_str()
            && let Ok(header) = format!("mcp-param-{mark}").parse()
        {
            found.push(Argument { path: path.clone(), header });
        }
        marked(property, path, found);
        path.pop();
    }
}
