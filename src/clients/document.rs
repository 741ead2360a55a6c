//! Edits a client's file. What is not edited keeps its layout and its comments.

use std::path::Path;

use jsonc_parser::ParseOptions;
use jsonc_parser::cst::{CstInputValue, CstObjectProp, CstRootNode};
use serde_json::Value;
use toml_edit::{DocumentMut, Item, Table, TableLike};

use super::{Client, Malformed};

/// A client's file, and the edits made to it so far. A place in it is a path of keys.
pub(crate) struct Document {
    /// What the file held before any edit.
    pub(crate) content: Value,
    syntax: Syntax,
}

enum Syntax {
    Json(CstRootNode),
    Toml(DocumentMut),
}

impl Document {
    pub(crate) fn parse(client: Client, text: &str) -> Result<Self, Malformed> {
        // Codex's file is TOML whatever its name is.
        if client != Client::Codex {
            let syntax = Syntax::Json(parse_json(text)?);
            return Ok(Self { content: super::parse(Path::new(""), text)?, syntax });
        }
        let document = text
            .parse::<DocumentMut>()
            .map_err(|error| Malformed::toml(text, error.span(), error.message()))?;
        let content = super::parse(Path::new(".toml"), text)?;
        Ok(Self { content, syntax: Syntax::Toml(document) })
    }

    pub(crate) fn text(&self) -> String {
        match &self.syntax {
            Syntax::Json(root) => root.to_string(),
            Syntax::Toml(document) => document.to_string(),
        }
    }

    /// What was at `place` before any edit.
    pub(crate) fn get(&self, place: &[&str]) -> Option<&Value> {
        place.iter().try_fold(&self.content, |value, key| value.get(key))
    }

    /// Sets or removes a value that has not been edited yet.
    pub(crate) fn set(&mut self, place: &[&str], new: Option<&Value>) -> Result<(), Malformed> {
        self.syntax.change(place, self.get(place).cloned().as_ref(), new)
    }

    /// Sets an entry to `new`, with the layout and the comments that it had at `was_at` in `earlier`.
    /// If the entry has gained a comment since, it keeps its present layout instead.
    pub(crate) fn restore(
        &mut self,
        place: &[&str],
        new: &Value,
        earlier: &Self,
        was_at: &[&str],
    ) -> Result<(), Malformed> {
        let (then, now) = (earlier.syntax.source(was_at), self.syntax.source(place));
        let comment_at = |line: &str| ["#", "//", "/*"].iter().filter_map(|it| line.find(it)).min();
        let mut comments = now.lines().filter_map(|line| Some(&line[comment_at(line)?..]));
        if comments.any(|comment| !then.contains(comment)) {
            return self.set(place, Some(new));
        }
        match (&mut self.syntax, &earlier.syntax) {
            (Syntax::Toml(document), Syntax::Toml(earlier)) => {
                let old = item(earlier, was_at);
                let entry =
                    place.iter().try_fold(document.as_item_mut(), |it, key| it.get_mut(key));
                if !entry.zip(old).is_some_and(|(entry, old)| copy_toml(entry, old)) {
                    return self.set(place, Some(new));
                }
            }
            (Syntax::Json(root), _) => {
                // Pass the old text as a number. The library writes a number's text unchanged, and
                // has no other way to insert raw text.
                property(root, place)
                    .ok_or_else(|| shape(place))?
                    .set_value(CstInputValue::Number(then));
                // Only a parse of the whole file makes that text's members editable.
                if earlier.get(was_at) != Some(new) {
                    *root = parse_json(&root.to_string())?;
                }
            }
            _ => return self.set(place, Some(new)),
        }
        self.syntax.change(place, earlier.get(was_at), Some(new))
    }
}

impl Syntax {
    /// Writes only the members that differ.
    fn change(
        &mut self,
        place: &[&str],
        old: Option<&Value>,
        new: Option<&Value>,
    ) -> Result<(), Malformed> {
        if old == new {
            return Ok(());
        }
        let members = new.and_then(Value::as_object).filter(|members| !members.is_empty());
        let Some(members) = members.filter(|_| old.is_none_or(Value::is_object)) else {
            let written = match self {
                Self::Json(root) => write_json(root, place, new),
                Self::Toml(document) => write_toml(document, place, new),
            };
            return written.ok_or_else(|| shape(&place[..place.len().saturating_sub(1)]));
        };
        let removed = old.and_then(Value::as_object).into_iter().flat_map(|old| old.keys());
        let removed = removed.filter(|key| !members.contains_key(*key));
        let mut keys: Vec<_> = members.keys().chain(removed).map(String::as_str).collect();
        keys.sort_by_key(|key| !["type", "command"].contains(key));
        keys.into_iter().try_for_each(|key| {
            self.change(&[place, &[key]].concat(), old.and_then(|it| it.get(key)), members.get(key))
        })
    }

    /// The text of the entry at `place`.
    fn source(&self, place: &[&str]) -> String {
        let source = match self {
            Self::Json(root) => {
                property(root, place).and_then(|it| it.value()).map(|it| it.to_string())
            }
            Self::Toml(document) => item(document, place).map(|item| match item.as_table() {
                Some(table) => {
                    let mut table = table.clone();
                    table.decor_mut().clear();
                    DocumentMut::from(table).to_string()
                }
                None => item.to_string(),
            }),
        };
        source.unwrap_or_default()
    }
}

fn shape(place: &[&str]) -> Malformed {
    Malformed::Shape(if place.is_empty() { "the file".into() } else { place.join(".") })
}

fn parse_json(text: &str) -> Result<CstRootNode, Malformed> {
    CstRootNode::parse(text, &ParseOptions::default()).map_err(|it| Malformed::json(text, &it))
}

fn property(root: &CstRootNode, place: &[&str]) -> Option<CstObjectProp> {
    let (key, parents) = place.split_last()?;
    parents.iter().try_fold(root.object_value()?, |it, key| it.object_value(key))?.get(key)
}

/// `None` if something on the way to `place` is not an object.
fn write_json(root: &CstRootNode, place: &[&str], new: Option<&Value>) -> Option<()> {
    let (key, parents) = place.split_last()?;
    let top = root.object_value_or_create()?;
    let object = parents.iter().try_fold(top, |it, key| it.object_value_or_create(key))?;
    match (object.get(key), new) {
        (Some(old), Some(new)) => old.set_value(json_input(new)),
        (Some(old), None) => old.remove(),
        (None, Some(new)) => drop(object.append(key, json_input(new))),
        (None, None) => {}
    }
    Some(())
}

fn json_input(value: &Value) -> CstInputValue {
    match value {
        Value::Null => CstInputValue::Null,
        Value::Bool(it) => CstInputValue::Bool(*it),
        Value::Number(it) => CstInputValue::Number(it.to_string()),
        Value::String(it) => it.into(),
        Value::Array(items) => CstInputValue::Array(items.iter().map(json_input).collect()),
        Value::Object(members) => CstInputValue::Object(
            members.iter().map(|(key, it)| (key.clone(), json_input(it))).collect(),
        ),
    }
}

fn item<'a>(document: &'a DocumentMut, place: &[&str]) -> Option<&'a Item> {
    place.iter().try_fold(document.as_item(), |item, key| item.get(key))
}

/// `None` if something on the way to `place` is not a table.
fn write_toml(document: &mut DocumentMut, place: &[&str], new: Option<&Value>) -> Option<()> {
    let (key, parents) = place.split_last()?;
    let mut table: &mut dyn TableLike = document.as_table_mut();
    for parent in parents {
        if !table.contains_key(parent) {
            table.insert(parent, headless_table());
        }
        table = table.get_mut(parent)?.as_table_like_mut()?;
    }
    let Some(new) = new else {
        table.remove(key);
        return Some(());
    };
    let mut new: toml_edit::Value = toml::Value::try_from(new).ok()?.to_string().parse().ok()?;
    match table.get_mut(key).and_then(Item::as_value_mut) {
        Some(old) => {
            // This keeps the comment after the old value.
            *new.decor_mut() = old.decor().clone();
            *old = new;
        }
        None => drop(table.insert(key, new.into())),
    }
    Some(())
}

/// Gives `entry` the members of `old`. Its position and the comments around it stay. Returns false,
/// and does nothing, if the two are different kinds of table.
fn copy_toml(entry: &mut Item, old: &Item) -> bool {
    match (entry, old.clone()) {
        (Item::Table(entry), Item::Table(mut old)) if entry.is_dotted() == old.is_dotted() => {
            forget_positions(&mut old);
            old.set_position(entry.position());
            *old.decor_mut() = entry.decor().clone();
            *entry = old;
        }
        (Item::Value(entry), Item::Value(mut old)) => {
            *old.decor_mut() = entry.decor().clone();
            *entry = old;
        }
        _ => return false,
    }
    true
}

/// A table with no position is written straight after its parent.
fn forget_positions(table: &mut Table) {
    table.set_position(None);
    table.iter_mut().filter_map(|(_, item)| item.as_table_mut()).for_each(forget_positions);
}

/// A table that has no `[header]` of its own while it holds only tables.
pub(crate) fn headless_table() -> Item {
    let mut table = Table::new();
    table.set_implicit(true);
    table.into()
}
