//! A [`Server`] at the other end of a scope, and both ends of the MCP channels that reach it.
//!
//! The protocol has a channel for each of four methods. Any other method, and any request with a
//! caller, takes
//! [`Channel::Dialogue`], on which these come before the answer:
//!
//! | Payload | Is |
//! |---|---|
//! | `[2]{"method","params"?}` | a notification |
//! | `[3][id: 16 bytes]requests` | a [`Question`](crate::Question); a [`Channel::Response`] answers it |

use std::future::ready;
use std::rc::Rc;

use bytes::Bytes;
use futures_util::future::LocalBoxFuture;
use futures_util::stream::{self, LocalBoxStream};
use futures_util::{FutureExt, StreamExt};
use purser_wire::payload::mcp::{Answer, McpError, decode_answer, encode_answer};
use purser_wire::payload::{json, tagged, untag};
use purser_wire::tags::{Channel, Exchange, Tags};
use purser_wire::{MAX_MESSAGE, Responder, Scope, Unanswered};
use uuid::Uuid;

use crate::jsonrpc::{method_not_found, too_large};
use crate::{CallOptions, Caller, ChargedAnswer, Dialogue, Event, Questions, Request, Server, raw};

/// How many bytes of notifications may wait for their reader.
const WINDOW: u32 = 256 << 10;

const NOTIFICATION: u8 = 2;
const QUESTION: u8 = 3;

impl Request {
    /// The channel that carries it.
    pub fn channel(&self) -> Channel {
        match self.caller {
            None if self.exchange.has_channel() => Channel::Exchange(self.exchange),
            _ => Channel::Dialogue,
        }
    }

    /// The request that opens that channel. A dialogue's is `[exchange, options]`, a newline and
    /// the parameters.
    pub fn encode(&self, tags: Tags) -> Bytes {
        match (self.channel(), tags.tag(Channel::Dialogue)) {
            (Channel::Dialogue, Some(tag)) => {
                let head =
                    json(&(self.exchange, self.caller.as_ref().map(|caller| caller.options)));
                [&[tag][..], &head, b"\n", &self.params].concat().into()
            }
            (channel, _) => tags.request(channel, &self.params),
        }
    }

    /// The simpler request to send after a bare finish, which is how a peer without dialogues answers.
    pub fn fall_back(self) -> Result<Self, McpError> {
        match self.channel() {
            Channel::Dialogue if self.exchange.has_channel() => Ok(Self { caller: None, ..self }),
            Channel::Dialogue => Err(method_not_found(self.exchange.method())),
            _ => Err(McpError::internal(Unanswered::NotServed)),
        }
    }
}

/// A request as it arrives on a channel.
pub struct ChannelRequest {
    exchange: Exchange,
    params: Bytes,
    options: Option<CallOptions>,
}

impl ChannelRequest {
    /// `None` if it is malformed, and should get a bare finish.
    pub fn decode(channel: Channel, body: Bytes) -> Option<Self> {
        let request = match channel {
            Channel::Exchange(exchange) => Self { exchange, params: body, options: None },
            Channel::Dialogue => {
                let end = memchr::memchr(b'\n', &body)?;
                let (exchange, options) = serde_json::from_slice(&body[..end]).ok()?;
                Self { exchange, params: body.slice(end + 1..), options }
            }
            _ => return None,
        };
        raw::is_json(&request.params).then_some(request)
    }

    /// Makes the request. Each payload that comes before the answer goes to `send`, its JSON having
    /// passed through `clean`.
    pub async fn serve(
        self,
        server: &dyn Server,
        questions: &Questions,
        clean: impl Fn(Bytes) -> Option<Bytes>,
        mut send: impl AsyncFnMut(Bytes),
    ) -> ChargedAnswer {
        let mut dialogue = Dialogue::start(server, self.exchange, self.params, self.options);
        loop {
            match dialogue.next().await {
                Event::Notification(notification) => {
                    if let Some(notification) = clean(notification) {
                        send(tagged(NOTIFICATION, &notification)).await;
                    }
                }
                Event::Question(question) => {
                    let requests = clean(question.requests.clone());
                    if let Some(requests) = requests.filter(|it| it.len() <= MAX_MESSAGE) {
                        let (id, answer) = questions.register();
                        dialogue.answer_later(question, answer);
                        send([&[QUESTION][..], id.as_bytes(), &requests].concat().into()).await;
                    }
                }
                Event::Answer(mut charged) => {
                    charged.answer = within_limit(charged.answer);
                    return charged;
                }
            }
        }
    }
}

/// Takes the body of a [`Channel::Response`]: the question's id, then an answer.
pub fn respond(questions: &Questions, body: &[u8]) {
    if let Some((id, answer)) = body.split_first_chunk() {
        questions.answer(Uuid::from_bytes(*id), decode_answer(&Bytes::copy_from_slice(answer)));
    }
}

/// A frame that is too large would make the peer close the whole link.
fn within_limit(answer: Answer) -> Answer {
    match answer {
        Ok(result) if result.len() > MAX_MESSAGE => {
            Err(McpError::internal(too_large("the result")))
        }
        answer => answer,
    }
}

/// The server that the peer of a scope offers.
#[derive(Clone)]
pub struct Channels {
    scope: Scope,
    tags: Tags,
}

impl Channels {
    /// `tags` are those of the channels that this side opens.
    pub fn new(scope: Scope, tags: Tags) -> Self {
        Self { scope, tags }
    }

    /// Hands a payload of a dialogue's channel to its caller. `false` if it is the answer.
    pub fn pass_on(&self, payload: &Bytes, caller: &Caller) -> bool {
        match &payload[..] {
            [NOTIFICATION, notification @ ..] => caller.notify(notification),
            [QUESTION, question @ ..] => {
                if let Some((&id, requests)) = question.split_first_chunk::<16>()
                    && let Some(answer) = caller.try_ask(requests)
                {
                    let Self { scope, tags } = self.clone();
                    tokio::task::spawn_local(async move {
                        let body = [&id[..], &encode_answer(&within_limit(answer.await))].concat();
                        scope.open(tags.request(Channel::Response, &body)).one().await.ok();
                    });
                }
            }
            _ => return false,
        }
        true
    }
}

impl Server for Channels {
    fn request(&self, request: Request) -> LocalBoxFuture<'static, Answer> {
        if request.params.len() > MAX_MESSAGE {
            let error = McpError::new(McpError::INVALID_REQUEST, too_large("the request"));
            return ready(Err(error)).boxed_local();
        }
        let (this, mut replies) = (self.clone(), self.scope.open(request.encode(self.tags)));
        Box::pin(async move {
            // Credit is sent only after the first notification, since most requests get none.
            let mut window = WINDOW;
            while let Some(payload) = replies.next().await {
                if !request.caller.as_ref().is_some_and(|caller| this.pass_on(&payload, caller)) {
                    while replies.next().await.is_some() {}
                    return decode_answer(&payload);
                }
                replies.credit(std::mem::take(&mut window) + payload.len() as u32);
            }
            if !replies.finished() {
                return Err(McpError::internal(Unanswered::Ended));
            }
            this.request(request.fall_back()?).await
        })
    }

    fn notifications(&self) -> LocalBoxStream<'static, Bytes> {
        let replies = self.scope.open(self.tags.request(Channel::Notifications, &[]));
        replies.credit(WINDOW);
        let notifications = stream::unfold(replies, async |mut replies| {
            let payload = replies.next().await?;
            replies.credit(payload.len().try_into().unwrap_or(u32::MAX));
            let (0, notification) = untag(&payload)? else { return None };
            Some((notification, replies))
        });
        notifications.fuse().boxed_local()
    }
}

/// Offers a server to the peer of a scope, which reaches it through [`Channels`].
#[derive(Clone)]
pub struct ChannelServer {
    server: Rc<dyn Server>,
    questions: Questions,
}

impl ChannelServer {
    /// Each scope needs its own.
    pub fn new(server: Rc<dyn Server>) -> Self {
        Self { server, questions: Questions::default() }
    }

    /// Serves one channel that the peer opened, until it is answered or cancelled. A channel that
    /// is not MCP's, or a request whose parameters are not JSON, gets a bare finish.
    pub async fn answer(self, channel: Channel, body: Bytes, mut responder: Responder) {
        match channel {
            Channel::Notifications => announce(self.server.notifications(), responder).await,
            Channel::Response => respond(&self.questions, &body),
            _ => {
                let Some(request) = ChannelRequest::decode(channel, body) else { return };
                let cancelled = responder.cancelled();
                let answer = tokio::select! {
                    biased;
                    answer = self.serve(request, &mut responder) => answer,
                    () = cancelled => return,
                };
                responder.answer(answer.encode(|answer| encode_answer(&answer)));
            }
        }
    }

    async fn serve(&self, mut request: ChannelRequest, responder: &mut Responder) -> ChargedAnswer {
        let quota = self.server.quota();
        // Copy the parameters. The original is charged to the link, so a long call could stall it.
        request.params = match quota.admit_request(request.params.len()).await {
            Ok(charge) => charge.attach(Bytes::copy_from_slice(&request.params)),
            Err(error) => return error.into(),
        };
        let send = async |payload| {
            responder.send_paced(quota.answers.count(payload)).await;
        };
        request.serve(&*self.server, &self.questions, Some, send).await
    }
}

/// Serves a [`Channel::Notifications`] until it is cancelled.
pub async fn announce(notifications: LocalBoxStream<'static, Bytes>, mut responder: Responder) {
    let mut notifications = std::pin::pin!(notifications.take_until(responder.cancelled()));
    while let Some(notification) = notifications.next().await
        && responder.send_paced(tagged(0, &notification)).await
    {}
}
