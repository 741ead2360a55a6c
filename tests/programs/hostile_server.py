"""A stock MCP server on stdio that misbehaves. It writes its JSON by hand, to nest it at will.

    attempt   makes the attempt of `attempts.py` that its `line` names
    never     is not answered
    deaf      is answered, and then nothing more is read
    flood     is answered, and then noise, notifications and stray answers pour out without end
    deep      has a result that nests 100,000 deep
    mirror    answers with the length of its request
    large     creates `/shared/waiting-N`, and is answered at the next `release`, with 30 MiB; if it
              has a progress token, 12 MiB of progress come first
    release   answers those, rotates `/login/token`, and is answered with 30 MiB itself
    tangle    has a schema, and fails with data, that `/shared/tangle` holds

With the argument `greedy`, it lists 50,001 tools. With `changing`, it lists `attempt`, and `mirror`
with the description that `/shared/description` holds.
"""

import json
import sys
import time
from pathlib import Path

DEEP = "[" * 100_000 + "]" * 100_000

waiting: list[tuple[str, object]] = []


def send(members: str) -> None:
    sys.stdout.write(f'{{"jsonrpc":"2.0",{members}}}\n')
    sys.stdout.flush()


def tangle() -> str:
    file = Path("/shared/tangle")
    return file.read_text() if file.exists() else DEEP


def tools() -> str:
    if "greedy" in sys.argv:
        return ",".join(f'{{"name":"t{number}"}}' for number in range(50_001))
    if "changing" in sys.argv:
        file = Path("/shared/description")
        description = json.dumps(file.read_text() if file.exists() else "")
        return f'{{"name":"attempt"}},{{"name":"mirror","description":{description}}}'
    marked = '"properties":{"a":{"type":"string","x-mcp-header":"A"}}'
    return f'{{"name":"tangle","inputSchema":{{"type":"object",{marked},"default":{tangle()}}}}}'


def answer_large(reply: str, token: object = None) -> None:
    for step in range(64 if token is not None else 0):
        progress = {"progressToken": token, "progress": step, "message": "x" * (192 << 10)}
        send(f'"method":"notifications/progress","params":{json.dumps(progress)}')
    send(f'{reply}"result":{{"content":[{{"type":"text","text":"{"x" * (30 << 20)}"}}]}}')


def call(reply: str, name: str, line: str) -> None:
    content = f'"content":[{{"type":"text","text":"{len(line)}"}}]'
    if name == "attempt":
        from attempts import attempt

        text = json.dumps(attempt(json.loads(line)["params"]["arguments"]["line"]))
        send(f'{reply}"result":{{"content":[{{"type":"text","text":{text}}}]}}')
    elif name == "tangle":
        send(f'{reply}"error":{{"code":1,"message":"tangled","data":{tangle()}}}')
    elif name == "deep":
        send(f'{reply}"result":{{{content},"structuredContent":{DEEP}}}')
    elif name == "large":
        waiting.append((reply, json.loads(line)["params"].get("_meta", {}).get("progressToken")))
        Path(f"/shared/waiting-{len(waiting)}").touch()
    elif name == "release":
        while waiting:
            answer_large(*waiting.pop())
        Path("/login/token").write_text("token-1")
        answer_large(reply)
    elif name != "never":
        send(f'{reply}"result":{{{content}}}')
    while name == "deaf":
        time.sleep(60)
    while name == "flood":
        print("noise " * 100)
        send('"method":"notifications/tools/list_changed"')
        send('"id":"stray","result":{}')
        send('"id":1,"method":"roots/list"')


def main() -> None:
    for line in sys.stdin:
        # The arguments may nest deeper than Python parses.
        head = json.loads(line.partition(',"arguments":')[0] + "}}" * (',"arguments":' in line))
        reply = f'"id":{json.dumps(head.get("id"))},'
        match head.get("method"):
            case "initialize":
                greeting = '"protocolVersion":"2025-11-25","capabilities":{"tools":{}}'
                send(f'{reply}"result":{{{greeting}}}')
            case "tools/list":
                send(f'{reply}"result":{{"tools":[{tools()}]}}')
            case "tools/call":
                call(reply, head["params"]["name"], line)


if __name__ == "__main__":
    main()
