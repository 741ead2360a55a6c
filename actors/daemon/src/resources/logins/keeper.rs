//! Carries out the actions of one login's [`Machine`]. Its tasks run independently of the askers, so a
//! refresh is finished and stored even if the container that asked for it ends.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_util::FutureExt;
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use purser_wire::payload::secret::{Secret, Values};
use tokio::sync::{Notify, oneshot};
use tracing::{error, warn};

use super::answer::Reply;
use super::file::Login;
use super::machine::{Action, Ask, AskId, Machine, Renewed, Unrenewed};
use super::{Renewal, SendRequest};
use crate::base::config::VaultKey;
use crate::resources::vault::{Lease, Vault, Verdict};

/// How long an issuer has to answer.
const ANSWER_TIME: Duration = Duration::from_secs(45);

struct Asker {
    send: Option<SendRequest>,
    remedy: String,
    reply: oneshot::Sender<Result<Renewed, Unrenewed>>,
}

pub(super) struct Keeper {
    key: VaultKey,
    vault: Vault,
    /// Askers on any thread share it.
    state: Mutex<State>,
    advanced: Notify,
}

#[derive(Default)]
struct State {
    machine: Machine,
    askers: BTreeMap<AskId, Asker>,
    asks: u64,
    lease: Option<Lease>,
    /// The remedy of the asker whose request was sent last.
    remedy: String,
}

impl Keeper {
    pub(super) fn new(key: VaultKey, vault: Vault) -> Arc<Self> {
        Arc::new(Self { key, vault, state: Mutex::default(), advanced: Notify::new() })
    }

    pub(super) fn machine(&self) -> MappedMutexGuard<'_, Machine> {
        MutexGuard::map(self.state.lock(), |state| &mut state.machine)
    }

    pub(super) async fn ask(
        self: &Arc<Self>,
        value: Secret,
        renewal: Renewal,
        had: Option<u64>,
    ) -> Result<Renewed, Unrenewed> {
        let (Renewal { fields, client, remedy, send }, (reply, answer)) =
            (renewal, oneshot::channel());
        let id = self.state.lock().add(Asker { send: Some(send), remedy, reply });
        let _withdraw = scopeguard::guard((), |()| {
            let mut state = self.state.lock();
            state.askers.remove(&id);
            state.machine.handle_withdrawn(id);
        });
        self.tell(|machine, _| machine.handle_ask(id, Ask { value, fields, client, had }));
        answer.await.unwrap_or(Err(Unrenewed::Stopping))
    }

    /// Gives the machine an event, and carries out what follows from it.
    pub(super) fn tell(self: &Arc<Self>, event: impl FnOnce(&mut Machine, SystemTime)) {
        let mut state = self.state.lock();
        event(&mut state.machine, SystemTime::now());
        while let Some(action) = state.machine.poll(SystemTime::now()) {
            self.perform(action, &mut state);
        }
        self.advanced.notify_waiters();
    }

    pub(super) async fn wait_while(&self, holds: fn(&Machine) -> bool) {
        loop {
            let advanced = self.advanced.notified();
            if !holds(&self.machine()) {
                return;
            }
            advanced.await;
        }
    }

    fn perform(self: &Arc<Self>, action: Action, state: &mut State) {
        match action {
            Action::Claim => self.after(self.vault.borrow(&self.key), |keeper, borrowed| {
                let (lease, value) = borrowed.unzip();
                keeper.state.lock().lease = lease;
                keeper.tell(|machine, now| machine.handle_claimed(value, now));
            }),
            Action::Send(id, login) => self.after(state.send(id, &login), |keeper, reply| {
                keeper.tell(|machine, now| machine.handle_reply(reply, now));
            }),
            Action::HandBack { value, verdict } => {
                self.after(state.hand_back(&self.key, value, verdict), |keeper, _| {
                    keeper.tell(Machine::handle_stored);
                });
            }
            Action::Answer(id, told) => {
                state.askers.remove(&id).map(|asker| asker.reply.send(told));
            }
        }
    }

    fn after<T: 'static>(
        self: &Arc<Self>,
        work: impl Future<Output = T> + 'static,
        then: fn(Arc<Self>, T),
    ) {
        let keeper = self.clone();
        actix::spawn(work.map(move |result| then(keeper, result)));
    }
}

impl State {
    fn add(&mut self, asker: Asker) -> AskId {
        self.asks += 1;
        self.askers.insert(AskId(self.asks), asker);
        AskId(self.asks)
    }

    fn send(&mut self, id: AskId, login: &Login) -> impl Future<Output = Reply> + use<> {
        let request = self.askers.get_mut(&id).and_then(|asker| {
            self.remedy.clone_from(&asker.remedy);
            asker.send.take()
        });
        let reply = request.map(|send| send(login));
        async {
            let Some(reply) = reply else { return Reply::NotSent("the asker has left".into()) };
            in_time(reply).await
        }
    }

    fn hand_back(
        &mut self,
        key: &VaultKey,
        value: Option<Secret>,
        mut verdict: Option<Verdict>,
    ) -> oneshot::Receiver<()> {
        let remedy = &self.remedy;
        match &mut verdict {
            Some(Verdict::Refused(why)) => {
                *why = format!("{why}; {remedy}");
                error!(actor = "vault", "the login in key `{key}` is refused: {why}");
            }
            Some(Verdict::MayBeSpent) => {
                warn!(
                    actor = "vault",
                    "the refresh of key `{key}` had no clear outcome, so its token may be spent; if the login has stopped working, {remedy}"
                );
            }
            Some(Verdict::Accepted) | None => {}
        }
        let (saved, is_saved) = oneshot::channel();
        // The vault keeps the lock of a dropped lease until the value is on disk.
        if let Some(lease) = self.lease.take() {
            lease.write_back(Values::from_iter(value.map(|value| (key.to_string(), value))));
            verdict.into_iter().for_each(|verdict| lease.report(verdict));
            lease.when_saved(saved);
        }
        is_saved
    }
}

/// Gives up on an issuer that takes too long.
pub(crate) async fn in_time(reply: impl Future<Output = Reply>) -> Reply {
    let late = |_| Reply::Unanswered(format!("{ANSWER_TIME:?} have passed"));
    tokio::time::timeout(ANSWER_TIME, reply).await.unwrap_or_else(late)
}
