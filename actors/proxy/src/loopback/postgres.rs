//! The port on which a program connects to its database. The proxy relays the bytes unread.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::io;
use std::net::Ipv4Addr;
use std::rc::Rc;
use std::time::Duration;

use purser_wire::tags::Channel;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use super::Halves;

pub(crate) const PORT: u16 = 81;

const VARIABLE: &str = "DATABASE_URL";
const URL: &str = "postgres://diverge@127.0.0.1:81/diverge?sslmode=disable";

/// Further connections wait to be accepted. The daemon has a lower limit, and its error says so.
const MAX_CONNECTIONS: usize = 128;

/// The pause after a failed `accept`. It fails when descriptors or memory run out, and an immediate
/// retry would fail too.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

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
    /// Starts listening. Call this before the program starts, so that the program cannot take the
    /// port.
    pub(crate) async fn open(&self, halves: &Rc<Halves>) -> io::Result<()> {
        if !self.is_open.get() {
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, PORT)).await?;
            self.is_open.set(true);
            actix::spawn(listen(listener, halves.clone()));
        }
        Ok(())
    }
}

async fn listen(listener: TcpListener, halves: Rc<Halves>) {
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            Some(_) = connections.join_next() => {}
            accepted = listener.accept(), if connections.len() < MAX_CONNECTIONS => match accepted {
                Ok((socket, _)) => drop(connections.spawn_local(serve(socket, halves.clone()))),
                Err(_) => tokio::time::sleep(ACCEPT_PAUSE).await,
            },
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
