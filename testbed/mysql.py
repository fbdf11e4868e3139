"""MySQL and MariaDB, with TLS on."""

import pymysql
from pymysql.constants import CLIENT, ER

from testbed.programs import find_program
from testbed.server import HOST, PASSWORD, Server, format_url
from testbed.waiting import eventually

_PROGRAMS = {"mysql": "mysqld", "mariadb": "mariadbd"}
_FAST = {"innodb_flush_log_at_trx_commit": 0, "innodb_doublewrite": 0, "performance_schema": "off"}
_MYSQL_ONLY = {"mysqlx": "off", "skip_log_bin": 1, "innodb_flush_method": "nosync"}
_MARIADB_ONLY = {"debug_no_sync": 1, "innodb_log_file_size": "16M", "character_set_server": "utf8mb4"}
_ORDINARY_PRIVILEGES = (
    "select, insert, update, delete, create, drop, alter, index, references, execute,"
    " create temporary tables, lock tables, create view, create routine, alter routine, trigger"
)


class MySQL(Server):
    """Has the ordinary user `app`, who may use every database."""

    def __init__(self, flavour="mysql", max_connections=200, settings=None):
        super().__init__()
        self.flavour = flavour
        self._program = find_program(_PROGRAMS[flavour])
        own = _MYSQL_ONLY if flavour == "mysql" else _MARIADB_ONLY
        self.settings = {**_FAST, **own, "max_connections": max_connections, **(settings or {})}
        self.passwords = {}

    def admin(self, database=None):
        """A new autocommit root connection that takes several statements at once, for the caller to close."""
        return pymysql.connect(
            unix_socket=str(self.directory / "socket"),
            user="root",
            database=database,
            autocommit=True,
            ssl_disabled=True,
            client_flag=CLIENT.MULTI_STATEMENTS,
        )

    def query(self, sql, params=None, database=None):
        """Run statements as root and return the rows of the first."""
        with self.admin(database) as admin, admin.cursor() as cursor:
            cursor.execute(sql, params)
            return cursor.fetchall()

    def url(self, database, user="app", scheme="mysql", port=None):
        return format_url(scheme, user, self.passwords.get(user, PASSWORD), [port or self.port], database)

    def create_role(self, name, connection_limit=None, password=PASSWORD, database=None):
        """A login for `database` alone, or by default for all of them."""
        self.query(
            "create user %s@%s identified by %s with max_user_connections %s",
            [name, HOST, password, connection_limit or 0],
        )
        # In a grant, an underscore is a wildcard.
        scope = "*" if database is None else _quoted(database).replace("_", r"\_")
        self.query(f"grant {_ORDINARY_PRIVILEGES} on {scope}.* to {_quoted(name)}@'{HOST}'")
        self.passwords[name] = password

    def create_databases(self, names, setup_sql=""):
        for name in map(_quoted, names):
            self.query(f"create database {name}; use {name}; {setup_sql}")

    def drop_databases(self, names):
        for name in names:
            self.query(f"drop database if exists {_quoted(name)}")

    def sessions(self, user=None, database=None):
        """Count connections over TCP, which leaves out those of `admin()`."""
        return len(self._session_ids(user, database))

    def kill_sessions(self, user="app"):
        """End the user's present sessions, wait until they are gone, and return how many there were."""
        ids = self._session_ids(user)
        for session in ids:
            try:
                self.query("kill %s", [session])
            except pymysql.OperationalError as error:
                if error.args[0] != ER.NO_SUCH_THREAD:
                    raise
        eventually(lambda: not ids & self._session_ids(user))
        return len(ids)

    def _session_ids(self, user, database=None):
        return {
            session
            for session, its_user, host, its_database, *_ in self.query("show processlist")
            if host.startswith(HOST) and user in (None, its_user) and database in (None, its_database)
        }

    def _options(self):
        options = [f"--{name}={value}" for name, value in self.settings.items()]
        return [
            "--no-defaults",
            f"--datadir={self.directory / 'data'}",
            f"--tmpdir={self.directory}",
            *options,
        ]

    def _prepare(self):
        self._write_certificate()
        if self.flavour == "mysql":
            self._run(self._program, *self._options(), "--initialize-insecure", "--auto-generate-certs=off")
        else:
            installer = find_program("mariadb-install-db")
            self._run(
                installer, *self._options(), "--auth-root-authentication-method=normal", "--skip-test-db"
            )

    def _command(self):
        pem = self.directory / "server.pem"
        return [
            self._program,
            *self._options(),
            f"--bind-address={HOST}",
            f"--port={self.port}",
            f"--socket={self.directory / 'socket'}",
            "--skip-name-resolve",
            f"--ssl-ca={self.ca_file}",
            f"--ssl-cert={pem}",
            f"--ssl-key={pem}",
        ]

    def _is_ready(self):
        if not super()._is_ready():  # PyMySQL leaks the socket of a connect that is refused
            return False
        try:
            self.admin().close()
        except pymysql.OperationalError:
            return False
        return True

    def _provision(self):
        self.create_role("app")


def _quoted(name):
    return "`" + name.replace("`", "``") + "`"
