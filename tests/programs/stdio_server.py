"""A stock MCP server on stdio, with the tools of `toolbox.py`."""

import json
import sys
import threading

from toolbox import Json, Toolbox


def send(message: Json) -> None:
    sys.stdout.buffer.write(f"{json.dumps(message)}\n".encode())
    sys.stdout.buffer.flush()


if __name__ == "__main__":
    toolbox = Toolbox()
    for line in sys.stdin.buffer:
        threading.Thread(target=toolbox.handle, args=(json.loads(line), send), daemon=True).start()
