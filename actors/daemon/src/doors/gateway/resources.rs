//! Routes requests for resources. URIs cannot be prefixed as names are, because results and prompts
//! refer to them. So the tools' lists and [links] decide which tool owns a URI.

use std::cmp::Reverse;

use purser_mcp::Request;
use purser_mcp::raw::Object;
use purser_wire::payload::mcp::{Answer, McpError};
use purser_wire::tags::Exchange;

use super::{Endpoint, check_length, invalid, links};
use crate::base::config::fits;
use crate::fleet::agent::InUse;
use crate::fleet::tool::listing::Listing;
use crate::fleet::tool::{Freshness, Tool};

/// MCP's code for an unknown resource.
const RESOURCE_NOT_FOUND: i64 = -32002;

impl Endpoint {
    pub(super) async fn read(&self, request: Request) -> Answer {
        let uri = uri(&request)?;
        let (tool, _in_use, own) = self.owner(&uri).await?;
        if own == uri {
            return tool.request(request, self.inside_caller()).await;
        }
        let params = links::rewrite(request.params.clone(), &["uri"], &mut |_| Some(own.into()));
        let result = tool.request(Request { params, ..request }, self.inside_caller()).await?;
        Ok(links::rewrite(result, &["contents", "uri"], &mut |it| (it == own).then(|| uri.clone())))
    }

    /// Ends only with an error, as when the agent no longer has the tool.
    pub(super) async fn watch(&self, request: Request) -> Answer {
        let uri = uri(&request)?;
        let caller = request.caller.ok_or_else(|| invalid("a subscription needs a listener"))?;
        let (tool, in_use, own) = self.owner(&uri).await?;
        let updates =
            tool.watch(own.into(), uri[own.len()..].into(), caller, self.inside_caller()).await?;
        drop(in_use);
        let mut toolbox = self.toolbox.subscribe();
        let gone = toolbox
            .find(|tools| tools.entries().all(|it| it.tool.as_ref() != Ok(&tool)).then_some(()));
        tokio::select! {
            biased;
            _ = gone => Err(McpError::internal(format_args!("tool {} is gone", tool.name()))),
            error = updates => Err(error),
        }
    }

    /// The tool that owns a URI, and the URI as that tool knows it.
    pub(super) async fn owner<'a>(
        &self,
        uri: &'a str,
    ) -> Result<(Tool, Option<InUse>, &'a str), McpError> {
        check_length("URI", uri)?;
        let ((tool, in_use), own) = match (&self.only, links::split(uri)) {
            (Some(only), _) => (self.find(only).await?, uri),
            (None, Some((own, tool))) => (self.find(tool).await?, own),
            (None, None) => (self.look_up(uri).await?, uri),
        };
        Ok((tool, in_use, own))
    }

    /// Finds the tool that owns a URI from the lists and links. Trying each tool instead would reveal
    /// the URI to the others.
    async fn look_up(&self, uri: &str) -> Result<(Tool, Option<InUse>), McpError> {
        let linker = || self.toolbox.get().links.tool(uri);
        if uri.starts_with("ui://") && linker().is_none() {
            // Listing the tools records who owns each `ui://` URI. The client may have got its list
            // from an earlier daemon.
            let turn = self.toolbox.get().load.turn_to_list();
            let _turn = turn.await;
            Box::pin(self.list_all(Exchange::ListTools)).await;
        }
        let linker = linker().and_then(|name| self.toolbox.get().find(&name)?.tool.clone().ok());
        for freshness in [Freshness::Announced, Freshness::Latest] {
            let (resources, templates) = tokio::join!(
                self.gather(Exchange::ListResources, freshness),
                self.gather(Exchange::ListTemplates, freshness),
            );
            if let Some(tool) = choose(uri, linker.as_ref(), &resources.lists, &templates.lists) {
                return Ok((tool.clone(), resources.in_use));
            }
        }
        Err(McpError {
            code: RESOURCE_NOT_FOUND,
            message: format!(
                "no tool lists the resource {uri:?}, has a template for it or has linked to it"
            ),
            data: Some(serde_json::json!({ "uri": uri })),
        })
    }
}

fn uri(request: &Request) -> Result<String, McpError> {
    let uri = Object::parse(&request.params).and_then(|params| params.get("uri"));
    uri.ok_or_else(|| invalid("the request needs the `uri` of a resource"))
}

/// Picks the first tool that lists the URI. Otherwise it picks the one that linked to it, then the
/// one whose matching template has the most literal text, then the only one that lists the URI's
/// scheme, then the agent's only tool.
fn choose<'a, T: PartialEq>(
    uri: &str,
    linker: Option<&'a T>,
    resources: &'a [(T, Listing)],
    templates: &'a [(T, Listing)],
) -> Option<&'a T> {
    let names = |lists: &'a [(T, Listing)]| {
        lists.iter().flat_map(|(tool, list)| list.iter().map(move |item| (tool, &*item.name)))
    };
    let all = || names(resources).chain(names(templates));
    let listed = all().find(|(_, name)| *name == uri);
    let by_template = || {
        let matching = names(templates).filter(|(_, template)| fits(literals(template), uri));
        matching
            .min_by_key(|(_, template)| Reverse(literals(template).map(str::len).sum::<usize>()))
    };
    let by_scheme = || {
        let mut same = all().filter(|(_, name)| name.split(':').next() == uri.split(':').next());
        same.next().filter(|(first, _)| same.all(|(tool, _)| tool == *first))
    };
    let alone = if let [(tool, _)] = resources { Some(tool) } else { None };
    let guessed = || by_template().or_else(by_scheme).map(|(tool, _)| tool);
    listed.map(|(tool, _)| tool).or(linker).or_else(guessed).or(alone)
}

/// The text around a URI template's expressions.
fn literals(template: &str) -> impl DoubleEndedIterator<Item = &str> {
    template.split('}').map(|part| part.split_once('{').map_or(part, |(literal, _)| literal))
}

#[cfg(test)]
mod tests {
    use serde_json::value::RawValue;

    use super::*;
    use crate::fleet::tool::listing::Item;

    fn lists(tools: [&[&str]; 2]) -> Vec<(usize, Listing)> {
        let item = |name: &&str| Item::new((*name).into(), RawValue::NULL.to_owned());
        tools.iter().map(|names| names.iter().map(item).collect()).enumerate().collect()
    }

    #[test]
    fn a_uri_goes_to_its_lister_then_to_the_closest_template_then_by_scheme() {
        let resources = lists([&["db://users/me", "file:///a"], &["note:1", "file:///b"]]);
        let templates = lists([&["db://{+path}"], &["db://users/{id}{?fields}"]]);
        let owner = |uri| choose(uri, None, &resources, &templates).copied();
        assert_eq!(owner("db://users/me"), Some(0));
        assert_eq!(owner("db://users/7?fields=a"), Some(1));
        assert_eq!(owner("db://orders/7"), Some(0));
        assert_eq!(owner("note:2"), Some(1));
        assert_eq!([owner("file:///c"), owner("other:x")], [None, None]);
    }
}
