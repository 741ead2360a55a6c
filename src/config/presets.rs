//! The keys `preset` and `base_url`. A preset is an agent template that ships with Purser.

use reqwest::Url;
use toml::de::DeTable;

use super::error::Checked;
use super::node::{Node, Table};

pub(super) const KEYS: &[&str] = &["preset", "base_url"];

/// Each preset's name and text.
pub(crate) const PRESETS: &[(&str, &str)] = &[
    ("codex", include_str!("../../config/presets/codex.toml")),
    ("claude-code", include_str!("../../config/presets/claude-code.toml")),
    ("gemini", include_str!("../../config/presets/gemini.toml")),
    ("opencode", include_str!("../../config/presets/opencode.toml")),
];

/// The keys of the preset that `agent` names, if any.
///
/// In its values, `${base_url}` is replaced by the agent's `base_url` or else the preset's own, and
/// `${base_origin}` by that URL's scheme, host and port.
pub(super) fn read(agent: &Table) -> Checked<Table> {
    let Some(choice) = agent.get("preset") else {
        let problem = |it: &Node| it.problem("only a preset takes it", "add `preset`");
        return agent.get("base_url").map_or(Ok(Table::default()), |node| Err(problem(node)));
    };
    let preset = DeTable::parse(choice.one_of(PRESETS)?).expect("a preset is TOML");
    let mut preset = Table::new(&format!("{}.", choice.path), preset.into_inner());
    let url = agent.get("base_url").or(preset.get("base_url")).map(base_url).transpose()?;
    let url = url.expect("a preset has a `base_url`");
    let (whole, origin) = (url.as_str().trim_end_matches('/'), url.origin().ascii_serialization());
    preset.adopt(choice, &|text| {
        text.replace("${base_origin}", &origin).replace("${base_url}", whole)
    });
    // An agent may have the program in an image of its own.
    if agent.get("image").is_some() {
        preset.remove("package");
    }
    Ok(preset)
}

/// Reads `base_url`. It refuses a URL that would need escaping in JSON or TOML.
fn base_url(node: &Node) -> Checked<Url> {
    let is_plain = |url: &Url| {
        let has_login = !url.username().is_empty() || url.password().is_some();
        let has_end = url.query().is_some() || url.fragment().is_some();
        let is_quotable = !url.as_str().contains(['"', '\\', '{', '$']);
        matches!(url.scheme(), "http" | "https") && !has_login && !has_end && is_quotable
    };
    let form = "a URL with no login and no query, as in \"https://llm.example.com/v1\"";
    let url = Url::parse(node.text()?.trim()).ok().filter(is_plain);
    url.ok_or_else(|| node.hide_in(node.expected(form)))
}
