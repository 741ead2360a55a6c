"""An OAuth issuer and its API, on loopback. A refresh token that is used twice revokes its login.

A token is KIND.LOGIN.COUNT.S3CRET, and a login starts at 0. It prints its port, and then a line for
each event. It reads these commands from standard input, and prints `done` after each:

    expire      the access tokens so far stop working
    hold        answers of the token endpoint wait, after the old token is spent
    release     they go on
    drop        they end with no answer
    revoke      every login so far stops working
"""

import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qsl

counts: dict[str, int | None] = {}
expired: set[tuple[str, int | None]] = set()
lock = threading.Lock()
released = threading.Event()
released.set()
drops = threading.Event()


def say(line: str) -> None:
    sys.stdout.write(f"{line}\n")
    sys.stdout.flush()


def read(token: str, kind: str) -> tuple[str, int] | None:
    match token.split("."):
        case [named, login, count, "S3CRET"] if named == kind:
            counts.setdefault(login, 0)
            return login, int(count)
    return None


def grant(fields: dict[str, str]) -> tuple[int, Any]:
    if (
        fields.get("client_id", "client") != "client"
        or fields.get("client_secret", "S3CRET") != "S3CRET"
    ):
        return 400, {"error": "invalid_grant"}
    if fields.get("grant_type") == "authorization_code":
        login, count = fields["code"], -1
    elif token := read(fields.get("refresh_token", ""), "refresh"):
        login, count = token
        if counts[login] != count:
            counts[login] = None
            say(f"refused {login}.{count}")
            return 400, {"error": "invalid_grant", "error_description": str(fields)}
    else:
        return 400, {"error": "invalid_request"}
    counts[login] = count + 1
    say(f"issued {login}.{count + 1} scope={fields.get('scope')}")
    tokens = {
        f"{it}_token": f"{it}.{login}.{count + 1}.S3CRET"
        for it in ("access", "refresh")
    }
    return 200, tokens | {"token_type": "Bearer", "expires_in": 3600}


def call(path: str, token: str) -> tuple[int, Any]:
    login, count = read(token, "access") or ("", -1)
    if counts.get(login) != count or (login, count) in expired:
        return 401, {"error": "invalid_token"}
    if path.endswith("/revoke"):
        counts[login] = None
    return 200, {"login": f"{login}.{count}", "echo": token}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        is_grant = self.path == "/oauth/token"
        with lock:
            if is_grant:
                status, answer = grant(
                    json.loads(body) if body[:1] == "{" else dict(parse_qsl(body))
                )
            else:
                status, answer = call(
                    self.path, self.headers.get("Authorization", "")[7:]
                )
        if is_grant and released.wait() and drops.is_set():
            return drops.clear()
        content = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST

    def log_message(self, *_: Any) -> None:
        pass


ThreadingHTTPServer.request_queue_size = 256
server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
threading.Thread(target=server.serve_forever, daemon=True).start()
say(str(server.server_port))
for line in sys.stdin:
    with lock:
        match line.strip():
            case "expire":
                expired.update(counts.items())
            case "hold":
                released.clear()
            case "release":
                released.set()
            case "drop":
                drops.set()
                released.set()
            case "revoke":
                counts.update(dict.fromkeys(counts))
    say("done")
