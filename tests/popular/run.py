"""Puts each server's README entry in Claude Code's file, runs `purser import` and `purser connect
--replace`, and has the entry that is then in the file do the server's job. See tests/servers."""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import prepare
import world
from catalog import PLAYWRIGHT, PROOF, SERVERS, Server
from prepare import CACHE, PURSER, run, running
from readme import Entry
from world import FILES, HOME, LOCAL_PORT, PROJECT

# A full run fails if fewer servers work.
FEWEST = 28
CALL_SECONDS = 300

CLAUDE_FILE = HOME / ".claude.json"
CONFIG = HOME / ".config/purser/purser.toml"
MODEL = os.path.abspath("tests/programs/model.py")
MODEL_KEY = "model-key"
FOR_CLIENTS = ("server-filesystem", "server-github", "server-time")

as_user = partial(run, cwd=PROJECT, env=world.environment())


def filled(value: Any, server: Server) -> Any:
    text = json.dumps(value)
    names = {"{key}": server.key, "{home}": HOME, "{project}": PROJECT, "{files}": FILES}
    for old, new in [*server.fill.items(), *names.items()]:
        text = text.replace(old, str(new))
    return json.loads(text)


def do_job(server: Server, entry: Entry) -> None:
    """Starts the entry as an editor does, and makes the server's calls."""
    options = {"cwd": PROJECT, "env": world.environment() | entry.get("env", {})}
    with running(entry["command"], *entry["args"], stdout=subprocess.PIPE, **options) as process:
        deadline = threading.Timer(CALL_SECONDS, process.kill)
        deadline.daemon = True
        deadline.start()

        def send(**message: Any) -> None:
            print(json.dumps({"jsonrpc": "2.0", **message}), file=process.stdin, flush=True)

        def ask(method: str, **params: Any) -> Any:
            send(id=1, method=method, params=params)
            answer = next((it for it in map(json.loads, process.stdout) if "method" not in it), {})
            assert "result" in answer and not answer["result"].get("isError"), f"{params}: {answer}"
            return answer["result"]

        client = {"name": "test", "version": "1"}
        ask("initialize", protocolVersion="2025-06-18", capabilities={}, clientInfo=client)
        send(method="notifications/initialized")
        listed = [tool["name"] for tool in ask("tools/list")["tools"]]
        for name, arguments in filled(server.calls, server):
            assert name in listed, f"{name} is not among {listed}"
            content = ask("tools/call", name=name, arguments=arguments)["content"]
        text = "\n".join(part.get("text", "") for part in content)
        assert server.expect in text, f"{server.expect!r} is not in {text!r}"
        deadline.cancel()
    file = filled(server.leaves, server)
    assert not file or os.path.exists(file), f"{file} is not on the host"


def check(what: str, work: Callable[[], object]) -> bool:
    try:
        work()
    except AssertionError as error:
        print(f"FAILED  {what}: {str(error)[:3000]}", flush=True)
        return False
    print(f"ok      {what}", flush=True)
    return True


def move_in(client: str) -> dict[str, dict[str, Any]]:
    as_user(PURSER, "import", client)
    rows = json.loads(as_user(PURSER, "connect", client, "editor", "--replace", "--json"))
    return {row["server"]: row for row in rows}


def downloaded_browser() -> None:
    """Playwright downloads a browser into its home, and its next container still has it."""
    entry = prepare.entry_of(PLAYWRIGHT)[1]
    entry["args"] += ["--browser", "chromium"]
    entry["env"] = {"PLAYWRIGHT_DOWNLOAD_HOST": f"http://localhost:{LOCAL_PORT}"}
    file = HOME / ".cursor/mcp.json"
    file.parent.mkdir()
    file.write_text(json.dumps({"mcpServers": {"browser": entry}}))
    move_in("cursor")
    entry = json.loads(file.read_text())["mcpServers"]["browser"]
    replaced(PLAYWRIGHT, entry)
    downloads = world.requests().count(".zip ")
    as_user(PURSER, "down")
    do_job(PLAYWRIGHT, entry)
    assert 0 < downloads == world.requests().count(".zip "), "it did not download exactly once"


def client_obeys_its_rules(command: Callable[[str], list[str]], **variables: str) -> None:
    """`command` gives the client's command line for a model at that URL."""
    with running(sys.executable, MODEL, MODEL_KEY, stdout=subprocess.PIPE) as model:
        url = f"http://localhost:{model.stdout.readline().strip()}"
        program, *options = command(url)
        variables = world.environment() | variables | {"ANTHROPIC_BASE_URL": url}

        def call(tool: str, **arguments: str) -> str:
            order = f"ORDER call {tool} {json.dumps(arguments)}"
            client = CACHE / "clients/node_modules/.bin" / program
            return as_user(client, *options, order, env=variables, timeout=CALL_SECONDS)

        made = FILES / program
        replies = [
            call("mcp__time__get_current_time", timezone="Asia/Tokyo"),
            call("mcp__github__list_commits", owner="a", repo="b"),
            call("mcp__filesystem__create_directory", path=str(made)),
            call("mcp__filesystem__write_file", path=str(made / "denied"), content="written"),
        ]
    assert "+09:00" in replies[0] and PROOF in replies[1] and made.exists(), replies
    assert not (made / "denied").exists(), "the denied call was made"


def claude_code() -> None:
    client_obeys_its_rules(
        lambda _: ["claude", "--print"],
        ANTHROPIC_API_KEY=MODEL_KEY,
        CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC="1",
        CLAUDE_CODE_MAX_RETRIES="0",
    )


def codex() -> None:
    statuses = move_in("codex")
    assert all(row["status"] == "replaced" for row in statuses.values()), statuses
    client_obeys_its_rules(
        lambda url: ["codex", "exec", "--skip-git-repo-check", f"-copenai_base_url='{url}/v1'"],
        CODEX_API_KEY=MODEL_KEY,
    )


def write_client_files(entries: dict[str, Entry]) -> None:
    """Each has a rule against the filesystem server's `write_file`, from before Purser."""
    CLAUDE_FILE.write_text(json.dumps({"mcpServers": entries}))
    allowed = ["time", "github", "filesystem"]
    rules = {"allow": [f"mcp__{it}" for it in allowed], "deny": ["mcp__filesystem__write_file"]}
    lines = ["analytics.enabled = false", "features.plugins = false"]
    for name in filter(entries.__contains__, allowed):
        entry = entries[name]
        lines += [f"[mcp_servers.{name}]", "default_tools_approval_mode = 'approve'"]
        lines += [f"{key} = {json.dumps(entry[key])}" for key in ("command", "args")]
        lines += [f"env.{key} = {json.dumps(it)}" for key, it in entry.get("env", {}).items()]
        lines += ["disabled_tools = ['write_file']"] * (name == "filesystem")
    files = {".claude/settings.json": json.dumps({"permissions": rules})}
    for path, text in (files | {".codex/config.toml": "\n".join(lines)}).items():
        (HOME / path).parent.mkdir()
        (HOME / path).write_text(text)


def test(servers: list[Server], has_clients: bool) -> bool:
    named = {name: (it, entry) for it in servers for name, entry in [prepare.entry_of(it)]}
    before = {name: filled(entry, server) for name, (server, entry) in named.items()}
    write_client_files(before)
    with world.services(servers):
        try:
            statuses = move_in("claude-code")
            after = json.loads(CLAUDE_FILE.read_text())["mcpServers"]

            def outcome(name: str) -> bool | None:
                server, row = named[name][0], statuses[name]
                if row["status"] == "kept" and after[name] == before[name]:
                    print(f"kept    {server.package}: {row['reason'][:1000]}", flush=True)
                    return None
                return check(
                    f"{server.package} {server.job}", lambda: replaced(server, after[name])
                )

            with ThreadPoolExecutor(2) as pool:
                outcomes = list(pool.map(outcome, named))
            works = outcomes.count(True)
            if PLAYWRIGHT in servers:
                outcomes.append(check("Playwright downloads a browser", downloaded_browser))
            if has_clients:
                outcomes.append(check("Claude Code calls tools and obeys a deny rule", claude_code))
                outcomes.append(check("Codex calls tools and obeys disabled_tools", codex))
        finally:
            as_user(PURSER, "down", check=False)
    print(f"{works} of {len(servers)} servers work. The daemon's log is in {prepare.STATE}.")
    passed, failed, kept = map(outcomes.count, [True, False, None])
    print(f"{passed} passed, {failed} failed, {kept} skipped")
    return failed == 0 and works >= (FEWEST if servers == SERVERS else len(servers))


def replaced(server: Server, entry: Entry) -> None:
    assert "--tool" in entry["args"], f"its entry does not run Purser: {entry}"
    for file in filter(lambda _: server.key, [CLAUDE_FILE, CONFIG]):
        assert server.key not in file.read_text(), f"its key is in {file}"
    do_job(server, entry)


def main(words: list[str]) -> bool:
    has_clients = not words or "clients" in words
    wanted = [*words, *FOR_CLIENTS * has_clients] if words else [""]
    servers = [it for it in SERVERS if any(word in it.package for word in wanted)]
    assert servers, f"no server's package has one of {words}"
    if os.getpid() == 1:
        return test(servers, has_clients)
    for server in servers:
        prepare.entry_of(server)
    prepare.install([server.package for server in servers])
    for name in [need for it in servers for need in it.needs] + ["clients"] * has_clients:
        prepare.fixture(name)
    prepare.forget_state()
    world.furnish()
    # When the first process of the new namespaces ends, all that it has started ends too.
    unshare = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child"]
    return subprocess.call([*unshare, sys.executable, "-B", *sys.argv]) == 0


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:]))
