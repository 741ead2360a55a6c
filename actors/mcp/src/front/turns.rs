//! A dialogue, as the lines that each generation's clients expect. An old client gets a question
//! as requests of the server's own; a new one as a result that asks for a retry.

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::future::try_join_all;
use futures_util::stream::{self, LocalBoxStream};
use purser_wire::payload::mcp::{Answer, McpError};
use purser_wire::tags::Exchange;
use serde_json::value::RawValue;
use tokio_util::sync::CancellationToken;

use super::parked::{self, Subject};
use crate::dialogue::awaited;
use crate::generation::{Generation, INPUT_REQUIRED, MISSING_CAPABILITY};
use crate::jsonrpc::{self, Call, Id};
use crate::raw::Object;
use crate::{Dialogue, Question, Turn, notice};

/// A line of a reply.
pub(super) enum Line {
    Aside(Bytes),
    Answer(Bytes),
    /// An answer that finds fault with the request itself, which HTTP also says in its status.
    Refusal(Bytes),
}

impl From<Line> for Bytes {
    fn from(line: Line) -> Self {
        let (Line::Aside(line) | Line::Answer(line) | Line::Refusal(line)) = line;
        line
    }
}

/// How to word the reply to one request.
pub(super) struct Wording {
    pub(super) id: Id,
    pub(super) generation: Generation,
    pub(super) subject: Subject,
    pub(super) progress_token: Option<Id>,
    /// Fires when the client can answer no more.
    pub(super) hung_up: Option<CancellationToken>,
}

impl Wording {
    pub(super) fn answer(&self, answer: Answer) -> Line {
        use Exchange::{CallTool, Complete, GetPrompt};
        let line = answer.and_then(|result| {
            let cacheable = !matches!(self.subject.exchange, CallTool | GetPrompt | Complete);
            let result = self.generation.shape_result(jsonrpc::result(&result)?, cacheable);
            Ok(jsonrpc::encode_result(&self.id, &result))
        });
        let encode = |error| jsonrpc::encode_error(Some(&self.id), &error);
        match (line, self.generation) {
            (Ok(line), _) => Line::Answer(line),
            (Err(error), Generation::New) if error.code == MISSING_CAPABILITY => {
                Line::Refusal(encode(error))
            }
            (Err(error), generation) => Line::Answer(encode(generation.shape_error(error))),
        }
    }

    pub(super) fn lines(self, dialogue: Dialogue) -> LocalBoxStream<'static, Line> {
        let batches = stream::unfold(Some((self, dialogue)), async |state| {
            let (this, mut dialogue) = state?;
            let last = |line| Some((vec![line], None));
            let asides = match (dialogue.next().await, this.generation) {
                (Turn::Answer(answer), _) => return last(this.answer(answer)),
                (Turn::Notification(it), _) => Vec::from_iter(this.notification(&it)),
                (Turn::Question(question), Generation::Old) => this.ask(&mut dialogue, question),
                (Turn::Question(question), Generation::New) => {
                    return last(this.send_back(dialogue, question));
                }
            };
            Some((asides.into_iter().map(Line::Aside).collect(), Some((this, dialogue))))
        });
        batches.flat_map(stream::iter).boxed_local()
    }

    /// The lines of a retry.
    pub(super) fn resume(self, state: String, responses: Bytes) -> LocalBoxStream<'static, Line> {
        let lines = async move {
            match parked::take(&self.subject, &state).await {
                Ok((dialogue, question)) => {
                    question.answer(Ok(responses));
                    self.lines(dialogue)
                }
                Err(error) => stream::iter([self.answer(Err(error))]).boxed_local(),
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
            let (id, answer) = awaited::expect();
            let params = request.object("params").unwrap_or_default();
            let line = jsonrpc::encode_request(&Id::Text(id.to_string()), &method, &params);
            (line, async { Ok::<_, McpError>((key, jsonrpc::result(&answer.await?)?.to_raw())) })
        };
        let (lines, answers): (Vec<_>, Vec<_>) = requests.members().map(ask).unzip();
        let hung_up = self.hung_up.clone().unwrap_or_default();
        dialogue.attend(question, async move {
            let results = hung_up.run_until_cancelled(try_join_all(answers)).await;
            let results = results.ok_or_else(|| McpError::internal("the client has left"))??;
            let all = results.iter().fold(Object::default(), |all, (key, it)| all.with(key, it));
            Ok(all.to_bytes())
        });
        lines
    }

    fn send_back(&self, dialogue: Dialogue, question: Question) -> Line {
        let requests = Object::parse(&question.requests).unwrap_or_default().to_raw();
        match parked::park(self.subject.clone(), dialogue, question) {
            Ok(state) => {
                let result = Object::default()
                    .with("resultType", INPUT_REQUIRED)
                    .with("inputRequests", &requests)
                    .with("requestState", &state);
                Line::Answer(jsonrpc::encode_result(&self.id, &result))
            }
            Err(error) => self.answer(Err(error)),
        }
    }
}

/// Takes an old client's answer to a question.
pub(super) fn respond(id: Option<Id>, answer: Answer) {
    if let Some(Id::Text(id)) = id
        && let Ok(id) = id.parse()
    {
        awaited::fulfil(id, answer);
    }
}
