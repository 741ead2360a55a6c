//! A tool's MCP channels.

use std::future::ready;

use actix::{AsyncContext, Context};
use bytes::Bytes;
use futures_util::StreamExt;
use purser_mcp::remote::{self, ChannelRequest};
use purser_wire::payload::mcp::{Answer, McpError, tag_and_body};
use purser_wire::tags::Channel;
use purser_wire::{IncomingId, MAX_MESSAGE, MAX_PAYLOAD, Responder};
use tokio::task::JoinHandle;

use super::{Begin, Then};
use crate::program::Role;

pub(super) struct OpenExchange {
    responder: Responder,
    /// The request, until it is delivered to the program.
    request: Option<ChannelRequest>,
    delivery: Option<JoinHandle<()>>,
}

impl Begin {
    pub(super) fn open_exchange(&mut self, channel: Channel, body: Bytes, responder: Responder) {
        if let request @ Some(_) = ChannelRequest::decode(channel, body) {
            let id = responder.id();
            self.exchanges.insert(id, OpenExchange { responder, request, delivery: None });
            self.machine.arrived(id);
        }
    }

    pub(super) fn open_notifications(&self, responder: Responder) {
        if let Role::Tool(server) = &self.program.role {
            let output = self.program.output.clone();
            let scrubbed =
                server.notifications().filter_map(move |it| ready(output.scrub_json(it)));
            actix::spawn(remote::announce(scrubbed.boxed_local(), responder));
        }
    }

    pub(super) fn deliver(&mut self, id: IncomingId, ctx: &Context<Self>) {
        let Role::Tool(server) = &self.program.role else { return };
        let Some(open) = self.exchanges.get_mut(&id) else { return };
        let Some(request) = open.request.take() else { return };
        let (server, active_sent) = (server.clone(), self.active_sent.clone());
        let (output, scope, actor) =
            (self.program.output.clone(), self.scope.clone(), ctx.address());
        let send = async move |payload| {
            let send = move |actor: &mut Self, _: &mut _| {
                actor.exchanges.get(&id).inspect(|open| open.responder.send(payload));
            };
            actor.send(Then(Box::new(send))).await.ok();
            scope.flushed().await;
        };
        let questions = self.questions.clone();
        let delivery = async move {
            // Send Active first. A client that has seen no Active then knows that the call did not run.
            active_sent.await;
            request.serve(&*server, &questions, |json| output.scrub_json(json), send).await.answer
        };
        let answered = move |actor: &mut Self, answer, _: &mut _| {
            if !actor.stopping.is_cancelled() {
                actor.answer(id, answer);
            }
        };
        open.delivery = Some(Self::after(ctx, delivery, answered));
    }

    fn answer(&mut self, id: IncomingId, answer: Answer) {
        let Some(open) = self.exchanges.remove(&id) else { return };
        self.checkpoint();
        let answer = answer.map_err(|e| self.program.output.scrub_error(e));
        let (mut tag, mut body) = tag_and_body(&answer);
        if body.len() >= MAX_PAYLOAD {
            let why = format!("the answer is larger than the limit of {} MiB", MAX_MESSAGE >> 20);
            (tag, body) = tag_and_body(&Err(McpError::internal(why)));
        }
        open.responder.answer_tagged(tag, body);
        self.machine.answered(id);
    }

    pub(super) fn reject_exchange(&mut self, id: IncomingId) {
        let why = "the program ended before it was given the request";
        self.answer(id, Err(McpError::new(McpError::UNDELIVERED, why)));
    }

    pub(super) fn cancel_exchange(&mut self, id: IncomingId) {
        if let Some(open) = self.exchanges.remove(&id) {
            open.delivery.iter().for_each(JoinHandle::abort);
            self.machine.withdraw(id);
            self.machine.answered(id);
        }
    }
}
