//! Compares what a tool's containers list with what is recorded of it. It does no I/O.

use std::collections::{BTreeSet, HashSet};
use std::fmt;

use indexmap::IndexMap;
use purser_mcp::raw::Object;
use purser_wire::tags::Exchange;
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};
use sha2::{Digest as _, Sha256};

use crate::base::store::Pieces;
use crate::fleet::tool::listing::{self, Digest, Item, Listing};

/// What a definition describes. Resources are not among these: they are data, and come and go.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DefinitionKind {
    Tool,
    Prompt,
    Template,
    Instructions,
}

use DefinitionKind as Kind;

impl Kind {
    pub(crate) const ALL: [Self; 4] =
        [Self::Tool, Self::Prompt, Self::Template, Self::Instructions];

    pub(crate) fn listed_by(exchange: Exchange) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| kind.list() == Some(exchange))
    }

    pub(crate) fn list(self) -> Option<Exchange> {
        match self {
            Self::Tool => Some(Exchange::ListTools),
            Self::Prompt => Some(Exchange::ListPrompts),
            Self::Template => Some(Exchange::ListTemplates),
            Self::Instructions => None,
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Tool => "tool",
            Self::Prompt => "prompt",
            Self::Template => "resource template",
            Self::Instructions => "instructions",
        })
    }
}

/// A server's instructions, as a definition with no name.
pub(crate) fn instructions(text: &str) -> Item {
    Item::new(String::new(), to_raw_value(text).expect("text has a JSON form"))
}

/// What one container has last listed.
#[derive(Clone)]
pub(super) struct Listed {
    /// Its scope and its project, for the operator.
    pub(super) container: String,
    /// By kind. `None` for a list that it has not given.
    pub(super) lists: [Option<Listing>; 4],
}

impl Listed {
    fn given(&self) -> impl Iterator<Item = (Kind, &Listing)> {
        Kind::ALL.into_iter().zip(&self.lists).filter_map(|(kind, it)| Some((kind, it.as_ref()?)))
    }
}

/// The recorded definitions, by kind. A name occurs twice if two containers differed.
#[derive(Clone, Default)]
pub(super) struct Texts([Listing; 4]);

impl Texts {
    /// Marks the end of one kind's definitions in the store.
    const END: &str = "null";

    /// The JSON values, one after another.
    pub(super) fn encode(&self) -> impl Pieces<'_> {
        let values = self
            .0
            .iter()
            .flat_map(|list| list.iter().map(|item| item.json.get()).chain([Self::END, "\n"]));
        values.map(str::as_bytes)
    }

    /// What cannot be read is left out.
    pub(super) fn decode(bytes: &[u8]) -> Self {
        let values = serde_json::Deserializer::from_slice(bytes).into_iter::<Box<RawValue>>();
        let mut values = values.map_while(Result::ok);
        Self(Kind::ALL.map(|kind| {
            let name = |json: &RawValue| {
                Object::parse(json.get().as_bytes())?.get(listing::members(kind.list()?).1)
            };
            let own = values.by_ref().take_while(|json| json.get() != Self::END);
            own.map(|json| Item::new(name(&json).unwrap_or_default(), json)).collect()
        }))
    }
}

/// The digests of the recorded definitions, and of the whole lists that they came in, by kind
/// and sorted.
#[derive(Default)]
pub(crate) struct Record([Vec<Digest>; 4]);

/// A definition that differs from the recorded one.
#[derive(Debug, Serialize, Deserialize)]
pub struct DefinitionChange {
    pub kind: Kind,
    pub name: String,
    /// `None` if it is new.
    pub recorded: Option<Box<RawValue>>,
    /// `None` if it is gone.
    pub listed: Option<Box<RawValue>>,
    /// The containers that have this change. It is empty if all of them do.
    pub containers: Vec<String>,
}

impl Record {
    /// Marks the end of one kind's digests in the store.
    const END: &Digest = &[0; 32];

    /// Records all that these containers list. A kind that none has given stays as in `earlier`.
    pub(super) fn of(all: &[Listed], earlier: &Texts) -> (Self, Texts) {
        let mut record = Self::default();
        let texts = Kind::ALL.map(|kind| {
            let index = kind as usize;
            let mut lists: Vec<_> = all.iter().flat_map(|it| &it.lists[index]).collect();
            if lists.is_empty() {
                lists.push(&earlier.0[index]);
            }
            let mut seen = HashSet::new();
            lists.retain(|list| seen.insert(list.digest()));
            let texts: Listing = match lists[..] {
                [only] => only.clone(),
                _ => {
                    let items = lists.iter().flat_map(|list| list.iter());
                    items.filter(|item| seen.insert(item.digest())).cloned().collect()
                }
            };
            let digests = texts.iter().map(Item::digest).chain(lists.iter().map(|it| it.digest()));
            record.0[index] = listing::sorted(digests.collect());
            texts
        });
        (record, Texts(texts))
    }

    pub(crate) fn has_list(&self, kind: Kind, list: &Listing) -> bool {
        self.0[kind as usize].binary_search(&list.digest()).is_ok()
    }

    pub(crate) fn has(&self, kind: Kind, item: &Item) -> bool {
        self.0[kind as usize].binary_search(&item.digest()).is_ok()
    }

    /// The container's lists that are not as recorded.
    pub(super) fn differing<'a>(
        &self,
        listed: &'a Listed,
    ) -> impl Iterator<Item = (Kind, &'a Listing)> {
        listed.given().filter(|(kind, list)| !self.has_list(*kind, list))
    }

    /// The container's definitions that are new or changed.
    pub(super) fn unknown<'a>(&self, listed: &'a Listed) -> impl Iterator<Item = (Kind, &'a Item)> {
        let lists = self.differing(listed);
        let items = lists.flat_map(|(kind, list)| list.iter().map(move |item| (kind, item)));
        items.filter(|(kind, item)| !self.has(*kind, item))
    }

    /// A hash of the definitions that an approval would let through now.
    pub(super) fn approval(&self, all: &[Listed]) -> String {
        let unknown = all.iter().flat_map(|it| self.unknown(it));
        let unknown: BTreeSet<_> = unknown.map(|(kind, it)| (kind as u8, it.digest())).collect();
        let add = |hash: Sha256, (kind, digest): &(u8, Digest)| {
            hash.chain_update([*kind]).chain_update(digest)
        };
        hex::encode(unknown.iter().fold(Sha256::new(), add).finalize())
    }

    /// Each change once, however many containers have it.
    pub(super) fn changes(&self, texts: &Texts, all: &[Listed]) -> Vec<DefinitionChange> {
        let mut changes = IndexMap::new();
        for listed in all {
            let changed = self.unknown(listed).map(|(kind, item)| (kind, &item.name, Some(item)));
            let gone = self.differing(listed).flat_map(|(kind, list)| {
                let gone =
                    texts.0[kind as usize].iter().filter(|it| list.named(&it.name).is_none());
                gone.map(move |item| (kind, &item.name, None))
            });
            for (kind, name, item) in changed.chain(gone) {
                let change = changes.entry((kind, name, item.map(Item::digest)));
                let change = change.or_insert_with(|| DefinitionChange {
                    kind,
                    name: name.clone(),
                    recorded: texts.0[kind as usize].named(name).map(|it| it.json.clone()),
                    listed: item.map(|it| it.json.clone()),
                    containers: Vec::new(),
                });
                if change.containers.last() != Some(&listed.container) {
                    change.containers.push(listed.container.clone());
                }
            }
        }
        let everywhere = changes.values_mut().filter(|it| it.containers.len() == all.len());
        everywhere.for_each(|change| change.containers.clear());
        changes.into_values().collect()
    }

    pub(super) fn encode(&self) -> impl Pieces<'_> {
        self.0.iter().flat_map(|digests| [digests.as_flattened(), Self::END])
    }

    /// What cannot be read counts as not recorded.
    pub(super) fn decode(bytes: &[u8]) -> Self {
        let mut kinds = bytes.as_chunks().0.split(|digest| digest == Self::END);
        Self(std::array::from_fn(|_| kinds.next().unwrap_or_default().to_vec()))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Each tool is `NAME:DESCRIPTION`.
    fn listed(container: &str, tools: &[&str]) -> Listed {
        let item = |tool: &&str| {
            let (name, description) = tool.split_once(':').unwrap();
            let json = json!({ "name": name, "description": description });
            Item::new(name.into(), to_raw_value(&json).unwrap())
        };
        let tools = Some(tools.iter().map(item).collect());
        Listed { container: container.into(), lists: [tools, None, None, None] }
    }

    fn joined<'a>(pieces: impl Pieces<'a>) -> Vec<u8> {
        pieces.flatten().copied().collect()
    }

    fn changes(recorded: &[Listed], now: &[Listed]) -> Vec<String> {
        let (record, texts) = Record::of(recorded, &Texts::default());
        let texts = Texts::decode(&joined(texts.encode()));
        let changes = Record::decode(&joined(record.encode())).changes(&texts, now);
        let brief = |it: &DefinitionChange| {
            let (old, new) = (it.recorded.is_some(), it.listed.is_some());
            format!("{} {old} {new} {}", it.name, it.containers.join("+"))
        };
        changes.iter().map(brief).collect()
    }

    #[test]
    fn each_change_is_reported_once_with_the_containers_that_have_it() {
        let first = [listed("a", &["x:1", "y:1", "z:1"])];
        assert!(changes(&first, &[listed("b", &["z:1", "y:1", "x:1"])]).is_empty());
        let now = [listed("a", &["x:2", "y:1", "z:1"]), listed("b", &["x:2", "y:1", "w:1"])];
        assert_eq!(changes(&first, &now), ["x true true ", "w false true b", "z true false b"]);
        assert!(changes(&now, &now).is_empty());
    }

    #[test]
    fn a_version_that_was_replaced_is_a_change_when_it_comes_back() {
        let (_, texts) = Record::of(&[listed("a", &["x:1"])], &Texts::default());
        let (record, _) = Record::of(&[listed("a", &["x:2"])], &texts);
        assert_eq!(record.unknown(&listed("a", &["x:1"])).count(), 1);
    }

    #[test]
    fn a_kind_that_was_not_given_stays_recorded_and_vouches_for_no_other_kind() {
        let tools = listed("a", &["x:1"]);
        let mut prompts = listed("a", &[]);
        prompts.lists[Kind::Prompt as usize] = tools.lists[0].clone();
        let (record, texts) = Record::of(std::slice::from_ref(&prompts), &Texts::default());
        assert_eq!(record.unknown(&tools).count(), 1);
        let (record, _) = Record::of(&[tools], &texts);
        assert_eq!(record.unknown(&prompts).count(), 0);
    }

    #[test]
    fn an_approval_names_what_it_would_let_through_and_not_who_lists_it() {
        let (record, _) = Record::of(&[listed("a", &["x:1"])], &Texts::default());
        let shown = record.approval(&[listed("a", &["x:2"])]);
        assert_eq!(shown, record.approval(&[listed("b", &["x:2"]), listed("c", &["x:1"])]));
        assert_ne!(shown, record.approval(&[listed("a", &["x:3"])]));
        assert_ne!(shown, record.approval(&[listed("a", &["x:2", "y:1"])]));
    }
}
