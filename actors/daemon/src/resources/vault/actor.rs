//! The Vault actor: the ledger, with a store behind it.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use actix::prelude::*;
use purser_wire::payload::secret::{Secret, Values};
use tokio::sync::{oneshot, watch};
use tracing::{error, info, warn};

use super::ledger::{Ledger, Rotation};
use super::{Edit, EditError, Edited, Holder, KeyListing, Notice, SecretRequest, Ticket, Unsaved};
use crate::base::config::{AgentName, VaultKey};
use crate::base::deadline::Deadline;
use crate::base::store::{Origin, RETRY_AFTER, SecretWrite, Store};

const ACTOR: &str = "vault";

type EditReply = oneshot::Sender<Result<Edited, EditError>>;

pub(super) enum Command {
    Claim {
        ticket: Ticket,
        holder: Holder,
        requests: Vec<SecretRequest>,
        notices: Recipient<Notice>,
    },
    Blocks(Ticket, Vec<AgentName>),
    WriteBack(Ticket, Values),
    WhenSaved(Ticket, oneshot::Sender<()>),
    Flush(oneshot::Sender<()>),
    Unsaved(oneshot::Sender<Option<Unsaved>>),
    Unheard(Ticket),
    Release(Ticket),
    LockOrphans(Duration),
    Edit {
        key: VaultKey,
        edit: Edit,
        reply: EditReply,
    },
    Get {
        key: VaultKey,
        slot: Option<u32>,
        reply: oneshot::Sender<Result<Secret, EditError>>,
    },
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
    /// Marks are being written, or wait for a retry.
    is_marking: bool,
    marks_due: Deadline,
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
            marks_due: Deadline::default(),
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
        self.claimants.retain(|ticket, _| self.ledger.has_claim(*ticket));
        // A mark that cannot be cleared loses nothing, so it does not hold up a flush.
        let are_marks_done = !self.is_marking || self.ledger.are_marks_stalled();
        let saved = self.awaiting_save.extract_if(|ticket, _| {
            self.ledger.is_saved(*ticket) && (ticket.is_some() || are_marks_done)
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

    fn write_marks(&mut self, ctx: &mut Context<Self>) {
        if self.is_marking {
            return;
        }
        if self.awaiting_save.contains_key(&None) {
            self.ledger.expire_marks();
        }
        let marks = self.ledger.take_marks(Instant::now());
        self.marks_due.set(self.ledger.marks_deadline(), ctx, Self::advance);
        if marks.is_empty() {
            return;
        }
        self.is_marking = true;
        let written = self.store.run(move |tables| (tables.write_marks(&marks), marks));
        ctx.spawn(written.into_actor(self).map(|(written, marks), vault, ctx| {
            match written {
                Ok(()) => {
                    vault.ledger.marks_written(&marks);
                    vault.is_marking = false;
                }
                Err(cause) => {
                    if !vault.ledger.are_marks_stalled() {
                        error!(actor = ACTOR, "cannot record which values are out, so none is granted while the write is retried: {cause}");
                    }
                    vault.ledger.marks_failed(marks, vault.store.describe_stall(&cause));
                    ctx.run_later(RETRY_AFTER, |vault, ctx| {
                        vault.is_marking = false;
                        vault.advance(ctx);
                    });
                }
            }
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
            vault.disk = Disk::Idle;
            vault.advance(ctx);
            // With no daemon up, the process exits at the reply. The edit's marks are written first.
            drop(vault.store.run(|_| reply.send(edited.map_err(Into::into)).ok()));
        }));
    }

    fn write_rotation(&mut self, rotation: Rotation, ctx: &mut Context<Self>) {
        let write = rotation.write.clone();
        let written = self.store.run(move |tables| tables.write_secret(&write));
        ctx.spawn(written.into_actor(self).map(move |written, vault, ctx| {
            let Rotation { holder, write: SecretWrite { key, insert, .. }, .. } = &rotation;
            match written {
                Ok(version) => {
                    if rotation.is_given_up {
                        warn!(actor = ACTOR, "key `{key}` was given up by {holder}, which took its tokens out; the vault keeps its value, and has what the program wrote as version {version} of the history. If the login has stopped working, log in again and run `purser vault set {key}`");
                    } else if matches!(insert, Some((.., Origin::Superseded))) {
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
                    vault.ledger.rotation_failed(vault.store.describe_stall(&cause));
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
            Command::Claim { ticket, holder, requests, notices } => {
                self.claimants.insert(ticket, notices);
                self.ledger.claim(ticket, holder, requests);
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
            Command::Flush(saved) => self.await_save(None, saved),
            Command::Unsaved(reply) => drop(reply.send(self.ledger.unsaved())),
            Command::Unheard(ticket) => self.ledger.report_unheard(ticket),
            Command::LockOrphans(Duration::ZERO) => self.ledger.free_orphans(),
            Command::LockOrphans(grace) => {
                self.ledger.lock_orphans();
                ctx.run_later(grace, |vault, ctx| {
                    vault.ledger.free_orphans();
                    vault.advance(ctx);
                });
            }
            Command::Release(ticket) => self.ledger.release(ticket),
            Command::Edit { key, edit, reply } => self.edits.push_back((key, edit, reply)),
            Command::Get { key, slot, reply } => drop(reply.send(self.ledger.get(key, slot))),
            Command::List(reply) => drop(reply.send(self.ledger.list())),
        }
        self.advance(ctx);
    }
}
