//! Runs a command in a container, for `exec` and `cp`.

use std::future::{pending, ready};
use std::io;
use std::path::Path;

use anyhow::{Context, Result, bail};
use futures_util::stream::{self, LocalBoxStream};
use futures_util::{FutureExt, StreamExt};
use purser_daemon::api::methods::{ContainersExec, ExecEvent};
use purser_daemon::api::{Control, Responses};
use purser_wire::Inflow;
use purser_wire::payload::exec::{Command, Exec, ExecId, Input, Output, Size, Terminal};
use purser_wire::payload::json;
use purser_wire::tags::Channel;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio_util::io::ReaderStream;

use super::{daemon, output};

/// The size of a piece of input, and how many may be on their way.
const PIECE: usize = 256 << 10;
const PIECES_AT_ONCE: usize = 8;

/// A container that is ready for one command.
pub(super) struct Inside {
    id: ExecId,
    scope: Responses<ExecEvent>,
    _daemon: Control,
}

impl Inside {
    pub(super) async fn enter(name: String, config: Option<&Path>) -> Result<Self> {
        let daemon = daemon::connect_for(&name, config).await?;
        let mut scope =
            daemon.call(ContainersExec { name, folder: super::project::working_folder() });
        loop {
            match scope.next().await?.context("the daemon gave no answer; restart it")? {
                ExecEvent::Waiting(what) => output::note(format_args!("waiting for {what}")),
                ExecEvent::Ready(id) => return Ok(Self { id, scope, _daemon: daemon }),
            }
        }
    }

    /// Returns the command's status. `terminal` includes a stream of the terminal's size changes.
    pub(super) async fn run(
        self,
        command: Command,
        terminal: Option<(Terminal, LocalBoxStream<'static, Size>)>,
        stdin: impl AsyncRead,
        mut stdout: impl AsyncWrite + Unpin,
        mut stderr: impl AsyncWrite + Unpin,
    ) -> Result<u8> {
        let (terminal, sizes) = terminal.unzip();
        let exec = Exec { id: self.id, command, terminal };
        let mut answers = Inflow::new(self.scope.open_exec(Channel::Exec, &json(&exec)));
        let send =
            |input: Input| self.scope.open_exec(Channel::ExecInput, &input.encode(self.id)).one();
        let pieces = ReaderStream::with_capacity(stdin, PIECE).scan((), |(), it| ready(it.ok()));
        let input = pieces.map(Input::Bytes).chain(stream::iter([Input::End]));
        let input = input.map(send).buffered(PIECES_AT_ONCE);
        let sizes = stream::iter(sizes).flatten().map(Input::Resize).then(send);
        let output = async {
            loop {
                match answers.next().await.as_ref().and_then(Output::decode) {
                    Some(Output::Out(bytes)) => write(&mut stdout, &bytes).await?,
                    Some(Output::Err(bytes)) => write(&mut stderr, &bytes).await?,
                    Some(Output::Exited(status)) => return Ok(status),
                    Some(Output::Failed(failure)) => {
                        let status = failure.0["status"].as_u64().and_then(|it| it.try_into().ok());
                        write(&mut stderr, output::error_line(&failure).as_bytes()).await?;
                        return Ok(status.unwrap_or(1));
                    }
                    None => bail!(
                        "the container or the daemon ended before the command did; `purser logs` says why"
                    ),
                }
            }
        };
        tokio::select! {
            status = output => status,
            never = stream::select(input, sizes).count().then(|_| pending()) => never,
        }
    }
}

async fn write(to: &mut (impl AsyncWrite + Unpin), bytes: &[u8]) -> Result<()> {
    match async { to.write_all(bytes).await.and(to.flush().await) }.await {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(output::Closed.into()),
        written => written.context("cannot write the command's output"),
    }
}
