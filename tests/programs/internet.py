"""The servers of a network that a test has made. It prints each name that it is asked to resolve.

Port 7 echoes, and ends with "bye" after a half-close. Port 19 talks without end. Ports 80 and 81
answer HTTP with the address that was dialed.
"""

import socket
import threading
from collections.abc import Callable
from contextlib import suppress


def echo(peer: socket.socket) -> None:
    while piece := peer.recv(1 << 16):
        peer.sendall(piece)
    peer.sendall(b"bye")


def flood(peer: socket.socket) -> None:
    while True:
        peer.sendall(bytes(1 << 16))


def page(peer: socket.socket) -> None:
    peer.recv(1 << 16)
    address = peer.getsockname()[0].removeprefix("::ffff:")
    peer.sendall(f"HTTP/1.0 200 OK\r\n\r\n{address}".encode())


def serve(server: socket.socket, handle: Callable[[socket.socket], None]) -> None:
    def run(peer: socket.socket) -> None:
        with peer, suppress(OSError):
            handle(peer)

    while True:
        threading.Thread(target=run, args=[server.accept()[0]]).start()


for port, handle in {7: echo, 19: flood, 80: page, 81: page}.items():
    server = socket.create_server(
        ("", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=1024
    )
    threading.Thread(target=serve, args=[server, handle]).start()

resolver = socket.socket(type=socket.SOCK_DGRAM)
resolver.bind(("", 53))
print("ready", flush=True)
while True:
    query, asker = resolver.recvfrom(512)
    print(query[12:], flush=True)
    resolver.sendto(query[:2] + b"\x81\x83" + query[4:], asker)
