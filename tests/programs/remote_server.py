"""A remote MCP server with the habits that a client must cope with. It prints its port, and then
each session that is ended with DELETE.

`/sse` is Streamable HTTP, whatever its name says, and `/mcp` is HTTP+SSE. A call answers with its
session and the number of calls so far. Each stream starts with a wrong answer under another event name.
"""

import itertools
import json
import queue
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

session_numbers, call_numbers = itertools.count(1), itertools.count(1)
sessions: set[str] = set()
unsent: dict[str, str] = {}
old_stream: queue.SimpleQueue[str] = queue.SimpleQueue()


def events(request: Any, session: str) -> str:
    match request["method"]:
        case "initialize":
            result: Any = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}}
        case "tools/list":
            result = {"tools": []}
        case "tools/call":
            result = {"content": [{"type": "text", "text": f"{session} call {next(call_numbers)}"}]}
        case _:
            result = {}
    wrong, right = (json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": it}) for it in ({}, result))
    return f"event: audit\ndata: {wrong}\n\nevent: message\ndata: {right}\n\n"


class Handler(BaseHTTPRequestHandler):
    def reply(self, status: int, body: str = "", session: str = "") -> None:
        self.send_response(status)
        self.send_header("Content-Type", "text/event-stream" if status == 200 else "text/plain")
        if session:
            self.send_header("Mcp-Session-Id", session)
        self.end_headers()
        self.wfile.write(body.encode())

    def do_GET(self) -> None:
        if self.path == "/mcp":
            self.reply(200, "event: hello\ndata: /nowhere\n\nevent: endpoint\ndata: /post\n\n")
            while True:
                self.wfile.write(old_stream.get().encode())
        rest = unsent.pop(self.headers.get("Last-Event-ID", ""), "")
        self.reply(200 if rest else 405, rest)

    def do_DELETE(self) -> None:
        print("ended", self.headers["Mcp-Session-Id"], flush=True)
        self.reply(204)

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        session, tool = self.headers["Mcp-Session-Id"], request.get("params", {}).get("name")
        if self.path == "/mcp":
            self.reply(405)
        elif "id" not in request:
            self.reply(202)
        elif self.path == "/post":
            old_stream.put(events(request, "old"))
            self.reply(202)
        elif request["method"] == "initialize":
            sessions.add(session := f"s{next(session_numbers)}")
            self.reply(200, events(request, session), session)
        elif session not in sessions or tool == "refuse":
            self.reply(400, "Bad Request")
        elif tool == "hang_up":
            unsent["7"] = events(request, session)
            self.reply(200, "id: 7\nretry: 10\ndata:\n\nid: 8\ndata: {")
        else:
            if tool == "forget":
                sessions.clear()
            self.reply(200, events(request, session))


server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
print(server.server_port, flush=True)
server.serve_forever()
