"""Asks the daemon for agent `editor`'s logs as often as a tool may at once, and reads no response."""

import json
import signal
import socket
import struct

REQUEST = json.dumps({"method": "agents.logs", "params": {"agent": "editor", "lines": 1000}})


def ask() -> socket.socket:
    door = socket.create_connection(("127.0.0.1", 80))
    door.sendall(
        b"GET /daemon HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
        b"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
    )
    door.recv(4096)
    frames = [struct.pack(">BIIB", 1, scope, 0, 0) + REQUEST.encode() for scope in range(1, 9)]
    door.sendall(b"".join(bytes([0x82, 0x80 | len(it), 0, 0, 0, 0]) + it for it in frames))
    return door


if __name__ == "__main__":
    doors = [ask() for _ in range(8)]
    signal.pause()
