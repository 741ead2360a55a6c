"""A remote MCP server and its OAuth issuer, on one port of loopback.

    protected_server.py [CERTIFICATE KEY]

It prints its port, and then each grant, each revocation, and each token that is sent to `/other`.
`/authorize` agrees at once, and numbers the accounts. `/mcp` wants a token for everything, and
`/open` only for calls. The tool `write` wants that scope, and `echo` repeats the token. After the
tool `expire` the access token is refused, and after `ban` the refresh token too. A refresh token
works once.
"""

import base64
import hashlib
import itertools
import json
import ssl
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

Form = dict[str, str]

accounts, serials = itertools.count(1), itertools.count(1)
# Each code and token, with the query of the request that it was granted to.
granted: dict[str, Form] = {}


def issue(kind: str, grant: Form) -> str:
    granted[token := f"{kind}-value-{next(serials)}"] = grant
    return token


def is_verified(form: Form, grant: Form) -> bool:
    digest = hashlib.sha256(form.get("code_verifier", "").encode()).digest()
    return base64.urlsafe_b64encode(digest).decode().rstrip("=") == grant["code_challenge"]


class Handler(BaseHTTPRequestHandler):
    def reply(self, status: int, body: Any = None, *header: str) -> None:
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        if header:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(b"" if body is None else json.dumps(body).encode())

    def do_GET(self) -> None:
        url = urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        if url.path == "/.well-known/oauth-protected-resource":
            self.reply(200, {"resource": ORIGIN, "authorization_servers": [ORIGIN], "scopes_supported": ["read"]})
        elif url.path == "/.well-known/oauth-authorization-server":
            paths = {"authorization": "authorize", "token": "token", "registration": "register", "revocation": "revoke"}
            endpoints = {f"{name}_endpoint": f"{ORIGIN}/{path}" for name, path in paths.items()}
            self.reply(200, {"issuer": ORIGIN, "code_challenge_methods_supported": ["S256"], **endpoints})
        elif url.path == "/authorize":
            code = issue("code", {**query, "account": f"user{next(accounts)}"})
            answer = {"error": "access_denied"} if "deny" in query else {"code": code}
            self.reply(302, None, "Location", f"{query['redirect_uri']}?{urlencode({**answer, 'state': query['state']})}")
        else:
            self.reply(405)

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"])).decode()
        if self.path == "/register":
            self.reply(201, {**json.loads(body), "client_id": "registered"})
        elif self.path == "/token":
            self.token(dict(parse_qsl(body)))
        elif self.path == "/revoke":
            print("revoked", granted.pop(dict(parse_qsl(body))["token"], {}).get("account"), flush=True)
            self.reply(200)
        else:
            self.mcp(json.loads(body))

    def token(self, form: Form) -> None:
        kind, grant = form["grant_type"], granted.pop(form.get("code") or form.get("refresh_token", ""), None)
        if kind == "client_credentials" and self.headers["Authorization"] == "Basic " + base64.b64encode(b"robot:a%2Bb").decode():
            grant = {**form, "account": "robot"}
        if not grant or form["resource"] != ORIGIN or ("code" in form and not is_verified(form, grant)):
            return self.reply(400, {"error": "invalid_grant"})
        print(kind, flush=True)
        refresh = {} if kind == "client_credentials" else {"refresh_token": issue("refresh", grant)}
        self.reply(200, {"access_token": issue("access", grant), "token_type": "Bearer", "expires_in": 3600, **refresh})

    def mcp(self, request: Any) -> None:
        token, tool = self.headers.get("Authorization", "")[7:], request.get("params", {}).get("name")
        grant = granted.get(token)
        if self.path == "/other" and token:
            print("leaked", token, flush=True)
        if not grant and (tool or self.path != "/open"):
            return self.reply(401, None, "WWW-Authenticate", "Bearer")
        if grant and tool == "write" and "write" not in grant["scope"]:
            return self.reply(403, None, "WWW-Authenticate", 'Bearer error="insufficient_scope", scope="write"')
        if "id" not in request:
            return self.reply(202)
        for other in [it for it in granted if granted[it] is grant and (tool == "ban" or (tool, it) == ("expire", token))]:
            del granted[other]
        result: Any = {}
        if request["method"] == "initialize":
            result = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}}
        elif request["method"] == "tools/list":
            result = {"tools": [{"name": "whoami", "inputSchema": {"type": "object"}}]}
        elif grant:
            text = token if tool == "echo" else f"{grant['account']} may {grant['scope']}"
            result = {"content": [{"type": "text", "text": text}]}
        self.reply(200, {"jsonrpc": "2.0", "id": request["id"], "result": result})


server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
if sys.argv[1:]:
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(*sys.argv[1:])
    server.socket = tls.wrap_socket(server.socket, server_side=True)
ORIGIN = f"{'https' if sys.argv[1:] else 'http'}://localhost:{server.server_port}"
print(server.server_port, flush=True)
server.serve_forever()
