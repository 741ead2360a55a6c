//! A server on loopback that accepts each token once, and records any that is used again.

use std::collections::HashSet;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

pub(crate) struct Issuer {
    pub(crate) port: u16,
    book: Arc<Mutex<Book>>,
}

#[derive(Default)]
struct Book {
    spent: HashSet<String>,
    reused: Vec<String>,
}

impl Issuer {
    /// Starts the server, which runs until the test process ends.
    pub(crate) fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let issuer = Self { port: listener.local_addr().unwrap().port(), book: Arc::default() };
        let book = issuer.book.clone();
        thread::spawn(move || {
            for connection in listener.incoming().flatten() {
                let book = book.clone();
                thread::spawn(move || serve(&connection, &book));
            }
        });
        issuer
    }

    /// The `network` line that lets an agent or a tool reach this server.
    pub(crate) fn network(&self) -> String {
        format!("network = ['localhost:{}']", self.port)
    }

    pub(crate) fn spent(&self) -> usize {
        self.book.lock().unwrap().spent.len()
    }

    pub(crate) fn reused(&self) -> Vec<String> {
        self.book.lock().unwrap().reused.clone()
    }
}

/// Each line is a token, and gets a line back.
fn serve(mut connection: &TcpStream, book: &Mutex<Book>) {
    for token in BufReader::new(connection).lines().map_while(Result::ok) {
        let mut book = book.lock().unwrap();
        let again = book.spent.replace(token);
        book.reused.extend(again);
        connection.write_all(b"ok\n").ok();
    }
}
