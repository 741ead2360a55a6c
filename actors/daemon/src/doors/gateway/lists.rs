//! The merged lists. A tool that is slow or broken is left out, so it delays the others only
//! briefly.

use std::collections::HashSet;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use purser_mcp::raw::Object;
use purser_wire::payload::mcp::{Answer, McpError};
use purser_wire::tags::Exchange;
use serde_json::json;

use super::{Endpoint, attached, links, names};
use crate::fleet::agent::InUse;
use crate::fleet::tool::listing::{self, Listing};
use crate::fleet::tool::{Freshness, Tool};
use crate::fleet::toolbox::ToolEntry;

/// The member of a merged list's `_meta` that says, as an array of strings, which tools are down and why.
pub const UNAVAILABLE: &str = "purser/unavailable";

/// The longest that an agent's start may hold up the list of its services.
const START_WAIT: Duration = Duration::from_secs(10);

/// The longest that a handshake waits for the stored instructions, just after the daemon's start.
const RECALL_WAIT: Duration = Duration::from_secs(2);

pub(super) struct Gathered {
    pub(super) lists: Vec<(Tool, Listing)>,
    missing: Vec<McpError>,
    pub(super) in_use: Option<InUse>,
}

impl Endpoint {
    pub(super) async fn list_one(&self, tool: &str, exchange: Exchange) -> Answer {
        let (tool, _in_use) = self.find(tool).await?;
        let listing = tool.list(exchange, Freshness::Latest, self.inside_caller()).await?;
        let items: Vec<_> = listing.iter().map(|item| &item.json).collect();
        Ok(Object::default().with(listing::members(exchange).0, &items).to_bytes())
    }

    pub(super) async fn list_all(&self, exchange: Exchange) -> Bytes {
        let Gathered { lists, missing, .. } = self.gather(exchange, Freshness::Latest).await;
        let (mut seen, claims) = (HashSet::new(), links::Claims::new(&self.toolbox));
        // A declared tool can have the name of another.
        let tools: HashSet<_> = lists.iter().map(|(tool, _)| tool.name()).collect();
        let may_repeat = |name: &str| tools.len() < lists.len() || names::may_be_changed(name);
        let items =
            lists.iter().flat_map(|(tool, listing)| listing.iter().map(move |item| (tool, item)));
        let items = items.filter_map(|(tool, item)| match exchange {
            Exchange::ListTools | Exchange::ListPrompts => {
                let name = names::merge(tool.name(), &item.name);
                let renamed = item.renamed(&name)?;
                (!may_repeat(&name) || seen.insert(name))
                    .then(|| claims.claim_interface(tool, renamed))
            }
            _ if links::split(&item.name).is_none() && seen.insert(item.name.clone()) => {
                Some(item.json.get().to_owned())
            }
            _ => {
                let (key, uri) =
                    (listing::members(exchange).1, links::qualify(&item.name, tool.name()));
                Some(
                    Object::parse(item.json.get().as_bytes())?.with(key, &uri).to_raw().to_string(),
                )
            }
        });
        let agents = (exchange == Exchange::ListTools).then(|| self.list_agents());
        let items = items.chain(agents.into_iter().flatten().map(|agent| agent.to_string()));
        // Each item is written as soon as it is made, so that a long list is held only once.
        let mut result = format!(r#"{{"{}":["#, listing::members(exchange).0);
        for (place, item) in items.enumerate() {
            result.extend([if place > 0 { "," } else { "" }, &item]);
        }
        result.push(']');
        if !missing.is_empty() {
            let reasons: Vec<_> = missing.iter().map(|error| &error.message).collect();
            result += &format!(r#","_meta":{}"#, json!({ UNAVAILABLE: reasons }));
        }
        (result + "}").into()
    }

    /// The instructions that are stored, or that a started tool gave. It waits for no start.
    pub(super) async fn describe(&self) -> Bytes {
        let tools: Vec<_> = self.toolbox.get().entries().flat_map(attached).collect();
        tokio::time::timeout(RECALL_WAIT, join_all(tools.iter().map(Tool::recalled))).await.ok();
        let tools = self.toolbox.get();
        let own = |entry: &ToolEntry| entry.tool.as_ref().ok()?.instructions();
        let headed = |entry: &ToolEntry| {
            let (name, text) = (&entry.name, own(entry)?);
            Some(format!(
                "# {name}\n\nIts tools' and prompts' names start with `{name}_`.\n\n{text}"
            ))
        };
        let instructions = match &self.only {
            Some(only) => tools.find(only).and_then(own).map(|text| text.to_string()),
            None => tools.entries().filter_map(headed).reduce(|all, next| all + "\n\n" + &next),
        };
        Object::default().with("instructions", &instructions).to_bytes()
    }

    pub(super) async fn gather(&self, exchange: Exchange, freshness: Freshness) -> Gathered {
        let started = tokio::time::timeout(START_WAIT, self.start_tools()).await;
        let (in_use, mut missing) = match started
            .unwrap_or_else(|_| Err(McpError::internal("the agent is still starting")))
        {
            Ok(in_use) => (in_use, Vec::new()),
            Err(error) => (None, vec![error]),
        };
        let tools: Vec<_> = self.toolbox.get().entries().map(attached).collect();
        let lists = join_all(tools.into_iter().map(async |tool| {
            let tool = tool?;
            let listing = tool.list(exchange, freshness, self.inside_caller()).await;
            listing.map(|listing| (tool, listing))
        }));
        let lists: Vec<_> = lists
            .await
            .into_iter()
            .filter_map(|list| list.map_err(|error| missing.push(error)).ok())
            .collect();
        missing.extend(lists.iter().filter_map(|(tool, _)| tool.start_error()));
        Gathered { lists, missing, in_use }
    }
}
