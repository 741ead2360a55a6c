"""signing_in_server.py PORT: prints a sign-in link, and is `stdio_server.py` once the redirect has come."""

import os
import socket
import sys

port = int(sys.argv[1])
with socket.create_server(("127.0.0.1", port)) as server:
    print(f"Visit https://issuer.invalid/?redirect_uri=http://localhost:{port}/done&state=s1", file=sys.stderr)
    with server.accept()[0] as browser, open("/tmp/redirect", "wb") as record:
        record.write(browser.recv(4096).split()[1])
        browser.sendall(b"HTTP/1.1 204 No Content\r\n\r\n")
os.execvp("python3", ["python3", "-S", "/programs/stdio_server.py"])
