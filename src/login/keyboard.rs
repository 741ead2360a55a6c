//! Lines of standard input. Tokio's reader is not used because it cannot be cancelled: after one
//! sign-in it would take the line that was typed for the next.

use std::io::stdin;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

const PAUSE: Duration = Duration::from_millis(50);
/// The rest of a longer line counts as the next line.
const MAX_LINE: usize = 64 << 10;

#[derive(Default)]
pub(crate) struct Keyboard {
    typed: Vec<u8>,
}

impl Keyboard {
    /// `None` at the end of the input. Nothing is lost if the future is dropped.
    pub(crate) async fn line(&mut self) -> Option<String> {
        while self.typed.last() != Some(&b'\n') && self.typed.len() < MAX_LINE {
            let (input, mut byte) = (stdin(), [0]);
            if poll(&mut [PollFd::new(&input, PollFlags::IN)], Some(&Timespec::default())) == Ok(0)
            {
                tokio::time::sleep(PAUSE).await;
            } else if rustix::io::read(&input, &mut byte) == Ok(1) {
                self.typed.extend(byte);
            } else {
                break;
            }
        }
        let line = std::mem::take(&mut self.typed);
        (!line.is_empty()).then(|| String::from_utf8_lossy(&line).into())
    }
}
