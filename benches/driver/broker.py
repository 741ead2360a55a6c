"""A key that is put into a header on the way, by Purser's broker and by mitmproxy."""

import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import patch

from contenders import folder, purser
from host import CACHE, HTTPS, free_port, is_listening, run, running, wait_until
from table import Row, interleave

KEY = "sk-bench-0123456789abcdefghijABCDEFGHIJ"
CERTIFY = """req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=bench
    -addext subjectAltName=DNS:localhost -addext basicConstraints=CA:FALSE
    -keyout key.pem -out cert.pem"""

# Runs the client with these arguments, in which {} stands for the port.
Client = Callable[[str], str]


def on_host(port: int, key: str, authority: Path, arguments: str) -> str:
    settings = {"KEY": key, "SSL_CERT_FILE": str(authority)}
    return run(HTTPS, *arguments.format(port).split(), env=settings)


@contextmanager
def mitmproxy(home: Path, server: int) -> Iterator[Client]:
    """As a reverse proxy, which spares it the CONNECT. It prints nothing."""
    port = free_port()
    options = [f"--mode=reverse:https://localhost:{server}@127.0.0.1:{port}", "--quiet"]
    options += [f"--modify-headers=|~q|Authorization|Bearer {KEY}", f"--set=confdir={home}"]
    options += [f"--set=ssl_verify_upstream_trusted_ca={home}/cert.pem"]
    with running(CACHE / "mitmproxy/bin/mitmdump", *options):
        wait_until(lambda: is_listening(port))
        yield partial(on_host, port, "placeholder", home / "mitmproxy-ca-cert.pem")


@contextmanager
def brokered() -> Iterator[tuple[Client, Client, Callable[[], AbstractContextManager[Client]]]]:
    """The client behind Purser's broker, the client alone, and a way to start mitmproxy."""
    port = free_port()
    config = f"""
        [agents.a]
        image = "host"
        command = ["xargs", "/https"]
        volumes = ["./https:/https:ro"]
        secrets.KEY = {{ env = "KEY", hosts = ["localhost:{port}"] }}
        bind.KEY = "key"
    """
    with folder() as home:
        shutil.copy(HTTPS, home)
        run("openssl", *CERTIFY.split(), cwd=home)
        with (
            running(HTTPS, "serve", str(port), cwd=home, env={"KEY": KEY}),
            patch.dict(os.environ, SSL_CERT_FILE=str(home / "cert.pem")),
            purser(config, home, {"key": KEY}) as daemon,
        ):
            yield (
                lambda arguments: daemon.run("send", "a", arguments.format(port)),
                partial(on_host, port, KEY, home / "cert.pem"),
                partial(mitmproxy, home, port),
            )


def broker(rounds: int) -> Iterator[Row]:
    with brokered() as (ours, direct, start_peer), start_peer() as theirs:

        def measure(client: Client, arguments: str, figure: str) -> float:
            return float(json.loads(client(arguments))[figure])

        def added(client: Client, arguments: str) -> float:
            return measure(client, arguments, "p50") - measure(direct, arguments, "p50")

        both = (ours, theirs)
        one = interleave(rounds, *(partial(added, it, "requests {} 1000 1") for it in both))
        work = "Added to an HTTPS request whose key is swapped, median"
        yield Row(work, "ms", one[0], "mitmproxy", one[1], at_most=0.2)
        load = "requests {} 4000 16"
        many = interleave(rounds, *(partial(measure, it, load, "rate") for it in both))
        work = "Such requests, 16 in flight"
        yield Row(work, "/s", many[0], "mitmproxy", many[1], at_least=10)
        delays = [added(ours, "events {} 1") for _ in range(rounds)]
        yield Row("Added to a stream's event, median", "ms", delays, "the goal", [1], at_most=1)
