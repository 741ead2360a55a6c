"""A native agent. It registers and holds secrets as `native_tool.py` does, and obeys each message.

    refuse TEXT    the loop, or the offer, is refused with TEXT
    miss           as an offer, it is missed
    hold           as an offer, it logs `holding` and waits to be dequeued
    ask MESSAGE    does what `mcp_call.py` does with MESSAGE
    do TOOL JSON   runs a tool of `toolbox.py` in this process

Any other text is echoed. An error ends the loop with a fatal notification.
"""

import json
import threading
from collections.abc import Iterator
from typing import ClassVar

from http_server import serve
from mcp_call import ask
from native_tool import Native
from toolbox import Call, Json, Refusal, log


def text_of(message: Json) -> str:
    return "\n".join(block["text"] for block in message["content"])


def user_chunks(message: Json) -> Iterator[Json]:
    for block in message["content"]:
        yield {"type": "user_text_content", "key": message["key"], "text": block["text"]}


class Agent(Native):
    lock = threading.Lock()
    offered: ClassVar[list[Json] | None] = None
    held: ClassVar[dict[str, threading.Event]] = {}

    def post_run(self, request: Json) -> None:
        if not self.refused(request["messages"][0]):
            Agent.offered = []
            self.stream(self.loop(request["messages"]))

    def loop(self, messages: list[Json]) -> Iterator[Json]:
        try:
            while messages:
                for message in messages:
                    yield from user_chunks(message)
                for message in messages:
                    yield {"type": "assistant_text_content", "text": self.obey(text_of(message))}
                with self.lock:
                    messages = Agent.offered or []
                    Agent.offered = [] if messages else None
        except Refusal as refusal:
            Agent.offered = None
            yield {"type": "notification", "is_fatal": True, "message": {"error": str(refusal)}}

    def obey(self, text: str) -> str:
        match text.split(" ", 2):
            case ["ask", *words]:
                return ask(" ".join(words))
            case ["do", tool, arguments]:
                call = Call(self.toolbox.secrets, lambda _: None)
                return str(getattr(call, tool)(**json.loads(arguments)))
        return text

    def refused(self, message: Json) -> bool:
        verb, _, why = text_of(message).partition(" ")
        if verb == "refuse":
            self.answer({"kind": "agent", "error": why}, 400)
        return verb == "refuse"

    def post_enqueue(self, message: Json) -> None:
        if self.refused(message):
            return
        fate = "missed"
        if text_of(message) == "hold":
            dequeued = self.held[message["key"]] = threading.Event()
            log("holding")
            dequeued.wait()
            fate = "dequeued"
        with self.lock:
            if Agent.offered is not None and text_of(message) not in ("miss", "hold"):
                Agent.offered.append(message)
                fate = "delivered"
        self.answer({"type": fate})
        log(f"offer {fate}")

    def post_dequeue(self, request: Json) -> None:
        if dequeued := self.held.pop(request["key"], None):
            dequeued.set()
        self.answer({"type": "dequeued" if dequeued else "empty"})


if __name__ == "__main__":
    serve(Agent)
