//! What a container may ask of the daemon at any time, whether or not it has work.

use std::rc::Rc;

use bytes::Bytes;
use purser_wire::payload::broker::Handover;
use purser_wire::tags::{Channel, Tags};
use purser_wire::{Duplex, Inflow, Link, Responder, Scope, connection_id};
use tokio::sync::mpsc;
use tracing::Span;

use crate::resources::broker::Session;
use crate::resources::database::Sessions;
use crate::resources::observations::Observer;
use crate::resources::provider::ImageRelay;
use crate::run::mounts::Mounts;

pub(crate) struct Services {
    pub(crate) images: ImageRelay,
    /// Answers an agent's tool calls.
    pub(crate) tools: Option<purser_mcp::remote::ChannelServer>,
    /// Answers the file operations on a tool's mounts.
    pub(crate) mounts: Mounts,
    pub(crate) database: Rc<Sessions>,
    /// Serves the connections to the hosts of brokered secrets, if the run has any.
    pub(crate) broker: Option<Rc<Session>>,
    /// Gets the server's end of each connection to the daemon's API. `None` declines them.
    pub(crate) daemon_connections: Option<mpsc::UnboundedSender<Link>>,
    pub(crate) observer: Observer,
}

impl Services {
    /// A channel that is not served is dropped, which finishes it with no answer.
    pub(super) fn answer(
        &self,
        channel: Channel,
        body: Bytes,
        responder: Responder,
        scope: &Scope,
        tags: Tags,
        span: &Span,
    ) {
        // A connection is two channels. The provider has opened one, and this opens the other.
        let accept = |id: &[u8], outflow| {
            let inflow = Inflow::new(scope.open(tags.request(channel, id)));
            Duplex { inflow, outflow }
        };
        match (channel, &self.tools, &self.daemon_connections) {
            (Channel::OciHas | Channel::OciManifest | Channel::OciBlob, ..) => {
                self.images.answer(channel, &body, responder);
            }
            (Channel::Fuse(tag), ..) => self.mounts.ask(tag, body, responder),
            (Channel::Postgres | Channel::Daemon, ..) if connection_id(&body).is_none() => {}
            (Channel::Broker, ..) => {
                if let Some(broker) = self.broker.clone()
                    && let Ok(to) = serde_json::from_slice::<Handover>(&body)
                {
                    let connection = accept(&to.id.to_be_bytes(), responder);
                    actix::spawn(broker.serve(to, connection, span.clone()));
                }
            }
            (Channel::Postgres, ..) => self.database.accept(accept(&body, responder), span),
            (Channel::Daemon, _, Some(api)) => drop(api.send(accept(&body, responder).into())),
            (
                Channel::Exchange(_)
                | Channel::Notifications
                | Channel::Dialogue
                | Channel::Response,
                Some(tools),
                _,
            ) => drop(actix::spawn(tools.clone().answer(channel, body, responder))),
            _ => {}
        }
    }
}
