"""What a call costs."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

from contenders import Purser, dcc_mcp_server, folder, mcp_proxy, purser
from host import ECHO, Json, load, milliseconds, processor_milliseconds
from table import Row, interleave

ONE_TOOL = '[tools.t]\n$ECHO\n[agents.a]\ntools = ["t"]\n'
LOGIN = "/login/token"


def column(results: list[dict[str, float]], name: str) -> list[float]:
    return [result[name] for result in results]


def calls(rounds: int) -> Iterator[Row]:
    with (
        folder() as home,
        purser(ONE_TOOL, home) as daemon,
        dcc_mcp_server() as first,
        mcp_proxy() as second,
    ):
        daemon.await_tools(1)
        peers = [first, second]
        contenders = [partial(load, daemon.server("a"), "t_echo")]
        contenders += [partial(peer.load, "echo") for peer in peers]
        through_stdio = partial(load, daemon.stdio("a"), "t_echo")
        stdio, ours, *theirs = interleave(
            rounds, *(partial(it, calls=3000) for it in [through_stdio, *contenders])
        )
        for it in ("p50", "p99"):
            for peer, times in zip(peers, theirs):
                work = f"One call over HTTP, {it}"
                yield Row(work, "ms", column(ours, it), peer.name, column(times, it), at_most=0.9)
        work = "One call through `purser mcp`, p50"
        yield Row(work, "ms", column(stdio, "p50"), "over HTTP", column(ours, "p50"), at_most=1)
        ours, *theirs = interleave(
            rounds, *(partial(it, calls=100, pause_ms=5) for it in contenders)
        )
        for peer, times in zip(peers, theirs):
            work = "One call after a pause of 5 ms, p50"
            yield Row(work, "ms", column(ours, "p50"), peer.name, column(times, "p50"))
        ours, *theirs = interleave(
            rounds, *(partial(it, calls=15000, in_flight=16) for it in contenders)
        )
        for peer, rates in zip(peers, theirs):
            work = "Calls, 16 in flight"
            yield Row(work, "/s", column(ours, "rate"), peer.name, column(rates, "rate"), at_least=2)


def fsync(path: Path) -> dict[str, float]:
    """Times an fdatasync of one page that is rewritten in place, which is the cheapest kind."""
    file = os.open(path, os.O_WRONLY | os.O_CREAT)

    def commit() -> None:
        os.pwrite(file, os.urandom(4096), 0)
        os.fdatasync(file)

    times = [milliseconds(commit) for _ in range(200)]
    os.close(file)
    return {"p50": median(times)}


def secrets(rounds: int) -> Iterator[Row]:
    config = f"""
        [tools.none]
        $ECHO
        [tools.fixed]
        $ECHO
        secrets.KEY = {{ env = "KEY" }}
        [tools.rotating]
        $ECHO
        secrets.LOGIN = {{ mode = "rotating", file = "{LOGIN}" }}
        [agents.a]
        tools = ["none", "fixed", "rotating"]
        bind = {{ KEY = "key", LOGIN = "login" }}
    """
    first = 10**12
    with folder() as home, purser(config, home, {"key": "a-key", "login": str(first)}) as daemon:
        us = partial(load, daemon.server("a"), calls=2000)
        results = interleave(
            rounds,
            lambda: us("none_echo"),
            lambda: us("fixed_echo"),
            lambda: us("rotating_echo"),
            lambda: us("rotating_rotate", text=LOGIN, expect="rotated", calls=200),
            lambda: fsync(home / "fsync"),
            lambda: us("none_echo", calls=100, pause_ms=5),
            lambda: us("rotating_echo", calls=100, pause_ms=5),
        )
        assert int(daemon.run("vault", "get", "login")) == first + rounds * 220
    none, fixed, unchanged, rotates, syncs, *paused = (column(it, "p50") for it in results)
    yield Row("One call with a fixed secret", "ms", fixed, "no secret", none, at_most=1.3)
    work = "One call with a rotating secret, unchanged"
    yield Row(work, "ms", unchanged, "no secret", none, at_most=1.3)
    yield Row("The same after a pause of 5 ms", "ms", paused[1], "no secret", paused[0])
    floor = [call + sync for call, sync in zip(none, syncs)]
    yield Row("One call that rotates", "ms", rotates, "no secret, and one fdatasync", floor, at_most=2)


def large(rounds: int) -> Iterator[Row]:
    size = 8 << 20
    ask = partial(load, calls=20, text=str(size), expect="xxxx", length=size)
    with folder() as home, purser(ONE_TOOL, home) as daemon:
        daemon.await_tools(1)
        results = interleave(
            rounds,
            partial(ask, daemon.server("a"), "t_large"),
            partial(ask, daemon.stdio("a"), "t_large"),
            partial(ask, {"command": [str(ECHO)]}, "large"),
        )
    http, stdio, bare = (column(it, "p50") for it in results)
    yield Row("An 8 MiB result over HTTP", "ms", http, "a bare pipe", bare, at_most=1.3)
    yield Row("An 8 MiB result through `purser mcp`", "ms", stdio, "a bare pipe", bare, at_most=1.3)


def threads(rounds: int) -> Iterator[Row]:
    """Eight agents call at once, each its own tool."""
    agents, count = [f"a{it}" for it in range(8)], 5000
    config = "[tools.t]\n$ECHO\n" + "".join(f'[agents.{it}]\ntools = ["t"]\n' for it in agents)

    def microseconds(daemon: Purser) -> float:
        servers, before = [daemon.server(it) for it in agents], processor_milliseconds([daemon.pid])
        with ThreadPoolExecutor(len(agents)) as pool:
            list(pool.map(partial(load, tool="t_echo", calls=count, in_flight=16), servers))
        # The load client adds a tenth as a warm-up.
        return (processor_milliseconds([daemon.pid]) - before) * 1e3 / (len(agents) * count * 1.1)

    counts = [1, 2, 4, 8]
    with ExitStack() as stack:
        homes = {it: stack.enter_context(folder()) for it in counts}
        daemons = [stack.enter_context(purser(f"threads = {it}\n{config}", homes[it])) for it in counts]
        one, *more = interleave(rounds, *(partial(microseconds, it) for it in daemons))
    for number, times in zip(counts[1:], more):
        work = f"The daemon's processor time for a call, on {number} threads"
        yield Row(work, "µs", times, "on one", one, at_most=1.2)


def neighbour(rounds: int) -> Iterator[Row]:
    config = '[tools.t]\n$ECHO\n[tools.n]\n$ECHO\n[agents.a]\ntools = ["t"]\n[agents.b]\ntools = ["n"]\n'
    size = 30 << 20

    def p99_beside(server: Json) -> float:
        with ThreadPoolExecutor() as pool:
            timed = pool.submit(load, ours.server("a"), "t_echo", calls=600, pause_ms=1)
            while not timed.done():
                load(server, "n_large", calls=10, text=str(size), expect="xxxx", length=size)
            return timed.result()["p99"]

    with folder() as a, folder() as b, purser(config, a) as ours, purser(config, b) as other:
        same, apart = interleave(rounds, *(partial(p99_beside, it.server("b")) for it in (ours, other)))
    work = "One call, p99, while a neighbour moves 30 MiB results"
    yield Row(work, "ms", same, "it is on another daemon", apart)
