//! A tool that needs `purser login`: a remote server, or a program that signs in by itself.

use std::collections::{HashMap, VecDeque};
use std::future::pending;
use std::pin::pin;
use std::sync::Arc;

use futures_util::StreamExt;
use parking_lot::Mutex;
use purser_wire::payload::mcp::{Answer, McpError};
use purser_wire::tags::Exchange;
use serde::{Deserialize, Serialize};

use super::actor::Event;
use super::holds::Hold;
use super::{Assignment, Definition, Tool, ToolStatus};
use crate::base::config::{Brokered, BrokeredHost, BrokeredKind, SignIn, SignedIn, VaultKey};
use crate::resources::sign_in::StoredLogin;
use crate::resources::vault::Vault;
use crate::run::fault::{Cause, Fault};

/// The login's name in the broker's log and metrics. No secret of the config can have it.
const SECRET: &str = "@login";

/// How many challenges are kept for one tool, and how long each may be.
const MAX_CHALLENGES: usize = 16;
const MAX_CHALLENGE: usize = 4 << 10;

/// The `WWW-Authenticate` headers with which servers have refused requests, by tool and server. They
/// name the scopes for the next sign-in.
#[derive(Clone, Default)]
pub(crate) struct Challenges(Arc<Mutex<HashMap<ToolAndServer, VecDeque<String>>>>);

type ToolAndServer = (String, String);

impl Challenges {
    pub(crate) fn of(&self, tool: String, server: String) -> VecDeque<String> {
        self.0.lock().get(&(tool, server)).cloned().unwrap_or_default()
    }

    pub(super) fn note(&self, assignment: &Assignment, refusal: &McpError) {
        let challenge = refusal.data.as_ref().and_then(|data| data.as_str());
        let challenge = challenge.filter(|it| (1..=MAX_CHALLENGE).contains(&it.len()));
        let Some((challenge, owner)) = challenge.zip(owner(assignment)) else { return };
        let mut all = self.0.lock();
        let kept = all.entry(owner).or_default();
        kept.retain(|earlier| earlier != challenge);
        kept.push_back(challenge.into());
        kept.drain(..kept.len().saturating_sub(MAX_CHALLENGES));
    }

    pub(super) fn forget(&self, assignment: &Assignment) {
        owner(assignment).map(|owner| self.0.lock().remove(&owner));
    }
}

fn owner(Assignment { definition, .. }: &Assignment) -> Option<ToolAndServer> {
    Some((definition.name(), definition.sign_in()?.server_name()))
}

/// What a tool does while `purser login` watches it.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Watched {
    Printed {
        run: String,
        line: String,
    },
    /// It has listed its tools.
    Started,
}

impl Assignment {
    /// The agent, unless other agents may use the container too.
    fn sole_agent(&self) -> Option<&str> {
        (!self.definition.is_shared()).then(|| &**self.bindings.agent())
    }

    fn login_command(&self, agent: Option<&str>) -> String {
        let option = agent.map(|agent| format!(" --agent {agent}")).unwrap_or_default();
        format!("purser login {}{option}", self.definition.name())
    }

    /// The vault keys that may hold its login. The first that has a value is used.
    pub(super) fn login_keys(&self) -> impl Iterator<Item = VaultKey> + use<> {
        let keys = |_| SignIn::keys(&self.definition.name(), self.sole_agent());
        self.definition.sign_in().map(keys).into_iter().flatten()
    }

    /// This assignment with its login, if the vault has one for its server, and whether the key is
    /// the agent's own. An agent whose own login is for another server does not get the shared one.
    pub(super) async fn signed_in(&self, vault: &Vault) -> (Option<Self>, bool) {
        for key in self.login_keys() {
            let Some(value) = vault.current(key.clone()).await else { continue };
            let is_own = SignIn::key(&self.definition.name(), None).as_ref() != Some(&key);
            let command = self.login_command(self.sole_agent().filter(|_| is_own));
            return (
                StoredLogin::read(&value).and_then(|it| self.with_login(&it, key, command)),
                is_own,
            );
        }
        (None, false)
    }

    fn with_login(&self, login: &StoredLogin, key: VaultKey, command: String) -> Option<Self> {
        let Definition::Listed(mut tool) = self.definition.clone() else { return None };
        let config = tool.sign_in.clone().filter(|it| it.server_name() == login.server)?;
        let hosts = vec![BrokeredHost::of_url(config.server.as_str())?];
        let kind = BrokeredKind::SignedIn(Box::new(SignedIn { config, key, command }));
        let container = &mut Arc::make_mut(&mut tool).container;
        container.broker(SECRET, Brokered { hosts, kind, ..Brokered::default() });
        container.entry.env.insert(SignIn::VARIABLE.into(), SignIn::PLACEHOLDER.into());
        Some(Self { definition: Definition::Listed(tool), ..self.clone() })
    }
}

impl ToolStatus {
    /// Whether the bridge says that its server wants a login. The same error from any other program is
    /// not trusted.
    pub(super) fn is_challenge(&self, error: &McpError) -> bool {
        error.asks_for_login() && self.assignment.definition.sign_in().is_some()
    }

    /// `fault`, reworded if the start failed for lack of a login.
    pub(super) fn blame_login(&self, fault: Fault) -> Fault {
        let has_link = fault.output.iter().any(|line| line.contains("redirect_uri=http"));
        let agent = self.assignment.sole_agent();
        let (cause, output) = match &fault.cause {
            Cause::NotListed(error) if self.is_challenge(error) => {
                (self.needs_login(error), vec![])
            }
            Cause::StartTimeout(_) if has_link => {
                let why = "the program printed a sign-in link, and waits".into();
                let command = self.assignment.login_command(agent);
                (Cause::NeedsLogin { why, command }, fault.output)
            }
            _ => return fault,
        };
        Fault { cause, output }
    }

    pub(super) fn needs_login(&self, challenge: &McpError) -> Cause {
        let agent = self.assignment.sole_agent().filter(|_| self.has_own_login);
        Cause::NeedsLogin {
            why: challenge.message.clone(),
            command: self.assignment.login_command(agent),
        }
    }
}

impl Tool {
    /// Tells the actor whether the server still accepts the login, and adds the remedy to a refusal.
    pub(super) fn check_login(&self, exchange: Exchange, answer: Answer) -> Answer {
        let status = self.status();
        match answer {
            Err(error) if status.is_challenge(&error) => {
                let cause = status.needs_login(&error);
                self.0.actor.do_send(Event::Challenged(error));
                Err(McpError::internal(format_args!("tool {}: {cause}", self.name())))
            }
            Ok(_) if exchange == Exchange::CallTool && status.life.needs_login() => {
                self.0.actor.do_send(Event::Authorized);
                answer
            }
            _ => answer,
        }
    }

    /// Replaces the container, and reports on the new one until it ends. Meanwhile it neither
    /// sleeps nor runs into its `start_timeout`.
    pub(crate) async fn restart_and_watch(&self, report: impl AsyncFn(Watched)) -> Fault {
        let (_awake, old) = (Hold::of(self), self.status().run.clone());
        let started = async {
            self.restart().await?;
            report(Watched::Started).await;
            pending::<Result<(), Fault>>().await
        };
        let printed = async {
            let run =
                self.wait(|status| status.run.clone().filter(|it| Some(it) != old.as_ref())).await;
            let relay = async {
                let mut lines = pin!(run.output());
                while let Some(line) = lines.next().await {
                    let run = run.status().id.clone().unwrap_or_default();
                    report(Watched::Printed { run, line }).await;
                }
                pending().await
            };
            tokio::select! {
                fault = run.ended() => fault,
                never = relay => never,
            }
        };
        tokio::select! {
            Err(fault) = started => fault,
            fault = printed => fault,
        }
    }
}
