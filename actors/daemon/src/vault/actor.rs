//! The Vault actor: the ledger, with a store behind it.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use actix::prelude::*;
use purser_wire::payload::secret::{Secret, Values};
use tokio::sync::{oneshot, watch};
use tracing::{error, info, warn};

use super::ledger::{Ledger, Rotation};
use super::{Edit, EditError, Edited, Holder, KeyListing, Notice, Ticket, Want};
use crate::config::{AgentName, VaultKey};
use crate::store::{Origin, SecretWrite, Store};

const ACTOR: &str = "vault";
const RETRY_AFTER: Duration = Duration::from_secs(1);

type EditReply = oneshot::Sender<Result<Edited, EditError>>;

pub(super) enum Command {
    Claim { ticket: Ticket, holder: Holder, wants: Vec<Want>, notices: Recipient<Notice> },
    Blocks(Ticket, Vec<AgentName>),
    WriteBack(Ticket, Values),
    WhenSaved(Ticket, oneshot::Sender<()>),
    WhenAllSaved(oneshot::Sender<()>),
    Unheard(Ticket),
    Release(Ticket),
    OutwaitOrphans(Duration),
    Edit { key: VaultKey, edit: Edit, reply: EditReply },
    Get { key: VaultKey, slot: Option<u32>, reply: oneshot::Sender<Result<Secret, EditError>> },
    List(oneshot::Sender<Vec<KeyListing>>),
}

impl Message for Command {
    type Result = ();
}

#[derive(PartialEq)]
enum Disk {
    Idle,
    Writing,
    /// A write-back failed and is being retried. Its lock stays held.
    Stalled,
}

pub(super) struct VaultActor {
    ledger: Ledger,
    store: Store,
    disk: Disk,
    is_marking: bool,
    claimants: HashMap<Ticket, Recipient<Notice>>,
    edits: VecDeque<(VaultKey, Edit, EditReply)>,
    /// Who waits for one claim's write-backs, or with `None` for all.
    awaiting_save: HashMap<Option<Ticket>, Vec<oneshot::Sender<()>>>,
    edited: watch::Sender<()>,
}

impl VaultActor {
    pub(super) fn start(ledger: Ledger, store: Store, edited: watch::Sender<()>) -> Addr<Self> {
        Actor::start(Self {
            ledger,
            store,
            disk: Disk::Idle,
            is_marking: false,
            claimants: HashMap::new(),
            edits: VecDeque::new(),
            awaiting_save: HashMap::new(),
            edited,
        })
    }

    fn advance(&mut self, ctx: &mut Context<Self>) {
        self.write_marks(ctx);
        while let Some((ticket, event)) = self.ledger.poll_event() {
            if let Some(claimant) = self.claimants.get(&ticket) {
                claimant.do_send(Notice(ticket, event));
            }
        }
        let saved = self.awaiting_save.extract_if(|ticket, _| {
            self.ledger.is_saved(*ticket) && (ticket.is_some() || !self.is_marking)
        });
        for waiter in saved.flat_map(|(_, waiters)| waiters) {
            waiter.send(()).ok();
        }
        if self.disk == Disk::Stalled {
            self.edits.drain(..).for_each(|(.., reply)| drop(reply.send(Err(EditError::Stalled))));
        }
        while self.disk == Disk::Idle {
            // Edits go first, or a stream of rotations could keep the operator waiting.
            if let Some((key, edit, reply)) = self.edits.pop_front() {
                match self.ledger.plan(key, edit) {
                    Ok(write) => self.write_edit(write, reply, ctx),
                    Err(error) => drop(reply.send(Err(error))),
                }
            } else if let Some(rotation) = self.ledger.next_rotation() {
                self.disk = Disk::Writing;
                self.write_rotation(rotation, ctx);
            } else {
                break;
            }
        }
    }

    fn await_save(&mut self, ticket: Option<Ticket>, saved: oneshot::Sender<()>) {
        let waiters = self.awaiting_save.entry(ticket).or_default();
        // While the disk is stalled, a container could add and abandon them without end.
        waiters.retain(|waiter| !waiter.is_closed());
        waiters.push(saved);
    }

    /// No grant waits for this, and a failure loses no value, so it is not retried.
    fn write_marks(&mut self, ctx: &mut Context<Self>) {
        let marks = if self.is_marking { Vec::new() } else { self.ledger.take_marks() };
        if marks.is_empty() {
            return;
        }
        self.is_marking = true;
        let written = self.store.run(move |tables| tables.write_marks(&marks));
        ctx.spawn(written.into_actor(self).map(|written, vault, ctx| {
            if let Err(cause) = written {
                warn!(actor = ACTOR, "cannot note which values are out: {cause}");
            }
            vault.is_marking = false;
            vault.advance(ctx);
        }));
    }

    fn write_edit(&mut self, write: SecretWrite, reply: EditReply, ctx: &mut Context<Self>) {
        self.disk = Disk::Writing;
        let edit = write.clone();
        let written = self.store.run(move |tables| tables.edit_secret(&edit));
        ctx.spawn(written.into_actor(self).map(move |written, vault, ctx| {
            let edited = written.map(|version| {
                let stored = write.insert.as_ref().map(|(slot, ..)| (*slot, version));
                match stored {
                    Some(_) => info!(actor = ACTOR, "key `{}` set: version {version}", write.key),
                    None => info!(actor = ACTOR, "key `{}` emptied", write.key),
                }
                let emptied = write.vacate.clone();
                vault.ledger.edited(write, version);
                vault.edited.send_replace(());
                Edited { stored, emptied }
            });
            reply.send(edited.map_err(Into::into)).ok();
            vault.disk = Disk::Idle;
            vault.advance(ctx);
        }));
    }

    fn write_rotation(&mut self, rotation: Rotation, ctx: &mut Context<Self>) {
        let write = rotation.write.clone();
        let written = self.store.run(move |tables| tables.write_secret(&write));
        ctx.spawn(written.into_actor(self).map(move |written, vault, ctx| {
            let Rotation { holder, write: SecretWrite { key, insert, .. }, .. } = &rotation;
            match written {
                Ok(version) => {
                    if matches!(insert, Some((.., Origin::Superseded))) {
                        warn!(actor = ACTOR, "key `{key}` rotated by {holder} after the operator changed it: kept in the history as version {version}");
                    } else {
                        info!(actor = ACTOR, "key `{key}` rotated by {holder}: version {version}");
                    }
                    vault.ledger.rotated(rotation, version);
                    vault.disk = Disk::Idle;
                }
                Err(cause) => {
                    if std::mem::replace(&mut vault.disk, Disk::Stalled) != Disk::Stalled {
                        error!(actor = ACTOR, "key `{key}` rotated by {holder} is not on disk yet, so it stays locked while the write is retried: {cause}");
                    }
                    ctx.run_later(RETRY_AFTER, |vault, ctx| vault.write_rotation(rotation, ctx));
                }
            }
            vault.advance(ctx);
        }));
    }
}

impl Actor for VaultActor {
    type Context = Context<Self>;
}

impl Handler<Command> for VaultActor {
    type Result = ();

    fn handle(&mut self, command: Command, ctx: &mut Context<Self>) {
        match command {
            Command::Claim { ticket, holder, wants, notices } => {
                self.claimants.insert(ticket, notices);
                self.ledger.claim(ticket, holder, wants);
            }
            Command::Blocks(ticket, agents) => self.ledger.blocks(ticket, agents),
            Command::WriteBack(ticket, values) => {
                for name in self.ledger.write_back(ticket, values) {
                    warn!(
                        actor = ACTOR,
                        "secret {name} came back empty or too large, so the vault keeps its value"
                    );
                }
            }
            Command::WhenSaved(ticket, saved) => self.await_save(Some(ticket), saved),
            Command::WhenAllSaved(saved) => self.await_save(None, saved),
            Command::Unheard(ticket) => self.ledger.report_unheard(ticket),
            Command::OutwaitOrphans(Duration::ZERO) => self.ledger.free_orphans(),
            Command::OutwaitOrphans(grace) => {
                self.ledger.lock_orphans();
                ctx.run_later(grace, |vault, ctx| {
                    vault.ledger.free_orphans();
                    vault.advance(ctx);
                });
            }
            Command::Release(ticket) => {
                self.claimants.remove(&ticket);
                self.ledger.release(ticket);
            }
            Command::Edit { key, edit, reply } => self.edits.push_back((key, edit, reply)),
            Command::Get { key, slot, reply } => drop(reply.send(self.ledger.get(key, slot))),
            Command::List(reply) => drop(reply.send(self.ledger.list())),
        }
        self.advance(ctx);
    }
}
