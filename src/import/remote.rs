//! Servers at a URL, named directly or through `mcp-remote`.

use toml_edit::InlineTable;

use super::draft::Draft;
use super::entry::{Entry, Variables};
use super::host::Text;
use super::secrecy::is_secret;
use super::{Skip, skip};

const SCHEMES: [&str; 3] = ["bearer", "basic", "token"];

pub(super) fn read(
    draft: &mut Draft,
    url: &Text,
    kind: &str,
    entry: &mut Entry,
) -> Result<(), Skip> {
    let host = draft.host;
    let mut headers = entry.table(&["headers", "http_headers"], host)?;
    for (name, variable) in entry.table(&["env_http_headers"], host)? {
        headers.insert(name, host.expand(&format!("${{{}}}", variable.value))?);
    }
    if let Some(variable) = entry.text(&["bearer_token_env_var"])? {
        headers.insert("Authorization".into(), host.expand(&format!("Bearer ${{{variable}}}"))?);
    }
    carry(draft, url, kind, &headers)
}

/// `arguments` are those of `mcp-remote`, which fills `variables` into its headers.
pub(super) fn read_bridge(
    draft: &mut Draft,
    mut arguments: &[Text],
    variables: &Variables,
) -> Result<(), Skip> {
    let (mut url, mut kind, mut headers) = (None, "", Variables::new());
    while let Some(word) = arguments.split_off_first() {
        match (word.value.as_str(), arguments.first()) {
            ("--header", Some(header)) => {
                let header = header.split_once(':').map(|(name, it)| (name.trim().to_owned(), it));
                headers.extend(header.map(|(name, text)| (name, filled(text, variables))));
            }
            ("--transport", Some(choice)) if choice.value.starts_with("sse") => kind = "sse",
            ("--transport", _) => kind = "http",
            ("--allow-http", _) => {}
            (option, _) if option.starts_with("--") => {
                let name = option.split('=').next().unwrap_or_default();
                draft.note(format!("its option {name} is left out"));
            }
            _ => url = url.or(Some(word)),
        }
    }
    let Some(url) = url else { return skip("its mcp-remote has no URL") };
    carry(draft, url, kind, &headers)
}

fn filled(mut text: Text, variables: &Variables) -> Text {
    for (name, value) in variables {
        let placeholder = format!("${{{name}}}");
        if text.value.contains(&placeholder) {
            text.value = text.value.replace(&placeholder, &value.value);
            text.gap = value.gap.clone();
        }
    }
    text
}

fn carry(draft: &mut Draft, url: &Text, kind: &str, headers: &Variables) -> Result<(), Skip> {
    if is_secret("", &url.known()?.into()) {
        return skip(
            "its URL seems to hold a secret; pass that in a header, or add the tool by hand",
        );
    }
    draft.set("url", url.value.trim());
    let path = url.value.split('?').next().unwrap_or_default().trim_end_matches('/');
    if kind.eq_ignore_ascii_case("sse") || (kind.is_empty() && path.ends_with("/sse")) {
        draft.set("transport", "sse");
    }
    let mut has_login = false;
    for (name, text) in headers {
        let text = Text { value: text.value.trim().to_owned(), ..text.clone() };
        if !is_secret(name, &text) {
            draft.set_in("headers", name, text.value);
            continue;
        }
        has_login = true;
        let mut goes_to = InlineTable::from_iter([("header", name)]);
        match text.split_once(' ').filter(|(it, _)| SCHEMES.contains(&&*it.to_lowercase())) {
            Some((scheme, token)) => {
                goes_to.insert("prefix", format!("{scheme} ").into());
                draft.secret(name, goes_to, &token);
            }
            None => draft.secret(name, goes_to, &text),
        }
    }
    if !has_login {
        draft.note("if you logged in to it through a browser, that login is not carried over");
    }
    Ok(())
}
