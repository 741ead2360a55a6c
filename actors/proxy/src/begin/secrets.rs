//! Feeds, collects and checkpoints.

use std::time::Duration;

use actix::Context;
use bytes::Bytes;
use futures_util::FutureExt;
use purser_wire::payload::begin::BeginResponse;
use purser_wire::payload::secret::{Values, decode_values};
use purser_wire::payload::{json, outcome};
use purser_wire::tags::{Channel, Tags};
use purser_wire::{IncomingId, Responder, Unanswered};

use super::Begin;
use crate::program::declared;

/// The least time between two looks at files that the program keeps writing beside.
const WATCH_PAUSE: Duration = Duration::from_millis(5);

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
        self.program.output.hide(&values);
        Self::after(ctx, self.program.holder.clone().feed(values), |actor, fed, _| {
            actor.machine.fed(fed.is_ok());
            responder
                .answer(fed.map_or_else(|error| outcome::error(&error), |()| outcome::ok(&[])));
            // A write during the feed's turn was not reported.
            actor.checkpoint();
        });
    }

    pub(super) fn collect(&mut self, ctx: &Context<Self>) {
        // The last answer leaves first, so that its caller does not wait for the freeze.
        let (answered, holder) = (self.scope.flushed(), self.program.holder.clone());
        Self::after(ctx, answered.then(|()| holder.collect()), |actor, collected, _| {
            // One broken value must not cost the others' rotations, and the barrier knows only of
            // checkpoints.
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

    pub(super) fn last_checkpoint(&mut self, id: IncomingId, ctx: &Context<Self>) {
        let Some(responder) = self.checkpoints.remove(&id) else { return };
        let (holder, output) = (self.program.holder.clone(), self.program.output.clone());
        let holds_values = self.machine.holds_rotating_values();
        let last_words = async move {
            let values = if holds_values { holder.salvage().await } else { Values::new() };
            output.hide(&values);
            // The container is killed once this is answered, and with it any line still held back.
            output.close().await;
            values
        };
        Self::after(ctx, last_words, |actor, values, _| {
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
        if !values.is_empty() {
            self.program.output.hide(&values);
            let request = Tags::begin_proxy(self.kind).request(Channel::Checkpoint, &json(&values));
            let finished = self.scope.open(request).one();
            self.stored = finished.map(|end| end != Err(Unanswered::Ended)).boxed().shared();
        }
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
