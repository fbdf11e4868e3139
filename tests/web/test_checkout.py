import itertools
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import forebay
import testbed
from examples.checkout import cure, mistake, shop
from forebay.testing import watch


@pytest.fixture(scope="module")
def pool(postgres):
    postgres.create_databases(["shop_acme", "shop_globex"], shop.TENANT_TABLES)
    postgres.create_databases(["shop"], shop.CENTRAL_TABLES)
    with forebay.Pool(postgres.url("shop_{tenant}"), central=postgres.url("shop")) as pool:
        yield pool
    postgres.drop_databases(["shop_acme", "shop_globex", "shop"])


@pytest.fixture
def payments(tmp_path):
    return shop.Payments(tmp_path / "charges.db")


def is_killed(step, module, work):
    """Run `work` in a child that gets SIGKILL before the step-th line that it runs in `module`."""
    if pid := os.fork():
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert code in (0, -signal.SIGKILL)
        return code != 0
    lines = itertools.count()

    def trace(frame, event, _):
        if event == "line" and next(lines) == step:
            os.kill(os.getpid(), signal.SIGKILL)
        return trace if frame.f_code.co_filename == module.__file__ else None

    try:
        sys.settrace(trace)
        work()
        os._exit(0)
    finally:
        os._exit(1)


def status(pool, key):
    return pool.fetchone("select status from orders where key = %s", [key], tenant="acme")


def test_killing_the_cure_at_any_step_neither_loses_nor_repeats_a_charge(pool, payments):
    def buy():
        cure.checkout(pool, "acme", key, 100)
        cure.relay(pool, payments, retry_after=0)

    def all_is_settled():
        cure.relay(pool, payments, retry_after=0)
        with pool.central() as central:  # the dead child's session may still have locked its note
            return central.execute("select count(*) from due").fetchone() == (0,)

    seen = set()
    for step in itertools.count():
        key = f"cure-{step}"
        killed = is_killed(step, cure, buy)
        seen.add((status(pool, key), payments.count(f"acme/{key}")))
        testbed.eventually(all_is_settled)
        assert (status(pool, key), payments.count(f"acme/{key}")) in [(None, 0), (("paid",), 1)]
        buy()  # the customer tries again
        assert (status(pool, key), payments.count(f"acme/{key}")) == (("paid",), 1)
        if not killed:
            break
    assert seen == {(None, 0), (("pending",), 0), (("pending",), 1), (("paid",), 1)}


def test_killing_the_mistake_charges_twice(pool, payments):
    def buy():
        mistake.checkout(pool, payments, "acme", key, 100)

    charges = set()
    for step in range(5):
        key = f"mistake-{step}"
        is_killed(step, mistake, buy)
        buy()
        charges.add(payments.count(f"acme/{key}"))
    assert charges == {1, 2}


def test_the_relay_waits_for_an_order_whose_note_came_first(pool, payments, postgres):
    with ThreadPoolExecutor(1) as thread, postgres.admin() as admin:
        with pool.transaction("acme") as conn:
            conn.execute(cure.LOCK, ["slow"])
            conn.execute(
                "insert into orders values ('slow', 1, 'pending'); insert into outbox values ('slow')"
            )
            settled = thread.submit(cure.settle, pool, payments, "acme", "slow")
            testbed.eventually(lambda: admin.execute("select 1 from pg_locks where not granted").fetchone())
        settled.result()
    assert status(pool, "slow") == ("paid",)


def test_the_relay_visits_only_tenants_with_work(pool, payments):
    cure.checkout(pool, "globex", "one", 100)
    with watch(outside=None) as seen:
        cure.relay(pool, payments)
    assert list(seen.visited) == ["globex"]


def test_the_example_runs(postgres, pytestconfig):
    command = [sys.executable, "-m", "examples.checkout"]
    output = subprocess.check_output(command, cwd=pytestconfig.rootpath, text=True)
    assert "checkout/mistake.py:5" in output
    assert "cure: 32 of 32 paid" in output
