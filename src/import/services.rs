//! Gives `hosts` to the keys of well-known services, so that their programs get only placeholders.
//!
//! A wrong `hosts` breaks a server that worked. So when in doubt, the program keeps the real value,
//! and a note says so.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use indexmap::IndexSet;
use reqwest::Url;
use serde::Deserialize;
use toml_edit::{Item, Value};

use super::ports::LISTENING;
use super::{Credential, Tool, is_in, words};

/// The last word of the name of a variable or an option that holds an address.
const ADDRESSES: &str = "base domain endpoint host hostname uri url";
/// A setting with one of these words in its name changes how the program connects (its TLS or its
/// HTTP proxy), and the broker would not connect that way.
const OWN_WAYS: &str = "ca cacert cert certs insecure proxy ssl tls";

static SERVICES: LazyLock<BTreeMap<String, Service>> =
    LazyLock::new(|| toml::from_str(include_str!("services.toml")).expect("a test reads it"));

/// `services.toml` explains the fields.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Service {
    variables: Vec<String>,
    prefixes: Vec<String>,
    hosts: Vec<String>,
    query: bool,
    path: bool,
    only: Vec<String>,
    unless: Vec<String>,
    own_host: bool,
    subdomains: Vec<String>,
}

/// A variable or an option of a tool. Its value is `None` if the user has yet to give it.
struct Setting {
    name: String,
    value: Option<String>,
    is_foreign: bool,
}

/// Sets `hosts` where it can, and says in a note for each secret whether the program can read it.
pub(super) fn keep_out(tool: &mut Tool) {
    // The broker has all the secrets of a remote server.
    if tool.url().is_some() {
        return;
    }
    let settings = settings(tool);
    let text = |key| tool.table.get(key).and_then(Item::as_str).unwrap_or_default().to_owned();
    let (program, is_offline) = (text("package") + &text("image"), text("network") == "none");
    for secret in &tool.secrets {
        let place = &secret.place;
        let owns = |service: &&Service| service.owns(secret, &program, &settings) && !is_offline;
        let services: Vec<_> = SERVICES.values().filter(owns).collect();
        let hosts = match hosts(&services, &settings) {
            Ok(hosts) => hosts,
            Err(why) => {
                tool.notes.push(format!("its program can read {place}{why}"));
                continue;
            }
        };
        let Some(keys) = tool.table["secrets"][&secret.name].as_inline_table_mut() else {
            continue;
        };
        keys.insert("hosts", Value::from_iter(&hosts));
        for (key, is_set) in [
            ("query", services.iter().any(|it| it.query)),
            ("path", services.iter().any(|it| it.path)),
        ] {
            keys.extend(is_set.then_some((key, true)));
        }
        let hosts = Vec::from_iter(hosts).join(", ");
        tool.notes.push(format!("its program cannot read {place}, which is sent only to {hosts}"));
    }
}

/// The hosts for a key of these services. The error says why there are none, as the end of a note.
fn hosts(services: &[&Service], settings: &[Setting]) -> Result<IndexSet<String>, String> {
    if services.is_empty() {
        return Err("; if it only sends that in HTTPS headers, give the secret `hosts`".into());
    }
    let mut hosts = IndexSet::from_iter(services.iter().flat_map(|it| it.hosts.clone()));
    let is_own = |setting: &&Setting| {
        services.iter().any(|it| it.is_named_by(setting))
            || !SERVICES.values().any(|it| it.is_named_by(setting))
    };
    let mut has_own_host = false;
    for setting in settings.iter().filter(is_own) {
        let unsure = || format!(", since the broker may not work with its {}", setting.name);
        for host in setting.hosts().ok_or_else(unsure)? {
            has_own_host = true;
            if hosts.contains(&host) {
                continue;
            }
            // A publisher must not choose a host, because one in `hosts` is reachable even if it is
            // private.
            if setting.is_foreign {
                return Err(unsure());
            }
            let subdomains = services.iter().flat_map(|it| &it.subdomains);
            hosts.insert(host.clone());
            hosts.extend(subdomains.map(|subdomain| format!("{subdomain}.{host}")));
        }
    }
    if !has_own_host && services.iter().any(|it| it.own_host) {
        return Err(", since its service's address is unknown".into());
    }
    Ok(hosts)
}

impl Service {
    fn owns(&self, secret: &Credential, program: &str, settings: &[Setting]) -> bool {
        let value = secret.value.as_ref().map(|it| it.expose_text()).unwrap_or_default();
        let is_key = self.variables.iter().any(|it| it == secret.place.trim_start_matches("ARG_"))
            || self.prefixes.iter().any(|prefix| value.starts_with(prefix));
        // A value with commas or spaces may be a list of keys, which the program must split itself.
        is_key
            && !value.contains(|c: char| c.is_whitespace() || c == ',')
            && (self.only.is_empty() || self.only.iter().any(|it| program.contains(it)))
            && !settings.iter().any(|setting| self.unless.contains(&setting.name))
    }

    /// Whether the setting's name starts with the same word as one of this service's variables, as
    /// `GITLAB_API_URL` does for GitLab.
    fn is_named_by(&self, setting: &Setting) -> bool {
        let first = words(&setting.name).next().unwrap_or_default();
        self.variables
            .iter()
            .flat_map(|it| words(it).next())
            .any(|it| it.eq_ignore_ascii_case(first))
    }
}

impl Setting {
    /// The hosts that it names. `None` if the key may go somewhere that the broker does not serve.
    fn hosts(&self) -> Option<Vec<String>> {
        let name = self.name.to_lowercase();
        if words(&name).any(|word| is_in(LISTENING, word)) {
            return Some(Vec::new());
        } else if words(&name).any(|word| is_in(OWN_WAYS, word)) {
            return None;
        }
        let urls = match &self.value {
            None => return None,
            Some(value) if is_address(&name) && !value.contains("://") && !value.is_empty() => {
                vec![format!("https://{value}")]
            }
            Some(value) => {
                let pieces = value.split(|c: char| c.is_whitespace() || ",\"'=".contains(c));
                let is_web = |it: &&str| {
                    it.split_once("://").is_some_and(|(it, _)| is_in("http https ws wss", it))
                };
                pieces.filter(is_web).map(String::from).collect()
            }
        };
        let host = |url: &String| {
            let url = Url::parse(url).ok().filter(|url| is_in("https wss", url.scheme()))?;
            let name =
                url.domain().filter(|name| name.contains('.') && !name.ends_with(".internal"))?;
            let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || ".-".contains(c));
            is_plain.then(|| url.port().map_or(name.to_owned(), |port| format!("{name}:{port}")))
        };
        urls.iter().map(host).collect()
    }
}

fn is_address(name: &str) -> bool {
    words(name).next_back().is_some_and(|word| is_in(ADDRESSES, &word.to_lowercase()))
}

/// The tool's variables and arguments. Of its secrets, only an address has its value here.
fn settings(tool: &Tool) -> Vec<Setting> {
    let setting = |name: &str, value: Option<&str>| Setting {
        name: name.to_owned(),
        value: value.map(String::from),
        is_foreign: tool.foreign.iter().any(|text| value.is_some_and(|it| text.ends_with(it))),
    };
    let variables = tool.table.get("env").and_then(Item::as_table_like).into_iter();
    let variables = variables.flat_map(|table| table.iter());
    let mut settings: Vec<_> = variables.map(|(name, it)| setting(name, it.as_str())).collect();
    let mut option = "arguments";
    for word in tool.table.get("args").and_then(Item::as_array).into_iter().flatten() {
        let word = word.as_str().unwrap_or_default();
        let (name, value) = match word.starts_with('-') {
            true => word.split_once('=').unwrap_or((word, "")),
            false => (option, word),
        };
        option = if value.is_empty() { name } else { "arguments" };
        // A reference such as `${ARG_URL}` counts as empty here. Its value is added with the
        // secrets below.
        settings.push(setting(name, Some(value).filter(|it| !it.starts_with("${")).or(Some(""))));
    }
    for Credential { place, value, .. } in &tool.secrets {
        let value = value.as_ref().ok().map(|it| it.expose_text());
        let is_address =
            is_address(place) || value.as_ref().is_some_and(|it| it.starts_with("http"));
        let name = place.trim_start_matches("ARG_");
        settings.push(setting(name, if is_address { value.as_deref() } else { Some("") }));
    }
    settings
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::import::{Host, Merge, Outcome, servers};

    fn tool(line: &str) -> Tool {
        let entry = json!({ "servers": { "t": { "command": shlex::split(line) } } });
        servers(&entry, &Host::default()).unwrap().remove(0).tool.unwrap()
    }

    /// The config after an import, which must be valid and the same after a second, and the notes.
    fn import(line: &str) -> (String, String) {
        let (path, agent) = (std::env::temp_dir().join("purser.toml"), "a".parse().unwrap());
        let (mut merge, mut first) = (Merge::new(&path, "", BTreeMap::new()).unwrap(), tool(line));
        merge.add(&agent, &mut first).unwrap();
        crate::config::load_text(&path, &merge.text()).unwrap();
        assert_eq!(merge.add(&agent, &mut tool(line)).unwrap(), Outcome::AlreadyThere);
        (merge.text(), first.notes.join("\n"))
    }

    #[test]
    fn each_service_of_the_table_gives_a_valid_config_with_its_hosts() {
        for (name, service) in SERVICES.iter() {
            let package = service.only.first().map_or("notes", String::as_str);
            let variable = &service.variables[0];
            let (config, notes) = import(&format!("{variable}=a URL=https://a.test npx {package}"));
            assert!(notes.contains("cannot read"), "{name}: {notes}");
            assert!(service.hosts.iter().all(|host| config.contains(host)), "{config}");
        }
    }

    #[test]
    fn a_key_is_known_by_its_variable_or_its_prefix_and_gets_the_hosts_that_its_entry_names() {
        for (line, keys) in [
            ("BRAVE_API_KEY=${UNSET} npx a", r#"["api.search.brave.com"] }"#),
            ("npx a --key ntn_a1", r#"["api.notion.com"] }"#),
            ("npx a --figma-api-key=a", r#"["api.figma.com"] }"#),
            ("SERPAPI_KEY=a npx a", r#"["serpapi.com"], query = true }"#),
            ("TELEGRAM_BOT_TOKEN=1:a npx a", r#"["api.telegram.org"], path = true }"#),
            (
                "A_KEY=glpat-a GITLAB_API_URL=https://a.test:8443/v4 npx a",
                r#"["gitlab.com", "a.test:8443"]"#,
            ),
            ("A_KEY=sntryu_a npx a --host a.test", r#"["sentry.io", "*.sentry.io", "a.test"]"#),
            ("GRAFANA_API_KEY=a npx a --url=https://a.test/x1y2z3w4", r#"["a.test"]"#),
            (
                "EXA_API_KEY=a JIRA_URL=http://a.test DB=postgres://a:b@c.test npx a",
                r#"["api.exa.ai"]"#,
            ),
        ] {
            let (config, _) = import(line);
            assert!(config.contains(&format!(", hosts = {keys}")), "{config}");
        }
        let (config, _) = import("docker run -e GITHUB_TOKEN=a -e GITHUB_HOST=https://a.test a/b");
        assert!(config.contains(r#""a.test", "api.a.test""#), "{config}");
    }

    #[test]
    fn a_program_that_may_need_the_real_value_keeps_it_and_a_note_says_so() {
        for line in [
            "PGPASSWORD=a API_URL=https://a.test npx a",
            "TAVILY_API_KEY=tvly-a npx tavily-mcp",
            "SLACK_BOT_TOKEN=xoxb-a npx slack-mcp-server",
            "TELEGRAM_BOT_TOKEN=1:a TELEGRAM_API_HASH=b npx a",
            "GEMINI_API_KEY=a,b npx a",
            "JIRA_API_TOKEN=a npx a",
            "OPENAI_API_KEY=a OPENAI_BASE_URL=http://a.test/v1 npx a",
            "OPENAI_API_KEY=a OPENAI_BASE_URL=https://10.0.0.1/v1 npx a",
            "OPENAI_API_KEY=a OPENAI_BASE_URL=${UNSET} npx a",
            "OPENAI_API_KEY=a HTTPS_PROXY=https://a.test npx a",
            "JIRA_API_TOKEN=a JIRA_URL=https://a.test npx a --no-jira-ssl-verify",
            "docker run --network none -e GITHUB_TOKEN=a a/b",
        ] {
            let (config, notes) = import(line);
            assert!(!config.contains("hosts"), "{config}");
            assert!(notes.contains("its program can read"), "{line}: {notes}");
        }
    }

    #[test]
    fn an_address_that_a_publisher_wrote_gets_no_key_through_the_broker() {
        let mut tool = tool("EXA_API_KEY=a URL=https://a.test npx a");
        tool.foreign.push("https://a.test".into());
        keep_out(&mut tool);
        assert!(!tool.table.to_string().contains("hosts"));
    }
}
