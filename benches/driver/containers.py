"""What a container costs: its start, its return, its memory, and many of them."""

import json
import os
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from calls import ONE_TOOL, column
from contenders import (
    Podman,
    Purser,
    call,
    dcc_mcp_server,
    folder,
    podman,
    purser,
    succeed,
)
from host import (
    PURSER,
    family,
    load,
    mebibytes,
    milliseconds,
    processor_milliseconds,
    wait_until,
)
from table import Row, interleave

PODMAN = "`podman run -i`"
IDLE_SECONDS = 10
SERVERS = [
    'package = "npm:@modelcontextprotocol/server-everything"',
    'package = "npm:@modelcontextprotocol/server-filesystem"\nargs = ["/tmp"]',
    'package = "npm:@modelcontextprotocol/server-memory"',
    'package = "npm:@modelcontextprotocol/server-sequential-thinking"',
    'package = "pypi:mcp-server-git"',
    'package = "pypi:mcp-server-time"',
]


def services(image: str, count: int) -> str:
    agents = "".join(f'[agents.a{number}]\ntools = ["t"]\n' for number in range(count))
    return f"[tools.t]\n{image}\n{agents}"


def podman_start(engine: Podman) -> float:
    start = time.perf_counter()
    tool = engine.first_result()
    elapsed = time.perf_counter() - start
    tool.communicate()
    return elapsed * 1e3


def starts(rounds: int) -> Iterator[Row]:
    rounds *= 2
    with podman() as engine, folder() as home:
        image = f'image = "oci-archive:{engine.archive}"'
        transient = f'[tools.new]\n{image}\ntype = "transient"\n[agents.new]\ntools = ["new"]\n'
        with purser(services(image, rounds) + transient, home) as daemon:
            daemon.await_tools(rounds)
            # Each service is killed only once, because only its first restart is immediate.
            victims, new = daemon.tools(), daemon.server("new")

            def start() -> float:
                assert all(it["name"] != "new" for it in daemon.tools())
                elapsed = milliseconds(lambda: succeed(new, "new_echo"))
                daemon.run("stop", "new")
                return elapsed

            def come_back() -> float:
                victim = victims.pop()
                server = daemon.server(victim["attached"][0])
                (program,) = (
                    Path("/proc/{pid}/task/{pid}/children".format(**victim)).read_text().split()
                )
                killed = time.perf_counter()
                os.kill(int(program), signal.SIGKILL)
                wait_until(lambda: call(server, "t_echo"), 0)
                return (time.perf_counter() - killed) * 1e3

            start()
            podman_start(engine)
            ours, back, theirs = interleave(rounds, start, come_back, partial(podman_start, engine))
    yield Row("Cached image to first result", "ms", ours, PODMAN, theirs, at_most=1 / 3)
    yield Row("SIGKILL to the next good result", "ms", back, PODMAN, theirs, at_most=1 / 2)


def pss(daemon: Purser) -> float:
    return mebibytes(family(daemon.pid), "Pss")


def memory(rounds: int) -> Iterator[Row]:
    count = 20
    with podman() as engine:

        def ours(count: int) -> float:
            config = services(f'image = "oci-archive:{engine.archive}"', count)
            with folder() as home, purser(config, home) as daemon:
                daemon.await_tools(count)
                return pss(daemon)

        def theirs() -> float:
            tools = [engine.first_result() for _ in range(count)]
            each = mebibytes([it.pid for it in tools] + engine.monitors(), "Pss") / count
            for tool in tools:
                tool.communicate()
            return each

        empty, full, each = interleave(min(rounds, 3), lambda: ours(0), lambda: ours(count), theirs)
    added = [(after - before) / count for before, after in zip(empty, full)]
    work = f"Memory that each of {count} idle containers adds (Pss)"
    yield Row(work, "MiB", added, "Podman", each, at_most=1 / 5)
    work, shares = "The same, with its share of the daemon", [it / count for it in full]
    yield Row(work, "MiB", shares, "Podman", each, at_most=1 / 5)


def sleepers(_rounds: int) -> Iterator[Row]:
    """Five tools of each package. One round, because it installs them."""
    names = [f"t{number}" for number in range(5 * len(SERVERS))]

    def config(sleep_after: str) -> str:
        keys = f'start_timeout = "10m"\nsleep_after = "{sleep_after}"\nkeep_session = true'
        tools = (f"[tools.{name}]\n{server}\n{keys}\n" for name, server in zip(names, SERVERS * 5))
        return f"{''.join(tools)}[agents.a]\ntools = {names}\n"

    def size(daemon: Purser, state: str) -> float:
        deadline = time.monotonic() + 900
        while [it["state"] for it in daemon.tools()] != [state] * len(names):
            assert time.monotonic() < deadline, daemon.tools()
            time.sleep(1)
        listed = json.loads(daemon.run("tools", "a", "--json"))["tools"]
        assert {it["name"].split("_")[0] for it in listed} == set(names)
        return pss(daemon)

    with folder() as home:
        with purser(config("1h"), home) as daemon:
            awake = [size(daemon, "running")]
            file = home / "purser.toml"
            file.write_text(file.read_text().replace('"1h"', '"1s"'))
            daemon.run("reload")
            wait_until(lambda: not any(it["run"] for it in daemon.tools()), 1)
            unused = size(daemon, "sleeping")
            for name in names:
                # It has no such tool, but must wake to say so.
                subprocess.run([PURSER, "call", "a", f"{name}_none"], cwd=home, capture_output=True, check=False)
            assert all(it["run"] for it in daemon.tools())
            used = size(daemon, "sleeping")
        with purser(config("1h"), home) as daemon:
            restarted = size(daemon, "sleeping")
    work = f"{len(names)} npm and PyPI servers"
    yield Row(f"{work}, asleep and never called (Pss)", "MiB", [unused], "the goal", [100], at_most=1)
    yield Row("The same, asleep after a call to each", "MiB", [used], "the goal", [100], at_most=1)
    yield Row("The same, after a restart of the daemon", "MiB", [restarted], "all awake", awake)


def idle(rounds: int) -> Iterator[Row]:
    with ExitStack() as stack:
        pairs = []
        for _ in range(min(rounds, 3)):
            daemon = stack.enter_context(purser(ONE_TOOL, stack.enter_context(folder())))
            peer = stack.enter_context(dcc_mcp_server())
            load(daemon.server("a"), "t_echo", calls=100)
            peer.load("echo", calls=100)
            pairs.append((daemon.pid, peer.pid))
        pids = [pid for pair in pairs for pid in pair]
        # The threads that a start used end after 10 s.
        time.sleep(12)
        before = [processor_milliseconds(family(pid)) for pid in pids[::2]]
        time.sleep(IDLE_SECONDS)
        spent = [processor_milliseconds(family(pid)) - then for pid, then in zip(pids[::2], before)]
        sizes = [mebibytes([pid], "Rss") for pid in pids]
    yield Row("Idle daemon (RSS)", "MiB", sizes[::2], peer.name, sizes[1::2])
    work = f"Processor time in {IDLE_SECONDS} idle seconds"
    yield Row(work, "ms", spent, "that time", [IDLE_SECONDS * 1e3], at_most=0)


def fleet(rounds: int) -> Iterator[Row]:
    def measure(count: int) -> dict[str, float]:
        with folder() as home:
            start = time.perf_counter()
            with purser(services("$ECHO", count), home) as daemon:
                wait_until(lambda: (home / "log").read_text().count(" running") >= count, 0.02)
                each = (time.perf_counter() - start) * 1e3 / count
                daemon.await_tools(count)
                times = sorted(
                    load(daemon.server(f"a{it}"), "t_echo", calls=2000)["p50"] for it in range(5)
                )
                return {"start": each, "memory": pss(daemon) / count, "p50": times[2]}

    many, few = interleave(min(rounds, 3), lambda: measure(500), lambda: measure(50))
    for name, work, unit in (
        ("start", "start time for each", "ms"),
        ("memory", "memory for each", "MiB"),
        ("p50", "one call, p50", "ms"),
    ):
        ours, theirs = column(many, name), column(few, name)
        yield Row(f"500 services: {work}", unit, ours, "50 services", theirs, at_most=1.2)
