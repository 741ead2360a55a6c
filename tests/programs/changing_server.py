"""A stock MCP server on stdio whose definitions are the files in `$OFFER`, by default `/shared`.

`tools`, `prompts` and `templates` have one definition on each line, which is sent as it is written.
A list comes in pages of `$PAGE`. Any name can be called, and a call of `announce` says that the
lists have changed. Each name that is used is added to the file `used`.
"""

import json
import os
import sys
from pathlib import Path

from toolbox import Json

OFFER = Path(os.environ.get("OFFER", "/shared"))
PAGE = int(os.environ.get("PAGE", "1"))
KINDS = ("tools", "prompts", "resources")
LISTS = {
    "tools/list": ("tools", "tools"),
    "prompts/list": ("prompts", "prompts"),
    "resources/list": ("resources", "resources"),
    "resources/templates/list": ("resourceTemplates", "templates"),
}


def read(name: str) -> str:
    return (OFFER / name).read_text() if (OFFER / name).exists() else ""


def answer(method: str, params: Json) -> str:
    if method == "initialize":
        offers = {kind: {"listChanged": True} for kind in KINDS}
        return json.dumps({**params, "capabilities": offers, "instructions": read("instructions")})
    if method in LISTS:
        (member, file), start = LISTS[method], int(params.get("cursor", 0))
        rest = [line for line in read(file).split("\n") if line][start:]
        cursor = f',"nextCursor":"{start + PAGE}"' if len(rest) > PAGE else ""
        return f'{{"{member}":[{",".join(rest[:PAGE])}]{cursor}}}'
    name = params.get("name", "")
    with open("/shared/used", "a") as used:
        used.write(name and f"{name}\n")
    if name == "announce":
        for kind in KINDS:
            print(json.dumps({"jsonrpc": "2.0", "method": f"notifications/{kind}/list_changed"}))
    return json.dumps({"content": [{"type": "text", "text": name}], "messages": []})


for request in map(json.loads, sys.stdin):
    if "id" in request:
        result = answer(request["method"], request.get("params") or {})
        print(f'{{"jsonrpc":"2.0","id":{json.dumps(request["id"])},"result":{result}}}', flush=True)
