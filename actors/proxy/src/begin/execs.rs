//! The exec channels. A *hold* is work that does nothing: it keeps an activity open, and so the
//! secrets fed, for as long as an operator's command runs.

use std::time::Duration;

use actix::Context;
use bytes::Bytes;
use purser_wire::payload::exec::ExecId;
use purser_wire::payload::{Kind, outcome};
use purser_wire::{IncomingId, Responder};

use super::Begin;

/// How long a command keeps running after the operator disconnects, if the container has a rotating
/// secret. The command may have spent the old token and not yet saved the new one.
const ABANDONED_TIME: Duration = Duration::from_secs(5);

pub(super) struct OpenHold {
    responder: Responder,
    exec: ExecId,
}

impl Begin {
    pub(super) fn open_exec(&mut self, body: &Bytes, responder: Responder) {
        let Ok(exec) = serde_json::from_slice(body) else { return };
        let secrets = self.program.holder.variables();
        let grace = if self.rotating > 0 { ABANDONED_TIME } else { Duration::ZERO };
        self.execs.start(exec, (&self.program.launch, secrets), grace, responder);
    }

    pub(super) fn open_hold(&mut self, body: &Bytes, responder: Responder) {
        if let Ok(exec) = serde_json::from_slice(body) {
            self.machine.arrived(responder.id());
            self.holds.insert(responder.id(), OpenHold { responder, exec });
        }
    }

    /// For an agent, a hold is a loop of its own. It lasts until it is cancelled and its command
    /// has ended.
    pub(super) fn begin_hold(&mut self, id: IncomingId, ctx: &mut Context<Self>) {
        if self.kind == Kind::Agent {
            self.machine.loop_started();
            self.act(ctx);
        }
        let Some(OpenHold { responder, exec }) = self.holds.get(&id) else { return };
        responder.send(outcome::ok(&[]));
        let (cancelled, execs, exec) = (responder.cancelled(), self.execs.clone(), *exec);
        let program = self.program.exit_watch.clone();
        let released = async move {
            tokio::select! {
                () = cancelled => execs.ended(exec).await,
                _ = program.ended() => {}
            }
        };
        Self::after(ctx, released, move |actor, (), _| {
            actor.checkpoint();
            actor.end_hold(id);
            actor.machine.loop_ended();
        });
    }

    /// Cancels a hold that is still waiting. The task in `begin_hold` ends a hold that has begun.
    pub(super) fn cancel_hold(&mut self, id: IncomingId) {
        if self.machine.withdraw(id) {
            self.end_hold(id);
        }
    }

    pub(super) fn end_hold(&mut self, id: IncomingId) {
        self.holds.remove(&id);
        self.machine.answered(id);
    }
}
