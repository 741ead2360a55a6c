"""A native tool with the tools of `toolbox.py`. It logs its registration. Its arguments:

    secrets, dependencies   what it declares
    refuse                  the body with which it refuses to register
    register_after          a file that it waits for before it answers /register
    collect_after           the same for /secrets/collect, creating /shared/collecting first
    list_after              the same for tools/list; it then creates /shared/answered after a call
    note_feeds              makes it create /shared/fed-VALUE for each value that it has taken

It refuses a feed that holds the value "refuse-this-feed".
"""

import json
from pathlib import Path
from typing import ClassVar

from http_server import Handler, serve
from toolbox import Json, log, wait_for


class Native(Handler):
    arguments: ClassVar[Json] = {}

    def post_register(self, request: Json) -> None:
        log(f"registered {json.dumps(request, sort_keys=True)}")
        self.arguments.update(request["arguments"] or {})
        wait_for(self.arguments.get("register_after", "/"))
        if "refuse" in self.arguments:
            self.answer(self.arguments["refuse"], 400)
        else:
            declared = self.arguments.keys() & {"secrets", "dependencies"}
            self.answer({name: self.arguments[name] for name in declared})

    def post_mcp(self, message: Json) -> None:
        if message.get("method") == "tools/list":
            wait_for(self.arguments.get("list_after", "/"))
        super().post_mcp(message)
        if message.get("method") == "tools/call" and "list_after" in self.arguments:
            Path("/shared/answered").touch()

    def post_secrets(self, values: Json) -> None:
        if "refuse-this-feed" in values.values():
            self.answer(values, 500)
        else:
            self.toolbox.secrets.update(values)
            for value in values.values() if "note_feeds" in self.arguments else ():
                Path(f"/shared/fed-{value}").touch()
            self.answer({})

    def post_secrets_collect(self, _: Json) -> None:
        if "collect_after" in self.arguments:
            Path("/shared/collecting").touch()
            wait_for(self.arguments["collect_after"])
        self.answer(self.toolbox.secrets)


if __name__ == "__main__":
    serve(Native)
