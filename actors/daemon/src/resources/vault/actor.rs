//! The Vault actor: it gives commands to the [`Machine`], and carries out its actions.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use actix::prelude::*;
use purser_wire::payload::secret::{Secret, Values};
use tokio::sync::{oneshot, watch};
use tracing::{error, info, warn};

use super::ledger::{Ledger, Rotation};
use super::machine::{Action, Machine};
use super::{
    Edit, EditError, Edited, Holder, KeyListing, Notice, REFRESH, SecretRequest, Ticket, Unsaved,
    Verdict,
};
use crate::base::config::{AgentName, VaultKey};
use crate::base::deadline::Deadline;
use crate::base::store::{Mark, Origin, SecretWrite, Store, Tables};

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
    Unreturned(Ticket),
    Report(Ticket, Verdict),
    AllowEmpty(VaultKey, bool),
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
    Current(VaultKey, oneshot::Sender<Option<Secret>>),
    List(oneshot::Sender<Vec<KeyListing>>),
}

impl Message for Command {
    type Result = ();
}

pub(super) struct VaultActor {
    machine: Machine,
    store: Store,
    deadline: Deadline,
    claimants: HashMap<Ticket, Recipient<Notice>>,
    /// One for each edit that the machine has not acted on, oldest first.
    edit_replies: VecDeque<EditReply>,
    /// Who waits for one claim's write-backs, or with `None` for all.
    awaiting_save: HashMap<Option<Ticket>, Vec<oneshot::Sender<()>>>,
    edited: watch::Sender<()>,
}

impl VaultActor {
    pub(super) fn start(ledger: Ledger, store: Store, edited: watch::Sender<()>) -> Addr<Self> {
        Actor::start(Self {
            machine: Machine::new(ledger),
            store,
            deadline: Deadline::default(),
            claimants: HashMap::new(),
            edit_replies: VecDeque::new(),
            awaiting_save: HashMap::new(),
            edited,
        })
    }

    fn advance(&mut self, ctx: &mut Context<Self>) {
        while let Some(action) = self.machine.poll(Instant::now()) {
            self.perform(action, ctx);
        }
        self.claimants.retain(|ticket, _| self.machine.ledger.has_claim(*ticket));
        self.deadline.set(self.machine.deadline(), ctx, Self::advance);
    }

    fn perform(&mut self, action: Action, ctx: &mut Context<Self>) {
        match action {
            Action::Notify(ticket, event) => {
                self.claimants.get(&ticket).inspect(|it| it.do_send(Notice(ticket, event)));
            }
            Action::Saved(ticket) => {
                for waiter in self.awaiting_save.remove(&ticket).into_iter().flatten() {
                    waiter.send(()).ok();
                }
            }
            Action::RefuseEdit(error) => drop(self.next_edit_reply().send(Err(error))),
            Action::WriteEdit(write) => self.write_edit(write, ctx),
            Action::WriteRotation(rotation) => self.write_rotation(rotation, ctx),
            Action::WriteMarks(marks) => self.write_marks(marks, ctx),
        }
    }

    fn next_edit_reply(&mut self) -> EditReply {
        self.edit_replies.pop_front().expect("the machine acts once on each edit")
    }

    fn await_save(&mut self, ticket: Option<Ticket>, saved: oneshot::Sender<()>) {
        let waiters = self.awaiting_save.entry(ticket).or_default();
        // While the disk is stalled, a container could add and abandon waiters without limit.
        waiters.retain(|waiter| !waiter.is_closed());
        waiters.push(saved);
        self.machine.await_save(ticket);
    }

    fn write_marks(&mut self, marks: Vec<Mark>, ctx: &mut Context<Self>) {
        // A refresh is rare, so it can wait for an fsync. Its mark then survives even a power cut.
        let is_refresh = marks.iter().any(|mark| mark.unheard.as_deref() == Some(REFRESH));
        let write = if is_refresh { Tables::write_marks_with_fsync } else { Tables::write_marks };
        let written = self.store.run(move |tables| (write(tables, &marks), marks));
        ctx.spawn(written.into_actor(self).map(|(written, marks), vault, ctx| {
            if let Err(cause) = &written
                && !vault.machine.ledger.are_marks_stalled()
            {
                error!(actor = ACTOR, "cannot record which values are out, so none is granted while the write is retried: {cause}");
            }
            let written = written.map_err(|cause| vault.store.describe_stall(&cause));
            vault.machine.handle_marks_written(marks, written, Instant::now());
            vault.advance(ctx);
        }));
    }

    fn write_edit(&mut self, write: SecretWrite, ctx: &mut Context<Self>) {
        let (edit, reply) = (write.clone(), self.next_edit_reply());
        // Of edits that come together, only the last has to merge the log.
        let is_last = self.edit_replies.is_empty();
        let store = if is_last || edit.purge { Tables::edit_secret } else { Tables::write_secret };
        let written = self.store.run(move |tables| store(tables, &edit));
        ctx.spawn(written.into_actor(self).map(move |written, vault, ctx| {
            let version = written.as_ref().ok().copied();
            let edited = written.map(|version| {
                let stored = write.insert.as_ref().map(|(slot, ..)| (*slot, version));
                match stored {
                    Some(_) => info!(actor = ACTOR, "key `{}` set: version {version}", write.key),
                    None => info!(actor = ACTOR, "key `{}` emptied", write.key),
                }
                vault.edited.send_replace(());
                Edited { stored, emptied: write.vacate.clone() }
            });
            vault.machine.handle_edit_written(write, version);
            vault.advance(ctx);
            // With no daemon up, the process exits at the reply. So queue the reply behind the write of
            // the edit's marks.
            drop(vault.store.run(|_| reply.send(edited.map_err(Into::into)).ok()));
        }));
    }

    fn write_rotation(&mut self, rotation: Rotation, ctx: &mut Context<Self>) {
        let write = rotation.write.clone();
        let written = self.store.run(move |tables| tables.write_secret(&write));
        ctx.spawn(written.into_actor(self).map(move |written, vault, ctx| {
            let Rotation { holder, write: SecretWrite { key, insert, .. }, .. } = &rotation;
            match &written {
                Ok(version) => {
                    if rotation.is_given_up {
                        warn!(actor = ACTOR, "key `{key}` was given up by {holder}, which took its tokens out; the vault keeps its value, and has what the program wrote as version {version} of the history. If the login has stopped working, log in again and run `purser vault set {key}`");
                    } else if matches!(insert, Some((.., Origin::Superseded))) {
                        warn!(actor = ACTOR, "key `{key}` rotated by {holder} after the operator changed it: kept in the history as version {version}");
                    } else {
                        info!(actor = ACTOR, "key `{key}` rotated by {holder}: version {version}");
                    }
                }
                Err(_) if vault.machine.is_stalled() => {}
                Err(cause) => {
                    error!(actor = ACTOR, "key `{key}` rotated by {holder} is not on disk yet, so it stays locked while the write is retried: {cause}");
                }
            }
            let written = written.map_err(|cause| vault.store.describe_stall(&cause));
            vault.machine.handle_rotation_written(rotation, written, Instant::now());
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
        let ledger = &mut self.machine.ledger;
        match command {
            Command::Claim { ticket, holder, requests, notices } => {
                self.claimants.insert(ticket, notices);
                ledger.claim(ticket, holder, requests);
            }
            Command::Blocks(ticket, agents) => ledger.blocks(ticket, agents),
            Command::WriteBack(ticket, values) => {
                for name in ledger.write_back(ticket, values) {
                    warn!(
                        actor = ACTOR,
                        "secret {name} came back empty or too large, so the vault keeps its value"
                    );
                }
            }
            Command::WhenSaved(ticket, saved) => self.await_save(Some(ticket), saved),
            Command::Flush(saved) => self.await_save(None, saved),
            Command::Unsaved(reply) => drop(reply.send(ledger.unsaved())),
            Command::Unreturned(ticket) => ledger.report_unreturned(ticket),
            Command::Report(ticket, verdict) => ledger.report(ticket, verdict),
            Command::AllowEmpty(key, is_allowed) => {
                ledger.allow_empty(key, is_allowed);
                // A tool that could not start for lack of a value can start now.
                self.edited.send_if_modified(|()| is_allowed);
            }
            Command::LockOrphans(grace) => self.machine.lock_orphans(Instant::now() + grace),
            Command::Release(ticket) => ledger.release(ticket),
            Command::Edit { key, edit, reply } => {
                self.edit_replies.push_back(reply);
                self.machine.handle_edit(key, edit);
            }
            Command::Get { key, slot, reply } => drop(reply.send(ledger.get(key, slot))),
            Command::Current(key, reply) => drop(reply.send(ledger.first(&key))),
            Command::List(reply) => drop(reply.send(ledger.list())),
        }
        self.advance(ctx);
    }
}
