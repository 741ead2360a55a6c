//! What goes wrong by itself.

use std::time::Duration;

use purser_daemon::rules::run::Event;
use purser_provider::rules::Input;
use purser_wire::LOST_LINK_SILENCE;

use super::World;
use crate::agenda::Place;
use crate::daemon::{Daemon, RunId};

/// The longest that a daemon or a provider stays away.
pub const DOWNTIME: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug)]
enum Fault {
    KillProgram(RunId),
    KillContainer(RunId),
    CutLink(RunId),
    KillProvider,
    KillDaemon,
}

impl World {
    /// Called after each step, since the steps are densest where the races are.
    pub fn maybe_fault(&mut self) {
        use Fault::*;
        if self.faults_left == 0 || !self.fails(96) {
            return;
        }
        let alive: Vec<_> = self.live_containers().collect();
        let Some(run) = self.rng.choice(alive) else { return };
        let of_run = [KillProgram(run), KillContainer(run), CutLink(run)];
        let of_run = self.pick(&of_run);
        let fault = self.pick(&[of_run, of_run, of_run, KillProvider, KillDaemon]);
        self.faults_left -= 1;
        self.log(Place::Operator, fault);
        match fault {
            KillProgram(run) => self.kill_program(run),
            KillContainer(run) => self.exit(run),
            CutLink(run) if self.config.is_remote => self.cut_link(run),
            CutLink(run) => self.kill_program(run),
            KillProvider if self.config.is_remote => self.kill_provider(),
            // The embedded provider is in the daemon's process.
            KillProvider | KillDaemon => self.kill_daemon(),
        }
    }

    /// Each end notices by itself: at once, or by the silence.
    fn cut_link(&mut self, run: RunId) {
        if self.agenda.kill(&[Place::Downlink(run), Place::Uplink(run)]) {
            self.observed.cut_off.insert(run);
            let [first, second] = [(); 2].map(|()| self.pick(&[Duration::ZERO, LOST_LINK_SILENCE]));
            self.within(Place::Provider(run), first, move |w| w.provider(run, Input::ClientLeft));
            let ended = Event::Ended { is_finished: false, exit: None };
            self.within(Place::Run(run), second, move |w| w.run(run, ended));
        }
    }

    fn kill_provider(&mut self) {
        self.provider_back_at = self.now + self.up_to(DOWNTIME);
        for run in 0..self.runs.len() {
            self.cut_link(run);
            self.agenda.kill(&[Place::Provider(run)]);
            self.kill_container(run);
        }
    }

    fn kill_daemon(&mut self) {
        for run in 0..self.runs.len() {
            self.cut_link(run);
            self.agenda.kill(&[Place::Run(run)]);
            if !self.config.is_remote {
                self.agenda.kill(&[Place::Provider(run)]);
                self.exit(run);
            }
        }
        let was_up = self.daemon.is_up;
        self.agenda.cancel(|place| place >= Place::Disk);
        self.daemon = Daemon::new(&self.config, &self.disk, self.now);
        self.observed.unstored.clear();
        self.calls.iter_mut().for_each(|call| _ = call.result.get_or_insert(false));
        if was_up {
            self.within(Place::Operator, DOWNTIME, Self::start_daemon);
        }
    }
}
