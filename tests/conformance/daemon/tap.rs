//! Stands between a real daemon and a real provider, and writes down each frame that passes.

use std::sync::{Arc, Mutex};
use std::thread;

use bytes::Bytes;
use purser_wire::{Frame, FrameType, Link};
use serde_json::Value;
use tokio::net::{TcpListener, TcpStream};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::harness::wait_for;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Sender {
    Client,
    Server,
}

/// A frame, and its place in the order in which all frames passed.
#[derive(Clone, Debug)]
pub(super) struct Seen {
    pub(super) place: usize,
    link: usize,
    pub(super) sender: Sender,
    pub(super) frame: Frame,
}

impl Seen {
    pub(super) fn is(&self, sender: Sender, frame_type: FrameType, tag: u8) -> bool {
        (self.sender, self.frame.frame_type) == (sender, frame_type)
            && self.frame.payload.first() == Some(&tag)
    }

    pub(super) fn body(&self) -> Bytes {
        self.frame.payload.slice(1..)
    }

    pub(super) fn json(&self) -> Value {
        serde_json::from_slice(&self.body()).unwrap()
    }
}

type Record = Arc<Mutex<Vec<Seen>>>;

pub(super) struct Tap {
    pub(super) url: String,
    record: Record,
    _stop: DropGuard,
}

impl Tap {
    /// `provider` is a `ws://` URL on loopback.
    pub(super) fn before(provider: &str) -> Self {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let url = format!("ws://{}", listener.local_addr().unwrap());
        let (record, stop) = (Record::default(), CancellationToken::new());
        let (provider, shared, stopped) = (provider.to_owned(), record.clone(), stop.clone());
        let accept = async move {
            let listener = TcpListener::from_std(listener).unwrap();
            for link in 0.. {
                let (client, _) = listener.accept().await.unwrap();
                actix_rt::spawn(relay(link, client, provider.clone(), shared.clone()));
            }
        };
        thread::spawn(move || {
            actix_rt::System::new().block_on(stopped.run_until_cancelled(accept))
        });
        Self { url, record, _stop: stop.drop_guard() }
    }

    /// Every scope so far whose request has this tag.
    pub(super) fn scopes(&self, tag: u8) -> Vec<Scope> {
        let record = self.record.lock().unwrap();
        let requests = record.iter().filter(|it| it.is(Sender::Client, FrameType::Request, tag));
        requests.map(|it| Scope { request: it.clone(), record: self.record.clone() }).collect()
    }

    #[track_caller]
    pub(super) fn nth_scope(&self, tag: u8, n: usize) -> Scope {
        wait_for("a scope", || self.scopes(tag).into_iter().nth(n))
    }
}

async fn relay(link: usize, client: TcpStream, provider: String, record: Record) -> Option<()> {
    let server = TcpStream::connect(provider.trim_start_matches("ws://")).await.ok()?;
    client.set_nodelay(true).and(server.set_nodelay(true)).ok()?;
    let mut client = Link::accept_websocket(client).await.ok()?;
    let mut server = Link::dial_websocket(&provider, server).await.ok()?;
    loop {
        let (sender, frame, to) = tokio::select! {
            frame = client.receive() => (Sender::Client, frame?, &mut server),
            frame = server.receive() => (Sender::Server, frame?, &mut client),
        };
        {
            let mut record = record.lock().unwrap();
            let place = record.len();
            record.push(Seen { place, link, sender, frame: frame.clone() });
        }
        to.send(frame).await.ok()?;
    }
}

pub(super) struct Scope {
    pub(super) request: Seen,
    record: Record,
}

impl Scope {
    /// Its frames so far, after `place`.
    fn frames_after(&self, place: usize) -> Vec<Seen> {
        let Seen { link, frame: Frame { scope, .. }, .. } = self.request;
        let record = self.record.lock().unwrap();
        let later = record[place + 1..].iter();
        later.filter(|it| (it.link, it.frame.scope) == (link, scope)).cloned().collect()
    }

    /// Its frames of one form so far.
    pub(super) fn all(&self, sender: Sender, frame_type: FrameType, tag: u8) -> Vec<Seen> {
        let frames = self.frames_after(self.request.place).into_iter();
        frames.filter(|it| it.is(sender, frame_type, tag)).collect()
    }

    #[track_caller]
    pub(super) fn first(&self, sender: Sender, frame_type: FrameType, tag: u8) -> Seen {
        wait_for(&format!("the {sender:?}'s {frame_type:?} {tag}"), || {
            self.all(sender, frame_type, tag).into_iter().next()
        })
    }

    /// Waits for the finish of the channel that `request` opened. Returns the responses before it.
    #[track_caller]
    pub(super) fn answers(&self, request: &Seen) -> Vec<Seen> {
        wait_for("a channel's finish", || {
            let mut responses = Vec::new();
            for seen in self.frames_after(request.place) {
                if seen.sender != request.sender && seen.frame.channel == request.frame.channel {
                    match seen.frame.frame_type {
                        FrameType::ChannelResponse => responses.push(seen),
                        FrameType::ChannelResponseFinish => return Some(responses),
                        _ => {}
                    }
                }
            }
            None
        })
    }

    pub(super) fn is_finished(&self) -> bool {
        let frames = self.frames_after(self.request.place);
        frames.iter().any(|it| it.frame.frame_type == FrameType::ResponseFinish)
    }
}
