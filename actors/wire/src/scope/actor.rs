//! The Scope actor, one for each open scope. It tracks the open channels of both sides.

use std::collections::HashMap;
use std::sync::Arc;

use actix::prelude::*;
use bytes::Bytes;
use tokio::sync::{mpsc, oneshot, watch};

use super::channel::{Reply, Signals};
use super::{
    ChannelId, Event, Events, Handle, Incoming, IncomingId, Responder, Scope, Signal, next_free,
};
use crate::connection::{self, Connection};
use crate::outbox::Outbox;
use crate::{Frame, FrameType};

/// How many channels the peer may have open on one scope. One more gets a bare finish.
pub const MAX_CHANNELS: usize = 4096;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Side {
    Client,
    Server,
}

#[expect(private_interfaces, reason = "only this module's handles open channels")]
pub(crate) enum Command {
    Received(Frame),
    Closed,
    Respond(Bytes),
    Open {
        id: ChannelId,
        tag: Option<u8>,
        request: Bytes,
        replies: Option<mpsc::UnboundedSender<Reply>>,
    },
    Signal(ChannelId, Signal),
    Reply(u32, Option<u8>, Bytes),
    FinishReply(u32),
    Flush(oneshot::Sender<()>),
    /// The owner is done with the scope.
    End,
}

impl Message for Command {
    type Result = ();
}

/// Where the answers on one of our channels go.
enum Route {
    Events(ChannelId),
    Queue(ChannelId, mpsc::UnboundedSender<Reply>),
    /// The channel carried a signal.
    Nowhere,
}

/// A scope that has no number yet. Its handles work already, and their commands wait in the
/// mailbox.
pub(crate) struct Unstarted {
    mailbox: actix::dev::channel::AddressReceiver<ScopeActor>,
    connection: Addr<Connection>,
    events: mpsc::UnboundedSender<Event>,
}

impl Unstarted {
    pub(crate) fn start(self, side: Side, number: u32, outbox: Outbox) -> Addr<ScopeActor> {
        Context::with_receiver(self.mailbox).run(ScopeActor {
            side,
            number,
            outbox,
            connection: self.connection,
            events: self.events,
            ours: HashMap::new(),
            our_numbers: HashMap::new(),
            last_number: 0,
            theirs: HashMap::new(),
            channels_accepted: 0,
        })
    }
}

pub(crate) struct ScopeActor {
    side: Side,
    number: u32,
    outbox: Outbox,
    connection: Addr<Connection>,
    events: mpsc::UnboundedSender<Event>,
    ours: HashMap<u32, Route>,
    our_numbers: HashMap<ChannelId, u32>,
    last_number: u32,
    theirs: HashMap<u32, (IncomingId, watch::Sender<Signals>)>,
    channels_accepted: u64,
}

impl ScopeActor {
    pub(crate) fn create(connection: Addr<Connection>) -> (Unstarted, Scope, Events) {
        let (sender, mailbox) = actix::dev::channel::channel(16);
        let (events, receiver) = mpsc::unbounded_channel();
        let scope = Scope(Arc::new(Handle { actor: Addr::new(sender), channels_opened: 0.into() }));
        (Unstarted { mailbox, connection, events }, scope, Events(receiver))
    }

    fn send(&self, frame_type: FrameType, channel: u32, payload: Bytes) {
        self.send_tagged(frame_type, channel, None, payload);
    }

    fn send_tagged(&self, frame_type: FrameType, channel: u32, tag: Option<u8>, payload: Bytes) {
        self.outbox.push(Frame { tag, ..Frame::new(frame_type, self.number, channel, payload) });
    }

    fn emit(&self, event: Event) {
        self.events.send(event).ok();
    }

    fn open(&mut self, tag: Option<u8>, request: Bytes, route: Route) -> u32 {
        let number = next_free(&mut self.last_number, |number| self.ours.contains_key(&number));
        self.ours.insert(number, route);
        self.send_tagged(FrameType::ChannelRequest, number, tag, request);
        number
    }

    fn accept(&mut self, number: u32, request: Bytes, ctx: &Context<Self>) {
        if self.theirs.contains_key(&number) {
            return;
        }
        if let Some((about, signal)) = Signal::decode(&request) {
            if let Some((id, signals)) = self.theirs.get(&about) {
                signals.send_modify(|signals| signals.apply(signal));
                self.emit(Event::Signal(*id, signal));
            }
        } else if self.theirs.len() < MAX_CHANNELS {
            self.channels_accepted += 1;
            let id = IncomingId(self.channels_accepted);
            let (sender, signals) = watch::channel(Signals::default());
            self.theirs.insert(number, (id, sender));
            let responder = Responder { actor: ctx.address(), id, number, signals, paced_bytes: 0 };
            return self.emit(Event::Opened(Incoming { request, responder }));
        }
        self.send(FrameType::ChannelResponseFinish, number, Bytes::new());
    }

    fn receive(&mut self, frame: Frame, ctx: &mut Context<Self>) {
        let Frame { frame_type, channel, payload, .. } = frame;
        match frame_type {
            FrameType::Response => self.emit(Event::Response(payload)),
            FrameType::ResponseFinish => {
                self.emit(Event::Finished);
                ctx.stop();
            }
            FrameType::ChannelRequest => self.accept(channel, payload, ctx),
            FrameType::ChannelResponse => match self.ours.get(&channel) {
                Some(Route::Events(id)) => self.emit(Event::Reply(*id, payload)),
                Some(Route::Queue(_, replies)) => drop(replies.send(Reply::Payload(payload))),
                Some(Route::Nowhere) | None => {}
            },
            FrameType::ChannelResponseFinish => match self.ours.remove(&channel) {
                Some(Route::Events(id)) => {
                    self.our_numbers.remove(&id);
                    self.emit(Event::ReplyFinished(id));
                }
                Some(Route::Queue(id, replies)) => {
                    self.our_numbers.remove(&id);
                    replies.send(Reply::Finish).ok();
                }
                Some(Route::Nowhere) | None => {}
            },
            FrameType::Authorization | FrameType::Request => {}
        }
    }
}

impl Actor for ScopeActor {
    type Context = Context<Self>;
}

impl Handler<Command> for ScopeActor {
    type Result = ();

    fn handle(&mut self, command: Command, ctx: &mut Context<Self>) {
        // A stopping actor still drains its mailbox, and no frame may follow the finish.
        if !ctx.state().alive() {
            return;
        }
        match command {
            Command::Received(frame) => self.receive(frame, ctx),
            Command::Closed => ctx.stop(),
            Command::Respond(payload) if self.side == Side::Server => {
                self.send(FrameType::Response, 0, payload)
            }
            Command::Respond(_) => {}
            Command::Open { id, tag, request, replies } => {
                let route = replies.map_or(Route::Events(id), |replies| Route::Queue(id, replies));
                let number = self.open(tag, request, route);
                self.our_numbers.insert(id, number);
            }
            Command::Signal(id, signal) => {
                if let Some(&number) = self.our_numbers.get(&id) {
                    self.open(None, signal.encode(number), Route::Nowhere);
                }
            }
            Command::Reply(number, tag, payload) => {
                self.send_tagged(FrameType::ChannelResponse, number, tag, payload)
            }
            Command::FinishReply(number) => {
                self.theirs.remove(&number);
                self.send(FrameType::ChannelResponseFinish, number, Bytes::new());
            }
            Command::Flush(done) => self.outbox.flush(done),
            Command::End => {
                self.connection.do_send(connection::Command::ScopeEnded(self.number));
                ctx.stop();
            }
        }
    }
}
