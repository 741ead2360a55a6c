//! Connects the vault's machine to the runs and the disk.

use purser_daemon::rules::run::Event;
use purser_daemon::rules::vault::{Action, LeaseEvent, Machine, Ticket};

use crate::agenda::Place;
use crate::world::{Disk, SECOND, World};

impl World {
    pub fn tell_vault(&mut self, event: impl FnOnce(&mut Machine) + 'static) {
        self.send(Place::Vault, |w| {
            event(&mut w.daemon.vault);
            w.advance_vault();
        });
    }

    pub fn advance_vault(&mut self) {
        while let Some(action) = self.daemon.vault.poll(self.now) {
            self.log(Place::Vault, &action);
            match action {
                Action::Notify(ticket, event) => self.notify(ticket, event),
                Action::Saved(saved) => {
                    let writes = self.daemon.writes.extract_if(.., |it| Some(it.0) == saved);
                    for (ticket, write) in writes.collect::<Vec<_>>() {
                        self.tell_run(self.claimant(ticket), Event::Stored(write));
                    }
                }
                Action::RefuseEdit(_) => {}
                Action::WriteMarks(marks) => self.write(
                    marks,
                    |disk, marks| disk.write_marks(marks),
                    |w, marks, done| w.daemon.vault.handle_marks_written(marks, done, w.now),
                ),
                Action::WriteRotation(rotation) => self.write(
                    rotation,
                    |disk, rotation| disk.write(&rotation.write),
                    |w, it, version| w.daemon.vault.handle_rotation_written(it, version, w.now),
                ),
                Action::WriteEdit(write) => self.write(write, Disk::write, |w, write, version| {
                    w.daemon.vault.handle_edit_written(write, version.as_ref().ok().copied());
                    for tool in (0..w.daemon.tools.len()).filter(|_| version.is_ok()) {
                        w.tell_tool(tool, |life, now| life.handle_secrets_changed(now));
                    }
                }),
            }
        }
        self.agenda.set_deadline(Place::Vault, self.daemon.vault.deadline(), Self::advance_vault);
    }

    fn claimant(&self, ticket: Ticket) -> super::RunId {
        self.daemon.claimants[ticket.0 as usize]
    }

    fn notify(&mut self, ticket: Ticket, event: LeaseEvent) {
        if let LeaseEvent::Granted(values) = &event {
            self.check_grant(values);
        }
        let run = self.claimant(ticket);
        self.send(Place::Run(run), move |w| {
            if w.runs[run].ticket == Some(ticket) {
                w.run(run, Event::Vault(event));
            }
        });
    }

    /// Has the disk write `what`, and gives the vault the result.
    fn write<T: 'static, R: 'static>(
        &mut self,
        what: T,
        write: fn(&mut Disk, &T) -> R,
        report: fn(&mut World, T, Result<R, String>),
    ) {
        self.send(Place::Disk, move |w| {
            if w.now >= w.disk.full_until && w.fails(12) {
                let longest = w.pick(&[SECOND, SECOND, 30 * SECOND]);
                w.disk.full_until = w.now + w.up_to(longest);
            }
            let is_full = w.now < w.disk.full_until;
            let result = if is_full { Err("a disk".into()) } else { Ok(write(&mut w.disk, &what)) };
            w.send(Place::Vault, move |w| {
                report(w, what, result);
                w.advance_vault();
            });
        });
    }
}
