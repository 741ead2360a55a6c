//! The connections that a container's program makes. They are no work, so no gate holds them.

use std::rc::Rc;

use purser_wire::tags::{Channel, Tags};
use purser_wire::{Duplex, Inflow, Link, Responder, connection_id};

use super::actor::RunActor;
use crate::database::Sessions;

/// Who serves each kind of connection.
pub(super) struct Connections {
    pub(super) database: Rc<Sessions>,
    pub(super) daemon: Option<Rc<dyn Fn(Link)>>,
}

impl RunActor {
    /// Answers the provider's half with the daemon's. Dropping `outflow` declines.
    pub(super) fn connect(&self, channel: Channel, id: &[u8], outflow: Responder) {
        if connection_id(id).is_none() {
            return;
        }
        let accept = || {
            let half = self.scope.open(Tags::run_client(self.kind).request(channel, id));
            Duplex { inflow: Inflow::new(half), outflow }
        };
        match (channel, &self.connections.daemon) {
            (Channel::Postgres, _) => self.connections.database.accept(accept(), &self.span),
            (Channel::Daemon, Some(serve)) => serve(accept().into()),
            _ => {}
        }
    }
}
