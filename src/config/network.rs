//! The `network` key.

use std::net::{IpAddr, SocketAddr};

use purser_wire::payload::sandbox::Network;

use super::error::{Checked, Problem};
use super::node::Node;
use super::quantity;

const WORDS: &[(&str, Network)] = &[("public", Network::Public), ("none", Network::None)];
const EXAMPLE: &str = "[\"api.example.com\"]";

pub(super) fn read(node: &Node) -> Checked<Network> {
    match node.list(EXAMPLE) {
        Ok([]) => Ok(Network::None),
        Ok(hosts) => hosts.iter().map(host).collect::<Checked<_>>().map(Network::Hosts),
        Err(_) => node.one_of(WORDS).map_err(|problem| Problem {
            remedy: format!("{} (hosts go in a list, as in {EXAMPLE})", problem.remedy),
            ..problem
        }),
    }
}

fn host(node: &Node) -> Checked<String> {
    let entry = node.text()?.trim().to_lowercase();
    if WORDS.iter().any(|(word, _)| *word == entry) {
        let remedy = format!("write network = {entry:?}, or list only hosts");
        return Err(node.problem(format!("{entry:?} is not a host"), remedy));
    }
    let is_valid = entry.parse::<IpAddr>().is_ok()
        || entry.parse::<SocketAddr>().is_ok_and(|address| address.port() != 0)
        || match entry.split_once(':') {
            Some((name, port)) => is_name(name) && quantity::port(port).is_some(),
            None => is_name(&entry),
        };
    if !is_valid {
        return Err(node.problem(
            format!("{entry:?} is not a host"),
            "write NAME, *.NAME or an IP address, with an optional :PORT and no scheme or path",
        ));
    }
    Ok(entry)
}

fn is_name(pattern: &str) -> bool {
    let name = pattern.strip_prefix("*.").unwrap_or(pattern);
    let is_label = |label: &str| {
        (1..=63).contains(&label.len())
            && label.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
    };
    // Digits and dots alone are a mistyped address.
    name.split('.').all(is_label) && name.contains(|c: char| c.is_ascii_alphabetic())
}
