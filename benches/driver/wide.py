"""Everyday commands at a large size, beside a tenth of it or the plain program for that work."""

import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

from broker import brokered
from containers import services
from contenders import INITIALIZE, folder, purser, request
from host import ECHO, PURSER, Word, milliseconds, run, running, wait_until
from jobs import typical, with_jobs
from limits import TOOL, ask, usage
from table import Row, interleave

# By work and unit.
Figures = dict[tuple[str, str], float]

LINE = (
    '{"time":"2026-01-01T00:00:00.%06dZ","level":"info","actor":"tool","agent":"agent%d","tool":"t",'
    '"run":"5add294e-0c5b-4a53-9d0e-3f6b1c0a77d2","origin":"%s","message":"a usual line"}\n'
)


def cost(work: str, home: Path, *words: Word) -> Figures:
    """The time and the peak memory of a `purser` command, whose output is thrown away."""
    command = ("sh", "-c", 'exec time -f %M -o peak "$@" >/dev/null', "sh", PURSER, *words)
    took = milliseconds(lambda: run(*command, cwd=home))
    return {(work, "ms"): took, (work, "MiB"): int((home / "peak").read_text()) / 1024}


def tenfold(rounds: int, measure: Callable[[int], Figures], size: int) -> Iterator[Row]:
    whole, part = interleave(rounds, partial(measure, size), partial(measure, size // 10))
    for key in whole[0]:
        ours, theirs = [it[key] for it in whole], [it[key] * 10 for it in part]
        yield Row(key[0].format(size), key[1], ours, "10 × a tenth", theirs, at_most=1.5)


def moving_in(count: int) -> Figures:
    entries = {
        f"s{it}": {"command": str(ECHO), "args": [str(it)], "env": {"API_KEY": f"key-{it}"}}
        for it in range(count)
    }
    client, pipe = ("--file", "mcp.json", "cursor"), subprocess.PIPE
    with folder() as home:
        (home / "mcp.json").write_text(json.dumps({"mcpServers": entries}, indent=2))
        with purser("", home) as daemon, ExitStack() as editor:
            figures = cost("`import` of {} servers", home, "import", "mcp.json")
            work = "`connect --replace` of them"
            figures |= cost(work, home, "connect", *client, "editor", "--replace")

            def open_editor() -> None:
                for name in entries:
                    command = (*daemon.stdio("editor")["command"], "--tool", name)
                    server = editor.enter_context(running(*command, stdin=pipe, stdout=pipe))
                    assert server.stdin and server.stdout
                    os.write(server.stdin.fileno(), f"{request(0, 'tools/list', {})}\n".encode())
                    assert b'"echo"' in server.stdout.readline()

            figures["An editor that lists each through `purser mcp`", "ms"] = milliseconds(
                open_editor
            )
            return figures | cost("`disconnect`", home, "disconnect", *client)


def listing(count: int) -> Figures:
    tool = f"""image = "host"\nvolumes = ["{TOOL}:/tool.py:ro"]
        command = ["python3", "-S", "/tool.py", "described", "{count}"]"""
    with folder() as home, purser(services(tool, 1).replace("a0", "a"), home) as daemon:
        daemon.await_tools(1)
        took = typical(lambda: ask(daemon, [request(0, "tools/list", {})]))()
    return {("`tools/list` of {:,} tools", "ms"): took}


def waking(rounds: int) -> Iterator[Row]:
    tool = 'package = "npm:@modelcontextprotocol/server-memory"\nstart_timeout = "10m"'
    call = request(1, "tools/call", {"name": "read_graph", "arguments": {}})
    with folder() as home, purser(services(f'{tool}\nsleep_after = "1s"', 1), home) as daemon:

        def asleep(work: Callable[[], str]) -> float:
            wait_until(lambda: daemon.tools()[0]["state"] == "sleeping", 0.2)
            return milliseconds(lambda: work().index("entities"))

        def direct() -> str:
            script = next(
                home.glob(".purser/images/packages/*/node_modules/.bin/mcp-server-memory")
            )
            return run("node", script, input=f"{request(0, 'initialize', INITIALIZE)}\n{call}\n")

        woken = partial(daemon.run, "call", "a0", "t_read_graph")
        asleep(woken)
        ours, theirs = interleave(rounds, partial(asleep, woken), partial(asleep, direct))
    yield Row(
        "A call that wakes an npm tool", "ms", ours, "`node` on the host", theirs, at_most=1.2
    )


def projects() -> Iterator[Row]:
    with folder() as home, purser(services('$ECHO\nproject = "rw"', 1), home), folder() as parent:
        command = (PURSER, "-c", home / "purser.toml", "call", "a0", "t_echo", '{"text":"a"}')
        times = [
            milliseconds(partial(run, *command, cwd=tempfile.mkdtemp(dir=parent)))
            for _ in range(100)
        ]
    work = "A first call in a new project, the last 10 of 100"
    yield Row(work, "ms", times[-10:], "the first 10", times[:10], at_most=1.5)


def many_containers(count: int) -> Figures:
    with folder() as home, purser(services("$ECHO", count), home) as daemon:
        daemon.await_tools(count)
        runs = [cost("`ps` with {:,} containers", home, "ps") for _ in range(9)]
    return {key: median(it[key] for it in runs) for key in runs[0]}


def journal(lines: int) -> Figures:
    """Of 1,000 agents. 270,000 lines fill all its segments."""
    with folder() as home:
        (home / "purser.toml").touch()
        (home / ".purser/logs").mkdir(parents=True)
        for stream, origin in (("actors", "actor"), ("calls", "call"), ("output", "output")):
            for segment in range(4):
                numbers = range(segment * lines // 12, (segment + 1) * lines // 12)
                text = "".join(LINE % (it, it % 1000, origin) for it in numbers)
                (home / f".purser/logs/{stream}-{segment + 1:06}.jsonl").write_text(text)
        figures = cost("`logs` of a full journal, {:,} lines", home, "logs")
        figures |= cost("`logs AGENT`", home, "logs", "agent700")
        return figures | cost("`logs -n 20`", home, "logs", "-n", "20")


def copies(rounds: int, parent: Path, work: str) -> Iterator[Row]:
    """Of `parent/source`, which the container has as a volume."""
    config = f'[agents.a]\nimage = "host"\ncommand = ["cat"]\nvolumes = ["{parent}:/v"]'
    tar = partial(run, "sh", "-c", "tar -c source | tar -x -C copy", cwd=parent)

    def timed(copy: Callable[[], object]) -> float:
        (parent / "copy").mkdir()
        took = milliseconds(copy)
        assert (parent / "copy/source").exists()
        shutil.rmtree(parent / "copy")
        return took

    with folder() as home, purser(config, home) as daemon:
        daemon.run("exec", "a", "true")
        inward = partial(daemon.run, "cp", f"{parent}/source", "a:/v/copy")
        outward = partial(daemon.run, "cp", "a:/v/source", f"{parent}/copy")
        *ours, theirs = interleave(rounds, *(partial(timed, it) for it in (inward, outward, tar)))
    for way, times in zip(("in", "out"), ours, strict=True):
        yield Row(f"`cp` of {work}, {way}", "ms", times, "`tar` piped to `tar`", theirs, at_most=2)


def files(rounds: int) -> Iterator[Row]:
    with folder() as parent:
        run("truncate", "--size=1G", parent / "source")
        yield from copies(rounds, parent, "1 GiB")
    # In memory, since a disk can take minutes to delete them.
    with tempfile.TemporaryDirectory(dir="/dev/shm") as name:
        for number in range(50_000):
            file = Path(name, "source", str(number // 100), str(number))
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(b"x" * 1000)
        yield from copies(rounds, Path(name), "50,000 files")


def streams(rounds: int) -> Iterator[Row]:
    with brokered() as (ours, direct, _):
        many = [json.loads(ours("events {} 100"))["p50"] for _ in range(rounds)]
        work = "An event's delay on 100 brokered streams of 200 a second"
        yield Row(work, "ms", many, "the goal", [5], at_most=1)
        loads = (partial(milliseconds, partial(it, "download {} 1024")) for it in (ours, direct))
        through, bare = interleave(rounds, *loads)
        yield Row("A brokered stream of 1 GiB", "ms", through, "no broker", bare, at_most=5)


def queue(count: int) -> Figures:
    with with_jobs(count * 200) as daemon:
        figures = cost("`jobs --all` with 100,000 stored", daemon.home, "jobs", "--all")

        def send_all() -> None:
            ids = [daemon.run("send", "a", "hello", "--detach") for _ in range(count)]
            daemon.run("jobs", "wait", ids[-1].strip())

        return figures | {
            ("{} jobs, from `send --detach` to the last reply", "ms"): milliseconds(send_all)
        }


def message(mebibytes: int) -> Figures:
    with (
        folder() as home,
        purser('[agents.a]\nimage = "host"\ncommand = ["wc", "-c"]', home) as daemon,
    ):
        daemon.run("send", "a", "hello")
        before, size = usage(daemon), mebibytes << 20
        assert int(run(PURSER, "send", "a", cwd=home, input="x" * size)) == size
        added = (after - then for after, then in zip(usage(daemon), before, strict=True))
    work = "A message of {} MiB, in daemon and proxy"
    return dict(zip([(work, "ms"), (work, "MiB")], added, strict=True))


def commands(rounds: int) -> Iterator[Row]:
    with with_jobs(1) as daemon:
        inside = typical(lambda: daemon.run("exec", "a", "true"))
        ours, bare = interleave(rounds, inside, typical(lambda: run("true")))
    added = [one - other for one, other in zip(ours, bare, strict=True)]
    yield Row("What `exec` adds to its command", "ms", added, "the goal", [5], at_most=1)


def wide(rounds: int) -> Iterator[Row]:
    yield from tenfold(rounds, moving_in, 200)
    yield from tenfold(rounds, listing, 2000)
    yield from waking(rounds)
    yield from projects()
    yield from tenfold(1, many_containers, 1000)
    yield from tenfold(rounds, journal, 270_000)
    yield from commands(rounds)
    yield from files(rounds)
    yield from streams(rounds)
    yield from tenfold(rounds, queue, 500)
    yield from tenfold(rounds, message, 60)
