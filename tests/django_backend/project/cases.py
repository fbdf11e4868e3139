"""Run by Django's own test runner, once with a database and once with a schema for each tenant."""

import asyncio
import gc
import os
import pickle
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from unittest.mock import Mock, patch
from wsgiref.util import setup_testing_defaults

import psycopg
from django.contrib.contenttypes.fields import GenericForeignKey
from django.contrib.contenttypes.models import ContentType
from django.contrib.sites.models import Site
from django.core.asgi import get_asgi_application
from django.core.cache import cache
from django.core.signals import got_request_exception
from django.core.wsgi import get_wsgi_application
from django.db import Error, IntegrityError, connection, connections, transaction
from django.db.models import Count, Exists
from django.test import TestCase, TransactionTestCase

import forebay
from forebay import asgi, tenant, wsgi
from forebay.django import _parking, get_pool
from testbed.waiting import eventually
from tests.django_backend.project.plans.models import Plan
from tests.django_backend.project.store.models import Item, Order, Tag, Terms

MANUAL = (Path(__file__).parents[3] / "docs/django.md").read_text()


def in_use():
    return get_pool().stats().in_use


def value(sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)
        return cursor.fetchone()[0] if cursor.description else None


def notes(name):
    with tenant(name):
        return list(Order.objects.order_by("pk").values_list("note", flat=True))


def elsewhere(function, name="acme"):
    def run():
        with tenant(name), closing(connections["default"]):
            return function()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()


class TwoTenants(TransactionTestCase):
    """Each has an order with the same key, and acme is current."""

    databases = "__all__"

    def setUp(self):
        for name in ("globex", "acme"):
            with tenant(name):
                self.order = Order.objects.create(pk=-1, note=name)
        self.enterContext(tenant("acme"))
        self.addCleanup(connections.close_all)

    def _fixture_teardown(self):
        """Quicker than a flush, which `Flushing` covers."""
        for name in ("acme", "globex"):
            with tenant(name):
                Order.objects.all().delete()


class Holding(TwoTenants):
    def test_plain_statements_hold_nothing(self):
        self.order.tags.add(Tag.objects.create(name="new"))
        order = Order.objects.annotate(n=Count("tags")).get(note__icontains="AC")
        Order.objects.update(data={"a": [1]})
        order.refresh_from_db()
        assert (order.n, order.data, order.placed) == (1, {"a": [1]}, self.order.placed)
        assert [each.note for each in Order.objects.raw("select * from store_order")] == ["acme"]
        assert in_use() == 0

    def test_a_cursor_keeps_its_rows_without_a_lease(self):
        with connection.cursor() as cursor:
            cursor.execute("select note, %s as n from store_order; select 2 union select 3 order by 1", [1])
            assert in_use() == 0
            assert [column.name for column in cursor.description] == ["note", "n"]
            assert (cursor.rowcount, cursor.fetchall(), cursor.nextset()) == (1, [("acme", 1)], True)
            assert (cursor.fetchmany(1), list(cursor), cursor.fetchone()) == ([(2,)], [(3,)], None)
            with cursor.copy("copy (select note from store_order) to stdout") as copy:
                assert list(copy.rows()) == [("acme",)]

    def test_an_atomic_block_holds_from_its_first_statement_to_its_end(self):
        with transaction.atomic():
            with transaction.atomic():
                assert in_use() == 0
                Order.objects.create(note="kept")
            with self.assertRaises(IntegrityError), transaction.atomic():
                Order.objects.create(note="undone")
                Order.objects.create(pk=-1)
            assert (in_use(), elsewhere(Order.objects.count)) == (1, 1)
        assert (in_use(), notes("acme")) == (0, ["acme", "kept"])

    def test_a_failed_commit_gives_the_lease_back(self):
        with self.assertRaises(IntegrityError), transaction.atomic():
            Item.objects.create(order_id=404)
        assert (in_use(), Item.objects.count()) == (0, 0)

    def test_a_transaction_never_goes_on_over_another_socket(self):
        for cut in (connection.close, lambda: value("select pg_terminate_backend(pg_backend_pid())")):
            with self.assertRaises(Error), transaction.atomic():
                Order.objects.create(note="first half")
                with suppress(Error):
                    cut()
                Order.objects.create(note="second half")
            connection.close()
            assert notes("acme") == ["acme"]

    def test_manual_and_raw_transactions(self):
        transaction.set_autocommit(False)
        Order.objects.create(note="undone")
        transaction.rollback()
        transaction.set_autocommit(True)
        value("begin")
        Order.objects.create(note="undone")
        assert in_use() == 1
        value("rollback")
        assert (in_use(), notes("acme")) == (0, ["acme"])

    def test_an_advisory_lock_is_exclusive_until_the_request_ends(self):
        def try_lock():
            return value("select pg_try_advisory_lock(7)")

        assert (try_lock(), elsewhere(try_lock)) == (True, False)
        connection.close_if_unusable_or_obsolete()
        assert (in_use(), elsewhere(try_lock)) == (0, True)

    def test_a_thread_that_ends_loses_its_lease(self):
        thread = threading.Thread(target=forebay.carry(value), args=["select pg_advisory_lock(7)"])
        with self.assertLogs("forebay", "WARNING") as logged:
            thread.start()
            thread.join()
            gc.collect()
            eventually(lambda: logged.output and in_use() == 0)
        eventually(lambda: value("select pg_try_advisory_lock(7)"))

    def test_settings_and_temporary_tables_last_for_the_request(self):
        value("set time zone 'Asia/Tokyo'")
        value("create temp table scratch as select 1")
        assert elsewhere(lambda: value("show time zone")) == "UTC"
        assert (value("show time zone"), value("select * from scratch")) == ("Asia/Tokyo", 1)
        connection.close()
        assert (value("show time zone"), value("select to_regclass('scratch')")) == ("UTC", None)

    def test_state_of_one_tenant_does_not_carry_anothers_statements(self):
        value("set work_mem = '7MB'")
        assert notes("globex") == ["globex"]
        assert value("show work_mem") == "7MB"

    def test_an_iterator_holds_until_it_ends(self):
        Order.objects.create(note="second")
        for _ in Order.objects.iterator(chunk_size=1):
            assert (Order.objects.count(), in_use()) == (2, 1)
        assert in_use() == 0
        for _ in Order.objects.iterator(chunk_size=1):
            value("set work_mem = '7MB'")
        assert value("show work_mem") == "7MB"

    def test_the_last_id_is_never_another_requests(self):
        Order.objects.create()
        with self.assertRaisesMessage(forebay.ConfigError, "RETURNING"):
            value("select lastval()")
        with self.assertRaisesMessage(forebay.ConfigError, "RETURNING"):
            value("update store_order set note = lastval()")
        with transaction.atomic():
            assert Order.objects.create().pk == value("select lastval()")

    def test_a_reused_cursor_follows_the_sessions_formats_and_adapters(self):
        day = "select date '2001-02-03'"
        expected = value(day)
        with transaction.atomic():
            value("set local datestyle = 'SQL, DMY'")
            assert value(day) == expected
        assert value(day) == expected
        with transaction.atomic(), connection.cursor() as cursor:
            value("set local datestyle = 'SQL, DMY'")
            assert value(day) == expected
            cursor.execute(f"set local datestyle = 'SQL, MDY'; {day}")
            assert cursor.nextset()
            assert cursor.fetchone() == (expected,)
        connection.connection.adapters.register_loader("date", psycopg.types.string.TextLoader)
        assert value(day) == "2001-02-03"
        value("set work_mem = '7MB'")  # so that the loader goes with the reset

    @contextmanager
    def parked(self):
        """Yields the parked session, and an event for when the one who waits gets a connection."""
        pool, taken, paused = get_pool(), threading.Event(), threading.Event()

        def wait_for_the_pool():
            with pool.connection("acme", timeout=60):
                taken.set()

        with ExitStack() as stack, ThreadPoolExecutor(1) as thread:
            for _ in range(pool.stats().tenant_cap - 1):
                stack.enter_context(pool.connection("acme"))
            stack.enter_context(patch.object(_parking, "_TURN", 60))
            stack.enter_context(patch.object(_parking, "_lots", {}))
            stack.enter_context(patch.object(_parking, "time", Mock(sleep=lambda _: paused.wait(60))))
            with transaction.atomic():
                session = value("select pg_backend_pid()")
                thread.submit(wait_for_the_pool)
                eventually(lambda: pool.stats().waiting)
            try:
                yield session, taken
            finally:
                paused.set()
            assert taken.wait(60)

    def test_quick_statements_share_a_turn_and_a_pause_gives_it_up(self):
        with self.parked() as (session, taken):
            assert [value("select pg_backend_pid()") for _ in range(3)] == [session] * 3
            assert not taken.is_set()
        assert value("select 1") == 1
        assert in_use() == 0

    def test_a_turn_ends_when_the_tenant_is_invalidated(self):
        with self.parked() as (session, _):
            get_pool().invalidate("acme")
            assert value("select pg_backend_pid()") != session

    def test_a_forked_child_does_not_get_the_parents_turn(self):
        with self.parked() as (session, _):
            if (child := os.fork()) == 0:
                try:
                    os._exit(value("select pg_backend_pid()") == session)
                finally:
                    os._exit(2)
            assert os.waitpid(child, 0)[1] == 0
            assert value("select pg_backend_pid()") == session

    def test_the_account_names_the_applications_line(self):
        with transaction.atomic():
            Order.objects.get()
            assert get_pool().stats().leases[0].site.startswith("project/cases.py:")

    async def test_the_account_names_the_line_that_awaits(self):
        def sites():
            return [lease.site for lease in get_pool().stats().leases]

        async for _ in Order.objects.aiterator(chunk_size=1):
            assert [site.partition(":")[0] for site in sites()] == ["project/cases.py"], sites()

    def test_dbshell_opens_the_tenant(self):
        _, environment = connection.client.settings_to_cmd_args_env(connection.settings_dict, [])
        given = {key: connection.settings_dict[key.upper()] for key in ("host", "port", "user", "password")}
        with patch.dict(os.environ, environment), psycopg.connect(**given) as shell:
            assert shell.execute("select note from store_order").fetchall() == [("acme",)]
        with tenant(None), self.assertRaises(forebay.NoTenant):
            connection.client.runshell([])

    def test_many_threads_stay_within_the_budget(self):
        together = threading.Barrier(16)

        def visit(name):
            first = Order.objects.get().note
            together.wait(10)
            count = value("select count(*) from pg_stat_activity where usename = current_user")
            return first == Order.objects.get().note == name and count <= 5

        with ThreadPoolExecutor(16) as threads:
            assert all(threads.map(lambda name: elsewhere(lambda: visit(name), name), ["acme", "globex"] * 8))


class Ownership(TwoTenants):
    def refused_under_globex(self, *attempts):
        for number, attempt in enumerate(attempts):
            with self.subTest(number), tenant("globex"), self.assertRaises(forebay.TenantMismatch):
                attempt()
        assert (notes("acme"), notes("globex")) == (["acme"], ["globex"])

    def test_no_tenant_is_an_error(self):
        with tenant(None):
            for attempt in (Order.objects.count, self.order.save):
                self.assertRaises(forebay.NoTenant, attempt)
        with ThreadPoolExecutor(1) as thread:
            assert thread.submit(forebay.carry(Order.objects.get)).result().note == "acme"
            self.assertRaises(forebay.NoTenant, thread.submit(Order.objects.get).result)

    def test_instances(self):
        with tenant("globex"):
            theirs = Tag.objects.create()
        deferred, explicit = Order.objects.only("pk").get(), Order.objects.using("default").get()
        with tenant("globex"):
            ContentType.objects.get_for_model(Order)
        for order in (self.order, explicit, pickle.loads(pickle.dumps(Order.objects.get()))):
            self.refused_under_globex(
                order.save,
                order.delete,
                order.refresh_from_db,
                lambda o=order: GenericForeignKey().get_content_type(o),
                lambda o=order: o.save(using="default"),
                lambda o=order: o.delete(using="default"),
                lambda o=order: o.item_set.count(),
                lambda o=order: o.item_set.create(),
                lambda o=order: o.tags.add(theirs),
                lambda o=order: theirs.order_set.add(o),
                lambda o=order: Item.objects.create(order=o),
                lambda o=order: Item.objects.filter(order=o).delete(),
                lambda o=order: Item.objects.filter(order__in=[o]).delete(),
                lambda o=order: Item.objects.update(order=o),
                lambda o=order: Order.objects.bulk_update([o], ["note"]),
                lambda o=order: Order.objects.bulk_create([o]),
            )
        self.refused_under_globex(lambda: deferred.note, Item(order=self.order).save)

    def test_a_related_manager_refuses_another_tenants_instances(self):
        for name in ("globex", "acme"):
            with tenant(name):
                order = Order.objects.get()
                tag, terms = order.tags.create(pk=-1), order.terms_set.create(pk=-1, plan_id=-1)
                remark = tag.remarks.create(pk=-1)
                self.addCleanup(forebay.carry(tag.delete))
        with tenant("globex"):
            own = Order.objects.get()
        self.refused_under_globex(
            lambda: own.tags.remove(tag),
            lambda: own.tags.set(iter([tag])),
            lambda: own.tags(manager="objects").remove(tag),
            lambda: own.tags.contains(tag),
            lambda: own.tags.get().remarks.remove(remark),
            lambda: own.tags.get().remarks.add(remark),
            lambda: own.terms_set.add(terms),
            lambda: own.terms_set.remove(terms),
            lambda: own.terms_set.set(objs=[terms]),
        )
        with tenant("globex"):
            own.tags.set(iter([Tag.objects.get(pk=-1)]))
            assert (own.tags.count(), own.terms_set.count(), own.tags.remove.alters_data) == (1, 1, True)

    def test_instances_of_two_tenants_are_never_equal(self):
        with tenant("globex"):
            theirs = Order.objects.get()
        assert self.order == Order.objects.get() == Order(pk=-1)
        assert self.order != theirs and len({self.order, theirs}) == 2

    def test_a_shared_instance_remembers_a_relation_for_each_tenant(self):
        Terms.objects.create(plan=(plan := Plan.objects.create()), order=self.order)
        for each in (plan, Plan.objects.prefetch_related("terms").get(pk=plan.pk)):
            with self.assertNumQueries(0):
                assert each.terms.order_id == -1
            with tenant("globex"):
                assert not hasattr(each, "terms")
            assert each.terms.order_id == -1

    def test_querysets(self):
        lazy, done = Order.objects.filter(pk=-1), Order.objects.all()
        raw, items = Order.objects.raw("select * from store_order"), self.order.item_set.all()
        list(done)
        with tenant(None):
            by_instance = Order.objects.filter(item__order=self.order)
        self.refused_under_globex(
            lambda: list(lazy),
            lambda: list(lazy.values()),
            lambda: list(lazy.iterator()),
            lambda: lazy.update(note="overwritten"),
            lambda: list(Order.objects.filter(pk__in=lazy)),
            lambda: list(Order.objects.filter(Exists(lazy))),
            lambda: list(Order.objects.union(lazy)),
            lambda: list(Order.objects.filter(pk=1) | lazy),
            lazy.count,
            lazy.delete,
            lambda: list(raw),
            lambda: list(items.all()),
            lambda: done[0],
            lambda: by_instance.all().update(note="overwritten"),
        )
        with tenant("globex"):
            assert lazy.all().get().note == "globex"

    def test_rows_of_an_iterator_that_outlives_its_block(self):
        Order.objects.create(pk=-2, note="acme")
        rows = Order.objects.order_by("pk").iterator()
        next(rows).delete()
        with tenant("globex"):
            [late] = rows
        self.refused_under_globex(late.save)

    def test_a_transaction_and_a_cursor(self):
        with transaction.atomic():
            Order.objects.get()
            with tenant("globex"):
                self.assertRaises(forebay.TenantMismatch, Order.objects.count)
        with connection.cursor() as cursor:
            self.refused_under_globex(lambda: cursor.execute("delete from store_order"))

    def test_commit_hooks_run_as_the_tenant_that_added_them(self):
        seen = []
        with tenant("globex"), transaction.atomic(), tenant("acme"):
            transaction.on_commit(lambda: seen.append((in_use(), Order.objects.get().note)))
            Order.objects.get()
        assert seen == [(0, "acme")]

    def test_content_types_and_sites(self):
        found = {}
        for name in ("acme", "globex"):
            with tenant(name):
                ContentType.objects.filter(model="tag").delete()
                ContentType.objects.clear_cache()
                found[name] = ContentType.objects.create(
                    pk=9000 + len(name), app_label="store", model="tag"
                ).pk
                Site.objects.update(name=name)
        Site.objects.clear_cache()
        for queries in (2, 0):
            for name, pk in found.items():
                with tenant(name), self.assertNumQueries(queries):
                    assert ContentType.objects.db_manager("default").get_for_model(Tag).pk == pk
                    assert Site.objects.get_current().name == name

    def test_cache_keys(self):
        cache.set("key", "acme")
        for other in ("globex", None):
            with tenant(other):
                assert cache.get_or_set("key", "own") == "own"
        assert cache.get("key") == "acme"

    def test_shared_apps_live_in_the_central_database(self):
        with tenant(None):
            plan = Plan.objects.create(name="gold")
            assert "store_order" not in connections["central"].introspection.table_names()
        Order.objects.update(plan=plan)
        assert (Order.objects.get().plan.name, plan.order_set.count()) == ("gold", 1)
        with tenant("globex"):
            assert Order.objects.create(plan=Plan.objects.get(pk=plan.pk)).plan == plan
            assert plan.order_set.get().note == ""


class Requests(TwoTenants):
    def get(self, path, name, **options):
        app = wsgi.TenantMiddleware(
            get_wsgi_application(), pool=get_pool(), tenant=wsgi.from_header("x-tenant"), **options
        )
        environ, started = {"PATH_INFO": path, **({"HTTP_X_TENANT": name} if name else {})}, []
        setup_testing_defaults(environ)
        with closing(app(environ, lambda *response: started.extend(response))) as body:
            text = b"".join(body).decode()
        return int(started[0][:3]), text, {name.lower() for name, _ in started[1]}

    def test_each_request_has_its_tenant_and_ends_its_leases(self):
        records = []
        for name in ("acme", "globex"):
            assert self.get("/notes", name, on_request=records.append)[:2] == (200, name)
            assert self.get("/stream", name)[:2] == (200, name)
            assert (self.get("/lock", name)[0], in_use()) == (200, 0)
        assert [(each.route, each.leases) for each in records] == [("notes", 1)] * 2

    def test_refusals_are_no_crashes(self):
        crashes = []
        got_request_exception.connect(receiver := lambda **_: crashes.append(1))
        self.addCleanup(got_request_exception.disconnect, receiver)
        assert (self.get("/notes", "nobody")[0], self.get("/notes", None)[0]) == (404, 400)
        self.addCleanup(get_pool().resize, max_waiting=1000)
        with ExitStack() as stack:
            for _ in range(4):
                stack.enter_context(get_pool().connection("acme"))
            get_pool().resize(max_waiting=0)
            status, body, headers = self.get("/notes", "acme")
        assert (status, "retry-after" in headers, "connection" in body, crashes) == (503, True, False, [])

    def test_asgi_requests_leave_no_lease(self):
        app = asgi.TenantMiddleware(
            get_asgi_application(), pool=get_pool(), tenant=asgi.from_header("x-tenant")
        )

        async def get(path, name):
            sent, incoming = [], asyncio.Queue()
            incoming.put_nowait({"type": "http.request"})

            async def send(message):
                sent.append(message)

            scope = {"type": "http", "method": "GET", "path": path, "headers": [(b"x-tenant", name.encode())]}
            await app(scope, incoming.get, send)
            return sent[0]["status"], sent[1]["body"].decode()

        async def main():
            names = ["acme", "globex"] * 10
            assert await asyncio.gather(*(get("/notes", name) for name in names)) == [(200, n) for n in names]
            assert await asyncio.gather(*(get("/lock", name) for name in names)) == [(200, "")] * 20
            assert (await get("/count", "acme"), (await get("/count", "nobody"))[0]) == ((200, "1"), 404)

        asyncio.run(main())
        assert in_use() == 0

    def test_the_manual(self):
        blocks, names = re.findall(r"^```py\n(.*?)^```", MANUAL, re.MULTILINE | re.DOTALL), {"Order": Order}
        assert blocks
        for block in blocks:
            exec(block, names)


class RollingBack(TestCase):
    databases = "__all__"

    @classmethod
    def setUpTestData(cls):
        with tenant("acme"):
            Order.objects.create(note="for the class")

    def test_each_test_starts_alike(self):
        assert (notes("acme"), notes("globex"), Plan.objects.count()) == (["for the class"], [], 0)
        Plan.objects.create()
        for name in ("acme", "globex"):
            with tenant(name), transaction.atomic():
                Order.objects.create(note=name)
        assert notes("globex") == ["globex"]

    test_and_again = test_each_test_starts_alike

    def test_a_switch_inside_a_transaction_fails_as_in_production(self):
        with transaction.atomic():
            notes("acme")
            self.assertRaises(forebay.TenantMismatch, notes, "globex")


class Flushing(TransactionTestCase):
    def test_each_test_starts_empty(self):
        for name in ("acme", "globex"):
            with tenant(name):
                assert not Order.objects.exists()
                Order.objects.create()

    test_and_again = test_each_test_starts_empty
