"""Measures Purser beside its peers, and prints the table of docs/performance.md."""

import argparse
import os
import re
from pathlib import Path

from broker import broker
from calls import calls, large, neighbour, secrets, threads
from containers import fleet, idle, memory, sleepers, starts
from data import database, mounts, network
from jobs import jobs
from limits import limits
from logins import logins
from table import HEAD
from wide import wide

ALL = (
    calls,
    secrets,
    broker,
    logins,
    jobs,
    large,
    neighbour,
    threads,
    starts,
    memory,
    sleepers,
    idle,
    fleet,
    network,
    mounts,
    database,
    limits,
)
WORK = {it.__name__: it for it in (*ALL, wide)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="benches/run", description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument(
        "work", nargs="*", help=f"any of {', '.join(WORK)}; by default all but wide"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.work) - WORK.keys():
        parser.error(f"no work {', '.join(unknown)}; choose from {', '.join(WORK)}")

    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    print(
        f"{os.cpu_count()} cores ({', '.join(set(models))}), Linux {os.uname().release}"
    )
    print(
        f"Load before the first round: {os.getloadavg()[0]:.1f}\n\n{HEAD}", flush=True
    )
    for name in arguments.work or [it.__name__ for it in ALL]:
        for row in WORK[name](arguments.rounds):
            print(row, flush=True)


if __name__ == "__main__":
    main()
