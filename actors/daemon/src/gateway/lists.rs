//! The merged lists. A tool that is slow or broken is left out, and never holds up the others for long.

use std::collections::HashSet;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use purser_mcp::raw::Object;
use purser_wire::payload::mcp::{Answer, McpError};
use purser_wire::tags::Exchange;
use serde_json::json;

use super::{Endpoint, attached, invalid, names};
use crate::agent::InUse;
use crate::tool::Tool;
use crate::tool::listing::{self, Listing};

/// The member of a merged list's `_meta` that says, as an array of strings, what is missing and why.
pub const UNAVAILABLE: &str = "purser/unavailable";

/// The longest that an agent's start may hold up the list of its services.
const START_WAIT: Duration = Duration::from_secs(10);

/// MCP's code for an unknown resource.
const RESOURCE_NOT_FOUND: i64 = -32002;

struct Gathered {
    lists: Vec<(Tool, Listing)>,
    missing: Vec<McpError>,
    _in_use: Option<InUse>,
}

impl Gathered {
    fn tools_listing(&self, matches: impl Fn(&str) -> bool) -> Vec<&Tool> {
        let lists =
            self.lists.iter().filter(|(_, listing)| listing.iter().any(|item| matches(&item.name)));
        lists.map(|(tool, _)| tool).collect()
    }
}

impl Endpoint {
    pub(super) async fn list_one(&self, tool: &str, exchange: Exchange) -> Answer {
        let (tool, _in_use) = self.find(tool).await?;
        let listing = tool.list(exchange, self.inside_caller()).await?;
        let items: Vec<_> = listing.iter().map(|item| &item.json).collect();
        Ok(Object::default().with(listing::members(exchange).0, &items).to_bytes())
    }

    pub(super) async fn list_all(&self, exchange: Exchange) -> Bytes {
        let Gathered { lists, missing, .. } = self.gather(exchange).await;
        let mut seen = HashSet::new();
        let items =
            lists.iter().flat_map(|(tool, listing)| listing.iter().map(move |item| (tool, item)));
        let items = items.filter_map(|(tool, item)| match exchange {
            Exchange::ListTools => {
                let name = names::merge(tool.name(), &item.name);
                let renamed =
                    Object::parse(item.json.get().as_bytes())?.with("name", &name).to_raw();
                seen.insert(name).then_some(renamed)
            }
            // A resource keeps its URI, which results and prompts refer to.
            _ => seen.insert(item.name.clone()).then(|| item.json.clone()),
        });
        let mut result =
            Object::default().with(listing::members(exchange).0, &items.collect::<Vec<_>>());
        if !missing.is_empty() {
            let reasons: Vec<_> = missing.iter().map(|error| &error.message).collect();
            result.set("_meta", &json!({ UNAVAILABLE: reasons }));
        }
        result.to_bytes()
    }

    /// Goes to the first tool that lists the URI, or else to the only one that lists its scheme or
    /// is there at all. Asking each in turn would show it to tools that it is not meant for.
    pub(super) async fn read(&self, params: Bytes) -> Answer {
        let uri: Option<String> = Object::parse(&params).and_then(|request| request.get("uri"));
        let uri = uri.ok_or_else(|| invalid("a read needs the `uri` of a resource"))?;
        let gathered = self.gather(Exchange::ListResources).await;
        let by_uri = gathered.tools_listing(|listed| listed == uri);
        let by_scheme =
            gathered.tools_listing(|listed| listed.split(':').next() == uri.split(':').next());
        let tool = match (&by_uri[..], &by_scheme[..], &gathered.lists[..]) {
            (&[tool, ..], ..) | (_, &[tool], _) | (.., [(tool, _)]) => tool,
            _ => {
                return Err(McpError::new(
                    RESOURCE_NOT_FOUND,
                    format_args!("no tool lists the resource {uri:?}"),
                ));
            }
        };
        tool.exchange(Exchange::ReadResource, params, self.inside_caller()).await
    }

    async fn gather(&self, exchange: Exchange) -> Gathered {
        let lent = tokio::time::timeout(START_WAIT, self.lend_tools()).await;
        let (in_use, mut missing) =
            match lent.unwrap_or_else(|_| Err(McpError::internal("the agent is still starting"))) {
                Ok(in_use) => (in_use, Vec::new()),
                Err(error) => (None, vec![error]),
            };
        let tools: Vec<_> = self.toolbox.borrow().slots().map(attached).collect();
        let lists = join_all(tools.into_iter().map(async |tool| {
            let tool = tool?;
            tool.list(exchange, self.inside_caller()).await.map(|listing| (tool, listing))
        }));
        let lists = lists
            .await
            .into_iter()
            .filter_map(|list| list.map_err(|error| missing.push(error)).ok())
            .collect();
        Gathered { lists, missing, _in_use: in_use }
    }
}
