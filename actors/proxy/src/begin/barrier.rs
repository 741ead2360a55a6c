//! Delays the outgoing traffic of a program with a rotating secret until its new tokens are stored.
//!
//! The barrier holds back the program's network traffic, and an agent's tool calls, until the
//! tokens that the program has saved are in the vault. Otherwise a crash could lose a token that
//! the program had already used. The barrier also reports the network traffic to [`Traffic`].

use std::cell::{Cell, OnceCell, RefCell};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;
use std::time::Instant;

use actix::Addr;
use bytes::Bytes;
use purser_proxy::rules::traffic::{ConnectionId, Piece, Traffic};
use purser_wire::Tap;
use rustix::event::{Timespec, epoll};
use tokio::sync::oneshot;

use super::{Begin, Then};

/// For a program with no rotating secret, the barrier delays nothing.
#[derive(Clone, Default)]
pub(crate) struct Barrier(Rc<Inner>);

#[derive(Default)]
struct Inner {
    begin: OnceCell<Addr<Begin>>,
    traffic: RefCell<Traffic>,
    last_id: Cell<ConnectionId>,
    /// Each connection holds a clone until all that the program wrote to it has been sent.
    uploads: Rc<()>,
    /// An epoll set of the sockets on which the program's traffic reaches the proxy.
    sockets: OnceCell<OwnedFd>,
}

impl Barrier {
    pub(super) fn guard(&self, begin: Addr<Begin>) {
        self.0.begin.get_or_init(|| begin);
    }

    pub(super) fn traffic(&self) -> std::cell::RefMut<'_, Traffic> {
        self.0.traffic.borrow_mut()
    }

    /// Includes `socket` in [`has_unread`](Self::has_unread) until it is closed.
    pub(crate) fn watch(&self, socket: impl AsFd) -> io::Result<()> {
        let sockets = match self.0.sockets.get() {
            Some(sockets) => sockets,
            None => {
                let made = epoll::create(epoll::CreateFlags::CLOEXEC)?;
                self.0.sockets.get_or_init(|| made)
            }
        };
        // Edge-triggered, because a socket that the program has closed stays readable.
        let flags = epoll::EventFlags::IN | epoll::EventFlags::ET;
        Ok(epoll::add(sockets, socket, epoll::EventData::new_u64(0), flags)?)
    }

    /// Whether the program has dialed or sent something that the proxy has yet to read.
    pub(super) fn has_unread(&self) -> bool {
        let mut events = [std::mem::MaybeUninit::uninit(); 64];
        self.0.sockets.get().is_some_and(|sockets| {
            epoll::wait(sockets, &mut events, Some(&Timespec::default()))
                .is_ok_and(|(ready, _)| !ready.is_empty())
        })
    }

    pub(super) fn is_uploading(&self) -> bool {
        Rc::strong_count(&self.0.uploads) > 1 || self.has_unread()
    }

    /// Waits until every token that the program has saved is stored. `false` if the link is gone.
    pub(crate) async fn pass(&self) -> bool {
        self.pass_if(|_| true).await
    }

    /// Like [`pass`](Self::pass), for a new connection or a DNS lookup. `None` if it is refused.
    pub(crate) async fn open(&self) -> Option<Connection> {
        let id = self.0.last_id.get() + 1;
        self.0.last_id.set(id);
        let connection =
            Connection { barrier: self.clone(), id, upload: Some(self.0.uploads.clone()).into() };
        self.pass_if(move |traffic| traffic.handle_opened(id)).await.then_some(connection)
    }

    async fn pass_if(&self, admit: impl FnOnce(&mut Traffic) -> bool + Send + 'static) -> bool {
        let Some(begin) = self.0.begin.get() else {
            return admit(&mut self.traffic());
        };
        let (reply, stored) = oneshot::channel();
        // A write that the file watcher has seen is ahead of this in the mailbox, so `Traffic`
        // learns of writes and requests in the order in which the program made them.
        begin.do_send(Then(Box::new(|begin, _| {
            if begin.program.holder.take_written() {
                begin.checkpoint();
            }
            if admit(&mut begin.barrier.traffic()) {
                reply.send(begin.stored.clone()).ok();
            }
        })));
        match stored.await {
            Ok(stored) => stored.await,
            Err(_) => false,
        }
    }
}

/// One connection or lookup of the program. Dropping this tells [`Traffic`] that it has closed.
pub(crate) struct Connection {
    barrier: Barrier,
    id: ConnectionId,
    upload: Cell<Option<Rc<()>>>,
}

impl Connection {
    pub(crate) fn connected(&self) {
        self.barrier.traffic().handle_received(self.id, Piece::Data(0), Instant::now());
    }
}

impl Tap for Connection {
    async fn admit(&self, bytes: Bytes) -> Option<Bytes> {
        let (id, piece) = (self.id, Piece::of(&bytes));
        let passed = self.barrier.pass_if(move |traffic| traffic.handle_sent(id, piece));
        (passed.await && !self.barrier.traffic().is_cut_off(id)).then_some(bytes)
    }

    fn sent_all(&self) {
        self.upload.take();
    }

    fn received(&self, bytes: Option<&Bytes>) {
        let (mut traffic, now) = (self.barrier.traffic(), Instant::now());
        let Some(bytes) = bytes else { return traffic.handle_ended(self.id, now) };
        if traffic.handle_received(self.id, Piece::of(bytes), now)
            && let Some(begin) = self.barrier.0.begin.get()
        {
            begin.do_send(Then(Box::new(|begin, _| begin.report_unsettled())));
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.barrier.traffic().handle_closed(self.id, Instant::now());
    }
}
