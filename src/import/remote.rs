//! Servers at a URL, named directly or through `mcp-remote`.

use base64::prelude::{BASE64_STANDARD, Engine};
use percent_encoding::percent_decode_str;
use toml_edit::InlineTable;

use super::draft::Draft;
use super::entry::Entry;
use super::host::{Text, Variables};
use super::secrecy::{is_secret, is_secret_in_url};
use super::sign_in::Settings;
use super::{Skip, is_in, skip};

const SCHEMES: &str = "bearer basic token";
/// The options of `mcp-remote` that are left out together with the word after them.
const WITH_VALUES: &str = "--auth-success-url --auth-timeout --bind-host --body-timeout \
    --connect-timeout --header-command --header-command-timeout --header-file --ping-interval \
    --token-endpoint";
const PROXIES: &str = "HTTPS_PROXY https_proxy HTTP_PROXY http_proxy";

pub(super) fn read(
    draft: &mut Draft,
    url: &Text,
    kind: &str,
    entry: &mut Entry,
) -> Result<(), Skip> {
    let host = &draft.host;
    let mut headers = entry.table(&["headers", "http_headers"], host)?;
    for (name, variable) in entry.table(&["env_http_headers"], host)? {
        headers.insert(name, host.expand(&format!("${{{}}}", variable.value))?);
    }
    if let Some(variable) = entry.text(&["bearer_token_env_var"])? {
        headers.insert("Authorization".into(), host.expand(&format!("Bearer ${{{variable}}}"))?);
    }
    let sign_in = Settings::of_entry(draft, entry)?;
    carry(draft, url, kind, headers, sign_in)
}

/// `arguments` are those of `mcp-remote`, which fills `variables` into its headers.
pub(super) fn read_bridge(
    draft: &mut Draft,
    mut arguments: &[Text],
    variables: &Variables,
) -> Result<(), Skip> {
    let (mut url, mut kind, mut headers) = (None, "", Variables::new());
    let (mut unused, mut uses_proxy) =
        (variables.clone(), variables.contains_key("NODE_USE_ENV_PROXY"));
    let (mut sign_in, mut port) = (Settings::default(), None);
    while let Some(word) = arguments.split_off_first() {
        match word.value.as_str() {
            "--header" => {
                let header = arguments.split_off_first().and_then(|it| it.split_once(':'));
                let Some((name, text)) = header else { return skip("its --header has no colon") };
                unused.retain(|name, _| !text.value.contains(&format!("${{{name}}}")));
                headers.insert(name.trim().to_owned(), filled(text, variables));
            }
            "--transport" => {
                let is_sse =
                    arguments.split_off_first().is_some_and(|it| it.value.starts_with("sse"));
                kind = if is_sse { "sse" } else { "http" };
            }
            "--ignore-tool" => {
                let Some(name) = arguments.split_off_first() else { continue };
                draft.deny(name.known()?.to_owned());
            }
            "--enable-proxy" => uses_proxy = true,
            "--allow-http" | "--debug" | "--silent" => {}
            option if option.starts_with("--") => {
                let value = arguments.first().map_or("", |value| &value.value);
                if sign_in.read_option(draft, option, &mut arguments, |it| filled(it, variables))? {
                    unused.retain(|name, _| !value.contains(&format!("${{{name}}}")));
                    continue;
                }
                let name = option.split('=').next().unwrap_or_default();
                draft.note(format!("its option {name} is left out"));
                _ = arguments.split_off(..usize::from(is_in(WITH_VALUES, option)));
            }
            _ if url.is_none() => url = Some(word),
            number => port = port.or(number.parse().ok()),
        }
    }
    if uses_proxy {
        take_proxies(draft, &mut unused)?;
    }
    let Some(url) = url else { return skip("its mcp-remote has no URL") };
    sign_in.set_bridges_port(draft, port);
    carry(draft, url, kind, headers, sign_in)?;
    unused.iter().try_for_each(|(name, text)| bridge_variable(draft, name, text))
}

/// A `url` tool uses the daemon's HTTP proxy, so the entry's proxy must match the one in this
/// process's environment.
fn take_proxies(draft: &mut Draft, variables: &mut Variables) -> Result<(), Skip> {
    for name in PROXIES.split(' ') {
        let Some(proxy) = variables.remove(name) else { continue };
        let is_same = |name| draft.host.variable(name).is_some_and(|it| *it == *proxy.value);
        if !PROXIES.split(' ').any(is_same) {
            return skip(format!(
                "it has a proxy of its own in {name}; set the same HTTPS_PROXY for Purser, and import again"
            ));
        }
        draft.note(format!("it uses the daemon's {name}, so keep that set wherever Purser starts"));
    }
    Ok(())
}

/// A variable of `mcp-remote` that goes into no header.
fn bridge_variable(draft: &mut Draft, name: &str, text: &Text) -> Result<(), Skip> {
    match name {
        "NODE_EXTRA_CA_CERTS" => {
            let Some(file) = draft.host.resolve(text.known()?).filter(|file| file.is_file()) else {
                return skip(format!("the file in its {name} was not found; give its full path"));
            };
            draft.set("ca_file", file.display().to_string());
            draft.note(format!("it trusts only the authorities in {}", file.display()));
        }
        "NODE_TLS_REJECT_UNAUTHORIZED" if text.value == "0" => {
            return skip(
                "it checks no certificate; name its authority in NODE_EXTRA_CA_CERTS instead",
            );
        }
        _ => draft.note(format!("its {name} is left out")),
    }
    Ok(())
}

fn filled(mut text: Text, variables: &Variables) -> Text {
    for (name, value) in variables {
        let placeholder = format!("${{{name}}}");
        if text.value.contains(&placeholder) {
            text.value = text.value.replace(&placeholder, &value.value);
            (text.gap, text.blank) = (value.gap.clone(), value.blank.clone());
            text.secrets.extend(value.secrets.clone());
        }
    }
    text
}

/// Sets `url`. A secret in its path or query becomes a `${NAME}`, and a login becomes a header.
/// Returns whether there was such a secret.
fn set_url(draft: &mut Draft, url: &Text, headers: &mut Variables) -> Result<bool, Skip> {
    let whole = url.value.trim().split('#').next().unwrap_or_default();
    let Some((scheme, rest)) = whole.split_once("://") else {
        url.known()?;
        return skip("its URL does not start with https:// or http://; correct it");
    };
    let (authority, rest) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
    let (login, host) = authority.rsplit_once('@').unwrap_or(("", authority));
    if let Some(gap) = url.piece(login).gap {
        return skip(format!("it needs {gap}; set that, and import again"));
    } else if !login.is_empty() {
        let mut pair: Vec<_> = percent_decode_str(login).collect();
        pair.extend((!login.contains(':')).then_some(b':'));
        let header = format!("Basic {}", BASE64_STANDARD.encode(pair));
        headers.entry("Authorization".into()).or_insert(header.as_str().into());
    }
    let origin = format!("{scheme}://{}", url.piece(host).known()?);

    let mut has_secret = false;
    let mut keep = |name: &str, label: &str, value: &str| {
        let piece = url.piece(value);
        if !is_secret_in_url(name, &piece) {
            return value.to_owned();
        }
        has_secret = true;
        draft.secret_reference("url", "URL", label, &piece)
    };
    let (path, query) = rest.split_once('?').map_or((rest, None), |(path, it)| (path, Some(it)));
    let previous = [""].into_iter().chain(path.split('/'));
    let path: Vec<_> = previous.zip(path.split('/')).map(|(name, it)| keep(name, "", it)).collect();
    let mut written = origin + &path.join("/");
    for (place, parameter) in query.into_iter().flat_map(|query| query.split('&')).enumerate() {
        written.push(if place == 0 { '?' } else { '&' });
        // A key with no name may end in base64's `=`.
        let pair =
            parameter.split_once('=').filter(|(name, _)| !is_secret_in_url("", &(*name).into()));
        written += &match pair {
            Some((name, value)) => format!("{name}={}", keep(name, name, value)),
            None => keep("", "", parameter),
        };
    }
    draft.set("url", written);
    Ok(has_secret)
}

pub(super) fn carry(
    draft: &mut Draft,
    url: &Text,
    kind: &str,
    mut headers: Variables,
    sign_in: Settings,
) -> Result<(), Skip> {
    let has_login = set_url(draft, url, &mut headers)?
        || headers.keys().any(|name| name.eq_ignore_ascii_case("authorization"));
    if kind.eq_ignore_ascii_case("sse") {
        draft.set("transport", "sse");
    }
    for (name, text) in &headers {
        let text = Text { value: text.value.trim_start().to_owned(), ..text.clone() };
        if !is_secret(name, &text) {
            draft.set_in("headers", name, text.value.trim());
            continue;
        }
        let mut goes_to = InlineTable::from_iter([("header", name)]);
        match text.split_once(' ').filter(|(it, _)| is_in(SCHEMES, &it.to_lowercase())) {
            Some((scheme, token)) => {
                goes_to.insert("prefix", format!("{scheme} ").into());
                draft.secret(name, goes_to, &token);
            }
            None => draft.secret(name, goes_to, &text),
        }
    }
    sign_in.write(draft, has_login)
}
