"""schema_check.py PURSER EVERY_KEY [CONFIG...]: prints where `purser schema` and `purser check` differ.

`check` names the valid choices when it refuses a key or a value. So each table and each value of
EVERY_KEY is spoilt in turn, and those choices are compared with the schema's.
"""

import copy
import json
import re
import subprocess
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jsonschema import Draft7Validator

PURSER, EVERY_KEY, *CONFIGS = sys.argv[1:]
NONSENSE = "?" * 9
SCHEMA = json.loads(subprocess.check_output([PURSER, "schema"]))
VALIDATOR = Draft7Validator(SCHEMA)
TEXT = Path(EVERY_KEY).read_text()
SAMPLE = tomllib.loads(TEXT)

Schema = dict[str, Any]
Place = tuple[str | int, ...]


def toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {toml(it)}" for key, it in value.items()) + "}"
    return f"[{', '.join(map(toml, value))}]" if isinstance(value, list) else json.dumps(value)


def refusal(config: dict[str, Any]) -> str:
    Path("probe.toml").write_text("".join(f'"{key}" = {toml(it)}\n' for key, it in config.items()))
    command = [PURSER, "-c", "probe.toml", "check"]
    return subprocess.run(command, capture_output=True, text=True, check=False).stderr


def choices(place: Place) -> set[str]:
    """The choices that `check` suggests for an invalid value at `place`."""
    config = parent = copy.deepcopy(SAMPLE)
    for step in place[:-1]:
        parent = parent[step]
    parent[place[-1]] = NONSENSE
    offer = r"unknown (?:key|value).*help: (?:did you mean `(\S+)`|.*the choices are ([\w, -]+))"
    found = re.search(offer, refusal(config), re.DOTALL)
    return set((found[1] or found[2]).strip().split(", ")) if found else set()


def resolve(schema: Schema, value: Any) -> Schema:
    """The part of `schema` that describes `value`."""
    if "$ref" in schema:
        return resolve(SCHEMA["definitions"][schema["$ref"].split("/")[-1]], value)
    forms = schema.get("anyOf", schema.get("allOf", []))
    fitting = (form for form in forms if VALIDATOR.evolve(schema=form).is_valid(value))
    return resolve(next(fitting), value) if forms else schema


def walk(written: Schema, value: Any, place: Place) -> Iterator[tuple[Place, set[str]]]:
    """Each key and value that can be made invalid, and the choices that the schema offers."""
    schema = resolve(written, value)
    if isinstance(value, dict):
        keys = schema.get("properties", {})
        is_closed = schema.get("additionalProperties") is False
        barred = written.get("not", {}).get("required", [])
        yield (*place, NONSENSE), set(keys) - set(barred) if is_closed else set()
        for key, item in value.items():
            if rule := keys.get(key, schema.get("additionalProperties")):
                yield from walk(rule, item, (*place, key))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from walk(schema["items"], item, (*place, index))
    elif schema.get("type") == "boolean":
        yield place, {"true", "false"}
    else:
        yield place, set(schema.get("enum", []))


def differences() -> Iterator[str]:
    Draft7Validator.check_schema(SCHEMA)
    for file in [EVERY_KEY, *CONFIGS]:
        for error in VALIDATOR.iter_errors(tomllib.loads(Path(file).read_text())):
            yield f"{file}: {error.json_path}: {error.message}"
    if refused := refusal(SAMPLE):
        yield refused
    if refused or not VALIDATOR.is_valid(SAMPLE):
        return
    for place, offered in walk(SCHEMA, SAMPLE, ()):
        taken, name = choices(place), ".".join(str(step) for step in place if step != NONSENSE)
        yield from (f"{name}: add {it} to src/config/schema.json" for it in taken - offered)
        yield from (f"{name}: the schema has {it}, which is refused" for it in offered - taken)
        if place[-1] == NONSENSE:
            # Not every build takes that table.
            wanted = offered - {"kubernetes"}
            unused = (it for it in wanted if not re.search(rf"\b{it}\b ?[=.\]]", TEXT))
            yield from (f"{name}: add {it} to {EVERY_KEY}" for it in unused)


sys.exit("\n".join(differences()) or None)
