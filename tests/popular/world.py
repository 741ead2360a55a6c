"""A user's machine, in network and mount namespaces that are connected only to the stand-ins."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from catalog import PROOF, Server
from prepare import CACHE, STATE, run, running, wait_until

HOME = CACHE / "home"
PROJECT = HOME / "shop"
FILES = HOME / "Documents"
LOG = HOME / "services.log"
# It owns the project, so the tools that work there do not run as root.
OWNER = 1000

# A public address, since containers reach no other by default.
FAR = "11.0.0.2"
LOCAL_PORT = 3000


def furnish() -> None:
    shutil.rmtree(HOME, ignore_errors=True)
    files = {
        FILES / "note": f"a {PROOF}",
        HOME / "Desktop/empty": "",
        HOME / ".gitconfig": f"[user]\nname = Ada\nemail = ada@{PROOF}.example\n",
        PROJECT / "jam.js": f"const {PROOF} = 1;\n",
        PROJECT / "eslint.config.mjs": 'export default [{ rules: { "no-unused-vars": "error" } }];',
    }
    for path, text in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    run("git", "init", PROJECT)
    run("git", "-C", PROJECT, "commit", "--allow-empty", "--message=Start", env=environment())
    run("chown", "-R", f"{OWNER}:{OWNER}", PROJECT)


def environment() -> dict[str, str]:
    return {
        "HOME": str(HOME),
        "LANG": "C.UTF-8",
        "PATH": os.environ["PATH"],
        "SSL_CERT_FILE": str(HOME / "authority.pem"),
        "XDG_STATE_HOME": str(STATE.parent),
    }


@contextmanager
def services(servers: list[Server]) -> Iterator[None]:
    """Call it in new namespaces."""
    needs = {need: server for server in servers for need in server.needs}
    hosts = {url.split("/")[0] for server in servers for url in server.service if ":" not in url}
    # The one that npm uses when it has no settings.
    registry = run("npm", "config", "get", "registry", "--globalconfig=/none", env=environment())
    hosts.add(registry.split("/")[2])
    run("ip", "link", "set", "lo", "up")
    cover("/etc/hosts", "127.0.0.1 localhost\n" + "".join(f"{FAR} {host}\n" for host in hosts))
    cover("/etc/resolv.conf", f"nameserver {FAR}\n")
    identity = certify(hosts)
    with ExitStack() as stack, LOG.open("a") as log:

        def start(*command: str | Path) -> subprocess.Popen[str]:
            return stack.enter_context(running(*command, stdout=subprocess.PIPE, stderr=log))

        script = [sys.executable, "-B", Path(__file__).with_name("services.py")]
        far = start("unshare", "--net", *script, "0.0.0.0", identity, "80", "443")
        near = start(*script, "127.0.0.1", identity, str(LOCAL_PORT))
        assert far.stdout.readline() == near.stdout.readline() == "ready\n"
        run("ip", "link", "add", "cable", "type", "veth", "peer", "cable", "netns", str(far.pid))
        for prefix, address in [([], "11.0.0.1"), (["nsenter", "-n", f"-t{far.pid}"], FAR)]:
            run(*prefix, "ip", "address", "add", f"{address}/24", "dev", "cable")
            run(*prefix, "ip", "link", "set", "cable", "up")
        if "chromium" in needs:
            install_as_chrome()
        if "postgres" in needs:
            stack.enter_context(postgres(needs["postgres"].key))
        yield


def requests() -> str:
    """A line for each request that the stand-ins have had."""
    return LOG.read_text()


def cover(path: str, text: str) -> None:
    file = HOME / Path(path).name
    file.write_text(text)
    run("mount", "--bind", file, path)


def certify(hosts: set[str]) -> Path:
    """Makes a private authority, and returns the file with the stand-ins' key and certificate."""
    new = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "2", "-subj"]
    authority = [
        "-addext",
        "keyUsage=keyCertSign",
        "-keyout",
        "authority.key",
        "-out",
        "authority.pem",
    ]
    run(*new, "/CN=Test authority", *authority, cwd=HOME)
    names = ",".join(f"DNS:{host}" for host in hosts)
    leaf = ["-addext", f"subjectAltName={names}", "-addext", "basicConstraints=CA:FALSE"]
    signer = ["-CA", "authority.pem", "-CAkey", "authority.key"]
    identity = HOME / "identity.pem"
    identity.write_text(run(*new, "/CN=Stand-in", *leaf, *signer, "-keyout", "-", cwd=HOME))
    return identity


def install_as_chrome() -> None:
    """The READMEs' entries use Google Chrome, which no registry has. Debian's Chromium takes its place."""
    run("mount", "-t", "tmpfs", "-o", "mode=755", "opt", "/opt")
    Path("/opt/google/chrome").mkdir(parents=True)
    Path("/opt/google/chrome/chrome").symlink_to(shutil.which("chromium"))


@contextmanager
def postgres(password: str) -> Iterator[None]:
    programs = max(Path("/usr/lib/postgresql").glob("*/bin"))
    with tempfile.TemporaryDirectory() as folder:
        shutil.chown(folder, "postgres")
        user = {"user": "postgres", "cwd": folder}
        run(programs / "initdb", "--no-sync", "--auth-host=scram-sha-256", "data", **user)
        with running(
            programs / "postgres", "-Ddata", "-k", folder, stderr=subprocess.DEVNULL, **user
        ):
            wait_until(
                "PostgreSQL",
                lambda: "accepting" in run(programs / "pg_isready", "-h", folder, check=False),
            )
            for statement in [
                f"create user me password '{password}'",
                "create database mydb",
            ]:
                run(programs / "psql", "-h", folder, "-c", statement, **user)
            table = f"create table fruit as select '{PROOF}' as name; grant select on fruit to me"
            run(programs / "psql", "-h", folder, "-c", table, "mydb", **user)
            yield
