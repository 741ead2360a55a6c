//! Keeps a tool awake while its program has state in memory that a client still needs.

use std::sync::Arc;

use actix::Addr;
use parking_lot::Mutex;

use super::Tool;
use super::actor::{Event, ServiceTool};

/// The tool does not sleep until this is dropped. It does not keep the tool from being stopped.
pub(super) struct Hold(Addr<ServiceTool>);

impl Hold {
    pub(super) fn of(tool: &Tool) -> Self {
        tool.0.actor.do_send(Event::Held);
        Self(tool.0.actor.clone())
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.0.do_send(Event::Released);
    }
}

/// The tools with `keep_session` that one client has called. They stay awake until the last clone
/// is dropped.
#[derive(Clone, Default)]
pub(crate) struct Session(Arc<Mutex<Vec<Hold>>>);

impl Session {
    pub(crate) fn note_call(&self, tool: &Tool) {
        if !tool.status().assignment.definition.keeps_session() {
            return;
        }
        let mut holds = self.0.lock();
        if holds.iter().all(|hold| hold.0 != tool.0.actor) {
            holds.retain(|hold| hold.0.connected());
            holds.push(Hold::of(tool));
        }
    }
}
