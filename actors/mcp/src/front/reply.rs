//! Encodes a dialogue as the lines that a client of each generation expects. An old client gets a
//! question as JSON-RPC requests from the server. A new client gets it as a result that asks for a
//! retry.

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::future::try_join_all;
use futures_util::stream::{self, LocalBoxStream};
use purser_wire::Share;
use purser_wire::payload::mcp::{Answer, McpError};
use purser_wire::tags::Exchange;
use serde_json::value::RawValue;
use tokio::task::spawn_blocking;
use tokio_util::sync::CancellationToken;

use super::parked::{Parked, RetryKey};
use crate::generation::{Generation, INPUT_REQUIRED, MISSING_CAPABILITY};
use crate::jsonrpc::{self, Call, Id};
use crate::raw::Object;
use crate::{ChargedAnswer, Dialogue, Event, Question, Questions, notice};

/// A result of this size takes about half a millisecond to encode.
const LARGE: usize = 1 << 20;

/// A line of a reply.
pub(super) enum Line {
    /// A notification or a question.
    Interim(Bytes),
    Answer(Bytes),
    /// An error in the request itself, which HTTP sends with status 400.
    Refusal(Bytes),
}

impl From<Line> for Bytes {
    fn from(line: Line) -> Self {
        let (Line::Interim(line) | Line::Answer(line) | Line::Refusal(line)) = line;
        line
    }
}

/// The requests that wait for input from a front's clients. Clones are the same tables.
#[derive(Clone, Default)]
pub(super) struct AwaitingInput {
    /// Those of old clients, which answer with a response.
    questions: Questions,
    /// Those of new clients, which answer with a retry.
    parked: Parked,
}

impl AwaitingInput {
    /// The line that puts a question to an old client, and its answer.
    pub(super) fn ask(
        &self,
        method: &str,
        params: &Object,
    ) -> (Bytes, impl Future<Output = Answer> + use<>) {
        let (id, answer) = self.questions.register();
        (jsonrpc::encode_request(&Id::Text(id.to_string()), method, params), answer)
    }

    /// Takes an old client's answer to a question.
    pub(super) fn respond(&self, id: Option<Id>, answer: Answer) {
        if let Some(Id::Text(id)) = id
            && let Ok(id) = id.parse()
        {
            self.questions.answer(id, answer);
        }
    }
}

/// Encodes the reply to one request.
pub(super) struct ReplyEncoder {
    pub(super) id: Id,
    pub(super) generation: Generation,
    pub(super) retry_key: RetryKey,
    pub(super) progress_token: Option<Id>,
    /// Fires when the client can answer no more.
    pub(super) input_closed: Option<CancellationToken>,
    pub(super) awaiting: AwaitingInput,
    /// Each line is charged to this until the client has read it.
    pub(super) share: Share,
}

impl ReplyEncoder {
    pub(super) fn answer(&self, charged: ChargedAnswer) -> Line {
        encode_answer(&self.id, self.generation, self.retry_key.exchange, charged)
    }

    /// As [`answer`](Self::answer), but checks and copies a large result on another thread, so that
    /// other clients' calls do not wait for that. A front with no quota has one client, and may be
    /// unable to start a thread.
    pub(super) async fn answer_aside(self, charged: ChargedAnswer) -> Line {
        if !self.share.is_limited() || !charged.answer.as_ref().is_ok_and(|it| it.len() >= LARGE) {
            return self.answer(charged);
        }
        let (id, generation, exchange) =
            (self.id.clone(), self.generation, self.retry_key.exchange);
        let line = spawn_blocking(move || encode_answer(&id, generation, exchange, charged)).await;
        line.unwrap_or_else(|error| self.answer(McpError::internal(error).into()))
    }

    pub(super) fn lines(self, dialogue: Dialogue) -> LocalBoxStream<'static, Line> {
        let batches = stream::unfold(Some((self, dialogue)), async |state| {
            let (this, mut dialogue) = state?;
            let last = |line| Some((vec![line], None));
            let interim = match (dialogue.next().await, this.generation) {
                (Event::Answer(answer), _) => return last(this.answer_aside(answer).await),
                (Event::Notification(it), _) => Vec::from_iter(this.notification(&it)),
                (Event::Question(question), Generation::Old) => this.ask(&mut dialogue, question),
                (Event::Question(question), Generation::New) => {
                    return last(this.require_input(dialogue, question));
                }
            };
            let lines = interim.into_iter().map(|line| Line::Interim(this.share.count(line)));
            Some((lines.collect(), Some((this, dialogue))))
        });
        batches.flat_map(stream::iter).boxed_local()
    }

    /// The lines of a retry.
    pub(super) fn resume(self, state: String, responses: Bytes) -> LocalBoxStream<'static, Line> {
        let lines = async move {
            match self.awaiting.parked.take(&self.retry_key, &state).await {
                Some((dialogue, question)) => {
                    question.answer(Ok(responses));
                    self.lines(dialogue)
                }
                None => {
                    let why = "no waiting request has this `requestState`; send the request again without it";
                    let error = McpError::new(McpError::INVALID_PARAMS, why);
                    stream::iter([self.answer(error.into())]).boxed_local()
                }
            }
        };
        stream::once(lines).flatten().boxed_local()
    }

    fn notification(&self, notification: &Bytes) -> Option<Bytes> {
        let Call { method, params } = Call::parse(notification)?;
        let mut params = jsonrpc::params(&params).ok()?;
        match &*method {
            notice::PROGRESS => params.set("progressToken", self.progress_token.as_ref()?),
            notice::LOG => {}
            _ => return None,
        }
        Some(jsonrpc::encode_notification(&method, &params))
    }

    fn ask(&self, dialogue: &mut Dialogue, question: Question) -> Vec<Bytes> {
        let requests = question.requests.clone();
        let requests = Object::parse(&requests).unwrap_or_default();
        let ask = |(key, request): (String, &RawValue)| {
            let request = Object::parse(request.get().as_bytes()).unwrap_or_default();
            let method: String = request.get("method").unwrap_or_default();
            let params = request.object("params").unwrap_or_default();
            let (line, answer) = self.awaiting.ask(&method, &params);
            (line, async { Ok::<_, McpError>((key, jsonrpc::result(&answer.await?)?.to_raw())) })
        };
        let (lines, answers): (Vec<_>, Vec<_>) = requests.members().map(ask).unzip();
        let input_closed = self.input_closed.clone().unwrap_or_default();
        dialogue.answer_later(question, async move {
            let results = input_closed.run_until_cancelled(try_join_all(answers)).await;
            let results = results.ok_or_else(|| {
                McpError::internal("the client disconnected before it answered")
            })??;
            let all = results.iter().fold(Object::default(), |all, (key, it)| all.with(key, it));
            Ok(all.to_bytes())
        });
        lines
    }

    fn require_input(&self, dialogue: Dialogue, question: Question) -> Line {
        let requests = Object::parse(&question.requests).unwrap_or_default().to_raw();
        match self.awaiting.parked.park(self.retry_key.clone(), dialogue, question) {
            Ok(state) => {
                let result = Object::default()
                    .with("resultType", INPUT_REQUIRED)
                    .with("inputRequests", &requests)
                    .with("requestState", &state);
                Line::Answer(self.share.count(jsonrpc::encode_result(&self.id, &result)))
            }
            Err(error) => self.answer(error.into()),
        }
    }
}

fn encode_answer(
    id: &Id,
    generation: Generation,
    exchange: Exchange,
    charged: ChargedAnswer,
) -> Line {
    let is_refusal = generation == Generation::New
        && charged.answer.as_ref().is_err_and(|error| error.code == MISSING_CAPABILITY);
    let cacheable = exchange.is_listing() || exchange == Exchange::ReadResource;
    let encode_result = |result: Bytes| {
        let result = generation.shape_result(jsonrpc::result(&result)?, cacheable);
        Ok(jsonrpc::encode_result(id, &result))
    };
    let line = charged.encode(|answer| {
        answer.and_then(encode_result).unwrap_or_else(|error| {
            let error = if is_refusal { error } else { generation.shape_error(error) };
            jsonrpc::encode_error(Some(id), &error)
        })
    });
    if is_refusal { Line::Refusal(line) } else { Line::Answer(line) }
}
