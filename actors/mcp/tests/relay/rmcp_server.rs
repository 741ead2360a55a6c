//! The client against rmcp's server, on each transport, in each generation.

use std::borrow::Cow;
use std::convert::Infallible;
use std::sync::Arc;

use futures_util::StreamExt;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use purser_mcp::Server;
use purser_mcp::client::Client;
use purser_wire::payload::mcp::McpError;
use purser_wire::tags::Exchange;
use rmcp::model::*;
use rmcp::service::{RequestContext, SubscriptionContext};
use rmcp::transport::streamable_http_server::session::local::LocalSessionManager;
use rmcp::transport::{StreamableHttpServerConfig, StreamableHttpService};
use rmcp::{RoleServer, ServerHandler, ServiceExt};
use serde_json::json;
use tokio::net::unix::pipe::pipe;
use tokio::sync::mpsc;
use tokio::task::spawn_local;

use crate::support::{TOOLS_CHANGED, call, loopback, parse};

/// Speaks one version only. Its tool `wait` reports when it starts and when it is cancelled.
#[derive(Clone)]
struct Program {
    version: ProtocolVersion,
    events: mpsc::UnboundedSender<&'static str>,
}

fn echo_tool() -> Tool {
    let properties = json!({ "text": { "type": "string", "x-mcp-header": "Text" } });
    let schema = json!({ "type": "object", "properties": properties });
    serde_json::from_value(json!({ "name": "echo", "inputSchema": schema })).unwrap()
}

impl ServerHandler for Program {
    fn get_info(&self) -> ServerConfig {
        let tools = ServerCapabilities::builder().enable_tools().enable_tool_list_changed();
        ServerConfig::new(tools.build())
    }

    fn supported_protocol_versions(&self) -> Cow<'static, [ProtocolVersion]> {
        vec![self.version.clone()].into()
    }

    fn get_tool(&self, name: &str) -> Option<Tool> {
        (name == "echo").then(echo_tool)
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        Ok(ListToolsResult::with_all_items(vec![echo_tool()]))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        if request.name == "wait" {
            self.events.send("started").unwrap();
            context.ct.cancelled().await;
            self.events.send("cancelled").unwrap();
        } else if self.version < ProtocolVersion::V_2026_07_28 {
            let ping = ServerRequest::PingRequest(PingRequest::default());
            context.peer.send_request(ping).await.unwrap();
            context.peer.notify_tool_list_changed().await.unwrap();
        }
        let text = json!(request.arguments)["text"].as_str().unwrap_or_default().to_owned();
        Ok(CallToolResult::success(vec![ContentBlock::text(text)]).into())
    }

    fn accepted_subscription_filter(
        &self,
        requested: &SubscriptionFilter,
    ) -> Option<SubscriptionFilter> {
        Some(requested.clone())
    }

    async fn listen(&self, context: SubscriptionContext) -> Result<(), ErrorData> {
        context.sink().notify_tool_list_changed().await.unwrap();
        context.cancelled().await;
        Ok(())
    }
}

async fn tour(version: ProtocolVersion, connect: impl AsyncFnOnce(Program) -> Client) {
    let (events, mut happened) = mpsc::unbounded_channel();
    let client = connect(Program { version, events }).await;
    let mut notifications = client.notifications();

    let tools = client.exchange(Exchange::ListTools, "null".into()).await.unwrap();
    assert_eq!(parse(tools), json!({ "tools": [echo_tool()] }));
    let resources = client.exchange(Exchange::ListResources, "{}".into()).await.unwrap();
    assert_eq!(resources, r#"{"resources":[]}"#);

    let waiting = call(&client, r#"{"name":"wait"}"#);
    assert_eq!(happened.recv().await, Some("started"));
    let echo = call(&client, "{\"name\":\"echo\",\n\"arguments\":{\n\"text\":\"é\\n\"}}");
    let echo = parse(echo.await.unwrap().unwrap());
    assert_eq!((&echo["content"][0]["text"], echo.get("resultType")), (&json!("é\n"), None));
    assert_eq!(notifications.next().await.unwrap(), TOOLS_CHANGED);

    waiting.abort();
    assert_eq!(happened.recv().await, Some("cancelled"));
}

async fn on_stdio(program: Program) -> Client {
    let ((stdin, input), (output, stdout)) = (pipe().unwrap(), pipe().unwrap());
    tokio::spawn(async { program.serve((input, output)).await.ok()?.waiting().await.ok() });
    Client::stdio(stdout, stdin, |print| panic!("{}", print.escape_ascii()))
}

async fn on_http(program: Program) -> Client {
    let (listener, address) = loopback().await;
    let service = StreamableHttpService::new(
        move || Ok(program.clone()),
        Arc::new(LocalSessionManager::default()),
        StreamableHttpServerConfig::default(),
    );
    spawn_local(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let service = service.clone();
            spawn_local(async move {
                let service = &service;
                let handle = |request| async { Ok::<_, Infallible>(service.handle(request).await) };
                http1::Builder::new()
                    .serve_connection(TokioIo::new(stream), service_fn(handle))
                    .await
            });
        }
    });
    Client::http(address, "/mcp")
}

#[actix_rt::test]
async fn an_old_server_is_called_on_stdio() {
    tour(ProtocolVersion::V_2025_06_18, on_stdio).await;
}

#[actix_rt::test]
async fn a_new_server_that_exits_at_the_old_handshake_is_called_on_stdio_at_its_second_start() {
    tour(ProtocolVersion::V_2026_07_28, async |program| {
        let first = on_stdio(program.clone()).await;
        assert_eq!(call(&first, "{}").await.unwrap().unwrap_err().code, McpError::UNDELIVERED);
        assert!(first.ended_at_old_handshake());
        let second = on_stdio(program).await;
        second.inherit(&first);
        second
    })
    .await;
}

#[actix_rt::test]
async fn an_old_server_is_called_on_http() {
    tour(ProtocolVersion::V_2025_11_25, on_http).await;
}

#[actix_rt::test]
async fn a_new_server_is_called_on_http() {
    tour(ProtocolVersion::V_2026_07_28, on_http).await;
}
