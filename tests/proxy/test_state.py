"""What a client leaves in a session follows it or pins it, and reaches nobody else."""

import psycopg
import pytest

from testbed import eventually
from tests.proxy.conftest import running
from tests.proxy.raw import SYNC, USER, parse, pins, query, run, value

_PID = "select pg_backend_pid()"


@pytest.mark.parametrize(
    ("statement", "name", "wanted"),
    [
        ("set search_path = texts, public", "search_path", "texts, public"),
        ("set session work_mem to '7MB'", "work_mem", "7MB"),
        ("set time zone 'Asia/Tokyo'", "timezone", "Asia/Tokyo"),
        ("set role relay_reader", "role", "relay_reader"),
        ("""set "App"."Tenant" = E'o\\'h \\\\ é'; -- """, "app.tenant", "o'h \\ é"),
        ("do $$begin perform set_config('app.tenant', 'do', false); end$$", "app.tenant", "do"),
        ("set session characteristics as transaction read only", "default_transaction_read_only", "on"),
        (f"select '{'x' * 70_000}'; set app.tenant = 'long'", "app.tenant", "long"),
        (f"select '{'x' * 2_000_000}'; set work_mem = '9MB'", "work_mem", "9MB"),
        (f"select '{'x' * 2_000_000}'; set app.tenant = 'longer'", "app.tenant", "longer"),
    ],
    ids=range(10),
)
def test_a_setting_follows_its_client_and_no_other(narrow, connect, statement, name, wanted):
    mine, theirs = connect(narrow), connect(narrow)
    read = f"select coalesce(current_setting('{name}', true), '')"
    usual = value(theirs, read)
    mine.execute(statement)
    for _ in range(2):
        assert value(theirs, read) == usual
        assert value(mine, read) == wanted
    assert value(mine, _PID) == value(theirs, _PID)


def test_a_setting_named_by_a_parameter_follows(narrow, connect):
    mine, theirs = connect(narrow), connect(narrow)
    mine.execute("select set_config(%s, %s, false)", ["app.bound", "mine"])
    assert not value(theirs, "select current_setting('app.bound', true)")
    assert value(mine, "show app.bound") == "mine"


def test_a_reported_setting_follows_even_if_a_view_changed_it(narrow, connect):
    mine, theirs = connect(narrow), connect(narrow)
    usual = value(theirs, "show timezone")
    theirs.execute("create view zoned as select set_config('timezone', 'Asia/Tokyo', false)")
    mine.execute("select * from zoned")
    assert (value(theirs, "show timezone"), value(mine, "show timezone")) == (usual, "Asia/Tokyo")
    theirs.execute("drop view zoned")


def test_harmless_transactions_cost_no_reset(narrow, connect):
    def resets():
        with narrow.admin() as console:
            cursor = console.execute("show stats")
            column = next(n for n, each in enumerate(cursor.description) if "reset" in each.name)
            return sum(row[column] for row in cursor)

    clients = connect(narrow), connect(narrow)
    clients[0].execute("select hide('')")  # after which the proxy knows the database's present code
    clients[1].execute("select")
    clients[0].execute("select")
    before = resets()
    for client in clients * 2:
        for step in (
            "begin",
            "set local time zone 'Asia/Tokyo'",
            "select name as updated_at from items where false for update",
            "commit",
        ):
            client.execute(step)
    assert resets() == before


def test_a_rollback_undoes_a_setting(narrow, connect):
    mine, theirs = connect(narrow), connect(narrow)
    mine.execute("begin; set work_mem = '5MB'; savepoint s; set work_mem = '6MB'; rollback to s; commit")
    for step in ("begin", "set work_mem = '7MB'", "rollback"):
        mine.execute(step)
    theirs.execute("select")
    assert value(mine, "show work_mem") == "5MB"


def test_settings_follow_in_another_encoding(narrow, connect):
    mine, theirs = connect(narrow, client_encoding="latin1"), connect(narrow, client_encoding="utf8")
    mine.execute("set app.name = 'café'")
    theirs.execute("set app.name = '東京'")
    assert (value(mine, "show app.name"), value(theirs, "show app.name")) == ("café", "東京")


@pytest.mark.parametrize("reset", ["reset all", "discard all", "reset search_path; reset app.tenant"])
def test_startup_parameters_follow_and_a_reset_returns_to_them(narrow, connect, reset):
    mine = connect(narrow, options=r"-c search_path=texts --app.tenant=a\ b", application_name="it's")
    read = "select current_schema() || current_setting('app.tenant') || current_setting('application_name')"
    assert value(connect(narrow), "select current_schema()") == "public"
    assert value(mine, read) == "textsa bit's"
    mine.execute("set search_path = numbers; set app.tenant = 'c'")
    mine.execute(reset)
    assert value(mine, read) == "textsa bit's"
    assert mine.info.parameter_status("application_name") == "it's"


@pytest.mark.parametrize(
    ("parameters", "sqlstate"),
    [({"timezone": "Nowhere"}, "22023"), ({"nonsense": "1"}, "42704"), ({"options": "-x"}, "0A000")],
)
def test_a_bad_startup_parameter_fails_the_login_and_spoils_nothing(narrow, raw, parameters, sqlstate):
    other = raw(narrow, timezone="Asia/Tokyo")
    assert raw(narrow, **parameters).greeting[-1] == ("E", sqlstate)
    assert other.rows(query("show timezone")) == [[b"Asia/Tokyo"]]


@pytest.mark.parametrize(
    ("take", "why", "free"),
    [
        ("listen news", "listen", "unlisten news"),
        ("select pg_advisory_lock(5)", "advisory lock", "select pg_advisory_unlock(5)"),
        ("select take_lock(5)", "advisory lock", "select pg_advisory_unlock_all()"),
        ("create temp table mine (n int)", "temp table", "drop table mine"),
        ("declare held cursor with hold for select 1", "held cursor", "close held"),
        ("prepare made as select 1", "prepare", "deallocate made"),
    ],
)
def test_what_cannot_move_pins_its_client_until_it_is_gone(wide, connect, take, why, free):
    mine, theirs = connect(wide), connect(wide)
    mine.execute(take)
    pid = value(mine, _PID)
    assert pins(wide) == [why]
    assert value(theirs, _PID) != pid == value(mine, _PID)
    mine.execute(free)
    mine.execute("select")
    assert pins(wide) == []


def test_a_random_seed_stays_with_its_client_and_ends_with_it(narrow, connect):
    mine = connect(narrow)
    mine.execute("select setseed(0.5)")
    pid = value(mine, _PID)
    assert pins(narrow) == ["setseed or load"]
    mine.close()
    assert value(connect(narrow), _PID) != pid


def test_a_listener_is_notified_while_idle(wide, connect):
    listener = connect(wide)
    listener.execute("listen news")
    connect(wide).execute("notify news, 'extra'")
    assert [each.payload for each in listener.notifies(timeout=20, stop_after=1)] == ["extra"]


def test_a_client_that_leaves_takes_its_state_and_its_transaction_along(backend, narrow, connect):
    mine = connect(narrow)
    mine.execute("listen news; select pg_advisory_lock(6); create temp table mine (); prepare p as select")
    pid = value(mine, _PID)
    mine.execute("begin; insert into items (name) values ('uncommitted')")
    mine.close()
    direct = connect(backend)
    eventually(lambda: value(direct, "select pg_try_advisory_xact_lock(6)"))
    left = (
        "select pg_backend_pid(), to_regclass('mine'), array(select pg_listening_channels()),"
        " (select count(*) from pg_prepared_statements), (select count(*) from items where name ~ 'uncom')"
    )
    assert connect(narrow).execute(left).fetchone() == (pid, None, [], 0, 0)


@pytest.mark.parametrize(
    ("body", "name", "wanted"),
    [
        ("as $$select set_config('made.a', $1, false)$$ language sql", "made.a", "texts"),
        ("begin atomic select set_config('Made.B', $1, false); end", "made.b", "texts"),
        ("as $$select hide($1)$$ language sql", "hidden.value", "texts"),
        ("as $$begin set session made.c = 7; return 1; end$$ language plpgsql", "made.c", "7"),
        (
            "as $$begin execute format('SET search_path = %I', $1); return 1; end$$ language plpgsql",
            "search_path",
            "texts",
        ),
    ],
)
def test_a_setting_made_in_a_function_follows(backend, narrow, connect, body, name, wanted):
    mine, theirs, direct = connect(narrow), connect(narrow), connect(backend)
    mine.execute("select hide('')")  # so the proxy has read the functions before this one is made
    direct.execute(f"create or replace function public.choose(text) returns text {body}")
    mine.execute("select choose('texts')")
    for _ in range(2):
        assert value(theirs, "select current_setting(%s, true)", name) != wanted
        assert value(mine, "select current_setting(%s, true)", name) == wanted
    direct.execute("drop function choose")


def test_a_function_that_computes_a_settings_name_pins_its_caller(backend, wide, connect):
    connect(backend).execute("""
        create function put(key text) returns text language sql
            as $$select set_config('put.' || key, 'mine', false)$$;
        create function put_briefly(key text) returns text language sql
            as $$select set_config('put.' || key, 'mine', true)$$;
        create function put_tenant() returns text language sql as $$select put('tenant')$$
    """)
    mine, theirs = connect(wide), connect(wide)
    theirs.execute("select put_briefly('tenant')")
    mine.execute("select put_tenant()")
    mine.execute("select hide('')")
    assert value(mine, "show put.tenant") == "mine"
    assert not value(theirs, "select current_setting('put.tenant', true)")
    assert pins(wide) == ["computed setting"]


@pytest.mark.parametrize("prepare", [False, True])
def test_what_a_write_leaves_reaches_no_other_client(backend, narrow, connect, prepare):
    connect(backend).execute("""
        create table if not exists marked (id serial, mark text default set_config('mark.a', 'left', false));
        create or replace function mark() returns trigger language plpgsql
            as $$begin perform pg_advisory_lock(8), set_config('mark.b', 'left', false); return null; end$$;
        create or replace trigger mark after insert or update or delete on marked execute function mark()
    """)
    mine, theirs = connect(narrow), connect(narrow)
    left = (
        "select concat(current_setting('mark.a', true), current_setting('mark.b', true)), count(*)"
        " from pg_locks where locktype = 'advisory' and pid = pg_backend_pid()"
    )
    for write in ("insert into marked default values", "UPDATE marked set id = 1", "delete from marked"):
        mine.execute(write, prepare=prepare)
        assert theirs.execute(left).fetchone() == ("", 0)


@pytest.mark.parametrize(
    "code",
    [
        "create view shown as select set_config('covert.mark', 'left', false)",
        """create function inner_mark() returns text language sql
            as $$select set_config('covert.mark', 'left', false)$$;
        create function allowed() returns bool language sql as $$select inner_mark() > ''$$;
        create table shown as select 1;
        alter table shown enable row level security, force row level security;
        create policy marks on shown using (allowed())""",
    ],
    ids=["view", "policy"],
)
@pytest.mark.parametrize("through_proxy", [False, True])
def test_what_a_read_leaves_reaches_no_other_client(backend, connect, code, through_proxy):
    backend.create_databases(["relay_covert"], "" if through_proxy else code, owner=USER)
    with running(backend, default_pool_size=1) as proxy:
        mine, theirs = connect(proxy, "relay_covert"), connect(proxy, "relay_covert")
        for statement in code.split(";") if through_proxy else ():
            theirs.execute(statement)
        for _ in range(2):
            assert value(mine, "select * from shown")
            assert not value(theirs, "select current_setting('covert.mark', true)")
    backend.drop_databases(["relay_covert"])


@pytest.mark.parametrize("prepare", [False, True])
def test_lastval_is_never_another_clients(narrow, connect, prepare):
    mine, theirs = connect(narrow), connect(narrow)
    insert = "insert into items (name) values ('x') returning id"
    made = value(mine, insert, prepare=prepare)
    with pytest.raises(psycopg.errors.ObjectNotInPrerequisiteState), theirs.transaction():
        theirs.execute("select lastval()", prepare=prepare)
    assert value(mine, insert) == made + 1 == value(mine, "select lastval()")


def test_the_unnamed_statement_follows_its_client(narrow, raw):
    mine, theirs, fresh = raw(narrow), raw(narrow), raw(narrow)
    mine.ask(parse("", "select 'mine'"), SYNC)
    theirs.ask(parse("", "select 'theirs'"), SYNC)
    assert fresh.rows(run(""), SYNC) == ["26000"]
    assert mine.rows(run(""), SYNC) == [[b"mine"]]
    assert theirs.rows(run(""), SYNC) == [[b"theirs"]]


def test_session_mode_keeps_the_socket_and_resets_it_at_the_end(backend, connect):
    with running(backend, "session", default_pool_size=1) as proxy:
        first = connect(proxy, options="-c search_path=texts")
        first.execute("select public.hide('secret'); set search_path = numbers; reset search_path")
        assert value(first, "select current_schema() || current_setting('hidden.value')") == "textssecret"
        pid = value(first, _PID, prepare=True)
        first.close()
        left = "select pg_backend_pid(), current_schema(), current_setting('hidden.value'), count(*)"
        row = connect(proxy).execute(f"{left} from pg_prepared_statements").fetchone()
        assert row == (pid, "public", "", 0)


def test_statement_mode_refuses_a_transaction_block(backend, raw):
    with running(backend, "statement", default_pool_size=1) as proxy:
        assert raw(proxy).ask(query("begin"))[-1] == ("E", "08P01")
        assert raw(proxy).ask(query("select"))[-1] == ("Z", b"I")
