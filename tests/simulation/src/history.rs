//! One history: a storm of work, operator's commands and crashes, then calm until all is at rest.

use std::collections::BTreeMap;
use std::time::Duration;

use purser_daemon::rules::Edit;
use purser_wire::LOST_LINK_SILENCE;

use crate::cast::{Cast, Role, fixed_key};
use crate::container::{self, Container};
use crate::daemon::{Caller, Daemon, vault};
use crate::frames::{Down, RunId, Up};
use crate::judge::Violation;
use crate::plants::Plant;
use crate::provider::{self, Relay};
use crate::stage::{Event, Stage};

const LONGEST_DOWNTIME: Duration = Duration::from_secs(3);

/// Far more than the longest back-off, grace and idle time together.
const TIME_TO_REST: Duration = Duration::from_secs(600);

/// What users and the operator do.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Stir {
    Call,
    Message,
    TimeOut,
    Restart,
    Reload,
    EditVault,
    Crash(Crash),
    StartDaemon,
    Calm,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Crash {
    Program,
    Proxy,
    Link,
    Provider,
    /// Not a crash, but as unasked for.
    ProviderShutsDown,
    Daemon,
}

pub(crate) struct History {
    stage: Stage,
    daemon: Option<Daemon>,
    relays: BTreeMap<RunId, Relay>,
    containers: BTreeMap<RunId, Container>,
    provider_back_at: Duration,
    crashes_left: u8,
}

impl History {
    pub(crate) fn new(seed: u64, plant: Option<Plant>) -> Self {
        use Stir::*;
        let mut stage = Stage::new(seed, plant);
        let storm = Duration::from_secs([2, 6, 20][stage.rng.usize(..3)]);
        stage.after(Duration::ZERO, Event::Stir(StartDaemon));
        for _ in 0..stage.rng.usize(2..16) {
            let stirs =
                [Call, Call, Call, Message, Message, Message, TimeOut, Restart, Reload, EditVault];
            let stir = stirs[stage.rng.usize(..stirs.len())];
            stage.within(storm, Event::Stir(stir));
        }
        stage.after(storm, Event::Stir(Calm));
        Self {
            crashes_left: stage.rng.u8(..5),
            stage,
            daemon: None,
            relays: BTreeMap::new(),
            containers: BTreeMap::new(),
            provider_back_at: Duration::ZERO,
        }
    }

    pub(crate) fn cast(&self) -> &Cast {
        &self.stage.cast
    }

    /// Shows `watch` each event with its time, and stops at the first violation.
    pub(crate) fn play(mut self, mut watch: impl FnMut(Duration, &Event)) -> Option<Violation> {
        let mut is_at_rest = true;
        while let Some(event) = self.stage.next_event() {
            watch(self.stage.elapsed, &event);
            self.dispatch(event);
            self.daemon.iter_mut().for_each(|daemon| daemon.place_calls(&mut self.stage));
            if self.stage.judge.violation.is_some() || self.stage.elapsed > TIME_TO_REST {
                is_at_rest = false;
                break;
            }
            // By step and not by time, since the steps crowd where the races are.
            if self.crashes_left > 0 && self.stage.mishap(64) {
                use Crash::*;
                self.crashes_left -= 1;
                let crashes =
                    [Program, Program, Proxy, Link, Link, Provider, ProviderShutsDown, Daemon];
                let crash = crashes[self.stage.rng.usize(..crashes.len())];
                self.stage.after(Duration::ZERO, Event::Stir(Stir::Crash(crash)));
            }
        }
        let Stage { mut judge, cast, disk, .. } = self.stage;
        if let Some(daemon) = self.daemon {
            let attached = cast.attachments().map(|(_, service)| service).collect();
            judge.closes(&daemon.waiting(), &attached, &daemon.running_services(), &disk);
        }
        if !is_at_rest {
            judge.never_rests();
        }
        judge.violation
    }

    fn dispatch(&mut self, event: Event) {
        let stage = &mut self.stage;
        match event {
            Event::FromDaemon(run, Down::Open(_)) if stage.elapsed < self.provider_back_at => {
                stage.send(Event::ToDaemon(run, Up::Closed));
            }
            Event::FromDaemon(run, Down::Open(role)) => {
                self.relays.insert(run, Relay::open(stage, run, role));
            }
            Event::FromDaemon(run, frame) => {
                self.relay(run, |it, stage| it.hear_daemon(stage, frame))
            }
            Event::FromProxy(run, frame) => {
                self.relay(run, |it, stage| it.hear_proxy(stage, frame))
            }
            Event::Provider(run, event) => self.relay(run, |it, stage| it.handle(stage, event)),
            Event::Container(run, container::Event::Spawn(role)) => {
                self.containers.insert(run, Container::spawn(stage, run, role));
            }
            Event::Container(run, container::Event::Exit) => {
                if self.containers.remove(&run).is_some() {
                    stage.judge.ended(run);
                    stage.send(Event::FromProxy(run, Up::Closed));
                    stage.soon(Event::Provider(run, provider::Event::Exited));
                }
            }
            Event::Container(run, event) => {
                self.containers.entry(run).and_modify(|it| it.handle(stage, event));
            }
            Event::ToProxy(run, frame) => {
                self.containers.entry(run).and_modify(|it| it.hear(stage, frame));
            }
            Event::ToDaemon(run, frame) => {
                if let Some(daemon) = &mut self.daemon {
                    daemon.hear(stage, run, frame);
                }
            }
            Event::Daemon(event) => {
                self.daemon.as_mut().expect("its events die with it").handle(stage, event);
            }
            Event::Stir(stir) => self.stir(stir),
        }
    }

    fn relay(&mut self, run: RunId, event: impl FnOnce(&mut Relay, &mut Stage)) {
        let Some(relay) = self.relays.get_mut(&run) else { return };
        event(relay, &mut self.stage);
        if relay.is_finished {
            self.relays.remove(&run);
        }
    }

    fn stir(&mut self, stir: Stir) {
        let stage = &mut self.stage;
        let agent = stage.rng.usize(..stage.cast.agents.len());
        let tool = stage.rng.usize(..stage.cast.tools.len());
        let service = stage.cast.service(agent, tool);
        match (stir, &mut self.daemon) {
            (Stir::Crash(crash), _) => self.crash(crash),
            (Stir::StartDaemon, _) => self.daemon = Some(Daemon::start(stage)),
            (_, None) => stage.after(LONGEST_DOWNTIME, Event::Stir(stir)),
            (Stir::Call, Some(daemon)) => daemon.call(stage, service, Caller::Outside),
            (Stir::Message, Some(daemon)) => {
                daemon.call(stage, Role::Agent(agent), Caller::Outside)
            }
            (Stir::TimeOut, Some(daemon)) => daemon.time_out(stage),
            (Stir::Restart, Some(daemon)) => {
                let role = if stage.rng.bool() { service } else { Role::Agent(agent) };
                daemon.restart(stage, role);
            }
            (Stir::Reload, Some(daemon)) => {
                let tools = &mut stage.cast.agents[agent].tools;
                if tools.extract_if(.., |listed| *listed == tool).count() == 0 {
                    tools.push(tool);
                }
                daemon.settle(stage);
            }
            (Stir::EditVault, Some(_)) if stage.is_stormy => edit_vault(stage),
            (Stir::EditVault, Some(_)) => {}
            (Stir::Calm, Some(daemon)) => {
                stage.is_stormy = false;
                restock(stage);
                if stage.one_in(6) {
                    (0..3).for_each(|_| daemon.call(stage, service, Caller::Hog));
                    stage.within(LONGEST_DOWNTIME, Event::Stir(Stir::Call));
                }
            }
        }
    }

    fn crash(&mut self, crash: Crash) {
        let stage = &mut self.stage;
        let victim = stage.rng.choice(self.containers.keys()).copied();
        let at_once = |stage: &mut Stage, run, event| {
            stage.after(Duration::ZERO, Event::Container(run, event));
        };
        match (crash, victim) {
            _ if !stage.is_stormy => {}
            (Crash::Program, Some(run)) => at_once(stage, run, container::Event::ProgramDies),
            (Crash::Proxy, Some(run)) => at_once(stage, run, container::Event::Exit),
            (Crash::Link, Some(run)) if stage.cast.is_remote => cut(stage, run),
            (Crash::Provider, _) if stage.cast.is_remote => {
                self.provider_back_at = stage.elapsed + stage.up_to(LONGEST_DOWNTIME);
                for run in std::mem::take(&mut self.relays).into_keys() {
                    cut(stage, run);
                    stage.after(Duration::ZERO, Event::ToProxy(run, Down::Closed));
                }
            }
            (Crash::ProviderShutsDown, _) if stage.cast.is_remote => {
                self.provider_back_at = stage.elapsed + stage.up_to(LONGEST_DOWNTIME);
                for run in self.relays.keys() {
                    stage.after(Duration::ZERO, Event::Provider(*run, provider::Event::Closing));
                }
            }
            // The embedded provider is the daemon's own process.
            (Crash::Daemon | Crash::Provider, _) => {
                let Some(daemon) = self.daemon.take() else { return };
                daemon.runs().into_iter().for_each(|run| cut(stage, run));
                daemon.die(stage);
                if !stage.cast.is_remote {
                    for run in std::mem::take(&mut self.relays).into_keys() {
                        at_once(stage, run, container::Event::Exit);
                    }
                }
                stage.within(LONGEST_DOWNTIME, Event::Stir(Stir::StartDaemon));
            }
            _ => {}
        }
    }
}

/// Each end notices by itself: at once, or only by the silence.
fn cut(stage: &mut Stage, run: RunId) {
    if stage.cut.insert(run) {
        for closed in [Event::FromDaemon(run, Down::Closed), Event::ToDaemon(run, Up::Closed)] {
            let longest = if stage.rng.bool() { LOST_LINK_SILENCE } else { Duration::ZERO };
            stage.within(longest, closed);
        }
    }
}

fn edit_vault(stage: &mut Stage) {
    let mut keys: Vec<_> = stage.cast.keys.iter().map(|(key, _)| key.clone()).collect();
    keys.push(fixed_key());
    let key = keys.swap_remove(stage.rng.usize(..keys.len()));
    let (secret, slot) = (stage.judge.log_in().secret(), stage.rng.bool().then_some(1));
    let edit = match stage.rng.u8(..4) {
        0 => Edit::Add(secret),
        1 => Edit::Remove { slot, purge: false },
        _ => Edit::Set { slot, secret },
    };
    stage.send(vault::event(vault::Command::Edit(key, edit)));
}

/// Gives a value to every key that is empty by the time that the storm's edits are done.
fn restock(stage: &mut Stage) {
    let keys: Vec<_> = stage.cast.keys.iter().map(|(key, _)| key.clone()).collect();
    for key in keys.into_iter().chain([fixed_key()]) {
        let edit = Edit::Create(stage.judge.log_in().secret());
        stage.send(vault::event(vault::Command::Edit(key, edit)));
    }
}
