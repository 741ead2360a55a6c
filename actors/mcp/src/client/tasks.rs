//! Translates [tasks](crate::task) between a client and a server of different generations.

use std::time::Duration;

use bytes::Bytes;
use purser_wire::payload::mcp::McpError;
use purser_wire::tags::Exchange;
use tokio::time::sleep;

use super::session::Session;
use super::transport::Failure;
use crate::generation::edit_meta;
use crate::raw::Object;
use crate::{Caller, jsonrpc, task};

/// The members of a task whose names differ: the old name, then the new one.
const RENAMED: [(&str, &str); 2] = [("ttl", "ttlMs"), ("pollInterval", "pollIntervalMs")];

/// The pause between two polls, in milliseconds: the shortest, the default and the longest.
const POLL: [u64; 3] = [50, 1000, 10_000];

/// For a new client of an old server.
pub(super) async fn with_old_server(
    server: &Session,
    exchange: Exchange,
    params: Object<'_>,
    caller: Option<&Caller>,
) -> Result<Bytes, Failure> {
    let send = async |exchange| server.send(exchange, params.clone(), caller).await;
    match exchange {
        Exchange::CallTool => {
            let answer = send(exchange).await?;
            let result = jsonrpc::result(&answer)?;
            let made = result.object("task").map(to_new);
            let made = made.map(|it| it.with("resultType", task::RESULT_TYPE).to_bytes());
            Ok(made.unwrap_or_else(|| answer.clone()))
        }
        Exchange::GetTask => {
            let answer = send(exchange).await?;
            let state = to_new(jsonrpc::result(&answer)?);
            if matches!(state.get("status"), Some("working" | "cancelled")) {
                return Ok(state.to_bytes());
            }
            // With no caller, each question of a task that waits for input gets an error. The task
            // then continues.
            match server.send(Exchange::TaskResult, params, None).await {
                Ok(result) => {
                    let mut result = jsonrpc::result(&result)?;
                    edit_meta(&mut result, |meta| meta.remove(task::RELATED));
                    Ok(state
                        .with("status", "completed")
                        .with("result", &result.to_raw())
                        .to_bytes())
                }
                Err(Failure::Refused(error)) => {
                    Ok(state.with("status", "failed").with("error", &error).to_bytes())
                }
                Err(failure) => Err(failure),
            }
        }
        Exchange::CancelTask => match send(exchange).await {
            // Only the old generation refuses to cancel a task that has ended.
            Err(Failure::Refused(error)) if error.code == McpError::INVALID_PARAMS => {
                Ok("{}".into())
            }
            answer => answer.map(|_| "{}".into()),
        },
        // The client was never asked for input.
        _ => Ok("{}".into()),
    }
}

/// For an old client of a new server.
pub(super) async fn with_new_server(
    server: &Session,
    exchange: Exchange,
    params: Object<'_>,
    caller: Option<&Caller>,
) -> Result<Bytes, Failure> {
    let mut caller = caller.cloned().unwrap_or_else(Caller::incapable);
    caller.options.capabilities = caller.options.capabilities.with_tasks(true);
    let send = async |exchange, params| server.send(exchange, params, Some(&caller)).await;
    let get = async || send(Exchange::GetTask, params.clone()).await;
    match exchange {
        Exchange::CallTool => {
            let answer = send(exchange, params.clone()).await?;
            let made = Some(jsonrpc::result(&answer)?).filter(task::is_new_form);
            let made = made.map(|it| Object::default().with("task", &to_old(it).to_raw()));
            Ok(made.map_or_else(|| answer.clone(), |made| made.to_bytes()))
        }
        Exchange::TaskResult => loop {
            let answer = get().await?;
            let state = jsonrpc::result(&answer)?;
            if let Some(mut result) = state.object("result") {
                let related = Object::default().with(task::ID, &state.raw(task::ID)).to_raw();
                edit_meta(&mut result, |meta| meta.set(task::RELATED, &related));
                result.remove("resultType");
                return Ok(result.to_bytes());
            }
            if !matches!(state.get("status"), Some("working" | "input_required")) {
                let none =
                    || McpError::new(McpError::INVALID_PARAMS, "the task ended with no result");
                return Err(state.get::<McpError>("error").unwrap_or_else(none).into());
            }
            if let Some(requests) = state.object("inputRequests").filter(|it| !it.is_empty()) {
                let responses = server.ask(Some(&caller), requests).await?;
                send(Exchange::UpdateTask, params.clone().with("inputResponses", &responses))
                    .await?;
            }
            let [shortest, default, longest] = POLL;
            let pause: u64 = state.get("pollIntervalMs").unwrap_or(default);
            sleep(Duration::from_millis(pause.clamp(shortest, longest))).await;
        },
        _ => {
            if exchange == Exchange::CancelTask {
                send(exchange, params.clone()).await?;
            }
            Ok(to_old(jsonrpc::result(&get().await?)?).to_bytes())
        }
    }
}

fn to_new(state: Object) -> Object {
    RENAMED.into_iter().fold(state, |state, (old, new)| rename(state, old, new))
}

fn to_old(mut state: Object) -> Object {
    for name in ["resultType", "result", "error", "inputRequests"] {
        state.remove(name);
    }
    RENAMED.into_iter().fold(state, |state, (old, new)| rename(state, new, old))
}

fn rename<'a>(mut object: Object<'a>, from: &str, to: &str) -> Object<'a> {
    if let Some(value) = object.raw(from).map(ToOwned::to_owned) {
        object.remove(from);
        object.set(to, &value);
    }
    object
}
