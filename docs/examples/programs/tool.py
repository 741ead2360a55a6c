"""A native tool: it hands out numbered tickets, and keeps the next number as a rotating secret."""

import threading
from typing import ClassVar

from program import Json, Program

TOOLS = [{"name": "take", "description": "Takes a ticket", "inputSchema": {"type": "object"}}]


class Tickets(Program):
    declaration: ClassVar[Json] = {"secrets": {"NEXT": "rotating"}}
    # The vault gives the value to one container at a time; calls within it can still overlap.
    rotating = threading.Lock()

    def work(self, body: Json) -> None:
        """Answers one MCP message, posted to /mcp."""
        if "id" not in body:
            return self.answer({}, 202)
        answer: Json
        match body["method"]:
            case "initialize":
                server = {"name": "tickets", "version": "1"}
                hello = {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}}
                answer = {"result": {**hello, "serverInfo": server}}
            case "tools/list":
                answer = {"result": {"tools": TOOLS}}
            case "tools/call" if body["params"]["name"] == "take":
                answer = {"result": {"content": [{"type": "text", "text": self.take()}]}}
            case _:
                answer = {"error": {"code": -32601, "message": "no such method or tool"}}
        self.answer({"jsonrpc": "2.0", "id": body["id"], **answer})

    def take(self) -> str:
        with self.rotating:
            number = int(self.secrets["NEXT"])
            self.secrets["NEXT"] = str(number + 1)
        return f"{self.arguments['prefix']}{number}"


if __name__ == "__main__":
    Tickets.serve()
