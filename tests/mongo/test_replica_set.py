"""Transactions and elections, on three members."""

import asyncio

import bson
import pymongo
import pytest

import forebay
from tests.harness import TENANTS, until
from tests.mongo.conftest import owner, visit


def open_transactions(backend):
    return backend.status("transactions", "currentOpen")


async def test_a_transaction_needs_no_session_argument(replicated):
    concerns = "&w=majority&readConcernLevel=majority&readPreference=secondaryPreferred"
    subject = replicated.pool(replicated.url() + concerns)
    async with subject.transaction("a") as lease:
        items, call = lease.conn.item, lease.call
        await call(items.insert_one, {"_id": 1})
        await call(items.insert_many, [{"_id": 2}, {"_id": 3}])
        await call(items.find_one_and_delete, {"_id": 3})
        assert await call(items.count_documents, {}) == 2
        assert len(await call(items.find(batch_size=1).to_list)) == 2
        assert replicated.items() == []
    assert replicated.items() == [1, 2]
    with pytest.raises(KeyError):
        async with subject.transaction("a") as lease:
            await lease.call(lease.conn.item.delete_many, {})
            raise KeyError
    assert (replicated.items(), open_transactions(replicated)) == ([1, 2], 0)


async def test_a_swallowed_error_fails_the_commit(replicated):
    with pytest.raises(pymongo.errors.OperationFailure, match="aborted"):
        async with replicated.pool().transaction("a") as lease:
            await lease.call(lease.conn.item.insert_one, {"_id": 1})
            with pytest.raises(pymongo.errors.DuplicateKeyError):
                await lease.call(lease.conn.item.insert_one, {"_id": 1})
    assert replicated.items() == []


async def test_half_of_a_bulk_write_is_never_committed(replicated):
    subject = replicated.pool(max_connections=2)
    # The first of two batches is sent before the second is encoded.
    writes = [pymongo.InsertOne({"_id": 1}), pymongo.DeleteOne({"_id": object()})]
    with pytest.raises(pymongo.errors.PyMongoError, match="cut short by InvalidDocument"):
        async with subject.transaction("a") as lease:
            with pytest.raises(bson.InvalidDocument):
                await lease.call(lease.conn.item.bulk_write, writes)
    assert (replicated.items(), open_transactions(replicated)) == ([], 0)
    async with subject.transaction("a") as lease:
        await lease.call(lease.conn.item.insert_one, {"_id": 2})
    assert replicated.items() == [2]


@pytest.mark.parametrize("asynchronous", [True])
async def test_a_swallowed_cancellation_fails_the_commit(replicated):
    with pytest.raises(pymongo.errors.PyMongoError, match="cut short by CancelledError"):
        async with replicated.pool().pool.transaction("a") as db:
            await db.item.insert_one({"_id": 1})
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(db.owner.find_one({"$where": "sleep(300) || true"}), 0.05)
    await until(lambda: not open_transactions(replicated))
    assert replicated.items() == []


async def test_an_unacknowledged_write_cannot_leave_the_transaction(replicated):
    async with replicated.pool().transaction("a") as lease:
        items = lease.conn.item.with_options(write_concern=pymongo.WriteConcern(w=0))
        for ordered in (True, False):
            with pytest.raises(pymongo.errors.InvalidOperation, match="w=0"):
                await lease.call(items.insert_many, [{"_id": 1}], ordered=ordered)
    assert replicated.items() == []


async def test_a_wrong_set_name_is_not_called_an_outage(replicated):
    with pytest.raises(forebay.Unavailable, match="refused") as caught:
        await owner(replicated.pool(replicated.url() + "_typo"), "a")
    assert "not the replica set" in str(caught.value.__cause__)


async def test_a_borrowers_own_transaction_commits_or_is_aborted_at_release(replicated):
    async with replicated.pool().connection("a") as lease:
        session = lease.conn.client.start_session()
        for item in (1, 2):
            await lease.call(session.start_transaction)
            await lease.call(lease.conn.item.insert_one, {"_id": item}, session=session)
            if item == 1:
                await lease.call(session.commit_transaction)
    assert (replicated.items(), open_transactions(replicated)) == ([1], 0)


async def test_an_idle_transaction_is_aborted(replicated):
    subject = replicated.pool(idle_in_transaction_timeout=0.2)
    with pytest.raises(forebay.IdleInTransactionTimeout):
        async with subject.transaction("a") as lease:
            await lease.call(lease.conn.item.insert_one, {"_id": 1})
            await until(lambda: not open_transactions(replicated))
            with pytest.raises(forebay.IdleInTransactionTimeout):
                await lease.call(lease.conn.item.insert_one, {"_id": 2})
    assert replicated.items() == []


@pytest.mark.parametrize("asynchronous", [True])
async def test_a_transaction_cancelled_in_an_operation_is_aborted(replicated):
    subject = replicated.pool()

    async def work():
        async with subject.pool.transaction("a") as db:
            await db.item.insert_one({"_id": 1})
            await db.owner.find_one({"$where": "sleep(300) || true"})

    task = asyncio.create_task(work())
    await replicated.running("find")
    task.cancel()
    await asyncio.wait([task])
    await until(lambda: not open_transactions(replicated))
    assert replicated.items() == []


async def test_a_change_stream_outlasts_the_statement_timeout(replicated):
    async with replicated.pool(statement_timeout=0.2).connection("a") as lease:
        stream = await lease.call(lease.conn.item.watch, max_await_time_ms=300)
        assert await lease.call(stream.try_next) is None
        await lease.call(lease.conn.item.insert_one, {"_id": 1})
        assert (await lease.call(stream.next))["documentKey"] == {"_id": 1}


async def test_a_step_down_fails_no_request_and_no_member_sees_more_than_the_budget(replicated):
    subject = replicated.pool(replicated.url() + "&appName=counted", max_connections=4)
    written = []

    async def write(first):
        for item in range(first, 10**6, 6):
            finishing = election.done()
            async with subject.connection("a") as lease:
                await lease.call(lease.conn.item.insert_one, {"_id": item})
            written.append(item)
            if finishing:
                return

    await visit(subject, TENANTS)
    with replicated.peak() as counts:
        election = asyncio.create_task(asyncio.to_thread(replicated.server.step_down))
        await asyncio.gather(election, *map(write, range(6)))
    assert replicated.items() == sorted(written)
    assert max(counts) == 4
    await subject.call(subject.pool.close)
    assert replicated.sockets() == 0
