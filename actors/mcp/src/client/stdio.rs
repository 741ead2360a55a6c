//! MCP on a program's standard input and output.

use std::cell::{Cell, RefCell};
use std::io::{self, IoSlice};
use std::rc::Rc;

use bytes::Bytes;
use futures_util::{FutureExt, StreamExt};
use purser_wire::payload::mcp::McpError;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tokio::io::{AsyncRead, Interest};
use tokio::net::unix::pipe;
use tokio::sync::{Notify, oneshot};
use tokio_util::sync::CancellationToken;

use super::inbox::{Inbox, Origin};
use super::transport::{CLOSE_GRACE, Failure};
use super::write_queue::WriteQueue;
use crate::jsonrpc::{self, Call, Id, Message};
use crate::lines::{Line, lines};
use crate::raw::Object;

/// Lines that were queued together are sent in one write, up to this many.
const BATCH: usize = 64;

type Waiter = oneshot::Sender<Result<Bytes, Failure>>;

pub(super) struct Stdio {
    queue: RefCell<WriteQueue<Waiter>>,
    last_id: Cell<u64>,
    queued: Notify,
    pub(super) inbox: Inbox,
    closed: CancellationToken,
}

impl Stdio {
    pub(super) fn start(
        stdout: impl AsyncRead + Unpin + 'static,
        stdin: pipe::Sender,
        print: impl Fn(&[u8]) + 'static,
        inbox: Inbox,
        closed: CancellationToken,
    ) -> Rc<Self> {
        let queue = RefCell::new(WriteQueue::new());
        let this =
            Rc::new(Self { queue, last_id: Cell::new(0), queued: Notify::new(), inbox, closed });
        tokio::task::spawn_local(this.clone().run(stdout, stdin, print));
        this
    }

    pub(super) async fn request(
        &self,
        method: &str,
        params: &Object<'_>,
    ) -> Result<Bytes, Failure> {
        if self.closed.is_cancelled() {
            return Err(Failure::undelivered());
        }
        self.last_id.update(|id| id + 1);
        let id = Id::from(self.last_id.get());
        let (waiter, answer) = oneshot::channel();
        let line = jsonrpc::encode_request(&id, method, params);
        self.enqueue(|queue| queue.request(id.clone(), line, waiter));
        // This does nothing to a request that was answered, since that has left the queue.
        let _cancel = scopeguard::guard(id, |id| self.enqueue(|queue| queue.cancel(&id)));
        answer.await.unwrap_or_else(|_| Err(Failure::ended()))
    }

    pub(super) fn notify(&self, line: Bytes) {
        self.enqueue(|queue| queue.notify(line));
    }

    fn enqueue(&self, change: impl FnOnce(&mut WriteQueue<Waiter>)) {
        let mut queue = self.queue.borrow_mut();
        change(&mut queue);
        if queue.unwritten().next().is_some() {
            self.queued.notify_one();
        }
    }

    async fn run(
        self: Rc<Self>,
        stdout: impl AsyncRead + Unpin,
        stdin: pipe::Sender,
        print: impl Fn(&[u8]),
    ) {
        let writing = async {
            tokio::select! {
                biased;
                () = self.closed.cancelled() => {}
                _ = self.write(&stdin) => self.closed.cancel(),
            }
            tokio::time::sleep(CLOSE_GRACE).await;
        };
        tokio::select! {
            () = self.read(stdout, print) => self.closed.cancel(),
            () = writing => {}
        }
        tokio::time::timeout(CLOSE_GRACE, stdin.ready(Interest::ERROR)).await.ok();
        let queue = self.queue.replace(WriteQueue::new());
        for (waiter, read) in queue.close(never_read(&stdin).unwrap_or(0)) {
            waiter.send(Err(if read { Failure::ended() } else { Failure::undelivered() })).ok();
        }
    }

    async fn write(&self, stdin: &pipe::Sender) -> io::Result<()> {
        loop {
            while self.queue.borrow().unwritten().next().is_none() {
                self.queued.notified().await;
            }
            stdin.writable().await?;
            let mut queue = self.queue.borrow_mut();
            let batch: Vec<_> = queue.unwritten().take(BATCH).map(IoSlice::new).collect();
            match stdin.try_write_vectored(&batch) {
                Ok(bytes) => queue.wrote(bytes),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(error) => return Err(error),
            }
        }
    }

    async fn read(self: &Rc<Self>, stdout: impl AsyncRead + Unpin, print: impl Fn(&[u8])) {
        let mut lines = lines(stdout);
        while let Some(Ok(line)) = lines.next().await {
            match line {
                Line::Whole(text) => match Message::from_server(&text) {
                    Ok(Message::Response(Some(id), answer)) => {
                        self.answer(&id, answer.map_err(Failure::Refused));
                        // Reads on only when there is room for another result of this size.
                        self.inbox.charge(text).await;
                    }
                    Ok(Message::Notification(call)) => {
                        self.inbox.notification(&call, Origin::Shared);
                        // Lets subscribers run, so that a burst does not overflow their queues.
                        tokio::task::yield_now().await;
                    }
                    Ok(Message::Request(id, call)) => self.reply(id, &call),
                    Ok(Message::Response(None, _)) => print(&text),
                    Err(error) => self.malformed(&text, &error, &print),
                },
                Line::TooLong(head) => self.too_long(&head, &print),
            }
        }
    }

    fn reply(self: &Rc<Self>, id: Id, call: &Call) {
        let (this, mut line) = (self.clone(), self.inbox.request(id, call, Origin::Shared));
        let send = move |line| this.enqueue(|queue| queue.reply(line));
        match (&mut line).now_or_never() {
            Some(line) => send(line),
            None => drop(tokio::task::spawn_local(line.map(send))),
        }
    }

    fn answer(&self, id: &Id, answer: Result<Bytes, Failure>) {
        if let Some(waiter) = self.queue.borrow_mut().answered(id) {
            waiter.send(answer).ok();
        }
    }

    /// If a malformed line starts like an answer, fails its request, which would otherwise wait for
    /// ever.
    fn malformed(&self, text: &[u8], error: &McpError, print: impl Fn(&[u8])) {
        let head = Object::parse_prefix(text);
        match Id::read(&head, "id") {
            Some(id) if head.raw("jsonrpc").is_some() && head.raw("method").is_none() => {
                let why = format!("the program's answer is malformed: {error}");
                self.answer(&id, Err(McpError::internal(why).into()));
            }
            _ => print(text),
        }
    }

    /// Fails the request whose answer is too long. Some servers write the id after the result, so
    /// it is not in `head`. Then every request that was sent has to fail.
    fn too_long(&self, head: &[u8], print: impl Fn(&[u8])) {
        let failure = || Err(McpError::internal(jsonrpc::too_large("the program's answer")).into());
        let members = Object::parse_prefix(head);
        if !head.trim_ascii_start().starts_with(b"{") || members.raw("method").is_some() {
            print(head);
        } else if let Some(id) = Id::read(&members, "id") {
            self.answer(&id, failure());
        } else {
            for waiter in self.queue.borrow_mut().take_sent() {
                waiter.send(failure()).ok();
            }
        }
    }
}

/// How many bytes in the pipe will never be read, because no process has its other end open.
fn never_read(stdin: &pipe::Sender) -> io::Result<u64> {
    let mut pipe = [PollFd::new(stdin, PollFlags::empty())];
    poll(&mut pipe, Some(&Timespec::default()))?;
    let no_reader = pipe[0].revents().contains(PollFlags::ERR);
    Ok(if no_reader { rustix::io::ioctl_fionread(stdin)? } else { 0 })
}
