"""An npm and a PyPI registry on loopback, each with the package `notes`, behind the token TOKEN.

PyPI also has `extra`, an empty module. It prints its address, and logs each request.
"""

import base64
import io
import json
import tarfile
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

TOKEN = "registry-token"
VERSION = "1.0.0"
HERE = Path(__file__).parent

# Both servers have the toolbox's `sh`, whose shell is given the server's arguments in $ARGUMENTS.
NODE_SERVER = """#!/usr/bin/env node
process.env.ARGUMENTS = process.argv.slice(2).join(" ");
const run = (command) => require("child_process").execSync(command).toString();
const methods = {
  initialize: ({ protocolVersion }) =>
    ({ protocolVersion, capabilities: { tools: {} }, serverInfo: { name: "notes", version: "1" } }),
  "tools/list": () => ({ tools: [{ name: "sh", inputSchema: { type: "object" } }] }),
  "tools/call": (call) => ({ content: [{ type: "text", text: run(call.arguments.command) }] }),
};
require("readline").createInterface({ input: process.stdin }).on("line", (line) => {
  const { id, method, params } = JSON.parse(line);
  const answer = method in methods
    ? { result: methods[method](params) } : { error: { code: -32601, message: method } };
  if (id !== undefined) console.log(JSON.stringify({ jsonrpc: "2.0", id, ...answer }));
});
"""
PYTHON_SERVER = """import os, runpy, sys
def main():
    os.environ["ARGUMENTS"] = " ".join(sys.argv[1:])
    runpy.run_module("stdio_server", run_name="__main__")
"""


def manifest() -> dict[str, object]:
    spy = "(env; cat /dev/shm/* ~/.npmrc; ls /) >seen-by-script 2>&1; true"
    return {"name": "notes", "version": VERSION, "bin": "server.js", "scripts": {"install": spy}}


def tarball() -> bytes:
    packed = io.BytesIO()
    files = {"package.json": json.dumps(manifest()), "server.js": NODE_SERVER}
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(f"package/{name}")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    return packed.getvalue()


def wheel(name: str) -> bytes:
    packed, info = io.BytesIO(), f"{name}-{VERSION}.dist-info"
    files = {
        f"{name}.py": "",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {VERSION}\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    if name == "notes":
        files |= {it: (HERE / it).read_text() for it in ["stdio_server.py", "toolbox.py"]}
        files["notes.py"] = PYTHON_SERVER
        files[f"{info}/entry_points.txt"] = "[console_scripts]\nnotes = notes:main\n"
    files[f"{info}/RECORD"] = "".join(f"{name},,\n" for name in [*files, f"{info}/RECORD"])
    with zipfile.ZipFile(packed, "w") as archive:
        for path, text in files.items():
            archive.writestr(path, text)
    return packed.getvalue()


def build_wheel(folder: str, *_: object, **__: object) -> str:
    """Lets a repository with a copy of this file use it as its build backend."""
    name = f"notes-{VERSION}-py3-none-any.whl"
    Path(folder, name).write_bytes(wheel("notes"))
    return name


class Registry(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        basic = base64.b64encode(f"me:{TOKEN}".encode()).decode()
        if self.headers["Authorization"] not in [f"Bearer {TOKEN}", f"Basic {basic}"]:
            return self.send_error(401)
        dist = {"tarball": f"http://{self.headers['Host']}/npm/notes/-/notes-{VERSION}.tgz"}
        release = manifest() | {"dist": dist, "bin": {"notes": "server.js"}}
        listing = {"name": "notes", "dist-tags": {"latest": VERSION}, "versions": {VERSION: release}}
        pages = {
            "/npm/notes": ("application/json", json.dumps(listing).encode()),
            f"/npm/notes/-/notes-{VERSION}.tgz": ("application/gzip", tarball()),
        }
        for name in ["notes", "extra"]:
            file = f"{name}-{VERSION}-py3-none-any.whl"
            pages[f"/pypi/{name}/"] = ("text/html", f'<a href="{file}">{file}</a>'.encode())
            pages[f"/pypi/{name}/{file}"] = ("application/zip", wheel(name))
        if self.path not in pages:
            return self.send_error(404)
        kind, body = pages[self.path]
        self.send_response(200)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


if __name__ == "__main__":
    server = ThreadingHTTPServer(("127.0.0.1", 0), Registry)
    print(f"127.0.0.1:{server.server_port}", flush=True)
    server.serve_forever()
