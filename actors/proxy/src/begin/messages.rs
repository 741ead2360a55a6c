//! An agent's enqueue and dequeue channels, and its loops.

use std::time::Duration;

use actix::{AsyncContext, Context};
use bytes::Bytes;
use futures_util::FutureExt;
use purser_wire::payload::agent::{Dequeue, Fate, Message};
use purser_wire::payload::secret::SETTLE_TIME_AT_STOP;
use purser_wire::payload::{Failure, json, outcome, tagged, tagged_json};
use purser_wire::{IncomingId, Responder};
use tokio_util::sync::CancellationToken;

use super::{Begin, Then};
use crate::program::{Agent, Chunks, Role};

/// How long after a loop's end the program may still answer an offered message. After that the
/// message counts as missed, because waiting longer would keep the rotating secrets locked.
const OFFER_GRACE: Duration = Duration::from_secs(2);

pub(super) struct OpenMessage {
    responder: Responder,
    message: Message,
}

#[derive(Clone, Default)]
pub(super) struct Loop {
    /// The key of its first message.
    key: String,
    interrupted: CancellationToken,
    over: CancellationToken,
}

impl Begin {
    pub(super) fn enqueue(&mut self, body: &Bytes, responder: Responder) {
        let message = serde_json::from_slice::<Message>(body).ok();
        if let Some(message) = message.filter(|message| !message.content.is_empty()) {
            self.machine.arrived(responder.id());
            self.messages.insert(responder.id(), OpenMessage { responder, message });
        }
    }

    pub(super) fn dequeue(&mut self, body: &Bytes, responder: Responder, ctx: &Context<Self>) {
        let Ok(dequeue) = serde_json::from_slice::<Dequeue>(body) else { return };
        let withdrawn = self.withdraw(&dequeue.key);
        let answer = |withdrawn: bool| tagged(u8::from(!withdrawn), &[]);
        let agent = match &self.program.role {
            Role::Agent(Agent::Native(agent)) if self.machine.loop_runs() => agent.clone(),
            _ => return responder.answer(answer(withdrawn)),
        };
        Self::after(ctx, async move { agent.dequeue(&dequeue).await }, move |actor, asked, _| {
            responder.answer(match asked {
                Ok(also) => answer(withdrawn || also),
                Err(failure) => tagged_json(2, &actor.program.output.scrub(failure.0)),
            });
        });
    }

    /// Returns whether any message with this key was waiting.
    fn withdraw(&mut self, key: &str) -> bool {
        let withdrawn = self
            .messages
            .extract_if(|id, open| open.message.key == key && self.machine.withdraw(*id));
        withdrawn.map(|(_, open)| open.responder.answer(Fate::Dequeued.encode())).count() > 0
    }

    /// Ends the processes of a stock agent's message. A native program has no separate process for
    /// a message, so it is only asked to dequeue the message.
    pub(super) fn interrupt(&mut self, body: &Bytes, responder: Responder, ctx: &Context<Self>) {
        if !self.program.is_stock {
            return self.dequeue(body, responder, ctx);
        }
        let Ok(Dequeue { key }) = serde_json::from_slice(body) else { return };
        let Loop { key: running, interrupted, over } = self.latest_loop.clone();
        if self.withdraw(&key) || running != key {
            return responder.answer(outcome::ok(&[]));
        }
        if self.machine.holds_rotating_values() {
            // As at a stop, a token refresh may finish first, and no other may begin.
            let (settled, over) = (self.settle_within(SETTLE_TIME_AT_STOP), over.clone());
            let settled = async move { (over.run_until_cancelled(settled).await, over) };
            Self::after(ctx, settled, move |actor, (is_settled, over), _| {
                let goes_on = !over.is_cancelled() && !actor.stopping.is_cancelled();
                if let Some(is_settled) = is_settled.filter(|_| goes_on) {
                    actor.close_gate(is_settled);
                    actor.program.holder.thaw();
                    interrupted.cancel();
                }
            });
        } else {
            interrupted.cancel();
        }
        actix::spawn(over.cancelled_owned().map(|()| responder.answer(outcome::ok(&[]))));
    }

    pub(super) fn start_loop(&mut self, ids: Vec<IncomingId>, ctx: &Context<Self>) {
        let Role::Agent(agent) = &self.program.role else { return };
        let taken = ids.iter().filter_map(|id| self.messages.get(id));
        let messages: Vec<_> = taken.map(|open| open.message.clone()).collect();
        let key = messages.first().map(|message| message.key.clone()).unwrap_or_default();
        self.latest_loop = Loop { key, ..Loop::default() };
        let start = agent.clone().start_loop(
            messages,
            Chunks { scope: self.scope.clone(), stopping: self.stopping.clone() },
            self.latest_loop.interrupted.clone(),
        );
        let actor = ctx.address();
        actix::spawn(async move {
            let (fate, run) = match start.await {
                Ok(run) => (Fate::Delivered, Some(run)),
                Err(failure) => (Fate::Failed(failure), None),
            };
            let started = move |actor: &mut Self, ctx: &mut _| actor.loop_answered(ids, fate, ctx);
            actor.send(Then(Box::new(started))).await.ok();
            if let Some(run) = run {
                run.await;
                actor.do_send(Then(Box::new(|actor, _| actor.loop_ended())));
            }
        });
    }

    fn loop_answered(&mut self, ids: Vec<IncomingId>, fate: Fate, ctx: &mut Context<Self>) {
        if fate == Fate::Delivered {
            self.machine.loop_started();
            // Send Active before the messages are answered.
            self.act(ctx);
        } else {
            self.latest_loop.over.cancel();
        }
        for id in ids {
            self.answer_message(id, fate.clone());
        }
    }

    fn loop_ended(&mut self) {
        self.checkpoint();
        self.latest_loop.over.cancel();
        self.machine.loop_ended();
    }

    pub(super) fn offer(&mut self, id: IncomingId, ctx: &Context<Self>) {
        let Role::Agent(Agent::Native(agent)) = &self.program.role else { return };
        let Some(open) = self.messages.get(&id) else { return };
        let (agent, message) = (agent.clone(), json(&open.message));
        let loop_over = self.latest_loop.over.clone().cancelled_owned();
        let offer = async move {
            tokio::select! {
                fate = agent.offer(message) => fate,
                () = loop_over.then(|()| tokio::time::sleep(OFFER_GRACE)) => None,
            }
        };
        let cancelled = open.responder.cancelled();
        Self::after(ctx, offer, move |actor, fate, _| match fate {
            Some(fate) => actor.answer_message(id, fate),
            None => {
                actor.machine.missed(id);
                if cancelled.now_or_never().is_some() {
                    actor.cancel_message(id);
                }
            }
        });
    }

    fn answer_message(&mut self, id: IncomingId, fate: Fate) {
        let fate = match fate {
            Fate::Failed(failure) => Fate::Failed(Failure(self.program.output.scrub(failure.0))),
            fate => fate,
        };
        if let Some(open) = self.messages.remove(&id) {
            open.responder.answer(fate.encode());
        }
        self.machine.answered(id);
    }

    pub(super) fn reject_message(&mut self, id: IncomingId) {
        let failure = Failure::new("agent", "the program ended before it was given the message");
        self.answer_message(id, Fate::Failed(failure));
    }

    /// Only a message that still waits is cancelled. One that the program already has is answered
    /// as usual.
    pub(super) fn cancel_message(&mut self, id: IncomingId) {
        if self.machine.withdraw(id) {
            self.messages.remove(&id);
        }
    }
}
