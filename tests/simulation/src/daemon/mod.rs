//! Connects the daemon's machines to each other. Each file does what one kind of actor does.

mod agent;
mod calls;
mod run;
mod supervisor;
mod tool;
mod vault;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use purser_daemon::rules::Change;
use purser_daemon::rules::run::{LOST_LINK_GRACE, WriteId};
use purser_daemon::rules::supervisor::{Attachments, ScopeKey};
use purser_daemon::rules::vault::{Machine as Vault, Ticket};

pub use self::agent::Agent;
pub use self::calls::{Call, CallId};
pub use self::run::{Run, RunId};
pub use self::tool::{LISTING, Tool, ToolId};
use crate::world::{Config, Disk, World};

/// What dies with the daemon's process.
pub struct Daemon {
    pub is_up: bool,
    pub vault: Vault,
    pub agents: Vec<Agent>,
    pub tools: Vec<Tool>,
    attachments: Attachments,
    services: BTreeMap<ScopeKey, ToolId>,
    /// The run behind each ticket.
    claimants: Vec<RunId>,
    /// The write-backs whose runs wait to hear that they are on disk.
    writes: Vec<(Ticket, WriteId)>,
}

impl Daemon {
    pub fn new(config: &Config, disk: &Disk, now: Instant) -> Self {
        let mut attachments = Attachments::default();
        attachments.idle = config.service_idle;
        Self {
            is_up: false,
            vault: Vault::new(disk.read()),
            agents: (0..config.agents.len()).map(|agent| Agent::new(config, agent, now)).collect(),
            tools: Vec::new(),
            attachments,
            services: BTreeMap::new(),
            claimants: Vec::new(),
            writes: Vec::new(),
        }
    }
}

impl World {
    pub fn start_daemon(&mut self) {
        self.check_vault();
        self.daemon.is_up = true;
        let grace = if self.config.is_remote { LOST_LINK_GRACE } else { Duration::ZERO };
        let until = self.now + grace;
        self.tell_vault(move |vault| vault.lock_orphans(until));
        self.attach_services(|_| Change::Other);
    }
}
