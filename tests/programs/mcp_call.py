"""A stock agent. Its message is `list`, or a tool's name and optional JSON arguments.

It asks the merged endpoint, prints the names or the result's text, and fails on an error.
"""

import json
import os
import sys
import urllib.error
import urllib.request

from toolbox import Json, Refusal


def request(method: str, params: Json) -> Json:
    body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}).encode()
    headers = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}
    url = os.environ.get("PURSER_MCP_URL", "http://127.0.0.1:80/mcp")
    try:
        text = urllib.request.urlopen(urllib.request.Request(url, body, headers)).read().decode()
    except urllib.error.HTTPError as error:
        text = error.read().decode()
    events = [line[5:] for line in text.splitlines() if line.startswith("data:")]
    answer = json.loads(events[-1] if events else text)
    if "error" in answer:
        raise Refusal(answer["error"]["message"])
    return answer["result"]


def ask(message: str) -> str:
    name, _, arguments = message.strip().partition(" ")
    if name == "list":
        return " ".join(tool["name"] for tool in request("tools/list", {})["tools"])
    result = request("tools/call", {"name": name, "arguments": json.loads(arguments or "{}")})
    return "".join(block["text"] for block in result["content"])


if __name__ == "__main__":
    try:
        print(ask(sys.stdin.read()), end="")
    except Refusal as refusal:
        sys.exit(str(refusal))
