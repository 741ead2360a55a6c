//! The port at which a program finds its database. The proxy relays the bytes without parsing them.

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

/// Further connections wait to be accepted. The daemon has a lower limit, with an error message.
const MAX_CONNECTIONS: usize = 128;

/// Accepting fails while descriptors or memory are short, and would at once fail again.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Tells a stock program where its database is, unless its image or entry has a value of its own.
/// An empty one removes the variable, for programs that only check whether it is set.
pub(crate) fn advertise(env: &mut BTreeMap<String, String>) {
    if env.entry(VARIABLE.into()).or_insert_with(|| URL.into()).is_empty() {
        env.remove(VARIABLE);
    }
}

#[derive(Default)]
pub(crate) struct Door {
    is_open: Cell<bool>,
}

impl Door {
    /// Binds the port before the program can.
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
            advertise(&mut env);
            env.remove(VARIABLE)
        };
        assert_eq!(seen(None).as_deref(), Some(URL));
        assert_eq!(seen(Some("sqlite:///x")).as_deref(), Some("sqlite:///x"));
        assert_eq!(seen(Some("")), None);
    }
}
