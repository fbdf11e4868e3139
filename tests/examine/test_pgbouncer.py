import pytest

import forebay
import testbed
from forebay._examine import pgbouncer
from testbed import eventually
from tests.examine.conftest import codes, look, table


@pytest.fixture
def bouncer(request, pg, monkeypatch):
    monkeypatch.setattr(pgbouncer, "LONG_WAIT", 1e-6)
    settings = {"pool_mode": "transaction", "default_pool_size": 1, **getattr(request, "param", {})}
    with testbed.PgBouncer(pg, **settings) as server:
        server.connect = lambda **options: pg.connect(port=server.port, **options)
        server.look = lambda: look(server.url("pgbouncer", "postgres"))
        yield server


def queue(bouncer, background, *texts):
    """Each text comes from a new client, which is waiting before the next one starts."""
    for number, text in enumerate(texts, 1):
        background(bouncer.connect().execute, text)
        eventually(lambda n=number: sum(pool["cl_waiting"] for pool in table(bouncer.look(), "Pools")) == n)


def test_full_use_with_nobody_waiting_is_healthy(bouncer):
    bouncer.connect(application_name="web").execute("begin; select 1")
    found = bouncer.look()
    assert (found.product.split()[0], found.findings) == ("PgBouncer", [])
    assert table(found, "Clients by application") == [{"application": "web", "clients": 1}]


@pytest.mark.parametrize(
    ("bouncer", "code"),
    [
        ({}, "slow-queries"),
        ({"pool_mode": "session"}, "undersized"),
        ({"default_pool_size": 5, "max_db_connections": 1}, "server-limit"),
    ],
    indirect=["bouncer"],
)
def test_clients_behind_one_that_never_lets_go(bouncer, background, code):
    bouncer.connect().execute("begin; select 1")
    queue(bouncer, background, "select 1")
    [finding] = bouncer.look().findings
    assert (finding.code, finding.figures["waiting"]) == (code, 1)


@pytest.mark.parametrize("code", ["held-outside-database", "undersized"])
def test_clients_behind_transactions_that_end(bouncer, background, meanwhile, monkeypatch, code):
    # Under load a short transaction takes any time, so the bounds are moved out of its way.
    monkeypatch.setattr(pgbouncer, "_SLOW_TRANSACTION", 60)
    monkeypatch.setattr(pgbouncer, "_MOSTLY_OUTSIDE", 0)
    monkeypatch.setattr(pgbouncer, "_SHORT_PAUSE", 60 if code == "undersized" else 0)
    holder = bouncer.connect()
    holder.execute("begin; select 1")
    queue(bouncer, background, "begin", "begin")
    meanwhile(lambda: holder.execute("commit"))
    assert codes(bouncer.look()) == [code]


@pytest.mark.parametrize("bouncer", [{"max_user_connections": 1}], indirect=True)
def test_a_pool_whose_share_another_holds_is_not_called_unreachable(bouncer, background):
    bouncer.connect().execute("select 1")
    bouncer.connect(database="postgres").execute("begin; select 1")
    queue(bouncer, background, "select 1")
    [finding] = bouncer.look().findings
    assert (finding.code, "max_user_connections" in finding.remedy) == ("server-limit", True)


def test_a_paused_database(bouncer, background):
    bouncer.connect().execute("select 1")
    with bouncer.admin() as console:
        console.execute("pause shop")
    queue(bouncer, background, "select 1")
    assert codes(bouncer.look()) == ["unreachable"]


@pytest.mark.parametrize("bouncer", [{"max_client_conn": 3}], indirect=True)
def test_the_limit_on_clients(bouncer):
    for _ in range(3):
        bouncer.connect()
    assert codes(bouncer.look()) == ["server-limit"]
    assert codes(look(bouncer.url("shop"))) == ["server-limit"]


@pytest.mark.parametrize("bouncer", [{"stats_users": "other"}], indirect=True)
def test_who_may_read_the_console(bouncer):
    assert look(bouncer.url("pgbouncer", "other")).findings == []
    with pytest.raises(forebay.Error, match="stats_users"):
        look(bouncer.url("pgbouncer", "app"))


def test_the_server_behind_a_pooler_keeps_none_of_its_settings(bouncer):
    assert "pooler" in look(bouncer.url("shop")).unseen[-1].what
    query = "select current_setting('statement_timeout'), current_setting('search_path')"
    assert bouncer.connect().execute(query).fetchone() == ("0", '"$user", public')
