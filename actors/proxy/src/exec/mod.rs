//! The commands that the operator runs beside the program, with its user, folder and environment.

pub(crate) mod copy;

use std::cell::RefCell;
use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use futures_util::FutureExt;
use purser_wire::Responder;
use purser_wire::payload::exec::{Command, Exec, ExecId, Input, Output, Terminal};
use purser_wire::payload::{Failure, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::unix::pipe::{Receiver, Sender};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use crate::process::{Attached, ExitWatch, Launch, LaunchError, resize};

const READ_SIZE: usize = 64 << 10;

/// The most bytes that are read after the command's exit. A pipe holds no more than this, so only
/// the output of a background child is cut off.
const LEFT_OVER: usize = 1 << 20;

/// Bytes for standard input, or its end. The channel is finished once they are written.
type Write = (Option<Bytes>, Responder);

struct Session {
    input: mpsc::UnboundedSender<Write>,
    terminal: Option<OwnedFd>,
    over: CancellationToken,
}

#[derive(Default)]
pub(crate) struct Execs(RefCell<HashMap<ExecId, Session>>);

impl Execs {
    /// If the operator disconnects, the command has `grace` to exit by itself, and is then ended.
    pub(crate) fn start(
        self: &Rc<Self>,
        exec: Exec,
        (program, secrets): (&Launch, Vec<(String, String)>),
        grace: Duration,
        mut responder: Responder,
    ) {
        let (process, attached) = match spawn(program, &exec, secrets) {
            Ok(started) => started,
            Err(error) => {
                return responder.answer(Output::Failed(failure(error)).encode());
            }
        };
        let Attached { stdin, stdout, stderr, terminal } = attached;
        let ((input, writes), over) = (mpsc::unbounded_channel(), CancellationToken::new());
        self.0.borrow_mut().insert(exec.id, Session { input, terminal, over });
        let (execs, init, left) = (self.clone(), program.init.clone(), responder.cancelled());
        let writer = actix::spawn(write(stdin, writes));
        actix::spawn(async move {
            let end_if_left = async {
                let abandoned = left.then(|()| tokio::time::sleep(grace));
                tokio::select! {
                    _ = process.ended() => {}
                    () = abandoned => init.hang_up(&process).await,
                }
            };
            tokio::join!(print(stdout, stderr, &process, &mut responder), end_if_left);
            responder.answer(Output::Exited(process.ended().await.code()).encode());
            writer.abort();
            execs.0.borrow_mut().remove(&exec.id).inspect(|session| session.over.cancel());
        });
    }

    pub(crate) fn input(&self, request: &Bytes, responder: Responder) {
        let sessions = self.0.borrow();
        let Some((id, input)) = Input::decode(request) else { return };
        let Some(Session { input: writes, terminal, .. }) = sessions.get(&id) else { return };
        match input {
            Input::Bytes(bytes) => drop(writes.send((Some(bytes), responder))),
            Input::End => drop(writes.send((None, responder))),
            Input::Resize(size) => drop(terminal.as_ref().map(|terminal| resize(terminal, size))),
        }
    }

    /// Resolves when no command with this id is running.
    pub(crate) async fn ended(&self, id: ExecId) {
        let over = self.0.borrow().get(&id).map(|session| session.over.clone());
        if let Some(over) = over {
            over.cancelled().await;
        }
    }
}

fn spawn(
    program: &Launch,
    Exec { command, terminal, .. }: &Exec,
    mut variables: Vec<(String, String)>,
) -> Result<(ExitWatch, Attached), LaunchError> {
    let launch = match command {
        Command::Words(words) => match words.split_first() {
            Some((name, args)) => program.with_command(name, args)?,
            None => {
                program.with_command("bash", &[]).or_else(|_| program.with_command("sh", &[]))?
            }
        },
        Command::Copy(end) => {
            program.with_own_binary(copy::NAME, String::from_utf8_lossy(&json(end)).into())
        }
    };
    variables.extend(terminal.iter().map(|Terminal { name, .. }| ("TERM".into(), name.clone())));
    launch.start_attached(&variables, terminal.as_ref().map(|terminal| terminal.size))
}

/// Uses a shell's exit statuses: 127 if the command is not found, and otherwise 126.
fn failure(error: LaunchError) -> Failure {
    let (why, status) = match error {
        LaunchError::NotFound(name, path) => {
            (format!("the container has no command {name:?}; its PATH is {path:?}"), 127)
        }
        other => (other.to_string(), LaunchError::EXIT.code()),
    };
    Failure::new("program", why).with("status", status)
}

async fn write(mut stdin: Sender, mut writes: mpsc::UnboundedReceiver<Write>) {
    while let Some((Some(bytes), _written)) = writes.recv().await {
        // A command need not read its input.
        stdin.write_all(&bytes).await.ok();
    }
}

/// Sends the output until the command has exited.
async fn print(
    stdout: Receiver,
    stderr: Option<Receiver>,
    process: &ExitWatch,
    responder: &mut Responder,
) {
    let (mut stdout, mut stderr) = (Some(stdout), stderr);
    let mut is_wanted = true;
    loop {
        let output = tokio::select! {
            biased;
            _ = process.ended() => break,
            bytes = read(&mut stderr) => Output::Err(bytes),
            bytes = read(&mut stdout) => Output::Out(bytes),
        };
        is_wanted = is_wanted && responder.send_paced(output.encode()).await;
    }
    let left_over = [left_over(stdout).map(Output::Out), left_over(stderr).map(Output::Err)];
    left_over.iter().flatten().for_each(|output| responder.send(output.encode()));
}

/// Never resolves once the source has ended.
async fn read(source: &mut Option<Receiver>) -> Bytes {
    let mut bytes = BytesMut::with_capacity(READ_SIZE);
    if let Some(open) = source
        && let Ok(1..) = open.read_buf(&mut bytes).await
    {
        return bytes.freeze();
    }
    *source = None;
    std::future::pending().await
}

fn left_over(source: Option<Receiver>) -> Option<Bytes> {
    let (source, mut bytes) = (source?, Vec::new());
    while bytes.len() < LEFT_OVER {
        bytes.reserve(READ_SIZE);
        if !matches!(rustix::io::read(&source, rustix::buffer::spare_capacity(&mut bytes)), Ok(1..))
        {
            break;
        }
    }
    (!bytes.is_empty()).then(|| bytes.into())
}
