"""Which database a name leads to, and that nothing but `provision` creates one."""

import uuid

import pymongo.errors
import pytest

import forebay
from tests.harness import TENANTS
from tests.mongo.conftest import owner, visit


async def test_a_mistyped_tenant_creates_nothing(backend):
    before = backend.root.list_database_names()
    for subject in (backend.pool(), backend.pool(lambda tenant: backend.url())):
        for name in ("typo", "A", "a.item", "a b", "a$", "x" * 60):
            with pytest.raises(forebay.UnknownTenant):
                async with subject.connection(name) as lease:
                    await lease.call(lease.conn.item.insert_one, {})
    assert backend.root.list_database_names() == before


async def test_no_name_reaches_a_system_database_or_the_central_one(backend):
    subject = backend.pool(backend.server.url("{tenant}", "root"), central=backend.url("a"))
    for name in ("admin", "local", "config", "Admin", "tenant_a", "TENANT_A"):
        with pytest.raises(forebay.UnknownTenant):
            await owner(subject, name)
        with pytest.raises(forebay.UnknownTenant):
            await subject.call(subject.pool.provision, name)
    assert await owner(subject, "tenant_b") == "b"
    async with subject.central() as lease:
        assert (await lease.call(lease.conn.owner.find_one))["name"] == "a"


async def test_a_tenant_is_checked_once(backend):
    subject = backend.pool(max_connections=2)
    checks = backend.status("metrics", "commands", "listDatabases", "total")
    for _ in range(3):
        await visit(subject, TENANTS)
    assert backend.status("metrics", "commands", "listDatabases", "total") - checks == len(TENANTS)


async def test_provision_creates_a_tenant_and_a_drain_lets_it_go(backend):
    subject = backend.pool()
    for _ in range(2):
        await subject.call(subject.pool.provision, "new")
    async with subject.connection("new") as lease:
        await lease.call(lease.conn.item.insert_one, {"_id": 1})
    assert backend.items("new") == [1]
    drain = await subject.call(subject.pool.drain, "new")
    assert backend.sockets() == 0
    backend.root.drop_database("tenant_new")
    drain.resume()
    with pytest.raises(forebay.UnknownTenant):
        await owner(subject, "new")


async def test_a_tenant_that_a_lookup_has_just_learnt_of_can_be_provisioned(backend, valkey):
    homes, directory = {}, forebay.Directory(valkey.url(), name=uuid.uuid4().hex)
    subject = backend.pool(homes.get, directory=directory)
    with pytest.raises(forebay.UnknownTenant):
        await owner(subject, "late")
    homes["late"] = homes["other"] = backend.url("late")
    with pytest.raises(forebay.UnknownTenant) as caught:
        await owner(subject, "other")
    assert "pool.provision(tenant)" in str(caught.value.__cause__)
    await subject.call(subject.pool.provision, "late")
    assert backend.root.tenant_late.list_collection_names() == ["forebay_tenant"]
    backend.root.drop_database("tenant_late")


async def test_a_failed_provision_admits_nobody(backend):
    subject = backend.pool()
    with pytest.raises(pymongo.errors.OperationFailure, match="different case"):
        await subject.call(subject.pool.provision, "A")
    with pytest.raises(forebay.UnknownTenant):
        await owner(subject, "A")


async def test_a_pool_without_tenants_needs_no_provision(backend):
    async with backend.pool(backend.url("plain")).connection() as lease:
        await lease.call(lease.conn.item.insert_one, {"_id": 1})
    assert backend.items("plain") == [1]
    backend.root.drop_database("tenant_plain")


async def test_where_a_login_is_looked_for_without_an_auth_source(backend):
    assert await owner(backend.pool(backend.url().partition("?")[0]), "a") == "a"
    backend.root.tenant_b.command("createUser", "in_b", pwd="word", roles=["readWrite"])
    try:
        url = f"mongodb://in_{{tenant}}:word@127.0.0.1:{backend.server.port}/tenant_{{tenant}}"
        assert await owner(backend.pool(url), "b") == "b"
    finally:
        backend.root.tenant_b.command("dropUser", "in_b")


async def test_a_url_needs_a_database(backend):
    with pytest.raises(forebay.ConfigError, match="needs a database"):
        backend.pool(backend.server.url())
