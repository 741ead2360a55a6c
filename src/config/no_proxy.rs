//! If an entry's `env` names an HTTP proxy, makes the connections that must reach Purser bypass it.

use purser_daemon::config::ContainerConfig;

const PROXIES: [&str; 3] = ["http_proxy", "https_proxy", "all_proxy"];

/// Programs differ in which of these they read first.
const EXCEPTIONS: [&str; 2] = ["NO_PROXY", "no_proxy"];

/// Adds the address of an agent's tools, and the broker's hosts, to `NO_PROXY`.
pub(super) fn add(container: &mut ContainerConfig, is_agent: bool) {
    let hosts = container.brokered.values().flat_map(|secret| &secret.hosts);
    let hosts = hosts.map(|host| host.to_string());
    let names =
        hosts.filter_map(|it| Some(it.rsplit_once(':')?.0.trim_start_matches('*').to_owned()));
    let names: Vec<_> = is_agent.then(|| "127.0.0.1".to_owned()).into_iter().chain(names).collect();
    let env = &mut container.entry.env;
    if names.is_empty() || !env.keys().any(|name| PROXIES.contains(&&*name.to_lowercase())) {
        return;
    }
    let own = EXCEPTIONS.iter().filter_map(|name| env.get(*name)).filter(|it| !it.is_empty());
    let all: Vec<_> = own.chain(&names).map(String::as_str).collect();
    // `*` works only by itself.
    let all = if all.contains(&"*") { "*".to_owned() } else { all.join(",") };
    env.extend(EXCEPTIONS.map(|name| (name.to_owned(), all.clone())));
}
