"""The tools of the test servers, as an MCP server with no transport. Each answers with one text."""

import os
import socket
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

Json = dict[str, Any]
Send = Callable[[Json], None]

INSTANCE = uuid.uuid4().hex

# Calls that overlap must not replace the same value twice.
ROTATION = threading.Lock()


class Refusal(Exception):
    """Becomes a JSON-RPC error."""


class Mishap(Exception):
    """Becomes a result with `isError`."""


def log(text: str) -> None:
    os.write(2, f"{text}\n".encode())


def wait_for(path: str, unless: threading.Event | None = None) -> None:
    while not os.path.exists(path) and not (unless and unless.is_set()):
        time.sleep(0.005)


class Call:
    """One call. Its public methods are the tools."""

    def __init__(self, secrets: Json, send: Send) -> None:
        self._secrets = secrets
        self._send = send
        self._cancelled = threading.Event()

    def echo(self, text: str = "") -> str:
        """Answers with the text."""
        return text

    def instance(self) -> str:
        """Answers with an id that is unique to this process."""
        return INSTANCE

    def sh(self, command: str) -> str:
        """Runs a shell command, and answers with its standard output."""
        done = subprocess.run(
            command, shell=True, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, check=False
        )
        return done.stdout.decode(errors="replace")

    def secret(self, name: str) -> Any:
        """Reads a secret: a native program's by name, else a variable or a file by its path."""
        if name.startswith("/"):
            return Path(name).read_text()
        return self._secrets[name] if name in self._secrets else os.environ[name]

    def rotate(self, name: str, value: Any = None, issuer: int | None = None) -> Any:
        """Replaces a secret, by default with its last number incremented. Answers with the old one,
        after spending it at the issuer's port if there is one."""
        with ROTATION:
            old = self.secret(name)
            if value is None:
                stem = old.rstrip("0123456789")
                value = f"{stem}{int(old[len(stem) :] or 0) + 1}"
            if name.startswith("/"):
                Path(f"{name}.new").write_text(value)
                os.replace(f"{name}.new", name)
            else:
                self._secrets[name] = value
        if issuer:
            with socket.create_connection(("127.0.0.1", issuer)) as connection:
                connection.sendall(f"{old}\n".encode())
                if not connection.recv(1):
                    raise Mishap("the issuer did not answer")
        return old

    def forget(self, name: str) -> str:
        """Makes a native program lose a secret."""
        del self._secrets[name]
        return ""

    def block(self, until: str = "/never") -> str:
        """Logs `blocked`, and waits for a file to exist or for a cancel, which it logs."""
        log("blocked")
        wait_for(until, self._cancelled)
        if self._cancelled.is_set():
            log("cancelled")
        return "released"

    def print(self, text: str, times: int = 1, stream: int = 2) -> str:
        """Prints a line on descriptor 1 or 2."""
        out = sys.stdout.buffer if stream == 1 else sys.stderr.buffer
        out.write(f"{text}\n".encode() * times)
        out.flush()
        return ""

    def notify(self, method: str = "notifications/tools/list_changed") -> str:
        """Sends a notification."""
        self._send({"jsonrpc": "2.0", "method": method})
        return ""

    def fail(self, text: str, in_result: bool = False) -> str:
        """Answers with a JSON-RPC error, or with a result that is an error."""
        raise Mishap(text) if in_result else Refusal(text)

    def exit(self, status: int = 0) -> str:
        """Ends the process with no answer."""
        log("exiting")
        os._exit(status)


TOOLS = [name for name in vars(Call) if not name.startswith("_")]


class Toolbox:
    def __init__(self) -> None:
        self.secrets: Json = {}
        self._calls: dict[Any, Call] = {}

    def handle(self, message: Json, send: Send) -> None:
        """Sends the response to one JSON-RPC message. It may block, and run on many threads."""
        params = message.get("params") or {}
        if message.get("method") == "notifications/cancelled":
            if call := self._calls.get(params["requestId"]):
                call._cancelled.set()
        elif "id" in message and "method" in message:
            send({"jsonrpc": "2.0", "id": message["id"], **self._answer(message, params, send)})

    def _answer(self, request: Json, params: Json, send: Send) -> Json:
        match request["method"]:
            case "initialize":
                return {
                    "result": {
                        "protocolVersion": params["protocolVersion"],
                        "capabilities": {"tools": {"listChanged": True}, "resources": {}},
                        "serverInfo": {"name": "toolbox", "version": "1"},
                    }
                }
            case "tools/list":
                tools = [{"name": name, "inputSchema": {"type": "object"}} for name in TOOLS]
                return {"result": {"tools": tools}}
            case "resources/list":
                return {"result": {"resources": [{"uri": "test:greeting", "name": "greeting"}]}}
            case "resources/read":
                return {"result": {"contents": [{"uri": params["uri"], "text": "hello"}]}}
            case "tools/call" if params["name"] in TOOLS:
                return self._call(request["id"], params, send)
        return {"error": {"code": -32601, "message": "no such method or tool"}}

    def _call(self, request_id: Any, params: Json, send: Send) -> Json:
        call = self._calls[request_id] = Call(self.secrets, send)
        try:
            text = getattr(call, params["name"])(**(params.get("arguments") or {}))
            return {"result": {"content": [{"type": "text", "text": str(text)}]}}
        except Mishap as error:
            return {"result": {"content": [{"type": "text", "text": str(error)}], "isError": True}}
        except (Refusal, OSError, KeyError, TypeError) as error:
            return {"error": {"code": -32000, "message": str(error), "data": [str(error)]}}
        finally:
            del self._calls[request_id]
