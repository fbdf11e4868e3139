"""Feeds arbitrary bytes to the proxy's parsers and to a client's state machine, with no server.

pip install atheris && python -m tests.proxy.fuzz -max_total_time=300
"""

import sys
from contextlib import suppress

import atheris

with atheris.instrument_imports(include=["forebay"]):
    from forebay._proxy import state, verdicts, wire
    from tests.proxy.unplugged import Unplugged


def one_input(data):
    with suppress(wire.WireError):
        state.from_startup(wire.parse_startup(data))
    with suppress(wire.WireError):
        wire.take_packet(bytearray(data), 10_000)
    verdicts.judge(data)
    # A first byte chooses between raw bytes and framed ones, which get further.
    stream = data[1:]
    if data[:1] > b"\x20":
        stream = b"".join(wire.message(part[:1], part[1:]) for part in stream.split(b"\xff") if part)
    cut = sum(data) % (len(stream) + 1)
    whole = Unplugged()
    whole.from_client(stream)
    split = Unplugged()
    split.from_client(stream[:cut], stream[cut:])
    assert (whole.client.closed, whole.to_client) == (split.client.closed, split.to_client)
    assert whole.client.closed or whole.to_server == split.to_server


if __name__ == "__main__":
    atheris.Setup(sys.argv, one_input)
    atheris.Fuzz()
