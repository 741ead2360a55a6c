"""What every native program answers: its registration, and the feed and collect of its secrets."""

import json
import os
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, ClassVar

Json = dict[str, Any]


class Program(BaseHTTPRequestHandler):
    declaration: ClassVar[Json] = {}
    arguments: ClassVar[Json] = {}
    secrets: ClassVar[Json] = {}

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        match self.path:
            case "/register":
                self.arguments.update(body["arguments"])
                self.answer(self.declaration)
            case "/secrets":
                self.secrets.update(body)
                self.answer({})
            case "/secrets/collect":
                self.answer({name: self.secrets[name] for name in body["names"]})
            case _:
                self.work(body)

    def work(self, body: Json) -> None:
        raise NotImplementedError

    def answer(self, body: Json, status: int = 200) -> None:
        encoded = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(encoded)))
        self.end_headers()
        self.wfile.write(encoded)

    def log_message(self, format: str, *args: object) -> None:
        """Keeps a line for each request out of `purser logs`."""

    @classmethod
    def serve(cls) -> None:
        ThreadingHTTPServer(("127.0.0.1", int(os.environ.get("PORT", "8080"))), cls).serve_forever()
