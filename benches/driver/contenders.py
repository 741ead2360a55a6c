"""Purser and its peers, each with the same tool and in a folder of its own."""

import http.client
import json
import os
import shutil
import subprocess
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from host import (
    CACHE,
    ECHO,
    PURSER,
    Json,
    Word,
    free_port,
    is_listening,
    load,
    run,
    running,
    wait_until,
)

IMAGE = "localhost/echo"
INITIALIZE = {
    "protocolVersion": "2025-06-18",
    "capabilities": {},
    "clientInfo": {"name": "bench", "version": "1"},
}


@contextmanager
def folder() -> Iterator[Path]:
    # Not in /tmp, which may be in memory, where an fsync is free.
    with tempfile.TemporaryDirectory(prefix="purser-bench-", dir="/var/tmp") as name:
        os.chmod(name, 0o755)
        yield Path(name)


def request(number: int, method: str, params: Json) -> str:
    return json.dumps({"jsonrpc": "2.0", "id": number, "method": method, "params": params})


class Podman:
    def __init__(self, home: Path) -> None:
        self.home = home
        self.archive = home / "echo.tar"
        (home / "containers.conf").write_text(
            '[containers]\ndefault_ulimits = ["nofile=1024:1024", "nproc=4096:4096"]\n'
            f'[engine]\nruntime = "runc"\n[network]\nnetwork_config_dir = "{home}/network"\n'
        )
        self.environment = os.environ | {"CONTAINERS_CONF": str(home / "containers.conf")}
        self.command: list[Word] = ["podman", "--cgroup-manager=cgroupfs", "--events-backend=file"]
        self.command += [f"--{it}={home}/{it}" for it in ("root", "runroot", "tmpdir")]
        with tarfile.open(home / "root.tar", "w") as tar:
            tar.add(ECHO, ECHO.name)
        self.run("import", f'--change=ENTRYPOINT ["/{ECHO.name}"]', home / "root.tar", IMAGE)
        self.run("save", "--format=oci-archive", "--output", self.archive, IMAGE)

    def run(self, *words: Word) -> str:
        return run(*self.command, *words, env=self.environment)

    def first_result(self) -> "subprocess.Popen[str]":
        """Starts the tool, which runs until its input is closed, and makes one call."""
        words = ["run", "--interactive", "--rm", "--network=none", "--pull=never", IMAGE]
        pipe = subprocess.PIPE
        tool = subprocess.Popen(
            [*self.command, *words], stdin=pipe, stdout=pipe, text=True, env=self.environment
        )
        assert tool.stdin and tool.stdout
        call = {"name": "echo", "arguments": {"text": "hello"}}
        for line in (request(0, "initialize", INITIALIZE), request(1, "tools/call", call)):
            print(line, file=tool.stdin, flush=True)
            answer = tool.stdout.readline()
        assert "hello" in answer, answer
        return tool

    def monitors(self) -> list[int]:
        """Each container's conmon, which is not a child of the command that started it."""
        names = self.run("ps", "--quiet").split()
        return [int(it) for it in self.run("inspect", "-f", "{{.State.ConmonPid}}", *names).split()]


@contextmanager
def podman() -> Iterator[Podman]:
    with folder() as home:
        engine = Podman(home)
        try:
            yield engine
        finally:
            engine.run("rm", "--all", "--force", "--time=0")
            # Podman's clean-up processes outlive `run`, and its store stays mounted.
            wait_until(
                lambda: subprocess.call(["pgrep", "-f", str(home)], stdout=subprocess.DEVNULL)
            )
            if f"{home}/root/overlay " in Path("/proc/self/mountinfo").read_text():
                run("umount", home / "root/overlay")


class Purser:
    def __init__(self, home: Path, pid: int) -> None:
        self.home = home
        self.pid = pid

    def run(self, *words: str) -> str:
        return run(PURSER, *words, cwd=self.home)

    def tools(self) -> list[Json]:
        return list(json.loads(self.run("ps", "--json"))["tools"])

    def await_tools(self, count: int) -> None:
        wait_until(lambda: sum(it["state"] == "running" for it in self.tools()) >= count, 0.05)

    def server(self, agent: str) -> Json:
        return dict(json.loads(self.run("url", agent, "--json")))

    def stdio(self, agent: str) -> Json:
        """What an editor runs."""
        return {"command": [str(PURSER), "-c", str(self.home / "purser.toml"), "mcp", agent]}


@contextmanager
def purser(config: str, home: Path, vault: dict[str, str] | None = None) -> Iterator[Purser]:
    """`$ECHO` in the config stands for the keys that run the tool on the host's programs."""
    shutil.copy(ECHO, home)
    echo = (
        f'image = "host"\ncommand = ["/{ECHO.name}"]\nvolumes = ["./{ECHO.name}:/{ECHO.name}:ro"]'
    )
    (home / "purser.toml").write_text('listen = "127.0.0.1:0"\n' + config.replace("$ECHO", echo))
    for key, value in (vault or {}).items():
        run(PURSER, "vault", "set", key, cwd=home, input=value)
    log = home / "log"
    with log.open("w") as errors, running(PURSER, "up", cwd=home, stderr=errors) as daemon:
        wait_until(lambda: daemon.poll() is not None or "listening on" in log.read_text(), 0.002)
        assert daemon.poll() is None, log.read_text()
        yield Purser(home, daemon.pid)


def call(server: Json, tool: str, text: str = "hello") -> str | None:
    """One call on a new connection. `None` unless it succeeds."""
    url = urlsplit(server["url"])
    headers = {
        "Authorization": f"Bearer {server['token']}",
        "Content-Type": "application/json",
        "Accept": "application/json",
    }
    connection = http.client.HTTPConnection(url.netloc)
    body = request(1, "tools/call", {"name": tool, "arguments": {"text": text}})
    connection.request("POST", url.path, body, headers)
    answer = json.load(connection.getresponse())
    connection.close()
    if "result" not in answer or answer["result"].get("isError"):
        return None
    return str(answer["result"]["content"][0]["text"])


def succeed(server: Json, tool: str, text: str = "hello") -> str:
    answer = call(server, tool, text)
    assert answer is not None, f"{tool} failed on {text}"
    return answer


@dataclass
class Gateway:
    """A peer that serves the tool over HTTP, with no container and no token."""

    name: str
    server: Json
    pid: int
    prefix: str = ""

    def load(self, tool: str, **options: Any) -> dict[str, float]:
        return load(self.server, self.prefix + tool, **options)


@contextmanager
def dcc_mcp_server() -> Iterator[Gateway]:
    port = free_port()
    options = f"--host 127.0.0.1 --port {port} --no-register --no-admin"
    options += " --gateway-port 0 --gateway-remote-port 0"
    command: list[Word] = [CACHE / "venv/bin/dcc-mcp-server", "translate", "--stdio", ECHO]
    command += options.split()
    quiet = os.environ | {"DCC_MCP_NO_LOG_FILE": "true", "DCC_MCP_LOG_LEVEL": "warn"}
    with folder() as home, running(*command, env=quiet | {"HOME": str(home)}) as process:
        wait_until(lambda: is_listening(port))
        server = {"url": f"http://127.0.0.1:{port}/mcp", "token": "none"}
        yield Gateway("dcc-mcp-server", server, process.pid)


@contextmanager
def mcp_proxy() -> Iterator[Gateway]:
    port = free_port()
    config = f"""
        proxy = {{ name = "bench", listen = {{ host = "127.0.0.1", port = {port} }} }}
        backends = [{{ name = "t", transport = "stdio", command = "{ECHO}" }}]
        observability = {{ log_level = "warn" }}
    """
    with folder() as home:
        (home / "proxy.toml").write_text(config)
        with running(CACHE / "mcp-proxy/bin/mcp-proxy", "--config", home / "proxy.toml") as process:
            wait_until(lambda: is_listening(port))
            server = {"url": f"http://127.0.0.1:{port}/", "token": "none"}
            yield Gateway("mcp-proxy", server, process.pid, prefix="t/")
