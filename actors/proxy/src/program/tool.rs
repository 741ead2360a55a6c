//! One process of a tool, and the MCP client that talks to it.

use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use futures_util::stream::LocalBoxStream;
use purser_mcp::client::Client;
use purser_mcp::{Request, Server};
use purser_wire::payload::mcp::Answer;
use serde_json::json;
use tokio::time::timeout;

use crate::output::{Mark, Output};
use crate::process::{Exit, ExitWatch};

/// How long a program that closed its pipes has to exit with a status of its own.
const GRACE: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub(super) struct Tool {
    pub(super) client: Client,
    pub(super) process: ExitWatch,
    pub(super) output: Rc<Output>,
}

impl Tool {
    /// Resolves when the process exits or closes its pipes. `None` if it closed them and kept
    /// running.
    pub(super) async fn gone(&self) -> Option<Exit> {
        tokio::select! {
            exit = self.process.ended() => Some(exit),
            () = self.client.closed() => timeout(GRACE, self.process.ended()).await.ok(),
        }
    }
}

impl Server for Tool {
    fn request(&self, request: Request) -> LocalBoxFuture<'static, Answer> {
        let tool = self.clone();
        Box::pin(async move {
            let mut error = match tool.client.request(request).await {
                Ok(result) => return Ok(result),
                Err(error) => error,
            };
            if tool.client.closed().now_or_never().is_some() {
                let how = tool.gone().await.map_or("closed its pipes".into(), |e| e.to_string());
                error.message = format!("{} (it {how})", error.message);
                let output = tool.output.last_lines(Mark::default());
                error.data.get_or_insert_with(|| json!({ "output": output }));
            }
            Err(error)
        })
    }

    fn notifications(&self) -> LocalBoxStream<'static, Bytes> {
        self.client.notifications()
    }
}
