"""A client and its server connection without sockets, so that a test decides where each read ends."""

import itertools
from types import SimpleNamespace

from forebay._proxy import handover, state, statements
from forebay._proxy.client import Client
from forebay._proxy.group import Group
from forebay._proxy.records import Destination, Rules, Session, Totals
from forebay._proxy.server import Server


def _nothing(*arguments):
    pass


def _transport(written):
    names = ("close", "abort", "pause_reading", "resume_reading", "get_write_buffer_size", "get_extra_info")
    return SimpleNamespace(write=written.extend, **dict.fromkeys(names, _nothing))


class Unplugged:
    def __init__(self):
        statements._serials = itertools.count(1)  # so that two runs give their copies the same names
        self.to_client, self.to_server, self.releases = bytearray(), bytearray(), 0
        lender = SimpleNamespace(
            site=_nothing, is_overdue=_nothing, take=lambda *_: self.server, give_back=self._give_back
        )
        relay = SimpleNamespace(rules=Rules(), lender=lender, forget=_nothing, note_disconnect=_nothing)
        relay.loop = SimpleNamespace(call_soon=lambda callback: callback())
        group = Group(relay, Destination("app", "db", 5432, "app", "app"), Totals(), 0)
        self.server = Server(group, Session(_transport(self.to_server), {}, 1, _nothing))
        self.server.link = SimpleNamespace(running=0, clocked=0.0)
        self.client = Client(group, _transport(self.to_client), "app", bytes(8), state.DEFAULTS, _nothing)
        handover.greet(self.client, b"")
        self.client.resume()
        self.to_client.clear()

    def from_client(self, *reads):
        for data in filter(None, reads):
            self.client.data_received(data)

    def from_server(self, *reads):
        for data in filter(None, reads):
            self.server.data_received(data)

    def _give_back(self, server, now):
        self.releases += 1
