"""Test databases: one for each test tenant, or a schema for each in one."""

from __future__ import annotations

import json
from collections.abc import Iterator
from functools import cache
from typing import Any

from django.db import DEFAULT_DB_ALIAS, connections
from django.db.backends.postgresql import creation

from forebay._tenancy.context import current_tenant, tenant
from forebay._tenancy.urls import PLACEHOLDER
from forebay.django._config import CENTRAL, forget_pool, is_central, pool_options, tenant_aliases, unpooled
from forebay.django._ownership import around
from forebay.django._tenants import make_room

_TEST_TENANTS = ("acme", "globex")


class DatabaseCreation(creation.DatabaseCreation):
    """The default alias also looks after the central one, which a tenant's migration may use."""

    connection: Any
    _test_name: str | None = None  # set while the test databases exist
    _led = False  # by the default alias
    _leads = False

    def create_test_db(
        self, verbosity: int = 1, autoclobber: bool = False, *args: Any, keepdb: bool = False, **kwargs: Any
    ) -> str:
        if self._test_name is not None:
            return self._test_name
        _flush_every_tenant()
        self._real_name = self.connection.settings_dict["NAME"]
        name = self._get_test_db_name()
        if PLACEHOLDER in self._real_name and PLACEHOLDER not in name:
            raise ValueError(f'TEST["NAME"] needs {PLACEHOLDER}, or all tenants would share one database')
        self._leads = self.connection.alias == DEFAULT_DB_ALIAS and is_central(CENTRAL)
        for member in self._members():
            member._real_name = member.connection.settings_dict["NAME"]
            member._test_name = member._get_test_db_name()
            member._led = member is not self
        for database in self._databases():
            database._create_test_db(verbosity, autoclobber, keepdb)
        for member in self._members():
            member.connection.close_pool()
            member.connection.settings_dict["NAME"] = member._test_name
            member.connection.settings_dict["TEST"]["RUNNING"] = True
        for member in self._members():
            for each in member._tenants():
                with tenant(each):
                    if each and PLACEHOLDER in str(
                        pool_options(member.connection.settings_dict).get("schema")
                    ):
                        make_room(each)
                    migrate: Any = super(DatabaseCreation, member).create_test_db
                    migrate(verbosity, autoclobber, *args, keepdb=keepdb, **kwargs)
                member.connection.close()
        self.connection.close_pool()  # its sockets know nothing of the types that migrations have added
        return name

    def _get_test_db_name(self) -> str:
        return self._test_name or super()._get_test_db_name()  # type: ignore[misc]

    def _create_test_db(self, *_: Any, **__: Any) -> None:
        """`create_test_db` has made them all."""

    def _clone_test_db(self, suffix: str, verbosity: int, keepdb: bool = False) -> None:
        if not self._led:
            self._disconnect()
            for database in self._databases():
                name = database.connection.settings_dict["NAME"]
                database.get_test_db_clone_settings = lambda suffix, name=name: {"NAME": f"{suffix}_{name}"}
                database._clone_test_db(suffix, verbosity, keepdb)

    def get_test_db_clone_settings(self, suffix: Any) -> dict[str, Any]:
        """In front, since behind the tenant's name it would be taken for part of that."""
        database = self.connection.settings_dict
        return {**database, "NAME": f"{suffix}_{database['NAME']}"}

    def setup_worker_connection(self, _worker_id: Any) -> None:
        _flush_every_tenant()
        super().setup_worker_connection(_worker_id)
        forget_pool(self.connection.alias)

    def destroy_test_db(
        self, old_database_name: Any = None, verbosity: int = 1, keepdb: bool = False, suffix: Any = None
    ) -> None:
        if self._led or self._test_name is None:
            return
        self._disconnect()
        for database in self._databases():
            name = database.connection.settings_dict["NAME"]
            if not keepdb:
                database._destroy_test_db(f"{suffix}_{name}" if suffix else name, verbosity)
        if suffix is None:
            for member in self._members():
                member.connection.settings_dict["NAME"], member._test_name = member._real_name, None

    def serialize_db_to_string(self) -> str:
        contents = []
        for name in self._tenants():
            with tenant(name):
                contents.append(super().serialize_db_to_string())
        return json.dumps(contents)

    def deserialize_db_from_string(self, data: str) -> None:
        for name, contents in zip(self._tenants(), json.loads(data), strict=True):
            with tenant(name):
                super().deserialize_db_from_string(contents)

    def _members(self) -> list[Any]:
        return [connections[CENTRAL].creation, self] if self._leads else [self]

    def _tenants(self) -> list[Any]:
        if self.connection.alias not in tenant_aliases():
            return [None]
        return list(self.connection.settings_dict["TEST"].get("TENANTS", _TEST_TENANTS))

    def _databases(self) -> Iterator[Any]:
        """Django's own creation object for each real database."""
        found = {}
        for member in self._members():
            database = member.connection.settings_dict
            for each in member._tenants():
                name = member._test_name.replace(PLACEHOLDER, str(each))
                found[database["HOST"], database["PORT"], name] = database
        for (_, _, name), database in found.items():
            yield unpooled({**database, "TEST": {**database["TEST"], "NAME": name}}, name).creation

    def _disconnect(self) -> None:
        for member in self._members():
            member.connection.close()
        self.connection.close_pool()


@cache
def _flush_every_tenant() -> None:
    from django.test import TransactionTestCase

    @around(TransactionTestCase, "_fixture_teardown")
    def teardown(original: Any, case: Any) -> None:
        creation: Any = connections[DEFAULT_DB_ALIAS].creation
        for name in creation._tenants() if tenant_aliases() else [current_tenant()]:
            with tenant(name):
                original(case)
