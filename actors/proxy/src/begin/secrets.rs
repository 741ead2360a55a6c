//! Feeds, collects and checkpoints.

use std::time::Duration;

use actix::Context;
use bytes::Bytes;
use futures_util::FutureExt;
use purser_wire::payload::begin::BeginResponse;
use purser_wire::payload::secret::{SETTLE_TIME, SETTLE_TIME_AT_STOP, Values, decode_values};
use purser_wire::payload::{Failure, json, outcome};
use purser_wire::tags::{Channel, Tags};
use purser_wire::{IncomingId, Responder, Unanswered};
use tokio::time::timeout;

use super::Begin;
use super::settle::settle;
use crate::program::declared;

/// The least time between two reads of the secrets' files, for a program that keeps writing other
/// files in their folder.
const WATCH_PAUSE: Duration = Duration::from_millis(5);

/// How long a program has to give its values back before a stop.
const LAST_COLLECT_TIME: Duration = Duration::from_secs(2);

pub(super) struct OpenFeed {
    responder: Responder,
    values: Values,
}

impl Begin {
    pub(super) fn open_feed(&mut self, body: &Bytes, responder: Responder) {
        let Some(values) = decode_values(body) else { return };
        match declared(&self.program.declaration, values) {
            Ok(values) => {
                self.machine.feed_arrived(responder.id());
                self.feeds.insert(responder.id(), OpenFeed { responder, values });
            }
            Err(failure) => responder.answer(outcome::error(&failure)),
        }
    }

    pub(super) fn feed(&mut self, id: IncomingId, ctx: &Context<Self>) {
        let Some(OpenFeed { responder, values }) = self.feeds.remove(&id) else { return };
        if self.stopping.is_cancelled() {
            let refusal = Failure::new("secrets", "the container is being stopped");
            responder.answer(outcome::error(&refusal));
            return self.machine.fed(false);
        }
        self.program.output.hide(&values);
        Self::after(ctx, self.program.holder.clone().feed(values), |actor, fed, _| {
            actor.machine.fed(fed.is_ok());
            // Writes are not reported during a feed, so check for them now. If the gate is closed,
            // the program was frozen and has written nothing.
            if actor.barrier.traffic().takes_requests() {
                actor.checkpoint();
            }
            if fed.is_ok() {
                actor.program.init.forget_kills();
                actor.resume();
            }
            responder
                .answer(fed.map_or_else(|error| outcome::error(&error), |()| outcome::ok(&[])));
        });
    }

    /// Lets the program run and use the network.
    pub(super) fn resume(&mut self) {
        self.settling.take().inspect(|task| task.abort());
        self.barrier.traffic().open_gate();
        self.program.holder.thaw();
    }

    pub(super) fn settle(&mut self, ctx: &Context<Self>) {
        // Send the last answer first, so that its caller does not wait for the program to settle.
        let settled = self.scope.flushed().then({
            let settled = self.settle_within(SETTLE_TIME);
            |()| settled
        });
        self.settling = Some(Self::after(ctx, settled, |actor, is_settled, _| {
            if actor.machine.settled() {
                actor.close_gate(is_settled);
            }
        }));
    }

    pub(super) fn settle_within(&self, limit: Duration) -> impl Future<Output = bool> + use<> {
        let (barrier, init, holder) =
            (self.barrier.clone(), self.program.init.clone(), self.program.holder.clone());
        async move { settle(&barrier, &init, &holder, limit).await }
    }

    /// Cuts the program off from the network, and tells the client if a token may be lost.
    pub(super) fn close_gate(&mut self, is_settled: bool) {
        let has_died = self.program.init.was_killed() || self.program.exit_watch.exit().is_some();
        if has_died {
            self.checkpoint();
        }
        if self.barrier.traffic().may_lose_token(is_settled, has_died) {
            self.report_unsettled();
        }
        self.barrier.traffic().close_gate();
    }

    pub(super) fn report_unsettled(&self) {
        self.scope.open_in_order(Tags::begin_proxy(self.kind).request(Channel::Unsettled, &[]));
    }

    pub(super) fn collect(&mut self, ctx: &Context<Self>) {
        Self::after(ctx, self.program.holder.clone().collect(), |actor, collected, _| {
            // If one value is broken, this still saves the others.
            actor.checkpoint();
            match &collected {
                Ok(values) => {
                    actor.program.output.hide(values);
                    actor.program.output.release();
                    actor.respond(BeginResponse::Inactive(json(values)));
                }
                Err(failure) => actor.respond(BeginResponse::Error(json(failure))),
            }
            actor.machine.collected(collected.is_ok());
        });
    }

    pub(super) fn open_checkpoint(&mut self, responder: Responder) {
        self.machine.checkpoint_arrived(responder.id());
        self.checkpoints.insert(responder.id(), responder);
    }

    /// The client is about to stop the container. Lets a refresh finish, takes the values, and then
    /// asks the program to exit.
    pub(super) fn last_checkpoint(&mut self, id: IncomingId, ctx: &Context<Self>) {
        let Some(responder) = self.checkpoints.remove(&id) else { return };
        if !self.machine.holds_rotating_values() {
            return self.end_program(responder, Values::new(), ctx);
        }
        Self::after(ctx, self.settle_within(SETTLE_TIME_AT_STOP), |actor, is_settled, ctx| {
            actor.close_gate(is_settled);
            let values = timeout(LAST_COLLECT_TIME, actor.program.holder.clone().last_values());
            Self::after(ctx, values, |actor, values, ctx| {
                actor.end_program(responder, values.unwrap_or_default(), ctx);
            });
        });
    }

    fn end_program(&mut self, responder: Responder, mut values: Values, ctx: &Context<Self>) {
        // From here on the stop is the cause of any failure. The client reports that, so the proxy
        // does not.
        self.stopping.cancel();
        self.program.output.hide(&values);
        let (init, output) = (self.program.init.clone(), self.program.output.clone());
        let holder = self.program.holder.clone();
        let ended = async move {
            init.end_all().await;
            holder.save_files().await;
            // The container is killed after the answer, and any unsent output would be lost.
            output.close().await;
        };
        Self::after(ctx, ended, move |actor, (), _| {
            if actor.machine.holds_rotating_values() {
                // Some programs save when they get SIGTERM.
                values.extend(actor.program.holder.readable());
            }
            responder.answer(outcome::ok(&json(&values)));
            actor.machine.checkpointed();
        });
    }

    /// Reports what the program has rotated, if anything.
    pub(super) fn checkpoint(&mut self) {
        if !self.machine.holds_rotating_values() {
            return;
        }
        let values = self.program.holder.rotated();
        if values.is_empty() {
            return;
        }
        self.barrier.traffic().handle_saved(self.rotating);
        self.program.output.hide(&values);
        let request = Tags::begin_proxy(self.kind).request(Channel::Checkpoint, &json(&values));
        let finished = self.scope.open(request).one();
        self.stored = finished.map(|end| end != Err(Unanswered::Ended)).boxed().shared();
    }

    pub(super) fn watch_files(&self, ctx: &Context<Self>) {
        let (holder, scope) = (self.program.holder.clone(), self.scope.clone());
        let written = async move {
            scope.flushed().await;
            tokio::time::sleep(WATCH_PAUSE).await;
            holder.written().await;
        };
        Self::after(ctx, written, |actor, (), ctx| {
            actor.checkpoint();
            actor.watch_files(ctx);
        });
    }
}
