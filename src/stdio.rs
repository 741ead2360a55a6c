//! Serves MCP on this process's standard input and output.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::rc::Rc;

use purser_mcp::{Server, front};
use purser_wire::{Reader, Writer};
use rustix::fs::{FileType, fcntl_getfl, fcntl_setfl, fstat};

pub(crate) async fn serve(server: Rc<dyn Server>) -> io::Result<()> {
    let (input, output) = (io::stdin(), io::stdout());
    let (input, output) = (input.as_fd(), output.as_fd());
    if !is_stream(input) || !is_stream(output) {
        // Tokio's `stdin` and `stdout` hand each read and write to another thread, which a file or
        // a terminal needs.
        return front::serve_stdio(
            server,
            Box::new(tokio::io::stdin()),
            Box::new(tokio::io::stdout()),
        )
        .await;
    }
    // Restore the modes afterwards. A shell may pass the same pipes to its next command, which
    // expects them to block.
    let modes = [(input, fcntl_getfl(input)?), (output, fcntl_getfl(output)?)];
    let (reader, writer) =
        (Reader::new(input.try_clone_to_owned()?)?, Writer::new(output.try_clone_to_owned()?)?);
    let served = front::serve_stdio(server, Box::new(reader), Box::new(writer)).await;
    modes.into_iter().try_for_each(|(stream, mode)| fcntl_setfl(stream, mode))?;
    served
}

/// Editors give a server pipes or sockets.
fn is_stream(file: BorrowedFd<'_>) -> bool {
    let kind = fstat(file).map(|it| FileType::from_raw_mode(it.st_mode));
    matches!(kind, Ok(FileType::Fifo | FileType::Socket))
}
