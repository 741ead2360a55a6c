//! Carries bytes between two TCP sockets. Bulk data moves through a pipe, and is never copied.

use std::cell::Cell;
use std::future::pending;
use std::io;
use std::os::fd::OwnedFd;
use std::pin::pin;

use purser_wire::Spin;
use rustix::buffer::spare_capacity;
use rustix::net::{RecvFlags, recv};
use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice};
use tokio::io::{AsyncWriteExt, Interest};
use tokio::net::TcpStream;
use tokio::net::tcp::WriteHalf;
use tokio::sync::Semaphore;

/// The size of an ordinary, copying read. A full one means that more data is probably waiting.
const PIECE: usize = 16 << 10;

const PIPE_SIZE: usize = 256 << 10;

/// The kernel limits the size of all of a user's pipes together. Further transfers are copied.
const MAX_PIPES: usize = 8;

/// Relays the connections of one container.
pub(super) struct Splicer {
    spin: Spin,
    pipes: Semaphore,
    /// An empty pipe, for the next burst of data.
    spare: Cell<Option<Pipe>>,
}

impl Splicer {
    pub(super) fn new(spin: Spin) -> Self {
        Self { spin, pipes: Semaphore::new(MAX_PIPES), spare: Cell::new(None) }
    }

    /// Returns once both directions have ended. The end of one is passed on as a half-close.
    pub(super) async fn relay(&self, mut near: TcpStream, mut far: TcpStream) {
        let ((from_near, to_near), (from_far, to_far)) = (near.split(), far.split());
        let (from_near, from_far) = (from_near.as_ref(), from_far.as_ref());
        let mut up = pin!(self.forward(from_near, to_far));
        let mut down = pin!(self.forward(from_far, to_near));
        let (first, source, second) = tokio::select! {
            biased;
            first = &mut up => (first, from_near, down),
            first = &mut down => (first, from_far, up),
        };
        // If the first direction failed, discard what its source still sends. Otherwise that peer
        // could block in a write, and never read the rest of the other direction.
        let discard = async {
            while first.is_err() && !read(source).await.is_empty() {}
            pending().await
        };
        tokio::select! {
            biased;
            _ = second => {}
            () = discard => {}
        }
        self.spare.take();
    }

    /// Fails if a write to `to` fails.
    async fn forward(&self, from: &TcpStream, mut to: WriteHalf<'_>) -> io::Result<()> {
        let mut is_first = true;
        loop {
            let piece = read(from).await;
            if piece.is_empty() {
                return to.shutdown().await;
            }
            // Do not spin for the first piece. Short connections keep the processes at both ends
            // busy, and spinning would take a core from them.
            if !std::mem::take(&mut is_first) {
                self.spin.note_event();
            }
            to.write_all(&piece).await?;
            if piece.len() >= PIECE
                && let Ok(_permit) = self.pipes.try_acquire()
                && let Some(pipe) = self.spare.take().or_else(Pipe::new)
            {
                pipe.drain(from, to.as_ref()).await?;
                self.spare.set(Some(pipe));
            }
        }
    }
}

/// Empty at the stream's end, and after an error. A connection that waits holds no buffer.
async fn read(from: &TcpStream) -> Vec<u8> {
    let attempt = || {
        let mut piece = Vec::with_capacity(PIECE);
        recv(from, spare_capacity(&mut piece), RecvFlags::empty())?;
        Ok(piece)
    };
    from.async_io(Interest::READABLE, attempt).await.unwrap_or_default()
}

struct Pipe {
    reader: OwnedFd,
    writer: OwnedFd,
}

impl Pipe {
    fn new() -> Option<Self> {
        let (reader, writer) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK).ok()?;
        fcntl_setpipe_size(&writer, PIPE_SIZE).ok()?;
        Some(Self { reader, writer })
    }

    /// Moves what `from` has ready. It leaves waiting to [`read`], since `splice` also stops at
    /// urgent data, and only a read gets past that.
    async fn drain(&self, from: &TcpStream, to: &TcpStream) -> io::Result<()> {
        let flags = SpliceFlags::NONBLOCK;
        while let Ok(mut held @ 1..) = splice(from, None, &self.writer, None, PIPE_SIZE, flags) {
            while held > 0 {
                let attempt = || Ok(splice(&self.reader, None, to, None, held, flags)?);
                held -= to.async_io(Interest::WRITABLE, attempt).await?;
            }
            // Other containers' calls share this thread.
            tokio::task::yield_now().await;
        }
        Ok(())
    }
}
