//! Finds the processes that one command has started, including those that left its session.

use std::collections::{HashMap, HashSet};
use std::fs;

use rustix::process::Pid;

#[derive(Clone, Copy)]
struct Process {
    parent: i32,
    session: i32,
    /// The time of its start, in ticks. The id orders processes that started in the same tick.
    age: (u64, i32),
}

/// A command, and the processes that it has started.
pub(super) struct Family {
    command: Process,
}

impl Family {
    /// `None` if the command has been reaped.
    pub(super) fn of(command: Pid) -> Option<Self> {
        Some(Self { command: read(command.as_raw_pid())? })
    }

    /// `others` are the other commands that the proxy is running. Each leads a session.
    ///
    /// Parents come first, because a shell may exit without running its trap if its child is
    /// signalled first.
    pub(super) fn members(&self, others: impl Iterator<Item = Pid>) -> Vec<Pid> {
        let names = fs::read_dir("/proc").into_iter().flatten().flatten();
        let ids = names.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let all = ids.filter_map(|id| Some((id, read(id)?))).collect();
        let mut members: Vec<_> = self.among(&all, others.map(Pid::as_raw_pid)).collect();
        members.sort_unstable_by_key(|id| all[id].age);
        members.into_iter().filter_map(Pid::from_raw).collect()
    }

    /// An orphan becomes the proxy's child, so its parent no longer says who started it. It counts
    /// as a member unless its session is older than the command, or is another command's.
    fn among<'a>(
        &self,
        all: &'a HashMap<i32, Process>,
        others: impl Iterator<Item = i32>,
    ) -> impl Iterator<Item = i32> + 'a {
        let older = all.values().filter(|it| it.age < self.command.age).map(|it| it.session);
        let mut foreign: HashSet<_> = older.chain(others).collect();
        foreign.remove(&self.command.session);
        let is_member = move |id: &i32| {
            let ancestors = std::iter::successors(all.get(id), |it| all.get(&it.parent));
            let mut ancestors = ancestors.take(all.len());
            ancestors.find(|it| it.parent == 1).is_some_and(|top| !foreign.contains(&top.session))
        };
        all.keys().copied().filter(is_member)
    }
}

/// `None` for a process that is gone, or only waits to be reaped.
fn read(id: i32) -> Option<Process> {
    let stat = fs::read(format!("/proc/{id}/stat")).ok()?;
    let after_name = str::from_utf8(stat.rsplit(|byte| *byte == b')').next()?).ok()?;
    let fields: Vec<_> = after_name.split_ascii_whitespace().collect();
    // A process whose first thread has ended also shows as Z, and may have other threads.
    let is_alive = fields.first()? != &"Z" || fields.get(17)? != &"1";
    is_alive.then_some(Process {
        parent: fields.get(1)?.parse().ok()?,
        session: fields.get(3)?.parse().ok()?,
        age: (fields.get(19)?.parse().ok()?, id),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn orphans_of_the_command_are_members_and_those_of_earlier_and_other_commands_are_not() {
        let processes = [
            (1, 0, 1),    // the proxy
            (5, 1, 4),    // a server that an earlier message left
            (10, 1, 10),  // the command
            (11, 10, 11), // its child, in a new session
            (12, 1, 12),  // its orphan, in a new session
            (13, 5, 13),  // a new child of the server
            (14, 1, 4),   // a new orphan of the server
            (15, 1, 15),  // another command
            (16, 15, 15),
        ];
        let all: HashMap<_, _> = processes
            .map(|(id, parent, session)| (id, Process { parent, session, age: (0, id) }))
            .into();
        let family = Family { command: all[&10] };
        let mut members: Vec<_> = family.among(&all, [10, 15].into_iter()).collect();
        members.sort_unstable();
        assert_eq!(members, [10, 11, 12]);
    }
}
