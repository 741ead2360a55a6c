"""Many agents at once on one login that the daemon refreshes, beside one agent."""

import json
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from contenders import folder, purser
from host import PURSER, running
from table import Row, interleave

PROGRAMS = Path(__file__).parents[2] / "tests/programs"
AGENTS = 64
WORK = "use\nsleep 10\nuse"


def waiting(count: int) -> float:
    """The seconds until `count` agents have answered, from no container and an expired token."""
    pipe = subprocess.PIPE
    program = (sys.executable, PROGRAMS / "login_issuer.py")
    with (
        folder() as home,
        running(*program, stdin=pipe, stdout=pipe) as issuer,
    ):
        assert issuer.stdin and issuer.stdout
        host = f"localhost:{int(issuer.stdout.readline())}"
        agent = f"""
            image = "host"
            command = ["python3", "-S", "/client.py"]
            volumes = ["{PROGRAMS}/login_client.py:/client.py:ro"]
            env = {{ LOGIN_FILE = "/login/auth.json", ISSUER = "{host}" }}
            bind.LOGIN = "login"
            secrets.LOGIN.mode = "oauth"
            secrets.LOGIN.file = "/login/auth.json"
            secrets.LOGIN.token_url = "http://{host}/oauth/token"
            secrets.LOGIN.hosts = ["{host}"]
        """
        config = "".join(f"[agents.a{number}]{agent}" for number in range(count))
        login = {
            "oauth": {"accessToken": "expired", "refreshToken": "refresh.me.0.S3CRET"}
        }
        with purser(config, home, {"login": json.dumps(login)}):
            began = time.perf_counter()
            sends = [
                subprocess.Popen(
                    [PURSER, "send", f"a{it}", WORK], cwd=home, stdout=pipe, text=True
                )
                for it in range(count)
            ]
            replies = [send.communicate()[0] for send in sends]
            took = time.perf_counter() - began
        assert all(reply.count('"login": "me.1"') == 2 for reply in replies), replies
        events = issuer.communicate()[0].decode()
        assert events.count("issued") == 1 and "refused" not in events, events
        return took


def logins(rounds: int) -> Iterator[Row]:
    many, one = interleave(rounds, partial(waiting, AGENTS), partial(waiting, 1))
    work = f"{AGENTS} agents with 10 s of work each on one login, and one refresh"
    yield Row(work, "s", many, "one agent", one, at_most=1.5)
