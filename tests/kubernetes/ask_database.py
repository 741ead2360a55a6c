"""Prints the name of the container's database, as its server gives it."""

import socket
import struct

stream = socket.create_connection(("127.0.0.1", 81)).makefile("rwb")
startup = struct.pack("!HH", 3, 0) + b"user\0anyone\0\0"
for tag, body in [(b"", startup), (b"Q", b"select current_database()\0")]:
    stream.write(tag + struct.pack("!I", len(body) + 4) + body)
stream.flush()
while tag not in (b"D", b"E"):
    tag, length = struct.unpack("!cI", stream.read(5))
    body = stream.read(length - 4)
print("database" if tag == b"D" else "error", body[6:].decode())
