"""`native_agent.py`, except that it answers `/register` with the file `/shared/registration`."""

from pathlib import Path

from http_server import serve
from native_agent import Agent
from toolbox import Json


class Hostile(Agent):
    def post_register(self, _: Json) -> None:
        self.answer(Path("/shared/registration").read_text())


if __name__ == "__main__":
    serve(Hostile)
