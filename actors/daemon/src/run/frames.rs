//! What a run does with the frames of its scope, which it takes in their order. All of them are
//! untrusted: a false one may end this run, and can do nothing else.

use std::time::Instant;

use actix::prelude::*;
use bytes::Bytes;
use purser_mcp::remote::Channels;
use purser_wire::payload::agent::Fate;
use purser_wire::payload::run::{Exit, RunResponse, Running, Status};
use purser_wire::payload::{Failure, outcome};
use purser_wire::tags::{Channel, Tags};
use purser_wire::{Event, Incoming};
use tracing::{debug, info, warn};

use super::activity::JobId;
use super::actor::{Purpose, RunActor};
use super::job::{Fragment, Job, Outcome, Work};
use crate::fault::{Cause, Fault};

impl StreamHandler<Event> for RunActor {
    fn handle(&mut self, event: Event, ctx: &mut Context<Self>) {
        match event {
            Event::Response(payload) => self.response(&payload, ctx),
            Event::Opened(incoming) => self.opened(incoming, ctx),
            Event::Reply(channel, payload) => {
                if let Some(purpose) = self.channels.get(&channel) {
                    self.reply(*purpose, payload);
                }
            }
            Event::ReplyFinished(channel) => {
                if let Some(purpose) = self.channels.remove(&channel) {
                    self.reply_finished(purpose);
                }
            }
            Event::Signal(..) => {}
            Event::Finished => self.end(true, ctx),
        }
        self.advance(ctx);
    }

    fn finished(&mut self, ctx: &mut Context<Self>) {
        if ctx.state().alive() {
            self.end(false, ctx);
        }
    }
}

impl RunActor {
    fn response(&mut self, payload: &Bytes, ctx: &mut Context<Self>) {
        match RunResponse::decode(self.kind, payload) {
            Some(RunResponse::Running(body)) => {
                if let Ok(Running { id }) = serde_json::from_slice(&body) {
                    self.running(id, ctx);
                }
            }
            Some(RunResponse::Error(error)) => {
                let failure = Failure::decode(&error);
                if failure.kind() == Some("secrets") {
                    self.activity.handle_spoiled();
                }
                self.note(Fault::reported(failure));
            }
            Some(RunResponse::Chunk(chunk)) => {
                self.activity.handle_chunk(Instant::now());
                for (job, _) in &self.in_loop {
                    if let Work::Message { chunks, .. } = &job.work {
                        let (chunk, stopping) = (chunk.clone(), self.stopping.clone());
                        chunks.send(Fragment { chunk, stopping }).ok();
                    }
                }
            }
            Some(RunResponse::Active) => {
                debug!(parent: &self.span, "active");
                self.activity.handle_active();
                if self.sleep.handle_active(Instant::now()) {
                    info!(parent: &self.span, "waking");
                    self.status.send_modify(|it| (it.is_asleep, it.wakes) = (false, it.wakes + 1));
                }
            }
            Some(RunResponse::Inactive(values)) => {
                debug!(parent: &self.span, "inactive");
                self.write_back(&values);
                for (mut job, answer) in self.take_answered() {
                    job.finish(Outcome::Answered(answer), self.rotation_saved());
                }
                if self.activity.handle_inactive() {
                    self.release();
                }
            }
            None => {}
        }
    }

    fn opened(&mut self, Incoming { request, responder }: Incoming, ctx: &mut Context<Self>) {
        match (Tags::run_provider(self.kind).split(&request), &self.tools) {
            (Some((Channel::Registration, body)), _) => self.register(&body, responder, ctx),
            (
                Some((channel @ (Channel::OciHas | Channel::OciManifest | Channel::OciBlob), body)),
                _,
            ) => {
                self.images.answer(channel, &body, responder);
            }
            (Some((Channel::Fuse(tag), body)), _) => self.loans.ask(tag, body, responder),
            (Some((channel @ (Channel::Postgres | Channel::Daemon), id)), _) => {
                self.connect(channel, &id, responder);
            }
            (Some((Channel::Checkpoint, values)), _) => self.take_checkpoint(&values, responder),
            (
                Some((
                    channel @ (Channel::Exchange(_)
                    | Channel::Notifications
                    | Channel::Dialogue
                    | Channel::Response),
                    body,
                )),
                Some(tools),
            ) => {
                actix::spawn(purser_mcp::remote::answer(tools.clone(), channel, body, responder));
            }
            _ => {}
        }
    }

    fn reply(&mut self, purpose: Purpose, payload: Bytes) {
        match purpose {
            Purpose::Job(id) if self.passed_on(id, &payload) => {}
            Purpose::Job(id) => self.answered(id, payload),
            Purpose::Feed => match outcome::decode(&payload) {
                Ok(_) => self.activity.handle_fed(),
                Err(failure) => self.fail(Fault::reported(failure)),
            },
            Purpose::Checkpoint => {
                if let Ok(values) = outcome::decode(&payload) {
                    self.take_last_values(&values);
                }
            }
            Purpose::Sleep => self.slept(outcome::decode(&payload).is_ok()),
            Purpose::Output => self.output(&payload),
            Purpose::Status => {
                if let Some(status) = outcome::decode(&payload)
                    .ok()
                    .and_then(|body| serde_json::from_slice(&body).ok())
                {
                    self.report(status);
                }
            }
            Purpose::Stop => {}
        }
    }

    fn reply_finished(&mut self, purpose: Purpose) {
        match purpose {
            Purpose::Job(id) => self.answered(id, Bytes::new()),
            Purpose::Sleep => self.slept(false),
            Purpose::Checkpoint => self.activity.handle_checkpointed(Instant::now()),
            Purpose::Feed | Purpose::Output | Purpose::Status | Purpose::Stop => {}
        }
    }

    fn slept(&mut self, has_slept: bool) {
        if self.sleep.handle_answer(Instant::now(), has_slept) {
            info!(parent: &self.span, "sleeping");
            self.status.send_modify(|status| status.is_asleep = true);
        }
    }

    /// Hands a job's caller what comes before the answer.
    fn passed_on(&self, id: JobId, payload: &Bytes) -> bool {
        let Some(Work::Exchange { request, .. }) = self.jobs.get(&id).map(|job| &job.work) else {
            return false;
        };
        let channels = || Channels::new(self.scope.clone(), Tags::run_client(self.kind));
        request.caller.as_ref().is_some_and(|caller| channels().pass_on(payload, caller))
    }

    fn answered(&mut self, id: JobId, answer: Bytes) {
        let Some(mut job) = self.jobs.remove(&id) else { return };
        self.activity.handle_done(id);
        if !job.work.is_listing() {
            self.sleep.handle_used(Instant::now());
        }
        if matches!(job.work, Work::Message { .. })
            && Fate::decode(&answer) == Some(Fate::Delivered)
        {
            self.in_loop.push((job, answer));
        } else if job.work.is_call() && self.is_only_listing() {
            self.outlasted.push((job, answer));
        } else {
            job.finish(Outcome::Answered(answer), self.rotation_saved());
        }
        self.finish_outlasted();
    }

    /// Whether listings, and nothing else, keep rotating values out. No caller knows of those, so
    /// they must not cost a result the wait for its rotation.
    fn is_only_listing(&self) -> bool {
        let sent = || self.jobs.values().filter(|job| job.channel.is_some());
        self.activity.holds_locks()
            && sent().next().is_some()
            && sent().all(|job| job.work.is_listing())
    }

    /// They count as answered with the last listing, or when other work joins the activity.
    pub(super) fn finish_outlasted(&mut self) {
        if !self.outlasted.is_empty() && !self.is_only_listing() {
            for (mut job, answer) in std::mem::take(&mut self.outlasted) {
                job.finish(Outcome::Answered(answer), self.rotation_saved());
            }
        }
    }

    /// The jobs that have their answer, and wait for no more than the end of the activity.
    fn take_answered(&mut self) -> Vec<(Job, Bytes)> {
        self.in_loop.drain(..).chain(self.outlasted.drain(..)).collect()
    }

    fn report(&mut self, status: Status) {
        match status {
            Status::Started { run, pid, unenforced } => {
                self.name_run(run);
                self.status.send_modify(|status| status.pid = pid);
                if !self.activity.is_closing() {
                    self.start.await_container();
                }
                info!(parent: &self.span, pid, "starting");
                if !unenforced.is_empty() {
                    let ceilings: Vec<_> = unenforced.iter().map(ToString::to_string).collect();
                    warn!(parent: &self.span, "this host cannot enforce its default ceiling on {}", ceilings.join(", "));
                }
            }
            Status::Ended(exit) => self.exit = Some(exit),
        }
    }

    /// With a finish the provider vouches that the container is gone and that no frame was lost.
    fn end(&mut self, is_finished: bool, ctx: &mut Context<Self>) {
        for (id, mut job) in std::mem::take(&mut self.jobs) {
            let may_have_run = self.activity.may_have_run(id, is_finished);
            job.finish(
                if may_have_run { Outcome::Lost } else { Outcome::Undelivered },
                self.rotation_saved(),
            );
        }
        if !self.activity.parting(is_finished).voids_results {
            self.finish_outlasted();
        }
        for (mut job, _) in self.take_answered() {
            job.finish(Outcome::Lost, self.rotation_saved());
        }
        self.part_with_secrets(is_finished);

        let exited = self.exit.map_or(Cause::LinkLost, Cause::Exited);
        // What a program failed to do for want of memory is less use than the want itself.
        let explains =
            |fault: &Fault| self.exit != Some(Exit::OutOfMemory) || fault.stop_reason().is_some();
        let mut fault = self.fault.take().filter(explains).unwrap_or_else(|| exited.into());
        self.status.send_modify(|status| {
            if fault.output.is_empty() && fault.stop_reason().is_none() {
                fault.output = status.output.clone().into();
            }
            status.waiting = None;
            status.ending = Some(fault);
        });
        ctx.stop();
    }
}
