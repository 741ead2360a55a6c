"""wrong_token.py ADDRESS CERTIFICATE: calls a proxy as a provider would, with a token of its own.

Prints `closed` if the proxy hangs up, and `admitted` if it starts to ping.
"""

import socket
import ssl
import sys

context = ssl.create_default_context(cadata=sys.argv[2])
connection = socket.create_connection((sys.argv[1], 61002))
stream = context.wrap_socket(connection, server_hostname="proxy").makefile("rwb")
stream.write(
    b"GET / HTTP/1.1\r\nHost: proxy\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
    b"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
)
stream.flush()
assert b" 101 " in stream.readline()
while stream.readline().strip():
    pass

# An authorization frame, in a binary message whose mask is zero.
frame = bytes(9) + b"\0wrong"
stream.write(bytes([0x82, 0x80 | len(frame)]) + bytes(4) + frame)
stream.flush()
print("admitted" if stream.read(1) else "closed")
