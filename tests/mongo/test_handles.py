"""What a borrower can and cannot do."""

import asyncio
import gc

import pymongo
import pytest
from pymongo.asynchronous.database import AsyncDatabase
from pymongo.database import Database

import forebay
from tests.harness import until
from tests.mongo.conftest import owner

ELSEWHERE = {"db": "tenant_b", "coll": "stolen"}


async def test_the_handle_is_the_drivers_own_database(backend):
    async with backend.pool(options={"tz_aware": True}).connection("a") as lease:
        db, call = lease.conn, lease.call
        assert isinstance(db, AsyncDatabase if backend.asynchronous else Database)
        assert (db.name, db.codec_options.tz_aware) == ("tenant_a", True)
        await call(db.item.insert_many, [{"_id": n} for n in range(300)])
        assert len(await call(db.item.find().to_list)) == 300
        await call(db.item.aggregate, [{"$out": {"db": "tenant_a", "coll": "copy"}}])
        await call(db["copy"].rename, "renamed")
        assert await call(db.client.tenant_a.renamed.count_documents, {}) == 300
        await call(db.renamed.drop)
        assert (await call(db.client.admin.command, "ping"))["ok"]


async def test_everything_made_from_a_handle_dies_with_it(backend):
    subject = backend.pool()
    async with subject.connection("a") as lease:
        db, call = lease.conn, lease.call
        items, session = db.item, db.client.start_session()
        await call(items.insert_many, [{"_id": n} for n in range(9)])
        unstarted, fetched, still_open = items.find(), items.find(), items.find(batch_size=2)
        aggregated = await call(items.aggregate, [], batchSize=2)
        for cursor in (fetched, still_open, aggregated):
            await call(cursor.next)
        assert backend.status("metrics", "cursor", "open", "total") == 2
    assert backend.status("metrics", "cursor", "open", "total") == 0
    async with subject.connection("a"):
        for use in (
            items.find_one,
            lambda: items.insert_one({}),
            lambda: items.with_options(write_concern=pymongo.WriteConcern(w=0)).insert_many([{}]),
            lambda: db.command("ping"),
            db.list_collection_names,
            db.client.start_session,
            session.start_transaction,
            unstarted.next,
            fetched.next,
            still_open.to_list,
            aggregated.next,
        ):
            with pytest.raises(forebay.ConnectionReleased):
                await subject.call(use)
    await subject.call(still_open.close)
    assert (len(backend.items()), subject.stats().connects) == (9, 1)


async def test_the_accidental_routes_to_another_database_are_refused(backend):
    subject = backend.pool(backend.url(user="root"))
    async with subject.connection("a") as lease:
        db = lease.conn
        by_hand = (AsyncDatabase if backend.asynchronous else Database)(db.client, "tenant_b")
        for use in (
            lambda: db.client.tenant_b,
            lambda: db.client["tenant_b"],
            lambda: db.owner.find().collection.database.client.get_database("tenant_b"),
            lambda: db.client.start_session().client.tenant_b,
            lambda: db.client.drop_database("tenant_b"),
            lambda: db.client.admin["system.version"],
            lambda: db.client.admin.command("listDatabases"),
            by_hand.owner.find_one,
            lambda: by_hand.stolen.insert_one({}),
            lambda: by_hand.stolen.insert_many([{}]),
            db.client.list_database_names,
            db.client.watch,
            lambda: db.client.bulk_write([pymongo.InsertOne({}, namespace="tenant_b.stolen")]),
            lambda: db.owner.aggregate([{"$out": ELSEWHERE}]),
            lambda: db.owner.aggregate([{"$merge": {"into": ELSEWHERE}}]),
            lambda: db.command("aggregate", "owner", pipeline=[{"$out": ELSEWHERE}], cursor={}),
            lambda: db.command("mapReduce", "owner", out={"replace": "stolen", "db": "tenant_b"}),
            lambda: db.owner.rename("stolen", to="tenant_b.stolen"),
        ):
            with pytest.raises(forebay.TenantMismatch):
                await lease.call(use)
        with pytest.raises(forebay.Error, match="belongs to the pool"):
            db.client.close()
    assert sorted(backend.root.tenant_b.list_collection_names()) == ["item", "owner"]
    assert (await owner(subject, "a"), subject.stats().connects) == ("a", 1)


async def test_the_server_enforces_the_statement_timeout_unless_the_caller_names_another(backend):
    subject, slow = backend.pool(statement_timeout=0.1), {"$where": "sleep(150) || true"}
    async with subject.connection("a") as lease:
        find = lease.conn.owner.find_one
        with pytest.raises(pymongo.errors.ExecutionTimeout):
            await lease.call(find, {"$where": "sleep(2000) || true"})
        assert await lease.call(find, slow, max_time_ms=5000)
        with pymongo.timeout(5):
            assert await lease.call(find, slow)
    async with subject.connection("a", lane="background") as lease:
        assert await lease.call(lease.conn.owner.find_one, slow)
    assert subject.stats().connects == 1


async def test_time_in_the_database_is_accounted(backend):
    subject = backend.pool(max_connections=2)
    async with subject.connection("a") as lease:
        await lease.call(lease.conn.owner.find_one, {"$where": "sleep(50) || true"})
        with pytest.raises(forebay.AcquireTimeout) as caught:
            await subject.connection("b", timeout=0.05)
    (holders,) = caught.value.holders
    assert 0.05 <= holders.in_database <= holders.held - 0.05


async def test_what_mongodb_cannot_do_is_explained(backend):
    subject = backend.pool()
    with pytest.raises(forebay.ConfigError, match="take SQL"):
        await subject.call(subject.pool.fetchone, "SELECT 1", tenant="a")
    with pytest.raises(forebay.ConfigError, match="standalone"):
        await subject.transaction("a")
    await subject.at_rest()


async def test_the_connect_hook_runs_once_a_seat(backend):
    seen = []
    subject = backend.pool(max_connections=2, on_connect=lambda db: seen.append(db.name))
    assert [await owner(subject, tenant) for tenant in "ab"] == ["a", "b"]
    assert seen == ["admin"]


async def test_an_abandoned_lease_is_reclaimed(backend):
    subject = backend.pool(max_connections=2)
    lease = subject.pool.connection("a")
    items = (await lease.__aenter__() if backend.asynchronous else lease.__enter__()).item
    del lease
    await asyncio.sleep(0)
    assert await subject.call(items.find_one) is None
    del items
    await until(lambda: (gc.collect(), not subject.stats().in_use)[1])
    assert await owner(subject, "b") == "b"
