"""A container's network, live mounts and databases."""

import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from calls import ONE_TOOL
from contenders import folder, purser, succeed
from host import (
    CACHE,
    ECHO,
    ROOT,
    free_port,
    is_listening,
    milliseconds,
    run,
    running,
    wait_until,
)
from table import Row, interleave

TCP = ROOT / "target/release/tcp"
SIZE = 256 << 20
GIT = "git -c safe.directory=* -c user.name=bench -c user.email=bench@localhost"

Shell = Callable[[str], str]


def on_host(script: str) -> str:
    return run("sh", "-c", script)


def network(rounds: int) -> Iterator[Row]:
    """The same client and server on both sides. A rotating secret makes the proxy relay too."""
    port = free_port()
    tool = f"""
        image = "host"
        command = ["/programs/{ECHO.name}"]
        volumes = ["./programs:/programs:ro"]
        network = ["localhost:{port}"]
    """
    config = f"""
        [tools.plain]
        {tool}
        [tools.holder]
        {tool}
        secrets.TOKEN = {{ mode = "rotating", file = "/run/login/token" }}
        [agents.a]
        tools = ["plain", "holder"]
        bind = {{ TOKEN = "token" }}
    """
    with folder() as home, running(TCP, "serve", str(port)):
        (home / "programs").mkdir()
        for program in (ECHO, TCP):
            shutil.copy(program, home / "programs")
        wait_until(lambda: is_listening(port))
        with purser(config, home, {"token": "1"}) as daemon:
            server = daemon.server("a")

            def in_tool(name: str, work: str) -> float:
                return float(succeed(server, f"{name}_sh", f"/programs/tcp {work} {port}"))

            def beside(work: str) -> float:
                return float(run(TCP, work, str(port)))

            for work, title, unit, goal in (
                ("download", "download", "MiB/s", {"at_least": 0.7}),
                ("connections", "new connections", "/s", {"at_least": 0.5}),
                ("round-trip", "round trip, p50", "µs", {"at_most": 1.5}),
            ):
                plain, holder, host = interleave(
                    rounds,
                    partial(in_tool, "plain", work),
                    partial(in_tool, "holder", work),
                    partial(beside, work),
                )
                yield Row(f"A container's {title}", unit, plain, "the host's", host, **goal)
                yield Row("The same, with a rotating secret", unit, holder, "the host's", host)


def fill(place: Path) -> None:
    for number in range(5000):
        file = place / f"repo/{number // 50}/{number}.txt"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"{number}\n")
    on_host(f"cd {place}/repo && git init -q && {GIT} add . && {GIT} commit -qm files")


@contextmanager
def bindfs(source: Path, target: Path) -> Iterator[None]:
    target.mkdir()
    with running("bindfs", "-f", source, target):
        wait_until(target.is_mount)
        yield


def mounts(rounds: int) -> Iterator[Row]:
    config = """
        [tools.t]
        $ECHO
        type = "transient"
        mounts = [{ agent = "/workspace", tool = "/data" }]
        [agents.a]
        image = "host"
        command = ["cat"]
        volumes = ["./ours:/workspace"]
        tools = ["t"]
    """
    with folder() as home:
        fill(home / "ours")
        fill(home / "theirs")
        with purser(config, home) as daemon, bindfs(home / "theirs", home / "bound"):
            server = daemon.server("a")

            def in_tool(script: str) -> str:
                return succeed(server, "t_sh", script)

            def read(shell: Shell, source: Path, mount: Path) -> float:
                """A new file each time, which is in the host's cache and not in the mount's."""
                file = source / os.urandom(8).hex()
                file.write_bytes(os.urandom(1 << 20) * (SIZE >> 20))
                script = f"dd if={mount}/{file.name} of=/dev/null bs=1M 2>&1 | grep ^{SIZE}"
                elapsed = milliseconds(lambda: shell(script))
                file.unlink()
                return elapsed

            def status(shell: Shell, source: Path, mount: Path) -> float:
                """Measures after a pause that lets the mount's cache expire."""
                (source / "repo/0/0.txt").write_text(os.urandom(8).hex())
                on_host("sleep 1.1")
                script = f'test "$({GIT} -C {mount}/repo status --short)" = " M 0/0.txt"'
                return milliseconds(lambda: shell(script))

            ours = (in_tool, home / "ours", Path("/data"))
            theirs = (on_host, home / "theirs", home / "bound")
            status(*ours)
            status(*theirs)
            times = interleave(rounds, lambda: read(*ours), lambda: read(*theirs))
            yield Row("Live mount: reading 256 MiB", "ms", times[0], "bindfs", times[1], at_most=3)
            times = interleave(rounds, lambda: status(*ours), lambda: status(*theirs))
            work = "Live mount: `git status` on 5,000 files"
            yield Row(work, "ms", times[0], "bindfs", times[1], at_most=1.2)


@contextmanager
def postgres(home: Path, programs: Path) -> Iterator[None]:
    home.mkdir()
    run("chown", "nobody", home)
    run(
        programs / "initdb",
        "--auth=trust",
        "--username=admin",
        home / "data",
        user="nobody",
        cwd=home,
    )
    options = ["-D", str(home / "data"), "-k", str(home), "-c", "listen_addresses="]
    with running(
        programs / "postgres", *options, "-c", "log_min_messages=panic", user="nobody", cwd=home
    ):
        wait_until(lambda: "ready" in on_host(f"cat {home}/data/postmaster.pid || true"))
        yield


@contextmanager
def pgbouncer(server: Path) -> Iterator[str]:
    port, files = free_port(), CACHE / "pgbouncer"
    (server / "pgbouncer.ini").write_text(
        f"[databases]\npostgres = host={server} user=admin\n[pgbouncer]\nauth_type = any\n"
        f"listen_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
    )
    libraries = {"LD_LIBRARY_PATH": ":".join(map(str, files.glob("usr/lib/*-linux-gnu")))}
    command = (files / "usr/sbin/pgbouncer", "--quiet", "--user=nobody", server / "pgbouncer.ini")
    with running(*command, env=libraries):
        wait_until(lambda: is_listening(port))
        yield f"postgres://admin@127.0.0.1:{port}/postgres?sslmode=disable"


def database(rounds: int) -> Iterator[Row]:
    """Both contenders connect to the same server, on its Unix socket."""
    found = [
        *Path("/usr/lib/postgresql").glob("*/bin"),
        *ROOT.glob("target/fixtures/*/usr/lib/postgresql/*/bin"),
    ]
    programs = next(it for it in found if (it / "postgres").exists())

    def pgbench(shell: Shell, url: str, clients: int) -> float:
        report = shell(f'{programs}/pgbench -S -T 2 -c {clients} "{url}"')
        return float(re.findall(r"tps = ([\d.]+)", report)[0])

    with folder() as home, postgres(home / "pg", programs), pgbouncer(home / "pg") as bouncer:
        config = f'[database]\nurl = "postgres://admin@/postgres?host={home}/pg"\n{ONE_TOOL}'
        with purser(config, home) as daemon:
            server = daemon.server("a")
            ours = (lambda script: succeed(server, "t_sh", script)), "$DATABASE_URL"
            theirs = on_host, bouncer
            for shell, url in (ours, theirs):
                shell(f'{programs}/pgbench --initialize --quiet "{url}"')
            for clients in (1, 8):
                rates = interleave(
                    rounds, partial(pgbench, *ours, clients), partial(pgbench, *theirs, clients)
                )
                work = f"`pgbench -S -c {clients}` from a container"
                yield Row(work, "/s", rates[0], "PgBouncer on the host", rates[1], at_least=0.85)
