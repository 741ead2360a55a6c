//! The port on which a program connects to its database. The proxy relays the bytes unread,
//! unless the provider listens there in its place.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::io;
use std::net::Ipv4Addr;
use std::rc::Rc;

use futures_util::StreamExt;
use purser_wire::Replies;
pub(crate) use purser_wire::payload::egress::DATABASE_PORT as PORT;
use purser_wire::payload::egress::MAX_DATABASE_CONNECTIONS;
use purser_wire::ports::accept;
use purser_wire::tags::Channel;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use super::Halves;

const VARIABLE: &str = "DATABASE_URL";
const URL: &str = "postgres://diverge@127.0.0.1:81/diverge?sslmode=disable";

/// Sets `DATABASE_URL` for a stock program, unless its image or entry sets it. An empty value
/// removes the variable, for programs that change their behaviour whenever it is set.
pub(crate) fn set_database_url(env: &mut BTreeMap<String, String>) {
    if env.entry(VARIABLE.into()).or_insert_with(|| URL.into()).is_empty() {
        env.remove(VARIABLE);
    }
}

#[derive(Default)]
pub(crate) struct Listener {
    is_open: Cell<bool>,
}

impl Listener {
    /// Asks the provider to listen by awaiting `lend`, and listens here if the provider cannot.
    /// Call this before the program starts, so that the program cannot take the port.
    pub(crate) async fn open(
        &self,
        halves: &Rc<Halves>,
        lend: impl Future<Output = Option<Replies>>,
    ) -> io::Result<()> {
        if self.is_open.get() {
            return Ok(());
        }
        if let Some(announcements) = lend.await {
            actix::spawn(open_channels(announcements, halves.clone()));
        } else {
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, PORT)).await?;
            actix::spawn(listen(listener, halves.clone()));
        }
        self.is_open.set(true);
        Ok(())
    }
}

/// Opens the channels of each connection that the provider has accepted. They carry no bytes.
async fn open_channels(announcements: Replies, halves: Rc<Halves>) {
    let hold = |_| async {
        if let Some(duplex) = halves.connect(Channel::Postgres).await {
            duplex.inflow.count().await;
        }
    };
    announcements.for_each_concurrent(None, hold).await;
}

async fn listen(listener: TcpListener, halves: Rc<Halves>) {
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            Some(_) = connections.join_next() => {}
            socket = accept(&listener), if connections.len() < MAX_DATABASE_CONNECTIONS => {
                connections.spawn_local(serve(socket, halves.clone()));
            }
        }
    }
}

async fn serve(mut socket: TcpStream, halves: Rc<Halves>) {
    socket.set_nodelay(true).ok();
    if let Some(duplex) = halves.connect(Channel::Postgres).await {
        let (reader, writer) = socket.split();
        duplex.pump(reader, writer).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_of_the_programs_own_wins_and_an_empty_one_unsets_the_variable() {
        let seen = |own: Option<&str>| {
            let mut env = own.map(|url| (VARIABLE.into(), url.into())).into_iter().collect();
            set_database_url(&mut env);
            env.remove(VARIABLE)
        };
        assert_eq!(seen(None).as_deref(), Some(URL));
        assert_eq!(seen(Some("sqlite:///x")).as_deref(), Some("sqlite:///x"));
        assert_eq!(seen(Some("")), None);
    }
}
