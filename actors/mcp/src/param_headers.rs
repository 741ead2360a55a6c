//! The new generation repeats a request's method and name in HTTP headers, and also each argument
//! that the tool's schema marks with `x-mcp-header`.

use std::collections::HashMap;
use std::rc::Rc;

use hyper::header::{HeaderMap, HeaderName};
use serde_json::Value;
use serde_json::value::RawValue;

use crate::headers;
use crate::raw::Object;

/// Each tool's marked arguments, as its last listing gave them.
#[derive(Default)]
pub(crate) struct ParamHeaders(HashMap<String, Vec<Argument>>);

pub(crate) const PREFIX: &str = "mcp-param-";

/// More tools than this, over all listings, are not remembered.
const MAX_TOOLS: usize = 10_000;

/// Further marks of a tool, and those nested deeper, are ignored.
const MAX_MARKS: usize = 64;
const MAX_DEPTH: usize = 8;

struct Argument {
    path: Vec<Rc<str>>,
    header: HeaderName,
}

impl ParamHeaders {
    /// Notes the `x-mcp-header` marks in a page of `tools/list`.
    pub(crate) fn learn(&mut self, page: &[u8]) {
        if self.0.is_empty() && memchr::memmem::find(page, b"x-mcp-header").is_none() {
            return;
        }
        let page = Object::parse(page).unwrap_or_default();
        for tool in page.get::<Vec<&RawValue>>("tools").unwrap_or_default() {
            let tool = Object::parse(tool.get().as_bytes()).unwrap_or_default();
            let Some(name) = tool.get::<String>("name") else { continue };
            let mut arguments = Vec::new();
            marked(
                &tool.object("inputSchema").unwrap_or_default(),
                &mut Vec::new(),
                &mut arguments,
            );
            self.0.remove(&name);
            if !arguments.is_empty() && self.0.len() < MAX_TOOLS {
                self.0.insert(name, arguments);
            }
        }
    }

    pub(crate) fn add_headers(&self, method: &str, params: &Object, to: &mut HeaderMap) {
        to.insert(headers::METHOD, headers::encode(method));
        let Some(name) = headers::name(method, params) else { return };
        to.insert(headers::NAME, headers::encode(&name));
        let Some(marked) = self.0.get(&name).filter(|_| method == "tools/call") else { return };
        let arguments = params.object("arguments").unwrap_or_default();
        for argument in marked {
            if let Some(value) = value_at(&argument.path, &arguments) {
                let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
                // `insert` would panic at the most headers that a map can hold.
                to.try_insert(&argument.header, headers::encode(&text)).ok();
            }
        }
    }

    /// The first header of a call that differs from its argument. `None` if no argument
    /// of that tool is known to be marked.
    pub(crate) fn mismatch(&self, call: &Object, sent: &HeaderMap) -> Option<Option<String>> {
        let marked = self.0.get(&call.get::<String>("name")?)?;
        let arguments = call.object("arguments").unwrap_or_default();
        let differs = |argument: &&Argument| {
            let sent: Vec<_> = sent.get_all(&argument.header).iter().map(headers::decode).collect();
            match (value_at(&argument.path, &arguments), &sent[..]) {
                (None, []) => false,
                (Some(Value::String(text)), [Some(sent)]) => text != *sent,
                (Some(Value::Number(number)), [Some(sent)]) => number.as_f64() != sent.parse().ok(),
                (Some(Value::Bool(flag)), [Some(sent)]) => Ok(flag) != sent.parse(),
                _ => true,
            }
        };
        Some(marked.iter().find(differs).map(|argument| argument.header.to_string()))
    }
}

/// An argument's value, if that is of a kind that a header repeats.
fn value_at(path: &[Rc<str>], arguments: &Object) -> Option<Value> {
    let (name, rest) = path.split_first()?;
    if !rest.is_empty() {
        return value_at(rest, &arguments.object(name)?);
    }
    let scalar = arguments.raw(name).filter(|it| !it.get().starts_with(['{', '[', 'n']))?;
    serde_json::from_str(scalar.get()).ok()
}

fn marked(schema: &Object, path: &mut Vec<Rc<str>>, found: &mut Vec<Argument>) {
    if path.len() == MAX_DEPTH {
        return;
    }
    for (name, property) in schema.object("properties").unwrap_or_default().members() {
        let property = Object::parse(property.get().as_bytes()).unwrap_or_default();
        path.push(name.into());
        if found.len() < MAX_MARKS
            && let Some(mark) = property.get::<String>("x-mcp-header")
            && let Ok(header) = format!("{PREFIX}{mark}").parse()
        {
            found.push(Argument { path: path.clone(), header });
        }
        marked(&property, path, found);
        path.pop();
    }
}
