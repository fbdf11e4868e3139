"""Where a read ends makes no difference to what the proxy sends."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forebay._proxy import client, wire
from forebay._proxy.verdicts import judge
from tests.proxy.raw import FLUSH, SYNC, close, describe, parse, query, run
from tests.proxy.unplugged import Unplugged

_names = st.sampled_from(["", "a", "b"])
_texts = st.sampled_from(["select 1", "set a.b = 1", "begin", "deallocate a", "select lastval()", ""])
_requests = st.one_of(
    st.builds(query, _texts),
    st.builds(parse, _names, _texts),
    st.builds(run, _names, st.integers()),
    st.builds(describe, _names),
    st.builds(close, _names),
    st.sampled_from([SYNC, FLUSH, wire.message(b"c"), wire.message(b"d", wire.READY)]),
    st.binary(max_size=8),
)
_values = st.lists(
    st.none() | st.sampled_from([wire.READY, b"1\0\0\0\4"]) | st.binary(max_size=6), max_size=3
)


@settings(max_examples=60)
@given(st.lists(_requests, max_size=6).map(b"".join))
def test_requests_split_at_every_byte(stream):
    def outcome(*reads):
        pair = Unplugged()
        pair.from_client(*reads)
        return pair.to_client, pair.client.closed or pair.to_server

    whole = outcome(stream)
    for cut in range(len(stream)):
        assert outcome(stream[:cut], stream[cut:]) == whole
    assert outcome(*(bytes([byte]) for byte in stream)) == whole


@settings(max_examples=30)
@given(st.lists(_values, max_size=3))
def test_replies_split_at_every_byte(rows):
    notice = wire.message(b"N", b"Mnote\0\0")
    visible = (
        wire.message(b"2") + b"".join(map(wire.data_row, rows)) + notice + wire.command_complete("SELECT")
    )
    stream = wire.message(b"3") + visible + wire.READY  # the first answers a Close of the proxy's own
    for cut in range(len(stream)):
        pair = Unplugged()
        pair.server.unnamed = parse("", "another client's")
        pair.from_client(run("") + SYNC)
        pair.from_server(stream[:cut])
        assert pair.releases == 0
        pair.from_server(stream[cut:])
        assert (pair.to_client, pair.releases) == (visible + wire.READY, 1)


def test_a_message_too_long_to_hold_split_at_every_byte(monkeypatch):
    monkeypatch.setattr(client, "_HELD_WHOLE", 40)
    stream = parse("a", "select $1") + run("a", "x" * 100) + SYNC
    whole = Unplugged()
    whole.from_client(stream)
    for cut in range(len(stream)):
        pair = Unplugged()
        pair.from_client(stream[:cut], stream[cut : cut + 7], stream[cut + 7 :])
        assert pair.to_server == whole.to_server


@given(_values)
def test_a_row_is_read_as_it_was_written(values):
    buffer = bytearray(wire.data_row(values) + b"Z")
    kind, body = wire.take_message(buffer, 1000)
    assert (kind, wire.parse_data_row(body), buffer) == (b"D", values, b"Z")


@pytest.mark.parametrize("body", [b"", b"user\0", b"user\0app\0", b"user\0app\0\0x", b"\0app\0\0"])
def test_a_malformed_startup_packet_is_refused(body):
    with pytest.raises(wire.WireError):
        wire.parse_startup(body)


def test_a_client_outlives_a_server_lost_while_the_databases_code_is_checked():
    pair = Unplugged()
    pair.server.group.plan_check(pair.server, 0.0)
    pair.from_client(query("select"))
    pair.from_server(wire.READY)
    assert pair.server.errand is not None
    pair.server.connection_lost(None)
    assert (pair.client.closed, pair.client.blocked, pair.releases) == (False, False, 1)


def test_a_verdict_is_shared_only_where_digits_cannot_matter():
    assert judge(b"select md5(name) from items") is None
    assert judge(b"select md6(name) from items").leaves_state
    assert judge(b"select $a1$ $a1$, $a2$ ; listen x; -- $a2$") is None
    assert judge(b"select $a1$ $a2$, $a1$ ; listen x; -- $a2$").leaves_state
