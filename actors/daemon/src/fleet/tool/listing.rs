//! A paged MCP list, fetched whole.

use std::collections::HashSet;
use std::ops::Deref;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use purser_mcp::raw::Object;
use purser_wire::payload::json;
use purser_wire::payload::mcp::{Answer, McpError};
use purser_wire::tags::Exchange;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use sha2::{Digest as _, Sha256};
use tokio::task::yield_now;
use tracing::{Span, warn};

use super::canonical::{around_name, canonical};
use super::mend;

const MAX_PAGES: usize = 1000;

/// A list is cached for as long as its tool exists, and is merged again for each client that asks.
const MAX_BYTES: usize = 8 << 20;
const MAX_ITEMS: usize = 50_000;

/// A fetch yields to other tasks after this many bytes of items, which take about a millisecond.
const BYTES_A_TURN: usize = 64 << 10;

/// How many of one list's mended or dropped items are logged.
const MAX_WARNINGS: usize = 20;

/// A tool, resource, template or prompt, as its server described it, after any [mending](mend).
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Item {
    /// Its `name`, a resource's `uri` or a template's `uriTemplate`.
    pub(crate) name: String,
    pub(crate) json: Box<RawValue>,
    #[serde(skip)]
    digest: OnceLock<Digest>,
}

pub(super) type Digest = [u8; 32];

pub(super) fn sorted(mut digests: Vec<Digest>) -> Vec<Digest> {
    // Numbers are compared faster than bytes.
    let start = |digest: &Digest| digest.first_chunk().copied().map(u64::from_be_bytes);
    digests.sort_unstable_by(|a, b| start(a).cmp(&start(b)).then_with(|| a.cmp(b)));
    digests
}

impl Item {
    pub(crate) fn new(name: String, json: Box<RawValue>) -> Self {
        Self { name, json, digest: OnceLock::new() }
    }

    /// Its JSON with another `name`, which must need no escapes. After mending, an item has only one
    /// `name`.
    pub(crate) fn renamed(&self, name: &str) -> Option<String> {
        let (before, after) = around_name(self.json.get())?;
        Some([before, "\"", name, "\"", after].concat())
    }

    /// A hash of its canonical JSON, so spacing, escapes and the order of members do not change it.
    pub(super) fn digest(&self) -> Digest {
        *self.digest.get_or_init(|| Sha256::digest(canonical(self.json.get())).into())
    }
}

impl PartialEq for Item {
    fn eq(&self, other: &Self) -> bool {
        self.json.get() == other.json.get()
    }
}

/// The items of one list. Its clones share them.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Listing(Arc<Items>);

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(transparent)]
struct Items {
    all: Box<[Item]>,
    /// The indexes of the items, sorted by name.
    #[serde(skip)]
    by_name: OnceLock<Box<[usize]>>,
    #[serde(skip)]
    digest: OnceLock<Digest>,
}

impl Listing {
    pub(crate) fn named(&self, name: &str) -> Option<&Item> {
        let places = self.0.by_name.get_or_init(|| {
            let mut places: Box<[_]> = (0..self.len()).collect();
            places.sort_by_key(|&place| &self[place].name);
            places
        });
        let found = places.binary_search_by_key(&name, |&place| &*self[place].name).ok()?;
        Some(&self[places[found]])
    }

    /// A hash that does not depend on the order of the items, and never equals an item's digest.
    pub(super) fn digest(&self) -> Digest {
        *self.0.digest.get_or_init(|| {
            let digests = sorted(self.iter().map(Item::digest).collect());
            Sha256::new()
                .chain_update("list")
                .chain_update(digests.as_flattened())
                .finalize()
                .into()
        })
    }
}

impl Deref for Listing {
    type Target = [Item];

    fn deref(&self) -> &[Item] {
        &self.0.all
    }
}

impl PartialEq for Listing {
    fn eq(&self, other: &Self) -> bool {
        **self == **other
    }
}

impl FromIterator<Item> for Listing {
    fn from_iter<I: IntoIterator<Item = Item>>(items: I) -> Self {
        Self(Arc::new(Items { all: items.into_iter().collect(), ..Items::default() }))
    }
}

/// The member of a result that holds the list, and the member of an item that names it.
pub(crate) fn members(exchange: Exchange) -> (&'static str, &'static str) {
    match exchange {
        Exchange::ListResources => ("resources", "uri"),
        Exchange::ListTemplates => ("resourceTemplates", "uriTemplate"),
        Exchange::ListPrompts => ("prompts", "name"),
        _ => ("tools", "name"),
    }
}

/// Follows the cursor until it ends, repeats or has gone on too long. Of items with one name, the
/// first is kept. Those that are mended or left out are logged in `span`, if there is one.
/// An item that is the same as in `earlier` is not checked again.
pub(super) async fn fetch(
    exchange: Exchange,
    earlier: Option<Listing>,
    span: Option<Span>,
    mut ask: impl AsyncFnMut(Bytes) -> Answer,
) -> Result<Listing, McpError> {
    let (list, mut place, mut warnings) = (members(exchange).0, 0, 0..MAX_WARNINGS);
    let (mut items, mut cursors, mut size, mut since_turn) = (Vec::new(), HashSet::new(), 0, 0);
    let mut params = Bytes::from_static(b"null");
    loop {
        let page = match ask(params).await {
            // Many servers answer like this when they have, say, resources but no templates.
            Err(error)
                if error.code == McpError::METHOD_NOT_FOUND && exchange != Exchange::ListTools =>
            {
                return Ok(first_of_each_name(items));
            }
            page => page?,
        };
        size += page.len();
        if size > MAX_BYTES {
            return Err(too_long(list));
        }
        let page = Object::parse(&page).unwrap_or_default();
        let entries = page.get::<Vec<&RawValue>>(list);
        let entries = entries
            .ok_or_else(|| McpError::internal(format!("its answer has no `{list}` array")))?;
        items.reserve(entries.len().min(MAX_ITEMS));
        for entry in entries {
            place += 1;
            let known = earlier.as_ref().and_then(|earlier| earlier.get(items.len()));
            let (item, warning) = match known.filter(|known| known.json.get() == entry.get()) {
                Some(known) => (Some(known.clone()), None),
                None => read(exchange, place, entry),
            };
            // Compute the digest here. The tool's actor needs it for each definition, and cannot yield
            // while it computes them.
            if let Some(item) = item.as_ref().filter(|_| exchange != Exchange::ListResources) {
                item.digest();
            }
            items.extend(item);
            if let (Some(span), Some(warning)) = (&span, warning)
                && warnings.next().is_some()
            {
                warn!(parent: span, "in its `{list}`, {warning}");
            }
            if place > MAX_ITEMS {
                return Err(too_long(list));
            }
            since_turn += entry.get().len();
            if since_turn > BYTES_A_TURN {
                since_turn = 0;
                yield_now().await;
            }
        }
        let cursor =
            page.get::<String>("nextCursor").filter(|cursor| cursors.insert(cursor.clone()));
        match cursor.filter(|_| cursors.len() < MAX_PAGES) {
            Some(cursor) => params = json(&serde_json::json!({ "cursor": cursor })),
            None => return Ok(first_of_each_name(items)),
        }
    }
}

fn first_of_each_name(items: Vec<Item>) -> Listing {
    let mut names = HashSet::with_capacity(items.len());
    let are_first: Vec<_> = items.iter().map(|item| names.insert(&item.name)).collect();
    items
        .into_iter()
        .zip(are_first)
        .filter_map(|(item, is_first)| is_first.then_some(item))
        .collect()
}

/// The item, unless it is left out, and a warning if it was mended or left out.
fn read(exchange: Exchange, place: usize, entry: &RawValue) -> (Option<Item>, Option<String>) {
    let key = members(exchange).1;
    let members = Object::parse(entry.get().as_bytes()).unwrap_or_default();
    let Some(name) = members.get::<String>(key) else {
        return (None, Some(format!("item {place} is left out, because it has no `{key}`")));
    };
    // A URI may hold a secret, so such an item is named by its position.
    let label = || match key {
        "name" => format!("{:?}", &name[..name.floor_char_boundary(100)]),
        _ => format!("item {place}"),
    };
    match mend::item(exchange, &name, entry, members) {
        Ok((json, changes)) => {
            let changes = changes.into_iter().reduce(|all, next| all + "; " + &next);
            let warning =
                changes.map(|it| format!("{} is mended for strict clients: {it}", label()));
            (Some(Item::new(name, json)), warning)
        }
        Err(why) => (None, Some(format!("{} is left out, because it {why}", label()))),
    }
}

fn too_long(list: &str) -> McpError {
    let limit = format!("{} MiB or {MAX_ITEMS} items", MAX_BYTES >> 20);
    McpError::internal(format_args!("its list of `{list}` is past the limit of {limit}"))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json as value};

    use super::*;

    /// Page N lists `tN` and `shared`, and points at the page that `next` names.
    async fn names(next: fn(u64) -> Option<u64>) -> Vec<String> {
        let ask = async |params: Bytes| {
            let params: Value = serde_json::from_slice(&params).unwrap();
            let page = params["cursor"].as_str().map_or(0, |cursor| cursor.parse().unwrap());
            let tools = value!([{ "name": format!("t{page}") }, { "name": "shared" }, { "nameless": true }]);
            let next = next(page).map(|page| page.to_string());
            Ok(value!({ "tools": tools, "nextCursor": next }).to_string().into())
        };
        fetch(Exchange::ListTools, None, None, ask)
            .await
            .unwrap()
            .iter()
            .map(|item| item.name.clone())
            .collect()
    }

    #[actix_rt::test]
    async fn all_pages_are_fetched_and_each_name_is_kept_once() {
        assert_eq!(
            names(|page| (page < 2).then_some(page + 1)).await,
            ["t0", "shared", "t1", "t2"]
        );
    }

    #[actix_rt::test]
    async fn an_item_with_two_names_is_renamed_in_one_place() {
        let page = r#"{"tools":[{"name":"a","n\u0061me":"b","inputSchema":{"type":"object"}}]}"#;
        let tools =
            fetch(Exchange::ListTools, None, None, async |_| Ok(page.into())).await.unwrap();
        assert_eq!(tools[0].name, "b");
        assert_eq!(
            tools[0].renamed("c").unwrap(),
            r#"{"name":"c","inputSchema":{"type":"object"}}"#
        );
    }

    #[actix_rt::test]
    async fn a_cursor_that_repeats_or_never_stops_ends() {
        assert_eq!(names(|_| Some(1)).await, ["t0", "shared", "t1"]);
        assert_eq!(names(|page| Some(page + 1)).await.len(), MAX_PAGES + 1);
    }

    #[actix_rt::test]
    async fn a_list_past_a_limit_is_refused_and_not_cut() {
        let many = (0..=MAX_ITEMS).map(|n| format!(r#"{{"name":"{n}"}}"#)).collect::<Vec<_>>();
        for items in [many.join(","), " ".repeat(MAX_BYTES)] {
            let page = Bytes::from(format!(r#"{{"tools":[{items}]}}"#));
            let error = fetch(Exchange::ListTools, None, None, async |_| Ok(page.clone()))
                .await
                .unwrap_err();
            assert!(error.message.contains("limit of 8 MiB or 50000 items"), "{error}");
        }
    }
}
