//! The keys of a secret with `mode = "oauth"`: `token_url` and `fields`.

use purser_daemon::config::{Brokered, ContainerConfig, TokenFields};

use super::error::Checked;
use super::node::{Node, Table};

pub(super) const KEYS: &[&str] = &["token_url", "fields"];

const FIELDS: &[&str] = &["access_token", "refresh_token", "id_token", "expires_at"];
const EXAMPLE: &str = "token_url = \"https://auth.example.com/oauth/token\"";

pub(super) fn is_chosen(secret: &Table) -> bool {
    secret.get("mode").is_some_and(|mode| mode.text().is_ok_and(|it| it == "oauth"))
}

/// Adds these keys to `brokered`, which has the secret's `hosts`.
pub(super) fn read(
    node: &Node,
    brokered: Option<Brokered>,
    container: &ContainerConfig,
) -> Checked<Option<Brokered>> {
    let secret = node.table()?;
    if !is_chosen(secret) {
        let stray = KEYS.iter().find_map(|key| secret.get(key));
        let problem = |it: &Node| it.problem("only a login takes it", "add mode = \"oauth\"");
        return stray.map_or(Ok(brokered), |node| Err(problem(node)));
    }
    let url = secret.get("token_url").ok_or_else(|| {
        node.problem(
            "the login has no `token_url`",
            format!("add where it is refreshed, as in {EXAMPLE}"),
        )
    })?;
    let brokered = brokered.ok_or_else(|| {
        let remedy = "add those that get its access token, as in hosts = [\"api.example.com\"]";
        node.problem("the login has no `hosts`", remedy)
    })?;
    let login = brokered.into_login(url.text()?, fields(secret.table("fields")?)?);
    let login = login.ok_or_else(|| url.expected(format!("an endpoint's URL, as in {EXAMPLE}")))?;
    match container.brokered.iter().find(|(_, other)| other.has_issuer_of(&login)) {
        Some((other, _)) => Err(url.problem(
            format!("the secret {other} has the same `token_url`"),
            "give each login a container of its own",
        )),
        None => Ok(Some(login)),
    }
}

fn fields(table: &Table) -> Checked<TokenFields> {
    table.allow(&[FIELDS])?;
    let name = |key| {
        table.read(key, |node| match node.text()? {
            "" => Err(node.expected("the name of a field in the login file")),
            name => Ok(name.to_owned()),
        })
    };
    Ok(TokenFields {
        access_token: name("access_token")?,
        refresh_token: name("refresh_token")?,
        id_token: name("id_token")?,
        expires_at: name("expires_at")?,
    })
}
