//! The `oauth` table of a tool that has a `url`.

use purser_daemon::config::{ContainerConfig, GrantType, OAuthConfig, SignIn, is_loopback};
use reqwest::Url;

use super::error::Checked;
use super::node::{Node, Table};

const KEYS: &[&str] = &[
    "grant",
    "issuer",
    "client_id",
    "client_secret_key",
    "client_metadata_url",
    "callback_port",
    "callback_url",
    "scopes",
    "resource",
    "parameters",
];
const GRANTS: &[(&str, GrantType)] = &[
    ("authorization_code", GrantType::AuthorizationCode),
    ("client_credentials", GrantType::ClientCredentials),
];
/// The parameters of a sign-in link that Purser writes itself.
const OWN_PARAMETERS: &str = "client_id code_challenge code_challenge_method redirect_uri resource response_type scope state";

/// `None` for a tool that has no `url`, or that authenticates with its own secrets.
pub(super) fn read(tool: &Table, container: &ContainerConfig) -> Checked<Option<SignIn>> {
    let Some(server) = tool.get("url") else { return Ok(None) };
    if !applies(tool)? {
        return Ok(None);
    }
    Ok(Some(SignIn {
        server: web_url(server)?,
        headers: tool.table("headers")?.read_all(|header| Ok(header.scalar()?.to_owned()))?,
        authorities: container.authorities.clone(),
        oauth: settings(tool.table("oauth")?)?,
    }))
}

/// Whether a 401 from this `url` tool's server means that it needs a login, and not that its
/// `secrets` are wrong.
pub(super) fn applies(tool: &Table) -> Checked<bool> {
    let (headers, secrets) = (tool.table("headers")?, tool.table("secrets")?);
    let is_authorization = |name: &str| name.eq_ignore_ascii_case("authorization");
    let mut rival = headers.nodes().find(|header| is_authorization(&header.key));
    for secret in secrets.nodes() {
        if secret.table()?.read("header", Node::text)?.is_none_or(is_authorization) {
            rival = Some(secret);
        }
    }
    match (tool.get("oauth"), rival) {
        (Some(oauth), Some(rival)) => Err(oauth.problem(
            format!("the tool already gets in with {}", rival.path),
            "remove one of the two",
        )),
        (Some(_), None) => Ok(true),
        (None, rival) => Ok(rival.is_none() && secrets.nodes().next().is_none()),
    }
}

fn settings(table: &Table) -> Checked<OAuthConfig> {
    if let Some(secret) = table.get("client_secret") {
        let remedy = "write client_secret_key = \"KEY\", and run `purser vault set KEY`";
        return Err(secret.hide_in(secret.problem("a secret belongs in the vault", remedy)));
    }
    table.allow(&[KEYS])?;
    let as_written = |node: &Node| web_url(node).and(node.text().map(String::from));
    let scope = |node: &Node| Ok(node.text()?.to_owned());
    let oauth = OAuthConfig {
        grant: table.read("grant", |node| node.one_of(GRANTS))?.unwrap_or_default(),
        issuer: table.read("issuer", as_written)?,
        client_id: table.read("client_id", Node::scalar)?.map(String::from),
        client_secret_key: table.read("client_secret_key", |node| node.parse(node.text()?))?,
        client_metadata_url: table.read("client_metadata_url", as_written)?,
        callback: callback(table)?,
        scopes: table
            .read("scopes", |node| node.list("[\"read\"]")?.iter().map(scope).collect())?,
        resource: table.read("resource", resource)?,
        parameters: table.table("parameters")?.read_all(parameter)?,
    };
    let needs = |key: &str, other: &str| match (table.get(key), table.get(other)) {
        (Some(node), None) => Err(node.problem("it is not enough alone", format!("add `{other}`"))),
        _ => Ok(()),
    };
    needs("client_secret_key", "client_id")?;
    if oauth.grant == GrantType::ClientCredentials {
        needs("grant", "client_secret_key")?;
    }
    Ok(oauth)
}

fn web_url(node: &Node) -> Checked<Url> {
    let url = Url::parse(node.text()?).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
    url.ok_or_else(|| node.expected("a URL that starts with https:// or http://"))
}

fn resource(node: &Node) -> Checked<Url> {
    let url = Url::parse(node.text()?).ok().filter(Url::has_host);
    url.ok_or_else(|| node.expected("a URL, as in \"https://api.example.com/\""))
}

fn callback(table: &Table) -> Checked<Option<Url>> {
    let (node, url, form) = match (table.get("callback_port"), table.get("callback_url")) {
        (None, None) => return Ok(None),
        (Some(port), Some(_)) => {
            return Err(port.problem("`callback_url` has the port too", "remove one of the two"));
        }
        (Some(port), None) => {
            let url = port.scalar()?.parse().ok().map(crate::login::callback_url);
            (port, url, "a port from 1 to 65535")
        }
        (None, Some(url)) => {
            let form =
                "a URL of this machine with a port, as in \"http://localhost:3118/callback\"";
            (url, Url::parse(url.text()?).ok(), form)
        }
    };
    let is_local = |url: &Url| url.scheme() == "http" && is_loopback(url) && url.port() > Some(0);
    url.filter(is_local).map(Some).ok_or_else(|| node.expected(form))
}

fn parameter(node: &Node) -> Checked<String> {
    if OWN_PARAMETERS.split(' ').any(|own| own == node.key) {
        return Err(node.problem("Purser sets this parameter itself", "remove it"));
    }
    Ok(node.scalar()?.to_owned())
}
