"""Stand-ins for the servers' services, for npm's registry and for Playwright's downloads.

Arguments: the address, a PEM file with the key and the certificate for port 443, and the ports.
"""

import base64
import io
import json
import ssl
import sys
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from catalog import SERVERS
from prepare import CACHE


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        is_json = body.startswith(b"{")
        status, reply = self.reply(self.headers["Host"] + self.path, is_json and json.loads(body))
        if isinstance(reply, str):
            kind, data = "text/html; charset=utf-8", reply.encode()
        elif isinstance(reply, bytes):
            kind, data = "application/octet-stream", reply
        else:
            kind, data = "application/json", json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_POST = do_GET

    def reply(self, url: str, request: Any) -> tuple[int, Any]:
        for server in SERVERS:
            for start, reply in server.service.items():
                if not url.startswith(start) or url.endswith("/robots.txt"):
                    continue
                if server.key not in self.credentials():
                    return 401, {"message": "the key is missing or wrong"}
                reply = reply(request) if callable(reply) else reply
                return (
                    (405 if self.command == "GET" else 202, b"") if reply is None else (200, reply)
                )
        if self.path.endswith(".zip"):
            name = "ffmpeg" if "ffmpeg" in self.path else "chromium"
            return 200, (CACHE / f"chromium/{name}.zip").read_bytes()
        if "npm" in self.headers.get("User-Agent", ""):
            return npm_registry(self.headers["Host"], unquote(self.path[1:]))
        return 404, {}

    def credentials(self) -> str:
        """Services take a key in a header or in the URL."""
        scheme, _, value = self.headers.get("Authorization", "").partition(" ")
        basic = base64.b64decode(value).decode() if scheme == "Basic" else ""
        return f"{self.path} {self.headers} {basic}"


def npm_registry(host: str, path: str) -> tuple[int, Any]:
    """Serves the packages of the fixture `readability`."""
    root = CACHE / "readability"
    folders = json.loads((root / "package-lock.json").read_text())["packages"]
    if path.removesuffix(".tgz") in folders and path:
        packed = io.BytesIO()
        with tarfile.open(fileobj=packed, mode="w:gz", compresslevel=1) as archive:
            own = lambda member: None if "/node_modules" in member.name else member
            archive.add(root / path.removesuffix(".tgz"), "package", filter=own)
        return 200, packed.getvalue()
    versions = {}
    for folder in filter(lambda it: it.endswith(f"node_modules/{path}"), folders):
        manifest = json.loads((root / folder / "package.json").read_text())
        versions[manifest["version"]] = manifest | {
            "dist": {"tarball": f"https://{host}/{folder}.tgz"}
        }
    return 200 if versions else 404, {"name": path, "versions": versions}


def listen(address: str, identity: Path, port: int) -> None:
    server = ThreadingHTTPServer((address, port), Handler)
    if port == 443:
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(identity)
        server.socket = tls.wrap_socket(
            server.socket, server_side=True, do_handshake_on_connect=False
        )
    threading.Thread(target=server.serve_forever).start()


if __name__ == "__main__":
    for number in sys.argv[3:]:
        listen(sys.argv[1], Path(sys.argv[2]), int(number))
    print("ready", flush=True)
    threading.Event().wait()
