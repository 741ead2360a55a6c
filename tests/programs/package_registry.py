"""An npm and a PyPI registry on loopback, each with the package `notes`, behind the token TOKEN.

PyPI also has `extra`, an empty module. It prints its address, and logs each request.
The file that its argument names may hold later versions of `notes`; see `manifest`.
"""

import base64
import io
import json
import sys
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
const description = `Of ${require("./package.json").version}`;
const methods = {
  initialize: ({ protocolVersion }) =>
    ({ protocolVersion, capabilities: { tools: {} }, serverInfo: { name: "notes", version: "1" } }),
  "tools/list": () => ({ tools: [{ name: "sh", description, inputSchema: { type: "object" } }] }),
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


def manifest(version: str) -> dict[str, object]:
    """The server of 3.0.0 does not start. The install of 4.0.0 fails, and that of 5.0.0 hangs.

    6.0.0 has 4.0.0 as an optional dependency.
    """
    spy = "(env; cat /dev/shm/* ~/.npmrc; ls /) >seen-by-script 2>&1; true"
    script = {"4.0.0": "echo no compiler; false", "5.0.0": "echo compiling; sleep 999"}
    scripts = {"install": script.get(version, spy)}
    optional = {"native": "npm:notes@4.0.0"} if version == "6.0.0" else {}
    own = {"name": "notes", "version": version, "bin": "server.js", "scripts": scripts}
    return own | {"optionalDependencies": optional}


def tarball(version: str) -> bytes:
    packed = io.BytesIO()
    server = "#!/bin/sh\necho broken release >&2; exit 1" if version == "3.0.0" else NODE_SERVER
    files = {"package.json": json.dumps(manifest(version)), "server.js": server}
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(f"package/{name}")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    return packed.getvalue()


def wheel(name: str, version: str = VERSION) -> bytes:
    packed, info = io.BytesIO(), f"{name}-{version}.dist-info"
    files = {
        f"{name}.py": "",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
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
    scheme = "http"

    def do_GET(self) -> None:
        basic = base64.b64encode(f"me:{TOKEN}".encode()).decode()
        if self.headers["Authorization"] not in [f"Bearer {TOKEN}", f"Basic {basic}"]:
            return self.send_error(401)
        later = " ".join(Path(it).read_text() for it in sys.argv[1:] if Path(it).exists()).split()
        versions, pages, releases = [VERSION, *later], {}, {}
        for version in versions:
            path = f"/npm/notes/-/notes-{version}.tgz"
            pages[path] = ("application/gzip", tarball(version))
            dist = {"tarball": f"{self.scheme}://{self.headers['Host']}{path}"}
            releases[version] = manifest(version) | {"dist": dist, "bin": {"notes": "server.js"}}
        listing = {"name": "notes", "dist-tags": {"latest": versions[-1]}, "versions": releases}
        pages["/npm/notes"] = ("application/json", json.dumps(listing).encode())
        for name in ["notes", "extra"]:
            files = {f"{name}-{it}-py3-none-any.whl": wheel(name, it) for it in versions}
            links = "".join(f'<a href="{file}">{file}</a>' for file in files)
            pages[f"/pypi/{name}/"] = ("text/html", links.encode())
            pages |= {f"/pypi/{name}/{it}": ("application/zip", files[it]) for it in files}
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
