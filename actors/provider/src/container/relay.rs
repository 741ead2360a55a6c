//! Relays channels from one scope to another.

use std::collections::{BTreeMap, HashMap};

use bytes::Bytes;
use purser_wire::tags::{Channel, Tags};
use purser_wire::{ChannelId, Incoming, IncomingId, MAX_PAYLOAD, Responder, Scope, Signal};

/// How many bytes of requests are queued until the container's id is sent.
const MAX_HELD: usize = 4 * MAX_PAYLOAD;

/// One direction: channels that were opened elsewhere, and are opened again on `onward`.
pub(super) struct Relay {
    onward: Scope,
    tags: Tags,
    responders: HashMap<ChannelId, Responder>,
    onward_ids: HashMap<IncomingId, ChannelId>,
}

impl Relay {
    pub(super) fn new(onward: Scope, tags: Tags) -> Self {
        Self { onward, tags, responders: HashMap::new(), onward_ids: HashMap::new() }
    }

    pub(super) fn scope(&self) -> Scope {
        self.onward.clone()
    }

    /// Opens a channel of the provider's own, whose answers are not relayed.
    pub(super) fn ask(&self, channel: Channel, body: &[u8]) -> ChannelId {
        self.onward.open_in_order(self.tags.request(channel, body))
    }

    pub(super) fn open(&mut self, channel: Channel, Incoming { request, responder }: Incoming) {
        if let Some(tag) = self.tags.tag(channel) {
            self.carry(self.onward.open_tagged(tag, request.slice(1..)), responder);
        }
    }

    /// Relays the answers on a channel of `onward` to `responder`.
    pub(super) fn carry(&mut self, id: ChannelId, responder: Responder) {
        self.onward_ids.insert(responder.id(), id);
        self.responders.insert(id, responder);
    }

    pub(super) fn signal(&self, about: IncomingId, signal: Signal) {
        if let Some(&id) = self.onward_ids.get(&about) {
            self.onward.signal(id, signal);
        }
    }

    pub(super) fn reply(&self, id: ChannelId, payload: Bytes) {
        if let Some(responder) = self.responders.get(&id) {
            responder.send(payload);
        }
    }

    pub(super) fn finish(&mut self, id: ChannelId) {
        if let Some(responder) = self.responders.remove(&id) {
            self.onward_ids.remove(&responder.id());
        }
    }
}

/// The client's channels that the proxy may not see yet, in the order in which they were opened.
#[derive(Default)]
pub(super) struct Held {
    channels: BTreeMap<IncomingId, Waiting>,
    bytes: usize,
}

struct Waiting {
    channel: Channel,
    incoming: Incoming,
    credit: Option<u32>,
}

impl Held {
    /// If the queue is full, the channel is finished with no answer.
    pub(super) fn push(&mut self, channel: Channel, incoming: Incoming) {
        if self.bytes + incoming.request.len() <= MAX_HELD {
            self.bytes += incoming.request.len();
            let id = incoming.responder.id();
            self.channels.insert(id, Waiting { channel, incoming, credit: None });
        }
    }

    pub(super) fn signal(&mut self, about: IncomingId, signal: Signal) {
        let Some(waiting) = self.channels.get_mut(&about) else { return };
        match signal {
            Signal::Cancel => {
                self.bytes -= waiting.incoming.request.len();
                self.channels.remove(&about);
            }
            Signal::Credit(bytes) => {
                waiting.credit = Some(waiting.credit.unwrap_or(0).saturating_add(bytes));
            }
        }
    }

    pub(super) fn release(&mut self, relay: &mut Relay, admits: impl Fn(Channel) -> bool) {
        for (id, waiting) in self.channels.extract_if(.., |_, waiting| admits(waiting.channel)) {
            self.bytes -= waiting.incoming.request.len();
            relay.open(waiting.channel, waiting.incoming);
            if let Some(bytes) = waiting.credit {
                relay.signal(id, Signal::Credit(bytes));
            }
        }
    }
}
