//! The `network` key.

use purser_wire::payload::egress::Host;
use purser_wire::payload::sandbox::Network;

use super::error::{Checked, Problem};
use super::node::Node;

const WORDS: &[(&str, Network)] = &[("public", Network::Public), ("none", Network::None)];
const EXAMPLE: &str = "[\"api.example.com\"]";

pub(super) fn read(node: &Node) -> Checked<Network> {
    let Ok(entries) = node.list(EXAMPLE) else {
        return node.one_of(WORDS).map_err(|problem| Problem {
            remedy: format!("{} (hosts go in a list, as in {EXAMPLE})", problem.remedy),
            ..problem
        });
    };
    let mut hosts = entries.iter().map(entry).collect::<Checked<Vec<_>>>()?;
    hosts.retain(|host| host != "public");
    Ok(match (hosts.len() < entries.len(), hosts.is_empty()) {
        (false, true) => Network::None,
        (false, false) => Network::Hosts(hosts),
        (true, true) => Network::Public,
        (true, false) => Network::PublicAnd(hosts),
    })
}

fn entry(node: &Node) -> Checked<String> {
    let entry = node.text()?.trim().to_lowercase();
    let remedy = match entry.parse::<Host>() {
        _ if entry == "none" => "write network = \"none\", or list only hosts".to_owned(),
        Err(invalid) => invalid.to_string(),
        Ok(_) => return Ok(entry),
    };
    Err(node.problem(format!("{entry:?} is not a host"), remedy))
}
