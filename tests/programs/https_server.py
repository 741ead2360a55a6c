"""Serves the working folder on port 443, and the package registries below /npm and /pypi."""

import ssl
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

from package_registry import Registry


class Handler(Registry, SimpleHTTPRequestHandler):
    scheme = "https"

    def do_GET(self) -> None:
        is_registry = self.path.startswith(("/npm/", "/pypi/"))
        (Registry if is_registry else SimpleHTTPRequestHandler).do_GET(self)


tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.load_cert_chain("server.pem", "server.key")
server = ThreadingHTTPServer(("", 443), Handler)
server.socket = tls.wrap_socket(server.socket, server_side=True)
print("ready", flush=True)
server.serve_forever()
