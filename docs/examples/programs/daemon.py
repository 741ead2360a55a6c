"""Calls the daemon's API from inside a tool: `python3 daemon.py METHOD [PARAMS]`."""

import base64
import json
import os
import socket
import struct
import sys
from collections.abc import Iterator
from typing import Any, BinaryIO

REQUEST, RESPONSE, FINISH = 1, 2, 3
CONTINUATION, BINARY = 0, 2
HEADER = struct.Struct(">BII")


class Refused(Exception):
    """Holds the daemon's error value."""


def call(method: str, params: dict[str, Any]) -> Iterator[Any]:
    """Yields each response."""
    with socket.create_connection(("127.0.0.1", 80)) as door, door.makefile("rb") as reader:
        key = base64.b64encode(os.urandom(16)).decode()
        door.sendall(
            "GET /daemon HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
            f"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: {key}\r\n\r\n".encode()
        )
        while reader.readline().strip():
            pass
        request = json.dumps({"method": method, "params": params}).encode()
        door.sendall(binary_message(HEADER.pack(REQUEST, 1, 0) + b"\0" + request))
        while (frame := read_message(reader))[0] != FINISH:
            if frame[0] == RESPONSE:
                is_error, value = frame[HEADER.size], json.loads(frame[HEADER.size + 1 :])
                if is_error:
                    raise Refused(value)
                yield value


def binary_message(data: bytes) -> bytes:
    if len(data) < 126:
        length = struct.pack(">B", 0x80 | len(data))
    elif len(data) < 1 << 16:
        length = struct.pack(">BH", 0x80 | 126, len(data))
    else:
        length = struct.pack(">BQ", 0x80 | 127, len(data))
    # A client must send a mask. One of zeros changes nothing, and no cache sits in between.
    return b"\x82" + length + bytes(4) + data


def read_message(reader: BinaryIO) -> bytes:
    """A large message comes in fragments, of which the last has the top bit of its head set."""
    fragments = []
    while len(head := reader.read(2)) == 2 and head[0] & 0x0F in (CONTINUATION, BINARY):
        extended = {126: 2, 127: 8}.get(head[1])
        length = int.from_bytes(reader.read(extended), "big") if extended else head[1]
        fragments.append(reader.read(length))
        if head[0] & 0x80:
            return b"".join(fragments)
    raise ConnectionError("the daemon closed the connection")


if __name__ == "__main__":
    try:
        for response in call(sys.argv[1], json.loads(sys.argv[2]) if sys.argv[2:] else {}):
            print(json.dumps(response))
    except Refused as refusal:
        print(json.dumps(refusal.args[0]))
        sys.exit(1)
