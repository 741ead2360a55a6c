//! Reads and writes a pipe or a Unix socket, with no wake-up or system call that a message does not need.
//!
//! Tokio's streams are always registered for writing too. The kernel then wakes the process whenever
//! its peer *reads* from a Unix socket, which doubles the wake-ups of a request and its answer.

use std::io::{self, IoSlice};
use std::os::fd::OwnedFd;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use rustix::net::Shutdown;
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::net::UnixStream;

/// What a new pipe holds.
const PIPE_SIZE: usize = 64 << 10;

/// A pipe grows to this once it has been full. The kernel limits the total size of each user's
/// pipes, so the other pipes stay small.
const GROWN_SIZE: usize = 1 << 20;

type Registered = AsyncFd<Arc<OwnedFd>>;

/// The two directions of a socket.
pub fn split(socket: UnixStream) -> io::Result<(Reader, Writer)> {
    let socket = OwnedFd::from(socket.into_std()?);
    Ok((Reader::new(socket.try_clone()?)?, Writer::new(socket)?))
}

pub struct Reader {
    source: Registered,
    has_grown: bool,
}

impl Reader {
    /// Puts `source` in non-blocking mode.
    pub fn new(source: OwnedFd) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&source, true)?;
        Ok(Self { source: register(Arc::new(source), Interest::READABLE)?, has_grown: false })
    }
}

impl AsyncRead for Reader {
    #[expect(unsafe_code)]
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self { source, has_grown } = self.get_mut();
        loop {
            let mut readable = ready!(source.poll_read_ready(cx))?;
            // SAFETY: `read` only writes bytes there.
            let room = unsafe { buffer.unfilled_mut() };
            let read = readable.try_io(|source| Ok(rustix::io::read(source, room)?.0.len()));
            let Ok(count) = read else { continue };
            let count = count?;
            // A short read has taken all that there was, so the next one need not be tried.
            if count < buffer.remaining() && count > 0 {
                readable.clear_ready();
            }
            if count >= PIPE_SIZE && !std::mem::replace(has_grown, true) {
                grow(source.get_ref());
            }
            // SAFETY: `read` has written that many.
            unsafe { buffer.assume_init(count) };
            buffer.advance(count);
            return Poll::Ready(Ok(()));
        }
    }
}

/// Dropping it ends a socket's output, even if a [`Reader`] keeps the socket open.
pub struct Writer {
    sink: Arc<OwnedFd>,
    /// `sink`'s registration with the runtime, which exists only while `sink` is full.
    full: Option<Registered>,
}

impl Writer {
    /// Puts `sink` in non-blocking mode.
    pub fn new(sink: OwnedFd) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&sink, true)?;
        Ok(Self { sink: Arc::new(sink), full: None })
    }

    fn end_output(&self) {
        rustix::net::shutdown(&self.sink, Shutdown::Write).ok();
    }
}

impl AsyncWrite for Writer {
    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        pieces: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let Self { sink, full } = self.get_mut();
        let write = || Ok(rustix::io::writev(&**sink, pieces)?);
        loop {
            let written = match full {
                Some(full) => match ready!(full.poll_write_ready(cx))?.try_io(|_| write()) {
                    Ok(written) => written,
                    Err(_) => continue,
                },
                None => write(),
            };
            match written {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    grow(sink);
                    *full = Some(register(sink.clone(), Interest::WRITABLE)?);
                }
                Ok(count) if count == pieces.iter().map(|piece| piece.len()).sum::<usize>() => {
                    *full = None;
                    return Poll::Ready(Ok(count));
                }
                written => return Poll::Ready(written),
            }
        }
    }

    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.end_output();
        Poll::Ready(Ok(()))
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.end_output();
    }
}

#[expect(unsafe_code)]
fn register(file: Arc<OwnedFd>, interest: Interest) -> io::Result<Registered> {
    // SAFETY: an `OwnedFd` keeps its descriptor open for as long as it lives.
    Ok(unsafe { AsyncFd::register_with_interest(file, interest) }?)
}

/// Does nothing to a socket, or to a pipe whose user has reached the kernel's limit on pipe sizes.
fn grow(pipe: &OwnedFd) {
    rustix::pipe::fcntl_setpipe_size(pipe, GROWN_SIZE).ok();
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    #[tokio::test]
    async fn more_than_a_socket_holds_arrives_whole_and_ends_when_the_writer_is_dropped() {
        let (near, far) = UnixStream::pair().unwrap();
        let ((_kept_open, mut writer), (mut reader, _)) =
            (split(near).unwrap(), split(far).unwrap());
        let sent: Vec<u8> = (0..1_000_000u32).flat_map(u32::to_be_bytes).collect();
        let write = async {
            for piece in [&sent[..1], &sent[1..3_000_000], &sent[3_000_000..]] {
                writer.write_all(piece).await.unwrap();
                assert!(writer.full.is_none());
            }
            drop(writer);
        };
        let mut received = Vec::new();
        tokio::join!(write, reader.read_to_end(&mut received)).1.unwrap();
        assert!(received == sent);
    }
}
