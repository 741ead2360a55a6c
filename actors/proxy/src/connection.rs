//! Serves the proxy's link: routes each new scope, and lets only one of them begin the program.

use std::cell::{Cell, OnceCell};
use std::rc::Rc;

use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use purser_wire::payload::begin::{BeginRequest, BeginResponse};
use purser_wire::payload::boot::Boot;
use purser_wire::payload::{Failure, Kind, json, untag};
use purser_wire::tags::proxy::{AGENTS_BEGIN, EGRESS, FUSE_MOUNT, FUSE_SERVE, TOOLS_BEGIN};
use purser_wire::{Request, Server};

use crate::begin::Begin;
use crate::egress::{self, Egress, Resets};
use crate::file::append_in_etc;
use crate::files::Files;
use crate::loopback::Loopback;
use crate::process::Init;
use crate::program::{Program, secret_files};

struct Connection {
    init: Rc<Init>,
    boot: Boot,
    loopback: Loopback,
    files: Files,
    egress: OnceCell<Rc<Egress>>,
    /// Kept here until the egress scope opens and takes them.
    resets: Cell<Vec<Resets>>,
    /// A begin is being answered, or was answered with Begun.
    taken: Cell<bool>,
}

/// Serves the link until it closes or the begin scope ends, and returns the status to exit with.
pub(crate) async fn serve(mut server: Server, init: Rc<Init>, boot: Boot) -> u8 {
    for (name, text) in &boot.appended {
        // Ignore a failure, since most programs work without these lines.
        append_in_etc(name, text).ok();
    }
    let files = Files::new(&boot);
    let resets = Cell::new(Resets::inherit(&boot));
    let connection = Connection {
        init,
        boot,
        files,
        resets,
        egress: OnceCell::new(),
        loopback: Loopback::default(),
        taken: Cell::new(false),
    };
    let mut scopes = FuturesUnordered::new();
    loop {
        tokio::select! {
            biased;
            Some(ended) = scopes.next() => if let Some(status) = ended {
                server.flushed().await;
                return status;
            },
            request = server.next() => match request {
                Some(request) => scopes.push(connection.answer(request)),
                None => return 0,
            },
        }
    }
}

impl Connection {
    /// Returns the container's exit status if this scope began the program.
    async fn answer(&self, Request { payload, scope, mut events }: Request) -> Option<u8> {
        let (kind, body) = match untag(&payload)? {
            (AGENTS_BEGIN, body) => (Kind::Agent, body),
            (TOOLS_BEGIN, body) => (Kind::Tool, body),
            (FUSE_MOUNT, body) => {
                self.files.mount(&body, scope, events);
                return None;
            }
            (FUSE_SERVE, body) => {
                self.files.serve(&body, scope, events);
                return None;
            }
            (EGRESS, _) => {
                match egress::serve(scope, events, &self.loopback, self.resets.take()) {
                    Ok(egress) => drop(self.egress.set(egress)),
                    Err(error) => eprintln!("purser-proxy: the container has no network: {error}"),
                }
                return None;
            }
            _ => return None,
        };
        let request: BeginRequest = serde_json::from_slice(&body).ok()?;
        let refuse = |failure| scope.respond(BeginResponse::Error(json(&failure)).encode(kind));
        if self.taken.replace(true) {
            refuse(Failure::new("begun", "this connection has begun already"));
            return None;
        }

        let secrets = secret_files(&request.arguments);
        let start = async {
            let Self { init, boot, loopback, files, .. } = self;
            let (init, egress) = (init.clone(), self.egress.get());
            let started = Program::start(init, boot, loopback, egress, files, kind, request).await;
            // After the flush, every channel that was opened so far is in `events`.
            scope.flushed().await;
            started
        };
        // Channels opened before Begun are dropped, which finishes them with no answer.
        let started = tokio::select! {
            biased;
            _ = events.by_ref().count() => return None,
            started = start => started,
        };
        while events.next().now_or_never().flatten().is_some() {}

        match started {
            Ok((program, begun)) => {
                scope.respond(BeginResponse::Begun(json(&begun)).encode(kind));
                self.files.begun(secrets);
                self.loopback.begun(kind, &scope, &program.output);
                Begin::run(kind, scope, events, program, &self.loopback).await
            }
            Err(failure) => {
                self.init.kill_all().await;
                self.taken.set(false);
                refuse(failure);
                None
            }
        }
    }
}
