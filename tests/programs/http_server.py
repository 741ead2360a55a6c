"""A stock MCP server on Streamable HTTP at `$PORT`, with the tools of `toolbox.py`."""

import json
import os
from collections.abc import Iterable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from toolbox import Json, Toolbox


class Handler(BaseHTTPRequestHandler):
    """Gives `POST /a/b` to the method `post_a_b`."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    toolbox = Toolbox()

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if route := getattr(self, "post" + self.path.replace("/", "_"), None):
            route(body)
        else:
            self.answer({"kind": "missing"}, 404)

    def do_GET(self) -> None:
        self.answer({}, 405)

    def post_mcp(self, message: Json) -> None:
        sent: list[Json] = []
        self.toolbox.handle(message, sent.append)
        if len(sent) > 1:
            self.stream(sent)
        else:
            self.answer(*((sent[0], 200) if sent else ("", 202)))

    def answer(self, body: Any, status: int = 200) -> None:
        """Sends a string as it is, and anything else as JSON."""
        data = (body if isinstance(body, str) else json.dumps(body)).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def stream(self, events: Iterable[Json]) -> None:
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for event in events:
            data = f"data: {json.dumps(event)}\n\n".encode()
            self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
        self.wfile.write(b"0\r\n\r\n")

    def log_message(self, *_: Any) -> None:
        pass


def serve(handler: type[Handler]) -> None:
    ThreadingHTTPServer.request_queue_size = 1024
    ThreadingHTTPServer(("127.0.0.1", int(os.environ.get("PORT", "8080"))), handler).serve_forever()


if __name__ == "__main__":
    serve(Handler)
