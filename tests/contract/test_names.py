"""A tenant's name is untrusted, and errors are shown to strangers."""

import asyncio
import dataclasses
import gc
import logging
import traceback

import pytest

import forebay
from testbed.server import HOST, PASSWORD, free_port
from tests.harness import release

MALFORMED = [
    *("", " ", "a ", "a\0", "a\n", "a\x1b[2J", "a\u202e", "\ud800", "a" * 64, "é" * 32, "a" * 1_000_000),
    *(
        ".",
        "..",
        "../a",
        "./a",
        "a/b",
        "a/../b",
        "..\\a",
        "%61",
        "a#b",
        "a?host=b",
        "a.db?",
        "{x}",
        "{tenant}",
    ),
]
ABSENT = [
    "A",
    "\uff41",
    "a;b",
    "a'--",
    'a"',
    "a`",
    "a@b",
    "a:1",
    "a&dbname=tenant_b",
    "a host=b",
    "a.db",
    "a" * 63,
]


@pytest.mark.parametrize("source", ["template", "lookup"])
async def test_no_name_reaches_another_tenant(backend, source):
    asked = []

    def lookup(name):
        asked.append(name)
        return backend.url("{tenant}")

    pool = backend.pool(lookup if source == "lookup" else None, max_connections=1)
    await pool.owner("a")
    for name in MALFORMED + ABSENT:
        with pytest.raises(forebay.UnknownTenant) as raised:
            await pool.owner(name)
        assert str(raised.value).isprintable()
        assert len(str(raised.value)) < 200
    assert not set(asked) & set(MALFORMED)
    assert (pool.stats().connects, pool.stats().evictions) == (1, 0)


async def test_an_unknown_tenant_creates_no_file_and_can_be_created_later(sqlite_backend):
    pool, before = sqlite_backend.pool(), set(sqlite_backend.directory.iterdir())
    for name in ("new", *ABSENT):
        with pytest.raises(forebay.UnknownTenant):
            await pool.owner(name)
    assert set(sqlite_backend.directory.iterdir()) == before
    sqlite_backend.create("new")
    assert await pool.owner("new") == "new"


@pytest.mark.parametrize("name", ["a&mode=memory", "a b", "ü", "-a", "a=b"])
async def test_an_odd_name_is_only_text(sqlite_backend, name):
    sqlite_backend.create(name)
    assert await sqlite_backend.pool().owner(name) == name


@pytest.mark.parametrize("name", ["postgres", "template1"])
async def test_a_bare_template_does_not_reach_the_servers_own_databases(postgres_backend, name):
    pool = postgres_backend.pool(postgres_backend.url("{tenant}").replace("tenant_", ""))
    with pytest.raises(forebay.UnknownTenant):
        await pool.connection(name)


@pytest.mark.parametrize("layout", ["with settings", "from a lookup", "as a schema"])
async def test_no_name_reaches_the_central_database(postgres_backend, layout):
    template, central = postgres_backend.url("{tenant}"), postgres_backend.url("f")
    if layout == "as a schema":
        postgres_backend.admin("f", "CREATE SCHEMA IF NOT EXISTS f; GRANT ALL ON SCHEMA f TO PUBLIC")
        pool = postgres_backend.pool(central, schema="{tenant}", central=forebay.Target(central, schema="f"))
    elif layout == "with settings":
        pool = postgres_backend.pool(template, settings={"app.x": "1"}, central=central)
    else:
        pool = postgres_backend.pool(lambda _: template, central=central)
    with pytest.raises(forebay.UnknownTenant):
        await pool.connection("f")


async def test_a_flood_of_unknown_names_evicts_nobody(backend):
    pool = backend.pool(max_connections=2)
    await release(await pool.fill("ab"))
    flood = asyncio.gather(*(pool.owner(f"x{n}") for n in range(40)), return_exceptions=True)
    while not flood.done():
        assert await asyncio.gather(pool.owner("a"), pool.owner("b")) == ["a", "b"]
    assert {type(result) for result in flood.result()} == {forebay.UnknownTenant}
    assert (pool.stats().connects, pool.stats().evictions) == (2, 0)


@pytest.mark.parametrize("source", ["template", "lookup"])
def test_a_flood_of_unknown_names_grows_no_memory(tmp_path, source):
    url = f"sqlite:///{tmp_path}/{{tenant}}.db"
    (tmp_path / "a.db").touch()

    def objects_after(names):
        for name in names:
            with pytest.raises(forebay.UnknownTenant):
                pool.execute("SELECT 1", tenant=name)
        gc.collect()
        return len(gc.get_objects())

    with forebay.Pool({"a": url}.get if source == "lookup" else url, max_connections=1) as pool:
        pool.execute("SELECT 1", tenant="a")
        before = objects_after(range(100))
        assert objects_after(range(100, 1600)) - before < 300
        assert pool.stats().tenants_remembered <= 1 + 1024
        assert pool.stats().evictions == 0


def everything_in(error):
    """All that a crash report may show of an error and its causes."""
    parts = traceback.format_exception(error)
    while error is not None:
        parts += [repr(error), repr(vars(error))]
        error = error.__cause__ or error.__context__
    return "".join(parts)


MARKER = "s3cr3t-marker"


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://app:{}/x@db/app",
        "postgresql://app:{}#@db/app",
        "postgresql://app:{}?@db/app",
        "postgresql://app:[{}@db/app",
        "postgresql://app:{}@db:port/app",
        "postgresql://app:{}@{{tenant}}/app",
        "postgresql://app:{}@db/{{tenat}}",
        "postgresql://app:{}@db/a\0b",
        "postgresql://app:{}",
        "postgresql:/app:{}@db/app",
        "postgresq://app:{}@db/app",
        "app:{}@db/app",
        "host=db password={}",
        "sqlite://app:{}@db/app",
    ],
)
def test_a_malformed_url_is_not_echoed(url):
    url = url.format(MARKER)
    for build in (lambda: forebay.Pool(url), lambda: forebay.Pool(str, central=url)):
        with pytest.raises(forebay.ConfigError) as raised:
            build()
        assert MARKER not in everything_in(raised.value)


@pytest.mark.parametrize("fault", ["wrong password", "nothing listens"])
async def test_a_failed_connect_shows_no_password_and_tells_clients_no_host(server_backend, caplog, fault):
    caplog.set_level(logging.DEBUG, "forebay")
    url = server_backend.url("{tenant}", free_port() if fault == "nothing listens" else None)
    target = forebay.Target(url.replace(PASSWORD, MARKER))
    pool = server_backend.pool(target, acquire_timeout=0.2 if fault == "nothing listens" else 5)
    with pytest.raises(forebay.Unavailable) as raised:
        await pool.owner("a")
    assert raised.value.__cause__ is not None
    shown = [
        pool.pool,
        pool.pool.settings,
        dataclasses.asdict(pool.stats()),
        target,
        pool.pool.connection("a"),
    ]
    assert MARKER not in everything_in(raised.value) + caplog.text + repr(shown)
    assert HOST not in str(raised.value)
    assert server_backend.user not in str(raised.value)


async def test_a_handle_shows_no_password(server_backend):
    async with server_backend.pool().connection("a") as lease:
        assert PASSWORD not in repr(lease.conn)
    assert PASSWORD not in repr(lease.conn)


async def test_a_timeout_names_no_other_tenant(sqlite_backend):
    sqlite_backend.create("rival")
    pool = sqlite_backend.pool(max_connections=1)
    async with pool.connection("rival"):
        with pytest.raises(forebay.AcquireTimeout) as raised:
            await pool.owner("a", timeout=0)
    assert "rival" not in f"{raised.value} {vars(raised.value)}"


async def test_a_name_cannot_become_the_login_or_a_shared_schema(postgres_backend):
    url = postgres_backend.url("a")
    postgres_backend.admin("a", "CREATE SCHEMA IF NOT EXISTS common; GRANT USAGE ON SCHEMA common TO PUBLIC")
    for pool, name in [
        (postgres_backend.pool(url, role="{tenant}"), postgres_backend.user),
        (postgres_backend.pool(url, schema=["{tenant}", "common"]), "common"),
        (postgres_backend.pool(lambda name: forebay.Target(url, schema="tenant_" + name)), "x" * 60),
    ]:
        with pytest.raises(forebay.UnknownTenant):
            await pool.connection(name)
