"""The answers to SHOW. Each has PgBouncer 1.18's columns in its order, and the proxy's own come after."""

from __future__ import annotations

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib.metadata import version
from typing import TYPE_CHECKING, NamedTuple

from forebay._observe.log import logger
from forebay._proxy import settings, sockets, tls, wire
from forebay._proxy.averages import Averages, Figures, added
from forebay._proxy.config import CONSOLE, FALLBACK, first_given
from forebay._proxy.summary import DEFAULTS, shown

if TYPE_CHECKING:
    from forebay._proxy.group import Group
    from forebay._proxy.service import Service

SERVER_VERSION = "1.18.0"  # tools choose the columns that they expect by it

Row = Sequence[object]
Columns = list[tuple[str, int]]


class Table(NamedTuple):
    columns: Columns
    rows: Iterable[Row]


def _typed(oid: int) -> Callable[[str], Columns]:
    return lambda names: [(name, oid) for name in names.split()]


_text, _int, _bigint, _numeric = map(_typed, (wire.TEXT, wire.INT4, wire.INT8, wire.NUMERIC))
_COUNTS = (
    "cl_active cl_waiting cl_active_cancel_req cl_waiting_cancel_req sv_active sv_active_cancel "
    "sv_being_canceled sv_idle sv_used sv_tested sv_login"
)
_SOCKET = [
    *_text("type user database state addr"),
    *_int("port"),
    *_text("local_addr"),
    *_int("local_port"),
    *_text("connect_time request_time"),
    *_int("wait wait_us close_needed"),
    *_text("ptr link"),
    *_int("remote_pid"),
    *_text("tls application_name"),
]
_TIMES = ["xact_time", "query_time", "wait_time"]


def _figures(prefix: str, received: str, sent: str) -> str:
    return " ".join(prefix + name for name in ["xact_count", "query_count", received, sent, *_TIMES])


class Tables:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._relay = service.relay
        self._averages = Averages(time.monotonic())
        self._tables: dict[str, Callable[[], Table]] = {
            "pools": self._pools,
            "stats": self._stats,
            "stats_totals": lambda: self._stats_part(self._totals_of),
            "stats_averages": lambda: self._stats_part(self._averages.of),
            "totals": self._totals,
            "clients": lambda: Table([*_SOCKET, *_text("pinned")], self._clients()),
            "servers": lambda: Table(_SOCKET, self._servers()),
            "databases": self._databases,
            "users": self._users,
            "lists": self._lists,
            "config": self._config,
            "version": lambda: Table(
                _text("version"), [[f"PgBouncer {SERVER_VERSION} (forebay {version('forebay')})"]]
            ),
            "state": self._state,
            "mem": lambda: Table([*_text("name"), *_int("size used free memtotal")], []),
            "dns_hosts": lambda: Table([*_text("hostname"), *_bigint("ttl"), *_text("addrs")], []),
            "dns_zones": lambda: Table([*_text("zonename"), *_bigint("serial"), *_int("count")], []),
            "help": self._help,
        }

    def named(self, name: str) -> Table | None:
        return self._tables[name]() if name in self._tables else None

    def tick(self, now: float) -> None:
        config = self._service.config
        if now - self._averages.renewed_at < (config.stats_period or DEFAULTS.stats_period):
            return
        self._averages.renew(self._relay.totals, now)
        if config.log_stats:
            logger.info(
                "stats: %d xacts/s, %d queries/s, in %d B/s, out %d B/s, xact %d us, query %d us, wait %d us",
                *self._averages.of(None),
            )

    def _groups(self) -> dict[tuple[str, str], list[Group]]:
        """After a reload one pool may have an old and a new destination, but exporters need one row."""
        groups = defaultdict(list)
        for group in self._relay.groups.values():
            groups[group.destination.name, group.destination.user].append(group)
        return dict(sorted(groups.items()))

    def _pools(self) -> Table:
        def row(name: tuple[str, str], groups: list[Group]) -> Row:
            clients = [client for group in groups for client in group.clients]
            servers = [server for group in groups for server in group.servers]
            waits = [client.waiting_since for client in clients if client.waiting_since]
            counts = Counter(f"sv_{server.state}" for server in servers)
            counts["cl_active"], counts["cl_waiting"] = len(clients) - len(waits), len(waits)
            counts["cl_active_cancel_req"] = counts["sv_active_cancel"] = sum(
                server.cancels for server in servers
            )
            counts["sv_login"] = sum(group.opening for group in groups)
            pinned = sum(bool(client.pinned) for client in clients)
            figures = [counts[column] for column in _COUNTS.split()]
            return [*name, *figures, *_waited(min(waits, default=0)), groups[-1].destination.mode, pinned]

        own = [CONSOLE, CONSOLE, len(self._service.consoles.sessions), *[0] * 12, "statement", 0]
        columns = [*_text("database user"), *_int(f"{_COUNTS} maxwait maxwait_us"), *_text("pool_mode")]
        return Table([*columns, *_int("cl_pinned")], [*(row(*pool) for pool in self._groups().items()), own])

    def _totals_of(self, name: str) -> Figures:
        return Figures.of(self._relay.totals[name])

    def _stats(self) -> Table:
        names = f"{_figures('total_', 'received', 'sent')} {_figures('avg_', 'recv', 'sent')}"
        rows = [
            [name, *Figures.of(totals), *self._averages.of(name), totals.pins, totals.resets]
            for name, totals in sorted(self._relay.totals.items())
        ]
        return Table([*_text("database"), *_numeric(f"{names} total_pin_count total_reset_count")], rows)

    def _stats_part(self, figures_of: Callable[[str], Figures]) -> Table:
        columns = [*_text("database"), *_numeric(_figures("", "bytes_received", "bytes_sent"))]
        return Table(columns, [[name, *figures_of(name)] for name in sorted(self._relay.totals)])

    def _totals(self) -> Table:
        names = " ".join(_figures(prefix, "client_bytes", "server_bytes") for prefix in ("total_", "avg_"))
        values = [*added(map(self._totals_of, self._relay.totals)), *self._averages.of(None)]
        return Table([*_text("name"), *_numeric("value")], zip(names.split(), values, strict=True))

    def _clients(self) -> Iterator[Row]:
        for session in list(self._service.consoles.sessions):
            login = session.login
            application = login.parameters.get(b"application_name", b"").decode(errors="replace")
            yield [
                *("C", login.user, CONSOLE, "active", *_ends(login.channel.transport)),
                *(
                    _when(session.connected_at),
                    _when(session.requested_at),
                    0,
                    0,
                    0,
                    _pointer(session),
                    "",
                    0,
                ),
                *(tls.describe(login.channel.tls), application, ""),
            ]
        for client in list(self._relay.clients.values()):
            if not client.transport.is_closing():
                yield [
                    *("C", client.user, client.group.destination.name),
                    *("waiting" if client.waiting_since else "active", *_ends(client.transport)),
                    *(
                        _when(client.connected_at),
                        _when(client.requested_at),
                        *_waited(client.waiting_since),
                        0,
                    ),
                    *(_pointer(client), _pointer(client.server), 0, _cipher(client.transport)),
                    *(client.application_name, client.pinned),
                ]

    def _servers(self) -> Iterator[Row]:
        for server in [server for group in self._relay.groups.values() for server in group.servers]:
            destination = server.group.destination
            yield [
                *("S", destination.user, destination.name, server.state, *_ends(server.transport)),
                *(_when(server.connected_at), _when(server.requested_at), 0, 0, int(server.close_needed)),
                *(_pointer(server), _pointer(server.client), server.pid, _cipher(server.transport)),
                server.application_name,
            ]

    def _database_names(self) -> list[str]:
        service = self._service
        in_use = (group.destination.name for group in self._relay.groups.values())
        names = {*service.config.databases, *in_use, *service.disabled, *filter(None, self._relay.paused)}
        return sorted(names - {FALLBACK})

    def _databases(self) -> Table:
        config = self._service.config
        connections: Counter[str] = Counter()
        for group in self._relay.groups.values():
            connections[group.destination.name] += sum(1 for _ in group.servers) + group.opening
        rows: list[Row] = [
            [
                *(name, database.host or None, database.port, database.dbname or name, database.user or None),
                first_given(database.pool_size, config.default_pool_size) or config.max_connections,
                *(0, first_given(database.reserve_pool_size, config.reserve_pool_size), database.pool_mode),
                *(first_given(database.max_db_connections, config.max_db_connections), connections[name]),
                *(int(self._relay.is_paused(name)), int(name in self._service.disabled)),
            ]
            for name in self._database_names()
            if (database := config.database(name))
        ]
        rows.append([CONSOLE, None, config.listen_port, CONSOLE, CONSOLE, 2, 0, 0, "statement", 0, 0, 0, 0])
        columns = [
            *(*_text("name host"), *_int("port"), *_text("database force_user")),
            *(*_int("pool_size min_pool_size reserve_pool"), *_text("pool_mode")),
            *_int("max_connections current_connections paused disabled"),
        ]
        return Table(columns, rows)

    def _user_names(self) -> list[str]:
        config = self._service.config
        return sorted({*config.passwords, *config.users, *self._service.census.of_user, CONSOLE})

    def _users(self) -> Table:
        users = self._service.config.users
        rows = [[name, users[name].pool_mode if name in users else None] for name in self._user_names()]
        return Table(_text("name pool_mode"), rows)

    def _lists(self) -> Table:
        service = self._service
        servers = sum(1 for group in self._relay.groups.values() for _ in group.servers)
        counts = {
            "databases": len(self._database_names()) + 1,
            "users": len(self._user_names()),
            "pools": len(self._groups()) + 1,
            "free_clients": max(0, service.census.most - service.census.total),
            "used_clients": service.census.total + len(service.consoles.sessions),
            "login_clients": len(service.logins),
            "free_servers": max(0, service.config.max_connections - servers),
            "used_servers": servers,
            **dict.fromkeys(("dns_names", "dns_zones", "dns_queries", "dns_pending"), 0),
        }
        return Table([*_text("list"), *_int("items")], counts.items())

    def _config(self) -> Table:
        config = self._service.config
        rows = [
            [name, shown(config, name), shown(DEFAULTS, name), "no" if name in settings.FIXED else "yes"]
            for name in settings.GENERAL
        ]
        rows.append(["conffile", config.conffile, "", "no"])
        return Table(_text("key value default changeable"), sorted(rows))

    def _state(self) -> Table:
        paused = None in self._relay.paused
        flags = {"active": not paused, "paused": paused, "suspended": False}
        return Table(_text("key value"), [[name, "yes" if flag else "no"] for name, flag in flags.items()])

    def _help(self) -> Table:
        commands = [f"SHOW {name.upper()}" for name in self._tables]
        commands += [f"{verb} [db]" for verb in ("PAUSE", "RESUME", "RECONNECT", "WAIT_CLOSE")]
        commands += ["KILL db", "DISABLE db", "ENABLE db", "RELOAD", "SHUTDOWN"]
        return Table(_text("command"), [[command] for command in commands])


def _ends(transport: asyncio.BaseTransport) -> Row:
    return [
        part
        for end in ("peername", "sockname")
        for part in sockets.host_and_port(transport.get_extra_info(end))
    ]


def _cipher(transport: asyncio.BaseTransport) -> str:
    return tls.describe(transport.get_extra_info("ssl_object"))


def _when(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(time.time() - time.monotonic() + moment))


def _waited(since: float) -> tuple[int, int]:
    return divmod(round((time.monotonic() - since) * 1e6), 1_000_000) if since else (0, 0)


def _pointer(thing: object) -> str:
    return "" if thing is None else hex(id(thing))
