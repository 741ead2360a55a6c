//! A stock agent: a command that is run once for each message.

use std::rc::Rc;

use futures_util::future::join;
use purser_wire::payload::Failure;
use purser_wire::payload::agent::{Chunk, Message};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::unix::pipe::Receiver;
use tokio_util::sync::CancellationToken;

use super::secrets::Secrets;
use crate::process::{Exit, ExitWatch, Launch, Pipes};
use crate::program::Chunks;

const READ_SIZE: usize = 16 << 10;

/// The variable that holds the message's key, which is its job's id.
const JOB: &str = "PURSER_JOB";

/// Set to 1 for a message that starts a new conversation.
const NEW_CONVERSATION: &str = "PURSER_NEW_CONVERSATION";

pub(in crate::program) struct Prompt {
    /// Text blocks, each with the key of its message.
    blocks: Vec<(String, String)>,
    is_new: bool,
}

impl Prompt {
    /// Refuses a message with any block that is not text, because a command reads only text.
    pub(in crate::program) fn of(messages: Vec<Message>) -> Result<Self, Failure> {
        let (mut blocks, is_new) = (Vec::new(), messages.iter().any(Message::starts_anew));
        for Message { key, content } in messages {
            for block in content {
                let text = block["text"].as_str().filter(|_| block["type"] == "text");
                let refusal =
                    || Failure::new("agent", "this agent takes only text; send text blocks");
                blocks.push((key.clone(), text.ok_or_else(refusal)?.to_owned()));
            }
        }
        Ok(Self { blocks, is_new })
    }
}

pub(crate) struct Command {
    pub(super) launch: Launch,
    pub(super) secrets: Rc<Secrets>,
}

impl Command {
    pub(in crate::program) async fn run(
        self: Rc<Self>,
        Prompt { blocks, is_new }: Prompt,
        chunks: Chunks,
        interrupted: CancellationToken,
    ) {
        let input = blocks.iter().map(|(_, text)| text.as_str()).collect::<Vec<_>>().join("\n");
        let job = blocks.first().map(|(key, _)| (JOB.to_owned(), key.clone()));
        let new = is_new.then(|| (NEW_CONVERSATION.to_owned(), "1".to_owned()));
        for (key, text) in blocks {
            chunks.send(Chunk::UserTextContent { key, text }).await;
        }
        let since = self.launch.output.mark();
        let failure =
            match self.execute(input, job.into_iter().chain(new), &chunks, interrupted).await {
                Ok(Exit::Status(0)) => return,
                Ok(exit) => {
                    let failure = self.launch.output.failure(format!("the command {exit}"), since);
                    failure.with("status", exit.code())
                }
                Err(failure) => failure,
            };
        chunks.fail(failure).await;
    }

    async fn execute(
        &self,
        input: String,
        variables: impl Iterator<Item = (String, String)>,
        chunks: &Chunks,
        interrupted: CancellationToken,
    ) -> Result<Exit, Failure> {
        let stopping = || Failure::new("program", "the container is stopping");
        let mut environment = self.secrets.environment().ok_or_else(stopping)?;
        environment.extend(variables);
        let (process, Pipes { mut stdin, mut stdout }) =
            self.launch.start_piped(&environment).map_err(|e| Failure::new("program", e))?;
        let write = async move {
            // A command need not read its message.
            stdin.write_all(input.as_bytes()).await.ok();
            drop(stdin);
            std::future::pending().await
        };
        let end_if_interrupted = async {
            if interrupted.run_until_cancelled(process.ended()).await.is_none() {
                self.launch.init.end_family(&process).await;
            }
        };
        let exit = tokio::select! {
            (exit, ()) = join(reply(&mut stdout, &process, chunks), end_if_interrupted) => exit,
            never = write => never,
        };
        // What a child in the background prints later belongs to no message.
        self.launch.output.tap(stdout);
        Ok(exit)
    }
}

/// Streams standard output until the process exits, even if a child of it still holds the pipe.
async fn reply(stdout: &mut Receiver, process: &ExitWatch, chunks: &Chunks) -> Exit {
    let mut unsent = Vec::new();
    let send = async |text: String| {
        if !text.is_empty() {
            chunks.send(Chunk::AssistantTextContent { text }).await;
        }
    };
    let exit = loop {
        unsent.reserve(READ_SIZE);
        tokio::select! {
            biased;
            exit = process.ended() => break exit,
            Ok(1..) = stdout.read_buf(&mut unsent) => send(take_text(&mut unsent)).await,
        }
    };
    let sent = unsent.len();
    unsent.resize(sent + rustix::io::ioctl_fionread(&*stdout).unwrap_or(0) as usize, 0);
    let rest = rustix::io::read(&*stdout, &mut unsent[sent..]).unwrap_or(0);
    send(String::from_utf8_lossy(&unsent[..sent + rest]).into()).await;
    exit
}

/// Takes the text from `bytes`, and leaves the bytes at the end that may be an incomplete UTF-8
/// character.
fn take_text(bytes: &mut Vec<u8>) -> String {
    let unfinished = bytes.utf8_chunks().last().map_or(0, |chunk| chunk.invalid().len());
    let rest = bytes.split_off(bytes.len() - unfinished);
    String::from_utf8_lossy(&std::mem::replace(bytes, rest)).into()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::take_text;

    proptest! {
        #[test]
        fn text_is_the_same_however_its_bytes_are_split(
            text in ".*", junk in any::<Vec<u8>>(), size in 1..9usize,
        ) {
            let bytes = [text.as_bytes(), &junk, text.as_bytes()].concat();
            let (mut unsent, mut sent) = (Vec::new(), String::new());
            for piece in bytes.chunks(size) {
                unsent.extend(piece);
                sent += &take_text(&mut unsent);
            }
            sent += &String::from_utf8_lossy(&unsent);
            prop_assert_eq!(sent, String::from_utf8_lossy(&bytes));
        }
    }
}
