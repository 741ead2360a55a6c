"""Everything that needs a registry. It is done once, and starts none of the servers."""

import json
import os
import shutil
import subprocess
import time
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import readme
from catalog import Server

CACHE = Path("target/fixtures/servers").resolve()
STATE = CACHE / "state/purser"
PURSER = os.environ.get("PURSER_UNDER_TEST", "")
CLIENTS = ["@anthropic-ai/claude-code@2.1.358", "@openai/codex@0.177.4"]


def run(*command: str | Path, check: bool = True, **options: Any) -> str:
    done = subprocess.run(
        command, text=True, capture_output=True, stdin=subprocess.DEVNULL, check=False, **options
    )
    assert not check or done.returncode == 0, f"{command}:\n{done.stdout}{done.stderr}"
    return done.stdout


def wait_until(what: str, holds: Callable[[], object]) -> None:
    deadline = time.monotonic() + 120
    while not holds():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.1)


@contextmanager
def running(*command: str | Path, **options: Any) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen(command, text=True, stdin=subprocess.PIPE, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


def forget_state() -> None:
    """Leaves only the installed packages."""
    for entry in STATE.glob("*"):
        if entry.name != "images":
            run("rm", "-rf", entry)


def entry_of(server: Server) -> tuple[str, readme.Entry]:
    file = CACHE / "readme" / server.package.replace("/", "+")
    if not file.exists():
        file.parent.mkdir(exist_ok=True)
        file.write_text(readme.download(server))
    return readme.first_entry(file.read_text(), server)


def install(packages: list[str]) -> None:
    """Has Purser install those that it lacks. No agent lists them, so none is started."""
    forget_state()
    config = CACHE / "install.toml"
    tools = [f"[tools.t{n}]\npackage = {json.dumps(it)}\n" for n, it in enumerate(packages)]
    config.write_text(f"listen = '127.0.0.1:0'\nstate_dir = '{STATE}'\n{''.join(tools)}")
    purser = [PURSER, "-c", config]
    with running("nice", *purser, "up", stderr=subprocess.DEVNULL):
        wait_until("the daemon", lambda: run(*purser, "ps", "--json", check=False))
        installed = {row["name"] for row in json.loads(run(*purser, "image", "ls", "--json"))}
        for number, package in enumerate(packages):
            if package not in installed:
                print(f"installing {package}", flush=True)
                # If it fails, `connect` must leave that server as it is.
                subprocess.run([*purser, "image", "pull", f"t{number}"], check=False)


def fixture(name: str) -> Path:
    folder = CACHE / name
    if not (folder / ".built").exists():
        print(f"preparing {name}", flush=True)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        FIXTURES[name](folder)
        (folder / ".built").touch()
    return folder


def npm_install(folder: Path, *arguments: str) -> None:
    run("nice", "npm", "install", "--prefix", folder, "--no-audit", "--no-fund", *arguments)


def chromium(folder: Path) -> None:
    """Debian's, also packed as Playwright's download host has it."""
    if not shutil.which("chromium"):
        run("apt-get", "-qq", "install", "--no-install-recommends", "chromium")
    with zipfile.ZipFile(folder / "chromium.zip", "w") as archive:
        for file in Path("/usr/lib/chromium").rglob("*"):
            name = str(file.relative_to("/usr/lib/chromium"))
            archive.write(file, f"chrome-linux64/{'chrome' if name == 'chromium' else name}")
    # Playwright also downloads this, and runs it only to record a video.
    with zipfile.ZipFile(folder / "ffmpeg.zip", "w") as archive:
        archive.writestr("ffmpeg-linux", "")


def readability(folder: Path) -> None:
    """What the fetch server installs beside its code at its first HTML page."""
    manifests = STATE.glob("images/**/site-packages/readabilipy/javascript/package.json")
    shutil.copy(next(manifests), folder)
    npm_install(folder, "--ignore-scripts")


FIXTURES: dict[str, Callable[[Path], None]] = {
    "chromium": chromium,
    "clients": lambda folder: npm_install(folder, *CLIENTS),
    "postgres": lambda _: None,
    "readability": readability,
}
