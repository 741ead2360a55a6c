"""A stand-in for the APIs of OpenAI, Anthropic and Google, with a model that does as it is told.

    model.py KEY [CERTIFICATE PRIVATE_KEY]

With a certificate it serves HTTPS on port 443 of every address, and otherwise HTTP on loopback.
It prints its port, and then a line for each request. A request without the key is refused as the
real API refuses it. The model obeys the last order among the user's messages:

    ORDER run COMMAND    runs it with the agent's own shell tool, and answers with its output
    ORDER call NAME JSON calls the MCP tool whose name ends in NAME, and answers with its result
    ORDER recall         answers with the earlier orders of this conversation
    ORDER say TEXT       answers with the text

It also stands in for GitHub's MCP server at /mcp/, and for an issuer at /v1/oauth/token that takes
the refresh token refresh-token-number-0 once, and gives KEY as the access token.
"""

import json
import re
import ssl
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

Json = dict[str, Any]


@dataclass
class Call:
    name: str
    arguments: Json


def orders(texts: list[str]) -> list[str]:
    return [order for text in texts for order in re.findall(r"ORDER (.*)", text)]


def decide(given: list[str], result: str | None, shell: Call, tools: list[str]) -> str | Call:
    """`result` is that of a tool call since the last order."""
    if not given or not tools:
        return "A title"
    verb, _, rest = given[-1].partition(" ")
    if result is not None:
        return f"The tool said: {result}"
    if verb == "run":
        return Call(shell.name, {key: value or rest for key, value in shell.arguments.items()})
    if verb == "call":
        name, _, arguments = rest.partition(" ")
        found = [tool for tool in tools if tool.endswith(name)]
        if not found and "ToolSearch" in tools:
            # Claude Code offers an MCP tool only after a search for it.
            return Call("ToolSearch", {"query": name, "max_results": 1})
        return Call(found[0], json.loads(arguments)) if found else f"I have only {tools}"
    return f"Earlier: {json.dumps(given[:-1])}" if verb == "recall" else rest


def text_of(content: Any) -> str:
    if isinstance(content, list):
        return "\n".join(part.get("text", "") for part in content)
    return content if isinstance(content, str) else json.dumps(content)


def anthropic(request: Json) -> Iterator[Json]:
    given: list[str] = []
    result = None
    for message in request["messages"]:
        if message["role"] != "user":
            continue
        blocks = message["content"] if isinstance(message["content"], list) else []
        if new := orders([text_of(message["content"])]):
            given, result = given + new, None
        elif results := [it for it in blocks if it["type"] == "tool_result"]:
            is_search = "tool_reference" in json.dumps(results[-1])
            result = None if is_search else text_of(results[-1]["content"])
    tools = [tool["name"] for tool in request.get("tools", [])]
    shell = Call("Bash" if "Bash" in tools else "bash", {"command": None, "description": "Run"})
    answer, identity = decide(given, result, shell, tools), f"msg_{len(request['messages'])}"
    if isinstance(answer, Call):
        block = {"type": "tool_use", "id": f"toolu_{identity}", "name": answer.name, "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(answer.arguments)}
    else:
        block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": answer}
    usage = {"input_tokens": 10, "output_tokens": 10}
    start = {"id": identity, "type": "message", "role": "assistant", "content": [], "usage": usage}
    yield {"type": "message_start", "message": start | {"model": request["model"]}}
    yield {"type": "content_block_start", "index": 0, "content_block": block}
    yield {"type": "content_block_delta", "index": 0, "delta": delta}
    yield {"type": "content_block_stop", "index": 0}
    stop = "tool_use" if isinstance(answer, Call) else "end_turn"
    yield {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": usage}
    yield {"type": "message_stop"}


def openai(request: Json) -> Iterator[Json]:
    given: list[str] = []
    result = None
    for item in request["input"]:
        if item.get("role") == "user" and (new := orders([text_of(item["content"])])):
            given, result = given + new, None
        elif item.get("type", "").endswith("call_output"):
            result = text_of(item["output"])
    # Codex offers one tool, which runs JavaScript. That code finds and calls the others.
    has_tools = any(item.get("type") == "additional_tools" for item in request["input"])
    tools = [word for order in given for word in order.split()[1:2]] + ["exec_command"]
    answer = decide(given, result, Call("exec_command", {"cmd": None}), tools if has_tools else [])
    identity = str(len(request["input"]))
    if isinstance(answer, Call):
        tool = f"ALL_TOOLS.find(tool => tool.name.endsWith({json.dumps(answer.name)})).name"
        item = {"type": "custom_tool_call", "call_id": f"call_{identity}", "name": "exec"}
        item["input"] = f"text(await tools[{tool}]({json.dumps(answer.arguments)}))"
    else:
        item = {"type": "message", "role": "assistant", "id": f"msg_{identity}"}
        item["content"] = [{"type": "output_text", "text": answer}]
    yield {"type": "response.created", "response": {"id": f"resp_{identity}"}}
    yield {"type": "response.output_item.done", "item": item}
    yield {"type": "response.completed", "response": {"id": f"resp_{identity}"}}


def google(request: Json) -> Iterator[Json]:
    given: list[str] = []
    result = None
    for part in (part for it in request["contents"] if it["role"] == "user" for part in it["parts"]):
        if new := orders([part.get("text", "")]):
            given, result = given + new, None
        elif "functionResponse" in part:
            result = json.dumps(part["functionResponse"]["response"])
    tools = [it["name"] for tool in request.get("tools", []) for it in tool["functionDeclarations"]]
    answer = decide(given, result, Call("run_shell_command", {"command": None}), tools)
    if request.get("generationConfig", {}).get("responseMimeType") == "application/json":
        # Gemini CLI first asks which model should take the message.
        answer = json.dumps({"complexity_reasoning": "", "complexity_score": 1})
    if isinstance(answer, Call):
        part = {"functionCall": {"name": answer.name, "args": answer.arguments}}
    else:
        part = {"text": answer}
    yield {"candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}]}


def github(request: Json) -> tuple[int, str]:
    server = {"capabilities": {"tools": {}}, "serverInfo": {"name": "github", "version": "1"}}
    result = {
        "initialize": server | {"protocolVersion": "2025-06-18"},
        "tools/list": {"tools": [{"name": "list_issues", "inputSchema": {"type": "object"}}]},
        "tools/call": {"content": [{"type": "text", "text": "The first issue"}]},
    }.get(request["method"])
    if "id" not in request:
        return 202, ""
    answer = {"result": result} if result else {"error": {"code": -32601, "message": "Unknown"}}
    return 200, json.dumps({"jsonrpc": "2.0", "id": request["id"]} | answer)


def refresh(request: Json) -> tuple[int, str]:
    if unspent.pop(request["refresh_token"], None) is None:
        return 400, json.dumps({"error": "invalid_grant"})
    tokens = {"access_token": sys.argv[1], "refresh_token": "refresh-token-number-1"}
    return 200, json.dumps(tokens | {"expires_in": 28800, "scope": "user:inference"})


unspent = {"refresh-token-number-0": True}


class Api(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def send(self, status: int, body: str, kind: str = "application/json") -> None:
        sys.stdout.write(f"{status} {self.command} {self.headers['Host']}{self.path}\n")
        sys.stdout.flush()
        self.send_response_only(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body.encode())))
        self.end_headers()
        self.wfile.write(body.encode())

    def do_GET(self) -> None:
        self.send(426 if self.headers["Upgrade"] else 405 if self.path == "/mcp/" else 404, "{}")

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"])).decode()
        request, path = json.loads(body), self.path.partition("?")[0]
        if sys.argv[1] in body:
            print("the key is in the body", flush=True)
        if path == "/v1/oauth/token":
            return self.send(*refresh(request))
        names = ["Authorization", "x-api-key", "x-goog-api-key"]
        key = next((self.headers[it].removeprefix("Bearer ") for it in names if self.headers[it]), "")
        is_google = "/models/" in path
        if key != sys.argv[1]:
            # Like OpenAI's, the error quotes the key.
            error = {"type": "authentication_error", "message": f"Incorrect API key: {key}"}
            return self.send(400 if is_google else 401, json.dumps({"type": "error", "error": error}))
        if path == "/mcp/":
            return self.send(*github(request))
        if path.endswith(":generateContent"):
            return self.send(200, json.dumps(next(google(request))))
        model = google if is_google else {"messages": anthropic, "responses": openai}.get(path.split("/")[-1])
        if model is None:
            return self.send(404, "{}")
        events = [
            (f"event: {event['type']}\n" if "type" in event else "") + f"data: {json.dumps(event)}\n\n"
            for event in model(request)
        ]
        self.send(200, "".join(events), "text/event-stream")


ThreadingHTTPServer.request_queue_size = 128
server = ThreadingHTTPServer(("", 443) if len(sys.argv) > 2 else ("127.0.0.1", 0), Api)
if len(sys.argv) > 2:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(sys.argv[2], sys.argv[3])
    server.socket = context.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
print(server.server_port, flush=True)
server.serve_forever()
