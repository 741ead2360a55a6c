"""Finds the entry that a package's README tells people to paste."""

import json
import re
import shlex
import subprocess
import tarfile
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from catalog import Server

Entry = dict[str, Any]


def download(server: Server) -> str:
    """The README in the package itself."""
    with tempfile.TemporaryDirectory() as folder:
        is_npm = server.package.startswith("npm:")
        pip = "python3 -m pip download --quiet --no-deps --only-binary :all:"
        command = "npm pack --silent --ignore-scripts" if is_npm else pip
        subprocess.run([*command.split(), server.name], cwd=folder, check=True, capture_output=True)
        [file] = Path(folder).iterdir()
        if is_npm:
            with tarfile.open(file) as archive:
                return archive.extractfile("package/README.md").read().decode()
        with zipfile.ZipFile(file) as wheel:
            [name] = [it for it in wheel.namelist() if it.endswith(".dist-info/METADATA")]
            return wheel.read(name).decode()


def first_entry(readme: str, server: Server) -> tuple[str, Entry]:
    """The first JSON entry that runs the package with npx or uvx, or else the first such line."""
    blocks = re.findall(r"```[^\n]*\n(.*?)```", readme, re.DOTALL)
    found = [pair for block in blocks for pair in entries(None, parse(block))]
    lines = [shlex.split(block) for block in blocks if re.fullmatch(r"(npx|uvx) .*\n", block)]
    name = re.sub(r"\W+", "-", server.name).strip("-")
    found += [(name, {"command": command, "args": args}) for command, *args in lines]
    return next(pair for pair in found if server.name in " ".join(pair[1]["args"]))


def parse(block: str) -> Any:
    """READMEs have comments in their JSON, and leave out its outer braces."""
    text = re.sub(r"\s// .*", "", block).strip()
    try:
        return json.loads(text if text.startswith("{") else f"{{{text}}}")
    except ValueError:
        return None


def entries(name: str | None, value: Any) -> Iterator[tuple[str, Entry]]:
    if not isinstance(value, dict):
        return
    if name and value.get("command") in ("npx", "uvx"):
        yield name, value
    for pair in value.items():
        yield from entries(*pair)
