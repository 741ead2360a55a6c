"""What a job costs: a message beside its bare command, and `purser jobs` on a large store."""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from statistics import median

from contenders import Purser, folder, purser
from host import milliseconds, run
from table import Row, interleave

AGENT = '[agents.a]\nimage = "host"\ncommand = ["cat"]'

# Copies of the one real job. Listing reads no reply, so they need none.
COPY = """
WITH RECURSIVE copies(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM copies WHERE n + 1 < ?)
INSERT INTO jobs (id, agent, sender, state, exit, queued_at, ended_at)
SELECT printf('%012x', n), agent, sender, state, exit, queued_at, ended_at FROM copies, jobs
"""


def typical(work: Callable[[], object]) -> Callable[[], float]:
    return lambda: median(milliseconds(work) for _ in range(30))


@contextmanager
def with_jobs(count: int) -> Iterator[Purser]:
    with folder() as home:
        with purser(AGENT, home) as first:
            first.run("send", "a", "hello")
        with closing(sqlite3.connect(home / ".purser/purser.db")) as store, store:
            store.execute(COPY, (count,))
        with purser(AGENT, home) as daemon:
            yield daemon


def jobs(rounds: int) -> Iterator[Row]:
    with with_jobs(100) as few, with_jobs(100_000) as many:
        listed = [typical(lambda: many.run("jobs")), typical(lambda: few.run("jobs"))]
        large, small = interleave(rounds, *listed)
        assert few.run("send", "a", "hello") == "hello"
        sent = typical(lambda: few.run("send", "a", "hello"))
        through, bare = interleave(rounds, sent, typical(lambda: run("cat", input="hello")))
    added = [one - other for one, other in zip(through, bare, strict=True)]
    work = "What `purser send` to a running agent adds to its command"
    yield Row(work, "ms", added, "the goal", [5], at_most=1)
    yield Row("`purser jobs` with 100,000 stored", "ms", large, "100 stored", small, at_most=2)
