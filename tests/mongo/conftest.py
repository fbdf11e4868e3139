"""Each tenant's database has `owner`, whose one document holds the tenant's name."""

import asyncio
import contextlib
import threading

import pytest

from tests.harness import TENANTS, Backend, until


class MongoBackend(Backend):
    def __init__(self, asynchronous, server, observers):
        super().__init__("pymongo", asynchronous)
        self.server, self._observers = server, observers
        self._others = self._connections()

    @property
    def root(self):
        """A client of the primary."""
        return next(o for o in self._observers if o.admin.command("hello")["isWritablePrimary"])

    def url(self, tenant="{tenant}", user="app"):
        return self.server.url(f"tenant_{tenant}", user)

    def own_login(self, tenant):
        return self.url(tenant, f"user_{tenant}")

    def items(self, tenant="a"):
        return sorted(item["_id"] for item in self.root[f"tenant_{tenant}"].item.find())

    def status(self, *path):
        value = self.root.admin.command("serverStatus")
        for key in path:
            value = value[key]
        return value

    def sockets(self):
        """The most that any one member sees from the pools."""
        return max(now - before for now, before in zip(self._connections(), self._others, strict=True))

    def _connections(self):
        if self.server.replica_set:  # members connect to each other at will, and serverStatus counts that too
            ours = {"$match": {"clientMetadata.application.name": "counted"}}
            everything = {"$currentOp": {"allUsers": True, "idleConnections": True}}
            return [len(list(o.admin.aggregate([everything, ours]))) for o in self._observers]
        return [o.admin.command("serverStatus")["connections"]["current"] for o in self._observers]

    @contextlib.contextmanager
    def peak(self):
        """Samples the sockets meanwhile. The list holds every count."""
        counts, done = [], threading.Event()

        def sample():
            while not done.wait(0.003):
                counts.append(self.sockets())

        sampler = threading.Thread(target=sample)
        sampler.start()
        try:
            yield counts
        finally:
            done.set()
            sampler.join()

    @contextlib.contextmanager
    def stall(self):
        """Writes wait on the server meanwhile."""
        self.root.admin.command("fsync", lock=True)
        try:
            yield
        finally:
            self.root.admin.command("fsyncUnlock")

    async def running(self, verb, count=1):
        match = {"$match": {f"command.{verb}": {"$in": ["item", "owner"]}}}
        pipeline = [{"$currentOp": {"allUsers": True}}, match]
        await until(lambda: len(list(self.root.admin.aggregate(pipeline))) == count)


async def owner(subject, tenant=None, **arguments):
    async with subject.connection(tenant, **arguments) as lease:
        return (await lease.call(lease.conn.owner.find_one))["name"]


async def visit(subject, tenants):
    assert await asyncio.gather(*(owner(subject, tenant) for tenant in tenants)) == list(tenants)


@contextlib.contextmanager
def observed(server):
    """Fills the server, and yields a root client of each member that never has more than two sockets."""
    with server.admin() as client:
        for tenant in TENANTS:
            client[f"tenant_{tenant}"].owner.replace_one({}, {"name": tenant}, upsert=True)
            client[f"tenant_{tenant}"].command("create", "item")
    with contextlib.ExitStack() as stack:
        login = {"username": "root", "password": server.passwords["app"], "maxPoolSize": 1}
        yield [
            stack.enter_context(member.client(**login, heartbeatFrequencyMS=500)) for member in server.members
        ]


@contextlib.asynccontextmanager
async def backend_on(server, observers, asynchronous):
    if not server.replica_set:
        await until(lambda: observers[0].admin.command("serverStatus")["connections"]["current"] == 2)
    backend = MongoBackend(asynchronous, server, observers)
    backend.root.tenant_a.item.delete_many({})
    try:
        yield backend
    finally:
        await backend.close()


@pytest.fixture(params=[False, True], ids=["Pool", "AsyncPool"])
def asynchronous(request):
    return request.param


@pytest.fixture(scope="package")
def standalone(mongo):
    for tenant in TENANTS:
        mongo.create_user(f"user_{tenant}", database=f"tenant_{tenant}")
    with observed(mongo) as observers:
        yield mongo, observers


@pytest.fixture(scope="package")
def three_members(mongo_replica_set):
    with observed(mongo_replica_set) as observers:
        yield mongo_replica_set, observers


@pytest.fixture
async def backend(standalone, asynchronous):
    async with backend_on(*standalone, asynchronous) as backend:
        yield backend


@pytest.fixture
async def replicated(three_members, asynchronous):
    async with backend_on(*three_members, asynchronous) as backend:
        yield backend
