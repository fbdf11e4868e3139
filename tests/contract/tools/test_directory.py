import asyncio
import subprocess
import sys
import threading

import pytest

import forebay
import testbed
from forebay._tenancy import entries
from forebay._tenancy.targets import Template
from testbed.relay import Relay
from tests.harness import until


class Central:
    """The source, and pools that share nothing but it and Redis."""

    def __init__(self, backend, valkey, name):
        self.homes, self.asked, self.after_reading = {"t": "a"}, [], lambda: None
        self._backend, self._valkey, self._name = backend, valkey, name

    def lookup(self, tenant):
        home = self.homes.get(tenant)
        self.asked.append(tenant)
        self.after_reading()
        return home and self._backend.url(home)

    def directory(self, port=None):
        return forebay.Directory(self._valkey.url(port=port), name=self._name)

    def pool(self, port=None):
        return self._backend.pool(self.lookup, directory=self.directory(port))

    def stored(self):
        with self._valkey.admin() as admin:
            return {key: (admin.get(key), admin.ttl(key)) for key in admin.keys(f"*{self._name}*")}


@pytest.fixture
def central(backend, valkey, name):
    return Central(backend, valkey, name)


async def arrives(subject, home):
    async with asyncio.timeout(10):
        while await subject.owner("t") != home:
            await asyncio.sleep(0.01)


async def test_answers_and_misses_are_shared(central, name):
    for subject in (central.pool(), central.pool()):
        assert await subject.owner("t") == "a"
        with pytest.raises(forebay.UnknownTenant):
            await subject.owner("nobody")
    assert central.asked == ["t", "nobody"]
    assert 290 < central.stored()[f"forebay:directory:1:{name}:t".encode()][1] <= 300


@pytest.mark.parametrize(
    "value", [b"\xff", b"[]", b'{"format": 2, "kind": "miss"}', b'{"format": 1, "target": 1}']
)
async def test_an_unreadable_entry_is_replaced(central, valkey, name, value):
    with valkey.admin() as admin:
        admin.set(f"forebay:directory:1:{name}:t", value)
    assert [await central.pool().owner("t") for _ in range(2)] == ["a", "a"]
    assert central.asked == ["t"]


@pytest.mark.parametrize("option", ["decode_responses=True", "protocol=3"])
async def test_a_url_written_for_another_program_still_hears(central, backend, valkey, name, option):
    subject = backend.pool(central.lookup, directory=forebay.Directory(f"{valkey.url()}?{option}", name=name))
    assert await subject.owner("t") == "a"
    central.homes["t"] = "b"
    central.directory().invalidate("t")
    async with asyncio.timeout(4):  # a process that cannot hear looks again after five seconds
        await arrives(subject, "b")


async def test_a_pools_invalidation_reaches_the_others_connections(central):
    first, second = central.pool(), central.pool()
    assert [await first.owner("t"), await second.owner("t")] == ["a", "a"]
    central.homes["t"] = "b"
    first.pool.invalidate("t")
    assert await first.owner("t") == "b"
    await until(lambda: second.stats().open == 0)
    assert await second.owner("t") == "b"


async def test_a_tenant_that_moves_during_a_drain_is_not_found_in_its_old_entry(central):
    subject, other = central.pool(), central.pool()
    drain = await subject.call(subject.pool.drain, "t")
    assert await other.owner("t") == "a"
    central.homes["t"] = "b"
    drain.resume()
    assert await subject.owner("t") == "b"
    await arrives(other, "b")


async def test_an_invalidation_reaches_a_forked_process(backend, central, valkey, name, program, tmp_path):
    (tmp_path / "home").write_text("a")
    kind = "AsyncPool" if backend.asynchronous else "Pool"
    process = program("serve_through_a_directory", tmp_path, valkey.url(), name, kind)

    def home():
        print(file=process.stdin, flush=True)
        return process.stdout.readline().strip()

    assert home() == "a"
    (tmp_path / "home").write_text("b")
    assert home() == "a"
    central.directory().invalidate("t")
    await until(lambda: home() == "b")
    process.communicate()


async def test_an_answer_read_before_an_invalidation_is_not_stored_after_it(central):
    slow, go_on = central.pool(), threading.Event()
    central.after_reading = go_on.wait
    asking = asyncio.create_task(slow.owner("t"))
    await until(lambda: central.asked)
    central.homes["t"], central.after_reading = "b", lambda: None
    central.directory().invalidate("t")
    assert await asking == "b"
    go_on.set()
    for _ in range(3):
        assert await central.pool().owner("t") == "b"


@pytest.mark.parametrize("silently", [False, True])
async def test_a_lost_subscription_leaves_nothing_stale(central, valkey, silently):
    with Relay(valkey.port) as relay:
        subject = central.pool(relay.port)
        assert await subject.owner("t") == "a"
        relay.refuse()
        relay.forget(silently)
        central.homes["t"] = "b"
        central.directory().invalidate("t")
        relay.accept()
        await arrives(subject, "b")


@pytest.mark.parametrize("fault", ["refuse", "hold"])
async def test_without_redis_the_source_answers(central, valkey, fault):
    with Relay(valkey.port) as relay:
        getattr(relay, fault)()
        assert await central.pool(relay.port).owner("t", timeout=2) == "a"
        with pytest.raises(forebay.Unavailable):
            central.directory(relay.port).invalidate("t")


@pytest.mark.parametrize("backend", ["sqlite"], indirect=True)
async def test_an_invalidation_that_could_not_be_sent_is_sent_later(central, valkey):
    with Relay(valkey.port) as relay:
        cut_off, other = central.pool(relay.port), central.pool()
        assert [await cut_off.owner("t"), await other.owner("t")] == ["a", "a"]
        relay.refuse()
        relay.forget()
        central.homes["t"] = "b"
        cut_off.pool.invalidate("t")
        assert await cut_off.owner("t") == "b"
        relay.accept()
        await arrives(other, "b")


@pytest.mark.parametrize("postgres_backend", ["psycopg", "asyncpg"], indirect=True)
async def test_a_process_learns_a_logins_password_once(postgres_backend, valkey, name):
    central = Central(postgres_backend, valkey, name)
    central.homes = {tenant: tenant for tenant in "abc"}
    for subject in (central.pool(), central.pool()):
        assert [await subject.owner(tenant) for tenant in "abc"] == list("abc")
    assert central.asked == list("abca")
    assert "tenant_a" in str(central.stored())
    assert testbed.server.PASSWORD not in str(central.stored())


@pytest.mark.parametrize(
    "target",
    [
        forebay.Target(
            "postgresql://app:hunter2@db/x?sslmode=require", schema=("a", "b"), settings={"a.b": 1}
        ),
        forebay.Target("postgresql://app:hunter2@hunter2:hunter2@db/x"),
        forebay.Target("postgresql://app@corp:hunter2@db/x"),
        forebay.Target("postgresql://:hunter2@db/x"),
        forebay.Target("postgresql://db/x?%70assword=hunter2&user=app"),
        forebay.Target("mysql://app@db/{tenant}", password="hunter2"),
        forebay.Target("postgresql://app@db/x", password=lambda: "hunter2"),
        forebay.Target("sqlite:////data/a@b:c.db"),
    ],
)
def test_a_target_comes_back_whole_though_its_entry_has_no_password(target):
    keyring = entries.Keyring()
    entry = keyring.entry_for("t", target, {})
    assert b"hunter2" not in entry
    restored, original = Template(keyring.target_of("t", entries.load(entry))), Template(target)
    assert (restored.address, restored.binding) == (original.address, original.binding)


@pytest.mark.parametrize(
    "answer",
    [
        "postgresql://app@db/x?sslpassword=hunter2",
        "postgresql://app@db/x?PASSWORD=hunter2",
        "postgresql://app:12/hunter2@db/x",
        forebay.Target("postgresql://app@db/x", settings={"app.secret": "hunter2"}),
        42,
    ],
)
def test_other_secrets_and_malformed_answers_are_not_shared(answer):
    assert entries.Keyring().entry_for("t", answer, {}) is None


def test_a_new_password_is_not_completed_with_the_old():
    writer, reader = entries.Keyring(), entries.Keyring()
    old = entries.load(writer.entry_for("t", "postgresql://app:old@db/x", {}))
    reader.entry_for("t", "postgresql://app:new@db/x", old)  # changed, and not yet invalidated
    new = entries.load(reader.entry_for("t", "postgresql://app:new@db/x", {}))
    assert writer.target_of("t", new) is None


def test_mistakes_are_named(monkeypatch):
    with pytest.raises(forebay.ConfigError, match="lookup function"):
        forebay.Pool("sqlite:///{tenant}.db", directory=forebay.Directory("redis://127.0.0.1", name="x"))
    with pytest.raises(forebay.ConfigError, match="Redis URL") as raised:
        forebay.Directory("redis://:hunter2/@127.0.0.1", name="x")
    assert raised.value.__context__ is None
    monkeypatch.setitem(sys.modules, "redis", None)
    with pytest.raises(forebay.ConfigError, match="pip install 'redis"):
        forebay.Directory("redis://127.0.0.1", name="x")


def test_importing_forebay_loads_no_store():
    check = "import sys, forebay; assert not {'redis', 'sqlite3'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)
