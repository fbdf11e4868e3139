"""Who may log in under one configuration, and what a stranger is shown in place of an account."""

import asyncio
import hmac
import os
import secrets
import tempfile
from collections import Counter, deque
from collections.abc import Awaitable, Callable
from pathlib import Path
from statistics import median
from time import monotonic
from weakref import WeakValueDictionary

from forebay._errors import ConfigError
from forebay._observe.log import logger
from forebay._proxy.config import CONSOLE, LONGEST_NAME, Database, ProxyConfig
from forebay._proxy.passwords import LEAST_ITERATIONS, Password
from forebay._proxy.records import Destination
from forebay._proxy.wire import WireError

Fetch = Callable[[Destination, bytes, list[bytes], float], Awaitable[list[list[bytes | None]]]]

_KEY_SIZE = 32
_TICK, _LONGEST_COVER = 0.001, 0.05  # the loop's timers count milliseconds
_LOOKUP_TIMEOUT = 60.0
_known: WeakValueDictionary[tuple[type, str], Password] = WeakValueDictionary()


def shared_password(stored: str) -> Password:
    """One object for one stored text, so that its keys outlast reloads and lookups."""
    return _known.get((type(stored), stored)) or _known.setdefault((type(stored), stored), Password(stored))


class Disguise:
    """Makes a name without an account look like one with. It outlives reloads."""

    def __init__(self) -> None:
        self._key = secrets.token_bytes(_KEY_SIZE)
        self._has_md5 = False
        self._verifiers: Counter[tuple[int, int]] = Counter()  # by iterations and length of salt
        self._lookups: deque[float] = deque(maxlen=32)

    def renew(self, config: ProxyConfig) -> None:
        self._key = _lasting_key(config) or self._key
        if not config.asks_servers:  # else the accounts that lookups have shown are still there
            self._has_md5 = False
            self._verifiers.clear()
            self._lookups.clear()

    def notice(self, password: Password) -> None:
        self._has_md5 |= password.is_md5
        if password.verifier:
            self._verifiers[password.verifier.iterations, len(password.verifier.salt)] += 1

    def salt(self, user: str) -> tuple[bytes, int]:
        """Also for passwords that are stored as text, which have no salt of their own."""
        iterations, length = max(
            self._verifiers, key=self._verifiers.__getitem__, default=(LEAST_ITERATIONS, 16)
        )
        return hmac.digest(self._key, b"salt " + user.encode(), "sha512")[:length], iterations

    def asks_for_md5(self, user: str, password: Password | None, *, asks_servers: bool) -> bool:
        """Under `auth_type = md5`. A stranger may get either method that some account's hash calls for."""
        if password is not None and not password.is_text:
            return password.is_md5
        if password is None and self._has_md5 and self._verifiers:
            return hmac.digest(self._key, b"method " + user.encode(), "sha256")[0] < 128
        return self._has_md5 or not (self._verifiers or asks_servers)

    def time_lookup(self, seconds: float) -> None:
        self._lookups.append(seconds)

    def cover(self) -> Awaitable[None] | None:
        """Every login waits for this, which outlasts the usual lookup, whether it made one or not."""
        if not self._lookups:
            return None
        return asyncio.ensure_future(asyncio.sleep(min(2 * median(self._lookups) + _TICK, _LONGEST_COVER)))


def _lasting_key(config: ProxyConfig) -> bytes | None:
    """Stored salts stay the same across restarts, so feigned ones must too. The key is random, because
    anything derived from the passwords would let a stranger test guesses against a salt."""
    stores_salts = config.asks_servers or any(
        Password(stored).verifier for stored in config.passwords.values()
    )
    if not (stores_salts or config.auth_salt_file):
        return None
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")  # noqa: PTH111
    path = Path(config.auth_salt_file or f"{state}/forebay/proxy-salt-v1")
    try:
        if not path.exists():
            _create_key(path)
        key = path.read_bytes().strip()
    except OSError as error:
        problem = (
            f"cannot use {path}: {error.strerror}; set auth_salt_file to a file that the proxy may create"
        )
        if config.auth_salt_file:
            raise ConfigError(problem) from None
        logger.warning("%s. Until then, a restart changes the salts shown for unknown users", problem)
        return None
    if len(key) < _KEY_SIZE:
        raise ConfigError(
            f"{path} must hold at least {_KEY_SIZE} random characters; delete it to get new ones"
        )
    return key


def _create_key(path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
        print(secrets.token_hex(_KEY_SIZE), file=draft, flush=True)
        try:
            os.link(draft.name, path)
        except FileExistsError:  # another proxy was first
            pass


class Accounts:
    def __init__(self, config: ProxyConfig, disguise: Disguise) -> None:
        self.config = config
        self.disguise = disguise
        self.asks_servers = config.asks_servers
        self.listed = {user: shared_password(stored) for user, stored in config.passwords.items()}
        self._of_databases = {
            database.password: shared_password(database.password) for database in config.databases.values()
        }
        disguise.renew(config)
        for password in self.listed.values():
            disguise.notice(password)

    async def look_up(self, user: str, database_name: str, fetch: Fetch) -> Password | None:
        """Raises WireError if `auth_query` fails, whose text is for the log and not for the client."""
        source = self.lookup_source(database_name)
        if source is None or len(user.encode()) > LONGEST_NAME:
            return None
        destination, query = source
        began = monotonic()
        rows = await fetch(destination, query.encode(), [user.encode()], _LOOKUP_TIMEOUT)
        self.disguise.time_lookup(monotonic() - began)
        if len(rows) > 1 or (rows and len(rows[0]) != 2):
            raise WireError("XX000", "it must return at most one row, with a name and a password")
        if not rows or not rows[0][0]:
            return None
        try:  # a role without a password can still log in by its certificate
            password = shared_password((rows[0][1] or b"").decode())
        except ValueError as problem:  # a decoding error would quote the password
            cause = "not UTF-8" if isinstance(problem, UnicodeError) else str(problem)
            raise WireError("XX000", cause) from None
        self.disguise.notice(password)
        return password

    def lookup_source(self, database_name: str) -> tuple[Destination, str] | None:
        """Where `auth_query` runs for clients of this database, and its text."""
        config = self.config
        entry = None if database_name == CONSOLE else config.database(database_name)
        settings = entry or Database(database_name)
        auth_user = settings.auth_user or config.auth_user
        if other := settings.auth_dbname or config.auth_dbname:
            entry = config.database(other)
        if not auth_user or entry is None:
            return None
        return self._destination(entry, auth_user, None), settings.auth_query or config.auth_query

    def destination(self, database: Database, user: str, password: Password | None) -> Destination:
        server_user = database.user or user
        return self._destination(database, server_user, password if server_user == user else None)

    def _destination(self, database: Database, server_user: str, looked_up: Password | None) -> Destination:
        if database.password and database.user == server_user:
            password: Password | None = self._of_databases[database.password]
        else:
            password = self.listed.get(server_user, looked_up)
        return self.config.destination(database, server_user, password)
