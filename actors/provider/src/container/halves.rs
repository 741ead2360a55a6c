//! A database or daemon connection is two channels, one each way; this pairs those halves. The
//! client sees only ids that the provider made, so a container cannot choose what the client is told.

use std::collections::HashMap;

use purser_wire::tags::Channel;
use purser_wire::{ChannelId, Incoming, connection_id};

use super::relay::Relay;

/// How many connections of one kind a container may have open. One more is declined.
fn limit(channel: Channel) -> usize {
    if channel == Channel::Daemon { 32 } else { 256 }
}

#[derive(Default)]
pub(super) struct Halves {
    last_ids: HashMap<Channel, u32>,
    /// Keyed by the half that was opened towards the client.
    open: HashMap<ChannelId, Connection>,
}

struct Connection {
    channel: Channel,
    id: u32,
    /// Set until the client has opened its half.
    proxys_id: Option<u32>,
}

impl Halves {
    /// The proxy opened the first half.
    pub(super) fn offer(&mut self, channel: Channel, half: Incoming, to_client: &mut Relay) {
        let Some(proxys_id) = connection_id(&half.request[1..]) else { return };
        let alike = || self.open.values().filter(|open| open.channel == channel);
        if alike().count() >= limit(channel) {
            return;
        }
        let last = self.last_ids.entry(channel).or_default();
        let id = purser_wire::next_free(last, |id| alike().any(|open| open.id == id));
        let onward = to_client.ask(channel, &id.to_be_bytes());
        to_client.carry(onward, half.responder);
        self.open.insert(onward, Connection { channel, id, proxys_id: Some(proxys_id) });
    }

    /// The client opened the second half. If its id is unknown or already joined, it is finished
    /// with no answer.
    pub(super) fn join(&mut self, channel: Channel, half: Incoming, to_proxy: &mut Relay) {
        let id = connection_id(&half.request[1..]);
        let named =
            self.open.values_mut().find(|open| open.channel == channel && Some(open.id) == id);
        if let Some(proxys_id) = named.and_then(|open| open.proxys_id.take()) {
            let onward = to_proxy.ask(channel, &proxys_id.to_be_bytes());
            to_proxy.carry(onward, half.responder);
        }
    }

    /// The client finished a channel, which may have been a first half.
    pub(super) fn closed(&mut self, onward: ChannelId) {
        self.open.remove(&onward);
    }
}
