//! How a client or `mcp-remote` signs in to a server, as a tool's `oauth` table.

use serde_json::{Map, Value};

use super::draft::Draft;
use super::entry::Entry;
use super::host::{Text, Variables};
use super::{Skip, is_in, skip};

/// Each key of `oauth`, and its names in clients' settings, in lower case and without `_`.
const SETTINGS: [(&str, &str); 8] = [
    ("client_id", "clientid"),
    ("client_secret", "clientsecret"),
    ("scopes", "scope scopes"),
    ("callback_port", "callbackport"),
    ("callback_url", "redirecturi callbackurl"),
    ("issuer", "issuer"),
    ("client_metadata_url", "clientmetadataurl"),
    ("resource", "resource oauthresource"),
];

/// The options of `mcp-remote` that take the value of one key.
const OPTIONS: [(&str, &str); 3] = [
    ("--authorization-server", "issuer"),
    ("--client-metadata-url", "client_metadata_url"),
    ("--resource", "resource"),
];

#[derive(Default)]
pub(super) struct Settings {
    values: Vec<(&'static str, Text)>,
    parameters: Variables,
    /// The host and the path of `mcp-remote`'s redirect URL, if its options change them.
    host: Option<String>,
    path: Option<String>,
    /// The entry says that the server wants a sign-in.
    is_wanted: bool,
}

impl Settings {
    pub(super) fn of_entry(draft: &mut Draft, entry: &mut Entry) -> Result<Self, Skip> {
        let mut settings = Self::default();
        let mut members = match entry.take(&["oauth", "auth"]) {
            Some(Value::Object(members)) if members.get("enabled") != Some(&false.into()) => {
                settings.is_wanted = true;
                members
            }
            _ => Map::new(),
        };
        members.remove("enabled");
        for key in ["scopes", "oauth_resource"] {
            members.extend(entry.take(&[key]).map(|value| (key.into(), value)));
        }
        let host = draft.host.clone();
        settings.read_members(draft, members, |text| host.expand(text))?;
        Ok(settings)
    }

    /// Takes the option's value from `arguments`. `false` if the option is not about signing in.
    pub(super) fn read_option(
        &mut self,
        draft: &mut Draft,
        option: &str,
        arguments: &mut &[Text],
        fill: impl Fn(Text) -> Text,
    ) -> Result<bool, Skip> {
        let mut value = || {
            let missing = || Skip(format!("its {option} has no value"));
            arguments.split_off_first().cloned().ok_or_else(missing)
        };
        match option {
            "--client-credentials" => self.values.push(("grant", "client_credentials".into())),
            "--host" => self.host = Some(value()?.known()?.into()),
            "--callback-path" => self.path = Some(value()?.known()?.into()),
            "--authorize-param" => {
                let pair = value()?;
                self.parameters.extend(pair.split_once('=').map(|(name, it)| (name.into(), it)));
            }
            "--static-oauth-client-info" | "--static-oauth-client-metadata" => {
                let text = value()?;
                let members = json(draft, &text.value);
                let members = members.ok_or_else(|| {
                    Skip(format!(
                        "its {option} is not a JSON object, or @ and the full path of one"
                    ))
                })?;
                let host = draft.host.clone();
                self.read_members(draft, members, |part| match fill(text.piece(part)) {
                    unfilled if unfilled.gap.is_some() => host.expand(&unfilled.value),
                    filled => Ok(filled),
                })?;
            }
            _ => match OPTIONS.iter().find(|(name, _)| *name == option) {
                Some((_, key)) => self.values.push((*key, value()?)),
                None => return Ok(false),
            },
        }
        Ok(true)
    }

    /// Sets `callback_url` to `mcp-remote`'s redirect URL, because a client that was registered for
    /// `mcp-remote` has that URL.
    pub(super) fn set_bridges_port(&mut self, draft: &mut Draft, port: Option<u16>) {
        let has = |key| self.values.iter().any(|(it, _)| *it == key);
        let (host, path) = (self.host.as_deref(), self.path.as_deref());
        if has("grant") || !(has("client_id") || has("client_metadata_url")) {
            return;
        }
        let (host, path) = (host.unwrap_or("localhost"), path.unwrap_or("/oauth/callback"));
        match port {
            Some(port) => {
                self.values
                    .push(("callback_url", format!("http://{host}:{port}{path}").as_str().into()));
            }
            None => draft.note("set `oauth.callback_url` to the redirect URL that its client has"),
        }
    }

    fn read_members(
        &mut self,
        draft: &mut Draft,
        members: Map<String, Value>,
        expand: impl Fn(&str) -> Result<Text, Skip>,
    ) -> Result<(), Skip> {
        for (name, value) in members {
            let plain_name = name.replace('_', "").to_lowercase();
            let Some((key, _)) = SETTINGS.iter().find(|(_, names)| is_in(names, &plain_name))
            else {
                draft.note(format!("its OAuth setting `{name}` is left out"));
                continue;
            };
            let text = match value {
                Value::Null => continue,
                Value::String(text) => text,
                Value::Number(number) => number.to_string(),
                Value::Array(items) => {
                    Vec::from_iter(items.iter().filter_map(Value::as_str)).join(" ")
                }
                _ => {
                    return skip(format!(
                        "its `{name}` holds something that is not text; correct it"
                    ));
                }
            };
            self.values.push((key, expand(&text)?));
        }
        Ok(())
    }

    /// `has_own_login` means that the entry already has a secret that replaces the token from a
    /// sign-in.
    pub(super) fn write(self, draft: &mut Draft, has_own_login: bool) -> Result<(), Skip> {
        let has_settings = !self.values.is_empty() || !self.parameters.is_empty();
        if has_own_login {
            if has_settings {
                draft.note("its OAuth settings are left out, since it has a token of its own");
            }
            return Ok(());
        }
        for (key, text) in &self.values {
            match *key {
                "client_secret" => {
                    let key = draft.client_secret(text);
                    draft.set_in("oauth", "client_secret_key", key);
                }
                "scopes" => {
                    let scopes = text.known()?.split([' ', ',']).filter(|it| !it.is_empty());
                    draft.set_in("oauth", key, toml_edit::Value::from_iter(scopes));
                }
                "callback_port" => {
                    draft.set_in("oauth", key, text.known()?.parse().unwrap_or(0_i64))
                }
                _ => draft.set_in("oauth", key, text.known()?),
            }
        }
        if !self.parameters.is_empty() {
            let pairs = self.parameters.iter().map(|(name, text)| Ok((name, text.known()?)));
            let table: toml_edit::InlineTable = pairs.collect::<Result<_, Skip>>()?;
            draft.set_in("oauth", "parameters", table);
        }
        if self.is_wanted && !has_settings && draft.has_secrets() {
            draft.set("oauth", toml_edit::InlineTable::new());
        }
        if self.is_wanted || has_settings {
            draft.note(format!("sign in with `purser login {}`", draft.name()));
        } else if !draft.has_secrets() {
            draft.note(format!("if it wants a sign-in, run `purser login {}`", draft.name()));
        }
        Ok(())
    }
}

fn json(draft: &Draft, text: &str) -> Option<Map<String, Value>> {
    match text.strip_prefix('@') {
        Some(file) => {
            serde_json::from_str(&std::fs::read_to_string(draft.host.resolve(file)?).ok()?)
        }
        None => serde_json::from_str(text),
    }
    .ok()
}
