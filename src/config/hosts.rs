//! The keys that hand a secret to the broker: `hosts`, and the keys that go with it.

use purser_daemon::config::{Brokered, BrokeredHost, BrokeredKind, ContainerConfig};
use purser_wire::payload::sandbox::Network;
use purser_wire::payload::secret::Mode;

use super::error::Checked;
use super::node::{Node, Table};
use super::oauth;

pub(super) const KEYS: &[&str] = &["hosts", "query", "path", "sign_only"];

const EXAMPLE: &str = "[\"api.example.com\"]";
const AWS_VARIABLE: &str = "SECRET_ACCESS_KEY";

/// Reads these keys for each of the entry's secrets. `container` must already have the secrets.
pub(super) fn read(entry: &Table, container: &mut ContainerConfig) -> Checked<()> {
    for node in entry.table("secrets")?.nodes() {
        let secret = oauth::read(node, brokered(node.table()?)?, container)?;
        let Some(secret) = watched(node.table()?, secret)? else { continue };
        let key = if secret.is_watched() { "watch" } else { "hosts" };
        if container.entry.secrets.get(&node.key).is_some_and(|it| it.mode == Mode::Rotating) {
            let cause = format!(
                "a rotating secret cannot have `{key}`, since the program writes its value"
            );
            return Err(node.problem(cause, format!("remove `{key}`, or use mode = \"oauth\"")));
        }
        if container.network == Network::None {
            let cause = format!("the secret has `{key}`, and the container has no network");
            return Err(node.problem(cause, format!("list them, as in network = {EXAMPLE}")));
        }
        container.broker(&node.key, secret);
    }
    Ok(())
}

/// Reads `watch`. `brokered` is what the secret's `hosts` say.
fn watched(secret: &Table, brokered: Option<Brokered>) -> Checked<Option<Brokered>> {
    let Some(node) = secret.get("watch") else { return Ok(brokered) };
    if brokered.is_some() {
        return Err(node.problem("a secret with `hosts` needs no watching", "remove `watch`"));
    }
    let watched =
        Brokered { hosts: list(node)?, kind: BrokeredKind::Watched, ..Brokered::default() };
    Ok(Some(watched).filter(|it| !it.hosts.is_empty()))
}

/// `None` if the secret has no `hosts`.
fn brokered(secret: &Table) -> Checked<Option<Brokered>> {
    let Some(node) = secret.get("hosts") else {
        let stray = KEYS.iter().find_map(|key| secret.get(key));
        let problem =
            |node: &Node| node.problem("only a secret with `hosts` takes it", "add `hosts`");
        return stray.map_or(Ok(None), |node| Err(problem(node)));
    };
    let hosts = list(node)?;
    if hosts.is_empty() {
        let remedy =
            format!("name one, as in {EXAMPLE}, or remove `hosts` to give the program the value");
        return Err(node.problem("the list has no host", remedy));
    }
    let flag = |key, default| Ok(secret.read(key, Node::flag)?.unwrap_or(default));
    let is_of_aws = secret.read("env", Node::text)?.is_some_and(|it| it.ends_with(AWS_VARIABLE));
    let only_signs = flag("sign_only", is_of_aws)?;
    Ok(Some(Brokered {
        hosts,
        in_query: flag("query", false)?,
        in_path: flag("path", false)?,
        in_any_header: false,
        kind: if only_signs { BrokeredKind::SigningKey } else { BrokeredKind::Key },
    }))
}

pub(super) fn list(node: &Node) -> Checked<Vec<BrokeredHost>> {
    let host = |node: &Node| {
        let text = node.text()?.trim().to_lowercase();
        let parsed = text.trim_end_matches('/').parse();
        parsed.map_err(|remedy| node.problem(format!("{text:?} is not a host"), remedy))
    };
    node.list(EXAMPLE)?.iter().map(host).collect()
}
