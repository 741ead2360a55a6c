"""A stock MCP server on stdio that makes requests of its client, lists in pages, and has awkward names.

Its resources are `$SCHEME://a` and the template `$SCHEME://files/{name}`. `$EXTRA` is a JSON object
with more items for its lists, in which `HALF` stands for half of an emoji.
"""

import json
import os
import queue
import sys
import threading
import uuid
from typing import Any

from toolbox import Json, log, wait_for

SCHEME = os.environ.get("SCHEME", "quirk")
HALF = "\ud83d"
EXTRA = json.loads(os.environ.get("EXTRA", "{}").replace("HALF", HALF))
AWKWARD = ["files/read all", "files.read all", "très_" + "long_" * 20]

tools = ["tell", "ask", "grow", "subscriptions", "flood", "hang_up", *AWKWARD]
prompts = ["greet"]
subscriptions: set[str] = set()
replies: dict[str, queue.SimpleQueue[Json]] = {}
writing = threading.Lock()


def send(**message: Any) -> None:
    with writing:
        print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def tell(token: Any, notifications: list[Json], until: str = "/") -> str:
    """Sends notifications, with `$TOKEN` as the call's progress token, and waits for a file."""
    for notification in notifications:
        text = json.dumps(notification).replace('"$TOKEN"', json.dumps(token))
        send(**json.loads(os.path.expandvars(text)))
    log(f"waiting for {until}")
    wait_for(until)
    return until


def ask(method: str, params: Json) -> str:
    """Makes a request of the client, and answers with the response."""
    name = uuid.uuid4().hex
    replies[name] = queue.SimpleQueue()
    send(id=name, method=method, params=json.loads(os.path.expandvars(json.dumps(params))))
    return json.dumps(replies[name].get())


def call(name: str, arguments: Json, token: Any) -> str:
    match name:
        case "tell":
            return tell(token, **arguments)
        case "ask":
            return ask(**arguments)
        case "grow":
            tools.append("grown")
            prompts.append("grown")
            send(method="notifications/tools/list_changed")
            send(method="notifications/prompts/list_changed")
        case "subscriptions":
            return " ".join(sorted(subscriptions))
        case "cut":
            return f"cut {HALF}"
        case "flood":
            return "x" * arguments["bytes"]
        case "hang_up":
            os.close(1)
            threading.Event().wait()
    return name


def answer(method: str, params: Json) -> Json:
    match method:
        case "initialize":
            offers = {"listChanged": True, "subscribe": True}
            return {
                "protocolVersion": params["protocolVersion"],
                "capabilities": dict.fromkeys(["tools", "prompts", "resources", "logging"], offers),
                "serverInfo": {"name": "quirky", "version": "1"},
                "instructions": "Mind the quirks.",
            }
        case "tools/list":
            # The last page points back at the second.
            start = int(params.get("cursor", 0))
            page = [{"name": name, "inputSchema": {"type": "object"}} for name in tools[start:][:2]]
            cursor = str(start + 2 if page else 2)
            return {"tools": page or EXTRA.get("tools", []), "nextCursor": cursor}
        case "tools/call" if params["name"] == "link":
            return {"content": [{"type": "resource_link", "name": "link", **params["arguments"]}]}
        case "tools/call":
            token = params.get("_meta", {}).get("progressToken")
            text = call(params["name"], params.get("arguments", {}), token)
            return {"content": [{"type": "text", "text": text}]}
        case "prompts/list":
            return {"prompts": [{"name": name} for name in prompts] + EXTRA.get("prompts", [])}
        case "resources/list":
            return {"resources": [{"uri": f"{SCHEME}://a", "name": "a"}, *EXTRA.get("resources", [])]}
        case "resources/templates/list":
            files = {"uriTemplate": f"{SCHEME}://files/{{name}}", "name": "files"}
            return {"resourceTemplates": [files]}
        case "resources/read":
            return {"contents": [{"uri": params["uri"], "text": os.environ.get("WHO", SCHEME)}]}
        case "resources/subscribe":
            subscriptions.add(params["uri"])
        case "resources/unsubscribe":
            subscriptions.discard(params["uri"])
    return {}


def handle(message: Json) -> None:
    if "method" not in message:
        replies[message["id"]].put(message)
    elif ((message.get("params") or {}).get("arguments") or {}).get("fails"):
        send(method="notifications/message", params={"level": "error", "data": f"cut {HALF}"})
        send(id=message["id"], error={"code": -32000, "message": f"cut {HALF}"})
    elif "id" in message:
        send(id=message["id"], result=answer(message["method"], message.get("params") or {}))


if __name__ == "__main__":
    wait_for(os.environ.get("START_AFTER", "/"))
    for line in sys.stdin.buffer:
        threading.Thread(target=handle, args=(json.loads(line),), daemon=True).start()
