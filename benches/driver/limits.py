"""Checks that cost is linear: compares work near each limit with an eighth of that work."""

import subprocess
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from contenders import Purser, folder, purser, request
from host import PURSER, family, processor_milliseconds, running, wait_until
from table import Row, interleave

TOOL = Path(__file__).with_name("bulk_tool.py")
PARTS = 8
WORK = {
    "bytes": ("60 MiB each way", 60 << 20),
    "levels": ("A result 8 million levels deep", 8_000_000),
    "members": ("A result of 64,000 members", 64_000),
    "items": ("A list of 50,000 tools", 50_000),
    "calls": ("1,024 calls at once", 1024),
    "lines": ("2,000 lines of output", 2000),
}


def usage(daemon: Purser) -> tuple[float, float]:
    """The processor time so far and the peak MiB, of all but the tool."""
    pids = [it for it in family(daemon.pid) if "python" not in Path(f"/proc/{it}/comm").read_text()]
    statuses = (Path(f"/proc/{pid}/status").read_text() for pid in pids)
    peaks = (int(status.split("VmHWM:")[1].split()[0]) for status in statuses)
    return processor_milliseconds(pids), sum(peaks) / 1024


def ask(daemon: Purser, requests: list[str]) -> None:
    pipe = subprocess.PIPE
    command = (PURSER, "-c", daemon.home / "purser.toml", "mcp", "a")
    with running(*command, stdin=pipe, stdout=pipe, pipesize=1 << 20) as client:
        assert client.stdin and client.stdout
        client.stdin.write("".join(f"{it}\n" for it in requests).encode())
        client.stdin.flush()
        for _ in requests:
            answer = client.stdout.readline()
            assert b'"result"' in answer[:100] and b"isError" not in answer, answer[:500]


def cost(kind: str, size: int) -> tuple[float, float]:
    """What one piece of work adds, on a new daemon."""
    config = f"""
        [tools.t]
        image = "host"
        command = ["python3", "-S", "/tool.py", "{kind}", "{size}"]
        volumes = ["{TOOL}:/tool.py:ro"]
        type = "transient"
        [agents.a]
        tools = ["t"]
    """
    call = {"name": "t_0", "arguments": {"x": "x" * size if kind == "bytes" else ""}}
    listing = [request(0, "tools/list", {})]
    calls = [request(it, "tools/call", call) for it in range(size if kind == "calls" else 1)]
    with folder() as home, purser(config, home) as daemon:
        if kind != "items":
            ask(daemon, listing)
        time, memory = usage(daemon)
        ask(daemon, listing if kind == "items" else calls)
        if kind == "lines":
            wait_until(lambda: "the last" in daemon.run("logs", "-n", "2"), 0.5)
        time_after, memory_after = usage(daemon)
    return time_after - time, max(memory_after - memory, 1)


def limits(rounds: int) -> Iterator[Row]:
    for kind, (work, size) in WORK.items():
        whole, part = interleave(rounds, *(partial(cost, kind, it) for it in (size, size // PARTS)))
        for column, (what, unit) in enumerate([("processor time", "ms"), ("memory", "MiB")]):
            ours, theirs = [it[column] for it in whole], [it[column] * PARTS for it in part]
            yield Row(f"{work}: {what}", unit, ours, "8 × an eighth", theirs, at_most=1.5)
        if kind == "bytes":
            peaks = [memory for _, memory in whole]
            yield Row(f"{work}: memory", "MiB", peaks, "the goal", [128], at_most=1)
