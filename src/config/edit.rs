//! Removes, disables and tightens entries in a config's text. The other lines stay as they are written.

use std::collections::BTreeSet;

use toml_edit::visit_mut::{VisitMut, visit_table_mut};
use toml_edit::{Array, DocumentMut, Item, RawString, Table, TableLike, Value};

/// The tables whose entries have `tools` and `bind`.
const OWNERS: [&str; 2] = ["agents", "templates"];

/// Sets or removes the `enabled` of a tool that the config has.
pub(crate) fn set_enabled(config: &mut DocumentMut, tool: &str, is_enabled: bool) {
    let Some(table) = entry(config, "tools", tool) else { return };
    if is_enabled {
        table.remove("enabled");
    } else {
        table.insert("enabled", toml_edit::value(false));
    }
}

/// Removes a tool's table, its name from each list, and the bindings that only it needed.
pub(crate) fn remove_tool(config: &mut DocumentMut, tool: &str) {
    let secrets = keys(get(config.as_item(), &["tools", tool, "secrets"]));
    let tools = config.get_mut("tools").and_then(Item::as_table_like_mut);
    if let Some(Item::Table(table)) = tools.and_then(|tools| tools.remove(tool)) {
        keep_comments(config, &table);
    }
    let owners =
        OWNERS.map(|kind| keys(config.get(kind)).into_iter().map(move |name| (kind, name)));
    for (kind, name) in owners.into_iter().flatten() {
        let needed = needed_secrets(config.as_item(), kind, &name);
        let Some(owner) = entry(config, kind, &name) else { continue };
        if let Some(list) = owner.get_mut("tools").and_then(Item::as_array_mut) {
            remove_item(list, tool);
        }
        if let Some(bind) = owner.get_mut("bind").and_then(Item::as_table_like_mut) {
            secrets.difference(&needed).for_each(|secret| drop(bind.remove(secret)));
        }
    }
}

/// The secrets that an agent or a template may bind: its own and its tools', and those of its
/// template or its agents.
fn needed_secrets(config: &Item, kind: &str, name: &str) -> BTreeSet<String> {
    let template_of = |agent: &str| get(config, &["agents", agent, "template"])?.as_str();
    let mut owners = vec![(kind, name.to_owned())];
    if kind == "agents" {
        owners.extend(template_of(name).map(|template| ("templates", template.to_owned())));
    } else {
        let agents = keys(config.get("agents")).into_iter();
        owners.extend(agents.filter(|it| template_of(it) == Some(name)).map(|it| ("agents", it)));
    }
    let mut needed = BTreeSet::new();
    for (kind, name) in owners {
        let listed = get(config, &[kind, &name, "tools"]).and_then(Item::as_array);
        let tools = listed.into_iter().flatten().filter_map(|tool| Some(("tools", tool.as_str()?)));
        for (kind, name) in tools.chain([(kind, &*name)]) {
            needed.extend(keys(get(config, &[kind, name, "secrets"])));
        }
    }
    needed
}

/// The keys of an entry's secret. A secret that an agent inherits from its template is copied to
/// the agent first, since the template's other agents may use other hosts.
pub(crate) fn own_secret<'a>(
    config: &'a mut DocumentMut,
    kind: &str,
    name: &str,
    secret: &str,
) -> Option<&'a mut dyn TableLike> {
    let root = config.as_item();
    if get(root, &[kind, name, "secrets", secret]).is_none() {
        let template = get(root, &[kind, name, "template"])?.as_str()?;
        let keys = get(root, &["templates", template, "secrets", secret])?.as_table_like()?;
        let keys = keys.iter().filter_map(|(key, it)| Some((key, it.as_value()?.clone())));
        let mut copy = toml_edit::InlineTable::from_iter(keys);
        copy.fmt();
        let mut dotted = toml_edit::InlineTable::new();
        dotted.set_dotted(true);
        let secrets =
            entry(config, kind, name)?.entry("secrets").or_insert(toml_edit::value(dotted));
        secrets.as_table_like_mut()?.insert(secret, toml_edit::value(copy));
    }
    entry(config, kind, name)?.get_mut("secrets")?.get_mut(secret)?.as_table_like_mut()
}

/// Sets a key, and keeps the comment on its line.
pub(crate) fn set(table: &mut dyn TableLike, key: &str, mut value: Value) {
    if let Some(old) = table.get_mut(key).and_then(Item::as_value_mut) {
        *value.decor_mut() = old.decor().clone();
        *old = value;
        return;
    }
    // In an inline table, the space before the closing brace is stored with the last value.
    if let Some(last) = table.iter_mut().filter_map(|(_, it)| it.as_value_mut()).last()
        && text(last.decor().suffix()) == " "
    {
        last.decor_mut().set_suffix("");
    }
    table.insert(key, Item::Value(value));
}

/// Sets `key` to a list of the `wanted` items. An item that is already there keeps its place and
/// its comment. `plain` normalizes an existing item, for comparison with `wanted`.
pub(crate) fn set_list(
    table: &mut dyn TableLike,
    key: &str,
    wanted: &[String],
    plain: impl Fn(&str) -> String,
) {
    let Some(list) = table.get_mut(key).and_then(Item::as_array_mut) else {
        return set(table, key, Value::from_iter(wanted));
    };
    let old: Vec<_> = list.iter().filter_map(Value::as_str).map(String::from).collect();
    for item in wanted.iter().filter(|item| old.iter().all(|old| plain(old) != **item)) {
        push_item(list, item);
    }
    for item in old.iter().filter(|item| !wanted.contains(&plain(item))) {
        remove_item(list, item);
    }
}

/// Adds an item, on a line of its own if the last item is on one.
fn push_item(list: &mut Array, item: &str) {
    let mut after = text(Some(list.trailing()));
    let Some(last) = list.iter_mut().last() else { return list.push(item) };
    after.insert_str(0, &text(last.decor().suffix()));
    last.decor_mut().set_suffix("");
    let before = text(last.decor().prefix());
    // The comment on the last item's line must stay before the new item.
    let (comment, end) = after.split_at(after.rfind('\n').unwrap_or(0));
    let indent = before.rfind('\n').map(|line| &before[line..]);
    let indent = indent.unwrap_or(if comment.is_empty() { " " } else { "\n  " });
    list.push_formatted(Value::from(item).decorated(format!("{comment}{indent}"), ""));
    list.set_trailing(end);
}

pub(crate) fn entry<'a>(
    config: &'a mut DocumentMut,
    kind: &str,
    name: &str,
) -> Option<&'a mut dyn TableLike> {
    config.get_mut(kind)?.as_table_like_mut()?.get_mut(name)?.as_table_like_mut()
}

fn get<'a>(item: &'a Item, path: &[&str]) -> Option<&'a Item> {
    path.iter().try_fold(item, |item, key| item.get(key))
}

fn keys(table: Option<&Item>) -> BTreeSet<String> {
    let entries = table.and_then(Item::as_table_like).into_iter().flat_map(|table| table.iter());
    entries.map(|(key, _)| key.to_owned()).collect()
}

fn text(raw: Option<&RawString>) -> String {
    raw.and_then(RawString::as_str).unwrap_or_default().to_owned()
}

/// The lines above a table's header are stored with that table. A comment that touches the header
/// is about the table, unless it starts the file. The others move to whatever comes next.
fn keep_comments(config: &mut DocumentMut, removed: &Table) {
    let (above, mut places) = (text(removed.decor().prefix()), Vec::new());
    each_header(config, |table| places.extend(table.position()));
    let is_first = config.get_values().is_empty()
        && places.iter().all(|place| Some(*place) > removed.position());
    let kept = match above.rfind("\n\n") {
        Some(end) => &above[..=end],
        None if is_first => &above,
        None => "",
    };
    let joined = |next: String| match (kept, is_first) {
        ("", true) => next.trim_start_matches('\n').to_owned(),
        _ => format!("{kept}{next}"),
    };
    match places.into_iter().filter(|place| Some(*place) > removed.position()).min() {
        Some(next) => each_header(config, |table| {
            if table.position() == Some(next) {
                let prefix = joined(text(table.decor().prefix()));
                table.decor_mut().set_prefix(prefix);
            }
        }),
        None => {
            let trailing = joined(text(Some(config.trailing())));
            config.set_trailing(trailing);
        }
    }
}

/// Visits each table that has a `[header]`.
fn each_header(config: &mut DocumentMut, visit: impl FnMut(&mut Table)) {
    struct Headers<F>(F);
    impl<F: FnMut(&mut Table)> VisitMut for Headers<F> {
        fn visit_table_mut(&mut self, table: &mut Table) {
            if !table.is_implicit() && !table.is_dotted() {
                self.0(table);
            }
            visit_table_mut(self, table);
        }
    }
    visit_table_mut(&mut Headers(visit), config.as_table_mut());
}

/// Removes `name`, and its line if it has one to itself. The comment at the end of a line is stored
/// with the next item.
fn remove_item(list: &mut Array, name: &str) {
    let Some(index) = list.iter().position(|item| item.as_str() == Some(name)) else { return };
    let removed = list.remove(index);
    let before = text(removed.decor().prefix());
    let without_line = |after: &str| {
        let (start, end) = (before.rfind('\n')?, after.find('\n')?);
        Some(format!("{}{}", &before[..start], &after[end..]))
    };
    if let Some(next) = list.get_mut(index) {
        let after = text(next.decor().prefix());
        let other = if after.contains('\n') { &after } else { &before };
        next.decor_mut().set_prefix(without_line(&after).unwrap_or(other.clone()));
    } else {
        let after = text(removed.decor().suffix()) + &text(Some(list.trailing()));
        let other = if before.contains('#') { &before } else { &after };
        list.set_trailing(without_line(&after).unwrap_or(other.clone()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn without_t(config: &str) -> String {
        let mut config = config.parse().unwrap();
        remove_tool(&mut config, "t");
        config.to_string()
    }

    #[test]
    fn a_removed_tool_takes_only_its_own_comments_with_it() {
        for (config, expected) in [
            ("# Mine\n[tools.t]\na = 1\n\n[tools.u]\n", "# Mine\n\n[tools.u]\n"),
            ("[tools.t]\n[tools.t.env]\n\n# U\n[tools.u]\n", "# U\n[tools.u]\n"),
            ("a = 1\n\n# Work\n\n# T\n[tools.t]\n\n[b]\n", "a = 1\n\n# Work\n\n[b]\n"),
            ("[b]\n# c = 1\n\n[tools.t]\n# End\n", "[b]\n# c = 1\n# End\n"),
            ("tools.t.a = 1\ntools.u = { a = 1 } # U\n", "tools.u = { a = 1 } # U\n"),
        ] {
            assert_eq!(without_t(config), expected);
        }
    }

    #[test]
    fn a_list_keeps_its_layout_and_the_comments_on_its_other_items() {
        for (list, expected) in [
            ("['t', 'a']", "['a']"),
            ("[ 'a', 't' ]", "[ 'a' ]"),
            ("['t']", "[]"),
            ("[\n  'a', # A\n  't', # T\n  'b', # B\n]", "[\n  'a', # A\n  'b', # B\n]"),
            ("[\n  'a', # A\n  't', # T\n]", "[\n  'a', # A\n]"),
            ("[\n  'a', # A\n  't' # T\n]", "[\n  'a' # A\n]"),
            ("[\n  'a', 't', # both\n  'b',\n]", "[\n  'a', # both\n  'b',\n]"),
        ] {
            let config = |list| format!("[templates.a]\ntools = {list} # Mine\n");
            assert_eq!(without_t(&config(list)), config(expected));
        }
    }

    #[test]
    fn a_list_that_is_set_keeps_its_layout_and_the_comments_on_what_stays() {
        for (old, new) in [
            ("'public'", r#"["a", "b"]"#),
            ("['x', 'A']", r#"['A', "b"]"#),
            ("[ 'a', 'x' ]", r#"[ 'a', "b" ]"#),
            ("[\n  'x', # X\n  'a', # A\n]", "[\n  'a', # A\n  \"b\",\n]"),
            ("[\n  'a', # A\n  'x' # X\n]", "[\n  'a', # A\n  \"b\"\n]"),
            ("['a' # A\n]", "['a', # A\n  \"b\"\n]"),
        ] {
            let config = |list| format!("# Above\nk = {list} # Beside\n");
            let mut edited: DocumentMut = config(old).parse().unwrap();
            set_list(edited.as_table_mut(), "k", &["a".into(), "b".into()], str::to_lowercase);
            assert_eq!(edited.to_string(), config(new));
        }
    }

    #[test]
    fn a_secret_gets_a_key_however_it_is_written_and_a_template_is_left_alone() {
        let template = "[templates.t]\nsecrets.K.env = 'K' # T\n[agents.a]\n";
        for (old, new) in [
            ("secrets.K = { env = 'K' } # K", "secrets.K = { env = 'K', k = 1 } # K"),
            ("secrets.K.env = 'K' # K\nb = 2", "secrets.K.env = 'K' # K\nsecrets.K.k = 1\nb = 2"),
            ("template = 't'", "template = 't'\nsecrets.K = { env = 'K', k = 1 }"),
        ] {
            let mut config = format!("{template}{old}\n").parse().unwrap();
            set(own_secret(&mut config, "agents", "a", "K").unwrap(), "k", 1.into());
            assert_eq!(config.to_string(), format!("{template}{new}\n"));
        }
    }

    #[test]
    fn a_binding_stays_while_anything_else_of_its_agent_takes_it() {
        let rest = "[tools.u]\nsecrets.B = {}\n[agents.a]\ntemplate = 'x'\ntools = ['u']\n";
        let config = format!(
            "[tools.t]\nsecrets = {{ A = {{}}, B = {{}} }}\n{rest}\
             [templates.x]\nbind.A = 'k'\nbind.B = 'k'\n[agents.b]\nbind.B = 'k'\nbind.C = 'k'\n"
        );
        let expected = format!("{rest}[templates.x]\nbind.B = 'k'\n[agents.b]\nbind.C = 'k'\n");
        assert_eq!(without_t(&config), expected);
    }
}
