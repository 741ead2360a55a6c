//! A tool that has a `url`: a remote MCP server, reached by the [bridge](crate::bridge).

use std::collections::HashSet;

use purser_daemon::config::{Brokered, BrokeredHost, ContainerConfig};
use purser_wire::payload::adapter::{Program, SecretSpec};
use purser_wire::payload::egress::Host;
use purser_wire::payload::sandbox::Network;
use purser_wire::pem;
use reqwest::Url;
use reqwest::header::{HeaderName, HeaderValue};
use rustls::pki_types::CertificateDer;
use toml::de::DeTable;

use super::container::{self, Kind};
use super::error::Checked;
use super::locate::Location;
use super::node::{Node, Table};
use super::{hosts, secrets};
use crate::bridge::{self, Remote, SecretPlace, Transport};

pub(super) const KEYS: &[&str] = &["url", "transport", "headers", "ca_file", "oauth"];

/// The container keys that also apply to the bridge's container.
const CONTAINER_KEYS: &[&str] = &["secrets", "provider", "memory", "start_timeout"];

/// The tool keys that apply only to the user's own program, and not to the bridge.
const PROGRAM_KEYS: &[&str] = &["mounts", "port", "path", "project", "project_path"];

const BRIDGE: &str = "image = 'host'\ncommand = ['purser', 'bridge']\nsecrets = {}";
const TRANSPORTS: &[(&str, Transport)] =
    &[("http", Transport::Streamable), ("sse", Transport::Sse)];

/// Reads the tool `owner`, whose keys are `table`. `None` if it has no `url`.
pub(super) fn read(
    owner: &Node,
    table: &Table,
    kind: &Kind,
    location: &Location,
) -> Checked<Option<ContainerConfig>> {
    let Some((url, host)) = table.read("url", url)? else {
        let stray = KEYS.iter().find_map(|key| table.get(key));
        let problem = |node: &Node| node.problem("only a remote server takes it", "add `url`");
        return stray.map_or(Ok(None), |node| Err(problem(node)));
    };
    let is_foreign = |node: &&Node| {
        let key = &&*node.key;
        PROGRAM_KEYS.contains(key)
            || (container::KEYS.contains(key) && !CONTAINER_KEYS.contains(key))
    };
    if let Some(node) = table.nodes().find(is_foreign) {
        return Err(node.problem("a remote server does not take this key", "remove it, or `url`"));
    }
    let remote = Remote {
        url: url.to_owned(),
        transport: table.read("transport", |node| node.one_of(TRANSPORTS))?,
        headers: table.table("headers")?.read_all(header_value)?,
        secrets: table.table("secrets")?.read_all(|node| secret(node, url))?,
        signs_in: super::sign_in::applies(table)?,
    };
    check_header_names(table)?;

    let bridge = Table::new("", DeTable::parse(BRIDGE).expect("it is TOML").into_inner());
    let container = container::read(owner, &bridge.over(table, &[])?, kind, location)?;
    let mut container = container.expect("the bridge has an image");
    container.network = Network::Hosts(vec![host]);
    let entry = &mut container.entry;
    entry.program = Program::Http { port: bridge::PORT, path: "/".into() };
    for name in remote.secrets.keys() {
        let env = Some(bridge::secret_variable(name));
        entry.secrets.insert(name.clone(), SecretSpec { env, ..SecretSpec::default() });
    }
    entry.env.insert(bridge::VARIABLE.into(), serde_json::json!(remote).to_string());
    for node in table.table("secrets")?.nodes() {
        if let Some(secret) = brokered(node, url)? {
            container.broker(&node.key, secret);
        }
    }
    container.authorities =
        table.read("ca_file", |file| certificates(file, location))?.unwrap_or_default();
    // With a brokered secret, the broker connects to the server, so the bridge needs no authorities.
    if container.brokered.is_empty() {
        for (place, der) in container.authorities.iter().enumerate() {
            container.entry.env.insert(format!("{}{place}", bridge::AUTHORITY), hex::encode(der));
        }
    }
    Ok(Some(container))
}

/// A secret is brokered to the server's host, which is all that the bridge reaches. `None` if it has
/// `hosts = []`, which gives the bridge the value.
fn brokered(node: &Node, url: &str) -> Checked<Option<Brokered>> {
    let own = BrokeredHost::of_url(url).expect("the URL was checked");
    let table = node.table()?;
    match table.read("hosts", hosts::list)? {
        Some(listed) if listed.is_empty() => Ok(None),
        Some(listed) if !listed.iter().any(|host| host.includes(&own)) => {
            let cause = format!("its `hosts` leave out the server's own, {own}");
            Err(node.problem(cause, "remove `hosts`, since that is the default"))
        }
        _ => {
            let in_url = table.get("url").is_some();
            let (in_query, in_path) = (in_url, in_url);
            let (hosts, in_any_header) = (vec![own], !in_url);
            Ok(Some(Brokered { hosts, in_query, in_path, in_any_header, ..Brokered::default() }))
        }
    }
}

/// Reads the certificates of `ca_file`. The bridge gets them in variables, since it may run where
/// this machine's files cannot be mounted.
fn certificates(node: &Node, location: &Location) -> Checked<Vec<CertificateDer<'static>>> {
    let path = location.resolve(node, node.text()?)?;
    let remedy = "name a PEM file of certificates; a relative path starts at the config's folder";
    pem::certificates(&path)
        .map_err(|why| node.problem(format!("{}: {why}", path.display()), remedy))
}

/// The URL as it is written, with any `${NAME}`, and the `network` entry that allows it.
fn url(node: &Node) -> Checked<(&str, String)> {
    let invalid = || node.expected("a URL that starts with https:// or http://");
    let url = Url::parse(node.text()?).map_err(|_| invalid())?;
    if !url.username().is_empty() || url.password().is_some() {
        let remedy = "send it from the vault: secrets.NAME = { header = \"Authorization\" }";
        return Err(node.problem("the URL holds a login", remedy));
    }
    let name = url.host_str().unwrap_or_default().trim_end_matches('.');
    let host = format!("{name}:{}", url.port_or_known_default().unwrap_or_default());
    let is_valid = ["http", "https"].contains(&url.scheme()) && host.parse::<Host>().is_ok();
    if is_valid { Ok((node.text()?, host)) } else { Err(invalid()) }
}

fn header_value(node: &Node) -> Checked<String> {
    let value = node.scalar()?;
    HeaderValue::try_from(value).map_err(|_| node.expected("one line of text"))?;
    Ok(value.into())
}

fn secret(node: &Node, url: &str) -> Checked<SecretPlace> {
    let table = secrets::table(node, "{ header = \"Authorization\", prefix = \"Bearer \" }")?;
    table.allow(&[&["header", "prefix", "url", "hosts"]])?;
    if let Some(node) = table.get("url") {
        if let Some(other) = table.get("header").or(table.get("prefix")) {
            return Err(other.problem("this secret goes into the URL", "remove this key, or `url`"));
        }
        let pattern = format!("${{{}}}", node.text()?);
        if !url.contains(&pattern) {
            let remedy = "give the NAME of a ${NAME} in its path or query";
            return Err(node.hide_in(node.problem("the URL has no place for it", remedy)));
        }
        return Ok(SecretPlace::Url { pattern });
    }
    let nowhere = || node.problem("the secret goes nowhere", "add header = \"NAME\"");
    Ok(SecretPlace::Header {
        header: table.read("header", Node::text)?.ok_or_else(nowhere)?.into(),
        prefix: table.read("prefix", header_value)?.unwrap_or_default(),
    })
}

fn check_header_names(table: &Table) -> Checked<()> {
    let mut names: Vec<_> = table.table("headers")?.nodes().map(|it| (it, &*it.key)).collect();
    for secret in table.table("secrets")?.nodes() {
        names.extend(secret.table()?.read("header", |node| Ok((node, node.text()?)))?);
    }
    let mut seen = HashSet::new();
    for (node, name) in names {
        let form = "a header's name alone, as in \"X-Api-Key\"";
        let name = HeaderName::try_from(name).map_err(|_| node.hide_in(node.expected(form)))?;
        if !seen.insert(name) {
            return Err(node.problem("this header is given twice", "remove one"));
        }
    }
    Ok(())
}
