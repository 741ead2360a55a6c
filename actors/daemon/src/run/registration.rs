//! A run's start: its dependencies are deployed, then its own secrets are taken, then the id comes.

use std::time::{Duration, Instant};

use actix::prelude::*;
use bytes::Bytes;
use purser_wire::Responder;
use purser_wire::payload::run::Registration;
use purser_wire::payload::secret::Declaration;
use purser_wire::payload::{Failure, outcome};
use serde_json::value::RawValue;

use super::Deploy;
use super::actor::RunActor;
use crate::fault::{Cause, Fault};

/// A proxy has the same deadline for a native program, and can say more about it, so it goes first.
/// Its clock starts only once it has launched the program, which a busy host can put off for seconds.
const PROXY_GOES_FIRST: Duration = Duration::from_secs(5);

/// The most that a program may declare, its tools and its secrets together.
const MAX_REGISTRATION: usize = 1 << 20;

pub(super) struct Start {
    pub(super) timeout: Duration,
    /// Runs only while the container, and not the daemon, is what is being waited for.
    deadline: Option<Instant>,
    deploy: Option<Deploy>,
    is_registered: bool,
    /// The registration channel, until it is answered.
    unanswered: Option<Responder>,
}

impl Start {
    pub(super) fn new(timeout: Duration, deploy: Option<Deploy>) -> Self {
        Self { timeout, deadline: None, deploy, is_registered: false, unanswered: None }
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    pub(super) fn await_container(&mut self) {
        self.deadline = Some(Instant::now() + self.timeout + PROXY_GOES_FIRST);
    }

    pub(super) fn give_up(&mut self) {
        self.deadline = None;
    }

    /// Answers the registration with the first values. `false` if it has been answered before.
    pub(super) fn answer(&mut self, values: &[u8]) -> bool {
        let Some(registration) = self.unanswered.take() else { return false };
        registration.answer(outcome::ok(values));
        self.await_container();
        true
    }

    /// Answers the registration with an error. `false` if it has been answered before.
    pub(super) fn refuse(&mut self, why: &Fault) -> bool {
        let kind = match why.cause {
            Cause::BindingError(_) | Cause::Vault(_) => "secrets",
            _ => "dependency",
        };
        let error = outcome::error(&Failure::new(kind, &why.cause));
        self.unanswered.take().map(|registration| registration.answer(error)).is_some()
    }
}

impl RunActor {
    pub(super) fn register(
        &mut self,
        request: &Bytes,
        responder: Responder,
        ctx: &mut Context<Self>,
    ) {
        if std::mem::replace(&mut self.start.is_registered, true) || self.activity.is_closing() {
            return;
        }
        (self.start.unanswered, self.start.deadline) = (Some(responder), None);
        // Checking the names first spares the dependencies a start that is bound to fail.
        let declared = decode(request).and_then(|(id, dependencies, secrets)| {
            self.name_run(id);
            self.status.send_modify(|status| status.declared = secrets.clone());
            self.secrets.declare(secrets)?;
            Ok(dependencies)
        });
        match declared {
            Ok(dependencies) => self.deploy(dependencies, ctx, Self::take_first_values),
            Err(why) => self.refuse_start(why),
        }
    }

    /// The id has come, so the first values, if any, are fed.
    pub(super) fn running(&mut self, id: String, ctx: &mut Context<Self>) {
        (self.start.is_registered, self.start.deadline) = (true, None);
        self.name_run(id);
        self.activity.handle_fed();
        self.deploy(None, ctx, |run| {
            run.activity.handle_open();
            run.status.send_modify(|status| status.is_open = !run.activity.is_closing());
        });
    }

    pub(super) fn name_run(&self, id: String) {
        if self.status.borrow().id.is_none() {
            self.span.record("run", &id);
            self.status.send_modify(|status| status.id = Some(id));
        }
    }

    pub(super) fn refuse_start(&mut self, why: Fault) {
        self.start.refuse(&why);
        self.fail(why);
    }

    fn deploy(
        &mut self,
        dependencies: Option<Box<RawValue>>,
        ctx: &mut Context<Self>,
        then: fn(&mut Self),
    ) {
        let Some(deploy) = self.start.deploy.take().filter(|_| !self.activity.is_closing()) else {
            return then(self);
        };
        let id = self.status.borrow().id.clone().unwrap_or_default();
        ctx.spawn(deploy(id, dependencies).into_actor(self).map(move |deployed, run, ctx| {
            match deployed {
                Ok(()) => then(run),
                Err(why) => run.refuse_start(why),
            }
            run.advance(ctx);
        }));
    }

    fn take_first_values(&mut self) {
        match self.secrets.locks() {
            Some(locks) => self.activity.handle_declared(locks),
            None => drop(self.start.answer(b"{}")),
        }
    }
}

fn decode(request: &Bytes) -> Result<(String, Option<Box<RawValue>>, Declaration), Fault> {
    if request.len() > MAX_REGISTRATION {
        let limit = MAX_REGISTRATION >> 20;
        let text = format!("the program declares more than the limit of {limit} MiB");
        return Err(Cause::Failed(Failure::new("program", text)).into());
    }
    let decode = || {
        let Registration { id, dependencies, secrets } = serde_json::from_slice(request)?;
        let secrets = secrets.map(|secrets| serde_json::from_str(secrets.get())).transpose()?;
        Ok((id, dependencies, secrets.unwrap_or_default()))
    };
    decode().map_err(|error: serde_json::Error| {
        let text =
            format!("the program must declare each secret as \"fixed\" or \"rotating\": {error}");
        Cause::Failed(Failure::new("secrets", text)).into()
    })
}
