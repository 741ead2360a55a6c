//! Makes the URIs that a tool gives out route back to it. A URI that no other tool has is remembered
//! for that tool. One that another tool has is *qualified*: the tool's name is added at its end.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::fmt;

use bytes::Bytes;
use memchr::memmem;
use purser_mcp::raw::Object;
use purser_wire::tags::Exchange;
use serde::de::{Deserializer, Error, SeqAccess, Visitor};
use serde_json::value::RawValue;

use super::{Endpoint, MAX_NAME};
use crate::fleet::tool::Tool;
use crate::fleet::toolbox::Toolbox;

const QUALIFIER: &str = "purser-tool=";

/// A longer list passes unchanged, since its entries could take many times the memory of its text.
const MAX_ENTRIES: usize = 65_536;

/// The members of a tool's description that name its user interface.
const INTERFACES: [&[&str]; 3] = [
    &["_meta", "ui", "resourceUri"],
    &["_meta", "ui/resourceUri"],
    &["_meta", "openai/outputTemplate"],
];

/// Adds the tool's name as a fragment, which keeps the scheme and also works for a URI template.
pub(super) fn qualify(uri: &str, tool: &str) -> String {
    format!("{uri}{}{QUALIFIER}{tool}", if uri.contains('#') { ';' } else { '#' })
}

/// The server's own URI and the tool's name, if the URI is qualified.
pub(super) fn split(uri: &str) -> Option<(&str, &str)> {
    let (uri, tool) = uri.rsplit_once(QUALIFIER)?;
    Some((uri.strip_suffix(['#', ';'])?, tool))
}

impl Endpoint {
    /// Claims the links in the result of a call, a task or a prompt. One with no link is not parsed.
    pub(super) fn claim_links(&self, tool: &Tool, result: Bytes) -> Bytes {
        if self.only.is_some() || memmem::find(&result, br#""resource_link""#).is_none() {
            return result;
        }
        let claims = Claims::new(&self.toolbox);
        let mut claim = |uri: &str| claims.claim(tool, uri);
        let paths: [&[&str]; 3] =
            [&["content", "uri"], &["result", "content", "uri"], &["messages", "content", "uri"]];
        paths.into_iter().fold(result, |result, path| rewrite(result, path, &mut claim))
    }
}

/// Decides which tool owns each URI in one answer.
pub(super) struct Claims<'a> {
    toolbox: &'a Toolbox,
    /// The first tool that lists each URI.
    listers: OnceCell<HashMap<String, Tool>>,
}

impl<'a> Claims<'a> {
    pub(super) fn new(toolbox: &'a Toolbox) -> Self {
        Self { toolbox, listers: OnceCell::new() }
    }

    /// Claims the `ui://` resource that the description of one of its tools names.
    pub(super) fn claim_interface(&self, tool: &Tool, item: String) -> String {
        if !item.contains("\"ui:") {
            return item;
        }
        INTERFACES.into_iter().fold(item, |item, path| {
            let json = serde_json::from_str(&item).ok();
            let claimed = json.and_then(|it| replace(it, path, &mut |uri| self.claim(tool, uri)));
            claimed.map_or(item, |claimed| claimed.to_string())
        })
    }

    /// Returns the qualified URI, if clients need that. It reads only cached lists, so that a slow
    /// tool does not delay another's result.
    fn claim(&self, tool: &Tool, uri: &str) -> Option<String> {
        if uri.len() > MAX_NAME {
            return None;
        }
        let tools = self.toolbox.get();
        let listers = self.listers.get_or_init(|| {
            let mut listers = HashMap::new();
            for tool in tools.entries().flat_map(|entry| &entry.tool) {
                for item in tool.cached(Exchange::ListResources).unwrap_or_default().iter() {
                    listers.entry(item.name.clone()).or_insert_with(|| tool.clone());
                }
            }
            listers
        });
        let linker = || tools.find(&tools.links.tool(uri)?)?.tool.as_ref().ok();
        if listers.get(uri).or_else(linker).is_some_and(|owner| owner != tool)
            || split(uri).is_some()
        {
            return Some(qualify(uri, tool.name()));
        }
        tools.links.remember(uri, tool.name());
        None
    }
}

/// Calls `change` on each string at `path`, and replaces the string if it returns one. If the path
/// passes through a list, it is followed into each entry.
pub(super) fn rewrite(
    json: Bytes,
    path: &[&str],
    change: &mut impl FnMut(&str) -> Option<String>,
) -> Bytes {
    let changed = serde_json::from_slice(&json).ok().and_then(|it| replace(it, path, change));
    changed.map_or(json, |changed| String::from(Box::<str>::from(changed)).into())
}

/// `None` if nothing changes.
fn replace(
    value: &RawValue,
    path: &[&str],
    change: &mut impl FnMut(&str) -> Option<String>,
) -> Option<Box<RawValue>> {
    let object = Object::parse(value.get().as_bytes())?;
    let (name, path) = path.split_first()?;
    if path.is_empty() {
        let changed = change(&object.get::<String>(name)?)?;
        return Some(object.with(name, &changed).to_raw());
    }
    let inner = object.raw(name)?;
    let Ok(entries) = inner.deserialize_seq(Entries) else {
        let changed = replace(inner, path, change)?;
        return Some(object.with(name, &changed).to_raw());
    };
    let changed: Vec<_> = entries.iter().map(|entry| replace(entry, path, change)).collect();
    changed.iter().flatten().next()?;
    let entries = changed.iter().zip(entries).map(|(new, old)| new.as_deref().unwrap_or(old));
    Some(object.clone().with(name, &entries.collect::<Vec<_>>()).to_raw())
}

/// Splits a list of at most [`MAX_ENTRIES`].
struct Entries;

impl<'a> Visitor<'a> for Entries {
    type Value = Vec<&'a RawValue>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list")
    }

    fn visit_seq<A: SeqAccess<'a>>(self, mut list: A) -> Result<Self::Value, A::Error> {
        let mut entries = Vec::new();
        while let Some(entry) = list.next_element()? {
            if entries.len() == MAX_ENTRIES {
                return Err(Error::custom("too many entries"));
            }
            entries.push(entry);
        }
        Ok(entries)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_qualified_uri_gives_back_the_uri_and_the_tool() {
        for uri in ["ui://a/b?c", "doc:a#part", "file:///{path}", "a:b#purser-tool=other"] {
            assert_eq!(split(&qualify(uri, "notes")), Some((uri, "notes")));
        }
        assert_eq!(split("https://a.test/?purser-tool=notes"), None);
    }
}
