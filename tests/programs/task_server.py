"""A stock MCP server on stdio that speaks only the generation in `$GENERATION`, `old` or `new`.

Its tool `job` makes a task, numbered from 1, which ends when the file `until` exists. With `ask`,
it then asks the client a question, and its result is the answer.
"""

import json
import os
import queue
import sys
import threading
from pathlib import Path
from typing import Any

from toolbox import Json, wait_for

IS_NEW = os.environ["GENERATION"] == "new"
TIMES = dict.fromkeys(["createdAt", "lastUpdatedAt"], "2026-01-01T00:00:00Z")
LIMITS = {"ttlMs": None, "pollIntervalMs": 50} if IS_NEW else {"ttl": None, "pollInterval": 50}
QUESTION = {"method": "elicitation/create", "params": {"message": "Which?"}}

tasks: dict[str, Json] = {}
replies: queue.SimpleQueue[Json] = queue.SimpleQueue()
writing = threading.Lock()


def send(**message: Any) -> None:
    with writing:
        print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def state(name: str) -> Json:
    task = tasks[name]
    status = "input_required" if task.get("ask") else "completed"
    status = status if Path(task["until"]).exists() else "working"
    return {"taskId": name, "status": task.get("status", status), **TIMES, **LIMITS}


def result(name: str) -> Json:
    return {"content": [{"type": "text", "text": tasks[name].get("text", "done")}]}


def take_answer(name: str, answer: Json) -> None:
    tasks[name].update(ask=False, text=answer.get("action", "unanswered"))


def answer(method: str, params: Json) -> Json:
    name = params.get("taskId", "")
    declared = params.get("_meta", {}).get("io.modelcontextprotocol/clientCapabilities", {})
    takes_tasks = "io.modelcontextprotocol/tasks" in declared.get("extensions", {})
    match method, IS_NEW:
        case ("initialize", False) | ("server/discover", True):
            return {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}}
        case "tools/list", _:
            required = {"taskSupport": "required"}
            return {"tools": [{"name": "job", "inputSchema": {"type": "object"}, "execution": required}]}
        case "tools/call", _ if takes_tasks if IS_NEW else "task" in params:
            name = str(len(tasks) + 1)
            tasks[name] = params["arguments"]
            return {**state(name), "resultType": "task"} if IS_NEW else {"task": state(name)}
        case "tasks/get", True if takes_tasks:
            more = {"completed": {"result": result(name)}, "input_required": {"inputRequests": {"q": QUESTION}}}
            return {**state(name), **more.get(state(name)["status"], {})}
        case "tasks/get", False:
            return state(name)
        case "tasks/update", True:
            take_answer(name, params["inputResponses"]["q"])
            return {}
        case "tasks/cancel", _:
            tasks[name]["status"] = "cancelled"
            return {} if IS_NEW else state(name)
        case "tasks/result", False:
            wait_for(tasks[name]["until"])
            meta = {"_meta": {"io.modelcontextprotocol/related-task": {"taskId": name}}}
            if tasks[name].get("ask"):
                send(id=name, method=QUESTION["method"], params={"message": "Which?", **meta})
                take_answer(name, replies.get().get("result", {}))
            return {**result(name), **meta}
    raise KeyError(method)


def handle(message: Json) -> None:
    if "method" not in message:
        replies.put(message)
    elif "id" in message:
        try:
            send(id=message["id"], result=answer(message["method"], message.get("params") or {}))
        except KeyError as unknown:
            send(id=message["id"], error={"code": -32602, "message": f"unknown: {unknown}"})


if __name__ == "__main__":
    for line in sys.stdin.buffer:
        threading.Thread(target=handle, args=(json.loads(line),), daemon=True).start()
