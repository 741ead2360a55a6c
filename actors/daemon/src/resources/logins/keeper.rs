//! Carries out the actions of one login's [`Machine`]. Its tasks belong to no asker, so a refresh
//! is finished and stored whatever becomes of the container that wanted it.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::{Duration, SystemTime};

use futures_util::FutureExt;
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
    pub(super) machine: RefCell<Machine>,
    askers: RefCell<BTreeMap<AskId, Asker>>,
    next_id: Cell<u64>,
    lease: Cell<Option<Lease>>,
    /// That of the asker whose request was sent last.
    remedy: RefCell<String>,
    advanced: Notify,
}

impl Keeper {
    pub(super) fn new(key: VaultKey, vault: Vault) -> Rc<Self> {
        Rc::new(Self {
            key,
            vault,
            machine: RefCell::default(),
            askers: RefCell::default(),
            next_id: Cell::new(0),
            lease: Cell::new(None),
            remedy: RefCell::default(),
            advanced: Notify::new(),
        })
    }

    pub(super) async fn ask(
        self: &Rc<Self>,
        value: Secret,
        renewal: Renewal,
        had: Option<u64>,
    ) -> Result<Renewed, Unrenewed> {
        let Renewal { fields, client, remedy, send } = renewal;
        let (id, (reply, answer)) =
            (AskId(self.next_id.replace(self.next_id.get() + 1)), oneshot::channel());
        self.askers.borrow_mut().insert(id, Asker { send: Some(send), remedy, reply });
        let _withdraw = scopeguard::guard((), |()| {
            self.askers.borrow_mut().remove(&id);
            self.machine.borrow_mut().handle_withdrawn(id);
        });
        self.tell(|machine, _| machine.handle_ask(id, Ask { value, fields, client, had }));
        answer.await.unwrap_or(Err(Unrenewed::Stopping))
    }

    /// Gives the machine an event, and carries out what follows from it.
    pub(super) fn tell(self: &Rc<Self>, event: impl FnOnce(&mut Machine, SystemTime)) {
        event(&mut self.machine.borrow_mut(), SystemTime::now());
        let next = || self.machine.borrow_mut().poll(SystemTime::now());
        std::iter::from_fn(next).for_each(|action| self.perform(action));
        self.advanced.notify_waiters();
    }

    pub(super) async fn wait_while(&self, holds: fn(&Machine) -> bool) {
        while holds(&self.machine.borrow()) {
            self.advanced.notified().await;
        }
    }

    fn perform(self: &Rc<Self>, action: Action) {
        match action {
            Action::Claim => self.after(self.vault.borrow(&self.key), |keeper, borrowed| {
                let (lease, value) = borrowed.unzip();
                keeper.lease.set(lease);
                keeper.tell(|machine, now| machine.handle_claimed(value, now));
            }),
            Action::Send(id, login) => self.after(self.send(id, &login), |keeper, reply| {
                keeper.tell(|machine, now| machine.handle_reply(reply, now));
            }),
            Action::HandBack { value, verdict } => {
                self.after(self.hand_back(value, verdict), |keeper, _| {
                    keeper.tell(Machine::handle_stored);
                });
            }
            Action::Answer(id, told) => {
                self.askers.borrow_mut().remove(&id).map(|asker| asker.reply.send(told));
            }
        }
    }

    fn after<T: 'static>(
        self: &Rc<Self>,
        work: impl Future<Output = T> + 'static,
        then: fn(Rc<Self>, T),
    ) {
        let keeper = self.clone();
        actix::spawn(work.map(move |result| then(keeper, result)));
    }

    fn send(&self, id: AskId, login: &Login) -> impl Future<Output = Reply> + use<> {
        let request = self.askers.borrow_mut().get_mut(&id).and_then(|asker| {
            self.remedy.replace(asker.remedy.clone());
            asker.send.take()
        });
        let reply = request.map(|send| send(login));
        async {
            let Some(reply) = reply else { return Reply::NotSent("the asker has left".into()) };
            in_time(reply).await
        }
    }

    fn hand_back(
        &self,
        value: Option<Secret>,
        mut verdict: Option<Verdict>,
    ) -> oneshot::Receiver<()> {
        let (key, remedy) = (&self.key, self.remedy.borrow());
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
