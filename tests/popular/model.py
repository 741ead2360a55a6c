"""A model for Claude Code and Codex. It makes the calls that the user's message lists, as
`CALLS [[SERVER, TOOL, ARGUMENTS], ...]`, whether or not they are offered. Then it answers with the
tools that it was offered and the calls' results."""

import json
from collections.abc import Iterator
from typing import Any

Json = dict[str, Any]


class Events(str):
    @staticmethod
    def of(*events: Json) -> "Events":
        return Events("".join(f"event: {it['type']}\ndata: {json.dumps(it)}\n\n" for it in events))


def answer(path: str, request: Json) -> Events | None:
    if path.split("?")[0] == "/v1/messages":
        return messages(request)
    return responses(request) if path == "/v1/responses" else None


def nodes(value: Any) -> Iterator[Any]:
    yield value
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from nodes(inner)


def of_type(kind: str, value: Any) -> list[Json]:
    return [it for it in nodes(value) if isinstance(it, dict) and it.get("type") == kind]


def wanted(request: Json) -> list[tuple[str, str, Json]]:
    texts = [it for it in nodes(request) if isinstance(it, str) and it.startswith("CALLS ")]
    return json.loads(texts[0].removeprefix("CALLS ")) if texts else []


def messages(request: Json) -> Events:
    results, calls = of_type("tool_result", request["messages"]), wanted(request)
    if len(results) < len(calls):
        server, tool, arguments = calls[len(results)]
        name, stop = f"mcp__{server}__{tool}", "tool_use"
        block = {"type": "tool_use", "id": f"call_{len(results)}", "name": name, "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(arguments)}
    else:
        offered = [tool["name"] for tool in request.get("tools", [])]
        block, stop = {"type": "text", "text": ""}, "end_turn"
        delta = {"type": "text_delta", "text": report(offered, results)}
    usage = {"input_tokens": 1, "output_tokens": 1}
    message = {"id": f"m{len(results)}", "type": "message", "role": "assistant", "content": []}
    return Events.of(
        {"type": "message_start", "message": message | {"model": request["model"], "usage": usage}},
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": usage},
        {"type": "message_stop"},
    )


def responses(request: Json) -> Events:
    results, calls = of_type("function_call_output", request["input"]), wanted(request)
    if len(results) < len(calls):
        server, tool, arguments = calls[len(results)]
        item = {"type": "function_call", "call_id": f"call_{len(results)}", "name": tool}
        item |= {"namespace": f"mcp__{server}", "arguments": json.dumps(arguments)}
    else:
        groups = of_type("namespace", request)
        offered = [
            f"{group['name']}__{tool['name']}" for group in groups for tool in group["tools"]
        ]
        content = [{"type": "output_text", "text": report(offered, results)}]
        item = {"type": "message", "role": "assistant", "content": content}
    return Events.of(
        {"type": "response.output_item.done", "item": item},
        {"type": "response.completed", "response": {"id": f"r{len(results)}"}},
    )


def report(offered: list[str], results: list[Json]) -> str:
    return json.dumps({"offered": offered, "results": [json.dumps(it) for it in results]})
