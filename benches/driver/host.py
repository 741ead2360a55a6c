"""Commands, waits, and what /proc says of a process."""

import json
import os
import socket
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
CACHE = ROOT / "target/bench"
PURSER = Path(os.environ.get("PURSER_BINARY", ROOT / "target/release/purser"))
ECHO = ROOT / "target/release/echo-tool"
HTTPS = ROOT / "target/release/https"
LOAD = ROOT / "target/release/load"

Json = dict[str, Any]
Word = str | Path


def run(*command: Word, **options: Any) -> str:
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    if done.returncode:
        raise RuntimeError(f"{command} failed:\n{done.stdout}{done.stderr}")
    return str(done.stdout)


@contextmanager
def running(*command: Word, **options: Any) -> Iterator["subprocess.Popen[bytes]"]:
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


def wait_until(holds: Callable[[], object], pause: float = 0.01) -> None:
    deadline = time.monotonic() + 300
    while not holds():
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {holds}")
        time.sleep(pause)


def milliseconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return (time.perf_counter() - start) * 1e3


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def load(
    server: Json,
    tool: str,
    *,
    calls: int,
    text: str = "hello",
    expect: str = "hello",
    length: int = 0,
    in_flight: int = 1,
    pause_ms: int = 0,
) -> dict[str, float]:
    """The `p50` and `p99` in milliseconds, and the `rate` a second."""
    job = {"server": server, "tool": tool, "text": text, "expect": expect, "length": length}
    job |= {"calls": calls, "in_flight": in_flight, "pause_ms": pause_ms}
    return dict(json.loads(run(LOAD, json.dumps(job))))


def family(pid: int) -> list[int]:
    """A process and its descendants, without the tool itself, which is the same for every contender."""
    members = [pid]
    for member in members:
        for children in Path(f"/proc/{member}/task").glob("*/children"):
            with suppress(FileNotFoundError, ProcessLookupError):
                members += map(int, children.read_text().split())
    return [it for it in members if Path(f"/proc/{it}/comm").read_text().strip() != ECHO.name]


def mebibytes(pids: Iterable[int], measure: str) -> float:
    lines = "".join(Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids).splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith(f"{measure}:")) / 1024


def processor_milliseconds(pids: Iterable[int]) -> float:
    """Reads each process's clock, which also has the time of its threads that have ended."""
    return sum(time.clock_gettime_ns(~pid << 3 | 2) for pid in pids) / 1e6
