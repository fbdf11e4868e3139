import asyncio
import threading
from collections import Counter

import pytest

import forebay
import testbed
from forebay._pool import owners
from tests.harness import TENANTS


@pytest.fixture(params=["file", "valkey"])
def store(request, tmp_path):
    return str(tmp_path / "owners") if request.param == "file" else request.getfixturevalue("valkey").url()


class Index:
    def __init__(self, backend, name, tenants=TENANTS, **options):
        self.subject, self.searches, self.probed = backend.pool(), 0, []

        def listed():
            self.searches += 1
            return tenants

        def probe(tenant, key):
            self.probed.append(tenant)
            return self.subject.pool.fetchall("SELECT id FROM item WHERE id = ?", [key])

        self.index = self.subject.pool.owner_index(name, probe, listed, **options)

    def __getattr__(self, method):
        return lambda *args: self.subject.call(getattr(self.index, method), *args)


async def test_a_claimed_key_costs_one_probe(backend, name, store):
    index = Index(backend, name, store=store)
    await index.claim(1, "e")
    backend.admin("e", "INSERT INTO item VALUES (1)")
    assert await index.find(1) == ("e", [(1,)])
    assert (index.probed, index.searches) == (["e"], 0)


async def test_misses_share_a_search_and_stale_entries_heal(backend, name, store):
    index = Index(backend, name, store=store)
    backend.admin("e", "INSERT INTO item VALUES (1)")
    assert {owned.tenant for owned in await asyncio.gather(*(index.find(1) for _ in range(10)))} == {"e"}
    assert index.searches == 1
    backend.admin("e", "DELETE FROM item")
    backend.admin("b", "INSERT INTO item VALUES (1)")
    assert [(await index.find(1)).tenant for _ in range(2)] == ["b", "b"]
    assert index.searches == 2


async def test_random_keys_cannot_start_sweeps(backend, name, store):
    index, other = (
        Index(backend, name, [*TENANTS, "gone"], store=store, searches_per_minute=2) for _ in "12"
    )
    assert [await index.find(key) for key in (1, 1, 2, 2)] == [None] * 4
    assert await other.find(1) is None
    for key in range(3, 10):
        with pytest.raises(forebay.SearchLimited):
            await other.find(key)
    assert (index.searches, other.searches) == (2, 0)
    await index.claim(1, "a")
    backend.admin("a", "INSERT INTO item VALUES (1)")
    assert (await other.find(1)).tenant == "a"


async def test_a_miss_from_before_a_claim_does_not_hinder_healing(backend, name, store):
    index = Index(backend, name, store=store)
    assert await index.find(1) is None
    await index.claim(1, "a")
    backend.admin("b", "INSERT INTO item VALUES (1)")
    assert (await index.find(1)).tenant == "b"


async def test_a_key_of_another_type_does_not_hide_an_object(backend, name, store, monkeypatch):
    monkeypatch.setattr(owners, "_CLAIM_GRACE", 0)
    subject, objects = backend.pool(), {("b", 7), ("c", 8)}
    index = subject.pool.owner_index(
        name, lambda tenant, key: (tenant, key) in objects, TENANTS, store=store, searches_per_minute=3
    )
    await subject.call(index.claim, 7, "b")
    found = [await subject.call(index.find, key) for key in ("7", 7, "8", 8, "7")]
    assert found == [None, ("b", True), None, ("c", True), None]


async def test_a_cursor_is_not_taken_for_an_object(backend, name, store):
    subject = backend.pool()
    index = subject.pool.owner_index(name, lambda tenant, key: iter([]), ["a"], store=store)
    await subject.call(index.claim, 2, "a")
    for key in (1, 2):
        with pytest.raises(forebay.ConfigError, match="cursor"):
            await subject.call(index.find, key)


async def test_slow_searches_do_not_pile_up(backend, name, store, monkeypatch):
    monkeypatch.setattr(owners, "_MINUTE", 0.3)
    monkeypatch.setattr(owners, "_RENEW_EVERY", 0.02)
    subject, finish = backend.pool(), threading.Event()

    def probe(tenant, key):
        return asyncio.to_thread(finish.wait, 10)

    index = subject.pool.owner_index(name, probe, ["a"], store=store, searches_per_minute=1, timeout=0.4)
    try:
        with pytest.raises(forebay.Unavailable, match="goes on"):
            await subject.call(index.find, 1)
        with pytest.raises(forebay.SearchLimited):
            await subject.call(index.find, 2)
    finally:
        finish.set()


async def test_a_conflicting_claim_is_an_error(backend, name, store, monkeypatch):
    index = Index(backend, name, store=store)
    await index.claim(1, "a")
    await index.claim(1, "a")
    assert await index.find(1) is None  # not yet committed, which must not cost the claim
    await index.release(1, "b")
    with pytest.raises(forebay.OwnerConflict):
        await index.claim(1, "b")
    monkeypatch.setattr(owners, "_CLAIM_GRACE", 0)
    await index.claim(1, "b")
    backend.admin("b", "INSERT INTO item VALUES (1)")
    with pytest.raises(forebay.OwnerConflict):
        await index.claim(1, "c")
    await index.release(1, "b")
    await index.claim(1, "c")


async def test_an_incomplete_search_is_not_remembered_as_a_miss(backend, name, store):
    index = Index(backend, name, store=store)
    backend.admin("c", "DROP TABLE item")
    with pytest.raises(forebay.Unavailable):
        await index.find(1)
    backend.admin("c", "CREATE TABLE item AS SELECT 1 AS id")
    assert (await index.find(1)).tenant == "c"


@pytest.mark.parametrize("backend", ["sqlite"], indirect=True)
async def test_processes_share_a_search_and_one_wins_each_claim(backend, name, store, program, tmp_path):
    backend.admin("f", "INSERT INTO item VALUES (7)")
    process = program("race_in_an_index", tmp_path, store, name)
    lines = Counter(process.communicate()[0].splitlines())
    assert lines == {"search": 1, "found f": 3, **{f"won {key}": 1 for key in range(100, 120)}}
    assert process.returncode == 0


async def test_a_dead_store_and_bad_input_start_no_search(backend, name):
    index = Index(backend, name, store=testbed.Valkey().url())
    for key, error in [(1, forebay.Unavailable), ("k" * 1025, forebay.ConfigError), (None, TypeError)]:
        with pytest.raises(error):
            await index.find(key)
    assert index.searches == 0
    with pytest.raises(forebay.ConfigError, match="only one search"):
        index.subject.pool.owner_index(name, lambda tenant, key: None, iter(TENANTS))
