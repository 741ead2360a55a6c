//! `purser login` and `purser logout`.

use std::io::{self, IsTerminal};
use std::path::Path;

use anyhow::{Context, Result, bail};
use purser_daemon::StoredLogin;
use purser_daemon::api::methods::{
    LoginChallenges, LoginWatch, VaultDelete, VaultGet, VaultInsert, VaultList,
};
use purser_daemon::api::{Control, State};
use purser_daemon::config::{Lifetime, ServiceScope, SignIn, VaultKey};
use purser_wire::payload::secret::Secret;
use tokio::sync::Mutex;

use super::config_file::find_tool;
use super::daemon::Address;
use super::{UsageError, output, trial};
use crate::config::{self, Loaded, Search};
use crate::login::{self, Browser, Http, Keyboard, Known};

#[derive(clap::Args)]
pub(super) struct Login {
    #[command(flatten)]
    owner: Owner,
    /// Only print the link, as on a machine that has no browser
    #[arg(long)]
    no_browser: bool,
}

/// Whose login is meant.
#[derive(clap::Args)]
pub(super) struct Owner {
    /// The tool
    tool: String,
    /// This agent's own login, and not the one that the tool's agents share
    #[arg(long)]
    agent: Option<String>,
}

pub(super) async fn login(Login { owner, no_browser }: Login, config: Option<&Path>) -> Result<()> {
    let loaded = config::load(&config::locate(config, Search::Everywhere)?)?;
    owner.check(&loaded)?;
    let daemon = trial::daemon(&loaded).await?;
    owner.sign_in(&loaded, &daemon, if no_browser { Browser::None } else { Browser::Open }).await
}

/// Also works for a tool that is no longer in the config.
pub(super) async fn logout(owner: Owner, config: Option<&Path>) -> Result<()> {
    let loaded = config::load(&config::locate(config, Search::Everywhere)?)?;
    let daemon = Address::of_loaded(&loaded).connect_or_open().await?;
    let (key, name) = (owner.key()?, &owner.tool);
    let Some(login) = stored(&daemon, &key).await? else {
        bail!(
            "the vault has no login `{key}`; `purser vault ls` lists the logins as `oauth:TOOL` and `oauth:TOOL:AGENT`"
        );
    };
    let delete = |purge| daemon.all(VaultDelete { key: key.clone(), slot: None, purge });
    delete(false).await?;
    let config = loaded.daemon.tools.get(&**name).and_then(|tool| tool.sign_in.clone());
    let config = config.filter(|config| config.server_name() == login.server);
    let http = Http::new(config.unwrap_or(SignIn::new(login.server.parse()?)));
    let is_revoked = login::revoke(&http, &login).await.with_context(|| {
        format!("tool {name} is signed out, but its tokens are not revoked. To try again, run `purser vault restore {key}` and log out once more. The cause")
    })?;
    delete(true).await?;
    output::line(match is_revoked {
        true => format!("tool {name} is signed out, and its tokens are revoked"),
        false => format!(
            "tool {name} is signed out; its issuer offers no revocation, so withdraw Purser's access there"
        ),
    })?;
    let is_related = |key: &&VaultKey| key.split(':').take(2).eq(["oauth", name]);
    for key in keys(&daemon).await?.iter().filter(is_related) {
        output::note(format_args!("The login `{key}` stays in use."));
    }
    Ok(())
}

/// If there is a terminal, asks whether to sign in now. `true` if it did.
async fn offer(loaded: &Loaded, daemon: &Control, agent: &str, tool: &str) -> Result<bool> {
    if !io::stdin().is_terminal() || !io::stderr().is_terminal() {
        return Ok(false);
    }
    output::note(format_args!("Tool {tool} needs a login. Sign in now? [Y/n]"));
    let answer = Keyboard::default().line().await;
    if !answer.is_some_and(|answer| ["", "y", "yes"].contains(&&*answer.trim().to_lowercase())) {
        return Ok(false);
    }
    let mut owner = Owner { tool: tool.into(), agent: Some(agent.into()) };
    if find_tool(loaded, tool)?.sign_in.is_some() && !keys(daemon).await?.contains(&owner.key()?) {
        owner.agent = None;
    }
    owner.sign_in(loaded, daemon, Browser::Open).await.map(|()| true)
}

/// Tries the tool, and offers a sign-in if it needs one. `expects_login` is for a server that is
/// known to want one, since it may list its tools to anyone and refuse only the calls.
pub(super) async fn try_tool(
    loaded: &Loaded,
    daemon: &Control,
    (agent, tool): (&str, &str),
    expects_login: bool,
    trial: impl AsyncFn() -> Result<()>,
) -> Result<()> {
    /// Tools are tried concurrently, but only one at a time may prompt on the terminal.
    static TERMINAL: Mutex<()> = Mutex::const_new(());
    let tried = trial().await;
    let rows = trial::rows_of(daemon, agent, tool).await?;
    let signs_in = loaded.daemon.tools.get(tool).is_some_and(|tool| tool.sign_in.is_some());
    let has_login = |keys: Vec<_>| SignIn::keys(tool, Some(agent)).any(|key| keys.contains(&key));
    let lacks_login = tried.is_ok() && expects_login && signs_in && !has_login(keys(daemon).await?);
    if !lacks_login && rows.iter().all(|row| row.state != State::NeedsLogin) {
        return tried;
    }
    let _turn = TERMINAL.lock().await;
    if offer(loaded, daemon, agent, tool).await? {
        return trial().await;
    }
    tried?;
    bail!("the client signs in to it; sign in with `purser login {tool}`, and run this again")
}

impl Owner {
    fn key(&self) -> Result<VaultKey, UsageError> {
        let key = SignIn::key(&self.tool, self.agent.as_deref());
        key.ok_or_else(|| UsageError("that is not the name of a tool or an agent".into()))
    }

    /// The agents that list the tool, or only the one that was named.
    fn agents<'a>(&self, loaded: &'a Loaded) -> Vec<&'a str> {
        let mut agents = loaded.daemon.agents_of(&self.tool);
        agents.retain(|name| self.agent.as_deref().is_none_or(|only| only == *name));
        agents
    }

    fn check(&self, loaded: &Loaded) -> Result<(), UsageError> {
        let (tool, name) = (find_tool(loaded, &self.tool)?, &self.tool);
        let is_shared =
            matches!(tool.lifetime, Lifetime::Service(scope) if scope != ServiceScope::Instance);
        let is_remote = tool.container.entry.env.contains_key(crate::bridge::VARIABLE);
        Err(UsageError(match (&self.agent, &tool.sign_in) {
            _ if !tool.is_enabled => format!("tool {name} is disabled; run `purser enable {name}`"),
            (Some(agent), _) if self.agents(loaded).is_empty() => {
                format!("no agent {agent:?} lists the tool {name}; add it to that agent's `tools`")
            }
            (Some(_), Some(_)) if is_shared => format!(
                "agents share the container of tool {name}, and so its login; leave out `--agent`, or give the tool scope = \"instance\""
            ),
            (_, None) if is_remote => format!(
                "tool {name} gets in with its `secrets` or `headers`; to sign in instead, remove those, and to do both, add `oauth = {{}}`"
            ),
            _ => return Ok(()),
        }))
    }

    async fn sign_in(&self, loaded: &Loaded, daemon: &Control, browser: Browser) -> Result<()> {
        let (name, mut agents) = (&self.tool, self.agents(loaded));
        let mut _watching = None;
        if let Some(config) = &find_tool(loaded, &self.tool)?.sign_in {
            self.store_login(Http::new(config.clone()), daemon, browser).await?;
            let keys = keys(daemon).await?;
            let has_own =
                |agent| SignIn::key(name, Some(agent)).is_some_and(|it| keys.contains(&it));
            agents.retain(|agent| self.agent.is_some() || !has_own(*agent));
        } else {
            let watch = LoginWatch { tool: name.clone(), agent: self.agent.clone() };
            _watching = Some(login::local::sign_in(daemon, watch, browser).await?);
        }
        let Some(agent) = agents.first() else {
            return output::line(format_args!(
                "tool {name} is signed in; no agent uses this login yet"
            ));
        };
        trial::run(daemon, agent, name, None)
            .await
            .context("the sign-in is done, but the tool does not answer")?;
        output::line(format_args!("tool {name} is signed in, for {}", agents.join(", ")))
    }

    async fn store_login(&self, http: Http, daemon: &Control, browser: Browser) -> Result<()> {
        let key = self.key()?;
        let client_secret = match &http.config.oauth.client_secret_key {
            Some(key) => {
                Some(value(daemon, key).await.context("the tool's `oauth.client_secret_key`")?)
            }
            None => None,
        };
        // If the agent has no login of its own yet, use the shared login as the earlier one.
        let mut earlier = None;
        for key in SignIn::keys(&self.tool, self.agent.as_deref()) {
            earlier = earlier.or(stored(daemon, &key).await?);
        }
        let challenges =
            LoginChallenges { tool: self.tool.clone(), server: http.config.server_name() };
        let known =
            Known { login: earlier, challenges: daemon.all(challenges).await?, client_secret };
        let login = login::sign_in(http, known, browser).await?;
        if !login.can_refresh() && login.expires_at.is_some() {
            output::note(
                "The issuer gave no refresh token, so you must sign in again when this login expires.",
            );
        }
        let value =
            Secret::from_json(&serde_json::to_vec(&login)?).context("the login is not JSON")?;
        daemon.one(VaultInsert { key, value, add: false, slot: None }).await?;
        Ok(())
    }
}

async fn keys(daemon: &Control) -> Result<Vec<VaultKey>> {
    Ok(daemon.all(VaultList {}).await?.into_iter().map(|row| row.key).collect())
}

async fn value(daemon: &Control, key: &VaultKey) -> Result<Secret> {
    Ok(daemon.one(VaultGet { key: key.clone(), slot: None, version: None }).await?)
}

async fn stored(daemon: &Control, key: &VaultKey) -> Result<Option<StoredLogin>> {
    let is_there = keys(daemon).await?.contains(key);
    Ok(if is_there { StoredLogin::read(&value(daemon, key).await?) } else { None })
}
