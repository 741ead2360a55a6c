//! MCP on a pair of byte streams.

use std::future::ready;
use std::io;
use std::rc::Rc;

use bytes::Bytes;
use futures_util::future::LocalBoxFuture;
use futures_util::stream::{FuturesUnordered, LocalBoxStream};
use futures_util::{FutureExt, StreamExt};
use purser_wire::MAX_CHANNELS;
use purser_wire::payload::mcp::McpError;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, BufWriter};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use super::dispatch::{Peer, Reply, Request};
use super::in_flight::InFlight;
use super::notifications;
use super::reply::AwaitingInput;
use super::session::Session;
use crate::jsonrpc::{self, Call, Id, Message};
use crate::lines::{Line, lines};
use crate::raw::Object;
use crate::{CallOptions, Server, notice};

/// With this many requests in flight, further ones are refused. Reading goes on, so that a cancel
/// still gets through.
const MAX_REQUESTS: usize = MAX_CHANNELS;
/// With this many answers unsent, reading pauses, because the client is not even reading the errors.
const MAX_UNSENT: usize = 2 * MAX_REQUESTS;

/// Serves one client. At the end of its input, finishes the requests in flight and returns.
pub fn serve_stdio(
    server: Rc<dyn Server>,
    input: Box<dyn AsyncRead + Unpin>,
    output: Box<dyn AsyncWrite + Unpin>,
) -> LocalBoxFuture<'static, io::Result<()>> {
    let (outbox, queue) = mpsc::channel(64);
    let client = Client {
        options: CallOptions { client: Uuid::new_v4().as_u64_pair().1, ..CallOptions::default() },
        session: Session::new(),
        input_closed: CancellationToken::new(),
        server,
        outbox,
        in_flight: Rc::default(),
        awaiting: AwaitingInput::default(),
        answers: FuturesUnordered::new(),
        streams: FuturesUnordered::new(),
        initialized: false,
    };
    Box::pin(async { tokio::try_join!(client.read(input), write(queue, output)).map(drop) })
}

async fn write(
    mut queue: mpsc::Receiver<Bytes>,
    output: impl AsyncWrite + Unpin,
) -> io::Result<()> {
    let mut output = BufWriter::new(output);
    while let Some(line) = queue.recv().await {
        output.write_all(&line).await?;
        if queue.is_empty() {
            output.flush().await?;
        }
    }
    Ok(())
}

struct Client {
    options: CallOptions,
    session: Rc<Session>,
    input_closed: CancellationToken,
    server: Rc<dyn Server>,
    outbox: mpsc::Sender<Bytes>,
    in_flight: Rc<InFlight<()>>,
    awaiting: AwaitingInput,
    answers: FuturesUnordered<LocalBoxFuture<'static, ()>>,
    /// Unlike answers, these are not waited for at the end.
    streams: FuturesUnordered<LocalBoxFuture<'static, ()>>,
    initialized: bool,
}

impl Client {
    async fn read(mut self, input: impl AsyncRead + Unpin) -> io::Result<()> {
        let mut lines = lines(input);
        loop {
            tokio::select! {
                biased;
                Some(()) = self.streams.next() => {}
                Some(()) = self.answers.next() => {}
                line = lines.next(), if self.answers.len() < MAX_UNSENT => match line {
                    Some(line) => self.receive(line?),
                    None => break,
                },
            }
        }
        self.streams.clear();
        self.input_closed.cancel();
        while self.answers.next().await.is_some() {}
        Ok(())
    }

    fn receive(&mut self, line: Line) {
        let (message, text) = match line {
            Line::Whole(text) => (Message::parse(&text), text),
            Line::TooLong(head) => {
                let why = jsonrpc::too_large("the request");
                (Err(McpError::new(McpError::INVALID_REQUEST, why)), head)
            }
        };
        match message {
            Ok(Message::Request(id, call)) => match self.dispatch(&id, &call) {
                Ok(Reply::One(answer)) => self.answer(self.in_flight.run((), id, answer)),
                Ok(Reply::Dialogue(lines)) => {
                    let lines = self.forward(lines.map(Into::into).boxed_local());
                    self.answers.push(self.in_flight.run((), id, lines).map(drop).boxed_local());
                }
                Ok(Reply::Subscription(stream)) => {
                    let stream = self.in_flight.run((), id, self.forward(stream));
                    self.streams.push(stream.map(drop).boxed_local());
                }
                Err(error) => self.refuse(Some(&id), &error),
            },
            Ok(Message::Notification(call)) if call.method == "notifications/initialized" => {
                if !std::mem::replace(&mut self.initialized, true) {
                    let lines = notifications::unsolicited(&*self.server, self.session.clone());
                    self.streams.push(self.forward(lines).boxed_local());
                    self.offer_roots();
                }
            }
            Ok(Message::Notification(call)) if call.method == notice::ROOTS_CHANGED => {
                self.session.note_roots_changed();
                self.offer_roots();
            }
            Ok(Message::Notification(call)) => self.in_flight.notice((), &call),
            Ok(Message::Response(id, answer)) => self.awaiting.respond(id, answer),
            Err(error) => {
                self.refuse(Id::read(&Object::parse_prefix(&text), "id").as_ref(), &error)
            }
        }
    }

    fn dispatch(&mut self, id: &Id, call: &Call) -> Result<Reply, McpError> {
        if self.answers.len() + self.streams.len() >= MAX_REQUESTS {
            let message = format!("{MAX_REQUESTS} requests are in flight; wait for an answer");
            return Err(McpError::internal(message));
        }
        let request = Request::read(id, call)?;
        self.options.capabilities = request.capabilities().unwrap_or(self.options.capabilities);
        let peer = Peer {
            options: self.session.options(self.options),
            session: &|| self.session.clone(),
            input_closed: Some(&self.input_closed),
            awaiting: &self.awaiting,
        };
        request.dispatch(&*self.server, &peer)
    }

    fn offer_roots(&self) {
        if self.options.capabilities.has_roots() {
            self.server.roots_changed(&|| {
                let (line, answer) = self.awaiting.ask("roots/list", &Object::default());
                self.answer(ready(Some(line)));
                answer.boxed_local()
            });
        }
    }

    fn refuse(&self, id: Option<&Id>, error: &McpError) {
        self.answer(ready(Some(jsonrpc::encode_error(id, error))));
    }

    fn answer(&self, line: impl Future<Output = Option<Bytes>> + 'static) {
        let outbox = self.outbox.clone();
        self.answers.push(Box::pin(async move {
            if let Some(line) = line.await {
                outbox.send(line).await.ok();
            }
        }));
    }

    fn forward(
        &self,
        mut lines: LocalBoxStream<'static, Bytes>,
    ) -> impl Future<Output = ()> + use<> {
        let outbox = self.outbox.clone();
        async move {
            while let Some(line) = lines.next().await
                && outbox.send(line).await.is_ok()
            {}
        }
    }
}
