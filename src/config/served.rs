//! The keys of the `[provider]` table that are for `purser provider`.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;

use purser_provider::listener::Certificate;
use purser_wire::payload::provider::DEFAULT_PORT;

use super::error::Checked;
use super::locate::Location;
use super::node::{Node, Table};

const KEYS: &[&str] = &[
    "listen",
    "tokens",
    "tls",
    "cert_file",
    "key_file",
    "allow_host_image",
    "allow_private_network",
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct ProviderConfig {
    pub(crate) listen: SocketAddr,
    /// Each identity's token file.
    pub(crate) tokens: BTreeMap<String, PathBuf>,
    pub(crate) tls: Tls,
    pub(crate) allow_host_image: bool,
    pub(crate) allow_private_network: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Tls {
    Off,
    SelfSigned,
    Files(Certificate),
}

impl ProviderConfig {
    /// The files that no container may read.
    pub(crate) fn secret_files(&self) -> impl Iterator<Item = PathBuf> {
        let key = if let Tls::Files(files) = &self.tls { Some(&files.key_file) } else { None };
        self.tokens.values().chain(key).cloned()
    }
}

/// `None` if the table only chooses a runtime.
pub(super) fn read(node: &Node, location: &Location) -> Checked<Option<ProviderConfig>> {
    let table = node.table()?;
    table.allow(&[KEYS, super::runtime::KEYS])?;
    if table.get("runtime").is_some() && KEYS.iter().all(|key| table.get(key).is_none()) {
        return Ok(None);
    }
    let listen = table.read("listen", super::listen)?;
    let listen = listen.unwrap_or((Ipv4Addr::LOCALHOST, DEFAULT_PORT).into());
    let tokens = table.table("tokens")?.read_all(|identity| {
        // Hide the value in errors, since the user may have written the token instead of its file.
        let file = identity.text().and_then(|file| location.resolve(identity, file));
        let name = identity.parse::<purser_daemon::config::ProviderName>(&identity.key);
        name.and(file).map_err(|problem| identity.hide_in(problem))
    })?;
    if tokens.is_empty() {
        let remedy =
            "add tokens = { NAME = \"FILE\" }, with each daemon's name and its token's file";
        return Err(node.problem("no daemon could use this provider", remedy));
    }
    Ok(Some(ProviderConfig {
        listen,
        tokens,
        tls: tls(table, listen, location)?,
        allow_private_network: table.read("allow_private_network", Node::flag)?.unwrap_or(false),
        allow_host_image: table.read("allow_host_image", Node::flag)?.unwrap_or(false),
    }))
}

fn tls(table: &Table, listen: SocketAddr, location: &Location) -> Checked<Tls> {
    let path = |node: &Node| location.resolve(node, node.text()?);
    let off = table.read("tls", |node| Ok((!node.flag()?).then_some(node)))?.flatten();
    match (off, table.get("cert_file"), table.get("key_file")) {
        (Some(off), ..) if !listen.ip().is_loopback() => Err(off.problem(
            format!("on {listen}, plain text would show the network every token and secret"),
            "remove this key, or listen on loopback",
        )),
        (Some(_), None, None) => Ok(Tls::Off),
        (Some(off), ..) => {
            Err(off.problem("a certificate is also given", "remove one or the other"))
        }
        (None, None, None) => Ok(Tls::SelfSigned),
        (None, Some(cert), Some(key)) => {
            Ok(Tls::Files(Certificate { cert_file: path(cert)?, key_file: path(key)? }))
        }
        (None, Some(alone), None) | (None, None, Some(alone)) => Err(alone.problem(
            "`cert_file` and `key_file` go together",
            "give both, or neither for a self-signed certificate",
        )),
    }
}
