"""The two sides of a Postgres cancel, apart, so that they can run in different containers.

sleep FILE   writes its session's key to FILE, sleeps in the server, prints the SQLSTATE that ends it
cancel FILE  sends a cancel request with that key, and waits until it has been dealt with
"""

import socket
import struct
import sys
from pathlib import Path

action, file = sys.argv[1], Path(sys.argv[2])
stream = socket.create_connection(("127.0.0.1", 81)).makefile("rwb")


def send(tag: bytes, body: bytes) -> None:
    stream.write(tag + struct.pack("!I", len(body) + 4) + body)


def receive(wanted: bytes) -> bytes:
    stream.flush()
    while True:
        tag, length = struct.unpack("!cI", stream.read(5))
        body = stream.read(length - 4)
        if tag == wanted:
            return body


if action == "sleep":
    # The query is sent without waiting for the server's greeting, and must still be answered.
    send(b"", struct.pack("!HH", 3, 0) + b"user\0anyone\0\0")
    send(b"Q", b"select pg_sleep(600)\0")
    file.write_bytes(receive(b"K"))
    print(next(field[1:] for field in receive(b"E").decode().split("\0") if field[0] == "C"))
else:
    send(b"", struct.pack("!HH", 1234, 5678) + file.read_bytes())
    stream.flush()
    stream.read()
