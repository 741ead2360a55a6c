"""A stock MCP server that asks for its roots at its start. Its tool `roots` returns what it knows.

With `follow`, it asks again whenever they change. With `wait`, it reads on only for the answer.
"""

import json
import sys
from typing import Any


def send(**message: Any) -> None:
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def main() -> None:
    known, changes, waiting = "none", 0, []
    for line in sys.stdin:
        message = json.loads(line)
        method = message.get("method")
        changes += method == "notifications/roots/list_changed"
        if method == "notifications/initialized" or (
            method == "notifications/roots/list_changed" and "follow" in sys.argv
        ):
            send(id="roots", method="roots/list")
        elif method is None:
            known = " ".join(root["uri"] for root in message.get("result", {}).get("roots", []))
        elif "id" in message:
            waiting.append(message)
        while waiting and (known != "none" or "wait" not in sys.argv or method == "initialize"):
            request = waiting.pop(0)
            results = {
                "initialize": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}},
                "tools/list": {"tools": [{"name": "roots", "inputSchema": {"type": "object"}}]},
                "tools/call": {"content": [{"type": "text", "text": f"[{known}] {changes}"}]},
            }
            send(id=request["id"], result=results.get(request["method"], {}))


if __name__ == "__main__":
    main()
