"""Seeded random clients get the same replies through the proxy as from the server itself."""

import os
import random

import pytest

from forebay._proxy import wire
from tests.proxy.conftest import running
from tests.proxy.raw import FLUSH, SYNC, Raw, close, describe, parse, query, run

SEEDS = range(int(os.environ.get("PROXY_SCRIPT_SEEDS", "6")))
_STATE = (
    "select current_setting('search_path'), current_setting('work_mem'), current_setting('timezone'),"
    " coalesce(current_setting('app.tag', true), ''), current_user, current_setting('application_name'),"
    " array(select pg_listening_channels() order by 1), to_regclass('pg_temp.scratch') is not null,"
    " (select count(*) from pg_locks where locktype = 'advisory' and pid = pg_backend_pid())"
)
_STATEMENTS = [
    *[_STATE] * 6,
    *["begin", "commit", "rollback"] * 2,
    "savepoint a",
    "rollback to a",
    "release a",
    "set search_path = texts, public",
    "set search_path to numbers, public",
    "set local search_path = numbers, public",
    "set work_mem = '{n}MB'",
    "set local work_mem = '{n}MB'",
    "set time zone 'Asia/Tokyo'",
    "set app.tag = 'it''s {n} é'",
    "select set_config('app.tag', '{n}', false)",
    "set role relay_reader",
    "reset role",
    "reset search_path",
    "listen channel",
    "unlisten *",
    "create temp table scratch (n int)",
    "drop table scratch",
    "select pg_advisory_lock_shared({n})",
    "select pg_advisory_unlock_all()",
    "select 1 / (random() * 0)::int",
    "selec",
    "",
    "select repeat('x', {n} * 9000) from generate_series(1, {n})",
    "do $$begin raise notice 'note'; end$$",
    "copy (select generate_series(1, {n})) to stdout",
    "deallocate all",
]
_NAMES = ["", "", "a", "b", "c"]


def _request(rng):
    """Messages that end in one ReadyForQuery."""

    def sql():
        return rng.choice(_STATEMENTS).format(n=rng.randrange(1, 9))

    if rng.random() < 0.5:
        several = f"{sql()}; {sql()}"
        return query(rng.choices([sql(), several, f"deallocate {rng.choice('abc')}"], [12, 3, 1])[0])
    steps = []
    for _ in range(rng.randrange(1, 4)):
        name = rng.choice(_NAMES)
        fresh = close(name) + parse(name, sql())
        choices = [fresh + run(name), fresh + describe(name), parse(name, _STATE), close(name), FLUSH]
        choices += run(name or "a"), describe(name or "a") + run(name or "a")
        steps += rng.choices(choices, [5, 2, 1, 1, 1, 5, 1])
    return b"".join(steps) + SYNC


def _comparable(replies):
    """In a failed transaction, a statement that must be parsed again fails at its Describe, not its Bind."""
    kept = []
    for reply in replies:
        while reply == ("E", "25P02") and kept and kept[-1][0] in "tn":
            kept.pop()
        kept.append(reply)
    return kept


def _readable(data):
    rest = bytearray(data.replace(_STATE.encode(), b"STATE".ljust(len(_STATE), b"\0")))
    messages = iter(lambda: wire.take_message(rest, 2**31), None)
    return " | ".join(
        b" ".join((kind, body.replace(b"\0", b" ").strip())).decode() for kind, body in messages
    )


@pytest.fixture(scope="module", params=["transaction", "session"])
def proxy(request, backend):
    with running(backend, request.param, default_pool_size=3, max_prepared_statements=2) as proxy:
        yield proxy


@pytest.mark.parametrize("seed", SEEDS)
def test_three_interleaved_clients_see_what_they_would_directly(backend, proxy, raw, seed):
    rng = random.Random(seed)
    startups = [{}, {"application_name": "second"}, {"options": "-c statement_timeout=50s"}]
    pairs = [(raw(backend, **startup), raw(proxy, **startup), []) for startup in startups]
    for _ in range(150):
        direct, proxied, history = rng.choice(pairs)
        requests = [_request(rng) for _ in range(rng.choice([1, 1, 1, 3]))]
        data = b"".join(requests)
        history.append(_readable(data))
        cut = rng.randrange(len(data))
        proxied.send(data[:cut])
        expected = direct.ask(data, times=len(requests))
        got = proxied.ask(data[cut:], times=len(requests))
        assert _comparable(got) == _comparable(expected), "\n".join(history[-6:])
        assert proxied.reported == direct.reported, "\n".join(history[-6:])


def test_a_conversation_sent_a_byte_at_a_time(backend, narrow):
    copy = query("begin; copy items (name) from stdin") + wire.message(b"d", b"new\n") + wire.message(b"c")
    data = parse("a", "select $1::int") + run("a", 7) + SYNC + copy + query("rollback")
    direct, proxied = Raw(backend), Raw(narrow)
    try:
        for index in range(len(data)):
            proxied.send(data[index : index + 1])
        assert proxied.read(times=3) == direct.ask(data, times=3)
    finally:
        direct.close()
        proxied.close()
