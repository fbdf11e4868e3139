"""Valkey, with nothing kept on disk: a restart empties it."""

import redis

from testbed.programs import find_program
from testbed.server import HOST, Server


class Valkey(Server):
    def __init__(self):
        super().__init__()
        self._program = find_program("valkey-server")

    def admin(self):
        return redis.Redis(HOST, self.port)

    def url(self, database=0, port=None):
        return f"redis://{HOST}:{port or self.port}/{database}"

    def _command(self):
        return [self._program, "--bind", HOST, "--port", self.port, "--save", "", "--appendonly", "no"]
