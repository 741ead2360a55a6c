//! Checks the config, its secrets and its daemon.

use std::collections::BTreeSet;
use std::net::TcpListener;
use std::path::Path;

use anyhow::Result;
use purser_daemon::api::methods::{ProvidersList, VaultList};
use purser_daemon::api::{Control, State};

use super::{Report, Verdict};
use crate::cli::daemon::Address;
use crate::cli::ps::Listing;
use crate::config::{self, Loaded, Search};

pub(super) fn config(report: &mut Report, chosen: Option<&Path>) -> Option<Loaded> {
    let path = config::locate(chosen, Search::Everywhere);
    let path = path.map_err(|absent| report.add("config", Verdict::Warn, absent)).ok()?;
    let reviewed = config::review(&path);
    let (loaded, problems) = reviewed.map_err(|it| report.add("config", Verdict::Fail, it)).ok()?;
    if problems.is_empty() {
        report.add("config", Verdict::Ok, format_args!("{} is valid", loaded.path.display()));
    }
    problems.iter().for_each(|problem| report.add("config", Verdict::Fail, problem));
    Some(loaded)
}

pub(super) async fn check(report: &mut Report, loaded: &Loaded) {
    if let Err(error) = secrets(report, loaded).await {
        report.add("secrets", Verdict::Fail, error);
    }
    readable_secrets(report, loaded);
    if let Err(error) = daemon(report, loaded).await {
        report.add("daemon", Verdict::Fail, error);
    }
}

async fn secrets(report: &mut Report, loaded: &Loaded) -> Result<()> {
    let config = &loaded.daemon;
    let bound = config.agents.values().flat_map(|agent| agent.bind.values());
    let mut empty: BTreeSet<_> =
        bound.chain(config.providers.iter().map(|it| &it.token_key)).collect();
    // Opening a vault that does not exist would create one.
    if config.state_dir.exists() {
        let keys = Address::of_loaded(loaded).connect_or_open().await?.all(VaultList {}).await?;
        empty.retain(|key| !keys.iter().any(|it| it.key == **key && !it.slots.is_empty()));
        for refusal in keys.iter().flat_map(|key| key.refusals()) {
            report.add("logins", Verdict::Fail, refusal);
        }
    }
    if empty.is_empty() {
        report.add("secrets", Verdict::Ok, "every vault key that the config names has a value");
    }
    for key in empty {
        let detail = format!("vault key `{key}` is empty; store it with `purser vault set {key}`");
        report.add("secrets", Verdict::Fail, detail);
    }
    Ok(())
}

fn readable_secrets(report: &mut Report, loaded: &Loaded) {
    let config = &loaded.daemon;
    let agents = config.agents.values().filter_map(|it| Some(("agent", it.container.as_ref()?)));
    for (kind, container) in agents.chain(config.tools.values().map(|it| ("tool", &it.container))) {
        let names: Vec<_> = container.readable_secrets().collect();
        if !names.is_empty() {
            let (name, names) = (&container.entry.name, names.join(", "));
            let remedy =
                "a key that is sent over HTTP stays out of the container if it has `hosts`";
            report.add(
                "secrets",
                Verdict::Warn,
                format!("{kind} {name} can read {names}; {remedy}"),
            );
        }
    }
}

async fn daemon(report: &mut Report, loaded: &Loaded) -> Result<()> {
    let listen = loaded.daemon.listen;
    if let Some(daemon) = Address::of_loaded(loaded).try_connect().await? {
        return running(report, &daemon).await;
    }
    match TcpListener::bind(listen) {
        Ok(_) => report.add("daemon", Verdict::Ok, "none is up; `purser up` starts it"),
        Err(error) => {
            let remedy = "set another `listen` in the config";
            report.add(
                "daemon",
                Verdict::Fail,
                format!("cannot listen on {listen}: {error}; {remedy}"),
            );
        }
    }
    Ok(())
}

async fn running(report: &mut Report, daemon: &Control) -> Result<()> {
    let tools = Listing::fetch(daemon).await?.tools;
    report.add("daemon", Verdict::Ok, "it is up, and answers");
    for tool in tools.iter().filter(|tool| tool.state != State::Stopped) {
        if let Some(why) = &tool.error {
            let name = &tool.name;
            report.add("tools", Verdict::Fail, format!("{name}: {why}; see `purser logs {name}`"));
        }
    }
    for provider in daemon.all(ProvidersList {}).await?.into_iter().filter(|it| it.url.is_some()) {
        match provider.error {
            Some(why) => report.add("providers", Verdict::Fail, why),
            None => report.add("providers", Verdict::Ok, format!("{} answers", provider.name)),
        }
    }
    Ok(())
}
