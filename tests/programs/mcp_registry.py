"""The MCP registry's API on loopback, for the entries in the JSON file that its argument names.

Like the real one, it searches only in names, lists old versions unless told otherwise, and calls a
deprecated or deleted version the latest. It prints its address.
"""

import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit

ENTRIES = [
    {
        "server": server,
        "_meta": {
            "io.modelcontextprotocol.registry/official": {"status": server.pop("status", "active")}
        },
    }
    for server in json.loads(Path(sys.argv[1]).read_text())
]
LATEST = {entry["server"]["name"]: entry for entry in ENTRIES}


def page(query: dict[str, str]) -> dict[str, object]:
    entries = LATEST.values() if query.get("version") == "latest" else ENTRIES
    found = [it for it in entries if query.get("search", "").lower() in it["server"]["name"].lower()]
    start = int(query.get("cursor", "a/b:0").split(":")[1])
    end = start + min(int(query.get("limit", 30)), 100)
    metadata = {"nextCursor": f"a/b:{end}"} if end < len(found) else {}
    return {"servers": found[start:end], "metadata": metadata}


class Registry(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        url = urlsplit(self.path)
        match url.path.split("/"):
            case ["", "v0.1", "servers"]:
                answer = page(dict(parse_qsl(url.query)))
            case ["", "v0.1", "servers", name, "versions", "latest"] if unquote(name) in LATEST:
                answer = LATEST[unquote(name)]
            case _:
                return self.send_error(404)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())


server = ThreadingHTTPServer(("127.0.0.1", 0), Registry)
print(f"http://127.0.0.1:{server.server_port}", flush=True)
server.serve_forever()
