//! The Scope actor, one for each open scope. It tracks the open channels of both sides.

use std::collections::BTreeMap;
use std::ops::ControlFlow::{self, Break, Continue};
use std::sync::Arc;

use actix::Addr;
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

/// A scope actor's mailbox. Every frame passes through at least one, so it is a plain queue: an
/// actix mailbox allocates twice for each message.
#[derive(Clone)]
pub(crate) struct Mailbox(mpsc::UnboundedSender<Command>);

impl Mailbox {
    /// Does nothing once the scope has ended.
    pub(crate) fn send(&self, command: Command) {
        self.0.send(command).ok();
    }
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
    mailbox: Mailbox,
    commands: mpsc::UnboundedReceiver<Command>,
    connection: Addr<Connection>,
    events: mpsc::UnboundedSender<Event>,
}

impl Unstarted {
    pub(crate) fn start(self, side: Side, number: u32, outbox: Outbox) -> Mailbox {
        let Self { mailbox, mut commands, connection, events } = self;
        let mut actor = ScopeActor {
            side,
            number,
            outbox,
            mailbox: mailbox.clone(),
            connection,
            events,
            ours: BTreeMap::new(),
            our_numbers: BTreeMap::new(),
            last_number: 0,
            theirs: BTreeMap::new(),
            channels_accepted: 0,
        };
        actix::spawn(async move {
            while let Some(command) = commands.recv().await
                && actor.handle(command).is_continue()
            {}
        });
        mailbox
    }
}

pub(crate) struct ScopeActor {
    side: Side,
    number: u32,
    outbox: Outbox,
    mailbox: Mailbox,
    connection: Addr<Connection>,
    events: mpsc::UnboundedSender<Event>,
    ours: BTreeMap<u32, Route>,
    our_numbers: BTreeMap<ChannelId, u32>,
    last_number: u32,
    theirs: BTreeMap<u32, (IncomingId, watch::Sender<Signals>)>,
    channels_accepted: u64,
}

impl ScopeActor {
    pub(crate) fn create(connection: Addr<Connection>) -> (Unstarted, Scope, Events) {
        let ((sender, commands), (events, receiver)) =
            (mpsc::unbounded_channel(), mpsc::unbounded_channel());
        let mailbox = Mailbox(sender);
        let scope = Scope(Arc::new(Handle { actor: mailbox.clone(), channels_opened: 0.into() }));
        (Unstarted { mailbox, commands, connection, events }, scope, Events(receiver))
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

    fn accept(&mut self, number: u32, request: Bytes) {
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
            let responder =
                Responder { actor: self.mailbox.clone(), id, number, signals, paced_bytes: 0 };
            return self.emit(Event::Opened(Incoming { request, responder }));
        }
        self.send(FrameType::ChannelResponseFinish, number, Bytes::new());
    }

    fn receive(&mut self, frame: Frame) -> ControlFlow<()> {
        let Frame { frame_type, channel, payload, .. } = frame;
        match frame_type {
            FrameType::Response => self.emit(Event::Response(payload)),
            FrameType::ResponseFinish => {
                self.emit(Event::Finished);
                return Break(());
            }
            FrameType::ChannelRequest => self.accept(channel, payload),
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
        Continue(())
    }

    fn handle(&mut self, command: Command) -> ControlFlow<()> {
        match command {
            Command::Received(frame) => return self.receive(frame),
            Command::Closed => return Break(()),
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
                return Break(());
            }
        }
        Continue(())
    }
}
