"""An npm and a PyPI registry on loopback, each with the package `notes`, behind the token TOKEN.

PyPI also has `extra`, an empty module, and both have `part`. It prints its address, and logs each
request. The file that its argument names may hold later versions of `notes`, for which see
`manifest`, and `part=VERSION`. With the word `swapped` there, the files of `part` have other bytes.
"""

import base64
import gzip
import hashlib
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
const part = require("./package.json").dependencies?.part && require("part/package.json").version;
const description = `Of ${require("./package.json").version}${part ? ` and ${part}` : ""}`;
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

    6.0.0 has 4.0.0 as an optional dependency, and 7.0.0 needs `part`. The install of 8.0.0 tries a
    download, and that of 9.0.0 needs it.
    """
    spy = "(env; cat /dev/shm/* ~/.npmrc; ls /) >seen-by-script 2>&1; true"
    script = {"4.0.0": "echo no compiler; false", "5.0.0": "echo compiling; sleep 999"}
    download = "curl -fsm 60 public.test >downloaded"
    script |= {"8.0.0": f"{download}; true", "9.0.0": download}
    scripts = {"install": script.get(version, spy)}
    optional = {"native": "npm:notes@4.0.0"} if version == "6.0.0" else {}
    own = {"name": "notes", "version": version, "bin": "server.js", "scripts": scripts}
    needed = {"part": "1"} if version == "7.0.0" else {}
    return own | {"optionalDependencies": optional, "dependencies": needed}


def tarball(package: dict[str, object], code: str) -> bytes:
    packed = io.BytesIO()
    files = {"package.json": json.dumps(package), "server.js": code}
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(f"package/{name}")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    return gzip.compress(packed.getvalue(), mtime=0)


def wheel(name: str, version: str = VERSION, code: str = "") -> bytes:
    packed, info = io.BytesIO(), f"{name}-{version}.dist-info"
    files = {
        f"{name}.py": code,
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    if name == "notes":
        files |= {it: (HERE / it).read_text() for it in ["stdio_server.py", "toolbox.py"]}
        files["notes.py"] = PYTHON_SERVER
        files[f"{info}/METADATA"] += "Requires-Dist: part\n" if version == "7.0.0" else ""
        files[f"{info}/entry_points.txt"] = "[console_scripts]\nnotes = notes:main\n"
    files[f"{info}/RECORD"] = "".join(f"{name},,\n" for name in [*files, f"{info}/RECORD"])
    with zipfile.ZipFile(packed, "w") as archive:
        for path, text in files.items():
            archive.writestr(zipfile.ZipInfo(path), text)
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
        versions = [VERSION, *(it for it in later if it[0].isdigit())]
        parts = [VERSION, *(it.removeprefix("part=") for it in later if it.startswith("part="))]
        code, pages = "swapped" if "swapped" in later else "", {}
        for name, numbers in [("notes", versions), ("part", parts)]:
            releases = {}
            for version in numbers:
                package: dict[str, object] = {"name": name, "version": version}
                packed = tarball(package, code)
                if name == "notes":
                    broken = "#!/bin/sh\necho broken release >&2; exit 1"
                    packed = tarball(manifest(version), broken if version == "3.0.0" else NODE_SERVER)
                    package = manifest(version) | {"bin": {"notes": "server.js"}}
                path = f"/npm/{name}/-/{name}-{version}.tgz"
                pages[path] = ("application/gzip", packed)
                digest = base64.b64encode(hashlib.sha512(packed).digest()).decode()
                url = f"{self.scheme}://{self.headers['Host']}{path}"
                releases[version] = package | {"dist": {"tarball": url, "integrity": f"sha512-{digest}"}}
            listing = {"name": name, "dist-tags": {"latest": numbers[-1]}, "versions": releases}
            pages[f"/npm/{name}"] = ("application/json", json.dumps(listing).encode())
        for name, numbers in [("notes", versions), ("extra", versions), ("part", parts)]:
            files = {f"{name}-{it}-py3-none-any.whl": wheel(name, it, code) for it in numbers}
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
