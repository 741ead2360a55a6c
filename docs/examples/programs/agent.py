"""A native agent: it answers each message with a ticket from its tool."""

import json
from urllib.request import Request, urlopen

from program import Json, Program


def call(tool: str, arguments: Json) -> str:
    params = {"name": tool, "arguments": arguments}
    body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params})
    headers = {"Content-Type": "application/json", "Accept": "application/json"}
    with urlopen(Request("http://127.0.0.1:80/mcp", body.encode(), headers)) as response:
        answer = json.load(response)
    if "error" in answer:
        raise RuntimeError(answer["error"]["message"])
    return "".join(block["text"] for block in answer["result"]["content"])


class Clerk(Program):
    def work(self, body: Json) -> None:
        match self.path:
            case "/run":
                self.run(body["messages"])
            case "/enqueue":
                # It takes nothing in the middle of a loop, so the message starts the next one.
                self.answer({"type": "missed"})
            case _:
                self.answer({"type": "empty"})

    def run(self, messages: list[Json]) -> None:
        """One loop. It ends when the response does."""
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        texts = [(m["key"], b["text"]) for m in messages for b in m["content"] if "text" in b]
        for key, text in texts:
            self.chunk({"type": "user_text_content", "key": key, "text": text})
        try:
            for _, text in texts:
                reply = f"{call('tickets_take', {})}: {text}\n"
                self.chunk({"type": "assistant_text_content", "text": reply})
        except RuntimeError as error:
            self.chunk({"type": "notification", "is_fatal": True, "message": str(error)})

    def chunk(self, chunk: Json) -> None:
        self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())


if __name__ == "__main__":
    Clerk.serve()
