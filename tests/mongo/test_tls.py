"""The pool watches each socket beneath its TLS, so the budget is tested there again."""

import asyncio
from urllib.parse import quote

import pytest

import forebay
import testbed
from testbed.mongo import _Member
from tests.harness import TENANTS, release, until
from tests.mongo.conftest import backend_on, observed, owner, visit


class TlsMember(_Member):
    def _prepare(self):
        super()._prepare()
        self._pem = self._write_certificate()

    def _command(self):
        files = [f"--tlsCertificateKeyFile={self._pem}", f"--tlsCAFile={self.ca_file}"]
        return [*super()._command(), *files, "--tlsMode=allowTLS", "--tlsAllowConnectionsWithoutCertificates"]


@pytest.fixture(scope="module")
def tls_server():
    server = testbed.Mongo()
    server.members = [TlsMember(None)]
    server.ports = [server.members[0].port]
    with server, observed(server) as observers:
        for tenant in TENANTS:
            server.create_user(f"user_{tenant}", database=f"tenant_{tenant}")
        yield server, observers


@pytest.fixture
async def backend(tls_server, asynchronous):
    async with backend_on(*tls_server, asynchronous) as backend:
        backend.tls = f"&tls=true&tlsCAFile={quote(str(backend.server.members[0].ca_file), safe='')}"
        yield backend


async def test_sockets_are_encrypted_and_reused(backend):
    def encrypted():
        return sum(backend.status("transportSecurity").values())

    subject, before = backend.pool(backend.url() + backend.tls, max_connections=3), encrypted()
    await release(await subject.fill("ab"))
    for _ in range(3):
        await visit(subject, TENANTS)
    async with subject.connection("a") as lease:
        await lease.call(lease.conn.item.insert_one, {"_id": 1, "text": "x" * 8_000_000})
        assert len((await lease.call(lease.conn.item.find_one))["text"]) == 8_000_000
    assert (encrypted() - before, backend.sockets()) == (3, 3)


async def test_logins_take_turns_within_the_budget(backend):
    subject = backend.pool(lambda tenant: backend.own_login(tenant) + backend.tls, max_connections=4)
    with backend.peak() as counts:
        for _ in range(2):
            await visit(subject, TENANTS)
    assert max(counts) == 4
    await subject.call(subject.pool.close)
    assert backend.sockets() == 0


@pytest.mark.parametrize("asynchronous", [True])
async def test_a_cancelled_write_keeps_its_slot_until_the_server_has_finished(backend):
    subject = backend.pool(backend.url() + backend.tls, max_connections=2)

    async def write():
        async with subject.pool.connection("a") as db:
            await db.item.insert_one({"_id": 1})

    with backend.peak() as counts:
        with backend.stall():
            task = asyncio.create_task(write())
            await backend.running("insert")
            task.cancel()
            await asyncio.wait([task])
            with pytest.raises(forebay.AcquireTimeout):
                await subject.connection("b", timeout=0.3)
        await visit(subject, TENANTS)
    assert max(counts) == 2


async def test_a_certificate_that_cannot_be_verified_is_refused(backend):
    with pytest.raises(forebay.Unavailable, match="refused") as caught:
        await owner(backend.pool(backend.url() + "&tls=true"), "a")
    assert "certificate verify failed" in str(caught.value.__cause__)
    await until(lambda: backend.sockets() == 0)
