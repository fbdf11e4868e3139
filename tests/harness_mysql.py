"""The contract's backend for MySQL and MariaDB."""

import itertools
from weakref import WeakSet

from tests.harness import TENANTS, Backend

_serial = itertools.count()
_prepared = WeakSet()


class MysqlBackend(Backend):
    """Each has a login of its own, so that the server can count its sockets."""

    # On MySQL a bare SLEEP() swallows a timeout or a kill, and returns 1.
    slow_query = "SELECT name FROM owner WHERE SLEEP(30)"

    def __init__(self, driver, server):
        super().__init__(driver, driver == "asyncmy")
        self.server = server
        self.user = f"login_{next(_serial)}"
        server.create_role(self.user)
        if server not in _prepared:
            _prepared.add(server)
            for tenant in TENANTS:
                self.create(tenant)

    def url(self, tenant, port=None):
        return self.server.url(f"tenant_{tenant}", self.user, f"mysql+{self.driver}", port)

    def create(self, tenant):
        self.server.create_databases([f"tenant_{tenant}"], "CREATE TABLE item (id integer PRIMARY KEY)")
        self.server.query("CREATE TABLE owner (name varchar(64))", database=f"tenant_{tenant}")
        self.server.query("INSERT INTO owner VALUES (%s)", [tenant], f"tenant_{tenant}")

    def admin(self, tenant, sql):
        """Run a statement outside the pool."""
        return list(self.server.query(sql, database=f"tenant_{tenant}"))

    def sockets(self):
        return self.server.sessions(user=self.user)
