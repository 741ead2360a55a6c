//! rmcp's client against each front, in each generation.

use purser_mcp::front;
use purser_wire::payload::mcp::McpError;
use purser_wire::tags::Exchange;
use rmcp::model::{
    CallToolRequestParams, ProtocolVersion, ReadResourceRequestParams, ServerNotification,
    SubscriptionFilter,
};
use rmcp::service::{ClientLifecycleMode, ClientServiceExt, NotificationContext};
use rmcp::transport::{IntoTransport, StreamableHttpClientTransport};
use rmcp::{ClientHandler, RoleClient, ServiceError};
use serde_json::json;
use tokio::net::{TcpStream, UnixListener};
use tokio::sync::mpsc;
use tokio::task::spawn_local;

use crate::support::{MockControl, TOOLS_CHANGED, http_front, mock_server, parse};

struct Watcher(mpsc::UnboundedSender<()>);

impl ClientHandler for Watcher {
    async fn on_tool_list_changed(&self, _: NotificationContext<RoleClient>) {
        self.0.send(()).ok();
    }
}

fn new_generation() -> ClientLifecycleMode {
    ClientLifecycleMode::Discover { preferred_versions: vec![ProtocolVersion::V_2026_07_28] }
}

async fn tour<E: std::error::Error + Send + Sync + 'static, A>(
    transport: impl IntoTransport<RoleClient, E, A>,
    lifecycle: ClientLifecycleMode,
    mut server: MockControl,
) {
    let old = matches!(lifecycle, ClientLifecycleMode::Initialize);
    let (changed, mut changes) = mpsc::unbounded_channel();
    let client = Watcher(changed).serve_with_lifecycle(transport, lifecycle).await.unwrap();

    let (tools, ()) = tokio::join!(client.list_all_tools(), async {
        let asked = server.asked().await;
        assert_eq!(asked.exchange, Exchange::ListTools);
        asked.reply(r#"{"tools":[{"name":"héllo","inputSchema":{"type":"object"}}]}"#);
    });
    assert_eq!(tools.unwrap()[0].name, "héllo");

    let arguments = json!({ "a": 1 }).as_object().unwrap().clone();
    let request = CallToolRequestParams::new("héllo").with_arguments(arguments);
    let (result, ()) = tokio::join!(client.call_tool(request), async {
        let asked = server.asked().await;
        assert_eq!(parse(&asked.params)["arguments"], json!({ "a": 1 }));
        assert!(!parse(&asked.params).to_string().contains("io.modelcontextprotocol/"));
        asked.reply("{\n \"content\": [\r\n{\"type\":\"text\",\"text\":\"hi\"}]\n}");
    });
    assert_eq!(json!(result.unwrap().content)[0]["text"], "hi");

    let (resources, ()) = tokio::join!(client.list_all_resources(), async {
        server.asked().await.reply(r#"{"resources":[{"uri":"a:b","name":"b"}]}"#);
    });
    assert_eq!(resources.unwrap()[0].uri, "a:b");

    let (templates, ()) = tokio::join!(client.list_all_resource_templates(), async {
        server.asked().await.reply(r#"{"resourceTemplates":[{"uriTemplate":"a:{b}","name":"b"}]}"#);
    });
    assert_eq!(json!(templates.unwrap())[0]["uriTemplate"], "a:{b}");

    let (missing, ()) =
        tokio::join!(client.read_resource(ReadResourceRequestParams::new("a:c")), async {
            server.asked().await.answer.send(Err(McpError::new(-32002, "no such"))).unwrap();
        });
    let Err(ServiceError::McpError(missing)) = missing else { panic!("{missing:?}") };
    assert_eq!(missing.code.0, if old { -32002 } else { -32602 });

    if old {
        let subscriber = server.subscriber().await;
        subscriber.send(TOOLS_CHANGED.into()).unwrap();
        changes.recv().await.unwrap();
    } else {
        let filter: SubscriptionFilter =
            serde_json::from_value(json!({ "toolsListChanged": true })).unwrap();
        let mut subscription = client.listen(filter).await.unwrap();
        let subscriber = server.subscriber().await;
        subscriber.send(r#"{"method":"notifications/resources/list_changed"}"#.into()).unwrap();
        subscriber.send(TOOLS_CHANGED.into()).unwrap();
        let change = subscription.next().await.unwrap();
        assert!(matches!(change, Some(ServerNotification::ToolListChangedNotification(_))));
        subscription.cancel().await.unwrap();
        subscriber.closed().await;
    }
}

async fn over_stdio(lifecycle: ClientLifecycleMode) {
    let (server, mock) = mock_server();
    let (near, far) = tokio::io::duplex(4096);
    let (input, output) = tokio::io::split(far);
    spawn_local(front::serve_stdio(server, Box::new(input), Box::new(output)));
    tour(near, lifecycle, mock).await;
}

/// rmcp's lighter HTTP client dials only Unix sockets, so one is joined to the front's port.
async fn over_http(lifecycle: ClientLifecycleMode) {
    let (server, mock) = mock_server();
    let (address, _front) = http_front(server).await;
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("socket");
    let listener = UnixListener::bind(&path).unwrap();
    spawn_local(async move {
        while let Ok((mut near, _)) = listener.accept().await {
            let mut far = TcpStream::connect(address).await.unwrap();
            spawn_local(async move { tokio::io::copy_bidirectional(&mut near, &mut far).await });
        }
    });
    let transport = StreamableHttpClientTransport::from_unix_socket(
        path.to_str().unwrap(),
        "http://localhost/mcp",
    );
    tour(transport, lifecycle, mock).await;
}

#[actix_rt::test]
async fn an_old_client_is_served_on_stdio() {
    over_stdio(ClientLifecycleMode::Initialize).await;
}

#[actix_rt::test]
async fn a_new_client_is_served_on_stdio() {
    over_stdio(new_generation()).await;
}

#[actix_rt::test]
async fn an_old_client_is_served_on_http() {
    over_http(ClientLifecycleMode::Initialize).await;
}

#[actix_rt::test]
async fn a_new_client_is_served_on_http() {
    over_http(new_generation()).await;
}
