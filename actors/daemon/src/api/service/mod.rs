//! The daemon's side of the API.

mod agents;
mod daemon;
mod vault;

use std::time::Duration;

use purser_wire::payload::{Failure, outcome, tagged_json};
use purser_wire::{Events, Link, Request, Scope, Server};
use serde_json::value::RawValue;
use tokio::net::UnixListener;

use super::methods::Method;
use super::{Envelope, USAGE};
use crate::daemon::Daemon;
use crate::vault::Vault;

/// The pause after a failed accept, which is most often for want of descriptors.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub(crate) struct Service {
    vault: Vault,
    /// `None` where only the vault is served.
    daemon: Option<Daemon>,
}

impl Service {
    pub(crate) fn new(vault: Vault, daemon: Option<Daemon>) -> Self {
        Self { vault, daemon }
    }

    pub(crate) async fn listen(self, listener: UnixListener) {
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                tokio::time::sleep(ACCEPT_RETRY).await;
                continue;
            };
            let service = self.clone();
            actix::spawn(async {
                if let Ok(link) = Link::accept_websocket(stream).await {
                    service.serve(link).await;
                }
            });
        }
    }

    pub(crate) async fn serve(self, link: Link) {
        let mut server = Server::start(link);
        while let Some(request) = server.next().await {
            actix::spawn(self.clone().request(request));
        }
    }

    async fn request(self, Request { payload, scope, events }: Request) {
        let [0, body @ ..] = &payload[..] else { return };
        let Ok(Envelope::<&RawValue> { method, params }) = serde_json::from_slice(body) else {
            return;
        };
        let call =
            Call { method: &method, params: params.map_or("{}", RawValue::get), scope: &scope };
        let answered = match (method.split('.').next(), &self.daemon) {
            (Some("vault"), _) => vault::answer(&self.vault, call).await,
            (Some("agents"), Some(daemon)) => agents::answer(daemon, call, events).await,
            (_, Some(daemon)) => daemon::answer(daemon, call).await,
            (_, None) => Err(call.unknown()),
        };
        if let Err(failure) = answered {
            scope.respond(outcome::error(&failure));
        }
    }
}

/// One request.
#[derive(Clone, Copy)]
struct Call<'a> {
    method: &'a str,
    params: &'a str,
    scope: &'a Scope,
}

impl Call<'_> {
    fn params<M: Method>(self) -> Result<M, Failure> {
        serde_json::from_str(self.params)
            .map_err(|error| Failure::new(USAGE, format_args!("{}: {error}", M::NAME)))
    }

    fn respond<M: Method>(
        self,
        responses: impl IntoIterator<Item = M::Response>,
    ) -> Result<(), Failure> {
        responses.into_iter().for_each(|response| self.scope.respond(tagged_json(0, &response)));
        Ok(())
    }

    fn unknown(self) -> Failure {
        Failure::new(USAGE, format_args!("there is no method {:?}", self.method))
    }
}

/// Resolves when the client has left.
async fn left(events: Events) {
    futures_util::StreamExt::count(events).await;
}
