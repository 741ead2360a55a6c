//! The [`Ledger`], with a disk that is slow and sometimes full.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use purser_daemon::config::{AgentName, VaultKey};
use purser_daemon::rules::{
    Edit, LOST_LINK_GRACE, LeaseEvent, Ledger, Rotation, SecretWrite, Ticket,
};
use purser_wire::payload::secret::Values;

use super::calls::Report;
use super::{Event, run, tell};
use crate::cast::Role;
use crate::frames::{RunId, Token, Tokens};
use crate::plants::Plant;
use crate::stage::{self, Stage};

const RETRY_AFTER: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(crate) enum Command {
    Claim(Ticket, RunId, Role),
    Blocks(Ticket, Vec<AgentName>),
    WriteBack(Ticket, Tokens),
    WhenSaved(Ticket, Report),
    Unheard(Ticket),
    Release(Ticket),
    Edit(VaultKey, Edit),
    FreeOrphans,
    DiskAnswers,
}

enum Write {
    Edit(SecretWrite),
    Rotation(Rotation),
}

pub(super) struct Vault {
    pub(super) ledger: Ledger,
    claimants: BTreeMap<Ticket, (RunId, Role)>,
    edits: VecDeque<(VaultKey, Edit)>,
    writing: Option<Write>,
    awaiting_save: Vec<(Ticket, Report)>,
}

impl Vault {
    pub(super) fn start(stage: &mut Stage) -> Self {
        let mut ledger = stage.disk.read();
        if stage.cast.is_remote && !stage.has(Plant::NoGraceForOrphans) {
            ledger.lock_orphans();
            stage.after(LOST_LINK_GRACE, event(Command::FreeOrphans));
        } else {
            ledger.free_orphans();
        }
        let (claimants, edits) = Default::default();
        Self { ledger, claimants, edits, writing: None, awaiting_save: Vec::new() }
    }

    /// A write that is under way may be on disk or not.
    pub(super) fn die(self, stage: &mut Stage) {
        if let Some(Write::Edit(write) | Write::Rotation(Rotation { write, .. })) = self.writing
            && stage.rng.bool()
        {
            stage.disk.write(&write);
        }
    }

    pub(super) fn handle(&mut self, stage: &mut Stage, command: Command) {
        match command {
            Command::Claim(ticket, run, role) => {
                self.claimants.insert(ticket, (run, role));
                self.ledger.claim(ticket, role.holder(), stage.cast.entry(role).wants.clone());
            }
            Command::Blocks(ticket, agents) => self.ledger.blocks(ticket, agents),
            Command::WriteBack(ticket, tokens) => {
                let named = |(place, token): (usize, &Token)| (place.to_string(), token.secret());
                self.ledger.write_back(ticket, tokens.iter().enumerate().map(named).collect());
            }
            Command::WhenSaved(ticket, report) => self.awaiting_save.push((ticket, report)),
            Command::Unheard(_) if stage.has(Plant::UnheardGoesUnreported) => {}
            Command::Unheard(ticket) => self.ledger.report_unheard(ticket),
            Command::Release(ticket) => {
                self.claimants.remove(&ticket);
                self.ledger.release(ticket);
            }
            Command::Edit(key, edit) => self.edits.push_back((key, edit)),
            Command::FreeOrphans => self.ledger.free_orphans(),
            Command::DiskAnswers => self.end_write(stage),
        }
        let marks = self.ledger.take_marks(stage.now());
        self.ledger.marks_written(&marks);
        stage.disk.mark(marks);
        self.notify(stage);
        self.begin_write(stage);
    }

    fn notify(&mut self, stage: &mut Stage) {
        while let Some((ticket, event)) = self.ledger.poll_event() {
            let Some(&(run, role)) = self.claimants.get(&ticket) else { continue };
            let notice = match event {
                LeaseEvent::Granted(values) => {
                    run::Notice::Granted(self.inspect(stage, role, &values))
                }
                LeaseEvent::Refused(_) => run::Notice::Refused,
                LeaseEvent::Waiting(_) => run::Notice::Waiting,
                LeaseEvent::Cycle(contention) => run::Notice::Cycle(contention),
                LeaseEvent::Stalled(_) => continue,
                LeaseEvent::Recalled if stage.has(Plant::RecallsDropped) => continue,
                LeaseEvent::Recalled => run::Notice::Recalled,
            };
            tell(stage, Event::Run(run, run::Event::Notice(ticket, notice)));
        }
        let is_saved = |(ticket, _): &mut (Ticket, _)| self.ledger.is_saved(Some(*ticket));
        for (_, report) in self.awaiting_save.extract_if(.., is_saved) {
            tell(stage, Event::Report(report));
        }
    }

    /// Shows the judge the rotating values of a grant, and returns them.
    fn inspect(&self, stage: &mut Stage, role: Role, values: &Values) -> Tokens {
        let entry = stage.cast.entry(role);
        let rotating = entry.wants.iter().zip(values.values()).take(entry.rotating());
        let inspect = |(want, secret): (&purser_daemon::rules::SecretRequest, _)| {
            stage.judge.granted(Token::of(secret), || {
                let listing = self.ledger.list().into_iter().filter(|row| row.key == want.key);
                listing.flat_map(|row| row.slots).any(|value| {
                    let stored = self.ledger.get(want.key.clone(), Some(value.slot));
                    value.unheard.is_some() && stored.is_ok_and(|stored| stored == *secret)
                })
            });
            Token::of(secret)
        };
        rotating.map(inspect).collect()
    }

    fn begin_write(&mut self, stage: &mut Stage) {
        if self.writing.is_some() {
            return;
        }
        let mut edits = std::iter::from_fn(|| self.edits.pop_front());
        let edit = edits.find_map(|(key, edit)| self.ledger.plan(key, edit).ok());
        self.writing =
            edit.map(Write::Edit).or_else(|| self.ledger.next_rotation().map(Write::Rotation));
        if self.writing.is_some() {
            stage.soon(event(Command::DiskAnswers));
        }
    }

    fn end_write(&mut self, stage: &mut Stage) {
        let is_full = stage.mishap(12);
        match self.writing.take().expect("the disk answers only a write") {
            Write::Edit(_) if is_full => {}
            Write::Edit(write) => {
                let version = stage.disk.write(&write);
                self.ledger.edited(write, version);
                tell(stage, Event::VaultEdited);
            }
            Write::Rotation(rotation) if !is_full => {
                let version = stage.disk.write(&rotation.write);
                self.ledger.rotated(rotation, version);
            }
            Write::Rotation(rotation) if stage.has(Plant::FailedWriteCounts) => {
                self.ledger.rotated(rotation, 0);
            }
            failed => {
                self.writing = Some(failed);
                stage.after(RETRY_AFTER, event(Command::DiskAnswers));
            }
        }
    }
}

pub(crate) fn event(command: Command) -> stage::Event {
    stage::Event::Daemon(Event::Vault(command))
}
