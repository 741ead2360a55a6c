//! A client of the MCP registry. Anyone can publish there, so all of its text is untrusted.

mod entry;

use std::collections::BTreeMap;
use std::env;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures_util::future::try_join_all;
use http_body_util::{BodyExt, Limited};
use reqwest::{Client, StatusCode, Url};
use serde_json::Value;

pub(crate) use self::entry::{Entry, Input, Package, Remote, Status};

const VARIABLE: &str = "PURSER_REGISTRY";
const OFFICIAL: &str = "https://registry.modelcontextprotocol.io";
const TIMEOUT: Duration = Duration::from_secs(30);
const LARGEST_ANSWER: usize = 16 << 20;
const PAGE_SIZE: &str = "100";
const MOST_PAGES: usize = 20;
/// Most names start with this, whatever their server is for.
const COMMON_START: &str = "io.github.";

pub(crate) struct Registry {
    url: Url,
    client: Client,
}

pub(crate) struct Found {
    /// The best match first.
    pub(crate) entries: Vec<Entry>,
    /// Whether the registry had more pages than were read.
    pub(crate) is_partial: bool,
}

impl Registry {
    pub(crate) fn new() -> Result<Self> {
        let chosen = env::var(VARIABLE).ok().filter(|url| !url.is_empty());
        let url = Url::parse(chosen.as_deref().unwrap_or(OFFICIAL)).ok();
        let url = url.filter(|url| ["http", "https"].contains(&url.scheme()));
        let url = url.with_context(|| format!("{VARIABLE} must start with https:// or http://"))?;
        Ok(Self { url, client: purser_net::http_client().timeout(TIMEOUT).build()? })
    }

    pub(crate) fn is_plain_http(&self) -> bool {
        self.url.scheme() == "http"
    }

    /// The latest version of a server, which may be deprecated.
    pub(crate) async fn latest(&self, name: &str) -> Result<Entry> {
        let Some(answer) = self.get(&[name, "versions", "latest"], &[]).await? else {
            bail!("the registry has no server {name:?}; find its name with `purser search WORD`");
        };
        let entry = Entry::read(answer).context("the registry's entry cannot be read")?;
        ensure!(entry.status != Status::Deleted, "{name} was deleted from the registry");
        Ok(entry)
    }

    /// The servers that have one of the words in their name, and all of them in their name, title
    /// or description. The registry itself looks for one piece of text, and only in names.
    pub(crate) async fn search(&self, words: &[String]) -> Result<Found> {
        let queries = words.iter().flat_map(|word| match COMMON_START.contains(word) {
            true => Vec::from(["/", "-", "_"].map(|before| format!("{before}{word}"))),
            false => vec![word.clone()],
        });
        let (mut by_name, mut is_partial) = (BTreeMap::new(), false);
        for found in try_join_all(queries.map(|text| self.names_with(text))).await? {
            is_partial |= found.is_partial;
            by_name.extend(found.entries.into_iter().map(|entry| (entry.name.clone(), entry)));
        }
        let matches = |entry: &Entry| {
            let name = entry.name.trim_start_matches(COMMON_START);
            let text = format!("{name} {} {}", entry.title, entry.description).to_lowercase();
            entry.status != Status::Deleted && words.iter().all(|word| text.contains(word))
        };
        let mut entries: Vec<_> = by_name.into_values().filter(matches).collect();
        // Rank by how often the words occur in the name. A service's official server has its word
        // twice, as in `com.notion/notion-mcp`.
        entries.sort_by_cached_key(|entry| {
            let name = entry.name.trim_start_matches(COMMON_START).to_lowercase();
            let parts = name.split(|c: char| !c.is_alphanumeric());
            let hits = parts.filter(|part| words.iter().any(|word| word == part)).count();
            (entry.status == Status::Deprecated, std::cmp::Reverse(hits))
        });
        Ok(Found { entries, is_partial })
    }

    async fn names_with(&self, text: String) -> Result<Found> {
        let (mut entries, mut cursor) = (Vec::new(), None::<String>);
        for _ in 0..MOST_PAGES {
            let mut query = vec![("search", &*text), ("version", "latest"), ("limit", PAGE_SIZE)];
            query.extend(cursor.as_deref().map(|cursor| ("cursor", cursor)));
            let page = self.get(&[], &query).await?.filter(|page| page.get("servers").is_some());
            let page = page.with_context(|| self.failure("is no MCP registry"))?;
            // Skip an entry that cannot be read, and keep the others.
            let servers = page["servers"].as_array().into_iter().flatten();
            entries.extend(servers.flat_map(|server| Entry::read(server.clone())));
            let next = page["metadata"]["nextCursor"].as_str().filter(|it| !it.is_empty());
            cursor = next.map(String::from);
            if cursor.is_none() {
                break;
            }
        }
        Ok(Found { entries, is_partial: cursor.is_some() })
    }

    /// `None` for a 404.
    async fn get(&self, path: &[&str], query: &[(&str, &str)]) -> Result<Option<Value>> {
        let mut url = self.url.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop_if_empty().extend(["v0.1", "servers"]).extend(path);
        }
        let answer = self.client.get(url).query(query).send().await;
        let answer = answer.map_err(|error| {
            let cause = anyhow!(error.without_url()).root_cause().to_string();
            anyhow!(self.failure(&format!("cannot be reached ({cause})")))
        })?;
        match answer.status() {
            StatusCode::NOT_FOUND => return Ok(None),
            status if status.is_success() => {}
            status => bail!(self.failure(&format!("answered {status}"))),
        }
        let body = Limited::new(reqwest::Body::from(answer), LARGEST_ANSWER).collect().await;
        let value = body.ok().and_then(|body| serde_json::from_slice(&body.to_bytes()).ok());
        value.map(Some).with_context(|| self.failure("sent no whole JSON answer"))
    }

    fn failure(&self, what: &str) -> String {
        let origin = self.url.origin().ascii_serialization();
        format!("the registry at {origin} {what}; try again later, or set {VARIABLE} to another")
    }
}
