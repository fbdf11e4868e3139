"""Counts the clients that have logged in, and holds them to their limits."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from time import monotonic

from forebay._observe.log import logger
from forebay._proxy.config import ProxyConfig
from forebay._proxy.wire import WireError


class Census:
    def __init__(self, config: ProxyConfig, most: int) -> None:
        self.config = config
        self.most = most  # max_client_conn, or less if the limit on open files is lower
        self.total = 0
        self.of_user: Counter[str] = Counter()
        self.of_database: Counter[str] = Counter()

    def check_room(self) -> None:
        if self.total >= self.most:
            raise _full("max_client_conn")

    def enter(self, user: str, database: str, most_of_database: int, who: str) -> Callable[[], None]:
        """Returns what to call when the client has gone."""
        self.check_room()
        if 0 < most_of_database <= self.of_database[database]:
            raise _full("max_db_client_connections")
        if 0 < self.config.most_clients_of(user) <= self.of_user[user]:
            raise _full("max_user_client_connections")
        self.total += 1
        self.of_user[user] += 1
        self.of_database[database] += 1
        if self.config.log_connections:
            logger.info("login: %s", who)
        return partial(self._leave, user, database, who, monotonic())

    def _leave(self, user: str, database: str, who: str, since: float) -> None:
        self.total -= 1
        for counts, name in ((self.of_user, user), (self.of_database, database)):
            counts[name] -= 1
            if not counts[name]:
                del counts[name]
        if self.config.log_disconnections:
            logger.info("logout after %.0f s: %s", monotonic() - since, who)


def _full(setting: str) -> WireError:
    return WireError("53300", f"no more connections allowed ({setting})")
