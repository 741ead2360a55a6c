//! A container's connection: the handshake, which the daemon answers, and then a relay of bytes.

use std::cell::RefCell;
use std::collections::HashSet;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, BytesMut};
use futures_util::StreamExt;
use purser_wire::Duplex;
use tokio_util::io::{InspectReader, InspectWriter};
use tracing::{Instrument, Span, warn};

use super::error::{DISK_FULL, DatabaseError, Refusal};
use super::handshake::{self, AUTHENTICATION_OK, BackendKey, NO_ENCRYPTION, Opening, Startup};
use super::{DatabaseScope, Databases};

const PROTOCOL_VIOLATION: &str = "08P01";

/// How long a client may take to send its first packet. PostgreSQL has the same default.
const OPENING_TIME: Duration = Duration::from_secs(60);

/// Serves one container's connections to its database.
pub(crate) struct Sessions {
    databases: Arc<Databases>,
    scope: DatabaseScope,
    /// The keys of the container's open sessions. It may cancel only these.
    keys: RefCell<HashSet<BackendKey>>,
}

impl Sessions {
    pub(crate) fn new(databases: &Arc<Databases>, scope: DatabaseScope) -> Rc<Self> {
        Rc::new(Self { databases: databases.clone(), scope, keys: RefCell::default() })
    }

    pub(crate) fn accept(self: &Rc<Self>, client: Duplex, span: &Span) {
        actix::spawn(self.clone().serve(client).instrument(span.clone()));
    }

    async fn serve(self: Rc<Self>, mut client: Duplex) {
        let mut input = BytesMut::new();
        loop {
            match tokio::time::timeout(OPENING_TIME, opening(&mut client, &mut input)).await {
                Ok(Some(Opening::Encryption)) => {
                    if !client.outflow.send_paced(NO_ENCRYPTION).await {
                        return;
                    }
                }
                Ok(Some(Opening::Cancel(key))) => return self.cancel(key).await,
                Ok(Some(Opening::Startup(startup))) => {
                    return self.relay(client, &startup, input).await;
                }
                Ok(None) | Err(_) => return,
            }
        }
    }

    async fn cancel(&self, key: BackendKey) {
        let is_its_own = self.keys.borrow().contains(&key);
        if is_its_own && let Err(error) = self.databases.server.cancel(key).await {
            warn!("a query was not cancelled: {error}");
        }
    }

    /// `early` is what the client sent without waiting for the answer to its startup packet.
    async fn relay(&self, client: Duplex, startup: &Startup, early: BytesMut) {
        let (mut backend, gauge) = match self.databases.open(&self.scope, startup).await {
            Ok(Ok(opened)) => opened,
            Ok(Err(Refusal(body))) => return client.outflow.answer(handshake::packet(b"E", &body)),
            Err(error) => return self.refuse(client, &error),
        };
        let negotiation = startup.negotiation().unwrap_or_default();
        let warning = gauge.complaint().map(|it| handshake::warning(DISK_FULL, &it));
        let warning = warning.unwrap_or_default();
        let greeting =
            [negotiation, AUTHENTICATION_OK, warning, backend.greeting.split().freeze()].concat();
        let Duplex { mut inflow, mut outflow } = client;
        inflow.put_back(early.freeze());
        self.keys.borrow_mut().extend(backend.key);
        if outflow.send_paced(greeting.into()).await {
            let (reader, writer) = tokio::io::split(backend.socket);
            let note = |_: &[u8]| gauge.note_use();
            let (reader, writer) =
                (InspectReader::new(reader, note), InspectWriter::new(writer, note));
            Duplex { inflow, outflow }.pump(reader, writer).await;
        }
        backend.key.inspect(|key| _ = self.keys.borrow_mut().remove(key));
    }

    fn refuse(&self, client: Duplex, error: &DatabaseError) {
        warn!("no database for {}: {error}", self.scope);
        client.outflow.answer(error.for_container());
    }
}

/// Reads the client's first packet. `None` if the client disconnected, or the packet was invalid
/// and an error was sent.
async fn opening(client: &mut Duplex, input: &mut BytesMut) -> Option<Opening> {
    loop {
        match handshake::parse(input) {
            Ok(Some((opening, length))) => {
                input.advance(length);
                return Some(opening);
            }
            Ok(None) => input.extend_from_slice(&client.inflow.next().await?),
            Err(why) => {
                client.outflow.send(handshake::fatal(PROTOCOL_VIOLATION, &why.to_string()));
                return None;
            }
        }
    }
}
