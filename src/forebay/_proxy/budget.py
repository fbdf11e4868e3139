"""The budget of a proxy whose `pgbouncer.ini` names none."""

from math import inf

from forebay._proxy.config import FALLBACK, Database, ProxyConfig

_OPEN_ENDED_BUDGET = 90  # below what a PostgreSQL with default settings accepts


def derived_budget(config: ProxyConfig) -> tuple[int, str]:
    """The most sockets that the file's own limits allow, so that the budget takes none away."""
    users = list(config.passwords)
    rooms: dict[str | None, float] = {}  # by server user; None stands for those that auth_query may bring
    named, by_database = 0.0, 0.0
    for database in config.databases.values():
        anyone = not database.user and bool(database.auth_user or config.auth_user)
        room = inf if anyone else 0.0
        if anyone:
            rooms[None] = inf
        for user in [database.user] if database.user else users:
            size = inf if database.name == FALLBACK else config.destination(database, user).pool_size or inf
            rooms[user] = rooms.get(user, 0) + size
            room += size
        limits = config.destination(database, "")
        if database.name != FALLBACK:
            room = min(room, limits.max_db_connections or inf)
        by_database += room
        named += (limits.max_db_connections or limits.pool_size) if room == inf else room
    anywhere = Database(FALLBACK)
    by_user = sum(
        min(room, config.destination(anywhere, user).max_user_connections or inf) if user else inf
        for user, room in rooms.items()
    )
    most = min(by_user, by_database)
    if most == inf:
        return int(min(max(named, _OPEN_ENDED_BUDGET), 1_000_000)), "since the file's limits set no total"
    return int(min(max(most, 1), 1_000_000)), "the most that the file's limits allow"
