//! TOML values with their positions in the file.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::Range;
use std::str::FromStr;
use std::sync::LazyLock;

use indexmap::IndexMap;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::error::{Checked, Problem};
use super::nearest::{is_typo, suggest};

/// A key and its value, or an item of a list.
#[derive(Clone, Debug)]
pub(super) struct Node {
    /// The dotted keys that lead here, such as `tools.github.image`.
    pub(super) path: String,
    /// The last of those keys.
    pub(super) key: String,
    /// The offset of the key, or of the item.
    at: usize,
    span: Range<usize>,
    value: Value,
}

#[derive(Clone, Debug)]
enum Value {
    Text(String),
    /// A number, boolean or date: as written, and as JSON if it has such a form.
    Literal(String, Option<serde_json::Value>),
    List(Vec<Node>),
    Table(Table),
}

impl Node {
    fn new(path: &str, key: &str, at: usize, value: Spanned<DeValue<'_>>) -> Self {
        let span = value.span();
        let value = match value.into_inner() {
            DeValue::String(text) => Value::Text(text.into()),
            DeValue::Integer(n) => {
                let json = i64::from_str_radix(n.as_str(), n.radix()).ok();
                Value::Literal(n.to_string(), json.map(Into::into))
            }
            DeValue::Float(n) => {
                let json = n.as_str().parse().ok().and_then(serde_json::Number::from_f64);
                Value::Literal(n.to_string(), json.map(Into::into))
            }
            DeValue::Boolean(flag) => Value::Literal(flag.to_string(), Some(flag.into())),
            DeValue::Datetime(date) => {
                Value::Literal(date.to_string(), Some(date.to_string().into()))
            }
            DeValue::Array(items) => Value::List(
                items
                    .into_iter()
                    .map(|item| Self::new(path, key, item.span().start, item))
                    .collect(),
            ),
            DeValue::Table(table) => Value::Table(Table::new(&format!("{path}."), table)),
        };
        Self { path: path.to_owned(), key: key.to_owned(), at, span, value }
    }

    pub(super) fn problem(&self, cause: impl Display, remedy: impl Display) -> Problem {
        let cause = format!("{}: {cause}", self.path);
        Problem { at: self.at, cause, remedy: remedy.to_string(), hidden: Vec::new() }
    }

    /// The problem that the value is not of the form `form`.
    pub(super) fn expected(&self, form: impl Display) -> Problem {
        self.problem("the value has the wrong form", format!("write {form}"))
    }

    /// Keeps this node's values out of `problem`'s excerpt.
    pub(super) fn hide_in(&self, problem: Problem) -> Problem {
        Problem { hidden: self.value_spans(), ..problem }
    }

    pub(super) fn value_spans(&self) -> Vec<Range<usize>> {
        match &self.value {
            Value::Table(table) => table.nodes().flat_map(Self::value_spans).collect(),
            Value::List(items) => items.iter().flat_map(Self::value_spans).collect(),
            Value::Text(_) | Value::Literal(..) => vec![self.span.clone()],
        }
    }

    pub(super) fn text(&self) -> Checked<&str> {
        match &self.value {
            Value::Text(_) => self.scalar(),
            _ => Err(self.expected("one text, in quotes")),
        }
    }

    /// Text, or a number, boolean or date as it was written.
    pub(super) fn scalar(&self) -> Checked<&str> {
        match &self.value {
            Value::Text(text) if text.contains('\0') => {
                Err(self.problem("the text holds a NUL character", "remove it"))
            }
            Value::Text(text) | Value::Literal(text, _) => Ok(text),
            _ => Err(self.expected("a single value, not a list or a table")),
        }
    }

    /// Parses `text`. The message of `T`'s error should read "cause; remedy".
    pub(super) fn parse<T: FromStr<Err: Display>>(&self, text: &str) -> Checked<T> {
        text.parse().map_err(|error: T::Err| {
            let error = error.to_string();
            let (cause, remedy) = error.rsplit_once("; ").unwrap_or((&error, "correct it"));
            self.problem(cause, remedy)
        })
    }

    pub(super) fn one_of<T: Clone>(&self, choices: &[(&str, T)]) -> Checked<T> {
        let text = self.scalar()?;
        let chosen = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text.trim()));
        chosen.map(|(_, choice)| choice.clone()).ok_or_else(|| {
            let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
            self.problem(
                format!("unknown value {text:?}"),
                suggest(text, &names).unwrap_or_default(),
            )
        })
    }

    pub(super) fn flag(&self) -> Checked<bool> {
        self.one_of(&[("true", true), ("false", false)])
    }

    /// The items of a list. The error shows `example` as a valid one.
    pub(super) fn list(&self, example: &str) -> Checked<&[Self]> {
        match &self.value {
            Value::List(items) => Ok(items),
            _ => Err(self.expected(format!("a list, as in {} = {example}", self.key))),
        }
    }

    pub(super) fn table(&self) -> Checked<&Table> {
        match &self.value {
            Value::Table(table) => Ok(table),
            // A value in place of a table may be a secret, so hide it.
            _ => Err(self.hide_in(self.expected(format!(
                "a table: `key = value` lines under [{}], or {{ key = value }}",
                self.path
            )))),
        }
    }

    pub(super) fn json(&self) -> Checked<serde_json::Value> {
        match &self.value {
            Value::Text(text) => Ok(text.as_str().into()),
            Value::Literal(_, json) => json
                .clone()
                .ok_or_else(|| self.problem("JSON has no such number", "put it in quotes")),
            Value::List(items) => items.iter().map(Self::json).collect(),
            Value::Table(table) => {
                table.nodes().map(|node| Ok((&node.key, node.json()?))).collect()
            }
        }
    }

    fn adopt(&mut self, owner: &Self, rewrite: &dyn Fn(&str) -> String) {
        (self.at, self.span) = (owner.at, owner.span.clone());
        match &mut self.value {
            Value::Text(text) => *text = rewrite(text),
            Value::Literal(..) => {}
            Value::List(items) => items.iter_mut().for_each(|item| item.adopt(owner, rewrite)),
            Value::Table(table) => table.adopt(owner, rewrite),
        }
    }

    fn unknown_key(&self, valid: &[&str]) -> Problem {
        let problem = self.problem("unknown key", suggest(&self.key, valid).unwrap_or_default());
        // Hide the value unless the key is a typo of a valid one. It may be a secret variable that
        // was meant for `env`.
        let is_harmless = valid.iter().any(|key| *key != "env" && is_typo(&self.key, key))
            && !matches!(self.value, Value::Table(_));
        if is_harmless { problem } else { self.hide_in(problem) }
    }
}

/// Keys in the order in which they were written.
#[derive(Clone, Debug, Default)]
pub(super) struct Table(IndexMap<String, Node>);

impl Table {
    pub(super) fn new(prefix: &str, table: DeTable<'_>) -> Self {
        let nodes = table.into_iter().map(|(key, value)| {
            let (at, key) = (key.span().start, key.into_inner());
            (key.to_string(), Node::new(&format!("{prefix}{key}"), &key, at, value))
        });
        let mut nodes: IndexMap<_, _> = nodes.collect();
        nodes.sort_by(|_, a, _, b| a.at.cmp(&b.at));
        Self(nodes)
    }

    pub(super) fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.0.values()
    }

    pub(super) fn get(&self, key: &str) -> Option<&Node> {
        self.0.get(key)
    }

    /// Reads `key`, if it is there.
    pub(super) fn read<'a, T>(
        &'a self,
        key: &str,
        reader: impl FnOnce(&'a Node) -> Checked<T>,
    ) -> Checked<Option<T>> {
        self.get(key).map(reader).transpose()
    }

    /// Reads every value.
    pub(super) fn read_all<T>(
        &self,
        reader: impl Fn(&Node) -> Checked<T>,
    ) -> Checked<BTreeMap<String, T>> {
        self.nodes().map(|node| Ok((node.key.clone(), reader(node)?))).collect()
    }

    /// The table at `key`, which is empty if it is left out.
    pub(super) fn table(&self, key: &str) -> Checked<&Self> {
        static EMPTY: LazyLock<Table> = LazyLock::new(Table::default);
        self.get(key).map_or(Ok(&EMPTY), Node::table)
    }

    /// The list at `key`, which is empty if it is left out.
    pub(super) fn list(&self, key: &str, example: &str) -> Checked<&[Node]> {
        self.get(key).map_or(Ok(&[]), |node| node.list(example))
    }

    /// Refuses every key that is in none of `groups`.
    pub(super) fn allow(&self, groups: &[&[&str]]) -> Checked<()> {
        let valid = groups.concat();
        let unknown = self.nodes().find(|node| !valid.contains(&node.key.as_str()));
        unknown.map_or(Ok(()), |node| Err(node.unknown_key(&valid)))
    }

    /// Refuses only the keys that are nearly one of `keys`.
    pub(super) fn refuse_misspelt(&self, keys: &[&str]) -> Checked<()> {
        let is_misspelt =
            |node: &&Node| keys.iter().any(|key| node.key != *key && is_typo(&node.key, key));
        self.nodes().find(is_misspelt).map_or(Ok(()), |node| Err(node.unknown_key(keys)))
    }

    pub(super) fn remove(&mut self, key: &str) {
        self.0.shift_remove(key);
    }

    /// For keys that come from another text. Their problems are shown at `owner`, and `rewrite` is
    /// applied to each of their text values.
    pub(super) fn adopt(&mut self, owner: &Node, rewrite: &dyn Fn(&str) -> String) {
        self.0.values_mut().for_each(|node| node.adopt(owner, rewrite));
    }

    /// The keys of `base`, overridden by these. The tables named in `merged` keep the keys of both.
    pub(super) fn over(&self, base: &Self, merged: &[&str]) -> Checked<Self> {
        let mut all = base.clone();
        for mut node in self.nodes().cloned() {
            if merged.contains(&node.key.as_str()) {
                node.value = Value::Table(node.table()?.over(base.table(&node.key)?, &[])?);
            }
            all.0.insert(node.key.clone(), node);
        }
        Ok(all)
    }
}
