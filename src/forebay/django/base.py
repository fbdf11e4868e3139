"""The module that Django loads for `"ENGINE": "forebay.django"`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import psycopg
from django.core.exceptions import ImproperlyConfigured
from django.db.backends.postgresql import base as stock
from django.db.backends.postgresql import introspection, operations
from django.utils.functional import cached_property

from forebay._tenancy.context import current_tenant, tenant
from forebay.django import _checks, _hooks
from forebay.django._client import DatabaseClient
from forebay.django._config import forget_pool, pool_options, unpooled
from forebay.django._connection import LogicalConnection
from forebay.django._creation import DatabaseCreation
from forebay.django._cursors import BufferedCursor, ServerCursor


class DatabaseOperations(operations.DatabaseOperations):
    def compose_sql(self, sql: Any, params: Any) -> Any:
        with self.connection.cursor() as cursor:
            return cursor.mogrify(sql, params)


class DatabaseIntrospection(introspection.DatabaseIntrospection):
    def get_table_list(self, cursor: Any) -> Any:
        tables = super().get_table_list(cursor)
        if not isinstance(pool_options(self.connection.settings_dict).get("schema"), list | tuple):
            return tables
        # A later schema's tables, its record of migrations above all, must not pass for the tenant's.
        cursor.execute(
            "SELECT relname FROM pg_catalog.pg_class JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace "
            "WHERE nspname = current_schema()"
        )
        own = {name for (name,) in cursor}
        return [table for table in tables if table.name in own]


class DatabaseWrapper(stock.DatabaseWrapper):
    client_class = DatabaseClient
    introspection_class = DatabaseIntrospection
    ops_class = DatabaseOperations
    creation_class = DatabaseCreation
    pool = None  # Django's own
    connection: Any

    def get_connection_params(self) -> dict[str, Any]:
        return {}

    def get_new_connection(self, conn_params: Any) -> Any:
        level = self.settings_dict["OPTIONS"].get("isolation_level")
        try:
            chosen = None if level is None else psycopg.IsolationLevel(level)
        except ValueError:
            raise ImproperlyConfigured(f"isolation_level {level!r} is no psycopg.IsolationLevel") from None
        self.isolation_level = chosen or psycopg.IsolationLevel.READ_COMMITTED
        return LogicalConnection(self, chosen)

    def init_connection_state(self) -> None:
        """The pool sets up each socket."""

    def create_cursor(self, name: str | None = None) -> Any:
        if name:
            binds = self.settings_dict["OPTIONS"].get("server_side_binding") is True
            return ServerCursor(self.connection, self.timezone, name, binds=binds)
        return BufferedCursor(self.connection, self.timezone)

    @cached_property
    def pg_version(self) -> int:
        self.ensure_connection()
        held = self.connection.borrow()
        try:
            return int(held.handle.info.server_version)
        finally:
            self.connection.settle(held)

    def ensure_timezone(self) -> bool:
        forget_pool(self.alias)  # it closes when its last lease has ended
        held = self.connection.held.values() if self.connection else ()
        for each in held:
            each.handle.execute(self.ops.set_time_zone_sql(), [self.timezone_name])
        return bool(held)

    def prepare_database(self) -> None:
        """Before `migrate`."""
        with self.cursor() as cursor:
            held = self.connection.borrow()
            if held.lease.link.pooler is None:  # the limits are made for requests, not for building an index
                cursor.execute("SET statement_timeout = 0; SET idle_in_transaction_session_timeout = 0")
            self.connection.settle(held)

    # Transactions

    def _set_autocommit(self, autocommit: bool) -> None:
        with self.wrap_database_errors:
            self.connection.set_autocommit(autocommit)

    def _savepoint(self, sid: str) -> None:
        self._tell_transaction(self.ops.savepoint_create_sql(sid))
        self.connection.savepoints.append(sid)

    def _savepoint_rollback(self, sid: str) -> None:
        self._tell_transaction(self.ops.savepoint_rollback_sql(sid))
        self._forget_savepoints(sid, keep=1)

    def _savepoint_commit(self, sid: str) -> None:
        self._tell_transaction(self.ops.savepoint_commit_sql(sid))
        self._forget_savepoints(sid, keep=0)

    def _forget_savepoints(self, sid: str, keep: int) -> None:
        savepoints = self.connection.savepoints
        if sid in savepoints:
            del savepoints[savepoints.index(sid) + keep :]

    def check_constraints(self, table_names: Any = None) -> None:
        self._tell_transaction("SET CONSTRAINTS ALL IMMEDIATE")
        self._tell_transaction("SET CONSTRAINTS ALL DEFERRED")

    def _tell_transaction(self, sql: str) -> None:
        """Takes no lease, and works under any tenant. It goes through a cursor for the query log."""
        with self.cursor() as cursor:
            self.connection.addressing_transaction = True
            try:
                cursor.execute(sql)
            finally:
                self.connection.addressing_transaction = False

    def on_commit(self, func: Callable[[], object], robust: bool = False) -> None:
        name = current_tenant()

        @wraps(func)
        def as_its_tenant() -> None:
            with tenant(name):
                func()

        super().on_commit(as_its_tenant if callable(func) else func, robust)

    # The end of a request

    def is_usable(self) -> bool:
        if self.connection is None or self.connection.closed:
            return False
        try:
            for held in self.connection.held.values():
                held.handle.execute("SELECT 1")
        except psycopg.Error:
            return False
        return True

    def close_if_unusable_or_obsolete(self) -> None:
        """Whatever CONN_MAX_AGE says, no lease outlasts its request."""
        if self.connection is not None:
            self.close()

    def close_pool(self) -> None:
        self.close()
        if (pool := forget_pool(self.alias)) is not None:
            pool.close()

    @contextmanager
    def _nodb_cursor(self) -> Iterator[Any]:
        with unpooled(self.settings_dict, None)._nodb_cursor() as cursor:
            yield cursor


# Here rather than in the app, so that no query runs without them, whatever the settings.
_hooks.install()
_checks.register()
