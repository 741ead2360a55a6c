//! The Container actor: the I/O around a [`Lifecycle`], and the relay between client and proxy.

use std::rc::Rc;

use actix::prelude::*;
use bytes::Bytes;
use futures_util::future::LocalBoxFuture;
use futures_util::{StreamExt, stream};
use purser_wire::payload::begin::BeginResponse;
use purser_wire::payload::run::{Exit, Status};
use purser_wire::payload::secret::LAST_CHECKPOINT_TIME;
use purser_wire::payload::{Failure, Kind};
use purser_wire::tags::{Channel, Tags};
use purser_wire::{ChannelId, Client, Event, Events, Incoming, Responder, Scope, Signal, holding};
use tracing::Span;

use super::closing;
use super::halves::Halves;
use super::lifecycle::{Action, DRAIN, GRACE, Input, Lifecycle, Question};
use super::relay::{Held, Relay};
use super::status::StatusChannels;
use crate::egress::{self, Broker, Database, Reports, Routes};
use crate::files::Mounts;
use crate::running::Place;
use crate::runtime::{Handle, Started};

/// A run whose request was accepted.
pub(super) struct Plan {
    pub(super) kind: Kind,
    pub(super) routes: Routes,
    pub(super) place: Place,
    pub(super) span: Span,
    /// Its client is on another machine.
    pub(super) is_remote: bool,
    /// Gets the image and starts the container.
    pub(super) start: LocalBoxFuture<'static, Result<Started, Failure>>,
    /// The request that opens the begin scope.
    pub(super) begin: Bytes,
    pub(super) mounts: Mounts,
}

pub(super) struct Container {
    kind: Kind,
    lifecycle: Lifecycle,
    span: Span,
    is_remote: bool,
    run: Scope,
    to_client: Relay,
    registration: Option<ChannelId>,
    held: Held,
    halves: Halves,
    broker: Rc<Broker>,
    database: Rc<Database>,
    status: StatusChannels,
    /// No frame answers a stop, so its channel stays open until the scope's finish.
    stops: Vec<Responder>,
    proxy: Option<Proxy>,
    mounts: Mounts,
    place: Place,
}

/// The state that exists only once the container has started.
struct Proxy {
    connection: Client,
    relay: Relay,
    feed: Option<ChannelId>,
    handle: Box<dyn Handle>,
}

/// An event of the run scope or of the begin scope. `None` is that scope's end.
enum ScopeEvent {
    Client(Option<Event>),
    Proxy(Option<Event>),
}

fn then_none(events: Events) -> impl Stream<Item = Option<Event>> {
    events.map(Some).chain(stream::iter([None]))
}

impl Container {
    pub(super) fn launch(plan: Plan, run: Scope, events: Events) {
        let Plan { kind, routes, place, span, is_remote, start, begin, mounts } = plan;
        let (broker, database) = (routes.broker.clone(), routes.database.clone());
        Self::create(|ctx| {
            ctx.add_stream(then_none(events).map(ScopeEvent::Client));
            ctx.spawn(fut::wrap_future(start).map(|started, this: &mut Self, ctx| match started {
                Ok(started) => this.begin(started, begin, routes, ctx),
                Err(failure) => this.advance(Input::StartFailed(failure), ctx),
            }));
            let closing = fut::wrap_future(place.closing());
            ctx.spawn(closing.map(|(), this: &mut Self, ctx| this.advance(Input::Closing, ctx)));
            Self {
                kind,
                lifecycle: Lifecycle::new(kind, place.id().to_owned()).mounting(!mounts.is_empty()),
                span,
                is_remote,
                to_client: Relay::new(run.clone(), Tags::run_provider(kind)),
                run,
                registration: None,
                held: Held::default(),
                halves: Halves::default(),
                broker,
                database,
                status: StatusChannels::default(),
                stops: Vec::new(),
                proxy: None,
                mounts,
                place,
            }
        });
    }

    fn begin(&mut self, started: Started, request: Bytes, routes: Routes, ctx: &mut Context<Self>) {
        let Started { link, pid, unenforced, mut handle } = started;
        tracing::debug!(parent: &self.span, pid, "started");
        let run = self.place.id().to_owned();
        self.status.report(&Status::Started { run, pid, unenforced, reports_hosts: true });

        let share = routes.meter.share.clone();
        let connection = Client::start(link.metered(share.clone()));
        if handle.has_egress() {
            let reports =
                Reports::new(self.status.reporter(), self.is_remote.then(|| self.span.clone()));
            ctx.spawn(fut::wrap_future(egress::serve(
                &connection,
                routes,
                handle.sockets(),
                reports,
            )));
        }
        let (scope, events) = connection.open(request);
        self.place.set_proxy(connection.clone());
        ctx.add_stream(then_none(events).map(ScopeEvent::Proxy));
        let ended = handle.ended().into_actor(self);
        ctx.spawn(ended.map(move |exit, this, ctx| {
            // Lift the memory limit on the proxy's frames. The run finishes only after the last one
            // is read, and a client that is slow to take earlier frames must not delay that.
            share.lift();
            this.advance(Input::Exited(exit), ctx);
        }));
        let notice = handle.given_notice().into_actor(self);
        ctx.spawn(notice.map(|(), this, ctx| this.advance(Input::Closing, ctx)));
        let overfull = handle.overfull().into_actor(self);
        ctx.spawn(overfull.map(|bound, this, ctx| {
            if let Some(bound) = bound {
                this.status.report(&Status::Overfull(bound));
                this.advance(Input::Overfull, ctx);
            }
        }));
        let relay = Relay::new(scope, Tags::begin_provider(self.kind));
        self.proxy = Some(Proxy { connection, relay, feed: None, handle });
        self.advance(Input::Started, ctx);
    }

    fn advance(&mut self, input: Input, ctx: &mut Context<Self>) {
        for action in self.lifecycle.handle(input) {
            self.perform(action, ctx);
        }
    }

    fn perform(&mut self, action: Action, ctx: &mut Context<Self>) {
        match (action, &mut self.proxy) {
            (Action::Respond(response), _) => self.run.respond(response.encode(self.kind)),
            (Action::Ask(Question::Registration, body), _) => {
                self.registration = Some(self.to_client.ask(Channel::Registration, &body));
            }
            (Action::Ask(Question::Feed, values), Some(proxy)) => {
                proxy.feed = Some(proxy.relay.ask(Channel::Secrets, &values));
            }
            (Action::Release, Some(proxy)) => {
                self.held.release(&mut proxy.relay, |channel| self.lifecycle.admits(channel));
            }
            (Action::Publish, Some(proxy)) => self.place.publish(proxy.relay.scope()),
            (Action::Drain, _) => {
                ctx.run_later(DRAIN, |this, ctx| this.advance(Input::DrainOver, ctx));
            }
            (Action::AwaitStop, _) => {
                ctx.run_later(LAST_CHECKPOINT_TIME, |this, ctx| this.advance(Input::Stop, ctx));
            }
            (Action::LastCheckpoint, Some(proxy)) => {
                let done =
                    closing::last_checkpoint(self.kind, proxy.relay.scope(), self.run.clone());
                ctx.spawn(
                    done.into_actor(self).map(|(), this, ctx| this.advance(Input::Stop, ctx)),
                );
            }
            (Action::Mount, Some(proxy)) => {
                let mounts = std::mem::take(&mut self.mounts);
                let made = mounts.make(proxy.connection.clone(), self.run.clone(), self.kind);
                let made = made.into_actor(self);
                ctx.spawn(made.map(|made, this, ctx| this.advance(Input::Mounted(made), ctx)));
            }
            (Action::StartGrace, _) => {
                ctx.run_later(GRACE, |this, ctx| this.advance(Input::GraceOver, ctx));
            }
            (Action::Kill, Some(proxy)) => proxy.handle.kill(),
            (Action::Finish(exit), _) => self.finish(exit, ctx),
            (
                Action::Ask(..)
                | Action::Release
                | Action::Mount
                | Action::Kill
                | Action::Publish
                | Action::LastCheckpoint,
                None,
            ) => {}
        }
    }

    /// Relayed and held channels stay open. Finishing one would tell the client that they were not
    /// served, or that a cut-off answer is whole.
    fn finish(&mut self, exit: Option<Exit>, ctx: &mut Context<Self>) {
        if let Some(exit) = exit {
            tracing::debug!(parent: &self.span, "{exit}");
            self.status.report(&Status::Ended(exit));
        }
        self.status.finish();
        self.run.finish();
        self.proxy.iter().for_each(|proxy| proxy.connection.close());
        ctx.terminate();
    }

    fn handle_client(&mut self, event: Event, ctx: &mut Context<Self>) {
        match event {
            Event::Opened(incoming) => self.client_opened(incoming, ctx),
            Event::Signal(about, signal) => {
                self.held.signal(about, signal);
                self.proxy.iter().for_each(|proxy| proxy.relay.signal(about, signal));
                if signal == Signal::Cancel {
                    self.status.cancel(about);
                }
            }
            Event::Reply(id, answer) if Some(id) == self.registration => {
                self.advance(Input::Answer(Question::Registration, answer), ctx);
            }
            Event::ReplyFinished(id) if Some(id) == self.registration => {
                self.advance(Input::AnswerFinished(Question::Registration), ctx);
            }
            Event::Reply(id, payload) => self.to_client.reply(id, payload),
            Event::ReplyFinished(id) => {
                self.halves.closed(id);
                self.to_client.finish(id);
            }
            Event::Response(_) | Event::Finished => {}
        }
    }

    fn client_opened(&mut self, incoming: Incoming, ctx: &mut Context<Self>) {
        let Some((channel, _)) = Tags::run_client(self.kind).split(&incoming.request) else {
            return;
        };
        match (channel, &mut self.proxy) {
            (Channel::Stop, _) => {
                self.stops.push(incoming.responder);
                self.advance(Input::Stop, ctx);
            }
            (Channel::Broker, _) => self.broker.join(incoming),
            (Channel::Postgres, _) if self.database.is_listening() => self.database.join(incoming),
            (Channel::Status, _) => self.status.watch(incoming.responder),
            (Channel::Postgres | Channel::Daemon, Some(proxy)) => {
                self.halves.join(channel, incoming, &mut proxy.relay);
            }
            (Channel::Postgres | Channel::Daemon, None) => {}
            (_, Some(proxy)) if self.lifecycle.admits(channel) => {
                proxy.relay.open(channel, incoming);
            }
            _ => self.held.push(channel, incoming),
        }
    }

    fn handle_proxy(&mut self, event: Event, ctx: &mut Context<Self>) {
        let Some(proxy) = &mut self.proxy else { return };
        match event {
            Event::Response(payload) => self.proxy_responded(&payload, ctx),
            Event::Opened(incoming) => {
                match Tags::begin_proxy(self.kind).split(&incoming.request) {
                    None => {}
                    Some(_) if !self.lifecycle.has_begun() => {}
                    Some((Channel::Postgres, _)) if self.database.is_listening() => {
                        let tags = Tags::begin_provider(self.kind);
                        self.database.offer(incoming, proxy.relay.scope(), tags);
                    }
                    Some((channel @ (Channel::Postgres | Channel::Daemon), _)) => {
                        self.halves.offer(channel, incoming, &mut self.to_client);
                    }
                    Some((channel, _)) => self.to_client.open(channel, incoming),
                }
            }
            Event::Signal(about, signal) => self.to_client.signal(about, signal),
            Event::Reply(id, answer) if Some(id) == proxy.feed => {
                self.advance(Input::Answer(Question::Feed, answer), ctx);
            }
            Event::ReplyFinished(id) if Some(id) == proxy.feed => {
                self.advance(Input::AnswerFinished(Question::Feed), ctx);
            }
            Event::Reply(id, payload) => proxy.relay.reply(id, payload),
            Event::ReplyFinished(id) => proxy.relay.finish(id),
            Event::Finished => {}
        }
    }

    fn proxy_responded(&mut self, payload: &Bytes, ctx: &mut Context<Self>) {
        let Some(response) = BeginResponse::decode(self.kind, payload) else { return };
        for action in self.lifecycle.handle(Input::Proxy(response)) {
            match action {
                Action::Respond(response) => {
                    self.run.respond(holding(response.encode(self.kind), payload.clone()));
                }
                action => self.perform(action, ctx),
            }
        }
    }
}

impl Actor for Container {
    type Context = Context<Self>;
}

impl StreamHandler<ScopeEvent> for Container {
    fn handle(&mut self, heard: ScopeEvent, ctx: &mut Context<Self>) {
        match heard {
            ScopeEvent::Client(Some(event)) => self.handle_client(event, ctx),
            ScopeEvent::Client(None) => self.advance(Input::ClientLeft, ctx),
            ScopeEvent::Proxy(Some(event)) => self.handle_proxy(event, ctx),
            ScopeEvent::Proxy(None) => self.advance(Input::ProxyDone, ctx),
        }
    }

    /// The actor outlives both scopes: it stops when the container is gone.
    fn finished(&mut self, _: &mut Context<Self>) {}
}
